"""Regulons of a prior network: whether their targets covary, and their activity in each cell."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy
from numba import njit
from scipy import sparse

from .._core.matrix import Chunk, CountMatrix
from .._stats.null_model import NullModel
from .._stats.shrinkage import fit_normal_mixture
from .moments import compute_design_basis, iterate_tiles
from .nuisance import NuisanceModel, Subsample

#: A regulon needs this many expressed targets, as in decoupler.
MIN_REGULON_TARGETS = 5
#: Only this many of the prior's targets, the most highly expressed, are used. Their covariance matrix takes 100 MB.
MAX_PRIOR_GENES = 5000
#: Each size of regulon is rewired `REWIRED_EDGES / size` times, within these limits. Small ones have heavier tails.
REWIRED_EDGES, MIN_REWIRINGS, MAX_REWIRINGS = 200_000, 200, 4000
#: The prior sds of an active regulon's z-score.
Z_SCORE_SDS = np.array([1.0, 2.0, 4.0, 8.0])


@dataclass(frozen=True)
class PriorNetwork:
    """The edges of a prior network that end at expressed genes."""

    #: Column indices of the count matrix.
    genes: np.ndarray
    #: Sources by `genes`. The first `n_regulons` rows are tested, and all rows form the null distribution.
    weights: sparse.csr_array
    #: For each tested regulon, the column index of its own gene, or -1.
    source_genes: np.ndarray

    @property
    def n_regulons(self) -> int:
        """The number of tested regulons."""
        return len(self.source_genes)


@dataclass(frozen=True)
class Regulons:
    """One entry per tested regulon."""

    #: The variance of the activity over its variance if the targets were independent.
    coherence: np.ndarray
    #: The probability that `coherence` exceeds that of a rewired regulon of the same size.
    prob: np.ndarray
    #: The coefficients of the score residuals in each activity: regulons by all genes.
    coefficients: sparse.csr_array
    #: Cells by regulons, with a pooled variance of 1 given the design. Excluded cells are zero.
    adjusted_activities: np.ndarray
    #: The same with the effects of conditions, covariates and latent clusters restored. Excluded cells are NaN.
    activities: np.ndarray
    #: For each condition, the sum of squares of `adjusted_activities`.
    squares: np.ndarray


def fit_regulons(
    counts: CountMatrix, subsample: Subsample, prior: PriorNetwork, rows: np.ndarray, rng: np.random.Generator
) -> Regulons:
    """Test the regulons on the subsample, and compute their activities in one pass.

    `rows` is the index of each of `prior.genes` in the nuisance model. An activity is the score statistic for a factor
    that shifts each target by its prior weight times its latent sd.
    """
    model = subsample.model
    latent_sd = np.sqrt(np.mean([np.exp(each.log_variance[rows]) for each in model.null_models], axis=0))
    covariance = subsample.compute_residual_covariance(rows)
    information = np.maximum(np.diag(covariance), 1e-12)
    edges = sparse.csr_array(prior.weights.multiply(latent_sd), dtype=np.float32)
    coherence, prob = _test_coherence(covariance, edges, prior.n_regulons, rng)
    del covariance

    coefficients, cells = edges[: prior.n_regulons], model.cells
    kernel = partial(_compute_activities, model.genes[rows], [each[rows] for each in model.null_models], coefficients)
    per_cell = cells.condition, cells.design, cells.log_size_factors
    adjusted = np.concatenate(counts.reduce_chunks(kernel, (0,), *per_cell, label="regulons")[1])
    activities = _restore_design_effects(adjusted, model, rows, coefficients.multiply(information).tocsr())
    squares = np.empty((len(model.null_models), prior.n_regulons))
    for code in range(len(squares)):
        is_member = cells.condition == code
        basis = (cells.design[is_member] @ compute_design_basis(cells.design[is_member])).astype(np.float32)
        adjusted[is_member] -= basis @ (basis.T @ adjusted[is_member])
        squares[code] = np.maximum(np.square(adjusted[is_member]).sum(0, dtype=float), 1e-9)
    sd = np.sqrt(squares.sum(0) / np.count_nonzero(cells.condition >= 0))
    adjusted /= sd
    activities /= sd
    scaled = coefficients.multiply(1 / sd[:, None]).tocoo()
    by_gene = sparse.csr_array((scaled.data, (scaled.row, prior.genes[scaled.col])), (len(sd), counts.shape[1]))
    return Regulons(coherence, prob, by_gene, adjusted, activities, squares / sd**2)


def _compute_activities(
    genes: np.ndarray,
    null_models: list[NullModel],
    coefficients: sparse.csr_array,
    chunk: Chunk,
    _: np.ndarray,
    condition: np.ndarray,
    design: np.ndarray,
    log_size_factors: np.ndarray,
) -> np.ndarray:
    activities, by_gene = np.zeros((len(condition), coefficients.shape[0]), np.float32), coefficients.tocsc()
    for code, null_model in enumerate(null_models):
        members = np.flatnonzero(condition == code)
        for cells, rows, residuals in iterate_tiles(chunk, members, genes, 0, null_model, design, log_size_factors):
            activities[cells] += (by_gene[:, rows] @ residuals.score).T
    return activities


def _restore_design_effects(
    activities: np.ndarray, model: NuisanceModel, rows: np.ndarray, slopes: sparse.csr_array
) -> np.ndarray:
    """Add the null models' effects other than depth, and center. `slopes` is the derivative in each gene's log mean."""
    cells, restored = model.cells, np.full_like(activities, np.nan)
    is_included = cells.condition >= 0
    mean_depth_columns = cells.design[is_included].mean(0)
    for code, null_model in enumerate(model.null_models):
        is_member = cells.condition == code
        design = np.where(model.is_depth_column, mean_depth_columns, cells.design[is_member])
        effects = design @ (slopes @ null_model.coefficients[rows]).T.astype(np.float32) + (
            slopes @ np.exp(null_model.log_variance[rows]) / 2
        ).astype(np.float32)
        restored[is_member] = activities[is_member] + effects
    restored -= restored[is_included].mean(0, dtype=float)
    return restored


def _test_coherence(
    covariance: np.ndarray, edges: sparse.csr_array, n_regulons: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each regulon's coherence, and the probability that it exceeds the coherence under rewiring.

    A rewired regulon takes random edges of the whole prior, so frequent targets stay frequent. The null distribution
    then depends on the size alone, and the prefixes of one random sequence of edges serve all sizes.
    """
    sizes = np.diff(edges.indptr)[:n_regulons]
    observed = np.array(
        [
            _compute_prefix_coherence(covariance, edges.indices[start:stop], edges.data[start:stop])[-1]
            for start, stop in zip(edges.indptr[:n_regulons], edges.indptr[1:], strict=False)
        ]
    )
    n_rewirings = np.clip(REWIRED_EDGES // sizes, MIN_REWIRINGS, MAX_REWIRINGS)
    null = _rewire_regulons(covariance, edges.indices, edges.data, sizes, n_rewirings, rng)
    mean, sd = np.nanmean(null, axis=0), np.nanstd(null, axis=0)
    is_testable = sd > 1e-4  # a regulon that holds every target of the prior cannot be rewired
    sd = np.where(is_testable, sd, np.inf)
    skewness = np.maximum(np.nanmean(((null - mean) / sd) ** 3, axis=0), 0)
    p_values = scipy.stats.pearson3.sf((observed - mean) / sd, skewness)
    z_scores = scipy.stats.norm.isf(np.clip(p_values, 1e-100, 1 - 1e-3))
    posterior = fit_normal_mixture(z_scores, np.ones(n_regulons), Z_SCORE_SDS)
    return observed, np.clip(np.where(z_scores > 0, 1 - posterior.lfsr, posterior.lfsr - posterior.local_fdr), 0, 1)


@njit(cache=True, nogil=True, fastmath=True)
def _compute_prefix_coherence(covariance: np.ndarray, genes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the coherence of the first 1, 2, ... of `genes`."""
    coherence = np.empty(len(genes))
    diagonal, off_diagonal = 1e-12, 0.0
    for k in range(len(genes)):
        row, total = covariance[genes[k]], np.float32(0)
        for previous in range(k):
            total += weights[previous] * row[np.uint32(genes[previous])]
        diagonal += weights[k] ** 2 * row[genes[k]]
        off_diagonal += 2 * weights[k] * total
        coherence[k] = 1 + off_diagonal / diagonal
    return coherence


@njit(cache=True, nogil=True)
def _rewire_regulons(
    covariance: np.ndarray,
    edge_genes: np.ndarray,
    edge_weights: np.ndarray,
    sizes: np.ndarray,
    n_rewirings: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return null coherences, rewirings by regulons. Each column is NaN after its `n_rewirings`."""
    null, order = np.full((n_rewirings.max(), len(sizes)), np.nan), np.arange(len(edge_genes))
    for rewiring in range(len(null)):
        regulons = np.flatnonzero(n_rewirings > rewiring)
        selected, is_taken = np.empty(sizes[regulons].max(), np.int64), np.zeros(len(covariance), np.bool_)
        n_drawn = n_selected = 0
        while n_selected < len(selected):  # a partial Fisher-Yates shuffle that skips repeated targets
            swap = n_drawn + int(rng.random() * (len(order) - n_drawn))
            edge = order[swap]
            order[swap], order[n_drawn] = order[n_drawn], edge
            n_drawn += 1
            if not is_taken[edge_genes[edge]]:
                is_taken[edge_genes[edge]], selected[n_selected] = True, edge
                n_selected += 1
        coherence = _compute_prefix_coherence(covariance, edge_genes[selected], edge_weights[selected])
        null[rewiring][regulons] = coherence[sizes[regulons] - 1]
    return null
