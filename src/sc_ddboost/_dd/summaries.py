"""The posterior summaries that both models report."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class GenePosteriors:
    """One comparison, by gene. Fold changes are conditional on a change, and NaN marks a gene that was not tested."""

    local_fdr: np.ndarray
    #: None for the published model, which claims no direction.
    lfsr: np.ndarray | None
    score: np.ndarray
    prob_composition: np.ndarray
    prob_expression: np.ndarray
    prob_shape: np.ndarray
    log2fc: np.ndarray
    log2fc_composition: np.ndarray
    log2fc_sd: np.ndarray
    #: The probability that the fold change is the same in all subtypes. None for the published model.
    specific_local_fdr: np.ndarray | None


@dataclass(frozen=True)
class SubtypeGenePosteriors:
    """One comparison, by subtype and gene."""

    local_fdr: np.ndarray
    lfsr: np.ndarray
    log2fc: np.ndarray
    log2fc_sd: np.ndarray
