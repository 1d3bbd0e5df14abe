"""From cells and their clusterings to posteriors: one sequence of stages for both models and all designs."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from .._core.executor import Executor, single_blas_thread
from .._core.numerics import divide_or_default
from .._stats.cells import Cells
from .._stats.design import Comparison, Design
from .._subtypes.clustering import Clusterings
from .._subtypes.merging import find_merge_targets, may_need_merging, split_labels_by_condition
from .compact_arrays import GeneTables
from .composition import ClusterPseudobulk, CompositionPosterior
from .diagnostics import compute_clustering_agreement, compute_gene_diagnostics
from .dispersion import SubtypeMoments
from .full_model import FullModel
from .patterns import PatternFit, PatternSummary, summarize_patterns
from .pseudobulk import Pseudobulk, count_table_entries, sum_pseudobulk, sum_weighted
from .published_model import PublishedModel

type Model = FullModel | PublishedModel

#: The least number of randomized clusterings that are averaged.
MIN_DRAWS = 4
#: Groups are summed in batches whose pseudobulk has about this many entries.
BATCH_ENTRIES = 100_000_000
#: The tables of `posterior` that need the range of a float32 at any size.
WIDE_RANGE_TABLES = ("local_fdr", "lfsr", "mean_reference", "mean_group")
SERIAL = Executor()


@dataclass(frozen=True)
class ComparisonFit:
    """The evidence of one comparison. The last axis is the genes at `genes`."""

    genes: np.ndarray
    #: One entry for each contrast.
    evidence: list[Any]
    #: For each sample of the comparison, relative to the reference.
    sample_factors: np.ndarray


@dataclass(frozen=True)
class CompositionAverage:
    """By contrast, the probability that no proportion changed, and each gene's that composition does not affect it."""

    prob_unchanged: np.ndarray
    local_fdr: np.ndarray


@dataclass(frozen=True)
class DifferentialDistributionFit:
    """The posteriors of the genes at the indices `genes`. Each comparison has its own subset of them."""

    genes: np.ndarray
    #: The subtype of each input cluster. Condition-specific clusters share one.
    merge_targets: np.ndarray
    comparisons: list[ComparisonFit]
    #: By name, comparisons by genes, and comparisons by subtypes by genes. NaN marks a gene that was not tested.
    posterior: dict[str, np.ndarray]
    by_subtype: dict[str, np.ndarray]
    composition: CompositionPosterior
    #: Averaged over the clusterings.
    composition_average: CompositionAverage
    patterns: PatternSummary
    #: The cells' size factors, times the normalization factors of their samples.
    size_factor: np.ndarray
    gene_diagnostics: dict[str, np.ndarray]
    clustering_agreement: np.ndarray
    #: The genes' composition local FDRs with other numbers of subtypes.
    by_n_subtypes: dict[int, np.ndarray]
    n_draws: int


@single_blas_thread()
def fit_differential_distribution(cells: Cells, clusterings: Clusterings, model: Model) -> DifferentialDistributionFit:
    """Fit `model` to every comparison of the design."""
    design, executor = cells.design, cells.counts.executor.local
    targets = _assign_subtypes(cells, clusterings.labels, model)
    labels = targets[clusterings.labels]
    genes = cells.expressed_genes
    overall, by_subtype = (GeneTables(len(design.comparisons), len(genes), names) for names in (WIDE_RANGE_TABLES, ()))
    comparisons, moments, sample_totals = _fit_comparisons(cells, labels, genes, model, (overall, by_subtype))

    factors = np.ones(design.n_samples)
    for comparison, fit in reversed(list(zip(design.comparisons, comparisons, strict=True))):
        factors[comparison.samples] = fit.sample_factors
    cells = replace(cells, size_factor=cells.size_factor * np.append(factors, 1)[design.sample])
    exposure = design.count_cells(cells.expand_to_all_cells(labels), labels.max() + 1, cells.size_factor)
    evidence = [contrast for fit in comparisons for contrast in fit.evidence]
    # A gene that only excluded cells express has no pattern. A trace of a count keeps its row finite.
    moments = replace(moments, total=moments.total + 1e-9 * ~moments.total.any(0))
    prior = model.build_composition_prior(evidence, moments, sample_totals, exposure)

    contrasts = [contrast for comparison in design.comparisons for contrast in comparison.split_terms()[0]]
    layers, primary = model.reuse_totals(prior, moments), clusterings.labels.tobytes()
    others = {key: z for z in clusterings.others + clusterings.draws if (key := z.tobytes()) != primary}
    sum_layers = partial(model.sum_clusters, cells, prior, genes=genes)
    summed = _sum_clusters(cells, sum_layers, model, [labels] * (layers is None), list(others.values()))
    clusters = summed.pop(0) if layers is None else _count_clusters(cells, labels, layers)
    composition = CompositionPosterior(prior, clusters, contrasts, executor)
    pattern_fit = composition.fit_patterns()
    patterns = summarize_patterns(pattern_fit, composition.sums)
    posteriors = {primary: _compute_average(composition, pattern_fit)}
    del pattern_fit

    # The default model's fits are small enough to run in parallel. The published model's run one at a time.
    outer, inner = (executor, SERIAL) if model.averaging_tolerance else (replace(executor, n_jobs=1), executor)
    pending = outer.map(
        lambda clusters: _compute_average(CompositionPosterior(prior, clusters, contrasts, inner)),
        summed,
        "clusterings",
    )
    keys = iter(others)

    def get_posterior(z: np.ndarray) -> CompositionAverage:
        while z.tobytes() not in posteriors:
            posteriors[next(keys)] = next(pending)
        return posteriors[z.tobytes()]

    with closing(pending):
        by_n_subtypes = {int(z.max()) + 1: get_posterior(z).local_fdr for z in clusterings.others}
        draws = map(get_posterior, clusterings.draws or [clusterings.labels])
        average, n_draws = _average_draws(draws, model.averaging_tolerance)
    posteriors.clear()
    summaries = model.summarize(evidence, average.local_fdr, design.comparisons, moments, executor)
    for index, (fit, summary) in enumerate(zip(comparisons, summaries, strict=True)):
        overall.insert_rows(index, fit.genes, vars(summary))
    return DifferentialDistributionFit(
        genes=genes,
        merge_targets=targets,
        comparisons=comparisons,
        posterior=overall.tables,
        by_subtype=by_subtype.tables,
        composition=composition,
        composition_average=average,
        patterns=patterns,
        size_factor=cells.size_factor,
        gene_diagnostics=compute_gene_diagnostics(moments, cells.size_factor[cells.is_used], labels),
        clustering_agreement=compute_clustering_agreement(clusterings),
        by_n_subtypes=by_n_subtypes,
        n_draws=min(n_draws, len(clusterings.draws)),
    )


