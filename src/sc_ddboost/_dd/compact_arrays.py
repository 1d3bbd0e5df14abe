"""Compact forms of the arrays that a screen holds for each of thousands of comparisons."""

from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

import numpy as np

#: A table with more entries than this is stored in float16, which keeps three significant digits.
MAX_FLOAT32_ENTRIES = 5_000_000


def compact_arrays(value: Any) -> Any:
    """Convert the arrays in nested dataclasses to float32, and the constant ones to views of one number."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: compact_arrays(item) for name, item in vars(value).items()})
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
        return value
    if (first := value.flat[0]) == value.flat[-1] and (value == first).all():
        return np.broadcast_to(np.float32(first), value.shape)
    return value.astype(np.float32, copy=False)


@dataclass(frozen=True)
class GeneTables:
    """Named tables whose first axis is the comparisons and whose last is the genes, filled a comparison at a time."""

    n_comparisons: int
    n_genes: int
    #: The tables that need the range of a float32 at any size.
    wide_range_names: tuple[str, ...] = ()
    tables: dict[str, np.ndarray] = field(default_factory=dict)

    def insert_rows(self, comparison: int, genes: np.ndarray, rows: dict[str, np.ndarray | None]) -> None:
        """Store the `rows` that are not None, with NaN for the genes outside the indices `genes`."""
        is_complete = len(genes) == self.n_genes
        source = np.full(self.n_genes, len(genes))  # for each gene, its index in a row that ends with one NaN
        source[genes] = np.arange(len(genes))
        for name, values in rows.items():
            if values is None:
                continue
            if name not in self.tables:
                self.tables[name] = self._allocate_table(name, values)
            if not is_complete:
                missing = np.full((*values.shape[:-1], 1), np.nan, values.dtype)
                values = np.concatenate([values, missing], -1).take(source, -1, mode="clip")
            self.tables[name][comparison] = values

    def _allocate_table(self, name: str, values: np.ndarray) -> np.ndarray:
        shape = (self.n_comparisons, *values.shape[:-1], self.n_genes)
        dtype = np.float16 if np.prod(shape) > MAX_FLOAT32_ENTRIES and name not in self.wide_range_names else np.float32
        return np.empty(shape, values.dtype if self.n_comparisons == 1 else dtype)
