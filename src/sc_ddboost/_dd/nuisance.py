"""Biases of the contrast within subtypes: normalization, ambient RNA and cell covariates."""

from dataclasses import dataclass

import numpy as np

from .._core.numerics import divide_or_default
from .._stats.size_factors import estimate_common_shift
from .mean_contrast import CountModel
from .pseudobulk import N_GROUP_MOMENTS
from .variance_components import ContrastFit, MixedModel

#: The pairs of subtype and gene with the least expression, relative to the ambient profile, that measure ambient RNA.
N_AMBIENT_MARKERS = 30
#: The pseudo-count in their ranking, and in each sample's estimate.
AMBIENT_PSEUDO_COUNT = 10.0
#: The coefficient of variation of the change that ambient RNA is predicted to cause.
AMBIENT_CV = 0.5
#: Genes within this z-score in the shared contrast normalize the subtypes.
CONTROL_Z_SCORE = 2.5


def compute_sample_weights(counts: CountModel, model: MixedModel) -> np.ndarray:
    """Return the weights of the samples in the contrast of a typical gene."""
    variance = 1 / counts.exposure.sum(1, keepdims=True)
    return model.regress(model.comparison.matrix, np.zeros_like(variance), variance).contrast_weights[:, 0]


def estimate_ambient_fractions(counts: CountModel) -> np.ndarray:
    """Return an upper estimate of each sample's fraction of ambient RNA, from genes that a subtype does not express."""
    pseudobulk, moments = counts.pseudobulk, counts.moments
    profile = pseudobulk.sample_totals / pseudobulk.exposure.sum(0)[:, None]
    upper_bound = divide_or_default(moments.total + AMBIENT_PSEUDO_COUNT, pseudobulk.exposure @ profile, np.inf)
    threshold = np.partition(upper_bound, index := min(N_AMBIENT_MARKERS, upper_bound.size) - 1, None)[index]
    subtypes, genes = np.nonzero(upper_bound <= threshold)
    observed = pseudobulk.total[subtypes, :, genes].sum(0, dtype=float)
    expected = (pseudobulk.exposure[subtypes] * profile.T[genes]).sum(0)
    prior = AMBIENT_PSEUDO_COUNT / len(observed)
    return np.minimum((observed + prior) / (expected + prior * expected.sum() / max(observed.sum(), 1)), 1)


def predict_ambient_change(counts: CountModel, sample_weights: np.ndarray) -> np.ndarray:
    """Return the relative change, by subtype and gene, that ambient RNA causes. Its profile is each sample's mean."""
    if len(counts.mean) == 1:
        return np.zeros_like(counts.mean)
    overall = counts.moments.total.sum(0) / counts.exposure.sum()
    weights = sample_weights * estimate_ambient_fractions(counts) / counts.exposure.sum(1)
    change = weights @ counts.pseudobulk.sample_totals / overall
    return change * (divide_or_default(overall, counts.mean, 1.0) - 1)


def predict_covariate_change(counts: CountModel, sample_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the change that the cell covariates explain, and its variance, by subtype and gene.

    The slopes are estimated within samples, where the condition is constant.
    """
    pseudobulk = counts.pseudobulk
    is_present = pseudobulk.exposure[..., None] > 0
    pooled = np.einsum("ks,ksc->kc", pseudobulk.exposure, pseudobulk.covariate_means)
    centered = (pseudobulk.covariate_means - divide_or_default(pooled, counts.moments.exposure)[:, None]) * is_present
    imbalance = sample_weights @ centered
    direction = np.einsum("kcd,kd->kc", np.linalg.pinv(pseudobulk.covariate_products.sum(1), hermitian=True), imbalance)
    scores = pseudobulk.group_moments[..., N_GROUP_MOMENTS:].sum(1, dtype=float)
    inverse_mean = divide_or_default(1.0, counts.moments.mean)
    mean_size = divide_or_default(pseudobulk.exposure_squares.sum(1, keepdims=True), counts.moments.exposure)
    variance = (direction * imbalance).sum(1, keepdims=True) * (inverse_mean + counts.null_dispersion * mean_size)
    return np.einsum("kgc,kc->kg", scores, direction) * inverse_mean, variance


@dataclass(frozen=True)
class SubtypeBiases:
    """What changes a gene's counts in a subtype without a change of its expression: subtypes by genes."""

    ambient: np.ndarray
    #: What the cell covariates explain, and its variance. None without any.
    explained: tuple[np.ndarray, np.ndarray] | None
    normalize: bool

    @classmethod
    def estimate(cls, counts: CountModel, model: MixedModel, *, normalize: bool) -> SubtypeBiases:
        """Predict the changes from ambient RNA and from the cell covariates."""
        weights, has_covariates = compute_sample_weights(counts, model), counts.pseudobulk.covariate_means.size > 0
        explained = predict_covariate_change(counts, weights) if has_covariates else None
        return cls(predict_ambient_change(counts, weights), explained, normalize)

    def remove_from_subtypes(self, fit: ContrastFit, shared: ContrastFit) -> tuple[ContrastFit, np.ndarray]:
        """Return the corrected contrasts of the subtypes, and the normalization shift of each, as a column.

        A small subtype cannot tell its unchanged genes from the others, so the `shared` contrast selects them.
        """
        fit, shifts = fit if self.explained is None else fit.subtract(*self.explained), np.zeros((len(self.ambient), 1))
        if self.normalize:
            shared = self.remove_from_total(shared, 1 / fit.variance)
            is_control = shared.estimate**2 < CONTROL_Z_SCORE**2 * shared.variance
            pairs = zip(fit.estimate, np.where(is_control, fit.variance, np.inf), strict=True)
            shifts[:, 0] = [estimate_common_shift(*pair) for pair in pairs]
        return _remove_ambient_change(fit.subtract(shifts), self.ambient), shifts

    def remove_from_total(self, fit: ContrastFit, weights: np.ndarray) -> ContrastFit:
        """Correct the contrast of the summed counts, which ambient RNA leaves as they are.

        `weights` (subtypes by genes) are proportional to the subtypes' contributions.
        """
        if self.explained is not None:
            weights, (change, variance) = divide_or_default(weights, weights.sum(0)), self.explained
            fit = fit.subtract((weights * change).sum(0), (weights**2 * variance).sum(0))
        return fit.subtract(np.asarray(estimate_common_shift(fit.estimate, fit.variance))) if self.normalize else fit

    def remove_from_shared(self, fit: ContrastFit, weights: np.ndarray, shifts: np.ndarray) -> ContrastFit:
        """Correct a contrast that averages the subtypes with `weights`, given their normalization `shifts`."""
        weights = divide_or_default(weights, weights.sum(0))
        fit = self.remove_from_total(fit.subtract((weights * shifts).sum(0)), weights)
        return _remove_ambient_change(fit, (weights * self.ambient).sum(0))


def _remove_ambient_change(fit: ContrastFit, change: np.ndarray) -> ContrastFit:
    """Move each estimate towards 0 by `change`. That is an upper estimate, so it must never create an effect."""
    if not change.any():
        return fit
    bias = np.clip(change, np.minimum(fit.estimate, 0), np.maximum(fit.estimate, 0))
    return fit.subtract(bias, (AMBIENT_CV * change) ** 2)
