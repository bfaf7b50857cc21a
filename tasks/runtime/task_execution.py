"""Declaring functions as Prefect tasks, and tracking the tasks that a flow run has started.

A task is used in one of three ways:

    task(run, ...)           runs it now and returns its result
    task.submit(run, ...)    starts it in the background and returns a future
    task.function(run, ...)  calls the plain function, with no flow and no Prefect server

Futures are never awaited implicitly. A flow must call `wait_for_tasks` or `wait_for_result`.
"""

import contextlib
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, Concatenate, NamedTuple, cast

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.futures import PrefectFuture, PrefectWrappedFuture
from prefect.utilities.engine import link_state_to_task_run_result
from threadpoolctl import threadpool_limits

from nightrec.schemas import StoreError
from nightrec.schemas.errors import UnfinishedError
from nightrec.schemas.manifest import TaskTiming
from nightrec.tasks.runtime import cache, limits, progress, workers
from nightrec.tasks.runtime.cache import CachedResult
from nightrec.tasks.runtime.cluster import ExecutionBackend
from nightrec.tasks.runtime.run import Run
from nightrec.tasks.runtime.workers import WorkerInput

type TaskFunction[**Parameters, Result] = Callable[Concatenate[Run, Parameters], Result]
type CachedFuture[Value] = PrefectFuture[CachedResult[Value]]
type FailureCheck = Callable[[Any], str | None]

RETRY_DELAYS_SECONDS = [1.0, 5.0]  # Before each retry of a task that raised a StoreError.


class NonFatalTaskError(UnfinishedError):
    """Marks a task run as failed in Prefect, while the flow continues with the task's result."""


class TaskCall:
    """The execution context of a task run, passed alongside the task function's arguments.

    `TaskCall` is not a dataclass, because Prefect would search the fields, and so the whole config,
    for futures on every call.

    Attributes:
        run: The run that the task belongs to.
        run_name: The task run's name in Prefect and in progress reports.
        timing_name: The name under which the manifest's `steps` record the task's duration.
        is_submitted: Whether the task runs in the background, in which case the result may already
            be cached.
        worker_requirements: The requirements for Dask workers. None without a cluster.
        estimate_memory: Returns the fraction of a worker's available memory for the task's data.
    """

    def __init__(self, run: Run, run_name: str, timing_name: str, is_submitted: bool) -> None:
        self.run = run
        self.run_name = run_name
        self.timing_name = timing_name
        self.is_submitted = is_submitted
        self.worker_requirements = get_tracker().backend.worker_requirements
        self.estimate_memory = get_tracker().estimate_task_memory


class _Submission(NamedTuple):
    call: TaskCall
    future: PrefectFuture


class TaskTracker:
    """The tasks that one flow run has started.

    Attributes:
        backend: The execution backend.
        progress: The counts of started and finished tasks.
        timings: The timing of each finished task, for the manifest.
        estimate_task_memory: Returns the memory fraction that every task on a Dask worker reserves,
            since each task may load a different fold.
    """

    def __init__(self, backend: ExecutionBackend, run_progress: progress.RunProgress) -> None:
        self.backend = backend
        self.progress = run_progress
        self.timings: list[TaskTiming] = []
        self.estimate_task_memory: workers.MemoryEstimator | None = None
        self._futures_by_digest: dict[str, PrefectFuture] = {}
        self._pending: deque[_Submission] = deque()
        self._results: dict[PrefectFuture, CachedResult] = {}

    def get_future(self, call_digest: str) -> PrefectFuture | None:
        """Return the future of an earlier submission with the same `call_digest`."""
        return self._futures_by_digest.get(call_digest)

    def add_submission(self, call_digest: str, call: TaskCall, future: PrefectFuture) -> None:
        """Register `future`, the result of submitting `call`, under `call_digest`."""
        self.progress.started_count += 1
        self._futures_by_digest[call_digest] = future
        self._pending.append(_Submission(call, future))

    def record_timing(self, call: TaskCall, timing: TaskTiming) -> None:
        """Record the `timing` of `call`, and increment the finished task count."""
        self.timings.append(timing.model_copy(update={"name": call.timing_name}))
        self.progress.finished_count += 1

    def wait_for_submissions(
        self, last: PrefectFuture | None = None
    ) -> dict[PrefectFuture, CachedResult]:
        """Wait for the submitted tasks in order, up to `last` if given, and return all results."""
        while self._pending and last not in self._results:
            call, future = self._pending[0]  # A failed task stays, so every later wait raises too.
            result = self.poll_future(call, future)
            self._pending.popleft()
            self._results[future] = result
            self.record_timing(call, result.timing)
        return self._results

    def poll_future[Result](self, call: TaskCall, future: PrefectFuture[Result]) -> Result:
        """Wait for `future` and return the result, polling the run's time limit."""
        assert isinstance(future, PrefectWrappedFuture)
        with progress.track_activity(call.run_name):
            if self.backend.is_cluster:  # A worker cannot tell this process that it has started.
                progress.mark_started(announce=False)
            while not future.wrapped_future.done():  # `future.state` would call the server.
                limits.current_limits.get().raise_if_stopped()
                future.wait(limits.POLL_SECONDS)
            result = future.result()
        if self.backend.is_cluster:
            # Prefect draws an edge to each task that takes a result, but only tracks results
            # that were computed in this process. No documented interface registers the others.
            link_state_to_task_run_result(future.state, result)
        return result


