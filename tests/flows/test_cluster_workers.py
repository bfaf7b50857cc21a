"""Tests of flow runs with absent, late-joining, outdated or multi-threaded Dask workers."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect import flow

from harness.projects import Project
from harness.services import find_free_port, wait_until
from nightrec.flows.lifecycle import create_completed_state, run_flow_body
from nightrec.recmodels.members import Size
from nightrec.schemas import layout
from nightrec.schemas.errors import ConfigError, TimedOutError
from nightrec.tasks.dataset.capacity import estimate_fold_memory_fraction
from nightrec.tasks.ingest import logs
from nightrec.tasks.ingest.tasks import ingest_new_data
from nightrec.tasks.runtime import (
    CachedResult,
    compute_cached,
    get_tracker,
    limits,
    pipeline_task,
    wait_for_tasks,
    workers,
)
from nightrec.tasks.runtime.cluster import open_backend

distributed = pytest.importorskip("distributed", reason='install the extra "dask"')
dask = pytest.importorskip("dask")

# Module-level state for the flow and the in-process workers, because Dask pickles closures.
STATE = {}
LOG = "user,item,time\nann,mug,2025-12-01\nbob,jug,2025-12-02\n"


@pytest.fixture
def cluster():
    """Yield a loopback Dask cluster without workers. `scale` adds workers of 4 threads and 4 GB."""
    with distributed.LocalCluster(
        n_workers=0,
        threads_per_worker=4,
        memory_limit=4e9,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as local_cluster:
        yield local_cluster


@pytest.fixture
def project(cluster, tmp_path):
    project = Project(tmp_path, compute={"dask": cluster.scheduler_address, "max_minutes": 2})
    project.write("first.csv", LOG)
    return project


def scale_cluster(cluster, worker_count):
    # An in-process worker would otherwise inherit the flow's context variables.
    contextvars.Context().run(cluster.scale, worker_count)
    wait_until(lambda: len(cluster.scheduler.workers) == worker_count)


def run_flow(project, function):
    """Call `function(run)` as a flow body for `project`, and return the result or the exception."""
    STATE.update(path=project.path, function=function)
    flow(call_function_in_flow_body)()
    return STATE["result"]


def call_function_in_flow_body():
    def call_function(run):
        return create_completed_state("Done", "", STATE["function"](run))

    STATE["result"] = run_flow_body("nightly", STATE["path"], call_function).data


def test_ingest_waits_for_the_first_worker_to_join(server, cluster, project):
    def add_worker_on_demand():
        wait_until(lambda: cluster.scheduler.tasks)
        cluster.scale(1)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(add_worker_on_demand)
        accounting = run_flow(project, ingest_new_data)
    assert accounting.kept == 2
    assert any(key.startswith("ingest") for key in cluster.scheduler.task_prefixes)


def test_wait_for_a_worker_times_out_at_max_minutes(cluster, project):
    run = project.configure(compute={"max_minutes": 0.001}).run_context
    with (
        pytest.raises(TimedOutError, match="No worker joined"),
        open_backend(run, cluster.scheduler_address),
    ):
        pass
    assert run.store.list_keys(layout.CACHE) == []


def test_unreachable_scheduler_raises_an_error_with_exit_code_1(project):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "100ms"}),
        pytest.raises(workers.ClusterError, match="does not answer") as raised,
        open_backend(project.run_context, f"tcp://127.0.0.1:{find_free_port()}"),
    ):
        pass
    assert raised.value.exit_code == 1


@pytest.mark.parametrize("has_pending_task", [False, True])
def test_scheduler_shutdown_fails_the_run_with_exit_code_1(
    server, cluster, project, has_pending_task
):
    def stop_scheduler_then_ingest(run):
        if has_pending_task:
            scale_cluster(cluster, 0)
            occupy_slot_task.submit(run, 0, 0)
        cluster.close()
        return ingest_new_data(run)

    scale_cluster(cluster, 1)
    with dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        error = run_flow(project, stop_scheduler_then_ingest)
    assert "Dask scheduler" in str(error)
    assert error.exit_code == 1


def patch_worker_function(monkeypatch, name, result):
    """Patch `workers.<name>` to return `result` in every thread except the main thread."""
    original = getattr(workers, name)

    def call_original_or_stub(*args):
        is_flow_thread = threading.current_thread() is threading.main_thread()
        return original(*args) if is_flow_thread else result

    monkeypatch.setattr(workers, name, call_original_or_stub)


def test_worker_with_a_different_code_version_is_rejected(cluster, project, monkeypatch):
    scale_cluster(cluster, 1)
    versions = workers.get_code_versions() | {"nightrec.schemas": "older"}
    patch_worker_function(monkeypatch, "get_code_versions", versions)
    with (
        pytest.raises(ConfigError, match=r"nightrec\.schemas is older there"),
        open_backend(project.run_context, cluster.scheduler_address),
    ):
        pass


def run_ingest_on_a_late_worker(cluster, project, monkeypatch, name, result):
    def replace_worker_then_ingest(run):
        scale_cluster(cluster, 0)
        patch_worker_function(monkeypatch, name, result)
        scale_cluster(cluster, 1)
        return ingest_new_data(run)

    scale_cluster(cluster, 1)
    return run_flow(project, replace_worker_then_ingest)


def test_late_worker_with_a_different_code_version_is_rejected(
    server, cluster, project, monkeypatch
):
    error = run_ingest_on_a_late_worker(cluster, project, monkeypatch, "get_code_versions", {})
    assert "runs other code" in str(error)
    assert project.read_events().is_empty()


def test_ingest_runs_in_the_flow_process_if_a_late_worker_lists_no_files(
    server, cluster, project, monkeypatch
):
    original = logs.list_sources

    def list_sources(*args, **kwargs):
        is_on_worker = isinstance(limits.current_limits.get(None), workers._WorkerTaskLimits)
        return [] if is_on_worker else original(*args, **kwargs)

    monkeypatch.setattr(logs, "list_sources", list_sources)
    accounting = run_ingest_on_a_late_worker(cluster, project, monkeypatch, "list_sources", [])
    assert accounting.kept == 2


class ConcurrencyMeter:
    """Records the peak number of concurrent calls to `occupy_slot`."""

    def __init__(self, expected_count):
        self.barrier = threading.Barrier(expected_count)
        self.active = set()
        self.peak_count = 0

    def occupy_slot(self, index):
        self.active.add(index)
        self.barrier.wait(60)
        time.sleep(0.3)  # Allows a call that exceeds the budget to start.
        self.peak_count = max(self.peak_count, len(self.active))
        self.active.remove(index)


def occupy_meter_slot(index: int) -> int:
    STATE["meter"].occupy_slot(index)
    return index


@pipeline_task("Hold", run_name="Hold {index}")
def occupy_slot_task(run, index, memory_share) -> CachedResult[int]:
    return compute_cached(run, occupy_meter_slot, index, memory_share=memory_share)


@pytest.mark.parametrize(
    ("thread_budget", "memory_share", "event_count", "expected_count"),
    [
        pytest.param(2, 0, 0, 2, id="compute.threads"),
        pytest.param(8, 0, 0, 1, id="the worker's threads"),
        pytest.param(2, 0.6, 0, 1, id="memory of a fit"),
        pytest.param(2, 0, 20_000_000, 1, id="memory of a fold"),
    ],
)
def test_worker_limits_task_concurrency_by_its_thread_and_memory_budgets(
    server, cluster, project, thread_budget, memory_share, event_count, expected_count
):
    def submit_tasks(run):
        size = Size(event_count, users=1, items=1)
        get_tracker().estimate_task_memory = lambda run: estimate_fold_memory_fraction(run, size)
        for index in range(2 * expected_count):
            occupy_slot_task.submit(run, index, memory_share)
        return len(wait_for_tasks())

    meter = ConcurrencyMeter(expected_count)
    STATE["meter"] = meter
    scale_cluster(cluster, 1)
    project.configure(compute={"threads": thread_budget})
    assert run_flow(project, submit_tasks) == 2 * expected_count
    assert meter.peak_count == expected_count
