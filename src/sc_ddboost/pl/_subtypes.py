"""The cells, by subtype, condition and stability."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.spatial.distance import cdist

from .._inputs import read_categorical, read_column
from .._results.ddboost import DDBoostResult
from .._results.subtypes import SubtypesResult, read_subtypes_or_ddboost_result
from . import _colors, _style
from ._comparison import PlotComparison, read_level_codes, read_subtype_codes
from ._labels import label_points
from ._projection import compute_coordinates

#: Above this count or length of the subtype names, the inline labels are numbers that refer to a legend.
MAX_INLINE_LABELS, MAX_INLINE_LABEL_LENGTH = 12, 16
#: The number of a subtype's cells, in random order, among which the position of its label is selected.
MAX_CENTER_CANDIDATES = 300
#: More groups than this share one color, against the reference's.
MAX_COLORED_GROUPS = 19
#: The total marker area in square points, and the bounds on that of one marker.
TOTAL_MARKER_AREA, MARKER_AREA_RANGE = 15_000, (0.6, 25)


def subtypes(
    adata: AnnData,
    *,
    panels: str | Sequence[str] | None = None,
    basis: str | None = None,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | dict[str, Axes] | None:
    """Draw the cells by subtype, condition and stability.

    Good subtypes hold cells of every condition, and their cells are stable over the randomized clusterings.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost` or :func:`~sc_ddboost.tl.subtypes`.
    panels
        Any of ``"subtype"``, ``"condition"`` and ``"stability"``. By default all that apply, or the first with `ax`.
        Annotated subtypes have no stability.
    basis
        An entry of `.obsm`, such as ``"umap"``. By default a UMAP or t-SNE if there is one. Otherwise the stored
        embedding, or a PCA of up to 10,000 cells, is projected onto the plane that separates the subtypes best.
    key
        The `key_added` of the fit.
    ax
        Where to draw a single panel.
    show
        Show the figure; by default `scanpy.settings.autoshow`.

    Returns
    -------
    Unless shown, the Axes; several by the names of their panels.
    """
    result = read_subtypes_or_ddboost_result(adata, key)
    params, names = result.params, result.subtype_names
    subtype = read_subtype_codes(adata, key, result.subtype_labels)
    if subtype.max(initial=-1) < 0:
        raise ValueError("The AnnData holds no cell that has a subtype.")
    applies = {
        "subtype": True,
        "condition": params["condition_key"] is not None or params.get("design") is not None,
        "stability": params.get("subtype_key") in (None, f"{key}_subtype"),
    }
    selected = _style.select_panels(panels, [name for name in applies if applies[name]], ax)
    points, axis_names = compute_coordinates(adata, key, params, basis, subtype)
    draw_order = np.random.default_rng(0).permutation(np.flatnonzero((subtype >= 0) & np.isfinite(points).all(1)))
    points, subtype, area = (
        points[draw_order],
        subtype[draw_order],
        np.clip(TOTAL_MARKER_AREA / len(draw_order), *MARKER_AREA_RANGE),
    )

    inline_labels, entries = build_subtype_labels(names)
    conditions = _read_conditions(adata, key, result) if "condition" in selected else None
    legends = [entries * ("subtype" in selected), conditions[2] if conditions else []]
    sizes = np.array([(0, 0), *(_style.estimate_legend_size(texts) for texts in legends if texts)])
    panel_inches = max(3.7, sizes[:, 1].max() + 0.8)
    axes = _style.create_panels(
        len(selected), ax, (panel_inches, panel_inches), extra_width=sizes[:, 0].sum() + 0.8 * ("stability" in selected)
    )
    by_name, (xlabel, ylabel) = dict(zip(selected, axes, strict=True)), _style.escape_labels(axis_names)
    for name, panel in by_name.items():
        panel.set(title=name.capitalize(), xlabel=xlabel, ylabel=ylabel, xticks=[], yticks=[])
    if conditions:
        code, colors, texts = conditions
        _style.draw_points(
            by_name["condition"], points, s=area, c=np.array([*colors, _style.NEUTRAL])[code[draw_order]]
        )
        _style.add_legend(
            by_name["condition"], [*map(_style.build_marker_handle, colors, texts, strict=True)], "beside"
        )
    if "stability" in selected:
        panel, stability = by_name["stability"], read_column(adata.obs, f"{key}_stability").to_numpy(float)[draw_order]
        dots = _style.draw_points(panel, points, s=area, c=stability, cmap="viridis_r", vmin=0, vmax=1)
        panel.figure.colorbar(dots, ax=panel, shrink=0.7, label="co-clustering frequency")
    if "subtype" in selected:
        panel, colors, present = (
            by_name["subtype"],
            _colors.get_subtype_colors(adata, key, result, names),
            np.unique(subtype),
        )
        _style.draw_points(panel, points, s=area, c=np.array(colors)[subtype])
        if entries:
            _style.add_legend(panel, [_style.build_marker_handle(colors[k], entries[k]) for k in present], "beside")
        centers = [_find_central_point(points[subtype == k][:MAX_CENTER_CANDIDATES]) for k in present]
        label_points(panel, centers, [inline_labels[k] for k in present], centered=True)
    return _style.show_or_return_panels(selected, axes, show)


def _find_central_point(points: np.ndarray) -> np.ndarray:
    """Return the point with the smallest sum of root distances. Unlike the median, it never lies between clusters."""
    return points[np.sqrt(cdist(points, points)).sum(1).argmin()]


def build_subtype_labels(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the inline label of each subtype, and legend entries if those labels are numbers."""
    longest = max(map(len, names))
    if longest <= 3 or (len(names) <= MAX_INLINE_LABELS and longest <= MAX_INLINE_LABEL_LENGTH):
        return _style.escape_labels(names), []
    numbers = [str(k + 1) for k in range(len(names))]
    return numbers, [f"{k + 1}: {text}" for k, text in enumerate(_style.escape_labels(names))]


def _read_conditions(
    adata: AnnData, key: str, result: DDBoostResult | SubtypesResult
) -> tuple[np.ndarray, list[str], list[str]]:
    """Return each cell's condition code, and the conditions' colors and legend entries."""
    condition_key = result.params["condition_key"]
    if condition_key is None:
        comparison = PlotComparison.read(adata, key, None)
        texts = _style.escape_labels(comparison.condition_names)
        return comparison.read_cell_codes()[0], comparison.get_condition_colors(), texts
    names, has_reference = list(read_categorical(adata, condition_key).categories), False
    if isinstance(result, DDBoostResult) and result.samples.term is None:
        names, has_reference = [str(result.reference), *result.group_names], True
    codes, texts = read_level_codes(adata, condition_key, names), _style.escape_labels(names)
    colors = _colors.get_condition_colors(adata, condition_key, names)
    texts[0] += " (reference)" * has_reference
    if len(names) - 1 > MAX_COLORED_GROUPS:
        return np.minimum(codes, 1), [colors[0], _style.POSITIVE], [texts[0], f"{len(names) - 1} other groups"]
    return codes, colors, texts
