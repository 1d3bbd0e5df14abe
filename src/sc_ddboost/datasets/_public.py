"""Public data sets, downloaded from GitHub at a fixed commit."""

import warnings
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData, concat, read_h5ad
from scipy import sparse

BASE_URL = "https://raw.githubusercontent.com"


def kang_pbmc() -> AnnData:
    """Load blood cells of lupus patients, untreated or after six hours of interferon beta.

    The study is Kang et al. 2018 (Nat Biotechnol 36:89, GSE96583). This subset comes from the R package harmony,
    under the GPL-3. It is downloaded once to `scanpy.settings.datasetdir`, and its hash is checked. It pools the
    donors and does not name them.

    Returns
    -------
    UMI counts of 2,000 cells and 9,015 genes, named by their symbols, with:

    `.obs["condition"]`
        ``ctrl`` or ``stim``.
    """
    path = _download_file(
        "immunogenomics/harmony/df19af23ae0639bd6ea2da63898f973f08c85862/data/pbmc_stim.RData",
        sha256="d85a18ce8ec9dcb4ac86c8e195ed53ff893c5952a7d6bf70035a17856c9dc0ef",
    )
    matrices = _read_r_objects(path)
    return concat({name: _convert_r_matrix(matrices[f"pbmc.{name}"]) for name in ("ctrl", "stim")}, label="condition")


def zhao_glioblastoma() -> AnnData:
    """Load glioblastoma slice cultures of five patients, each treated with vehicle and with panobinostat.

    The study is Zhao et al. 2021 (Genome Med 13:82, GSE148842). This subset comes from the R package lemur, under the
    MIT licence. It is downloaded once to `scanpy.settings.datasetdir`, and its hash is checked.

    Returns
    -------
    UMI counts of 5,000 cells and 300 genes, named by their symbols, with:

    `.obs["condition"]`
        ``ctrl`` or ``panobinostat``.
    `.obs["donor"]`, `.obs["sample"]`
        The patient, and the slice culture: one per patient and condition, with 500 cells.
    `.var["gene_id"]`
        The Ensembl identifier.
    """
    path = _download_file(
        "const-ae/lemur/0e62bc1287b17deec678f7db435ec09098a475f2/data/glioblastoma_example_data.rda",
        sha256="4e56d9cff16fb6750dd0054a0f7f05a7429c612906dc610c8dd44cb3e60de37e",
    )
    experiment = _read_r_objects(path)["glioblastoma_example_data"]  # a SingleCellExperiment
    cells, genes = experiment.colData.listData, experiment.rowRanges.elementMetadata.listData
    obs = pd.DataFrame(
        {"condition": cells["condition"], "donor": cells["patient_id"], "sample": cells["sample_id"]},
        index=cells["sample_id"] + "_" + cells["id"],  # barcodes repeat between samples
        dtype="category",
    )
    var = pd.DataFrame({"gene_id": genes["gene_id"]}, index=genes["symbol"])
    return AnnData(_transpose_r_matrix(experiment.assays.data.listData["counts"]), obs, var)


def replogle_crispri() -> AnnData:
    """Load a CRISPRi Perturb-seq screen of 100 essential genes in K562 cells.

    The study is Replogle et al. 2022 (Cell 185:2559). This subset comes from the Python package PerTurbo, under the
    GPL-3. It is downloaded once to `scanpy.settings.datasetdir`, and its hash is checked. It holds about 5% of each
    cell's UMIs, so pass ``size_factor_key="total_umis"`` to the tools.

    Returns
    -------
    UMI counts of 7,424 cells and 256 genes, which include every target and are named by their symbols, with:

    `.obs["target"]`
        ``non-targeting`` (1,024 cells), or the repressed gene (64 cells each).
    `.obs["guide"]`, `.obs["batch"]`
        The guide, of which 97 are non-targeting, and the 10x lane.
    `.obs["total_umis"]`
        The library size over all genes.
    `.var["gene_id"]`
        The Ensembl identifier.
    """
    path = _download_file(
        "pinellolab/PerTurbo/cdf9ab6d022726c7b35c95ece8a7aa15f9b5d6d6/docs/tutorials/inputs/replogle.h5ad",
        sha256="1071ab7e2401f2c73746bfc17312beb9ca622b2d16cdc16056b25f890e5b1f35",
    )
    source = read_h5ad(path)
    cells = pd.DataFrame(source.obs).rename_axis(None)
    targets = cells["gene"].astype(str)
    levels = ["non-targeting", *sorted(set(targets) - {"non-targeting"})]
    obs = pd.DataFrame(
        {
            "target": targets.astype(pd.CategoricalDtype(levels)),
            "guide": cells["gene_transcript"].astype(str).astype("category"),
            "batch": cells["gem_group"].map("b{:02d}".format).astype("category"),
            "total_umis": cells["UMI_count"].astype(np.int32),
        }
    )
    var = pd.DataFrame({"gene_id": list(source.var_names)}, index=list(source.var["gene_name"]))
    return AnnData(sparse.csr_matrix(source.X), obs, var)


def _download_file(github_path: str, *, sha256: str) -> Path:
    """Return the cached copy of ``owner/repository/commit/path``, downloading it if it is missing or differs."""
    import pooch

    url, file_name = f"{BASE_URL}/{github_path}", PurePosixPath(github_path).name
    return Path(pooch.retrieve(url, f"sha256:{sha256}", fname=file_name, path=sc.settings.datasetdir))


def _read_r_objects(path: Path) -> dict[str, Any]:
    """Read an R data file. S4 objects become namespaces of their slots."""
    import rdata

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor for R class")
        return rdata.read_rda(path)


def _transpose_r_matrix(matrix: Any) -> sparse.csr_matrix:
    """Convert a genes-by-cells `dgCMatrix` to a cells-by-genes CSR matrix."""
    return sparse.csr_matrix((matrix.x, matrix.i, matrix.p), tuple(matrix.Dim[::-1]), np.float32)


def _convert_r_matrix(matrix: Any) -> AnnData:
    """Convert a genes-by-cells `dgCMatrix` with its row and column names."""
    var, obs = (pd.DataFrame(index=[str(name) for name in names]) for names in matrix.Dimnames)
    return AnnData(_transpose_r_matrix(matrix), obs, var)