def _assign_subtypes(cells: Cells, labels: np.ndarray, model: Model) -> np.ndarray:
    """Return the subtype of each cluster, in an order that the cells determine, so that names affect no result."""
    design, n_clusters = cells.design, int(labels.max()) + 1
    all_labels, targets = cells.expand_to_all_cells(labels), np.arange(n_clusters)
    n_cells, exposure = (design.count_cells(all_labels, n_clusters, weights) for weights in (None, cells.size_factor))
    if model.merges_clusters and may_need_merging(design.sum_by_group(n_cells)):
        split = split_labels_by_condition(all_labels[:, None], design.cell_group)
        totals = sum_weighted(cells.counts, split, design.cell_group, None)[0, 0]
        targets = find_merge_targets(totals, design.sum_by_group(exposure), design.sum_by_group(n_cells))
    order = np.lexsort([-np.bincount(targets, table.sum(0)) for table in (exposure, n_cells)])
    return np.argsort(order)[targets]


def count_batch_entries(design: Design, n_subtypes: int, n_genes: int) -> int:
    """Count the numbers in the pseudobulk of the largest comparison, which no batching can split."""
    return max(
        count_table_entries(len(comparison.samples), len(set(design.group[comparison.samples])), n_subtypes, n_genes)
        for comparison in design.comparisons
    )


