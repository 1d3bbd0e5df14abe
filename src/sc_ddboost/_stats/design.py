"""The assignment of cells to samples, and the linear models that compare the samples."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from .covariates import standardize_covariates

RANK_TOLERANCE = 1e-8
#: The ratio of the between-donor to the within-donor variance at which the error strata of a design are weighted.
TYPICAL_DONOR_RATIO = 2.0
#: An error stratum that holds less than this fraction of the contrast's variance is ignored.
MIN_STRATUM_FRACTION = 0.1


def compute_basis(matrix: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the column space. The columns of `matrix` must be of order 1."""
    vectors, singular_values, _ = np.linalg.svd(matrix, full_matrices=False)
    return vectors[:, singular_values > RANK_TOLERANCE]


def build_membership(codes: np.ndarray) -> sparse.csr_array:
    """Return the indicator matrix of levels by items, so that a product with it sums within levels."""
    return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))


@dataclass(frozen=True)
class ErrorStrata:
    """The within-donor and the between-donor residuals of a design, in that order."""

    degrees_of_freedom: np.ndarray
    #: The fraction of the contrast's variance that each stratum measures.
    fractions: np.ndarray

    @property
    def weights(self) -> np.ndarray:
        """The coefficients that combine the two residual sums of squares into one mean square."""
        return self.fractions / np.maximum(self.degrees_of_freedom, 1)

    @property
    def residual_df(self) -> float:
        """Satterthwaite's degrees of freedom of that mean square."""
        is_measured = self.degrees_of_freedom[self.fractions > 0].all()
        return float(1 / (self.fractions @ self.weights)) if is_measured else 0.0


@dataclass(frozen=True)
class Comparison:
    """A linear model of some samples, split into the tested terms and the nuisance terms."""

    #: Indices of the samples in the design.
    samples: np.ndarray
    #: Samples by terms. The coefficients of these terms are the contrasts.
    tested: np.ndarray
    #: Samples by orthonormal terms, which span the intercept and the covariates.
    nuisance: np.ndarray
    #: Samples with the same code share a random effect.
    donor: np.ndarray
    #: The samples that tables describe as the group; the others are described as the reference.
    is_treatment: np.ndarray
    replicated: bool
    #: A mask of the samples that tables and plots describe, if not all. The others only inform the fit.
    is_described: np.ndarray | None = None

    @classmethod
    def from_contrast(
        cls, matrix: np.ndarray, contrast: np.ndarray, donor: np.ndarray, *, replicated: bool
    ) -> Comparison:
        """Test ``contrast @ coefficients = 0`` in a design `matrix` of full column rank that covers all samples."""
        scale = np.abs(matrix).max(0)
        tested = (matrix / scale) @ np.linalg.pinv(contrast / scale)
        nuisance = compute_basis((matrix / scale) @ linalg.null_space(contrast / scale))
        is_treatment = tested.sum(1) > tested.sum(1).mean()
        if not is_treatment.any():
            is_treatment = tested[:, 0] > tested[:, 0].mean()
        return cls(np.arange(len(matrix)), tested, nuisance, donor, is_treatment, replicated)

    @cached_property
    def matrix(self) -> np.ndarray:
        """The design matrix: the tested terms on a range of 1, then the nuisance terms."""
        return np.column_stack([self.tested / self.ranges, self.nuisance])

    @cached_property
    def ranges(self) -> np.ndarray:
        """The range of each tested term. Effects are modeled per range, and reported per unit."""
        ranges = np.ptp(self.tested, axis=0)
        return np.where(ranges > 0, ranges, 1)

    @cached_property
    def confounded(self) -> bool:
        """Whether the tested terms are collinear with the nuisance terms."""
        return compute_basis(self.matrix).shape[1] < self.matrix.shape[1]

    @cached_property
    def donor_membership(self) -> sparse.csr_array:
        """Donors by samples."""
        return build_membership(np.unique(self.donor, return_inverse=True)[1])

    @cached_property
    def strata(self) -> ErrorStrata:
        """The error strata. Without residual degrees of freedom within donors, each sample counts as a donor."""
        n_samples, n_terms = self.matrix.shape
        independent = ErrorStrata(np.array([0, max(n_samples - n_terms, 0)]), np.array([0.0, 1.0]))
        if not self.replicated or (n_donors := self.donor_membership.shape[0]) == n_samples:
            return independent
        sizes = self.donor_membership.T @ self.donor_membership.sum(1)
        between = self.donor_membership.T @ (self.donor_membership @ self.matrix) / sizes[:, None]
        within = self.matrix - between
        rank = compute_basis(within).shape[1]
        within_df, between_df = n_samples - n_donors - rank, n_donors - n_terms + rank
        if within_df < 1:
            return independent
        weighted = within + between / (1 + TYPICAL_DONOR_RATIO * sizes[:, None])
        covariance = np.linalg.pinv(self.matrix.T @ weighted, hermitian=True)
        fraction = ((within @ covariance[0]) ** 2).sum() / covariance[0, 0]
        if min(fraction, 1 - fraction) < MIN_STRATUM_FRACTION:
            fraction = round(fraction)
        return ErrorStrata(np.array([within_df, between_df]), np.array([fraction, 1 - fraction], float))

    @property
    def residual_df(self) -> float:
        """Degrees of freedom for the between-sample variance of the contrast."""
        return self.strata.residual_df

    @cached_property
    def is_estimable(self) -> bool:
        """Whether the samples determine the contrast and, with replicates, its variance."""
        return len(self.samples) > 1 and not self.confounded and (not self.replicated or self.residual_df > 0)

    @property
    def has_donor_effect(self) -> bool:
        """Whether repeated samples share a random effect."""
        return bool(self.strata.degrees_of_freedom[0])

    @property
    def condition_indicators(self) -> np.ndarray:
        """The reference and the group, by samples."""
        return np.array([~self.is_treatment, self.is_treatment], float)

    @property
    def condition_codes(self) -> np.ndarray:
        """For each sample: 0 if it is described as the reference, 1 as the group, and -1 as neither."""
        return np.where(True if self.is_described is None else self.is_described, self.is_treatment, -1)

    @property
    def described_indicators(self) -> np.ndarray:
        """Two by samples: masks of those described as the reference, and as the group."""
        return np.equal.outer([0, 1], self.condition_codes)

    def select_samples(self, mask: np.ndarray) -> Comparison:
        """Restrict the model to the samples of a boolean mask."""
        if mask.all():
            return self
        rows = self.samples[mask], self.tested[mask], compute_basis(self.nuisance[mask]), self.donor[mask]
        return Comparison(*rows, self.is_treatment[mask], self.replicated)

    def split_terms(self) -> tuple[list[Comparison], np.ndarray]:
        """Return one model for each of some uncorrelated contrasts that span the tested terms.

        The matrix that is also returned maps their effects per range to the tested coefficients.
        """
        n_tested = self.tested.shape[1]
        if n_tested == 1:
            return [self], np.diag(1 / self.ranges)
        residual = self.matrix[:, :n_tested] - self.nuisance @ (self.nuisance.T @ self.matrix[:, :n_tested])
        values, vectors = np.linalg.eigh(residual.T @ residual)
        whitening = vectors / np.sqrt(values) @ vectors.T / self.ranges[:, None]
        whitening /= np.ptp(self.tested @ whitening, axis=0)
        terms = self.tested @ whitening
        others = (compute_basis(np.column_stack([self.nuisance, np.delete(terms, j, 1)])) for j in range(n_tested))
        return [replace(self, tested=terms[:, [j]], nuisance=basis) for j, basis in enumerate(others)], whitening


