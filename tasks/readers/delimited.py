"""CSV and other delimited text: detection of a file's layout, and parsing of its blocks."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import csv as arrow_csv

from nightrec.schemas import DataError
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config import LogsConfig
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers import chunks, non_data_rows
from nightrec.tasks.readers.chunks import (
    MAX_COLUMNS,
    MAX_REJECTED_ROWS,
    ROW,
    Chunk,
    ColumnSelection,
    PendingChunk,
    normalize_column_names,
)

_SEPARATORS = ("\t", "::", ";", ",", "|", "\x01", " ")  # An earlier one wins a tie.
_SAMPLE_LINE_COUNT = 100
_SAMPLE_CHARACTERS = 1 << 20
_MAX_SAMPLE_LINE_CHARACTERS = 100_000  # Below the csv module's limit on the size of a field.
# What separates space-aligned columns. The first pattern lets a value contain single spaces.
_GAP_PATTERNS = (" {2,}", " +")
_SUBSTITUTE_SEPARATOR = "\x1f"  # pyarrow takes one-byte separators only.
# A quote is unclosed if this number and this fraction of its value's lines are shaped like rows.
_MIN_ENCLOSED_ROWS = 3
_MIN_ENCLOSED_ROW_SHARE = 0.75


class TextLayout(NamedTuple):
    """The separator, column names and preamble of a delimited text file.

    Attributes:
        separator: The text between two fields.
        names: The column names.
        preamble_line_count: The number of lines before the first data row, including the header.
        is_padded: Whether a space follows every separator.
        gap_pattern: If spaces align the columns, the pattern to replace by `separator`, a tab.
    """

    separator: str
    names: list[str]
    preamble_line_count: int
    is_padded: bool = False
    gap_pattern: str = ""


class _TextTable(NamedTuple):
    """The parsing settings shared by all blocks of one file."""

    file_name: str
    layout: TextLayout
    quote: str
    column_indices: dict[str, int]  # In the file's order.
    json_columns: dict[str, str]
    logs: LogsConfig | None  # None unless the file is a log.


def read_delimited(
    file_name: str,
    blocks: Iterator[str],
    options: SourceConfig,
    selection: ColumnSelection,
    on_header: Callable[[list[str]], None],
) -> Iterator[PendingChunk]:
    """Yield a chunk of text columns for each block of complete lines.

    Args:
        file_name: The name to use in errors.
        blocks: The file's text. The layout is detected from the first block.
        options: The config's settings for the file, which override detection.
        selection: The columns to read.
        on_header: Called with the header's cells, before they are matched.

    Raises:
        DataError: If a selected column is missing, the column count exceeds MAX_COLUMNS, or the
            first block is blank. A pending chunk raises DataError for an unclosed quote, or for a
            block of over MAX_REJECTED_ROWS lines with too few characters for the expected field
            count.
    """
    first_block = next(blocks, "")
    if not first_block.strip():
        if any(not block.isspace() for block in blocks):
            raise DataError(
                f"{file_name} starts with millions of empty lines.", hint="Export it again."
            )
        return
    layout = find_layout(sample_lines(first_block), options, selection)
    if len(layout.names) > MAX_COLUMNS:
        raise chunks.create_column_limit_error(file_name)
    on_header(layout.names)
    indices, json_columns = chunks.match_columns_and_cells(file_name, layout.names, selection)
    indices = dict(sorted(indices.items(), key=lambda entry: entry[1]))
    logs = options if isinstance(options, LogsConfig) else None
    if logs and logs.time in json_columns:  # Its cell is not a time until it is decoded.
        logs = logs.model_copy(update={"time": None})
    table = _TextTable(file_name, layout, options.quote, indices, json_columns, logs)

    first_lines = first_block.split("\n", layout.preamble_line_count)
    preamble = first_lines[: layout.preamble_line_count]
    body = "".join(first_lines[layout.preamble_line_count :])
    line_number = layout.preamble_line_count + 1
    has_escapes = False
    for block in itertools.chain([body], blocks):
        line_numbers = range(line_number, line_number + _count_line_feeds(block))
        has_escapes = has_escapes or _has_backslash_escapes(block, layout, options.quote)
        yield partial(_parse_block, table, block, line_numbers, preamble, has_escapes)
        line_number = line_numbers.stop
        preamble = []


def sample_lines(block: str) -> list[str]:
    """Return up to _SAMPLE_LINE_COUNT leading lines of `block`, as the input of `find_layout`."""
    return block[:_SAMPLE_CHARACTERS].split("\n", _SAMPLE_LINE_COUNT)[:_SAMPLE_LINE_COUNT]


def find_layout(lines: list[str], options: SourceConfig, selection: ColumnSelection) -> TextLayout:
    """Detect the layout of a table from `lines`, the first lines of the file.

    Unless `options.columns` is set, the header is the line with the most names of `selection`,
    regardless of preceding lines.
    """
    separator, field_count = _detect_separator_and_field_count(lines, options)
    if options.columns:
        first_fields = _split_line(lines[0], separator, options.quote)
        expected_header = list(map(normalize_column_name, options.columns))
        has_header = list(map(normalize_column_name, first_fields)) == expected_header
        layout = TextLayout(separator, list(options.columns), 1 if has_header else 0)
    else:
        layout = _find_header(lines, options, selection, separator, field_count)
    if layout.separator == " ":
        header_line = lines[max(layout.preamble_line_count - 1, 0)]
        if re.search("^ |  ", header_line):
            return _find_aligned_layout(lines, options, selection)
        if len(layout.names) == 1:  # One column, with spaces in its values.
            layout = layout._replace(separator=",")

    # Spaces after the separators are padding if every unquoted field has one.
    body = re.sub(r'"[^"]*"', '"', "\n".join(lines[layout.preamble_line_count :]))
    next_characters = set(re.findall(f"{re.escape(layout.separator)}(?=(.))", body))
    return layout._replace(is_padded=next_characters - {layout.separator, '"'} == {" "})


def _split_line(line: str, separator: str, quote: str) -> list[str]:
    if len(separator) > 1 or not quote:
        return line.split(separator)
    rows = csv.reader([line[:_MAX_SAMPLE_LINE_CHARACTERS]], delimiter=separator, quotechar=quote)
    return next(rows, [])


def _detect_separator_and_field_count(lines: list[str], options: SourceConfig) -> tuple[str, int]:
    """Return the most frequent (separator, field count) pair in `lines`.

    A count that matches `options.columns` is preferred, and then any separator over a space.
    """
    line_counts = Counter[tuple[str, int]]()
    for separator in [options.separator] if options.separator else _SEPARATORS:
        for line in lines:
            field_count = len(_split_line(line, separator, options.quote))
            if field_count > 1:
                line_counts[separator, field_count] += 1
    shapes = [shape for shape, _ in line_counts.most_common()]
    shapes = [shape for shape in shapes if shape[1] == len(options.columns or ())] or shapes
    shapes = [shape for shape in shapes if shape[0] != " "] or shapes
    return shapes[0] if shapes else (options.separator or ",", 1)


def _find_header(
    lines: list[str],
    options: SourceConfig,
    selection: ColumnSelection,
    common_separator: str,
    common_field_count: int,
) -> TextLayout:
    """Return the layout whose header line and separator match the most names in `selection`.

    Ties are broken in favour of `common_separator` and `common_field_count`, then of a non-blank
    line, then of the lowest line number.
    """
    # A dotted name is also matched by the column that contains its JSON.
    prefix_sets = {
        frozenset(normalize_column_names(chunks.list_path_prefixes(name)))
        for name in selection.names
    }
    separators = dict.fromkeys([common_separator, *(() if options.separator else _SEPARATORS)])
    best_score = (-1, False, False)
    for line_number, line in enumerate(lines, 1):
        for separator in separators:
            fields = _split_line(line, separator, options.quote)
            field_names = normalize_column_names(fields) - {""}
            match_count = sum(not field_names.isdisjoint(prefixes) for prefixes in prefix_sets)
            has_common_shape = separator == common_separator and len(fields) == common_field_count
            score = (match_count, has_common_shape, any(fields))
            if score > best_score:
                best_score = score
                layout = TextLayout(separator, fields, line_number)
        if best_score[:2] == (len(prefix_sets), True):
            break
    return layout


def _find_aligned_layout(
    lines: list[str], options: SourceConfig, selection: ColumnSelection
) -> TextLayout:
    """Detect a space-aligned layout in `lines`, using the best match among _GAP_PATTERNS."""
    tab_options = options.model_copy(update={"separator": "\t"})
    requested_names = normalize_column_names(selection.names)
    candidates = []
    for gap_pattern in _GAP_PATTERNS:
        tabbed_lines = [_replace_gaps_with_tabs(line, gap_pattern) for line in lines]
        layout = find_layout(tabbed_lines, tab_options, selection)
        match_count = len(normalize_column_names(layout.names) & requested_names)
        row_count = sum(line.count("\t") + 1 == len(layout.names) for line in tabbed_lines)
        score = (match_count, len(layout.names) > 1, row_count)
        candidates.append((score, layout._replace(gap_pattern=gap_pattern)))
    _, best_layout = max(candidates, key=lambda candidate: candidate[0])
    return best_layout


def _replace_gaps_with_tabs(text: str, gap_pattern: str) -> str:
    if not gap_pattern:
        return text
    return re.sub(gap_pattern, "\t", re.sub(r"(?m)^ +|(?<! ) +$", "", text))


def _has_backslash_escapes(block: str, layout: TextLayout, quote: str) -> bool:
    """Return whether more lines of `block` parse with backslash escapes than without.

    Spark and Personalize write such escapes.
    """
    if not quote or len(layout.separator) > 1 or "\\" not in block:
        return False

    def is_valid_row(line: str, escape: str | None) -> bool:
        rows = csv.reader(
            [line], delimiter=layout.separator, quotechar=quote, escapechar=escape, strict=True
        )
        try:
            return len(next(rows, [])) == len(layout.names)
        except csv.Error:
            return False

    matches = re.finditer(rf"\\[{re.escape(quote + layout.separator)}]", block)
    line_offsets = {
        block.rfind("\n", 0, match.start()) + 1
        for match in itertools.islice(matches, _SAMPLE_LINE_COUNT)
    }
    lines = [
        block[offset : offset + _MAX_SAMPLE_LINE_CHARACTERS].partition("\n")[0]
        for offset in line_offsets
    ]
    valid_count_with_escapes = sum(is_valid_row(line, "\\") for line in lines)
    valid_count_without_escapes = sum(is_valid_row(line, None) for line in lines)
    return valid_count_with_escapes > valid_count_without_escapes


def _count_line_feeds(block: str) -> int:
    """Count the line feeds in `block`, several times faster than `str.count`."""
    return int(np.count_nonzero(np.frombuffer(block.encode(), np.uint8) == ord("\n")))


def _parse_block(
    table: _TextTable, block: str, line_numbers: range, preamble: list[str], has_escapes: bool
) -> Chunk:
    """Parse `block` into a chunk of the selected columns of `table`.

    Args:
        table: The file's layout and the columns to read.
        block: Complete lines, of which the last may lack a line feed.
        line_numbers: The numbers in the file of the lines that end in a line feed.
        preamble: For the first block, the lines up to and including the header. Otherwise empty.
        has_escapes: Whether a backslash escapes a quote, a separator or a backslash.
    """
    layout = table.layout
    field_count = len(layout.names)
    line_count = len(line_numbers)
    if block and not block.endswith("\n"):
        line_count += 1
    block, separator, quote = _normalize_block(table, block, has_escapes)
    # A valid row takes a character for each field, so only empty or short lines exceed this.
    if line_count > MAX_REJECTED_ROWS and line_count * field_count > len(block) + MAX_REJECTED_ROWS:
        raise chunks.create_excess_bad_rows_error(
            table.file_name, "a line that is empty or too short"
        )

    cells, malformed_rows = _split_block(table, block, separator, quote, has_escapes)
    if not line_count:
        cells = cells.clear()
    row_count = cells.height + len(malformed_rows)
    if quote and row_count < line_count:
        malformed_texts = [row.text for row in malformed_rows]
        if opening_line := _find_unclosed_quote(cells, malformed_texts, separator, field_count):
            offset = max(block.find(opening_line), 0)
            line_number = line_numbers.start + block.count("\n", 0, offset)
            raise DataError(
                f"In {table.file_name}, a quote that never closes encloses the rows after row "
                f"{line_number:,}.",
                hint='Correct that row, or set `quote = ""` if quotes in this file are plain text.',
            )

    row_numbers = pl.int_range(1, row_count + 1, eager=True)
    if malformed_rows:
        row_numbers = row_numbers.filter(~row_numbers.is_in([row.number for row in malformed_rows]))
    selected_columns = {name: cells[str(index)] for name, index in table.column_indices.items()}
    rows = pl.DataFrame({**selected_columns, ROW: row_numbers + len(preamble)})
    rows = _select_data_rows(table, rows, preamble[:-1])
    if layout.is_padded:
        rows = rows.with_columns(pl.col(pl.String).str.strip_chars_start(" "))
    rejected_rows = chunks.build_rejected_rows(
        (
            row.number + len(preamble),
            f"{row.actual_columns} fields where {field_count} are expected",
        )
        for row in malformed_rows
        if not non_data_rows.is_non_data_line(row.text, separator)
    )
    return Chunk(
        rows,
        rejected_rows,
        row_count + len(preamble),
        decimal_comma=layout.separator == ";",
        continuation_count=line_count - row_count,
        json_columns=table.json_columns,
    )


def _normalize_block(table: _TextTable, block: str, has_escapes: bool) -> tuple[str, str, str]:
    """Rewrite `block` in a dialect that pyarrow parses.

    Returns:
        The text, its one-byte separator, and its quote character or "" if nothing is quoted.
    """
    separator = table.layout.separator
    quote = table.quote
    block = _replace_gaps_with_tabs(block, table.layout.gap_pattern)
    if has_escapes:  # Any other backslash, as in \N, is literal, and so is doubled.
        block = re.sub(rf"(\\[\\{re.escape(quote + separator)}])|(\\)", r"\1\2\2", block)
    if len(separator) > 1:
        quote = ""
    if len(separator.encode()) > 1:
        block = block.replace(separator, _SUBSTITUTE_SEPARATOR)
        separator = _SUBSTITUTE_SEPARATOR
    if table.layout.is_padded and quote:
        block = block.replace(f"{separator} {quote}", separator + quote)
    return block, separator, quote if quote in block else ""


def _split_block(
    table: _TextTable, block: str, separator: str, quote: str, has_escapes: bool
) -> tuple[pl.DataFrame, list[arrow_csv.InvalidRow]]:
    """Split `block` into text columns named by index, and the rows with a wrong field count."""
    malformed_rows: list[arrow_csv.InvalidRow] = []

    def record_malformed_row(row: arrow_csv.InvalidRow) -> str:
        malformed_rows.append(row)
        return "skip"

    data = block.encode() or b"\n"
    names = [str(index) for index in range(len(table.layout.names))]
    selected_names = [names[index] for index in set(table.column_indices.values())]
    cells = arrow_csv.read_csv(
        pa.py_buffer(data),
        # pyarrow numbers the malformed rows only when it uses a single thread.
        arrow_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=separator,
            quote_char=quote or False,
            escape_char="\\" if has_escapes else False,
            newlines_in_values=bool(quote),
            ignore_empty_lines=False,
            invalid_row_handler=record_malformed_row,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            # An unclosed quote can be in any column, and an empty list includes them all.
            include_columns=[] if quote else selected_names,
        ),
    )
    return pl.DataFrame(cells), malformed_rows


def _select_data_rows(
    table: _TextTable, rows: pl.DataFrame, lines_above_header: list[str]
) -> pl.DataFrame:
    """Drop the `rows` that are not data, and add the events among `lines_above_header`."""
    if not table.column_indices:
        return rows
    layout = table.layout
    skipped_numbers = non_data_rows.find_repeated_headers(
        table.file_name, rows, layout.names, table.column_indices
    )
    skipped_numbers += non_data_rows.find_non_data_rows(rows, table.logs)
    if skipped_numbers:
        rows = rows.filter(~pl.col(ROW).is_in(skipped_numbers))
    records = []
    for line_number, line in enumerate(lines_above_header, 1):
        separated_line = _replace_gaps_with_tabs(line, layout.gap_pattern)
        cells = _split_line(separated_line, layout.separator, table.quote)
        if len(cells) == len(layout.names):
            selected_cells = [cells[index] for index in table.column_indices.values()]
            records.append([*selected_cells, line_number])
    if not table.logs or not records:
        return rows
    rows_above_header = pl.DataFrame(records, rows.schema, orient="row")
    return pl.concat([non_data_rows.select_timed_events(rows_above_header, table.logs), rows])


def _find_unclosed_quote(
    cells: pl.DataFrame, malformed_texts: list[str], separator: str, field_count: int
) -> str | None:
    """Return the first line of a field that spans later rows due to an unclosed quote, if any."""
    multiline_columns = (column.filter(column.str.contains("\n", literal=True)) for column in cells)
    for index, value in enumerate(itertools.chain(malformed_texts, *multiline_columns)):
        opening_line, *lines = value.rstrip("\n").split("\n")
        line_field_counts = [line.count(separator) + 1 for line in lines if line]
        line_count = len(line_field_counts)
        if not line_count:
            continue
        all_are_rows = all(count >= field_count for count in line_field_counts[:-1])
        if all_are_rows and value.count(separator) >= (field_count - 1) * line_count:
            return f"{opening_line}\n"
        # With two columns, indented JSON and prose also have one separator on most lines.
        is_conclusive = field_count > 2 or index < len(malformed_texts)
        min_row_count = max(_MIN_ENCLOSED_ROWS, _MIN_ENCLOSED_ROW_SHARE * line_count)
        if is_conclusive and line_field_counts.count(field_count) >= min_row_count:
            return f"{opening_line}\n"
    return None
