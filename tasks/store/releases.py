"""Listing, reading, verifying, downloading and deleting the releases in a store.

A release is complete once its manifest exists. A nightly run writes the base release `DATE-HEX`.
A refilter writes `DATE-HEX-fN` beside it, and both remain. An erasure replaces either by a revision
whose id adds `-rN`, and "the newest revision" of a release refers to those replacements only.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

lazy import polars as pl  # Keeps polars out of the start-up of `nightrec status`.

from nightrec.recmodels.serving import release_files
from nightrec.schemas import ConfigError, DataError, Manifest, columns, layout
from nightrec.schemas.hints import Command
from nightrec.tasks.store.base import Store
from nightrec.tasks.store.local import LocalStore
from nightrec.tasks.store.temp_directories import TempDirectory
lazy from nightrec.tasks.store.parquet import scan_parquet


def list_release_ids(store: Store) -> list[str]:
    """Return the newest revision of each complete release, refiltered releases included.

    The ids are sorted by date and then build time, with refilters directly after their base.
    """
    manifest_times = _list_manifest_times(store, layout.RELEASES)
    newest_revisions = {}
    for release in sorted(manifest_times, key=layout.parse_revision_number):
        newest_revisions[layout.get_original_id(release)] = release

    build_times: dict[str, float] = {}
    for release in sorted(newest_revisions.values(), key=layout.parse_refilter_number):
        if (base_id := layout.get_base_id(release)) not in build_times:
            build_times[base_id] = get_build_time(store, release, manifest_times[release])

    def get_sort_key(release: str) -> tuple[str, float, str, int]:
        base_id = layout.get_base_id(release)
        release_date = layout.parse_release_date(release)
        return release_date, build_times[base_id], base_id, layout.parse_refilter_number(release)

    return sorted(newest_revisions.values(), key=get_sort_key)


def list_base_releases(store: Store) -> list[str]:
    """Return one id for each trained release, in the order of `list_release_ids`.

    The id is that of the base release, or of its oldest refilter if the base is not stored.
    """
    releases_by_base: dict[str, str] = {}
    for release in list_release_ids(store):
        releases_by_base.setdefault(layout.get_base_id(release), release)
    return list(releases_by_base.values())


def reserve_refilter_id(store: Store, release: str) -> str:
    """Return the id for a new refilter of `release`, which no other caller is ever given.

    Call it only once a row is known to change, since every call uses up a number.
    """
    base_id = layout.get_base_id(release)
    refilter_number = 0

    def increment_counter(data: bytes | None) -> bytes:
        nonlocal refilter_number
        # The stored releases are a lower bound, in case the counter is lost or corrupt.
        stored_ids = map(layout.parse_release_id, store.list_keys(layout.RELEASES + base_id))
        used_numbers = [layout.parse_refilter_number(stored or "") for stored in stored_ids]
        counter = int(data) if data and data.isdigit() else 0
        refilter_number = max([counter, *used_numbers]) + 1
        return str(refilter_number).encode()

    store.update(layout.get_refilter_counter_key(base_id), increment_counter)
    return layout.format_refilter_id(base_id, refilter_number)


def list_superseded_ids(store: Store) -> set[str]:
    """Return the ids of the complete releases that a newer revision has superseded."""
    return set(_list_manifest_times(store, layout.RELEASES)) - set(list_release_ids(store))


def get_newest_revision(store: Store, release: str) -> str:
    """Return the id of the newest complete revision of `release`, or `release` if there is none."""
    if not re.fullmatch(layout.RELEASE_ID, release):
        return release
    original_id = layout.get_original_id(release)
    revisions = [
        candidate
        for candidate in _list_manifest_times(store, layout.RELEASES + original_id)
        if layout.get_original_id(candidate) == original_id
    ]
    return max(revisions, key=layout.parse_revision_number, default=release)


def get_build_time(store: Store, release: str, modified_time: float) -> float:
    """Return the Unix time at which `release` was built.

    This is `modified_time`, except for a revision or a refilter, whose manifest has the time.
    """
    if release == layout.get_base_id(release):
        return modified_time
    manifest = try_read_manifest(store, release)
    return manifest.created.timestamp() if manifest else modified_time


def read_manifest(store: Store, release: str) -> Manifest:
    """Read the manifest of `release`.

    Raises:
        ConfigError: If the release does not exist, or its format version is unsupported.
        CorruptDataError: If the manifest is invalid.
    """
    key = layout.get_release_key(release, layout.MANIFEST)
    data = store.read(key) if re.fullmatch(layout.RELEASE_ID, release) else None
    if data is None:
        raise ConfigError(
            f"The store has no release {release!r}.",
            hint=t"Run {Command('releases')} to list the releases.",
        )
    return Manifest.from_bytes(store.get_location(key), data)


def try_read_manifest(store: Store, release: str) -> Manifest | None:
    """Return the manifest of `release`, or None if it is missing, corrupt or unsupported."""
    try:
        return read_manifest(store, release)
    except ConfigError, DataError:
        return None


def read_table(
    store: Store, release: str, name: str, column_names: list[str], users: pl.Series | None = None
) -> pl.DataFrame:
    """Stream selected columns and rows from the Parquet file `name` of `release`.

    Args:
        store: The store that contains the release.
        release: The release's id. The release's newest revision is read.
        name: The file's path relative to the release.
        column_names: The columns to return.
        users: The user ids whose rows to return. None returns all rows.

    Raises:
        CorruptDataError: If the file is missing or cannot be decoded.
    """
    key = layout.get_release_key(get_newest_revision(store, release), name)
    with scan_parquet(store, key) as rows:
        if users is not None:
            rows = rows.filter(pl.col(columns.USER).is_in(users.implode()))
        return rows.select(column_names).collect(engine="streaming")


def verify_stored_release(store: Store, release: str, quick: bool = False) -> Manifest:
    """Verify the checksum of every file of `release`, and return its manifest.

    Args:
        store: The store that contains the release.
        release: The release's id.
        quick: Whether to skip the checksums of S3 objects that are older than the manifest. Such
            an object has not been overwritten, and S3 protects it from bit rot.

    Raises:
        CorruptDataError: If a file is missing or does not match its checksum.
    """
    entries = {entry.key: entry for entry in store.list_entries(layout.get_release_key(release))}
    manifest_entry = entries.get(layout.get_release_key(release, layout.MANIFEST))
    if not manifest_entry:
        raise release_files.CorruptReleaseError.for_file(layout.MANIFEST, release)
    manifest = read_manifest(store, release)
    trusted_before = manifest_entry.modified if quick and not isinstance(store, LocalStore) else 0
    for name, expected_checksum in manifest.checksums.items():
        entry = entries.get(layout.get_release_key(release, name))
        if entry and entry.modified < trusted_before:
            continue
        if not entry or store.compute_checksum(entry.key) != expected_checksum:
            raise release_files.CorruptReleaseError.for_file(name, release)
    return manifest


def download_release(store: Store, release: str, output_directory: Path) -> Manifest:
    """Download `release`, verify its checksums, and atomically create `output_directory`.

    Raises:
        ConfigError: If the release does not exist, or `output_directory` exists and is not empty.
        CorruptDataError: If a file is missing or does not match its checksum.
    """
    manifest = read_manifest(store, release)
    is_empty_directory = output_directory.is_dir() and not any(output_directory.iterdir())
    if output_directory.exists() and not is_empty_directory:
        raise ConfigError(
            f"{output_directory} already exists and is not an empty directory.",
            hint="Name a new or empty directory.",
        )
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    # A sibling directory is on the same file system, so the final rename is atomic.
    with tempfile.TemporaryDirectory(prefix=".nightrec-", dir=output_directory.parent) as temp_root:
        temp_directory = Path(temp_root) / "release"
        for name in (*manifest.checksums, layout.MANIFEST):
            (temp_directory / name).parent.mkdir(parents=True, exist_ok=True)
            store.download(layout.get_release_key(release, name), temp_directory / name)
        release_files.verify_release(temp_directory)
        temp_directory.replace(output_directory)
    return manifest


@contextlib.contextmanager
def open_release_directory(store: Store, release: str) -> Iterator[Path]:
    """Yield a local directory with the files of `release`, downloaded if `store` is remote.

    Raises:
        ConfigError: If the release does not exist.
    """
    if isinstance(store, LocalStore):
        read_manifest(store, release)
        yield store.root / layout.get_release_key(release)
        return
    with TempDirectory() as temp_root:
        directory = Path(temp_root) / "release"
        download_release(store, release, directory)
        yield directory


def delete_release(store: Store, release: str) -> None:
    """Delete the files of `release`, and its idempotency key if still mapped to `release`."""
    manifest = try_read_manifest(store, release)
    # The manifest is deleted first, so that a partly deleted release never counts as complete.
    manifest_key = layout.get_release_key(release, layout.MANIFEST)
    store.delete([manifest_key, *store.list_keys(layout.get_release_key(release))])
    if manifest:
        idempotency_key = layout.get_idempotency_key(manifest.inputs.key)
        if store.read(idempotency_key) == release.encode():
            store.delete([idempotency_key])


def _list_manifest_times(store: Store, prefix: str) -> dict[str, float]:
    """Map the id of each complete release under `prefix` to its manifest's modification time."""
    manifest_times = {}
    for entry in store.list_entries(prefix):
        release = layout.parse_release_id(entry.key)
        if release and entry.key == layout.get_release_key(release, layout.MANIFEST):
            manifest_times[release] = entry.modified
    return manifest_times
