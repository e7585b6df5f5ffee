"""Figures of final scores, on each env and across envs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, SymmetricalLogLocator

from dqn_tools.compare.final_scores import Scores
from dqn_tools.compare.intervals import Estimate, IntervalMethod, describe_interval, estimate_statistic
from dqn_tools.compare.normalization import HUMAN_NORMALIZATION, Normalization
from dqn_tools.compare.plots import (
    COLUMN_WIDTH,
    LINE_HEIGHT,
    PAGE_WIDTH,
    FigureWriter,
    Style,
    count_lines,
    draw_clipped_band,
    label_axes,
    wrap_text,
)
from dqn_tools.compare.seed_statistics import compute_performance_profile

ScoreTable = dict[str, dict[str, np.ndarray]]  # label -> env name -> one score per run; all labels have the same envs

MAX_BAND_THRESHOLDS = 100


def plot_final_scores(writer: FigureWriter, scores: Scores, method: IntervalMethod) -> None:
    figure, axes = writer.create_subplots(len(scores.by_env))
    for axis, (env, by_label) in zip(axes, scores.by_env.items(), strict=True):
        for label in by_label:
            x, values, style = scores.labels.index(label), scores.get_values(env, label), writer.styles[label]
            mean, low, high = estimate_statistic("mean", [values], method)
            draw_clipped_band(axis, [x - 0.3, x + 0.3], low, high, values, {"color": style["color"], "alpha": 0.22})
            axis.plot([x - 0.3, x + 0.3], [mean, mean], color=style["color"], solid_capstyle="butt")
            offsets = np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
            fill_color = "white" if label in scores.means_only else style["color"]
            axis.plot(x + offsets, values, linestyle="", markerfacecolor=fill_color, markeredgewidth=0.7, **style)
        axis.set(xticks=[], xlim=(-0.6, len(scores.labels) - 0.4))
        axis.margins(y=0.1)
        if np.ptp(axis.get_ylim()) >= 5000:
            axis.yaxis.set_major_formatter(EngFormatter(sep=""))
    writer.set_titles(axes, scores.by_env)
    label_axes(figure, "", scores.metric.capitalize())
    handles = writer.make_handles(scores.labels, linestyle="")
    handles |= writer.make_handles(scores.means_only, linestyle="", markerfacecolor="white")
    writer.add_legend(figure, handles)
    caption = f"{scores.metric.capitalize()}. Markers: runs. Line: their mean."
    caption += f" Box, clipped by the axes: {describe_interval('mean', method)}."
    if scores.means_only:
        caption += " Open markers: published means."
    writer.save(figure, "final_scores", caption)


def use_symlog_scale(axis: Axes) -> None:
    """Linear up to 10% and logarithmic beyond, since games differ by factors of a thousand."""
    axis.set_xscale("symlog", linthresh=10, linscale=0.6)
    axis.autoscale(axis="x")
    low, high = axis.get_xlim()
    subdivisions = [1, 3] if high < 1000 and low > -30 else [1]
    axis.xaxis.set_major_locator(SymmetricalLogLocator(linthresh=10, base=10, subs=subdivisions))
    axis.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}".replace("-", "\N{MINUS SIGN}"))
    axis.set_xticks([tick for tick in axis.get_xticks() if low <= tick <= high and not 0 < abs(tick) < 10])
    axis.minorticks_off()
    if len(axis.get_xticks()) < 3:  # the scores span too little for a logarithmic axis
        axis.set_xscale("linear")
        axis.autoscale(axis="x")


def plot_games(writer: FigureWriter, table: ScoreTable, scores: Scores, normalization: Normalization) -> None:
    """One row per env, sorted by the first algorithm's mean, and a last row for the medians."""
    first = next(iter(table.values()))
    games = sorted(first, key=lambda game: -first[game].mean())
    names = [wrap_text(game, 0.45 * writer.get_width(1)) for game in games]
    figure, (axis,) = writer.create_subplots(1, panel_height=0.5 + LINE_HEIGHT * len(games) * count_lines(names))
    y = [*range(len(games)), len(games) + 0.5]
    handles = {}
    for label, by_game in table.items():
        means = [by_game[game].mean() for game in games]
        style: Style = writer.styles[label] | {"linestyle": "", "markersize": 4, "markeredgewidth": 0.7}
        style |= {"fillstyle": "none"} if label in scores.means_only else {"zorder": 3}
        (handles[label],) = axis.plot([*means, np.median(means)], y, **style)
    axis.set_yticks(y, [*names, "Median"])
    axis.get_yticklabels()[-1].set_fontweight("bold")
    axis.set(ylim=(y[-1] + 0.7, -0.7), xlabel=normalization.format_axis_label())
    for level in 0, 100:
        axis.axvline(level, color="0.6", linewidth=0.6, zorder=1)
    if normalization is HUMAN_NORMALIZATION:
        use_symlog_scale(axis)
    writer.add_legend(figure, handles)
    writer.save(figure, "by_game", f"Mean over each {normalization.env_noun}'s seeds. {normalization.description}")


