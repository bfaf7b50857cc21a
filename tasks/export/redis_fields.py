"""Encoding of a release's tables as the fields and values of Redis hashes."""

from collections.abc import Iterable, Iterator

import polars as pl

from nightrec.schemas import columns
from nightrec.tasks.export.tables import (
    RECOMMENDATIONS,
    RELEASE_ID_COLUMN,
    SEGMENTS,
    USERS_WITHOUT_LIST,
    ExportTable,
)

EMPTY_LIST = "[]"
_ONLY_FIELD = "*"  # The field of the fallback list, which has no key column.
_OMITTED_COLUMNS = (columns.RANK, columns.SOURCE, columns.BECAUSE)
_FIELDS_PER_COMMAND = 500  # Bounds the time for which one HSET blocks readers.


def get_hash_name(table_name: str) -> str:
    """Return the name of the hash that stores the table `table_name`.

    A user without a list has an empty list among the recommendations, because a site serves the
    fallback for a missing field.
    """
    return RECOMMENDATIONS if table_name == USERS_WITHOUT_LIST else table_name


def encode_table(table: ExportTable, release: str) -> Iterator[pl.DataFrame]:
    """Yield the fields of `table` in frames with the columns `field` and `value`."""
    frames: Iterable[pl.DataFrame]
    if table.name == SEGMENTS:
        frames = map(_encode_segments, table.iterate_batches())
    elif table.name == USERS_WITHOUT_LIST:
        frames = (
            rows.select(field=columns.USER).with_columns(value=pl.lit(EMPTY_LIST))
            for rows in table.iterate_batches()
        )
    else:
        frames = _encode_lists(table, release)
    for frame in frames:
        yield from frame.iter_slices(_FIELDS_PER_COMMAND)


def _encode_segments(rows: pl.DataFrame) -> pl.DataFrame:
    """Map each combination of values, such as `user.Country=France&user.age=34`, to its segment."""
    assignments = [
        pl.lit(f"{name}=") + pl.nth(index).fill_null("")
        for index, name in enumerate(rows.columns)
        if name != columns.SEGMENT
    ]
    return rows.select(field=pl.concat_str(assignments, separator="&"), value=columns.SEGMENT)


def _encode_lists(table: ExportTable, release: str) -> Iterator[pl.DataFrame]:
    """Yield the keys of `table`, joined by a colon, and their JSON-encoded lists.

    The last key of each batch is deferred, because its list may continue in the next batch.
    """
    key_columns = table.key_columns
    field = pl.concat_str(key_columns, separator=":") if key_columns else pl.lit(_ONLY_FIELD)
    entry = pl.struct(
        pl.exclude(*key_columns, *_OMITTED_COLUMNS), pl.lit(release).alias(RELEASE_ID_COLUMN)
    ).struct.json_encode()
    json_list = pl.format("[{}]", pl.col("value").list.join(","))

    def group_entries(rows: pl.DataFrame) -> pl.DataFrame:
        lists = rows.group_by("field", maintain_order=True).agg("value")
        return lists.with_columns(value=json_list)

    deferred = pl.DataFrame(schema={"field": pl.String, "value": pl.String})
    for chunk in table.iterate_batches():
        rows = pl.concat([deferred, chunk.select(field=field, value=entry)])
        is_last = rows["field"] == rows["field"][-1]
        deferred = rows.filter(is_last)
        yield group_entries(rows.filter(~is_last))
    yield group_entries(deferred)
