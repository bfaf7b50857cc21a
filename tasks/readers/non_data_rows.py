"""The lines of a text table that are not data: headers, dividers, comments, titles and totals.

A line is skipped only if it cannot be an event or a table row. A label such as "Total" is never
sufficient, and only decides whether such a line is skipped or quarantined. No decision depends on
the block that contains the line.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import get_args

import polars as pl

from nightrec.schemas import DataError
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config import LogsConfig
from nightrec.schemas.parsing import times
from nightrec.schemas.parsing.date_order import DateOrder
from nightrec.tasks.readers.chunks import ROW, Chunk, PendingChunk

# Both `re` and polars compile these patterns, which apply to stripped text.
_TOTAL_WORD = r"(?:(?:grand |sub-?)?totals?|sum|summe|gesamt(?:summe|ergebnis)?|count)"
_COUNTED_NOUN = (
    r"(?:rows?|records?|lines?|entries|events?|items?|products?|users?|customers?|orders?"
    r"|sales|amount|quantity|count)"
)
_TOTAL_LABEL = rf"{_TOTAL_WORD}(?: {_COUNTED_NOUN})?(?: \(\D*\))?(?: ?:(?: ?\d.*)?)?"
_ROW_COUNT = (
    r"\(?\d+ (?:rows?|records?)(?: (?:selected|affected|exported|returned|in set).*)?\)?\.?"
)
_PAGE_FOOTER = (
    r"(?:exported|generated|printed)(?::| on | by | at | from | \d).*|page \d+ of \d+"
    r"|end of (?:report|file|export|data)"
)
_COMMENT = r"(?:#+|//|--) .*|```\w*"
_LABEL_PATTERN = rf"(?i)^(?:{_TOTAL_LABEL}|{_ROW_COUNT}|{_PAGE_FOOTER}|{_COMMENT})$"
_COMMENT_PATTERN = rf"^(?:{_COMMENT})$"
_TOTAL_PREFIX_PATTERN = rf"(?i)^{_TOTAL_WORD}\b"
_AMOUNT_PATTERN = r"^(?:[$€£¥(+\- ]*\d[\d.,' ]*(?:[$€£¥%) ]*| [A-Za-z]+)|-)$"
_RULE_PATTERN = r"^[+:]?(?:-{2,}|={2,})[-=+: ]*$"
# Matches the start of every blank cell, rule and label, and of few other values.
_PREFILTER_PATTERN = (
    rf"(?i)^\s*(?:$|#+ |// |```|[+:]?(?:--|==)|\(?\d+ r|{_TOTAL_WORD}(?:$|[ :])"
    r"|exported|generated|printed|page |end of)"
)
_LABEL = re.compile(_LABEL_PATTERN)
_AMOUNT = re.compile(_AMOUNT_PATTERN)
_PUNCTUATION_OR_TOTAL = re.compile(r"[-=+|:*_~#\s]*|(?:grand )?total \d+", re.IGNORECASE)


def is_non_data_line(line: str, separator: str) -> bool:
    """Return whether `line`, whose field count is wrong, is a divider, comment, count or total."""
    cells = [cell.strip(' \t"\ufeff') for cell in line.split(separator)]
    non_empty_cells = [cell for cell in cells if cell]
    text = " ".join(non_empty_cells)
    if _PUNCTUATION_OR_TOTAL.fullmatch(text) or _LABEL.match(text):
        return True
    first_cell, *other_cells = non_empty_cells
    if not other_cells and first_cell.startswith(("#", "//")):
        return True
    return bool(_LABEL.match(first_cell)) and all(map(_AMOUNT.match, other_cells))


def find_repeated_headers(
    file_name: str, rows: pl.DataFrame, header: Sequence[str], column_indices: Mapping[str, int]
) -> list[int]:
    """Return the numbers of the `rows` that repeat `header`.

    Raises:
        DataError: If a row has the names of `header` in another order.
    """
    names = rows.drop(ROW).columns
    spellings = [prefix + name for name in header if name.strip() for prefix in ("", "\ufeff")]
    candidates = rows.filter(rows[names[-1]].is_in(spellings))
    if candidates.is_empty():
        return []
    header_names = set(map(normalize_column_name, header))
    expected_cells = [normalize_column_name(header[column_indices[name]]) for name in names]
    row_numbers = []
    for *cells, numbers in candidates.group_by(names).agg(ROW).iter_rows():
        normalized_cells = list(map(normalize_column_name, cells))
        if normalized_cells == expected_cells:
            row_numbers += numbers
        elif len(header_names.intersection(normalized_cells)) == len(names) > 1:
            raise DataError(
                f"{file_name} has a second header, with its columns in another order.",
                hint="Split the file there.",
            )
    return row_numbers


def find_non_data_rows(rows: pl.DataFrame, logs: LogsConfig | None) -> list[int]:
    """Return the numbers of the `rows` that are blank, horizontal rules, log totals or comments.

    Args:
        rows: `ROW`, and text columns in the file's order.
        logs: The config of the log, or None if `rows` belong to an attribute table.
    """
    row_numbers = _find_unlabelled_totals(rows, logs) if logs else []
    candidates = _select_candidates(rows)
    if candidates.is_empty():
        return row_numbers
    cells = pl.exclude(ROW)
    is_blank_or_rule = pl.all_horizontal(cells.str.contains(_RULE_PATTERN).fill_null(True))
    row_numbers += candidates.filter(is_blank_or_rule)[ROW].to_list()
    if logs:
        row_numbers += _select_log_annotations(candidates, logs)[ROW].to_list()
    return row_numbers


def select_timed_events(rows: pl.DataFrame, logs: LogsConfig) -> pl.DataFrame:
    """Select the `rows` above a header that are events, with a user, an item and a time."""
    if logs.time not in rows.columns or rows.is_empty():
        return rows.clear()
    cells = _strip_cells(rows)
    has_ids = ~cells.select(_lacks_id(cells, logs)).to_series()
    return rows.filter(has_ids & _has_time(cells, logs))


def drop_table_footer(chunks: Iterable[PendingChunk], key: str | None) -> Iterator[PendingChunk]:
    """Yield `chunks` without the totals and notes that follow the table's last data row.

    A table row needs only its id in the column `key`, so a row such as `Total,,123` is data
    if another data row follows. A row is also data if no cell is blank, or if the id differs from
    the row's label.
    """
    buffered: list[tuple[Chunk, int]] = []
    for pending in chunks:
        chunk = pending()
        footer_length = _count_footer_rows(chunk.rows, key)
        if footer_length < chunk.rows.height:
            yield from (partial(Chunk, *earlier_chunk) for earlier_chunk, _ in buffered)
            buffered.clear()
        if footer_length or buffered:
            buffered.append((chunk, footer_length))
        else:
            yield partial(Chunk, *chunk)
    for chunk, footer_length in buffered:
        yield partial(chunk._replace, rows=chunk.rows.head(chunk.rows.height - footer_length))


def _count_footer_rows(rows: pl.DataFrame, key: str | None) -> int:
    if rows.width == 1 or _select_candidates(rows.tail(1)).is_empty():
        return 0
    cells = _strip_cells(rows)
    label = _get_first_cell()
    is_footer = label.str.contains(_LABEL_PATTERN) & _has_one_text_cell()
    is_footer &= pl.any_horizontal(pl.exclude(ROW).is_null()) | label.str.starts_with("```")
    if key in rows.columns:
        is_footer &= (pl.lit(cells[key]) == label).fill_null(True)
    return int(cells.select(is_footer.fill_null(False).reverse().cum_min().sum()).item())


def _find_unlabelled_totals(rows: pl.DataFrame, logs: LogsConfig) -> list[int]:
    """Return the numbers of the `rows` with no user, item or time, such as unlabelled totals."""
    for name in filter(None, (logs.time, logs.item, logs.user)):
        if name not in rows.columns:
            return []
        is_empty = rows[name] == ""
        if not is_empty.any():
            return []
        rows = rows.filter(is_empty)
    return rows[ROW].to_list()


def _select_log_annotations(candidates: pl.DataFrame, logs: LogsConfig) -> pl.DataFrame:
    """Select the `candidates` that cannot be events, and are totals or comments."""
    label = _get_first_cell()
    lacks_id = _lacks_id(candidates, logs)
    is_annotation = label.str.contains(_LABEL_PATTERN) & _has_one_text_cell()
    is_annotation |= label.str.contains(_COMMENT_PATTERN)
    if logs.time not in candidates.columns:
        return candidates.filter(is_annotation & lacks_id)
    is_annotation |= label.str.contains(_TOTAL_PREFIX_PATTERN) & _has_one_text_cell() & lacks_id
    annotations = candidates.filter(is_annotation)
    return annotations.filter(~_has_time(annotations, logs))


def _select_candidates(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the `rows` that match _PREFILTER_PATTERN, with stripped cells."""
    candidates = rows.filter(rows.drop(ROW).to_series().str.contains(_PREFILTER_PATTERN))
    if candidates.is_empty():
        return candidates
    # The first column can be blank in many rows, as it is for anonymous traffic.
    cells = pl.exclude(ROW)
    first_cell = pl.coalesce(pl.when(cells != "").then(cells)).fill_null("")
    return _strip_cells(candidates.filter(first_cell.str.contains(_PREFILTER_PATTERN)))


