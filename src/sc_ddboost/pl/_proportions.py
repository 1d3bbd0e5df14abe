"""The subtypes' proportions in two conditions."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ..get._ddboost import composition
from . import _style
from ._comparison import PlotComparison

ROW_INCHES, BAR_HEIGHT = 0.26, 0.38
_BLOCK_COLOR, _PAIR_COLOR = "#E8EEF4", "#444444"


def proportions(
    adata: AnnData,
    *,
    group: str | int | None = None,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw each subtype's proportion in the reference and in a group, with 95% intervals.

    With replicates, each sample is a point, and lines connect paired samples. A shaded block of subtypes has
    compensating changes and an unchanged total, so genes with equal means in it are not DD. On the right is the
    probability that a proportion changed.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    group
        The group to compare with the reference. By default, that with the most DD genes.
    key
        The `key_added` of the fit.
    ax
        Where to draw.
    show
        Show the figure; by default `scanpy.settings.autoshow`.

    Returns
    -------
    Unless shown, the Axes.
    """
    comparison = PlotComparison.read(adata, key, group)
    table = composition(adata, group=comparison.group_name, key=key)
    order = np.argsort(table["block"].to_numpy(), kind="stable")
    table, rows = table.iloc[order], np.arange(len(table))
    names, conditions = _style.escape_labels(table.index), _style.escape_labels(comparison.condition_names)
    is_replicated = bool(comparison.params["sample_key"])
    width = 4.5 + _style.estimate_text_width(names) + _style.estimate_text_width(conditions)
    ax = _style.prepare_axes(ax, (width, 2.5 + (1.5 if is_replicated else 1) * ROW_INCHES * len(table)))
    handles, colors = [], comparison.get_condition_colors()
    for code, condition in enumerate(("reference", "group")):
        y, widths = rows + BAR_HEIGHT * (code - 0.5), table[f"proportion_{condition}"]
        handles.append(ax.barh(y, widths, BAR_HEIGHT, color=colors[code], alpha=0.65, label=conditions[code]))
        ax.hlines(y, table[f"lower_{condition}"], table[f"upper_{condition}"], color="black", linewidth=1)
    others: list[Line2D | Patch] = [Line2D([], [], color="black", linewidth=1, label="95% interval")]
    if is_replicated:
        others += _draw_samples(ax, comparison, order)
    if _shade_blocks(ax, table):
        others.append(Patch(color=_BLOCK_COLOR, label="total unchanged"))
    _style.add_legend(ax, handles + others, "below", ncols=2 if len(others) == 2 else 3)

    ax.set_yticks(rows, names)
    ax.set(
        xlim=(0, min(ax.get_xlim()[1], 1.02)),
        ylim=(len(table) - 0.5, -0.5),
        xlabel="proportion of cells",
        ylabel="subtype",
    )
    ax.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
    ax.set_title(f"{comparison.title}\nP(composition changed) {_style.format_probability(table['prob_any'].iloc[0])}")
    _style.add_probability_axis(ax, table["prob"], "P(proportion changed)")
    return _style.show_or_return(ax, show)


def _draw_samples(ax: Axes, comparison: PlotComparison, subtype_order: np.ndarray) -> list[Line2D]:
    """Draw each sample's proportions, and connect a donor's samples across the conditions. Return legend handles."""
    samples = comparison.result.samples
    is_compared = samples.side[comparison.index] >= 0
    condition, donor = samples.side[comparison.index][is_compared], samples.name[is_compared].astype(str)
    cell_counts = samples.cells[is_compared][:, subtype_order]
    x = cell_counts / cell_counts.sum(1, keepdims=True)
    offsets = condition - 0.5
    for code in (0, 1):
        offsets[condition == code] += 0.6 * _style.compute_offsets(donor[condition == code])
    y = np.arange(len(subtype_order)) + BAR_HEIGHT * offsets[:, None]
    ax.scatter(x, y, s=9, facecolor="white", edgecolor="black", linewidth=0.5, zorder=3)
    handles = [Line2D([], [], color="black", marker="o", mfc="white", ms=4, linestyle="", label="sample")]
    pairs = np.argwhere((donor[:, None] == donor) & (condition[:, None] < condition))
    if len(pairs):
        segments = np.stack([x, y], axis=-1)[pairs].swapaxes(1, 2).reshape(-1, 2, 2)
        ax.add_collection(LineCollection(list(segments), colors=_PAIR_COLOR, linewidths=0.5))
        handles.append(Line2D([], [], color=_PAIR_COLOR, linewidth=0.5, label="same donor"))
    return handles


def _shade_blocks(ax: Axes, table: pd.DataFrame) -> bool:
    """Shade the blocks with more than one subtype and fewer than all. Return whether there are any."""
    blocks = [rows for rows in table.groupby("block").indices.values() if 1 < len(rows) < len(table)]
    for rows in blocks:
        ax.axhspan(rows[0] - 0.46, rows[-1] + 0.46, color=_BLOCK_COLOR, linewidth=0, zorder=0)
        before, after = table[["proportion_reference", "proportion_group"]].iloc[rows].sum()
        text = f"together\n{before:.0%} → {after:.0%}"
        ax.text(0.99, rows.mean(), text, transform=ax.get_yaxis_transform(), ha="right", va="center", fontsize=8)
    if blocks:
        ax.set_xlim(right=1.25 * ax.get_xlim()[1])
    return bool(blocks)
