"""Execution backends: a local thread pool or a Dask cluster."""

import contextlib
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

from prefect.exceptions import MissingContextError
from prefect.logging import get_run_logger
from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from nightrec.recmodels.training import TrainingPlan
from nightrec.schemas import ConfigError, NightrecError, StoreError, layout
from nightrec.schemas.errors import CrashError, TimedOutError
from nightrec.tasks.runtime import code_version, progress, workers
from nightrec.tasks.runtime.run import Run
from nightrec.tasks.runtime.workers import ClusterError, WorkerInput, WorkerRequirements

_POOL_THREADS = 16  # Most of them only wait, for their inputs or for resources.
_WORKER_POLL_SECONDS = 0.5


class ExecutionBackend(NamedTuple):
    """The task runner of a run, and the state of its Dask cluster, if any.

    Attributes:
        task_runner: A thread pool or a Dask cluster.
        readable_inputs: The inputs that every Dask worker can read. Empty without a cluster.
        worker_requirements: The requirements for workers that join later. None without a cluster.
        startup_seconds: The time spent waiting for workers, which counts toward the time limit.
    """

    task_runner: TaskRunner
    readable_inputs: frozenset[WorkerInput] = frozenset()
    worker_requirements: WorkerRequirements | None = None
    startup_seconds: float = 0

    @property
    def is_cluster(self) -> bool:
        """Whether tasks run on Dask workers."""
        return self.worker_requirements is not None


@contextlib.contextmanager
def open_backend(run: Run, address: str | None) -> Iterator[ExecutionBackend]:
    """Yield a thread pool, or the Dask cluster at `address` after a worker is validated.

    Raises:
        ConfigError: If `address` is invalid, or a worker has a different code version or store.
        ClusterError: If the scheduler does not respond, or the connection is lost.
        TimedOutError: If no worker joins within compute.max_minutes.
    """
    code_versions = workers.get_code_versions()  # Reads the plugins' files as they were loaded.
    if not address:
        with ThreadPoolTaskRunner[object](_POOL_THREADS) as thread_pool:
            yield ExecutionBackend(thread_pool)
        return
    start_time = time.monotonic()
    with contextlib.ExitStack() as stack:
        runner = _connect_to_scheduler(stack, address)
        probe_key = layout.get_cache_key(f"probe-{uuid.uuid4().hex}")
        run.store.write(probe_key, b"")
        stack.callback(_delete_probe, run, probe_key)
        for name in _list_unused_members(run):
            del code_versions[f"member {name}"]
        try:
            deadline = start_time + 60 * run.config.compute.max_minutes
            requirements, readable_inputs = _wait_for_valid_workers(
                run, runner.client, probe_key, code_versions, deadline
            )
            startup_seconds = time.monotonic() - start_time
            yield ExecutionBackend(runner, readable_inputs, requirements, startup_seconds)
        except Exception as error:
            is_lost = isinstance(error, CancelledError) or runner.client.status != "running"
            if is_lost and not isinstance(error, NightrecError):
                raise ClusterError(
                    f"The connection to the Dask scheduler at {address} was lost. Nothing was "
                    "lost from the store.",
                    hint="Run again when the scheduler is back.",
                ) from None
            raise


def _connect_to_scheduler(stack: contextlib.ExitStack, address: str) -> Any:
    try:
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise ConfigError(
            'compute.dask needs the extra "dask".', hint='Run pip install ".[dask]".'
        ) from None
    runner = stack.enter_context(DaskTaskRunner(address=address))
    try:
        _ = runner.client  # The first access connects.
    except OSError:
        raise ClusterError(
            f"The Dask scheduler at {address} does not answer.",
            hint="Start it and run again, or correct compute.dask.",
        ) from None
    except ValueError:
        raise ConfigError(
            f"compute.dask is {address!r}, which is not an address such as tcp://HOST:8786."
        ) from None
    return runner


def _list_unused_members(run: Run) -> set[str]:
    """Return the installed plugins' members that `run` does not fit, which workers may lack."""
    return (
        code_version.get_plugin_digests().keys()
        - TrainingPlan.from_config(run.config).settings.keys()
    )


def _wait_for_valid_workers(
    run: Run, client: Any, probe_key: str, code_versions: dict[str, str], deadline: float
) -> tuple[WorkerRequirements, frozenset[WorkerInput]]:
    """Wait until `deadline` for workers, validate each, and return the inputs readable by all."""
    while True:
        _wait_for_worker(run, client, deadline)
        input_digests = workers.hash_input_listings(run.config)
        requirements = WorkerRequirements(probe_key, code_versions, input_digests)
        results = client.run(workers.check_worker, run, requirements, on_error="return")
        readable_inputs = []
        for address, result in results.items():
            if isinstance(result, OSError):  # The worker has left.
                continue
            if isinstance(result, Exception):
                raise _translate_worker_error(address, result)
            readable_inputs.append(frozenset(result))
        if readable_inputs:
            return requirements, frozenset.intersection(*readable_inputs)
        _sleep_until_next_poll(run, deadline)


def _wait_for_worker(run: Run, client: Any, deadline: float) -> None:
    if client.nthreads():
        return
    message = f"Waiting for a worker to join the Dask cluster at {run.config.compute.dask}."
    progress.TERMINAL_LOGGER.info(message, extra={"kind": "found"})
    with contextlib.suppress(MissingContextError):
        get_run_logger().info(message)
    # An adaptive cluster starts workers only while the scheduler has a task for them.
    demand = client.submit(int, pure=False)
    while not client.nthreads():
        _sleep_until_next_poll(run, deadline)
    demand.release()


def _sleep_until_next_poll(run: Run, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimedOutError(
            f"No worker joined the Dask cluster at {run.config.compute.dask} within "
            f"compute.max_minutes ({run.config.compute.max_minutes:g}).",
            hint="Start one, and run again.",
        )
    time.sleep(_WORKER_POLL_SECONDS)


def _translate_worker_error(address: str, error: Exception) -> NightrecError:
    if isinstance(error, NightrecError):
        return error
    if isinstance(error, ImportError | AttributeError):  # It could not unpickle the check.
        return ConfigError(
            f"The Dask worker at {address} lacks nightrec or has another version of it.",
            hint=workers.REINSTALL_HINT,
        )
    return CrashError.from_exception(error)


def _delete_probe(run: Run, probe_key: str) -> None:
    with contextlib.suppress(StoreError):  # A later run deletes old cache entries.
        run.store.delete([probe_key])
