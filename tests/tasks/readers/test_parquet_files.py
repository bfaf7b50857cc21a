"""Tests of the conversion of Parquet types that polars would misread."""

import uuid
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

USER_UUID = uuid.UUID("80000000-0000-0000-0000-000000000005")


@pytest.mark.parametrize(
    ("column", "column_name", "expected_id"),
    [
        (pa.array([USER_UUID.bytes], pa.uuid()), "u", str(USER_UUID)),
        (pa.array([USER_UUID.bytes], pa.binary(16)), "u", str(USER_UUID)),
        (pa.array([b"ann"]), "u", "ann"),
        (pa.array([b"\xff\x00"]), "u", "ff00"),
        (pa.array([Decimal("9" * 38)], pa.decimal256(76, 38)), "u", "9" * 38),
        (pa.array([Decimal("9" * 29)], pa.decimal128(38, 9)), "u", "9" * 29),
        (pa.array([[("id", "ann"), ("x", "y")]], pa.map_(pa.string(), pa.string())), "u.id", "ann"),
    ],
)
def test_column_type_is_converted_to_a_text_id(project, column, column_name, expected_id):
    table = pa.table(
        {
            "u": column,
            "item": ["a"],
            "time": [datetime(2026, 1, 1)],
            "unused_decimal": pa.array([1], pa.decimal256(60)),
            "unused_duration": pa.array([1], pa.duration("s")),
        }
    )
    parquet.write_table(table, project.directory / "logs/a.parquet")
    project.configure(logs={"user": column_name}, items={"path": "logs", "id": "item"}).ingest()
    assert project.read_events()["user_id"].to_list() == [expected_id]
