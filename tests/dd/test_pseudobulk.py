"""Sufficient statistics against dense sums, and the estimates that follow from them."""

import numpy as np
import pytest
from scipy import sparse

from sc_ddboost._core.executor import Executor
from sc_ddboost._core.matrix import CountMatrix
from sc_ddboost._core.totals import sum_counts
from sc_ddboost._dd.dispersion import SubtypeMoments
from sc_ddboost._dd.pseudobulk import sum_normalized, sum_pseudobulk, sum_weighted
from sc_ddboost._stats.cells import Cells
from sc_ddboost._stats.design import Design


def build_cells(x, size_factor, sample, group, cell_covariates=None):
    design = Design(
        sample, np.array(group), np.arange(len(group)), np.empty((len(group), 0)), True, None, cell_covariates
    )
    counts = CountMatrix(sparse.csr_array(x), Executor(2))
    return Cells(counts, sum_counts(counts), design, size_factor, np.ones(x.shape[1]), False, True)


@pytest.mark.parametrize("samples", [[0, 1, 2, 3, 4], [0, 1, 4]])
@pytest.mark.parametrize("n_covariates", [0, 2])
def test_pseudobulk_equals_dense_sums(samples, n_covariates):
    rng, genes, group = np.random.default_rng(0), np.array([0, 1, 3, 4, 6]), np.array([0, 0, 1, 1, 2])
    counts = rng.poisson(1.0, (2500, 7)) * np.isin(np.arange(7), genes)
    size_factor, labels, sample = rng.lognormal(0, 0.3, 2500), rng.integers(3, size=2500), rng.integers(-1, 5, 2500)
    covariates = rng.normal(size=(2500, n_covariates))
    cells = build_cells(counts, size_factor, sample, group, covariates if n_covariates else None)
    pseudobulk = sum_pseudobulk(cells, labels, genes, np.array(samples))

    expected_by_group = np.zeros(pseudobulk.group_moments.shape)
    for subtype, index in np.ndindex(3, len(samples)):
        mask = (labels == subtype) & (sample == samples[index])
        x, s = counts[mask][:, genes], size_factor[mask, None]
        f, covariate_mean = x * (x - 1) / s, (s * covariates[mask]).sum(0) / s.sum()
        centered = covariates[mask] - covariate_mean
        expected = {
            "n_cells": mask.sum(),
            "exposure": s.sum(),
            "exposure_squares": (s**2).sum(),
            "total": x.sum(0),
            "factorial_moment": f.sum(0),
            "covariate_means": covariate_mean,
            "covariate_products": centered.T @ (s * centered),
        }
        for name, values in expected.items():
            np.testing.assert_allclose(getattr(pseudobulk, name)[subtype, index], values, rtol=1e-5, err_msg=name)
        moments = [x > 0, x**2, x * s, f**2, f * x, *(x * column[:, None] for column in centered.T)]
        expected_by_group[subtype, np.unique(group[samples]).searchsorted(group[samples[index]])] += np.sum(
            moments, 1
        ).T
    np.testing.assert_allclose(pseudobulk.group_moments, expected_by_group, rtol=1e-5, atol=1e-3)


def test_sums_of_several_clusterings_equal_dense_sums():
    rng = np.random.default_rng(0)
    x, size_factor, group = rng.poisson(1.0, (2500, 7)), rng.lognormal(0, 0.3, 2500), rng.integers(2, size=2500)
    clusterings, weights = rng.integers(-1, 4, (2500, 2)), rng.random((2, 7))
    indicators, normalized = clusterings[..., None] == np.arange(4), x / size_factor[:, None]
    for actual, layers in [
        (sum_normalized(CountMatrix(x), clusterings, size_factor), [normalized, normalized**2]),
        (sum_weighted(CountMatrix(x), clusterings, group, weights), [x, x * weights[group]]),
    ]:
        np.testing.assert_allclose(actual, np.einsum("cdk,lcg->ldkg", indicators, layers), rtol=1e-5)


@pytest.mark.parametrize("depth", [0.5, 20])
def test_dispersion_is_unbiased_at_any_depth(depth):
    rng = np.random.default_rng(0)
    expected, size_factor = rng.uniform(0.1, 1, 200), rng.lognormal(0, 0.4, 6000)
    x = rng.poisson(rng.gamma(1 / expected, expected * depth * size_factor[:, None]))
    cells = build_cells(x, size_factor, rng.integers(2, size=6000), [0, 1])
    pseudobulk = sum_pseudobulk(cells, rng.integers(3, size=6000), np.arange(200), np.arange(2))
    error = SubtypeMoments.from_pseudobulk(pseudobulk).dispersion - expected
    assert abs(error.mean()) < 0.015
    assert error.std() < 0.08
