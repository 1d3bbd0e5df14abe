"""The posterior of a log fold change, from which its test, its interval and its score all follow."""

from dataclasses import dataclass

import numpy as np

from .._core.numerics import kernel
from .._core.order_statistics import compute_median
from .._stats.shrinkage import Predictor, fit_stratified_mixture
from .dispersion import split_by_expression
from .variance_components import ContrastFit

#: The least and the greatest number of prior sds, each of which is twice the previous one.
PRIOR_SD_COUNTS = (6, 9)
#: The smallest prior sd in standard errors, and the null's pseudo-count as a fraction of the genes. Dense effects
#: change nearly all genes a little. Among sparse ones, a tiny one counts as null.
DENSE_PRIOR, SPARSE_PRIOR = (0.75, 0.001), (2.5, 0.2)
#: A sign must hold in a replication with this many cells or samples per condition, or this multiple of the study's if
#: that is more. Programs can predict the signs of effects that are too small for any such study to confirm.
REPLICATION_CELLS, REPLICATION_SAMPLES, MIN_REPLICATION_RATIO = 800, 6, 2.0
#: The bins of precision with their own mixture weights.
N_STRATA = 4
#: The score is the log fold change over its sd with this much added in quadrature, so that among precisely measured
#: genes the larger change ranks first.
SCORE_SD = 0.1


@dataclass(frozen=True)
class EffectEstimates:
    """A calibrated contrast for each gene. A gene that cannot be tested has a z-score of NaN."""

    z_score: np.ndarray
    #: The log fold change per unit of z-score, and the variance of the estimated log fold change.
    slope: np.ndarray
    variance: np.ndarray
    #: The standard error of the z-score's numerator.
    standard_error: np.ndarray

    @classmethod
    def from_fit(cls, fit: ContrastFit, variance: np.ndarray) -> EffectEstimates:
        """Combine a fit with the calibrated `variance` of its estimates."""
        arrays = fit.estimate, fit.log_fold_change, fit.sampling_variance, fit.skewness_factor, fit.wald_variance
        return cls(*_standardize_estimates(*arrays, variance))


@kernel
def _standardize_estimates(
    estimate: np.ndarray,
    log_fold_change: np.ndarray,
    sampling_variance: np.ndarray,
    skewness_factor: np.ndarray,
    wald_variance: np.ndarray,
    variance: np.ndarray,
) -> np.ndarray:
    """Return the fields of :class:`EffectEstimates`, as rows."""
    results = np.empty((4, len(variance)), np.float32)
    for g in range(len(variance)):
        error = np.sqrt(variance[g])
        slope = error * (abs(log_fold_change[g]) + error) / (abs(estimate[g]) + error)
        # For an on/off gene, Wald's variance describes the open end of the interval and the test the end towards zero.
        wald = max(variance[g] - sampling_variance[g] * skewness_factor[g], 0.0) + wald_variance[g]
        missing = 0.0 if error < np.inf else np.nan
        results[0, g], results[1, g] = estimate[g] / error + missing, slope + missing
        results[2, g], results[3, g] = min(wald, np.sqrt(wald) * slope) + missing, error + missing
    return results


@dataclass(frozen=True)
class EffectPosterior:
    """By gene, with NaN for a gene that cannot be tested."""

    local_fdr: np.ndarray
    #: Given that the gene changed: the probability of a wrong sign, and the mean and sd of the log fold change.
    sign_error: np.ndarray
    mean: np.ndarray
    sd: np.ndarray


def compute_replication_variance(n_units: np.ndarray, *, replicated: bool) -> float:
    """Return the variance of the reference replication, relative to a study with `n_units` in its two conditions."""
    sizes = np.maximum(REPLICATION_SAMPLES if replicated else REPLICATION_CELLS, MIN_REPLICATION_RATIO * n_units)
    return float((1 / sizes).sum() / (1 / n_units).sum())


def fit_effect_posterior(
    effects: EffectEstimates,
    replication_variance: np.ndarray | float,
    predictor: Predictor | None = None,
    *,
    is_dense: bool = False,
    n_strata: int = N_STRATA,
) -> EffectPosterior:
    """Shrink the estimates, with any `predictor` on the scale of their z-scores."""
    min_sd, null_fraction = DENSE_PRIOR if is_dense else SPARSE_PRIOR
    is_tested, summaries = np.isfinite(effects.z_score), np.full((4, len(effects.z_score)), np.nan)
    genes = slice(None) if is_tested.all() else np.flatnonzero(is_tested)
    if is_tested.any():
        z_score, standard_error = effects.z_score[genes], effects.standard_error[genes]
        # Precisely measured genes have smaller fold changes and larger z-scores: the prior lies between the two scales.
        scale = np.sqrt(compute_median(standard_error.astype(float)) / standard_error)
        n_sds = np.clip(np.ceil(np.log2(1 + np.abs(z_score / scale).max() / min_sd)), *PRIOR_SD_COUNTS)
        posterior = fit_stratified_mixture(
            z_score,
            min_sd * 2.0 ** np.arange(n_sds),
            scale,
            split_by_expression(-standard_error, n_strata),
            predictor=None if predictor is None else _standardize_predictor(predictor, genes),
            null_fraction=null_fraction,
            sign_variance=np.broadcast_to(np.float32(replication_variance), len(effects.z_score))[genes],
        )
        mean, variance = posterior.nonnull_mean * effects.slope[genes], posterior.nonnull_variance
        summaries[:, genes] = (
            posterior.local_fdr,
            posterior.sign_error,
            mean,
            np.sqrt(variance * effects.variance[genes]),
        )
    return EffectPosterior(*summaries)


def _standardize_predictor(predictor: Predictor, genes: np.ndarray | slice) -> Predictor | None:
    value, variance, covariance = (values[genes] for values in vars(predictor).values())
    if (typical := compute_median(variance.astype(float))) < 1e-12:
        return None
    return Predictor(value / np.sqrt(typical), np.maximum(variance / typical, 0.1), covariance / np.sqrt(typical))


def compute_score(mean: np.ndarray, sd: np.ndarray, local_fdr: np.ndarray) -> np.ndarray:
    """Return a signed z-like statistic: the posterior mean of the log fold change over its regularized sd.

    `mean` and `sd` are conditional on a change.
    """
    prob = 1 - local_fdr
    return prob * mean / np.sqrt(prob * (sd**2 + local_fdr * mean**2) + SCORE_SD**2)
