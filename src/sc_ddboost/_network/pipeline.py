"""The stages of a network fit, in order."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from .._core.matrix import CountMatrix
from .._core.totals import Totals
from .._stats.size_factors import compute_gene_weights, compute_weighted_totals
from .coexpression import find_coexpression_edges
from .contrasts import build_contrasts, group_by_contrast
from .direct_edges import DirectNetworkModel, find_direct_edges
from .edges import EdgeKind, Edges, TargetBatch, rank_edges
from .moments import PassSums, accumulate_moments
from .nuisance import NuisanceModel, fit_nuisance_model, select_subsample
from .regulon_edges import find_regulon_edges
from .regulons import PriorNetwork, Regulons, fit_regulons
from .replicates import assign_sample_blocks, count_sample_units

#: The priors of direct edges are fitted to this many genes, which do not depend on the targets.
N_TRAINING_GENES = 750
#: The number of pairs of a source and a target, times sample blocks or conditions, in one pass: 130 MB per worker.
PASS_PAIRS = 2**23
#: An upper estimate of the sum of a target's squared coefficients.
TOTAL_EFFECT = 1.5


@dataclass(frozen=True)
class NetworkProblem:
    """The genes and cells of a fit. Genes are column indices of the count matrix, and have counts."""

    #: May be empty if there is a `prior`.
    regulators: np.ndarray
    targets: np.ndarray
    prior: PriorNetwork | None
    #: If `None`, they are estimated.
    size_factors: np.ndarray | None
    covariates: np.ndarray
    #: 0 for the reference, positive for the other conditions, and -1 for excluded cells.
    condition: np.ndarray
    #: Each cell's sample code, or `None` to treat cells as independent.
    sample: np.ndarray | None
    #: The subsample is the cells with the lowest keys.
    sampling_keys: np.ndarray
    min_correlation: float


@dataclass(frozen=True)
class Network:
    """The result. Edges index the problem's regulators, or its regulons, and its targets."""

    edges: dict[EdgeKind, Edges]
    regulons: Regulons | None
    target_reliability: np.ndarray
    n_latent_clusters: int
    n_factors: int


def infer_network(counts: CountMatrix, totals: Totals, problem: NetworkProblem, rng: np.random.Generator) -> Network:
    """Fit the co-expression and the direct edges, and with a prior the regulons and their edges."""
    executor, prior, n_regulators = counts.executor, problem.prior, len(problem.regulators)
    training_genes = _select_training_genes(totals)
    # The rows of the nuisance model: regulators, training genes, other targets by expression, other genes of the prior.
    genes = np.concatenate([problem.regulators, np.setdiff1d(training_genes, problem.regulators)])
    n_first_rows = len(genes)
    genes = np.concatenate([genes, _sort_by_expression(np.setdiff1d(problem.targets, genes), totals)[::-1]])
    n_rows = len(genes)
    genes = genes if prior is None else np.concatenate([genes, np.setdiff1d(prior.genes, genes)])
    row_indices, target_indices = (_invert_indices(each, counts.shape[1]) for each in (genes, problem.targets))

    size_factors, size_factor_variance = _estimate_size_factors(counts, totals, problem)
    subsample_mask = select_subsample(totals, problem.condition, problem.sampling_keys)
    subsample = fit_nuisance_model(
        counts, genes, subsample_mask, size_factors, problem.covariates, problem.condition, problem.sample
    )
    training_rows = np.sort(row_indices[training_genes])
    training_covariance, n_subsample_cells = subsample.compute_residual_covariance(training_rows), subsample.n_cells
    regulons = None if prior is None else fit_regulons(counts, subsample, prior, row_indices[prior.genes], rng)
    nuisance = subsample.model
    del subsample

    batches: dict[EdgeKind, list[Edges]] = {"coexpression": [], "direct": []}
    reliability, direct_model = np.empty(n_rows), None
    for rows, sums in _iterate_passes(counts, nuisance, problem, regulons, n_first_rows, n_rows):
        indices = target_indices[genes[rows]]
        reliability[rows] = reduce(add, sums.select_sources(slice(0)).conditions).reliability
        if n_regulators:
            regulator_sums = sums.select_sources(slice(n_regulators))
            if direct_model is None:
                sources = group_by_contrast([each[:n_regulators].select_sources(slice(0)) for each in sums.conditions])
            contrasts = build_contrasts(sources, regulator_sums, executor)
            targets = TargetBatch(contrasts, np.where(rows < n_regulators, rows, -1), indices)
            if direct_model is None:
                regulators, training = targets[np.arange(n_regulators)].contrasts, targets[training_rows]
                direct_model = DirectNetworkModel.fit(
                    regulators, training, training_covariance, n_subsample_cells, size_factor_variance, executor
                )
            batches["direct"] += find_direct_edges(direct_model, targets, executor)
            batches["coexpression"] += find_coexpression_edges(
                sources, targets, size_factor_variance, problem.min_correlation, executor
            )
        if prior is not None and regulons is not None:
            activity_sums = sums.select_sources(slice(n_regulators, None))
            batches.setdefault("regulon", []).extend(
                find_regulon_edges(
                    regulons, prior, activity_sums, genes[rows], indices, problem.min_correlation, executor
                )
            )
    n_comparisons = int(problem.condition.max())
    return Network(
        edges={kind: rank_edges(parts or [Edges.create_empty(n_comparisons)]) for kind, parts in batches.items()},
        regulons=regulons,
        target_reliability=reliability[row_indices[problem.targets]],
        n_latent_clusters=nuisance.n_latent_clusters,
        n_factors=direct_model.models[0].regulators[0].n_factors if direct_model else 0,
    )


