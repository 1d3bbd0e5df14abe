"""The change of a gene's dispersion within subtypes, at any mean.

The statistic is the second factorial moment over the squared mean, 1 + φ. A lower sequencing depth does not change
it, whatever the distribution of the latent expression.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.numerics import divide, divide_or_default, inlined, kernel, reducing_kernel
from .dispersion import BIN_GENES, compute_variance_ratio, sort_into_bins
from .mean_contrast import CountModel
from .pseudobulk import ConditionSums
from .variance_components import ContrastFit, MixedModel, Observations

#: A subtype needs these counts and these cells in each condition to inform the dispersion.
MIN_COUNTS, MIN_CELLS = 10, 10
#: An observed variance below the model's has half of the weight when this many cells hold the pairs of molecules.
MODEL_EVENTS = 30
#: With fewer such cells, the statistic describes an outlier, such as one erythrocyte.
MIN_EVENTS = 4
#: A trend of this many standard errors is half removed; a weaker one more likely comes from true changes.
TREND_Z = 3.0
#: A gene this many standard errors from the trend has a quarter of its weight, in this many iterations.
OUTLIER_Z, TREND_ITERATIONS = 3.0, 4


@dataclass(frozen=True)
class ShapeModel:
    """The score of log(1 + φ) in each sample and subtype, for the genes that have enough counts."""

    counts: CountModel
    #: False for values such as TPM, in which the value of one molecule is unknown.
    is_count_data: bool

    @cached_property
    def _is_testable(self) -> np.ndarray:
        sums = self.counts.conditions
        return ((sums.n_cells[..., None] >= MIN_CELLS) & (sums.total >= MIN_COUNTS)).all(0)

    @cached_property
    def genes(self) -> np.ndarray:
        """The indices of the genes that some subtype can test."""
        return np.flatnonzero(self._is_testable.any(0))

    @cached_property
    def is_present(self) -> np.ndarray:
        """Subtypes by samples: whether there is a pair of cells."""
        return self.counts.pseudobulk.n_cells > 1

    @cached_property
    def dispersion(self) -> np.ndarray:
        """Each subtype's own φ, so that a change of composition is no change of shape."""
        return np.maximum(self.counts.moments.subtype_dispersion.take(self.genes, 1), -0.5)

    @cached_property
    def _condition_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The expected f, and the variance of the score, per unit of exposure: conditions by subtypes by genes."""
        sums, genes = self.counts.conditions, self.genes
        level, variance = _compute_score_moments(sums, genes, self.dispersion)
        if not self.is_count_data:
            # A molecule may be worth up to the mean detected value. Unless that is 1, depth moves the statistic, and in
            # all subtypes alike.
            total, n_cells, exposure = sums.total[..., genes], sums.n_cells[..., None], sums.exposure[..., None]
            molecule = divide_or_default(total.sum(0), sums.n_detected[..., genes].sum(0))
            drift = divide_or_default(
                molecule * np.diff(divide_or_default(n_cells, exposure), axis=0),
                (1 + self.dispersion) * divide_or_default(total, exposure).mean(0),
            )
            variance += exposure * drift**2 * len(self.dispersion) / 2
        np.copyto(variance, np.inf, where=~self._is_testable.take(genes, 1))
        return level, variance

    def observe(self, rows: np.ndarray, _: MixedModel) -> Observations:
        """Return each sample's relative excess in 1 + φ, for some `rows` of :attr:`genes`."""
        pseudobulk = self.counts.pseudobulk
        by_sample = pseudobulk.exposure * self.is_present, pseudobulk.concentration, self.counts.is_treatment
        by_gene = (table.take(rows, -1) for table in (self.genes, self.dispersion, *self._condition_moments))
        return Observations(*_compute_scores(pseudobulk.sample_moments, *by_sample, *by_gene))

    def estimate_trend(self, fit: ContrastFit) -> np.ndarray:
        """Return what genes of similar expression share: amplification noise at another depth, or larger cells."""
        if len(self.genes) < BIN_GENES:
            return np.zeros_like(fit.estimate)
        order, bounds = sort_into_bins(self.counts.moments.overall_mean[self.genes])
        precision, trend = 1 / fit.variance, np.empty(fit.estimate.shape)
        tables = np.array([fit.estimate, precision, self._predict_size_effect()]).take(order, 2)
        trend[:, order] = _fit_trend(tables, bounds)
        return trend * (precision > 0)

    def _predict_size_effect(self) -> np.ndarray:
        """Return the change of log(1 + φ) if φ is inversely proportional to the cells' size.

        It is where a higher total means more bursts of transcription, and not a higher sequencing depth.
        """
        n_cells, exposure = self.counts.conditions.n_cells, self.counts.conditions.exposure
        inverse_size = divide_or_default(n_cells, exposure) * divide_or_default(exposure.sum(0), n_cells.sum(0))
        return np.diff(np.log1p(inverse_size[..., None] * np.maximum(self.dispersion, 0)), axis=0)[0]


