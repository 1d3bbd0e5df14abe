"""Atomic writing of the command's result files."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata as ad
import h5py
import pandas as pd
import zarr
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from scipy import sparse

from .. import get
from .._core.matrix import CHUNK_ENTRIES
from ..pl._summary import draw_summary_figure
from .columns import make_storable_columns, make_storable_name
from .counts import ANNOTATION_NAMES

WORKBOOK, TABLE, DATA, FIGURE = OUTPUT_NAMES = ("genes.xlsx", "genes.csv.gz", "annotated.h5ad", "summary.png")
#: The workbook keeps the most probable rows of a longer table. This many take about twenty seconds to write.
WORKBOOK_ROWS = 100_000
_ON_DISK_TYPES = (h5py.Dataset, zarr.Array, ad.abc.CSRDataset, ad.abc.CSCDataset)


@contextmanager
def stage_output_directory(output: Path, inputs: Sequence[Path]) -> Iterator[Path]:
    """Yield a temporary directory whose files move to `output` only if the context exits without an error."""
    output = output.resolve()
    existing_outputs = [output / name for name in OUTPUT_NAMES if (output / name).exists()]
    for source in inputs:
        is_overwritten = source.exists() and any(map(source.samefile, existing_outputs))
        if is_overwritten or (source.suffix.lower() == ".zarr" and output.is_relative_to(source.resolve())):
            raise ValueError(f"The results would be written over or into the input {source}. Choose another --output.")
    existing_ancestor = next(directory for directory in (output, *output.parents) if directory.exists())
    if not existing_ancestor.is_dir():
        raise NotADirectoryError(f"{existing_ancestor} is a file, and --output must be a directory.")
    for path in filter(Path.is_dir, existing_outputs):
        raise IsADirectoryError(f"{path} is a directory, and a result file has that name. Choose another --output.")
    with TemporaryDirectory(prefix=".sc-ddboost-", dir=existing_ancestor) as staging_directory:
        yield Path(staging_directory)
        output.mkdir(parents=True, exist_ok=True)
        for name in OUTPUT_NAMES:
            Path(staging_directory, name).replace(output / name)


def write_outputs(adata: ad.AnnData, directory: Path) -> None:
    """Write the gene tables, the summary figure and the AnnData."""
    table = get.dd_genes(adata)
    contrast = table.attrs
    table = table.reset_index()
    table.insert(1, "group", table.pop("group") if "group" in table else contrast["group"])
    table.insert(2, "reference", contrast["reference"])
    # Compressed, since a spreadsheet that opens plain text reads SEPT2 as a date and =A1 as a formula.
    table.to_csv(directory / TABLE, index=False)
    _write_workbook(table.nlargest(WORKBOOK_ROWS, "prob").sort_index(), directory / WORKBOOK)
    draw_summary_figure(adata).savefig(directory / FIGURE, dpi=130)
    _write_anndata(adata, directory / DATA)


def _write_workbook(table: pd.DataFrame, path: Path) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("genes")
    sheet.freeze_panes = "B2"

    def create_text_cell(value: str) -> WriteOnlyCell:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", value))
        cell.data_type, cell.number_format = "s", "@"  # openpyxl would store =A1 as a formula
        return cell

    sheet.append(list(table.columns))
    for row in table.itertuples(index=False):
        sheet.append([create_text_cell(value) if isinstance(value, str) else value for value in row])
    book.save(path)


def _write_anndata(adata: ad.AnnData, path: Path) -> None:
    """Write empty placeholders for the matrices that are on disk, then copy those in chunks."""
    on_disk = {}

    def defer_matrix(name: str, matrix: Any) -> Any:
        if not isinstance(matrix, _ON_DISK_TYPES):
            return matrix
        on_disk[name] = getattr(matrix, "group", matrix)
        return sparse.csr_matrix(matrix.shape)

    fields = {name: _make_storable(getattr(adata, name)) for name in ANNOTATION_NAMES}
    layers = _make_storable({name: adata.layers[name] for name in adata.layers if name})
    fields["layers"] = {name: defer_matrix(f"layers/{name}", matrix) for name, matrix in layers.items()}
    if (raw := adata.raw) is not None:
        fields["raw"] = _make_storable({"X": defer_matrix("raw/X", raw.X), "var": raw.var, "varm": raw.varm})
    # In this version of the format, the path of an element is its name.
    ad.AnnData(defer_matrix("X", adata.X), **fields).write_h5ad(
        path, convert_strings_to_categoricals=False, compat="0.13"
    )
    with h5py.File(path, "r+") as file:
        for name, source in on_disk.items():
            del file[name]
            _copy_element(source, file, name)


def _make_storable(value: Any) -> Any:
    """Apply `make_storable_name` to all nested keys and columns."""
    if isinstance(value, Mapping):
        return {make_storable_name(name): _make_storable(item) for name, item in value.items()}
    return make_storable_columns(value) if isinstance(value, pd.DataFrame) else value


def _copy_element(source: Any, parent: h5py.Group, name: str) -> None:
    """Copy an HDF5 or Zarr array, or a group of arrays, with bounded memory."""
    if isinstance(source, h5py.Dataset | zarr.Array):
        target = parent.create_dataset(name, source.shape, source.dtype)
        step = max(CHUNK_ENTRIES // math.prod(source.shape[1:]), 1)
        for start in range(0, source.shape[0], step):
            target[start : start + step] = source[start : start + step]
    else:
        target = parent.create_group(name)
        for member in source:
            _copy_element(source[member], target, member)
    target.attrs.update(source.attrs)
