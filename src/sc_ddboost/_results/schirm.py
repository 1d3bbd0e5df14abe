"""The stored result of `tl.schirm`. No other module knows its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._inputs.names import build_unknown_name_error
from .._regression.model import RegressionData, build_coordinates
from .._regression.pipeline import RegressionFit
from . import storage

TOOL = "schirm"


@dataclass(frozen=True)
class TargetFit:
    """The regression of one target: its options, its posterior, and the data that it used."""

    target: str
    regulators: list[str]
    #: The names of the covariates' columns.
    covariates: list[str]
    params: Mapping[str, Any]
    #: Tables with a row per regulator (`beta`) or per covariate column (`effect` and `direct_effect`).
    summaries: Mapping[str, pd.DataFrame]
    #: Variables by chain and draw.
    draws: Mapping[str, np.ndarray]
    diverging: np.ndarray
    #: The compact form of the `RegressionData`.
    stored_data: Mapping[str, Any]

    @classmethod
    def from_regression(
        cls,
        fit: RegressionFit,
        data: RegressionData,
        *,
        genes: list[str],
        reference_levels: Mapping[str, str],
        options: Mapping[str, Any],
    ) -> Self:
        """Label a fit. `genes` ends with the target, and `reference_levels` has an entry per covariate column."""
        references = np.array(list(reference_levels.values()), dtype=object)
        summaries = {name: pd.DataFrame(columns) for name, columns in fit.summaries.items()}
        n_chains, n_draws = fit.diverging.shape
        params = {name: value for name, value in options.items() if value is not None}
        params |= {"chains": n_chains, "draws": n_draws, "priors": data.priors, "n_cells": data.counts.shape[1]}
        stored_data: dict[str, Any] = {"counts": data.counts.astype(np.float32), "log_size": data.log_size_factors}
        if data.covariates.size:
            stored_data |= {"covariates": sparse.csc_matrix(data.covariates), "keys": data.covariate_keys}
        if data.confounders.size:
            stored_data |= {"confounders": sparse.csc_matrix(data.confounders, dtype=np.float32)}
        stored_data |= {"size_factor_variance": data.size_factor_variance}
        return cls(
            target=genes[-1],
            regulators=genes[:-1],
            covariates=list(reference_levels),
            params=params,
            summaries={name: x if name == "beta" else x.assign(reference=references) for name, x in summaries.items()},
            # float32 halves the size, but the dispersion of a bimodal gene can exceed its range.
            draws={name: x if name == "alpha" else x.astype(np.float32) for name, x in fit.draws.items()},
            diverging=fit.diverging,
            stored_data=stored_data,
        )

    @classmethod
    def from_uns(cls, entry: Mapping[str, Any]) -> Self:
        """Read one entry of ``fits``."""
        return cls(
            target=str(entry["target"]),
            regulators=list(map(str, entry["regulators"])),
            covariates=list(map(str, entry["covariates"])),
            params=entry["params"],
            summaries=entry["summary"],
            draws=entry["draws"],
            diverging=entry["diverging"],
            stored_data=entry["data"],
        )

    def to_uns(self) -> dict[str, Any]:
        """Return one entry of ``fits``."""
        return {
            "target": self.target,
            "regulators": np.array(self.regulators, dtype=object),
            "covariates": np.array(self.covariates, dtype=object),
            "params": self.params,
            "summary": self.summaries,
            "draws": self.draws,
            "diverging": self.diverging,
            "data": self.stored_data,
        }

    @property
    def model(self) -> str:
        """``"full"`` or ``"paper"``."""
        return str(self.params["model"])

    @property
    def has_samples(self) -> bool:
        """Whether `summaries` treat samples as the replicates."""
        return "sample_key" in self.params

    @property
    def coordinates(self) -> dict[str, list[str]]:
        """The labels along each dimension of `draws`."""
        return build_coordinates(self.target, self.regulators, self.covariates)

    def build_coefficient_table(self) -> pd.DataFrame:
        """Return the summary of `beta`, with a row per regulator."""
        return self.summaries["beta"].set_axis(pd.Index(self.regulators, name="regulator")).copy()

    def build_effect_table(self) -> pd.DataFrame:
        """Return the total and the direct effect on the target of each covariate column."""
        index = pd.Index(self.covariates, name="covariate")
        variables = {"total": "effect", "direct": "direct_effect"}
        tables = {kind: self.summaries[name].set_axis(index) for kind, name in variables.items()}
        table = pd.concat(tables, names=["effect"])
        table = table.assign(reference=list(map(str, table["reference"])))
        return table[["reference", *table.columns.drop("reference")]].reset_index("effect")

    def build_regression_data(self) -> RegressionData:
        """Return the data and priors of the fit."""
        stored = self.stored_data
        no_columns = sparse.csc_matrix((len(stored["log_size"]), 0))
        return RegressionData(
            counts=stored["counts"].astype(np.float64),
            log_size_factors=stored["log_size"],
            covariates=stored.get("covariates", no_columns).toarray(),
            covariate_keys=np.array(list(stored.get("keys", ())), dtype=object),
            priors=self.params["priors"],
            confounders=stored.get("confounders", no_columns).toarray().astype(np.float64),
            size_factor_variance=float(stored.get("size_factor_variance", 0)),
        )


@dataclass(frozen=True)
class SchirmResult:
    """The fits under one key of `.uns`."""

    #: By target, oldest first.
    fits: Mapping[str, TargetFit] = field(default_factory=dict)

    @classmethod
    def from_uns(cls, entry: Mapping[str, Any]) -> Self:
        """Read an entry of `.uns`, in any format up to the current one."""
        fits = [TargetFit.from_uns(entry["fits"][index]) for index in sorted(entry["fits"], key=int)]
        return cls({fit.target: fit for fit in fits})

    @classmethod
    def read(cls, adata: AnnData, key: str, *, missing_ok: bool = False) -> Self:
        """Read ``.uns[key]``. With `missing_ok`, the result is empty if that holds no result of `tl.schirm`."""
        entry = adata.uns.get(key)
        if missing_ok and not (isinstance(entry, Mapping) and entry.get("tool") == TOOL):
            return cls()
        return cls.from_uns(storage.read_result(adata, key, TOOL))

    def to_uns(self) -> dict[str, Any]:
        """Return the entry of `.uns`. Fits are numbered, because a gene name may not be a valid key in a file."""
        fits = {str(index): fit.to_uns() for index, fit in enumerate(self.fits.values())}
        return {"tool": TOOL, "format_version": storage.FORMAT_VERSION, "fits": fits}

    def add_fit(self, fit: TargetFit) -> Self:
        """Return a result with `fit` as the newest, in place of any earlier fit of its target."""
        others = {target: other for target, other in self.fits.items() if target != fit.target}
        return type(self)(others | {fit.target: fit})

    def get_fit(self, target: str | None) -> TargetFit:
        """Return the fit of `target`, or the only fit if it is `None`."""
        if target is None and len(self.fits) > 1:
            raise ValueError(f"There are fits of several targets ({', '.join(self.fits)}). Choose one with `target`.")
        if target is not None and target not in self.fits:
            raise build_unknown_name_error("fit of the target", target, self.fits)
        return self.fits[next(iter(self.fits)) if target is None else target]
