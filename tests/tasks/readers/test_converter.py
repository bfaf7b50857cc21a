"""Tests of reading Avro, ORC, Feather and Arrow stream files."""

import io
import tomllib
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest
from pyarrow import orc

from nightrec.schemas.errors import DataError
from nightrec.tasks.config_inference.proposal import propose_config
from nightrec.tasks.readers import text
from tests.tasks.file_builders import build_zip

START = datetime(2026, 1, 1)
ROWS = pl.DataFrame(
    [(f"u{index % 3}", 2**60 + index, START + timedelta(hours=index)) for index in range(12)],
    ["user", "item", "time"],
    orient="row",
)
EXPECTED_EVENTS = sorted(
    (user, str(item), time.replace(tzinfo=UTC)) for user, item, time in ROWS.rows()
)
WRITERS = {
    "Avro": lambda rows, file: rows.write_avro(file, compression="deflate"),
    "ORC": lambda rows, file: orc.write_table(
        rows.to_arrow(compat_level=pl.CompatLevel.oldest()), file, compression="zstd"
    ),
    "Feather": lambda rows, file: rows.write_ipc(file, compression="zstd"),
    "Arrow stream": lambda rows, file: rows.write_ipc_stream(file),
}


def serialize_rows(file_format, rows=ROWS):
    buffer = io.BytesIO()
    WRITERS[file_format](rows, buffer)
    return buffer.getvalue()


def serialize_feather(table, repeat_count=1):
    buffer = io.BytesIO()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(buffer, table.schema, options=options) as writer:
        for _ in range(repeat_count):
            writer.write_table(table)
    return buffer.getvalue()


@pytest.mark.parametrize("file_format", WRITERS)
def test_format_is_detected_by_content(project, file_format):
    project.write("events.csv", serialize_rows(file_format))
    project.ingest()
    assert project.read_events().rows() == EXPECTED_EVENTS


@pytest.mark.parametrize("file_format", ["Avro", "ORC", "Feather"])
def test_init_infers_the_column_mapping_of_a_converted_file(project, file_format):
    path = project.write("events", serialize_rows(file_format))
    proposal = propose_config(str(path), project.directory, "utf-8", None, None)
    logs = tomllib.loads(proposal.toml)["logs"]
    assert [logs[role] for role in ROWS.columns] == ROWS.columns


@pytest.mark.parametrize("file_format", WRITERS)
def test_truncated_file_is_rejected(project, file_format):
    project.write("events", serialize_rows(file_format)[:-40])
    with pytest.raises(DataError, match=f"as {file_format}: it is truncated or damaged"):
        project.ingest()


def test_archive_member_is_converted(project):
    project.write("a.zip", build_zip({"events.orc": serialize_rows("ORC")}))
    assert project.ingest().kept == ROWS.height


def test_text_that_starts_with_the_orc_signature_is_parsed_as_text(project):
    project.write("a.csv", "ORCID,item,time\nann,a,2026-01-01\n")
    assert project.configure(logs={"user": "ORCID"}).ingest().kept == 1


def test_unused_column_of_a_non_parquet_type_is_ignored(project):
    intervals = pa.array([(1, 2, 3)] * ROWS.height, pa.month_day_nano_interval())
    project.write("events", serialize_feather(ROWS.to_arrow().append_column("age", intervals)))
    assert project.ingest().kept == ROWS.height


def test_file_that_expands_past_the_limit_is_rejected(project, monkeypatch):
    monkeypatch.setattr(text, "EXPANSION_ALLOWANCE_BYTES", 0)
    project.write("events", serialize_feather(pa.table({"user": ["x" * 5_000_000]}), 10))
    with pytest.raises(DataError, match="expands more than"):
        project.ingest()


def test_file_exceeding_the_column_limit_is_rejected(project):
    project.write("events", serialize_feather(pa.table({str(index): [1] for index in range(5001)})))
    with pytest.raises(DataError, match="more than 5000 columns"):
        project.ingest()
