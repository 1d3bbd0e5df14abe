"""The result of `tl.subtypes`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData

from .._inputs import read_categorical, read_column
from .ddboost import DDBoostResult
from .renaming import read_ddboost_result
from .storage import FORMAT_VERSION, read_result


@dataclass(frozen=True)
class SubtypesResult:
    """The options of a clustering. Its labels are stored in `.obs` alone."""

    params: dict[str, Any]
    subtype_names: list[str]

    @property
    def subtype_labels(self) -> list[str]:
        """The labels in `.obs`."""
        return self.subtype_names

    def to_uns(self) -> dict[str, Any]:
        """Return the stored form."""
        params = self.params | {"n_subtypes": len(self.subtype_names)}
        return {"tool": "subtypes", "format_version": FORMAT_VERSION, "params": params}


def get_stored_tool(adata: AnnData, key: str) -> str | None:
    """Return the name of the tool whose result is under `key`, if any."""
    entry = adata.uns.get(key)
    return entry.get("tool") if isinstance(entry, Mapping) else None


def read_subtypes_or_ddboost_result(adata: AnnData, key: str) -> SubtypesResult | DDBoostResult:
    """Open the result of either tool that assigns subtypes."""
    if get_stored_tool(adata, key) != "subtypes":
        return read_ddboost_result(adata, key)
    params = dict(read_result(adata, key, "subtypes")["params"])
    return SubtypesResult(params, list(read_categorical(adata, f"{key}_subtype").categories))


def read_size_factors(adata: AnnData, key: str) -> np.ndarray | None:
    """Return the cells' size factors in the fit, with 1 for excluded cells, or None if the result stores none."""
    name = f"{key}_size_factor"
    return read_column(adata.obs, name).to_numpy(float, na_value=1.0) if name in adata.obs.columns else None
