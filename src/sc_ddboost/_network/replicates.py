"""Samples as replicates: the variance that differences between samples add to a pair's latent correlation.

Each pair has a random effect for each sample and condition. Its variance has a discrete prior that is fitted to all
pairs, and is measured by the jackknife over samples. With few samples, the prior supplies the degrees of freedom.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_ndtr, logsumexp, ndtri_exp, softmax

from .._stats.mixture import fit_mixture_weights
from .moments import ResidualMoments

#: More samples than this are merged into this many independent blocks, each of which needs its own sums.
MAX_SAMPLE_BLOCKS = 16
#: The grid for the sd of a latent correlation between samples.
SAMPLE_SDS = np.array([0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2], np.float32)

#: The overlap and the sum of products of each block of one condition, by the block's index.
type BlockSums = dict[int, np.ndarray]


def assign_sample_blocks(sample: np.ndarray | None, condition: np.ndarray) -> np.ndarray:
    """Return each cell's block, such that a sample is in one block and each condition is in several."""
    if sample is None:
        return np.zeros_like(condition)
    is_included = condition >= 0
    first_condition = np.full(sample.max() + 1, condition.max() + 1)
    np.minimum.at(first_condition, sample[is_included], condition[is_included])
    return np.argsort(np.argsort(first_condition, kind="stable"))[sample] % MAX_SAMPLE_BLOCKS


def count_sample_units(sample: np.ndarray | None, condition: np.ndarray) -> int:
    """Return the number of pairs of a condition and a block that have cells."""
    block = assign_sample_blocks(sample, condition)
    return len(np.unique((condition * MAX_SAMPLE_BLOCKS + block)[condition >= 0]))


def estimate_design_effect(
    sources: Sequence[ResidualMoments], targets: Sequence[ResidualMoments], blocks: Sequence[BlockSums]
) -> np.ndarray:
    """Return the factor by which samples inflate the variance of each pair's estimate, targets by sources.

    Each argument has one entry for an estimate from all cells, or two for the difference between two conditions.
    """
    source_variance, target_variance = (
        np.mean([each.latent_variance for each in side], 0) for side in (sources, targets)
    )
    shape = len(target_variance), len(source_variance)
    estimate, cell_variance, sample_coefficient, jackknife_coefficient, mean_leverage = np.zeros(
        (5, *shape), np.float32
    )
    influences, influence_variances = np.zeros((2, MAX_SAMPLE_BLOCKS, *shape), np.float32)
    for sign, source, target, block_sums in zip((1, -1), sources, targets, blocks, strict=False):
        scale = np.sqrt(source_variance / target_variance[:, None]) / source.latent_variance
        covariance, variance = target.estimate_latent_covariance(source)
        estimate += sign * scale * covariance
        variance *= scale**2
        cell_variance += variance
        total_overlap, total_cross = np.sum(list(block_sums.values()), axis=0)
        squared_leverage = sum((overlap / total_overlap) ** 2 for overlap, _ in block_sums.values())
        sample_coefficient += squared_leverage
        for block, (overlap, cross) in block_sums.items():
            leverage = overlap / total_overlap
            remainder = np.maximum(1 - leverage, 1e-3)
            influences[block] += sign * scale * (cross - leverage * total_cross) / (target.overlap + 1e-30) / remainder
            influence_variances[block] += variance * leverage / remainder
            mean_leverage += variance * leverage**2 / remainder
            other_squares = np.clip((squared_leverage - leverage**2) / remainder**2, 0, 1)
            jackknife_coefficient += leverage**2 * (1 + other_squares)

    null_expectation = influence_variances.sum(0)
    n_effective_blocks = 1 / ((influence_variances / null_expectation) ** 2).sum(0)
    degrees_of_freedom = np.maximum(n_effective_blocks * (1 - mean_leverage / null_expectation), 1)  # Satterthwaite
    sample_variance = SAMPLE_SDS[:, None, None] ** 2
    expectation = null_expectation + sample_variance * jackknife_coefficient
    log_likelihood = -degrees_of_freedom / 2 * ((influences**2).sum(0) / expectation + np.log(expectation))
    likelihood = softmax(log_likelihood, axis=0).reshape(len(SAMPLE_SDS), -1).T
    weights = fit_mixture_weights(likelihood + np.float32(1e-20), np.full(len(SAMPLE_SDS), 1 / len(SAMPLE_SDS)))
    log_posterior = log_likelihood + np.log(weights, dtype=np.float32)[:, None, None]

    # The normal distribution with the returned variance has the mixture's tail probability at the estimate.
    z_score = np.maximum(np.abs(estimate) / np.sqrt(cell_variance), 1)
    log_tails = log_ndtr(-z_score / np.sqrt(1 + sample_variance * sample_coefficient / cell_variance))
    log_tail = logsumexp(log_posterior + log_tails, axis=0) - logsumexp(log_posterior, axis=0)
    return np.maximum((z_score / np.minimum(ndtri_exp(log_tail), -1e-3)) ** 2, 1)
