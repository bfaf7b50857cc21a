"""Tests of task submission, waiting and task run names inside a flow run."""

import threading

import pytest
from prefect import flow
from prefect.futures import PrefectFuture

from harness.projects import Project
from nightrec.schemas import ConfigError, DataError
from nightrec.tasks.runtime import (
    CachedResult,
    compute_cached,
    get_tracker,
    pipeline_task,
    wait_for_result,
    wait_for_tasks,
)
from nightrec.tasks.runtime.cluster import open_backend
from nightrec.tasks.runtime.task_execution import track_tasks

RELEASE_EVENT = threading.Event()


def increment_number(number: int) -> int:
    return number + 1


@pipeline_task("Increment", run_name="Increment, {label}", timing_name="Add one, {label}")
def increment_task(run, label, number) -> CachedResult[int]:
    return compute_cached(run, increment_number, number)


@pipeline_task("Block")
def block_task(run, error_message="") -> CachedResult[int]:
    assert RELEASE_EVENT.wait(30)
    if error_message:
        raise DataError(error_message)
    return compute_cached(run, increment_number, 0)


@pipeline_task("Release")
def release_task(run, error_message=""):
    RELEASE_EVENT.set()
    if error_message:
        raise ConfigError(error_message)


@pytest.fixture
def run_function_in_flow(server, tmp_path):
    """Return a function that calls `function(run)` with a `Run`, inside a flow run."""
    RELEASE_EVENT.clear()
    run = Project(tmp_path).run_context

    def run_function_in_flow(function):
        @flow(persist_result=False)
        def call_function():
            with open_backend(run, None) as backend, track_tasks(run, backend, max_minutes=1):
                function(run)

        call_function()

    return run_function_in_flow


def test_submitted_task_receives_the_result_of_a_future(run_function_in_flow):
    def submit_task_chain(run):
        first = increment_task.submit(run, "first", 1)
        second = increment_task.submit(run, "second", first)
        assert isinstance(second, PrefectFuture)
        assert wait_for_result(second).load(run) == 3

    run_function_in_flow(submit_task_chain)


def test_equal_submissions_are_deduplicated_into_one_task_run(run_function_in_flow):
    def submit_task_twice(run):
        assert increment_task.submit(run, "a", 1) is increment_task.submit(run, "a", 1)
        assert len(wait_for_tasks()) == 1

    run_function_in_flow(submit_task_twice)


def test_direct_call_does_not_wait_for_submitted_tasks(run_function_in_flow):
    def submit_then_call_task(run):
        block_task.submit(run)
        release_task(run)
        assert len(wait_for_tasks()) == 1

    run_function_in_flow(submit_then_call_task)


def test_wait_raises_the_error_of_the_earliest_submission(run_function_in_flow):
    def submit_failing_tasks(run):
        blocked = block_task.submit(run, "submitted first")
        release_task.submit(run, "failed first")
        wait_for_result(increment_task.submit(run, "downstream", blocked))

    with pytest.raises(DataError, match="submitted first"):
        run_function_in_flow(submit_failing_tasks)


def test_timing_is_recorded_under_the_timing_name(run_function_in_flow):
    def call_task(run):
        increment_task(run, "{braces}", 1)
        assert [timing.name for timing in get_tracker().timings] == ["Add one, {braces}"]

    run_function_in_flow(call_task)
