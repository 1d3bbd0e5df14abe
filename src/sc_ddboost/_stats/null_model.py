"""The null model: a Poisson-lognormal regression of each gene on the covariates alone."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .._core.executor import Executor
from .score_residuals import LOG_VARIANCE_RANGE, ScoreResiduals, compute_score_residuals

#: The latent variance has the full model's prior, log s ~ N(log 0.25, 1).
PRIOR_LOG_VARIANCE = float(np.log(0.25))
#: Newton's method stops once a step would gain less log-likelihood than this.
TOLERANCE = 0.005
MAX_STEPS = 40
#: The maximum step in a cell's log mean, and in a gene's log variance.
MAX_MEAN_STEP, MAX_VARIANCE_STEP = 3.0, 1.0
#: The relative damping of the Hessian's diagonal. It exceeds float32 rounding, so covariates may be collinear.
DAMPING = 1e-5
#: The number of entries of a dense tile of genes by cells. A few tiles fit in the CPU cache.
TILE_ENTRIES = 2**19


@dataclass(frozen=True)
class NullModel:
    """Each gene's posterior mode, given the covariates and no other gene."""

    #: Genes by columns of the design.
    coefficients: np.ndarray
    log_variance: np.ndarray
    #: The posterior variance of `log_variance`.
    log_variance_variance: np.ndarray

    def __getitem__(self, genes: slice | np.ndarray) -> NullModel:
        return NullModel(self.coefficients[genes], self.log_variance[genes], self.log_variance_variance[genes])

    def compute_residuals(self, counts: np.ndarray, design: np.ndarray, log_size_factors: np.ndarray) -> ScoreResiduals:
        """Return the score residuals of dense `counts`, genes by cells."""
        log_mean = self.coefficients.astype(np.float32) @ design.T
        log_mean += log_size_factors
        return compute_score_residuals(counts, log_mean, self.log_variance)


def fit_null_model(
    counts: sparse.csr_array, genes: np.ndarray, design: np.ndarray, log_size_factors: np.ndarray, executor: Executor
) -> NullModel:
    """Find the posterior mode of `genes`, from counts that are genes by cells. The design's first column is ones."""
    solver = _NewtonSolver(design, log_size_factors)
    batch_size = max(TILE_ENTRIES // max(len(design), design.shape[1] ** 2), 16)
    parts = executor.local.map(
        lambda start: solver.fit(counts[genes[start : start + batch_size]].toarray()),
        range(0, len(genes), batch_size),
        "genes",
    )
    fields = zip(*((part.coefficients, part.log_variance, part.log_variance_variance) for part in parts), strict=True)
    return NullModel(*map(np.concatenate, fields))


class _NewtonSolver:
    """Newton's method for many genes that share a design."""

    def __init__(self, design: np.ndarray, log_size_factors: np.ndarray) -> None:
        self.design, self.log_size_factors = design, log_size_factors
        # A unit prior on the variance of the fitted log means keeps a gene with no counts in a group finite,
        # and does not depend on how the covariates are coded.
        self.penalty = np.atleast_2d(np.cov(design.T, bias=True))
        is_nonzero = (design != 0).astype(np.float32)
        self.pairs = np.nonzero(np.triu(is_nonzero.T @ is_nonzero))  # most pairs of indicators share no cell
        self.products = design[:, self.pairs[0]] * design[:, self.pairs[1]]

    def fit(self, counts: np.ndarray) -> NullModel:
        n_genes = len(counts)
        fit = NullModel(
            np.zeros((n_genes, self.design.shape[1])), np.full(n_genes, PRIOR_LOG_VARIANCE), np.ones(n_genes)
        )
        rate = np.maximum(counts.sum(1, dtype=float), 0.01) / np.exp(self.log_size_factors, dtype=float).sum()
        fit.coefficients[:, 0] = np.log(rate) - np.exp(PRIOR_LOG_VARIANCE) / 2
        max_step, previous_step = np.full(n_genes, MAX_VARIANCE_STEP), np.zeros(n_genes)
        active = np.arange(n_genes)
        for _ in range(MAX_STEPS):
            current = fit[active]
            mean_step, mean_derivative, variance_step, precision, gain = self._compute_newton_step(
                current, counts[active]
            )
            max_step[active] *= np.where(variance_step * previous_step[active] < -0.5 * max_step[active] ** 2, 0.5, 1)
            variance_step = np.clip(variance_step, -max_step[active], max_step[active])
            variance_step = np.clip(current.log_variance + variance_step, *LOG_VARIANCE_RANGE) - current.log_variance
            mean_step -= mean_derivative * variance_step[:, None]
            log_mean_steps = mean_step.astype(np.float32) @ self.design.T
            scale = MAX_MEAN_STEP / np.maximum(np.maximum(log_mean_steps.max(1), -log_mean_steps.min(1)), MAX_MEAN_STEP)
            fit.coefficients[active] += scale[:, None] * mean_step
            fit.log_variance[active] += scale * variance_step
            fit.log_variance_variance[active], previous_step[active] = 1 / precision, variance_step
            active = active[gain + precision * variance_step**2 / 2 > TOLERANCE]
            if not len(active):
                break
        return fit

    def _compute_newton_step(self, fit: NullModel, counts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Solve for the coefficients' step and its derivative in the log variance, then for the log variance's step."""
        residuals = fit.compute_residuals(counts, self.design, self.log_size_factors)
        gradient = residuals.score @ self.design - fit.coefficients @ self.penalty
        coupling = residuals.coupling @ self.design
        hessian = np.zeros((len(counts), *self.penalty.shape))
        rows, columns = self.pairs
        hessian[:, rows, columns] = hessian[:, columns, rows] = residuals.information @ self.products
        hessian += self.penalty
        diagonal = np.einsum("gii->gi", hessian)
        diagonal += DAMPING * (diagonal + 1)
        step, mean_derivative = np.moveaxis(np.linalg.solve(hessian, np.stack([gradient, coupling], axis=-1)), -1, 0)
        slope, curvature = residuals.variance_sums.T
        slope = slope - (coupling * step).sum(1) + PRIOR_LOG_VARIANCE - fit.log_variance
        precision = 1 + np.maximum(curvature - (coupling * mean_derivative).sum(1), 0)
        return step, mean_derivative, slope / precision, precision, (gradient * step).sum(1) / 2
