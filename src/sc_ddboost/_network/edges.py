"""Sparse tables of edges: their columns, concatenation, order and false discovery rates."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, Self

import numpy as np

from .._stats.fdr import compute_cumulative_fdr
from .moments import ResidualMoments

type EdgeKind = Literal["coexpression", "direct", "regulon"]

#: Edges that are less probable than this are not stored.
MIN_PROB = 0.001


@dataclass(frozen=True)
class TargetBatch:
    """The genes of one task."""

    #: The moments of all cells, in a list of one, then those of the reference and each other condition in lists of two.
    contrasts: Sequence[Sequence[ResidualMoments]]
    #: Each gene's index among the sources, and among the targets, or -1.
    self_index: np.ndarray
    target_indices: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> TargetBatch:
        contrasts = [[each[rows] for each in contrast] for contrast in self.contrasts]
        return TargetBatch(contrasts, self.self_index[rows], self.target_indices[rows])

    def select_pairs(self, rows: np.ndarray, columns: np.ndarray) -> TargetBatch:
        """Return some genes' moments with some sources. `self_index` still indexes all sources."""
        contrasts = [[each.select_sources(columns, rows) for each in contrast] for contrast in self.contrasts]
        return TargetBatch(contrasts, self.self_index[rows], self.target_indices[rows])


@dataclass(frozen=True)
class Edges:
    """One entry per edge. The fields are the columns of `get.network`."""

    #: Indices into the names of the regulators and of the targets.
    regulator: np.ndarray
    target: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    prob: np.ndarray
    explained: np.ndarray
    #: Edges by comparisons with the reference condition, if there are any.
    mean_reference: np.ndarray | None = None
    change: np.ndarray | None = None
    change_sd: np.ndarray | None = None
    change_prob: np.ndarray | None = None
    #: Set by `rank_edges`.
    fdr: np.ndarray | None = None
    change_fdr: np.ndarray | None = None

    @classmethod
    def from_columns(cls, *columns: np.ndarray) -> Self:
        """Take the leading fields in order, and convert them to 32 bits."""
        return cls(*(column.astype(np.int32 if index < 2 else np.float32) for index, column in enumerate(columns)))

    @classmethod
    def create_empty(cls, n_comparisons: int) -> Self:
        """Return a table without edges."""
        changes = np.empty((4 if n_comparisons else 0, 0, n_comparisons))
        return cls.from_columns(*np.empty((6, 0)), *changes)

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return the fields that are set."""
        return {field.name: column for field in fields(self) if (column := getattr(self, field.name)) is not None}


def rank_edges(batches: Sequence[Edges]) -> Edges:
    """Concatenate `batches`, sort by `prob` and add the FDRs. Probabilities that round to 1 are sorted by z-score."""
    edges = Edges(
        **{name: np.concatenate([getattr(each, name) for each in batches]) for name in batches[0].get_columns()}
    )
    order = np.lexsort((-np.abs(edges.mean / edges.sd), -edges.prob))
    edges = Edges(**{name: column[order] for name, column in edges.get_columns().items()})
    change_fdr = None if edges.change_prob is None else np.column_stack([*map(_compute_fdr, edges.change_prob.T)])
    return replace(edges, fdr=_compute_fdr(edges.prob), change_fdr=change_fdr)


def _compute_fdr(prob: np.ndarray) -> np.ndarray:
    return compute_cumulative_fdr(1 - prob.astype(float)).astype(np.float32)
