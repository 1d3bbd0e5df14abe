"""Contrasts under the linear mixed model of samples.

The value of a gene in a subtype and sample has the variance ``v + t (c σ² + τ²)``. Cell sampling gives v. The sample
variance σ², the donor variance τ² and each sample's multiplier c are common to all genes, and set the weights. The
scale t is the gene's own, and :mod:`.calibration` integrates it out.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from .._core.executor import Executor
from .._core.numerics import divide_or_default
from .._stats.design import Comparison
from .._stats.least_squares import LeastSquaresFit, fit_least_squares
from .sample_sums import (
    RandomEffects,
    compute_subtype_weights,
    correct_for_leverage,
    pool_rows,
    standardize_residuals,
    sum_contrast,
    sum_subtypes,
)

#: The starting value and the bounds of σ² and τ².
INITIAL_VARIANCE, VARIANCE_RANGE = 0.04, (0.003, 3.0)
#: Where the contrast lies within donors, τ² is this large, which makes them fixed effects.
FIXED_DONOR_VARIANCE = 100.0
#: An outlying sample loses weight, but none gains any: a few that agree by chance would dominate.
MULTIPLIER_RANGE = (1.0, 100.0)
#: The number of most highly expressed genes that determine the variance components, and the scoring iterations.
TRAINING_GENES, SCORING_ITERATIONS = 500, 3
#: In those iterations a squared residual is winsorized at this value, and this much information damps each step.
MAX_SQUARED_RESIDUAL, DAMPING = 9.0, 5.0
#: Samples by subtypes by genes in one task, so that its arrays stay in the cache, and the genes that fill its vectors.
TASK_ENTRIES, MIN_TASK_GENES = 2**17, 16


@dataclass(frozen=True)
class ContrastFit:
    """Estimates of one contrast. The last axis is genes; a first axis, if any, is subtypes."""

    #: On the scale of the values, which is built around the null hypothesis.
    estimate: np.ndarray
    #: The two parts of its variance at t = 1. The first is infinite where the contrast is not estimable.
    sampling_variance: np.ndarray
    biological_variance: np.ndarray
    #: The residual mean square has the expectation ``1 + (t - 1) biological_fraction``.
    mean_square: np.ndarray
    biological_fraction: np.ndarray
    #: A factor on the sampling variance that turns the z-score into the signed root deviance.
    skewness_factor: np.ndarray
    #: The log fold change and its sampling variance, built around the estimate.
    log_fold_change: np.ndarray
    wald_variance: np.ndarray

    def subtract(self, bias: np.ndarray, bias_variance: np.ndarray | float = 0.0) -> Self:
        """Remove a `bias` from the estimates, and add its variance."""
        fit = replace(self, estimate=self.estimate - bias, log_fold_change=self.log_fold_change - bias)
        if isinstance(bias_variance, float) and not bias_variance:
            return fit
        return replace(
            fit,
            sampling_variance=fit.sampling_variance + bias_variance,
            wald_variance=fit.wald_variance + bias_variance,
        )

    def scale_biological_variance(self, factor: np.ndarray | float) -> Self:
        """Express the same fit with t in units of `factor`."""
        expected = 1 + (factor - 1) * np.minimum(self.biological_fraction, 1)
        return replace(
            self,
            biological_variance=self.biological_variance * factor,
            mean_square=self.mean_square / expected,
            biological_fraction=self.biological_fraction * factor / expected,
        )

    def __getitem__(self, index: int) -> ContrastFit:
        return ContrastFit(*(values[index] for values in vars(self).values()))

    @property
    def variance(self) -> np.ndarray:
        """The variance at t = 1."""
        return self.sampling_variance * self.skewness_factor + self.biological_variance


@dataclass(frozen=True)
class Observations:
    """Values with their sampling variances: samples by subtypes by genes. A missing value has infinite variance."""

    value: np.ndarray
    variance: np.ndarray

    def average_subtypes(self, weights: np.ndarray) -> Observations:
        """Average over the subtypes with normalized `weights`."""
        variance = sum_subtypes(self.variance, weights, True)
        return Observations(sum_subtypes(self.value, weights, False), np.where(variance > 0, variance, np.inf))

    def complete_fit(self, fit: ContrastFit, contrast_weights: np.ndarray) -> ContrastFit:
        """Add what is particular to the distribution of the values. Normal ones need nothing."""
        return fit


@dataclass(frozen=True)
class MixedModel:
    """The variance components of one comparison."""

    comparison: Comparison
    #: σ², τ², and c for each sample.
    sample_variance: float
    donor_variance: float
    multipliers: np.ndarray

    @classmethod
    def initialize(cls, comparison: Comparison) -> MixedModel:
        """Start from typical components. Without replicates they are 0."""
        variance = INITIAL_VARIANCE * comparison.replicated
        return cls(comparison, variance, variance * comparison.has_donor_effect, np.ones(len(comparison.samples)))

    @cached_property
    def _sample_variances(self) -> np.ndarray:
        return self.sample_variance * self.multipliers[:, None]

    @cached_property
    def _random_effects(self) -> RandomEffects:
        starts, samples = np.arange(len(self.multipliers) + 1), np.arange(len(self.multipliers))
        if self.comparison.has_donor_effect:
            donors = self.comparison.donor_membership
            starts, samples = donors.indptr.astype(int), donors.indices.astype(int)
        return RandomEffects(self._sample_variances.ravel(), float(self.donor_variance), starts, samples)

    @property
    def _n_within_rows(self) -> int:
        return len(self.multipliers) * self.comparison.has_donor_effect

    @property
    def _weighting_donor_variance(self) -> float:
        return self.donor_variance if self.comparison.strata.fractions[1] else FIXED_DONOR_VARIANCE

    def regress(self, matrix: np.ndarray, value: np.ndarray, variance: np.ndarray) -> LeastSquaresFit:
        """Fit `matrix` to samples by responses, with these sampling variances."""
        donors = self.comparison.donor_membership if self.comparison.has_donor_effect else None
        precision = variance + self._sample_variances
        np.reciprocal(precision, out=precision)
        return fit_least_squares(matrix, value, precision, donors, self._weighting_donor_variance)

    def fit_contrast(
        self, observations: Observations, subsets: list[Comparison], leverage: np.ndarray | None = None
    ) -> tuple[ContrastFit, np.ndarray, np.ndarray]:
        """Fit the contrast in each subtype, of which `subsets` holds the models of the samples with values.

        `leverage` is the weight of each value in a mean that has been subtracted from it.

        Returns
        -------
        The fit, the residuals, and rows of standardized residuals whose sum of squares is the mean square.
        """
        shape = observations.value.shape
        value, variance = (values.reshape(shape[0], -1) for values in (observations.value, observations.variance))
        if shape[0] == 2:  # a saturated model of two samples
            weights = np.linalg.inv(self.comparison.matrix)[0, :, None] * np.isfinite(variance).all(0)
            residual = np.zeros(value.shape)
        else:
            fit = self.regress(self.comparison.matrix, value, variance)
            weights, residual = fit.contrast_weights, value - fit.fitted
        sums = sum_contrast(weights, value, variance, self._random_effects)
        estimate, sampling, biological = sums.reshape(3, *shape[1:])
        is_estimable = np.array([subset.is_estimable for subset in subsets])[:, None] & (sampling > 0)
        rows, (mean_square, fraction) = np.empty((0, *shape[1:])), np.zeros((2, *shape[1:]))
        if self.comparison.replicated:
            if leverage is not None:
                correct_for_leverage(residual, leverage.reshape(residual.shape))
            rows, (mean_square, fraction) = self._pool_strata(residual, variance, subsets)
        estimate, sampling = estimate * is_estimable, np.where(is_estimable, sampling, np.inf)
        contrast = ContrastFit(
            estimate, sampling, biological, mean_square, fraction, np.ones(shape[1:]), estimate, sampling
        )
        return observations.complete_fit(contrast, weights.reshape(shape)), residual.reshape(shape), rows

    def _pool_strata(
        self, residual: np.ndarray, variance: np.ndarray, subsets: list[Comparison]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted residuals of the error strata, and their mean square and biological fraction."""
        rows, fractions = standardize_residuals(residual, variance, self._random_effects)
        stratum_fractions, n_within = self.comparison.strata.fractions, self._n_within_rows
        used = slice(0 if stratum_fractions[0] else n_within, None if stratum_fractions[1] else n_within)
        weights = stratum_fractions[:, None] / np.array([self._count_rows(subset) for subset in subsets]).transpose(
            1, 2, 0
        )
        weights = weights.take((np.arange(len(rows))[used] >= n_within).astype(int), 1)
        rows, fractions = (values[used].reshape(*weights.shape[1:], -1) for values in (rows, fractions))
        return rows, pool_rows(rows, fractions, weights)

    def _count_rows(self, subset: Comparison) -> np.ndarray:
        """Return the degrees of freedom of each stratum of `subset`, and those before the fixed effects."""
        n_samples = len(subset.samples)
        if not subset.is_estimable:
            return np.ones((2, 2))
        n_donors = subset.donor_membership.shape[0] if self.comparison.has_donor_effect else n_samples
        return np.maximum(np.array([subset.strata.degrees_of_freedom, (n_samples - n_donors, n_donors)]), 1)

    def average_subtypes(self, observations: Observations) -> tuple[Observations, np.ndarray]:
        """Return the precision-weighted mean over the subtypes, and its weights."""
        weights = compute_subtype_weights(observations.variance, self._random_effects.sample_variances)
        return observations.average_subtypes(weights), weights

    def update(self, observations: Observations) -> MixedModel:
        """Take one Fisher scoring step for σ², τ² and the multipliers, on the mean over the subtypes."""
        level = self.average_subtypes(observations)[0]
        value, variance = level.value[:, 0], level.variance[:, 0]
        residual = value - self.regress(self.comparison.matrix, value, variance).fitted
        factors, degrees_of_freedom = [], self.comparison.strata.degrees_of_freedom
        n_rows = self._count_rows(self.comparison)[1]
        rows, row_fractions = standardize_residuals(residual, variance, self._random_effects)
        strata = [(rows[part], row_fractions[part]) for part in np.s_[: self._n_within_rows, self._n_within_rows :]]
        for (values, fractions), stratum_df, n_stratum in zip(strata, degrees_of_freedom, n_rows, strict=True):
            fraction, mean_square = fractions.sum(0) / n_stratum, (values**2).sum(0) / max(stratum_df, 1)
            factors.append(_compute_scoring_step(mean_square, fraction) if stratum_df else 1.0)
        index = 0 if self.comparison.has_donor_effect else 1
        values, fractions = strata[index]
        by_row = divide_or_default(fractions, self._sample_variances / (variance + self._sample_variances))
        squares = divide_or_default(values**2, by_row * degrees_of_freedom[index] / n_rows[index])
        multipliers = self.multipliers * _compute_scoring_step(squares, fractions)
        return MixedModel(
            self.comparison,
            float(np.clip(self.sample_variance * factors[index], *VARIANCE_RANGE)),
            float(np.clip(self.donor_variance * factors[1], *VARIANCE_RANGE)) * self.comparison.has_donor_effect,
            np.clip(multipliers / np.median(multipliers), *MULTIPLIER_RANGE),
        )


