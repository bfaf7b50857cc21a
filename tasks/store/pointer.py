"""Reading and updating the live release pointer and the append-only pointer log.

Every change is a compare-and-swap of the pointer, followed by a write of the log entry. Functions
that return text for the user take a `HintRenderer`, which formats hints for the CLI or a flow.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from nightrec.schemas import ConfigError, StoreError, layout
from nightrec.schemas.errors import CorruptDataError
from nightrec.schemas.hints import Command, HintRenderer, Option
from nightrec.schemas.manifest import Manifest
from nightrec.schemas.pointer import Pointer, PointerAction, PointerChange
from nightrec.tasks.store import releases
from nightrec.tasks.store.base import Store
from nightrec.tasks.store.leases import lease_release

OUTDATED_VERDICT = "its verdict is outdated"
ERASURE_NOTE = "The same release, revised for an erasure."
# An upper bound on how far tomorrow's date in any time zone is ahead of UTC.
_MAX_DATE_LEAD = timedelta(days=2)
_UNPIN_COMMAND = Command("rollback", Option("unpin"))
_COMMAND_LINE_HINTS = HintRenderer()


class Lineage(NamedTuple):
    """The history of live releases, identified by their base ids, so that refilters add none.

    Attributes:
        releases: The live release's predecessors, oldest first, followed by the live release.
        withdrawn: The releases that a rollback removed from `releases`.
    """

    releases: list[str]
    withdrawn: set[str]


def read_pointer(store: Store) -> Pointer | None:
    """Read the pointer of `store`, falling back to its log. Return None if no release is live."""
    return Pointer.load_or_recover(store.read(layout.POINTER), _read_log_newest_first(store))


def require_pointer(store: Store) -> Pointer:
    """Read the pointer to the live release from `store`.

    Raises:
        ConfigError: If no release is live.
    """
    pointer = read_pointer(store)
    if pointer is None:
        raise ConfigError(
            f"Nothing is live in {store.get_location()}.", hint=t"Publish with {Command('run')}."
        )
    return pointer


def list_changes(store: Store) -> list[PointerChange]:
    """Return the pointer log of `store`, oldest change first, omitting corrupt entries."""
    changes = []
    for key in store.list_keys(layout.POINTER_LOG):
        with contextlib.suppress(CorruptDataError):
            changes.append(PointerChange.from_bytes(key, store.read(key) or b""))
    pointer = read_pointer(store)
    if pointer and pointer.change not in changes:
        changes.append(pointer.change)
    return changes


def get_lineage(store: Store) -> Lineage:
    """Replay the pointer log of `store`, and return the `Lineage` of the live release."""
    sequence: list[str] = []
    withdrawn: set[str] = set()
    for change in list_changes(store):
        release = layout.get_base_id(change.release)
        previous = layout.get_base_id(change.previous or "")
        if previous and previous not in sequence:  # The log entry that promoted it is lost.
            sequence.append(previous)
        if release in sequence:
            index = sequence.index(release)
            withdrawn.update(sequence[index:])
            del sequence[index:]
        elif change.action == "rollback" and release not in withdrawn and sequence:
            withdrawn.add(sequence.pop())
        sequence.append(release)
        withdrawn.discard(release)
    return Lineage(sequence, withdrawn)


def find_last_served_release(store: Store, base_id: str) -> str:
    """Return the stored release that was live last among `base_id` and its refilters.

    If no stored one has been live, the result is the newest revision of `base_id`.
    """
    served_ids = [
        layout.get_original_id(change.release)
        for change in reversed(list_changes(store))
        if layout.get_base_id(change.release) == base_id
    ]
    for served_id in dict.fromkeys(served_ids):
        revision = releases.get_newest_revision(store, served_id)
        if store.list_keys(layout.get_release_key(revision, layout.MANIFEST)):
            return revision
    return releases.get_newest_revision(store, base_id)


def is_release_live(current: Pointer | None, release: str) -> bool:
    """Return whether `current` references `release` or another release with the same base."""
    if current is None:
        return False
    return layout.get_base_id(current.release) == layout.get_base_id(release)


def promote_release(
    store: Store,
    manifest: Manifest,
    override: str | None = None,
    gated: bool = False,
    hints: HintRenderer = _COMMAND_LINE_HINTS,
    refilter_id: str | None = None,
) -> str | None:
    """Make the release of `manifest` live, unless the current pointer blocks the promotion.

    Args:
        store: The store that contains the release.
        manifest: The release's manifest.
        override: The failed checks that the promotion overrides, to record in the log.
        gated: Whether the baseline of `manifest.verdict` must be the current live release.
        hints: Renders the hint in the returned blocking reason.
        refilter_id: A refilter of the release, which goes live instead under the same verdict.

    Returns:
        None if the release is now live. Otherwise `OUTDATED_VERDICT`, or the blocking reason.

    Raises:
        StoreError: If retention is deleting the release.
    """
    release = refilter_id or manifest.id
    blocker = None

    def promote_release_unless_blocked(current: Pointer | None) -> Pointer | None:
        nonlocal blocker
        if gated and is_verdict_outdated(current, manifest):
            blocker = OUTDATED_VERDICT
        else:
            blocker = get_promotion_blocker(current, manifest, hints)
        if blocker or is_release_live(current, release):
            return None
        if override:
            return _create_next_pointer(current, release, "override", override)
        return _create_next_pointer(current, release, "promote", "")

    with _lease_release_for_serving(store, release):
        _update_pointer(store, promote_release_unless_blocked)
    return blocker


def is_verdict_outdated(current: Pointer | None, manifest: Manifest) -> bool:
    """Return whether `manifest.verdict` has a baseline other than the `current` release.

    The result is False if the release is already live, or its promotion is blocked.
    """
    live_id = layout.get_base_id(current.release if current else "")
    compared_ids = map(layout.get_base_id, (manifest.id, manifest.verdict.against or ""))
    return live_id not in compared_ids and not get_promotion_blocker(current, manifest)


def get_promotion_blocker(
    current: Pointer | None, manifest: Manifest, hints: HintRenderer = _COMMAND_LINE_HINTS
) -> str | None:
    """Return the reason why `manifest`'s release cannot replace `current`, or None."""
    if not current or is_release_live(current, manifest.id):
        return None
    if current.pinned:
        return hints.render(t"a rollback pins {current.release}; lift it with {_UNPIN_COMMAND}")
    if manifest.as_of < current.as_of and not is_future_dated(current):
        return f"the live release, {current.release}, is for a later date"
    return None