def _split_batches(design: Design, n_subtypes: int, n_genes: int) -> list[list[Comparison]]:
    """Split the comparisons into batches. Those of a formula share all their samples, so they make one batch."""
    if design.formula_comparisons is not None:
        return [design.comparisons]
    entries = np.cumsum([count_table_entries(n, 1, n_subtypes, n_genes) for n in np.bincount(design.group)[1:]])
    batches = np.split(np.arange(len(entries)), np.flatnonzero(np.diff(entries // BATCH_ENTRIES)) + 1)
    return [[design.comparisons[index] for index in batch] for batch in batches]


def _fit_comparisons(
    cells: Cells, labels: np.ndarray, genes: np.ndarray, model: Model, tables: tuple[GeneTables, GeneTables]
) -> tuple[list[ComparisonFit], SubtypeMoments, np.ndarray]:
    """Sum and analyze each batch of comparisons, and store what is final in the `tables`: overall and by subtype.

    Also return the moments of all samples, and each sample's totals.
    """
    design, executor = cells.design, cells.counts.executor
    fits: list[ComparisonFit] = []
    moments, is_summed = [], np.zeros(design.n_samples, bool)
    sample_totals = np.empty((design.n_samples, len(genes)), np.float32)
    for batch in _split_batches(design, labels.max() + 1, len(genes)):
        samples = reduce(np.union1d, (comparison.samples for comparison in batch))
        pseudobulk = sum_pseudobulk(cells, cells.expand_to_all_cells(labels), genes, samples)
        moments.append(SubtypeMoments.from_pseudobulk(pseudobulk.select_samples(np.flatnonzero(~is_summed[samples]))))
        sample_totals[samples], is_summed[samples] = pseudobulk.sample_totals, True
        build_task = partial(_build_task, pseudobulk, samples)
        inner, outer = (executor.local, SERIAL) if len(batch) == 1 else (SERIAL, executor)
        for fit, rows in outer.map(partial(_fit_comparison, model, inner), batch, "groups", build_task):
            for table, named_rows in zip(tables, rows, strict=True):
                table.insert_rows(len(fits), fit.genes, named_rows)
            fits.append(fit)
        del pseudobulk, build_task
    return fits, reduce(add, moments), sample_totals


def _build_task(pseudobulk: Pseudobulk, samples: np.ndarray, comparison: Comparison) -> tuple[Pseudobulk, Comparison]:
    return pseudobulk.select_samples(np.searchsorted(samples, comparison.samples)), comparison


def _fit_comparison(
    model: Model, executor: Executor, task: tuple[Pseudobulk, Comparison]
) -> tuple[ComparisonFit, tuple[dict[str, Any], dict[str, Any]]]:
    """Return the evidence, and the rows of the tables that no other comparison affects: overall and by subtype."""
    pseudobulk, comparison = task
    genes = np.flatnonzero(pseudobulk.subtype_totals.any(0)).astype(np.int32)
    pseudobulk = pseudobulk.select_genes(genes)
    evidence, posteriors, factors = model.analyze(pseudobulk, genes, comparison, executor)
    factors = factors / np.exp(np.log(factors[~comparison.is_treatment]).mean())
    sums = pseudobulk.sum_conditions(comparison.condition_codes)
    exposure = comparison.described_indicators @ (pseudobulk.exposure * factors).T
    weights = divide_or_default(sums.n_cells / sums.n_cells.sum(1, keepdims=True), exposure)
    means = np.einsum("ck,ckg->cg", weights, sums.total).astype(np.float32)
    by_subtype = {}
    if posteriors is not None:
        rates = (sums.n_detected * divide_or_default(1.0, sums.n_cells, np.nan)[..., None]).astype(np.float32)
        by_subtype = vars(posteriors) | {"expressing_reference": rates[0], "expressing_group": rates[1]}
    return ComparisonFit(genes, evidence, factors), ({"mean_reference": means[0], "mean_group": means[1]}, by_subtype)


def _count_clusters(cells: Cells, labels: np.ndarray, layers: np.ndarray) -> ClusterPseudobulk:
    n_subtypes, all_labels = int(labels.max()) + 1, cells.expand_to_all_cells(labels)
    by_sample = (cells.design.count_cells(all_labels, n_subtypes, cells.size_factor**power) for power in range(3))
    return ClusterPseudobulk(layers[:, :n_subtypes], *by_sample)


def _sum_clusters(
    cells: Cells,
    sum_layers: Callable[[np.ndarray], np.ndarray],
    model: Model,
    merged: list[np.ndarray],
    unmerged: list[np.ndarray],
) -> list[ClusterPseudobulk]:
    """Sum all the clusterings in one pass, and merge the condition-specific clusters of the `unmerged` ones."""
    if not (labels := merged + unmerged):
        return []
    design, results = cells.design, []
    layers = sum_layers(
        split_labels_by_condition(cells.expand_to_all_cells(np.column_stack(labels)), design.cell_group)
    )
    layers = np.pad(layers, [(0, 0), (0, 0), (0, layers.shape[2] % 2), (0, 0)])
    for index, (z, by_condition) in enumerate(zip(labels, layers.swapaxes(0, 1), strict=True)):
        pooled = by_condition[:, ::2] + by_condition[:, 1::2]
        clusters = _count_clusters(cells, z, pooled + 1e-9 * ~pooled[0].any(0))
        n_cells = design.sum_by_group(clusters.n_cells)
        if index >= len(merged) and model.merges_clusters and may_need_merging(n_cells):
            clusters = clusters.merge(
                find_merge_targets(by_condition[0], design.sum_by_group(clusters.exposure), n_cells)
            )
        results.append(clusters)
    return results


def _compute_average(composition: CompositionPosterior, pattern_fit: PatternFit | None = None) -> CompositionAverage:
    return CompositionAverage(composition.prob_unchanged, composition.compute_local_fdr(pattern_fit))


def _average_draws(draws: Iterator[CompositionAverage], tolerance: float) -> tuple[CompositionAverage, int]:
    """Average and count the `draws`, until one moves the genes' probabilities by less than `tolerance`."""
    average, n_draws = next(draws), 1
    for n_draws, draw in enumerate(draws, start=2):
        step = (
            np.zeros((1, 1)) if draw.local_fdr is average.local_fdr else (draw.local_fdr - average.local_fdr) / n_draws
        )
        prob_unchanged = average.prob_unchanged + (draw.prob_unchanged - average.prob_unchanged) / n_draws
        average = CompositionAverage(prob_unchanged, average.local_fdr + step if step.any() else average.local_fdr)
        if n_draws >= MIN_DRAWS and np.abs(step).mean(1).max() < tolerance:
            break
    return average, n_draws
