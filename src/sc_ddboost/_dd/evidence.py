"""The evidence of one contrast in the default model: for the mean over all cells, within subtypes, and for shape."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from .._core.executor import Executor
from .._stats.design import Comparison
from .._stats.mixture import build_null_pseudo_counts, cap_prior_odds, fit_mixture_weights
from .._stats.shrinkage import Predictor
from .._stats.size_factors import select_highest_mean_genes
from .abundance import compute_effective_counts, estimate_abundance_variance
from .calibration import EmpiricalNull, calibrate_variance
from .dispersion import split_by_expression
from .effect_posterior import EffectEstimates, compute_replication_variance, fit_effect_posterior
from .effect_prior import SubtypeEffects, build_subtype_effects, fit_effect_prior
from .fold_change import CompositionShift
from .mean_contrast import CountModel
from .nuisance import SubtypeBiases, compute_sample_weights
from .programs import CellPrograms, ProgramAdjustment, adjust_for_programs
from .shape_contrast import ShapeModel
from .summaries import SubtypeGenePosteriors
from .variance_components import (
    TRAINING_GENES,
    ContrastFit,
    MixedModel,
    SubtypeContrasts,
    fit_mixed_model,
    fit_subtype_contrasts,
)

#: The scales of a log fold change within subtypes, and of a change of log(1 + φ).
EXPRESSION_SCALES, SHAPE_SCALES = (0.3, 0.55, 1.0, 1.9), (0.1, 0.2, 0.4, 0.8)
#: The bins of expression with priors of their own.
N_EXPRESSION_BINS = 4
#: Below this probability that the programs shifted, composition is judged by its own evidence alone.
NEGLIGIBLE_SHIFT = 0.05
#: The probability that most genes changed, before the programs are examined.
PRIOR_PROB_DENSE = 0.2
#: The sd of the error that normalization leaves in a log fold change.
NORMALIZATION_SD = 0.015


@dataclass(frozen=True)
class Evidence:
    """What the samples of one contrast show. The last axis is the genes at the indices `genes`."""

    genes: np.ndarray
    total: EffectEstimates
    #: What the co-expression programs predict for the z-scores of `total`, if they shifted.
    predictor: Predictor | None
    #: Whether most genes changed a little.
    is_dense: bool
    #: The variance, in squared standard errors, of the replication in which a sign must hold.
    replication_variance: np.ndarray
    composition: CompositionShift
    #: The probabilities of no change within subtypes: of the mean, of the shape, and between the subtypes.
    expression_local_fdr: np.ndarray
    shape_local_fdr: np.ndarray
    specific_local_fdr: np.ndarray
    #: The variance between samples of a subtype's deviation from the others.
    interaction_variance: np.ndarray
    #: For each sample, its precision relative to that of a typical one.
    sample_weights: np.ndarray


@dataclass(frozen=True)
class ContrastAnalysis:
    """The inputs of one contrast, for the genes that its samples express."""

    counts: CountModel
    comparison: Comparison
    programs: CellPrograms
    normalize: bool
    is_count_data: bool
    executor: Executor

    @cached_property
    def _mean(self) -> np.ndarray:
        return self.counts.moments.overall_mean

    @cached_property
    def _bins(self) -> list[np.ndarray]:
        return split_by_expression(self._mean, N_EXPRESSION_BINS)

    @cached_property
    def _model(self) -> MixedModel:
        training = select_highest_mean_genes(self._mean, TRAINING_GENES)
        return fit_mixed_model(self.counts.observe_subtypes, self.comparison, training)

    @cached_property
    def _replication_variance(self) -> float:
        sizes = self.comparison.condition_indicators
        n_units = sizes.sum(1) if self.comparison.replicated else sizes @ self.counts.pseudobulk.n_cells.sum(0)
        return compute_replication_variance(n_units, replicated=self.comparison.replicated)

    def compute_evidence(self, genes: np.ndarray) -> tuple[Evidence, SubtypeGenePosteriors]:
        """Analyze the contrast, and each subtype's change on its own evidence. `genes` only labels the result."""
        counts, n_cells = self.counts, self.counts.pseudobulk.n_cells
        contrasts = fit_subtype_contrasts(counts.observe_subtypes, self._model, n_cells > 0, len(genes), self.executor)
        biases = SubtypeBiases.estimate(counts, self._model, normalize=self.normalize)
        composition = CompositionShift.estimate(compute_effective_counts(n_cells.T, self.comparison), counts.mean)
        total, total_effects = self._estimate_total(contrasts, biases, composition)

        by_subtype, shifts = biases.remove_from_subtypes(contrasts.by_subtype, contrasts.shared)
        shared = biases.remove_from_shared(contrasts.shared, 1 / by_subtype.variance, shifts)
        if self.comparison.replicated:
            adjustment = total if len(n_cells) == 1 else self._adjust(shared, contrasts, total.prob_shifted)
            shared, by_subtype = adjustment.fit, by_subtype.subtract(adjustment.chance_shift)
        contrasts = replace(contrasts, shared=shared, by_subtype=by_subtype)
        trend = self.programs.variance_trend if self.comparison.replicated else 1.0
        effects = self._calibrate_subtypes(contrasts, self._bins, total.prob_shifted, trend)
        expression_local_fdr, specific_local_fdr = _test_expression(effects, by_subtype, self._bins)

        replication_variance = np.full(len(genes), self._replication_variance, np.float32)
        if self.comparison.replicated:  # all markers rest on the same few proportions, so their signs fail together
            relative = np.nan_to_num(composition.log_fold_change / total_effects.standard_error)
            replication_variance += relative**2 / (2 * self.comparison.residual_df)
        # Few samples cannot tell which programs shifted, and among sparse effects a chance shift would make false ones.
        is_informative = total.is_dense if self.comparison.replicated else total.prob_shifted > 0.5
        evidence = Evidence(
            genes=genes,
            total=total_effects,
            predictor=total.predictor if is_informative else None,
            is_dense=total.is_dense,
            replication_variance=replication_variance,
            composition=composition,
            expression_local_fdr=expression_local_fdr,
            shape_local_fdr=self._test_shape(biases),
            specific_local_fdr=specific_local_fdr,
            interaction_variance=self._estimate_interaction_variance(by_subtype),
            sample_weights=1 / self._model.multipliers,
        )
        return evidence, _fit_subtype_posteriors(effects, by_subtype, self._replication_variance)

    def _estimate_total(
        self, within: SubtypeContrasts, biases: SubtypeBiases, composition: CompositionShift
    ) -> tuple[ProgramAdjustment, EffectEstimates]:
        """Estimate the change of the mean over all cells, less the chance shifts of programs and composition."""
        weights = self.counts.moments.total * np.isfinite(within.by_subtype.variance)

        def fit_total(
            prob_retained: np.ndarray, prob_shifted: float | None
        ) -> tuple[SubtypeContrasts, ProgramAdjustment]:
            contrasts = within if len(weights) == 1 else self._fit_total(prob_retained, composition)
            return contrasts, self._adjust(biases.remove_from_total(contrasts.shared, weights), contrasts, prob_shifted)

        # Where the programs shifted, so did the cells among the subtypes. Otherwise composition needs its own evidence.
        contrasts, total = fit_total(composition.probability, None)
        if len(weights) > 1 and total.prob_shifted > NEGLIGIBLE_SHIFT:
            contrasts, total = fit_total(np.maximum(composition.probability, total.prob_shifted), total.prob_shifted)
        fit = total.fit
        if total.is_dense and self.normalize and self.comparison.replicated:  # between-sample variance hides any mode
            fit = fit.subtract(np.median(fit.estimate[self._bins[-1]]))
        variance = self._calibrate(fit, contrasts, self._bins, total.prob_shifted)
        return total, EffectEstimates.from_fit(fit, variance + self.normalize * NORMALIZATION_SD**2)

    def _estimate_interaction_variance(self, by_subtype: ContrastFit) -> np.ndarray:
        fractions = by_subtype.biological_fraction * np.isfinite(by_subtype.variance)
        excess = (fractions * (by_subtype.mean_square - 1)).sum(0) / ((fractions**2).sum(0) + 0.1)
        return self._model.sample_variance * np.maximum(1 + excess, 0) * (len(fractions) > 1)

    def _fit_total(self, probability: np.ndarray, composition: CompositionShift) -> SubtypeContrasts:
        """Fit the mean over all cells, less the change of composition as far as that is chance: ``1 - probability``."""
        variance = estimate_abundance_variance(self.counts.pseudobulk.n_cells.T, self.comparison)
        observe = partial(self.counts.observe_total, prob_composition=probability, abundance_variance=variance)
        is_present = np.ones((1, len(self.comparison.samples)), bool)
        total = fit_subtype_contrasts(observe, self._model, is_present, len(probability), self.executor)
        uncertainty = probability * (1 - probability) * composition.log_fold_change**2
        return replace(total, shared=total.shared.subtract(np.zeros(1), uncertainty))

    def _adjust(self, fit: ContrastFit, contrasts: SubtypeContrasts, prob_shifted: float | None) -> ProgramAdjustment:
        residual_df, variance = (
            self.comparison.residual_df,
            self._calibrate(fit, contrasts, self._bins, PRIOR_PROB_DENSE),
        )
        pseudobulk = self.counts.pseudobulk
        concentration = pseudobulk.exposure_squares.sum(0) / pseudobulk.exposure.sum(0) ** 2
        chance_variance = compute_sample_weights(self.counts, self._model) ** 2 @ concentration
        return adjust_for_programs(
            fit,
            contrasts.residuals,
            residual_df,
            self.programs,
            mean=self._mean,
            variance=variance,
            chance_variance=chance_variance,
            prob_shifted=prob_shifted,
        )

    def _calibrate(
        self, fit: ContrastFit, contrasts: SubtypeContrasts, bins: list[np.ndarray], prob_dense: float
    ) -> np.ndarray:
        if not self.comparison.replicated:
            return fit.variance
        null = EmpiricalNull.from_residuals(contrasts.residuals, contrasts.shared, self.comparison.residual_df)
        return calibrate_variance(fit, fit.estimate, self.comparison.residual_df, bins, null, prob_dense)

    def _calibrate_subtypes(
        self, contrasts: SubtypeContrasts, bins: list[np.ndarray], prob_dense: float, trend: np.ndarray | float = 1.0
    ) -> SubtypeEffects:
        shared, by_subtype, replicated = contrasts.shared, contrasts.by_subtype, self.comparison.replicated
        shared_variance, variance = self._calibrate(shared, contrasts, bins, prob_dense), by_subtype.variance
        if len(variance) == 1:
            variance = shared_variance[None]
        elif replicated:
            null = EmpiricalNull.from_residuals(contrasts.residuals, shared, self.comparison.residual_df)

            def calibrate(k: int) -> np.ndarray:
                fit = by_subtype[k].scale_biological_variance(trend)
                deviation = fit.estimate - shared.estimate
                return calibrate_variance(fit, deviation, contrasts.degrees_of_freedom[k], bins, null, prob_dense)

            variance = np.array(list(self.executor.map(calibrate, range(len(variance)), "subtypes")))
        arrays = by_subtype.estimate, variance, by_subtype.skewness_factor, shared.estimate, shared_variance
        return build_subtype_effects(*arrays, replicated=replicated)

    def _test_shape(self, biases: SubtypeBiases) -> np.ndarray:
        shape, local_fdr = ShapeModel(self.counts, self.is_count_data), np.ones(len(self._mean))
        if not len(genes := shape.genes):
            return local_fdr
        training = select_highest_mean_genes(self._mean[genes], TRAINING_GENES)
        model = fit_mixed_model(shape.observe, self.comparison, training)
        contrasts = fit_subtype_contrasts(shape.observe, model, shape.is_present, len(genes), self.executor)
        # Ambient RNA is Poisson, so it dilutes a subtype's own dispersion by twice its fraction of the counts.
        trend, dilution = shape.estimate_trend(contrasts.by_subtype), 2 * biases.ambient[:, genes]
        weights = 1 / contrasts.by_subtype.variance
        weights /= np.maximum(weights.sum(0), 1e-300)
        shared = contrasts.shared.subtract((weights * trend).sum(0), (weights * dilution).sum(0) ** 2)
        contrasts = replace(contrasts, shared=shared, by_subtype=contrasts.by_subtype.subtract(trend, dilution**2))
        bins = split_by_expression(self._mean[genes], N_EXPRESSION_BINS)
        prior, likelihood = fit_effect_prior(self._calibrate_subtypes(contrasts, bins, 0.0), SHAPE_SCALES, [])
        local_fdr[genes] = np.where(np.isfinite(shared.variance), prior.compute_posterior(likelihood)[0], 1)
        return local_fdr


