"""The confounding that remains after adjustment, measured with highly expressed genes as negative controls.

Weak programs, and programs that act differently in each cell type, leave the target correlated with most genes. That
correlation does not decrease with the number of cells, so without this error any well-measured gene is significant.
"""

import numpy as np
from scipy import optimize, sparse

from .._core.executor import Executor
from .._stats.null_model import fit_null_model

#: The number of negative controls. Genes with fewer counts carry little information about a latent correlation.
N_CONTROL_GENES = 300


def estimate_background_correlation(
    target: np.ndarray, others: sparse.csr_array, design: np.ndarray, log_size_factors: np.ndarray, executor: Executor
) -> float:
    """Return the root mean square latent correlation of `target` with the `others`, beyond its sampling error.

    `others` is cells by genes, and `design` cells by columns that start with an intercept.
    """
    design, log_size_factors = design.astype(np.float32), log_size_factors.astype(np.float32)
    totals = others.sum(0)
    controls = np.argsort(-totals, kind="stable")[: min(N_CONTROL_GENES, np.count_nonzero(totals))]
    if not len(controls):
        return 0.0
    counts = np.vstack([target, others[:, controls].toarray().T], dtype=np.float32)
    model = fit_null_model(sparse.csr_array(counts), np.arange(len(counts)), design, log_size_factors, executor)
    score, information = model.compute_residuals(counts, design, log_size_factors)[:2]

    # To first order, the mean of a product of scores is the latent covariance times the product of their information.
    overlap = np.maximum(information[1:] @ information[0], 1e-12).astype(float)
    scale = overlap * np.exp((model.log_variance[1:] + model.log_variance[0]) / 2)
    correlations = score[1:] @ score[0] / scale
    sampling_variances = np.maximum(score[1:] ** 2 @ score[0] ** 2, overlap) / scale**2
    return _fit_excess_sd(correlations, sampling_variances)


def _fit_excess_sd(estimates: np.ndarray, sampling_variances: np.ndarray) -> float:
    """Return the maximum likelihood sd, at most 1, of zero-mean normal effects that are observed with error.

    It is 0 if that has the lower AIC, since few or weakly expressed controls give a large estimate by chance.
    """

    def compute_deviance(sd: float) -> float:
        variances = sampling_variances + sd**2
        return (np.log(variances) + estimates**2 / variances).sum()

    optimum = optimize.minimize_scalar(compute_deviance, bounds=(0, 1), method="bounded")
    return float(optimum.x) if optimum.fun + 2 < compute_deviance(0) else 0.0
