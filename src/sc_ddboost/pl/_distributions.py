"""A gene's distribution in two conditions."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from scipy import stats

from . import _style
from ._comparison import PlotComparison
from ._matrix import PlotMatrix

#: Histograms have at most this many bins, of at least this width: narrower ones only show that counts are integers.
MAX_BINS, MIN_BIN_WIDTH = 20, 0.25
#: A fitted curve or a violin is computed from at most this many cells.
SAMPLED_CELLS = 2000
#: The dispersion at which the negative binomial stands for the Poisson.
MIN_DISPERSION = 1e-6
ROW_INCHES = 0.3
_AXIS_LABEL = "log₂(1 + normalized value)"


def distributions(
    adata: AnnData,
    genes: int | str | Sequence[str] | None = None,
    *,
    group: str | int | None = None,
    by_subtype: bool = False,
    layer: str | None = None,
    use_raw: bool = False,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | list[Axes] | None:
    """Draw genes' distributions in the reference and in a group.

    The histograms show the cells that express a gene, as percentages of all cells. The legend gives the zeros.
    For counts, the lines are negative binomial mixtures with the subtypes' means and the fit's dispersion. After
    ``model="paper"`` both conditions have the same components, and only their weights differ. After `design`, the two
    conditions are the samples below and above the mean of the tested term.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    genes
        Names, or how many of the top-ranked genes. By default three, or one with `ax`.
    group
        The group to compare with the reference. By default, that with the most DD genes.
    by_subtype
        Draw a split violin for each subtype instead, zeros included, with a dot at each mean.
    layer, use_raw
        Where the counts are, if they have moved since the fit.
    key
        The `key_added` of the fit.
    ax
        Where to draw a single gene.
    show
        Show the figure; by default `scanpy.settings.autoshow`.

    Returns
    -------
    Unless shown, the Axes; for several genes, a list.
    """
    comparison = PlotComparison.read(adata, key, group)
    condition, subtype = comparison.read_cell_codes()
    matrix = PlotMatrix.read(adata, key, comparison.params, layer, use_raw)
    table = matrix.select_genes(comparison, (3 if ax is None else 1) if genes is None else genes)
    is_used, colors = condition >= 0, comparison.get_condition_colors()
    cells = pd.DataFrame({"condition": condition, "subtype": subtype, "size_factor": matrix.size_factor})[is_used]
    normalized = matrix.read_normalized(is_used, table["column"].to_numpy()).toarray()
    names = _style.escape_labels(comparison.subtypes)
    width = max(3.7, 2 + _style.estimate_text_width(_style.escape_labels(comparison.condition_names)))
    panel_size = (width, 2.3 + ROW_INCHES * len(names) if by_subtype else 3.3)
    axes = _style.create_panels(len(table), ax, panel_size, extra_width=_style.estimate_text_width(names) * by_subtype)
    for index, (panel, gene) in enumerate(zip(axes, table.itertuples(), strict=True)):
        cells["value"] = normalized[:, index]
        if by_subtype:
            _draw_violins(panel, cells, comparison, colors)
            panel.set_yticks(range(len(names)), names)
            panel.tick_params(labelleft=index % 3 == 0)
            panel.set(ylim=(len(names) - 0.5, -0.5), ylabel="subtype" * (index % 3 == 0))
        else:
            has_model = matrix.is_count_data and np.isfinite(gene.row)
            dispersion = comparison.result.diagnostics.genes["dispersion"][int(gene.row)] if has_model else None
            _draw_histograms(panel, cells, comparison, colors, dispersion)
        subtitle = "not tested" if np.isnan(gene.prob) else f"P(DD) {_style.format_probability(gene.prob)}"
        panel.set(title=f"{_style.escape_label(gene.Index)}\n{subtitle}", xlabel=_AXIS_LABEL)
    return _style.show_or_return(axes[0] if len(axes) == 1 else axes, show)


def _sample_cells(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.sample(min(len(cells), SAMPLED_CELLS), random_state=0)


def _draw_histograms(
    ax: Axes, cells: pd.DataFrame, comparison: PlotComparison, colors: list[str], dispersion: float | None
) -> None:
    logs = np.log2(1 + cells["value"])
    low, high = (0.999 * logs[logs > 0].min(), logs.max()) if logs.any() else (0, 1)
    width = max(1.001 * (high - low) / MAX_BINS, MIN_BIN_WIDTH)
    edges = low + width * np.arange((high - low) // width + 2)
    handles: list[Patch | Line2D] = []
    for condition, subset in cells.groupby("condition"):
        percentages = 100 * np.histogram(logs[subset.index][subset["value"] > 0], edges)[0] / len(subset)
        label = (
            f"{_style.escape_labels(comparison.condition_names)[condition]}: {(subset['value'] == 0).mean():.0%} zeros"
        )
        handles.append(ax.stairs(percentages, edges, fill=True, color=colors[condition], alpha=0.4, label=label))
        if dispersion is not None:
            expected = _compute_mixture_probabilities(
                cells if comparison.params["model"] == "paper" else subset, subset, 2**edges - 1, dispersion
            )
            ax.plot((edges[1:] + edges[:-1]) / 2, 100 * expected, color=colors[condition], linewidth=1.5)
    if dispersion is not None:
        handles.append(Line2D([], [], color="black", linewidth=1.5, label="fitted mixture"))
    ax.set(xlim=(0, None), ylim=(0, 1.4 * ax.get_ylim()[1]), ylabel="% of cells")
    _style.add_legend(ax, handles, "upper right", borderaxespad=0, labelspacing=0.2)


def _compute_mixture_probabilities(
    pooled: pd.DataFrame, cells: pd.DataFrame, edges: np.ndarray, dispersion: float
) -> np.ndarray:
    """Return the fraction of `cells` expected in each bin, given the subtype means of `pooled` and `dispersion`."""
    sums = pooled.assign(count=pooled["value"] * pooled["size_factor"]).groupby("subtype").sum()
    cells, dispersion = _sample_cells(cells), max(float(dispersion), MIN_DISPERSION)
    mean = (sums["count"] / sums["size_factor"])[cells["subtype"]].to_numpy() * cells["size_factor"].to_numpy()
    cdf = stats.nbinom.cdf(np.outer(edges, cells["size_factor"]), 1 / dispersion, 1 / (1 + dispersion * mean))
    return np.diff(cdf.mean(1))


def _draw_violins(ax: Axes, cells: pd.DataFrame, comparison: PlotComparison, colors: list[str]) -> None:
    for (condition, row), subset in cells.groupby(["condition", "subtype"]):
        logs = np.log2(1 + _sample_cells(subset)["value"].to_numpy())
        if np.ptp(logs) > 0:
            half = "high" if condition else "low"
            parts = ax.violinplot(logs, [row], orientation="horizontal", widths=0.9, showextrema=False, side=half)  # type: ignore[arg-type]
            parts["bodies"][0].set(facecolor=colors[condition], alpha=0.6)  # type: ignore[index]
        mean = np.log2(1 + subset["value"].mean())
        ax.plot(
            mean,
            row + (0.13 if condition else -0.13),
            "o",
            color=colors[condition],
            markeredgecolor="black",
            markersize=4,
        )
    handles = [
        Patch(color=c, alpha=0.6, label=n)
        for c, n in zip(colors, _style.escape_labels(comparison.condition_names), strict=True)
    ]
    mean_handle = Line2D([], [], color="black", marker="o", mfc="white", ms=4, linestyle="", label="mean")
    _style.add_legend(
        ax,
        [*handles, mean_handle],
        "below",
        ncols=3 if _style.estimate_text_width(comparison.condition_names) < 1 else 1,
    )
