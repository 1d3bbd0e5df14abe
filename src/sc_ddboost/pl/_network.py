"""`pl.network`."""

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from matplotlib.text import Text

from .. import _inputs
from .._network.edges import EdgeKind
from .._results.network import NetworkResult
from ..get._network import network as get_network
from ._style import NEGATIVE, POSITIVE, escape_label, prepare_axes, show_or_return

#: The sign is encoded by the line's end or style as well as by color, so that it is visible in grayscale.
POSITIVE_ARROW, NEGATIVE_ARROW = "-|>", "|-|, widthA=0, widthB=0.3"
KIND_LABELS = {"coexpression": "co-expression edges", "direct": "direct edges", "regulon": "regulon edges"}
#: Line widths in points, of an effect of zero and of the largest one drawn.
WIDTHS = (0.5, 2.8)
#: Inches for a row of names, for the title and legend, and for a letter.
ROW_HEIGHT, MARGIN_HEIGHT, LETTER_WIDTH = 0.19, 1.4, 0.075


def network(
    adata: AnnData,
    gene: str | None = None,
    *,
    kind: EdgeKind | None = None,
    n_edges: int = 30,
    fdr: float = 0.05,
    changed: bool = False,
    group: object = None,
    key: str = "schirm_network",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw the top-ranked edges of :func:`~sc_ddboost.tl.schirm_network`, or those of one gene.

    Regulators are on the left, and a wider line is a larger effect. Co-expression has no direction: its lines are
    solid if positive and dashed if negative. Other edges end in an arrow if positive and in a bar if negative. A
    regulon edge that is not in the prior is dotted.

    Parameters
    ----------
    adata
        Holds the result.
    gene
        Draw this gene between its regulators and its targets.
    kind
        The kind of edge, as in :func:`~sc_ddboost.get.network`.
    n_edges
        The maximum number of edges: in all, or on each side of `gene`. In all, a regulator gets at most a third
        of them while other regulators have significant edges left.
    fdr
        Draw only edges that are significant at this false discovery rate.
    changed
        Draw the edges that differ between the conditions, with the sign and size of the change.
    group
        With `changed`, the condition to compare with the reference, if there are several.
    key
        The `key_added` of the fit.
    ax
        Where to draw.
    show
        Show the figure, and do not return it. By default `scanpy.settings.autoshow`.

    Returns
    -------
    The Axes, unless the figure is shown.
    """
    if n_edges < 1:
        raise ValueError(f"`n_edges` must be at least 1; got {n_edges}.")
    result = NetworkResult.from_adata(adata, key)
    kind = result.resolve_kind(kind)
    subject = "changed " * changed + KIND_LABELS[kind]
    edges = _select_edges(adata, kind, fdr, changed, group, key)
    if gene is None:
        layers, n_significant = [_select_overview_edges(edges, n_edges)], len(edges)
    else:
        if gene not in (known := [*result.get_sources(kind), *result.targets]):
            raise _inputs.build_unknown_name_error("gene in the network named", gene, known)
        layers = [edges[edges[end] == gene] for end in ("target", "regulator")]
        layers, n_significant = [layer.head(n_edges) for layer in layers if len(layer)], sum(map(len, layers))
        subject += f" of {escape_label(gene)}"
    n_drawn = sum(map(len, layers))
    columns = _lay_out_columns(layers) if n_drawn else []
    letters = sum(max(len(escape_label(name)) for name in column.index) for column in columns)
    rows = max([6, *map(len, columns)])
    ax = prepare_axes(
        ax, (max(1.8 + 1.5 * len(layers) + LETTER_WIDTH * letters, 4.5), MARGIN_HEIGHT + ROW_HEIGHT * rows)
    )
    ax.set(xlim=(0, max(len(columns) - 1, 1)), ylim=(1, 0))
    ax.set_axis_off()
    count = "No" if not n_drawn else f"{n_drawn} of {n_significant:,}" if n_drawn < n_significant else f"All {n_drawn}"
    title = f"{count} {subject}\nat an FDR of {100 * fdr:g}%"
    if changed and n_drawn:
        title += f", {escape_label(edges['group'].iloc[0])} against {escape_label(edges['reference'].iloc[0])}"
    ax.set_title(title, fontsize="medium")
    if n_drawn:
        _draw_edges(ax, layers, columns, gene)
        ax.legend(
            handles=_build_legend(kind, changed), loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False
        )
    return show_or_return(ax, show)


def _select_overview_edges(edges: pd.DataFrame, n_edges: int) -> pd.DataFrame:
    """Return the top `n_edges` in their order, taking a third of that number from each regulator in turn."""
    turn = edges.groupby("regulator", observed=True).cumcount().to_numpy() // -(-n_edges // 3)
    return edges.iloc[np.sort(np.argsort(turn, kind="stable")[:n_edges])]


def _select_edges(adata: AnnData, kind: EdgeKind, fdr: float, changed: bool, group: object, key: str) -> pd.DataFrame:
    """Return the significant edges, with the columns `effect`, `arrow_style` and `line_style`."""
    groups = NetworkResult.from_adata(adata, key).groups
    if changed:
        if group is None and len(groups) > 1:
            raise ValueError(f"{len(groups)} conditions were compared. Choose one with `group`, such as {groups[0]!r}.")
        edges = get_network(adata, kind=kind, change_fdr=fdr, group=group, key=key)
    elif group is not None:
        raise ValueError("`group` chooses a comparison, so it needs `changed=True`.")
    else:
        edges = get_network(adata, kind=kind, fdr=fdr, group=groups[0] if len(groups) else None, key=key)
    effect = edges["change" if changed else "mean" if kind == "direct" else "correlation"]
    if kind == "coexpression":
        return edges.assign(effect=effect, arrow_style="-", line_style=np.where(effect > 0, "solid", "dashed"))
    is_new = edges["prior_weight"] == 0 if kind == "regulon" else False
    arrow_style = np.where(effect > 0, POSITIVE_ARROW, NEGATIVE_ARROW)
    return edges.assign(effect=effect, arrow_style=arrow_style, line_style=np.where(is_new, "dotted", "solid"))


def _build_legend(kind: EdgeKind, changed: bool) -> list[Line2D]:
    positive, negative = ("rises", "falls") if changed else ("positive", "negative")
    if kind == "coexpression":
        return [Line2D([], [], color=POSITIVE, label=positive), Line2D([], [], color=NEGATIVE, ls="--", label=negative)]
    handles = [
        Line2D([], [], color=POSITIVE, marker=">", label=positive),
        Line2D([], [], color=NEGATIVE, marker="|", mew=1.5, label=negative),
    ]
    return handles + [Line2D([], [], color="gray", ls=":", label="not in the prior")] * (kind == "regulon")


def _lay_out_columns(layers: list[pd.DataFrame]) -> list[pd.Series]:
    """Return the heights of each column's genes, between 0 and 1. Targets are near their regulators."""

    def space_evenly(names: pd.Index) -> pd.Series:
        return pd.Series((np.arange(len(names)) + 0.5) / len(names), index=names)

    columns = [space_evenly(pd.Index(layers[0]["regulator"].unique()))]
    for layer in layers:
        mean_height = layer["regulator"].map(columns[-1]).groupby(layer["target"], sort=False).mean()
        columns.append(space_evenly(mean_height.sort_values(kind="stable").index))
    return columns


def _draw_edges(ax: Axes, layers: list[pd.DataFrame], columns: list[pd.Series], gene: str | None) -> None:
    names = []
    for x, column in enumerate(columns):
        align = "right" if x == 0 else "left" if x == len(layers) else "center"
        names.append(
            {
                name: ax.text(
                    x,
                    y,
                    escape_label(name),
                    ha=align,
                    va="center",
                    fontsize="small",
                    weight="bold" if name == gene else "normal",
                    bbox={"boxstyle": "round", "fc": "white", "ec": "black" if name == gene else "none"},
                )
                for name, y in column.items()
            }
        )
    largest = max(layer["effect"].abs().max() for layer in layers)
    for x, layer in enumerate(layers):
        for edge in layer.itertuples():
            start, end = names[x][edge.regulator], names[x + 1][edge.target]
            arrow = FancyArrowPatch(
                start.get_position(),
                end.get_position(),
                arrowstyle=edge.arrow_style,
                linestyle=edge.line_style,
                color=POSITIVE if edge.effect > 0 else NEGATIVE,
                linewidth=np.interp(abs(edge.effect), (0, largest), WIDTHS),
                mutation_scale=10,
                shrinkA=_compute_margin(start),
                shrinkB=_compute_margin(end),
            )
            ax.add_artist(arrow)


def _compute_margin(name: Text) -> float:
    """Return the distance in points between a label's anchor and the ends of its lines."""
    return 6 + (name.get_horizontalalignment() == "center") * 72 * LETTER_WIDTH * (len(name.get_text()) + 1) / 2
