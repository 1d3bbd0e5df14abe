"""The Double Dirichlet Mixture: which blocks of subtypes have equal proportions in both conditions.

A partition's posterior weight is its prior times a product over its blocks of a term h(B). With H(B) the sum
of those products over the partitions of B, the probability that every block of a pattern has an unchanged
proportion is the product of H over its blocks, divided by H of all subtypes.

Cell counts are conditions by subtypes. They may have a first axis of contrasts, which each result then has too.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numba import njit
from scipy.special import gammaln, logsumexp, softmax

from .partitions import Patterns, Tree

#: The recursion over subsets takes 3^K steps. Above this many subtypes, partitions are sampled.
MAX_EXACT_SUBTYPES = 12
#: The weights of three priors of a change: compensating changes within clades; an Ewens prior with few blocks, for
#: changes that affect all proportions; and one with many blocks, for compensating changes among a few subtypes.
CHANGE_WEIGHTS = (0.5, 0.47, 0.03)
#: The Ewens mass for few blocks, and the expected number of merged subtypes under the prior with many blocks.
FEW_BLOCKS_MASS, EXPECTED_MERGES = 0.1, 1.5
PARTICLES, TEMPERATURES = 256, 40


@dataclass(frozen=True)
class PartitionPosterior:
    """The posterior under one prior over partitions."""

    #: Log Bayes factor against no change.
    log_evidence: np.ndarray
    #: For each pattern, P(all its blocks have unchanged proportions).
    prob_pattern_unchanged: np.ndarray
    #: P(every subtype has an unchanged proportion).
    prob_unchanged: np.ndarray


@njit(cache=True, nogil=True)
def _compute_block_term(block_size: float, first: float, second: float) -> float:
    """Return log h(B) for `block_size` subtypes with these cell totals and alphas of 1, up to a constant."""
    within = 2 * math.lgamma(block_size) - math.lgamma(block_size + first) - math.lgamma(block_size + second)
    return within + math.lgamma(2 * block_size + first + second) - math.lgamma(2 * block_size)


def compute_block_terms(blocks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Log h of each block, scaled so that a single subtype has 0."""
    members = np.vstack([np.eye(n_subtypes := counts.shape[-1]), blocks])
    sums = np.broadcast_arrays(members.sum(1), *np.moveaxis(counts @ members.T, -2, 0))
    terms = _compute_terms(*(values.flatten() for values in sums)).reshape(sums[0].shape)
    return terms[..., n_subtypes:] - terms[..., :n_subtypes] @ blocks.T


