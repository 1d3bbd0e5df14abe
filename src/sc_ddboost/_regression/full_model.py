"""The default model: correlated regulators, a dispersion for each gene, and covariates.

With ``z`` a cell's 1 and covariates, the regulators' log rates are ``u ~ N(B_u z, Sigma)`` and the target's is
``N(B_v z + beta . (u - B_u z), tau2)``. ``theta`` holds ``beta``, the log variances (the diagonal of ``Sigma``, then
``tau2``), the correlations, and ``B`` row by row. Row j of the correlations' Cholesky factor is j free numbers and a 1,
scaled to unit length. The confounders are further entries of ``z``. An error of the log size factor, with a known
variance, is added to all log rates of a cell.
"""

import numpy as np

from .._core.executor import Executor
from .._core.numerics import dot, kernel
from .laplace import differentiate
from .model import RegressionData, convert_for_kernels
from .propagation import initialize_sites, run_expectation_propagation

PRIOR_NAMES = ("beta_sd", "beta0_sd")
#: The prior of each log latent variance, which covers the dispersions of real genes.
LOG_VARIANCE_MEAN, LOG_VARIANCE_SD = float(np.log(0.25)), 1.0
#: The prior sd of a regulator's mean log rate: nearly flat.
INTERCEPT_SD = 10.0
#: The shape of the LKJ prior on the correlations, worth ten cells in which the regulators are independent. A smaller
#: value favours nearly singular matrices and loses power; a larger one shrinks true correlations: false positives.
LKJ_SHAPE = 6.0
#: The mode lies nearer to independence than the bulk of the posterior does, so that a Gaussian at the mode is too
#: narrow in `beta`. Approximating under a weaker prior compensates for most of that.
LAPLACE_LKJ_SHAPE = 3.0

_MAX_VARIANCE = 300.0  # the upper bound for reporting `alpha`, whose square would overflow
# Above this (20 prior sds), rounding error dominates the density, and a chain could get stuck.
_MAX_PRECISION = 1e10
_STEP = 1e-3  # of finite differences
_MODE_TOLERANCE = 1e-11  # per cell: an error of the gradient that does not move the mode
_FINE_TOLERANCE = 1e-16  # per cell: small beside the gradient's change over `_STEP`, even for a gene with few counts
_SAMPLING_TOLERANCE = 0.05  # for all cells: an error of the log density that no posterior summary shows


