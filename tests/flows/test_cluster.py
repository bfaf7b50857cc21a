"""Tests that a nightly run on a Dask cluster produces the same release as a local run."""

from types import SimpleNamespace

import polars as pl
import pytest

from harness.projects import Project
from harness.services import run_dask_cluster
from nightrec.schemas.errors import ConfigError
from nightrec.tasks.runtime import workers

distributed = pytest.importorskip("distributed", reason='install the extra "dask"')
prefect_dask = pytest.importorskip("prefect_dask")

pytestmark = pytest.mark.xdist_group("cluster")


def run_flow_on_cluster(directory, address, on_submit, **sections):
    """Run the nightly flow on the cluster at `address`, and return the project and the manifest.

    The log is split into three files. `on_submit(task, future)` is called for each submitted task.
    """
    project = Project.create_shop(directory, compute={"dask": address}, **sections)
    rows = pl.read_csv(project.directory / "logs/all.csv", infer_schema=False)
    for index, chunk in enumerate(rows.iter_slices(5000)):
        project.write(f"{index}.csv" if index else "all.csv", chunk)
    original_submit = prefect_dask.DaskTaskRunner.submit

    def submit_task_with_callback(runner, task, *arguments):
        future = original_submit(runner, task, *arguments)
        on_submit(task, future)
        return future

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefect_dask.DaskTaskRunner, "submit", submit_task_with_callback)
        return project, project.run().manifest


@pytest.fixture(scope="module")
def local_and_cluster_runs(server, tmp_path_factory):
    """Return the results of a local run, and of a run on in-process Dask workers over TCP."""
    models = {"use": ["trending"]}
    local_project = Project.create_shop(tmp_path_factory.mktemp("local"), models=models)
    local_manifest = local_project.run().manifest
    task_names = set()
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit=0,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        project, manifest = run_flow_on_cluster(
            tmp_path_factory.mktemp("cluster"),
            cluster.scheduler_address,
            lambda task, _: task_names.add(task.name),
            models=models,
        )
    return SimpleNamespace(
        local_project=local_project,
        local_manifest=local_manifest,
        project=project,
        manifest=manifest,
        task_names=task_names,
    )


def test_cluster_run_publishes_the_same_lists_as_a_local_run(local_and_cluster_runs):
    assert local_and_cluster_runs.project.read_table().equals(
        local_and_cluster_runs.local_project.read_table()
    )


def test_parallel_ingest_row_counts_match_a_local_run(local_and_cluster_runs):
    expected = local_and_cluster_runs.local_manifest.accounting.model_copy(
        update={"files": 3, "skipped": 3}
    )
    assert local_and_cluster_runs.manifest.accounting == expected


def test_compute_intensive_tasks_are_submitted_to_the_cluster(local_and_cluster_runs):
    assert local_and_cluster_runs.task_names >= {
        "Ingest files",
        "Load and split by time",
        "Build the fold",
        "Fit a member",
        "Score",
        "Make lists",
        "Gate",
        "Write the release",
    }


def test_worker_without_access_to_the_store_is_rejected(tmp_path):
    requirements = workers.WorkerRequirements("work/probe-missing", {}, {})
    with pytest.raises(ConfigError, match="cannot reach"):
        workers.check_worker(
            Project(tmp_path).run_context, requirements, SimpleNamespace(address="a")
        )


@pytest.mark.drill
def test_lists_are_unchanged_if_a_worker_process_is_killed(server, bucket, tmp_path):
    models = {"use": ["slim", "sequence", "stack"]}
    local_project = Project.create_shop(tmp_path / "local", models=models)
    local_project.run()
    with run_dask_cluster(tmp_path) as (address, worker_processes):

        def kill_worker_after_selection(task, future):
            if task.name == "Choose the model":
                future.wait()
                worker_processes[0].kill()

        project, manifest = run_flow_on_cluster(
            tmp_path / "cluster", address, kill_worker_after_selection, store=bucket, models=models
        )
        assert worker_processes[0].poll() == -9
    assert not any(record.failure for record in manifest.models.values())
    assert project.read_table().equals(local_project.read_table())
