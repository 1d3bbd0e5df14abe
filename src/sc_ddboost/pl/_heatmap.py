"""Many genes over the cells of two conditions."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from . import _style
from ._comparison import PlotComparison
from ._matrix import PlotMatrix

#: A condition has at most this many columns, about one for each pixel. More cells are averaged.
MAX_COLUMNS = 250
#: Above this number of genes, the rows have no labels.
MAX_LABELED_GENES = 100
#: The colors end at this many standard deviations.
Z_SCORE_LIMIT = 2.5
ROW_INCHES, GAP = 0.15, 0.015


def heatmap(
    adata: AnnData,
    genes: int | str | Sequence[str] = 30,
    *,
    group: str | int | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw genes by cells, with the cells sorted by condition and subtype.

    Both conditions get the same width, so the subtype bar shows their compositions. Where a condition has more
    than 250 cells, a column is the mean of several.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    genes
        Names, in their order, or how many of the top-ranked DD genes, upregulated first. If no gene is DD,
        the top-ranked others are drawn, and the title says so.
    group
        The group to compare with the reference. By default, that with the most DD genes.
    layer, use_raw
        Where the counts are, if they have moved since the fit.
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
    condition, subtype = comparison.read_cell_codes()
    matrix = PlotMatrix.read(adata, key, comparison.params, layer, use_raw)
    table, title = matrix.select_genes(comparison, genes), comparison.title
    if isinstance(genes, int | np.integer):
        highest_subtype = comparison.result.patterns.ranks[table["row"]].argmax(1)
        table = table.iloc[np.lexsort((highest_subtype, table["log2fc"] < 0))]
        title += f"\n{comparison.format_gene_count()}: top {len(table)}"
        title += "" if table["is_dd"].any() else " of the others"
    is_used = condition >= 0
    logs = matrix.read_normalized(is_used, table["column"].to_numpy()).log1p()
    condition, subtype, conditions = condition[is_used], subtype[is_used], np.unique(condition[is_used])
    blocks = []
    for code in conditions:
        cells = np.flatnonzero(condition == code)
        cells = cells[np.argsort(subtype[cells], kind="stable")]
        blocks.append(
            np.column_stack([logs[run].mean(0) for run in np.array_split(cells, min(len(cells), MAX_COLUMNS))])
        )
    mean = np.mean([block.mean(1, keepdims=True) for block in blocks], 0)
    sd = np.sqrt(np.mean([((block - mean) ** 2).mean(1, keepdims=True) for block in blocks], 0))

    has_labels, present = len(table) <= MAX_LABELED_GENES, np.unique(subtype)
    names, entries = (
        _style.escape_labels(table.index) * has_labels,
        _style.escape_labels(comparison.subtypes[k] for k in present),
    )
    width, height = _style.estimate_legend_size(entries)
    height = max(ROW_INCHES * min(len(table), MAX_LABELED_GENES), height, 1.2)
    ax = _style.prepare_axes(ax, (6.2 + _style.estimate_text_width(names) + width, 2 + height))
    colors, bar_height = np.array(comparison.get_subtype_colors()), 0.18 * len(table) / height
    for index, (code, block) in enumerate(zip(conditions, blocks, strict=True)):
        left, z = index * (1 + GAP), (block - mean) / np.maximum(sd, 1e-9)
        extent = (left, left + 1, len(table) - 0.5, -0.5)
        image = ax.imshow(
            z, "RdBu_r", vmin=-Z_SCORE_LIMIT, vmax=Z_SCORE_LIMIT, extent=extent, aspect="auto", interpolation="nearest"
        )
        proportions = np.bincount(subtype[condition == code], minlength=len(colors)) / np.sum(condition == code)
        ax.barh(
            -0.5 - 0.7 * bar_height,
            proportions,
            bar_height,
            left + proportions.cumsum() - proportions,
            color=colors,
            ec="white",
            lw=0.4,
        )
    texts = [
        f"{_style.escape_labels(comparison.condition_names)[n]}\n{np.sum(condition == n):,} cells" for n in conditions
    ]
    ax.set_xticks(np.arange(len(conditions)) * (1 + GAP) + 0.5, texts)
    ax.set_yticks(range(len(names)), names, fontsize=8)
    ax.set(xlim=(0, left + 1), ylim=(len(table) - 0.5, -0.5 - 1.2 * bar_height), title=title)
    ax.set_ylabel("" if has_labels else f"{len(table):,} genes")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    patches = [Patch(color=colors[k], label=entry) for k, entry in zip(present, entries, strict=True)]
    _style.add_legend(ax, patches, "beside", title="subtype")
    label = "log expression (z score by gene)"
    ax.figure.colorbar(image, ax=ax, location="bottom", shrink=0.4, aspect=25, pad=0.02, label=label, extend="both")
    return _style.show_or_return(ax, show)
