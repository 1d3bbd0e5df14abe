"""The result does not depend on where `tl.schirm` is called, or on the types of its options."""

import anndata as ad
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from distributed import Client

import sc_ddboost as sdd

OPTIONS = {"method": "nuts", "covariates": "cell_type", "draws": 300, "chains": 3, "rng": 1, "n_jobs": 2}


def fit_copy(adata, **options):
    return sdd.tl.schirm(adata, "target", ["R1", "R2"], copy=True, **OPTIONS | options)


def assert_same_result(actual, expected):
    for covariates in (False, True):
        tables = (sdd.get.schirm(result, covariates=covariates) for result in (actual, expected))
        pd.testing.assert_frame_equal(*tables, check_exact=True)
    assert sdd.get.posterior(actual).identical(sdd.get.posterior(expected))


@pytest.fixture(scope="module")
def expected(_simulated):
    return fit_copy(_simulated)


def test_call_inside_a_pymc_model_does_not_change_it(adata, expected):
    with pm.Model(name="outer", coords={"gene": ["a"]}) as caller_model:
        pm.Normal("beta")
        result = fit_copy(adata)
        model = sdd.get.schirm_model(result)
        assert pm.Model.get_context() is caller_model
    assert_same_result(result, expected)
    assert list(caller_model.named_vars) == ["outer::beta"]
    assert caller_model.coords == {"gene": ("a",)}
    assert list(model.named_vars) == list(sdd.get.schirm_model(expected).named_vars)


def test_call_inside_a_dask_task(adata, expected):
    options = {"n_workers": 1, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    with Client(**options) as client:
        result = client.submit(lambda: fit_copy(adata)).result(timeout=120)
    assert_same_result(result, expected)


@pytest.mark.parametrize("integer_type", [np.int16, np.uint64])
def test_numpy_integers_as_options(adata, expected, integer_type):
    options = {name: integer_type(value) for name, value in OPTIONS.items() if isinstance(value, int)}
    assert_same_result(fit_copy(adata, **options), expected)


def test_single_precision_pytensor(adata, expected):
    def compute_log_density(result):
        model = sdd.get.schirm_model(result)
        return model.compile_logp(mode="FAST_COMPILE")(model.initial_point())

    with pytensor.config.change_flags(floatX="float32", cxx=""):
        result = fit_copy(adata)
        log_density = compute_log_density(result)
    assert_same_result(result, expected)
    with pytensor.config.change_flags(cxx=""):
        assert log_density == pytest.approx(compute_log_density(expected), rel=1e-4)


def test_result_opened_with_read_lazy(expected, tmp_path):
    expected.copy().write_zarr(tmp_path / "result.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "result.zarr")
    assert_same_result(lazy, expected)
    assert sdd.get.schirm_model(lazy).coords == sdd.get.schirm_model(expected).coords
    assert sdd.pl.schirm(lazy, show=False)["beta"].has_data()
    sdd.tl.schirm(lazy, "R1", "R3", method="laplace", draws=10)
    assert list(sdd.get.schirm(lazy)["target"]) == ["target", "target", "R1"]