def is_future_dated(pointer: Pointer) -> bool:
    """Return whether `pointer.as_of` is later than tomorrow in every time zone."""
    return pointer.as_of > (datetime.now(UTC) + _MAX_DATE_LEAD).date()


def replace_with_refilter(store: Store, source_id: str, refilter_id: str, note: str = "") -> bool:
    """Make `refilter_id` live if `source_id` is still live, preserving any pin and logging `note`.

    Returns:
        False if another release has gone live, in which case the pointer is unchanged.
    """
    is_replaced = False

    def replace_source(current: Pointer | None) -> Pointer | None:
        nonlocal is_replaced
        # `refilter_id` is already live if a write succeeded and its response was lost.
        is_replaced = current is not None and current.release in (source_id, refilter_id)
        if not current or current.release != source_id:
            return None
        return _create_next_pointer(current, refilter_id, "refilter", note)

    with _lease_release_for_serving(store, refilter_id):
        _update_pointer(store, replace_source)
    return is_replaced


def roll_back_release(
    store: Store,
    release: str | None = None,
    note: str = "",
    force: bool = False,
    refilter: Callable[[Manifest], str] | None = None,
) -> Pointer:
    """Verify `release`, then set the live pointer to `release` and pin the pointer.

    Args:
        store: The store that contains the release.
        release: The release's id. By default it is the live release's predecessor. A base id
            selects its last served refilter, unless the live release has that base.
        note: A comment to record in the log.
        force: Whether to allow a release that failed a check and has never been live.
        refilter: Takes the verified release's manifest, and returns the id that goes live instead.

    Returns:
        The new pointer.

    Raises:
        ConfigError: If no release is live, the release does not exist, or `force` is required.
        CorruptDataError: If a file of the release does not match its checksum.
        StoreError: If retention is deleting the release.
    """
    target = _find_rollback_target(store, release)
    manifest = releases.read_manifest(store, target)
    checks = (*manifest.verdict.checks, *manifest.data_checks)
    failures = " ".join(check.detail for check in checks if not check.passed)
    if failures and not _was_release_live(store, target):
        if not force:
            raise ConfigError(
                f"{target} was refused, and has never been live. {failures}",
                hint=t"To make it live anyway, run again with {Option('force')}.",
            )
        note = f"{note} Overrides: {failures}".strip()
    with _lease_release_for_serving(store, target):
        releases.verify_stored_release(store, target)
        served_id = refilter(manifest) if refilter else target
        _update_pointer(store, lambda old: _create_next_pointer(old, served_id, "rollback", note))
    return require_pointer(store)


def validate_rollback_request(release: str | None, unpin: bool) -> None:
    """Raise `ConfigError` if both `release` and `unpin` are set."""
    if release and unpin:
        raise ConfigError("Give a release to roll back to, or unpin, but not both.")


