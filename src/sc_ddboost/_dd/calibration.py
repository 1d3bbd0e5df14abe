"""Variances that make z-scores standard normal under the null, although few samples measure them."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri, softmax

from .._core.numerics import kernel, log
from .._stats.mixture import compute_relative_likelihood, compute_responsibilities, run_em_steps
from .._stats.size_factors import NORMALIZATION_GENES, select_highest_mean_genes
from .variance_components import ContrastFit

#: The values of a gene's variance scale t. With more degrees of freedom than this, the grid would be too coarse.
VARIANCE_SCALES, MAX_GRID_DF = np.geomspace(2.0**-6, 2.0**8, 22).astype(np.float32), 40
#: The fraction of the prior of t that stays flat, and the EM steps that fit the rest. Early stopping smooths it.
FLAT_FRACTION, PRIOR_EM_STEPS = 0.002, 50
#: The calibration is computed at z-scores within this range, and is constant outside it.
Z_SCORE_RANGE = (0.5, 30.0)
#: True effects raise the log median squared z-score by an exponential amount: a small one where they are sparse, and a
#: large one where they are dense. These are the two means, and the range of the prior probability of dense effects.
EFFECT_INFLATIONS, PROB_DENSE_RANGE = np.array([0.03, 0.7]), (0.003, 0.9)
#: The prior scale of the chance inflation, per unit of the variance's biological fraction.
PRIOR_CHANCE_SCALE = 0.3
#: The least degrees of freedom of the empirical null. With fewer, its tails would take any response for chance.
MIN_NULL_DF = 3
#: The empirical null needs this many genes.
MIN_NULL_GENES = 50
#: The empirical null is fitted within this many of its sds, where a squared standard normal has this median.
CENTRAL_Z_SCORE, CENTRAL_MEDIAN = 2.5, 0.4419
CENTRAL_ITERATIONS = 8
#: The relative standard error of that variance, times the root of the number of genes.
CENTRAL_RELATIVE_SD = 2.3
#: The bulk variance is that of the most precise quarter of the genes, within these numbers.
BULK_GENE_RANGE = (250, 1000)


def integrate_variance_scale(
    fit: ContrastFit, deviation: np.ndarray, degrees_of_freedom: float, bins: list[np.ndarray]
) -> np.ndarray:
    """Return the variance under which `deviation` has the tail probability that it has with t integrated out.

    The prior of t is estimated without a parametric form in each of the `bins` of genes, so it keeps the heavy tail of
    genes that differ by genotype.
    """
    variance, is_estimable = np.full(len(deviation), np.inf), np.isfinite(fit.sampling_variance)
    half_df = np.float32(min(degrees_of_freedom, MAX_GRID_DF) / 2)
    flat = np.full(len(VARIANCE_SCALES), 1 / len(VARIANCE_SCALES))
    for genes in (genes[is_estimable[genes]] for genes in bins):
        arrays = fit.biological_fraction, fit.mean_square, fit.sampling_variance, fit.biological_variance, deviation
        fraction, mean_square, sampling, biological, size = (np.abs(x[genes], dtype=np.float32) for x in arrays)
        expected = 1 + (VARIANCE_SCALES[:, None] - 1) * np.minimum(fraction, 1)
        likelihood = compute_relative_likelihood(-half_df * (np.log(expected) + mean_square / expected).T)
        prior = run_em_steps(likelihood, flat, flat * (1 + FLAT_FRACTION * len(genes)), PRIOR_EM_STEPS)
        weights = compute_responsibilities(likelihood, prior.astype(np.float32)).T
        sds = np.sqrt(sampling * fit.skewness_factor[genes] + VARIANCE_SCALES[:, None] * biological)
        typical_sd = (weights * sds).sum(0)
        size = typical_sd * np.clip(size / typical_sd, *Z_SCORE_RANGE)
        is_relevant, tail = weights > 1e-12, np.zeros(sds.shape)
        tail[is_relevant] = ndtr((-size / sds)[is_relevant])
        variance[genes] = (size / ndtri((weights * tail).sum(0))) ** 2
    return variance


@kernel
def compress_z_scores(z_scores: np.ndarray, limit: float) -> np.ndarray:
    """Return ``limit * arcsinh(z_scores / limit)`` for a contiguous array, with 0 for NaN."""
    values, compressed = z_scores.ravel(), np.empty(z_scores.size, z_scores.dtype)
    for i in range(len(values)):
        size = 0.0 if np.isnan(values[i]) else abs(values[i]) / limit
        compressed[i] = np.copysign(limit * log(size + np.sqrt(1 + size * size)), values[i])
    return compressed.reshape(z_scores.shape)


def estimate_central_variance(z_scores: np.ndarray) -> float:
    """Return the variance of the central `z_scores`, which a minority of clear effects does not change."""
    squares, variance = np.sort(z_scores**2), 1.0
    for _ in range(CENTRAL_ITERATIONS):
        variance = squares[np.searchsorted(squares, CENTRAL_Z_SCORE**2 * variance) // 2] / CENTRAL_MEDIAN + 1e-12
    return float(variance)


def estimate_bulk_variance(z_scores: np.ndarray, variance: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the central variance of the precisely measured genes, which dense effects raise, and their indices."""
    genes = select_highest_mean_genes(-variance, int(np.clip(len(variance) // 4, *BULK_GENE_RANGE)))
    genes = genes[np.isfinite(variance[genes])]
    return estimate_central_variance(z_scores[genes]) if len(genes) else 1.0, genes


@dataclass(frozen=True)
class EmpiricalNull:
    """The distribution of the log median squared z-score under the null: Student's t with this scale.

    Samples vary along a few shared factors, so all z-scores of a contrast are inflated or deflated together.
    """

    scale: float
    degrees_of_freedom: float

    @classmethod
    def from_residuals(cls, residuals: np.ndarray, fit: ContrastFit, degrees_of_freedom: float) -> EmpiricalNull:
        """Derive it from the eigenvalues of the residuals' covariance, as a null contrast is a random rotation."""
        genes = _select_precise_genes(fit.variance)
        rows = residuals[:, genes] / np.sqrt(np.maximum(fit.mean_square[genes], 1))
        gram = rows @ rows.T
        eigenvalue_variance = degrees_of_freedom * (gram**2).sum() / max(np.trace(gram) ** 2, 1e-300) - 1
        variance = 2 * max(eigenvalue_variance, 0) / (degrees_of_freedom + 2)
        prior_variance = (PRIOR_CHANCE_SCALE * fit.biological_fraction[genes].sum() / max(len(genes), 1)) ** 2 + 1e-4
        scale = np.sqrt(variance + (prior_variance - variance) / degrees_of_freedom)
        return cls(scale, max(degrees_of_freedom, MIN_NULL_DF))

    def estimate_inflation(self, z_scores: np.ndarray, prob_dense: float) -> float:
        """Return the factor, at least 1, by which chance rather than true effects inflates the squared `z_scores`."""
        if len(z_scores) < MIN_NULL_GENES:
            return 1.0
        observed = np.log(estimate_central_variance(z_scores))
        chance = np.linspace(min(observed, 0) - 6 * self.scale, observed, 400)
        scale = np.hypot(self.scale, CENTRAL_RELATIVE_SD / np.sqrt(len(z_scores)))
        log_density = -(self.degrees_of_freedom + 1) / 2 * np.log1p((chance / scale) ** 2 / self.degrees_of_freedom)
        prob_dense = np.clip(prob_dense, *PROB_DENSE_RANGE)
        log_prior = np.log(np.array([1 - prob_dense, prob_dense]) / EFFECT_INFLATIONS)[:, None]
        posterior = softmax(log_density + log_prior - (observed - chance) / EFFECT_INFLATIONS[:, None]).sum(0)
        return float(np.exp(max(posterior @ chance, 0) * (self.scale / scale) ** 2))


def _select_precise_genes(variance: np.ndarray) -> np.ndarray:
    genes = select_highest_mean_genes(1 / variance, NORMALIZATION_GENES)
    return genes[np.isfinite(variance[genes])]


def calibrate_variance(
    fit: ContrastFit,
    deviation: np.ndarray,
    degrees_of_freedom: float,
    bins: list[np.ndarray],
    null: EmpiricalNull,
    prob_dense: float,
) -> np.ndarray:
    """Return the variance that makes `deviation` standard normal under the null."""
    variance = integrate_variance_scale(fit, deviation, degrees_of_freedom, bins)
    for genes in (genes[np.isfinite(variance[genes])] for genes in bins):
        variance[genes] *= null.estimate_inflation(deviation[genes] / np.sqrt(variance[genes]), prob_dense)
    return variance
