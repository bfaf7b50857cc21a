"""The chunk that every format is parsed into, and the matching of a file's columns by name."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from nightrec.schemas import columns
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.errors import DataError, MissingColumnError
from nightrec.schemas.hints import ConfigKey
from nightrec.schemas.parsing.values import is_blank

ROW = "\0row"  # The column of row numbers. No file's column can have this name.
MAX_COLUMNS = 5000
# A file that is mostly bad rows is rejected once it has more than this many.
MAX_REJECTED_ROWS = 200_000
MAX_NAMES_IN_MESSAGE = 30
_REJECTED_ROW_SCHEMA = pl.Schema({columns.ROW: pl.Int64, columns.REASON: pl.String})
# A name that is safe to quote in a message: it resembles neither an id nor an e-mail address.
_PLAUSIBLE_NAME = re.compile(r"(?!.*\d{3})[^\d@][^@]{0,60}")

# JSON omits a field that has no value. This maps each requested field that a chunk lacks to the
# error to raise if it turns out to be a mistake in the config.
OmittedFields = Mapping[str, MissingColumnError]


class Chunk(NamedTuple):
    """A consecutive range of one file's rows.

    Attributes:
        rows: The requested columns, and in `ROW` each row's number within the chunk, from 1.
        rejected_rows: The number and the reason of each row that could not be parsed.
        length: The number of file rows that the chunk spans, including rejected and skipped rows.
        decimal_comma: Whether a comma in a number is the decimal separator.
        omitted_fields: The requested JSON fields that are absent from the file up to this chunk.
        empty_list_count: The number of empty lists, which produced no row.
        continuation_count: The number of lines after the first of each multi-line row.
        skipped_count: The number of lines that are in neither `rows` nor `rejected_rows`.
        json_columns: For each name that addresses a field in JSON text, the file's column that
            contains that text.
    """

    rows: pl.DataFrame
    rejected_rows: pl.DataFrame
    length: int
    decimal_comma: bool = False
    omitted_fields: OmittedFields = {}
    empty_list_count: int = 0
    continuation_count: int = 0
    skipped_count: int = 0
    json_columns: Mapping[str, str] = {}


class ColumnSelection(NamedTuple):
    """The columns to read from a file.

    Attributes:
        names: The requested columns, as named in the config.
        optional_names: The columns that the file may lack, such as Hive partition columns.
        include_others: Whether to read all other columns too.
    """

    names: Sequence[str]
    optional_names: Sequence[str] = ()
    include_others: bool = False


# Parsing is deferred, so that one thread can read a file while several parse it.
PendingChunk = Callable[[], Chunk]


def build_rejected_rows(rows: Iterable[tuple[int, str]] = ()) -> pl.DataFrame:
    """Build `Chunk.rejected_rows` from pairs of a row number and a reason."""
    return pl.DataFrame(list(rows), _REJECTED_ROW_SCHEMA, orient="row")


def drop_blank_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the `rows` in which every column is blank text."""
    cells = rows.drop(ROW)
    if set(cells.dtypes) != {pl.String()} or not is_blank(cells.to_series()).any():
        return rows
    return rows.filter(~pl.all_horizontal(*map(is_blank, cells)))


def explode_lists(rows: pl.DataFrame, key: str) -> tuple[pl.DataFrame, int]:
    """Explode the list column `key` of `rows` into one row per element, at every nesting level.

    Another list column is exploded together with `key` if the list lengths are equal in every row,
    as for two fields of the same elements.

    Returns:
        The rows, and the number of lists in `key` that were empty or null.
    """
    empty_list_count = 0
    while rows[key].dtype == pl.List:
        lengths = rows[key].list.len().fill_null(0)
        empty_list_count += int((lengths == 0).sum())
        rows = rows.filter(lengths > 0)
        lengths = lengths.filter(lengths > 0)
        parallel_names = [
            column.name
            for column in rows
            if column.dtype == pl.List and column.list.len().eq_missing(lengths).all()
        ]
        rows = rows.explode(parallel_names)
    return rows, empty_list_count


def normalize_column_names(names: Iterable[str]) -> set[str]:
    """Return the set of the normalized forms of `names`."""
    return set(map(normalize_column_name, names))


def list_path_prefixes(name: str) -> list[str]:
    """List `name` and its dotted prefixes, longest first."""
    segments = name.split(".")
    return [".".join(segments[:length]) for length in range(len(segments), 0, -1)]


def match_columns(
    file_name: str, header: Sequence[str], selection: ColumnSelection
) -> dict[str, int]:
    """Map each selected name to its index in `header`.

    An exact match takes precedence over a match of normalized names.

    Raises:
        MissingColumnError: If a name that is not optional has no match.
        DataError: If a name has several matches.
    """
    normalized_header = [normalize_column_name(name) for name in header]
    optional_names = normalize_column_names(selection.optional_names)
    column_indices = {}
    for name in selection.names:
        normalized_name = normalize_column_name(name)
        matches = [index for index, other in enumerate(header) if other == name]
        if not matches:
            matches = [
                index for index, other in enumerate(normalized_header) if other == normalized_name
            ]
        if len(matches) > 1:
            raise DataError(
                f"{file_name} has {len(matches)} columns named `{name}`.",
                hint="Rename all but one.",
            )
        if matches:
            column_indices[name] = matches[0]
        elif normalized_name not in optional_names:
            raise create_missing_column_error(file_name, name, header, selection)
    if selection.include_others:
        for index, name in enumerate(header):
            if name.strip() and index not in column_indices.values():
                column_indices.setdefault(name.strip(), index)
    return column_indices


