"""Reading of the `--obs` table as text."""

import bz2
import csv
import gzip
import io
import lzma
import re
from collections.abc import Callable, Collection
from itertools import islice
from pathlib import Path
from typing import Any

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd

#: Missing values of R, Python and spreadsheets. pandas would add ``None``, which can name a treatment.
NA_VALUES = frozenset(
    {"", "NA", "NaN", "nan", "N/A", "n/a", "<NA>", "NULL", "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?"}
)
#: What spreadsheets, R and Python write. Unrestricted, the detection confuses similar code pages.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
DELIMITERS = [",", ";", "\t", "|", " "]
#: The dialect and the header are looked for in this many lines.
SAMPLED_LINES = 100
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_table(path: Path, expected_columns: Collection[str]) -> pd.DataFrame:
    """Read a delimited file or a workbook. Values are text without surrounding spaces, or missing.

    `expected_columns` are names that identify the header, if the table has any of them.
    """
    try:
        is_workbook = path.suffix.lower() == ".xlsx"
        rows, field_counts = _read_workbook(path, expected_columns) if is_workbook else _read_delimited(path)
        return _apply_header(rows.fillna("").apply(lambda column: column.str.strip()), field_counts, expected_columns)
    except EOFError as error:
        raise ValueError(f"Cannot read {path}: the file is truncated. Copy it again.") from error
    except Exception as error:  # a damaged or foreign file can fail in any way
        raise ValueError(f"Cannot read {path} as a table: {error}") from error


def _read_workbook(path: Path, expected_columns: Collection[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Read the first sheet among those that have the most `expected_columns`."""
    sheets = pd.read_excel(path, sheet_name=None, header=None, dtype="str", keep_default_na=False, engine="openpyxl")
    rows = max(sheets.values(), key=lambda sheet: sheet.head(SAMPLED_LINES).isin(expected_columns).sum(axis=None))
    return rows, np.full(len(rows), rows.shape[1])


def _read_delimited(path: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Return all rows, padded to the same width, and the number of fields that each had."""
    with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
        decoded = charset_normalizer.from_bytes(file.read(), cp_isolation=ENCODINGS, threshold=1).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise ValueError("it is not text in a known encoding. Save it as UTF-8 CSV, or as .xlsx.")
    lines = io.StringIO(text, newline=None)
    dialect = clevercsv.Detector().detect("".join(islice(lines, SAMPLED_LINES)), delimiters=DELIMITERS)
    if dialect is None or not dialect.delimiter:
        raise ValueError("it has fewer than two columns. Separate them by commas, semicolons or tabs.")
    options: dict[str, Any] = {"delimiter": dialect.delimiter, "skipinitialspace": True}
    lines.seek(0)
    field_counts = np.array([len(fields) for fields in csv.reader(lines, **options)])
    lines.seek(0)
    names = range(field_counts.max())
    rows = pd.read_csv(lines, names=names, dtype="str", na_filter=False, skip_blank_lines=False, **options)
    return rows, field_counts


def _find_header_row(rows: pd.DataFrame, expected_columns: Collection[str]) -> int:
    """Skip titles, comments and empty rows."""
    first_rows = rows.head(SAMPLED_LINES)
    match_counts = first_rows.isin(list(expected_columns)).sum(axis=1)
    if match_counts.any():
        return int(match_counts.argmax())
    value_counts = (first_rows != "").sum(axis=1).where(~first_rows.iloc[:, 0].str.startswith("#"), 0)
    return int((value_counts >= max(value_counts.median() - 1, 1)).argmax())


def _apply_header(rows: pd.DataFrame, field_counts: np.ndarray, expected_columns: Collection[str]) -> pd.DataFrame:
    header_row = _find_header_row(rows, expected_columns)
    names = list(rows.iloc[header_row, : field_counts[header_row]])
    body = rows.iloc[header_row + 1 :]
    body = body[(body != "").any(axis=1)]
    if body.empty:
        raise ValueError("it has no rows below the header.")
    has_extra_fields = (body.iloc[:, len(names) :] != "").any(axis=1)
    if has_extra_fields.any():
        if not _has_unnamed_row_names(body, field_counts[body.index], names):
            row = has_extra_fields.idxmax()
            raise ValueError(
                f"row {row + 1} has {field_counts[row]} fields, and the header has {len(names)}. "
                "Name every column, and quote the values that contain the delimiter."
            )
        names.insert(0, "")
    body = body.iloc[:, : len(names)].set_axis([name or f"Unnamed: {i}" for i, name in enumerate(names)], axis=1)
    if repeated := [name for name in body.columns[body.columns.duplicated()] if name in expected_columns]:
        raise ValueError(f"several columns are named {repeated[0]!r}. Rename all but one.")
    body = body.loc[:, ~body.columns.duplicated()]
    return body.mask(body.isin(NA_VALUES))


def _has_unnamed_row_names(body: pd.DataFrame, field_counts: np.ndarray, names: list[str]) -> bool:
    """Test for the layout of R's `write.table`, whose header omits the column of row names."""
    is_complete = body.iloc[:, len(names)] != ""
    if np.any(field_counts[is_complete] != len(names) + 1) or is_complete.mean() <= 0.5:
        return False
    # If the first name is that of the cell names, it must be so after the shift too.
    names_cells = re.fullmatch(r"|index|(cell|barcode)s?([ _.]?(id|name|barcode))?", names[0], re.IGNORECASE)
    return not names_cells or body.iloc[:, 1].nunique() > len(body) / 2
