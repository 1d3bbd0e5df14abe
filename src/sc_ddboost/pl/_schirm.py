"""Plots of a SCHiRM fit."""

from collections.abc import Mapping
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike
from scipy import stats

from .. import _inputs
from .._results.schirm import SchirmResult, TargetFit
from . import _style

#: A regulator is coloured above this score: its 95% interval then excludes zero.
SIGNIFICANT_SCORE = 0.975
#: Violins and densities omit this fraction of the draws in each tail, so that an outlier does not set the scale.
TRIMMED_FRACTION = 0.002
#: A range whose ends differ by more than this factor is shown in decades.
LOG_SCALE_RATIO = 50
ROW_INCHES, LETTER_INCHES = 0.26, 0.075
_GREY = "#777777"
_TRUE_VALUE_STYLE: dict[str, Any] = {
    "color": "black",
    "marker": "x",
    "linestyle": "",
    "label": "true value",
    "zorder": 5,
}


def schirm(
    adata: AnnData,
    target: str | None = None,
    *,
    kind: Literal["summary", "forest"] | None = None,
    truth: Mapping[str, ArrayLike] | None = None,
    key: str = "schirm",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | dict[str, Axes] | None:
    """Draw a fit of :func:`~sc_ddboost.tl.schirm`.

    Regulators whose 95% interval excludes zero are orange if positive and blue if negative. The others are grey.

    Parameters
    ----------
    adata
        Holds the fits.
    target
        The target of the fit; by default the latest.
    kind
        ``"summary"`` is the paper's figure: violins of `beta` and the mean counts, both scores, and densities of
        `beta0` and the target's `alpha`. ``"forest"`` has each coefficient's mean and 95% interval, largest first.
        After a fit with `sample_key`, lines across the violins are the 95% intervals over samples.
        By default the summary, or the forest if `ax` is given.
    truth
        Values to mark, for any of `beta`, `log_mu`, `beta0` and `alpha`, such as ``.uns["truth"]`` of
        :func:`~sc_ddboost.datasets.simulate_schirm`.
    key
        The `key_added` of the fit.
    ax
        Where to draw the forest.
    show
        Show the figure; by default `scanpy.settings.autoshow`.

    Returns
    -------
    Unless shown, the forest's Axes, or the summary's by name: `beta`, `mu`, `score`, `size`, `beta0` and `alpha`.
    """
    kind = kind or ("summary" if ax is None else "forest")
    if kind not in ("summary", "forest"):
        raise _inputs.build_unknown_name_error("kind of plot", kind, ("summary", "forest"))
    if kind == "summary" and ax is not None:
        raise ValueError("The summary has six panels, and cannot be drawn in one `ax`. Use `kind='forest'`.")
    result = SchirmResult.read(adata, key)
    target = list(result.fits)[-1] if target is None else target
    fit = result.get_fit(target)
    table = fit.build_coefficient_table()
    signed = np.where(table["prob_positive"] > 0.5, _style.POSITIVE, _style.NEGATIVE)
    table = table.assign(colour=np.where(table["score"] > SIGNIFICANT_SCORE, signed, _GREY))
    axes = _draw_summary(fit, table, truth or {}) if kind == "summary" else _draw_forest(target, table, truth or {}, ax)
    return _style.show_or_return(axes, show)


def _measure_label_width(table: pd.DataFrame) -> float:
    return LETTER_INCHES * max(map(len, _style.escape_labels(table.index)))


def _label_rows(ax: Axes, table: pd.DataFrame) -> None:
    ax.set_yticks(range(len(table)), _style.escape_labels(table.index))
    ax.set_ylim(len(table) - 0.4, -0.6)
    ax.axvline(0, color="black", linewidth=0.6, zorder=0)


def _draw_forest(target: str, table: pd.DataFrame, truth: Mapping[str, ArrayLike], ax: Axes | None) -> Axes:
    ax = _style.prepare_axes(ax, (3.8 + _measure_label_width(table), 1.3 + ROW_INCHES * len(table)))
    order = np.argsort(-table["mean"].to_numpy(), kind="stable")
    table, rows = table.iloc[order], range(len(table))
    ax.hlines(rows, table["lower"], table["upper"], colors=table["colour"])
    ax.scatter(table["mean"], rows, color=table["colour"], s=24, zorder=3)
    if "beta" in truth:
        ax.plot(np.asarray(truth["beta"])[order], rows, **_TRUE_VALUE_STYLE)
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), handletextpad=0)
    _label_rows(ax, table)
    ax.set(xlabel="coefficient, with 95% interval", title=f"Regulators of {_style.escape_label(target)}")
    return ax


