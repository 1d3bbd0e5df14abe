"""Differential abundance: the subtypes' cell counts under the design, as two effective multinomial samples."""

import numpy as np
from scipy.special import betaincinv, chdtrc, chdtri, ndtri, stdtrit

from .._core.numerics import divide_or_default
from .._stats.design import Comparison
from .calibration import integrate_variance_scale
from .count_response import CountResponse
from .variance_components import MixedModel, Observations

#: A typical variance of a subtype's log abundance between samples. It sets weights, and is not assumed.
ABUNDANCE_VARIANCE = 0.1


def compute_effective_counts(n_cells: np.ndarray, comparison: Comparison) -> np.ndarray:
    """Reduce the cell counts (samples of the comparison by subtypes) to the reference's and the group's.

    With replicates or covariates the proportions are the adjusted ones, and the totals are scaled down until Pearson's
    statistic for two multinomials is as improbable as the test of the design found the change.
    """
    pooled = comparison.condition_indicators @ n_cells
    is_present = pooled.sum(0) > 0
    if len(n_cells) == 2 or is_present.sum() < 2:
        return pooled
    log_fold_change, statistic = _test_abundance(n_cells[:, is_present], comparison)
    totals = pooled.sum(1, keepdims=True)
    relative = np.exp(np.outer([0, 1], log_fold_change))
    counts = pooled.sum(0)[is_present] * relative / (totals * relative).sum(0)
    counts *= totals / counts.sum(1, keepdims=True)
    expected = totals * counts.sum(0) / totals.sum()
    pearson = ((counts - expected) ** 2 / expected).sum()
    pooled[:, is_present] = counts / max(1, (pearson + 1e-6) / (statistic + 1e-6))
    return pooled


def _fit_abundance_model(n_cells: np.ndarray, comparison: Comparison) -> tuple[MixedModel, Observations]:
    """Treat the subtypes as genes. Each is measured against the typical one, so that the largest does not move all."""
    totals = n_cells.sum(1)
    expected = np.outer(totals, n_cells.sum(0)) / totals.sum()
    weights = 1 / (1 / expected + ABUNDANCE_VARIANCE)
    offset = totals * np.exp(np.average(np.log((n_cells + 0.5) / (expected + 0.5)), axis=1, weights=weights))
    count, poisson_factor = n_cells[:, None], 1 - 1 / n_cells.shape[1]
    response = CountResponse(count, offset[:, None, None], poisson_factor, np.zeros(1), poisson_factor * count)
    variance = ABUNDANCE_VARIANCE * comparison.replicated
    model = MixedModel(comparison, variance, variance * comparison.has_donor_effect, np.ones(len(totals)))
    return model, response.observe(model)


def estimate_abundance_variance(n_cells: np.ndarray, comparison: Comparison) -> float:
    """Return the typical variance of a subtype's log abundance between samples, beyond that of sampling cells."""
    n_cells = n_cells[:, n_cells.any(0)]
    if not comparison.replicated or n_cells.shape[1] < 2:
        return 0.0
    model, observations = _fit_abundance_model(n_cells, comparison)
    return model.update(observations).update(observations).sample_variance


def _test_abundance(n_cells: np.ndarray, comparison: Comparison) -> tuple[np.ndarray, float]:
    """Return each subtype's log fold change, and a statistic that is χ² on K - 1 degrees of freedom under the null."""
    n_subtypes, (model, observations) = n_cells.shape[1], _fit_abundance_model(n_cells, comparison)
    fits, _, rows = model.fit_contrast(observations, [comparison])
    fit, overlap = fits[0], n_subtypes / (n_subtypes - 1)
    variances, residual_df = fit.variance, comparison.residual_df
    if comparison.replicated:
        variances = integrate_variance_scale(fit, fit.estimate, residual_df, [np.arange(n_subtypes)])
        if residual_df > 1:  # subtypes that vary together, as those of a lineage do, count as fewer (Satterthwaite)
            rows = divide_or_default(rows[:, 0], np.sqrt(fit.mean_square))
            squares = ((rows.T @ rows) ** 2).sum() - n_subtypes - n_subtypes * (n_subtypes - 1) / residual_df
            overlap = max(overlap, 1 + squares / (1 - 1 / residual_df) / n_subtypes)
    statistic = (fit.estimate**2 / variances).sum() / overlap
    tail = chdtrc(n_subtypes / overlap, statistic)
    return fit.log_fold_change, float(chdtri(n_subtypes - 1, tail) if tail > 1e-300 else statistic)


def compute_proportion_intervals(n_cells: np.ndarray, samples: np.ndarray, *, replicated: bool) -> np.ndarray:
    """Return the subtypes' proportions in some `samples` with 95% bounds: three by subtypes.

    With replicates a proportion is the mean over the samples, and its Jeffreys interval is that of a binomial sample
    with the effective size that their variance implies (Korn and Graubard).
    """
    n_cells = n_cells[samples]
    size, proportion = np.full(n_cells.shape[1], n_cells.sum()), n_cells.sum(0) / n_cells.sum()
    if replicated and len(n_cells) > 1:
        by_sample = n_cells / n_cells.sum(1, keepdims=True)
        proportion = by_sample.mean(0)
        variance = by_sample.var(0, ddof=1) / len(n_cells) * (stdtrit(len(n_cells) - 1, 0.975) / ndtri(0.975)) ** 2
        size = np.minimum(size, divide_or_default(proportion * (1 - proportion), variance, np.inf))
    lower, upper = betaincinv(size * proportion + 0.5, size * (1 - proportion) + 0.5, [[0.025], [0.975]])
    return np.array([proportion, np.minimum(lower, proportion), np.maximum(upper, proportion)])
