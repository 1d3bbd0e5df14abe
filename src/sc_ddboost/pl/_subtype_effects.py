"""Each gene's fold change in every subtype."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D

from .._inputs import find_names
from ..get import _ddboost as tables
from . import _style
from ._comparison import PlotComparison

DEFAULT_GENE_COUNT = 20
CELL_INCHES = 0.25
#: The marker areas, in square points, of a gene that no cell and that every cell expresses.
MIN_MARKER_AREA, MAX_MARKER_AREA = 12, 190
#: `log2fc` is conditional on a change, so it can be large in a rare subtype without any evidence. Such dots are pale.
MIN_OPACITY = 0.25


def subtype_effects(
    adata: AnnData,
    genes: int | str | Sequence[str] | None = None,
    *,
    group: str | int | None = None,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw :func:`~sc_ddboost.get.subtype_effects` as a dot plot of genes by subtypes.

    Color is the fold change within a subtype, and size the fraction of expressing cells in the condition that has more.
    Opacity is the probability of a change, and an outline marks a significant one. On the right is the probability that
    the fold change differs among subtypes.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    genes
        Names, in their order, or a number of genes; by default 20. The genes with a significant subtype-specific
        response come first, by the gap between their subtypes' 95% intervals. The others follow by their largest
        `score`.
    group, key, ax, show
        As in :func:`~sc_ddboost.pl.volcano`.

    Returns
    -------
    Unless shown, the Axes.
    """
    comparison = PlotComparison.read(adata, key, group)
    table = tables.subtype_effects(adata, group=comparison.group_name, key=key)
    table["column"] = table["subtype"].cat.codes.astype(int)
    # Gene names may repeat, so a gene's rows are identified by their order.
    table["gene_code"] = (table["gene"].ne(table["gene"].shift()) | table["column"].diff().le(0)).cumsum()
    selected = _select_genes(table, DEFAULT_GENE_COUNT if genes is None else genes, comparison.params["fdr"])
    table["row"] = selected.index.get_indexer(table["gene_code"])
    table = table[table["row"] >= 0]

    gene_labels, subtype_labels = _style.escape_labels(selected["gene"]), _style.escape_labels(comparison.subtypes)
    width = 3 + max(1.3 * CELL_INCHES * len(subtype_labels), 1.8) + _style.estimate_text_width(gene_labels)
    height = 1.3 + max(CELL_INCHES * len(selected), 2.6) + _style.estimate_text_width(subtype_labels)
    ax = _style.prepare_axes(ax, (width, height))
    limit = table["log2fc"].abs().max() or 1
    dots = ax.scatter(
        table["column"],
        table["row"],
        s=_compute_marker_area(table[["expressing_reference", "expressing_group"]].max(axis=1)),
        c=table["log2fc"],
        alpha=MIN_OPACITY + (1 - MIN_OPACITY) * table["prob"].clip(0, 1).to_numpy(),
        cmap="RdBu_r",
        vmin=-limit,
        vmax=limit,
        linewidths=0,
    )
    ax.scatter(  # the outlines stay opaque, so that every dot shows its size
        table["column"],
        table["row"],
        s=dots.get_sizes(),
        facecolors="none",
        edgecolors=np.where(table["is_dd"], "black", "#CCCCCC").tolist(),
        linewidths=np.where(table["is_dd"], 1.0, 0.5).tolist(),
    )
    ax.set_xticks(range(len(subtype_labels)), subtype_labels, rotation=90 * (max(map(len, subtype_labels)) > 3))
    ax.set_yticks(range(len(selected)), gene_labels, fontsize=9)
    ax.set(xlim=(-0.6, len(subtype_labels) - 0.4), ylim=(len(selected) - 0.4, -0.6))
    ax.set(xlabel="subtype", title=comparison.title)
    if selected["specific_prob"].notna().any():
        _style.add_probability_axis(ax, selected["specific_prob"], "P(subtype-specific)")
    _add_legends(ax, dots, comparison)
    return _style.show_or_return(ax, show)


def _select_genes(table: pd.DataFrame, genes: int | str | Sequence[str], target_fdr: float) -> pd.DataFrame:
    """Return, by `gene_code`, the row of each selected gene's strongest response, in the order of the plot."""
    peaks = table.loc[table["score"].abs().groupby(table["gene_code"]).idxmax()].set_index("gene_code")
    if isinstance(genes, int | np.integer):
        by_gene = table.groupby("gene_code")
        interval_gap = by_gene["log2fc_lower"].max() - by_gene["log2fc_upper"].min()
        specificity = interval_gap.where(peaks["specific_fdr"] <= target_fdr, -np.inf)
        peaks = peaks.iloc[np.lexsort((-peaks["score"].abs(), -specificity))[: max(genes, 0)]]
        peaks = peaks.iloc[np.lexsort((peaks["column"], peaks["log2fc"] < 0))]
    else:
        peaks = peaks.iloc[pd.unique(find_names(genes, pd.Index(peaks["gene"])))]
    if peaks.empty:
        raise ValueError(f"There is no gene to draw for `genes={genes!r}`.")
    return peaks


def _compute_marker_area(fraction: pd.Series | float) -> np.ndarray:
    return MIN_MARKER_AREA + (MAX_MARKER_AREA - MIN_MARKER_AREA) * np.asarray(fraction, float)


def _add_legends(ax: Axes, dots: PathCollection, comparison: PlotComparison) -> None:
    def build_handle(fraction: float, label: str, outline: str) -> Line2D:
        size = np.sqrt(_compute_marker_area(fraction))
        return Line2D([], [], marker="o", ms=float(size), mfc="#E3E3E3", mec=outline, linestyle="", label=label)

    handles = [build_handle(fraction, f"{fraction:.0%} express", "#CCCCCC") for fraction in (0.1, 0.5, 1)]
    handles.append(build_handle(0.5, f"FDR ≤ {comparison.params['fdr']:g}", "black"))
    label = f"log₂ fold change{comparison.unit_suffix}"
    colorbar = ax.figure.colorbar(dots, ax=ax, shrink=0.45, aspect=12, anchor=(0, 1), label=label)
    colorbar.ax.legend(
        handles=handles, loc="upper left", bbox_to_anchor=(-0.8, -0.05), frameon=False, fontsize=9, labelspacing=0.9
    )
