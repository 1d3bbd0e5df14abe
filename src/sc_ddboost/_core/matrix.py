"""Chunked reductions over a cells-by-genes matrix in any storage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from scipy import sparse

from .executor import Executor
from .integrity import check_index_range, validate_block

#: A span is the rows of one task. Spans depend only on the number of cells, so sums are accumulated in the same
#: order for any storage and any number of workers.
MIN_SPANS, MIN_SPAN_CELLS, MAX_SPAN_CELLS = 8, 1024, 32768
#: Entries of a chunk, including zeros: at most 130 MB if the matrix is dense.
CHUNK_ENTRIES = 2**24
#: Columns that are read at once from a column-major matrix on disk.
COLUMN_STEP = 512


class Chunk(NamedTuple):
    """Consecutive rows in CSR form, in the types that Numba kernels take: float32, int32 and int32."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    n_genes: int

    def tocsr(self) -> sparse.csr_array:
        """View the rows as a SciPy array. It may share memory with the user's matrix, so do not modify it."""
        return sparse.csr_array((self.data, self.indices, self.indptr), shape=(len(self.indptr) - 1, self.n_genes))

    def scale_rows(self, factors: np.ndarray) -> Chunk:
        """Multiply each row by its factor."""
        return self._replace(data=self.data * np.repeat(factors.astype(np.float32), np.diff(self.indptr)))

    def select_rows(self, row_mask: np.ndarray) -> Chunk:
        """Return the rows where `row_mask` is true."""
        return self if row_mask.all() else as_chunk(self.tocsr()[np.flatnonzero(row_mask)])


def as_chunk(rows: Any) -> Chunk:
    """Convert dense or sparse rows that are in memory."""
    if not sparse.issparse(rows):
        rows = np.asarray(rows, dtype=np.float32)
    rows = sparse.csr_array(rows)
    return _build_chunk(rows.data, rows.indices, rows.indptr, rows.shape[1])


def _build_chunk(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, n_genes: int) -> Chunk:
    require = partial(np.require, requirements=["C", "W", "E"])
    return Chunk(require(data, np.float32), require(indices, np.int32), require(indptr, np.int32), int(n_genes))


