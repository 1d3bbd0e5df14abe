"""The default model: changes of composition, expression and shape, with priors that are estimated from all genes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat

import numpy as np

from .._core.executor import Executor, single_blas_thread
from .._core.numerics import divide_or_default
from .._stats.cells import Cells
from .._stats.design import Comparison, Design
from .._stats.shrinkage import Predictor
from .._stats.size_factors import NORMALIZATION_GENES, estimate_normalization_factors, select_highest_mean_genes
from . import double_dirichlet, group_sharing
from .compact_arrays import compact_arrays
from .composition import ClusterPseudobulk, CompositionPrior
from .dispersion import SubtypeMoments
from .double_dirichlet import PartitionPosterior
from .evidence import ContrastAnalysis, Evidence
from .fold_change import CompositionShift
from .gene_posterior import summarize_contrast
from .mean_contrast import CountModel
from .omnibus import combine_gene_contrasts, combine_subtype_contrasts
from .partitions import Patterns, Tree
from .patterns import PatternFit, SubtypeSums, fit_centered_patterns, select_candidate_patterns
from .programs import CellPrograms, fit_cell_programs
from .pseudobulk import Pseudobulk, sum_weighted
from .summaries import GenePosteriors, SubtypeGenePosteriors

#: The prior probability that no proportion changed, without and with replicates.
PROB_NO_CHANGE = (0.1, 0.5)
#: Subtypes whose log means differ by about this much count as equal, as normalization is no more exact.
NEGLIGIBLE_DIFFERENCE = 0.015
#: The least weight of a group in a pattern, so that a gene or a subtype that only this group has keeps a mean.
MIN_GROUP_WEIGHT = 1e-4


@dataclass(frozen=True)
class EmpiricalPrior:
    """Patterns of counts with size factors, under priors that are centered on each gene."""

    design: Design
    moments: SubtypeMoments
    #: Samples by genes, and samples by subtypes.
    sample_totals: np.ndarray
    exposure: np.ndarray
    #: By gene: the variance between samples of a subtype's deviation from the others.
    interaction_variance: np.ndarray
    group_weights: np.ndarray | None
    normalize: bool
    seed: int

    @cached_property
    def _sample_effects(self) -> np.ndarray:
        """Samples by genes: each sample's weighted fold change in all subtypes, where the samples clearly differ."""
        mean = self.moments.total / self.exposure.sum(0)[:, None]
        expected = self.exposure @ mean
        variance = expected + self.moments.dispersion * (self.exposure @ mean**2) * self.moments.variance_inflation
        precision, deviation = (
            divide_or_default(expected**2, variance),
            divide_or_default(self.sample_totals, expected, 1.0) - 1,
        )
        residual_df = len(expected) - 1
        excess = (precision * deviation**2).sum(0) - residual_df - 4 * np.sqrt(2 * residual_df)
        precision *= divide_or_default(np.maximum(excess, 0), precision.sum(0))
        effects = 1 + deviation * precision / (1 + precision)
        return effects if self.group_weights is None else effects * self.group_weights[self.design.group]

    def compute_subtype_sums(self, clusters: ClusterPseudobulk) -> SubtypeSums:
        """Remove the samples' effects, and scale each subtype's sums down to the information that they hold."""
        total, dispersion = clusters.layers[-1], self.moments.dispersion
        size, squares = clusters.exposure.sum(0), clusters.exposure_squares.sum(0)
        exposure = clusters.exposure.T @ self._sample_effects
        if self.normalize:
            genes = select_highest_mean_genes(self.moments.overall_mean, NORMALIZATION_GENES)
            expected = np.outer(size, self.moments.total[:, genes].sum(0) / size.sum())
            excess = np.outer(squares / size**2, dispersion[genes])
            exposure *= estimate_normalization_factors(clusters.layers[0][:, genes], expected, excess)[:, None]
        excess = np.outer(squares / size, dispersion)
        excess += np.outer((clusters.exposure**2).sum(0) / size, self.interaction_variance)
        mean, common = total.sum(0) / exposure.sum(0), excess.min(0)
        excess += NEGLIGIBLE_DIFFERENCE**2 * size[:, None]
        weight = (1 + common * mean) / (1 + excess * mean) / self.moments.variance_inflation
        return SubtypeSums(total * weight, exposure * weight, 1 / common)

    def select_patterns(self, sums: SubtypeSums, tree: Tree) -> Patterns:
        """Keep the likely ones."""
        return select_candidate_patterns(sums, tree)

    def fit_patterns(self, sums: SubtypeSums, patterns: Patterns, executor: Executor) -> PatternFit:
        """Estimate the scales of the differences too."""
        return fit_centered_patterns(sums, patterns, executor)

    def fit_proportions(self, counts: np.ndarray, patterns: Patterns, tree: Tree) -> PartitionPosterior:
        """Keep a fixed prior mass on no change."""
        prob_no_change = PROB_NO_CHANGE[self.design.replicated]
        return double_dirichlet.compute_mixture_posterior(counts, patterns, tree, prob_no_change, self.seed)

    def adjust_local_fdr(self, local_fdr: np.ndarray, counts: np.ndarray, sums: SubtypeSums) -> np.ndarray:
        """Require a net change of the gene's mean. A pattern cannot express that a cluster is a mixture of others."""
        if local_fdr.min() > 0.5:  # no gene can be significant
            return local_fdr
        shift = CompositionShift.estimate(
            counts, mean := sums.subtype_means, mean * (1 + mean / sums.shape) / sums.exposure
        )
        return np.maximum(local_fdr, 1 - shift.compute_prob_net_change(1 - local_fdr, counts.shape[1]))