@kernel
def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply matrices without BLAS, whose threads would compete with those of the sampler."""
    out = np.zeros((len(left), right.shape[1]))
    for a in range(len(left)):
        for k in range(len(right)):
            factor = left[a, k]
            for b in range(right.shape[1]):
                out[a, b] += factor * right[k, b]
    return out


@kernel
def _compute_latent_distribution(
    theta: np.ndarray, n_genes: int, log_size_factors: np.ndarray, design: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the log rates' means, the correlation factor, and a triangular root of the precision and its transpose."""
    m = n_genes - 1
    mean = _multiply_matrices(theta[len(theta) - n_genes * len(design) :].reshape(n_genes, len(design)), design)
    for j in range(n_genes):
        for i in range(len(log_size_factors)):
            mean[j, i] += log_size_factors[i]
    factor, root, transpose = np.zeros((m, m)), np.zeros((n_genes, n_genes)), np.empty((n_genes, n_genes))
    for j in range(m):
        free = theta[m + n_genes + j * (j - 1) // 2 :][:j]
        factor[j, j] = 1 / np.sqrt(1 + dot(free, free))
        root[j, j] = np.exp(-theta[m + j] / 2) / factor[j, j]
        for k in range(j):
            factor[j, k] = free[k] * factor[j, j]
            for b in range(k + 1):
                root[j, b] -= free[k] * root[k, b]
    root[m, m] = np.exp(-theta[2 * m] / 2)
    for j in range(m):
        root[m, j] = -theta[j] * root[m, m]
    for a in range(n_genes):
        for b in range(n_genes):
            transpose[a, b] = root[b, a]
    return mean, factor, root, transpose


@kernel
def _integrate_log_rates(
    counts: np.ndarray,
    mean: np.ndarray,
    precision: np.ndarray,
    size_factor_variance: float,
    sites: np.ndarray,
    tolerance: float,
) -> tuple[float, np.ndarray, np.ndarray]:
    """Integrate out the log rates and the error of the size factors.

    Returns the log-likelihood and the scatter as `run_expectation_propagation` does, for the log rates without that
    error, and the gradient by `mean`.
    """
    n_genes, n = counts.shape
    ones, row_sums = np.ones(n_genes), np.empty(n_genes)
    for a in range(n_genes):
        row_sums[a] = dot(precision[a], ones)
    determinant_ratio = 1 + size_factor_variance * dot(row_sums, ones)
    # Given a cell's log rates `t`, the error has this variance, and the mean `error_variance * row_sums . (t - mean)`.
    error_variance = size_factor_variance / determinant_ratio
    marginal_precision = np.empty((n_genes, n_genes))
    for a in range(n_genes):
        for b in range(n_genes):
            marginal_precision[a, b] = precision[a, b] - error_variance * row_sums[a] * row_sums[b]
    value, scatter, shift = run_expectation_propagation(counts, mean, marginal_precision, sites, tolerance)

    cross_scatter = np.empty(n_genes)
    for a in range(n_genes):
        cross_scatter[a] = error_variance * dot(scatter[a], row_sums)
    error_scatter = error_variance * (n + dot(cross_scatter, row_sums))
    for a in range(n_genes):
        for b in range(n_genes):
            scatter[a, b] += error_scatter - cross_scatter[a] - cross_scatter[b]
    return value - n * np.log(determinant_ratio) / 2, scatter, _multiply_matrices(marginal_precision, shift)


@kernel
def compute_log_posterior(
    theta: np.ndarray,
    counts: np.ndarray,
    log_size_factors: np.ndarray,
    design: np.ndarray,
    size_factor_variance: float,
    priors: np.ndarray,
    sites: np.ndarray,
    tolerance: float,
) -> tuple[float, np.ndarray]:
    """Return the log density and its gradient, and update `sites` in place.

    `priors` holds those of `PRIOR_NAMES`, the prior sd for each row of `design`, and the LKJ shape.
    """
    n_genes, n = counts.shape
    m, n_columns = n_genes - 1, len(design)
    b_offset = len(theta) - n_genes * n_columns
    mean, factor, root, transpose = _compute_latent_distribution(theta, n_genes, log_size_factors, design)
    precision = _multiply_matrices(transpose, root)
    gradient = np.zeros(len(theta))
    for j in range(n_genes):
        if not precision[j, j] < _MAX_PRECISION:
            return -np.inf, gradient
    value, scatter, mean_gradient = _integrate_log_rates(
        counts, mean, precision, size_factor_variance, sites, tolerance
    )

    weighted = _multiply_matrices(root, scatter)
    excess = _multiply_matrices(weighted, transpose)  # of the whitened scatter over its expectation
    for j in range(n_genes):
        excess[j, j] -= n
        deviation = (theta[m + j] - LOG_VARIANCE_MEAN) / LOG_VARIANCE_SD
        value += n * np.log(root[j, j]) - deviation**2 / 2
        gradient[m + j] = -deviation / LOG_VARIANCE_SD
    gradient[2 * m] += excess[m, m] / 2
    # The gradient by the Cholesky factor of Sigma.
    factor_gradient = _multiply_matrices(transpose[:m, :m].copy(), excess[:m, :m].copy())
    lkj_power = m + 2 * priors[-1] - 1  # of the diagonal, with the Jacobian of the free numbers
    for j in range(m):
        value += lkj_power * np.log(factor[j, j]) - (theta[j] / priors[0]) ** 2 / 2
        gradient[j] = weighted[m, j] * root[m, m] - theta[j] / priors[0] ** 2
        sd = np.exp(theta[m + j] / 2)
        radial_gradient = sd * dot(factor_gradient[j], factor[j])
        gradient[m + j] += radial_gradient / 2
        for k in range(j):
            free_gradient = factor[j, j] * (sd * factor_gradient[j, k] - (radial_gradient + lkj_power) * factor[j, k])
            gradient[m + n_genes + j * (j - 1) // 2 + k] = free_gradient

    for j in range(n_genes):
        for k in range(n_columns):
            index = b_offset + j * n_columns + k
            gradient[index] = dot(mean_gradient[j], design[k])
            if j < m or k > 0:  # the target's intercept has its prior through beta0
                value -= (theta[index] / priors[2 + k]) ** 2 / 2
                gradient[index] -= theta[index] / priors[2 + k] ** 2
    beta0 = theta[b_offset + m * n_columns]
    for j in range(m):
        beta0 -= theta[j] * theta[b_offset + j * n_columns]
    beta0_gradient = -beta0 / priors[1] ** 2
    gradient[b_offset + m * n_columns] += beta0_gradient
    for j in range(m):
        gradient[j] -= beta0_gradient * theta[b_offset + j * n_columns]
        gradient[b_offset + j * n_columns] -= beta0_gradient * theta[j]
    return value + beta0 * beta0_gradient / 2, gradient


class FullPosterior:
    """The posterior of the default model. See `Posterior` for the methods. `cells` selects the likelihood's terms."""

    def __init__(self, data: RegressionData, cells: np.ndarray | slice = slice(None)) -> None:
        self.data = data
        m = data.n_regulators
        self.beta, self._log_variance = slice(m), slice(m, 2 * m + 1)
        self._correlations = slice(2 * m + 1, 2 * m + 1 + m * (m - 1) // 2)
        covariates, confounders = data.covariate_basis, data.confounder_basis
        self._covariates = slice(1, 1 + len(covariates.columns))
        self._confounders = slice(self._covariates.stop, None)
        log_size_factors = data.log_size_factors[cells]
        self._design = np.vstack(
            [np.ones_like(log_size_factors), covariates.columns[:, cells], confounders.columns[:, cells]]
        )
        counts, log_size_factors, design = convert_for_kernels(data.counts[:, cells], log_size_factors, self._design)
        self._arguments = counts, log_size_factors, design, float(data.size_factor_variance)
        user_priors = [data.priors[name] for name in PRIOR_NAMES]
        self._priors = np.r_[user_priors, INTERCEPT_SD, covariates.prior_sd, confounders.prior_sd]
        self._laplace_priors = np.append(self._priors, LAPLACE_LKJ_SHAPE)
        self._sampling_priors = np.append(self._priors, LKJ_SHAPE)
        self._sites = initialize_sites(counts)

    def guess_mode(self) -> tuple[np.ndarray, np.ndarray]:
        log_mean, variance = self.data.estimate_moments()
        m, (n_columns, n) = self.data.n_regulators, self._design.shape
        total_variance = variance + np.exp(-log_mean)
        reliability = variance / total_variance
        coefficients = np.column_stack([log_mean - variance / 2, np.zeros((m + 1, n_columns - 1))])
        pairs = np.outer(reliability, reliability)[np.tril_indices(m, -1)]
        theta = np.r_[np.zeros(m), np.log(variance), np.zeros(len(pairs)), coefficients.ravel()]
        information = np.r_[
            n * (reliability * variance)[:m] / total_variance[m] + self._priors[0] ** -2,
            n * reliability**2 / 2 + LOG_VARIANCE_SD**-2,
            n * pairs + m + 2 * LAPLACE_LKJ_SHAPE,
            np.add.outer(n / total_variance, self._priors[2:] ** -2).ravel(),
        ]
        return theta, 1 / np.sqrt(information)

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        return compute_log_posterior(theta, *self._arguments, self._laplace_priors, self._sites, _MODE_TOLERANCE)

    def compute_hessian(self, theta: np.ndarray, executor: Executor) -> np.ndarray:
        compute_log_posterior(theta, *self._arguments, self._laplace_priors, self._sites, _FINE_TOLERANCE)
        b_offset = self._correlations.stop
        hessian = np.empty((len(theta), len(theta)))
        hessian[:b_offset] = differentiate(
            lambda point: compute_log_posterior(
                point, *self._arguments, self._laplace_priors, self._sites.copy(), _FINE_TOLERANCE
            )[1],
            theta,
            range(b_offset),
            _STEP,
            executor,
        )
        hessian[b_offset:, :b_offset] = hessian[:b_offset, b_offset:].T
        hessian[b_offset:, b_offset:] = self._compute_coefficient_hessian(theta, executor)
        return hessian

    def _compute_coefficient_hessian(self, theta: np.ndarray, executor: Executor) -> np.ndarray:
        """Return the block of ``B``. Cells are independent, so one difference per gene serves all covariates."""
        counts, log_size_factors, design, size_factor_variance = self._arguments
        n_genes, n_columns = len(counts), len(design)
        mean, _, root, transpose = _compute_latent_distribution(theta, n_genes, log_size_factors, design)
        precision = transpose @ root

        def compute_mean_gradient(offsets: np.ndarray) -> np.ndarray:
            shifted_mean = mean + offsets[:, None]
            sites = self._sites.copy()
            return _integrate_log_rates(counts, shifted_mean, precision, size_factor_variance, sites, _FINE_TOLERANCE)[
                2
            ]

        curvatures = differentiate(compute_mean_gradient, np.zeros(n_genes), range(n_genes), _STEP, executor)
        block = np.block([[(design * cells) @ design.T for cells in row] for row in curvatures])
        prior_precision = np.tile(self._priors[2:] ** -2, n_genes)
        prior_precision[-n_columns] = 0
        to_beta0 = np.kron(np.r_[-theta[self.beta], 1], np.eye(n_columns)[0])
        return block - np.diag(prior_precision) - np.outer(to_beta0, to_beta0) / self._priors[1] ** 2

    def compute_sampling_density(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        # Every call starts from the sites at the mode, so that the density is a function of `theta` alone.
        tolerance = _SAMPLING_TOLERANCE / self._design.shape[1]
        return compute_log_posterior(theta, *self._arguments, self._sampling_priors, self._sites.copy(), tolerance)

    def extract_variables(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        m, draws = self.data.n_regulators, theta.shape[:-1]
        beta, variance = theta[..., self.beta], np.exp(theta[..., self._log_variance])
        coefficients = self._get_coefficients(theta)
        intercept = coefficients[..., 0]
        effect = coefficients[..., self._covariates] @ self.data.covariate_basis.to_effects
        rows, columns = np.tril_indices(m, -1)
        factor = np.tile(np.eye(m), (*draws, 1, 1))
        factor[..., rows, columns] = theta[..., self._correlations]
        factor /= np.linalg.norm(factor, axis=-1, keepdims=True)
        residual_variance = np.cumsum(factor[..., ::-1] ** 2, axis=-1)[..., ::-1]  # given the earlier regulators
        return {
            "beta0": intercept[..., m] - (beta * intercept[..., :m]).sum(-1),
            "beta": beta,
            "log_mu": intercept[..., :m] + variance[..., :m] / 2,
            "alpha": np.expm1(np.minimum(variance, _MAX_VARIANCE)),
            "correlation": (factor @ factor.swapaxes(-1, -2))[..., rows, columns],
            "partial_correlation": factor[..., rows, columns] / np.sqrt(residual_variance[..., rows, columns]),
            "effect": effect,
            "direct_effect": effect[..., m, :] - (beta[..., None] * effect[..., :m, :]).sum(-2),
            "confounder_effect": coefficients[..., self._confounders] @ self.data.confounder_basis.to_effects,
        }

    def compute_bias_root(self, theta: np.ndarray) -> np.ndarray:
        """Return a root of the covariance of the bias in `beta`, per unit of background correlation.

        A confounder that gives each uncorrelated combination of the regulators that latent correlation with the
        target's residual biases `beta` as much as sampling does in ``correlation ** -2`` noise-free cells.
        """
        counts, log_size_factors, design, _ = self._arguments
        root = _compute_latent_distribution(theta, len(counts), log_size_factors, design)[2]
        return root[:-1, :-1] / root[-1, -1]

    def add_confounder_effects(self, theta: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """Return `theta` for cells in which the confounder basis has these `slopes` on the covariate basis."""
        theta = theta.copy()
        coefficients = self._get_coefficients(theta)
        coefficients[..., self._covariates] += coefficients[..., self._confounders] @ slopes
        return theta

    def _get_coefficients(self, theta: np.ndarray) -> np.ndarray:
        """Return ``B`` as a view of `theta`."""
        shape = (*theta.shape[:-1], self.data.n_regulators + 1, -1)
        return theta[..., self._correlations.stop :].reshape(shape, copy=False)