@njit(cache=True, nogil=True)
def _drop_masked_entries(chunk: Chunk, gene_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    data, indices, indptr = np.empty_like(chunk.data), np.empty_like(chunk.indices), np.zeros_like(chunk.indptr)
    entry_count = 0
    for row in range(len(indptr) - 1):
        for entry in range(chunk.indptr[row], chunk.indptr[row + 1]):
            data[entry_count] = chunk.data[entry]
            indices[entry_count] = chunk.indices[entry]
            entry_count += gene_mask[chunk.indices[entry]]
        indptr[row + 1] = entry_count
    return data[:entry_count], indices[:entry_count], indptr


def is_dask_array(matrix: Any) -> bool:
    """Test for a Dask array without importing Dask."""
    return hasattr(matrix, "__dask_graph__")


def read_rows(matrix: Any, start: int, stop: int) -> Any:
    """Load a range of rows into memory, dense or sparse."""
    if is_dask_array(matrix):
        return matrix[start:stop].compute(scheduler="synchronous")
    if sparse.issparse(matrix):
        return matrix[start:stop]
    if getattr(matrix, "format", None) == "csc":
        columns = range(0, matrix.shape[1], COLUMN_STEP)
        return sparse.hstack([validate_block(matrix[:, j : j + COLUMN_STEP])[start:stop] for j in columns])
    return validate_block(matrix[start:stop])


@dataclass(frozen=True)
class _Span:
    """The input of one task: rows `start` to `stop` of `matrix`, and the per-cell arrays of those rows."""

    matrix: Any
    start: int
    stop: int
    cell_scale: np.ndarray | None
    gene_mask: np.ndarray | None
    per_cell: list[np.ndarray]
    validate: bool

    def iterate_chunks(self) -> Iterator[tuple[slice, Chunk]]:
        """Yield each chunk, masked and scaled, with its rows relative to the span."""
        step = max(CHUNK_ENTRIES // self.matrix.shape[1], 1)
        if is_dask_array(self.matrix):
            step = max(step, 4 * self.matrix.chunksize[0])  # a Dask block that two chunks share is computed twice
        if getattr(self.matrix, "format", None) == "csc":
            step = self.stop - self.start  # any row slice scans the whole matrix
        for first in range(self.start, self.stop, step):
            last = min(first + step, self.stop)
            rows = slice(first - self.start, last - self.start)
            chunk = self._read_chunk(first, last)
            if self.gene_mask is not None:
                chunk = Chunk(*_drop_masked_entries(chunk, self.gene_mask), chunk.n_genes)
            yield rows, chunk if self.cell_scale is None else chunk.scale_rows(self.cell_scale[rows])

    def _read_chunk(self, first: int, last: int) -> Chunk:
        matrix = self.matrix
        if not (sparse.issparse(matrix) and matrix.format == "csr"):
            return as_chunk(read_rows(matrix, first, last))
        entries = slice(*matrix.indptr[[first, last]])  # SciPy's row slice would copy
        if self.validate:
            check_index_range(matrix.indices[entries], matrix.shape[1], "column")
        indptr = matrix.indptr[first : last + 1] - entries.start
        return _build_chunk(matrix.data[entries], matrix.indices[entries], indptr, matrix.shape[1])


def _reduce_span(kernel: Callable[..., Any], shape: tuple[int, ...], task: tuple) -> tuple[np.ndarray, list[Any]]:
    span = _Span(*task)  # sent as a tuple, since Dask does not resolve a future inside a dataclass
    total = np.zeros(shape)
    chunks = span.iterate_chunks()
    return total, [kernel(chunk, total, *(values[rows] for values in span.per_cell)) for rows, chunk in chunks]


def _get_chunk(chunk: Chunk, _: np.ndarray) -> Chunk:
    return chunk


def _select_entries(chunk: Chunk, _: np.ndarray, row_mask: np.ndarray, genes: np.ndarray | None) -> sparse.csr_array:
    rows = chunk.select_rows(row_mask).tocsr()
    return rows if genes is None else rows[:, genes]


@dataclass(frozen=True)
class CountMatrix:
    """A dense, sparse, backed or Dask matrix, and the executor that reduces it."""

    matrix: Any
    executor: Executor = field(default_factory=Executor)
    #: A factor for each cell, applied before kernels see a chunk.
    cell_scale: np.ndarray | None = None
    #: Kernels see no entries for genes where this is false. Gene indices do not change.
    gene_mask: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """Cells and genes."""
        return self.matrix.shape

    def reduce_chunks(
        self,
        kernel: Callable[..., Any],
        shape: tuple[int, ...],
        *per_cell: np.ndarray,
        label: str,
        validate: bool = False,
    ) -> tuple[np.ndarray, list[Any]]:
        """Make one pass, calling ``kernel(chunk, total, *per_cell_of_chunk)`` on every chunk.

        The kernel adds to `total`, a float64 array of the given `shape`, and may return a value for its rows. Chunks
        may contain explicit zeros and unsorted indices. The first pass over a user's matrix must set `validate`, which
        checks the column indices of an in-memory CSR matrix.

        Returns
        -------
        The sum over all chunks, and the kernel's return values in row order.
        """
        n_cells = self.shape[0]
        span_size = int(np.clip(-(-n_cells // MIN_SPANS), MIN_SPAN_CELLS, MAX_SPAN_CELLS))
        build_task = partial(self._build_task, span_size, per_cell, validate)
        total, results = np.zeros(shape), []
        reduce_span = partial(_reduce_span, kernel, shape)
        for span_total, span_results in self.executor.map(reduce_span, range(0, n_cells, span_size), label, build_task):
            total += span_total
            results += span_results
        return total, results

    def iterate_chunks(self, label: str) -> Iterator[tuple[slice, Chunk]]:
        """Yield every chunk with its rows, in order, for sums that are too large to copy for each task."""
        step = max(CHUNK_ENTRIES // self.shape[1], MIN_SPAN_CELLS)
        if getattr(self.matrix, "format", None) == "csc":
            step = MAX_SPAN_CELLS  # any row slice scans the whole matrix
        starts = range(0, self.shape[0], step)
        read_span = partial(_reduce_span, _get_chunk, (0,))
        spans = self.executor.map(read_span, starts, label, partial(self._build_task, step, (), False))
        for start, (_, chunks) in zip(starts, spans, strict=True):
            for chunk in chunks:
                yield slice(start, start := start + len(chunk.indptr) - 1), chunk

    def _build_task(self, span_size: int, per_cell: tuple[np.ndarray, ...], validate: bool, start: int) -> tuple:
        stop = min(start + span_size, self.shape[0])
        scale = None if self.cell_scale is None else self.cell_scale[start:stop]
        span_values = [values[start:stop] for values in per_cell]
        return *self._get_task_rows(start, stop), scale, self.gene_mask, span_values, validate

    def select(self, cells: np.ndarray | None = None, genes: np.ndarray | None = None) -> sparse.csr_array:
        """Read `cells` (a boolean mask) and `genes` (indices) in one pass."""
        row_mask = np.ones(self.shape[0], bool) if cells is None else cells
        _, rows = self.reduce_chunks(partial(_select_entries, genes=genes), (0,), row_mask, label="reading")
        return sparse.vstack(rows, format="csr")

    def _get_task_rows(self, start: int, stop: int) -> tuple[Any, int, int]:
        """Return a matrix and a row range. Threads share the whole matrix; a cluster is sent only the span."""
        client = self.executor.client
        if client is None:
            return self.matrix, start, stop
        if is_dask_array(self.matrix):
            return client.compute(self.matrix[start:stop]), 0, stop - start
        return read_rows(self.matrix, start, stop), 0, stop - start