_current_tracker: ContextVar[TaskTracker] = ContextVar("task_tracker")


def get_tracker() -> TaskTracker:
    """Return the tracker of the current flow run. Unavailable on a Dask worker."""
    return _current_tracker.get()


def wait_for_tasks() -> list[CachedResult]:
    """Wait for every submitted task, and return all results in submission order.

    Raises:
        NightrecError: The error of the first task that failed. A task is submitted after its
            inputs, so that error is the root cause, not a downstream failure.
    """
    return list(get_tracker().wait_for_submissions().values())


def wait_for_result[Value](future: CachedFuture[Value]) -> CachedResult[Value]:
    """Wait for `future` and all earlier submissions, and return the result of `future`."""
    return get_tracker().wait_for_submissions(future)[future]


@contextlib.contextmanager
def track_tasks(run: Run, backend: ExecutionBackend, max_minutes: float) -> Iterator[None]:
    """Track the tasks of `run` on `backend` in the context, and cancel unfinished tasks on exit."""
    run_limits = limits.ResourceLimits(run.compute.threads, max_minutes, backend.startup_seconds)
    with (
        progress.track_progress(partial(get_run_logger().info, "%s")) as run_progress,
        _current_tracker.set(TaskTracker(backend, run_progress)),
        limits.current_limits.set(run_limits),
    ):
        try:
            with threadpool_limits(run.task_compute.threads):
                yield
        finally:
            run_limits.stop()
            cache.free_memory()


