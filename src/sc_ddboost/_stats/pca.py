"""Principal components, with an optional noise threshold."""

from functools import partial
from operator import call

import numpy as np
from numba import njit
from scipy.linalg import eigh
from scipy.sparse.linalg import LinearOperator, eigsh

from .._core.executor import Executor

#: A component must exceed the largest eigenvalue of pure noise by this factor: a few times its chance variation.
EDGE_MARGIN = 1.03
MAX_COMPONENTS = 19
#: Lanczos tolerances. The edge of the noise is a value among many close ones, and must be tight. Components above it
#: converge long before the noise below them, whose accuracy is of no use.
EDGE_TOLERANCE, COMPONENT_TOLERANCE = 0.01, 0.1
#: The subspace iterations after the first, and the vectors that they carry beyond those requested.
POWER_ITERATIONS, OVERSAMPLING = 3, 6


@njit(cache=True, nogil=True, fastmath=True)
def _multiply_by_gram(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return ``matrix.T @ matrix @ vector`` in one pass, since memory bandwidth is the bottleneck."""
    product, last = np.zeros_like(vector), len(matrix) - 1
    for i in range(0, len(matrix), 4):  # four rows at a time keep more reads in flight
        a, b, c, d = matrix[i], matrix[min(i + 1, last)], matrix[min(i + 2, last)], matrix[min(i + 3, last)]
        score_a = score_b = score_c = score_d = np.float32(0)
        for g in range(len(vector)):
            score_a += a[g] * vector[g]
            score_b += b[g] * vector[g]
            score_c += c[g] * vector[g]
            score_d += d[g] * vector[g]
        score_b, score_c, score_d = score_b * (i + 1 <= last), score_c * (i + 2 <= last), score_d * (i + 3 <= last)
        for g in range(len(vector)):
            product[g] += score_a * a[g] + score_b * b[g] + score_c * c[g] + score_d * d[g]
    return product


def _run_lanczos(
    matrix: np.ndarray, n: int, tolerance: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    gram = LinearOperator((matrix.shape[1],) * 2, partial(_multiply_by_gram, matrix), dtype=np.float32)
    values, vectors = eigsh(gram, n, which="LA", tol=tolerance, v0=rng.standard_normal(matrix.shape[1], np.float32))
    return values[::-1], vectors[:, ::-1]


def _flip_signs(matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Multiply the entries by random signs, which removes their correlations and preserves their magnitudes."""
    bits = np.unpackbits(rng.integers(256, size=matrix.size // 8 + 1, dtype=np.uint8), count=matrix.size)
    return matrix * (bits.view(np.int8).reshape(matrix.shape) * np.int8(2) - np.int8(1))


def compute_exact_axes(matrix: np.ndarray, n_components: int) -> np.ndarray:
    """Return the leading loadings (genes by components) of a centered matrix, independently of the order of its rows.

    Lanczos iterations are slower than this where components within the noise must converge too.
    """
    leading = max(matrix.shape[1] - n_components, 0), matrix.shape[1] - 1
    return eigh((matrix.T @ matrix).astype(float), subset_by_index=leading)[1][:, ::-1]


def compute_leading_scores(matrix: np.ndarray, n_components: int) -> tuple[np.ndarray, np.ndarray]:
    """Return left singular vectors and squared singular values. The order of the columns cannot change them.

    Subspace iteration takes a fixed number of steps, whereas the restarts of Lanczos depend on rounding errors.
    """
    basis = np.random.default_rng(0).standard_normal((len(matrix), n_components + OVERSAMPLING), np.float32)
    for _ in range(POWER_ITERATIONS + 1):
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    projected = (matrix.T @ basis).astype(float)
    values, vectors = np.linalg.eigh(projected.T @ projected)
    leading = np.flatnonzero(values > 1e-5 * values[-1])[::-1][:n_components]
    return basis @ vectors[:, leading].astype(np.float32), values[leading]


def principal_axes(matrix: np.ndarray, rng: np.random.Generator, executor: Executor, at_least: int = 0) -> np.ndarray:
    """Return the loadings (genes by components) above the noise, and at least `at_least`, of a float32 matrix."""
    n_components = min(max(MAX_COMPONENTS, at_least), min(matrix.shape) - 1)
    if n_components < 1 or not matrix.any():
        return np.zeros((matrix.shape[1], 0), np.float32)
    first, second = (np.random.default_rng(seed) for seed in rng.integers(2**63, size=2))
    tasks = [
        lambda: _run_lanczos(matrix, n_components, COMPONENT_TOLERANCE, first),
        lambda: _run_lanczos(_flip_signs(matrix, second), 1, EDGE_TOLERANCE, second),
    ]
    (values, vectors), (noise, _) = executor.map(call, tasks, "components")
    forced = (np.arange(n_components) < at_least) & (values > 1e-6 * values[0])
    return vectors[:, (values > EDGE_MARGIN * noise) | forced]
