import os
from pathlib import Path

import anndata as ad
import matplotlib
import matplotlib.pyplot as plt
import pytest

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def fixtures():
    """The folder of stored reference outputs."""
    return Path(__file__).parent / "data"


@pytest.fixture(scope="session")
def real_data():
    """Read a public data set by name from the folder in SC_DDBOOST_DATA, or skip."""

    def read(name):
        path = Path(os.environ.get("SC_DDBOOST_DATA", "")) / f"{name}.h5ad"
        if not path.is_file():
            pytest.skip(f"{name}.h5ad is not in SC_DDBOOST_DATA")
        return ad.read_h5ad(path)

    return read


@pytest.fixture(params=["h5ad", "zarr"])
def reload(request, tmp_path):
    """Write an AnnData to disk and read it back."""

    def through_disk(adata):
        path = tmp_path / f"saved.{request.param}"
        getattr(adata.copy(), f"write_{request.param}")(path)
        return getattr(ad, f"read_{request.param}")(path)

    return through_disk
