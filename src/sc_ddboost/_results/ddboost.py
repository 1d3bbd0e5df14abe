"""The result of `tl.ddboost`: its stored form and its tables.

Arrays are indexed by position, with the axes comparisons, subtypes and genes in that order. Names are values, never
keys, so any name survives a file.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from .._dd.effect_posterior import compute_score
from .._dd.partitions import find_unique_rows
from .._inputs import find_level
from .._stats.fdr import compute_cumulative_fdr, select_significant_genes
from .encoding import decode_table, encode_table
from .storage import FORMAT_VERSION

VAR_COLUMNS = (
    *("prob", "lfsr", "fdr", "is_dd", "score", "prob_composition", "prob_expression", "prob_shape"),
    *("log2fc", "log2fc_composition", "log2fc_expression", "pattern"),
)
TABLE_COLUMNS = (
    *VAR_COLUMNS[:9],
    *("log2fc_lower", "log2fc_upper", *VAR_COLUMNS[9:], "mean_reference", "mean_group", "log2fc_raw"),
    *("expressing_reference", "expressing_group"),
)
#: The fields that hold tables by comparison. A stored table of one row applies to all comparisons.
TABLE_FIELDS = ("posterior", "by_subtype")
INTERVAL_Z = ndtri(0.975)


def list_field_names(key: str) -> list[str]:
    """Return every column and entry that a result under `key` may have, beside `.uns[key]`."""
    names = ("subtype", "subtype_colors", "stability", "size_factor", "calibration", *VAR_COLUMNS)
    return [f"X_{key}", *(f"{key}_{name}" for name in names)]


@dataclass(frozen=True)
class Genes:
    """The tested genes."""

    #: The symbol, if one was requested.
    name: np.ndarray
    var_name: np.ndarray
    #: The column of the matrix.
    position: np.ndarray


@dataclass(frozen=True)
class Samples:
    """The samples of the design."""

    name: np.ndarray
    #: 0 for the reference, and otherwise one more than the index of the group. It is arbitrary for a formula.
    group: np.ndarray
    #: Samples by subtypes.
    cells: np.ndarray
    #: Comparisons by samples: 0 for the reference, 1 for the group, and -1 for a sample that is neither.
    side: np.ndarray
    #: The precision relative to that of a typical sample. NaN where it was not stored.
    weight: np.ndarray
    #: For a formula, comparisons by samples: the value of the tested term, or of its first column.
    term: np.ndarray | None = None
    #: For a formula, each sample's values of its variables.
    variables: pd.DataFrame | None = None


@dataclass(frozen=True)
class Composition:
    """Differential abundance, by comparison and subtype."""

    #: With a middle axis for the reference and the group.
    proportion: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    log2fc: np.ndarray
    prob_subtype_changed: np.ndarray
    block: np.ndarray
    #: By comparison.
    prob_changed: np.ndarray


@dataclass(frozen=True)
class Patterns:
    """The equal-mean patterns."""

    #: Patterns by subtypes, and their mixture weights.
    labels: np.ndarray
    weights: np.ndarray
    #: By gene, the row of its most probable pattern, and by subtype too the rank of each block's mean.
    best: np.ndarray
    ranks: np.ndarray


@dataclass(frozen=True)
class Diagnostics:
    """Goodness of fit, and the dependence on the clustering."""

    genes: dict[str, np.ndarray]
    #: The adjusted Rand index of each randomized clustering.
    agreement: np.ndarray
    #: Other numbers of subtypes, with their calls in all groups and the calls that they share with the fit.
    n_subtypes: np.ndarray
    n_calls: np.ndarray
    n_shared: np.ndarray


@dataclass(frozen=True)
class AnnotatedSubtypes:
    """The levels of `subtype_key`, and the index of the subtype into which each was merged."""

    name: np.ndarray
    subtype: np.ndarray


@dataclass(frozen=True)
class DDBoostResult:
    """A differential distribution fit."""

    params: dict[str, Any]
    reference: str
    #: The name of each comparison.
    groups: np.ndarray
    subtypes: np.ndarray
    given_subtypes: AnnotatedSubtypes
    genes: Genes
    #: By name, arrays of comparisons by genes, and of comparisons by subtypes by genes. NaN means not tested.
    posterior: dict[str, np.ndarray]
    by_subtype: dict[str, np.ndarray]
    samples: Samples
    composition: Composition
    patterns: Patterns
    diagnostics: Diagnostics
    #: Each subtype's current label in `.obs`. It is not stored: :func:`~.renaming.read_ddboost_result` sets it.
    subtype_labels: list[str] = field(default_factory=list, kw_only=True)
    #: Likewise for each factor of a formula, the current name of each level. `contrast` refers to the stored names.
    level_names: dict[str, dict[str, str]] = field(default_factory=dict, kw_only=True)

    @classmethod
    def from_uns(cls, stored: Mapping[str, Any]) -> DDBoostResult:
        """Open a stored result of any format version."""
        if stored["format_version"] == 1:
            stored = _migrate_from_format_1(stored)
        stored = {
            **stored,
            "samples": {**stored["samples"], "variables": decode_table(stored["samples"].get("variables"))},
        }
        kinds: dict[str, Any] = {entry.name: entry.type for entry in fields(cls) if not entry.kw_only}
        values: dict[str, Any] = {
            name: kind(**stored[name]) if hasattr(kind, "__dataclass_fields__") else stored[name]
            for name, kind in kinds.items()
        }
        for name in TABLE_FIELDS:
            values[name] = {key: _expand_rows(table, len(values["groups"])) for key, table in values[name].items()}
        return cls(**values)

    def to_uns(self) -> dict[str, Any]:
        """Return the stored form."""
        values = {entry.name: getattr(self, entry.name) for entry in fields(self) if not entry.kw_only}
        stored = {name: dict(vars(value)) if is_dataclass(value) else value for name, value in values.items()}
        stored["samples"]["variables"] = encode_table(self.samples.variables)
        for name in TABLE_FIELDS:
            stored[name] = {key: _collapse_rows(table) for key, table in stored[name].items()}
        return {"tool": "ddboost", "format_version": FORMAT_VERSION, **stored}

    @cached_property
    def group_names(self) -> list[str]:
        """The names of the comparisons."""
        return [str(name) for name in self.groups]

    @cached_property
    def subtype_names(self) -> list[str]:
        """The names of the subtypes."""
        return [str(name) for name in self.subtypes]

    @property
    def current_variables(self) -> pd.DataFrame:
        """The `variables` of a formula's samples, with the current names of their levels."""
        variables = self.samples.variables
        assert variables is not None
        return variables.assign(
            **{key: variables[key].cat.rename_categories(names) for key, names in self.level_names.items()}
        )

    @cached_property
    def gene_index(self) -> pd.Index:
        """The names of the genes."""
        return pd.Index([str(name) for name in self.genes.name], name="gene")

    @cached_property
    def gene_patterns(self) -> pd.Categorical:
        """Each gene's pattern, as in ``B = NK < Mono``."""
        distinct, inverse = find_unique_rows(self.patterns.ranks)
        order = np.argsort(distinct, axis=1, kind="stable")
        parts = np.empty((len(distinct), 2 * distinct.shape[1] - 1), object)
        parts[:, ::2] = np.array(self.subtype_names, object)[order]
        parts[:, 1::2] = np.array([" = ", " < "], object)[np.sign(np.diff(np.sort(distinct, axis=1)))]
        texts = list(map("".join, parts.tolist()))
        return pd.Categorical(texts)[inverse.ravel()]

    def find_group(self, group: object) -> int:
        """Return the index of the comparison that `group` names."""
        if str(group) == self.reference and self.reference not in self.group_names:
            raise ValueError(f"{group!r} is the reference. The groups are: {', '.join(self.group_names)}.")
        return _find_index(self.group_names, group, self.params["condition_key"] or "contrast")

    def find_subtype(self, subtype: object, key: str) -> int:
        """Return the index of a subtype, or of the one into which that level of `subtype_key` was merged."""
        indices = dict(zip(map(str, self.given_subtypes.name), self.given_subtypes.subtype, strict=True))
        indices |= {name: index for index, name in enumerate(self.subtype_names)}
        return int(list(indices.values())[_find_index(list(indices), subtype, f"{key}_subtype")])

    def get_error_rates(self, *, require_direction: bool = True) -> np.ndarray:
        """Return the local error rates from which the significant genes follow: comparisons by genes."""
        return self.posterior["lfsr" if require_direction and "lfsr" in self.posterior else "local_fdr"]

    def count_significant_genes(self, *, require_direction: bool = True) -> np.ndarray:
        """Count the significant genes of each comparison, at the FDR of the fit."""
        rates = self.get_error_rates(require_direction=require_direction)
        return np.array(
            [select_significant_genes(row.astype(float), target_fdr=self.params["fdr"]).sum() for row in rates]
        )

    def build_gene_table(
        self,
        comparison: int,
        *,
        fdr: float | None = None,
        subtype: int | None = None,
        min_log2fc: float = 0.0,
        require_direction: bool = True,
    ) -> pd.DataFrame:
        """Tabulate one comparison, overall or in one subtype, in the stored order of the genes."""
        index = (comparison,) if subtype is None else (comparison, subtype)
        stored = self.posterior if subtype is None else self.by_subtype
        columns: dict[str, Any] = {name: values[index].astype(float) for name, values in stored.items()}
        local_fdr, lfsr, mean, sd = columns["local_fdr"], columns.get("lfsr"), columns["log2fc"], columns["log2fc_sd"]
        if "score" not in columns:
            columns["score"] = compute_score(mean, sd, local_fdr)
        if min_log2fc:
            below, opposite = (
                ndtr((bound - np.abs(mean)) / np.maximum(sd, 1e-12)) for bound in (min_log2fc, -min_log2fc)
            )
            if lfsr is not None:
                columns["lfsr"] = lfsr = np.maximum(lfsr, local_fdr + (1 - local_fdr) * below)
            local_fdr = local_fdr + (1 - local_fdr) * (below - opposite)
        local_fdr = 1 - (1 - local_fdr)  # genes that tie as probabilities tie in the FDR too
        rates = lfsr if require_direction and lfsr is not None else local_fdr
        columns |= {
            "prob": 1 - local_fdr,
            "fdr": compute_cumulative_fdr(rates),
            "is_dd": select_significant_genes(rates, target_fdr=fdr or self.params["fdr"]),
            "log2fc_lower": mean - INTERVAL_Z * sd,
            "log2fc_upper": mean + INTERVAL_Z * sd,
        }
        if subtype is None:
            columns |= {"pattern": self.gene_patterns, "log2fc_expression": mean - columns["log2fc_composition"]}
        if "mean_group" in columns:
            with np.errstate(divide="ignore"):
                columns["log2fc_raw"] = np.log2(columns["mean_group"] / columns["mean_reference"])
        table = pd.DataFrame({name: columns[name] for name in TABLE_COLUMNS if name in columns}, index=self.gene_index)
        table.attrs["ranking"] = "lfsr" if rates is lfsr else "prob"
        return table

    def get_specific_local_fdr(self, comparison: int) -> np.ndarray | None:
        """Return each gene's probability of one fold change in all subtypes, if the result holds it."""
        values = self.posterior.get("specific_local_fdr")
        return None if values is None else values[comparison].astype(float)

    def build_var_columns(self, key: str, source: pd.Index, var_names: pd.Index) -> dict[str, Any]:
        """Align a single comparison with `.var`. `source` names the matrix's genes, which differ with `use_raw`."""
        if len(self.groups) > 1:
            return {}
        table, rows = self.build_gene_table(0).set_axis(self.genes.position), np.arange(len(source))
        if not source.equals(var_names):  # a name that `.raw` repeats has no single result
            is_unique = ~source.duplicated(keep=False)
            rows = np.append(rows[is_unique], -1)[source[is_unique].get_indexer(var_names)]
        table = table.reindex(rows).assign(is_dd=table["is_dd"].reindex(rows, fill_value=False))
        return {f"{key}_{name}": table[name].values for name in VAR_COLUMNS if name in table}


