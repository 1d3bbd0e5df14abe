"""Structural checks of stored matrices. SciPy and the Numba kernels read sparse indices without bounds checks."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import zarr
from scipy import sparse

#: A row with more entries than this, all at index 0, is the fill value of a Zarr chunk that was missing when read.
MAX_ENTRIES_AT_INDEX_ZERO = 16


def _build_corruption_error(cause: str) -> ValueError:
    return ValueError(f"The count matrix is corrupt: {cause}. Download or write the file again.")


def check_index_pointer(matrix: Any) -> None:
    """Raise unless `indptr` divides the entries of a CSR or CSC matrix into plausible rows or columns."""
    indptr, indices = matrix.indptr, matrix.indices
    lengths = np.diff(indptr)
    if indptr[0] != 0 or lengths.min(initial=0) < 0 or indptr[-1] > min(len(indices), len(matrix.data)):
        raise _build_corruption_error("its sparse `indptr` is decreasing or out of range")
    is_long = lengths > MAX_ENTRIES_AT_INDEX_ZERO
    starts, stops = indptr[:-1][is_long], indptr[1:][is_long]
    if np.any((indices[starts] == 0) & (indices[(starts + stops) // 2] == 0) & (indices[stops - 1] == 0)):
        raise _build_corruption_error("a run of its sparse `indices` is zero, as when a Zarr chunk is missing")


def check_index_range(indices: np.ndarray, size: int, axis_name: str) -> None:
    """Raise unless all `indices` are in ``[0, size)``."""
    unsigned = indices.view(f"u{indices.itemsize}")  # negative values become large, so one reduction suffices
    if unsigned.max(initial=0) >= size:
        raise _build_corruption_error(
            f"it has the invalid {axis_name} index {indices[unsigned.argmax()]}, and only {size} {axis_name}s"
        )


def validate_block(block: Any) -> Any:
    """Return an in-memory block unchanged, after checking its structure if it is CSR or CSC."""
    if sparse.issparse(block) and block.format in ("csr", "csc"):
        check_index_pointer(block)
        size, axis_name = (block.shape[1], "column") if block.format == "csr" else (block.shape[0], "row")
        check_index_range(block.indices, size, axis_name)
    return block


def check_zarr_chunks(matrix: Any) -> None:
    """Raise if a Zarr array that `matrix` reads lacks a chunk, which Zarr would fill with zeros."""
    for array in _find_zarr_arrays(matrix):
        file_shape = array.shards or array.chunks
        file_count = math.prod(-(-size // step) for size, step in zip(array.shape, file_shape, strict=True))
        chunks_per_file = math.prod(file_shape) // math.prod(array.chunks)
        if array.nchunks_initialized < file_count * chunks_per_file:
            raise ValueError(
                f"The Zarr array {array.path!r} lacks a chunk, so the store is probably incomplete. Copy it again. "
                "If the chunk was omitted because it is all zero, save the counts as a sparse matrix."
            )


def _find_zarr_arrays(source: Any) -> Iterator[zarr.Array]:
    """Yield the Zarr arrays of a dense array, a backed sparse matrix, or the graph that `read_lazy` builds."""
    members: Iterable[Any] = ()
    if isinstance(source, zarr.Array):
        yield source
    elif isinstance(group := getattr(source, "group", None), zarr.Group):
        members = group.array_values()
    elif hasattr(source, "__dask_graph__"):
        # A source is a literal argument of a blockwise layer, or a layer of its own.
        layers = source.dask.layers.values()
        members = [getattr(layer, "indices", None) or tuple(islice(layer.values(), 1)) for layer in layers]
    elif isinstance(source, tuple):
        members = source
    elif isinstance(source, partial):
        members = source.args
    for member in members:
        yield from _find_zarr_arrays(member)
