"""Posteriors over patterns: the partitions of the subtypes into blocks with equal means."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from .._core.executor import Executor
from .._core.numerics import divide_or_default, kernel, log
from .._stats.mixture import (
    build_null_pseudo_counts,
    compute_held_out_responsibilities,
    compute_relative_likelihood,
    compute_responsibilities,
    fit_mixture_weights,
    run_em_steps,
)
from .._stats.size_factors import select_highest_mean_genes
from .beta_negative_binomial import compute_block_likelihood, compute_center_derivatives
from .partitions import Patterns, Tree, collect_unique_patterns, enumerate_patterns, find_unique_rows, relabel_blocks

PUBLISHED_BETA, PUBLISHED_EM_STEPS = (0.4, 2.0), 20
#: Prior sds of a block's log mean about the gene's center: small, moderate and large differences.
SCALE_RATIO = 3.0
EFFECT_SCALES = tuple(0.15 * SCALE_RATIO**step for step in range(3))
#: Up to this many subtypes (52 patterns), all patterns are enumerated.
MAX_ENUMERATED_SUBTYPES = 5
#: Above it, the candidates are the most frequent MAP patterns of the most highly expressed genes.
VOTING_GENES, VOTED_PATTERNS, MIN_VOTES = 3000, 80, 2
#: Genes by patterns in one task: a few megabytes, which stay in the cache.
TASK_ENTRIES = 2**19


@dataclass(frozen=True)
class SubtypeSums:
    """Summed counts and size factors (subtypes by genes), and each gene's negative binomial size."""

    total: np.ndarray
    exposure: np.ndarray
    shape: np.ndarray

    def select_genes(self, genes: np.ndarray | slice) -> SubtypeSums:
        """Return the sums of `genes`."""
        return SubtypeSums(self.total[:, genes], self.exposure[:, genes], np.ascontiguousarray(self.shape[genes]))

    @property
    def mean(self) -> np.ndarray:
        """Each gene's mean over all subtypes."""
        return self.total.sum(0) / self.exposure.sum(0)

    @property
    def subtype_means(self) -> np.ndarray:
        """Means by subtype, shrunk toward the gene's mean by a pseudocount of 0.5."""
        return (self.total + 0.5) / (self.exposure + 0.5 / self.mean)

    @property
    def profiles(self) -> np.ndarray:
        """The subtype means after a variance-stabilizing transformation."""
        return np.sqrt(self.shape) * np.arcsinh(np.sqrt(self.subtype_means / self.shape))


