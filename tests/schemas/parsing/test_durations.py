"""Tests of duration parsing in event weights and in `logs.where`."""

import io
from datetime import datetime, time, timedelta

import polars as pl
import pyarrow as pa
import pytest
import xlsxwriter
from pyarrow import parquet

from nightrec.tasks.ingest.snapshots import read_table
from nightrec.tasks.readers.source_discovery import list_sources

SECONDS_BY_TEXT = {
    "00:10:30": 630,
    " 0:10:30.5 ": 630.5,
    "00:10:30,25": 630.25,
    "125:00:01": 450_001,
    "10:30.5": 630.5,
    "0 days 00:10:30": 630,
    "1 day, 2:00:00": 93_600,
    "3 days": 259_200,
    "1.02:00:00": 93_600,
    "+01 02:00:00.000000": 93_600,
    "PT10M30S": 630,
    "P1DT2H": 93_600,
    "P1W": 604_800,
    "1h10m30s": 4230,
    "10m 30s": 630,
    "10 min": 600,
    "630": 630,
    "": None,
}


def write_weights(project, weights):
    items = [f"{index:02}" for index in range(len(weights))]
    rows = pl.DataFrame({"user": "u", "item": items, "time": "2026-01-01", "watched": weights})
    project.write("a.csv", rows)
    return project.configure(logs={"weight": "watched"})


def test_text_durations_are_parsed_as_weights_in_seconds(project):
    write_weights(project, list(SECONDS_BY_TEXT)).ingest()
    assert project.read_events()["weight"].to_list() == list(SECONDS_BY_TEXT.values())


def test_ambiguous_malformed_and_negative_durations_are_quarantined(project):
    invalid = ["10:30", "5m", "P1M", "PT", "00:61:00", "-00:10:30", "-1 days +23:50:00"]
    accounting = write_weights(project, ["1", *invalid]).ingest()
    assert accounting.quarantined == len(invalid)


def test_where_compares_durations_as_seconds(project):
    write_weights(project, ["00:00:10", "00:10:30"]).configure(logs={"where": "watched > 30"})
    project.ingest()
    assert project.read_events()["weight"].to_list() == [630]


@pytest.mark.parametrize(
    "column",
    [
        *(
            pa.array([timedelta(seconds=630)], pa.duration(unit))
            for unit in ("s", "ms", "us", "ns")
        ),
        pa.array([time(0, 10, 30)], pa.time32("s")),
        pa.array([time(0, 10, 30)], pa.time64("us")),
    ],
    ids=lambda column: str(column.type),
)
def test_arrow_durations_of_any_unit_are_converted_to_seconds(project, column):
    table = pa.table({"user": ["u"], "item": ["a"], "time": [datetime(2026, 1, 1)], "w": column})
    parquet.write_table(table, project.directory / "logs/a.parquet")
    project.configure(logs={"weight": "w"}).ingest()
    assert project.read_events()["weight"].to_list() == [630]


def test_duration_attributes_are_stored_as_seconds(project):
    project.write("a.parquet", pl.DataFrame({"item": ["a"], "length": [timedelta(seconds=630)]}))
    table = project.configure(items={"path": "logs", "id": "item"}).config.items
    rows = read_table(table, list_sources(table))[0]
    assert rows["length"].to_list() == ["630"]


def test_workbook_durations_are_converted_to_seconds(project):
    expected = [630, 90_030, 70 * 86_400]
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["user", "item", "time", "watched"])
        duration_format = workbook.add_format({"num_format": "[h]:mm:ss"})
        for row_index, seconds in enumerate(expected, 1):
            sheet.write_row(row_index, 0, ["u", str(row_index), "2026-01-01"])
            sheet.write_number(row_index, 3, seconds / 86_400, duration_format)
    project.write("a.xlsx", buffer.getvalue())
    project.configure(logs={"weight": "watched"}).ingest()
    assert project.read_events()["weight"].to_list() == expected
