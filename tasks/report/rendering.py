"""Rendering the Jinja templates, and the track record section of the report and front page."""

from functools import cache
from typing import Any, NamedTuple

import jinja2

from nightrec.schemas import layout
from nightrec.schemas.manifest import TrackEntry
from nightrec.tasks.report import charts, summary

_MAX_TRACK_RECORD_ROWS = 14


class TrackRecordView(NamedTuple):
    """The track record as the templates show it.

    Attributes:
        chart: The NDCG of the served lists and of the fallback list, over time.
        rows: The table of the newest entries, newest first.
    """

    chart: charts.LineChart
    rows: list[dict[str, Any]]


def render_template(template_name: str, **values: Any) -> str:
    """Render the template `<template_name>.html.jinja`, with HTML escaping of all `values`."""
    return _get_environment().get_template(f"{template_name}.html.jinja").render(**values)


def build_track_record_view(entries: list[TrackEntry]) -> TrackRecordView | None:
    """Build the chart and table of the track record `entries`, or None if none is displayable.

    An entry with no start time is omitted, since its lists may never have been live.
    """
    start_times = [entry.since for entry in entries if entry.since]
    entries = [entry for entry in entries if entry.since]
    if not entries:
        return None
    chart = charts.build_line_chart(
        {
            "The served lists": [entry.ndcg for entry in entries],
            "The fallback list": [entry.fallback_ndcg for entry in entries],
        },
        start_label=start_times[0].date(),
        end_label=start_times[-1].date(),
        x_values=[start_time.timestamp() for start_time in start_times],
        provisional_count=sum(not entry.finished for entry in entries),
    )
    rows = [
        {
            "Release": entry.release,
            "Live from": f"{entry.since:%Y-%m-%d %H:%M} UTC",
            "Days": f"{entry.days:.3g}{'' if entry.finished else ', unfinished'}",
            "Users": entry.users,
            "NDCG": entry.ndcg,
            "Fallback's NDCG": entry.fallback_ndcg,
        }
        for entry in reversed(entries[-_MAX_TRACK_RECORD_ROWS:])
    ]
    return TrackRecordView(chart, rows)


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nightrec.tasks.report", "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["format_cell"] = summary.format_cell
    environment.globals["layout"] = layout
    return environment
