"""Sums over cells of the products of residuals: the network's sufficient statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial, reduce
from operator import add

import numpy as np

from .._core.matrix import Chunk, CountMatrix
from .._stats.null_model import TILE_ENTRIES, NullModel
from .._stats.score_residuals import ScoreResiduals

#: The number of cells per dense tile: enough for matrix products to run at full speed.
TILE_CELLS = 2048
#: The sd of the spurious latent correlation that linearization and normalization give to independent genes. It does not
#: decrease with the number of cells, so without it an atlas would have significant effects of negligible size.
RESOLUTION = 0.015
#: The relative error that linearization gives to a coefficient.
LINEARIZATION_ERROR = 0.1


@dataclass(frozen=True)
class ResidualMoments:
    """Sums over the cells of one condition, or of several. Every array has a row for each gene."""

    #: The number of cells minus the rank of the design.
    degrees_of_freedom: np.ndarray
    #: The sums of the gene's squared residual, of its information, and of its information times its latent variance.
    squares: np.ndarray
    information: np.ndarray
    signal: np.ndarray
    #: The sum of its squared expected information.
    information_squares: np.ndarray
    #: The posterior variance of `signal`.
    signal_variance: np.ndarray
    #: Genes by sources (regulators, then regulon activities): the sums of their residuals' product, and of its square.
    cross: np.ndarray
    cross_squares: np.ndarray
    #: The sum of the product of their expected information. It is large if both are expressed in the same few cells.
    overlap: np.ndarray

    def __getitem__(self, genes: slice | np.ndarray) -> ResidualMoments:
        return ResidualMoments(*(getattr(self, field.name)[genes] for field in fields(self)))

    def __add__(self, other: ResidualMoments) -> ResidualMoments:
        return ResidualMoments(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def select_sources(self, columns: slice | np.ndarray, rows: np.ndarray | None = None) -> ResidualMoments:
        """Return some sources, of all genes or of `rows`."""
        genes = slice(None) if rows is None else rows
        pairs = (genes if rows is None else rows[:, None]), columns
        return ResidualMoments(*(values[genes if values.ndim == 1 else pairs] for values in vars(self).values()))

    @property
    def slope(self) -> np.ndarray:
        """The slope of the gene's standardized residual on its latent expression."""
        return self.information / np.sqrt(self.squares * self.degrees_of_freedom)

    @property
    def reliability(self) -> np.ndarray:
        """The fraction of the residual's variance that is latent expression and not Poisson sampling noise."""
        return np.minimum(self.latent_variance * self.information_squares / self.squares, 0.99)

    @property
    def latent_variance(self) -> np.ndarray:
        """The variance of the gene's log expression given the covariates."""
        return self.signal / self.information

    @property
    def latent_scale(self) -> np.ndarray:
        """The latent expression per unit of signal in the standardized residual."""
        return self.latent_variance * self.slope / self.reliability

    @property
    def scale_variance(self) -> np.ndarray:
        """The squared relative error of `latent_variance`, and so of all the gene's effects as a regulator."""
        return (self.signal_variance / self.signal**2).astype(np.float32)

    def compute_correlation(self, regulators: ResidualMoments) -> np.ndarray:
        """Return the correlation of the residuals, genes by regulators."""
        return self.cross / np.sqrt(np.outer(self.squares, regulators.squares))

    def compute_overlap_ratio(self, regulators: ResidualMoments) -> np.ndarray:
        """Return `overlap` divided by its value if all cells had equal information."""
        return np.maximum(
            self.overlap * np.outer(self.degrees_of_freedom / self.information, 1 / regulators.information), 1e-3
        )

    def estimate_latent_covariance(self, regulators: ResidualMoments) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance of the latent expression, genes by regulators, and its sampling variance."""
        attenuation = self.compute_overlap_ratio(regulators) * np.outer(self.slope, regulators.slope)
        variance = self.compute_inflation(regulators) / self.degrees_of_freedom[:, None]
        return self.compute_correlation(regulators) / attenuation, variance / attenuation**2

    def compute_inflation(self, regulators: ResidualMoments) -> np.ndarray:
        """Return the sampling variance of `correlation`, in units of 1/n.

        The observed squares prevent a false positive correlation from a few cells that express two rare genes. The
        expected squares prevent a false negative correlation from the absence of such cells.
        """
        observed = self.cross_squares * np.outer(self.degrees_of_freedom / self.squares, 1 / regulators.squares)
        return np.maximum(np.maximum(observed, self.compute_overlap_ratio(regulators)), 1)


@dataclass(frozen=True)
class CellDesign:
    """The condition, covariates and size factor of every cell."""

    #: Each cell's condition code, or -1 to exclude it.
    condition: np.ndarray
    #: Cells by columns, in float32. The first column is ones.
    design: np.ndarray
    log_size_factors: np.ndarray


@dataclass(frozen=True)
class PassSums:
    """The result of one pass."""

    conditions: Sequence[ResidualMoments]
    #: If there are several sample blocks: for each condition and block, its stacked `overlap` and `cross`.
    blocks: Sequence[dict[int, np.ndarray]]

    def select_rows(self, rows: slice) -> PassSums:
        """Return a view of some genes."""
        blocks = [{block: sums[:, rows] for block, sums in each.items()} for each in self.blocks]
        return PassSums([each[rows] for each in self.conditions], blocks)

    def select_sources(self, columns: slice) -> PassSums:
        """Return a view of some sources."""
        blocks = [{block: sums[..., columns] for block, sums in each.items()} for each in self.blocks]
        return PassSums([each.select_sources(columns) for each in self.conditions], blocks)


def accumulate_moments(
    counts: CountMatrix,
    cells: CellDesign,
    genes: np.ndarray,
    n_regulators: int,
    null_models: Sequence[NullModel],
    block: np.ndarray,
    activities: np.ndarray,
) -> PassSums:
    """Sum the products of the residuals of `genes` with the sources, in one pass.

    The sources are the first `n_regulators` of `genes`, then the columns of `activities`, which must be orthogonal to
    the design within each condition. `block` is each cell's sample block.
    """
    is_included, unit = cells.condition >= 0, np.full(len(block), -1)
    n_blocks = block.max() + 1
    unit_codes, unit[is_included] = np.unique((cells.condition * n_blocks + block)[is_included], return_inverse=True)
    unit_conditions, unit_blocks = np.divmod(unit_codes, n_blocks)
    n_sources, n_columns = n_regulators + activities.shape[1], cells.design.shape[1]
    kernel = partial(_accumulate_chunk, genes, n_regulators, [null_models[code] for code in unit_conditions])
    shape = (len(unit_codes), len(genes), 2 * n_sources + 2 * n_columns + 1)
    per_cell = unit, cells.design, cells.log_size_factors, activities
    total, _ = counts.reduce_chunks(kernel, shape, *per_cell, label="residuals")
    conditions, blocks = [], []
    for code, null_model in enumerate(null_models):
        units = np.flatnonzero(unit_conditions == code)
        if n_blocks > 1:
            center = partial(_center_block, n_regulators, n_columns)
            blocks.append({unit_blocks[index]: center(total[index], np.sum(unit == index)) for index in units})
        sums = reduce(add, (total[index] for index in units))
        conditions.append(_project_out_design(sums, n_regulators, cells.design[cells.condition == code], null_model))
    return PassSums(conditions, blocks)


def iterate_tiles(
    chunk: Chunk,
    members: np.ndarray,
    genes: np.ndarray,
    n_leading_genes: int,
    null_model: NullModel,
    design: np.ndarray,
    log_size_factors: np.ndarray,
) -> Iterator[tuple[np.ndarray, slice, ScoreResiduals]]:
    """Yield cells of `members`, a slice of `genes`, and their residuals. The leading genes form their own slice."""
    for start in range(0, len(members), TILE_CELLS):
        cells = members[start : start + TILE_CELLS]
        counts = chunk.tocsr()[cells].T.tocsr()[genes]
        covariates = design[cells], log_size_factors[cells]
        bounds = [0, *range(n_leading_genes, len(genes), max(TILE_ENTRIES // len(cells), 512)), len(genes)]
        for rows in map(slice, bounds[:-1], bounds[1:], strict=True):
            yield cells, rows, null_model[rows].compute_residuals(counts[rows].toarray(), *covariates)


def compute_design_basis(design: np.ndarray) -> np.ndarray:
    """Return a matrix whose product with `design` is an orthonormal basis of its column space."""
    values, vectors = np.linalg.eigh(np.einsum("ij,ik->jk", design, design, dtype=float))
    in_range = values > 1e-9 * values[-1]
    return vectors[:, in_range] / np.sqrt(values[in_range])


def _split_sums(sums: np.ndarray, n_columns: int) -> list[np.ndarray]:
    """View the sums as: cross products, their squares, score by design, information by design, squares."""
    n_sources = sums.shape[1] // 2 - n_columns
    return np.split(sums, np.cumsum([n_sources, n_sources, n_columns, n_columns]), axis=1)


def _accumulate_chunk(
    genes: np.ndarray,
    n_regulators: int,
    null_models: Sequence[NullModel],
    chunk: Chunk,
    total: np.ndarray,
    unit: np.ndarray,
    design: np.ndarray,
    log_size_factors: np.ndarray,
    activities: np.ndarray,
) -> None:
    for index, null_model in enumerate(null_models):
        cross, cross_squares, score, information, squares = _split_sums(total[index], design.shape[1])
        members = np.flatnonzero(unit == index)
        tiles = iterate_tiles(chunk, members, genes, n_regulators, null_model, design, log_size_factors)
        for cells, rows, residuals in tiles:
            if rows == slice(0, n_regulators):
                sources, tile_design = np.vstack([residuals.score, activities[cells].T]).T, design[cells]
                squared_sources = sources**2
            squared = residuals.score**2
            cross[rows] += residuals.score @ sources
            cross_squares[rows] += squared @ squared_sources
            score[rows] += residuals.score @ tile_design
            information[rows] += residuals.information @ tile_design
            squares[rows, 0] += squared.sum(1)


def _center_block(n_regulators: int, n_columns: int, sums: np.ndarray, n_cells: int) -> np.ndarray:
    """Stack a block's `overlap` and `cross`, adjusted for its means alone."""
    cross, _, score, information, _ = _split_sums(sums, n_columns)
    information = np.maximum(information[:, 0], 1e-6)
    source_information, source_means = np.ones(cross.shape[1]), np.zeros(cross.shape[1])
    source_information[:n_regulators] = information[:n_regulators] / n_cells
    source_means[:n_regulators] = score[:n_regulators, 0] / n_cells
    return np.array(
        [np.outer(information, source_information), cross - np.outer(score[:, 0], source_means)], np.float32
    )


