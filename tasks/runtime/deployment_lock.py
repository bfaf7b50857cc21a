"""Mutual exclusion of a deployment's runs, since all missed runs start at once after an outage.

A lease in the store excludes runs on every machine. A file lock is held together with the lease:
the kernel releases the file lock when the holding process exits, which proves to the next run on
the same machine that the previous holder has terminated. Prefect's concurrency slots are not used,
because they stay occupied if the Prefect server restarts during a run.
"""

import contextlib
import fcntl
import time
from collections.abc import Callable, Iterator
from typing import IO

from nightrec.schemas import NightrecError, StoreError
from nightrec.tasks.runtime.server import get_private_directory
from nightrec.tasks.store import Store
from nightrec.tasks.store.leases import LEASE_TTL_SECONDS, Lease, revoke_lease

POLL_INTERVAL_SECONDS = 2.0


@contextlib.contextmanager
def lock_deployment(
    store: Store, flow_name: str, deployment_id: object, log: Callable[[str], object]
) -> Iterator[Lease]:
    """Acquire the lease on `flow_name` in `store`, waiting if necessary, and yield the lease.

    Args:
        store: The run's store.
        flow_name: Names the lease, so that two deployments of one flow also exclude each other.
        deployment_id: Names the file lock.
        log: Receives a message if the run has to wait.

    Raises:
        StoreError: If the store fails, or if the block fails after the lease was lost.
    """
    lease = Lease(store, flow_name)
    waiting_message = f"Waiting for another {flow_name} run to end."
    with _open_lock_file(deployment_id) as lock_file:
        _wait_until(lambda: _try_lock(lock_file), lambda: log(waiting_message))
        lock_file.seek(0)
        if previous_holder_id := lock_file.read():
            revoke_lease(store, previous_holder_id)
        lock_file.truncate(0)
        lock_file.write(lease.holder_id)
        lock_file.flush()
        try:
            _wait_until(lease.try_acquire, lambda: log(waiting_message))
            yield lease
        except NightrecError:
            if not lease.is_lost:
                raise
            raise StoreError(
                f"This run could not renew its lease in {store.get_location()} for "
                f"{LEASE_TTL_SECONDS:g} seconds, and another {flow_name} run acquired it.",
                hint="Check the connection to the store and the machines' clocks.",
            ) from None
        finally:
            lease.release()


def is_running(deployment_id: object) -> bool:
    """Return whether a run of the deployment is in progress or waiting on this machine."""
    with _open_lock_file(deployment_id) as lock_file:
        return not _try_lock(lock_file)


def _wait_until(try_acquire: Callable[[], bool], on_wait: Callable[[], object]) -> None:
    if try_acquire():
        return
    on_wait()
    while not try_acquire():
        time.sleep(POLL_INTERVAL_SECONDS)


def _try_lock(lock_file: IO[str]) -> bool:
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _open_lock_file(deployment_id: object) -> IO[str]:
    """Open the lock file of `deployment_id`, which contains the last local lease holder's id."""
    return (get_private_directory() / f"{deployment_id}.lock").open("a+")
