"""The result of `tl.calibrate` as a table."""

import pandas as pd
from anndata import AnnData

from .._results.calibration import CalibrationResult


def calibration(adata: AnnData, *, key: str = "ddboost") -> pd.DataFrame:
    """Tabulate the significant genes of a fit beside those of its null comparisons.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.calibrate`.
    key
        The `key_added` of the fit.

    Returns
    -------
    By target `fdr`:

    `n_dd_observed`, `n_dd_null`, `n_dd_null_max`
        The mean number of significant genes in a comparison of the fit, and its mean and maximum in the null ones.
    `null_fdr`
        The fraction of null comparisons with any significant gene. All their genes are false, so this is their FDR.

    `.attrs` has `n_null_comparisons`, and `null`: whether `"samples"`, `"cells"` or `"controls"` were randomized.
    """
    return CalibrationResult.read(adata, key).build_table()
