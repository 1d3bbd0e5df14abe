"""Shared plot styling: colors, text escaping, and scanpy's `show` convention."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from numpy.typing import ArrayLike

from .._inputs import build_unknown_name_error

#: Okabe and Ito's colors, which are distinguishable under the common color vision deficiencies.
OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#F0E442", "#000000")
NEGATIVE, POSITIVE = OKABE_ITO[:2]
NEUTRAL = "#B0B0B0"

#: Longer labels are truncated in the middle.
MAX_LABEL_LENGTH = 32
#: The width of an average letter, in inches.
LETTER_WIDTH = 0.075
#: A legend beside a plot starts another column after this many entries.
LEGEND_ROWS = 20


def escape_label(name: object, *, is_untruncated: bool = False) -> str:
    """Escape mathtext and a leading underscore in a user's name, and truncate it to `MAX_LABEL_LENGTH`."""
    text = str(name)
    if len(text) > MAX_LABEL_LENGTH and not is_untruncated:
        first, separator, last = text.partition(" + ")
        if separator and " + " not in last:  # two merged subtypes must not read as one
            length = (MAX_LABEL_LENGTH - len(separator)) // 2
            text = separator.join(part if len(part) <= length else f"{part[: length - 1]}…" for part in (first, last))
        else:
            text = f"{text[: MAX_LABEL_LENGTH // 2]}…{text[1 - MAX_LABEL_LENGTH // 2 :]}"
    return "\u200b" * text.startswith("_") + text.replace("$", r"\$")


def escape_labels(names: Iterable[object]) -> list[str]:
    """Apply :func:`escape_label` to each name, without truncating those that would become identical."""
    texts = [str(name) for name in names]
    collision_counts = Counter(map(escape_label, set(texts)))
    return [escape_label(text, is_untruncated=collision_counts[escape_label(text)] > 1) for text in texts]


def estimate_text_width(texts: Iterable[str]) -> float:
    """Estimate the width of the longest text, in inches."""
    return LETTER_WIDTH * max(map(len, texts), default=0)


def prepare_axes(ax: Axes | None, figure_size: tuple[float, float] = (4.5, 3.6)) -> Axes:
    """Style `ax`, or create a figure of `figure_size` inches if it is None."""
    if ax is None:
        ax = plt.subplots(figsize=figure_size, layout="constrained")[1]
    return style_axes(ax)


def style_axes(ax: Axes) -> Axes:
    """Remove the grid and the top and right spines."""
    ax.grid(False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def select_panels(requested: str | Sequence[str] | None, choices: Sequence[str], ax: Axes | None) -> list[str]:
    """Validate the `requested` panels. The default is all `choices`, or the first if `ax` is passed."""
    if requested is None:
        return list(choices if ax is None else choices[:1])
    names = [requested] if isinstance(requested, str) else list(dict.fromkeys(requested))
    for name in names:
        if name not in choices:
            raise build_unknown_name_error("panel", name, choices)
    return names


def create_panels(
    n_panels: int, ax: Axes | None, panel_size: tuple[float, float], columns: int = 3, extra_width: float = 0
) -> list[Axes]:
    """Create a grid of panels with `extra_width` inches for labels, or use `ax` for a single panel."""
    if n_panels < 1:
        raise ValueError("`panels` must name at least one panel; got an empty list.")
    if ax is not None:
        if n_panels > 1:
            raise ValueError(f"{n_panels} panels cannot be drawn in one `ax`. Request a single panel, or omit `ax`.")
        return [style_axes(ax)]
    columns = min(columns, n_panels)
    rows = -(-n_panels // columns)
    figure = plt.figure(figsize=(panel_size[0] * columns + extra_width, panel_size[1] * rows), layout="constrained")
    return [style_axes(figure.add_subplot(rows, columns, index + 1)) for index in range(n_panels)]


def draw_points(ax: Axes, points: np.ndarray, **style: Any) -> PathCollection:
    """Draw rasterized points, so that vector output stays small."""
    return ax.scatter(points[:, 0], points[:, 1], linewidths=0, rasterized=True, **style)


def build_marker_handle(color: str, label: str) -> Line2D:
    """Return a legend handle for points."""
    return Line2D([], [], color=color, marker="o", linestyle="", label=label)


def add_legend(ax: Axes, handles: Sequence[Any], location: str = "best", **options: Any) -> None:
    """Add a compact legend at `location`: "beside", "below", or a Matplotlib location."""
    padding = 0.4 * plt.rcParams["font.size"]  # for the ticks and the axis label
    locations: dict[str, dict[str, Any]] = {
        "beside": {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": -(-len(handles) // LEGEND_ROWS)},
        "below": {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": padding, "ncols": 3},
    }
    compact: dict[str, Any] = {
        "frameon": False,
        "fontsize": 9,
        "handlelength": 1.2,
        "handletextpad": 0.4,
        "columnspacing": 1.0,
    }
    ax.legend(handles=handles, alignment="left", **compact | locations.get(location, {"loc": location}) | options)


def estimate_legend_size(labels: Sequence[str]) -> tuple[float, float]:
    """Estimate the width and height of a legend beside a plot, in inches."""
    columns = -(-len(labels) // LEGEND_ROWS)
    return columns * (0.4 + 0.9 * estimate_text_width(labels)), 0.2 * -(-len(labels) // columns)


def add_right_axis(ax: Axes, rows: ArrayLike, texts: Sequence[str], label: str, font_size: float | None = None) -> None:
    """Write one text beside each of `rows`, on the right of `ax`."""
    right = ax.secondary_yaxis("right")
    right.set_ticks(rows, texts, fontsize=font_size)
    right.set_ylabel(label)
    right.tick_params(length=0)
    right.spines["right"].set_visible(False)


def add_probability_axis(ax: Axes, probabilities: Iterable[float], label: str) -> None:
    """Write the probability of each row on the right of `ax`."""
    texts = ["" if np.isnan(value) else format_probability(value).removeprefix("= ") for value in probabilities]
    add_right_axis(ax, range(len(texts)), texts, label, 9)


def compute_offsets(labels: np.ndarray) -> np.ndarray:
    """Return evenly spaced offsets in (-0.5, 0.5), which are equal for equal `labels`."""
    codes = np.unique(labels, return_inverse=True)[1]
    return (codes + 0.5) / (codes.max() + 1) - 0.5


def add_placeholder(ax: Axes, text: str) -> None:
    """Write the reason why a panel is empty."""
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color="#555555")
    ax.set(xticks=[], yticks=[])


def format_probability(value: float) -> str:
    """Format a probability with a relational operator, clipped to 0.01 and 0.99."""
    return "> 0.99" if value > 0.99 else "< 0.01" if value < 0.01 else f"= {value:.2f}"


def show_or_return_panels(
    names: Sequence[str], axes: Sequence[Axes], show: bool | None
) -> Axes | dict[str, Axes] | None:
    """Apply :func:`show_or_return` to a single Axes, or to a dictionary of several by name."""
    return show_or_return(axes[0] if len(axes) == 1 else dict(zip(names, axes, strict=True)), show)


def show_or_return[T](axes: T, show: bool | None) -> T | None:
    """Show the figure and return nothing, or return its Axes, as scanpy does."""
    if sc.settings.autoshow if show is None else show:
        plt.show()
        return None
    return axes
