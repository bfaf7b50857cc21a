"""Progress reports of a run, to the Prefect run log and to the terminal.

Outside a flow run, and on a Dask worker, the functions of this module report nothing.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import NamedTuple

# Its records have a `kind`: "working" (with `is_due`), "done" (with `seconds`) or "found".
TERMINAL_LOGGER = logging.getLogger("nightrec.progress")
TERMINAL_LOGGER.propagate = False
TERMINAL_LOGGER.setLevel(logging.INFO)

HEARTBEAT_SECONDS = 20.0  # Between status lines in the run's log.
_REFRESH_SECONDS = 0.25  # Between updates of the terminal's status line.
_MIN_LOGGED_SECONDS = 1.0  # A faster task gets no line when it finishes.


@dataclass(eq=False)
class Activity:
    """The progress state of a running task.

    Attributes:
        name: The task run's name.
        start_time: A `time.monotonic` value. None while the task waits for resources or checks the
            cache.
        detail: A description of the task's progress.
    """

    name: str
    start_time: float | None = None
    detail: str = ""

    def __str__(self) -> str:
        elapsed = f"{time.monotonic() - (self.start_time or 0):.0f} s"
        if self.detail:
            return f"{self.name} ({self.detail}, {elapsed})"
        return f"{self.name} ({elapsed})"


@dataclass
class RunProgress:
    """The progress of one flow run.

    Attributes:
        log: Writes a line to the run's log in Prefect.
        started_count: The number of tasks that were called or submitted.
        finished_count: The number of tasks whose result the flow has received.
        activities: The running tasks.
    """

    log: Callable[[str], object]
    started_count: int = 0
    finished_count: int = 0
    activities: set[Activity] = field(default_factory=set)

    def format_status(self) -> str:
        """Return a status line with the running tasks, oldest first, and the task counts."""
        working = [activity for activity in self.activities.copy() if activity.start_time]
        working.sort(key=lambda activity: activity.start_time or 0)
        names = "; ".join(map(str, working)) or "Waiting"
        return (
            f"{names}. {self.finished_count} of the {self.started_count} steps that are planned "
            "so far are done."
        )


class _Scope(NamedTuple):
    run_progress: RunProgress
    activity: Activity | None = None


_current_scope: ContextVar[_Scope | None] = ContextVar("progress_scope", default=None)


@contextlib.contextmanager
def track_progress(log: Callable[[str], object]) -> Iterator[RunProgress]:
    """Report a flow run's status from a background thread while the context is active."""
    run_progress = RunProgress(log)
    has_ended = threading.Event()

    def report_periodically() -> None:
        last_heartbeat_time = time.monotonic()
        while not has_ended.wait(_REFRESH_SECONDS):
            is_due = time.monotonic() - last_heartbeat_time > HEARTBEAT_SECONDS
            status = run_progress.format_status()
            TERMINAL_LOGGER.info(status, extra={"kind": "working", "is_due": is_due})
            if is_due:
                last_heartbeat_time = time.monotonic()
                log(f"Still working: {status}")

    with _current_scope.set(_Scope(run_progress)):
        threading.Thread(target=copy_context().run, args=[report_periodically], daemon=True).start()
        try:
            yield run_progress
        finally:
            has_ended.set()


@contextlib.contextmanager
def track_activity(name: str) -> Iterator[None]:
    """Register the block as the running task `name`, and report the duration on success."""
    scope = _current_scope.get()
    if scope is None:
        yield
        return
    run_progress = scope.run_progress
    activity = Activity(name)
    run_progress.activities.add(activity)
    try:
        with _current_scope.set(_Scope(run_progress, activity)):
            yield
    finally:
        run_progress.activities.discard(activity)
    if activity.start_time:
        seconds = time.monotonic() - activity.start_time
        if seconds >= _MIN_LOGGED_SECONDS:
            run_progress.log(f"Done in {seconds:.1f} s: {name}.")
            TERMINAL_LOGGER.info(name, extra={"kind": "done", "seconds": seconds})


def mark_started(announce: bool = True) -> None:
    """Record the current task's start time, and log the start if `announce` is true."""
    scope = _current_scope.get()
    if scope and scope.activity and not scope.activity.start_time:
        scope.activity.start_time = time.monotonic()
        if announce:
            scope.run_progress.log(f"Starting: {scope.activity.name}.")


def set_detail(text: str) -> None:
    """Set the current task's progress detail in the status line to `text`."""
    scope = _current_scope.get()
    if scope and scope.activity:
        scope.activity.detail = text


def report_finding(sentence: str) -> None:
    """Write `sentence` to the run's log and the terminal, unless `sentence` is empty."""
    scope = _current_scope.get()
    if sentence and scope:
        scope.run_progress.log(sentence)
        TERMINAL_LOGGER.info(sentence, extra={"kind": "found"})
