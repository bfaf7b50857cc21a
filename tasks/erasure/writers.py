"""A registry of the commands that are writing user data, which could undo a concurrent erasure."""

import contextlib
from collections.abc import Iterator

from nightrec.tasks.store import Store, leases

_RESOURCE = "user data"


@contextlib.contextmanager
def register_writer(store: Store) -> Iterator[None]:
    """Register this process as a writer of `store` for the duration of the block.

    The registration is a shared lease, which expires if the process is killed.
    """
    lease = leases.Lease(store, _RESOURCE, shared_mode="write")
    lease.try_acquire()  # It cannot fail, since all holders have the same mode.
    try:
        yield
    finally:
        lease.release()


def list_writers(store: Store) -> list[str]:
    """Return the holder ids of the unexpired writer leases in `store`."""
    return leases.list_holders(store, _RESOURCE)
