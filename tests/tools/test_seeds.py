"""A NumPy integer is the same seed as a Python integer."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sc_ddboost as sdd

CALLS = {
    "ddboost": lambda adata, rng: sdd.tl.ddboost(adata, "condition", n_subtypes=2, rng=rng),
    "subtypes": lambda adata, rng: sdd.tl.subtypes(adata, n_subtypes=2, rng=rng),
    "calibrate": lambda adata, rng: sdd.tl.calibrate(
        sdd.tl.ddboost(adata, "condition", subtype_key="subtype") or adata, n_permutations=1, rng=rng
    ),
    "schirm": lambda adata, rng: sdd.tl.schirm(
        adata, adata.var_names[0], adata.var_names[1], method="laplace", rng=rng
    ),
    "schirm_network": lambda adata, rng: sdd.tl.schirm_network(adata, adata.var_names[:3], rng=rng),
}


def assert_same_entries(actual, expected):
    if isinstance(expected, Mapping):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same_entries(actual[name], expected[name])
    elif isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    elif sparse.issparse(expected):
        np.testing.assert_array_equal(actual.toarray(), expected.toarray())
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("tool", CALLS)
def test_tools_store_the_same_result(tool):
    expected, actual = (sdd.datasets.simulate_dd(200, 60, n_subtypes=2) for _ in range(2))
    CALLS[tool](expected, 3)
    CALLS[tool](actual, np.uint8(3))
    assert_same_entries(actual.uns, expected.uns)
    pd.testing.assert_frame_equal(actual.obs, expected.obs)


@pytest.mark.parametrize("name", ["simulate_dd", "simulate_network", "simulate_schirm"])
def test_simulators_draw_the_same_counts(name):
    expected, actual = (getattr(sdd.datasets, name)(100, rng=seed) for seed in (3, np.int64(3)))
    pd.testing.assert_frame_equal(actual.to_df(), expected.to_df())
