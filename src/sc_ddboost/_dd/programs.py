"""Co-expression programs: noise where they did not move between the conditions, and side information where they did.

A response moves cells along directions in which they already vary, and so does chance. Regressing the genes' z-scores
on their loadings measures that shift from all genes together.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import betaln, expit

from .._core.matrix import as_chunk
from .._core.numerics import divide_or_default, kernel
from .._stats.cells import Cells
from .._stats.design import build_membership
from .._stats.least_squares import compute_weighted_mean
from .._stats.pca import compute_leading_scores
from .._stats.shrinkage import Predictor
from .._stats.size_factors import select_highest_mean_genes
from .._subtypes.residuals import PearsonResiduals, compute_gene_moments
from .calibration import CENTRAL_RELATIVE_SD, compress_z_scores, estimate_bulk_variance
from .variance_components import ContrastFit

#: The programs among cells, and the most among samples.
N_PROGRAMS, MAX_SAMPLE_PROGRAMS = 12, 10
#: The programs are fitted to at most this many cells, and to the most expressed genes up to this many entries.
TRAINING_CELLS, TRAINING_ENTRIES = 2500, 4_000_000
#: The cells, and the genes, that each program needs.
CELLS_PER_PROGRAM, GENES_PER_PROGRAM = 4, 15
#: Standardized residuals are clipped here. A gene has half of its full weight at this mean count.
RESIDUAL_LIMIT, HALF_WEIGHT_MEAN = 4.0, 0.2
#: In the trend of the variance between samples, a smaller relative variance along the programs makes no difference.
MIN_PROGRAM_VARIANCE = 0.02
N_NULL_CONTRASTS = 24
#: z-scores are compressed beyond this value, so that a few genes do not determine the shift.
Z_SCORE_LIMIT = 6.0
#: The equally likely variances of a true shift, relative to that of a chance one.
SHIFT_VARIANCES = np.array([1.5, 3.0, 6.0, 15.0]) ** 2
#: A program predicts with half of its weight at this squared z-score of its shift.
HALF_WEIGHT_SHIFT = 2.0
#: The largest shift of a program, in standard deviations, that counts as chance.
MAX_CHANCE_SHIFT = 2.5
#: The prior log odds of a true shift, without and with replicates. Few samples hardly measure a chance one.
SHIFT_LOG_ODDS = (2.0, -3.0)
#: A chance shift seldom carries a gene past this z-score. The programs predict the signs of such genes with a Beta
#: distributed accuracy, which has these parameters under a chance shift and under a true one.
CLEAR_Z_SCORE, CHANCE_ACCURACY, TRUE_ACCURACY = 3.5, (24.0, 16.0), (18.0, 1.5)
#: At most this many of the clearest genes take part.
MAX_CLEAR_GENES = 150
#: Without replicates, the log odds of a shift per unit of excess variance in the bulk of the z-scores.
BULK_LOG_ODDS = 10.0
#: The bulk variance without any shift. It is below 1 because the variances are conservative.
NULL_BULK_VARIANCE = 0.9


def compute_shift_log_bayes_factor(
    statistic: np.ndarray | float, dimension: float, residual_df: float = np.inf
) -> np.ndarray:
    """Return the evidence for a true shift, from an F `statistic` on `dimension` and `residual_df` degrees of freedom.

    The prior is fixed. Genes that share a program share its chance shift, so they cannot estimate that prior.
    """
    scale, residual_df = np.append(1, 1 + SHIFT_VARIANCES), min(residual_df, 1e9)
    scaled = np.multiply.outer(dimension / residual_df / scale, statistic)
    log_density = (-dimension / 2 * np.log(scale) - (dimension + residual_df) / 2 * np.log1p(scaled).T).T
    maximum = log_density[1:].max(0)
    return np.log(np.exp(log_density[1:] - maximum).mean(0)) + maximum - log_density[0]


@dataclass(frozen=True)
class CellPrograms:
    """Principal components of the cells' residuals within samples."""

    #: Programs by genes: the relative change of the mean per standard deviation of the program's score.
    loadings: np.ndarray
    #: For each gene, the error variance of its loadings.
    loading_variance: np.ndarray
    #: For each program, the fraction of its eigenvalue that is not noise.
    reliability: np.ndarray

    @cached_property
    def variance_trend(self) -> np.ndarray:
        """A factor on each gene's variance between samples, whose cells differ in their scores on the programs."""
        trend = np.sqrt((self.loadings**2).sum(0) + MIN_PROGRAM_VARIANCE)
        return trend / np.median(trend)

    def select_genes(self, genes: np.ndarray) -> CellPrograms:
        """Keep the genes at some increasing indices."""
        if len(genes) == len(self.loading_variance):
            return self
        return CellPrograms(self.loadings.take(genes, 1), self.loading_variance.take(genes), self.reliability)


