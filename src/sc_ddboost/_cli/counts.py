"""Reading of count matrices: AnnData stores, which stay on disk, and 10x files."""

import glob
import gzip
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata as ad
import h5py
import scanpy as sc
import zarr

from .._inputs.names import format_names

#: A column-major matrix with at most this many entries is loaded, since reading its rows from disk is slow.
MAX_LOADED_CSC_ENTRIES = 2**26
ANNOTATION_NAMES = ("obs", "var", "uns", "obsm", "varm", "obsp", "varp")


@contextmanager
def open_counts(path: Path, genome: str | None = None) -> Iterator[ad.AnnData]:
    """Open the data at `path`. The matrices of an AnnData store can be read only inside the context."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    with ExitStack() as stack:
        try:
            adata = _read_by_format(path, genome, stack)
        except Exception as error:  # a damaged or foreign file can fail in any way
            raise ValueError(f"Cannot read {path}: {error}") from error
        yield adata


def _read_by_format(path: Path, genome: str | None, stack: ExitStack) -> ad.AnnData:
    suffix = path.suffix.lower()
    if suffix in (".h5ad", ".h5"):
        file = stack.enter_context(h5py.File(path, "r"))
        if "obs" not in file:
            return _read_10x_h5(path, list(file), genome)
    if genome is not None:
        raise ValueError("--genome applies only to a 10x .h5 file.")
    if suffix in (".h5ad", ".h5"):
        return _open_store(file) if "encoding-type" in file.attrs else ad.read_h5ad(path)  # before anndata 0.8
    if suffix == ".zarr":
        return _open_store(zarr.open_group(path, mode="r"))
    if path.is_dir() or "matrix.mtx" in path.name:
        return _read_10x_mtx(_find_matrix_file(path))
    raise ValueError("expected an .h5ad, a .zarr, or a 10x .h5 file or matrix directory.")


def _open_store(root: Any) -> ad.AnnData:
    """Load the annotations of an HDF5 or Zarr group, and leave its expression matrices on disk."""
    fields: dict[str, Any] = {name: ad.io.read_elem(root[name]) for name in ANNOTATION_NAMES if name in root}
    if "X" in root:
        fields["X"] = _open_matrix(root["X"])
    if "layers" in root:
        fields["layers"] = ad.experimental.read_dispatched(root["layers"], _open_layer)
    if "raw/X" in root:
        raw = root["raw"]
        fields["raw"] = {name: ad.io.read_elem(raw[name]) for name in ("var", "varm") if name in raw}
        fields["raw"]["X"] = _open_matrix(raw["X"])
    return ad.AnnData(**fields)


def _open_layer(read_func: Any, elem_name: str, elem: Any, *, iospec: Any) -> Any:
    is_matrix = iospec.encoding_type in ("csr_matrix", "csc_matrix") or len(getattr(elem, "shape", ())) == 2
    return _open_matrix(elem) if is_matrix else read_func(elem)


def _open_matrix(element: Any) -> Any:
    if isinstance(element, h5py.Dataset | zarr.Array):
        return element
    matrix = ad.io.sparse_dataset(element)
    is_small_hdf5 = isinstance(element, h5py.Group) and len(element["data"]) <= MAX_LOADED_CSC_ENTRIES
    return matrix.to_memory() if matrix.format == "csc" and is_small_hdf5 else matrix


def _read_10x_h5(path: Path, group_names: list[str], genome: str | None) -> ad.AnnData:
    if genome is None and "matrix" not in group_names and len(group_names) > 1:
        raise ValueError(f"it contains several genomes ({format_names(group_names)}). Choose one with --genome.")
    return sc.io.read_10x_h5(path, genome=genome, gex_only=False)


def _find_matrix_file(path: Path) -> Path:
    if path.is_file():
        return path
    matches = sorted(path.glob("*matrix.mtx*")) or sorted(path.glob("*/*matrix.mtx*"))
    # A file and its compressed copy are one matrix.
    matches = list({str(match).removesuffix(".gz"): match for match in matches}.values())
    if not matches:
        raise ValueError("the directory has no matrix.mtx or matrix.mtx.gz.")
    if len(matches) > 1:
        raise ValueError(f"it contains several matrices ({format_names(matches)}). Pass one of these files.")
    return matches[0]


def _read_10x_mtx(matrix_path: Path) -> ad.AnnData:
    directory, prefix = matrix_path.parent, matrix_path.name.partition("matrix.mtx")[0]
    gene_file_name = "features.tsv" if any(directory.glob(f"{glob.escape(prefix)}features.tsv*")) else "genes.tsv"
    names = [f"{prefix}{name}" for name in ("matrix.mtx", "barcodes.tsv", gene_file_name)]
    if gene_file_name == "features.tsv" and all((directory / f"{name}.gz").is_file() for name in names):
        return sc.io.read_10x_mtx(directory, prefix=prefix, gex_only=False)
    # scanpy reads neither a compressed genes.tsv nor a mixture of compressed and plain files.
    with TemporaryDirectory() as plain_directory:
        for name in names:
            if (directory / name).is_file():
                shutil.copyfile(directory / name, Path(plain_directory, name))
            else:
                with gzip.open(directory / f"{name}.gz") as source, Path(plain_directory, name).open("wb") as target:
                    shutil.copyfileobj(source, target)
        return sc.io.read_10x_mtx(plain_directory, prefix=prefix, compressed=False, gex_only=False)
