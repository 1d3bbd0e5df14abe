"""Sharing across groups: knockouts of one pathway have similar effects, so each group predicts the others."""

from collections.abc import Iterator

import numpy as np

from .._stats.shrinkage import Predictor
from .calibration import compress_z_scores

#: Sharing needs this many groups, and this many genes.
MIN_GROUPS, MIN_GENES = 4, 100
#: Each fold of the genes is predicted with coefficients that are fitted to the other folds.
N_FOLDS = 8
#: The ridge penalty, per gene.
PENALTY = 3.0
#: z-scores are compressed beyond this value, so that a knocked-out gene does not determine the coefficients.
Z_SCORE_LIMIT = 4.0


def _compress(z_scores: np.ndarray) -> np.ndarray:
    return compress_z_scores(np.ascontiguousarray(z_scores), Z_SCORE_LIMIT)


def compute_ridge_predictions(values: np.ndarray, others: np.ndarray, folds: np.ndarray) -> list[np.ndarray]:
    """Predict each row of `values` (groups by genes) from its other rows, and each row of `others` from all of them.

    The groups share the sampling noise of the reference, so the coefficients of a prediction sum to zero.

    Returns
    -------
    The two sets of predictions, and for each group the sum of its squared coefficients.
    """
    n_groups, n_genes = values.shape
    predictions, other_predictions, norms = np.empty_like(values), np.empty_like(others), np.zeros(n_groups)
    gram, products = (values @ values.T).astype(float) + PENALTY * n_genes * np.eye(n_groups), others @ values.T
    for fold in range(N_FOLDS):
        held_out = values[:, is_held_out := folds == fold]
        precision = np.linalg.inv(gram - held_out @ held_out.T)
        total = precision.sum(0)
        constrained = precision - np.outer(total, total) / total.sum()
        coefficients = np.eye(n_groups) - precision / np.diag(precision)[:, None]
        direction = total - precision * (total / np.diag(precision))[:, None]
        coefficients -= direction * (coefficients.sum(1) / direction.sum(1))[:, None]
        predictions[:, is_held_out] = coefficients.astype(np.float32) @ held_out
        other_predictions[:, is_held_out] = (products - others[:, is_held_out] @ held_out.T) @ constrained @ held_out
        norms += (coefficients**2).sum(1) / N_FOLDS
    return [predictions, other_predictions, norms]


def predict_from_other_groups(
    z_scores: np.ndarray, null_z_scores: np.ndarray, mean: np.ndarray
) -> Iterator[Predictor | None]:
    """Yield what the other groups predict for each row of `z_scores`, or None if that is no more than for noise.

    Sampling noise follows the same co-expression in every group, so the groups partly predict each other's noise. The
    random contrasts `null_z_scores` measure how much.
    """
    values, noise = _compress(z_scores), _compress(null_z_scores)
    folds = np.argsort(np.argsort(mean, kind="stable")) % N_FOLDS
    predictions, predicted_noise, norms = compute_ridge_predictions(values, noise, folds)
    explained_noise, noise_variance = (predicted_noise * noise).mean(1), (predicted_noise**2).mean(0)
    covariance = noise_variance * max(explained_noise.mean(), 0) / max(noise_variance.mean(), 1e-12)
    for row, prediction, norm in zip(values, predictions, norms, strict=True):
        variance = norm + noise_variance
        is_informative = (prediction * row).mean() > explained_noise.max()
        yield (
            Predictor(prediction, variance, np.minimum(covariance, 0.9 * np.sqrt(variance))) if is_informative else None
        )


def combine_predictors(
    z_score: np.ndarray, programs: Predictor | None, groups: Predictor | None, genes: np.ndarray
) -> Predictor | None:
    """Weight the predictors by regressing `z_score` on both. That of the other `groups` is first cut to `genes`."""
    if groups is None:
        return programs
    groups = Predictor(*(values.take(genes) for values in vars(groups).values()))
    if programs is None:
        return groups
    features = np.array([programs.value, groups.value])
    first, second = np.maximum(np.linalg.solve(features @ features.T + np.eye(2), features @ _compress(z_score)), 0)
    covariance = first * programs.covariance + second * groups.covariance
    variance = first**2 * programs.variance + second**2 * groups.variance
    variance += 2 * first * second * programs.covariance * groups.covariance  # both follow the estimate's own noise
    return Predictor(first * programs.value + second * groups.value, variance, covariance)
