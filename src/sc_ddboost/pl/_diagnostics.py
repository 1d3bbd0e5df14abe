"""Checks of a differential distribution fit."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import ticker
from matplotlib.axes import Axes

from .._results.renaming import read_ddboost_result
from ..get import _diagnostics as tables
from . import _style
from ._comparison import PlotComparison

#: The number of samples with the lowest weights that are drawn.
MAX_DRAWN_SAMPLES = 20
_POINT_COLOR = _style.OKABE_ITO[0]
_NOT_INFERRED = "The subtypes were not inferred."


def diagnostics(
    adata: AnnData,
    *,
    panels: str | Sequence[str] | None = None,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | dict[str, Axes] | None:
    """Draw the checks of :func:`~sc_ddboost.get.diagnostics`.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost`.
    panels
        By default all that apply, or the first with `ax`:

        ``"fit"``
            Each gene's fraction of zeros against the negative binomial's. Points should lie in the band.
        ``"shape"``
            Each gene's highest and lowest dispersion among the subtypes. The model takes them as equal.
        ``"clusterings"``
            How well each randomized clustering agrees with the inferred subtypes.
        ``"n_subtypes"``
            The significant genes under adjacent numbers of subtypes, and their overlap with the result.
        ``"samples"``
            The weights of the samples, lowest first. A sample that deviates in many genes has a low weight.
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
    result = read_ddboost_result(adata, key)
    kinds = {
        "fit": (_draw_zero_fractions, "genes"),
        "shape": (_draw_dispersions, "genes"),
        "clusterings": (_draw_clustering_agreement, "clusterings"),
        "n_subtypes": (_draw_subtype_counts, "n_subtypes"),
        "samples": (_draw_sample_weights, "samples"),
    }
    defaults = ["fit", "shape"] + ["clusterings", "n_subtypes"] * (result.params["subtype_key"] is None)
    defaults += ["samples"] * tables.has_sample_weights(result)
    selected = _style.select_panels(panels, defaults if panels is None else list(kinds), ax)
    axes = _style.create_panels(len(selected), ax, (4.3, 3.7), columns=2 if len(selected) == 4 else 3)
    for name, panel in zip(selected, axes, strict=True):
        draw, table = kinds[name]
        draw(panel, tables.diagnostics(adata, table=table, key=key))  # type: ignore[arg-type]
    if ax is None:
        if len(result.groups) == 1:
            title = PlotComparison(adata, key, result, 0).title
        elif result.params["condition_key"] is None:
            title = f"{len(result.groups)} contrasts"
        else:
            title = f"{len(result.groups)} groups vs {_style.escape_label(result.reference)}"
        axes[0].figure.suptitle(title)
    return _style.show_or_return_panels(selected, axes, show)


def _draw_tolerance_band(ax: Axes, x: pd.Series, y: pd.Series, diagonal: np.ndarray, band: tuple, title: str) -> None:
    ax.fill_between(diagonal, *band, color="#E3E3E3", linewidth=0)
    ax.plot(diagonal, diagonal, color="black", linewidth=0.6)
    ax.scatter(x, y, s=5, color=_POINT_COLOR, alpha=0.5, linewidths=0, rasterized=True)
    ax.set(xlim=diagonal, ylim=diagonal, title=title)


def _draw_zero_fractions(ax: Axes, genes: pd.DataFrame) -> None:
    x, y, limits = genes["zeros_expected"], genes["zeros_observed"], np.array([-0.02, 1.02])
    title = f"Negative binomial fit\n{((x - y).abs() < tables.ZERO_FRACTION_TOLERANCE).mean():.0%} of genes in the band"
    _draw_tolerance_band(
        ax, x, y, limits, (limits - tables.ZERO_FRACTION_TOLERANCE, limits + tables.ZERO_FRACTION_TOLERANCE), title
    )
    ax.set(xlabel="expected fraction of zeros", ylabel="observed fraction of zeros")


def _draw_dispersions(ax: Axes, genes: pd.DataFrame) -> None:
    genes = genes.dropna(subset=["dispersion_lowest", "dispersion_highest"])
    ax.set(title="Constant dispersion", xlabel="1 + lowest dispersion", ylabel="1 + highest dispersion")
    if genes.empty:
        _style.add_placeholder(ax, "No gene is well expressed\nin two subtypes.")
        return
    x, y = 1 + genes["dispersion_lowest"], 1 + genes["dispersion_highest"]
    limits = np.array([0.95, 1.2 * max(y.max(), tables.MAX_DISPERSION_RATIO)])
    ax.set(xscale="log", yscale="log")
    title = f"Constant dispersion\n{(y / x < tables.MAX_DISPERSION_RATIO).mean():.0%} of genes in the band"
    _draw_tolerance_band(ax, x, y, limits, (limits, limits * tables.MAX_DISPERSION_RATIO), title)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(ticker.LogLocator(2 if limits[1] < 100 else 10))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())


def _draw_clustering_agreement(ax: Axes, table: pd.DataFrame) -> None:
    ax.set(title="Randomized clusterings", xlabel="clustering", ylabel="adjusted Rand index")
    if table.empty:
        _style.add_placeholder(ax, _NOT_INFERRED)
        return
    index = table["adjusted_rand"]
    ax.bar(table.index + 1, index, color=_POINT_COLOR)
    ax.set(
        ylim=(min(index.min(), 0), 1.02), title=f"Randomized clusterings\nagreement with subtypes {index.mean():.2f}"
    )
    ax.set_xlim(0.3, len(table) + 0.7)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))


def _draw_subtype_counts(ax: Axes, table: pd.DataFrame) -> None:
    ax.set(title="Number of subtypes", xlabel="subtypes", ylabel="genes with any difference")
    if len(table) < 2:
        _style.add_placeholder(ax, _NOT_INFERRED)
        return
    x = np.arange(len(table))
    shared = ax.bar(x, table["shared"], color=_POINT_COLOR, label="also in the result")
    new = ax.bar(
        x,
        table["calls"] - table["shared"],
        bottom=table["shared"],
        color=_style.OKABE_ITO[3],
        label="not in the result",
    )
    ax.set_xticks(x, [f"{k}\n(chosen)" if selected else str(k) for k, selected in table["chosen"].items()])
    ax.set(ylim=(0, 1.25 * max(table["calls"].max(), 1)))
    ax.set_title(f"Number of subtypes\nlowest Jaccard index {table['jaccard'].min():.2f}")
    ax.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    _style.add_legend(ax, [shared, new], "upper center", ncols=2)


def _draw_sample_weights(ax: Axes, table: pd.DataFrame) -> None:
    ax.set(title="Sample weights", xlabel="weight relative to a typical sample")
    if table["weight"].isna().all():
        _style.add_placeholder(ax, "The result has no sample weights.")
        return
    lowest = table.nsmallest(MAX_DRAWN_SAMPLES, "weight")
    threshold = tables.THRESHOLDS["sample_weight"]
    rows, is_poor = np.arange(len(lowest)), table["weight"] < threshold
    ax.barh(rows, lowest["weight"], color=np.where(lowest["weight"] < threshold, _style.POSITIVE, _POINT_COLOR))
    ax.axvline(threshold, color="black", linewidth=0.8, linestyle=":")
    ax.set_yticks(rows, _style.escape_labels(lowest["sample"] + ", " + lowest["condition"]), fontsize=8)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    suffix = f" (lowest {len(lowest)})" * (len(lowest) < len(table))
    ax.set_title(f"Sample weights{suffix}\n{is_poor.sum()} of {len(table)} below {threshold:g}")
