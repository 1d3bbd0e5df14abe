"""The reported posteriors of each gene: the total effect and its three causes, combined."""

from dataclasses import replace

import numpy as np

from .._core.numerics import divide, divide_or_default, exp, kernel, log
from .._stats.mixture import average_local_fdrs, cap_prior_odds
from .._stats.shrinkage import Predictor
from .effect_posterior import compute_score, fit_effect_posterior
from .evidence import Evidence
from .fold_change import attribute_to_composition
from .summaries import GenePosteriors

#: The conditions differ in composition alone if less than this fraction of the genes changed within subtypes, and less
#: than this fraction by composition. Clusters that differ in more genes than that are parts of a continuum.
NEGLIGIBLE_EXPRESSION, MAX_MARKER_FRACTION = 0.03, 0.3
#: No approximation here supports a smaller false sign rate. Genes that tie at it are ranked by their score.
MIN_LFSR = 1e-8
LN2 = np.log(2)


def summarize_contrast(
    evidence: Evidence, predictor: Predictor | None, composition_local_fdr: np.ndarray
) -> GenePosteriors:
    """Fit the posterior of the total effect with any `predictor`, and combine it with the causes."""
    is_compositional = (
        1 - evidence.expression_local_fdr.mean() < NEGLIGIBLE_EXPRESSION
        and 1 - composition_local_fdr.mean() < MAX_MARKER_FRACTION
    )
    is_dense = evidence.is_dense and not is_compositional
    total = fit_effect_posterior(evidence.total, evidence.replication_variance, predictor, is_dense=is_dense)
    kinds = np.array([composition_local_fdr, evidence.expression_local_fdr, evidence.shape_local_fdr])
    composition, expression, shape = cap_prior_odds(kinds)
    # The total effect and its two causes are two models of one event, and each has power where the other has none.
    total_local_fdr = np.fmin(total.local_fdr, 1)
    by_cause = kinds[0] * kinds[1]
    prob_same_mean = np.minimum(total_local_fdr, by_cause)
    local_fdr = composition * expression * shape
    if not is_dense:  # the null is then likely, and the smaller of two estimates would understate it
        prob_same_mean = average_local_fdrs(np.array([total_local_fdr, by_cause]))
        local_fdr = cap_prior_odds((prob_same_mean * kinds[2])[None])[0]
    lfsr = prob_same_mean * shape + (1 - prob_same_mean) * total.sign_error
    shift = evidence.composition
    by_composition = shift.probability * shift.log_fold_change
    if is_compositional:
        # The published model holds, so nothing can outweigh the direction that composition gives to a marker.
        is_opposite, is_marker = total.mean * by_composition < 0, (composition < 0.5) & (expression > 0.5)
        total = replace(total, mean=np.where(is_opposite & is_marker, by_composition, total.mean))
        lfsr = np.where(total.mean * by_composition > 0, np.minimum(lfsr, np.maximum(composition, local_fdr)), lfsr)
    local_fdr = np.fmin(local_fdr, lfsr)

    by_expression = evidence.total.z_score * evidence.total.slope - by_composition
    composition_part = attribute_to_composition(
        total.mean, (1 - composition) * by_composition, (1 - expression) * by_expression
    )
    fraction = divide_or_default(
        np.abs(composition_part), np.abs(composition_part) + np.abs(total.mean - composition_part)
    )
    composition, expression, shape = _match_causes(np.array([composition, expression, shape]), local_fdr, fraction)
    return GenePosteriors(
        local_fdr=local_fdr,
        lfsr=np.maximum(lfsr, MIN_LFSR),
        score=compute_score(total.mean / LN2, total.sd / LN2, prob_same_mean),
        prob_composition=1 - composition,
        prob_expression=1 - expression,
        prob_shape=1 - shape,
        log2fc=total.mean / LN2,
        log2fc_composition=composition_part / LN2,
        log2fc_sd=total.sd / LN2,
        specific_local_fdr=evidence.specific_local_fdr,
    )


@kernel
def _match_causes(causes: np.ndarray, local_fdr: np.ndarray, composition_fraction: np.ndarray) -> np.ndarray:
    """Rescale the local FDRs of composition, expression and shape, so that their product is `local_fdr`.

    Evidence that no cause explains alone goes to composition and expression, by the sizes of their parts.
    """
    evidence, matched = np.empty((4, len(local_fdr))), np.empty(causes.shape)
    for row in range(4):
        values = causes[row] if row < 3 else local_fdr
        for g in range(len(values)):
            evidence[row, g] = -log(max(values[g], 1e-300))
    for row in range(3):
        for g in range(len(local_fdr)):
            explained, total = evidence[0, g] + evidence[1, g] + evidence[2, g], evidence[3, g]
            fraction = composition_fraction[g] if row == 0 else (1 - composition_fraction[g]) * (row == 1)
            scaled_evidence = evidence[row, g] * min(divide(total, explained), 1.0)
            matched[row, g] = exp(-scaled_evidence - max(total - explained, 0.0) * fraction)
    return matched
