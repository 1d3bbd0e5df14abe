"""Whether a regulator with many targets drives them, or follows a program that drives them.

If it drives them, it explains their covariance with each other (Spearman's tetrad constraint). If it follows their
program, it explains the fraction that is its squared latent correlation with that program.
"""

import numpy as np
from scipy.special import softmax

from .._stats.mixture import fit_mixture_weights
from .factor_model import CLIQUE_SIZE
from .moments import LINEARIZATION_ERROR, ResidualMoments

#: The explained fraction for a driver, and its grid for a follower. The two have equal pseudo-counts.
EXPLAINED_FRACTIONS = np.array([1, 1 / 2, 1 / 4, 1 / 8, 1 / 16])
PSEUDO_COUNTS = np.array([1, 1 / 4, 1 / 4, 1 / 4, 1 / 4])


def compute_driver_probabilities(
    regulators: ResidualMoments, targets: ResidualMoments, signs: np.ndarray, covariance: np.ndarray, n_cells: int
) -> np.ndarray:
    """Return each regulator's probability of driving its targets. It is 1 with at most `CLIQUE_SIZE` of them.

    `signs` is targets by regulators, and is zero where no edge is probable. `covariance` is that of the targets'
    residuals in a subsample of `n_cells`.
    """
    hubs = np.flatnonzero(np.count_nonzero(signs, axis=0) > CLIQUE_SIZE)
    probabilities = np.ones(signs.shape[1])
    if not len(hubs):
        return probabilities
    weights = signs[:, hubs] * np.sqrt(targets.reliability)[:, None]
    terms = weights * targets.compute_correlation(regulators)[:, hubs]
    implied = (terms.sum(0) ** 2 - (terms**2).sum(0)) / regulators.reliability[hubs]
    scaled_weights = weights / np.sqrt(np.maximum(np.diag(covariance), 1e-12))[:, None]
    total = np.maximum((scaled_weights * (covariance @ scaled_weights)).sum(0), 1e-9)
    observed = np.maximum(total - (weights**2).sum(0), 1e-3 * total)
    log_fraction = np.log(np.clip(implied / observed, EXPLAINED_FRACTIONS[-1], 1))
    variance = regulators.scale_variance[hubs] + LINEARIZATION_ERROR**2 + 2 * (total / observed) ** 2 / n_cells
    variance += 4 * total / (targets.degrees_of_freedom[0] * terms.sum(0) ** 2)
    likelihood = softmax(
        -((log_fraction[:, None] - np.log(EXPLAINED_FRACTIONS)) ** 2) / (2 * variance[:, None]), axis=1
    )
    prior = fit_mixture_weights(likelihood, PSEUDO_COUNTS)
    probabilities[hubs] = likelihood[:, 0] * prior[0] / (likelihood @ prior)
    return probabilities
