"""One figure of a whole analysis, for the command."""

from anndata import AnnData
from matplotlib.figure import Figure

from . import _style
from ._comparison import PlotComparison
from ._distributions import distributions
from ._effects import volcano
from ._proportions import ROW_INCHES, proportions
from ._subtypes import build_subtype_labels, subtypes


def draw_summary_figure(adata: AnnData) -> Figure:
    """Draw the subtypes, their proportions, the volcano plot and the top-ranked gene, without pyplot."""
    comparison = PlotComparison.read(adata, "ddboost", None)
    names = comparison.subtypes
    legend_width, label_width = (
        _style.estimate_legend_size(build_subtype_labels(names)[1] or [""])[0],
        _style.estimate_text_width(_style.escape_labels(names)),
    )
    label_width += _style.estimate_text_width(_style.escape_labels(comparison.condition_names))
    widths, heights = (4.4 + legend_width, 4.5 + label_width), (max(4.2, 2.2 + 1.2 * ROW_INCHES * len(names)), 4.6)
    figure = Figure((sum(widths), sum(heights)), layout="constrained")
    subfigures = figure.subfigures(2, 2, width_ratios=widths, height_ratios=heights, squeeze=False)
    axes = [subfigure.subplots() for subfigure in subfigures.flat]
    axes[0].set(box_aspect=1, anchor="N")
    for draw, ax in reversed(list(zip((subtypes, proportions, volcano, distributions), axes, strict=True))):
        draw(adata, ax=ax, show=False)
    return figure