@dataclass(frozen=True)
class Design:
    """Cells in samples, and samples in groups. Group 0 is the reference.

    Without replicates a sample is the cells that share a group and their covariates, and has no random effect.
    """

    #: For each cell; -1 excludes it.
    sample: np.ndarray
    #: For each sample.
    group: np.ndarray
    donor: np.ndarray
    covariates: np.ndarray
    replicated: bool
    #: The comparisons of a formula, in place of each group against the reference. No group may straddle the
    #: `is_treatment` or the `condition_codes` of one of them.
    formula_comparisons: list[Comparison] | None = None
    #: Cells by numeric covariates that vary within samples. Excluded cells may hold any value.
    cell_covariates: np.ndarray | None = None

    @property
    def n_groups(self) -> int:
        """Groups, including the reference."""
        return int(self.group.max()) + 1

    @property
    def n_samples(self) -> int:
        """Samples in all groups."""
        return len(self.group)

    @cached_property
    def cell_group(self) -> np.ndarray:
        """The group of each cell, or -1."""
        return np.append(self.group, -1)[self.sample]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The contrasts of the formula, or each other group against the reference."""
        return self.formula_comparisons or [self._build_comparison(group) for group in range(1, self.n_groups)]

    def count_cells(self, labels: np.ndarray, n_subtypes: int, weights: np.ndarray | None = None) -> np.ndarray:
        """Count cells, or sum their `weights`, by sample and subtype."""
        used = self.sample >= 0
        unit = self.sample[used] * n_subtypes + labels[used]
        sums = np.bincount(unit, None if weights is None else weights[used], self.n_samples * n_subtypes)
        return sums.reshape(self.n_samples, n_subtypes).astype(float)

    def sum_by_group(self, by_sample: np.ndarray) -> np.ndarray:
        """Sum the first axis within groups."""
        return (build_membership(self.group) @ by_sample.reshape(self.n_samples, -1)).reshape(-1, *by_sample.shape[1:])

    def _build_comparison(self, group: int) -> Comparison:
        samples = np.flatnonzero((self.group == 0) | (self.group == group))
        is_treatment, covariates = self.group[samples] == group, standardize_covariates(self.covariates[samples]).values
        nuisance = compute_basis(np.column_stack([np.ones(len(samples)), covariates]))
        tested = is_treatment[:, None].astype(float)
        return Comparison(samples, tested, nuisance, self.donor[samples], is_treatment, self.replicated)
