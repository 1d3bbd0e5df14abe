import numpy as np

from sc_ddboost._dd.partitions import find_unique_rows


def test_unique_rows_equal_those_of_numpy():
    labels = np.random.default_rng(0).choice([0, 1, 255, 256, 300], (500, 3))
    rows, index = find_unique_rows(labels)
    np.testing.assert_array_equal(rows, np.unique(labels, axis=0))
    np.testing.assert_array_equal(rows[index], labels)