def _draw_summary(fit: TargetFit, table: pd.DataFrame, truth: Mapping[str, ArrayLike]) -> dict[str, Axes]:
    heights = (0.5 + ROW_INCHES * len(table), 1.1)
    figure, panels = plt.subplot_mosaic(
        [["beta", "mu", "score", "size"], ["beta0", "beta0", "alpha", "alpha"]],
        figsize=(9.5 + _measure_label_width(table), sum(heights) + 1.5),
        height_ratios=heights,
        layout="constrained",
    )
    for name, ax in panels.items():
        _style.style_axes(ax)
        if name in ("mu", "score", "size"):
            ax.sharey(panels["beta"])
            ax.tick_params(labelleft=False)
    draws = {name: fit.draws[name].reshape(fit.diverging.size, -1) for name in ("beta", "log_mu", "beta0", "alpha")}
    rows = range(len(table))

    for ax, values in ((panels["beta"], draws["beta"]), (panels["mu"], np.exp(draws["log_mu"]))):
        parts: Any = ax.violinplot(
            [*map(_trim_tails, values.T)], rows, orientation="horizontal", widths=0.8, showextrema=False
        )
        for body, colour in zip(parts["bodies"], table["colour"], strict=True):
            body.set(facecolor=colour, edgecolor=colour, alpha=0.8)
    if fit.has_samples:  # the draws describe the observed samples only
        panels["beta"].hlines(rows, table["lower"], table["upper"], colors="black", linewidth=1)
    _label_rows(panels["beta"], table)
    panels["beta"].set_xlabel("coefficient β")
    panels["mu"].set(xscale="log", xlabel="mean count μ")
    _set_log_ticks(panels["mu"])

    for ax, base, values in ((panels["score"], 0.5, table["score"]), (panels["size"], 0, table["mean"].abs())):
        ax.hlines(rows, base, values, colors=table["colour"])
        ax.scatter(values, rows, color=table["colour"], s=24, zorder=3, clip_on=False)
        ax.set_xlim(left=base)
    panels["score"].axvline(SIGNIFICANT_SCORE, color="black", linewidth=0.6, linestyle=":", zorder=0)
    panels["score"].set(xlim=(0.5, 1.02), xlabel="probability of the sign")
    panels["size"].set_xlabel("|posterior mean of β|")

    alpha_prefix = "the target's " * (fit.model == "full")
    for name, label in (("beta0", "intercept β₀"), ("alpha", f"{alpha_prefix}dispersion α")):
        values = _trim_tails(draws[name][:, -1])
        _draw_density(panels[name], values, log=name == "alpha" and values[-1] > LOG_SCALE_RATIO * values[0])
        panels[name].set(xlabel=label, ylabel="density", yticks=[], ylim=(0, None))
        if name in truth:
            panels[name].plot(np.ravel(truth[name])[-1], 0, clip_on=False, **_TRUE_VALUE_STYLE)
    if "log_mu" in truth:
        panels["mu"].plot(np.exp(truth["log_mu"]), rows, **_TRUE_VALUE_STYLE)
    if "beta" in truth:
        panels["beta"].plot(truth["beta"], rows, **_TRUE_VALUE_STYLE)
    if truth:
        figure.legend(handles=[Line2D([], [], **_TRUE_VALUE_STYLE)], loc="outside upper right", frameon=False)
    figure.suptitle(f"Regulators of {_style.escape_label(fit.target)}")
    return panels


def _draw_density(ax: Axes, values: np.ndarray, *, log: bool) -> None:
    values = np.log(values) if log else values
    grid = np.linspace(values.min(), values.max(), 200)
    ax.fill_between(np.exp(grid) if log else grid, stats.gaussian_kde(values)(grid), color=_style.NEUTRAL, linewidth=0)
    if log:
        ax.set_xscale("log")
        _set_log_ticks(ax)


def _trim_tails(draws: np.ndarray) -> np.ndarray:
    n_trimmed = int(TRIMMED_FRACTION * len(draws))
    return np.sort(draws)[n_trimmed : len(draws) - n_trimmed]


def _set_log_ticks(ax: Axes) -> None:
    """Label a log axis with a few plain numbers, whether it spans a tenth of a decade or five."""
    low, high = ax.get_xlim()
    steps = (1,) if high > LOG_SCALE_RATIO * low else (1, 2, 5)
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=steps, numticks=5) if high > 5 * low else ticker.MaxNLocator(4))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
