"""The style and layout that all figures share. Sizes are in inches, at print size."""

import math
import re
import textwrap
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import FillBetweenPolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from dqn_tools.compare.label_math import MATH_PATTERN, split_math
from dqn_tools.console import print_warning

Style = dict[str, Any]  # Line2D properties

COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's, less yellow
MARKERS = "os^DvPX<>*"  # with COLORS, 70 distinct pairs
COLUMN_WIDTH, PAGE_WIDTH, MIN_PANEL_WIDTH = 3.3, 6.75, 1.3
FONT_SIZE, LINE_HEIGHT = 8, 0.135
TICK_STEPS = [1, 2, 2.5, 5, 10]
SUFFIXES = ".png", ".pdf"
matplotlib.rcParams.update(
    {
        "axes.axisbelow": True,
        "axes.grid": True,
        "axes.labelpad": 2.5,
        "axes.linewidth": 0.6,
        "axes.prop_cycle": matplotlib.cycler(color=COLORS),  # type: ignore[attr-defined]
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlepad": 3,
        "axes.titlesize": FONT_SIZE,
        "axes.titley": 1.0,  # a fixed position saves measuring the surrounding artists
        "figure.dpi": 200,
        "figure.labelsize": FONT_SIZE,
        "font.size": FONT_SIZE,
        "grid.color": "0.92",
        "grid.linewidth": 0.5,
        "legend.borderaxespad": 0.3,
        "legend.borderpad": 0.1,
        "legend.columnspacing": 1.2,
        "legend.frameon": False,
        "legend.handletextpad": 0.5,
        "legend.labelspacing": 0.3,
        "lines.linewidth": 1.3,
        "lines.markersize": 3.2,
        "pdf.fonttype": 42,  # embedded TrueType; publishers reject Type 3
        "text.parse_math": False,  # labels come from users
        "xtick.labelsize": FONT_SIZE - 1,
        "ytick.labelsize": FONT_SIZE - 1,
    }
)
matplotlib.rc("xtick.major", size=2.5, pad=2.5, width=0.6)
matplotlib.rc("ytick.major", size=2.5, pad=2.5, width=0.6)


def assign_styles(labels: Iterable[str]) -> dict[str, Style]:
    """Each label gets a marker as well as a color, so that figures also work in grayscale."""
    styles = ({"color": color, "marker": marker} for color, marker in zip(cycle(COLORS), cycle(MARKERS)))
    return dict(zip(labels, styles, strict=False))


def measure_text_width(text: str, parse_math: bool = False) -> float:
    font = FontProperties(size=FONT_SIZE)
    widths = []
    for line in text.split("\n"):
        has_math = parse_math and len(split_math(line)) > 1
        widths.append(text_to_path.get_text_width_height_descent(line, font, has_math)[0])
    return max(widths) / 72


def wrap_text(text: str, width: float) -> str:
    wrapped, character_count = text, len(text)
    while character_count > 1 and (excess := measure_text_width(wrapped) / width) > 1:
        character_count = max(int(character_count / min(excess, 1.1)), 1)
        wrapped = textwrap.fill(text, character_count)
    return wrapped


def wrap_math_text(text: str, width: float) -> str:
    """Break lines only at the spaces outside math."""
    lines: list[str] = []
    for word in re.findall(rf"(?:{MATH_PATTERN}|\S)+", text):
        if lines and measure_text_width(f"{lines[-1]} {word}", parse_math=True) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return "\n".join(lines)


def count_lines(texts: Iterable[str]) -> int:
    """Of the text that has the most."""
    return max(text.count("\n") + 1 for text in texts)


def label_axes(figure: Figure, x_label: str, y_label: str) -> None:
    """Several panels share one label for each axis."""
    y_label = wrap_text(y_label, 0.8 * figure.get_figheight())
    if len(figure.axes) == 1:
        figure.axes[0].set(xlabel=x_label, ylabel=y_label)
        return
    if x_label:
        figure.supxlabel(x_label)
    figure.supylabel(y_label, multialignment="center")


def draw_clipped_band(axis: Axes, x: Any, low: Any, high: Any, run_values: np.ndarray, style: Style) -> None:
    """The band extends the y axis only within the range of `run_values`. The axes clip the rest."""
    if not np.isfinite(low).any():
        return
    x, low, high = np.broadcast_arrays(x, low, high)
    axis.add_collection(FillBetweenPolyCollection("x", x, low, high, linewidth=0, **style), autolim=False)
    y_limits = np.clip([low.min(), high.max()], run_values.min(), run_values.max())
    axis.update_datalim([(x[0], y) for y in y_limits])


