"""Log fold changes of counts: within subtypes, and over all cells."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.numerics import divide, divide_or_default, kernel
from .._stats.size_factors import NORMALIZATION_GENES, estimate_normalization_factors, select_highest_mean_genes
from .count_response import CountObservations, CountResponse
from .dispersion import SubtypeMoments
from .pseudobulk import ConditionSums, Pseudobulk
from .variance_components import MixedModel

#: In a subtype of this many cells, the dispersion is at least half of the pooled one.
DISPERSION_CELLS = 5
#: The least ratio of a gene's subtype means, so that a sample without the expressing subtype is no missing value.
MIN_RELATIVE_MEAN = 1e-4


@kernel
def _estimate_dispersions(sums: ConditionSums) -> np.ndarray:
    """Return the dispersion about each condition's own mean, and then about a common one, by squared residuals."""
    _, n_subtypes, n_genes = sums.total.shape
    dispersions = np.empty((3, n_subtypes, n_genes))
    for k in range(n_subtypes):
        n_pooled = sums.n_cells[0, k] + sums.n_cells[1, k]
        inverse_pooled = divide(1.0, sums.exposure[0, k] + sums.exposure[1, k])
        within, common, poisson = np.zeros(n_genes), np.zeros(n_genes), np.zeros(n_genes)
        for c in range(2):
            n_cells, inverse, exposure_squares = (
                sums.n_cells[c, k],
                divide(1.0, sums.exposure[c, k]),
                sums.exposure_squares[c, k],
            )
            # Each cell gets the same weight at any depth, or the tails of a shallow condition would be missed.
            weight, correction = divide(n_cells, exposure_squares), divide(n_cells, n_cells - 1)
            for g in range(n_genes):
                total, squares, products = sums.total[c, k, g], sums.squares[c, k, g], sums.size_products[c, k, g]
                mean, common_mean = total * inverse, (sums.total[0, k, g] + sums.total[1, k, g]) * inverse_pooled
                residual = max(squares - 2 * mean * products + mean**2 * exposure_squares, 0.0) * correction
                dispersions[c, k, g] = divide(residual - total, mean**2 * exposure_squares)
                within[g] += weight * residual
                common[g] += weight * max(squares - 2 * common_mean * products + common_mean**2 * exposure_squares, 0.0)
                poisson[g] += weight * total
        for g in range(n_genes):
            common_mean = (sums.total[0, k, g] + sums.total[1, k, g]) * inverse_pooled
            score = common[g] * divide(n_pooled, n_pooled - 1)
            # The likelihood ratio statistic lies between the score statistic and Wald's.
            null = np.sqrt(score * min(max(within[g], score / 4), score))
            dispersions[2, k, g] = divide(null - poisson[g], common_mean**2 * n_pooled)
    return dispersions


@kernel
def _read_counts(
    moments: np.ndarray, genes: np.ndarray, dispersions: np.ndarray, concentration: np.ndarray, is_treatment: np.ndarray
) -> np.ndarray:
    """Return the totals, and their variances under each condition's dispersion: samples by subtypes by `genes`."""
    results = np.empty((2, moments.shape[1], len(moments), len(genes)))
    dispersion = np.empty((2, len(genes)))
    for k in range(len(moments)):
        for c in range(2):
            for j in range(len(genes)):
                dispersion[c, j] = max(dispersions[c, k, genes[j]], 0.0)
        for s in range(moments.shape[1]):
            c, factor = int(is_treatment[s]), concentration[k, s]
            for j in range(len(genes)):
                count = moments[k, s, np.uint64(genes[j]), 0]
                results[0, s, k, j], results[1, s, k, j] = count, count * (1 + dispersion[c, j] * factor * count)
    return results


