"""Figures of curves over training."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from dqn_tools.compare.curves import Curve, CurveOptions
from dqn_tools.compare.plots import FigureWriter, Style, draw_clipped_band, label_axes

X_LABELS = {"steps": "Agent steps", "hours": "Training time (hours)"}
SECOND_TAG_STYLE: Style = {"linestyle": (0, (3, 1.5)), "markerfacecolor": "white"}
PUBLISHED_STYLE: Style = {"linestyle": ":", "linewidth": 1, "markerfacecolor": "white"}


def has_seed_lines(curve: Curve, options: CurveOptions) -> bool:
    """Seeds that have no range in common have no mean, so they are never hidden."""
    return len(curve.seeds) > 1 and (options.seed_lines or not len(curve.x))


def draw_seeds(axis: Axes, curve: Curve, style: Style) -> None:
    seed_style: Style = {"linewidth": 0.45, "alpha": 0.5 if len(curve.seeds) < 6 else 0.25}
    for _, points in curve.seeds:
        seed_style["marker"] = "." if len(points) == 1 else ""
        axis.plot(*points.T, **style | seed_style)


def draw_curve(axis: Axes, curve: Curve, style: Style) -> None:
    value, low, high = curve.estimate
    if curve.aligned_runs:
        band_style = {"color": style["color"], "alpha": 0.16}
        draw_clipped_band(axis, curve.x, low, high, curve.aligned_runs.values, band_style)
    marked = np.arange(len(value))[::-1]
    marked = marked if len(marked) <= 10 else marked[:: len(marked) // 5]
    axis.plot(curve.x, value, markevery=marked.tolist(), markeredgewidth=0.7, zorder=3, **style)


def plot_curves(
    writer: FigureWriter,
    name: str,
    curves: list[Curve],
    options: CurveOptions,
    y_label: str,
    caption: str,
    tag_names: Sequence[tuple[str, str]] = (),
) -> None:
    """Draw one panel per env. `tag_names` has (tag, legend entry) for a figure of two tags; the second is dashed."""
    envs = list(dict.fromkeys(curve.env for curve in curves))
    figure, axes = writer.create_subplots(len(envs))
    tag_styles = dict(zip([tag for tag, _ in tag_names], [{}, SECOND_TAG_STYLE], strict=False))
    for curve in curves:
        variant = PUBLISHED_STYLE if curve.statistic == "published" else tag_styles.get(curve.tag, {})
        axis = axes[envs.index(curve.env)]
        style = writer.styles[curve.label] | variant
        if has_seed_lines(curve, options):
            draw_seeds(axis, curve, style)
        draw_curve(axis, curve, style)

    for axis in axes:
        axis.margins(x=0.03)
        axis.set_xlim(left=0)
        if options.x_axis == "steps":
            axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        if max(np.abs(axis.get_ylim())) >= 10_000 and np.ptp(axis.get_ylim()) >= 1000:
            axis.yaxis.set_major_formatter(EngFormatter(sep=""))
    writer.set_titles(axes, envs)
    label_axes(figure, X_LABELS[options.x_axis], y_label)
    handles = writer.make_handles(curve.label for curve in curves)
    handles |= writer.make_handles((c.label for c in curves if c.statistic == "published"), **PUBLISHED_STYLE)
    handles |= {entry: Line2D([], [], color="0.3", **tag_styles[tag]) for tag, entry in tag_names}
    writer.add_legend(figure, handles)
    writer.save(figure, name, caption)