def _project_out_design(
    sums: np.ndarray, n_regulators: int, design: np.ndarray, null_model: NullModel
) -> ResidualMoments:
    """Remove the remaining effects of the covariates: the null model was fitted with a prior, and to a subsample."""
    cross, cross_squares, score, information, squares = _split_sums(sums, design.shape[1])
    basis = compute_design_basis(design)
    fitted, expected = score @ basis, information @ basis
    total = np.maximum(information[:, 0], 1e-6)
    signal = total * np.exp(null_model.log_variance)
    cross[:, :n_regulators] -= fitted @ fitted[:n_regulators].T
    overlap = np.empty(cross.shape, np.float32)
    overlap[:, :n_regulators] = expected @ expected[:n_regulators].T
    overlap[:, n_regulators:] = total[:, None]  # an activity has an information of 1 in every cell
    return ResidualMoments(
        degrees_of_freedom=np.full(len(sums), max(len(design) - basis.shape[1], 1.0)),
        # A gene with almost no counts has residuals near zero. The lower bound keeps them from being scaled up.
        squares=np.maximum(squares[:, 0] - (fitted**2).sum(1), np.minimum(total, 1) + total / 10),
        information=total,
        signal=signal,
        information_squares=np.maximum((expected**2).sum(1), total**2 / len(design)),
        signal_variance=signal**2 * null_model.log_variance_variance,
        cross=cross.astype(np.float32),
        cross_squares=cross_squares.astype(np.float32),
        overlap=overlap,
    )
