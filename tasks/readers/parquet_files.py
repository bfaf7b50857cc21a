"""Reading of Parquet input: nested fields by dotted path, with limits on decoded size."""

import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pyarrow as pa
from pyarrow import compute, parquet

from nightrec.schemas import DataError
from nightrec.tasks.readers import chunks
from nightrec.tasks.readers.chunks import ROW, Chunk, ColumnSelection, PendingChunk
from nightrec.tasks.readers.text import EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION_RATIO

# A chunk ends when it reaches either size.
_CHUNK_ROWS = 1 << 18
_CHUNK_BYTES = 32 << 20
# Above the ratio for text, since a column that repeats a long value compresses far better.
_MAX_DECODED_BYTES_PER_FILE_BYTE = 2000
# A file is rejected unread if the upper bound on one row's size is this multiple of its budget.
_MAX_ROW_BOUND_RATIO = 16
_UUID_BYTES = 16
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BINARY_TYPE_TESTS = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_binary_view,
    pa.types.is_fixed_size_binary,
)


class _LeafField(NamedTuple):
    path: tuple[str, ...]
    stored_name: str  # What to request from Parquet: the dotted path up to the first list or map.


def count_parquet_rows(path: Path) -> int:
    """Return the row count from the Parquet footer of `path`."""
    return int(parquet.read_metadata(path).num_rows)


