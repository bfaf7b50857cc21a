"""Worker-side logic of a Dask run: compatibility checks, and thread and memory budgets.

A worker can join at any time, so each worker is checked before its first task of a run.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any, Literal, override

from cachetools import LRUCache
from threadpoolctl import threadpool_limits

from nightrec.recmodels.algorithms.torch_environment import configure_torch_environment
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.schemas import Config, ConfigError, NightrecError, StoreError
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.runtime import code_version, environment, limits, prefect_logs
from nightrec.tasks.runtime.cache import compute_digest
from nightrec.tasks.runtime.run import Run

# What a task reads: the store, the log and table files, or the unbiased sample.
WorkerInput = Literal["store", "files", "sample"]
# Returns the fraction of a worker's available memory that the data of any one task takes.
MemoryEstimator = Callable[[Run], float]

REINSTALL_HINT = "Install the same packages on every worker, and restart it."
_MAX_CONCURRENT_RUNS = 256


class ClusterError(NightrecError):
    """The Dask scheduler or a worker is unavailable. A retry may succeed."""


class UnreadableInputError(ClusterError):
    """A worker's listing of a task's input files differs from the flow process's listing."""


@dataclass(frozen=True)
class WorkerRequirements:
    """The requirements that every Dask worker must satisfy during a run.

    Attributes:
        probe_key: An empty object in the store, unique to the run, that the worker must find.
        code_versions: The result of `get_code_versions`, which must be equal on the worker.
        input_digests: The result of `hash_input_listings`. A worker reads only the inputs whose
            digest is equal on that worker.
    """

    probe_key: str
    code_versions: dict[str, str]
    input_digests: dict[WorkerInput, str]


@dataclass(frozen=True)
class _Session:
    """One run's state on one worker."""

    readable_inputs: frozenset[WorkerInput]
    run_limits: limits.ResourceLimits
    process_limits: limits.ResourceLimits  # Shared by all runs.


_sessions: LRUCache[tuple[str, str], _Session] = LRUCache(_MAX_CONCURRENT_RUNS)
_sessions_lock = threading.Lock()


def get_code_versions() -> dict[str, str]:
    """Return the versions and digests that must be equal on a worker and the flow's process.

    Local version labels are dropped, so that workers may have another build of torch.
    """
    load_member_classes()  # Raises ConfigError for a broken plugin.
    versions = {name: text.partition("+")[0] for name, text in code_version.CORE_VERSIONS.items()}
    for name, digest in code_version.get_plugin_digests().items():
        versions[f"member {name}"] = digest
    return versions


def hash_input_listings(config: Config) -> dict[WorkerInput, str]:
    """Hash the names and ETags of the input files of `config`, as listed on this machine."""
    sample_path = config.evaluation.unbiased_sample
    configs_by_input: dict[WorkerInput, list[SourceConfig | None]] = {
        "files": [config.logs, config.items, config.user_table],
        "sample": [SourceConfig(path=sample_path) if sample_path else None],
    }
    digests = {}
    for input_name, source_configs in configs_by_input.items():
        with contextlib.suppress(NightrecError):
            listing = {
                (source.name, source.etag)
                for source_config in filter(None, source_configs)
                for source in list_sources(source_config, [config.store])
            }
            digests[input_name] = compute_digest(sorted(listing))
    return digests


def check_worker(
    run: Run, requirements: WorkerRequirements, dask_worker: Any
) -> frozenset[WorkerInput]:
    """Validate `dask_worker` in the worker process, and return the names of its readable inputs.

    Raises:
        ConfigError: If the worker's code versions differ from `requirements.code_versions`, or the
            worker's store lacks `requirements.probe_key`.
        ClusterError: If the store fails.
    """
    return _open_session(run, requirements, dask_worker).readable_inputs


def can_read_input(input_name: WorkerInput) -> bool:
    """Return whether the current process lists the same `input_name` files as the flow."""
    task_limits = limits.current_limits.get(None)
    if not isinstance(task_limits, _WorkerTaskLimits):
        return True
    return input_name in task_limits.session.readable_inputs


