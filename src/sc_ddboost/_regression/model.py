"""The data of a regression, and the interface of a model's posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from .._core.executor import Executor
from .design import CovariateBasis, build_confounder_basis, build_covariate_basis, residualize_columns

#: The dimensions of each variable, after chain and draw. `gene` is the regulators and then the target.
DIMS: dict[str, dict[str, list[str]]] = {
    "paper": {"beta0": [], "beta": ["regulator"], "log_mu": ["regulator"], "alpha": []},
    "full": {
        "beta0": [],
        "beta": ["regulator"],
        "log_mu": ["regulator"],
        "alpha": ["gene"],
        "correlation": ["pair"],
        "partial_correlation": ["pair"],
        "effect": ["gene", "covariate"],
        "direct_effect": ["covariate"],
        "confounder_effect": ["gene", "confounder"],
    },
}


def build_coordinates(target: str, regulators: Sequence[str], covariates: Sequence[str]) -> dict[str, list[str]]:
    """Label the dimensions of `DIMS`."""
    pairs = [f"{regulators[k]} ~ {regulators[j]}" for j in range(len(regulators)) for k in range(j)]
    return {"regulator": [*regulators], "gene": [*regulators, target], "pair": pairs, "covariate": [*covariates]}


def convert_for_kernels(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """Copy arrays as writable, C-ordered float64, so that Numba compiles each kernel for one signature only."""
    return tuple(np.array(array, dtype=np.float64, order="C") for array in arrays)


@dataclass(frozen=True)
class RegressionData:
    """One target, its candidate regulators, and the priors."""

    #: Genes by cells, with the target last.
    counts: np.ndarray
    log_size_factors: np.ndarray
    #: Cells by columns, and for each column the variable that it encodes.
    covariates: np.ndarray
    covariate_keys: np.ndarray
    priors: Mapping[str, float]
    #: Cells by columns that are adjusted for and not reported.
    confounders: np.ndarray
    #: The variance of an error in `log_size_factors`, which all genes of a cell share.
    size_factor_variance: float = 0.0

    @property
    def n_regulators(self) -> int:
        """The number of genes, excluding the target."""
        return len(self.counts) - 1

    @cached_property
    def covariate_basis(self) -> CovariateBasis:
        """The covariates in the basis that is fitted."""
        return build_covariate_basis(self.covariates, self.covariate_keys)

    @cached_property
    def confounder_residuals(self) -> np.ndarray:
        """The confounders given the covariates. The covariates' effects then include what acts through confounders."""
        return residualize_columns(self.confounders, self.covariate_basis)

    @cached_property
    def confounder_basis(self) -> CovariateBasis:
        """`confounder_residuals` in the basis that is fitted."""
        return build_confounder_basis(self.confounder_residuals)

    def estimate_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return moment estimates of each gene's log mean and latent variance."""
        size_factors = np.exp(self.log_size_factors)
        mean = self.counts.sum(1) / size_factors.sum()
        moment_ratio = (self.counts * (self.counts - 1)).sum(1) / (size_factors @ size_factors * mean**2)
        return np.log(mean), np.log(np.maximum(moment_ratio, 1.2))


class Posterior(Protocol):
    """A log posterior over an unconstrained vector `theta`, with the latent rates integrated out."""

    data: RegressionData
    #: The indices of `beta` in `theta`.
    beta: slice

    def guess_mode(self) -> tuple[np.ndarray, np.ndarray]:
        """Return an initial `theta`, and the approximate posterior sd of each entry."""

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density to approximate, up to a constant, and its gradient."""

    def compute_hessian(self, theta: np.ndarray, executor: Executor) -> np.ndarray:
        """Return the second derivatives of the log density."""

    def compute_sampling_density(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density to sample and its gradient. It is stateless, so that threads can share it."""

    def extract_variables(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        """Convert draws of `theta`, along the last axis, to the variables of `DIMS`."""
