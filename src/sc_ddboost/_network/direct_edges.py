"""Direct edges: the sparse regression of each target on all regulators at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Self

import numpy as np
from scipy.special import expit

from .._core.executor import Executor
from .edges import MIN_PROB, Edges, TargetBatch
from .factor_model import FactorModel, fit_factor_model
from .hidden_programs import add_hidden_programs, fit_program_loadings
from .hubs import compute_driver_probabilities
from .moments import ResidualMoments
from .priors import CHUNK_TARGETS, DirectModel, fit_direct_model
from .susie import EFFECT_VARIANCE

#: The maximum number of stored edges per target. Only a target with almost no counts has more.
MAX_EDGES_PER_TARGET = 100


@dataclass(frozen=True)
class DirectNetworkModel:
    """The priors of the direct edges."""

    #: For all cells, then for each comparison of two conditions.
    models: Sequence[DirectModel]
    #: Each regulator's probability of driving its targets, as opposed to following their program.
    driver_probabilities: np.ndarray

    @classmethod
    def fit(
        cls,
        regulators: Sequence[Sequence[ResidualMoments]],
        training: TargetBatch,
        training_covariance: np.ndarray,
        n_subsample_cells: int,
        size_factor_variance: np.ndarray,
        executor: Executor,
    ) -> Self:
        """Fit the priors to the `training` genes. `regulators` is nested like `training.contrasts`."""
        rows = np.flatnonzero(training.self_index < 0)
        loadings = fit_program_loadings(training_covariance[np.ix_(rows, rows)], n_subsample_cells)

        def fit_factors(sources: ResidualMoments, targets: ResidualMoments) -> FactorModel:
            return add_hidden_programs(fit_factor_model(sources, size_factor_variance), targets[rows], loadings)

        fits = [
            fit_direct_model([*map(fit_factors, sources, targets, strict=True)], targets, training.self_index, executor)
            for sources, targets in zip(regulators, training.contrasts, strict=True)
        ]
        models, signs = zip(*fits, strict=True)
        pooled = regulators[0][0], training.contrasts[0][0]
        return cls(models, compute_driver_probabilities(*pooled, signs[0], training_covariance, n_subsample_cells))


def find_direct_edges(model: DirectNetworkModel, targets: TargetBatch, executor: Executor) -> Iterator[Edges]:
    """Regress the `targets` in chunks, and yield their probable edges."""
    rows = np.flatnonzero(targets.target_indices >= 0)
    chunks = [rows[start : start + CHUNK_TARGETS] for start in range(0, len(rows), CHUNK_TARGETS)]
    return executor.map(partial(_regress_chunk, model), chunks, "direct edges", targets.__getitem__)


def _regress_chunk(network_model: DirectNetworkModel, batch: TargetBatch) -> Edges:
    pooled, *comparisons = network_model.models
    effects, *changes = (
        model.fit(targets, batch.self_index)[0]
        for model, targets in zip(network_model.models, batch.contrasts, strict=True)
    )
    # If the regulator follows its targets' program, an edge and the program have even odds.
    max_prob = (1 + network_model.driver_probabilities) / 2
    for model, pair, change in zip(comparisons, batch.contrasts[1:], changes, strict=True):
        np.minimum(change.prob[1], _compute_marginal_change_prob(model, pair), out=change.prob[1])
    # An edge that changes sign may have no effect in the pooled cells.
    prob = reduce(np.maximum, (change.prob[1] for change in changes), effects.prob[0]) * max_prob
    if np.isnan(prob).any():
        raise FloatingPointError("The network's posterior is NaN. This is a bug in sc_ddboost: please report it.")
    ranked = np.sort(prob, axis=1)[:, -MAX_EDGES_PER_TARGET:]
    selected = target, regulator = np.nonzero(prob >= np.maximum(ranked[:, :1], MIN_PROB))

    mean, variance = effects.mean[0][selected], effects.variance[0][selected]
    regulators, (targets,) = pooled.regulators[0].moments, batch.contrasts[0]
    explained = mean**2 * regulators.latent_variance[regulator] / targets.latent_variance[target]
    sd = np.sqrt(variance + mean**2 * regulators.scale_variance[regulator])
    change_columns = []
    for model, change in zip(comparisons, changes, strict=True):
        means, variances = change.mean[:, *selected], change.variance[:, *selected]
        variances += means**2 * np.stack([each.moments.scale_variance[regulator] for each in model.regulators])
        change_prob = change.prob[1][selected] * max_prob[regulator]
        change_columns.append([means[0], means[1] - means[0], np.sqrt(variances.sum(0)), change_prob])
    columns = regulator, batch.target_indices[target], mean, sd, prob[selected], np.minimum(explained, 1)
    return Edges.from_columns(*columns, *(np.stack(change_columns, axis=-1) if changes else ()))


def _compute_marginal_change_prob(model: DirectModel, targets: Sequence[ResidualMoments]) -> np.ndarray:
    """Return the probability, at even prior odds, that a pair's marginal slope differs between the two conditions.

    Each condition has its own factors. If they absorb a program in one condition only, coefficients differ although the
    pair's covariance does not.
    """
    slopes, variances = [], []
    for regulators, moments in zip(model.regulators, targets, strict=True):
        covariance, variance = moments.estimate_latent_covariance(regulators.moments)
        slopes.append(covariance / regulators.moments.latent_variance)
        variances.append(variance / regulators.moments.latent_variance**2)
    null_variance = variances[0] + variances[1]
    ratio = 1 + 2 * EFFECT_VARIANCE / null_variance
    return expit(((slopes[1] - slopes[0]) ** 2 / null_variance * (1 - 1 / ratio) - np.log(ratio)) / 2)
