"""Stored SCHiRM fits as tables, as draws, and as PyMC models."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr
from anndata import AnnData

from .._regression.model import DIMS
from .._results.schirm import SchirmResult

if TYPE_CHECKING:
    import pymc as pm


def schirm(adata: AnnData, target: str | None = None, *, covariates: bool = False, key: str = "schirm") -> pd.DataFrame:
    """Tabulate the coefficients of :func:`~sc_ddboost.tl.schirm`.

    Parameters
    ----------
    adata
        Holds the fits.
    target
        The target of the fit. By default all; if there are several, a first column `target` identifies them.
    covariates
        Return the covariates' effects on the target's natural log rate instead. Each has two rows, distinguished by
        `effect`: ``"total"``, and ``"direct"``, which holds the regulators fixed. `reference` is the level that it is
        compared with; for a continuous covariate it is empty, and the effect is per unit.
    key
        The `key_added` of the fit.

    Returns
    -------
    A row for each regulator, in the order given to the fit, with the columns:

    `mean`, `sd`
        Of the coefficient's posterior. The absolute mean is the paper's second score.
    `lower`, `upper`
        The central 95% interval.
    `prob_positive`
        The probability that the coefficient is above zero.
    `score`
        The probability of the likelier sign, the paper's first score. Above 0.975, the interval excludes zero.
    `r_hat`, `ess`
        The sampler's R-hat and bulk effective sample size; NaN for ``method="laplace"``.

    After a fit with `sample_key`, `sd` is at least the jackknife standard error over samples, and the interval and the
    probabilities are those of a t distribution with that scale.
    """
    result = SchirmResult.read(adata, key)
    fits = list(result.fits.values()) if target is None else [result.get_fit(target)]
    if covariates:
        tables = {fit.target: fit.build_effect_table() for fit in fits if fit.covariates}
    else:
        tables = {fit.target: fit.build_coefficient_table() for fit in fits}
    if not tables:
        raise ValueError("The fit has no covariates. Pass `covariates` to `tl.schirm`.")
    if len(fits) == 1:
        return next(iter(tables.values()))
    return pd.concat(tables, names=["target"]).reset_index("target")


def posterior(adata: AnnData, target: str | None = None, *, key: str = "schirm") -> xr.DataTree:
    """Return the draws of :func:`~sc_ddboost.tl.schirm`, for ArviZ's summaries and plots.

    Parameters
    ----------
    adata
        Holds the fits.
    target
        The target of the fit; needed if there are several.
    key
        The `key_added` of the fit.

    Returns
    -------
    A tree with the groups `sample_stats` (`diverging`) and `posterior`. Both models have `beta0`, `beta`, `log_mu` and
    `alpha`. In the full model `alpha` is per gene, and there are the regulators' `correlation` and
    `partial_correlation` (given the regulators before both), and with covariates their `effect` on each gene and
    `direct_effect` on the target, and `confounder_effect`. The draws do not include the variation between the samples
    of `sample_key`. For ``method="laplace"`` the draws are independent ones from the approximation.
    """
    fit = SchirmResult.read(adata, key).get_fit(target)
    dims, sample = DIMS[fit.model], ["chain", "draw"]
    diverging = xr.Dataset({"diverging": (sample, np.array(fit.diverging))})
    diverging = diverging.assign_coords({dim: np.arange(size) for dim, size in diverging.sizes.items()})
    draws = xr.Dataset(
        {name: (sample + dims[name], fit.draws[name].astype(np.float64)) for name in dims if name in fit.draws},
        coords=diverging.coords,
    )
    draws = draws.assign_coords({dim: names for dim, names in fit.coordinates.items() if dim in draws.dims})
    if "confounder" in draws.dims:
        draws = draws.assign_coords(confounder=np.arange(draws.sizes["confounder"]))
    return xr.DataTree.from_dict({"posterior": draws, "sample_stats": diverging})


def schirm_model(adata: AnnData, target: str | None = None, *, key: str = "schirm") -> pm.Model:
    """Return the model of a fit as plain PyMC, with every latent rate, to change or to simulate from.

    Parameters
    ----------
    adata
        Holds the fits, and with them the data that they used.
    target
        The target of the fit; needed if there are several.
    key
        The `key_added` of the fit.

    Returns
    -------
    A model with the variables of :func:`~sc_ddboost.get.posterior`, the standard normal `noise` behind each cell's log
    rates, and the observed `counts` (cell by gene, target last). Fractional counts enter as a potential, which can be
    sampled but not simulated from.
    """
    from .._regression.pymc_model import build_pymc_model  # PyMC takes seconds to import

    fit = SchirmResult.read(adata, key).get_fit(target)
    return build_pymc_model(fit.build_regression_data(), fit.model, fit.coordinates)
