"""Colors of conditions and subtypes, shared with scanpy's plots through `.uns`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import color_sequences
from matplotlib.colors import is_color_like, rgb_to_hsv, to_hex

from .._inputs import read_categorical, read_column
from .._results.ddboost import DDBoostResult
from .._results.subtypes import SubtypesResult
from ._style import NEUTRAL, OKABE_ITO

#: Paul Tol's muted colors: safe for color blindness, and unlike those of the conditions.
SUBTYPE_COLORS = ("#332288", "#88CCEE", "#CC6677", "#117733", "#DDCC77", "#882255", "#44AA99", "#999933", "#AA4499")
REFERENCE_COLOR = "#666666"
GROUP_COLORS = (OKABE_ITO[1], OKABE_ITO[0], *OKABE_ITO[2:7])
#: Colors of a lower saturation have low contrast with white, or resemble the reference's gray.
MIN_SATURATION = 0.3
LONG_PALETTES = ("tab10", "tab20b", "Dark2", "Set1", "tab20", "tab20c", "Paired", "Set2", "Accent", "Set3")


def build_palette(n_colors: int, colorblind_palette: Sequence[str]) -> list[str]:
    """Return colors from `colorblind_palette` if it has enough, and otherwise from `LONG_PALETTES`."""
    if n_colors <= len(colorblind_palette):
        return list(colorblind_palette[:n_colors])
    colors = (color for name in LONG_PALETTES for color in color_sequences[name])
    saturated = dict.fromkeys(to_hex(color) for color in colors if rgb_to_hsv(color)[1] >= MIN_SATURATION)
    return np.resize(list(saturated), n_colors).tolist()


def _get_or_store_colors(adata: AnnData, key: str | None, names: Sequence[str], defaults: Sequence[str]) -> list[str]:
    """Look up the colors of a column's levels. Where it has none yet, store the `defaults` of `names`."""
    if key is None or key not in adata.obs.columns:
        return list(defaults)
    values, series = read_categorical(adata, key), read_column(adata.obs, key)
    n_levels, codes = len(values.categories), values.codes
    if isinstance(series.dtype, pd.CategoricalDtype):  # scanpy counts the unused categories too
        n_levels, codes = len(series.cat.categories), series.cat.codes.to_numpy()
    levels, cells = np.unique(values.codes, return_index=True)
    category_index = {
        values.categories[level]: codes[cell] for level, cell in zip(levels, cells, strict=True) if level >= 0
    }
    colors = list(adata.uns.get(f"{key}_colors", ()))
    if len(colors) < n_levels or not all(map(is_color_like, colors)):
        unused_colors = [
            color for color in build_palette(n_levels + len(defaults), GROUP_COLORS) if color not in defaults
        ]
        selected = {
            category_index[name]: color for name, color in zip(names, defaults, strict=True) if name in category_index
        }
        colors = [selected.get(level) or (unused_colors or [NEUTRAL]).pop(0) for level in range(n_levels)]
        if not adata.is_view and "/" not in key:  # files cannot hold such a key
            adata.uns[f"{key}_colors"] = colors
    return [to_hex(colors[category_index[name]]) if name in category_index else NEUTRAL for name in names]


def get_condition_colors(adata: AnnData, key: str | None, names: Sequence[str]) -> list[str]:
    """Return the colors of the conditions, of which the first is the reference."""
    return _get_or_store_colors(adata, key, names, [REFERENCE_COLOR, *build_palette(len(names) - 1, GROUP_COLORS)])


def get_subtype_colors(
    adata: AnnData, key: str, result: DDBoostResult | SubtypesResult, names: Sequence[str]
) -> list[str]:
    """Return the subtypes' colors: those of the `subtype_key` column, and for merged levels that of the first."""
    subtype_key = result.params.get("subtype_key")
    if isinstance(result, SubtypesResult) or subtype_key is None or subtype_key == f"{key}_subtype":
        return _get_or_store_colors(adata, f"{key}_subtype", names, build_palette(len(names), SUBTYPE_COLORS))
    annotated_names = [str(name) for name in result.given_subtypes.name]
    colors = _get_or_store_colors(
        adata, subtype_key, annotated_names, build_palette(len(annotated_names), SUBTYPE_COLORS)
    )
    return [colors[first] for first in np.unique(result.given_subtypes.subtype, return_index=True)[1]]
