import numpy as np
import pytest

from sc_ddboost._core.executor import Executor
from sc_ddboost._stats.pca import principal_axes


@pytest.mark.parametrize("shape", [(400, 150), (150, 400)])
def test_principal_axes_are_the_singular_vectors_above_the_noise(shape):
    rng = np.random.default_rng(0)
    signal = (rng.standard_normal((shape[0], 3)) * [0.9, 0.6, 0.4]) @ rng.standard_normal((3, shape[1]))
    matrix = (signal + rng.standard_normal(shape)).astype(np.float32)
    axes = principal_axes(matrix, rng, Executor())
    np.testing.assert_allclose(np.abs(np.linalg.svd(matrix)[2][:3] @ axes), np.eye(3), atol=1e-3)


def test_weak_components_of_equal_variance_are_resolved():
    rng = np.random.default_rng(0)
    loadings = np.linalg.qr(rng.standard_normal((800, 6)))[0]
    matrix = (1.4 * rng.standard_normal((1200, 6)) @ loadings.T + rng.standard_normal((1200, 800))).astype(np.float32)
    axes = principal_axes(matrix, rng, Executor())
    assert axes.shape[1] == 6
    assert np.linalg.svd(np.linalg.svd(matrix, full_matrices=False)[2][:6] @ axes)[1].min() > 0.99
