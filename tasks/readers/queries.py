"""SQL query sources, whose results are spooled to Parquet and then read as files."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, override

import pyarrow as pa
from pyarrow import parquet

from nightrec.schemas.columns import normalize_column_name
from nightrec.tasks.databases.sql import quote_identifier
from nightrec.tasks.event_store.ledger import TableHead, Watermark
from nightrec.tasks.readers import watermarks
from nightrec.tasks.readers.chunks import ColumnSelection, match_columns, normalize_column_names
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.readers.watermarks import CURSOR, HEAD_KEY, IDENTITY_KEY, SAMPLE_ROW_COUNT
from nightrec.tasks.store.temp_directories import TempDirectory

# Single rows are updated and deleted in any table, so not all of a watermark's rows need remain.
_MIN_UNCHANGED_SHARE = 0.25
# How many rows are searched for them, since late rows with an equal cursor can sort first.
_SEARCH_ROW_COUNT = 4096
_IDENTITY_LENGTH = 16


class QueryEngine(ABC):
    """A connection that executes SQL on one table.

    Attributes:
        relation: The SQL that follows FROM, which names the table `t`.
        identity: A value that changes when `relation` resolves to a different table.
    """

    relation: str
    identity: str

    @abstractmethod
    def execute_query(self, sql: str) -> pa.RecordBatchReader:
        """Execute `sql`, and return the result as a stream."""

    def format_value_expression(self, column: pa.Field) -> str:
        """Return SQL for `column`, in a type that the driver converts to Arrow correctly."""
        return quote_identifier(column.name)

    def format_cursor_expression(self, column: pa.Field) -> str:
        """Return SQL for the cursor `column`, in a type that preserves its order."""
        return quote_identifier(column.name)


@dataclass(frozen=True, kw_only=True)
class QuerySource(Source):
    """A table in a database or in Delta Lake. The local copy is a query result in Parquet.

    Attributes:
        connect: Opens the engine.
        cursor: The column whose value increases with each row, or "" to read all rows each time.
        names: The columns to select, or None for all.
        watermark: The cursor position at which the previous read ended.
        limit: The maximum number of rows of a read that is not incremental.
    """

    connect: Callable[[], contextlib.AbstractContextManager[QueryEngine]]
    cursor: str
    names: Sequence[str] | None = None
    watermark: Watermark | None = None
    limit: int | None = None

    @override
    def get_partition_values(self) -> dict[str, str]:
        return {}

    @override
    def restrict(
        self,
        names: Sequence[str] | None,
        watermark: Watermark | None = None,
        limit: int | None = None,
    ) -> Self:
        return replace(self, names=names, watermark=watermark, limit=limit)

    @override
    @contextlib.contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        with TempDirectory() as directory:
            result_path = Path(directory) / "result"
            with self.connect() as engine:
                self._spool_result(engine, result_path)
            yield result_path

    def _spool_result(self, engine: QueryEngine, result_path: Path) -> None:
        """Write to `result_path` the rows from a valid `self.watermark`, or otherwise all rows."""
        with engine.execute_query(f"SELECT * FROM {engine.relation} WHERE 1 = 0") as empty_result:
            schema = empty_result.schema
        fields = self._find_fields(schema, self.names) if self.names else list(schema)
        values = [
            f"{engine.format_value_expression(field)} AS {quote_identifier(field.name)}"
            for field in fields
        ]
        identity = ""
        if self.cursor:
            (cursor,) = self._find_fields(schema, [self.cursor])
            values.append(f"{engine.format_cursor_expression(cursor)} AS {CURSOR}")
            description = repr((engine.identity, engine.relation, values[-1], str(cursor.type)))
            identity = hashlib.sha256(description.encode()).hexdigest()[:_IDENTITY_LENGTH]
        select = f"SELECT {', '.join(values)} FROM {engine.relation}"
        if self.watermark and self.watermark.of == identity:
            column = f"t.{quote_identifier(cursor.name)}"
            if _try_incremental_read(engine, select, column, self.watermark, result_path):
                return
        if self.limit:
            select += f" LIMIT {self.limit}"
        _write_result(engine, select, result_path, {IDENTITY_KEY: identity})

    def _find_fields(self, schema: pa.Schema, names: Sequence[str]) -> list[pa.Field]:
        """Return the fields of `schema` for `names`, resolving a dotted name to its root."""
        column_names = normalize_column_names(schema.names)
        outer_names = [
            name if normalize_column_name(name) in column_names else name.partition(".")[0]
            for name in names
        ]
        indices = match_columns(self.name, schema.names, ColumnSelection(outer_names))
        return [schema.field(index) for index in sorted({*indices.values()})]


def _try_incremental_read(
    engine: QueryEngine, select: str, column: str, watermark: Watermark, result_path: Path
) -> bool:
    """Write the rows of `select` whose cursor `column` is at least `watermark`, or null.

    Returns:
        False if the table may have unread rows below `watermark`. Either the lowest-cursor rows
        include new rows, as after a sequence reset, or the rows at `watermark` have changed, as
        after a reload or a restore.
    """
    head = _validate_table_head(engine, select, column, watermark, result_path)
    if head is None:
        return False
    query = f"{select} WHERE {column} >= {watermark.literal} OR {column} IS NULL"
    metadata = {IDENTITY_KEY: watermark.of, HEAD_KEY: head.model_dump_json()}
    _write_result(engine, query, result_path, metadata)
    digests = set(watermarks.digest_first_rows(result_path, _SEARCH_ROW_COUNT))
    unchanged_count = sum(digest in digests for digest in watermark.row_digests)
    return bool(digests) and unchanged_count >= _MIN_UNCHANGED_SHARE * len(watermark.row_digests)


def _validate_table_head(
    engine: QueryEngine, select: str, column: str, watermark: Watermark, scratch_path: Path
) -> TableHead | None:
    """Return the table's head sample, or None if a sampled row is not recorded in `watermark`.

    Missing rows are accepted, so that a purge of old rows causes no full read.
    """
    condition = f"< {watermark.head.end_literal}" if watermark.head else "IS NOT NULL"
    row_count = SAMPLE_ROW_COUNT + 1
    query = f"{select} WHERE {column} {condition} ORDER BY {column} LIMIT {row_count}"
    _write_result(engine, query, scratch_path, {})
    if not watermark.head:
        return watermarks.sample_head(scratch_path)
    digests = watermarks.digest_first_rows(scratch_path, row_count)
    return watermark.head if set(digests) <= set(watermark.head.row_digests) else None


def _write_result(engine: QueryEngine, query: str, path: Path, metadata: dict[bytes, str]) -> None:
    options = {"compression": "none", "use_dictionary": False, "write_statistics": [CURSOR]}
    with (
        engine.execute_query(query) as batches,
        parquet.ParquetWriter(path, batches.schema, **options) as writer,
        ThreadPoolExecutor(1) as pool,  # It writes one batch while the next arrives.
    ):
        pending_write = pool.submit(writer.add_key_value_metadata, metadata)
        for batch in batches:
            pending_write.result()
            pending_write = pool.submit(writer.write_batch, batch)
        pending_write.result()
