"""A gene's mean expression in each sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D

from .._inputs import read_categorical
from .._inputs.annotations import format_level
from .._inputs.variables import encode_combinations, read_variables
from .._stats.design import build_membership
from . import _colors, _style
from ._comparison import PlotComparison
from ._matrix import PlotMatrix

#: The count that is added to a sample's total before taking the logarithm.
PSEUDOCOUNT = 0.5
#: The width over which the donors of one level are spread, relative to the distance between levels.
JITTER_WIDTH = 0.3


@dataclass(frozen=True)
class SampleLayout:
    """The horizontal position and the style of each sample."""

    x: np.ndarray
    donor: np.ndarray
    color: np.ndarray
    axis_label: str
    #: The labels of the positions 0, 1, ...; empty for a numeric axis.
    tick_labels: list[str]
    legend_handles: list[Line2D]


def samples(
    adata: AnnData,
    genes: int | str | Sequence[str] | None = None,
    *,
    group: str | int | None = None,
    subtype: str | int | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw each sample's pseudobulk mean of some genes, and connect the samples of one donor.

    The horizontal axis is the condition or, after `design`, the tested variables. For a slope, the line is the fitted
    `log2fc`, through the mean of the points. The points are not adjusted for covariates. A sample without any count of
    the gene is an open marker, at half a count.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost` that has a `sample_key`.
    genes, group, layer, use_raw, key, ax, show
        As in :func:`~sc_ddboost.pl.distributions`.
    subtype
        Use only the cells of this subtype, and the test within it.

    Returns
    -------
    Unless shown, the Axes; for several genes, a list.
    """
    comparison = PlotComparison.read(adata, key, group, subtype)
    if not comparison.params["sample_key"]:
        raise ValueError(
            f"The result in `.uns[{key!r}]` has no samples, since it was fitted without `sample_key`. "
            "Pass `sample_key` to `tl.ddboost`, or use `pl.distributions`."
        )
    condition, cell_subtype = comparison.read_cell_codes()
    is_used = condition >= 0
    if subtype is not None:
        is_used &= cell_subtype == comparison.subtype_index
        if not is_used.any():
            raise ValueError(f"The AnnData has no compared cell of `subtype={subtype!r}`.")
    matrix = PlotMatrix.read(adata, key, comparison.params, layer, use_raw)
    table = matrix.select_genes(comparison, (3 if ax is None else 1) if genes is None else genes)

    contrast = comparison.contrast
    donor = read_categorical(adata, comparison.params["sample_key"]).codes[is_used]
    variables = read_variables(adata, [] if contrast is None else contrast.variables.columns)[is_used]
    sample = encode_combinations([condition[is_used], donor, *(variables[name] for name in variables)])
    first_cells = np.unique(sample, return_index=True)[1]
    layout = _build_layout(comparison, condition[is_used][first_cells], donor[first_cells], variables.iloc[first_cells])
    weights = build_membership(sample).multiply(matrix.size_factor[is_used]).tocsr()
    totals = (weights @ matrix.read_normalized(is_used, table["column"].to_numpy())).toarray()
    log_means = np.log2((totals + PSEUDOCOUNT) / weights.sum(1)[:, None])

    width = np.clip(1.2 + 0.7 * len(layout.tick_labels), 3.2, 8)
    axes = _style.create_panels(len(table), ax, (width, 3.6))
    for index, (panel, gene) in enumerate(zip(axes, table.itertuples(), strict=True)):
        _draw_samples(panel, layout, log_means[:, index], totals[:, index] > 0, width)
        handles = list(layout.legend_handles)
        if contrast is not None and contrast.is_slope and np.isfinite(gene.log2fc):
            handles += _draw_slope(panel, comparison, layout.x, log_means[:, index], gene.log2fc)
        if handles and index == 0:
            _style.add_legend(panel, handles)
        summary = f"log₂ FC {gene.log2fc:.2g}{comparison.unit_suffix}\nFDR {_style.format_probability(gene.fdr)}"
        title = f"{_style.escape_label(gene.Index)}{comparison.subtype_suffix}"
        panel.set_title(f"{title}\n{'not tested' if np.isnan(gene.prob) else summary}", fontsize=11)
    return _style.show_or_return(axes[0] if len(axes) == 1 else axes, show)


