"""The regulators' latent expression and common factors, as linear functions of their residuals."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg
from scipy.special import softmax

from .._stats.mixture import fit_mixture_weights
from .moments import ResidualMoments

#: A factor's eigenvalue exceeds the largest that noise would give by this ratio.
FACTOR_MARGIN = 1.05
#: The limit for common factors, and again for residual factors. The time per target is quadratic in their number.
MAX_FACTORS = 25
FACTOR_STEPS = 6
#: Up to this many correlated regulators are modeled as edges among them, and not as a latent factor.
CLIQUE_SIZE = 4
#: The maximum number of residual factors per regulator. Further directions are mostly model error.
MAX_RESIDUAL_FACTOR_FRACTION = 0.1
#: The minimum fraction of a regulator's latent variance that is specific to it, which keeps its effects identifiable.
MIN_SPECIFIC_VARIANCE = 0.05
#: Given the factors, the prior of two regulators' latent correlation is a mixture of normals with these sds.
PAIR_SDS = np.array([0.01, 0.06, 0.15, 0.5], np.float32)
#: A direction whose squared correlation with one regulator is above this is that regulator, not a latent factor.
MAX_HUB_R_SQUARED = 0.8


@dataclass(frozen=True)
class FactorModel:
    """Features that targets are regressed on: each regulator's expected latent level, then each factor.

    Regression calibration: with counts as features, a correlated non-regulator would absorb the part of an effect
    that Poisson sampling noise attenuates in the true regulator.
    """

    moments: ResidualMoments
    #: Features by regulators: the map from scaled residuals. The factors are uncorrelated, with unit variance.
    features: np.ndarray
    #: The inverse of the residuals' denoised correlation.
    precision: np.ndarray
    #: The posterior variance of each pair's correlation given the factors. It biases correlated regulators' effects.
    pair_variance: np.ndarray
    #: The variance that size factors add to each regulator's coefficients.
    size_factor_variance: np.ndarray
    #: How many of the factors, the first ones, were found in the regulators' own correlations.
    n_shared: int = 0
    #: Hidden programs by regulators: a root of the covariance, over targets without Poisson sampling noise, of the
    #: correlations with the regulators that these programs cause.
    hidden_root: np.ndarray | None = None

    @property
    def n_regulators(self) -> int:
        """The number of regulators."""
        return self.features.shape[1]

    @property
    def n_factors(self) -> int:
        """The number of features that are not regulators."""
        return len(self.features) - self.n_regulators

    @cached_property
    def feature_covariance(self) -> np.ndarray:
        """The covariance of each regulator's residual with the features."""
        return _compute_correlation(self.moments).astype(np.float32) @ self.features.T

    @cached_property
    def hidden_effect_covariance(self) -> np.ndarray:
        """The covariance of the factors' direct effects that hidden programs account for."""
        if self.hidden_root is None:
            return np.zeros((self.n_factors, self.n_factors))
        root = self.hidden_root @ self.features[self.n_regulators :].T
        return root.T @ root

    @cached_property
    def gram(self) -> np.ndarray:
        """The features' covariance."""
        return self.features @ self.feature_covariance

    @cached_property
    def innovation_map(self) -> np.ndarray:
        """The map from covariances with the levels, given the factors, to covariances with the regulators' innovations.

        An innovation is the part of a regulator's residual that no other regulator or factor predicts. Each is scaled
        to equal the projection of its regulator's level on it.
        """
        n_regulators = self.n_regulators
        transform = np.linalg.solve(self.features[:n_regulators].T.astype(float), self.precision)
        covariance = self.partial_gram @ transform
        return (transform * np.diag(covariance) / np.maximum((transform * covariance).sum(0), 1e-12)).astype(np.float32)

    @cached_property
    def partial_gram(self) -> np.ndarray:
        """The levels' covariance given the factors."""
        n_regulators = self.n_regulators
        loadings = self.gram[:n_regulators, n_regulators:].astype(float)
        return self.gram[:n_regulators, :n_regulators] - loadings @ loadings.T

    @cached_property
    def innovation_variance(self) -> np.ndarray:
        """The variance of each regulator's scaled innovation."""
        return np.maximum((self.partial_gram * self.innovation_map).sum(0), 0).astype(np.float32)

    def leave_target_out(
        self, self_index: np.ndarray, correlation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Relate targets to features in which their own residuals are replaced by their prediction.

        `self_index` holds each target's index among the regulators, or -1, and `correlation` is targets by regulators.

        Returns
        -------
        Each target's covariance with its features, and rows `a` and `m` such that theirs is `gram - a m' - m a'`.
        """
        covariance = correlation @ self.features.T
        a, m = np.zeros((2, *covariance.shape), np.float32)
        is_regulator = self_index >= 0
        innovation = self.precision[self_index[is_regulator]] / np.diag(self.precision)[self_index[is_regulator], None]
        a[is_regulator] = self.features.T[self_index[is_regulator]]
        covariance[is_regulator] -= a[is_regulator] * (innovation * correlation[is_regulator]).sum(1, keepdims=True)
        variance = (
            (innovation @ _compute_correlation(self.moments) * innovation).sum(1, keepdims=True)
            if is_regulator.any()
            else 0
        )
        m[is_regulator] = innovation @ self.feature_covariance - a[is_regulator] * variance / 2
        return covariance, a, m


def fit_factor_model(moments: ResidualMoments, size_factor_variance: np.ndarray) -> FactorModel:
    """Denoise the regulators' correlations, as factors plus shrunken pairs, and derive the features."""
    observed, reliability = _compute_correlation(moments), moments.reliability
    noise = moments.compute_inflation(moments) / moments.degrees_of_freedom[0]
    loadings = _fit_loadings(observed, reliability, float(np.median(noise)))
    shared = loadings @ loadings.T
    specific_variance = np.maximum(1 - np.diag(shared), 1 - reliability)
    scale = np.sqrt(np.outer(reliability, reliability))
    pair_mean, pair_variance = _shrink_pairs(
        observed - shared, noise * np.outer(specific_variance, specific_variance), scale
    )
    latent = (shared + pair_mean) / scale
    np.fill_diagonal(latent, 1)
    values, vectors = np.linalg.eigh(latent)
    signal = scale * ((vectors * np.maximum(values, MIN_SPECIFIC_VARIANCE)) @ vectors.T)
    precision = np.linalg.inv(signal + np.diag(1 - reliability))
    levels = signal @ precision * moments.latent_scale[:, None]
    levels, precision, pair_variance, size_factor_variance = (
        array.astype(np.float32) for array in (levels, precision, pair_variance, size_factor_variance)
    )
    regulators = add_factors(
        FactorModel(moments, levels, precision, pair_variance, size_factor_variance), loadings.T @ precision
    )
    return replace(regulators, n_shared=regulators.n_factors)


def add_residual_factors(regulators: FactorModel, residual_covariance: np.ndarray, noise: np.ndarray) -> FactorModel:
    """Add the directions along which many targets still vary with the regulators once edges are fitted.

    A confounder that is too weak to show in the regulators' own correlations shows here. `residual_covariance` is
    the targets' unexplained covariance with the regulators' levels, and `noise` its sampling variance.
    """
    if not len(residual_covariance):
        return regulators
    n_regulators, root = regulators.n_regulators, np.linalg.cholesky(regulators.precision.astype(float))
    whitened = (
        np.linalg.solve(regulators.features[:n_regulators].astype(float), residual_covariance.T).T / np.sqrt(noise)
    ) @ root
    _, singular_values, directions = linalg.svd(
        whitened / np.sqrt(len(whitened)), full_matrices=False, lapack_driver="gesvd"
    )
    factors = (
        directions[singular_values**2 > compute_noise_edge(n_regulators / len(whitened))][
            : min(int(MAX_RESIDUAL_FACTOR_FRACTION * n_regulators), MAX_FACTORS)
        ]
        @ root.T
    )
    r_squared = (factors @ regulators.feature_covariance[:, :n_regulators]) ** 2 / np.diag(regulators.gram)[
        :n_regulators
    ]
    return add_factors(regulators, factors[r_squared.max(1) < MAX_HUB_R_SQUARED])


def _compute_correlation(moments: ResidualMoments) -> np.ndarray:
    correlation = moments.compute_correlation(moments)
    np.fill_diagonal(correlation, 1)
    return correlation


def compute_noise_edge(aspect: float) -> float:
    """Return the upper edge of the Marchenko-Pastur distribution, times `FACTOR_MARGIN`."""
    return FACTOR_MARGIN * (1 + np.sqrt(aspect)) ** 2


def add_factors(regulators: FactorModel, new: np.ndarray) -> FactorModel:
    """Orthonormalize the rows of `new` against the existing factors, and append them."""
    correlation, old = _compute_correlation(regulators.moments), regulators.features[regulators.n_regulators :]
    new = new - new @ correlation @ old.T @ old
    values, vectors = np.linalg.eigh(new @ correlation @ new.T)
    in_range = values > 1e-3
    new = (vectors[:, in_range] / np.sqrt(values[in_range])).T @ new
    return replace(regulators, features=np.vstack([regulators.features, new], dtype=np.float32))


def _fit_loadings(correlation: np.ndarray, reliability: np.ndarray, noise: float) -> np.ndarray:
    """Run factor analysis, with one factor per eigenvalue above the noise edge."""
    n_regulators = len(correlation)
    if n_regulators <= CLIQUE_SIZE:
        return np.zeros((n_regulators, 0))
    values = np.linalg.eigvalsh(_clip_cliques(correlation))
    n_factors = min(int((values > compute_noise_edge(n_regulators * noise)).sum()), MAX_FACTORS)
    if not n_factors:
        return np.zeros((n_regulators, 0))
    loadings, specific_variance = np.zeros((n_regulators, n_factors)), 1 - reliability / 2
    for _ in range(FACTOR_STEPS):
        shared = loadings @ loadings.T
        scaled = (shared + _clip_cliques(correlation - shared)) / np.sqrt(
            np.outer(specific_variance, specific_variance)
        )
        values, vectors = linalg.eigh(scaled, subset_by_index=(n_regulators - n_factors, n_regulators - 1))
        loadings = np.sqrt(specific_variance)[:, None] * vectors * np.sqrt(np.maximum(values - 1, 0))
        communality = np.maximum((loadings**2).sum(1), 1e-12)
        specific_variance = np.maximum(1 - communality, 1 - (1 - MIN_SPECIFIC_VARIANCE) * reliability)
    # A weakly expressed regulator's loadings are mostly sampling error: apply James-Stein shrinkage.
    error = specific_variance * noise * (values / np.maximum(values - 1, 0.1)).sum()
    return loadings * np.maximum(1 - error / communality, 0.1)[:, None]


def _clip_cliques(correlation: np.ndarray) -> np.ndarray:
    """Clip each regulator's correlations at its `CLIQUE_SIZE`-th largest magnitude."""
    diagonal = np.diag(np.diag(correlation))
    upper_bound = np.partition(np.abs(correlation - diagonal), -CLIQUE_SIZE, axis=1)[:, -CLIQUE_SIZE]
    upper_bound = np.maximum.outer(upper_bound, upper_bound)
    return diagonal + np.clip(correlation - diagonal, -upper_bound, upper_bound)


def _shrink_pairs(observed: np.ndarray, noise: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean and variance of the correlations given the factors.

    `scale` turns a correlation of latent levels into one of residuals.
    """
    pairs = np.triu_indices(len(observed), 1)
    value, noise, scale = (array[pairs].astype(np.float32) for array in (observed, noise, scale))
    prior = (PAIR_SDS[:, None] * scale) ** 2
    density = softmax(-(value**2 / (prior + noise) + np.log(prior + noise)) / 2, axis=0) + np.float32(1e-20)
    weights = fit_mixture_weights(density.T, np.ones(len(PAIR_SDS))).astype(np.float32)
    responsibility, shrinkage = weights[:, None] * density / (weights @ density), prior / (prior + noise)
    mean, variance = np.zeros((2, *observed.shape))
    mean[pairs] = (responsibility * shrinkage).sum(0) * value
    variance[pairs] = np.maximum(
        (responsibility * shrinkage * (noise + shrinkage * value**2)).sum(0) - mean[pairs] ** 2, 0
    )
    return mean + mean.T, variance + variance.T