@dataclass(frozen=True)
class CountModel:
    """The negative binomial model of the samples of one comparison."""

    pseudobulk: Pseudobulk
    moments: SubtypeMoments
    #: For each sample: the factor on its cells' size factors that gives the unchanged genes a ratio of 1.
    sample_factors: np.ndarray
    is_treatment: np.ndarray

    @classmethod
    def fit(cls, pseudobulk: Pseudobulk, is_treatment: np.ndarray, *, normalize: bool) -> CountModel:
        """Estimate the dispersions and, if `normalize`, the samples' normalization factors."""
        moments, factors = SubtypeMoments.from_pseudobulk(pseudobulk), np.ones(len(pseudobulk.group))
        if normalize:
            genes = select_highest_mean_genes(moments.overall_mean, NORMALIZATION_GENES)
            mean = moments.mean[:, genes]
            expected = pseudobulk.exposure.T @ mean
            excess = moments.dispersion[genes] * divide_or_default(pseudobulk.exposure_squares.T @ mean**2, expected**2)
            factors = estimate_normalization_factors(pseudobulk.sample_totals[:, genes], expected, excess)
        return cls(pseudobulk, moments, factors, is_treatment)

    @cached_property
    def exposure(self) -> np.ndarray:
        """The sums of the normalized size factors: samples by subtypes."""
        return (self.pseudobulk.exposure * self.sample_factors).T

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean count per unit of `exposure`: subtypes by genes."""
        return divide_or_default(self.moments.total, self.exposure.sum(0)[:, None])

    @cached_property
    def conditions(self) -> ConditionSums:
        """The sums in the reference and in the group."""
        return self.pseudobulk.sum_conditions(self.is_treatment)

    @cached_property
    def _dispersions(self) -> np.ndarray:
        return _estimate_dispersions(self.conditions)

    @cached_property
    def null_dispersion(self) -> np.ndarray:
        """The dispersion under permuted labels, which holds for any tails: subtypes by genes.

        A subtype of few cells cannot show its tails, so the gene's pooled dispersion bounds it from below.
        """
        bound = self.moments.dispersion * DISPERSION_CELLS / (DISPERSION_CELLS + self.moments.n_cells)
        return np.maximum(self._dispersions[2], bound)

    def _read_counts(self, genes: np.ndarray) -> np.ndarray:
        moments, concentration = self.pseudobulk.sample_moments, self.pseudobulk.concentration
        return _read_counts(moments, genes, self._dispersions, concentration, self.is_treatment)

    def observe_subtypes(self, genes: np.ndarray, model: MixedModel) -> CountObservations:
        """Observe the counts within each subtype."""
        count, observed = self._read_counts(genes)
        excess = np.multiply(self.null_dispersion.take(genes, 1), self.pseudobulk.concentration.T[..., None], order="C")
        return CountResponse(count, self.exposure[..., None], 1.0, excess, observed).observe(model)

    def observe_total(
        self, genes: np.ndarray, model: MixedModel, *, prob_composition: np.ndarray, abundance_variance: float
    ) -> CountObservations:
        """Observe the mean over all cells: the counts given the subtypes, times the effect of the sample's composition.

        That effect has the weight `prob_composition`, and is otherwise removed as chance. It weights all cells equally,
        whereas the counts weight them by size, which is more precise.
        """
        mean, retained, n_cells = self.mean.take(genes, 1), prob_composition[genes], self.pseudobulk.n_cells.T
        mean = np.maximum(mean, MIN_RELATIVE_MEAN * mean.max(0))
        count, observed = self._read_counts(genes).sum(2)
        predicted, sample_sizes = self.exposure @ mean, n_cells.sum(1, keepdims=True)
        relative, pooled = mean / (n_cells.sum(0) @ mean) * n_cells.sum(), n_cells.sum(0) / n_cells.sum()
        by_composition = np.maximum(n_cells @ relative / sample_sizes, 1e-6)
        offset = predicted / (1 + retained * (by_composition - 1))
        squares = self.exposure**2 * self.pseudobulk.concentration.T
        # Markers vary with the composition, from the sampling of cells and between samples. All subtypes together
        # measure the latter, whereas a gene's own few residuals can miss it in all markers at once.
        between = (pooled @ relative**2 - 1) / sample_sizes + abundance_variance * pooled**2 @ (relative - 1) ** 2
        between *= retained
        within = divide_or_default(squares @ (self.null_dispersion.take(genes, 1) * mean**2), offset**2)
        sample_between = np.maximum(n_cells @ relative**2 / sample_sizes - by_composition**2, 0) / sample_sizes
        poisson_factor = divide_or_default(predicted, offset)
        observed += retained * sample_between * divide_or_default(count, poisson_factor) ** 2
        response = CountResponse(*(x[:, None] for x in (count, offset, poisson_factor, within + between, observed)))
        return response.observe(model)
