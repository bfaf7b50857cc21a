"""Tests of the acquisition, renewal and expiry of leases."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from harness.services import wait_until
from nightrec.schemas import StoreError, layout
from nightrec.tasks.store import leases, open_store, retention
from nightrec.tasks.store.leases import LEASE_TTL_SECONDS, Lease, lease_release

RELEASE = "2026-01-01-abc"


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"))


@pytest.fixture
def clock(monkeypatch):
    """Patch `leases.time` and return the fake clock, whose attribute `now` is the current time."""
    fake_clock = SimpleNamespace(now=time.time())
    fake_clock.time = lambda: fake_clock.now
    monkeypatch.setattr(leases, "time", fake_clock)
    return fake_clock


@pytest.fixture
def try_acquire_lease():
    """Return a function that tries to acquire a lease, which is released after the test."""
    created_leases = []

    def acquire_lease(store, resource="nightly"):
        lease = Lease(store, resource)
        created_leases.append(lease)
        return lease if lease.try_acquire() else None

    yield acquire_lease
    for lease in created_leases:
        lease.release()


def can_delete_release(store):
    with lease_release(store, RELEASE, "delete") as is_acquired:
        return is_acquired


def test_shared_lease_blocks_deletion_until_all_holders_release_it(location):
    store = open_store(location)
    with lease_release(store, RELEASE, "serve"):
        with lease_release(store, RELEASE, "serve") as is_acquired:
            assert is_acquired
        assert not can_delete_release(store)
    assert can_delete_release(store)


def test_exclusive_lease_is_acquired_once_under_contention(location, try_acquire_lease):
    store = open_store(location)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(try_acquire_lease, [store] * 6))
    assert len(list(filter(None, results))) == 1


def test_leases_on_different_resources_do_not_conflict(store, try_acquire_lease):
    assert try_acquire_lease(store, "nightly")
    assert try_acquire_lease(store, "tune")


@pytest.mark.parametrize("direction", [1, -1])
def test_lease_that_is_not_renewed_expires(store, clock, try_acquire_lease, direction):
    try_acquire_lease(store)
    clock.now += direction * (LEASE_TTL_SECONDS - 1)
    assert not try_acquire_lease(store)
    clock.now += direction * 2
    assert try_acquire_lease(store)


def test_renewal_extends_the_lease_after_a_store_outage(
    store, clock, try_acquire_lease, monkeypatch
):
    monkeypatch.setattr(leases, "RENEWAL_INTERVAL_SECONDS", 0.01)
    try_acquire_lease(store)
    renewal_failed = threading.Event()

    def fail_update(*_):
        renewal_failed.set()
        raise StoreError("SlowDown")

    with monkeypatch.context() as patch:
        patch.setattr(store, "update", fail_update)
        assert renewal_failed.wait(10)
        clock.now += 2 * LEASE_TTL_SECONDS
    wait_until(lambda: str(clock.now).encode() in store.read(layout.LEASES), seconds=10)
    assert not try_acquire_lease(store)


def test_release_of_an_expired_lease_does_not_affect_its_successor(store, clock, try_acquire_lease):
    expired_lease = try_acquire_lease(store)
    clock.now += 2 * LEASE_TTL_SECONDS
    try_acquire_lease(store)
    expired_lease.release()
    assert not try_acquire_lease(store)


def test_corrupt_lease_table_is_reset(store, try_acquire_lease):
    store.write(layout.LEASES, b"{")
    assert try_acquire_lease(store)


def test_lease_file_of_version_0_2_0_does_not_block_deletion(store):
    store.write(f"holds/{RELEASE}", f"serve {time.time():.0f}".encode())
    assert can_delete_release(store)


def test_retention_deletes_lease_files_of_version_0_2_0(project):
    project.store.write(f"holds/{RELEASE}", b"serve 0")
    os.utime(project.store.get_location(f"holds/{RELEASE}"), (0, 0))
    retention.delete_expired_objects(project.store, project.config)
    assert project.store.list_keys("holds/") == []
