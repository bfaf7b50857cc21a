"""Verification of the stored files. `schemas.layout` states how each area is verified."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import Config, layout
from nightrec.schemas.checks import AlarmState
from nightrec.schemas.documents import VersionedDocument
from nightrec.schemas.errors import CorruptDataError
from nightrec.schemas.manifest import TuningResult
from nightrec.schemas.pointer import Pointer, PointerChange
from nightrec.schemas.run_state import ExportState, RunHistory
from nightrec.schemas.table_types import StoredTypes
from nightrec.tasks.event_store import EventStore, removals
from nightrec.tasks.ingest.snapshots import read_snapshot
from nightrec.tasks.store import Store, pointer, releases
from nightrec.tasks.store.parquet import read_parquet

Area = Literal[
    "ledger", "events", "quarantine", "attributes", "releases", "pointer", "documents", "removals"
]


class Corruption(NamedTuple):
    """A file or release that is missing or corrupt. The field names are keys of `verify --json`.

    Attributes:
        area: The store area, which determines the repair method.
        key: The file's key, or the release's id.
        fault: A description of the defect, as a sentence without the final period.
    """

    area: Area
    key: str
    fault: str


class VerificationResult(NamedTuple):
    """The count of verified files and releases, and the corruptions that were detected."""

    checked_count: int
    corruptions: list[Corruption]


class _Verifier(NamedTuple):
    """A `key` and a `verify` callable that raises `CorruptDataError` if `key` is corrupt."""

    area: Area
    key: str
    verify: Callable[[str], object]

    def find_corruption(self) -> Corruption | None:
        try:
            self.verify(self.key)
        except CorruptDataError as error:
            return Corruption(self.area, self.key, error.description)
        return None


def verify_store(config: Config, store: Store) -> VerificationResult:
    """Verify the files and releases in `store`, using `config.compute.threads` threads."""
    verifiers = [
        *_generate_event_verifiers(store),
        *_generate_snapshot_verifiers(store),
        *_generate_release_verifiers(store),
        *_generate_document_verifiers(store),
    ]
    results = Compute(config.compute.threads).map(_Verifier.find_corruption, verifiers)
    return VerificationResult(len(results), [corruption for corruption in results if corruption])


def _generate_event_verifiers(store: Store) -> Iterator[_Verifier]:
    """Yield verifiers for the event, correction, quarantine and removals files of `store`.

    If the ledger is corrupt, only a verifier for the ledger is yielded.
    """
    try:
        event_store = EventStore.open(store)
    except CorruptDataError:
        yield _Verifier("ledger", layout.LEDGER, lambda _: EventStore.open(store))
        return
    if event_store.ledger.erasures or store.list_keys(layout.REMOVALS):
        yield _Verifier("removals", layout.REMOVALS, lambda _: removals.load_removals(store))
    for key in (*event_store.list_keys(), *event_store.list_keys(layout.CORRECTIONS)):
        yield _Verifier("events", key, event_store.read_file)
    for digest, invalid_count in event_store.ledger.quarantined.items():
        if invalid_count:
            key = layout.get_quarantine_key(digest)
            yield _Verifier("quarantine", key, partial(read_parquet, store))


def _generate_snapshot_verifiers(store: Store) -> Iterator[_Verifier]:
    for key in store.list_keys(layout.ATTRIBUTES):
        yield _Verifier("attributes", key, partial(read_snapshot, store))


def _generate_release_verifiers(store: Store) -> Iterator[_Verifier]:
    """Yield the verifiers of the pointer, of every complete release, and of the live release."""
    if store.list_keys(layout.POINTER) or store.list_keys(layout.POINTER_LOG):
        yield _Verifier("pointer", layout.POINTER, partial(_verify_document, store, Pointer))
    changes = pointer.list_changes(store)
    release_ids = releases.list_release_ids(store)
    if changes and changes[-1].release not in release_ids:  # Its manifest can be missing.
        release_ids.append(changes[-1].release)
    for release in release_ids:
        yield _Verifier("releases", release, partial(releases.verify_stored_release, store))


def _generate_document_verifiers(store: Store) -> Iterator[_Verifier]:
    keys_by_class: dict[type[VersionedDocument], Iterable[str]] = {
        PointerChange: store.list_keys(layout.POINTER_LOG),
        TuningResult: filter(layout.is_tuning_result_key, store.list_keys(layout.TUNING)),
        StoredTypes: store.list_keys(layout.COLUMN_TYPES),
        AlarmState: store.list_keys(layout.ALARMS),
        RunHistory: store.list_keys(layout.RUN_HISTORY),
        ExportState: store.list_keys(layout.EXPORT_STATE),
    }
    for document_class, keys in keys_by_class.items():
        for key in keys:
            yield _Verifier("documents", key, partial(_verify_document, store, document_class))


def _verify_document(store: Store, document_class: type[VersionedDocument], key: str) -> None:
    data = store.read(key)
    if data is None:
        raise CorruptDataError(f"{key} is missing from the store")
    document_class.from_bytes(key, data)
