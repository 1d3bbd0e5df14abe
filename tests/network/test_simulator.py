import numpy as np
import pytest

import sc_ddboost as sdd


def test_the_stored_coefficients_are_those_of_the_counts():
    adata = sdd.datasets.simulate_network(
        4000, n_regulators=6, n_targets=30, mean_count=2000, n_cell_types=1, n_changed=9
    )
    latent = np.log(adata.to_df().div(adata.obs["size_factor"], axis=0) + 0.5)
    beta, change = adata.varm["beta"][6:], adata.varm["change"][6:]
    assert np.count_nonzero(change) == 9
    for condition, expected in (("control", beta), ("treated", beta + change)):
        values = latent[adata.obs["condition"] == condition].to_numpy()
        values = values - values.mean(0)
        np.testing.assert_allclose(np.linalg.lstsq(values[:, :6], values[:, 6:])[0].T, expected, atol=0.2)


@pytest.mark.parametrize("options", [{"n_cells": 0}, {"n_changed": 5000}, {"hub_fraction": 2}, {"mean_count": 0}])
def test_invalid_parameters_raise(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sdd.datasets.simulate_network(**options)
