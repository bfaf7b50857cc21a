"""Parsing of the user ids to erase, from a file with one id per line or from a table column."""

import contextlib
import csv
import re
from pathlib import Path
from typing import NamedTuple

from nightrec.schemas import Config, ConfigError, DataError, columns
from nightrec.schemas.errors import MissingColumnError
from nightrec.schemas.parsing import values
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.event_store.user_references import is_person_column_name
from nightrec.tasks.readers.reader import read_chunks, translate_read_errors
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.readers.text import read_text_blocks

MAX_USERS = 1_000_000
# In a table with other columns, this name usually denotes the row: a ticket or a request.
_GENERIC_NAME = "id"
_SEPARATORS = ",;\t"
_HEADER_ENDING = re.compile(r"([\W_](?i:ids?|number|no\.?)|[a-z]I[dD]s?|#)$")


class IdFile(NamedTuple):
    """The user ids read from a file, and their column name if the file has a header."""

    user_ids: list[str]
    column: str | None


def read_id_file(config: Config, path: Path, column: str | None = None) -> IdFile:
    """Read the user ids to erase from the file `path`.

    The id column is `column` if set, else `config.logs.user`, else the file's only column.

    Raises:
        ConfigError: If the file is missing, or its column of ids is ambiguous.
        DataError: If the file is malformed, or has over `MAX_USERS` ids.
    """
    if not path.is_file():
        raise ConfigError(f"No file is at {path}.", hint="Give one with an id on each line.")
    id_file = _read_ids(config, path, column)
    if len(id_file.user_ids) > MAX_USERS:
        raise DataError(
            f"{path} has over {MAX_USERS:,} ids.", hint="Check that it is the right file."
        )
    user_ids = [user_id.strip() for user_id in id_file.user_ids if user_id.strip()]
    return IdFile(user_ids, id_file.column)


def _read_ids(config: Config, path: Path, column: str | None) -> IdFile:
    if column:
        try:
            return IdFile(_read_column(path, column), column)
        except MissingColumnError:
            raise ConfigError(
                f"{path} has no column `{column}`.", hint="Correct --column."
            ) from None
    if columns.normalize_column_name(config.logs.user) != _GENERIC_NAME:
        with contextlib.suppress(MissingColumnError):
            return IdFile(_read_column(path, config.logs.user), config.logs.user)

    lines = _read_single_column(path)
    if lines is not None:
        first_line, *other_lines = lines or [""]
        if _is_user_header(first_line):
            return IdFile(other_lines, first_line)
        if not _is_other_header(first_line, other_lines):
            return IdFile(lines, None)
    raise ConfigError(
        f"Nothing was erased, since it is ambiguous which column of {path} holds the log's user "
        "ids.",
        hint="Name that column with --column, or give a file with one id a line and no header.",
    )


def _read_column(path: Path, name: str) -> list[str]:
    source = Source(str(path), "")
    user_ids: list[str] = []
    with translate_read_errors(source.name):
        for parse_chunk in read_chunks(source, path, SourceConfig(path=str(path)), [name]):
            chunk = parse_chunk()
            if not chunk.rejected_rows.is_empty():
                reason = chunk.rejected_rows[columns.REASON][0]
                raise DataError(f"A row of {path} has {reason}.", hint="Correct that row.")
            user_ids.extend(values.to_text(chunk.rows[name]).drop_nulls())
    return user_ids


def _read_single_column(path: Path) -> list[str] | None:
    """Return the non-blank lines of `path`, or None if it is binary, JSON or multi-column."""
    try:
        with translate_read_errors(str(path)):
            text = "".join(read_text_blocks(str(path), path, SourceConfig(path=str(path))))
    except DataError:
        return None
    lines = [line for line in text.splitlines() if line.strip()]
    if "\0" in text or text.lstrip().startswith(("[", '{"')):
        return None
    for separator in _SEPARATORS:
        if any(len(fields) > 1 for fields in csv.reader(lines, delimiter=separator)):
            return None
    return [fields[0].strip() for fields in csv.reader(lines)]


def _is_user_header(line: str) -> bool:
    is_name = not re.search(r"[\d@]", line)
    return is_name and (
        columns.normalize_column_name(line) == _GENERIC_NAME or is_person_column_name(line)
    )


def _is_other_header(line: str, other_lines: list[str]) -> bool:
    """Return whether `line` is the header of a non-user column, such as `ticket_id`."""
    if re.search(r"[\d@]", line):
        return False
    is_above_numbers = bool(other_lines) and all(map(str.isdecimal, other_lines))
    return is_above_numbers or bool(_HEADER_ENDING.search(line))
