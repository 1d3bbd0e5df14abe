import numpy as np
import pytest
from scipy import sparse

from sc_ddboost._core.matrix import as_chunk
from sc_ddboost._subtypes.residuals import MAX_RESIDUAL, PearsonResiduals, Thinning


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("count", [3, 200])
def test_thinning_is_binomial(rng, count):
    chunk, n = as_chunk(np.full((2000, 20), count)), 2000
    thinning = Thinning(np.ones(20), np.arange(20, dtype=np.int32))
    thinned, size = thinning.read_chunk(
        chunk, np.ones(n), np.full(n, 0.3), rng.integers(2**64, size=n, dtype=np.uint64)
    )
    x = thinned.toarray()
    assert (x.mean(), x.var(), x.sum(1).var() / 20) == pytest.approx(
        (0.3 * count, 0.21 * count, 0.21 * count), rel=0.08
    )
    np.testing.assert_allclose(size, x.mean(1) / count, rtol=1e-5)


def test_sparse_residuals_equal_dense_formula(rng):
    x, size = rng.negative_binomial(0.3, 0.1, (50, 8)).astype(np.float32), rng.lognormal(0, 0.5, 50)
    residuals, loadings = PearsonResiduals(x.mean(0, float), rng.uniform(0.3, 1, 8)), rng.normal(size=(8, 2))
    expected = np.minimum(residuals.scale * (x - np.outer(size, residuals.mean)) / np.sqrt(size)[:, None], MAX_RESIDUAL)
    assert (expected == MAX_RESIDUAL).any()
    np.testing.assert_allclose(residuals.to_dense(sparse.csr_array(x), size), expected, atol=1e-5)
    projected = residuals.project(sparse.csr_array(x), size, loadings)
    np.testing.assert_allclose(projected, expected @ loadings / np.sqrt(size)[:, None], atol=1e-4)
