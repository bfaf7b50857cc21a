"""Tests of mutual exclusion of flow runs across hosts with a common store and Prefect server."""

import contextlib
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow

from harness.projects import END, Project
from harness.services import wait_until
from nightrec.flows import lifecycle
from nightrec.flows.nightly import nightly
from nightrec.recmodels.members.slim import SlimMember
from nightrec.schemas import layout
from nightrec.tasks.runtime import deployment_lock
from nightrec.tasks.store import leases, open_store
from nightrec.tasks.store.leases import Lease


class WouldWaitError(Exception):
    """Raised instead of blocking when the deployment lock is already held."""


@pytest.fixture
def acquire_machine_lock(tmp_path, monkeypatch):
    """Return a context manager that acquires a deployment lock as `machine_name`.

    The context manager raises `WouldWaitError` if the lock is already held.
    """
    store = open_store(str(tmp_path / "store"))

    def raise_would_wait_error(message):
        raise WouldWaitError(message)

    @contextlib.contextmanager
    def acquire_lock(machine_name):
        home_directory = tmp_path / machine_name
        home_directory.mkdir(exist_ok=True)
        monkeypatch.setattr(deployment_lock, "get_private_directory", lambda: home_directory)
        with deployment_lock.lock_deployment(
            store, "nightly", "deployment-id", raise_would_wait_error
        ):
            yield

    return acquire_lock


def run_flow_as_deployment(project, as_of=END):
    """Run the nightly flow of `project` for `as_of` as a deployment, and return the final state."""
    parameters = {"config": str(project.path), "as_of": as_of}
    with get_client(sync_client=True) as client:
        deployment_id = client.create_deployment(client.create_flow(nightly), uuid.uuid4().hex)
        flow_run = client.create_flow_run_from_deployment(deployment_id, parameters=parameters)
    return run_flow(nightly, flow_run, parameters, return_type="state")


@pytest.mark.parametrize("second_machine", ["a", "b"])
def test_second_run_waits_while_the_first_holds_the_lock(acquire_machine_lock, second_machine):
    with (
        acquire_machine_lock("a"),
        pytest.raises(WouldWaitError),
        acquire_machine_lock(second_machine),
    ):
        pass
    with acquire_machine_lock(second_machine):
        pass


def test_lease_of_a_killed_run_is_revoked_by_the_next_run_on_its_machine(
    acquire_machine_lock, monkeypatch
):
    with monkeypatch.context() as patch:
        # SIGKILL stops the renewals and releases the file lock, but leaves the record in the store.
        patch.setattr(leases, "revoke_lease", lambda *_: None)
        with acquire_machine_lock("a"):
            pass
    with pytest.raises(WouldWaitError), acquire_machine_lock("b"):
        pass
    with acquire_machine_lock("a"):
        pass


def test_deployed_run_waits_for_a_run_on_another_machine(server, tmp_path, monkeypatch):
    project = Project.create_shop(tmp_path, models={"use": ["trending"]})
    other_lease = Lease(project.store, "nightly")
    assert other_lease.try_acquire()
    is_waiting = threading.Event()

    def acquire_lock_with_wait_signal(store, flow_name, deployment_id, log):
        return deployment_lock.lock_deployment(
            store, flow_name, deployment_id, lambda _: is_waiting.set()
        )

    monkeypatch.setattr(lifecycle, "lock_deployment", acquire_lock_with_wait_signal)
    monkeypatch.setattr(deployment_lock, "POLL_INTERVAL_SECONDS", 0.05)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_flow_as_deployment, project)
        try:
            wait_until(lambda: is_waiting.is_set() or future.done())
            assert project.store.read(layout.LEDGER) is None
        finally:
            other_lease.release()
    assert future.result().name == "Published"


def test_error_hint_of_a_deployed_run_references_the_flow_parameter(server, tmp_path):
    state = run_flow_as_deployment(Project.create_shop(tmp_path), "2001-01-01")
    assert state.message.endswith("Run again with the field `as_of` set to latest.")


def test_failed_lease_renewal_aborts_the_run_before_publishing(server, tmp_path, monkeypatch):
    project = Project.create_shop(tmp_path)
    other_lease = Lease(project.store, "nightly")
    fit_started = threading.Event()
    test_ended = threading.Event()

    def block_fit(*_):
        fit_started.set()
        while not test_ended.wait(0.01):
            pass

    def steal_lease():
        project.store.delete([layout.LEASES])
        return other_lease.try_acquire()

    monkeypatch.setattr(SlimMember, "fit", block_fit)
    monkeypatch.setattr(leases, "RENEWAL_INTERVAL_SECONDS", 0.1)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_flow_as_deployment, project)
        try:
            wait_until(fit_started.is_set)
            wait_until(steal_lease)
            state = future.result(timeout=60)
        finally:
            test_ended.set()
            other_lease.release()
    assert state.name == "Crashed"
    assert "could not renew its lease" in state.message
    assert project.live_release is None
