"""Sufficient statistics by subtype, sample and gene. No later stage depends on the number of cells."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numba import njit

from .._core.matrix import Chunk, CountMatrix
from .._core.numerics import divide_or_default, kernel
from .._stats.cells import Cells
from .._stats.design import Design

#: The moments that are kept by sample, and by group before those of the cell covariates.
N_SAMPLE_MOMENTS, N_GROUP_MOMENTS = 2, 5
#: Tables of up to this many entries are summed by span, in parallel. Larger ones are updated in place, and the
#: largest in float32.
MAX_SPAN_ENTRIES, MAX_FLOAT64_ENTRIES = 2**22, 2**27

#: Maps a chunk and one number for each of its cells to sets of values to sum.
type Layers = Callable[[Chunk, np.ndarray], list[np.ndarray]]


class ConditionSums(NamedTuple):
    """The sums of a :class:`Pseudobulk` in the reference and in the group: conditions by subtypes by any genes."""

    n_cells: np.ndarray
    exposure: np.ndarray
    exposure_squares: np.ndarray
    #: x, f, x > 0, x², x s, f² and f x.
    total: np.ndarray
    factorial_moment: np.ndarray
    n_detected: np.ndarray
    squares: np.ndarray
    size_products: np.ndarray
    factorial_squares: np.ndarray
    factorial_products: np.ndarray


@kernel
def _sum_by_condition(table: np.ndarray, condition_codes: np.ndarray, n_moments: int) -> np.ndarray:
    """Turn subtypes by units by genes by moments into moments by conditions by subtypes by genes."""
    n_subtypes, _, n_genes, n_stored = table.shape
    sums, buffer = np.empty((n_moments, 2, n_subtypes, n_genes)), np.empty(n_genes * n_stored)
    for k in range(n_subtypes):
        for condition in range(2):
            buffer[:] = 0
            for unit in range(len(condition_codes)):
                values = table[k, unit].ravel()
                for i in range(len(buffer) * (condition_codes[unit] == condition)):
                    buffer[i] += values[i]
            for moment in range(n_moments):
                for g in range(n_genes):
                    sums[moment, condition, k, g] = buffer[np.uint64(g * n_stored + moment)]
    return sums


@dataclass(frozen=True)
class Pseudobulk:
    """Sums over cells, with x a count, s a size factor, f = x (x - 1) / s, and c a centered cell covariate."""

    #: The group of each sample, as an index into the tables by group.
    group: np.ndarray
    # By subtype and sample: 1, s, s², and on further axes the mean of each cell covariate and the sums of s c cᵀ.
    n_cells: np.ndarray
    exposure: np.ndarray
    exposure_squares: np.ndarray
    covariate_means: np.ndarray
    covariate_products: np.ndarray
    #: By subtype, sample and gene: x and f, on the last axis.
    sample_moments: np.ndarray
    #: By subtype, group and gene: x > 0, x², x s, f², f x and each x c, on the last axis.
    group_moments: np.ndarray

    @property
    def total(self) -> np.ndarray:
        """The sums of x."""
        return self.sample_moments[..., 0]

    @property
    def factorial_moment(self) -> np.ndarray:
        """The sums of f."""
        return self.sample_moments[..., 1]

    @property
    def n_detected(self) -> np.ndarray:
        """The cells with a count, by subtype, group and gene."""
        return self.group_moments[..., 0]

    @cached_property
    def concentration(self) -> np.ndarray:
        """The sum of s² over the squared sum of s: one over the effective number of cells."""
        return divide_or_default(self.exposure_squares, self.exposure**2)

    @cached_property
    def subtype_totals(self) -> np.ndarray:
        """The sums of x over all samples."""
        return self.total.sum(1, dtype=float)

    @cached_property
    def sample_totals(self) -> np.ndarray:
        """The sums of x over all subtypes."""
        return self.total.sum(0, dtype=float)

    def select_samples(self, samples: np.ndarray) -> Pseudobulk:
        """Keep the samples at some increasing indices, which must make up whole groups."""
        if len(samples) == len(self.group):
            return self
        groups, group = np.unique(self.group[samples], return_inverse=True)
        by_sample = (*self._get_cell_tables(), self.sample_moments)
        tables = [table.take(samples, 1) for table in by_sample] + [self.group_moments.take(groups, 1)]
        return Pseudobulk(group, *tables)

    def select_genes(self, genes: np.ndarray) -> Pseudobulk:
        """Keep the genes at some increasing indices."""
        if len(genes) == self.total.shape[2]:
            return self
        moments = (table.take(genes, 2) for table in (self.sample_moments, self.group_moments))
        return Pseudobulk(self.group, *self._get_cell_tables(), *moments)

    def sum_conditions(self, condition_codes: np.ndarray) -> ConditionSums:
        """Sum the samples whose `condition_codes` are 0, and those of 1. All samples of a group must have one code."""
        condition_codes, group_codes = (
            condition_codes.astype(int),
            np.sign(np.bincount(self.group, condition_codes)).astype(int),
        )
        indicators = np.equal.outer([0, 1], condition_codes)
        return ConditionSums(
            *(indicators @ table.T for table in (self.n_cells, self.exposure, self.exposure_squares)),
            *_sum_by_condition(self.sample_moments, condition_codes, N_SAMPLE_MOMENTS),
            *_sum_by_condition(self.group_moments, group_codes, N_GROUP_MOMENTS),
        )

    def _get_cell_tables(self) -> tuple[np.ndarray, ...]:
        return self.n_cells, self.exposure, self.exposure_squares, self.covariate_means, self.covariate_products


def count_table_entries(n_samples: int, n_groups: int, n_subtypes: int, n_genes: int) -> int:
    """Count the numbers in a pseudobulk without cell covariates."""
    return (N_SAMPLE_MOMENTS * n_samples + N_GROUP_MOMENTS * n_groups) * n_subtypes * n_genes


@njit(cache=True, nogil=True, fastmath=True)
def _add_moments(
    chunk: Chunk,
    by_sample: np.ndarray,
    by_group: np.ndarray,
    column: np.ndarray,
    units: np.ndarray,
    size_factor: np.ndarray,
    covariates: np.ndarray,
) -> None:
    for i in np.argsort(units[:, 0], kind="mergesort"):  # consecutive cells of one unit keep its sums in the cache
        if units[i, 0] < 0:
            continue
        first, second, s, inverse = by_sample[units[i, 0]], by_group[units[i, 1]], size_factor[i], 1 / size_factor[i]
        start, stop = np.uint32(chunk.indptr[i]), np.uint32(chunk.indptr[i + 1])
        for j in range(start, stop):
            x, g = np.float64(chunk.data[j]), column[np.uint32(chunk.indices[j])]
            f = x * (x - 1) * inverse
            first[g, 0] += x
            first[g, 1] += f
            second[g, 0] += x > 0
            second[g, 1] += x * x
            second[g, 2] += x * s
            second[g, 3] += f * f
            second[g, 4] += f * x
        for c in range(covariates.shape[1]):
            for j in range(start, stop):
                second[column[np.uint32(chunk.indices[j])], N_GROUP_MOMENTS + c] += chunk.data[j] * covariates[i, c]


def _split_tables(flat: np.ndarray, n_units: int, n_genes: int, n_covariates: int) -> tuple[np.ndarray, np.ndarray]:
    by_sample, by_group = np.split(flat, [n_units * n_genes * N_SAMPLE_MOMENTS])
    return by_sample.reshape(n_units, n_genes, -1), by_group.reshape(-1, n_genes, N_GROUP_MOMENTS + n_covariates)


def _add_chunk(
    chunk: Chunk, flat: np.ndarray, *per_cell: np.ndarray, shape: tuple[int, int, int], column: np.ndarray
) -> None:
    _add_moments(chunk, *_split_tables(flat, *shape), column, *per_cell)


def _center_covariates(design: Design, unit: np.ndarray, size_factor: np.ndarray, n_units: int) -> list[np.ndarray]:
    """Return the cell covariates less their units' means, those means, and the units' sums of s c cᵀ."""
    if design.cell_covariates is None:
        return [np.empty((len(unit), 0)), np.empty((n_units, 0)), np.empty((n_units, 0))]
    weight, unit = size_factor * (unit >= 0), np.maximum(unit, 0)
    values = np.where(weight[:, None] > 0, design.cell_covariates, 0)

    def sum_by_unit(columns: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(unit, weight * column, n_units) for column in columns.T])

    means = divide_or_default(sum_by_unit(values), np.bincount(unit, weight, n_units)[:, None])
    centered = values - means[unit]
    return [centered, means, np.hstack([sum_by_unit(centered * column[:, None]) for column in centered.T])]


def sum_pseudobulk(cells: Cells, labels: np.ndarray, genes: np.ndarray, samples: np.ndarray) -> Pseudobulk:
    """Sum the cells of `samples` (increasing indices) in one pass. No other gene than `genes` may have a count."""
    design, n_subtypes, n_samples = cells.design, int(labels.max()) + 1, len(samples)
    groups, group = np.unique(design.group[samples], return_inverse=True)
    row = np.full(design.n_samples + 1, -1)
    row[samples] = np.arange(n_samples)
    row, labels = row[design.sample], labels.astype(int)
    units = np.where(
        row[:, None] < 0, -1, np.column_stack([labels * n_samples + row, labels * len(groups) + group[row]])
    )
    covariates, means, products = _center_covariates(design, units[:, 0], cells.size_factor, n_subtypes * n_samples)
    column = np.zeros(cells.counts.shape[1], np.uint32)  # explicit zeros of other genes add nothing to column 0
    column[genes] = np.arange(len(genes))

    n_covariates = covariates.shape[1]
    shape = n_subtypes * n_samples, len(genes), n_covariates
    n_entries = count_table_entries(n_samples, len(groups), n_subtypes, len(genes))
    n_entries += n_covariates * len(groups) * n_subtypes * len(genes)
    add_chunk = partial(_add_chunk, shape=shape, column=column)
    per_cell = units, cells.size_factor, covariates
    if n_entries <= MAX_SPAN_ENTRIES:
        flat, _ = cells.counts.reduce_chunks(add_chunk, (n_entries,), *per_cell, label="summing")
    else:
        flat = np.zeros(n_entries, np.float32 if n_entries > MAX_FLOAT64_ENTRIES else float)
        executor = cells.counts.executor.local
        for rows, chunk in cells.counts.iterate_chunks("summing"):
            chunk_units, *others = (values[rows] for values in per_cell)
            # Each pair of subtype and group belongs to one thread, so the order of its additions is fixed.
            owner = chunk_units[:, 1:] % executor.n_jobs
            tasks = [(chunk, flat, np.where(owner == job, chunk_units, -1), *others) for job in range(executor.n_jobs)]
            list(executor.map(lambda task: add_chunk(*task), tasks, "summing"))
    by_sample, by_group = (table.reshape(n_subtypes, -1, *table.shape[1:]) for table in _split_tables(flat, *shape))
    n_cells, exposure, exposure_squares = (
        design.count_cells(labels, n_subtypes, cells.size_factor**power)[samples].T for power in range(3)
    )
    means = means.reshape(n_subtypes, n_samples, n_covariates)
    products = products.reshape(n_subtypes, n_samples, n_covariates, n_covariates)
    return Pseudobulk(group, n_cells, exposure, exposure_squares, means, products, by_sample, by_group)


@njit(cache=True, nogil=True, fastmath=True)
def _add_by_label(chunk: Chunk, sums: np.ndarray, labels: np.ndarray, values: np.ndarray) -> None:
    for draw in range(labels.shape[1]):
        for i in range(len(labels)):
            if labels[i, draw] >= 0:
                target = sums[draw, labels[i, draw]]
                for j in range(np.uint32(chunk.indptr[i]), np.uint32(chunk.indptr[i + 1])):
                    target[np.uint32(chunk.indices[j])] += values[j]


def _add_layers(chunk: Chunk, sums: np.ndarray, labels: np.ndarray, by_cell: np.ndarray, *, layers: Layers) -> None:
    for table, values in zip(sums, layers(chunk, by_cell), strict=True):
        _add_by_label(chunk, table, labels, values)


def _sum_layers(
    counts: CountMatrix, clusterings: np.ndarray, by_cell: np.ndarray, layers: Layers, n_layers: int
) -> np.ndarray:
    shape = (n_layers, clusterings.shape[1], int(clusterings.max()) + 1, counts.shape[1])
    labels = np.ascontiguousarray(clusterings, np.int16)
    return counts.reduce_chunks(partial(_add_layers, layers=layers), shape, labels, by_cell, label="summing")[0]


def _compute_normalized_layers(chunk: Chunk, size_factor: np.ndarray) -> list[np.ndarray]:
    values = chunk.data / np.repeat(size_factor, np.diff(chunk.indptr))
    return [values, values**2]


@kernel
def _weight_by_group(chunk: Chunk, weights: np.ndarray, group: np.ndarray) -> np.ndarray:
    values = np.empty(len(chunk.data), weights.dtype)
    for i in range(len(group)):
        row = weights[group[i]]
        for j in range(np.uint32(chunk.indptr[i]), np.uint32(chunk.indptr[i + 1])):
            values[j] = chunk.data[j] * row[np.uint32(chunk.indices[j])]
    return values


def _compute_weighted_layers(weights: np.ndarray | None, chunk: Chunk, group: np.ndarray) -> list[np.ndarray]:
    if weights is None:
        return [chunk.data]
    return [chunk.data, _weight_by_group(chunk, weights, group)]


def sum_normalized(counts: CountMatrix, clusterings: np.ndarray, size_factor: np.ndarray) -> np.ndarray:
    """Sum the normalized counts and their squares for many clusterings (cells by clusterings) in one pass.

    Returns
    -------
    Those two layers by clusterings by subtypes by genes.
    """
    return _sum_layers(counts, clusterings, size_factor, _compute_normalized_layers, 2)


def sum_weighted(
    counts: CountMatrix, clusterings: np.ndarray, group: np.ndarray, weights: np.ndarray | None
) -> np.ndarray:
    """Sum as :func:`sum_normalized` does the counts, and then the counts times any `weights` (groups by genes)."""
    layers = partial(_compute_weighted_layers, weights)
    return _sum_layers(counts, clusterings, group, layers, 1 if weights is None else 2)
