"""The part of a gene's log fold change that a change of composition explains."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from .._core.numerics import divide_or_default
from .programs import compute_shift_log_bayes_factor

#: The EM steps for the prior of a net change, and the pseudo-count of either outcome.
NET_CHANGE_EM_STEPS, NET_CHANGE_PSEUDO_COUNT = 30, 0.1
#: A gene is a clear marker if the variance of its subtype means is over this multiple of their noise.
MIN_SIGNAL_TO_NOISE = 10.0
#: With less mean cancellation among the clear markers, no changed cluster is a mixture of others.
MIN_CANCELLATION = 0.4


@dataclass(frozen=True)
class CompositionShift:
    """The change of each gene's mean if only the subtypes' proportions change: a program with known loadings."""

    log_fold_change: np.ndarray
    #: The evidence that it is more than chance. It is low for the marker of a lineage whose subtypes compensate each
    #: other, and for that of a cell type if the changed cluster mixes the types.
    log_bayes_factor: np.ndarray
    #: By gene, from 0 to 1: how far the differences between its subtype means exceed their noise.
    reliability: np.ndarray
    #: By gene, from 0 to 1: the smaller over the larger of the subtypes' opposing contributions to the change.
    cancellation: np.ndarray
    #: The probability that some proportions changed.
    prob_changed: float

    @classmethod
    def estimate(
        cls, effective_counts: np.ndarray, mean: np.ndarray, mean_variance: np.ndarray | None = None
    ) -> CompositionShift:
        """Combine the cell counts (conditions by subtypes) with the subtypes' `mean` expression (subtypes by genes)."""
        totals = effective_counts.sum(1, keepdims=True)
        proportions, pooled = effective_counts / totals, effective_counts.sum(0) / totals.sum()
        difference, inverse_size = proportions[1] - proportions[0], (1 / totals).sum()
        if (dimension := int(np.count_nonzero(pooled)) - 1) < 1:
            zeros = np.zeros(mean.shape[1])
            return cls(zeros, zeros, zeros, zeros, 0.0)
        pearson = divide_or_default(difference**2, pooled).sum() / inverse_size
        centered = divide_or_default(mean, pooled @ mean, 1.0) - 1
        variance = pooled @ centered**2 * inverse_size
        reliability = np.ones_like(variance)
        if mean_variance is not None:
            noise = divide_or_default(pooled @ mean_variance * inverse_size, (pooled @ mean) ** 2 * variance, np.inf)
            reliability = np.maximum(1 - MIN_SIGNAL_TO_NOISE * noise, 0)
            variance += divide_or_default(difference**2 @ mean_variance, (pooled @ mean) ** 2)
        squares = divide_or_default((difference @ centered) ** 2, variance)
        ordered = np.sort(centered.T)  # faster than `np.median` over a short axis
        median = (ordered[:, len(mean) // 2] + ordered[:, (len(mean) - 1) // 2]) / 2
        contributions = difference[:, None] * (centered - median)
        opposing = np.array([np.maximum(sign * contributions, 0).sum(0) for sign in (-1, 1)])
        smoothed = (effective_counts + pooled) / (totals + 1) @ (centered + 1)
        return cls(
            np.log(smoothed[1] / smoothed[0]),
            compute_shift_log_bayes_factor(squares, 1),
            reliability,
            divide_or_default(opposing.min(0), opposing.max(0)),
            float(expit(compute_shift_log_bayes_factor(pearson / dimension, dimension))),
        )

    @property
    def probability(self) -> np.ndarray:
        """The probability that the shift of each gene is more than chance."""
        return self.prob_changed * expit(self.log_bayes_factor)

    def compute_prob_net_change(self, prob_affected: np.ndarray, n_subtypes: int) -> np.ndarray:
        """Return the probability of a net change for a gene whose pattern is affected, which has `prob_affected`.

        The prior is estimated from the affected genes. They share the chance shifts of `n_subtypes` proportions, so
        they count as that many observations.
        """
        clear = prob_affected * self.reliability
        if clear @ self.cancellation < MIN_CANCELLATION * clear.sum():
            return np.ones_like(clear)
        weights, prior = prob_affected * n_subtypes / max(prob_affected.sum(), 1), 0.5
        inverse_factor = np.exp(-self.log_bayes_factor)
        for _ in range(NET_CHANGE_EM_STEPS):
            posterior = prior / (prior + (1 - prior) * inverse_factor)
            prior = (weights @ posterior + NET_CHANGE_PSEUDO_COUNT) / (weights.sum() + 2 * NET_CHANGE_PSEUDO_COUNT)
        return posterior


def attribute_to_composition(total: np.ndarray, composition: np.ndarray, expression: np.ndarray) -> np.ndarray:
    """Return the composition part of the posterior `total`, given separate estimates of its two parts.

    What those estimates leave unexplained is split in proportion to their sizes.
    """
    fraction = divide_or_default(np.abs(composition), np.abs(composition) + np.abs(expression))
    return composition + fraction * (total - composition - expression)
