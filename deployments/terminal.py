"""Terminal output. User-supplied text is escaped to disable markup and control codes."""

import contextlib
import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, override

from pydantic_core import to_jsonable_python
from rich import box
from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

from nightrec.tasks.runtime import progress

# The table width for non-terminal output, where line wrapping would break searches for an id.
_UNWRAPPED_WIDTH = 10_000

_stdout = Console(markup=False, highlight=False, emoji=False)
_stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)


def print_line(message: object, style: str = "") -> None:
    """Print `message` on standard output, in a rich style such as "bold"."""
    _stdout.print(Text(_escape_text(message), style), soft_wrap=True)


def print_error(message: object) -> None:
    """Print `message` on standard error, in red."""
    _stderr.print(Text(_escape_text(message), "red"), soft_wrap=True)


def print_json(value: Any) -> None:
    """Print `value`, which pydantic must be able to serialize, as JSON on standard output."""
    print(json.dumps(to_jsonable_python(value), indent=1))


def print_table(rows: Iterable[Mapping[str, Any]], bold: Any = None) -> None:
    """Print `rows` as a table, omitting the columns that are empty in every row.

    Args:
        rows: Mappings from column name to value, all with the same keys.
        bold: The first cell of the row to print in bold.
    """
    rows = list(rows)
    all_names = rows[0] if rows else ()
    names = [name for name in all_names if any(row[name] not in (None, "") for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in names:
        is_numeric = any(isinstance(row[name], int | float) for row in rows)
        header = Text(_escape_text(name))
        table.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    for row in rows:
        cells = (Text(_format_cell(row[name])) for name in names)
        table.add_row(*cells, style="bold" if row[names[0]] == bold else None)
    console = _stdout if _stdout.is_terminal else Console(width=_UNWRAPPED_WIDTH)
    console.print(table)


@contextlib.contextmanager
def show_progress() -> Iterator[None]:
    """Print a flow run's progress and warnings on standard error."""
    package_logger = logging.getLogger("nightrec")
    with _stderr.status("Starting Prefect") as spinner:
        handler = _ProgressHandler(spinner)
        package_logger.addHandler(handler)
        progress.TERMINAL_LOGGER.addHandler(handler)
        package_logger.propagate = False
        try:
            yield
        finally:
            package_logger.propagate = True
            progress.TERMINAL_LOGGER.removeHandler(handler)
            package_logger.removeHandler(handler)


class _ProgressHandler(logging.Handler):
    """A log handler that prints progress with the elapsed time, and other records as errors."""

    def __init__(self, spinner: Status) -> None:
        super().__init__()
        self._spinner = spinner
        self._start_time = time.monotonic()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        text = _escape_text(record.getMessage())
        match vars(record):
            case {"kind": "working", "is_due": is_due}:
                # Non-terminal output has no spinner, so each heartbeat prints a line.
                if is_due and not _stderr.is_terminal:
                    self._print_timed_line(text, "dim")
                else:
                    self._spinner.update(Text(text))
            case {"kind": "done", "seconds": seconds}:
                self._print_timed_line(f"{text}, in {seconds:.1f} s", "dim")
            case {"kind": "found"}:
                self._print_timed_line(text, "")
            case _:
                print_error(text)

    def _print_timed_line(self, text: str, style: str) -> None:
        elapsed_seconds = time.monotonic() - self._start_time
        _stderr.print(Text(f"{elapsed_seconds:5.0f} s  {text}", style), soft_wrap=True)


def _escape_text(value: object) -> str:
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in str(value)
    )


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}"
    if type(value) is int:  # Not bool.
        return f"{value:,}"
    return _escape_text(value)
