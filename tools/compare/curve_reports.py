"""Selects the curves of each figure over training, and writes its caption."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dqn_tools.compare.curve_plots import has_seed_lines, plot_curves
from dqn_tools.compare.curves import Curve, CurveOptions, compute_iqm_curves, compute_mean_curves, make_published_curve
from dqn_tools.compare.intervals import describe_interval
from dqn_tools.compare.normalization import Normalization
from dqn_tools.compare.plots import FigureWriter
from dqn_tools.compare.published import PublishedCurves
from dqn_tools.compare.score_tables import format_count_range
from dqn_tools.runs.groups import Groups
from dqn_tools.runs.logs import ACTUAL, EVALUATION, OVERESTIMATE, PREDICTED, RETURN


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


def describe_processing(curves: list[Curve]) -> list[str]:
    """The sentences of a caption that say how the runs' points were changed."""
    aligned = [curve.aligned_runs for curve in curves if curve.aligned_runs]
    sentences = []
    if bin_counts := [runs.bin_count for runs in aligned if runs.bin_count]:
        sentences.append(f"Smoothed by averaging each run in {format_count_range(bin_counts)} equal bins.")
    if any(runs.is_interpolated for runs in aligned):
        sentences.append("To aggregate the runs, each is interpolated linearly between its own points.")
    return sentences


def describe_band(curves: list[Curve], interval: str) -> str:
    if any(np.isfinite(curve.estimate.low).any() for curve in curves):
        return f"Band, clipped by the axes: pointwise {interval}."
    if not any(len(curve.x) for curve in curves if curve.aligned_runs):
        return "The seeds have no range in common, so there is no mean."
    return f"Too few seeds for a {interval}."


def describe_mean_curves(curves: list[Curve], options: CurveOptions) -> str:
    counts = [len(curve.seeds) for curve in curves if curve.seeds]
    if max(counts) == 1:
        sentences = ["One seed."]
    elif any(has_seed_lines(curve, options) for curve in curves):
        sentences = [f"Thin lines: {format_count_range(counts)} seeds. Thick line: their mean, where all have data."]
    else:
        sentences = [f"Line: the mean of {format_count_range(counts)} seeds, where all have data."]

    sentences += describe_processing(curves)
    sentences.append(describe_band(curves, describe_interval("mean", options.method)))
    if any(curve.statistic == "published" for curve in curves):
        sentences.append("Dotted: published curves.")
    return " ".join(sentences)


def report_mean_curves(
    writer: FigureWriter, groups: Groups, published: PublishedCurves, extra_tags: Sequence[str], options: CurveOptions
) -> list[Curve]:
    """Save every figure that has data, and return the curves."""
    figures = MEAN_FIGURES | make_tag_figures(extra_tags)
    tags = dict.fromkeys(tag for figure in figures.values() for tag in figure.tags)
    by_tag = {tag: compute_mean_curves(groups, tag, options) for tag in tags}
    for env in dict.fromkeys(curve.env for curve in by_tag[RETURN]):
        by_tag[RETURN] += [make_published_curve(RETURN, k, env, points) for k, points in published.get(env, {}).items()]

    for name, figure in figures.items():
        if curves := [curve for tag in figure.tags for curve in by_tag[tag]]:
            caption = f"{figure.y_label}. {describe_mean_curves(curves, options)}"
            tag_names = list(zip(figure.tags, figure.legend_entries, strict=False))
            plot_curves(writer, name, curves, options, figure.y_label, caption, tag_names)
    return [curve for curves in by_tag.values() for curve in curves]


def report_iqm_curves(
    writer: FigureWriter, groups: Groups, normalization: Normalization, options: CurveOptions
) -> list[Curve]:
    """Save every figure that has data, and return the curves."""
    all_curves = []
    for name, (tag, phase) in IQM_FIGURES.items():
        curves, envs = compute_iqm_curves(groups, tag, options, normalization)
        if curves:
            sentences = [
                f"IQM of the {normalization.name} {phase} return on {len(envs)} {normalization.env_noun}s,",
                "where all runs have data.",
                *describe_processing(curves),
                describe_band(curves, describe_interval("IQM", options.method, len(envs))),
            ]
            plot_curves(writer, name, curves, options, "IQM normalized score (%)", " ".join(sentences))
            all_curves += curves
    return all_curves
