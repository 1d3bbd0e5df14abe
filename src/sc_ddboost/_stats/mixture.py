"""Empirical Bayes weights of mixture priors. Likelihoods are observations by components, each row up to a factor.

The kernels read them as float32 tiles, which are fastest to build from an array in column-major order.
"""

import numpy as np

from .._core.numerics import exp, kernel, log, reducing_kernel, rough_exp
from .least_squares import get_packed_index, solve_symmetric

#: The pseudo-count of the null component: a fraction of the genes, a number per component, or a minimum, whichever is
#: largest. Without it, undetectably small effects and each component's fit to noise would take the null's weight.
NULL_FRACTION, NULL_PER_COMPONENT, MIN_NULL_COUNT = 0.01, 0.2, 5.0
#: The pseudo-count that the other components share, so that none has a weight of 0.
NONNULL_COUNT = 1.0
#: The weights of a stratum are shrunk towards the overall ones by this many observations.
POOLED_COUNT = 30.0
#: The pseudo-count of each model in an average. Below this local FDR, a gene favors no model over another.
MODEL_COUNT, MIN_AVERAGED_LOCAL_FDR = 5.0, 1e-8
INITIAL_EM_STEPS, MAX_NEWTON_STEPS, WEIGHT_TOLERANCE = 5, 60, 1e-3
#: Past this many components, a Newton step costs more than it saves over this many EM steps.
MAX_NEWTON_COMPONENTS, EM_STEPS = 100, 100
#: The observations in a tile, whose likelihoods stay in the cache between two uses.
TILE_SIZE = 256


