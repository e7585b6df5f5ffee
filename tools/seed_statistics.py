"""Statistics and 95% confidence intervals over runs, after Agarwal et al. (2021). An episode is never a sample.

Each positional argument of a statistic is one stratum: the scores on one env, with the runs along the last axis.
Envs have equal weight, whatever their run counts.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

IntervalMethod = Literal["bootstrap", "student"]

MIN_SEEDS_FOR_CI = 3  # on a single env; the bootstrap interval of two seeds is just their range
MIN_SEEDS_FOR_STRATIFIED_CI = 2  # on every env; an env with one run would add no variance
BOOTSTRAP_RESAMPLES = 10_000
CURVE_BOOTSTRAP_RESAMPLES = 2000
MAX_BATCH_VALUES = 2_000_000  # bounds the memory of a batch of resamples


class Estimate(NamedTuple):
    """Numbers, or arrays for a curve. `low` and `high` are NaN if there are too few runs for an interval."""

    value: Any
    low: Any
    high: Any


def bin_curve(x: np.ndarray, y: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Average the points nearest to each grid point. Empty bins are interpolated, or NaN outside the range of `x`."""
    bin_indices = np.searchsorted((grid[1:] + grid[:-1]) / 2, x)
    counts, sums = (np.bincount(bin_indices, weights, len(grid)) for weights in (None, y))
    is_filled = counts > 0
    return np.interp(grid, grid[is_filled], sums[is_filled] / counts[is_filled], left=np.nan, right=np.nan)


def compute_median(*strata: np.ndarray) -> np.ndarray:
    """The median over envs of the mean over runs."""
    return np.median([scores.mean(-1) for scores in strata], 0)


def compute_iqm(*strata: np.ndarray) -> np.ndarray:
    """The interquartile mean of all N runs. As in rliable, it trims N // 4 runs from each end.

    With unequal run counts it trims the same fraction of the total weight.
    """
    scores, run_counts = np.concatenate(strata, -1), [stratum.shape[-1] for stratum in strata]
    trimmed_count = (run_count := sum(run_counts)) // 4
    if len(set(run_counts)) == 1:  # equal weights need no argsort, which is several times slower
        return np.sort(scores)[..., trimmed_count : run_count - trimmed_count].mean(-1)
    weights, fraction = np.repeat(1 / np.array(run_counts) / len(strata), run_counts), trimmed_count / run_count
    order = scores.argsort()
    kept_weights = np.diff(weights[order].cumsum(-1).clip(fraction, 1 - fraction), prepend=fraction)
    return (kept_weights * np.take_along_axis(scores, order, -1)).sum(-1) / (1 - 2 * fraction)


def compute_performance_profile(thresholds: np.ndarray, *strata: np.ndarray) -> np.ndarray:
    """For each threshold, along a new first axis, the fraction of runs with a higher score."""
    return np.mean([np.less.outer(thresholds, scores).mean(-1) for scores in strata], 0)


def compute_probability_of_improvement(*strata: np.ndarray) -> np.ndarray:
    """P(X > Y) on a random env, where a tie counts half. The strata alternate: X's first env, Y's, X's second..."""
    pairs = zip(strata[::2], strata[1::2], strict=True)
    differences = (x[..., None] - y[..., None, :] for x, y in pairs)  # inlined, this takes mypy 20 s
    return np.mean([(1 + np.sign(difference).mean((-2, -1))) / 2 for difference in differences], 0)


def compute_stratified_bootstrap(
    statistic: Callable[..., np.ndarray], strata: Sequence[np.ndarray], min_seeds: int = MIN_SEEDS_FOR_STRATIFIED_CI
) -> Estimate:
    """The statistic, with the percentile interval from resampling the runs within each stratum."""
    value = statistic(*strata)
    run_counts = [stratum.shape[-1] for stratum in strata]
    if min(run_counts) < (max(min_seeds, MIN_SEEDS_FOR_CI) if len(strata) == 1 else min_seeds) or not np.size(value):
        return Estimate(value, value * np.nan, value * np.nan)
    from scipy.stats import bootstrap  # takes a second to import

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


def compute_mean_ci(scores: np.ndarray, method: IntervalMethod) -> Estimate:
    """The mean over the runs on one env, which are along the last axis."""
    run_count = scores.shape[-1]
    if method == "bootstrap" or run_count < MIN_SEEDS_FOR_CI:
        return compute_stratified_bootstrap(lambda resample: resample.mean(-1), [scores])
    from scipy.special import stdtrit

    mean, margin = scores.mean(-1), stdtrit(run_count - 1, 0.975) * scores.std(-1, ddof=1) / np.sqrt(run_count)
    return Estimate(mean, mean - margin, mean + margin)


def describe_interval(method: IntervalMethod) -> str:
    name = "percentile bootstrap" if method == "bootstrap" else "Student's t"
    return f"95% {name} interval, given {MIN_SEEDS_FOR_CI} or more seeds"
