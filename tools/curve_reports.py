"""Selects the curves of each figure over training, and writes its caption."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from dqn_tools.curve_plots import plot_curves
from dqn_tools.curves import Curve, XAxis, compute_iqm_curves, compute_mean_curves, make_published_curve
from dqn_tools.plots import FigureWriter
from dqn_tools.published import PublishedCurves
from dqn_tools.run_groups import Groups
from dqn_tools.run_logs import ACTUAL, EVALUATION, OVERESTIMATE, PREDICTED, RETURN
from dqn_tools.seed_statistics import MIN_SEEDS_FOR_CI, IntervalMethod, describe_interval


@dataclass
class CurveFigure:
    y_label: str
    tags: list[str]
    legend_entries: list[str] = field(default_factory=list)  # one per tag, if there are two


MEAN_FIGURES = {
    "learning_curves": CurveFigure("Training return", [RETURN]),
    "evaluation_curves": CurveFigure("Evaluation return", [EVALUATION]),
    "values": CurveFigure("Value", [PREDICTED, ACTUAL], ["predicted value", "actual value"]),
    "overestimate": CurveFigure("Predicted \N{MINUS SIGN} actual value", [OVERESTIMATE]),
}
IQM_FIGURES = {"iqm_learning_curves": (RETURN, "training"), "iqm_evaluation_curves": (EVALUATION, "evaluation")}
TAG_FIGURE_PREFIX = "scalar_"


def make_tag_figures(tags: Sequence[str]) -> dict[str, CurveFigure]:
    figures: dict[str, CurveFigure] = {}
    for tag in dict.fromkeys(tags):
        name = TAG_FIGURE_PREFIX + re.sub(r"[^\w-]", "_", tag)[:50]
        while name.casefold() in map(str.casefold, figures):
            name += "_"
        figures[name] = CurveFigure(tag, [tag])
    return figures


def describe_mean_curves(curves: list[Curve], method: IntervalMethod) -> str:
    counts = [len(curve.seeds) for curve in curves if curve.seeds]
    if max(counts) == 1:
        return "One seed."
    seed_range = " to ".join(map(str, sorted({min(counts), max(counts)})))
    text = f"Thin lines: {seed_range} seeds. Thick line: their mean, where all have data."
    return text + f" Band: pointwise {describe_interval(method)}." * (max(counts) >= MIN_SEEDS_FOR_CI)


def report_curves(
    writer: FigureWriter,
    groups: Groups,
    published: PublishedCurves,
    extra_tags: Sequence[str],
    x_axis: XAxis,
    method: IntervalMethod,
) -> list[Curve]:
    """Save every figure that has data, and return all curves."""
    figures = MEAN_FIGURES | make_tag_figures(extra_tags)
    tags = dict.fromkeys(tag for figure in figures.values() for tag in figure.tags)
    by_tag = {tag: compute_mean_curves(groups, tag, x_axis, method) for tag in tags}
    for env in dict.fromkeys(curve.env for curve in by_tag[RETURN]):
        by_tag[RETURN] += [make_published_curve(RETURN, k, env, points) for k, points in published.get(env, {}).items()]
    for name, figure in figures.items():
        if curves := [curve for tag in figure.tags for curve in by_tag[tag]]:
            caption = f"{figure.y_label}. {describe_mean_curves(curves, method)}"
            caption += " Dotted: published curves." * any(curve.statistic == "published" for curve in curves)
            tag_names = list(zip(figure.tags, figure.legend_entries, strict=False))
            plot_curves(writer, name, curves, x_axis, figure.y_label, caption, tag_names)

    all_curves = [curve for curves in by_tag.values() for curve in curves]
    for name, (tag, phase) in IQM_FIGURES.items():
        curves, games = compute_iqm_curves(groups, tag, x_axis)
        if curves:
            caption = f"IQM of the human-normalized {phase} return on {len(games)} games, where all runs have data. "
            caption += "Band: pointwise 95% stratified bootstrap interval, given 2 or more seeds on every game."
            plot_curves(writer, name, curves, x_axis, "IQM normalized score (%)", caption)
            all_curves += curves
    return all_curves
