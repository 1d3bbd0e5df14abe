"""Empirical Bayes: how many targets each regulator has, how many edges change, and how much factors act directly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from .._core.executor import Executor
from .factor_model import FactorModel, add_residual_factors
from .likelihood import Likelihood
from .moments import ResidualMoments
from .susie import EffectPosterior, fit_effects

#: The number of targets per task.
CHUNK_TARGETS = 125
#: False edges can absorb a confounder, and so mask it. In the first rounds its direct effects are therefore
#: overestimated, and no regulator may be a hub. The last rounds estimate both without bias.
INFLATED_ROUNDS, UNBIASED_ROUNDS = 3, 2
#: The overestimate, by the number of regulators. Among few, an inflated factor absorbs their edges irreversibly.
INFLATION = ((0, 100), (1.0, 3.0))
#: The minimum variance of a factor's direct effect, times the number of cells. It accounts for the sampling error of
#: the regulators' covariance, which lies mostly along the factors.
MIN_FACTOR_EFFECT_VARIANCE = 10.0
#: The grid for the fraction of genes that a regulator targets. Above 0.5, an edge would need no evidence.
RATES = np.geomspace(1e-6, 0.5, 64)
#: Most regulators have the same rate. One of these fractions are hubs, with a rate at least `HUB_RATIO` times higher.
HUB_FRACTIONS, HUB_RATIO = (0.003, 0.03, 0.1, 0.25), 5.0
#: The initial and minimum numbers of shared and of changed edges per target. The training genes may have no edge
#: where other genes have some, and the minimum is too low for pure noise to be significant.
INITIAL_EDGES, MIN_EDGES = np.array([[1.0], [0.01]]), np.array([[0.01], [0.003]])


@dataclass(frozen=True)
class DirectModel:
    """The regulators and priors of one fit: of all cells, or of two conditions."""

    regulators: Sequence[FactorModel]
    #: For each of `regulators`, the covariance of its factors' direct effects.
    factor_effect_covariance: Sequence[np.ndarray]
    #: As `fit_effects` takes them.
    rates: np.ndarray

    def fit(
        self, targets: Sequence[ResidualMoments], self_index: np.ndarray
    ) -> tuple[EffectPosterior, list[Likelihood]]:
        """Regress some targets. `self_index` holds each one's index among the regulators, or -1."""
        parts = zip(self.regulators, targets, self.factor_effect_covariance, strict=True)
        likelihoods = [
            Likelihood(regulators, moments, self_index, factor_effect_covariance)
            for regulators, moments, factor_effect_covariance in parts
        ]
        return fit_effects(likelihoods, self.rates), likelihoods


def fit_direct_model(
    regulators: Sequence[FactorModel], training: Sequence[ResidualMoments], self_index: np.ndarray, executor: Executor
) -> tuple[DirectModel, np.ndarray]:
    """Alternate between fitting the `training` genes and estimating the priors from those fits.

    Direct effects start small. A regulator with many targets then explains them by its edges, whereas a
    confounder leaves covariance that no sparse set of edges explains, and its direct effects grow.

    Returns
    -------
    The model, and the signs of the training genes' probable edges, targets by regulators.
    """
    n_regulators = regulators[0].n_regulators
    inflation = np.interp(n_regulators, *INFLATION)
    rates = np.repeat(INITIAL_EDGES[: len(regulators)] / (n_regulators + 3), n_regulators, axis=1)
    chunks = [slice(start, start + CHUNK_TARGETS) for start in range(0, len(self_index), CHUNK_TARGETS)]

    def map_training_genes(summary: Callable[..., Any], model: DirectModel) -> Iterator[tuple]:
        def select_rows(rows: slice) -> tuple[list[ResidualMoments], np.ndarray]:
            return [each[rows] for each in training], self_index[rows]

        return zip(*executor.map(partial(summary, model), chunks, "priors", select_rows), strict=True)

    residual_covariances = map_training_genes(
        _compute_residual_covariances,
        DirectModel(regulators, [_get_minimum_covariance(each) for each in regulators], rates),
    )
    regulators = [
        add_residual_factors(each, *np.concatenate(parts, axis=1))
        for each, parts in zip(regulators, residual_covariances, strict=True)
    ]
    model = DirectModel(regulators, [_get_minimum_covariance(each) for each in regulators], rates)
    for is_unbiased in [False] * INFLATED_ROUNDS + [True] * UNBIASED_ROUNDS:
        profiles, signs, *effect_squares = map_training_genes(_summarize_fit, model)
        factor_effect_covariance = []
        for each, parts, moments in zip(regulators, effect_squares, training, strict=True):
            excess, posterior_variance = np.sum(parts, axis=0) / max(moments.reliability[self_index < 0].sum(), 1e-9)
            estimate = excess - posterior_variance if is_unbiased else inflation * excess
            factor_effect_covariance.append(
                _get_minimum_covariance(each) + _clip_eigenvalues(estimate - each.hidden_effect_covariance)
            )
        rates = np.stack([_compute_expected_rates(profile) for profile in np.sum(profiles, axis=0)])
        rates = np.maximum(rates, MIN_EDGES[: len(rates)] / n_regulators)
        model = DirectModel(
            regulators,
            factor_effect_covariance,
            rates if is_unbiased else np.repeat(rates.mean(1, keepdims=True), n_regulators, axis=1),
        )
    return model, np.concatenate(signs)


