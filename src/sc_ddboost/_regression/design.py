"""Covariates in a basis that is orthogonal, with a prior that is invariant to the reference level."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from .._stats.covariates import COLLINEARITY_TOLERANCE, standardize_covariates

#: Prior sd of the log expression of a level, or of the change per sd of a continuous covariate. It allows
#: hundredfold differences, and keeps the effect finite where a gene is unexpressed in one level.
EFFECT_SD = 2.0


@dataclass(frozen=True)
class CovariateBasis:
    """Centred, uncorrelated columns of unit variance, whose coefficients are independent in the prior."""

    #: Columns by cells.
    columns: np.ndarray
    prior_sd: np.ndarray
    #: ``coefficients @ to_effects`` are the effects of the covariates in their original units.
    to_effects: np.ndarray


def build_covariate_basis(covariates: np.ndarray, keys: np.ndarray) -> CovariateBasis:
    """Change the basis of cells-by-columns `covariates`. Columns with one key are the indicators of one factor."""
    standardized = standardize_covariates(covariates, keys)
    indices = standardized.column_indices
    centred = standardized.values - standardized.values.mean(0)
    gram = centred.T @ centred / len(centred)
    # Differences from a reference level share that level's own deviation.
    same_factor = np.equal.outer(keys[indices], keys[indices]) & standardized.is_indicator
    root = linalg.cholesky(np.eye(len(indices)) + same_factor, lower=True) * EFFECT_SD
    variances, directions = np.linalg.eigh(root.T @ gram @ root)
    basis = root @ directions / np.sqrt(variances)
    to_effects = np.zeros((len(indices), len(keys)))
    to_effects[:, indices] = basis.T / standardized.scale
    return CovariateBasis(np.ascontiguousarray((centred @ basis).T), np.sqrt(variances), to_effects)


def residualize_columns(columns: np.ndarray, basis: CovariateBasis) -> np.ndarray:
    """Return the residuals of cells-by-columns `columns`, regressed on an intercept and `basis`."""
    centred = columns - columns.mean(0)
    return centred - basis.columns.T @ (basis.columns @ centred) / len(centred)


def build_confounder_basis(residuals: np.ndarray) -> CovariateBasis:
    """Change the basis of centred, possibly collinear columns whose effects have independent priors."""
    variances, directions = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    is_retained = variances > COLLINEARITY_TOLERANCE
    sd = np.sqrt(variances[is_retained])
    basis = directions[:, is_retained] / sd
    return CovariateBasis(np.ascontiguousarray((residuals @ basis).T), EFFECT_SD * sd, basis.T)
