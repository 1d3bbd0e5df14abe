"""Matching of the rows of the `--obs` table to cells: by cell name, by sample, or by barcode suffix."""

import numpy as np
import pandas as pd

from .._inputs.annotations import convert_to_labels

#: A column of Cell Ranger's aggregation table, whose row i describes the barcodes that end in -i.
AGGREGATION_COLUMNS = ("molecule_h5", "sample_outs")
_BARCODE_PATTERN = r"^(.*?)([ACGT]{12,})(.*)$"


def align_table(table: pd.DataFrame, obs: pd.DataFrame) -> pd.DataFrame:
    """Return the row of `table` for each cell of `obs`, with missing values for cells that have none."""
    cell_names = pd.Index(obs.index.astype("str").str.strip())
    if key := _find_cell_column(table, cell_names):
        if list(table[key]) == list(cell_names):
            aligned = table
        else:
            _check_cell_names(table[key].dropna(), cell_names)
            aligned = _look_up_rows(table, key, cell_names)
        return aligned.drop(columns=key).set_axis(obs.index)
    for key in table.columns.intersection(obs.columns):
        samples = pd.Index(convert_to_labels(obs[key]).astype("str"))
        if table[key].isin(samples.dropna()).any() and table.drop_duplicates()[key].dropna().is_unique:
            return _look_up_rows(table, key, samples).drop(columns=key).set_axis(obs.index)
    if table.columns.isin(AGGREGATION_COLUMNS).any():
        return _align_by_suffix(table, cell_names).set_axis(obs.index)
    raise _build_mismatch_error(_find_barcode_column(table).dropna(), cell_names)


def _find_cell_column(table: pd.DataFrame, cell_names: pd.Index) -> str | None:
    """Return the column with the most cell names. A column of a few numbers can match numbered cells by chance."""
    match_counts = {}
    for name, column in table.items():
        matches = column[column.isin(cell_names)]
        if matches.nunique() > len(matches) / 4:
            match_counts[str(name)] = matches.nunique()
    return max(match_counts, key=match_counts.__getitem__, default=None)


def _find_barcode_column(table: pd.DataFrame) -> pd.Series:
    barcode_counts = [column.head(100).str.match(_BARCODE_PATTERN).sum() for _, column in table.items()]
    return table.iloc[:, int(np.argmax(barcode_counts))]


def _look_up_rows(table: pd.DataFrame, key: str, values: pd.Index) -> pd.DataFrame:
    rows = table[table[key].isin(values.dropna())].drop_duplicates()
    if (is_repeated := rows[key].duplicated()).any():
        raise ValueError(
            f"The --obs table has conflicting rows for {rows[key][is_repeated].iloc[0]!r}. Keep one of them."
        )
    return rows.set_index(key, drop=False).reindex(values)


def _check_cell_names(row_names: pd.Series, cell_names: pd.Index) -> None:
    """Raise if matching by name would be ambiguous, or would pair rows with the wrong cells."""
    if cell_names.has_duplicates:
        repeated = cell_names[cell_names.duplicated()].unique()
        raise ValueError(
            f"{len(repeated)} cell names repeat in the counts, such as {repeated[0]!r}, so the --obs table cannot be "
            "matched by name. Make the names unique in both, or give the table one row per cell in the same order."
        )
    if _is_sequence(row_names, start=1) and _is_sequence(cell_names, start=0):
        raise ValueError(
            f"The names 1..{len(row_names)} in the --obs table are row numbers, and the cells are named "
            f"0..{len(cell_names) - 1}. Add a column with the cell names."
        )
    is_matched = row_names.isin(cell_names)
    unmatched_cells = cell_names[~cell_names.isin(row_names)]
    comparable_count = min((~is_matched).sum(), len(unmatched_cells))
    shared_barcodes = _pair_barcodes(row_names[~is_matched], unmatched_cells)
    if is_matched.sum() < comparable_count or len(shared_barcodes) > comparable_count / 2:
        raise _build_mismatch_error(row_names, cell_names)


def _is_sequence(names: pd.Series | pd.Index, start: int) -> bool:
    return set(names) == set(map(str, range(start, start + len(names))))


def _pair_barcodes(row_names: pd.Series, cell_names: pd.Index) -> pd.DataFrame:
    """Pair the names that have the same nucleotide sequence, with the prefix and the suffix of each."""
    rows, cells = (
        pd.Series(names, dtype="str")
        .str.extract(_BARCODE_PATTERN)
        .set_axis(["prefix", "barcode", "suffix"], axis=1)
        .dropna()
        .drop_duplicates("barcode")
        for names in (row_names, cell_names)
    )
    return rows.merge(cells, on="barcode", suffixes=("_row", "_cell"))


def _build_mismatch_error(row_names: pd.Series, cell_names: pd.Index) -> ValueError:
    is_matched = row_names.isin(cell_names)
    pairs = _pair_barcodes(row_names[~is_matched], cell_names[~cell_names.isin(row_names)])
    if pairs.empty:
        cause = f"The cells have names such as {cell_names[0]!r}, and the rows {list(row_names[~is_matched][:2])}."
    else:
        pair = pairs.iloc[0]
        part = "prefix" if pair["prefix_row"] != pair["prefix_cell"] else "suffix"
        cause = (
            f"The barcode {pair['barcode']} has the {part} {pair[f'{part}_row']!r} in the table, "
            f"and {pair[f'{part}_cell']!r} in the counts."
        )
    return ValueError(
        f"Only {is_matched.sum()} of {len(row_names)} rows of the --obs table match a cell. {cause} A column must name "
        "each cell exactly, or each sample under the name of a column that the data have."
    )


def _align_by_suffix(table: pd.DataFrame, cell_names: pd.Index) -> pd.DataFrame:
    suffixes = pd.to_numeric(cell_names.str.extract(r"-(\d+)$", expand=False))
    if suffixes.hasnans or suffixes.min() < 1 or suffixes.max() != len(table):
        raise ValueError(
            f"The aggregation table has {len(table)} rows, so the barcodes must end in -1 to -{len(table)}. "
            f"The last is {cell_names[-1]!r}. Pass the matrix that `cellranger aggr` made from this table."
        )
    return table.iloc[suffixes - 1]
