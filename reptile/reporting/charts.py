"""Charts, as SVG data URIs for a report."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reptile.errors import escape_control_characters
from reptile.reporting.rendering import encode_data_uri
from reptile.reporting.report_data import PredictionPlotData

_COLORS = ("#1b7a5a", "#b26a00", "#6a5acd")
_TICK_STEPS = (1, 2, 5, 10)
_MAX_MARKED_POINTS = 40
_MAX_MARKED_PREDICTIONS = 10
_MAX_X_LABEL_LENGTH = 50
_MAX_Y_LABEL_LENGTH = 26
_MIN_ACCURACY_RANGE = 0.05  # a narrower axis would magnify noise
_ACCURACY_MARGIN = 0.005  # below the lowest error bar
_COMPACT_SIZE = (4.4, 2.7)  # inches
_WIDE_SIZE = (9.6, 3.4)  # text has the page's own size when this fills a desktop page


class Chart(NamedTuple):
    """A chart's image for narrow containers and, for a main chart, for a desktop page's width."""

    compact_uri: str
    wide_uri: str | None


def draw_line_chart(
    x_values: Sequence[float],
    series: Mapping[str, Sequence[float]],
    *,
    x_label: str,
    y_label: str,
    is_main: bool = False,
) -> Chart:
    """Draw up to three lines on a y-axis that includes 0.

    Args:
        x_values: Integers, shared by the lines.
        series: Each line's y values, by its legend label. A single line has no legend.
        x_label: Label of the x-axis.
        y_label: Label of the y-axis.
        is_main: Whether to draw a wide version too.

    Returns:
        The chart.
    """

    def plot(axes: Axes) -> None:
        marker = "o" if len(x_values) < _MAX_MARKED_POINTS else ""
        for color, (name, y_values) in zip(_COLORS, series.items(), strict=False):
            axes.plot(x_values, y_values, color=color, label=name, marker=marker, markersize=3)
        if len(series) > 1:
            axes.legend(frameon=False, fontsize=9)
        axes.set_ylim(bottom=min(0, *map(min, series.values())))

    return _draw_chart(plot, x_label, y_label, is_main=is_main)


def draw_accuracy_chart(
    x_values: Sequence[float], accuracies: Sequence[float], ci95: Sequence[float], *, x_label: str
) -> Chart:
    """Draw accuracies with error bars, as a main chart.

    Args:
        x_values: Integers.
        accuracies: A fraction for each x value.
        ci95: The half-width of each accuracy's interval.
        x_label: Label of the x-axis.

    Returns:
        The chart.
    """
    means = np.array(accuracies)
    lower_bounds = (means - ci95).clip(min=0)
    upper_bounds = (means + ci95).clip(max=1)
    axis_top = min(1, upper_bounds.max() + _MIN_ACCURACY_RANGE / 4)
    axis_bottom = min(lower_bounds.min() - _ACCURACY_MARGIN, axis_top - _MIN_ACCURACY_RANGE)

    def plot(axes: Axes) -> None:
        axes.errorbar(
            x_values,
            means,
            [means - lower_bounds, upper_bounds - means],
            color=_COLORS[0],
            marker="o",
            markersize=4,
            capsize=3,
            clip_on=False,
        )
        axes.set_ylim(max(0, axis_bottom), axis_top)
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=_TICK_STEPS, min_n_ticks=3))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))

    return _draw_chart(plot, x_label, "Accuracy", is_main=True)


def draw_prediction_chart(data: PredictionPlotData, *, y_label: str) -> Chart:
    """Draw a regression episode: its support rows, query targets and prediction band.

    Args:
        data: The episode.
        y_label: The name of the target column.

    Returns:
        The chart.
    """

    def plot(axes: Axes) -> None:
        lower_bounds = data.predictions - data.half_widths
        upper_bounds = data.predictions + data.half_widths
        marker = "." if len(data.query_x) < _MAX_MARKED_PREDICTIONS else ""
        axes.fill_between(
            data.query_x, lower_bounds, upper_bounds, color=_COLORS[0], alpha=0.2, linewidth=0
        )
        axes.plot(data.query_x, data.predictions, color=_COLORS[0], marker=marker)
        axes.plot(data.query_x, data.query_targets, ".", color="#777", markersize=4)
        axes.plot(data.support_x, data.support_targets, "o", color=_COLORS[1])
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))

    return _draw_chart(plot, data.x_label, y_label, is_main=False)


def _draw_chart(
    plot: Callable[[Axes], None], x_label: str, y_label: str, *, is_main: bool
) -> Chart:
    compact_uri = _render_svg(plot, x_label, y_label, _COMPACT_SIZE)
    wide_uri = _render_svg(plot, x_label, y_label, _WIDE_SIZE) if is_main else None
    return Chart(compact_uri, wide_uri)


def _render_svg(
    plot: Callable[[Axes], None], x_label: str, y_label: str, size: tuple[float, float]
) -> str:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    axes.set_xlabel(escape_control_characters(x_label)[:_MAX_X_LABEL_LENGTH], parse_math=False)
    axes.set_ylabel(escape_control_characters(y_label)[:_MAX_Y_LABEL_LENGTH], parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=_TICK_STEPS))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e6e6e6")
    plot(axes)
    buffer = io.BytesIO()
    # The browser draws the text, in any script, so Matplotlib's missing glyphs do not matter.
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings(action="ignore"):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return encode_data_uri("image/svg+xml", buffer.getvalue())
