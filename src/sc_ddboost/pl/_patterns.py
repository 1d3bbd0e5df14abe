"""The equal-mean patterns over subtypes, and their gene counts."""

from collections.abc import Iterable, Sequence

import matplotlib.pyplot as plt
import numpy as np
from anndata import AnnData
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._inputs import build_unknown_name_error
from . import _style
from ._comparison import PlotComparison

ROW_INCHES, BAR_INCHES = 0.24, 1.4
_COLORMAP = plt.get_cmap("Greys")
_NO_PATTERN = "No gene differs\nbetween subtypes."


def patterns(
    adata: AnnData,
    *,
    n_patterns: int = 12,
    compare: Iterable[str] | None = None,
    panels: str | Sequence[str] | None = None,
    group: str | int | None = None,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | dict[str, Axes] | None:
    """Draw the most frequent patterns of means over the subtypes, and the sizes of the sets of genes that share one.

    Genes with one mean in all subtypes are omitted. A weak gene gains power from a large set, because all its
    genes respond to the same change of composition.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    n_patterns
        How many patterns to show. Each is a column of dots, which are darker where the mean is higher.
    compare
        The genes that another method found. The set sizes are then drawn for the DD genes that it found too and for
        those that it missed, as in Figure 8 of the scDDboost paper. By default, for DD genes and the others.
    panels
        Any of ``"patterns"`` and ``"sets"``. By default both, or the first with `ax`.
    group
        The group to compare with the reference. By default, that with the most DD genes.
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
    comparison = PlotComparison.read(adata, key, group)
    selected = _style.select_panels(panels, ("patterns", "sets"), ax)
    if n_patterns < 1:
        raise ValueError(f"`n_patterns` must be at least 1, not {n_patterns!r}.")
    table, stored = comparison.genes, comparison.result.patterns
    ranks, best = stored.ranks[table["row"]], stored.best[table["row"]]
    differs, is_dd = ranks.any(1), table["is_dd"].to_numpy()
    sets = {"DD": is_dd, "not DD": ~is_dd}
    if compare is not None:
        others = [compare] if isinstance(compare, str) else [str(name) for name in compare]
        is_in_other = table.index.isin(others)
        if others and not is_in_other.any():
            raise build_unknown_name_error(
                "tested gene", others[0], table.index, "`compare` takes the names that the tables show."
            )
        sets = {"DD here only": is_dd & ~is_in_other, "DD in both": is_dd & is_in_other}

    names = _style.escape_labels(comparison.subtypes)
    height = max(3.8, 1.4 + BAR_INCHES + ROW_INCHES * len(names) * ("patterns" in selected))
    axes = _style.create_panels(
        len(selected), ax, (max(4.6, 1 + 0.3 * n_patterns), height), extra_width=_style.estimate_text_width(names)
    )
    for name, panel in zip(selected, axes, strict=True):
        title = "Most frequent patterns" if name == "patterns" else "Sets of genes with one pattern"
        panel.set_title(f"{title}\n{comparison.title}")
        if not differs.any():
            _style.add_placeholder(panel, _NO_PATTERN)
        elif name == "patterns":
            _draw_frequent_patterns(panel, ranks[differs], is_dd[differs], names, n_patterns)
        else:
            _draw_set_sizes(panel, {label: np.bincount(best)[best[genes & differs]] for label, genes in sets.items()})
            if ax is None and height > 6:
                panel.set(box_aspect=1, anchor="N")
    return _style.show_or_return_panels(selected, axes, show)


def _draw_frequent_patterns(ax: Axes, ranks: np.ndarray, is_dd: np.ndarray, names: list[str], n_patterns: int) -> None:
    """Draw a column of dots for each pattern, under a bar of its genes. Bars stand on y = -0.7, and rise towards -y."""
    distinct, inverse, sizes = np.unique(ranks, axis=0, return_inverse=True, return_counts=True)
    top = np.argsort(-sizes, kind="stable")[:n_patterns]
    distinct, sizes, significant_counts = distinct[top], sizes[top], np.bincount(inverse.ravel(), is_dd)[top]
    x, y = np.indices(distinct.shape)
    level = distinct / distinct.max(1, keepdims=True)
    ax.scatter(x, y, s=70, c=level, cmap=_COLORMAP, vmin=0, vmax=1, edgecolors="#999999", linewidths=0.6)
    bar_range = BAR_INCHES / ROW_INCHES
    for counts, color in ((sizes, _style.NEUTRAL), (significant_counts, _style.POSITIVE)):
        bars = ax.bar(np.arange(len(top)), -bar_range * counts / sizes[0], 0.7, -0.7, color=color)
        if counts is sizes:
            for bar, size in zip(bars, sizes, strict=True):
                ax.text(bar.get_center()[0], bar.get_height() - 0.8, f"{size:,}", ha="center", va="bottom", fontsize=8)
    ax.set_yticks([-0.7 - bar_range / 2, *range(len(names))], ["genes", *names])
    ax.set(xlim=(-0.6, max(len(top), 4) - 0.4), ylim=(len(names) - 0.4, -1.6 - bar_range), xticks=[])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    low, high = _style.build_marker_handle("white", "lowest mean"), _style.build_marker_handle("black", "highest mean")
    low.set_markeredgecolor("#999999")
    handles = [Patch(color=_style.POSITIVE, label="DD"), Patch(color=_style.NEUTRAL, label="not DD"), high, low]
    _style.add_legend(ax, handles, "below", ncols=2, borderaxespad=0.3)


def _draw_set_sizes(ax: Axes, sets: dict[str, np.ndarray]) -> None:
    handles = []
    for (label, sizes), color in zip(sets.items(), (_style.POSITIVE, _style.NEGATIVE), strict=True):
        if len(sizes):
            handles.append(ax.ecdf(sizes, compress=False, color=color, label=f"{label} ({len(sizes):,})"))
    if not handles:
        _style.add_placeholder(ax, "No DD gene differs\nbetween subtypes.")
        return
    ax.set(xscale="log", xlabel="genes with the same partition", ylabel="cumulative fraction of genes")
    all_sizes = np.concatenate(list(sets.values()))
    ax.set(xlim=(min(0.8 * all_sizes.min(), all_sizes.max() / 5), 1.3 * all_sizes.max()), ylim=(0, 1.02))
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1,) if all_sizes.max() > 200 * all_sizes.min() else (1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.xaxis.set_minor_formatter(ticker.NullFormatter())
    _style.add_legend(ax, handles, "upper left")