@dataclass(frozen=True)
class PatternFit:
    """Genes' likelihoods of mixture components, and the components' fitted weights."""

    patterns: Patterns
    likelihood: np.ndarray
    weights: np.ndarray
    #: The pattern of each component.
    pattern: np.ndarray
    #: Whether each gene's posterior uses leave-one-out weights.
    held_out: bool = False

    def compute_expectation(self, by_pattern: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Average values (patterns by columns) over each gene's posterior, into any `out`."""
        compute_posterior = (
            partial(compute_held_out_responsibilities, n_genes=len(self.likelihood))
            if self.held_out
            else compute_responsibilities
        )
        values = by_pattern[self.pattern]
        out = np.empty((len(self.likelihood), values.shape[1])) if out is None else out
        for rows in self._split_genes(values.shape[1]):
            out[rows] = compute_posterior(self.likelihood[rows], self.weights) @ values
        return out

    def find_best_patterns(self) -> np.ndarray:
        """Return the index of each gene's most probable pattern."""
        starts = np.flatnonzero(np.diff(self.pattern, prepend=-1))
        return np.concatenate(
            [np.add.reduceat(self.likelihood[rows] * self.weights, starts, 1).argmax(1) for rows in self._split_genes()]
        )

    def _split_genes(self, n_columns: int = 0) -> list[slice]:
        step = max(TASK_ENTRIES // 4 // (len(self.weights) + n_columns), 64)
        return [slice(start, start + step) for start in range(0, len(self.likelihood), step)]


def _compute_centered_prior(sums: SubtypeSums, scale: float) -> tuple[np.ndarray, np.ndarray]:
    odds = sums.mean / sums.shape
    return (1 + 1 / odds) / scale**2, (1 + odds) / scale**2


def _compute_published_log_likelihood(sums: SubtypeSums, patterns: Patterns) -> np.ndarray:
    a, b = (np.full(len(sums.shape), value) for value in PUBLISHED_BETA)
    by_block = compute_block_likelihood(
        patterns.blocks @ sums.total, patterns.blocks @ sums.exposure * sums.shape, a, b
    )
    return (patterns.incidence @ by_block).T


def compute_log_bayes_factors(sums: SubtypeSums, patterns: Patterns) -> np.ndarray:
    """Genes by components: no difference, then each other pattern at each effect scale.

    The prior is centered on the gene's mean, and a Laplace step integrates that center out. Plugging it in
    would inflate each Bayes factor by about the root of the number of blocks.
    """
    total, shape = patterns.blocks @ sums.total, patterns.blocks @ sums.exposure * sums.shape
    factors, incidence = (
        np.zeros((1 + (len(patterns.labels) - 1) * len(EFFECT_SCALES), len(sums.shape))),
        patterns.incidence,
    )
    for index, scale in enumerate(EFFECT_SCALES):
        arguments = total, shape, *_compute_centered_prior(sums, scale)
        by_block = compute_block_likelihood(*arguments), *compute_center_derivatives(*arguments)
        _fill_log_bayes_factors(factors, index, incidence.indptr, incidence.indices, *by_block)
    return factors.T


@kernel
def _fill_log_bayes_factors(
    factors: np.ndarray,
    scale_index: int,
    starts: np.ndarray,
    blocks: np.ndarray,
    log_likelihood: np.ndarray,
    slope: np.ndarray,
    curvature: np.ndarray,
) -> None:
    """Sum the last three arguments over each pattern's `blocks`, and fill the rows of `factors` of one scale."""
    n_genes = factors.shape[1]
    null, score, precision = np.empty(n_genes), np.empty(n_genes), np.empty(n_genes)
    for pattern in range(len(starts) - 1):
        row = factors[1 + (pattern - 1) * len(EFFECT_SCALES) + scale_index] if pattern else null
        row[:], score[:], precision[:] = 0, 0, 0
        for block in blocks[starts[pattern] : starts[pattern + 1]]:
            for g in range(n_genes):
                row[g] += log_likelihood[block, g]
                score[g] += slope[block, g]
                precision[g] += curvature[block, g]
        for g in range(n_genes):
            row[g] += (score[g] ** 2 / precision[g] - log(precision[g])) / 2
        for g in range(n_genes * (pattern > 0)):
            row[g] -= null[g]


@kernel
def _apply_nonlocal_prior(columns: np.ndarray, n_blocks: np.ndarray) -> None:
    """Subtract from each scale's prior the next narrower one, in place, so that its density is 0 at the null.

    Otherwise strong markers would imply equally many weak ones, to which null genes would be assigned. `columns` is
    the likelihoods as components by genes, and `n_blocks` is by pattern.
    """
    for pattern in range(1, len(n_blocks)):
        overlap = SCALE_RATIO ** (1.0 - n_blocks[pattern])
        narrowest, factor = 1 + (pattern - 1) * len(EFFECT_SCALES), 1 / (1 - overlap)
        for component in range(narrowest + len(EFFECT_SCALES) - 1, narrowest, -1):
            wider, narrower = columns[component], columns[component - 1]
            for g in range(len(wider)):
                wider[g] = max(wider[g] - overlap * narrower[g], 0.01 * wider[g]) * factor


def _compute_likelihood(sums: SubtypeSums, patterns: Patterns, published: bool, executor: Executor) -> np.ndarray:
    function = _compute_published_log_likelihood if published else compute_log_bayes_factors
    n_genes, n_others = len(sums.shape), len(patterns.labels) - 1
    likelihood = np.empty((n_genes, 1 + n_others * (1 if published else len(EFFECT_SCALES))), np.float32, "F")
    step = max(TASK_ENTRIES // 16 // (n_others + 1), 32)
    n_blocks = patterns.labels.max(1) + 1

    def fill_rows(start: int) -> None:
        genes = slice(start, start + step)
        rows = compute_relative_likelihood(function(sums.select_genes(genes), patterns))
        if not published:
            _apply_nonlocal_prior(rows.T, n_blocks)
        likelihood[genes] = rows

    list(executor.map(fill_rows, range(0, n_genes, step), "patterns"))
    return likelihood


def fit_published_patterns(sums: SubtypeSums, patterns: Patterns, executor: Executor) -> PatternFit:
    """Fit pattern weights under EBSeq's prior, by a fixed number of EM steps from uniform weights."""
    likelihood, n = _compute_likelihood(sums, patterns, True, executor), len(patterns.labels)
    return PatternFit(
        patterns, likelihood, run_em_steps(likelihood, np.ones(n), np.zeros(n), PUBLISHED_EM_STEPS), np.arange(n)
    )


def fit_centered_patterns(sums: SubtypeSums, patterns: Patterns, executor: Executor) -> PatternFit:
    """Fit mixture weights over patterns and effect scales."""
    likelihood = _compute_likelihood(sums, patterns, False, executor)
    pattern = np.append(0, np.repeat(np.arange(1, len(patterns.labels)), len(EFFECT_SCALES)))
    return PatternFit(
        patterns,
        likelihood,
        fit_mixture_weights(likelihood, build_null_pseudo_counts(*likelihood.shape)),
        pattern,
        held_out=True,
    )


def select_candidate_patterns(sums: SubtypeSums, tree: Tree) -> Patterns:
    """Return each clade against the rest, the finest partition, and the genes' most frequent MAP patterns."""
    n_subtypes = len(sums.total)
    if n_subtypes <= MAX_ENUMERATED_SUBTYPES:
        return enumerate_patterns(n_subtypes)
    map_labels = find_map_patterns(sums.select_genes(select_highest_mean_genes(sums.mean, VOTING_GENES)))
    voted, index = find_unique_rows(relabel_blocks(map_labels))
    votes = np.bincount(index)
    order = np.argsort(-votes, kind="stable")[:VOTED_PATTERNS]
    return collect_unique_patterns(
        np.vstack([tree.clades, np.arange(n_subtypes), voted[order[votes[order] >= MIN_VOTES]]])
    )


def find_map_patterns(sums: SubtypeSums) -> np.ndarray:
    """Return each gene's best segmentation of its subtypes sorted by mean, with a penalty of log K per segment."""
    n_subtypes, n_genes = sums.total.shape
    order = np.argsort(sums.subtype_means, axis=0, kind="stable")
    total, shape = (
        np.take_along_axis(values, order, 0).copy("C") for values in (sums.total, sums.exposure * sums.shape)
    )
    a, b = _compute_centered_prior(sums, EFFECT_SCALES[1])
    best, start = np.zeros((n_subtypes + 1, n_genes)), np.zeros((n_subtypes + 1, n_genes), int)
    for end in range(1, n_subtypes + 1):
        for runs in (total, shape):  # row k becomes the sum over the run from k to the end
            runs[: end - 1] += runs[end - 1]
        score = best[:end] + compute_block_likelihood(total[:end], shape[:end], a, b) - np.log(n_subtypes)
        best[end], start[end] = score.max(0), score.argmax(0)
    labels, run, genes = np.empty((n_genes, n_subtypes), int), start[-1], np.arange(n_genes)
    for rank in reversed(range(n_subtypes)):
        run = np.where(rank < run, start[rank + 1], run)
        labels[genes, order[rank]] = run
    return labels


@dataclass(frozen=True)
class PatternSummary:
    """The retained patterns, and each gene's most probable one."""

    #: Patterns by subtypes, and their fitted weights.
    labels: np.ndarray
    weights: np.ndarray
    #: By gene: the row of its most probable pattern.
    best: np.ndarray
    #: Genes by subtypes: the rank of each subtype's block in that pattern, by increasing mean.
    ranks: np.ndarray


def summarize_patterns(fit: PatternFit, sums: SubtypeSums) -> PatternSummary:
    """Retain the patterns that are most probable for some gene, or have a weight of at least one gene."""
    best, weights = fit.find_best_patterns(), np.bincount(fit.pattern, fit.weights)
    retained = np.union1d(best, np.flatnonzero(weights * len(best) >= 1))
    labels, genes = fit.patterns.labels[best], np.arange(len(best))[:, None]
    flat_index = (labels + genes * labels.shape[1]).ravel()
    total, exposure = (
        np.bincount(flat_index, x.T.ravel(), labels.size).reshape(labels.shape) for x in (sums.total, sums.exposure)
    )
    ranks = np.argsort(np.argsort(divide_or_default(total, exposure, np.inf), kind="stable"))
    return PatternSummary(
        fit.patterns.labels[retained], weights[retained], np.searchsorted(retained, best), ranks[genes, labels]
    )
