"""The entry point for reading a log, an item table or a user table, in any format."""

import contextlib
import csv
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa

from nightrec.schemas import DataError
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config import LogsConfig
from nightrec.schemas.errors import MissingColumnError, describe_without_message
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers.chunks import (
    Chunk,
    ColumnSelection,
    PendingChunk,
    explode_lists,
    is_plausible_header,
)
from nightrec.tasks.readers.containers import (
    ZIP_ERRORS,
    ContainerPart,
    Sheet,
    SkipCallback,
    iterate_parts,
)
from nightrec.tasks.readers.delimited import read_delimited
from nightrec.tasks.readers.json_files import detect_json_reader, extract_json_fields, read_json
from nightrec.tasks.readers.non_data_rows import drop_table_footer
from nightrec.tasks.readers.parquet_files import count_parquet_rows, read_parquet_file
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.readers.text import read_text_blocks


def read_chunks(
    source: Source,
    path: Path,
    options: SourceConfig,
    names: list[str],
    others: bool = False,
    key: str | None = None,
    on_skip: SkipCallback | None = None,
) -> Generator[PendingChunk]:
    """Yield the rows of `path` as pending chunks: callables that each parse and return a chunk.

    Args:
        source: Provides the name for errors, and the values of Hive partition columns.
        path: The file from `source.open_local_copy`.
        options: The config's settings for the file.
        names: The columns to read. A dotted name addresses a nested field.
        others: Whether to read all other columns too.
        key: The id column. If `key` is inside a list, each element becomes a row.
        on_skip: Called with the line count of each part that has no chunk. Lines skipped within a
            chunk are in `Chunk.skipped_count`.

    Raises:
        MissingColumnError: If the file lacks any of `names`.
        DataError: If the file is corrupt or exceeds a limit. A pending chunk can also raise
            DataError.
    """
    partition_values = source.get_partition_values()
    selection = ColumnSelection(list(dict.fromkeys(names)), list(partition_values), others)
    with translate_read_errors(source.name):
        parts = iterate_parts(source.name, path, options, on_skip)
        for part, pending_chunk in _read_parts(parts, selection, key, on_skip):
            yield partial(
                _parse_and_postprocess_chunk, part, pending_chunk, selection, partition_values, key
            )


def is_parquet(path: Path) -> bool:
    """Return whether the file at `path` starts with the Parquet signature."""
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


@contextlib.contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Translate I/O and parse errors to a DataError that cites `name` but no file content."""
    try:
        yield
    except (
        OSError,
        UnicodeError,
        pa.ArrowException,
        pl.exceptions.PolarsError,
        *ZIP_ERRORS,
    ) as error:
        cause = getattr(error, "strerror", None) or describe_without_message(error)
        raise DataError(
            f"Cannot read {name}: {cause}.",
            hint="If it is still being written, run again later; if it is damaged, export it "
            "again or remove it.",
        ) from None


def _read_parts(
    parts: Iterator[ContainerPart],
    selection: ColumnSelection,
    key: str | None,
    on_skip: SkipCallback | None,
) -> Iterator[tuple[ContainerPart, PendingChunk]]:
    """Yield the chunks of `parts`, skipping any part with none of the columns in `selection`.

    Raises:
        MissingColumnError: If every part is skipped, or a skipped part could continue another
            part's table.
    """
    skipped_parts: list[tuple[MissingColumnError, list[str]]] = []
    read_column_counts = set()
    for part in parts:
        header: list[str] = []
        has_chunks = False
        try:
            for pending_chunk in _read_part(part, selection, key, header.extend):
                has_chunks = True
                read_column_counts.add(len(header))
                yield part, pending_chunk
        except MissingColumnError as error:
            if not part.label:
                raise
            error.hint = t"{error.hint} To read only some of its files or sheets, set `part`."
            if not error.is_unrelated:
                raise
            skipped_parts.append((error, header))
        if on_skip and not has_chunks:
            on_skip(_count_lines(part))
    for missing_column_error, header in skipped_parts:
        could_be_events = len(header) in read_column_counts and not is_plausible_header(header)
        if could_be_events or not read_column_counts:
            raise missing_column_error


def _read_part(
    part: ContainerPart,
    selection: ColumnSelection,
    key: str | None,
    on_header: Callable[[list[str]], None],
) -> Iterator[PendingChunk]:
    name, path, options, _ = part
    if is_parquet(path):
        return read_parquet_file(name, path, selection)
    if read_records := detect_json_reader(name, path, options):
        return read_json(name, read_records(name, path, options), selection)
    blocks = read_text_blocks(name, path, options)
    chunks = read_delimited(name, blocks, options, selection, on_header)
    return chunks if isinstance(options, LogsConfig) else drop_table_footer(chunks, key)


def _count_lines(part: ContainerPart) -> int:
    """Count the lines of a text `part`, or the rows of a sheet or Parquet `part`."""
    if is_parquet(part.path):
        return count_parquet_rows(part.path)
    if isinstance(part, Sheet):
        with part.path.open(encoding="utf-8", newline="") as file:
            return sum(1 for _ in csv.reader(file))
    line_count = 0
    block = "\n"
    for block in read_text_blocks(part.name, part.path, part.options, complete_lines=False):
        line_count += block.count("\n")
    return line_count if block.endswith("\n") else line_count + 1


def _parse_and_postprocess_chunk(
    part: ContainerPart,
    pending_chunk: PendingChunk,
    selection: ColumnSelection,
    partition_values: dict[str, str],
    key: str | None,
) -> Chunk:
    """Parse `pending_chunk`, count skipped lines, explode lists and add `partition_values`."""
    with translate_read_errors(part.name):
        chunk = extract_json_fields(part.name, pending_chunk())
        rows = chunk.rows
        skipped_count = chunk.length - rows.height - chunk.rejected_rows.height
        if not isinstance(part, Sheet):
            skipped_count += chunk.continuation_count
        empty_list_count = 0
        if key and key in rows:
            rows, empty_list_count = explode_lists(rows, key)
    values = {normalize_column_name(column): value for column, value in partition_values.items()}
    partition_names = [column for column in selection.names if column not in rows.columns]
    rows = rows.with_columns(
        pl.lit(values[normalize_column_name(column)]).alias(column) for column in partition_names
    )
    return chunk._replace(rows=rows, empty_list_count=empty_list_count, skipped_count=skipped_count)
