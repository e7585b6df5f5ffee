"""Smoothing and aligning curves, on hand-computed values."""

import numpy as np

from dqn_tools.compare.smoothing import align_curves, smooth_curve


def test_empty_bin_gives_no_point():
    curve = np.array([[0, 1], [2, 3], [40, 6]])
    assert smooth_curve(curve, bin_count=4).tolist() == [[1, 2], [40, 6]]


def test_points_at_same_x_are_averaged():
    curve = np.array([[5, 1], [5, 3], [7, 0], [7, 8]])
    assert smooth_curve(curve[:2], bin_count=4).tolist() == [[5, 2]]
    aligned = align_curves([curve, curve], smoothing=0)
    assert (aligned.values.tolist(), aligned.is_interpolated) == ([[2, 2], [4, 4]], False)


def test_curves_are_interpolated_but_not_extrapolated():
    aligned = align_curves([np.array([[0, 0], [40, 4]]), np.array([[10, 7], [30, 9]])], smoothing=None)
    assert (aligned.x.tolist(), aligned.values.tolist(), aligned.is_interpolated) == ([10, 30], [[1, 7], [3, 9]], True)
    assert align_curves([np.array([[1, 0]]), np.array([[2, 0]])], smoothing=None).values.shape == (0, 2)


def test_aligned_curves_have_no_more_points_than_longest_curve():
    curves = [np.column_stack([np.arange(100) + offset, np.arange(100)]) for offset in (0, 0.25, 0.5)]
    aligned = align_curves(curves, smoothing=0)
    np.testing.assert_allclose(aligned.x, np.linspace(0.5, 99, 100))
    np.testing.assert_allclose(aligned.values, aligned.x[:, None] - [0, 0.25, 0.5])
