"""95% confidence intervals of the statistics over runs. benchmarks/interval_coverage.py measures their coverage.

`strata` has the scores on each env, with the runs along the last axis. The method "student" is made for few runs, and
"bootstrap" is rliable's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from dqn_tools.compare.seed_statistics import (
    compute_iqm,
    compute_median,
    compute_performance_profile,
    compute_probability_of_improvement,
    get_run_counts,
    get_run_weights,
)

IntervalMethod = Literal["student", "bootstrap"]
Statistic = Literal["mean", "median", "IQM", "profile", "improvement"]
Strata = Sequence[np.ndarray]

TAIL_PROBABILITY = 0.025
MIN_SEEDS_FOR_CI = 3
MIN_SEEDS_FOR_STRATIFIED_BOOTSTRAP = 2  # on every env; an env with one run would add no variance
BOOTSTRAP_RESAMPLES = 10_000
CURVE_BOOTSTRAP_RESAMPLES = 2000
MAX_BATCH_VALUES = 2_000_000  # bounds the memory of a batch of resamples
INTERVAL_NAMES: dict[Statistic, str] = {
    "mean": "Student's t interval",
    "median": "interval from the medians of the envs' Student's t limits",
    "IQM": "Yuen-Welch t interval",
    "profile": "Clopper-Pearson interval",
    "improvement": "Jeffreys interval",
}


class Estimate(NamedTuple):
    """Numbers, or arrays for a curve. `low` and `high` are NaN if there are too few runs for an interval."""

    value: Any
    low: Any
    high: Any


def make_point_estimate(value: Any) -> Estimate:
    return Estimate(value, value * np.nan, value * np.nan)


def compute_stratified_bootstrap(statistic: Callable[..., np.ndarray], strata: Strata) -> Estimate:
    """The statistic, with the percentile interval from resampling the runs within each stratum."""
    from scipy.stats import bootstrap  # takes a second to import

    value = statistic(*strata)
    run_counts = get_run_counts(strata)
    result = bootstrap(
        [np.sort(stratum) if stratum.ndim == 1 else stratum for stratum in strata],  # independent of the runs' order
        lambda *resamples, axis: statistic(*resamples),
        n_resamples=CURVE_BOOTSTRAP_RESAMPLES if np.ndim(value) else BOOTSTRAP_RESAMPLES,
        batch=max(MAX_BATCH_VALUES // (sum(run_counts) * max(np.size(value), *run_counts)), 1),
        axis=-1,
        method="percentile",
        rng=0,
    )
    return Estimate(value, *result.confidence_interval)


def compute_t_margin(variance: np.ndarray, degrees_of_freedom: Any) -> np.ndarray:
    """Half the width of the interval of an estimate with this variance."""
    from scipy.special import stdtrit  # slow to import

    return stdtrit(degrees_of_freedom, 1 - TAIL_PROBABILITY) * np.sqrt(variance)


def compute_median_limits(strata: Strata) -> tuple[np.ndarray, np.ndarray]:
    """The median rises with each env's mean, so its limits are the medians of the envs' Student's t limits."""
    run_counts = get_run_counts(strata)
    means = np.stack([scores.mean(-1) for scores in strata], -1)
    variances = np.stack([scores.var(-1, ddof=1) for scores in strata], -1) / run_counts
    margins = compute_t_margin(variances, run_counts - 1)
    return np.median(means - margins, -1), np.median(means + margins, -1)


