"""Figures of curves over training."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from dqn_tools.curves import Curve, XAxis
from dqn_tools.plots import FigureWriter, Style, label_axes

X_LABELS = {"steps": "Agent steps", "hours": "Training time (hours)"}
SECOND_TAG_STYLE: Style = {"linestyle": (0, (3, 1.5)), "markerfacecolor": "white"}
PUBLISHED_STYLE: Style = {"linestyle": ":", "linewidth": 1, "markerfacecolor": "white"}


def draw_curve(axis: Axes, curve: Curve, style: Style) -> None:
    value, low, high = curve.estimate
    if len(curve.seeds) > 1:
        seed_values = np.transpose([values for _, values in curve.seeds])
        has_one_point = np.isfinite(seed_values).sum(0).min() == 1
        seed_style: Style = {
            "marker": "." if has_one_point else "",
            "linewidth": 0.45,
            "alpha": 0.5 if len(curve.seeds) < 6 else 0.25,
        }
        axis.plot(curve.x, seed_values, **style | seed_style)
    if np.isfinite(low).any():
        axis.fill_between(curve.x, low, high, color=style["color"], alpha=0.16, linewidth=0)
    marked = np.flatnonzero(np.isfinite(value))[::-1]
    marked = marked if len(marked) <= 10 else marked[:: len(marked) // 5]
    axis.plot(curve.x, value, markevery=marked.tolist(), markeredgewidth=0.7, zorder=3, **style)


def plot_curves(
    writer: FigureWriter,
    name: str,
    curves: list[Curve],
    x_axis: XAxis,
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
        draw_curve(axes[envs.index(curve.env)], curve, writer.styles[curve.label] | variant)
    for axis in axes:
        axis.margins(x=0.03)
        axis.set_xlim(left=0)
        if x_axis == "steps":
            axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        if max(np.abs(axis.get_ylim())) >= 10_000 and np.ptp(axis.get_ylim()) >= 1000:
            axis.yaxis.set_major_formatter(EngFormatter(sep=""))
    writer.set_titles(axes, envs)
    label_axes(figure, X_LABELS[x_axis], y_label)
    handles = writer.make_handles(curve.label for curve in curves)
    handles |= writer.make_handles((c.label for c in curves if c.statistic == "published"), **PUBLISHED_STYLE)
    handles |= {entry: Line2D([], [], color="0.3", **tag_styles[tag]) for tag, entry in tag_names}
    writer.add_legend(figure, handles)
    writer.save(figure, name, caption)
