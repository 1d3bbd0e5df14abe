"""The nuisance model: size factors, the design, and every gene's null model, fitted to a subsample in memory."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._core.matrix import CountMatrix
from .._core.totals import Totals
from .._stats.covariates import standardize_covariates
from .._stats.latent_clusters import find_latent_clusters
from .._stats.null_model import TILE_ENTRIES, NullModel, fit_null_model
from .moments import CellDesign, compute_design_basis

#: The subsample has this many cells, or fewer if they would hold more than `SUBSAMPLE_ENTRIES` nonzero counts, but at
#: least `MIN_SUBSAMPLE_CELLS` from every condition that has that many.
SUBSAMPLE_CELLS, SUBSAMPLE_ENTRIES, MIN_SUBSAMPLE_CELLS = 10_000, 30_000_000, 1_000
#: Counts are not exactly proportional to the size factor, so the design has a linear spline in its logarithm. These
#: are the minimum number of cells per segment, and the maximum number of segments.
CELLS_PER_SEGMENT, MAX_SEGMENTS = 150, 4


@dataclass(frozen=True)
class NuisanceModel:
    """The expected counts of `genes` in every cell, given no other gene."""

    cells: CellDesign
    #: Column indices of the count matrix. The rows of each null model are in this order.
    genes: np.ndarray
    #: One for each condition.
    null_models: list[NullModel]
    #: A mask of the design's columns that are the spline in the log size factor.
    is_depth_column: np.ndarray
    n_latent_clusters: int


@dataclass(frozen=True)
class Subsample:
    """The cells to which a `NuisanceModel` was fitted."""

    model: NuisanceModel
    #: For each condition: the indices of the cells, and their counts as all genes by cells.
    cell_indices: list[np.ndarray]
    counts: list[sparse.csr_array]

    def compute_residual_covariance(self, rows: np.ndarray) -> np.ndarray:
        """Return the covariance matrix of the score residuals of `model.genes[rows]`, given the design."""
        cells, covariance = self.model.cells, np.zeros((len(rows), len(rows)), np.float32)
        for indices, counts, null_model in zip(self.cell_indices, self.counts, self.model.null_models, strict=True):
            design, scores = cells.design[indices], np.empty((len(rows), len(indices)), np.float32)
            step = max(TILE_ENTRIES // len(indices), 1)
            for start in range(0, len(rows), step):
                batch = rows[start : start + step]
                dense = counts[self.model.genes[batch]].toarray()
                residuals = null_model[batch].compute_residuals(dense, design, cells.log_size_factors[indices])
                scores[start : start + step] = residuals.score
            fitted = scores @ (design @ compute_design_basis(design)).astype(np.float32)
            covariance += scores @ scores.T
            covariance -= fitted @ fitted.T
        covariance /= self.n_cells
        return covariance

    @property
    def n_cells(self) -> int:
        """The number of cells in all conditions."""
        return sum(map(len, self.cell_indices))


def select_subsample(totals: Totals, condition: np.ndarray, sampling_keys: np.ndarray) -> np.ndarray:
    """Return a mask of each condition's cells with the lowest `sampling_keys`."""
    n_conditions = condition.max() + 1
    entries_per_cell = np.minimum(totals.gene / len(sampling_keys), 1).sum()  # an upper bound
    quota = max(int(min(SUBSAMPLE_CELLS, SUBSAMPLE_ENTRIES / entries_per_cell)) // n_conditions, MIN_SUBSAMPLE_CELLS)
    order = np.argsort(sampling_keys, kind="stable")
    mask = np.zeros(len(sampling_keys), bool)
    for code in range(n_conditions):
        mask[order[condition[order] == code][:quota]] = True
    return mask


def fit_nuisance_model(
    counts: CountMatrix,
    genes: np.ndarray,
    subsample_mask: np.ndarray,
    size_factors: np.ndarray,
    covariates: np.ndarray,
    condition: np.ndarray,
    sample: np.ndarray | None,
) -> Subsample:
    """Add samples, depth and latent clusters to the covariates, and fit the null model of `genes` in each condition."""
    is_included = condition >= 0
    size_factors = np.where(is_included, size_factors / size_factors[is_included].mean(), 1)
    log_size_factors = np.log(size_factors).astype(np.float32)
    if sample is not None:
        covariates = np.column_stack([covariates, _encode_indicators(sample)])
    standardized = standardize_covariates(covariates[is_included]).values
    known = np.zeros((len(condition), 1 + standardized.shape[1]), np.float32)
    known[:, 0] = 1
    known[is_included, 1:] = standardized
    subsample_counts = counts.select(subsample_mask)
    with_conditions = np.column_stack([known, _encode_indicators(condition)])
    cluster = find_latent_clusters(counts, size_factors, with_conditions, subsample_mask, subsample_counts)
    spline = _build_depth_spline(log_size_factors, is_included)
    design = np.column_stack([known, spline, _encode_indicators(cluster)])
    is_depth_column = np.isin(np.arange(design.shape[1]), known.shape[1] + np.arange(spline.shape[1]))

    cell_indices = [np.flatnonzero(subsample_mask & (condition == code)) for code in range(condition.max() + 1)]
    if len(cell_indices) == 1:
        by_gene = [subsample_counts.T.tocsr()]
    else:
        by_gene = [subsample_counts[np.isin(np.flatnonzero(subsample_mask), rows)].T.tocsr() for rows in cell_indices]
    del subsample_counts
    null_models = [
        fit_null_model(condition_counts, genes, design[rows], log_size_factors[rows], counts.executor)
        for condition_counts, rows in zip(by_gene, cell_indices, strict=True)
    ]
    cells = CellDesign(condition, design, log_size_factors)
    return Subsample(
        NuisanceModel(cells, genes, null_models, is_depth_column, int(cluster.max()) + 1), cell_indices, by_gene
    )


def _encode_indicators(codes: np.ndarray) -> np.ndarray:
    return codes[:, None] == np.arange(1, codes.max() + 1)


def _build_depth_spline(log_size_factors: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    """Return the basis of a linear spline with knots at quantiles of `log_size_factors`."""
    n_segments = int(np.clip(is_included.sum() // CELLS_PER_SEGMENT, 1, MAX_SEGMENTS))
    knots = np.quantile(log_size_factors[is_included], np.linspace(0, 1, n_segments + 1)).astype(np.float32)
    return np.clip(log_size_factors[:, None], knots[:-1], knots[1:]) - knots[:-1]