@kernel
def _build_tiles(columns: np.ndarray) -> np.ndarray:
    """Turn components by observations into tiles by components by observations. Zeros pad the last tile."""
    tiles = np.zeros((-(-columns.shape[1] // TILE_SIZE), len(columns), TILE_SIZE), np.float32)
    for c in range(len(columns)):
        for tile in range(len(tiles)):
            values = columns[c, tile * TILE_SIZE : (tile + 1) * TILE_SIZE]
            for i in range(len(values)):
                tiles[tile, c, i] = values[i]
    return tiles


@reducing_kernel
def _add_gram(rows: np.ndarray, gram: np.ndarray) -> None:
    """Add the inner products of the `rows` to the packed `gram`, two by two."""
    for first in range(0, len(rows), 2):
        second = min(first + 1, len(rows) - 1)
        for third in range(0, first + 1, 2):
            fourth = min(third + 1, second)
            a = b = c = d = np.float32(0)
            for i in range(TILE_SIZE):
                a += rows[first, i] * rows[third, i]
                b += rows[first, i] * rows[fourth, i]
                c += rows[second, i] * rows[third, i]
                d += rows[second, i] * rows[fourth, i]
            gram[get_packed_index(first, third), 0] += a
            if third < first:
                gram[get_packed_index(first, fourth), 0] += b
            if second > first:
                gram[get_packed_index(second, third), 0] += c
                gram[get_packed_index(second, fourth), 0] += d


@reducing_kernel
def _compute_derivatives(tiles: np.ndarray, weights: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return the gradient of the log likelihood, and add its packed `information` unless that is empty."""
    gradient, inverse = np.zeros(len(weights)), np.empty(TILE_SIZE, np.float32)
    scaled = np.empty((len(weights) if len(information) else 0, TILE_SIZE), np.float32)
    for tile in range(len(tiles)):
        inverse[:] = 0
        for c in range(len(weights)):
            weight = np.float32(weights[c])
            for i in range(TILE_SIZE):
                inverse[i] += weight * tiles[tile, c, i]
        for i in range(TILE_SIZE):
            inverse[i] = np.float32(1) / max(inverse[i], np.float32(1e-30))
        for c in range(len(weights)):
            total = np.float32(0)
            for i in range(TILE_SIZE):
                total += inverse[i] * tiles[tile, c, i]
            gradient[c] += total
        for c in range(len(scaled)):
            for i in range(TILE_SIZE):
                scaled[c, i] = inverse[i] * tiles[tile, c, i]
        _add_gram(scaled, information)
    return gradient


@kernel
def _run_em_steps(tiles: np.ndarray, weights: np.ndarray, pseudo_counts: np.ndarray, n_steps: int) -> None:
    """Update `weights` in place. They need no normalization to start with."""
    for _ in range(n_steps):
        gradient, total = _compute_derivatives(tiles, weights, np.empty((0, 1))), 0.0
        for c in range(len(weights)):
            weights[c] = weights[c] * gradient[c] + pseudo_counts[c]
            total += weights[c]
        for c in range(len(weights)):
            weights[c] /= total


@kernel
def _run_newton_steps(tiles: np.ndarray, weights: np.ndarray, pseudo_counts: np.ndarray, n_total: float) -> None:
    """Update `weights` in place, until they converge."""
    n = len(weights)
    dual, barrier, dual_step, solution = np.empty(n), np.empty(n), np.empty(n), np.empty((1, n, 1))
    for c in range(n):
        dual[c] = max(pseudo_counts[c] / weights[c], 0.01 * n_total)
    for _ in range(MAX_NEWTON_STEPS):
        information = np.zeros((get_packed_index(n, 0), 1))
        gradient = _compute_derivatives(tiles, weights, information)
        for c in range(n):
            barrier[c] = max(pseudo_counts[c], 0.1 * weights[c] * dual[c])
            information[get_packed_index(c, c), 0] += dual[c] / weights[c]
            solution[0, c, 0] = barrier[c] / weights[c] + gradient[c] - n_total
        solve_symmetric(information, solution)
        step, damping, dual_damping, is_converged = solution[0, :, 0], 1.0, 1.0, True
        for c in range(n):
            dual_step[c] = (barrier[c] - dual[c] * step[c]) / weights[c] - dual[c]
            damping = max(damping, -step[c] / weights[c] / 0.95)
            dual_damping = max(dual_damping, -dual_step[c] / dual[c] / 0.95)
            is_converged &= abs(step[c]) < WEIGHT_TOLERANCE and barrier[c] == pseudo_counts[c]
        for c in range(n):
            weights[c] += step[c] / damping
            dual[c] += dual_step[c] / dual_damping
        _run_em_steps(tiles, weights, pseudo_counts, np.int64(1))
        if is_converged:
            break


def _convert_to_tiles(likelihood: np.ndarray) -> np.ndarray:
    return _build_tiles(np.ascontiguousarray(likelihood.T, np.float32))


@kernel
def _fit_weights(tiles: np.ndarray, n_observations: int, pseudo_counts: np.ndarray, start: np.ndarray) -> np.ndarray:
    weights, n_total = start.copy(), float(n_observations)
    for count in pseudo_counts:
        n_total += count
    has_newton_steps = len(weights) <= MAX_NEWTON_COMPONENTS
    _run_em_steps(tiles, weights, pseudo_counts, INITIAL_EM_STEPS if has_newton_steps else EM_STEPS)
    if has_newton_steps:
        _run_newton_steps(tiles, weights, pseudo_counts, n_total)
    return weights


def run_em_steps(likelihood: np.ndarray, start: np.ndarray, pseudo_counts: np.ndarray, n_steps: int) -> np.ndarray:
    """Update the weights `start` by `n_steps` of expectation maximization."""
    weights = start / start.sum(dtype=float)
    _run_em_steps(_convert_to_tiles(likelihood), weights, np.asarray(pseudo_counts, float), n_steps)
    return weights


def fit_mixture_weights(likelihood: np.ndarray, pseudo_counts: np.ndarray) -> np.ndarray:
    """Maximize ``sum(log(likelihood @ weights)) + pseudo_counts @ log(weights)`` over the simplex.

    `pseudo_counts` must be positive. They act as the barrier of a primal-dual Newton method, whose steps alternate with
    EM steps.
    """
    return fit_stratified_weights([likelihood], pseudo_counts)[0]


def fit_stratified_weights(likelihoods: list[np.ndarray], pseudo_counts: np.ndarray) -> list[np.ndarray]:
    """Return weights for each of the `likelihoods` of some strata, shrunk towards the weights of all together."""
    pseudo_counts, sizes = np.asarray(pseudo_counts, float), [len(likelihood) for likelihood in likelihoods]
    tiles = [_convert_to_tiles(likelihood) for likelihood in likelihoods]
    start = (pseudo_counts / pseudo_counts.sum() + 1 / len(pseudo_counts)) / 2
    overall = _fit_weights(np.concatenate(tiles) if len(tiles) > 1 else tiles[0], sum(sizes), pseudo_counts, start)
    if len(tiles) == 1:
        return [overall]
    return [
        _fit_weights(stratum, size, pseudo_counts * size / sum(sizes) + POOLED_COUNT * overall, overall)
        for stratum, size in zip(tiles, sizes, strict=True)
    ]


def compute_relative_likelihood(log_likelihood: np.ndarray) -> np.ndarray:
    """Exponentiate, with the maximum of each row at 1. The minimum is 1e-30, so that no posterior is exactly 0."""
    return _exponentiate_columns(np.ascontiguousarray(log_likelihood.T, float)).T


@kernel
def _exponentiate_columns(columns: np.ndarray) -> np.ndarray:
    likelihood, maximum = np.empty(columns.shape, np.float32), np.full(columns.shape[1], -np.inf)
    for c in range(len(columns)):
        for i in range(len(maximum)):
            maximum[i] = max(maximum[i], columns[c, i])
    for c in range(len(columns)):
        for i in range(len(maximum)):
            likelihood[c, i] = rough_exp(np.float32(max(columns[c, i] - maximum[i], -69.0)))
    return likelihood


def build_null_pseudo_counts(n_genes: int, n_components: int) -> np.ndarray:
    """Return pseudo-counts that favor the first component, which must be the null."""
    pseudo_counts = np.full(n_components, NONNULL_COUNT / n_components)
    pseudo_counts[0] = max(NULL_FRACTION * n_genes, NULL_PER_COMPONENT * n_components, MIN_NULL_COUNT)
    return pseudo_counts


def compute_responsibilities(likelihood: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each observation's posterior probabilities of the components."""
    joint = likelihood * weights
    return joint / joint.sum(1, keepdims=True)


def compute_held_out_responsibilities(likelihood: np.ndarray, weights: np.ndarray, n_genes: int) -> np.ndarray:
    """Return responsibilities under the weights of the other ``n_genes - 1`` genes.

    With many components, a chance outlier would otherwise supply the weight of its own component.
    """
    counts = weights * (n_genes + build_null_pseudo_counts(n_genes, len(weights)).sum())
    others = np.maximum(counts - compute_responsibilities(likelihood, weights), NONNULL_COUNT / len(weights))
    return compute_responsibilities(likelihood, others)


def average_local_fdrs(local_fdrs: np.ndarray) -> np.ndarray:
    """Average the posteriors of several models (rows) of the same null hypotheses, with weights fitted to all genes.

    A model's likelihood over the null's is its prior probability of the null over its posterior one.
    """
    prior = np.maximum(local_fdrs.mean(1), MIN_AVERAGED_LOCAL_FDR)
    likelihood = (prior[:, None] / np.maximum(local_fdrs, MIN_AVERAGED_LOCAL_FDR)).T
    weights = fit_mixture_weights(likelihood / likelihood.max(1, keepdims=True), np.full(len(prior), MODEL_COUNT))
    return np.minimum(weights @ prior / (likelihood @ weights), 1)


def cap_prior_odds(null_probabilities: np.ndarray) -> np.ndarray:
    """Limit the prior's contribution to each gene's log odds to that of its own evidence.

    Where most genes change, plain empirical Bayes gives a high probability to genes with hardly a count. The product
    over the rows of `null_probabilities` is the local FDR.
    """
    local_fdr = np.clip(null_probabilities.prod(0, dtype=float), 1e-300, 1 - 1e-12)
    exponents = _compute_capping_exponents(local_fdr, local_fdr.mean())
    return np.power(null_probabilities, exponents, out=null_probabilities.astype(float), where=exponents != 1)


@kernel
def _compute_capping_exponents(local_fdr: np.ndarray, prior_null: float) -> np.ndarray:
    """Return the power of each local FDR that has the capped log odds."""
    prior, exponents = log((1 - prior_null) / prior_null), np.empty(len(local_fdr))
    for g in range(len(local_fdr)):
        odds = (1 - local_fdr[g]) / local_fdr[g]
        excess = prior - max(log(odds) - prior, 0.0)
        capped = odds * exp(-excess)
        softplus = capped * (1 - capped / 2) if capped < 1e-6 else log(1 + capped)
        exponents[g] = -softplus / log(local_fdr[g]) if excess > 0 else 1.0
    return exponents