def _strip_cells(rows: pl.DataFrame) -> pl.DataFrame:
    """Strip whitespace from each cell of `rows`, and replace blank cells by null."""
    return rows.with_columns(pl.exclude(ROW).str.strip_chars().replace("", None))


def _get_first_cell() -> pl.Expr:
    return pl.coalesce(pl.exclude(ROW))


def _has_one_text_cell() -> pl.Expr:
    """Build a predicate for rows with at most one non-empty cell that is not an amount."""
    return pl.sum_horizontal(~pl.exclude(ROW).str.contains(_AMOUNT_PATTERN)) <= 1


def _lacks_id(cells: pl.DataFrame, logs: LogsConfig) -> pl.Expr:
    id_columns = [cells[name] for name in (logs.user, logs.item) if name in cells.columns]
    return pl.any_horizontal(pl.repeat(False, pl.len()), *(ids.is_null() for ids in id_columns))


def _has_time(cells: pl.DataFrame, logs: LogsConfig) -> pl.Series:
    """Return a mask of the rows of `cells` whose time parses in at least one date order."""
    text = cells[logs.time or ""]
    has_time = pl.repeat(False, len(text), eager=True)
    if text.str.contains(r"\d").any():
        for order in get_args(DateOrder):
            instants = times.parse_instants(text, "UTC", logs.time_format, repeat(order).__next__)
            has_time |= instants.is_not_null()
    return has_time
