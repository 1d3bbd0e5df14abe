"""Non-overlapping text labels for points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox
from numpy.typing import ArrayLike

#: Candidate positions of a label: distances from its point (in points) by directions.
DISTANCES, DIRECTIONS = (3, 10, 18, 28, 40, 55), np.radians([45, 135, 0, 180, 90, 315, 225, 270])
FONT_SIZE = 8


def label_points(ax: Axes, points: ArrayLike, texts: Sequence[str], *, centered: bool = False) -> None:
    """Write each text at the nearest free position, or on its point if `centered`. Call it after all other drawing."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    figure.draw_without_rendering()  # finalizes the limits and the layout
    xy, pixels_per_point = np.reshape(points, (-1, 2)), figure.dpi / 72
    anchors = ax.transData.transform(xy)
    occupied_boxes = [] if centered else [Bbox([anchor, anchor]).padded(pixels_per_point) for anchor in anchors]
    distance = np.repeat(DISTANCES, len(DIRECTIONS))
    unit_vectors = np.tile(np.column_stack([np.cos(DIRECTIONS), np.sin(DIRECTIONS)]), (len(DISTANCES), 1))
    if centered:
        distance, unit_vectors = np.append(0, distance), np.vstack([[0, 0], unit_vectors])
    style: dict[str, Any] = {"fontsize": FONT_SIZE + centered, "ha": "center", "va": "center", "in_layout": False}
    style["bbox"] = {
        "boxstyle": "round,pad=0.1",
        "facecolor": "white",
        "linewidth": 0,
        "alpha": 0.85 if centered else 0.5,
    }
    for point, anchor, text in zip(xy, anchors, texts, strict=True):
        probe = ax.text(0, 0, text, **style)
        half_size = np.array(probe.get_window_extent().size) / 2 + (2 * pixels_per_point, pixels_per_point)
        probe.remove()
        shifts = unit_vectors * distance[:, None] * pixels_per_point + np.sign(unit_vectors.round(6)) * half_size
        boxes = [Bbox([anchor + shift - half_size, anchor + shift + half_size]) for shift in shifts]
        is_outside = [not (ax.bbox.contains(*box.min) and ax.bbox.contains(*box.max)) for box in boxes]
        best = np.lexsort(([box.count_overlaps(occupied_boxes) for box in boxes], is_outside))[0]
        occupied_boxes.append(boxes[best])
        line = {"arrowstyle": "-", "linewidth": 0.5, "color": "#555555", "shrinkA": 0, "shrinkB": 1}
        leader = line if distance[best] > DISTANCES[0] else None
        offset = tuple(shifts[best] / pixels_per_point)
        ax.annotate(text, tuple(point), offset, textcoords="offset points", arrowprops=leader, **style)