@contextlib.contextmanager
def enter_worker(
    run: Run,
    requirements: WorkerRequirements,
    input_name: WorkerInput | None,
    estimate_memory: MemoryEstimator | None,
) -> Iterator[None]:
    """Apply the current Dask worker's checks and resource budgets to the task in the block.

    Raises:
        ClusterError: If the worker joined after the run began, and fails validation.
        UnreadableInputError: If the worker cannot read the inputs that `input_name` names.
    """
    worker = import_module("distributed").get_worker()
    prefect_logs.install_log_filter()
    try:
        session = _open_session(run, requirements, worker)
    except ConfigError as error:
        raise ClusterError(
            f"A worker joined during the run and was refused. {error.message}", hint=error.hint
        ) from None
    if input_name and input_name not in session.readable_inputs:
        raise UnreadableInputError(
            f"The Dask worker at {worker.address} does not see the input files.", hint="Run again."
        )
    threadpool_limits(run.task_compute.threads)  # BLAS rounds differently with more threads.
    task_limits = _WorkerTaskLimits(run, session, worker, estimate_memory)
    with limits.current_limits.set(task_limits):
        yield


class _WorkerTaskLimits(limits.ResourceLimits):
    """Task limits that reserve from both the run's budget and the worker's process budget."""

    def __init__(
        self, run: Run, session: _Session, worker: Any, estimate_memory: MemoryEstimator | None
    ) -> None:
        super().__init__(worker.state.nthreads)
        self.memory_limit_bytes = worker.memory_manager.memory_limit
        self._run = run
        self._estimate_memory = estimate_memory
        self.session = session

    @override
    @contextlib.contextmanager
    def reserve(self, threads: int, memory_share: float) -> Iterator[None]:
        if self._estimate_memory:
            memory_share += self._estimate_memory(self._run)
        with (
            self.session.run_limits.reserve(threads, 0),
            self.session.process_limits.reserve(threads, memory_share),
        ):
            yield


@cache
def _get_process_limits(thread_count: int) -> limits.ResourceLimits:
    return limits.ResourceLimits(thread_count)


def _open_session(run: Run, requirements: WorkerRequirements, worker: Any) -> _Session:
    session_key = (requirements.probe_key, worker.address)
    with _sessions_lock:
        if session_key not in _sessions:
            environment.configure_process()  # The worker reports to Prefect between tasks too.
            _require_equal_code(requirements, worker.address)
            _require_store(run, requirements, worker.address)
            configure_torch_environment()
            import_module("torch")  # scipy and polars fail on a partly imported torch.
            readable_inputs: set[WorkerInput] = {"store"}
            for input_name, digest in hash_input_listings(run.config).items():
                if requirements.input_digests.get(input_name) == digest:
                    readable_inputs.add(input_name)
            _sessions[session_key] = _Session(
                frozenset(readable_inputs),
                run_limits=limits.ResourceLimits(
                    run.config.compute.threads or worker.state.nthreads
                ),
                process_limits=_get_process_limits(worker.state.nthreads),
            )
        return _sessions[session_key]


def _require_equal_code(requirements: WorkerRequirements, address: str) -> None:
    versions = get_code_versions()
    differences = [
        f"{name} is {versions.get(name, 'missing')} there and {expected} here"
        for name, expected in requirements.code_versions.items()
        if versions.get(name) != expected
    ]
    if differences:
        raise ConfigError(
            f"The Dask worker at {address} runs other code than the flow: "
            f"{'; '.join(differences)}.",
            hint=REINSTALL_HINT,
        )


def _require_store(run: Run, requirements: WorkerRequirements, address: str) -> None:
    message = f"The Dask worker at {address} cannot reach the store {run.config.store}."
    try:
        is_visible = run.store.read(requirements.probe_key) is not None
    except StoreError as error:
        raise ClusterError(f"{message} {error.message}", hint=error.hint) from None
    except NightrecError:
        is_visible = False
    if not is_visible:
        raise ConfigError(
            message,
            hint="Use a store in S3 and give the workers its credentials, or mount it at the same "
            "path on each.",
        )
