"""Tests of invariants across file formats: equal events, column matching and redacted errors."""

import bz2
import csv
import io
import json
import re

import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from harness.projects import Project
from nightrec.schemas.errors import ConfigError, DataError
from nightrec.schemas.hints import InitHintRenderer
from nightrec.schemas.parsing.ids import NULL_TOKENS
from tests.tasks.file_builders import (
    EVENTS,
    FIRST,
    NAMES,
    SECOND,
    TYPED_ROWS,
    build_workbook,
    build_zip,
)
from tests.tasks.logs import CLEAN_LOG, HEADER, create_utc_time

OBJECTS = [dict(zip(NAMES, row, strict=True)) for row in (FIRST, SECOND)]
CONTENT_BY_FORMAT = {
    "psql": " user | item | time | rating\n------+------+------+---\n"
    " ann  | 007  | 2026-03-14 09:30:00 | 4.5\n"
    " bo   | é    | 2026-03-02 17:05:00 |   3\n(2 rows)\n",
    "boxed": "+--+--+\n"
    + "".join(f"| {' | '.join(row)} |\n" for row in (NAMES, ["---"] * 4, FIRST, SECOND)),
    "aligned": "".join(
        "".join(f"{cell:>22}" for cell in row) + "\n" for row in (NAMES, FIRST, SECOND)
    ),
    "two headers": CLEAN_LOG.replace("\nbo", "\n\ufeffuser,item,time,rating\nbo"),
    "total": f"{CLEAN_LOG}\nGrand Total,,,7.5\nTotal: 2\n",
    "bzip2": bz2.compress(CLEAN_LOG.encode()),
    "JSON array": json.dumps(OBJECTS),
    "indented JSON": "\n".join(json.dumps(record, indent=2) for record in OBJECTS),
    "zip": build_zip(
        {
            "a/1.csv": CLEAN_LOG.rpartition("bo")[0],
            "2.json": json.dumps(OBJECTS[1]),
            "README.txt": "user",
            "__MACOSX/._1.csv": b"\xff",
        }
    ),
    "workbook": build_workbook(
        Notes=[["Ask", "Ann"]], Log=[["March"], [], *TYPED_ROWS, ["Total", None, None, 7.5]]
    ),
    "zipped workbook": build_zip({"log.xlsx": build_workbook(Log=TYPED_ROWS)}),
}
PERSONAL_DATA = "ann@example.org,4111111111111111"

IDS = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff"),
    min_size=1,
    max_size=6,
).filter(lambda text: text == text.strip() and text not in NULL_TOKENS)
LOG_ROWS = st.lists(
    st.tuples(IDS, IDS, st.integers(1_700_000_000, 1_700_200_000)),
    min_size=1,
    max_size=8,
    unique=True,
)
FORMATS = st.sampled_from([",", ";", "\t", "|", "json", "parquet"])
CODECS = st.sampled_from([None, "gzip", "zstd"])
RELATIVE_OFFSETS = st.floats(0, 0.999)
ORDER_LINES = st.lists(
    st.fixed_dictionaries({"sku": st.sampled_from("abc"), "n": st.integers(1, 9)}), max_size=3
)
HITS = st.lists(
    st.fixed_dictionaries({"at": st.integers(1_700_000_000, 1_700_000_050), "lines": ORDER_LINES}),
    max_size=3,
)


def serialize_records(records, file_format):
    if file_format == "parquet":
        buffer = io.BytesIO()
        parquet.write_table(pa.Table.from_pylist(records), buffer)
        return buffer.getvalue()
    if file_format == "json array":
        return json.dumps(records, indent=1).encode()
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def serialize_log(rows, file_format, codec):
    """Serialize `rows` of (user, item, time) in `file_format`: "json", "parquet" or a separator."""
    records = [{"who": {"id": user}, "item": item, "time": time} for user, item, time in rows]
    if file_format == "parquet":
        buffer = io.BytesIO()
        pl.DataFrame(records).write_parquet(buffer)
        return buffer.getvalue()
    if file_format == "json":
        data = serialize_records(records, "json")
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=file_format).writerows([("who.id", "item", "time"), *rows])
        data = text.getvalue().encode()
    return pa.compress(data, codec, asbytes=True) if codec else data