@njit(cache=True, nogil=True)
def _compute_terms(block_size: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    terms = np.empty(len(block_size))
    for i in range(len(block_size)):
        terms[i] = _compute_block_term(block_size[i], first[i], second[i])
    return terms


@njit(cache=True, nogil=True)
def _sum_over_partitions(log_h: np.ndarray) -> np.ndarray:
    """Log H of every subset, indexed by bitmask: choose the block that holds its lowest member, and recurse."""
    log_sum = np.zeros(len(log_h))
    for subset in range(1, len(log_h)):
        lowest = subset & -subset
        rest = others = subset ^ lowest
        maximum, total = log_h[subset], 1.0
        while others:
            value = log_h[subset ^ others] + log_sum[others]
            if value > maximum:
                maximum, total = value, total * math.exp(maximum - value) + 1
            elif value > maximum - 40:
                total += math.exp(value - maximum)
            others = (others - 1) & rest
        log_sum[subset] = maximum + math.log(total)
    return log_sum


@cache
def _enumerate_subsets(n_subtypes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the subtypes' bits, and the members and the size of each subset in the order of their bitmasks."""
    bits = 1 << np.arange(n_subtypes)
    subsets = (np.arange(2 * bits[-1])[:, None] & bits).astype(bool)
    return bits, subsets, subsets.sum(1)


@cache
def _sum_prior(log_prior: tuple[float, ...]) -> float:
    """Return the log normalizing constant of a prior over partitions, from its log factor for each block size."""
    return _sum_over_partitions(np.array(log_prior)[_enumerate_subsets(len(log_prior) - 1)[2]])[-1]


def compute_exact_posterior(counts: np.ndarray, patterns: Patterns, log_prior: np.ndarray) -> PartitionPosterior:
    """Sum over all partitions, under a prior that multiplies ``exp(log_prior[size])`` over blocks."""
    bits, subsets, sizes = _enumerate_subsets(counts.shape[-1])
    prior = log_prior[sizes]
    log_h = np.insert(compute_block_terms(subsets[1:], counts), 0, 0, -1) + prior
    log_sum = np.apply_along_axis(_sum_over_partitions, -1, log_h).T
    return PartitionPosterior(
        log_sum[-1] - _sum_prior(tuple(log_prior[: len(bits) + 1])),
        np.exp(patterns.incidence @ log_sum[patterns.blocks @ bits] - log_sum[-1]).T,
        np.exp(prior[bits].sum() - log_sum[-1]),
    )


def compute_uniform_posterior(counts: np.ndarray, patterns: Patterns) -> PartitionPosterior:
    """Return the posterior under the published model's uniform prior over partitions."""
    return compute_exact_posterior(counts, patterns, np.zeros(counts.shape[-1] + 1))


def compute_ewens_prior(mass: float, n_subtypes: int) -> np.ndarray:
    """Log prior factor of a block of each size under Ewens' distribution."""
    return np.log(mass) + gammaln(np.maximum(np.arange(n_subtypes + 1), 1))


def compute_clade_posterior(counts: np.ndarray, patterns: Patterns, tree: Tree) -> PartitionPosterior:
    """Return the posterior under a uniform prior over the partitions whose blocks are clades of `tree`."""
    log_sum, log_count = compute_block_terms(tree.clades, counts).T, np.zeros(len(tree.clades))
    is_contained = tree.clades @ (~patterns.blocks).T.astype(float) == 0
    by_block = np.zeros(is_contained.shape + counts.shape[:-2])  # log H of the part of each block under each node
    for node, children in enumerate(tree.children, start=counts.shape[-1]):
        log_sum[node] = np.logaddexp(log_sum[node], log_sum[children].sum(0))
        log_count[node] = np.logaddexp(0, log_count[children].sum())
        by_block[node] = by_block[children].sum(0)
        by_block[node, is_contained[node]] = log_sum[node]
    prob_pattern_unchanged = np.exp(patterns.incidence @ by_block[-1] - log_sum[-1]).T
    return PartitionPosterior(log_sum[-1] - log_count[-1], prob_pattern_unchanged, np.exp(-log_sum[-1]))


@njit(cache=True, nogil=True)
def _run_gibbs_sweep(
    particles: np.ndarray, counts: np.ndarray, mass: float, inverse_temperature: float, uniforms: np.ndarray
) -> np.ndarray:
    """Resample each subtype's block from the tempered posterior. Return each particle's log likelihood."""
    n_subtypes = counts.shape[1]
    log_likelihood, odds, joined = np.zeros(len(particles)), np.empty(n_subtypes), np.empty(n_subtypes)
    for p in range(len(particles)):
        labels, sums, terms = particles[p], np.zeros((n_subtypes, 3)), np.zeros(n_subtypes)
        for k in range(n_subtypes):
            _update_block(sums, terms, labels[k], counts, k, 1)
        for k in range(n_subtypes):
            _update_block(sums, terms, labels[k], counts, k, -1)
            maximum, has_empty_block = -np.inf, False
            for b in range(n_subtypes):
                odds[b] = -np.inf
                if sums[b, 0] or not has_empty_block:
                    has_empty_block |= sums[b, 0] == 0
                    joined[b] = _compute_block_term(
                        sums[b, 0] + 1, sums[b, 1] + counts[0, k], sums[b, 2] + counts[1, k]
                    )
                    odds[b] = inverse_temperature * (joined[b] - terms[b]) + math.log(
                        sums[b, 0] if sums[b, 0] else mass
                    )
                    maximum = max(maximum, odds[b])
            total = 0.0
            for b in range(n_subtypes):
                total += math.exp(odds[b] - maximum) if odds[b] > maximum - 40 else 0.0
                odds[b] = total
            labels[k] = 0
            while odds[labels[k]] <= uniforms[p, k] * total:
                labels[k] += 1
            _update_block(sums, terms, labels[k], counts, k, 1)
        for b in range(n_subtypes):
            log_likelihood[p] += terms[b]
    return log_likelihood


@njit(cache=True, nogil=True)
def _update_block(sums: np.ndarray, terms: np.ndarray, block: int, counts: np.ndarray, subtype: int, sign: int) -> None:
    sums[block, 0] += sign
    sums[block, 1] += sign * counts[0, subtype]
    sums[block, 2] += sign * counts[1, subtype]
    terms[block] = _compute_block_term(sums[block, 0], sums[block, 1], sums[block, 2]) if sums[block, 0] else 0.0


def sample_posterior(
    counts: np.ndarray, patterns: Patterns, mass: float, rng: np.random.Generator
) -> PartitionPosterior:
    """Sample partitions under an Ewens prior by tempered Gibbs sweeps, which also yields the evidence."""
    n_subtypes = counts.shape[1]
    particles = np.zeros((PARTICLES, n_subtypes), int)
    for k in range(1, n_subtypes):  # the prior is a Chinese restaurant
        neighbor_labels = particles[np.arange(PARTICLES), rng.integers(k, size=PARTICLES)]
        particles[:, k] = np.where(rng.random(PARTICLES) < mass / (mass + k), k, neighbor_labels)
    inverse_temperatures = np.linspace(0, 1, TEMPERATURES + 1) ** 3
    log_evidence = -_compute_terms(np.ones(n_subtypes), *counts).sum()
    for inverse_temperature, step in zip(inverse_temperatures[:-1], np.diff(inverse_temperatures), strict=True):
        log_weight = step * _run_gibbs_sweep(particles, counts, mass, inverse_temperature, rng.random(particles.shape))
        log_evidence += logsumexp(log_weight) - np.log(PARTICLES)
        draws = (np.arange(PARTICLES) + rng.random()) / PARTICLES
        particles = particles[np.searchsorted(softmax(log_weight).cumsum()[:-1], draws)]
    _run_gibbs_sweep(particles, counts, mass, 1.0, rng.random(particles.shape))
    representative = (particles[:, :, None] == particles[:, None, :]).argmax(2)
    refines = (patterns.labels[:, representative] == patterns.labels[:, None, :]).all(2)
    return PartitionPosterior(log_evidence, refines.mean(1), (representative == np.arange(n_subtypes)).all(1).mean())


def compute_mixture_posterior(
    counts: np.ndarray, patterns: Patterns, tree: Tree, prior_unchanged: float, seed: int
) -> PartitionPosterior:
    """Return the posterior with mass `prior_unchanged` on no change, and the rest on the clade and Ewens priors."""
    n_subtypes, shape = counts.shape[-1], counts.shape[:-2]
    components = [
        PartitionPosterior(np.zeros(shape), np.ones((*shape, len(patterns.labels))), np.ones(shape)),
        compute_clade_posterior(counts, patterns, tree),
    ]
    if n_subtypes <= MAX_EXACT_SUBTYPES:
        for mass in (FEW_BLOCKS_MASS, n_subtypes**2 / 2 / EXPECTED_MERGES):
            components.append(compute_exact_posterior(counts, patterns, compute_ewens_prior(mass, n_subtypes)))
    else:  # sampling many blocks would take a time that is quadratic in the subtypes
        rows = counts.reshape(-1, 2, n_subtypes)
        sampled = _stack_fields(
            [sample_posterior(x, patterns, FEW_BLOCKS_MASS, np.random.default_rng(seed)) for x in rows]
        )
        components.append(PartitionPosterior(*(values.reshape(shape + values.shape[1:]) for values in sampled)))
    change_weights = np.array(CHANGE_WEIGHTS[: len(components) - 1])
    prior = np.append(prior_unchanged, (1 - prior_unchanged) * change_weights / change_weights.sum())
    log_evidence, prob_pattern_unchanged, prob_unchanged = _stack_fields(components)
    log_joint = (log_evidence.T + np.log(prior)).T
    weights = np.exp(log_joint - (total := np.logaddexp.reduce(log_joint)))
    return PartitionPosterior(
        total,
        np.minimum((weights[..., None] * prob_pattern_unchanged).sum(0), 1),
        np.minimum((weights * prob_unchanged).sum(0), 1),
    )


def _stack_fields(posteriors: list[PartitionPosterior]) -> list[np.ndarray]:
    return [np.array(values) for values in zip(*(vars(posterior).values() for posterior in posteriors), strict=True)]
