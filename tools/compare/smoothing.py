"""Smooths the curve of one run, and aligns the curves of several runs. A curve has (x, value) rows, sorted by x."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MIN_DEFAULT_BINS, MAX_DEFAULT_BINS = 10, 50
MIN_POINTS_PER_DEFAULT_BIN = 8


class AlignedCurves(NamedTuple):
    x: np.ndarray
    values: np.ndarray  # of shape (len(x), runs)
    is_interpolated: bool  # whether any run has no point of its own at some x
    bin_count: int | None  # None: not smoothed


def get_bin_count(curves: Sequence[np.ndarray], smoothing: float | None) -> int | None:
    """`smoothing` is a bin's width as a fraction of a curve's range. Return None if the curves stay as they are."""
    if smoothing is not None:
        return round(1 / smoothing) if smoothing else None
    point_count = max(map(len, curves))
    if point_count <= MAX_DEFAULT_BINS:
        return None
    return min(max(point_count // MIN_POINTS_PER_DEFAULT_BIN, MIN_DEFAULT_BINS), MAX_DEFAULT_BINS)


def smooth_curve(curve: np.ndarray, bin_count: int | None) -> np.ndarray:
    """Average x and the value in equal bins of the curve's own range, or without `bin_count` at each distinct x.

    An empty bin gives no point.
    """
    x, values = curve.T
    if bin_count is None or not np.ptp(x):
        bin_indices = np.unique_inverse(x).inverse_indices
    else:
        bin_indices = np.minimum((x - x.min()) * (bin_count / np.ptp(x)), bin_count - 1).astype(np.int64)
    counts = np.bincount(bin_indices)
    sums = np.column_stack([np.bincount(bin_indices, x), np.bincount(bin_indices, values)])
    return sums[counts > 0] / counts[counts > 0, None]


def truncate_curve(curve: np.ndarray, last_x: float) -> np.ndarray:
    """Keep the points up to the first x that reaches `last_x`."""
    x = curve[:, 0]
    return curve[: x.searchsorted(x[x.searchsorted(last_x)], side="right")]


def align_curves(curves: Sequence[np.ndarray], smoothing: float | None) -> AlignedCurves:
    """Smooth the curves over the range that they all cover, and interpolate them linearly at common x values."""
    last_x = min(curve[-1, 0] for curve in curves)
    truncated = [truncate_curve(curve, last_x) for curve in curves]
    bin_count = get_bin_count(truncated, smoothing)
    smoothed = [smooth_curve(curve, bin_count) for curve in truncated]

    start = max(curve[0, 0] for curve in smoothed)
    end = min(curve[-1, 0] for curve in smoothed)
    x = np.unique(np.concatenate([curve[:, 0] for curve in smoothed]))
    x = x[(start <= x) & (x <= end)]
    point_count = max(map(len, smoothed))
    if len(x) > max(point_count, bin_count or MAX_DEFAULT_BINS):
        x = np.linspace(start, end, point_count)

    values = np.column_stack([np.interp(x, *curve.T) for curve in smoothed])
    is_interpolated = not all(np.isin(x, curve[:, 0]).all() for curve in smoothed)
    return AlignedCurves(x, values, is_interpolated, bin_count)