def _build_layout(
    comparison: PlotComparison, condition: np.ndarray, donor: np.ndarray, variables: pd.DataFrame
) -> SampleLayout:
    """Put the samples on the tested numeric variable if there is one, and otherwise on the tested levels."""
    contrast, colors = comparison.contrast, np.array(comparison.get_condition_colors())[condition]
    if contrast is None:
        labels = _style.escape_labels(comparison.condition_names)
        axis_label = _style.escape_label(comparison.params["condition_key"])
        return SampleLayout(condition + _compute_jitter(donor), donor, colors, axis_label, labels, [])
    factors = [name for name in contrast.tested_keys if name != contrast.continuous_key]
    level, labels = np.zeros(len(donor), int), []
    if factors:
        variables = variables.astype({name: contrast.variables[name].dtype for name in factors})
        level = encode_combinations([variables[name] for name in factors])
        combinations = variables[factors].iloc[np.unique(level, return_index=True)[1]]
        by_factor = [_style.escape_labels(combinations[name].map(format_level)) for name in factors]
        labels = ["\n".join(names) for names in zip(*by_factor, strict=True)]
    if contrast.continuous_key is None:
        return SampleLayout(
            level + _compute_jitter(donor), donor, colors, ", ".join(_style.escape_labels(factors)), labels, []
        )
    palette = _colors.build_palette(max(len(labels), 1), _style.OKABE_ITO)
    handles = [_style.build_marker_handle(color, label) for color, label in zip(palette, labels, strict=False)]
    x, axis_label = variables[contrast.continuous_key].to_numpy(), _style.escape_label(contrast.continuous_key)
    return SampleLayout(x, donor, np.array(palette)[level], axis_label, [], handles)


def _compute_jitter(donor: np.ndarray) -> np.ndarray:
    return JITTER_WIDTH * _style.compute_offsets(donor)


def _draw_samples(ax: Axes, layout: SampleLayout, y: np.ndarray, is_detected: np.ndarray, width: float) -> None:
    fill_colors = np.where(is_detected, layout.color, "white")
    ax.scatter(
        layout.x, y, s=28 if len(y) < 100 else 10, facecolors=fill_colors, edgecolors=list(layout.color), zorder=3
    )
    # Several samples of a donor at one position are represented by their mean.
    means = pd.DataFrame({"x": layout.x, "y": y}).groupby([layout.donor, layout.x]).mean()
    paths = [points.to_numpy() for _, points in means.groupby(level=0) if len(points) > 1]
    ax.add_collection(LineCollection(paths, colors=_style.NEUTRAL, linewidths=0.8))
    ax.set(xlabel=layout.axis_label, ylabel="log₂ mean normalized expression")
    if labels := layout.tick_labels:
        ax.set_xticks(range(len(labels)), labels)
        ax.set_xlim(-0.5, len(labels) - 0.5)
        if _style.estimate_text_width("\n".join(labels).splitlines()) > (width - 0.8) / len(labels):
            ax.tick_params("x", labelrotation=30, labelrotation_mode="xtick")


def _draw_slope(ax: Axes, comparison: PlotComparison, x: np.ndarray, y: np.ndarray, log2fc: float) -> list[Line2D]:
    """Draw `log2fc` times the tested term, which may be a transformation of `x`."""
    contrast = comparison.contrast
    assert contrast is not None
    grid, first_samples = np.unique(contrast.variables[contrast.continuous_key], return_index=True)
    effect = log2fc * contrast.term[first_samples]
    return ax.plot(grid, effect + np.mean(y - np.interp(x, grid, effect)), color="black", label="fitted slope")
