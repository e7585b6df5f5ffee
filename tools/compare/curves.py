"""The data of the curves over training: each seed's, their mean on each env, and their IQM across envs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from dqn_tools.compare.csv_tables import write_csv
from dqn_tools.compare.intervals import Estimate, IntervalMethod, estimate_statistic, make_point_estimate
from dqn_tools.compare.labels import select_common_envs
from dqn_tools.compare.normalization import MIN_ENVS_FOR_AGGREGATES, Normalization
from dqn_tools.compare.smoothing import AlignedCurves, align_curves, get_bin_count, smooth_curve
from dqn_tools.runs.groups import Groups
from dqn_tools.runs.logs import NO_POINTS, RunLog

XAxis = Literal["steps", "hours"]
SeedPoints = list[tuple[str, np.ndarray]]  # for each run, its seed and its rows of (x, value)


@dataclass
class CurveOptions:
    x_axis: XAxis
    method: IntervalMethod
    smoothing: float | None
    seed_lines: bool


@dataclass
class Curve:
    tag: str
    label: str
    env: str  # empty for an aggregate across envs
    statistic: Literal["mean", "iqm", "published"]
    x: np.ndarray  # within the range that all runs cover
    estimate: Estimate
    aligned_runs: AlignedCurves | None = None  # what `estimate` was computed from
    seeds: SeedPoints = field(default_factory=list)  # each run's own points, smoothed; empty for an IQM


def get_seed_points(runs: list[RunLog], tag: str, x_axis: XAxis) -> SeedPoints:
    """The finite points of the runs that have any, sorted by x."""
    x_column = 1 if x_axis == "hours" else 0
    seeds = []
    for run in runs:
        points = run.curves.get(tag, NO_POINTS)[:, [x_column, 2]]
        points = points[np.isfinite(points[:, 1])]
        if len(points):
            seeds.append((run.seed, points[points[:, 0].argsort(stable=True)]))
    return seeds


def collect_points(groups: Groups, tag: str, x_axis: XAxis) -> dict[str, dict[str, SeedPoints]]:
    """By env and label."""
    return {
        env: {label: seeds for label, runs in by_label.items() if (seeds := get_seed_points(runs, tag, x_axis))}
        for env, by_label in groups.items()
    }


def compute_mean_curves(groups: Groups, tag: str, options: CurveOptions) -> list[Curve]:
    curves = []
    for env, by_label in collect_points(groups, tag, options.x_axis).items():
        for label, seeds in by_label.items():
            run_curves = [points for _, points in seeds]
            aligned = align_curves(run_curves, options.smoothing)
            estimate = estimate_statistic("mean", [aligned.values], options.method)

            bin_count = get_bin_count(run_curves, options.smoothing)
            smoothed_seeds = [(seed, smooth_curve(points, bin_count)) for seed, points in seeds]
            curves.append(Curve(tag, label, env, "mean", aligned.x, estimate, aligned, smoothed_seeds))
    return curves


def compute_iqm_curves(
    groups: Groups, tag: str, options: CurveOptions, normalization: Normalization
) -> tuple[list[Curve], list[str]]:
    """Return the IQM of the normalized score, in percent, and the envs that it covers."""
    normalized_groups = {env: by_label for env, by_label in groups.items() if env in normalization.ranges}
    points = collect_points(normalized_groups, tag, options.x_axis)
    labels, envs = select_common_envs(points, MIN_ENVS_FOR_AGGREGATES)

    curves = []
    for label in labels:
        run_curves = [
            np.column_stack([curve[:, 0], 100 * normalization.normalize_score(env, curve[:, 1])])
            for env in envs
            for _, curve in points[env][label]
        ]
        aligned = align_curves(run_curves, options.smoothing)
        if len(aligned.x) > 1:
            env_ends = np.cumsum([len(points[env][label]) for env in envs])
            estimate = estimate_statistic("IQM", np.hsplit(aligned.values, env_ends[:-1]), options.method)
            curves.append(Curve(tag, label, "", "iqm", aligned.x, estimate, aligned))
    return curves, envs


def make_published_curve(tag: str, label: str, env: str, points: list[tuple[float, float]]) -> Curve:
    x, values = np.transpose(sorted(points))
    return Curve(tag, label, env, "published", x, make_point_estimate(values))


def write_curves_csv(curves: list[Curve], x_axis: XAxis, path: Path) -> None:
    rows: list[tuple] = []
    for curve in curves:
        names = curve.tag, curve.label, curve.env
        rows += [
            (*names, curve.statistic, "", *point) for point in np.column_stack([curve.x, *curve.estimate]).tolist()
        ]
        for seed, points in curve.seeds:
            rows += [(*names, "run", seed, x, value, None, None) for x, value in points.tolist()]
    write_csv(path, ["tag", "label", "env", "statistic", "seed", x_axis, "value", "low", "high"], rows)