@dataclass(frozen=True)
class FullModel:
    """The stages of :func:`~.pipeline.fit_differential_distribution` under the defaults."""

    seed: int
    design: Design
    programs: CellPrograms
    #: Rows by genes: the z-scores of random contrasts among the cells.
    null_z_scores: np.ndarray
    normalize: bool
    is_count_data: bool

    #: Clusterings are averaged until one more moves no contrast's probabilities by this much on average.
    averaging_tolerance = 1e-3
    merges_clusters = True

    @classmethod
    def from_cells(cls, cells: Cells, seed: int) -> FullModel:
        """Fit the co-expression programs."""
        with single_blas_thread():
            programs, null_z_scores = fit_cell_programs(cells, cells.expressed_genes)
        return cls(seed, cells.design, programs, null_z_scores, cells.has_estimated_size_factors, cells.is_count_data)

    def analyze(
        self, pseudobulk: Pseudobulk, genes: np.ndarray, comparison: Comparison, executor: Executor
    ) -> tuple[list[Evidence], SubtypeGenePosteriors, np.ndarray]:
        """Return the evidence of each contrast of `comparison`, its subtypes' posteriors and its samples' factors."""
        counts = CountModel.fit(pseudobulk, comparison.is_treatment, normalize=self.normalize)
        options = self.programs.select_genes(genes), self.normalize, self.is_count_data, executor
        contrasts, transform = comparison.split_terms()
        results = [ContrastAnalysis(counts, contrast, *options).compute_evidence(genes) for contrast in contrasts]
        by_subtype = combine_subtype_contrasts([posteriors for _, posteriors in results], transform)
        return [compact_arrays(evidence) for evidence, _ in results], by_subtype, counts.sample_factors

    def build_composition_prior(
        self, evidence: list[Evidence], moments: SubtypeMoments, sample_totals: np.ndarray, exposure: np.ndarray
    ) -> EmpiricalPrior:
        """Weight each group by the gene's probability of no change of expression there.

        A gene that responds in one subtype of one group would otherwise count as a marker, and be called in every group
        in which that subtype's proportion changes. With one group the gene is DD in either case.
        """
        interaction, weights = np.zeros(sample_totals.shape[1]), None
        for contrast in evidence:
            interaction[contrast.genes] += contrast.interaction_variance / len(evidence)
        if self.design.formula_comparisons is None and len(evidence) > 1:
            weights = np.ones((self.design.n_groups, len(interaction)), np.float32)
            for row, contrast in zip(weights[1:], evidence, strict=True):
                row[contrast.genes] = np.maximum(contrast.expression_local_fdr, MIN_GROUP_WEIGHT)
        return EmpiricalPrior(
            self.design, moments, sample_totals, exposure, interaction, weights, self.normalize, self.seed
        )

    def sum_clusters(
        self, cells: Cells, prior: CompositionPrior, clusterings: np.ndarray, genes: np.ndarray
    ) -> np.ndarray:
        """Sum the counts, and the counts times the groups' weights if there are any."""
        weights = None
        if prior.group_weights is not None:
            weights = np.zeros((self.design.n_groups, cells.counts.shape[1]), np.float32)
            weights[:, genes] = prior.group_weights
        return sum_weighted(cells.counts, clusterings, self.design.cell_group, weights)[..., genes]

    def reuse_totals(self, prior: CompositionPrior, moments: SubtypeMoments) -> np.ndarray | None:
        """Return the layers of the subtypes themselves, if they need no further pass. One subtype has no pattern."""
        return moments.total[None] if prior.group_weights is None or len(moments.total) == 1 else None

    def summarize(
        self,
        evidence: list[Evidence],
        composition_local_fdr: np.ndarray,
        comparisons: list[Comparison],
        moments: SubtypeMoments,
        executor: Executor,
    ) -> Iterator[GenePosteriors]:
        """Fit the posterior of each total effect, and combine it with the three kinds of change."""
        predictors = self._share_across_groups(evidence, moments.overall_mean)

        def summarize_task(task: tuple[int, Predictor | None]) -> GenePosteriors:
            contrast, predictor = evidence[task[0]], task[1]
            predictor = group_sharing.combine_predictors(
                contrast.total.z_score, contrast.predictor, predictor, contrast.genes
            )
            return summarize_contrast(contrast, predictor, composition_local_fdr[task[0]].take(contrast.genes))

        contrasts = executor.map(
            summarize_task, range(len(evidence)), "posteriors", lambda index: (index, next(predictors))
        )
        for comparison in comparisons:
            transform = comparison.split_terms()[1]
            yield combine_gene_contrasts([next(contrasts) for _ in transform], transform)

    def _share_across_groups(self, evidence: list[Evidence], mean: np.ndarray) -> Iterator[Predictor | None]:
        is_screen = self.design.formula_comparisons is None and len(evidence) >= group_sharing.MIN_GROUPS
        if not is_screen or len(mean) < group_sharing.MIN_GENES:
            return repeat(None)
        z_scores = np.zeros((len(evidence), len(mean)), np.float32)
        for row, contrast in zip(z_scores, evidence, strict=True):
            row[contrast.genes] = contrast.total.z_score
        return group_sharing.predict_from_other_groups(z_scores, self.null_z_scores, mean)
