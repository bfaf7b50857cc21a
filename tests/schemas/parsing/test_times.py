"""Tests of the parsing of timestamps, date orders and time zones."""

from datetime import UTC, datetime

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from nightrec.schemas.errors import ConfigError, DataError
from nightrec.schemas.parsing.times import parse_instants
from nightrec.tasks.readers import text
from tests.tasks.logs import HEADER, create_utc_time


@pytest.mark.parametrize(
    "cell",
    [
        "1773480600",
        "1773480600000",
        "1773480600000000",
        "1773480600000000000",
        "1773480600.0",
        "1.7734806E9",
        "2026-03-14T09:30:00Z",
        "2026-03-14T10:30:00+01:00",
        "2026-03-14 04:30:00.000 -0500",
        "2026-03-14 09:30",
        "20260314093000",
        "14/03/2026 09:30",
        "3/14/26 9:30 AM",
        "14.03.2026 09:30:00",
        "14-Mar-2026 09:30",
        "2026/03/14 09:30:00 UTC",
        '"March 14, 2026 9:30 am"',
        '"Sat, 14 Mar 2026 09:30:00 GMT"',
        " 2026-03-14 09:30:00 ",
    ],
)
def test_time_format_is_detected_in_uniform_and_mixed_files(project, cell):
    project.write("uniform.csv", f"{HEADER}u,a,{cell}\n")
    project.write("mixed.csv", f"{HEADER}u,b,2026-03-14 09:30:00\nu,c,{cell}\n")
    project.ingest()
    assert project.read_events()["time"].to_list() == [create_utc_time(2026, 3, 14, 9, 30)] * 3


@pytest.mark.parametrize(
    ("time_text", "expected"),
    [
        ("20120421 0930", create_utc_time(2012, 4, 21, 9, 30)),
        ("21.04.12", create_utc_time(2012, 4, 21)),
        ("14MAR99", create_utc_time(1999, 3, 14)),
        ("Sept. 3rd, 2026 at 12:05 a.m.", create_utc_time(2026, 9, 3, 0, 5)),
        ("2026-03-14 13:30 PM", create_utc_time(2026, 3, 14, 13, 30)),
        ("2026-03-14 09:30:00.1234567+01", create_utc_time(2026, 3, 14, 8, 30, 0, 123456)),
        *(
            (time_text, create_utc_time(2026, 3, 4, 9, 30))
            for time_text in (
                "2026-03-04 10:30:00 +0100 CET m=+0.012",
                "2026-03-04 09:30:00.000000 +0000 UTC",
                "Wed Mar  4 09:30:00 UTC 2026",
                "Wed Mar 04 01:30:00 PST 2026",
                "Wed Mar 04 09:30:00 +0000 2026",
                "Wed Mar  4 09:30:00 2026",
                "Wed Mar 04 2026 10:30:00 GMT+0100 (Central European Time)",
                "[04/Mar/2026:09:30:00 +0000]",
                "2026-03-04T10:30+01:00[Europe/Paris]",
                "04-MAR-26 09.30.00.000000 AM",
                "Mar 4, 2026 @ 09:30:00.000",
                "/Date(1772616600000)/",
                "46085.39583",
                "46085,39583",
                "20260304093000000",
                "202603040930",
            )
        ),
        ("2026030409", create_utc_time(2026, 3, 4, 9)),
        ("2026-03-04T09", create_utc_time(2026, 3, 4, 9)),
        ("2026-03-04 09:30 IST", None),
        ("2026-03-14 12:3", None),
        ("2026-03-14 12:30:5", None),
        ("14/03/2", None),
        ("14/03/202", None),
        ("03 04 2026", None),
        ("1/1/70", None),
        ("2026-03-14 09:30:00+91:00", None),
        ("\u0663/04/2026", None),
    ],
)
@pytest.mark.parametrize("preceding_rows", [[], ["2026-01-01 00:00:00"]], ids=["first", "second"])
def test_only_complete_timestamps_are_parsed_regardless_of_row_index(
    time_text, expected, preceding_rows
):
    assert parse_instants(pl.Series([*preceding_rows, time_text]), "UTC")[-1] == expected


@pytest.mark.parametrize("cell", ["03/04/2026", "Fri 03/04/2026", "03/04/26"])
def test_ambiguous_date_requires_a_time_format(project, cell):
    project.write("a.csv", f"{HEADER}u,a,{cell}\n")
    with pytest.raises(DataError, match="time_format"):
        project.ingest()
    project.configure(logs={"time_format": "%d/%m/%Y"}).ingest()
    assert project.read_events()["time"].to_list() == [create_utc_time(2026, 4, 3)]


def test_invalid_time_format_error_includes_the_config_key():
    with pytest.raises(ConfigError, match=r"'%H' is incomplete.*`logs\.time_format`"):
        parse_instants(pl.Series(["09"]), "UTC", "%H")


@pytest.fixture
def project_with_late_unambiguous_date(project, monkeypatch):
    """Return `project` after ingesting a multi-block file whose only unambiguous date is last."""
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 64)
    ambiguous_rows = "".join(f'u,"{index}\nx",03/04/2026\n' for index in range(40))
    project.write("a.csv", HEADER + ambiguous_rows + "malformed\nu,z,04/25/2026\n")
    project.ingest()
    return project


