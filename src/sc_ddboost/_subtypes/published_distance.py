"""The published distance between cells: modal clustering of each gene, and Pearson correlation."""

import math

import numpy as np
from numba import njit

from .._core.executor import Executor

#: The Gamma prior is fitted to each gene only if this many genes have a mean above this count.
MIN_HIGH_COUNT_GENES, HIGH_COUNT_MEAN = 3, 100.0
TASK_GENES, TASK_CELLS = 512, 64


@njit(cache=True, nogil=True)
def _find_modal_runs(ordered: np.ndarray, shape: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Label the maximum-likelihood segments of each gene's sorted counts under a Poisson-Gamma model."""
    n_genes, n_cells = ordered.shape
    runs = np.zeros((n_genes, n_cells), np.int16)
    boundaries, cumulative = np.zeros(n_cells + 1, np.int64), np.zeros(n_cells + 1)
    best, start = np.zeros(n_cells + 1), np.zeros(n_cells + 1, np.int64)
    for g in range(n_genes):
        k, theta, n_values, total = shape[g], scale[g], 0, 0.0
        for c in range(n_cells):  # equal counts share a run, so recurse over distinct values
            total += ordered[g, c]
            if c == n_cells - 1 or ordered[g, c + 1] != ordered[g, c]:
                n_values += 1
                boundaries[n_values], cumulative[n_values] = c + 1, total
        constant = math.lgamma(k) + k * math.log(theta)
        for end in range(1, n_values + 1):
            best[end] = -np.inf
            for first in range(end):
                n, s = boundaries[end] - boundaries[first], cumulative[end] - cumulative[first] + k
                score = best[first] + math.lgamma(s) - constant - s * math.log(n + 1 / theta) + math.lgamma(n)
                if score > best[end]:
                    best[end], start[end] = score, first
        end = n_values
        while start[end] > 0:
            end = start[end]
            for c in range(boundaries[end], n_cells):
                runs[g, c] += 1
    return runs


def compute_modal_labels(counts: np.ndarray, executor: Executor) -> np.ndarray:
    """Return zero-based mode labels, cells by genes, for integer `counts`."""
    mean, variance = counts.mean(0, np.float64), counts.var(0, np.float64)
    shape = scale = np.ones(len(mean))
    if (mean > HIGH_COUNT_MEAN).sum() >= MIN_HIGH_COUNT_GENES:
        q = np.where(mean < variance, mean / np.maximum(variance, 1e-300), 1e-6)
        shape, scale = (1 - q) / (np.maximum(mean, 1e-6) * q), 1 / q - 1
    labels = np.empty(counts.shape, np.int16)

    def label_genes(first: int) -> None:
        genes = slice(first, first + TASK_GENES)
        values = np.ascontiguousarray(counts[:, genes].T, np.float64)
        order = values.argsort(1)
        runs = _find_modal_runs(np.take_along_axis(values, order, 1), shape[genes], scale[genes])
        np.put_along_axis(labels[:, genes].T, order, runs, 1)

    list(executor.map(label_genes, range(0, counts.shape[1], TASK_GENES), "modal clustering"))
    return labels


@njit(cache=True, nogil=True)
def _fill_manhattan_rows(labels: np.ndarray, first: int, distance: np.ndarray) -> None:
    for j in range(first, len(labels)):
        for i in range(first, min(first + TASK_CELLS, j)):
            total = np.int32(0)
            for g in range(labels.shape[1]):
                total = np.int32(total + np.int32(abs(np.int32(labels[i, g] - labels[j, g]))))
            distance[i, j] = distance[j, i] = total


def compute_published_distance(normalized: np.ndarray, executor: Executor) -> np.ndarray:
    """Average the two distances between cells (rows), each weighted by its inverse standard deviation."""
    labels, modal = compute_modal_labels(normalized.round(), executor), np.zeros((len(normalized),) * 2)
    list(
        executor.map(
            lambda first: _fill_manhattan_rows(labels, first, modal), range(0, len(labels), TASK_CELLS), "distances"
        )
    )
    centered = normalized - normalized.mean(1, np.float64, keepdims=True)
    centered /= np.maximum(np.sqrt(np.einsum("ij,ij->i", centered, centered)), 1e-300)[:, None]
    pearson = np.maximum(1 - centered @ centered.T, 0) / 2
    np.fill_diagonal(pearson, 0)
    parts = [part for part in (modal / max(modal.max(), 1), pearson) if part.any()]
    return np.average(parts, axis=0, weights=[1 / part.std() for part in parts]) if parts else modal