def draw_intervals(axis: Axes, estimates: Sequence[Estimate], colors: Sequence[str]) -> None:
    """One row per estimate, from the top."""
    for y, ((value, low, high), color) in enumerate(zip(estimates, colors, strict=True)):
        if not np.isnan(low):
            axis.fill_betweenx([y - 0.3, y + 0.3], low, high, color=color, alpha=0.6, linewidth=0)
        line_style: Style = {"color": color, "linewidth": 2} if np.isnan(low) else {"color": "black", "linewidth": 0.9}
        axis.plot([value, value], [y - 0.3, y + 0.3], solid_capstyle="butt", **line_style)
    axis.margins(x=0.12)
    axis.set(yticks=[], ylim=(len(estimates) - 0.5, -0.5))
    axis.spines["left"].set_visible(False)
    axis.grid(visible=False, axis="y")


def set_row_labels(writer: FigureWriter, axis: Axes, labels: Sequence[str], texts: Sequence[str]) -> None:
    """`texts` are the wrapped `labels`."""
    axis.set_yticks(range(len(texts)), texts, fontsize="medium")
    axis.tick_params(axis="y", length=0)
    writer.enable_math(axis.get_yticklabels(), labels)


def plot_aggregates(
    writer: FigureWriter, estimates: dict[str, dict[str, Estimate]], x_label: str, caption: str
) -> None:
    """`estimates` maps each statistic's name to its estimate by label."""
    labels = list(next(iter(estimates.values())))
    row_labels = [writer.wrap_label(label, 0.4 * writer.get_width(len(estimates))) for label in labels]
    height = 0.45 + len(labels) * (0.08 + LINE_HEIGHT * count_lines(row_labels))
    figure, axes = writer.create_subplots(len(estimates), height, columns=len(estimates))
    for axis, (name, by_label) in zip(axes, estimates.items(), strict=True):
        draw_intervals(axis, list(by_label.values()), [writer.styles[label]["color"] for label in labels])
        axis.set_title(name)
    set_row_labels(writer, axes[0], labels, row_labels)
    figure.supxlabel(x_label)
    writer.save(figure, "across_games", caption)


def plot_performance_profile(
    writer: FigureWriter, table: ScoreTable, scores: Scores, x_label: str, method: IntervalMethod
) -> None:
    figure, (axis,) = writer.create_subplots(1)
    all_scores = {label: np.unique(np.concatenate(list(by_env.values()))) for label, by_env in table.items()}
    limits = min(values[0] for values in all_scores.values()), max(values[-1] for values in all_scores.values())
    handles = {}
    for label, by_env in table.items():
        strata, thresholds = list(by_env.values()), np.unique([*limits, *all_scores[label]])
        style: Style = {"linestyle": "--" if label in scores.means_only else "-", "markevery": 0.25}
        style |= writer.styles[label]
        fractions = [1, *compute_performance_profile(thresholds, *strata)]
        (handles[label],) = axis.step([thresholds[0], *thresholds], fractions, where="post", **style)
        thresholds = np.unique(np.quantile(thresholds, np.linspace(0, 1, MAX_BAND_THRESHOLDS), method="nearest"))
        _, low, high = estimate_statistic("profile", strata, method, thresholds)
        if np.isfinite(low).all():
            axis.fill_between(thresholds, low, high, step="post", color=style["color"], alpha=0.16, linewidth=0)
    label_axes(figure, wrap_text(x_label, 0.8 * figure.get_figwidth()), "Fraction of runs above")
    axis.set_ylim(-0.03, 1.03)
    if x_label == HUMAN_NORMALIZATION.format_axis_label():
        use_symlog_scale(axis)
    writer.add_legend(figure, handles)
    envs = list(next(iter(table.values())))
    caption = "Fraction of runs above each score, on " + (f"{len(envs)} envs." if len(envs) > 1 else f"{envs[0]}.")
    interval = describe_interval("profile", method, len(envs))
    caption += f" Band: pointwise {interval}." if axis.collections else f" Too few seeds for a {interval}."
    if scores.means_only & table.keys():
        caption += " Dashed: published means, not runs."
    writer.save(figure, "performance_profile", caption)


def plot_improvements(writer: FigureWriter, estimates: dict[tuple[str, str], Estimate], caption: str) -> None:
    """X is named on the left of each row, and Y on the right."""
    x_labels, y_labels = zip(*estimates, strict=True)
    label_width = max(writer.measure_label_width(label, label) for label in x_labels + y_labels)
    if not writer.width and label_width > COLUMN_WIDTH / 2:
        writer = replace(writer, width=PAGE_WIDTH)
    x_texts = [writer.wrap_label(label, 0.3 * writer.get_width(1)) for label in x_labels]
    y_texts = [writer.wrap_label(label, 0.3 * writer.get_width(1)) for label in y_labels]
    height = 0.4 + len(estimates) * (0.08 + LINE_HEIGHT * count_lines(x_texts + y_texts))

    figure, (axis,) = writer.create_subplots(1, height)
    draw_intervals(axis, list(estimates.values()), [writer.styles[label]["color"] for label, _ in estimates])
    axis.axvline(0.5, color="0.6", linewidth=0.6, zorder=1)
    axis.set(xlim=(-0.03, 1.03), xticks=[0, 0.5, 1], xlabel="P(X > Y)")
    right_axis = axis.secondary_yaxis("right")
    right_axis.spines["right"].set_visible(False)
    set_row_labels(writer, axis, x_labels, x_texts)
    set_row_labels(writer, right_axis, y_labels, y_texts)  # type: ignore[arg-type]
    axis.set_title("X", loc="left", x=-0.05, horizontalalignment="right", fontweight="bold")
    axis.set_title("Y", loc="right", x=1.05, horizontalalignment="left", fontweight="bold")
    writer.save(figure, "improvement", caption)
