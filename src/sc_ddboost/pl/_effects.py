"""Genes as points: the size of each change, its evidence and its cause."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._inputs import find_names
from . import _style
from ._comparison import PlotComparison
from ._labels import label_points

CAUSES = {
    "composition": _style.OKABE_ITO[0],
    "expression": _style.OKABE_ITO[3],
    "composition and expression": _style.OKABE_ITO[4],
    "dispersion": _style.OKABE_ITO[2],
}
#: A part of the fold change is the only cause if it has this fraction of the two parts' absolute sum.
DOMINANT_FRACTION = 2 / 3
#: A gene is labeled for a part of its fold change only above this size.
MIN_LABELED_LOG2FC = 0.2
_FIGURE_SIZE = (5.4, 4.8)


def volcano(
    adata: AnnData,
    genes: int | str | Sequence[str] = 10,
    *,
    group: str | int | None = None,
    subtype: str | int | None = None,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw each gene's absolute `score` against its fold change, with the DD genes colored by cause.

    `score` is the posterior mean of the fold change over its regularized sd. Significance follows from `lfsr`, so it
    has no exact threshold on this axis. The cause is `log2fc_composition` or `log2fc_expression` if that part
    is at least twice the other in size, and dispersion if only a change of dispersion is probable.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    genes
        The genes to name, or how many of the DD genes with the largest absolute `score`.
    group
        The group to compare with the reference. By default, that with the most DD genes.
    subtype
        Draw the changes within this subtype alone, colored by direction.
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
    comparison = PlotComparison.read(adata, key, group, subtype)
    table = comparison.genes.sort_values("score", key=abs, ascending=False, kind="stable")
    points, labeled = np.column_stack([table["log2fc"], table["score"].abs()]), _select_labeled_genes(table, genes)
    ax, is_dd = _style.prepare_axes(ax, _FIGURE_SIZE), table["is_dd"].to_numpy()
    _style.draw_points(ax, points[~is_dd], s=6, color=_style.NEUTRAL)
    handles = [
        *_draw_significant_genes(ax, points[is_dd], table[is_dd]),
        _style.build_marker_handle(_style.NEUTRAL, "not DD"),
    ]
    _style.add_legend(ax, handles, "below", ncols=2)
    x_limit = 1.1 * np.abs(points[:, 0]).max(initial=0.5 / comparison.term_range)
    ax.axvline(0, color="black", linewidth=0.6, zorder=0)
    ax.set(xlim=(-x_limit, x_limit), ylim=(0, 1.1 * points[:, 1].max(initial=3)))
    ax.set(xlabel=f"log₂ fold change{comparison.unit_suffix}", ylabel="|score| (z-like)")
    ax.set_title(f"{comparison.title}{comparison.subtype_suffix}\n{comparison.format_gene_count()}")
    label_points(ax, points[labeled], _style.escape_labels(table.index[labeled]))
    return _style.show_or_return(ax, show)


def decomposition(
    adata: AnnData,
    genes: int | str | Sequence[str] = 10,
    *,
    group: str | int | None = None,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw the two parts of each DD gene's fold change: from composition, and from expression within subtypes.

    The parts add up to the whole change. On the dotted line they cancel.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    genes
        The genes to name, DD or not; or how many DD genes, taken from the far ends of both axes.
    group, key, ax, show
        As in :func:`~sc_ddboost.pl.volcano`.

    Returns
    -------
    Unless shown, the Axes.
    """
    comparison = PlotComparison.read(adata, key, group)
    table = comparison.genes
    points, is_dd = table[["log2fc_composition", "log2fc_expression"]].to_numpy(), table["is_dd"].to_numpy()
    magnitudes = np.abs(points) * is_dd[:, None] * comparison.term_range
    rank = np.where(
        magnitudes > MIN_LABELED_LOG2FC, np.argsort(np.argsort(-magnitudes, axis=0), axis=0), len(table)
    ).min(1)
    order = np.argsort(rank, kind="stable")
    labeled = order[_select_labeled_genes(table.iloc[order], genes)]
    ax = _style.prepare_axes(ax, _FIGURE_SIZE)
    label = f"log₂ fold change{comparison.unit_suffix}"
    ax.set(xlabel=f"{label} from composition", ylabel=f"{label} from expression")
    ax.set_title(f"{comparison.title}\n{comparison.format_gene_count()}")
    if not is_dd.any() and not len(labeled):
        _style.add_placeholder(ax, "No gene is DD.")
        return _style.show_or_return(ax, show)
    _style.draw_points(ax, points[labeled[~is_dd[labeled]]], s=12, color=_style.NEUTRAL)
    handles = _draw_significant_genes(ax, points[is_dd], table[is_dd])
    limits = 1.15 * np.abs(np.vstack([points[is_dd], points[labeled]])).max(0, initial=0.5 / comparison.term_range)
    ax.set(xlim=(-limits[0], limits[0]), ylim=(-limits[1], limits[1]))
    for line in (ax.axhline, ax.axvline):
        line(0, color="black", linewidth=0.6, zorder=0)
    zero_sum_line = ax.axline(
        (0, 0), slope=-1, color="black", linewidth=0.8, linestyle=":", label="no net change", zorder=0
    )
    _style.add_legend(ax, [*handles, zero_sum_line], "below", ncols=2)
    label_points(ax, points[labeled], _style.escape_labels(table.index[labeled]))
    return _style.show_or_return(ax, show)


def _select_labeled_genes(table: pd.DataFrame, genes: int | str | Sequence[str]) -> np.ndarray:
    if isinstance(genes, int | np.integer):
        return np.flatnonzero(table["is_dd"])[: max(genes, 0)]
    return find_names(genes, table.index)


def _classify_causes(table: pd.DataFrame) -> np.ndarray:
    """Return each gene's key in `CAUSES`."""
    composition, expression = table["log2fc_composition"].abs(), table["log2fc_expression"].abs()
    threshold = DOMINANT_FRACTION * (composition + expression)
    # A change of mean often changes the dispersion too, so dispersion is the cause only where it is the only change.
    is_dispersion = (table["prob_shape"] > 0.5) & (table[["prob_composition", "prob_expression"]].max(axis=1) <= 0.5)
    masks = [is_dispersion, composition >= threshold, expression >= threshold]
    return np.select(masks, ["dispersion", "composition", "expression"], "composition and expression")


def _draw_significant_genes(ax: Axes, points: np.ndarray, table: pd.DataFrame) -> list[Line2D]:
    """Color DD genes by cause, or within a subtype by direction. Return the legend's entries."""
    if "prob_composition" in table:
        kind, colors = _classify_causes(table), CAUSES
    else:
        kind, colors = np.where(table["log2fc"] > 0, "up", "down"), {"down": _style.NEGATIVE, "up": _style.POSITIVE}
    point_colors = [colors[name] for name in kind[::-1]]  # the top-ranked genes are drawn last
    _style.draw_points(ax, points[::-1], s=12, color=point_colors, alpha=0.85)
    return [
        _style.build_marker_handle(colors[name], f"{name} ({np.sum(kind == name):,})")
        for name in colors
        if name in kind
    ]