def _test_expression(
    effects: SubtypeEffects, fit: ContrastFit, bins: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities of no change within subtypes, and of the same fold change in all of them."""
    prior, likelihood = fit_effect_prior(effects, EXPRESSION_SCALES, bins)
    local_fdr = prior.compute_posterior(likelihood)[0]
    if len(effects.estimate) == 1:
        return local_fdr, np.ones_like(local_fdr)
    # Equality of fold changes is no hypothesis of zero, so it is tested on the log scale, around the estimates.
    sampling = np.where(np.isfinite(fit.variance), fit.sampling_variance * fit.skewness_factor, 0)
    variance = np.maximum(effects.variance - sampling, 0) + fit.wald_variance
    logs = replace(effects, estimate=fit.log_fold_change, variance=variance)
    precision = (1 / variance).sum(0) + 1e-12
    mean_estimate, mean_variance = (
        (logs.estimate / variance).sum(0) / precision,
        1 / precision + effects.shared_variance,
    )
    logs = replace(logs, mean_estimate=mean_estimate, mean_variance=mean_variance, skewness_factor=np.ones(1))
    # A learned pattern may be constant over the subtypes, so this test refits the weights without the patterns.
    prior = replace(prior, patterns=prior.patterns[:0], bins=[])
    likelihood = prior.compute_likelihood(logs)
    prior = replace(prior, weights=fit_mixture_weights(likelihood, build_null_pseudo_counts(*likelihood.shape)))
    return local_fdr, prior.compute_posterior(likelihood)[1]


def _fit_subtype_posteriors(
    effects: SubtypeEffects, fit: ContrastFit, replication_variance: float
) -> SubtypeGenePosteriors:
    summaries = np.full((4, *effects.estimate.shape), np.nan, np.float32)
    for k, variance in enumerate(effects.variance + effects.shared_variance):
        posterior = fit_effect_posterior(EffectEstimates.from_fit(fit[k], variance), replication_variance, n_strata=1)
        if (is_tested := np.isfinite(posterior.local_fdr)).any():
            summaries[0, k, is_tested] = cap_prior_odds(posterior.local_fdr[None, is_tested])[0]
        summaries[1:, k] = (
            posterior.local_fdr + (1 - posterior.local_fdr) * posterior.sign_error,
            posterior.mean,
            posterior.sd,
        )
    summaries[1] = np.maximum(summaries[0], summaries[1])
    summaries[2:] /= np.float32(np.log(2))
    return SubtypeGenePosteriors(*summaries)
