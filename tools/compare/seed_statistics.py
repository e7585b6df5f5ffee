"""Statistics over runs, after Agarwal et al. (2021). An episode is never a sample.

Each positional argument of a statistic is one stratum: the scores on one env, with the runs along the last axis.
Envs have equal weight, whatever their run counts.
"""

from collections.abc import Sequence

import numpy as np


def get_run_counts(strata: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([stratum.shape[-1] for stratum in strata])


def get_run_weights(strata: Sequence[np.ndarray]) -> np.ndarray:
    """One for each run of the concatenated strata. They sum to 1."""
    run_counts = get_run_counts(strata)
    return np.repeat(1 / run_counts / len(strata), run_counts)


def compute_median(*strata: np.ndarray) -> np.ndarray:
    """The median over envs of the mean over runs."""
    return np.median([scores.mean(-1) for scores in strata], 0)


def compute_iqm(*strata: np.ndarray) -> np.ndarray:
    """The interquartile mean of all N runs. As in rliable, it trims N // 4 runs from each end.

    With unequal run counts it trims the same fraction of the total weight.
    """
    scores = np.concatenate(strata, -1)
    run_count = scores.shape[-1]
    trimmed_count = run_count // 4
    if len(set(get_run_counts(strata))) == 1:  # equal weights need no argsort, which is several times slower
        return np.sort(scores)[..., trimmed_count : run_count - trimmed_count].mean(-1)

    weights = get_run_weights(strata)
    fraction = trimmed_count / run_count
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
