import pytest

import sc_ddboost as sdd


@pytest.fixture(scope="session")
def _simulated():
    return sdd.datasets.simulate_schirm(
        200, beta=[0.9, -0.9, 0], mu=[4, 5, 3], beta0=1, n_cell_types=2, n_background=60
    )


@pytest.fixture
def adata(_simulated):
    """R1 raises the target, R2 lowers it and R3 has no effect, in two cell types."""
    return _simulated.copy()


@pytest.fixture(scope="session")
def fit_target():
    """Fit the target quickly, and return its table."""

    def run(adata, target="target", regulators=("R1", "R2", "R3"), **options):
        sdd.tl.schirm(adata, target, regulators, **{"method": "laplace", "draws": 100} | options)
        return sdd.get.schirm(adata, target)

    return run
