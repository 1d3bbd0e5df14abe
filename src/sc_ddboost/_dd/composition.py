"""The probability that a change of the subtypes' proportions changes a gene's distribution.

It does not if every block of subtypes that share the gene's mean keeps its proportion.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Protocol

import numpy as np

from .._core.executor import Executor
from .._core.numerics import divide_or_default
from .._stats.design import Comparison
from .abundance import compute_effective_counts
from .compact_arrays import MAX_FLOAT32_ENTRIES
from .double_dirichlet import MAX_EXACT_SUBTYPES, PartitionPosterior
from .partitions import Patterns, Tree, relabel_blocks
from .patterns import PatternFit, SubtypeSums

#: Below this probability of any change of composition, a clustering needs no patterns.
NEGLIGIBLE_CHANGE = 0.02
#: Sets of up to this many subtypes are searched for an unchanged total, beside the clades.
MAX_REPORTED_BLOCK = 3
#: The contrasts whose proportions are fitted in one task, unless their partitions are sampled.
TASK_CONTRASTS = 32


@dataclass(frozen=True)
class ClusterPseudobulk:
    """The sums of one clustering."""

    #: Layers by subtypes by genes. The model defines the layers.
    layers: np.ndarray
    #: Samples by subtypes.
    n_cells: np.ndarray
    exposure: np.ndarray
    exposure_squares: np.ndarray

    def merge(self, target: np.ndarray) -> ClusterPseudobulk:
        """Add up the subtypes that have the same `target`."""
        membership = np.eye(target.max() + 1)[target]
        by_sample = (table @ membership for table in (self.n_cells, self.exposure, self.exposure_squares))
        return ClusterPseudobulk(membership.T @ self.layers, *by_sample)


class CompositionPrior(Protocol):
    """The likelihood and the priors of the patterns and the proportions."""

    @property
    def group_weights(self) -> np.ndarray | None:
        """Groups by genes: the weight of a group's cells in a gene's pattern. None gives all cells a weight of 1."""

    def compute_subtype_sums(self, clusters: ClusterPseudobulk) -> SubtypeSums:
        """Return the arguments of the block likelihood."""

    def select_patterns(self, sums: SubtypeSums, tree: Tree) -> Patterns:
        """Return the patterns that a gene may have."""

    def fit_patterns(self, sums: SubtypeSums, patterns: Patterns, executor: Executor) -> PatternFit:
        """Compute each gene's posterior over them."""

    def fit_proportions(self, counts: np.ndarray, patterns: Patterns, tree: Tree) -> PartitionPosterior:
        """Compute the probability that each pattern's blocks keep their proportions, for each contrast of `counts`."""

    def adjust_local_fdr(self, local_fdr: np.ndarray, counts: np.ndarray, sums: SubtypeSums) -> np.ndarray:
        """Complete the patterns' `local_fdr` for the cell `counts` of one contrast."""


@dataclass(frozen=True)
class CompositionPosterior:
    """The posterior under one clustering. The first axis of each array is the contrasts."""

    prior: CompositionPrior
    clusters: ClusterPseudobulk
    contrasts: list[Comparison]
    executor: Executor

    @cached_property
    def sums(self) -> SubtypeSums:
        """The arguments of the block likelihood."""
        return self.prior.compute_subtype_sums(self.clusters)

    @cached_property
    def tree(self) -> Tree:
        """The subtypes, by similarity of expression."""
        return Tree.from_profiles(self.sums.profiles)

    @cached_property
    def counts(self) -> np.ndarray:
        """The effective cell counts, by condition and subtype."""
        n_cells = self.clusters.n_cells
        return np.array([compute_effective_counts(n_cells[contrast.samples], contrast) for contrast in self.contrasts])

    @cached_property
    def patterns(self) -> Patterns:
        """The patterns that genes may have."""
        return self.prior.select_patterns(self.sums, self.tree)

    @cached_property
    def _candidate_blocks(self) -> np.ndarray:
        n_subtypes = len(self.sums.total)
        sizes = range(2, min(MAX_REPORTED_BLOCK, n_subtypes) + 1) if n_subtypes <= MAX_EXACT_SUBTYPES else ()
        small = [np.eye(n_subtypes, dtype=bool)[list(combinations(range(n_subtypes), size))].any(1) for size in sizes]
        return np.vstack([self.tree.clades, *small])

    @cached_property
    def _proportions(self) -> list[PartitionPosterior]:
        patterns = Patterns(np.vstack([self.patterns.labels, relabel_blocks(self._candidate_blocks)]))
        step = TASK_CONTRASTS if len(self.sums.total) <= MAX_EXACT_SUBTYPES else 1

        def fit(start: int) -> PartitionPosterior:
            return self.prior.fit_proportions(self.counts[start : start + step], patterns, self.tree)

        return list(self.executor.map(fit, range(0, len(self.counts), step), "proportions"))

    @cached_property
    def _prob_patterns_unchanged(self) -> np.ndarray:
        return np.concatenate([posterior.prob_pattern_unchanged for posterior in self._proportions])

    @property
    def prob_unchanged(self) -> np.ndarray:
        """The probability that every subtype keeps its proportion."""
        return np.concatenate([posterior.prob_unchanged for posterior in self._proportions])

    def compute_subtype_probabilities(self) -> np.ndarray:
        """Return the probability that each subtype's proportion changed, given that some did."""
        unchanged = self._prob_patterns_unchanged[:, len(self.patterns.labels) :][:, : len(self.sums.total)]
        return np.clip(divide_or_default(1 - unchanged, 1 - self.prob_unchanged[:, None]), 0, 1)

    def find_unchanged_blocks(self) -> np.ndarray:
        """Group the subtypes into the smallest blocks that more likely than not keep their proportion."""
        blocks, candidates = np.full((len(self.counts), len(self.sums.total)), -1), self._candidate_blocks
        for block, unchanged in zip(blocks, self._prob_patterns_unchanged[:, len(self.patterns.labels) :], strict=True):
            order = np.lexsort((-unchanged, candidates.sum(1)))
            for index in order[unchanged[order] > 0.5]:
                if (block[candidates[index]] < 0).all():
                    block[candidates[index]] = index
        return relabel_blocks(blocks)

    def fit_patterns(self) -> PatternFit:
        """Compute the genes' posteriors over the patterns. This step is costly, and its result is large."""
        return self.prior.fit_patterns(self.sums, self.patterns, self.executor)

    def compute_local_fdr(self, fit: PatternFit | None = None) -> np.ndarray:
        """Return each gene's probability that composition leaves its distribution unchanged."""
        if len(self.sums.total) == 1 or (fit is None and self.prob_unchanged.min() > 1 - NEGLIGIBLE_CHANGE):
            return np.broadcast_to(1.0, (len(self.counts), len(self.sums.shape)))
        unchanged = self._prob_patterns_unchanged[:, : len(self.patterns.labels)]
        fit, shape = fit or self.fit_patterns(), (len(unchanged), len(self.sums.shape))
        local_fdr = np.empty(shape, np.float32 if np.prod(shape) > MAX_FLOAT32_ENTRIES else float)
        fit.compute_expectation(unchanged.T, out=local_fdr.T)
        for row, counts in zip(local_fdr, self.counts, strict=True):
            row[:] = self.prior.adjust_local_fdr(np.minimum(row, 1), counts, self.sums)
        return local_fdr
