"""Programs that the targets share and that no combination of the regulators explains.

Among few regulators, such a program shows in their own correlations too weakly to be a factor, and passes for dense
edges. The targets' covariance with each other identifies it.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg

from .factor_model import MAX_FACTORS, FactorModel, add_factors, compute_noise_edge
from .moments import ResidualMoments

#: A program is hidden if the regulators' latent expression explains less than this fraction of its variance. Weakly
#: expressed regulators that drive a program can appear to explain only half of it.
MAX_EXPLAINED_FRACTION = 0.25


def fit_program_loadings(covariance: np.ndarray, n_cells: int) -> np.ndarray:
    """Return the genes' correlations with the principal components of `covariance` that exceed the noise edge."""
    if not len(covariance):
        return np.zeros((0, 0))
    sd = np.sqrt(np.maximum(np.diag(covariance), 1e-12), dtype=float)
    noise_edge = compute_noise_edge(len(covariance) / n_cells)
    values, vectors = linalg.eigh(covariance / np.outer(sd, sd), subset_by_value=(noise_edge, np.inf))
    return vectors * np.sqrt(values - 1)


def add_hidden_programs(regulators: FactorModel, targets: ResidualMoments, loadings: np.ndarray) -> FactorModel:
    """Add a factor for each hidden program among the `loadings` of `targets`, with the variance of its effects."""
    if not loadings.size:
        return regulators
    correlation = targets.compute_correlation(regulators.moments)
    regulator_loadings = np.linalg.lstsq(loadings, correlation)[0]
    latent_covariance = np.linalg.inv(regulators.precision.astype(float)) - np.diag(1 - regulators.moments.reliability)
    explained, directions = np.linalg.eigh(
        regulator_loadings @ np.linalg.solve(latent_covariance, regulator_loadings.T)
    )
    hidden = loadings @ directions[:, explained < MAX_EXPLAINED_FRACTION][:, :MAX_FACTORS]
    # Edges are sparse and unrelated to a program's loadings, so they hardly affect this projection.
    root = linalg.orth(hidden).T @ correlation / np.sqrt(targets.reliability.sum())
    return replace(add_factors(regulators, np.linalg.qr(root.T)[0].T @ regulators.precision), hidden_root=root)
