"""Clipped Pearson residuals of a sparse matrix, represented as a sparse term plus a rank-one term."""

import math
from dataclasses import dataclass

import numpy as np
from numba import njit
from scipy import sparse

from .._core.matrix import Chunk, as_chunk

#: Residuals are clipped here, so that a single outlier cannot define a component.
MAX_RESIDUAL = 5.0
#: Larger counts are thinned by the normal approximation.
MAX_EXACT_THINNING_COUNT = 32


@njit(cache=True, nogil=True)
def _hash_to_uniform(key: np.uint64, draw: int) -> float:
    """Hash a key to (0, 1) by SplitMix64, so that thinning does not depend on how the matrix is chunked."""
    z = key + np.uint64(draw + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (np.float64((z ^ (z >> np.uint64(31))) >> np.uint64(12)) + 0.5) / 2.0**52


@njit(cache=True, nogil=True)
def _thin_count(count: float, keep_probability: float, key: np.uint64) -> float:
    if count > MAX_EXACT_THINNING_COUNT:
        normal = math.sqrt(-2 * math.log(_hash_to_uniform(key, 0))) * math.cos(2 * math.pi * _hash_to_uniform(key, 1))
        return max(
            keep_probability * count + normal * math.sqrt(count * keep_probability * (1 - keep_probability)), 0.0
        )
    thinned = 0.0
    for molecule in range(math.ceil(count)):
        thinned += min(count - molecule, 1.0) * (_hash_to_uniform(key, molecule) < keep_probability)
    return thinned


@njit(cache=True, nogil=True)
def _thin_chunk(
    chunk: Chunk, weights: np.ndarray, size_factor: np.ndarray, keep_probability: np.ndarray, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Downsample each cell's counts binomially. Return the values and the corresponding size factors."""
    data, thinned_size_factor = chunk.data.copy(), size_factor.copy()
    for i in range(len(size_factor)):
        if keep_probability[i] < 1:
            before = after = 1e-9
            for j in range(chunk.indptr[i], chunk.indptr[i + 1]):
                g = chunk.indices[j]
                before += data[j] * weights[g]
                data[j] = _thin_count(
                    np.float64(data[j]), keep_probability[i], keys[i] + np.uint64(g) * np.uint64(0xD1B54A32D192ED03)
                )
                after += data[j] * weights[g]
            thinned_size_factor[i] *= max(after / before, keep_probability[i] / 10)
    return data, thinned_size_factor


@njit(cache=True, nogil=True, fastmath=True)
def _select_genes(chunk: Chunk, column: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    data, indices = np.empty(len(chunk.data) + 1, np.float32), np.empty(len(chunk.data) + 1, np.int32)
    indptr, n = np.zeros(len(chunk.indptr), np.int32), np.uint32(0)
    for i in range(len(indptr) - 1):
        for j in range(np.uint32(chunk.indptr[i]), np.uint32(chunk.indptr[i + 1])):
            data[n], indices[n] = chunk.data[j], column[np.uint32(chunk.indices[j])]
            n += np.uint32(indices[n] >= 0)
        indptr[i + 1] = n
    return data[:n], indices[:n], indptr


@dataclass(frozen=True)
class Thinning:
    """Binomial downsampling of all groups to equal sequencing depth, restricted to the selected genes."""

    #: The genes' weights in a size factor.
    weights: np.ndarray
    #: For each gene, its column among the selected genes, or -1.
    column: np.ndarray

    def read_chunk(
        self, chunk: Chunk, size_factor: np.ndarray, keep_probability: np.ndarray, keys: np.ndarray
    ) -> tuple[sparse.csr_array, np.ndarray]:
        """Return the selected genes' counts and the size factors, both after thinning."""
        if (keep_probability < 1).any():
            data, size_factor = _thin_chunk(chunk, self.weights, size_factor, keep_probability, keys)
            chunk = chunk._replace(data=data)
        return Chunk(*_select_genes(chunk, self.column), int(self.column.max()) + 1).tocsr(), size_factor


@njit(cache=True, nogil=True)
def compute_gene_moments(chunk: Chunk, size_factor: np.ndarray) -> np.ndarray:
    """Sum each gene's counts, their squares, and their squares over the size factors, with no copy of the matrix."""
    sums = np.zeros((chunk.n_genes, 3))
    for i in range(len(size_factor)):
        inverse = 1 / size_factor[i]
        for j in range(np.uint32(chunk.indptr[i]), np.uint32(chunk.indptr[i + 1])):
            x, g = np.float64(chunk.data[j]), np.uint32(chunk.indices[j])
            sums[g, 0] += x
            sums[g, 1] += x * x
            sums[g, 2] += x * x * inverse
    return sums.T


@njit(cache=True, nogil=True, fastmath=True)
def _compute_sparse_values(
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    sqrt_size_factor: np.ndarray,
    mean: np.ndarray,
    scale: np.ndarray,
    limit: float,
) -> np.ndarray:
    values = np.empty_like(data)
    for i in range(len(sqrt_size_factor)):
        for j in range(np.uint32(indptr[i]), np.uint32(indptr[i + 1])):
            g = np.uint32(indices[j])
            values[j] = min(data[j] * scale[g] / sqrt_size_factor[i], limit + mean[g] * scale[g] * sqrt_size_factor[i])
    return values


@njit(cache=True, nogil=True)
def _add_to_dense(chunk: Chunk, dense: np.ndarray) -> None:
    for i in range(len(dense)):
        for j in range(np.uint32(chunk.indptr[i]), np.uint32(chunk.indptr[i + 1])):
            dense[i, np.uint32(chunk.indices[j])] += chunk.data[j]


@dataclass(frozen=True)
class PearsonResiduals:
    """``scale (x - mean s) / √s`` for a count x and a size factor s, by gene."""

    mean: np.ndarray
    scale: np.ndarray
    limit: float = MAX_RESIDUAL

    def build_sparse_term(self, counts: sparse.csr_array, sqrt_size_factor: np.ndarray) -> sparse.csr_array:
        """Return ``scale x / √s``, clipped so that no residual exceeds `limit`."""
        indices, indptr = counts.indices.astype(np.int32, copy=False), counts.indptr.astype(np.int32, copy=False)
        return sparse.csr_array(
            (
                _compute_sparse_values(
                    counts.data, indices, indptr, sqrt_size_factor, self.mean, self.scale, self.limit
                ),
                indices,
                indptr,
            ),
            counts.shape,
        )

    def to_dense(self, counts: sparse.csr_array, size_factor: np.ndarray) -> np.ndarray:
        """Return the residuals as a dense array."""
        sqrt_size_factor = np.sqrt(size_factor)
        residuals = np.outer(sqrt_size_factor.astype(np.float32), -(self.mean * self.scale).astype(np.float32))
        _add_to_dense(as_chunk(self.build_sparse_term(counts, sqrt_size_factor)), residuals)
        return residuals

    def project(self, counts: sparse.csr_array, size_factor: np.ndarray, loadings: np.ndarray) -> np.ndarray:
        """Return the cells' scores. A second division by √s makes their expectation independent of depth."""
        sqrt_size_factor = np.sqrt(size_factor)
        return (
            self.build_sparse_term(counts, sqrt_size_factor) @ loadings / sqrt_size_factor[:, None]
            - (self.mean * self.scale) @ loadings
        )
