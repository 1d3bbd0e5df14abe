"""The cells of an analysis: their counts, size factors and design."""

from dataclasses import dataclass, replace

import numpy as np

from .._core.matrix import CountMatrix
from .._core.totals import Totals, sum_counts
from .design import Design
from .size_factors import compute_gene_weights, compute_weighted_totals, estimate_molecule_values


@dataclass(frozen=True)
class Cells:
    """Arrays run over all rows of the matrix, including those that the design excludes."""

    counts: CountMatrix
    totals: Totals
    design: Design
    #: With a mean of 1 over the cells that are used, and 1 elsewhere.
    size_factor: np.ndarray
    #: The weights of the genes in a cell's library size.
    gene_weights: np.ndarray
    #: False where the user supplied the size factors, which are then not normalized further.
    has_estimated_size_factors: bool
    #: False for values such as TPM.
    is_count_data: bool

    @classmethod
    def from_counts(
        cls, counts: CountMatrix, totals: Totals, design: Design, user_size_factors: np.ndarray | None
    ) -> Cells:
        """Estimate the size factors, unless the user supplied them. Normalized values are first scaled to counts."""
        if not (is_count_data := totals.scale != "normalised"):
            counts = replace(counts, cell_scale=(scale := 1 / estimate_molecule_values(counts)))
            totals = sum_counts(counts)
            user_size_factors = None if user_size_factors is None else user_size_factors * scale
        weights, is_used = compute_gene_weights(totals.gene / np.count_nonzero(totals.cell)), design.sample >= 0
        sizes = compute_weighted_totals(counts, weights) if user_size_factors is None else user_size_factors
        size_factor = np.where(is_used, sizes / sizes[is_used].mean(), 1)
        return cls(counts, totals, design, size_factor, weights, user_size_factors is None, is_count_data)

    @property
    def is_used(self) -> np.ndarray:
        """The mask of the cells in the design."""
        return self.design.sample >= 0

    @property
    def expressed_genes(self) -> np.ndarray:
        """The indices of the genes with any count."""
        return np.flatnonzero(self.totals.gene)

    def expand_to_all_cells(self, values: np.ndarray, fill_value: float = -1) -> np.ndarray:
        """Align `values` of the used cells with the rows of the matrix."""
        result = np.full((len(self.size_factor), *values.shape[1:]), fill_value, values.dtype)
        result[self.is_used] = values
        return result
