"""The result of `tl.calibrate`: significant genes in comparisons that have no true effect."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._stats.fdr import select_significant_genes
from .ddboost import DDBoostResult
from .storage import FORMAT_VERSION, read_result

#: The target FDRs at which genes are counted, beside that of the fit.
TARGET_FDRS = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2)


def name_calibration(key: str) -> str:
    """Return the key in `.uns` of the calibration of the fit under `key`."""
    return f"{key}_calibration"


def count_genes_by_fdr(result: DDBoostResult, target_fdrs: np.ndarray) -> np.ndarray:
    """Count the significant genes: comparisons by `target_fdrs`."""
    rates = result.get_error_rates().astype(float)
    return np.array([[select_significant_genes(row, target_fdr=fdr).sum() for fdr in target_fdrs] for row in rates])


@dataclass(frozen=True)
class CalibrationResult:
    """The numbers of significant genes in a fit and in its null comparisons."""

    #: What was randomized.
    null: Literal["samples", "cells", "controls"]
    #: The FDR of the fit, which is among `target_fdrs`.
    fdr: float
    target_fdrs: np.ndarray
    #: Comparisons by `target_fdrs`.
    observed_counts: np.ndarray
    null_counts: np.ndarray

    @classmethod
    def read(cls, adata: AnnData, key: str) -> CalibrationResult:
        """Open the calibration of the fit under `key`."""
        if name_calibration(key) not in adata.uns:
            raise ValueError(f"The fit `key={key!r}` has no calibration. Run `sc_ddboost.tl.calibrate` first.")
        stored = read_result(adata, name_calibration(key), "calibrate")
        return cls(**{entry.name: stored[entry.name] for entry in fields(cls)})

    def to_uns(self) -> dict[str, Any]:
        """Return the stored form."""
        return {"tool": "calibrate", "format_version": FORMAT_VERSION, **asdict(self)}

    def build_table(self) -> pd.DataFrame:
        """Summarize the counts at each target FDR."""
        columns = {
            "n_dd_observed": self.observed_counts.mean(0),
            "n_dd_null": self.null_counts.mean(0),
            "n_dd_null_max": self.null_counts.max(0),
            "null_fdr": (self.null_counts > 0).mean(0),
        }
        table = pd.DataFrame(columns, index=pd.Index(self.target_fdrs, name="fdr"))
        table.attrs = {"null": str(self.null), "n_null_comparisons": len(self.null_counts)}
        return table
