"""The variation of a fit between biological replicates, by the delete-one jackknife over samples."""

import numpy as np

from .._core.executor import Executor
from .full_model import FullPosterior
from .laplace import Gaussian

#: The jackknife's t distribution needs two degrees of freedom to have a mean.
MIN_SAMPLES = 3
#: Relative to the curvature with all samples. It only keeps the Newton step finite along a flat direction.
_MIN_CURVATURE = 1e-6


def fit_without_each_sample(
    posterior: FullPosterior, gaussian: Gaussian, samples: np.ndarray, executor: Executor
) -> np.ndarray:
    """Return `theta` without each sample in turn (samples by parameters), by one Newton step from the mode.

    `samples` holds each cell's sample index. The log density is a sum over cells, so the cost is that of two Hessians.
    """

    def compute_derivatives(cell_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitened gradient and negative Hessian of the prior and the selected cells."""
        subset = FullPosterior(posterior.data, cell_mask)
        hessian = gaussian.root.T @ subset.compute_hessian(gaussian.mean, executor) @ gaussian.root
        return subset(gaussian.mean)[1] @ gaussian.root, -(hessian + hessian.T) / 2

    prior_gradient, prior_curvature = compute_derivatives(np.zeros(len(samples), bool))
    _, total_curvature = compute_derivatives(np.ones(len(samples), bool))
    estimates = []
    for sample in range(samples.max() + 1):
        is_deleted = samples == sample
        gradient, curvature = compute_derivatives(is_deleted)
        eigenvalues, directions = np.linalg.eigh(total_curvature - curvature + prior_curvature)
        step = (prior_gradient - gradient) @ directions / np.maximum(np.abs(eigenvalues), _MIN_CURVATURE)
        # In the remaining cells, the confounders are no longer orthogonal to the covariates.
        covariates = posterior.data.covariate_basis.columns[:, ~is_deleted].T
        confounders = posterior.data.confounder_basis.columns[:, ~is_deleted].T
        slopes = np.linalg.lstsq(covariates - covariates.mean(0), confounders, rcond=1e-6)[0]
        estimates.append(posterior.add_confounder_effects(gaussian.transform(directions @ step), slopes.T))
    return np.array(estimates)


def compute_standard_error(estimate: np.ndarray, leave_one_out: np.ndarray) -> np.ndarray:
    """Return the jackknife standard error of `estimate`. The first axis of `leave_one_out` is the deleted sample."""
    return np.sqrt((len(leave_one_out) - 1) * ((leave_one_out - estimate) ** 2).mean(0))
