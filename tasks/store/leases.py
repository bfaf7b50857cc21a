"""Leases: mutual exclusion between processes that share only the store.

All leases are in one document that is changed by compare-and-swap, so releasing a lease never
needs a conditional delete. The holder renews its lease from a thread. The lease of a killed
process expires.

`lease_release` uses a lease to keep a release from being deleted while it is made live.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Literal

from pydantic import BaseModel

from nightrec.schemas import StoreError, layout
from nightrec.schemas.documents import VersionedDocument
from nightrec.schemas.errors import CorruptDataError
from nightrec.tasks.store.base import Store

# The difference between TTL and renewal interval tolerates clock skew and store outages.
LEASE_TTL_SECONDS = 180.0
RENEWAL_INTERVAL_SECONDS = 20.0


class LeaseRecord(BaseModel):
    """The stored state of one holder's lease.

    Attributes:
        resource: The name of the leased resource.
        shared_mode: Holders with the same mode share the resource. None is exclusive.
        renewed_at: The time of the last renewal, in seconds since the epoch by the holder's clock.
    """

    resource: str
    shared_mode: str | None
    renewed_at: float

    def is_expired(self) -> bool:
        """Return whether `renewed_at` is more than `LEASE_TTL_SECONDS` from the current time.

        A future timestamp expires too, so clock skew cannot block other holders indefinitely.
        """
        return abs(time.time() - self.renewed_at) > LEASE_TTL_SECONDS

    def conflicts_with(self, other: LeaseRecord) -> bool:
        """Return whether this lease and `other` cannot be held at the same time."""
        if self.resource != other.resource:
            return False
        return self.shared_mode is None or self.shared_mode != other.shared_mode


class LeaseTable(VersionedDocument):
    """The document that contains all leases of a store, keyed by holder id."""

    format_version: int = layout.LEASES_VERSION
    holders: dict[str, LeaseRecord] = {}


class Lease:
    """One holder's lease on `resource`.

    Args:
        store: The store that contains the lease table.
        resource: The name of the leased resource.
        shared_mode: Holders with the same mode share the resource. None is exclusive.

    Attributes:
        is_lost: Whether the lease expired and a conflicting holder then acquired the resource.
        on_lost: Called from the renewal thread when `is_lost` becomes True.
    """

    def __init__(self, store: Store, resource: str, shared_mode: str | None = None) -> None:
        self.holder_id = uuid.uuid4().hex
        self.is_lost = False
        self.on_lost: Callable[[], None] | None = None
        self._store = store
        self._resource = resource
        self._shared_mode = shared_mode
        self._stop_event = threading.Event()
        self._renewal_thread = threading.Thread(target=self._run_renewal_loop, daemon=True)

    def try_acquire(self) -> bool:
        """Acquire the lease and start its renewal thread, or return False on a conflict."""
        if not _update_holders(self._store, self._add_lease_record):
            return False
        self._renewal_thread.start()
        return True

    def release(self) -> None:
        """Stop renewing and remove this holder's record. If the store fails, the record expires."""
        if self._renewal_thread.ident is None:
            return
        self._stop_event.set()
        self._renewal_thread.join()
        with contextlib.suppress(StoreError):
            revoke_lease(self._store, self.holder_id)

    def _add_lease_record(self, holders: dict[str, LeaseRecord]) -> bool:
        record = LeaseRecord(
            resource=self._resource, shared_mode=self._shared_mode, renewed_at=time.time()
        )
        holders.pop(self.holder_id, None)
        if any(record.conflicts_with(other) for other in holders.values()):
            return False
        holders[self.holder_id] = record
        return True

    def _run_renewal_loop(self) -> None:
        while not self.is_lost and not self._stop_event.wait(RENEWAL_INTERVAL_SECONDS):
            with contextlib.suppress(StoreError):  # Retried after the next interval.
                self.is_lost = not _update_holders(self._store, self._add_lease_record)
        if self.is_lost and self.on_lost:
            self.on_lost()


def list_holders(store: Store, resource: str) -> list[str]:
    """Return the ids of the holders whose lease on `resource` has not expired."""
    holders = _parse_table(store.read(layout.LEASES)).holders
    return [holder_id for holder_id, record in holders.items() if record.resource == resource]


def revoke_lease(store: Store, holder_id: str) -> None:
    """Remove any lease of `holder_id` from `store` before the lease expires."""
    _update_holders(store, lambda holders: holders.pop(holder_id, None) is not None)


def _update_holders(store: Store, edit: Callable[[dict[str, LeaseRecord]], bool]) -> bool:
    """Apply `edit` to the unexpired leases atomically, and save if `edit` returns True."""

    def edit_table(data: bytes | None) -> bytes | None:
        table = _parse_table(data)
        return table.to_bytes() if edit(table.holders) else None

    return store.update(layout.LEASES, edit_table)


def _parse_table(data: bytes | None) -> LeaseTable:
    """Parse `data` as the lease table and drop expired records. Corrupt data is ignored."""
    try:
        table = LeaseTable.from_bytes_or_default(layout.LEASES, data)
    except CorruptDataError:
        return LeaseTable()  # Live holders restore their records at the next renewal.
    table.holders = {
        holder_id: record for holder_id, record in table.holders.items() if not record.is_expired()
    }
    return table


@contextlib.contextmanager
def lease_release(
    store: Store, release: str, purpose: Literal["serve", "delete"]
) -> Iterator[bool]:
    """Hold a lease on `release`, shared with other holders that have the same `purpose`.

    Yields:
        False if the release is leased for the other purpose.
    """
    lease = Lease(store, layout.get_release_key(release), shared_mode=purpose)
    try:
        yield lease.try_acquire()
    finally:
        lease.release()
