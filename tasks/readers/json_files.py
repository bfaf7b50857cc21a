"""JSON input: JSON Lines, arrays, concatenated documents, and JSON text in another format's cells.

A nested field is addressed by its dotted path, which may pass through lists. Every value is read
as text, and a number keeps its digits, so that a long id stays exact.
"""

import contextlib
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from nightrec.schemas import DataError
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.parsing.ids import NULL_TOKENS
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers import chunks, text
from nightrec.tasks.readers.chunks import MAX_COLUMNS, ROW, Chunk, ColumnSelection, PendingChunk

_NOT_AN_OBJECT_REASON = "not a JSON object"
_MAX_NESTING_DEPTH = 16
_MAX_ENCODING_DEPTH = 2  # A cell may contain a JSON string whose content is JSON.
_DETECTION_CHARACTERS = 4096
# Field names are looked for in this many objects of a batch first, and then in all if necessary.
_PATH_SAMPLE_SIZE = 200
_NULL_TEXTS = frozenset(NULL_TOKENS)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_COMMENT_PATTERN = r"(?:#|//|```)[^\n]*"  # A comment, or a Markdown code fence.
_LEADING_COMMENTS = re.compile(rf"(?:\s*{_COMMENT_PATTERN})*\s*")
_ELEMENT_DELIMITER = re.compile(rf"[\s,\[\]]*(?:{_COMMENT_PATTERN}[\s,\[\]]*)*")
_JSON_LINES_START = re.compile(r'\s*\{[^\n]*" *:')
_INDENTED_OBJECT_START = re.compile(r"\s*\{[^\n]*[\[{] *\n")
_DOCUMENT_START = re.compile(r'\s*(\[\s*(\]\s*$|\{)|\{\s*")')


class RecordBatch(NamedTuple):
    """Consecutive lines or array elements of a JSON file, numbered from 1.

    Attributes:
        objects: The records that are JSON objects.
        row_numbers: The number of each of `objects`.
        invalid_row_numbers: The numbers of records other than objects, nulls, blanks and comments.
        length: The total number of records.
    """

    objects: list[dict[str, Any]]
    row_numbers: list[int]
    invalid_row_numbers: list[int]
    length: int


# Called with a file's name, its local path and its options.
RecordReader = Callable[[str, Path, SourceConfig], Iterator[RecordBatch]]
FieldPath = tuple[str, ...]


@lru_cache(1024)
def _strip_zero_fraction(number: str) -> str:
    """Strip an all-zero fractional part from `number`, so that `17850.0` becomes `17850`."""
    return re.sub(r"\.0+$", "", number) if number.endswith("0") else number


_DECODER = json.JSONDecoder(parse_int=str, parse_float=_strip_zero_fraction, parse_constant=str)


def detect_json_reader(file_name: str, path: Path, options: SourceConfig) -> RecordReader | None:
    """Return the reader for the JSON layout of `path`, or None if the file is not JSON."""
    blocks = text.read_text_blocks(
        file_name, path, options, complete_lines=False, block_characters=_DETECTION_CHARACTERS
    )
    prefix = _LEADING_COMMENTS.sub("", next(blocks, ""), count=1)
    if _JSON_LINES_START.match(prefix) and not _INDENTED_OBJECT_START.match(prefix):
        return _read_lines
    return _read_document if _DOCUMENT_START.match(prefix) else None


def read_json(
    file_name: str, batches: Iterable[RecordBatch], selection: ColumnSelection
) -> Iterator[PendingChunk]:
    """Yield a chunk for each of `batches`, with null for omitted fields of `selection`.

    Raises:
        MissingColumnError: If the first batch has none of the selected fields.
        DataError: If the first batch has no object, or all fields are selected and their count
            exceeds MAX_COLUMNS.
    """
    paths: dict[str, FieldPath] = {}
    for batch in batches:
        if not batch.objects and not paths:
            raise DataError(
                f"{file_name} holds no JSON object.", hint="Export it with one for each event."
            )
        _update_paths(paths, batch.objects, selection)
        # The chunk is built at once: that holds the GIL, so threads would gain nothing.
        yield partial(Chunk, *_build_chunk(file_name, batch, paths, selection))


def extract_json_fields(file_name: str, chunk: Chunk) -> Chunk:
    """Replace each column in `chunk.json_columns` by the JSON field at the column's dotted path.

    A row whose cell is neither empty nor a JSON object or array is moved to the rejected rows.
    """
    names_by_column = defaultdict(list)
    for name, column in chunk.json_columns.items():
        names_by_column[column].append(name)
    for column, names in names_by_column.items():
        chunk = _extract_cell_fields(file_name, chunk, column, names)
    return chunk


def decode_container(cell: object) -> dict[str, Any] | list[Any] | None:
    """Decode the JSON object or array in `cell`, even if encoded twice, or else return None."""
    value = cell
    try:
        for _ in range(_MAX_ENCODING_DEPTH):
            if isinstance(value, str):
                value = _DECODER.decode(value)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict | list) else None


