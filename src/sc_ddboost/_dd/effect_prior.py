"""The empirical Bayes prior of a gene's effects over the subtypes.

Its components are no effect and, at each of several scales, an effect that all subtypes share, one that also varies
among them, one in a single subtype, and one along a pattern over the subtypes that is learned from the clearest genes.
"""

from dataclasses import dataclass, field

import numpy as np

from .._core.numerics import divide_or_default, kernel
from .._stats.mixture import (
    build_null_pseudo_counts,
    compute_relative_likelihood,
    fit_stratified_weights,
    run_em_steps,
)
from .effect_bayes_factors import (
    average_exponentials,
    compute_bayes_factors,
    compute_heterogeneous_bayes_factors,
    compute_scores,
)

#: The patterns that are learned, the z-score from which a gene informs them, and the genes that each pattern needs.
MAX_PATTERNS, PATTERN_Z_SCORE, GENES_PER_PATTERN = 3, 4.5, 30
#: The EM steps for the weights of the single subtypes.
SUBTYPE_EM_STEPS = 20


@dataclass(frozen=True)
class SubtypeEffects:
    """Estimates (subtypes by genes) with the covariance ``diag(variance) + shared_variance 11ᵀ`` for each gene."""

    estimate: np.ndarray
    variance: np.ndarray
    shared_variance: np.ndarray
    #: The factor within `variance` that applies to a subtype on its own, and not to a sum over subtypes.
    skewness_factor: np.ndarray
    #: The estimate of an effect that all subtypes share, and its variance.
    mean_estimate: np.ndarray
    mean_variance: np.ndarray

    def compute_scores(self, directions: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Return the score and the information of an effect along each of `directions`, with a diagonal `variance`."""
        return compute_scores(self.estimate, variance, self.shared_variance, np.ascontiguousarray(directions, float))

    def compute_single_bayes_factors(self, scales: tuple[float, ...]) -> np.ndarray:
        """Return the log Bayes factors of an effect in each subtype alone: scales by subtypes by genes."""
        score, information = self.compute_scores(np.eye(len(self.estimate)), self.variance)
        return compute_bayes_factors(score, information, scales)


def learn_patterns(effects: SubtypeEffects) -> np.ndarray:
    """Return the principal directions (patterns by subtypes) of the effects of the genes with the clearest ones."""
    z_scores = effects.estimate / np.sqrt(effects.variance + effects.shared_variance)
    is_clear = np.abs(z_scores).max(0) > PATTERN_Z_SCORE
    n_patterns = min(MAX_PATTERNS, is_clear.sum() // GENES_PER_PATTERN, len(z_scores) - 1)
    squares = z_scores[:, is_clear] ** 2
    shrunk = effects.estimate[:, is_clear] * squares / (1 + squares)
    shrunk = shrunk / np.linalg.norm(shrunk, axis=0)
    patterns = np.linalg.eigh(shrunk @ shrunk.T)[1].T[::-1][:n_patterns]
    return patterns / np.abs(patterns).max(1, keepdims=True)


@dataclass(frozen=True)
class EffectPrior:
    """The fitted prior. Its components are ordered: the null, the shared effects, and then the others."""

    scales: tuple[float, ...]
    patterns: np.ndarray
    subtype_weights: np.ndarray
    #: Bins of genes by components, or one row for all genes.
    weights: np.ndarray
    #: The indices of the genes in each bin, if there are any.
    bins: list[np.ndarray] = field(default_factory=list)

    def compute_posterior(self, likelihood: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each gene's probability of no effect, and that of no difference among the subtypes' effects."""
        probabilities, columns = np.empty((2, len(likelihood))), np.ascontiguousarray(likelihood.T)
        for genes, weights in zip(self.bins or [np.arange(len(likelihood))], np.atleast_2d(self.weights), strict=True):
            _fill_probabilities(probabilities, columns, genes, weights, 1 + 2 * len(self.scales))
        return probabilities[0], probabilities[1]

    def compute_likelihood(self, effects: SubtypeEffects) -> np.ndarray:
        """Evaluate the components for other estimates of the same effects."""
        singles = effects.compute_single_bayes_factors(self.scales)
        return _compute_likelihood(effects, self.scales, self.patterns, singles, self.subtype_weights)


@kernel
def _fill_probabilities(
    probabilities: np.ndarray, columns: np.ndarray, genes: np.ndarray, weights: np.ndarray, n_equal: int
) -> None:
    """Store the posterior probabilities of the first component and of the first `n_equal` ones, for `genes`."""
    for index in range(len(genes)):
        g, equal, others = np.uint64(genes[index]), 0.0, 0.0
        for c in range(n_equal):
            equal += weights[c] * columns[c, g]
        for c in range(len(weights) - n_equal):
            others += weights[n_equal + c] * columns[n_equal + c, g]
        probabilities[0, g], probabilities[1, g] = (
            weights[0] * columns[0, g] / (equal + others),
            equal / (equal + others),
        )


def _compute_likelihood(
    effects: SubtypeEffects,
    scales: tuple[float, ...],
    patterns: np.ndarray,
    singles: np.ndarray,
    subtype_weights: np.ndarray,
) -> np.ndarray:
    information = 1 / effects.mean_variance
    score = effects.mean_estimate * information
    rows = [np.zeros((1, len(score))), compute_bayes_factors(score, information, scales, by_sign=True)]
    if len(effects.estimate) > 1:
        rows.append(
            compute_heterogeneous_bayes_factors(
                effects.estimate, effects.variance, score, information, np.array(scales)
            )
        )
        rows += [average_exponentials(by_subtype, subtype_weights) for by_subtype in singles]
    if len(patterns):
        variance = effects.variance / np.sqrt(np.minimum(effects.skewness_factor, 1))
        by_pattern = zip(*effects.compute_scores(patterns, variance), strict=True)
        rows += [compute_bayes_factors(score, information, scales) for score, information in by_pattern]
    return compute_relative_likelihood(np.vstack(rows).T)


def fit_effect_prior(
    effects: SubtypeEffects, scales: tuple[float, ...], bins: list[np.ndarray]
) -> tuple[EffectPrior, np.ndarray]:
    """Fit the weights within `bins` of genes. Return the prior, and the likelihood: genes by components."""
    n_subtypes, n_genes = effects.estimate.shape
    patterns, singles, subtype_weights = np.empty((0, 1)), np.empty(0), np.ones(1)
    if n_subtypes > 1:
        patterns = learn_patterns(effects)
        singles = effects.compute_single_bayes_factors(scales)
        by_subtype = average_exponentials(singles.reshape(len(scales), -1), np.full(len(scales), 1 / len(scales)))
        likelihood = compute_relative_likelihood(np.vstack([np.zeros(n_genes), by_subtype.reshape(n_subtypes, -1)]).T)
        pseudo_counts = np.append(n_genes / 10, np.full(n_subtypes, 5.0))
        subtype_weights = run_em_steps(likelihood, pseudo_counts, pseudo_counts, SUBTYPE_EM_STEPS)[1:]
        subtype_weights /= subtype_weights.sum()
    likelihood = _compute_likelihood(effects, scales, patterns, singles, subtype_weights)
    strata = [likelihood.T.take(genes, 1).T for genes in bins] or [likelihood]
    weights = np.array(fit_stratified_weights(strata, build_null_pseudo_counts(*likelihood.shape)))
    return EffectPrior(scales, patterns, subtype_weights, weights, bins), likelihood


def build_subtype_effects(
    estimate: np.ndarray,
    variance: np.ndarray,
    skewness_factor: np.ndarray,
    mean_estimate: np.ndarray,
    mean_variance: np.ndarray,
    *,
    replicated: bool,
) -> SubtypeEffects:
    """Attribute to the samples' shared effect what the mean's variance has beyond that of independent subtypes."""
    independent = divide_or_default(1.0, (1 / variance).sum(0))
    shared = np.where(np.isfinite(mean_variance), np.maximum(mean_variance - independent, 0), 0) * replicated
    arrays = estimate, variance, shared, skewness_factor, mean_estimate, mean_variance
    return SubtypeEffects(*(np.ascontiguousarray(values, float) for values in arrays))