def get_error_rates(table: pd.DataFrame) -> pd.Series:
    """Return the local error rates from which the `fdr` of a :meth:`DDBoostResult.build_gene_table` follows."""
    return table["lfsr"] if table.attrs["ranking"] == "lfsr" else 1 - table["prob"]


def sort_gene_table(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the untested genes of a :meth:`DDBoostResult.build_gene_table`, and sort the others by significance."""
    table = table[table["prob"].notna()]
    return table.iloc[np.lexsort((-table["score"].abs(), get_error_rates(table)))]


def count_shared_calls(local_fdr: np.ndarray, others: Sequence[Iterable[np.ndarray]], target_fdr: float) -> np.ndarray:
    """Count the significant genes of each fit in `others`, and those that it shares with `local_fdr`."""

    def select(rates: Iterable[np.ndarray]) -> np.ndarray:
        return np.array([select_significant_genes(row, target_fdr=target_fdr) for row in rates])

    is_called = select(local_fdr) if len(others) else None
    return np.array([[calls.sum(), (calls & is_called).sum()] for calls in map(select, others)], int).reshape(-1, 2).T


def _collapse_rows(table: np.ndarray) -> np.ndarray:
    return table[:1].copy() if table.strides[0] == 0 else table


def _expand_rows(table: np.ndarray, n_comparisons: int) -> np.ndarray:
    return table if len(table) == n_comparisons else np.broadcast_to(table, (n_comparisons, *table.shape[1:]))


def _find_index(names: list[str], name: object, key: str) -> int:
    levels = pd.Categorical([], names)
    return levels.categories.get_loc(find_level(levels, name, key))


def _migrate_from_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Index by comparison what format 1 indexed by group, and reduce the other clusterings to their counts."""
    groups = np.arange(1, len(stored["groups"]) + 1)[:, None]
    samples, composition, diagnostics = (dict(stored[name]) for name in ("samples", "composition", "diagnostics"))
    group = samples["group"]
    samples |= {
        "side": np.where(group == groups, 1, np.where(group == 0, 0, -1)),
        "weight": np.full(len(group), np.nan),
    }
    composition |= {name: composition[name][groups * [0, 1]] for name in ("proportion", "lower", "upper")}
    counts = count_shared_calls(stored["posterior"]["local_fdr"], diagnostics.pop("local_fdr"), stored["params"]["fdr"])
    diagnostics |= {"n_calls": counts[0], "n_shared": counts[1]}
    params = {"design": None, "contrast": None, **stored["params"]}
    return {**stored, "params": params, "samples": samples, "composition": composition, "diagnostics": diagnostics}