def _read_lines(file_name: str, path: Path, options: SourceConfig) -> Iterator[RecordBatch]:
    for block in text.read_text_blocks(file_name, path, options.model_copy(update={"quote": ""})):
        yield _build_batch(file_name, map(_decode_line, block.removesuffix("\n").split("\n")))


def _decode_line(line: str) -> Any:
    """Return the JSON value of `line`, None if blank or a comment, or `line` if invalid."""
    try:
        return _DECODER.decode(line)
    except ValueError, RecursionError:
        return _LEADING_COMMENTS.sub("", line, count=1) or None


def _read_document(file_name: str, path: Path, options: SourceConfig) -> Iterator[RecordBatch]:
    """Yield record batches from the JSON document at `path`, streaming in bounded memory."""
    buffer = ""
    element_count = 0
    array_depth = 0
    blocks = text.read_text_blocks(file_name, path, options, complete_lines=False)
    for block in itertools.chain(blocks, [""]):  # The empty block marks the end of the file.
        elements, buffer, depth_change = _decode_elements(buffer + block)
        element_count += len(elements)
        array_depth += depth_change
        is_truncated = not block and (buffer or array_depth)
        if is_truncated or len(buffer) > text.BLOCK_CHARACTERS:
            raise DataError(
                f"{file_name} is not valid JSON after its element {element_count:,}, or the next "
                f"element is over {text.BLOCK_CHARACTERS >> 20} MB.",
                hint="If it is still being written, run again later; otherwise export it as an "
                "array of events, or with one event per line.",
            )
        if elements:
            yield _build_batch(file_name, elements)


def _decode_elements(buffer: str) -> tuple[list[Any], str, int]:
    """Decode the complete elements at the start of `buffer`.

    Returns:
        The elements, the remaining text, and the net change in array nesting depth.
    """
    elements: list[Any] = []
    offset = 0
    depth_change = 0
    while True:
        if buffer.startswith(
            ",{", offset
        ):  # The most common delimiter needs no regular expression.
            offset += 1
        else:
            delimiter: Any = _ELEMENT_DELIMITER.match(buffer, offset)  # It always matches.
            offset = delimiter.end()
            depth_change += delimiter[0].count("[") - delimiter[0].count("]")
        try:
            element, offset = _DECODER.raw_decode(buffer, offset)
        except ValueError, RecursionError:
            return elements, buffer[offset:], depth_change
        elements.append(element)


def _build_batch(file_name: str, values: Iterable[Any]) -> RecordBatch:
    objects = []
    row_numbers = []
    invalid_row_numbers = []
    row_number = 0
    for row_number, value in enumerate(values, 1):
        if type(value) is dict:
            objects.append(value)
            row_numbers.append(row_number)
        elif value is not None:
            invalid_row_numbers.append(row_number)
            if len(invalid_row_numbers) > max(chunks.MAX_REJECTED_ROWS, len(objects)):
                raise chunks.create_excess_bad_rows_error(file_name, _NOT_AN_OBJECT_REASON)
    return RecordBatch(objects, row_numbers, invalid_row_numbers, length=row_number)


def _build_chunk(
    file_name: str, batch: RecordBatch, paths: dict[str, FieldPath], selection: ColumnSelection
) -> Chunk:
    if selection.include_others and len(paths) > MAX_COLUMNS:
        raise chunks.create_column_limit_error(file_name)
    field_names = list(paths)
    json_columns = chunks.find_json_columns(field_names, selection)
    omitted_names = [
        name for name in _find_missing_names(paths, selection) if name not in json_columns
    ]
    omitted_fields = {
        name: chunks.create_missing_column_error(file_name, name, field_names, selection)
        for name in omitted_names
    }
    if omitted_names and len(omitted_names) == len(selection.names):
        raise omitted_fields[omitted_names[0]]

    selection = selection._replace(optional_names=[*selection.optional_names, *omitted_names])
    indices, json_columns = chunks.match_columns_and_cells(file_name, field_names, selection)
    selected_paths = {name: paths[field_names[index]] for name, index in indices.items()}
    selected_paths |= {name: tuple(name.split(".")) for name in omitted_names}
    arrays = {name: _extract_column(batch.objects, path) for name, path in selected_paths.items()}
    arrays[ROW] = pa.array(batch.row_numbers, pa.int64())
    rows = chunks.drop_blank_rows(pl.DataFrame(pa.table(arrays)))
    rejected_rows = chunks.build_rejected_rows(
        (row_number, _NOT_AN_OBJECT_REASON) for row_number in batch.invalid_row_numbers
    )
    return Chunk(
        rows, rejected_rows, batch.length, omitted_fields=omitted_fields, json_columns=json_columns
    )