def _get_minimum_covariance(regulators: FactorModel) -> np.ndarray:
    return (
        np.eye(regulators.n_factors) * MIN_FACTOR_EFFECT_VARIANCE / regulators.moments.degrees_of_freedom[0]
        + regulators.hidden_effect_covariance
    )


def _compute_residual_covariances(
    model: DirectModel, task: tuple[Sequence[ResidualMoments], np.ndarray]
) -> list[np.ndarray]:
    effects, likelihoods = model.fit(*task)
    return [each.compute_residual_covariance(beta) for each, beta in zip(likelihoods, effects.beta, strict=True)]


def _summarize_fit(model: DirectModel, task: tuple[Sequence[ResidualMoments], np.ndarray]) -> list[np.ndarray]:
    """Fit some targets, and return the sufficient statistics for the rates and the factors' direct effects."""
    effects, likelihoods = model.fit(*task)
    posterior_variance = effects.prob[0] * (effects.variance + (1 - effects.prob[0]) * effects.mean**2)
    effect_squares = [
        each.sum_factor_effect_squares(*posterior)
        for each, *posterior in zip(likelihoods, effects.beta, posterior_variance, strict=True)
    ]
    signs = np.sign(effects.mean[0]) * (effects.prob[0] > 0.5)
    return [_compute_rate_profiles(effects.evidence, model.rates), signs, *effect_squares]


def _compute_rate_profiles(evidence: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return the log-likelihood of `RATES`, by kind of edge and regulator, with the other kind's rate held."""
    if len(rates) == 2:
        other = rates[::-1, None].astype(np.float32)
        evidence = evidence - np.logaddexp(np.log1p(-other), np.log(other) + evidence[::-1])
    excess = np.expm1(np.minimum(evidence, 50))
    return np.stack([np.log1p(np.float32(rate) * excess).sum(1, dtype=float) for rate in RATES], axis=-1)


def _compute_expected_rates(profile: np.ndarray) -> np.ndarray:
    """Return each regulator's posterior mean rate, averaged over the ordinary rate and the fraction of hubs."""
    ordinary = np.eye(len(RATES))
    hubs = np.minimum(HUB_RATIO * RATES, RATES[-1])[:, None] <= RATES
    prior = np.vstack(
        [(1 - fraction) * ordinary + fraction * hubs / hubs.sum(1, keepdims=True) for fraction in HUB_FRACTIONS]
    )
    likelihood = softmax(profile, axis=1) + 1e-100
    marginal = likelihood @ prior.T
    weight = softmax(np.log(marginal).sum(0))
    return (likelihood * RATES) @ prior.T / marginal @ weight


def _clip_eigenvalues(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 0)) @ vectors.T
