"""Read and ingest times of each file format, compared with a direct read by its library.

python -m benchmarks.formats
"""

import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import fastexcel
import polars as pl
from pyarrow import csv, orc, parquet

from benchmarks.shops import create_shop
from benchmarks.timing import time_call
from harness.projects import Project
from nightrec.deployments.terminal import print_table
from nightrec.tasks.readers.reader import read_chunks
from nightrec.tasks.readers.sources import Source

FLAT_MAPPING = {"rating": "rating", "event": "event"}
NESTED_MAPPING = {key: f"events.{key}" for key in ("item", "time", "rating", "event")}
WORKBOOK_ROWS = 300_000


def write_zip(rows, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("log.csv", rows.write_csv(datetime_format="%F %T"))


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return csv.read_csv(archive.open("log.csv"))


def write_avro(rows, path):
    rows.cast({pl.Int8: pl.Int32}).write_avro(path)  # Avro has no smaller integer.


def nest_events_by_user(rows):
    return rows.group_by("user").agg(events=pl.struct(pl.exclude("user")))


# For each format: the [logs] keys, a writer, and the baseline library call.
FORMATS = {
    "CSV": (
        FLAT_MAPPING,
        lambda rows, path: rows.write_csv(path, datetime_format="%F %T"),
        csv.read_csv,
    ),
    "Zip": (FLAT_MAPPING, write_zip, read_zip),
    "Workbook": (
        FLAT_MAPPING,
        lambda rows, path: rows.head(WORKBOOK_ROWS).write_excel(path),
        lambda path: fastexcel.read_excel(path.read_bytes()).load_sheet(0).to_arrow(),
    ),
    "Avro": (FLAT_MAPPING, write_avro, pl.read_avro),
    "ORC": (
        FLAT_MAPPING,
        lambda rows, path: orc.write_table(rows.to_arrow(), path),
        orc.read_table,
    ),
    "Feather": (FLAT_MAPPING, pl.DataFrame.write_ipc, pl.read_ipc),
    "JSON array": (
        FLAT_MAPPING,
        pl.DataFrame.write_json,
        lambda path: json.loads(path.read_text()),
    ),
    "JSON Lines with lists": (
        NESTED_MAPPING,
        lambda rows, path: nest_events_by_user(rows).write_ndjson(path),
        lambda path: list(map(json.loads, path.read_text().splitlines())),
    ),
    "Parquet with lists": (
        NESTED_MAPPING,
        lambda rows, path: nest_events_by_user(rows).write_parquet(path),
        parquet.read_table,
    ),
}


def measure_format(directory, events, name):
    """Return a result row with the read and ingest times of `events` in the format `name`."""
    logs, write_file, read_bare = FORMATS[name]
    project = Project(directory, logs=logs)
    path = directory / "logs/log.xlsx"  # nightrec detects the format from the content.
    write_file(events, path)

    def ingest_into_empty_store():
        shutil.rmtree(directory / "store", ignore_errors=True)
        project.ingest()

    def count_rows():
        config = project.config.logs
        chunks = read_chunks(
            Source(str(path), ""), path, config, config.get_source_columns(), key=config.item
        )
        return sum(parse_chunk().rows.height for parse_chunk in chunks)

    read_seconds, row_count = time_call(count_rows, 2)
    bare_seconds, _ = time_call(lambda: read_bare(path), 2)
    ingest_seconds, _ = time_call(ingest_into_empty_store, 2)
    return {
        "Format": name,
        "Rows": row_count,
        "Bare read": bare_seconds,
        "Our read": read_seconds,
        "Ratio": read_seconds / bare_seconds,
        "Whole ingest": ingest_seconds,
        "Its ratio": ingest_seconds / bare_seconds,
    }


def main():
    events = create_shop("1M").simulate_events()
    events = events.with_columns(pl.col("time").dt.replace_time_zone(None))
    with tempfile.TemporaryDirectory() as temp_directory:
        print_table(measure_format(Path(temp_directory) / name, events, name) for name in FORMATS)


if __name__ == "__main__":
    main()