def _extract_cell_fields(file_name: str, chunk: Chunk, column: str, names: list[str]) -> Chunk:
    """Replace the columns `names` of `chunk`, copies of the JSON `column`, by their fields."""
    objects = []
    invalid_indices = []
    for index, cell in enumerate(chunk.rows[names[0]].to_list()):
        value = cell if isinstance(cell, list) else decode_container(cell)
        if value is None and cell is not None and str(cell).strip() not in _NULL_TEXTS:
            invalid_indices.append(index)
        else:
            objects.append({column: value})
    is_valid = pl.repeat(True, chunk.rows.height, eager=True)
    is_valid.scatter(invalid_indices, False)
    reason = f"no valid JSON object in `{column}`"
    rejected_rows = chunks.build_rejected_rows(
        (row_number, reason) for row_number in chunk.rows[ROW].filter(~is_valid)
    )
    rows = chunk.rows.filter(is_valid)

    selection = ColumnSelection(names)
    paths: dict[str, FieldPath] = {}
    _update_paths(paths, objects, selection)
    paths_by_normalized_name = {normalize_column_name(name): path for name, path in paths.items()}
    omitted_fields = dict(chunk.omitted_fields)
    for name in names:
        path = paths.get(name) or paths_by_normalized_name.get(normalize_column_name(name))
        if path is None:
            omitted_fields[name] = chunks.create_missing_column_error(
                file_name, name, list(paths), selection
            )
            path = (column, *name.split(".")[column.count(".") + 1 :])
        rows = rows.with_columns(pl.Series(name, _extract_column(objects, path)))
    return chunk._replace(
        rows=rows,
        rejected_rows=pl.concat([chunk.rejected_rows, rejected_rows]),
        omitted_fields=omitted_fields,
    )


def _update_paths(
    paths: dict[str, FieldPath], objects: list[dict[str, Any]], selection: ColumnSelection
) -> None:
    """Add the fields of `objects` to `paths` by dotted name, until `selection` is covered."""
    for sample in (objects[:_PATH_SAMPLE_SIZE], objects):
        if selection.include_others or _find_missing_names(paths, selection):
            paths.update({".".join(path): path for path in _iterate_leaf_paths(sample)})


def _find_missing_names(field_names: Iterable[str], selection: ColumnSelection) -> list[str]:
    available_names = chunks.normalize_column_names([*field_names, *selection.optional_names])
    return [name for name in selection.names if normalize_column_name(name) not in available_names]


def _iterate_leaf_paths(objects: list[dict[str, Any]], depth: int = 1) -> Iterator[FieldPath]:
    """Yield the path of each leaf field of `objects`, descending into objects and lists."""
    children_by_key: dict[str, list[dict[str, Any]]] = {}
    scalar_keys: dict[str, None] = {}  # An ordered set.
    for record in objects:
        for key, value in record.items():
            if type(value) is dict:
                children_by_key.setdefault(key, []).append(value)
            elif type(value) is list and dict in map(type, value):
                children = [element for element in value if type(element) is dict]
                children_by_key.setdefault(key, []).extend(children)
            else:
                scalar_keys[key] = None
    yield from ((key,) for key in scalar_keys if key not in children_by_key)
    if depth < _MAX_NESTING_DEPTH:
        for key, children in children_by_key.items():
            yield from ((key, *path) for path in _iterate_leaf_paths(children, depth + 1))


def _extract_column(values: list[Any], path: FieldPath, list_depth: int = 0) -> pa.Array:
    """Extract the field at `path` from `values` as text, preserving list nesting."""
    if list in map(type, values) and list_depth < _MAX_NESTING_DEPTH:
        lists = [value if type(value) is list else _wrap_in_list(value) for value in values]
        elements = _extract_column(list(itertools.chain.from_iterable(lists)), path, list_depth + 1)
        offsets = list(itertools.accumulate(map(len, lists), initial=0))
        return pa.LargeListArray.from_arrays(offsets, elements)
    if path:
        key = path[0]
        fields = [
            value.get(key) if type(value) is dict else _get_encoded_field(value, key)
            for value in values
        ]
        return _extract_column(fields, path[1:], list_depth)
    with contextlib.suppress(pa.ArrowException, UnicodeError):  # Usually all are valid text.
        return pa.array(values, pa.string())
    return pa.array(map(_format_scalar, values), pa.string())


def _wrap_in_list(value: Any) -> list[Any]:
    return [] if value is None else [value]


def _get_encoded_field(value: Any, key: str) -> Any:
    """Return the field `key` if `value` is a JSON-encoded object, otherwise None."""
    decoded = decode_container(value) if type(value) is str else None
    return decoded.get(key) if isinstance(decoded, dict) else None


def _format_scalar(value: Any) -> str | None:
    """Return `value` as UTF-8-encodable text for a string or a boolean, otherwise None."""
    if type(value) is str:
        return _LONE_SURROGATE.sub("\0", value)
    return str(value).lower() if type(value) is bool else None
