"""Tests that task concurrency is limited by the thread and memory budgets."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.projects import QUICK, Project
from nightrec.recmodels.members.dual_gcn import DualGCNMember
from nightrec.recmodels.members.slim import SlimMember
from nightrec.tasks.runtime.limits import ResourceLimits


@pytest.mark.parametrize(
    ("thread_count", "memory_share", "is_concurrent"),
    [(1, 0.5, True), (2, 0, False), (1, 0.6, False)],
)
def test_two_tasks_run_concurrently_only_within_both_budgets(
    thread_count, memory_share, is_concurrent
):
    limits = ResourceLimits(threads=2)
    barrier = threading.Barrier(2)

    def wait_for_other_task(_):
        with (
            limits.reserve(thread_count, memory_share),
            contextlib.suppress(threading.BrokenBarrierError),
        ):
            barrier.wait(timeout=30 if is_concurrent else 0.5)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(wait_for_other_task, range(2)))

    assert barrier.broken != is_concurrent


@pytest.mark.parametrize(("member_gigabytes", "is_concurrent"), [(0.1, True), (5, False)])
def test_independent_members_are_fitted_concurrently_only_if_both_fit_in_memory(
    server, tmp_path, monkeypatch, member_gigabytes, is_concurrent
):
    barrier = threading.Barrier(2)

    def add_barrier(original_fit):
        def fit_member_after_barrier(fold, settings, context):
            if context.stage == "final":
                with contextlib.suppress(threading.BrokenBarrierError):
                    barrier.wait(timeout=60 if is_concurrent else 3)
            return original_fit(fold, settings, context)

        return fit_member_after_barrier

    for member_class in (SlimMember, DualGCNMember):
        monkeypatch.setattr(member_class, "fit", add_barrier(member_class.fit))
        monkeypatch.setattr(member_class, "memory", lambda *_: {"size": 1e9 * member_gigabytes})
    models = {**QUICK, "use": ["slim", "dual_gcn"]}

    Project.create_shop(tmp_path, models=models, compute={"threads": 2, "memory_gb": 10}).run()

    assert barrier.broken != is_concurrent
