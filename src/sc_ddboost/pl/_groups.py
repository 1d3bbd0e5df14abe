"""A clustered heatmap of the similarity between the groups' effects."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from .._results.ddboost import DDBoostResult
from .._results.renaming import read_ddboost_result
from . import _style
from ._similarity import compute_noise_correlation, compute_similarity

#: Above this number of groups, only evenly spaced rows have labels.
MAX_LABELED_GROUPS = 100
#: Above this number of groups, the cubic cost of optimal leaf ordering is avoided.
MAX_OPTIMALLY_ORDERED_GROUPS = 300
#: Up to this number of groups, the cells of the heatmap show their values.
MAX_ANNOTATED_GROUPS = 8
ROW_INCHES, MIN_HEATMAP_INCHES = 0.115, 3.0


def groups(
    adata: AnnData,
    groups: int | Sequence[str | int] = 50,
    *,
    key: str = "ddboost",
    ax: Axes | None = None,
    show: bool | None = None,
) -> Axes | None:
    """Draw which groups have similar effects, as a clustered heatmap.

    The similarity is the cosine between two groups' vectors of `score`: 1 for the same response, 0 for unrelated
    responses or none, and -1 for opposite ones. All groups share the sampling noise of the reference, and its expected
    contribution is subtracted. Each group's number of DD genes is on the right.

    Parameters
    ----------
    adata
        With a result of :func:`~sc_ddboost.tl.ddboost` that has a `condition_key` and at least two groups.
    groups
        Names, or how many of the groups with the most DD genes. Above 100 groups, only some rows have labels.
    key, ax, show
        As in :func:`~sc_ddboost.pl.volcano`.

    Returns
    -------
    Unless shown, the Axes.
    """
    result = read_ddboost_result(adata, key)
    if result.params["condition_key"] is None:
        raise ValueError(
            "`pl.groups` does not support a fit with `design`, whose contrasts may overlap by definition. "
            "Pass the groups as `condition_key` to `tl.ddboost`."
        )
    gene_counts = result.count_significant_genes()
    if isinstance(groups, int | np.integer):
        indices = np.sort(np.argsort(-gene_counts, kind="stable")[: max(groups, 0)])
    else:
        indices = np.unique([result.find_group(name) for name in ([groups] if isinstance(groups, str) else groups)])
    if len(indices) < 2:
        raise ValueError(
            f"`pl.groups` needs at least 2 groups; `groups` selects {len(indices)} of the {len(result.groups)} in "
            f"`.uns[{key!r}]`."
        )
    similarity = _compute_group_similarity(result, indices)
    is_small = len(indices) <= MAX_OPTIMALLY_ORDERED_GROUPS
    linkage = hierarchy.linkage(squareform(1 - similarity, checks=False), "average", optimal_ordering=is_small)
    order = hierarchy.leaves_list(linkage)
    indices, similarity = indices[order], similarity[np.ix_(order, order)]

    rows = np.arange(0, len(indices), -(-len(indices) // MAX_LABELED_GROUPS))
    labels = _style.escape_labels(result.groups[indices[rows]])
    inches = max(ROW_INCHES * len(rows), MIN_HEATMAP_INCHES) + _style.estimate_text_width(labels)
    ax = _style.prepare_axes(ax, (inches + 2, inches + 0.9))
    image = ax.imshow(similarity, "RdBu_r", vmin=-1, vmax=1, aspect="auto")
    font_size = 7 if len(rows) > 20 else 10
    ax.set_xticks(rows, labels, rotation=90, fontsize=font_size)
    ax.set_yticks(rows, labels, fontsize=font_size)
    ax.tick_params(length=2)
    ax.spines[:].set_visible(False)
    _style.add_right_axis(ax, rows, [f"{count:,}" for count in gene_counts[indices[rows]]], "DD genes", font_size)
    if len(indices) <= MAX_ANNOTATED_GROUPS:
        for (row, column), value in np.ndenumerate(similarity):
            color = "white" if abs(value) > 0.6 else "black"
            ax.text(column, row, f"{value:z.2f}", ha="center", va="center", color=color, fontsize=9)
    fraction = f"{len(indices):,}" + f" of {len(result.groups):,}" * (len(indices) < len(result.groups))
    ax.set_title(f"{fraction} groups vs {_style.escape_label(result.reference)}")
    ax.figure.colorbar(image, ax=ax, shrink=min(2.5 / inches, 0.8), label="similarity of effects")
    return _style.show_or_return(ax, show)


def _compute_group_similarity(result: DDBoostResult, indices: np.ndarray) -> np.ndarray:
    scores = np.array([result.build_gene_table(index)["score"].to_numpy(np.float32) for index in indices])
    side, cell_counts = result.samples.side[indices], result.samples.cells.sum(1)
    noise_correlation = compute_noise_correlation(side, cell_counts)
    if result.params["sample_key"]:  # the variance is between cells for some genes, and between samples for others
        noise_correlation = np.maximum(noise_correlation, compute_noise_correlation(side, np.ones(len(cell_counts))))
    return compute_similarity(scores, noise_correlation)
