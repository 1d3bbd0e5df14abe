"""The published model: changes of composition only, on normalized counts, with fixed priors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .._core.executor import Executor
from .._core.numerics import divide_or_default
from .._stats.cells import Cells
from .._stats.design import Comparison
from . import double_dirichlet
from .composition import ClusterPseudobulk, CompositionPrior
from .dispersion import SubtypeMoments, compute_variance_ratio
from .double_dirichlet import PartitionPosterior
from .partitions import Patterns, Tree, enumerate_patterns
from .patterns import PatternFit, SubtypeSums, fit_published_patterns
from .pseudobulk import Pseudobulk, sum_normalized
from .summaries import GenePosteriors

#: The published cap on mean / variance.
MAX_MEAN_OVER_VARIANCE = 0.99
#: The counts that are added to each subtype, so that an unexpressed condition has a finite fold change.
PSEUDO_COUNT = 1.0


class PublishedPrior:
    """All patterns, a fixed Beta prior, and a uniform prior over partitions."""

    group_weights = None

    def compute_subtype_sums(self, clusters: ClusterPseudobulk) -> SubtypeSums:
        """Take each gene's negative binomial size from the unweighted mean of the subtypes' variances."""
        (total, squares), n_cells = clusters.layers, clusters.n_cells.sum(0)[:, None]
        mean = total.sum(0) / n_cells.sum()
        q = divide_or_default(mean, (squares / n_cells - (total / n_cells) ** 2).mean(0), 1.0)
        q = np.where(q < 1, q, MAX_MEAN_OVER_VARIANCE)
        return SubtypeSums(total, np.broadcast_to(n_cells, total.shape), mean * q / (1 - q))

    def select_patterns(self, sums: SubtypeSums, tree: Tree) -> Patterns:
        """Enumerate them all."""
        return enumerate_patterns(len(sums.total))

    def fit_patterns(self, sums: SubtypeSums, patterns: Patterns, executor: Executor) -> PatternFit:
        """Follow EBSeq."""
        return fit_published_patterns(sums, patterns, executor)

    def fit_proportions(self, counts: np.ndarray, patterns: Patterns, tree: Tree) -> PartitionPosterior:
        """Weight all partitions equally."""
        return double_dirichlet.compute_uniform_posterior(counts, patterns)

    def adjust_local_fdr(self, local_fdr: np.ndarray, counts: np.ndarray, sums: SubtypeSums) -> np.ndarray:
        """Leave the posterior as published."""
        return local_fdr


@dataclass(frozen=True)
class PlainEstimates:
    """The sums that the unshrunk fold changes of one group need: conditions by subtypes by genes."""

    genes: np.ndarray
    total: np.ndarray
    #: The sums of the squared residuals about each condition's mean.
    residual_squares: np.ndarray
    n_cells: np.ndarray
    exposure: np.ndarray
    exposure_squares: np.ndarray

    #: The two samples have equal weights.
    sample_weights = 1.0

    def compute_rates(self, dispersion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the smoothed means, and by subtype and gene the variance of the log of their ratio."""
        mean, is_shared = divide_or_default(self.total, self.exposure), (self.exposure > 0).all(0)
        modeled = self.total + dispersion * mean**2 * self.exposure_squares
        modeled *= divide_or_default(np.maximum(self.n_cells - 1, 0), self.n_cells)
        inflation = np.maximum(compute_variance_ratio(self.residual_squares, modeled, self.exposure[..., 0]), 1)
        rates = mean + PSEUDO_COUNT / np.maximum(self.exposure.sum(0), 1e-300)
        excess = dispersion * divide_or_default(self.exposure_squares, self.exposure**2)
        variance = inflation * (divide_or_default(1.0, rates * self.exposure) + excess).sum(0) * is_shared
        pooled = divide_or_default(self.total.sum(0) + PSEUDO_COUNT, self.exposure.sum(0))
        return np.where(is_shared, rates, pooled), variance


