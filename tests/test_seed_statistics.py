"""The statistics of dqn-compare, against hand-computed values and rliable's definitions."""

import numpy as np
import pytest
from scipy.stats import mannwhitneyu, trim_mean

from dqn_tools.seed_statistics import (
    bin_curve,
    compute_iqm,
    compute_mean_ci,
    compute_median,
    compute_performance_profile,
    compute_probability_of_improvement,
    compute_stratified_bootstrap,
)


def make_strata(*scores):
    return [np.array(values, float) for values in scores]


@pytest.mark.parametrize("shape", [(3, 1), (1, 3), (2, 3), (5, 1), (7, 1), (26, 1), (26, 3)])
def test_iqm_and_probability_of_improvement_match_rliable_definitions(shape):
    x, y = np.random.default_rng(0).integers(10, size=(2, *shape)) ** 3
    assert compute_iqm(*x) == pytest.approx(trim_mean(x, 0.25, axis=None))
    strata = [scores for pair in zip(x, y, strict=True) for scores in pair]
    expected = mannwhitneyu(x, y, axis=1, method="asymptotic").statistic.mean() / shape[1] ** 2
    assert compute_probability_of_improvement(*strata) == pytest.approx(expected)


def test_envs_have_equal_weight():
    assert compute_iqm(*make_strata([0] * 9, [10])) == pytest.approx(5)
    assert compute_iqm(*make_strata([0, 4], [8], [100])) == pytest.approx((4 + 4 * 8 + 100) / 6)
    assert compute_median(*make_strata([0, 2], [3, 3, 9], [100])) == 5
    assert compute_performance_profile(np.array([0, 1, 5]), *make_strata([1, 2, 3, 9], [1])).tolist() == [
        1,
        0.375,
        0.125,
    ]
    # Of the first env's six pairs, X wins three and ties one. It loses on the second env.
    assert compute_probability_of_improvement(*make_strata([1, 5], [0, 1, 7], [0], [1])) == pytest.approx(3.5 / 6 / 2)


def test_bootstrap_resamples_within_each_env():
    assert compute_stratified_bootstrap(compute_median, make_strata([0, 1, 2], [50, 50], [98, 99])) == (50, 50, 50)
    assert np.isnan(compute_stratified_bootstrap(compute_median, make_strata([1], [2, 3]))[1:]).all()


def test_mean_intervals():
    assert compute_mean_ci(np.array([-500, -500, -92]), "bootstrap") == (-364, -500, -92)
    # The standard deviation is sqrt(7), and t(0.975, 2) is 4.303.
    assert compute_mean_ci(np.array([1, 2, 6]), "student") == pytest.approx((3, 3 - 6.572, 3 + 6.572), abs=1e-3)
    for method in "bootstrap", "student":
        np.testing.assert_equal(tuple(compute_mean_ci(np.array([1, 2]), method)), (1.5, np.nan, np.nan))


def test_curve_is_binned_and_interpolated_but_not_extrapolated():
    binned = bin_curve(np.array([9, 11, 30]), np.array([1, 3, 6]), np.array([0, 10, 20, 30, 40]))
    np.testing.assert_equal(binned, [np.nan, 2, 4, 6, np.nan])
