"""Sparse regression as a sum of single effects (SuSiE: Wang et al. 2020), for many targets at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import softmax

from .likelihood import Likelihood
from .moments import LINEARIZATION_ERROR

#: The maximum number of regulators per target.
MAX_EFFECTS = 10
#: The prior variance of a coefficient that is not zero: doubling a regulator typically moves its target by 40%.
EFFECT_VARIANCE = 0.25
#: The minimum prior log odds that a target follows a regulator's program without an edge. Among hundreds of
#: regulators, one always correlates with the sum of a target's undetected parents.
MIN_PROGRAM_LOG_ODDS = -5.5
#: An effect is used if it gives some regulator this probability.
MIN_USED_PROB = 0.05
MAX_ITERATIONS = 20
#: A target has converged when no probability changes by more than this in an iteration.
TOLERANCE = 0.01


@dataclass(frozen=True)
class EffectPosterior:
    """The posterior. Every array ends in targets by regulators."""

    #: That the coefficient is not zero, and then, for two conditions, that it differs between them.
    prob: np.ndarray
    #: From the regulator's innovation, given the others: the log Bayes factor of a shared and of a changed edge.
    evidence: np.ndarray
    #: By condition: the posterior mean, zero included.
    beta: np.ndarray
    #: By condition: the posterior mean and variance if the coefficient is not zero.
    mean: np.ndarray
    variance: np.ndarray


def fit_effects(likelihoods: Sequence[Likelihood], rates: np.ndarray) -> EffectPosterior:
    """Fit one condition, or two whose coefficients may differ.

    `rates` has a column for each regulator: the prior probability of a shared edge, then that of a changed edge.
    """
    self_index, (n_targets, n_regulators) = likelihoods[0].self_index, likelihoods[0].diagonal.shape
    n_effects = min(MAX_EFFECTS, n_regulators)
    # Any of the effects could be the one that holds an edge, so each gets the edge's whole prior odds. Dividing them
    # would understate a moderate edge tenfold. `conditional_prob` below bounds the overstatement.
    log_odds = np.log(rates / (1 - rates.sum(0).clip(max=0.5))).astype(np.float32)[:, None]
    self_log_prior = np.where(self_index[:, None] == np.arange(n_regulators), np.float32(-np.inf), np.float32(0))
    scale_variance = LINEARIZATION_ERROR**2 + np.sum(
        [each.regulators.moments.scale_variance for each in likelihoods], axis=0
    )
    compute_evidence = (
        _compute_single_evidence
        if len(likelihoods) == 1
        else partial(_compute_paired_evidence, scale_variance=scale_variance)
    )

    effects = np.zeros((n_effects, len(likelihoods), n_targets, n_regulators), np.float32)
    beta, prob = np.zeros((2, *effects.shape[1:]), np.float32)
    # Each target has one more effect than it uses. Further ones would be as diffuse, and most targets use none.
    rows, effect_counts = np.arange(n_targets), np.ones(n_targets, int)
    for _ in range(MAX_ITERATIONS):
        total, log_prior = beta[:, rows], log_odds + self_log_prior[rows]
        weight, information = _stack_weights(likelihoods, total, rows)
        prob_absent = np.ones_like(total)
        for index, effect in enumerate(effects):
            if not len(subset := np.flatnonzero(effect_counts[rows] > index)):
                break
            targets = rows[subset]
            other_effects = total[:, subset] - effect[:, targets]
            score = weight[:, subset] * _stack_residuals(likelihoods, other_effects, targets)
            evidence, mean = compute_evidence(score, information[:, subset])
            probability = _normalize_odds(evidence + log_prior[:, subset])
            effect[:, targets] = fitted = np.einsum("ktj,kctj->ctj", probability, mean)
            total[:, subset] = other_effects + fitted
            prob_absent[0, subset] *= 1 - probability.sum(0)
            prob_absent[1:, subset] *= 1 - probability[1:]
            used = targets[probability.max(axis=(0, 2)) > MIN_USED_PROB]
            effect_counts[used] = np.maximum(effect_counts[used], index + 2)
        updated = np.clip(1 - prob_absent, 0, 1)
        is_active = np.abs(updated - prob[:, rows]).max(axis=(0, 2)) > TOLERANCE
        beta[:, rows], prob[:, rows] = total, updated
        if not len(rows := rows[is_active]):
            break

    def compute_conditional_evidence(score: np.ndarray, information: np.ndarray) -> np.ndarray:
        attenuation = 1 / (1 + information * likelihoods[0].regulators.size_factor_variance)
        return compute_evidence(score * attenuation, information * attenuation)[0]

    rows = np.arange(n_targets)
    weight, information = _stack_weights(likelihoods, beta, rows)
    score = weight * _stack_residuals(likelihoods, beta, rows) + information * beta
    variance = 1 / (information + 1 / EFFECT_VARIANCE)
    # A weakly expressed regulator's level is mostly predicted from other regulators, and so measures their program.
    # Only its innovation separates an edge from the target's following that program, which is at least as probable.
    innovations = [each.score_innovations(part) for each, part in zip(likelihoods, beta, strict=True)]
    specific_evidence = compute_conditional_evidence(*np.stack(innovations, axis=1))
    program_log_odds = np.maximum(log_odds, MIN_PROGRAM_LOG_ODDS)
    evidence = np.minimum(compute_conditional_evidence(score, information), specific_evidence - program_log_odds)
    # An edge must be selected over correlated regulators, and also be supported conditionally on all other effects.
    conditional_prob = softmax(
        np.concatenate([np.zeros_like(evidence[:1]), evidence + log_odds + self_log_prior]), axis=0
    )[1:]
    conditional_prob[0] = conditional_prob.sum(0)
    return EffectPosterior(
        np.minimum(prob, conditional_prob),
        specific_evidence * np.isfinite(self_log_prior),
        beta,
        score * variance,
        variance,
    )


def _stack_residuals(likelihoods: Sequence[Likelihood], beta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.stack([each.subtract_effects(part, rows)[0] for each, part in zip(likelihoods, beta, strict=True)])


def _stack_weights(likelihoods: Sequence[Likelihood], beta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    pairs = zip(likelihoods, beta, strict=True)
    return np.stack([each.compute_weights(part, rows) for each, part in pairs], axis=1)


def _compute_single_evidence(score: np.ndarray, information: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each regulator's log Bayes factor as the one effect, and its coefficient if it is."""
    ratio = 1 + EFFECT_VARIANCE * information
    mean = EFFECT_VARIANCE * score / ratio
    return (score * mean - np.log(ratio)) / 2, mean[None]