def read_parquet_file(
    file_name: str, path: Path, selection: ColumnSelection
) -> Iterator[PendingChunk]:
    """Yield the `selection` of `path` in chunks, converting types that polars would misread.

    Raises:
        DataError: If a selected column is missing, or the decoded size exceeds the expansion limit.
    """
    file_bytes = path.stat().st_size
    budget_bytes = EXPANSION_ALLOWANCE_BYTES + _MAX_DECODED_BYTES_PER_FILE_BYTE * file_bytes
    with parquet.ParquetFile(path, page_checksum_verification=True) as file:
        leaves = list(_iterate_leaf_fields(file.schema_arrow, selection.names))
        leaf_names = [".".join(leaf.path) for leaf in leaves]
        indices, json_columns = chunks.match_columns_and_cells(file_name, leaf_names, selection)
        fields = {name: leaves[index] for name, index in indices.items()}
        stored_names = sorted({field.stored_name for field in fields.values()})
        max_row_bytes = _compute_max_row_bytes(file.metadata, stored_names)
        has_too_many_rows = file.metadata.num_rows > MAX_EXPANSION_RATIO * file_bytes + _CHUNK_ROWS
        if has_too_many_rows or max_row_bytes > _MAX_ROW_BOUND_RATIO * budget_bytes:
            raise _create_expansion_error(file_name)

        # Spark and Hive write INT96 times in UTC, and pyarrow reads them without a zone.
        int96_names = {column.path for column in file.schema if column.physical_type == "INT96"}
        utc_names = [name for name, field in fields.items() if field.stored_name in int96_names]
        build_chunk = partial(_build_chunk, fields, utc_names, json_columns)
        has_dictionaries = "dictionary<" in str(file.schema_arrow.types)
        # A batch of this length cannot exceed the budget by much, regardless of its content.
        batch_rows = min(max(budget_bytes // max_row_bytes, 1), _CHUNK_ROWS)
        batches = []
        buffered_rows = 0
        buffered_bytes = 0
        for batch in file.iter_batches(batch_rows, columns=stored_names):
            batches.append(batch)
            buffered_rows += batch.num_rows
            if has_dictionaries:  # Only decoding shows their size.
                buffered_bytes += _extract_fields(batch, fields).get_total_buffer_size()
            else:
                buffered_bytes += batch.get_total_buffer_size()
            if buffered_bytes > budget_bytes:
                raise _create_expansion_error(file_name)
            if buffered_rows >= _CHUNK_ROWS or buffered_bytes > _CHUNK_BYTES:
                yield partial(build_chunk, batches)
                budget_bytes -= buffered_bytes
                batches = []
                buffered_rows = 0
                buffered_bytes = 0
        if batches:
            yield partial(build_chunk, batches)


def _create_expansion_error(file_name: str) -> DataError:
    return DataError(
        f"{file_name} expands past the limit for a Parquet file of its size, and may be a "
        "decompression bomb.",
        hint="Remove it.",
    )


def _compute_max_row_bytes(metadata: parquet.FileMetaData, stored_names: list[str]) -> int:
    """Return an upper bound on one row's text and binary bytes, from the footer `metadata`.

    No value is longer than the uncompressed bytes of its column in its row group.
    """
    prefixes = tuple(f"{name}." for name in stored_names)
    max_row_bytes = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        row_count = max(group.num_rows, 1)
        row_bytes = 0
        for column in map(group.column, range(group.num_columns)):
            is_byte_array = column.physical_type.endswith("BYTE_ARRAY")
            if is_byte_array and f"{column.path_in_schema}.".startswith(prefixes):
                row_bytes += column.total_uncompressed_size * column.num_values // row_count
        max_row_bytes = max(max_row_bytes, row_bytes)
    return max_row_bytes


def _build_chunk(
    fields: dict[str, _LeafField],
    utc_names: list[str],
    json_columns: dict[str, str],
    batches: list[pa.RecordBatch],
) -> Chunk:
    table = _extract_fields(pa.concat_batches(batches), fields)
    table.validate(full=True)
    rows = pl.DataFrame(table).with_columns(
        pl.col(utc_names).dt.replace_time_zone("UTC"), pl.int_range(1, len(table) + 1).alias(ROW)
    )
    return Chunk(
        chunks.drop_blank_rows(rows),
        chunks.build_rejected_rows(),
        rows.height,
        json_columns=json_columns,
    )


def _iterate_leaf_fields(
    fields: Sequence[pa.Field], requested_names: Sequence[str], parent_path: tuple[str, ...] = ()
) -> Iterator[_LeafField]:
    """Yield the leaves of `fields`. The keys of a map are taken from `requested_names`."""
    for field in fields:
        path = (*parent_path, field.name)
        name = ".".join(path)
        dtype = field.type
        while isinstance(dtype, _LIST_TYPES) and not isinstance(dtype, pa.MapType):
            dtype = dtype.value_type
        if isinstance(dtype, pa.MapType):
            for requested_name in requested_names:
                if requested_name.startswith(f"{name}."):
                    yield _LeafField((*path, requested_name.removeprefix(f"{name}.")), name)
        elif isinstance(dtype, pa.StructType):
            is_in_list = dtype != field.type
            for leaf in _iterate_leaf_fields(list(dtype), requested_names, path):
                yield leaf._replace(stored_name=name) if is_in_list else leaf
        else:
            yield _LeafField(path, name)


def _extract_fields(batch: pa.RecordBatch, fields: dict[str, _LeafField]) -> pa.Table:
    return pa.table(
        {
            name: _extract_field(batch[field.path[0]], field.path[1:])
            for name, field in fields.items()
        }
    )


def _extract_field(array: pa.Array, path: Sequence[str]) -> pa.Array:
    """Extract the field at `path` from `array`, preserving list nesting."""
    if isinstance(array.type, pa.MapType):
        key = pa.scalar(path[0], array.type.key_type)
        return _extract_field(compute.map_lookup(array, key, "last"), path[1:])
    if isinstance(array.type, _LIST_TYPES):
        lists = array.cast(pa.large_list(array.type.value_field))
        return pa.LargeListArray.from_arrays(lists.offsets, _extract_field(lists.values, path))
    if path:
        return _extract_field(compute.struct_field(array, [path[0]]), path[1:])
    return _decode_array(array)


def _decode_array(array: pa.Array) -> pa.Array:
    """Unwrap extension and dictionary types, and convert decimal256 and binary values to text."""
    dtype = array.type
    if isinstance(dtype, pa.BaseExtensionType):
        return _decode_array(array.storage)
    if pa.types.is_dictionary(dtype):
        return _decode_array(array.dictionary_decode())
    if pa.types.is_decimal256(dtype):
        return compute.replace_substring_regex(array.cast(pa.string()), r"\.0+$|^(0)E-\d+$", r"\1")
    if any(test(dtype) for test in _BINARY_TYPE_TESTS):
        encoded = array.dictionary_encode()
        is_uuid = dtype == pa.binary(_UUID_BYTES)
        texts = [_format_bytes(value, is_uuid) for value in encoded.dictionary.to_pylist()]
        return pa.array(texts, pa.large_string()).take(encoded.indices)
    return array


def _format_bytes(value: bytes, is_uuid: bool) -> str:
    """Decode a printable `value` as text, since some writers store text as plain bytes."""
    text = value.decode(errors="surrogateescape")
    if text.isprintable():
        return text
    return str(uuid.UUID(bytes=value)) if is_uuid else value.hex()
