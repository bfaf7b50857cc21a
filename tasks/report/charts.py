"""The data and coordinates of the pages' charts, which the templates draw."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Bar(NamedTuple):
    """One bar of a bar chart.

    Attributes:
        label: The text before the bar.
        value: The bar's non-negative length.
        text: The text after the bar.
        is_highlighted: Whether the bar has the accent colour.
        error: The half-width of the error bar, in the unit of `value`.
    """

    label: str
    value: float
    text: str
    is_highlighted: bool = True
    error: float = 0


class Line(NamedTuple):
    """One series of a line chart.

    Attributes:
        name: The name in the legend.
        points: The (x, y) coordinates, in percent of the chart from its top left corner.
    """

    name: str
    points: list[tuple[float, float]]


class LineChart(NamedTuple):
    """A line chart whose y axis starts at zero.

    Attributes:
        lines: The series.
        y_max: The value at the top of the y axis.
        start_label: The label at the left end of the x axis.
        end_label: The label at the right end of the x axis.
        provisional_count: The number of trailing points of each line that may still change.
    """

    lines: list[Line]
    y_max: float
    start_label: str
    end_label: str
    provisional_count: int = 0


def build_line_chart(
    series: Mapping[str, Sequence[float | None]],
    start_label: object,
    end_label: object,
    x_values: Sequence[float] = (),
    provisional_count: int = 0,
) -> LineChart:
    """Scale the values in `series` to the coordinates of a `LineChart`.

    Args:
        series: The y values of each line, by name. A value of None has no point.
        start_label: The label at the left end of the x axis.
        end_label: The label at the right end of the x axis.
        x_values: The ascending x values of every series. By default they are evenly spaced.
        provisional_count: The number of trailing points of each line that may still change.
    """
    y_max = max((value for values in series.values() for value in values if value), default=1)
    lines = [
        Line(name, _scale_points(x_values or range(len(y_values)), y_values, y_max))
        for name, y_values in series.items()
    ]
    return LineChart(lines, y_max, str(start_label), str(end_label), provisional_count)


def _scale_points(
    x_values: Sequence[float], y_values: Sequence[float | None], y_max: float
) -> list[tuple[float, float]]:
    x_span = x_values[-1] - x_values[0]
    points = []
    for x, y in zip(x_values, y_values, strict=True):
        if y is not None:
            x_percent = round(100 * (x - x_values[0]) / x_span, 2) if x_span else 50
            points.append((x_percent, round(100 - 100 * y / y_max, 2)))
    return points