def find_json_columns(header: Sequence[str], selection: ColumnSelection) -> dict[str, str]:
    """Map each selected name that is not in `header` to its longest dotted prefix in `header`."""
    header_names = normalize_column_names(header)
    optional_names = normalize_column_names(selection.optional_names)
    json_columns = {}
    for name in selection.names:
        if "." not in name or normalize_column_name(name) in optional_names:
            continue
        for prefix in list_path_prefixes(name):
            if prefix and normalize_column_name(prefix) in header_names:
                if prefix != name:
                    json_columns[name] = prefix
                break
    return json_columns


def match_columns_and_cells(
    file_name: str, header: Sequence[str], selection: ColumnSelection
) -> tuple[dict[str, int], dict[str, str]]:
    """Match `selection` to `header` as `match_columns` does, and dotted names to JSON columns.

    Returns:
        The index in `header` of each name, and the value for `Chunk.json_columns`.
    """
    json_columns = find_json_columns(header, selection)
    cell_indices = match_columns(file_name, header, ColumnSelection(list(json_columns.values())))
    direct_names = [name for name in selection.names if name not in json_columns]
    try:
        column_indices = match_columns(file_name, header, selection._replace(names=direct_names))
    except MissingColumnError as error:
        error.is_unrelated = error.is_unrelated and not json_columns
        raise
    for name, column in json_columns.items():
        column_indices[name] = cell_indices[column]
    return column_indices, json_columns


def is_plausible_header(cells: Sequence[str]) -> bool:
    """Return whether every non-empty value in `cells` is a plausible column name."""
    return all(_PLAUSIBLE_NAME.fullmatch(cell) for cell in cells if cell)


def describe_columns(header: Sequence[str], requested_names: Sequence[str] = ()) -> str:
    """Format `header` for an error, or only the column count if `header` may be personal data."""
    names = [name for name in header if _PLAUSIBLE_NAME.fullmatch(name)]
    matched_names = normalize_column_names(names) & normalize_column_names(requested_names)
    if not matched_names and not is_plausible_header(header):
        return f"Its first row has {len(header)} fields, and does not look like a header."
    return f"Its columns are: {', '.join(names[:MAX_NAMES_IN_MESSAGE])}."


def find_omitted_field_error(
    omitted_by_chunk: Sequence[OmittedFields], only_misspelt: bool
) -> MissingColumnError | None:
    """Return the error for the first requested field that every chunk omits, or None.

    Args:
        omitted_by_chunk: Each chunk's `omitted_fields`.
        only_misspelt: Whether to accept an omitted field if no other field has a similar name.
    """
    if not omitted_by_chunk:
        return None
    for name, error in omitted_by_chunk[0].items():
        is_always_omitted = all(name in omitted_fields for omitted_fields in omitted_by_chunk)
        if is_always_omitted and (error.is_misspelt or not only_misspelt):
            return error
    return None


def create_missing_column_error(
    file_name: str, name: str, header: Sequence[str], selection: ColumnSelection
) -> MissingColumnError:
    """Create the error for a `name` that is not in `header`, suggesting a similar unused name."""
    requested_names = normalize_column_names(selection.names)
    unused_names = (
        other for other in header if normalize_column_name(other) not in requested_names
    )
    suggestion = suggest_name(name, filter(_PLAUSIBLE_NAME.fullmatch, unused_names))
    description = describe_columns(header, selection.names)
    error = MissingColumnError(
        f"{file_name} has no column `{name}`. {description}{suggestion}",
        hint=t"Correct the name in the config. If the file has no header or an unusual separator, "
        t"set `columns` or {ConfigKey('separator')}.",
    )
    error.is_misspelt = bool(suggestion)
    error.is_unrelated = requested_names.isdisjoint(normalize_column_names(header))
    return error


def create_excess_bad_rows_error(file_name: str, reason: str) -> DataError:
    """Create the error for `file_name` exceeding MAX_REJECTED_ROWS, citing `reason`."""
    return DataError(
        f"{file_name} is mostly bad rows, more than {MAX_REJECTED_ROWS:,} of them; for example, "
        f"{reason}.",
        hint=t"Check {ConfigKey('separator')} and {ConfigKey('logs.time_format')}, export the "
        t"file again, or remove it.",
    )


def create_column_limit_error(file_name: str) -> DataError:
    """Create the error for `file_name` having more than MAX_COLUMNS columns."""
    return DataError(
        f"{file_name} has more than {MAX_COLUMNS} columns.",
        hint="Export only the columns that you need.",
    )
