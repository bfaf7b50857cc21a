"""The published rows that were live at a past time, according to the pointer log."""

from datetime import datetime
from typing import Literal, NamedTuple

import polars as pl

from nightrec.recmodels.serving.release_files import CorruptReleaseError
from nightrec.schemas import ConfigError, DataError, Manifest, columns, layout
from nightrec.schemas.hints import Command, Option
from nightrec.tasks.store import Store, pointer, releases
from nightrec.tasks.store.parquet import scan_parquet


class ServedRows(NamedTuple):
    """The rows that a site served for one key.

    Attributes:
        release: The id of the release that was live, or of the erasure's revision of it.
        origin: `"fallback"` if the user had no rows, and was served the list for unknown users.
        rows: The published rows, by rank. Empty if the key was served nothing.
    """

    release: str
    origin: Literal["own", "fallback"]
    rows: pl.DataFrame


def read_served_rows(
    store: Store, time: datetime, key: str | None, shelf: str | None = None, k: int | None = None
) -> ServedRows:
    """Read the published rows for `key` from the release that was live at `time`.

    Args:
        store: The store that contains the pointer log and the releases.
        time: An instant with a time zone.
        key: The user, or the key of `shelf`. None is an anonymous visitor.
        shelf: The shelf's name. None is the main list.
        k: The maximum number of rows. By default, the published length.

    Raises:
        ConfigError: If nothing was live, the release has expired or lacks `shelf`, or `k` < 1.
        DataError: If the pointer log has a gap at `time`, or a file of the release is corrupt.
    """
    if k is not None and k < 1:
        raise ConfigError(f"k is {k}, but it must be at least 1.")
    manifest = _read_live_manifest(store, time)
    if shelf and shelf not in manifest.shelves:
        raise ConfigError(
            f"{manifest.id} was live then, and has no shelf {shelf!r}.",
            hint=f"Its shelves are: {', '.join(manifest.shelves) or 'none'}.",
        )
    has_key = pl.first() == pl.lit(key, pl.String)
    path = layout.get_shelf_path(shelf) if shelf else layout.RECOMMENDATIONS
    rows = _read_verified_rows(store, manifest, path, has_key)
    is_denied_all = (
        layout.USERS_WITHOUT_LIST in manifest.checksums
        and not _read_verified_rows(store, manifest, layout.USERS_WITHOUT_LIST, has_key).is_empty()
    )
    if shelf or is_denied_all or not rows.is_empty():
        return ServedRows(manifest.id, "own", rows.sort(columns.RANK).slice(0, k))
    length = k or manifest.inputs.config["lists"]["length"]
    rows = _read_verified_rows(store, manifest, layout.FALLBACK, pl.col(columns.RANK) <= length)
    return ServedRows(manifest.id, "fallback", rows.sort(columns.RANK))


def _read_live_manifest(store: Store, time: datetime) -> Manifest:
    """Read the manifest of the newest revision of the release that was live at `time`."""
    formatted_time = time.isoformat(sep=" ")
    changes = pointer.list_changes(store)
    # The log is in the order of its writes, in which the times of two machines may not ascend.
    applied_count = max(
        (number for number, change in enumerate(changes, 1) if change.time <= time), default=0
    )
    release = changes[applied_count - 1].release if applied_count else None
    if applied_count < len(changes) and changes[applied_count].previous != release:
        raise DataError(
            f"The pointer log has lost an entry, so what was live at {formatted_time} is unknown.",
            hint=f"Restore {store.get_location(layout.POINTER_LOG)} from a backup.",
        )
    if not release:
        raise ConfigError(
            f"Nothing was live at {formatted_time}.",
            hint=t"{Command('releases', Option('log'))} shows when each release went live.",
        )
    revision = releases.get_newest_revision(store, release)
    if not store.list_keys(layout.get_release_key(revision, layout.MANIFEST)):
        raise ConfigError(
            f"{release} was live at {formatted_time}, but it has expired or was deleted.",
            hint="To keep releases for longer, raise schedule.keep_days.",
        )
    return releases.read_manifest(store, revision)


def _read_verified_rows(
    store: Store, manifest: Manifest, path: str, predicate: pl.Expr
) -> pl.DataFrame:
    """Verify the checksum of the release's file `path`, and read its rows that match."""
    key = layout.get_release_key(manifest.id, path)
    if store.compute_checksum(key) != manifest.checksums[path]:
        raise CorruptReleaseError.for_file(path, manifest.id)
    with scan_parquet(store, key) as rows:
        return rows.filter(predicate).collect(engine="streaming")