def _compute_scoring_step(squares: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Return the factor on a variance that holds `fraction` of standardized `squares`, summing over the last axis."""
    score = (fraction * (np.minimum(squares, MAX_SQUARED_RESIDUAL) - 1)).sum(-1)
    return np.clip(1 + score / ((fraction**2).sum(-1) + DAMPING), 0.2, 10)


#: Returns the observations of the genes at some indices, under the given variance components.
type Observe = Callable[[np.ndarray, MixedModel], Observations]


def fit_mixed_model(observe: Observe, comparison: Comparison, genes: np.ndarray) -> MixedModel:
    """Estimate the variance components from the training `genes`."""
    model = MixedModel.initialize(comparison)
    for _ in range(SCORING_ITERATIONS * comparison.replicated):
        model = model.update(observe(genes, model))
    return model


@dataclass(frozen=True)
class SubtypeContrasts:
    """One contrast within each subtype, and in their precision-weighted mean."""

    shared: ContrastFit
    #: Rows by genes: the standardized residuals of `shared`.
    residuals: np.ndarray
    #: With several subtypes, their biological variance is that of the deviations from each sample's shared effect.
    by_subtype: ContrastFit
    degrees_of_freedom: np.ndarray


def fit_subtype_contrasts(
    observe: Observe, model: MixedModel, is_present: np.ndarray, n_genes: int, executor: Executor
) -> SubtypeContrasts:
    """Fit all genes in blocks. `is_present` marks, by subtype and sample, the values that may be observed."""
    subsets = [model.comparison.select_samples(mask) for mask in is_present]
    overall = [model.comparison.select_samples(is_present.any(0))]

    def fit_block(genes: np.ndarray) -> tuple[ContrastFit, np.ndarray, ContrastFit]:
        observations = observe(genes, model)
        if len(subsets) == 1:
            fit, _, rows = model.fit_contrast(observations, subsets)
            return fit, rows, fit
        level, weights = model.average_subtypes(observations)
        shared, residual, rows = model.fit_contrast(level, overall)
        if not model.comparison.replicated:
            return shared, rows, model.fit_contrast(observations, subsets)[0]
        deviations = replace(observations, value=observations.value - residual)
        return shared, rows, model.fit_contrast(deviations, subsets, weights)[0]

    step = max(TASK_ENTRIES // is_present.size, MIN_TASK_GENES)
    blocks = np.split(np.arange(n_genes), range(step, n_genes, step))
    shared, rows, by_subtype = zip(*executor.map(fit_block, blocks, "contrasts"), strict=True)
    degrees_of_freedom = np.array([subset.residual_df if subset.is_estimable else 0 for subset in subsets])
    return SubtypeContrasts(
        _concatenate(shared)[0], np.concatenate(rows, -1)[:, 0], _concatenate(by_subtype), degrees_of_freedom
    )


def _concatenate(fits: tuple[ContrastFit, ...]) -> ContrastFit:
    if len(fits) == 1:
        return fits[0]
    return ContrastFit(
        *(np.concatenate(parts, -1) for parts in zip(*(vars(fit).values() for fit in fits), strict=True))
    )
