import numpy as np
import pytest

from sc_ddboost._subtypes.merging import merge_condition_specific_clusters


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([[100, 0, 80, 0, 50], [0, 100, 0, 80, 50]], [0, 0, 1, 1, 2]),  # two responses
        ([[100, 60, 80, 0, 50], [100, 60, 80, 90, 50]], [0, 1, 2, 3, 4]),  # a new subtype has no counterpart
        ([[70, 30, 80, 40, 50], [30, 70, 40, 80, 50]], [0, 1, 2, 3, 4]),  # compensating changes in proportion
        ([[3, 0, 80, 80, 50], [0, 3, 80, 80, 50]], [0, 1, 2, 3, 4]),  # too few cells for significance
    ],
)
def test_condition_specific_clusters_are_merged(cells, expected):
    positions = np.array([0.0, 1, 10, 11, 20])
    distance = np.subtract.outer(positions, positions) ** 2
    np.testing.assert_array_equal(merge_condition_specific_clusters(distance, np.array(cells)), expected)
