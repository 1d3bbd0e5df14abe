"""Both models as plain PyMC, with every latent rate a random variable."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms

from .design import EFFECT_SD
from .full_model import INTERCEPT_SD, LKJ_SHAPE, LOG_VARIANCE_MEAN, LOG_VARIANCE_SD
from .model import RegressionData

_MAX_LOG_RATE = 35.0  # far above any count; the vague priors would otherwise overflow NumPy's Poisson generator


def build_pymc_model(data: RegressionData, model: str, coords: dict[str, list[str]]) -> pm.Model:
    """Build the model. A fit stores its free variables under the same names, except those with a value per cell."""
    counts = data.counts.T
    sizes = {"cell": len(counts), "confounder": data.confounders.shape[1]}
    all_coords = {dim: range(size) for dim, size in sizes.items()} | coords
    # `model=None` keeps this model from nesting in one that the caller has open.
    with pm.Model(coords={dim: names for dim, names in all_coords.items() if names}, model=None) as pymc_model:
        beta0 = pm.Normal("beta0", 0, data.priors["beta0_sd"])
        beta = pm.Normal("beta", 0, data.priors["beta_sd"], dims="regulator")
        noise = pm.Normal("noise", dims=("cell", "gene"))
        inputs, residual = (
            _build_published_terms(data, noise) if model == "paper" else _build_full_terms(data, noise, beta)
        )
        target = beta0 + inputs @ beta + residual
        log_rate = pt.concatenate([inputs, target[:, None]], axis=1) + data.log_size_factors[:, None]
        if data.size_factor_variance:
            log_rate += pm.Normal("size_factor_error", 0, data.size_factor_variance**0.5, dims="cell")[:, None]
        log_rate = pt.minimum(log_rate, _MAX_LOG_RATE)
        if np.array_equal(counts, counts.round()):
            pm.Poisson("counts", pt.exp(log_rate), observed=counts.astype(np.int64), dims=("cell", "gene"))
        else:  # `pm.Poisson` would truncate fractional counts
            pm.Potential("counts", (counts * log_rate - pt.exp(log_rate)).sum())
    return pymc_model


def _build_published_terms(data: RegressionData, noise: Any) -> tuple[Any, Any]:
    """Return the regulators' log rates, and the other terms of the target's log rate."""
    log_mu = pm.Normal("log_mu", data.priors["log_mu_mean"], data.priors["log_mu_sd"], dims="regulator")
    variance = pt.log1p(pm.HalfNormal("alpha", data.priors["alpha_sd"]))
    return log_mu - variance / 2 + pt.sqrt(variance) * noise[:, :-1], pt.sqrt(variance) * noise[:, -1]


def _build_full_terms(data: RegressionData, noise: Any, beta: Any) -> tuple[Any, Any]:
    """As `_build_published_terms`."""

    def build_dispersion(mean: Any, sd: Any, size: Any) -> Any:
        return pt.exp(pm.LogNormal.dist(mean, sd, size=size)) - 1

    prior = (LOG_VARIANCE_MEAN, LOG_VARIANCE_SD)
    variance = pt.log1p(pm.CustomDist("alpha", *prior, dist=build_dispersion, transform=transforms.log, dims="gene"))
    log_mu = pm.Normal("log_mu", variance[:-1] / 2, INTERCEPT_SD, dims="regulator")
    deviation = noise[:, :-1] @ _build_correlation_factor(data.n_regulators).T * pt.sqrt(variance[:-1])
    inputs, residual = log_mu - variance[:-1] / 2 + deviation, pt.sqrt(variance[-1]) * noise[:, -1]
    if data.confounders.size:
        confounder_effect = pm.Normal("confounder_effect", 0, EFFECT_SD, dims=("gene", "confounder"))
        shift = pt.as_tensor(data.confounder_residuals) @ confounder_effect.T
        inputs, residual = inputs + shift[:, :-1], residual + shift[:, -1] - shift[:, :-1] @ beta
    if not len(data.covariate_keys):
        return inputs, residual
    root = data.covariate_basis.to_effects.T * data.covariate_basis.prior_sd
    effect = pm.MvNormal("effect", np.zeros(len(root)), cov=root @ root.T, dims=("gene", "covariate"))
    direct_effect = pm.Deterministic("direct_effect", effect[-1] - beta @ effect[:-1], dims="covariate")
    centred = pt.as_tensor(data.covariates - data.covariates.mean(0))
    return inputs + centred @ effect[:-1].T, residual + centred @ direct_effect


def _build_correlation_factor(m: int) -> Any:
    """Return the Cholesky factor of an LKJ matrix, through its independent partial correlations (a C-vine)."""
    if m == 1:
        return pt.eye(1)

    def build_symmetric_beta(shape: Any, size: Any) -> Any:
        return 2 * pm.Beta.dist(shape, shape, size=size) - 1

    rows, columns = np.tril_indices(m, -1)
    shape, bounds = LKJ_SHAPE + (m - 2 - columns) / 2, transforms.Interval(-1, 1)
    partial = pm.CustomDist("partial_correlation", shape, dist=build_symmetric_beta, transform=bounds, dims="pair")
    lower = pt.set_subtensor(pt.zeros((m, m))[rows, columns], partial)
    log_residual_variance = pt.log1p(-(lower**2))
    factor = (lower + pt.eye(m)) * pt.exp((pt.cumsum(log_residual_variance, axis=1) - log_residual_variance) / 2)
    pm.Deterministic("correlation", (factor @ factor.T)[rows, columns], dims="pair")
    return factor
