"""The conversion of a differential distribution fit to its labeled, compact result."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from .._dd.abundance import compute_proportion_intervals
from .._dd.pipeline import DifferentialDistributionFit
from .._inputs import Expression
from .._inputs.design import LabeledDesign
from .ddboost import (
    AnnotatedSubtypes,
    Composition,
    DDBoostResult,
    Diagnostics,
    Genes,
    Patterns,
    Samples,
    count_shared_calls,
)

#: The tables that are stored once if all comparisons have the same reference.
REFERENCE_TABLES = ("mean_reference", "expressing_reference")


def _to_names(names: Iterable[str]) -> np.ndarray:
    return np.array(list(names), dtype=object)


def name_subtypes(merge_targets: np.ndarray, annotated: pd.Categorical | None) -> tuple[list[str], np.ndarray]:
    """Return the names of the subtypes, and the index of each in the fit."""
    if annotated is None:
        order = np.arange(merge_targets.max() + 1)
        return [str(index) for index in order], order
    order = pd.unique(merge_targets)
    return [" + ".join(annotated.categories[merge_targets == index]) for index in order], order


def build_result(
    fit: DifferentialDistributionFit,
    labeled: LabeledDesign,
    expression: Expression,
    mask: np.ndarray,
    params: dict[str, Any],
) -> DDBoostResult:
    """Keep the genes of `mask` that some comparison tests, with the subtypes in the user's order."""
    names, order = name_subtypes(fit.merge_targets, labeled.subtypes)
    is_kept = np.zeros(len(fit.genes), bool)
    for comparison in fit.comparisons:
        is_kept[comparison.genes] = True
    is_kept &= mask[fit.genes]
    position = fit.genes[is_kept]
    posterior = {name: _select_entries(name, table, is_kept) for name, table in fit.posterior.items()}
    by_subtype = {name: _select_entries(name, table, is_kept, order) for name, table in fit.by_subtype.items()}
    annotated = AnnotatedSubtypes(_to_names([]), np.array([], int))
    if labeled.subtypes is not None:
        annotated = AnnotatedSubtypes(_to_names(labeled.subtypes.categories), np.argsort(order)[fit.merge_targets])
    return DDBoostResult(
        params=params | {"n_subtypes": len(names), "n_draws": fit.n_draws},
        reference=labeled.groups[0],
        groups=_to_names(labeled.groups[1:]),
        subtypes=_to_names(names),
        given_subtypes=annotated,
        genes=Genes(_to_names(expression.genes[position]), _to_names(expression.var.index[position]), position),
        posterior=posterior,
        by_subtype=by_subtype,
        samples=(samples := _build_samples(fit, labeled, order)),
        composition=_build_composition(fit, labeled, samples, order),
        patterns=Patterns(
            fit.patterns.labels[:, order].astype(np.int16),
            fit.patterns.weights,
            fit.patterns.best[is_kept],
            fit.patterns.ranks[is_kept][:, order].astype(np.int16),
        ),
        diagnostics=_build_diagnostics(fit, posterior, is_kept, params["fdr"]),
    )


def _select_entries(name: str, table: np.ndarray, is_kept: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """Select the genes and order the subtypes, without a copy if that changes nothing."""
    if not is_kept.all():
        table = table.compress(is_kept, -1)
    if order is not None and (np.diff(order) < 0).any():
        table = table.take(order, 1)
    if name in REFERENCE_TABLES:
        lowest, highest = np.fmin.reduce(table), np.fmax.reduce(table)
        if np.allclose(lowest, highest, rtol=1e-6, atol=0, equal_nan=True):
            return np.broadcast_to(highest, table.shape)
    return table


def _build_samples(fit: DifferentialDistributionFit, labeled: LabeledDesign, order: np.ndarray) -> Samples:
    design = labeled.design
    side, weight = np.full((len(fit.comparisons), design.n_samples), -1, np.int8), np.zeros(design.n_samples)
    for row, comparison, comparison_fit in zip(side, design.comparisons, fit.comparisons, strict=True):
        row[comparison.samples] = comparison.condition_codes
        weight[comparison.samples] += comparison_fit.evidence[0].sample_weights
    comparison_counts = np.bincount(np.concatenate([comparison.samples for comparison in design.comparisons]))
    cells = fit.composition.clusters.n_cells[:, order].astype(int)
    term = None if design.formula_comparisons is None else np.array([one.tested[:, 0] for one in design.comparisons])
    return Samples(
        _to_names(labeled.samples),
        design.group,
        cells,
        side,
        weight / comparison_counts,
        term,
        labeled.sample_variables,
    )


def _build_composition(
    fit: DifferentialDistributionFit, labeled: LabeledDesign, samples: Samples, order: np.ndarray
) -> Composition:
    """Describe a comparison of several contrasts by the one in which composition most probably changed."""
    design, prob_changed = labeled.design, 1 - fit.composition_average.prob_unchanged
    bounds = np.cumsum([len(comparison.evidence) for comparison in fit.comparisons])[:-1]
    rows = [indices[prob_changed[indices].argmax()] for indices in np.split(np.arange(len(prob_changed)), bounds)]
    counts = fit.composition.counts[rows][..., order] + 0.5
    proportions = counts / counts.sum(2, keepdims=True)
    per_unit = np.array([[1 / one.ranges[0] if len(one.ranges) == 1 else 1] for one in design.comparisons])
    intervals = [
        [compute_proportion_intervals(samples.cells, side == code, replicated=design.replicated) for code in (0, 1)]
        for side in samples.side
    ]
    proportion, lower, upper = np.moveaxis(np.array(intervals), 2, 0)
    return Composition(
        proportion,
        lower,
        upper,
        np.log2(proportions[:, 1] / proportions[:, 0]) * per_unit,
        (prob_changed[:, None] * fit.composition.compute_subtype_probabilities())[rows][:, order],
        fit.composition.find_unchanged_blocks()[rows][:, order],
        prob_changed[rows],
    )


def _build_diagnostics(
    fit: DifferentialDistributionFit, posterior: dict[str, np.ndarray], is_kept: np.ndarray, target_fdr: float
) -> Diagnostics:
    """Compare the significant genes with those that other numbers of subtypes give by their composition posterior."""
    bounds = list(pairwise(np.cumsum([0] + [len(comparison.evidence) for comparison in fit.comparisons])))

    def iterate_rates(composition: np.ndarray) -> Iterator[np.ndarray]:
        for (start, stop), *kinds in zip(bounds, posterior["prob_expression"], posterior["prob_shape"], strict=True):
            yield (1 - np.array(kinds, float)).prod(0) * composition[start:stop].min(0)[is_kept]

    others = [iterate_rates(values) for values in fit.by_n_subtypes.values()]
    genes = {name: values[is_kept].astype(np.float32) for name, values in fit.gene_diagnostics.items()}
    counts = count_shared_calls(posterior["local_fdr"], others, target_fdr)
    return Diagnostics(genes, fit.clustering_agreement, np.array(list(fit.by_n_subtypes), int), *counts)
