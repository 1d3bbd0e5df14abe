"""The variables of a design, and whether each describes samples or single cells."""

from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .annotations import is_continuous, read_covariate
from .reference import infer_reference

#: A numeric variable that varies within samples divides them if its median value there has this many cells.
MIN_CELLS_PER_VALUE = 10
#: Unless it is tested, it may also have at most this many values in a sample, as times and doses do and counts do not.
MAX_VALUES_PER_SAMPLE = 20
#: A numeric condition with fewer levels is a series of doses or times, even without replicates.
MIN_CONTINUOUS_LEVELS = 5


def set_reference(values: pd.Categorical, reference: str | None) -> pd.Categorical:
    """Make `reference` the first level."""
    return values.reorder_categories(sorted(values.categories, key=lambda level: level != reference))


def read_variables(adata: AnnData, keys: Iterable[str]) -> pd.DataFrame:
    """Read columns of `.obs` as floats, or as categoricals whose first level is the baseline."""
    columns = {key: read_covariate(adata, key) for key in keys}
    for key, values in columns.items():
        if isinstance(values, pd.Categorical):
            columns[key] = set_reference(values, infer_reference(values))
    return pd.DataFrame(columns, index=pd.RangeIndex(adata.n_obs))


def encode_combinations(columns: Iterable[np.ndarray | pd.Series]) -> np.ndarray:
    """Give each row the rank of its combination of values, in lexicographic order."""
    table = pd.DataFrame({index: pd.Series(column).array for index, column in enumerate(columns)})
    return table.groupby(list(table.columns), observed=True).ngroup().to_numpy()


def find_cell_variables(
    variables: pd.DataFrame, units: np.ndarray, *, discrete: Collection[str] = (), tested: Collection[str] = ()
) -> list[str]:
    """List the numeric `variables` that vary from cell to cell within `units` and the categorical variables."""
    numeric = [key for key in variables if is_continuous(variables[key]) and key not in discrete]
    samples = encode_combinations([units, *(variables[key] for key in variables if key not in numeric)])
    keys = []
    for key in numeric:
        cell_counts = variables[key].groupby(samples).value_counts()
        value_counts = cell_counts.groupby(level=0).transform("size")
        has_many_values = key not in tested and value_counts.max() > MAX_VALUES_PER_SAMPLE
        if has_many_values or cell_counts[value_counts > 1].median() < MIN_CELLS_PER_VALUE:
            keys.append(key)
    return keys


def check_discrete_condition(condition: pd.Categorical, key: str, unit_codes: Iterable[np.ndarray]) -> None:
    """Raise if a numeric condition has about one value per level of an array in `unit_codes`."""
    levels = condition.categories
    if len(levels) < MIN_CONTINUOUS_LEVELS or pd.isna(pd.to_numeric(levels, errors="coerce")).any():
        return
    for units in unit_codes:
        is_known = (units >= 0) & (condition.codes >= 0)
        unit_counts = pd.Series(units[is_known]).groupby(condition.codes[is_known]).nunique()
        if unit_counts.median() < 2 and len(np.unique(units[is_known])) >= MIN_CONTINUOUS_LEVELS:
            term = key if key.isidentifier() else f"`{key}`"
            raise ValueError(
                f"The condition {key!r} is numeric with nearly one value per sample ({len(levels)} values), so its "
                f"levels have no replicates. To test a slope, pass `design='~ {term}'` in place of `condition_key`."
            )
