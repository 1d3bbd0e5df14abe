"""Conversion of the text columns of the `--obs` table, and their addition to `.obs`."""

from collections.abc import Collection

import numpy as np
import pandas as pd
from natsort import natsorted

from .._inputs.annotations import convert_to_labels, is_continuous


def make_storable_name(name: str) -> str:
    """Return a column name that `.h5ad` can store: HDF5 forbids '/' and '.', and anndata reserves '_index'."""
    return f"{name}_" if name in ("_index", ".") else name.replace("/", "_")


def make_storable_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Apply `make_storable_name`. Of two columns that then have the same name, the later gets a suffix."""
    names: list[str] = []
    for name in map(make_storable_name, table.columns):
        while name in names:
            name += "_"
        names.append(name)
    index_name = table.index.name
    is_index_name_storable = index_name not in names and "/" not in str(index_name)
    return table.set_axis(names, axis=1).rename_axis(index_name if is_index_name_storable else None)


def add_columns(
    obs: pd.DataFrame, table: pd.DataFrame, label_keys: Collection[str], numeric_keys: Collection[str]
) -> pd.DataFrame:
    """Add the aligned text `table` to `obs`.

    Columns in `label_keys` stay text. Those in `numeric_keys` must be all numbers or all text. Any other becomes
    numeric if that loses nothing.
    """
    columns = {}
    for name in table.columns:
        text = table[name]
        if name in obs.columns:
            if name in label_keys or name in numeric_keys:
                _check_same_values(obs[name], text)
        elif name in label_keys:
            columns[name] = _convert_to_categorical(text)
        elif name in numeric_keys:
            columns[name] = _convert_numeric_option(text)
        else:
            numbers = _parse_numbers(text)
            is_lossless = numbers.nunique() == text.nunique() and not text.str.match(r"0\d").any()
            columns[name] = numbers if is_lossless else _convert_to_categorical(text)
    return pd.concat([obs, pd.DataFrame({name: column.array for name, column in columns.items()}, obs.index)], axis=1)


def _parse_numbers(text: pd.Series) -> pd.Series:
    return pd.to_numeric(text, errors="coerce")


def _convert_to_categorical(text: pd.Series) -> pd.Series:
    """Keep labels as typed. If all are numbers, order them by value, so that the lowest is the default reference."""
    levels = pd.Series(natsorted(text.dropna().unique()), dtype="str")
    numbers = _parse_numbers(levels)
    is_ordered = bool(numbers.notna().all())
    categories = levels.iloc[np.argsort(numbers.to_numpy(), kind="stable")] if is_ordered else levels
    return text.astype(pd.CategoricalDtype(categories, ordered=is_ordered))


def _convert_numeric_option(text: pd.Series) -> pd.Series:
    """Convert a covariate or size factors, which may have decimal commas."""
    has_comma = text.str.fullmatch(r"[+-]?\d+,\d+([eE][+-]?\d+)?")
    if has_comma.any() and text[has_comma].str.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}").all():
        raise ValueError(
            f"In the column {text.name!r} of the --obs table, {text[has_comma].iloc[0]!r} may have a decimal comma or "
            "a thousands separator. Write numbers with a decimal point and no separator."
        )
    numbers = _parse_numbers(text.mask(has_comma, text.str.replace(",", ".")))
    if numbers.isna().all():
        return _convert_to_categorical(text)
    if (is_invalid := numbers.isna() & text.notna()).any():
        raise ValueError(
            f"The column {text.name!r} of the --obs table mixes numbers with text, such as {text[is_invalid].iloc[0]!r}"
            ". Leave a missing number empty. If the values are labels, start each with a letter."
        )
    return numbers


def _check_same_values(stored: pd.Series, text: pd.Series) -> None:
    if is_continuous(stored):
        is_equal = np.isclose(stored.to_numpy(dtype=float, na_value=np.nan), _parse_numbers(text), rtol=1e-5, atol=0)
    else:
        is_equal = np.asarray(convert_to_labels(stored).astype(object) == text.to_numpy(dtype=object))
    if (differs := ~is_equal & text.notna().to_numpy()).any():
        raise ValueError(
            f"Both the data and the --obs table have a column {text.name!r}, and they differ for {differs.sum()} "
            f"cells, such as {stored.index[differs][0]!r}. Rename it in the table."
        )