def apply_layout(figure: Figure, name: str) -> None:
    """The layout is slow, so it is computed once for both formats."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        ConstrainedLayoutEngine().execute(figure)
    if any("collapsed" in str(warning.message) for warning in caught):
        print_warning(f"The labels of {name} overlap: increase --width or --height, or shorten them with --rename")
    figure.set_layout_engine(None)
    panels = Bbox.union([axis.get_position() for axis in figure.axes])
    for text in figure.texts:  # center the shared axis labels on the panels, without the legend and the row labels
        if text.get_rotation():
            text.set_y((panels.y0 + panels.y1) / 2)
        else:
            text.set_x((panels.x0 + panels.x1) / 2)


def save_figure(figure: Figure, path: Path) -> None:
    apply_layout(figure, path.name)
    figure.savefig(f"{path}.png")
    figure.savefig(f"{path}.pdf", metadata={"CreationDate": None})


@dataclass
class FigureWriter:
    output_directory: Path
    width: float | None = None  # None: COLUMN_WIDTH for one panel, PAGE_WIDTH for more
    height: float | None = None  # None: depends on the content
    styles: dict[str, Style] = field(default_factory=dict)  # by label
    math_labels: Collection[str] = ()  # any other label is plain text
    captions: dict[str, str] = field(default_factory=dict)  # of the saved figures, by name

    def get_width(self, panel_count: int) -> float:
        return self.width or (COLUMN_WIDTH if panel_count == 1 else PAGE_WIDTH)

    def create_subplots(
        self, count: int, panel_height: float | None = None, columns: int | None = None
    ) -> tuple[Figure, list[Axes]]:
        width = self.get_width(count)
        if not columns:
            max_columns = max(int(width / MIN_PANEL_WIDTH), 1)
            preferred_columns = count if count <= 4 else math.ceil(math.sqrt(1.5 * count))
            columns = math.ceil(count / math.ceil(count / min(preferred_columns, max_columns)))
        rows = math.ceil(count / columns)
        panel_height = panel_height or min(0.35 + 0.52 * width / columns, 3)
        figure = Figure(figsize=(width, self.height or panel_height * rows + 0.3), layout="constrained")
        FigureCanvasAgg(figure)
        axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        for axis in axes:
            axis.xaxis.set_major_locator(MaxNLocator(3 if width / columns < 2 else 5, steps=TICK_STEPS))
            axis.yaxis.set_major_locator(MaxNLocator(4 if panel_height < 1.5 else 5, steps=TICK_STEPS))
        return figure, axes

    def set_titles(self, axes: list[Axes], titles: Iterable[str]) -> None:
        for axis, title in zip(axes, titles, strict=True):
            columns = axis.get_gridspec().ncols  # type: ignore[union-attr]
            axis.set_title(wrap_text(title, self.get_width(len(axes)) / columns - 0.2))

    def measure_label_width(self, label: str, text: str) -> float:
        """`text` is `label`, which may have been wrapped."""
        return measure_text_width(text, parse_math=label in self.math_labels)

    def wrap_label(self, label: str, width: float) -> str:
        return wrap_math_text(label, width) if label in self.math_labels else wrap_text(label, width)

    def enable_math(self, texts: Iterable[Text], labels: Iterable[str]) -> None:
        for text, label in zip(texts, labels, strict=True):
            text.set_parse_math(label in self.math_labels)

    def make_handles(self, labels: Iterable[str], **properties: Any) -> dict[str, Artist]:
        """Legend entries for `labels`, in display order."""
        labels = set(labels)
        return {label: Line2D([], [], **style | properties) for label, style in self.styles.items() if label in labels}

    def add_legend(self, figure: Figure, handles: Mapping[str, Artist]) -> None:
        """Above the panels, in as many columns as fit. The figure grows unless `height` is set."""
        width, handle_width = figure.get_figwidth(), 0.42
        labels = list(handles)
        texts = {label: self.wrap_label(label, width - handle_width) for label in labels}
        widths = [self.measure_label_width(label, texts[label]) + handle_width for label in labels]
        for rows in range(1, len(labels) + 1):
            columns = math.ceil(len(labels) / rows)
            if sum(max(widths[column::columns]) for column in range(columns)) <= width:
                break

        ordered = [label for column in range(columns) for label in labels[column::columns]]  # row-major
        artists = [handles[label] for label in ordered]
        legend = figure.legend(artists, [texts[label] for label in ordered], loc="outside upper center", ncols=columns)
        self.enable_math(legend.get_texts(), ordered)
        if not self.height:
            figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)

    def save(self, figure: Figure, name: str, caption: str = "") -> None:
        self.captions[name] = caption
        save_figure(figure, self.output_directory / name)
