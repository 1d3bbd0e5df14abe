"""The significant genes of a fit beside those of its null comparisons."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator

from .._results.calibration import CalibrationResult
from . import _style

NULL_LABELS = {"samples": "permuted samples", "cells": "permuted cells", "controls": "control guides"}
NULL_COLOR = "#444444"


def calibration(
    adata: AnnData, *, key: str = "ddboost", ax: Axes | None = None, show: bool | None = None
) -> Axes | None:
    """Plot the number of significant genes against the target FDR, for the true labels and for the null comparisons.

    Lines are means over comparisons, and each gray point is a null comparison. In a calibrated fit, most are at 0.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.calibrate`.
    key, ax, show
        As in :func:`~sc_ddboost.pl.volcano`.

    Returns
    -------
    The Axes if `show=False`, else `None`.
    """
    result = CalibrationResult.read(adata, key)
    table, n_null = result.build_table(), len(result.null_counts)
    ax = _style.prepare_axes(ax, (4.8, 4.0))
    offsets = np.exp(0.24 * ((np.arange(n_null)[:, None] + 0.5) / n_null - 0.5))
    points = np.column_stack([(offsets * result.target_fdrs).ravel(), result.null_counts.ravel()])
    _style.draw_points(ax, points, s=12, color=_style.NEUTRAL)
    handles = [
        *ax.plot(table["n_dd_observed"], marker="o", markersize=4, color=_style.POSITIVE, label="true labels"),
        *ax.plot(table["n_dd_null"], color=NULL_COLOR, label=NULL_LABELS[result.null]),
    ]
    ax.axvline(result.fdr, color=_style.NEUTRAL, linestyle=":", linewidth=1, zorder=0)
    ax.set_xscale("log")
    ax.set_yscale("symlog", linthresh=1, linscale=0.4)
    ax.set_xticks(result.target_fdrs, [f"{100 * fdr:g}%" for fdr in result.target_fdrs])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    n_with_genes = round(table.loc[result.fdr, "null_fdr"] * n_null)
    ax.set(
        xlabel="target FDR",
        ylabel="DD genes per comparison",
        ylim=(-0.2, 2 * max(table["n_dd_observed"].max(), result.null_counts.max(), 5)),
        title=f"{n_with_genes} of {n_null} null comparisons\nwith a DD gene at {100 * result.fdr:g}% FDR",
    )
    _style.add_legend(ax, handles, "below")
    return _style.show_or_return(ax, show)
