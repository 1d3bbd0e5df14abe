"""The similarity of the groups' effects, corrected for the sampling noise that their comparisons share."""

import numpy as np

#: Scores are compressed beyond this value, so that a knocked-out gene does not dominate its group's vector.
SCORE_LIMIT = 4.0
#: Added to each squared norm, so that a group without any effect is similar to no other. It equals that of one
#: significant gene.
NORM_PENALTY = 9.0


def compute_noise_correlation(side: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Return the correlation between the comparisons' sampling errors, which arises from the samples that they share.

    `side` is comparisons by samples, with 0 for the reference and 1 for the group. `precision` is by sample.
    """
    reference, group = ((side == code) * precision for code in (0, 1))
    weights = (group / group.sum(1, keepdims=True) - reference / reference.sum(1, keepdims=True)) / np.sqrt(precision)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return weights @ weights.T


def compute_similarity(scores: np.ndarray, noise_correlation: np.ndarray) -> np.ndarray:
    """Return the cosine similarity of the rows of `scores` (groups by genes), minus the part due to shared noise.

    A score is a posterior mean over its sd, so most of the reference's noise is already shrunk to 0. Under a normal
    prior, a score s retains noise of variance s² / (1 + s²), whose expected cross-products are subtracted.
    """
    scores = np.nan_to_num(scores).astype(np.float32)
    squares = (scores / SCORE_LIMIT) ** 2
    noise_sd = np.abs(scores) / np.sqrt((1 + scores**2) * (1 + squares))  # the last factor is the compression's slope
    values = SCORE_LIMIT * np.arcsinh(scores / SCORE_LIMIT)
    products = values @ values.T
    norms = np.sqrt(np.diag(products) + NORM_PENALTY)
    similarity = np.clip((products - noise_correlation * (noise_sd @ noise_sd.T)) / np.outer(norms, norms), -1, 1)
    np.fill_diagonal(similarity, 1)
    return similarity
