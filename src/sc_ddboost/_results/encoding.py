"""The stored form of mappings and tables whose keys are users' names. In a file those are values, never keys."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from .._inputs.formula import Contrast


def encode_contrast(contrast: Contrast | None) -> str | dict[str, np.ndarray] | None:
    """Return `contrast` in a form that `.h5ad` and `.zarr` keep, with any names and in their order."""
    if not isinstance(contrast, Mapping):
        return contrast
    names = np.array([str(name) for name in contrast], object)
    return {"names": names, "combinations": np.array(list(contrast.values()), object)}


def decode_contrast(stored: Any) -> Contrast | None:
    """Invert :func:`encode_contrast`."""
    if not isinstance(stored, Mapping):
        return stored
    return dict(zip(map(str, stored["names"]), map(str, stored["combinations"]), strict=True))


def encode_table(table: pd.DataFrame | None) -> dict[str, Any] | None:
    """Return `table` with numbered columns, and their names."""
    if table is None:
        return None
    numbered = table.set_axis([str(index) for index in range(table.shape[1])], axis=1)
    return {"names": np.array(list(table.columns), object), "values": numbered.rename(index=str)}


def decode_table(stored: Mapping[str, Any] | None) -> pd.DataFrame | None:
    """Invert :func:`encode_table`."""
    if stored is None:
        return None
    return stored["values"].set_axis([str(name) for name in stored["names"]], axis=1).reset_index(drop=True)
