"""Tests that a memory-limited process rejects files that would exceed the memory limit."""

import gzip
import resource
from functools import partial

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.tasks.file_builders import NAMES, TYPED_ROWS, build_workbook, build_zip
from tests.tasks.logs import CLEAN_LOG, HEADER

# RLIMIT_DATA counts reserved address space. The imports take 0.25 GiB, and Arrow's allocator,
# mimalloc, reserves 1 GiB at its first allocation. Rejecting a Parquet file peaks near 2 GiB, of
# which half is resident. Each limit is well above that, and below what its files expand to.
MEMORY_LIMIT_BYTES = 4 << 30  # For files that expand to at least 6 GB.
CONTAINER_MEMORY_LIMIT_BYTES = 3 << 30  # The shared strings expand to 3.2 GB.


def assert_ingest_is_rejected(project, expected_message, limit_bytes=MEMORY_LIMIT_BYTES):
    set_limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
    result = project.configure(compute={"threads": 2}).run_cli("ingest", preexec_fn=set_limit)
    assert result.returncode == 3, result.stderr
    assert expected_message in result.stderr


@pytest.mark.parametrize(
    ("repeated_bytes", "expected_message"),
    [
        (b"x", "line of more than"),
        (b"u,a,2026-01-01," + b"x" * 999 + b"\n", "expands"),
        (b"\n", "mostly bad"),
        (b"x\n", "mostly bad"),
        (b"u,a,never,\n", "mostly bad"),
    ],
    ids=["one line", "valid rows", "empty lines", "short rows", "bad times"],
)
def test_gzip_file_that_expands_to_10_gb_is_rejected(project, repeated_bytes, expected_message):
    member = gzip.compress(repeated_bytes * (10_000_000 // len(repeated_bytes)))
    project.write("a.csv.gz", gzip.compress(b"user,item,time,note\n") + member * 1000)
    assert_ingest_is_rejected(project, expected_message)


@pytest.mark.parametrize("column_type", ["string", "dictionary", "list"])
def test_parquet_file_that_expands_to_6_gb_is_rejected(project, column_type):
    ids = pa.DictionaryArray.from_arrays([0] * 6000, ["x" * 1_000_000])
    if column_type == "list":
        ids = pa.ListArray.from_arrays([0, 6000], ids)
    parquet.write_table(
        pa.table({"user": ["u"] * len(ids), "item": ids, "time": [1_700_000_000] * len(ids)}),
        project.directory / "logs/a.parquet",
        compression="zstd",
        write_statistics=False,
        store_schema=column_type == "dictionary",
    )
    assert_ingest_is_rejected(project, "expands")


@pytest.mark.parametrize(
    ("build_content", "expected_message"),
    [
        (lambda: build_zip({"a.csv": HEADER + "u,a,2026-01-01\n" * 8_000_000}), "expands"),
        (lambda: build_zip({"a.zip": build_zip({"a.csv": CLEAN_LOG})}), "another archive"),
        (lambda: build_workbook(stray=(1_000_000, 16_000), Log=TYPED_ROWS), "stray cells"),
        (lambda: build_workbook(Log=[NAMES, *[["x" * 32_000] * 50] * 2000]), "expands"),
        (lambda: '[{"user": "u"}, ' + "[" * 100_000 + '{"a":' * 100_000, "not valid JSON"),
    ],
    ids=["zip bomb", "nested zip", "stray cell", "shared strings", "deep array"],
)
def test_container_that_exceeds_a_limit_is_rejected(project, build_content, expected_message):
    project.write("a", build_content())
    assert_ingest_is_rejected(project, expected_message, CONTAINER_MEMORY_LIMIT_BYTES)