def describe_pointer(current: Pointer, hints: HintRenderer = _COMMAND_LINE_HINTS) -> str:
    """Return a message that states the release of `current` and whether it is pinned."""
    if not current.pinned:
        return f"{current.release} is live and not pinned, so the next run can publish."
    return hints.render(
        t"{current.release} is live and pinned. Later runs build their releases but publish none, "
        t"until you lift the pin with {_UNPIN_COMMAND}."
    )


def unpin_release(store: Store, note: str = "") -> Pointer:
    """Unpin the pointer of `store`, logging `note`, and return the updated pointer.

    Raises:
        ConfigError: If no release is live.
    """

    def remove_pin(current: Pointer | None) -> Pointer | None:
        if not current or not current.pinned:
            return None
        return _create_next_pointer(current, current.release, "unpin", note)

    _update_pointer(store, remove_pin)
    return require_pointer(store)


def advance_to_newest_revision(store: Store) -> None:
    """Update the pointer of `store` to the live release's newest revision, preserving any pin."""

    def select_newest_revision(current: Pointer | None) -> Pointer | None:
        if not current:
            return None
        revision = releases.get_newest_revision(store, current.release)
        if revision == current.release:
            return None
        action: PointerAction = "rollback" if current.pinned else "promote"
        return _create_next_pointer(current, revision, action, ERASURE_NOTE)

    _update_pointer(store, select_newest_revision)


def restore_pointer(store: Store) -> bool:
    """Rewrite a missing or corrupt pointer file from the log, for clients that read it directly.

    Returns:
        Whether a release is live afterwards.
    """
    _update_pointer(store, lambda _: None)
    return read_pointer(store) is not None


def _find_rollback_target(store: Store, release: str | None) -> str:
    current = require_pointer(store)
    release = release or _find_predecessor(store, current)
    # Within the live release's base, the id is taken literally, so that a refilter can be undone.
    if layout.parse_refilter_number(release) or is_release_live(current, release):
        return releases.get_newest_revision(store, release)
    return find_last_served_release(store, layout.get_base_id(release))


def _find_predecessor(store: Store, current: Pointer) -> str:
    lineage = get_lineage(store).releases
    if len(lineage) < 2:
        raise ConfigError(
            f"No release was live before {current.release}.",
            hint=t"Name one that {Command('releases')} lists.",
        )
    return lineage[-2]


def _was_release_live(store: Store, release: str) -> bool:
    live_ids = (layout.get_base_id(change.release) for change in list_changes(store))
    return layout.get_base_id(release) in live_ids


@contextlib.contextmanager
def _lease_release_for_serving(store: Store, release: str) -> Iterator[None]:
    """Prevent retention from deleting `release` while the block updates the pointer."""
    manifest_key = layout.get_release_key(release, layout.MANIFEST)
    with lease_release(store, release, "serve") as is_acquired:
        if not is_acquired or not store.list_keys(manifest_key):
            raise StoreError(
                f"The release {release} has expired and is being deleted.",
                hint="Choose another release.",
            )
        yield
    advance_to_newest_revision(store)  # A concurrent erasure may have revised the release.


def _create_next_pointer(
    current: Pointer | None, release: str, action: PointerAction, note: str
) -> Pointer:
    # Changes are ordered by sequence number, because the clocks of two publishers can differ.
    previous_number = int(current.change.id.partition("-")[0]) if current else 0
    is_pin_preserved = action == "refilter" and current is not None and current.pinned
    change = PointerChange(
        id=f"{previous_number + 1:06}-{uuid.uuid4().hex[:6]}",
        time=datetime.now(UTC),
        action=action,
        release=release,
        previous=current.release if current else None,
        note=note,
        pinned=action == "rollback" or is_pin_preserved,
    )
    return Pointer.from_change(change)


def _update_pointer(store: Store, transition: Callable[[Pointer | None], Pointer | None]) -> None:
    """Replace the pointer atomically by the result of `transition`, unless that is None.

    The stored pointer's `change` is appended to the log before the pointer is replaced. So a
    kill between the two writes leaves no gap in the log.
    """

    def apply_transition(data: bytes | None) -> bytes | None:
        current = Pointer.load_or_recover(data, _read_log_newest_first(store))
        _write_log_entry(store, current)
        updated = transition(current) or current
        if not updated or updated.to_bytes() == data:
            return None
        return updated.to_bytes()

    if store.update(layout.POINTER, apply_transition):
        _write_log_entry(store, read_pointer(store))


def _write_log_entry(store: Store, pointer: Pointer | None) -> None:
    """Append `pointer.change` to the pointer log, unless the entry already exists."""
    if pointer:
        key = layout.get_pointer_log_key(pointer.change.id)
        store.compare_and_swap(key, pointer.change.to_bytes(), None)


def _read_log_newest_first(store: Store) -> Iterator[bytes]:
    for key in reversed(store.list_keys(layout.POINTER_LOG)):
        yield store.read(key) or b""
