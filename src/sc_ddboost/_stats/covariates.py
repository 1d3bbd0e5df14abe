"""Standardization of covariates, with one rule for constant and collinear columns in every model."""

from dataclasses import dataclass

import numpy as np

#: A column is redundant if the other columns leave less than this fraction of its variance unexplained.
COLLINEARITY_TOLERANCE = 1e-8


@dataclass(frozen=True)
class StandardizedCovariates:
    """Columns that, with an intercept, have full rank and span the original covariates."""

    #: Observations by retained columns. A two-valued column is 0 or 1; any other has mean 0 and standard deviation 1.
    values: np.ndarray
    #: The index of each retained column in the original matrix, in increasing order.
    column_indices: np.ndarray
    #: The divisor of each retained column.
    scale: np.ndarray
    is_indicator: np.ndarray


def standardize_covariates(covariates: np.ndarray, keys: np.ndarray | None = None) -> StandardizedCovariates:
    """Scale the columns of an observations-by-columns matrix, and drop the constant and the redundant ones.

    `keys` names the variable that each column encodes. Variables with more columns take precedence, so a factor that
    is nested in another (donors in batches) is retained whole. Otherwise earlier columns take precedence.
    """
    minimum = covariates.min(0)
    maximum = covariates.max(0)
    candidates = np.flatnonzero(maximum > minimum)
    if keys is not None:
        column_counts = np.equal.outer(keys[candidates], keys[candidates]).sum(1)
        candidates = candidates[np.argsort(-column_counts, kind="stable")]
    indices = np.sort(candidates[_select_independent_columns(covariates[:, candidates])])
    values, minimum, maximum = covariates[:, indices], minimum[indices], maximum[indices]
    is_indicator = np.all((values == minimum) | (values == maximum), axis=0)
    scale = np.where(is_indicator, maximum - minimum, values.std(0))
    offset = np.where(is_indicator, minimum, values.mean(0))
    return StandardizedCovariates((values - offset) / scale, indices, scale, is_indicator)


def _select_independent_columns(columns: np.ndarray) -> np.ndarray:
    """Return a mask of the non-constant `columns` that are not affine combinations of earlier ones."""
    centered = columns - columns.mean(0)
    residual_covariance = centered.T @ centered
    variance = residual_covariance.diagonal().copy()
    is_independent = np.zeros(len(variance), bool)
    for index in range(len(variance)):
        pivot = residual_covariance[index]
        if pivot[index] > COLLINEARITY_TOLERANCE * variance[index]:
            is_independent[index] = True
            residual_covariance = residual_covariance - np.outer(pivot, pivot / pivot[index])
    return is_independent