class PipelineTask[**Parameters, Result]:
    """A Prefect task that enforces the run's limits, and is retried if the store fails.

    The `pipeline_task` decorator creates instances, and documents the options.

    Attributes:
        function: The plain function.
        prefect_task: The Prefect task that calls `function`.
    """

    def __init__(
        self,
        function: TaskFunction[Parameters, Result],
        name: str,
        run_name: str,
        timing_name: str,
        needs: WorkerInput | None,
        get_failure_message: FailureCheck | None,
    ) -> None:
        self.function = function
        self.__module__ = function.__module__
        self._signature = inspect.signature(function)
        self._run_name = run_name
        self._timing_name = timing_name
        self._needs = needs
        self._get_failure_message = get_failure_message

        # The arguments are passed in one dict. Prefect asks its server for the state of each future
        # that is a parameter itself, but not of one inside a collection.
        def execute_task(call: TaskCall, inputs: dict[str, Any]) -> Result:
            return self._execute_call(call, inputs)

        # Prefect's task key and Dask's dashboard show these names.
        execute_task.__name__ = function.__name__
        execute_task.__qualname__ = function.__qualname__
        self.prefect_task: Task[..., Result] = task(
            name=name,
            description=inspect.getdoc(function),
            task_run_name="{call.run_name}",
            cache_policy=NO_CACHE,  # Prefect's cache cannot recompute a deleted input.
            persist_result=False,
            retries=len(RETRY_DELAYS_SECONDS),
            retry_delay_seconds=RETRY_DELAYS_SECONDS,
            retry_condition_fn=_is_store_failure,
        )(execute_task)

    def __reduce__(self) -> str:
        """Pickle the task by qualified name, so that a Dask worker imports the task."""
        return self.function.__qualname__

    def __call__(self, run: Run, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Run the task synchronously: on Dask if all workers can read the input, else locally."""
        tracker = get_tracker()
        call, inputs = self._bind_arguments(run, args, kwargs, is_submitted=False)
        tracker.progress.started_count += 1
        with limits.measure_task() as timing:
            try:
                result = self._dispatch_call(call, inputs)
            except NonFatalTaskError as error:
                result = cast(Result, error.result)
        tracker.record_timing(call, timing)
        return result

    def submit(self, run: Run, /, *args: object, **kwargs: object) -> PrefectFuture[Result]:
        """Start a task that returns a `CachedResult`, in a thread or on the cluster.

        An argument may be a future, or a dict or list of futures. The task then starts when the
        futures have finished, and receives the results. A second submission with equal arguments
        returns the future of the first submission.
        """
        tracker = get_tracker()
        call_digest = cache.compute_digest(self.prefect_task.name, args, kwargs, length=32)
        future = tracker.get_future(call_digest)
        if future is None:
            call, inputs = self._bind_arguments(run, args, kwargs, is_submitted=True)
            future = self._submit_to_backend(call, inputs)
            tracker.add_submission(call_digest, call, future)
        return future

    def _bind_arguments(
        self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any], is_submitted: bool
    ) -> tuple[TaskCall, dict[str, Any]]:
        inputs = dict(self._signature.bind(run, *args, **kwargs).arguments)
        run_name = self._run_name.format_map(inputs)
        timing_name = self._timing_name.format_map(inputs)
        del inputs["run"]
        return TaskCall(run, run_name, timing_name, is_submitted), inputs

    def _submit_to_backend(self, call: TaskCall, inputs: dict[str, Any]) -> PrefectFuture[Result]:
        # `Task.submit` would use the flow's runner, which is fixed before the config is read.
        task_runner = get_tracker().backend.task_runner
        return task_runner.submit(self.prefect_task, {"call": call, "inputs": inputs})

    def _dispatch_call(self, call: TaskCall, inputs: dict[str, Any]) -> Result:
        tracker = get_tracker()
        if self._needs in tracker.backend.readable_inputs:
            # A worker that joined late may not see the files, and raises before it reads any.
            with contextlib.suppress(workers.UnreadableInputError):
                return tracker.poll_future(call, self._submit_to_backend(call, inputs))
        return self.prefect_task(call, inputs)

    def _execute_call(self, call: TaskCall, inputs: dict[str, Any]) -> Result:
        """Call `self.function` with `inputs` in the task run, in the flow's process or a worker."""
        with contextlib.ExitStack() as stack:
            is_on_worker = limits.current_limits.get(None) is None
            if call.worker_requirements and is_on_worker:
                stack.enter_context(
                    workers.enter_worker(
                        call.run, call.worker_requirements, self._needs, call.estimate_memory
                    )
                )
            stack.enter_context(progress.track_activity(call.run_name))
            if not call.is_submitted:
                progress.mark_started(announce=bool(self._needs))
            result = limits.run_with_timeout(partial(self.function, call.run, **inputs))
        if self._get_failure_message and (message := self._get_failure_message(result)):
            raise NonFatalTaskError(message, result)
        return result


def pipeline_task[**Parameters, Result](
    name: str,
    *,
    run_name: str | None = None,
    timing_name: str | None = None,
    needs: WorkerInput | None = None,
    get_failure_message: FailureCheck | None = None,
) -> Callable[[TaskFunction[Parameters, Result]], PipelineTask[Parameters, Result]]:
    """Declare a module-level function, whose first parameter is `run`, as a task.

    Args:
        name: The task's unique name in Prefect.
        run_name: A `str.format` template over the parameters that names each task run.
            The default is `name`.
        timing_name: A template for the name under which the manifest's `steps` sum the durations of
            the task's runs. The default is `name`.
        needs: The input that the task reads: "store", "files" or "sample". If set, a direct call
            runs on a Dask worker that can read that input.
        get_failure_message: Receives the result. If the callback returns a message, the task run
            fails with that message, and the caller still receives the result.
    """

    def declare_task(
        function: TaskFunction[Parameters, Result],
    ) -> PipelineTask[Parameters, Result]:
        return PipelineTask(
            function, name, run_name or name, timing_name or name, needs, get_failure_message
        )

    return declare_task


def _is_store_failure(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, StoreError)