@kernel
def _compute_score_moments(
    sums: ConditionSums, genes: np.ndarray, dispersion: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the moments of :attr:`ShapeModel._condition_moments` for counts, of which `dispersion` holds `genes`."""
    shape = (2, *dispersion.shape)
    levels, observed, modeled = np.empty(shape), np.empty(shape), np.empty(shape)
    for c in range(2):
        for k in range(len(dispersion)):
            n, s, ss = sums.n_cells[c, k], sums.exposure[c, k], sums.exposure_squares[c, k]
            for j in range(len(genes)):
                at = c, k, np.uint64(genes[j])
                x, xx, xs = sums.total[at], sums.squares[at], sums.size_products[at]
                ff, fx, mean = sums.factorial_squares[at], sums.factorial_products[at], x * divide(1.0, s)
                slope, level = 2 * (1 + dispersion[k, j]) * mean, (1 + dispersion[k, j]) * mean**2
                # A cell's influence on the score is f - slope x + level s. Its observed square is summed.
                squares = ff + slope * (slope * xx - 2 * fx) + level * (2 * (xx - x) - 2 * slope * xs + level * ss)
                excess, inverse = max(dispersion[k, j], 0.0) * mean, divide(1.0, level)
                levels[c, k, j], observed[c, k, j] = level, squares * inverse * inverse
                modeled[c, k, j] = 2 * (n + excess * (2 * s + excess * ss)) * inverse
    ratio = compute_variance_ratio(observed, modeled, sums.exposure)
    for k in range(len(dispersion)):
        for j in range(len(genes)):
            g = np.uint64(genes[j])
            events = divide(
                (sums.factorial_moment[0, k, g] + sums.factorial_moment[1, k, g]) ** 2,
                sums.factorial_squares[0, k, g] + sums.factorial_squares[1, k, g],
            )
            factor = max(ratio[k, j], (events * ratio[k, j] + MODEL_EVENTS) / (events + MODEL_EVENTS))
            for c in range(2):
                variance = divide(modeled[c, k, j], sums.exposure[c, k]) * factor
                modeled[c, k, j] = variance if events >= MIN_EVENTS else np.inf
    return levels, modeled


@kernel
def _compute_scores(
    moments: np.ndarray,
    exposure: np.ndarray,
    concentration: np.ndarray,
    is_treatment: np.ndarray,
    genes: np.ndarray,
    dispersion: np.ndarray,
    level: np.ndarray,
    variance: np.ndarray,
) -> np.ndarray:
    """Return the scores and their variances: samples by subtypes by `genes`. An `exposure` of 0 is a missing value."""
    results = np.empty((2, moments.shape[1], len(moments), len(genes)))
    for k in range(len(moments)):
        for s in range(moments.shape[1]):
            c, inverse, factor = int(is_treatment[s]), divide(1.0, exposure[k, s]), concentration[k, s]
            for j in range(len(genes)):
                g = np.uint64(genes[j])
                results[0, s, k, j], results[1, s, k, j] = moments[k, s, g, 0], moments[k, s, g, 1]
            for j in range(len(genes)):
                total, factorial_moment = results[0, s, k, j], results[1, s, k, j]
                expected = total * (total - 1) * inverse * (1 + dispersion[k, j])
                expected /= 1 + max(dispersion[k, j], 0.0) * factor
                results[0, s, k, j] = divide((factorial_moment - expected) * inverse, level[c, k, j])
                results[1, s, k, j] = variance[c, k, j] * inverse if inverse > 0 else np.inf
    return results


@inlined
def _shrink_by_z_score(effect: float, information: float) -> float:
    return effect * effect**2 * information / (TREND_Z**2 + effect**2 * information)


@reducing_kernel
def _fit_trend(tables: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Robustly fit an intercept for each subtype, and the fraction of the size effect that applies.

    `tables` holds the values, their precisions and the size effects, as subtypes by genes. The bins of genes between
    the `bounds` are fitted separately.
    """
    n_subtypes, fitted = tables.shape[1], np.empty(tables.shape[1:])
    for index in range(len(bounds) - 1):
        start, stop, fraction = bounds[index], bounds[index + 1], 0.0
        totals, mean_values, mean_effects = np.zeros(n_subtypes), np.zeros(n_subtypes), np.zeros(n_subtypes)
        for _ in range(TREND_ITERATIONS):
            information = score = 0.0
            for k in range(n_subtypes):
                values, precision, effects = tables[0, k, start:stop], tables[1, k, start:], tables[2, k, start:]
                intercept = mean_values[k] - fraction * mean_effects[k]
                total = value_sum = effect_sum = squares = products = 0.0
                for g in range(len(values)):
                    residual = values[g] - intercept - fraction * effects[g]
                    weight = precision[g] / (1 + residual**2 * precision[g] * OUTLIER_Z**-2) ** 2
                    total += weight
                    value_sum += weight * values[g]
                    effect_sum += weight * effects[g]
                    squares += weight * effects[g] ** 2
                    products += weight * effects[g] * values[g]
                totals[k], mean_values[k], mean_effects[k] = total, divide(value_sum, total), divide(effect_sum, total)
                information += squares - mean_effects[k] * effect_sum
                score += products - mean_effects[k] * value_sum
            fraction = min(max(divide(score, information), 0.0), 1.0)
        fraction = _shrink_by_z_score(fraction, max(information, 0.0))
        for k in range(n_subtypes):
            intercept = _shrink_by_z_score(mean_values[k] - fraction * mean_effects[k], totals[k])
            for g in range(start, stop):
                fitted[k, g] = intercept + fraction * tables[2, k, g]
    return fitted
