"""Columns of `.obs` as categoricals and as covariates."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted

from .names import build_unknown_name_error, format_names

#: What `astype(str)` makes of a missing value. "None" and "NA" are not included, since they can name a treatment.
MISSING_LABELS = frozenset({"", "nan", "NaN", "<NA>"})
#: Labels of cells whose donor is not known, in lower case, from CELLxGENE and from demultiplexing tools.
DONOR_PLACEHOLDERS = frozenset(
    {"unknown", "pooled", "na", "n/a", "none", "null", "unassigned", "ambiguous", "doublet", "multiplet", "negative"}
)
#: A column with more levels than this is an identifier, not a covariate.
MAX_COVARIATE_LEVELS = 500


def load_dataframe(annotations: Any) -> pd.DataFrame:
    """Return `.obs` or `.var` as a DataFrame, loading it if `read_lazy` left it on disk."""
    return annotations if isinstance(annotations, pd.DataFrame) else annotations.to_memory()


def read_column(annotations: Any, key: object, attribute: str = ".obs") -> pd.Series:
    """Read one column of `.obs` or `.var`."""
    if not isinstance(key, str) or key not in annotations.columns:
        raise build_unknown_name_error(f"`{attribute}` column", key, annotations.columns)
    column = load_dataframe(annotations[[key]])[key]
    if isinstance(column, pd.DataFrame):
        raise ValueError(f"`{attribute}` has {column.shape[1]} columns named {key!r}. Rename or drop all but one.")
    return column


def is_continuous(column: pd.Series) -> bool:
    """Test whether a column has a numeric type other than boolean."""
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_bool_dtype(column)


def format_level(level: Any) -> str:
    """Convert a level to NFC text without surrounding spaces. An integer stored as a float loses its decimals."""
    if isinstance(level, float | np.floating) and level.is_integer():
        return str(int(level))
    return unicodedata.normalize("NFC", str(level).strip())


def join_levels(table: pd.DataFrame) -> list[str]:
    """Return one label for each row of `table`."""
    return [", ".join(map(format_level, row)) for row in table.itertuples(index=False)]


def convert_to_labels(column: pd.Series, placeholders: frozenset[str] = frozenset()) -> pd.Categorical:
    """Convert a column to string labels without unused levels. Missing values and `placeholders` get the code -1.

    Categories keep their order. Other values are sorted, and numbers count as ordered.
    """
    values = pd.Categorical(column).remove_unused_categories()
    is_numeric = pd.api.types.is_numeric_dtype(values.categories)
    names = [format_level(level) for level in values.categories]
    levels = [name for name in dict.fromkeys(names) if name not in MISSING_LABELS and name.lower() not in placeholders]
    if not is_numeric and not isinstance(column.dtype, pd.CategoricalDtype):
        levels = natsorted(levels)
    categories = pd.Index(levels, dtype=object)
    codes = np.append(categories.get_indexer(names), -1)[values.codes]
    return pd.Categorical.from_codes(codes, categories, ordered=values.ordered or is_numeric)


def read_categorical(adata: AnnData, key: object, placeholders: frozenset[str] = frozenset()) -> pd.Categorical:
    """Read a column of `.obs` with `convert_to_labels`, and raise if two labels differ only in letter case."""
    values = convert_to_labels(read_column(adata.obs, key), placeholders)
    folded = pd.Index([unicodedata.normalize("NFKC", level).casefold() for level in values.categories], dtype=object)
    if folded.has_duplicates:
        variants = values.categories[folded == folded[folded.duplicated()][0]]
        raise ValueError(
            f"The labels {format_names(variants)} in `.obs[{key!r}]` differ only in letter case. "
            "Use one spelling if they are the same level, or distinct names if they are not."
        )
    return values


def find_level(values: pd.Categorical, level: object, key: str) -> str:
    """Match a user's value, such as `1` or `"1"`, to a level."""
    for name in (str(level), format_level(level)):
        if name in values.categories:
            return name
    raise build_unknown_name_error(f"`.obs[{key!r}]` level", format_level(level), values.categories)


def read_covariate(adata: AnnData, key: str) -> np.ndarray | pd.Categorical:
    """Read a numeric column of `.obs` as floats, with NaN for a missing value, and any other as labels."""
    column = read_column(adata.obs, key)
    if is_continuous(column):
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
        if np.isinf(numbers).any():
            raise ValueError(f"The covariate {key!r} has infinite values. Replace them, or exclude those cells.")
        return numbers
    values = read_categorical(adata, key)
    if len(values.categories) > MAX_COVARIATE_LEVELS:
        raise ValueError(
            f"The covariate {key!r} has {len(values.categories)} levels, and the limit is {MAX_COVARIATE_LEVELS}. "
            "Merge levels, or convert it to a numeric type if it is continuous."
        )
    return values


def encode_covariates(adata: AnnData, keys: str | Sequence[str] | None) -> pd.DataFrame:
    """Encode covariates as float columns, without an intercept. A missing value is NaN.

    A numeric column is unchanged. Any other gives an indicator named ``key[level]`` for each level but the first. The
    column index has two levels: the key, and that name.
    """
    names, columns = [], []
    for key in dict.fromkeys([keys] if isinstance(keys, str) else () if keys is None else keys):
        values = read_covariate(adata, key)
        if isinstance(values, np.ndarray):
            names.append((key, key))
            columns.append(values)
            continue
        for code, level in enumerate(values.categories[1:], start=1):
            names.append((key, f"{key}[{level}]"))
            columns.append(np.where(values.codes < 0, np.nan, values.codes == code))
    matrix = np.column_stack(columns) if columns else np.empty((adata.n_obs, 0))
    return pd.DataFrame(matrix, columns=pd.MultiIndex.from_tuples(names, names=["key", "name"]))
