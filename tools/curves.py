"""The data of the curves over training: each seed's, their mean on each env, and their IQM across games."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from dqn_tools.csv_tables import write_csv
from dqn_tools.human_scores import RANDOM_AND_HUMAN, normalize_score
from dqn_tools.labels import select_common_envs
from dqn_tools.run_groups import Groups
from dqn_tools.run_logs import NO_POINTS, RunLog
from dqn_tools.seed_statistics import (
    Estimate,
    IntervalMethod,
    bin_curve,
    compute_iqm,
    compute_mean_ci,
    compute_stratified_bootstrap,
)

XAxis = Literal["steps", "hours"]
SeedPoints = list[tuple[str, np.ndarray]]  # for each run, its seed and its rows of (x, value)

MAX_BINS = 50


@dataclass
class Curve:
    tag: str
    label: str
    env: str  # empty for an aggregate across games
    statistic: Literal["mean", "iqm", "published"]
    x: np.ndarray
    estimate: Estimate  # NaN where any seed has no data
    seeds: list[tuple[str, np.ndarray]] = field(default_factory=list)  # each run's seed, and its values at `x`


def get_seed_points(runs: list[RunLog], tag: str, x_axis: XAxis) -> SeedPoints:
    curves = [(run.seed, run.curves.get(tag, NO_POINTS)) for run in runs]
    curves = [(seed, curve[:, [int(x_axis == "hours"), 2]][np.isfinite(curve[:, 2])]) for seed, curve in curves]
    return [(seed, points) for seed, points in curves if len(points)]


def make_grid(groups: Iterable[SeedPoints]) -> np.ndarray:
    """The logged x values if there are few, as with periodic evaluations; otherwise evenly spaced bin centers."""
    x_values = [points[:, 0] for seeds in groups for _, points in seeds]
    x, max_length = np.concatenate(x_values), max(map(len, x_values))
    if max_length <= MAX_BINS and len(unique_x := np.unique(x)) <= MAX_BINS:
        return unique_x
    return np.linspace(x.min(), x.max(), np.clip(max_length // 8, 10, MAX_BINS))  # at least 8 points per bin


def bin_seeds(seeds: SeedPoints, grid: np.ndarray) -> np.ndarray:
    """Return an array of shape (grid points, seeds)."""
    return np.transpose([bin_curve(points[:, 0], points[:, 1], grid) for _, points in seeds])


def expand_estimate(estimate: Estimate, is_covered: np.ndarray) -> Estimate:
    """Insert NaN at the grid points that `estimate` omits."""
    expanded = np.full((3, len(is_covered)), np.nan)
    expanded[:, is_covered] = estimate
    return Estimate(*expanded)


def compute_mean_curves(groups: Groups, tag: str, x_axis: XAxis, method: IntervalMethod) -> list[Curve]:
    curves = []
    for env, by_label in groups.items():
        points = {label: seeds for label, runs in by_label.items() if (seeds := get_seed_points(runs, tag, x_axis))}
        if not points:
            continue
        grid = make_grid(points.values())
        for label, seeds in points.items():
            values = bin_seeds(seeds, grid)
            is_covered = np.isfinite(values).all(1)
            estimate = expand_estimate(compute_mean_ci(values[is_covered], method), is_covered)
            binned = [(seed, column) for (seed, _), column in zip(seeds, values.T, strict=True)]
            curves.append(Curve(tag, label, env, "mean", grid, estimate, binned))
    return curves


def compute_iqm_curves(groups: Groups, tag: str, x_axis: XAxis) -> tuple[list[Curve], list[str]]:
    """Return the IQM of the human-normalized score, in percent, and the games that it covers."""
    points = {
        game: {label: seeds for label, runs in by_label.items() if (seeds := get_seed_points(runs, tag, x_axis))}
        for game, by_label in groups.items()
        if game in RANDOM_AND_HUMAN
    }
    labels, games = select_common_envs(points, min_env_count=2)
    if not labels:
        return [], []
    curves, grid = [], make_grid(points[game][label] for game in games for label in labels)
    for label in labels:
        strata = [100 * normalize_score(game, bin_seeds(points[game][label], grid)) for game in games]
        is_covered = np.isfinite(np.hstack(strata)).all(1)
        if is_covered.sum() > 1:
            estimate = compute_stratified_bootstrap(compute_iqm, [stratum[is_covered] for stratum in strata])
            curves.append(Curve(tag, label, "", "iqm", grid, expand_estimate(estimate, is_covered)))
    return curves, games


def make_published_curve(tag: str, label: str, env: str, points: list[tuple[float, float]]) -> Curve:
    x, values = np.transpose(sorted(points))
    return Curve(tag, label, env, "published", x, Estimate(values, values * np.nan, values * np.nan))


def write_curves_csv(curves: list[Curve], x_axis: XAxis, path: Path) -> None:
    rows: list[tuple] = []
    for curve in curves:
        no_interval = np.full_like(curve.x, np.nan)
        series: list[tuple[str, str, Estimate]] = [(curve.statistic, "", curve.estimate)]
        series += [("run", seed, Estimate(values, no_interval, no_interval)) for seed, values in curve.seeds]
        for statistic, seed, estimate in series:
            points = np.column_stack([curve.x, *estimate])[np.isfinite(estimate.value)].tolist()
            rows += [(curve.tag, curve.label, curve.env, statistic, seed, *point) for point in points]
    write_csv(path, ["tag", "label", "env", "statistic", "seed", x_axis, "value", "low", "high"], rows)
