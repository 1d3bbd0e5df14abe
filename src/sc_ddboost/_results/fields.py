"""The `.obs`, `.obsm` and `.var` fields that accompany a result in `.uns`."""

from typing import Any

import numpy as np
import pandas as pd

from .._stats.cells import Cells
from .._subtypes.clustering import Clusterings, compute_stability


def build_subtype_fields(
    key: str, cells: Cells, clusterings: Clusterings, subtypes: pd.Categorical, embedding: np.ndarray | None
) -> dict[str, Any]:
    """Return the `obs` and `obsm` fields that describe the `subtypes` of the used cells."""
    obs = {
        f"{key}_subtype": pd.Categorical.from_codes(cells.expand_to_all_cells(subtypes.codes), subtypes.categories),
        f"{key}_stability": cells.expand_to_all_cells(compute_stability(clusterings.labels, clusterings.draws), np.nan),
    }
    obsm = {} if embedding is None or not embedding.size else {f"X_{key}": cells.expand_to_all_cells(embedding, np.nan)}
    return {"obs": obs, "obsm": obsm}
