"""Generalized least squares over samples, for many responses at once.

Arrays are samples by responses. Each response has its own diagonal weights, and the samples of a donor may share a
random effect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from .._core.numerics import divide_or_default, inlined, kernel

#: A pivot below this fraction of its diagonal entry marks a term that the weighted samples do not determine.
PIVOT_TOLERANCE = 1e-10


@inlined
def get_packed_index(row: int, column: int) -> int:
    """Return the index of an entry among those of a lower triangle, in the order of `numpy.tril_indices`."""
    return row * (row + 1) // 2 + column


@kernel
def solve_symmetric(matrices: np.ndarray, right_sides: np.ndarray) -> None:
    """Solve in place by Gaussian elimination, with the responses on the last axis. Undetermined terms get 0.

    The first axis of `matrices` is their packed lower triangles.
    """
    n_sides, n_terms, n_responses = right_sides.shape
    inverse_pivots, factor = np.empty((n_terms, n_responses)), np.empty(n_responses)
    for i in range(n_terms):
        for g in range(n_responses):
            inverse_pivots[i, g] = PIVOT_TOLERANCE * matrices[get_packed_index(i, i), g]
    for i in range(n_terms - 1, -1, -1):
        start = get_packed_index(i, 0)
        for g in range(n_responses):
            pivot = matrices[start + i, g]
            inverse_pivots[i, g] = 1 / pivot if pivot > inverse_pivots[i, g] else 0.0
        for row in range(i):
            for g in range(n_responses):
                factor[g] = matrices[start + row, g] * inverse_pivots[i, g]
            for column in range(row + 1):
                for g in range(n_responses):
                    matrices[get_packed_index(row, column), g] -= factor[g] * matrices[start + column, g]
            for side in range(n_sides):
                for g in range(n_responses):
                    right_sides[side, row, g] -= factor[g] * right_sides[side, i, g]
    for i in range(n_terms):
        for side in range(n_sides):
            for column in range(i):
                for g in range(n_responses):
                    right_sides[side, i, g] -= matrices[get_packed_index(i, column), g] * right_sides[side, column, g]
            for g in range(n_responses):
                right_sides[side, i, g] *= inverse_pivots[i, g]


@kernel
def _absorb_donors(
    information: np.ndarray,
    matrix: np.ndarray,
    precision: np.ndarray,
    starts: np.ndarray,
    samples: np.ndarray,
    donor_variance: float,
) -> np.ndarray:
    """Subtract from the packed `information` what the donors' effects absorb. Return those effects' variances."""
    n_terms, n_responses = matrix.shape[1], precision.shape[1]
    variances, sums = np.zeros((len(starts) - 1, n_responses)), np.empty((n_terms, n_responses))
    for donor in range(len(variances)):
        sums[:] = 0
        for sample in samples[starts[donor] : starts[donor + 1]]:
            for g in range(n_responses):
                variances[donor, g] += precision[sample, g]
            for term in range(n_terms):
                entry = matrix[sample, term]
                for g in range(n_responses):
                    sums[term, g] += entry * precision[sample, g]
        for g in range(n_responses):
            variances[donor, g] = donor_variance / (1 + donor_variance * variances[donor, g])
        for row in range(n_terms):
            for column in range(row + 1):
                for g in range(n_responses):
                    information[get_packed_index(row, column), g] -= (
                        variances[donor, g] * sums[row, g] * sums[column, g]
                    )
    return variances


@kernel
def _whiten_by_donor(
    vectors: np.ndarray, precision: np.ndarray, starts: np.ndarray, samples: np.ndarray, effect_variances: np.ndarray
) -> np.ndarray:
    """Multiply `vectors` by the inverse covariance, given the posterior variances of the donors' effects."""
    result, sums = np.empty(vectors.shape), np.empty(vectors.shape[1])
    for donor in range(len(effect_variances)):
        sums[:] = 0
        for sample in samples[starts[donor] : starts[donor + 1]]:
            for g in range(len(sums)):
                sums[g] += precision[sample, g] * vectors[sample, g]
        for sample in samples[starts[donor] : starts[donor + 1]]:
            for g in range(len(sums)):
                result[sample, g] = precision[sample, g] * (vectors[sample, g] - effect_variances[donor, g] * sums[g])
    return result


@dataclass(frozen=True)
class LeastSquaresFit:
    """The fixed effects of each response."""

    matrix: np.ndarray
    #: The coefficients, and the first column of their covariance: two by terms by responses.
    solutions: np.ndarray
    apply_inverse_covariance: Callable[[np.ndarray], np.ndarray]

    @cached_property
    def fitted(self) -> np.ndarray:
        """The fitted values."""
        return self.matrix @ self.solutions[0]

    @cached_property
    def contrast_weights(self) -> np.ndarray:
        """The linear combination of the samples that estimates the coefficient of the first term."""
        return self.apply_inverse_covariance(self.matrix @ self.solutions[1])


def fit_least_squares(
    matrix: np.ndarray,
    values: np.ndarray,
    precision: np.ndarray,
    donors: sparse.csr_array | None = None,
    donor_variance: float = 0.0,
) -> LeastSquaresFit:
    """Fit `matrix` (samples by terms) under the covariance ``diag(1 / precision) + donor_variance * same_donor``.

    A `precision` of 0 marks a missing value. `donors` is the membership matrix of donors by samples.
    """
    matrix, values, precision = (np.ascontiguousarray(array, float) for array in (matrix, values, precision))
    products = (matrix[:, :, None] * matrix[:, None, :])[:, np.tri(matrix.shape[1], dtype=bool)]
    information = products.T @ precision
    if donors is not None:
        variances = _absorb_donors(information, matrix, precision, donors.indptr, donors.indices, donor_variance)

    def apply_inverse_covariance(vectors: np.ndarray) -> np.ndarray:
        if donors is None:
            return precision * vectors
        return _whiten_by_donor(vectors, precision, donors.indptr, donors.indices, variances)

    solutions = np.zeros((2, matrix.shape[1], values.shape[1]))
    np.matmul(matrix.T, apply_inverse_covariance(values), out=solutions[0])
    solutions[1, 0] = 1
    solve_symmetric(information, solutions)
    return LeastSquaresFit(matrix, solutions, apply_inverse_covariance)


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray, axis: int = 0) -> np.ndarray:
    """Average along `axis`, giving 0 where all `weights` are 0."""
    return divide_or_default((weights * values).sum(axis), weights.sum(axis))
