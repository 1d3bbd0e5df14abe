"""The result of `tl.schirm_network`, and its layout in `.uns`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData

from .._inputs import build_unknown_name_error
from .._network.edges import EdgeKind, Edges
from .._stats.fdr import compute_cumulative_fdr
from . import storage

TOOL = "schirm_network"
EDGE_COLUMNS = ("mean", "sd", "prob", "fdr", "explained")
CHANGE_COLUMNS = ("mean_reference", "change", "change_sd", "change_prob", "change_fdr")
#: The stored key of each kind of edge, and of each field that holds names.
EDGE_KEYS: dict[EdgeKind, str] = {"coexpression": "coexpression_edges", "direct": "edges", "regulon": "regulon_edges"}
NAME_KEYS = {
    "regulators": "regulators",
    "targets": "targets",
    "missing_regulators": "missing_regulators",
    "unexpressed_regulators": "silent_regulators",
    "unexpressed_targets": "silent_targets",
    "groups": "groups",
}


def get_activity_key(key: str) -> str:
    """Return the key in `.obsm` of the regulon activities."""
    return f"{key}_activity"


@dataclass(frozen=True)
class NetworkParameters:
    """The arguments of the call."""

    covariates: np.ndarray
    condition_key: str | None
    reference: str | None
    layer: str | None
    use_raw: bool
    gene_symbols: str | None
    size_factor_key: str | None
    sample_key: str | None = None
    min_correlation: float | None = None


@dataclass(frozen=True)
class RegulonResult:
    """The tested regulons."""

    names: np.ndarray
    n_targets: np.ndarray
    coherence: np.ndarray
    prob: np.ndarray
    #: For each regulon edge, its weight in the prior, or zero.
    prior_weight: np.ndarray

    def tabulate(self) -> pd.DataFrame:
        """Return a row for each regulon, in the stored order."""
        columns = {"n_targets": self.n_targets, "coherence": self.coherence, "prob": self.prob}
        return pd.DataFrame(
            columns | {"fdr": compute_cumulative_fdr(1 - self.prob)}, _to_index(self.names).rename("regulator")
        )


@dataclass(frozen=True)
class NetworkResult:
    """A fitted network. No other module knows the keys under which it is stored."""

    parameters: NetworkParameters
    regulators: pd.Index
    targets: pd.Index
    missing_regulators: pd.Index
    unexpressed_regulators: pd.Index
    unexpressed_targets: pd.Index
    #: The conditions that were compared with the reference.
    groups: pd.Index
    n_cells: int
    n_latent_clusters: int
    n_factors: int
    #: Format 1 has only the direct edges, and no `target_reliability`.
    edges: Mapping[EdgeKind, Edges]
    target_reliability: np.ndarray | None
    regulons: RegulonResult | None

    @classmethod
    def from_adata(cls, adata: AnnData, key: str) -> Self:
        """Read `adata.uns[key]`, or raise a `ValueError` if it is not a network."""
        return cls.from_uns(storage.read_result(adata, key, TOOL))

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> Self:
        """Convert what `to_uns` returned, in this or an earlier format."""
        # A writer may have dropped the parameters that are `None`.
        parameters = {field.name: stored["params"].get(field.name) for field in fields(NetworkParameters)}
        return cls(
            parameters=NetworkParameters(**parameters),
            **{name: _to_index(stored[key]) for name, key in NAME_KEYS.items()},
            n_cells=int(stored["n_cells"]),
            n_latent_clusters=int(stored["n_hidden_groups"]),
            n_factors=int(stored["n_factors"]),
            edges={kind: Edges(**stored[key]) for kind, key in EDGE_KEYS.items() if key in stored},
            target_reliability=stored.get("target_reliability"),
            regulons=RegulonResult(**stored["regulons"]) if "regulons" in stored else None,
        )

    def to_uns(self) -> dict[str, Any]:
        """Return a mapping that h5ad and zarr files can hold."""
        return {
            "tool": TOOL,
            "format_version": storage.FORMAT_VERSION,
            "params": asdict(self.parameters),
            **{key: getattr(self, name).to_numpy(dtype=object) for name, key in NAME_KEYS.items()},
            "n_cells": self.n_cells,
            "n_hidden_groups": self.n_latent_clusters,
            "n_factors": self.n_factors,
            "target_reliability": self.target_reliability,
            **{EDGE_KEYS[kind]: edges.get_columns() for kind, edges in self.edges.items()},
            **({} if self.regulons is None else {"regulons": asdict(self.regulons)}),
        }

    def resolve_kind(self, kind: EdgeKind | None) -> EdgeKind:
        """Return `kind` or the default, or raise a `ValueError` if the result lacks it."""
        if kind is None:
            return "coexpression" if "coexpression" in self.edges else "direct"
        if kind not in EDGE_KEYS:
            raise build_unknown_name_error("`kind`", kind, EDGE_KEYS)
        if kind not in self.edges:
            remedy = "with `prior`" if kind == "regulon" else "again: an earlier version wrote this result"
            raise ValueError(f"The result has no edges of `kind={kind!r}`. Run `tl.schirm_network` {remedy}.")
        return kind

    def get_sources(self, kind: EdgeKind) -> pd.Index:
        """Return the names that the `regulator` of these edges indexes."""
        return _to_index(self.regulons.names) if kind == "regulon" and self.regulons else self.regulators

    def tabulate_edges(self, kind: EdgeKind, fdr: float | None = None) -> pd.DataFrame:
        """Return the edges that are significant at `fdr`, or all of them, indexed by rank."""
        edges = self.edges[kind]
        columns = edges.get_columns()
        rows = slice(None if fdr is None else int((columns["fdr"] <= fdr).sum()))
        table = {
            "regulator": self.get_sources(kind).to_numpy()[edges.regulator[rows]],
            "target": self.targets.to_numpy()[edges.target[rows]],
            **{name: columns[name][rows] for name in EDGE_COLUMNS},
        }
        if kind != "direct":
            table["correlation"] = np.copysign(np.sqrt(table["explained"]), table["mean"])
        if kind == "regulon" and self.regulons:
            table["prior_weight"] = self.regulons.prior_weight[rows]
        return pd.DataFrame(table)

    def add_changes(self, table: pd.DataFrame, kind: EdgeKind, group: str) -> pd.DataFrame:
        """Add the comparison of `group` with the reference to a table from `tabulate_edges`."""
        columns, index = self.edges[kind].get_columns(), self.groups.get_loc(group)
        changes = {name: columns[name][table.index, index] for name in CHANGE_COLUMNS}
        return table.assign(group=group, reference=self.parameters.reference, **changes)


def _to_index(names: Any) -> pd.Index:
    return pd.Index(np.asarray(names).astype(object), dtype=object)
