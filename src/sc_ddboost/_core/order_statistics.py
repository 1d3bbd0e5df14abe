"""Order statistics for kernels. Those of Numba mispredict branches as they partition, and are slow to compile."""

import numpy as np

from .numerics import kernel


@kernel
def _move_to_front(values: np.ndarray, bound: float) -> int:
    """Move the values below `bound` to the front, without a branch, and count them."""
    count = np.uint64(0)
    for i in range(len(values)):
        value = values[i]
        values[i] = values[count]
        values[count] = value
        count += np.uint64(value < bound)
    return int(count)


@kernel
def select_rank(values: np.ndarray, rank: int) -> float:
    """Partition `values` in place about the one of zero-based `rank`, and return it."""
    start, stop = 0, len(values)
    while True:
        first, middle, last = values[start], values[rank], values[stop - 1]
        pivot = max(min(first, middle), min(max(first, middle), last))
        n_below = _move_to_front(values[start:stop], pivot)
        if rank < start + n_below:
            stop = start + n_below
        elif n_below:
            start += n_below
        else:  # the pivot is the minimum, or NaN
            n_equal = _move_to_front(values[start:stop], np.nextafter(pivot, np.inf))
            if not n_equal or rank < start + n_equal:
                return pivot
            start += n_equal


@kernel
def compute_median(values: np.ndarray) -> float:
    """Return the median of at least one float64 value. `values` is reordered."""
    lower = upper = select_rank(values, len(values) // 2)
    if len(values) % 2 == 0:
        lower = values[0]
        for value in values[: len(values) // 2]:
            lower = max(lower, value)
    return (lower + upper) / 2