def read_event_set(project):
    return set(project.read_events().with_columns(pl.col("time").dt.epoch("s")).rows())


@pytest.mark.parametrize("file_format", CONTENT_BY_FORMAT)
def test_format_yields_the_same_events_as_plain_csv(project, file_format):
    project.write("a", CONTENT_BY_FORMAT[file_format])
    assert project.configure(logs={"rating": "rating"}).ingest().read == 2
    assert project.read_events().rows() == EVENTS


@given(LOG_ROWS, FORMATS, CODECS)
def test_rows_round_trip_through_every_format_and_codec(tmp_path_factory, rows, file_format, codec):
    project = Project(tmp_path_factory.mktemp("project"), logs={"user": "who.id"})
    project.write("a", serialize_log(rows, file_format, codec))
    project.ingest()
    assert read_event_set(project) == set(rows)


@given(st.lists(HITS, max_size=3), st.sampled_from(["json", "json array", "parquet"]))
def test_nested_lists_are_exploded_into_one_event_per_element(
    tmp_path_factory, visits, file_format
):
    visits = [[{"at": 1_700_000_000, "lines": [{"sku": "z", "n": 1}]}], *visits]
    records = [{"who": {"id": f"u{index}"}, "hits": hits} for index, hits in enumerate(visits)]
    logs = {
        "user": "who.id",
        "item": "hits.lines.sku",
        "time": "hits.at",
        "quantity": "hits.lines.n",
    }
    project = Project(tmp_path_factory.mktemp("project"), logs=logs)
    project.write("a", serialize_records(records, file_format))

    accounting = project.ingest()

    assert read_event_set(project) == {
        (f"u{index}", line["sku"], hit["at"], line["n"])
        for index, hits in enumerate(visits)
        for hit in hits
        for line in hit["lines"]
    }
    empty_visit_count = sum(not hits for hits in visits)
    empty_hit_count = sum(not hit["lines"] for hits in visits for hit in hits)
    assert accounting.filtered == empty_visit_count + empty_hit_count
    assert accounting.quarantined == 0


def test_columns_are_matched_by_name_in_each_file(project):
    project.write("1.csv", HEADER + "u,a,2026-01-01\n")
    project.write("2.csv", "extra,time,item,user\nx,2026-01-02,b,u\n")
    project.ingest()
    assert project.read_events().select("user_id", "item_id").rows() == [("u", "a"), ("u", "b")]


def test_integral_float_id_equals_its_text_in_another_format(project):
    project.write("1.csv", HEADER + "17850,a,2026-01-01\n")
    project.write(
        "2.parquet",
        pl.DataFrame({"user": [17850.0], "item": "b", "time": create_utc_time(2026, 1, 3)}),
    )
    project.write("3.jsonl", '{"user": 17850.0, "item": 9007199254740993, "time": "2026-01-04"}\n')
    project.ingest()
    expected = [("17850", item) for item in ("9007199254740993", "a", "b")]
    assert project.read_events().select("user_id", "item_id").rows() == expected


def ingest_float_user_id(project, user_id):
    rows = pl.DataFrame(
        {"user": [17850.0, user_id], "item": "a", "time": create_utc_time(2026, 1, 3)}
    )
    project.write("a.parquet", rows)
    return project.ingest()


def test_null_user_id_is_counted_as_anonymous(project):
    assert ingest_float_user_id(project, None).anonymous == 1


def test_inexact_float_user_id_is_quarantined(project):
    assert ingest_float_user_id(project, 2.0**60).quarantined == 1


def test_column_missing_from_all_files_of_the_first_ingest_raises_config_error(project):
    project.write("b.csv", "customer,item,time\nu,a,2026-01-01\n")
    with pytest.raises(ConfigError, match=r"no column `user`.*customer, item, time") as raised:
        project.ingest()
    assert "--separator" in raised.value.format_message(InitHintRenderer())
    assert not (project.directory / "store").exists()


