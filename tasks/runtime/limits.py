"""A run's limits of time, threads and memory, enforced by the tasks in one process."""

import contextlib
import ctypes
import math
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import ContextVar, copy_context

from polars.exceptions import PanicException

from nightrec.schemas.errors import CrashError, NightrecError, TimedOutError
from nightrec.schemas.manifest import TaskTiming

POLL_SECONDS = 0.2  # How often a waiting thread checks whether the run has stopped.
_THREAD_EXIT_TIMEOUT_SECONDS = 5
_MEMORY_SHARE_TOLERANCE = 1e-9  # Absorbs the rounding of repeated additions.
_MIN_TRIM_SECONDS = 0.5  # Free memory is returned to the system only after a longer task.

# glibc keeps what each thread has freed, which adds up over a run. Other C libraries lack the call.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class ResourceLimits:
    """A deadline, and budgets of threads and memory from which tasks reserve.

    Args:
        threads: The thread budget.
        max_minutes: The time limit.
        elapsed_seconds: The part of the time limit that has already been used.

    Attributes:
        deadline: The expiry time, on the `time.monotonic` clock.
        memory_limit_bytes: The --memory-limit of the Dask worker, if set.
    """

    memory_limit_bytes: int | None = None

    def __init__(
        self, threads: int, max_minutes: float = math.inf, elapsed_seconds: float = 0
    ) -> None:
        self.deadline = time.monotonic() + 60 * max_minutes - elapsed_seconds
        self._max_minutes = max_minutes
        self._is_stopped = False
        self._thread_budget = threads
        self._free_threads = threads
        self._free_memory_share = 1.0
        self._queue_lock = threading.Lock()  # Keeps small requests from overtaking a large one.
        self._released = threading.Condition()

    def stop(self) -> None:
        """Cancel the unfinished tasks, which raise at their next `raise_if_stopped` call."""
        self._is_stopped = True

    def raise_if_stopped(self) -> None:
        """Raise an error if the deadline has passed or `stop` was called.

        Raises:
            TimedOutError: If the deadline has passed.
            NightrecError: If `stop` was called.
        """
        if time.monotonic() > self.deadline:
            raise TimedOutError(
                f"The run passed its limit of {self._max_minutes:g} minutes and was ended. "
                "Nothing was lost.",
                hint="If it needs longer, raise compute.max_minutes.",
            )
        if self._is_stopped:
            raise NightrecError("The run ended before this task did.")

    @contextlib.contextmanager
    def reserve(self, threads: int, memory_share: float) -> Iterator[None]:
        """Reserve `threads` and `memory_share` of available memory, blocking until free.

        A request that exceeds a budget is clamped to that budget.
        """
        threads = min(threads, self._thread_budget)
        memory_share = min(memory_share, 1.0)
        with self._queue_lock, self._released:
            while (
                self._free_threads < threads
                or self._free_memory_share < memory_share - _MEMORY_SHARE_TOLERANCE
            ):
                self.raise_if_stopped()
                self._released.wait(POLL_SECONDS)
            self._free_threads -= threads
            self._free_memory_share -= memory_share
        try:
            yield
        finally:
            with self._released:
                self._free_threads += threads
                self._free_memory_share += memory_share
                self._released.notify()


current_limits: ContextVar[ResourceLimits] = ContextVar("resource_limits")


def reserve_resources(threads: int, memory_share: float) -> contextlib.AbstractContextManager[None]:
    """Reserve `threads` and `memory_share` from the current run's limits. A no-op outside a run."""
    return current_limits.get(ResourceLimits(threads)).reserve(threads, memory_share)


def run_with_timeout[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in a daemon thread, and abandon that thread if the run stops.

    Prefect's built-in timeout cannot interrupt a blocked thread.

    Raises:
        TimedOutError: If the run's deadline passes first.
        CrashError: In place of an unexpected error, whose message could quote personal data.
    """
    run_limits = current_limits.get(ResourceLimits(1))
    future = Future[Result]()

    def call_function() -> None:
        try:
            future.set_result(function())
        except NightrecError as error:
            future.set_exception(error)
        except (Exception, PanicException) as error:
            future.set_exception(CrashError.from_exception(error))
        except BaseException as error:
            future.set_exception(error)

    run_limits.raise_if_stopped()
    thread = threading.Thread(target=copy_context().run, args=[call_function], daemon=True)
    thread.start()
    try:
        while wait([future], POLL_SECONDS).not_done:
            run_limits.raise_if_stopped()
    finally:
        if not future.done():
            _interrupt_thread(thread)
    return future.result()


def _interrupt_thread(thread: threading.Thread) -> None:
    """Raise SystemExit in `thread` asynchronously, at the thread's next Python instruction."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
    )
    thread.join(_THREAD_EXIT_TIMEOUT_SECONDS)


@contextlib.contextmanager
def measure_task() -> Iterator[TaskTiming]:
    """Yield a `TaskTiming` that is set on exit to the duration and the process's peak memory."""
    timing = TaskTiming(name="", seconds=0, peak_mb=0)
    start_time = time.perf_counter()
    yield timing
    timing.seconds = round(time.perf_counter() - start_time, 3)
    if _malloc_trim and timing.seconds > _MIN_TRIM_SECONDS:
        _malloc_trim(0)
    units_per_megabyte = 1e6 if sys.platform == "darwin" else 1e3
    timing.peak_mb = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_megabyte)
