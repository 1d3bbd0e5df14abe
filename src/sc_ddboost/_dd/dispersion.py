"""Negative binomial dispersions within samples and subtypes."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from .._core.numerics import divide, divide_or_default, kernel, log
from .._core.order_statistics import compute_median
from .pseudobulk import Pseudobulk

#: A smaller dispersion is indistinguishable from the Poisson's.
MIN_DISPERSION = 1e-3
#: The prior sd of a dispersion about its trend is this multiple of the trend, and at least this value.
TREND_CV, TREND_MIN_SD = 1.0, 0.1
#: The starting value of all dispersions, and the iterations that refine their weights and their trend.
INITIAL_DISPERSION, TREND_ITERATIONS = 0.3, 3
#: Trends are fitted in bins of expression with at least this many genes.
BIN_GENES, MAX_BINS = 100, 12


def sort_into_bins(mean: np.ndarray, max_bins: int = MAX_BINS) -> tuple[np.ndarray, np.ndarray]:
    """Return the genes in the order of their quantile bins of `mean`, and the bins' bounds in that order."""
    n_bins = min(max(len(mean) // BIN_GENES, 1), max_bins)
    if n_bins == 1:
        return np.arange(len(mean)), np.array([0, len(mean)])
    return _sort_by_bin(np.asarray(mean, float), np.sort(mean).astype(float, copy=False), n_bins)


@kernel
def _sort_by_bin(mean: np.ndarray, sorted_mean: np.ndarray, n_bins: int) -> tuple[np.ndarray, np.ndarray]:
    order, bounds = np.empty(len(mean) + 1, np.int64), np.zeros(n_bins + 1, np.int64)
    lower, n_genes, n_filled = -np.inf, np.uint64(0), 0
    for index in range(1, n_bins + 1):
        upper = sorted_mean[int(index / n_bins * (len(mean) - 1))]
        for g in range(len(mean)):
            order[n_genes] = g
            n_genes += np.uint64((lower < mean[g]) & (mean[g] <= upper))
        n_filled += upper > lower
        bounds[n_filled], lower = n_genes, upper
    return order[:-1], bounds[: n_filled + 1]


def split_by_expression(mean: np.ndarray, max_bins: int = MAX_BINS) -> list[np.ndarray]:
    """Return the indices of the genes in each quantile bin of `mean`. Tied genes share a bin."""
    order, bounds = sort_into_bins(mean, max_bins)
    return [order[start:stop] for start, stop in pairwise(bounds.tolist())]


@kernel
def _locate_among_bins(mean: np.ndarray, order: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return each gene's fractional bin index, by linear interpolation between the logs of the bins' medians."""
    n_bins, log_mean = len(bounds) - 1, np.empty(len(mean))
    centers, fractional_index = np.empty(n_bins), np.zeros(len(mean))
    for i in range(len(mean)):
        log_mean[i] = mean[order[i]]
    for index in range(n_bins):
        centers[index] = log(max(compute_median(log_mean[bounds[index] : bounds[index + 1]]), 1e-300))
    for g in range(len(mean)):
        log_mean[g] = log(max(mean[g], 1e-300))
    for index in range(n_bins - 1):
        lower, slope = centers[index], divide(1.0, centers[index + 1] - centers[index])
        for g in range(len(mean)):
            fractional_index[g] += min(max((log_mean[g] - lower) * slope, 0.0), 1.0)
    return fractional_index


@kernel
def _shrink_dispersions(
    excess: np.ndarray,
    baseline: np.ndarray,
    mean: np.ndarray,
    degrees_of_freedom: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    fractional_index: np.ndarray,
) -> np.ndarray:
    """Alternate between the genes' weighted estimates, their trend over the bins, and the shrinkage towards it."""
    n = len(fractional_index)
    dispersion, trend, levels = np.full(n, INITIAL_DISPERSION), np.full(n, INITIAL_DISPERSION), np.zeros(len(bounds))
    prior_precision, precision, bounded = np.empty(n), np.empty(n), np.empty(n)
    for _ in range(TREND_ITERATIONS):
        estimate, denominator, information = np.zeros(n), np.zeros(n), np.zeros(n)
        for k in range(len(mean)):
            subtype_df = degrees_of_freedom[k]
            for g in range(n):
                weight = 1 / (1 + dispersion[g] * mean[k, g]) ** 2
                estimate[g] += weight * excess[k, g]
                denominator[g] += weight * baseline[k, g]
                information[g] += weight * subtype_df * mean[k, g] ** 2
        for g in range(n):
            estimate[g] = divide(estimate[g], denominator[g])
            information[g] *= (denominator[g] > 0) / (2 * (1 + dispersion[g]) ** 2)
            prior_precision[g] = 1 / max(TREND_CV * trend[g], TREND_MIN_SD) ** 2
            precision[g] = information[g] * prior_precision[g] / (information[g] + prior_precision[g]) + 1e-12
            bounded[g] = min(estimate[g], trend[g] + 5 / np.sqrt(precision[g]))
        for index in range(len(bounds) - 1):
            weighted_sum = total = 0.0
            for i in range(bounds[index], bounds[index + 1]):
                weighted_sum += bounded[int(order[i])] * precision[int(order[i])]
                total += precision[int(order[i])]
            levels[index] = weighted_sum / total
        for g in range(n):
            index = int(fractional_index[g])
            trend[g] = max(levels[index] + (fractional_index[g] - index) * (levels[index + 1] - levels[index]), 0.0)
        for g in range(n):
            numerator = information[g] * estimate[g] + prior_precision[g] * trend[g]
            dispersion[g] = max(numerator / (information[g] + prior_precision[g]), MIN_DISPERSION)
    return dispersion


@kernel
def _sum_moments(moments: np.ndarray, exposure: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    sums = np.zeros((2, moments.shape[0], moments.shape[2]))
    for k in range(moments.shape[0]):
        for sample in range(moments.shape[1]):
            inverse, factor = divide(1.0, exposure[k, sample]), concentration[k, sample]
            for g in range(moments.shape[2] * (inverse > 0)):
                total, factorial_moment = np.float64(moments[k, sample, g, 0]), moments[k, sample, g, 1]
                poisson = total * (total - 1) * inverse
                sums[0, k, g] += factorial_moment - poisson
                sums[1, k, g] += poisson - factor * factorial_moment
    return sums


@dataclass(frozen=True)
class SubtypeMoments:
    """Sums over samples, by subtype and gene. They add up over disjoint sets of samples."""

    total: np.ndarray
    n_detected: np.ndarray
    #: Two sums whose expectations have the ratio φ, at any depth and for any distribution of the latent expression.
    excess: np.ndarray
    baseline: np.ndarray
    # By subtype, as columns.
    n_cells: np.ndarray
    degrees_of_freedom: np.ndarray
    exposure: np.ndarray

    @classmethod
    def from_pseudobulk(cls, pseudobulk: Pseudobulk) -> SubtypeMoments:
        """Sum over all samples of `pseudobulk`."""
        excess, baseline = _sum_moments(pseudobulk.sample_moments, pseudobulk.exposure, pseudobulk.concentration)
        by_subtype = pseudobulk.n_cells, np.maximum(pseudobulk.n_cells - 1, 0), pseudobulk.exposure
        columns = (table.sum(1, keepdims=True) for table in by_subtype)
        return cls(pseudobulk.subtype_totals, pseudobulk.n_detected.sum(1, dtype=float), excess, baseline, *columns)

    def __add__(self, other: SubtypeMoments) -> SubtypeMoments:
        return SubtypeMoments(*(getattr(self, name) + getattr(other, name) for name in self.__dataclass_fields__))

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean count per unit of size factor, by subtype and gene."""
        return divide_or_default(self.total, self.exposure)

    @cached_property
    def overall_mean(self) -> np.ndarray:
        """The same over all subtypes."""
        return self.total.sum(0) / self.exposure.sum()

    @property
    def subtype_dispersion(self) -> np.ndarray:
        """The moment estimate of φ by subtype and gene, without shrinkage or bounds."""
        return divide_or_default(self.excess, self.baseline)

    @cached_property
    def dispersion(self) -> np.ndarray:
        """Each gene's φ, pooled over subtypes and shrunk towards the trend over expression."""
        bins = sort_into_bins(self.overall_mean)
        fractional_index = _locate_among_bins(self.overall_mean, *bins)
        return _shrink_dispersions(
            self.excess, self.baseline, self.mean, self.degrees_of_freedom[:, 0], *bins, fractional_index
        )

    @cached_property
    def variance_inflation(self) -> np.ndarray:
        """The ratio of each gene's observed variance to that under `dispersion`, where it exceeds 1."""
        observed, baseline = (self.total + self.excess).sum(0), np.maximum(self.baseline, 0).sum(0)
        return np.maximum(divide_or_default(observed, self.total.sum(0) + self.dispersion * baseline), 1)


@kernel
def compute_variance_ratio(observed: np.ndarray, modeled: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Return the ratio of the `observed` variance of two conditions (first axis) to the `modeled` one.

    Those are conditions by subtypes by genes, and `exposure` is conditions by subtypes. Pooling misses an outlying cell
    in the smaller condition, and Welch's weights miss a smaller condition that happens to have none, so the larger
    ratio is returned.
    """
    ratio = np.empty(observed.shape[1:])
    for k in range(len(ratio)):
        first, second = divide(1.0, exposure[0, k] ** 2), divide(1.0, exposure[1, k] ** 2)
        for g in range(ratio.shape[1]):
            pooled = divide(observed[0, k, g] + observed[1, k, g], modeled[0, k, g] + modeled[1, k, g])
            welch = first * observed[0, k, g] + second * observed[1, k, g]
            ratio[k, g] = max(pooled, divide(welch, first * modeled[0, k, g] + second * modeled[1, k, g]))
    return ratio
