import numpy as np

from sc_ddboost._subtypes.clustering import compute_stability


def test_stability_equals_coclustering_fraction():
    stability = compute_stability(
        np.array([0, 0, 0, 0, 1, 1]), [np.array([1, 1, 1, 0, 0, 0]), np.array([0, 0, 0, 0, 1, 1])]
    )
    np.testing.assert_allclose(stability, [7 / 8, 7 / 8, 7 / 8, 5 / 8, 1, 1])
