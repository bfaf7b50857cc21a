"""Ingest filters for erased users, whose ids are stored as keyed hashes, and for expired days."""

import hashlib
import os
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import date
from typing import Self

import polars as pl

from nightrec.schemas import Config, ConfigError, columns, layout
from nightrec.schemas.errors import CorruptDataError
from nightrec.schemas.removals import Removals
from nightrec.tasks.event_store import ledger
from nightrec.tasks.event_store.user_references import (
    UserColumns,
    canonicalize_user_ids,
    remove_values,
)
from nightrec.tasks.store import Store
from nightrec.tasks.store.documents import REMOVALS

KEY_VARIABLE = "NIGHTREC_ERASURE_KEY"
_MIN_KEY_LENGTH = 16

HashFunction = Callable[[str], str]


@dataclass(frozen=True)
class Exclusions:
    """A filter for erased users and expired days.

    Attributes:
        first_day: Events before this UTC day are expired. None if there is no retention.
        expired_days: Additional days that remain expired after the retention was extended.
        hashes: The `hash_id` digests of the erased ids.
        hash_id: Maps an id to its entry in `hashes`.
        has_verbatim_hashes: Whether `hashes` may contain a non-canonical id.
        user_columns: Decides which cells outside the user column can reference a user.
    """

    first_day: date | None = None
    expired_days: tuple[date, ...] = ()
    hashes: frozenset[str] = frozenset()
    hash_id: HashFunction = str
    has_verbatim_hashes: bool = False
    user_columns: UserColumns = field(default_factory=UserColumns)

    @classmethod
    def from_store(cls, config: Config, store: Store) -> Self:
        """Load the erased ids and expired days that are recorded in `store`.

        Raises:
            ConfigError: If users were erased, and the hash key is not available.
            CorruptDataError: If the record of removals is missing or outdated.
        """
        record = load_removals(store)
        first_day = config.retention.get_first_retained_day(record.retained_as_of)
        if first_day and record.expired_before:  # A shorter retention applies only after an expiry.
            first_day = min(first_day, record.expired_before)
        expired_days = tuple(record.expired_corrections)
        if not record.users:
            return cls(first_day, expired_days)
        return cls(
            first_day=first_day,
            expired_days=expired_days,
            hashes=frozenset(record.users),
            hash_id=_load_hash_function(store, record),
            has_verbatim_hashes=record.has_verbatim_hashes,
            user_columns=UserColumns.from_config(config),
        )

    def find_erased_ids(self, user_ids: pl.Series) -> list[str]:
        """Return the distinct values of `user_ids` that are an erased id in any id format."""
        if not self.hashes:
            return []
        distinct = user_ids.drop_nulls().unique()
        canonical = canonicalize_user_ids(distinct)
        representations = pl.DataFrame({"stored": distinct, "spelling": canonical})
        if self.has_verbatim_hashes:
            as_float = canonical.str.replace(r"^(-?[0-9]+)$", "${1}.0")
            as_upper_case = canonical.str.to_uppercase()
            as_upper_case = as_upper_case.zip_with(
                canonicalize_user_ids(as_upper_case) == canonical, canonical
            )
            variants = (canonical, distinct.str.strip_chars(), as_float, as_upper_case)
            frames = [representations.with_columns(spelling=variant) for variant in variants]
            representations = pl.concat(frames).unique()
        pairs = representations.iter_rows()
        return sorted({stored for stored, text in pairs if self.hash_id(text) in self.hashes})

    def find_erased_references(self, column: pl.Series, column_name: str) -> list[str]:
        """Return the values or tags in `column` that reference an erased user."""
        if not self.hashes:
            return []
        return self.find_erased_ids(self.user_columns.select_candidates(column, column_name))

    def find_erased_items(self, item_ids: pl.Series) -> list[str]:
        """Return the distinct values of `item_ids` that match an erased user id."""
        if not self.hashes:
            return []
        return self.find_erased_ids(self.user_columns.select_item_candidates(item_ids))

    def drop_expired_events(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return `events` without the rows before `first_day` or on `expired_days`."""
        day = pl.col(columns.TIME).dt.date()
        if self.first_day:
            events = events.filter(day >= self.first_day)
        if self.expired_days:
            events = events.filter(~day.is_in(self.expired_days).fill_null(False))
        return events

    def drop_erased(self, events: pl.DataFrame) -> pl.DataFrame:
        """Drop the `events` whose user or item is erased, and clear references to erased ids."""
        if not self.hashes:
            return events
        erased_items = self.find_erased_items(events[columns.ITEM])
        events = events.filter(
            ~pl.col(columns.USER).is_in(self.find_erased_ids(events[columns.USER])),
            ~pl.col(columns.ITEM).is_in(erased_items),
        )
        for column in events.select(pl.col(f"^{columns.CONTEXT_PREFIX}.*$")):
            if references := self.find_erased_references(column, column.name):
                events = events.with_columns(remove_values(column, references))
        if columns.SHOWN in events:
            shown_items = events[columns.SHOWN].str.split("|")
            if references := self.find_erased_items(shown_items.explode()):
                events = events.with_columns(remove_values(shown_items, references).list.join("|"))
        return events

    def erase_from_table(
        self, rows: pl.DataFrame, id_column: str, is_user_table: bool, list_separator: str
    ) -> pl.DataFrame:
        """Drop erased ids from the attribute table `rows`, and clear cells that reference them.

        Args:
            rows: The table, with every column as text.
            id_column: The table's primary key column. It may be absent from `rows`.
            is_user_table: Whether `id_column` contains user ids rather than item ids.
            list_separator: The delimiter between the tags of a cell.
        """
        if not self.hashes:
            return rows
        if id_column in rows:
            find_erased = self.find_erased_ids if is_user_table else self.find_erased_items
            rows = rows.filter(~pl.col(id_column).is_in(find_erased(rows[id_column])))
        for column in rows.drop(id_column, strict=False):
            tags = column.str.split(list_separator)
            erased_cells = self.find_erased_references(column, column.name)
            has_tags = column.str.contains(list_separator, literal=True).any()
            references = self.find_erased_references(tags, column.name) if has_tags else []
            if erased_cells or references:
                remaining = remove_values(tags, references).list.join(list_separator)
                is_erased = column.is_in(erased_cells) | (remaining == "")
                rows = rows.with_columns(remaining.set(is_erased.fill_null(False), None))
        return rows


def load_removals(store: Store) -> Removals:
    """Load the `Removals` document from `store`, and validate its erasure count.

    Raises:
        CorruptDataError: If the document's erasure count is below `Ledger.erasures`.
    """
    expected_count = ledger.load_ledger(store).erasures  # Read first, since it is written second.
    record = REMOVALS.load(store)
    if record.erasures < expected_count:
        raise CorruptDataError(
            f"{layout.REMOVALS}, the record of erased users, is missing or outdated"
        )
    return record


def record_erasure(store: Store, canonical_ids: Iterable[str]) -> None:
    """Persist the keyed hashes of `canonical_ids` in the `Removals` document of `store`.

    After this write, ingests exclude these users, and a later command resumes an interrupted
    erasure.
    """
    if not load_removals(store).key_check and not _read_key_from_environment():
        store.compare_and_swap(layout.ERASURE_KEY, secrets.token_hex(32).encode(), None)

    def add_hashes(record: Removals) -> None:
        hash_id = _load_hash_function(store, record)
        hashes = sorted({*record.users, *map(hash_id, canonical_ids)})
        if not record.users:
            record.has_verbatim_hashes = False
        if hashes != record.users:
            record.erasures += 1
        record.users = hashes
        record.key_check = hash_id("")
        record.is_finished = False
        record.is_store_clean = False
        record.clean_releases = []

    erasure_count = REMOVALS.update(store, add_hashes).erasures

    def update_erasure_count(current: ledger.Ledger) -> None:
        current.erasures = max(current.erasures, erasure_count)

    ledger.update_ledger(store, update_erasure_count)


def _read_key_from_environment() -> bytes:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if 0 < len(key) < _MIN_KEY_LENGTH:
        raise ConfigError(
            f"{KEY_VARIABLE} is too short.",
            hint=f"Set it to at least {_MIN_KEY_LENGTH} random characters.",
        )
    return key.encode()


def _load_hash_function(store: Store, record: Removals) -> HashFunction:
    """Return the hash function for `record`'s key, from the environment or the store."""
    for key in filter(None, (_read_key_from_environment(), store.read(layout.ERASURE_KEY))):
        hash_id = _create_hash_function(key.strip())
        if record.key_check in ("", hash_id("")):
            return hash_id
    raise ConfigError(
        f"Users were erased under a key that is neither in {KEY_VARIABLE} nor in the store's "
        f"{layout.ERASURE_KEY}.",
        hint="Restore that key. Without it, an ingest could store their events again.",
    )


def _create_hash_function(key: bytes) -> HashFunction:
    keyed_state = hashlib.blake2b(key=hashlib.blake2b(key).digest(), digest_size=16)

    def hash_id(user_id: str) -> str:
        digest = keyed_state.copy()
        digest.update(user_id.encode())
        return digest.hexdigest()

    return hash_id
