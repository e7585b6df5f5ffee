"""The statistics of dqn-compare and their intervals, against hand-computed values, SciPy and simulations."""

import numpy as np
import pytest
from scipy.stats import beta, binomtest, mannwhitneyu, trim_mean, ttest_1samp
from scipy.stats import t as student_t

from benchmarks.interval_coverage import SEED_COUNTS, Simulation, make_population
from dqn_tools.compare.intervals import estimate_statistic
from dqn_tools.compare.seed_statistics import (
    compute_iqm,
    compute_median,
    compute_performance_profile,
    compute_probability_of_improvement,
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
    assert estimate_statistic("median", make_strata([0, 1, 2], [50, 50], [98, 99]), "bootstrap") == (50, 50, 50)
    assert estimate_statistic("mean", make_strata([-500, -500, -92]), "bootstrap") == (-364, -500, -92)


@pytest.mark.parametrize(
    ("statistic", "method", "scores"),
    [
        ("mean", "student", [[1, 2]]),
        ("mean", "bootstrap", [[1, 2]]),
        ("median", "bootstrap", [[1], [2, 3]]),
        ("improvement", "bootstrap", [[1, 2], [2, 3, 4]]),
        *((statistic, "student", [[1, 2], [2, 3, 4]]) for statistic in ("median", "IQM", "profile", "improvement")),
    ],
)
def test_too_few_seeds_give_no_interval(statistic, method, scores):
    estimate = estimate_statistic(statistic, make_strata(*scores), method, thresholds=np.array(2))
    assert np.isnan(estimate).tolist() == [False, True, True]


def test_mean_and_median_have_student_limits():
    # The standard deviation is sqrt(7), and t(0.975, 2) is 4.303.
    assert estimate_statistic("mean", make_strata([1, 2, 6]), "student") == pytest.approx((3, -3.572, 9.572), abs=1e-3)
    strata = make_strata([1, 2, 6], [3, 4, 5, 5], [5, 5.5, 6])
    limits = [ttest_1samp(scores, 0).confidence_interval() for scores in strata]
    assert estimate_statistic("median", strata, "student") == pytest.approx((4.25, limits[1].low, limits[2].high))


def test_iqm_has_yuen_welch_limits():
    # Of 12 runs, 3 are trimmed at each end. Winsorized, the envs are [4, 4, 4, 4, 5, 6] and [7, 8, 9, 9, 9, 9], each
    # with variance 0.7 and 3 - 1 degrees of freedom. t(0.975, 4) is 2.776.
    margin = 2.776445 * np.sqrt(2 * 0.7 / 6)
    strata = make_strata([-90, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 500])
    assert estimate_statistic("IQM", strata, "student") == pytest.approx((6.5, 6.5 - margin, 6.5 + margin))
    assert estimate_statistic("IQM", make_strata([1, 1, 1], [3, 3, 3]), "student") == (2, 2, 2)


def test_iqm_limits_weight_envs_equally():
    # Half of the weight is on 100, so the upper level is 100, and the lower level is the second env's 3.
    strata = make_strata([100] * 3, [-50, 1, 2, 2.5, 3, 4, 5, 6, 7])
    winsorized = np.array([3, 3, 3, 3, 3, 4, 5, 6, 7])
    value, _, high = estimate_statistic("IQM", strata, "student")
    assert high - value == pytest.approx(student_t.ppf(0.975, 4.5 - 1) * winsorized.std(ddof=1) / 3)


@pytest.mark.parametrize(("threshold", "count"), [(-1, 6), (3.5, 2), (5, 0)])
def test_profile_has_exact_binomial_limits(threshold, count):
    estimate = estimate_statistic("profile", make_strata([0, 1, 4], [2, 3, 5]), "student", np.array(threshold))
    assert estimate == pytest.approx((count / 6, *binomtest(count, 6).proportion_ci()))


def test_three_seeds_on_one_env_never_prove_improvement():
    estimate = estimate_statistic("improvement", make_strata([3, 5, 6], [1, 2, 4]), "student")
    assert estimate == pytest.approx((8 / 9, *beta(3 * 8 / 9 + 0.5, 3 / 9 + 0.5).interval(0.95)))
    _, low, high = estimate_statistic("improvement", make_strata([4, 5, 6], [1, 2, 3]), "student")
    assert (low, high) == pytest.approx((0.464, 1), abs=1e-3)
    on_two_envs = estimate_statistic("improvement", make_strata(*[[4, 5, 6], [0, 1, 2, 3]] * 2), "student")
    assert on_two_envs.low == pytest.approx(beta.ppf(0.025, 6.5, 0.5))


@pytest.mark.parametrize("distribution_name", ["normal", "skewed"])
@pytest.mark.parametrize(
    ("statistic", "suite"),
    [
        ("mean", "1 env"),
        ("median", "3 disjoint envs"),
        ("median", "26 envs"),
        ("IQM", "2 disjoint envs"),
        ("IQM", "26 envs"),
        ("profile", "1 env"),
        ("improvement", "1 env"),
        ("improvement", "5 envs"),
    ],
)
def test_default_intervals_cover_at_least_90_percent(statistic, suite, distribution_name):
    population = make_population(suite, distribution_name)
    for seed_count in SEED_COUNTS:
        assert Simulation(seed_count, 2000, "student").measure_min_coverage(statistic, population) >= 0.9


def test_simulation_detects_low_coverage_of_bootstrap():
    # The interval of three seeds is their range, which misses the mean if all are on one side of it.
    coverage = Simulation(3, 300, "bootstrap").measure_min_coverage("mean", make_population("1 env", "normal"))
    assert coverage == pytest.approx(0.75, abs=0.06)
