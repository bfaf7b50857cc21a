"""The state of one idempotent erasure pass over the store."""

import threading
import time
from dataclasses import dataclass, field

import polars as pl

from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import Config
from nightrec.tasks.erasure.receipt import Receipt
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.store import Store


@dataclass
class ErasurePass:
    """The shared state of the steps of an erasure pass. Its methods are thread-safe.

    Attributes:
        exclusions: The users to erase.
        revision: The minimum revision number of a rewritten release.
        receipt: Accumulates the counts of erased rows and deleted files.
        start_time: The start of the pass, in epoch seconds.
        found_ids: The erased ids that were found in the store, in their stored id format.
    """

    config: Config
    store: Store
    exclusions: Exclusions
    revision: int
    receipt: Receipt
    start_time: float = field(default_factory=time.time)
    found_ids: set[str] = field(default_factory=set)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def compute(self) -> Compute:
        """The thread pool settings from the config."""
        return Compute(self.config.compute.threads)

    @property
    def is_dry_run(self) -> bool:
        """Whether the pass only computes counts, without modifying the store."""
        return self.receipt.dry_run

    def find_erased_ids(self, user_ids: pl.Series) -> list[str]:
        """Return the ids in `user_ids` that are to be erased, and add them to `found_ids`."""
        erased_ids = self.exclusions.find_erased_ids(user_ids)
        self.found_ids.update(erased_ids)
        return erased_ids

    def add_count(self, receipt_field: str, count: int) -> None:
        """Add `count` to the field `receipt_field` of the receipt."""
        with self._lock:
            setattr(self.receipt, receipt_field, getattr(self.receipt, receipt_field) + count)

    def add_reference_column(self, column_name: str) -> None:
        """Record in the receipt that a cell of `column_name` referenced an erased user."""
        with self._lock:
            self.receipt.reference_columns = sorted({*self.receipt.reference_columns, column_name})

    def delete_files(self, receipt_field: str, keys: list[str]) -> None:
        """Delete `keys` unless this is a dry run, and add their count to `receipt_field`."""
        self.add_count(receipt_field, len(keys))
        if not self.is_dry_run:
            self.store.delete(keys)