def test_date_in_a_later_block_determines_the_date_order(project_with_late_unambiguous_date):
    times = project_with_late_unambiguous_date.read_events()["time"].sort()
    assert times.to_list() == [create_utc_time(2026, 3, 4)] * 40 + [create_utc_time(2026, 4, 25)]


def test_date_order_inference_preserves_row_numbers(project_with_late_unambiguous_date):
    assert project_with_late_unambiguous_date.read_quarantine()["row"].to_list() == [42]


def test_nonexistent_and_ambiguous_local_times_are_resolved(project):
    project.write("a.csv", HEADER + "u,a,2026-03-29 01:30:00\nu,b,2026-10-25 01:30:00\n")
    project.configure(timezone="Europe/London").ingest()
    assert project.read_events()["time"].to_list() == [
        create_utc_time(2026, 3, 29, 1, 30),
        create_utc_time(2026, 10, 25, 0, 30),
    ]


def test_int96_timestamps_are_utc_in_any_configured_timezone(project):
    table = pa.table({"user": ["u"], "item": ["a"], "time": [datetime(2026, 1, 1, 12)]})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet.write_table(table, project.directory / "logs/a.parquet", **options)
    project.configure(timezone="Asia/Tokyo").ingest()
    assert project.read_events()["time"].to_list() == [create_utc_time(2026, 1, 1, 12)]


@pytest.mark.parametrize(
    ("cell", "sibling_cell", "expected"),
    [
        ("03/04/2026", "25/04/2026", create_utc_time(2026, 4, 3)),
        ("03/04/2026", "04/25/2026", create_utc_time(2026, 3, 4)),
        ("14/03/25", "15/03/25", create_utc_time(2025, 3, 14)),
    ],
)
def test_sibling_file_determines_the_date_order(project, cell, sibling_cell, expected):
    project.write("a.csv", f"{HEADER}u,a,{cell}\n")
    project.write("b.csv", f"{HEADER}u,b,{sibling_cell}\n")
    project.ingest()
    assert project.read_events()["time"][0] == expected


@pytest.mark.parametrize(
    ("cell", "sibling_cell"), [("25/03/14", "25/03/15"), ("03/04/2026", "05/04/2026")]
)
def test_dates_that_are_ambiguous_in_all_files_require_a_time_format(project, cell, sibling_cell):
    project.write("a.csv", f"{HEADER}u,a,{cell}\n")
    project.write("b.csv", f"{HEADER}u,b,{sibling_cell}\n")
    with pytest.raises(DataError, match="time_format"):
        project.ingest()


@pytest.mark.parametrize(
    "cells", ["14.03.2026,9:30", "20260314,09:30:00", "2026-03-14 00:00:00,9:30 AM"]
)
def test_date_and_time_of_day_columns_are_combined(project, cells):
    project.write("a.csv", f"user,item,time,clock\nu,a,{cells}\nu,b,2026-03-15,\n")
    project.configure(logs={"time_of_day": "clock"}).ingest()
    assert project.read_events()["time"].to_list() == [
        create_utc_time(2026, 3, 14, 9, 30),
        create_utc_time(2026, 3, 15),
    ]


@given(
    st.datetimes(datetime(1991, 1, 1), datetime(2030, 1, 1)),
    st.sampled_from(
        [
            "%c",
            "%a, %d %b %Y %X GMT",
            "%B %d, %Y %I:%M:%S %p",
            "%d/%b/%Y:%X +0000",
            "%Y%m%d%H%M%S",
            "%d.%m.%Y %X",
        ]
    ),
)
def test_strftime_output_round_trips(instant, time_format):
    expected = instant.replace(microsecond=0, tzinfo=UTC)
    assert parse_instants(pl.Series([instant.strftime(time_format)]), "UTC")[0] == expected


@given(st.lists(st.text("0123456789-/:. T+Zmarpe[]()", max_size=30) | st.none(), max_size=8))
def test_arbitrary_text_parses_to_null_or_a_year_from_1990_to_2100(texts):
    instants = parse_instants(pl.Series(texts, dtype=pl.String), "Europe/London")
    assert len(instants) == len(texts)
    assert instants.drop_nulls().dt.year().is_between(1990, 2100).all()


def test_dates_with_equal_day_and_month_parse_without_a_time_format(project):
    project.write("a.csv", f"{HEADER}u,a,11/11/2025 1:05:00 PM\n")
    project.ingest()
    assert project.read_events()["time"].to_list() == [create_utc_time(2025, 11, 11, 13, 5)]


def test_date_with_equal_day_and_month_does_not_determine_the_date_order(project):
    project.write("a.csv", f"{HEADER}u,a,11/11/2025\n")
    project.ingest()
    project.write("b.csv", f"{HEADER}u,b,11/12/2025\n")
    with pytest.raises(DataError, match=r"b\.csv.*logs\.time_format"):
        project.ingest()