def _select_training_cells(cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of cells at evenly spaced ranks of size factor, and their order by size factor."""
    used = np.flatnonzero(cells.is_used)
    ranked = used[np.argsort(cells.size_factor[used].astype(np.float32), kind="stable")]
    selected = ranked[np.linspace(0, len(used) - 1, min(len(used), TRAINING_CELLS)).round().astype(int)]
    return np.bincount(selected, minlength=len(cells.size_factor)) > 0, np.argsort(np.argsort(selected))


def fit_cell_programs(cells: Cells, genes: np.ndarray) -> tuple[CellPrograms, np.ndarray]:
    """Fit the programs to a subsample of the cells, for the genes at the indices `genes`.

    Also return rows of z-scores of random contrasts among the cells, which have the covariance of sampling noise.
    """
    mask, order = _select_training_cells(cells)
    counts = cells.counts.select(mask)[order]
    size_factor, sample = cells.size_factor[mask][order], cells.design.sample[mask][order]
    if len(np.unique(sample)) > len(sample) // 2:  # too few cells to center each sample
        sample = np.zeros_like(sample)
    sample, root = np.unique(sample, return_inverse=True)[1], np.sqrt(size_factor)
    membership, n_cells = build_membership(sample), len(sample)
    degrees_of_freedom = n_cells - membership.shape[0]
    # An orthonormal basis of the samples' means, for residuals that are divided by the root of the size factor.
    basis = membership.multiply(root / np.sqrt(membership @ size_factor)[sample]).tocsr().astype(np.float32)

    total, _, scaled_squares = compute_gene_moments(as_chunk(counts), size_factor)
    mean = total / size_factor.sum()
    sd = np.sqrt(np.maximum(scaled_squares - mean * total, 0) / n_cells)
    clipped = PearsonResiduals(mean, divide_or_default(1.0, sd), RESIDUAL_LIMIT).build_sparse_term(counts, root)
    sum_squares = compute_gene_moments(as_chunk(clipped), size_factor)[1] - (basis @ clipped).power(2).sum(
        0, dtype=float
    )
    is_variable = (sum_squares > 1e-4 * n_cells) & (sd > 1e-6 * mean)
    inverse_norm = divide_or_default(1.0, np.sqrt(np.where(is_variable, sum_squares, 0)))

    n_programs = min(N_PROGRAMS, degrees_of_freedom // CELLS_PER_PROGRAM, len(genes) // GENES_PER_PROGRAM)
    weights = mean / (mean + HALF_WEIGHT_MEAN) * (inverse_norm > 0)
    training = np.flatnonzero(mean >= np.sort(mean)[-min(TRAINING_ENTRIES // n_cells, len(genes))])
    residuals = clipped[:, training].toarray()
    residuals -= basis.T @ (basis @ residuals)
    residuals *= (np.sqrt(weights) * inverse_norm)[training].astype(np.float32)
    scores, eigenvalues = compute_leading_scores(residuals, n_programs)
    noise = (weights[training].sum() - eigenvalues.sum()) / max(degrees_of_freedom - len(eigenvalues), 1)

    correlation = (clipped.T @ scores).T * inverse_norm
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (n_cells, N_NULL_CONTRASTS))
    null_z_scores = ((clipped.T @ (signs - basis.T @ (basis @ signs))).T * inverse_norm).astype(np.float32)
    relative_sd = divide_or_default(sd, mean)
    loading_variance = relative_sd**2 * np.maximum(1 - (correlation**2).sum(0), 0.05) / max(degrees_of_freedom, 1)
    loadings, reliability = np.ascontiguousarray(correlation * relative_sd), np.maximum(1 - noise / eigenvalues, 0)
    return CellPrograms(loadings, loading_variance, reliability).select_genes(genes), null_z_scores[:, genes]


@dataclass(frozen=True)
class ProgramAdjustment:
    """A contrast without the chance shift of the programs, and what the true shift predicts for each gene."""

    fit: ContrastFit
    #: The part of the estimate that was removed.
    chance_shift: np.ndarray
    #: On the scale of the z-scores.
    predictor: Predictor
    prob_shifted: float
    #: Whether the programs shifted and most genes changed a little.
    is_dense: bool


def _find_sample_programs(residuals: np.ndarray, degrees_of_freedom: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading left singular vectors of the residuals, and the factors that shrink them to the next one."""
    n_programs = min(int(degrees_of_freedom / 2), MAX_SAMPLE_PROGRAMS, residuals.shape[1] // GENES_PER_PROGRAM // 2)
    values, vectors = np.linalg.eigh(residuals @ residuals.T)
    values, vectors = np.maximum(values[::-1], 1e-300), vectors[:, ::-1]
    return vectors[:, :n_programs], np.sqrt(values[n_programs] / values[:n_programs])


def adjust_for_programs(
    fit: ContrastFit,
    residuals: np.ndarray,
    degrees_of_freedom: float,
    programs: CellPrograms,
    *,
    mean: np.ndarray,
    variance: np.ndarray,
    chance_variance: float,
    prob_shifted: float | None,
) -> ProgramAdjustment:
    """Split the contrast along the programs of the cells and, with replicates, those of the samples' `residuals`.

    Parameters
    ----------
    fit, residuals, degrees_of_freedom
        The contrast, and its rows of standardized residuals, of which there are none without replicates.
    programs
        The programs among cells.
    mean, variance
        Each gene's mean count, and the calibrated variance of its estimate.
    chance_variance
        The variance of a program's mean score under the contrast, from the sampling of cells.
    prob_shifted
        The probability of a true shift, if it is already known.
    """
    inverse_sd, gene_weights = 1 / np.sqrt(variance), mean / (mean + HALF_WEIGHT_MEAN)
    is_estimable, raw_z_score = inverse_sd > 0, fit.estimate * inverse_sd
    z_score = compress_z_scores(raw_z_score, Z_SCORE_LIMIT)
    rows = residuals * (np.sqrt(np.where(is_estimable, fit.variance, 0)) * inverse_sd) if len(residuals) else residuals
    # A change that all genes share is a matter of normalization, and no evidence of a program.
    loadings, common = programs.loadings * inverse_sd, np.array([inverse_sd, is_estimable])
    weighted = common * gene_weights
    loadings -= np.linalg.lstsq(weighted @ common.T, weighted @ loadings.T)[0].T @ common
    n_cell_programs = len(loadings)

    def build_projection(loadings: np.ndarray) -> np.ndarray:
        weighted = loadings * gene_weights
        return np.linalg.pinv(weighted @ loadings.T, 1e-9, hermitian=True) @ weighted

    projection = build_projection(loadings)
    row_shifts, shift = rows @ projection.T, projection @ z_score
    # Effects that follow no program are noise in this regression too.
    residual_variance = max(compute_weighted_mean((z_score - shift @ loadings) ** 2, gene_weights * is_estimable), 1)
    null_covariance = np.diag(chance_variance * programs.reliability**2) + residual_variance * (
        projection @ projection.T
    )
    bulk_variance, precise = estimate_bulk_variance(raw_z_score, variance)
    explained = (
        chance_variance * programs.reliability**2 * (loadings.take(precise, 1) ** 2).sum(1) / max(len(precise), 1)
    )
    # A chance shift of strong programs widens the bulk too. With replicates, the calibration has allowed for it.
    excess_variance = bulk_variance - max(
        1, NULL_BULK_VARIANCE + 2 * np.sqrt(2 * explained @ explained) * (not len(rows))
    )
    if prob_shifted is None:
        by_size = _compute_size_log_bayes_factor(shift, null_covariance, row_shifts, degrees_of_freedom)
        by_sign = _compute_sign_log_bayes_factor(raw_z_score, loadings, inverse_sd)
        log_odds = SHIFT_LOG_ODDS[len(rows) > 0] + np.logaddexp(by_size, by_sign)
        if not len(rows):
            log_odds += BULK_LOG_ODDS * max(excess_variance, 0)
        prob_shifted = float(expit(log_odds))
    shift_variance = np.maximum(np.diag(null_covariance), (row_shifts**2).sum(0))

    if len(rows):
        remainder = rows - row_shifts @ loadings
        vectors, shrinkage = _find_sample_programs(remainder * np.sqrt(gene_weights), degrees_of_freedom)
        factors = vectors.T @ remainder
        remainder -= (vectors * (1 - shrinkage)) @ factors
        loadings = np.vstack([loadings, factors * np.sqrt(degrees_of_freedom)])
        projection = build_projection(loadings)
        shift = projection @ z_score
        shift_variance = np.append(shift_variance, np.full(len(factors), 1 / degrees_of_freedom))

    # A shift beyond what chance could give is never removed, whatever the evidence of the programs as a whole.
    removable = np.minimum(divide_or_default(MAX_CHANCE_SHIFT * np.sqrt(shift_variance), np.abs(shift)), 1)
    weights = prob_shifted * shift**2 / (shift**2 + HALF_WEIGHT_SHIFT * shift_variance + 1e-300)
    by_program, loading_variance = (
        np.array([shift, shift_variance, removable, weights]),
        programs.loading_variance * inverse_sd**2,
    )
    predicted, value, error_variance, covariance = _predict_genes(
        z_score, loadings, projection, by_program, loading_variance, n_cell_programs
    )
    predicted *= np.sqrt(np.where(is_estimable, variance, 0))
    chance_shift = (1 - prob_shifted) * predicted
    adjusted = fit.subtract(chance_shift, prob_shifted * chance_shift * predicted)
    if len(rows):
        kept = (remainder**2).sum(0) * (1 + (shift[n_cell_programs:] ** 2).sum())
        reduction = divide_or_default(kept, (rows**2).sum(0), 1.0)
        adjusted = replace(adjusted, mean_square=fit.mean_square * (prob_shifted + (1 - prob_shifted) * reduction))
    predictor = Predictor(value, error_variance, prob_shifted * covariance)
    margin = 0 if len(rows) else CENTRAL_RELATIVE_SD / np.sqrt(max(len(precise), 1))
    is_dense = prob_shifted > 0.5 and excess_variance > margin
    return ProgramAdjustment(adjusted, chance_shift, predictor, prob_shifted, is_dense)


@kernel
def _predict_genes(
    z_score: np.ndarray,
    loadings: np.ndarray,
    projection: np.ndarray,
    by_program: np.ndarray,
    cell_loading_variance: np.ndarray,
    n_cell_programs: int,
) -> np.ndarray:
    """Predict each gene from the other genes, so that its own noise is not in its prediction.

    `by_program` holds the shifts, their chance variances, and two sets of weights. The loadings of the samples'
    programs, which come last, have an error variance of 1.

    Returns
    -------
    The predictions under both sets of weights, and the second's error variance and covariance with `z_score`.
    """
    n_genes = len(z_score)
    residual, leverage, total_noise = z_score.copy(), np.zeros(n_genes), np.zeros(n_genes)
    results, noise_variance = np.zeros((4, n_genes)), np.zeros(n_genes)
    for p in range(len(loadings)):
        shift = by_program[0, p]
        for g in range(n_genes):
            residual[g] -= shift * loadings[p, g]
            leverage[g] += projection[p, g] * loadings[p, g]
    for g in range(n_genes):
        residual[g] /= 1 - min(leverage[g], 0.9)
    for p in range(len(loadings)):
        shift, shift_variance, first_weight, weight = (
            by_program[0, p],
            by_program[1, p],
            by_program[2, p],
            by_program[3, p],
        )
        loading_variance = cell_loading_variance if p < n_cell_programs else np.ones(n_genes)
        for g in range(n_genes):
            contribution = loadings[p, g] * (shift - projection[p, g] * residual[g])
            results[0, g] += first_weight * contribution
            results[1, g] += weight * contribution
        for g in range(n_genes):
            shared_noise = shift_variance * max(loadings[p, g] ** 2 - loading_variance[g], 0.0)
            total_noise[g] += shared_noise
            noise_variance[g] += weight**2 * shared_noise
            results[2, g] += (weight * shift) ** 2 * loading_variance[g]
            results[3, g] += weight * shared_noise
    for g in range(n_genes):
        factor = 1 / max(total_noise[g] / 0.9, 1.0)
        results[2, g] += factor * noise_variance[g]
        results[3, g] *= factor
    return results


def _compute_sign_log_bayes_factor(z_score: np.ndarray, loadings: np.ndarray, inverse_sd: np.ndarray) -> float:
    """Return the evidence that the clearly changed genes follow the programs, by leave-one-out sign prediction."""
    clearest = select_highest_mean_genes(np.abs(z_score), MAX_CLEAR_GENES)
    clearest = clearest[np.abs(z_score[clearest]) > CLEAR_Z_SCORE]
    if len(signs := np.sign(z_score[clearest])) < 2:  # no other gene predicts a single one
        return 0.0
    inverse_norm = divide_or_default(1.0, np.sqrt(np.einsum("pg,pg->g", loadings, loadings)))
    # Centering on genes of similar precision keeps a change that goes one way from predicting itself.
    weights = np.square(np.minimum(inverse_sd / np.median(inverse_sd[clearest]), 1) ** 2)
    center = loadings @ (weights * inverse_norm) / weights.sum()
    directions = loadings[:, clearest] * inverse_norm[clearest] - center[:, None]
    projection = np.linalg.solve(directions @ directions.T + 2 * np.eye(len(loadings)), directions)
    predicted = projection @ signs @ directions - (projection * directions).sum(0) * signs
    outcomes = np.array([(predicted * signs > 0).sum(), (predicted * signs < 0).sum()])
    true, chance = (betaln(*(outcomes + prior)) - betaln(*prior) for prior in (TRUE_ACCURACY, CHANCE_ACCURACY))
    return float(true - chance)


def _compute_size_log_bayes_factor(
    shift: np.ndarray, cell_covariance: np.ndarray, row_shifts: np.ndarray, degrees_of_freedom: float
) -> float:
    """Compare the shift with those of the residual rows or, without replicates, with that of cell sampling."""
    values, vectors = np.linalg.eigh(cell_covariance)
    if not (is_kept := values > 1e-9 * values.max(initial=0)).any():
        return -np.inf
    whitening = vectors[:, is_kept] / np.sqrt(values[is_kept])
    squares, n_programs = ((shift @ whitening) ** 2).sum(), is_kept.sum()
    if not len(row_shifts):
        by_program = compute_shift_log_bayes_factor(shift**2 / np.maximum(np.diag(cell_covariance), 1e-300), 1)
        log_factors = (
            compute_shift_log_bayes_factor(squares / n_programs, n_programs),
            np.logaddexp.reduce(by_program) - np.log(len(shift)),
        )
        return float(np.logaddexp(*log_factors) - np.log(2))  # all programs shifted, or one
    covariance = (row_shifts @ whitening).T @ (row_shifts @ whitening)
    trace = max(np.trace(covariance), n_programs)
    dimension = np.clip(trace**2 / max((covariance**2).sum(), 1e-300), 1, n_programs)  # Satterthwaite
    return float(compute_shift_log_bayes_factor(squares / trace, dimension, dimension * degrees_of_freedom))
