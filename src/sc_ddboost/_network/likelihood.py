"""The Gaussian likelihood of many targets' coefficients, with the factors' direct effects integrated out.

There may be no factors. `np.einsum` reads stray memory when it sums over an empty axis, so it is not used here.
"""

from copy import copy

import numpy as np

from .factor_model import FactorModel
from .moments import RESOLUTION, ResidualMoments

#: The minimum fraction of a target's variance that the regulators do not explain.
MIN_UNEXPLAINED = 0.05


class Likelihood:
    """Regressions of targets' scaled residuals on the regulators' features. Arrays are targets by regulators.

    Parameters
    ----------
    regulators, targets
        From the same cells.
    self_index
        Each target's index among the regulators, or -1. Its own counts enter none of its features.
    factor_effect_covariance
        The covariance of the factors' direct effects on a target that is measured without Poisson sampling noise.
    """

    def __init__(
        self,
        regulators: FactorModel,
        targets: ResidualMoments,
        self_index: np.ndarray,
        factor_effect_covariance: np.ndarray,
    ) -> None:
        self.regulators, self.self_index, self.degrees_of_freedom = (
            regulators,
            self_index,
            np.float32(targets.degrees_of_freedom[0]),
        )
        n_regulators, sources = regulators.n_regulators, regulators.moments
        #: The slope of the target's standardized residual on its latent expression, weighted by regulator information.
        self.slope = (targets.slope[:, None] * targets.compute_overlap_ratio(sources)).astype(np.float32)
        self.noise = (targets.compute_inflation(sources) / self.degrees_of_freedom).astype(np.float32)
        covariance, self.a, self.m = regulators.leave_target_out(
            self_index, targets.compute_correlation(sources).astype(np.float32)
        )
        self.level_covariance, self.factor_covariance = covariance[:, :n_regulators], covariance[:, n_regulators:]
        self.variance_floor = RESOLUTION**2 * np.outer(targets.reliability, sources.reliability).astype(np.float32)

        # The factors that regulators share act on them directly, by definition.
        shared = np.diag(np.arange(len(factor_effect_covariance)) < regulators.n_shared)
        prior = np.where(
            self_index[:, None, None] >= 0,
            np.linalg.inv(factor_effect_covariance + shared),
            np.linalg.inv(factor_effect_covariance),
        )
        self.shrinkage, self.diagonal = self._integrate_factors(
            prior / (self.degrees_of_freedom * targets.reliability[:, None, None])
        )

    def _integrate_factors(self, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Integrate out the direct effects, given their prior `precision` divided by the degrees of freedom.

        Returns
        -------
        The map from a target's covariance with the factors to their direct effects, and each coefficient's information
        times the noise variance.
        """
        n_regulators, gram = self.regulators.n_regulators, self.regulators.gram
        mixed = np.repeat(gram[None, :, n_regulators:], len(self.self_index), axis=0)
        is_regulator = self.self_index >= 0
        a, m = self.a[is_regulator], self.m[is_regulator]
        mixed[is_regulator] -= a[:, :, None] * m[:, None, n_regulators:] + m[:, :, None] * a[:, None, n_regulators:]
        shrinkage = np.linalg.inv(mixed[:, n_regulators:] + precision).astype(np.float32)
        absorbed = np.vecdot(mixed[:, :n_regulators] @ shrinkage, mixed[:, :n_regulators])
        diagonal = np.diag(gram)[:n_regulators] - 2 * (self.a * self.m)[:, :n_regulators]
        return shrinkage, self.slope**2 * np.maximum(diagonal - absorbed, 1e-4 * np.diag(gram)[:n_regulators])

    def _multiply_by_gram(self, values: np.ndarray, features: slice, rows: np.ndarray) -> np.ndarray:
        """Multiply by some rows of each target's own covariance of the features."""
        product = values @ self.regulators.gram[features]
        if len(is_regulator := np.flatnonzero(self.self_index[rows] >= 0)):
            a, m = self.a[rows[is_regulator]], self.m[rows[is_regulator]]
            product[is_regulator] -= a * np.vecdot(m[:, features], values[is_regulator])[:, None]
            product[is_regulator] -= m * np.vecdot(a[:, features], values[is_regulator])[:, None]
        return product

    def subtract_effects(self, beta: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Subtract the effects `beta` from the targets `rows`.

        Returns
        -------
        Their residual covariance with the levels, given the factors; their residual covariance with the factors;
        and the fraction of their variance that effects and factors explain.
        """
        n_regulators, theta = self.regulators.n_regulators, beta * self.slope[rows]
        fitted = self._multiply_by_gram(theta, slice(n_regulators), rows)
        factors = self.factor_covariance[rows] - fitted[:, n_regulators:]
        gamma = np.vecdot(self.shrinkage[rows], factors[:, None])
        residual = self.level_covariance[rows] - fitted[:, :n_regulators]
        explained = np.vecdot(theta, self.level_covariance[rows] + residual) + (gamma * factors).sum(1)
        residual -= self._multiply_by_gram(gamma, slice(n_regulators, None), rows)[:, :n_regulators]
        return residual, factors, np.clip(explained, 0, 1 - MIN_UNEXPLAINED)

    def compute_weights(self, beta: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the factor from a covariance with a level to a coefficient's score, and its information."""
        signal = beta * self.slope[rows] * self.regulators.moments.latent_scale.astype(np.float32)
        variance = self.noise[rows] * (1 - self.subtract_effects(beta, rows)[2][:, None])
        variance += signal**2 @ self.regulators.pair_variance + self.variance_floor[rows]
        return self.slope[rows] / variance, self.diagonal[rows] / variance

    def score_innovations(self, beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each coefficient's score and information from its regulator's innovation alone, given the others."""
        rows, flat = np.arange(len(beta)), copy(self)
        flat_prior = np.eye(self.regulators.n_factors) / self.degrees_of_freedom
        flat.shrinkage, flat.diagonal = self._integrate_factors(flat_prior)
        weight = flat.compute_weights(beta, rows)[0]
        information = weight * self.slope * self.regulators.innovation_variance
        residual = flat.subtract_effects(beta, rows)[0] @ self.regulators.innovation_map
        return weight * residual + information * beta, information

    def compute_residual_covariance(self, beta: np.ndarray) -> np.ndarray:
        """Stack the residual covariance with the levels and its variance, for the targets that are not regulators."""
        rows = np.flatnonzero(self.self_index < 0)
        return np.stack([self.subtract_effects(beta[rows], rows)[0], self.noise[rows]])

    def sum_factor_effect_squares(self, beta: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Sum the outer products of the factors' residual effects over the targets that are not regulators.

        Returns
        -------
        Two matrices: their excess over noise, and the part of it that the edges' posterior `variance` accounts for.
        """
        n_regulators, rows = self.regulators.n_regulators, np.flatnonzero(self.self_index < 0)
        factor_residual = self.subtract_effects(beta[rows], rows)[1].astype(float)
        loadings = self.regulators.gram[:n_regulators, n_regulators:]
        posterior_variance = (loadings.T * (variance * self.slope**2)[rows].sum(0)) @ loadings
        return np.stack(
            [
                factor_residual.T @ factor_residual
                - np.eye(len(posterior_variance)) * len(rows) / self.degrees_of_freedom,
                posterior_variance,
            ]
        )