def test_missing_column_error_is_isolated_to_the_affected_file(project):
    project.write("a.csv", CLEAN_LOG)
    project.write("b.csv", "customer,item,time\nu,a,2026-01-01\n")
    with pytest.raises(DataError, match=r"b\.csv has no column"):
        project.ingest()
    assert project.read_events().height == 2


def test_archive_member_with_some_of_the_columns_is_rejected_until_part_excludes_it(project):
    project.write("a.zip", build_zip({"items.csv": "item,title\na,Mug\n", "log.csv": CLEAN_LOG}))
    with pytest.raises(ConfigError, match=r"a.zip/items.csv has no column `user`.*`part`"):
        project.ingest()
    assert project.configure(logs={"part": "log*"}).ingest().kept == 2


@given(FORMATS, CODECS, RELATIVE_OFFSETS, st.binary(max_size=3), st.booleans())
def test_corrupt_or_truncated_file_never_drops_rows_silently(
    tmp_path_factory, file_format, codec, relative_offset, noise, is_truncated
):
    project = Project(tmp_path_factory.mktemp("project"), logs={"user": "who.id"})
    rows = [(f"u{index}", f"i{index}", 1_700_000_000 + index) for index in range(30)]
    data = serialize_log(rows, file_format, codec)
    offset = int(relative_offset * len(data))
    corrupt_data = data[:offset] + noise + (b"" if is_truncated else data[offset + len(noise) :])
    project.write("a", corrupt_data)
    try:
        accounting = project.ingest()
    except DataError, ConfigError:
        assert project.read_events().is_empty()
        return
    assert accounting.kept == project.read_events().height
    if not codec and file_format != "parquet":
        non_empty_lines = [line for line in corrupt_data.splitlines() if line.strip()]
        assert accounting.read >= len(non_empty_lines) - 1
    elif codec != "zstd":  # A zstd stream need not have a checksum.
        assert accounting.read >= len(rows)


@settings(max_examples=120)
@given(
    st.sampled_from([name for name in CONTENT_BY_FORMAT if "workbook" not in name]),
    RELATIVE_OFFSETS,
    st.binary(max_size=3) | st.text('\\",|[]{}: \n-', max_size=4).map(str.encode),
    st.integers(0, 9),
)
def test_stored_event_count_equals_kept_count_after_byte_mutation(
    tmp_path_factory, file_format, relative_offset, noise, deleted_byte_count
):
    content = CONTENT_BY_FORMAT[file_format]
    data = content if isinstance(content, bytes) else content.encode()
    offset = int(relative_offset * len(data))
    project = Project(tmp_path_factory.mktemp("project"))
    project.write("a", data[:offset] + noise + data[offset + deleted_byte_count :])
    try:
        kept_count = project.ingest().kept
    except ConfigError, DataError:
        kept_count = 0
    assert project.read_events().height == kept_count


@pytest.mark.parametrize(
    "content",
    [
        f"{PERSONAL_DATA},u,a,2026-01-01\n",
        f"mail,card,{HEADER}{PERSONAL_DATA},u,a,never\n{PERSONAL_DATA}\n",
        f'mail,card,{HEADER}"{PERSONAL_DATA},u,a,2026-01-01\n'
        + f"{PERSONAL_DATA},u,b,2026-01-01\n" * 3,
        f"mail,card,{HEADER}" + f"{PERSONAL_DATA},u,a,never\n" * 200_001,
        '{"ann@example.org": 1, "card": 4111111111111111}\n',
    ],
    ids=["no header", "bad rows", "unclosed quote", "mostly bad", "JSON keys"],
)
def test_error_message_omits_row_values(project, content):
    project.write("a.csv", content)
    with pytest.raises((DataError, ConfigError), match=r"a\.csv") as raised:
        project.ingest()
    assert not re.search("example.org|41111", str(raised.value))