def _compute_paired_evidence(
    score: np.ndarray, information: np.ndarray, scale_variance: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return log Bayes factors and means for a shared coefficient, and for two independent coefficients.

    Error in a regulator's latent variance rescales all its coefficients in one condition, so even coefficients
    that are the same differ a little, in proportion to their n_regulators.
    """
    independent, independent_mean = _compute_single_evidence(score, information)
    pooled = score.sum(0) / (information.sum(0) + 1 / EFFECT_VARIANCE)
    difference_variance = np.minimum(scale_variance * pooled**2 / 4, EFFECT_VARIANCE)
    variance, covariance, determinant = (
        EFFECT_VARIANCE + difference_variance,
        EFFECT_VARIANCE - difference_variance,
        4 * EFFECT_VARIANCE * difference_variance,
    )
    ratio = 1 + variance * information.sum(0) + determinant * information.prod(0)
    mean = ((variance + determinant * information[::-1]) * score + covariance * score[::-1]) / ratio
    same = ((score * mean).sum(0) - np.log(ratio)) / 2
    return np.stack([same, independent.sum(0)]), np.stack([mean, independent_mean[0]])


def _normalize_odds(log_odds: np.ndarray) -> np.ndarray:
    """Normalize each target's odds over kinds of edge, regulators and no effect."""
    maximum = np.maximum(log_odds.max(axis=(0, 2)), 0)[:, None]
    log_odds -= maximum
    probability = np.exp(np.maximum(log_odds, -40, out=log_odds), out=log_odds)  # subnormal numbers are slow
    probability /= probability.sum(axis=(0, 2))[:, None] + np.exp(-maximum)
    return probability