def _iterate_passes(
    counts: CountMatrix,
    nuisance: NuisanceModel,
    problem: NetworkProblem,
    regulons: Regulons | None,
    n_first_rows: int,
    n_rows: int,
) -> Iterator[tuple[np.ndarray, PassSums]]:
    """Yield consecutive rows of `nuisance.genes` with their sums. The first pass has at least `n_first_rows`."""
    n_regulators, condition = len(problem.regulators), problem.condition
    activities = np.empty((len(condition), 0), np.float32) if regulons is None else regulons.adjusted_activities
    block = assign_sample_blocks(problem.sample, condition)
    n_units = count_sample_units(problem.sample, condition)
    step = max(PASS_PAIRS // ((n_regulators + activities.shape[1]) * n_units), n_first_rows)
    step = max(-(-n_rows // -(-n_rows // step)), n_first_rows)  # passes of equal size
    for start in range(0, n_rows, step):
        new_rows = np.arange(start, min(start + step, n_rows))
        rows = np.union1d(np.arange(n_regulators), new_rows)
        null_models = [each[rows] for each in nuisance.null_models]
        sums = accumulate_moments(
            counts, nuisance.cells, nuisance.genes[rows], n_regulators, null_models, block, activities
        )
        yield new_rows, sums.select_rows(slice(-len(new_rows), None))


def _estimate_size_factors(
    counts: CountMatrix, totals: Totals, problem: NetworkProblem
) -> tuple[np.ndarray, np.ndarray]:
    """Return the size factors, and the variance of the spurious slope that they give to each regulator.

    Plain totals follow their few largest genes, which correlates all others. A regulator still changes the weighted
    totals by its own counts and by those of its targets, which matters only in a small panel.
    """
    if problem.size_factors is not None:
        return problem.size_factors, np.zeros(len(problem.regulators))
    weights = compute_gene_weights(totals.gene / np.count_nonzero(totals.cell))
    fractions = weights * totals.gene / (weights @ totals.gene)
    target_variance = (fractions**2).sum() * TOTAL_EFFECT / (len(problem.regulators) + 3)
    return compute_weighted_totals(counts, weights), fractions[problem.regulators] ** 2 + target_variance


def _select_training_genes(totals: Totals) -> np.ndarray:
    """Sample systematically along the ranking by expression, in proportion to the mean count up to a mean of 1."""
    ranked = _sort_by_expression(np.flatnonzero(totals.gene), totals)
    weight = np.minimum(totals.gene[ranked] / len(totals.cell), 1)
    # Inclusion probabilities are capped at 1, and this scale keeps their sum at `N_TRAINING_GENES`.
    scale = np.max((N_TRAINING_GENES - np.arange(len(weight))[::-1]) / np.cumsum(weight))
    return ranked[np.diff(np.ceil(np.cumsum(np.minimum(scale * weight, 1)) - 0.5), prepend=0) > 0]


def _sort_by_expression(genes: np.ndarray, totals: Totals) -> np.ndarray:
    return genes[np.lexsort((totals.gene_squares[genes], totals.gene[genes]))]


def _invert_indices(indices: np.ndarray, length: int) -> np.ndarray:
    """Return the position in `indices` of each integer below `length`, or -1."""
    inverse = np.full(length, -1)
    inverse[indices] = np.arange(len(indices))
    return inverse