def compute_iqm_limits(strata: Strata) -> tuple[np.ndarray, np.ndarray]:
    """Yuen's interval of a trimmed mean: the envs' winsorized variances, with Welch's degrees of freedom."""
    run_counts = get_run_counts(strata)
    trimmed_fraction = run_counts.sum() // 4 / run_counts.sum()
    kept_fraction = 1 - 2 * trimmed_fraction
    levels = [trimmed_fraction + 1e-9, 1 - trimmed_fraction - 1e-9]  # of the lowest and highest run that the IQM keeps
    all_scores = np.concatenate(strata, -1)
    lowest, highest = np.quantile(
        all_scores, levels, -1, method="inverted_cdf", keepdims=True, weights=get_run_weights(strata)
    )

    winsorized_variances = np.stack([scores.clip(lowest, highest).var(-1, ddof=1) for scores in strata], -1)
    variances = winsorized_variances / run_counts / (len(strata) * kept_fraction) ** 2
    variance = variances.sum(-1)
    with np.errstate(invalid="ignore"):  # 0 / 0 if no env's scores vary
        degrees_of_freedom = variance**2 / (variances**2 / (kept_fraction * run_counts - 1)).sum(-1)

    iqm = compute_iqm(*strata)
    margin = compute_t_margin(variance, np.fmax(degrees_of_freedom, 1))
    return iqm - margin, iqm + margin


def compute_binomial_limits(fraction: np.ndarray, trial_count: int, is_exact: bool) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's interval if `is_exact`, or else Jeffreys'. The count of successes may be fractional."""
    from scipy.special import betaincinv  # slow to import

    successes = fraction * trial_count
    failures = trial_count - successes
    inner_prior = 1 if is_exact else 0.5
    outer_prior = 1 - inner_prior
    low = betaincinv(successes + outer_prior, failures + inner_prior, TAIL_PROBABILITY)
    high = betaincinv(successes + inner_prior, failures + outer_prior, 1 - TAIL_PROBABILITY)
    return np.fmin(low, fraction), np.fmax(high, fraction)  # a fraction of 0 or 1 is its own limit


def compute_profile_limits(thresholds: np.ndarray, strata: Strata) -> tuple[np.ndarray, np.ndarray]:
    trial_count = len(strata) * get_run_counts(strata).min()
    return compute_binomial_limits(compute_performance_profile(thresholds, *strata), trial_count, is_exact=True)


def compute_improvement_limits(strata: Strata) -> tuple[np.ndarray, np.ndarray]:
    """Whatever the distributions, the estimate varies no more than a fraction of disjoint pairs of runs does."""
    pair_count = len(strata) // 2 * get_run_counts(strata).min()
    return compute_binomial_limits(compute_probability_of_improvement(*strata), pair_count, is_exact=False)


def get_min_seeds(statistic: Statistic, method: IntervalMethod, env_count: int) -> int:
    if method == "bootstrap" and env_count > 1 and statistic != "improvement":
        return MIN_SEEDS_FOR_STRATIFIED_BOOTSTRAP
    return MIN_SEEDS_FOR_CI


def estimate_statistic(
    statistic: Statistic, strata: Strata, method: IntervalMethod, thresholds: Any = None
) -> Estimate:
    """A mean has one stratum, and is then also the median. Only a profile takes `thresholds`."""
    functions: dict[Statistic, tuple[Callable, Callable]] = {
        "mean": (compute_median, compute_median_limits),
        "median": (compute_median, compute_median_limits),
        "IQM": (compute_iqm, compute_iqm_limits),
        "profile": (partial(compute_performance_profile, thresholds), partial(compute_profile_limits, thresholds)),
        "improvement": (compute_probability_of_improvement, compute_improvement_limits),
    }
    compute_value, compute_limits = functions[statistic]

    value = compute_value(*strata)
    if not np.size(value) or get_run_counts(strata).min() < get_min_seeds(statistic, method, len(strata)):
        return make_point_estimate(value)
    if method == "bootstrap":
        return compute_stratified_bootstrap(compute_value, strata)
    return Estimate(value, *compute_limits(strata))


def describe_interval(statistic: Statistic, method: IntervalMethod, env_count: int = 1) -> str:
    name = INTERVAL_NAMES[statistic]
    if method == "bootstrap":
        name = "stratified bootstrap interval" if env_count > 1 else "percentile bootstrap interval"
    text = f"95% {name}, which needs {get_min_seeds(statistic, method, env_count)} or more seeds"
    return f"{text} on every env" if env_count > 1 else text
