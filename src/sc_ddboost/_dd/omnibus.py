"""One test from the posteriors of several uncorrelated contrasts. The first axis of each argument is the contrasts."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import logit, logsumexp

from .._stats.mixture import (
    build_null_pseudo_counts,
    compute_relative_likelihood,
    compute_responsibilities,
    fit_mixture_weights,
)
from .summaries import GenePosteriors, SubtypeGenePosteriors


def combine_local_fdrs(local_fdrs: np.ndarray) -> np.ndarray:
    """Return each gene's probability that no contrast has an effect.

    The prior mixes no effect, an effect in one contrast, and effects in each with even odds. The product of the
    probabilities would assume that effects occur independently.
    """
    combined, is_tested = np.full(local_fdrs.shape[1], np.nan), np.isfinite(local_fdrs).any(0)
    if is_tested.any():
        clipped = np.clip(np.nan_to_num(local_fdrs[:, is_tested].astype(float), nan=1), 1e-30, 1 - 1e-9)
        log_factors = logit(clipped.mean(1, keepdims=True)) - logit(clipped)
        single = logsumexp(log_factors, 0) - np.log(len(log_factors))
        several = (np.logaddexp(0, log_factors) - np.log(2)).sum(0)
        several += np.log(-np.expm1(np.minimum(-len(log_factors) * np.log(2) - several, -1e-12)))
        several -= np.log1p(-(0.5 ** len(log_factors)))
        likelihood = compute_relative_likelihood(np.column_stack([np.zeros_like(single), single, several]))
        weights = fit_mixture_weights(likelihood, build_null_pseudo_counts(*likelihood.shape))
        combined[is_tested] = np.maximum(compute_responsibilities(likelihood, weights)[:, 0], clipped.prod(0))
    return combined


def select_largest_coefficient(
    transform: np.ndarray, mean: np.ndarray, sd: np.ndarray, *parts: np.ndarray
) -> list[np.ndarray]:
    """Map the contrasts to the term's coefficients, and keep for each gene the one with the largest z-score.

    Returns
    -------
    Its mean, its sd, and its value of each of the additive `parts`.
    """
    means, *others = (np.tensordot(transform, values, 1) for values in (mean, *parts))
    sds = np.sqrt(np.tensordot(transform**2, sd**2, 1))
    largest = np.nan_to_num(np.abs(means) / sds).argmax(0)[None]
    return [np.take_along_axis(values, largest, 0)[0] for values in (means, sds, *others)]


def _stack_field(contrasts: list[GenePosteriors] | list[SubtypeGenePosteriors], name: str) -> np.ndarray:
    return np.array([getattr(contrast, name) for contrast in contrasts])


def combine_gene_contrasts(contrasts: list[GenePosteriors], transform: np.ndarray) -> GenePosteriors:
    """Report effects per unit of the tested term. Several contrasts give one omnibus test without a direction."""
    if len(contrasts) == 1 and transform[0, 0] == 1:
        return contrasts[0]
    stack, names = partial(_stack_field, contrasts), ("log2fc", "log2fc_sd", "log2fc_composition")
    values = select_largest_coefficient(transform, *map(stack, names))
    genes = replace(contrasts[0], **dict(zip(names, values, strict=True)))
    if len(contrasts) == 1:
        return genes
    local_fdr, kinds = combine_local_fdrs(stack("lfsr")), ("prob_composition", "prob_expression", "prob_shape")
    return replace(
        genes,
        local_fdr=local_fdr,
        lfsr=local_fdr,
        score=np.copysign(np.linalg.norm(stack("score"), axis=0), genes.log2fc),
        specific_local_fdr=combine_local_fdrs(stack("specific_local_fdr")),
        **{kind: np.minimum(stack(kind).max(0), 1 - local_fdr) for kind in kinds},
    )


def combine_subtype_contrasts(contrasts: list[SubtypeGenePosteriors], transform: np.ndarray) -> SubtypeGenePosteriors:
    """Do as :func:`combine_gene_contrasts` does, in each subtype."""
    if len(contrasts) == 1 and transform[0, 0] == 1:
        return contrasts[0]
    stack = partial(_stack_field, contrasts)
    log2fc, log2fc_sd = select_largest_coefficient(transform, stack("log2fc"), stack("log2fc_sd"))
    if len(contrasts) == 1:
        return replace(contrasts[0], log2fc=log2fc, log2fc_sd=log2fc_sd)
    local_fdr = np.array([combine_local_fdrs(rows) for rows in stack("lfsr").swapaxes(0, 1)])
    return SubtypeGenePosteriors(local_fdr, local_fdr, log2fc, log2fc_sd)