@dataclass(frozen=True)
class PublishedModel:
    """The stages of :func:`~.pipeline.fit_differential_distribution` as published."""

    #: Every randomized clustering counts.
    averaging_tolerance = 0.0
    merges_clusters = False

    def analyze(
        self, pseudobulk: Pseudobulk, genes: np.ndarray, comparison: Comparison, executor: Executor
    ) -> tuple[list[PlainEstimates], None, np.ndarray]:
        """Return the sums for the fold changes, no posteriors by subtype, and normalization factors of 1."""
        tables = pseudobulk.n_cells, pseudobulk.exposure, pseudobulk.exposure_squares
        n_cells, exposure, exposure_squares = (table.T[..., None] for table in tables)
        total, moments = pseudobulk.total.swapaxes(0, 1), pseudobulk.group_moments.swapaxes(0, 1)
        mean = divide_or_default(total, exposure)
        squares = np.maximum(moments[..., 1] - 2 * mean * moments[..., 2] + mean**2 * exposure_squares, 0)
        return [PlainEstimates(genes, total, squares, n_cells, exposure, exposure_squares)], None, np.ones(2)

    def build_composition_prior(
        self, evidence: list[PlainEstimates], moments: SubtypeMoments, sample_totals: np.ndarray, exposure: np.ndarray
    ) -> PublishedPrior:
        """Return the fixed prior."""
        return PublishedPrior()

    def sum_clusters(
        self, cells: Cells, prior: CompositionPrior, clusterings: np.ndarray, genes: np.ndarray
    ) -> np.ndarray:
        """Sum the normalized counts and their squares."""
        return sum_normalized(cells.counts, clusterings, cells.size_factor)[..., genes]

    def reuse_totals(self, prior: CompositionPrior, moments: SubtypeMoments) -> None:
        """Return None: the counts' own totals are not the normalized ones."""

    def summarize(
        self,
        evidence: list[PlainEstimates],
        composition_local_fdr: np.ndarray,
        comparisons: list[Comparison],
        moments: SubtypeMoments,
        executor: Executor,
    ) -> Iterator[GenePosteriors]:
        """Report the composition posterior with plain fold changes."""
        return (
            _summarize(estimates, local_fdr, moments.dispersion)
            for estimates, local_fdr in zip(evidence, composition_local_fdr, strict=True)
        )


def _summarize(estimates: PlainEstimates, local_fdr: np.ndarray, dispersion: np.ndarray) -> GenePosteriors:
    """Change the proportions and the subtypes' means one after the other, and average the two orders."""
    rates, variance = estimates.compute_rates(dispersion[estimates.genes])
    totals = estimates.n_cells.sum(1)
    proportions = estimates.n_cells[..., 0] / totals
    mixed = np.log(proportions @ rates)  # the rates of one condition, the proportions of one condition, genes
    composition, expression = (mixed[:, 1] - mixed[:, 0]).mean(0), (mixed[1] - mixed[0]).mean(0)
    relative = rates.mean(0) / (proportions.mean(0) @ rates.mean(0))
    coefficients = proportions.mean(0) ** 2 + (proportions[1] - proportions[0]) ** 2 / 4
    sd = np.sqrt((proportions / totals).sum(0) @ (relative - 1) ** 2 + coefficients @ (relative**2 * variance))

    local_fdr, log_fold_change = local_fdr[estimates.genes], composition + expression
    # The score is minus log10 of the local FDR. The z-score breaks ties, outright where the probability rounds to 1.
    tie_breaker = np.abs(log_fold_change) / np.sqrt(sd**2 + 1e-12) * np.where(1 - local_fdr < 1, 1e-9, 1)
    score = np.copysign(tie_breaker - np.log10(np.maximum(local_fdr, 1e-100)), log_fold_change)
    zeros = np.zeros_like(local_fdr)
    log2fc, log2fc_composition, log2fc_sd = np.array([log_fold_change, composition, sd]) / np.log(2)
    return GenePosteriors(
        local_fdr, None, score, 1 - local_fdr, zeros, zeros, log2fc, log2fc_composition, log2fc_sd, None
    )
