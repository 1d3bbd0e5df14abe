"""Whether a regulator's significant edges are enriched in a set of genes."""

import numpy as np
import scipy

#: Targets are compared within at most this many strata of reliability, each with at least `MIN_STRATUM_TARGETS`.
MAX_STRATA, MIN_STRATUM_TARGETS = 10, 100


def compute_enrichment(
    regulator: np.ndarray, target: np.ndarray, n_regulators: int, gene_mask: np.ndarray, reliability: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each regulator's expected number of edges to `gene_mask`, and the p-value of its observed number.

    Well-measured genes have more edges to every regulator, so the null hypothesis is a random set of targets with the
    same distribution of `reliability`. The binomial tail is conservative for that stratified hypergeometric count.
    """
    n_strata = int(np.clip(len(reliability) // MIN_STRATUM_TARGETS, 1, MAX_STRATA))
    stratum = np.argsort(np.argsort(reliability, kind="stable")) * n_strata // len(reliability)
    set_fraction = np.bincount(stratum, gene_mask) / np.bincount(stratum)
    n_edges = np.bincount(regulator, minlength=n_regulators)
    observed = np.bincount(regulator, gene_mask[target], n_regulators)
    expected = np.bincount(regulator, set_fraction[stratum[target]], n_regulators)
    p_values = scipy.stats.binom.sf(observed - 1, n_edges, np.minimum(expected / np.maximum(n_edges, 1), 1))
    return expected, p_values
