"""Erasure of users from releases. Each release is replaced atomically by a revision."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from nightrec.recmodels.serving import release_files
from nightrec.schemas import ConfigError, DataError, Manifest, layout
from nightrec.tasks.erasure.erasure_pass import ErasurePass
from nightrec.tasks.erasure.release_rewrite import ReleaseRewriter
from nightrec.tasks.store import pointer, releases
from nightrec.tasks.store.temp_directories import TempDirectory

# The grace period in which a reader of the old pointer can still open the superseded files.
READER_GRACE_SECONDS = 5.0
_REVISION_NOTE = "It was revised for an erasure. Its counts and metrics are from before that."


def erase_from_releases(erasure: ErasurePass) -> list[str]:
    """Revise every release that references an erased user, starting with the live release.

    Returns:
        The ids of the releases that are now clean.
    """
    store = erasure.store
    current = pointer.read_pointer(store)
    live_release = current and releases.get_newest_revision(store, current.release)
    pointer_move_time = None

    def erase_from_release(release: str) -> str | None:
        nonlocal pointer_move_time
        clean_release = _erase_from_release(erasure, release, is_live=release == live_release)
        is_replaced = current and release == live_release and clean_release != current.release
        if is_replaced and clean_release and not erasure.is_dry_run:
            pointer.advance_to_newest_revision(store)
            pointer_move_time = time.monotonic()
        return clean_release

    live_first = sorted(
        releases.list_release_ids(store), key=lambda release: release != live_release
    )
    clean_releases = erasure.compute.map(erase_from_release, live_first)
    if pointer_move_time:
        time.sleep(max(pointer_move_time + READER_GRACE_SECONDS - time.monotonic(), 0))
    if not erasure.is_dry_run:
        _delete_superseded_releases(erasure)
        _delete_abandoned_uploads(erasure)
    return list(filter(None, clean_releases))


def is_release_sanitized(erasure: ErasurePass, release: str) -> bool:
    """Return whether `release` is readable and references no erased user."""
    with contextlib.suppress(ConfigError, DataError), _open_release(erasure, release) as opened:
        return ReleaseRewriter(erasure, *opened).is_clean
    return False


@contextlib.contextmanager
def _open_release(erasure: ErasurePass, release: str) -> Iterator[tuple[Path, Manifest]]:
    with releases.open_release_directory(erasure.store, release) as directory:
        yield release_files.verify_release(directory)


def _erase_from_release(erasure: ErasurePass, release: str, is_live: bool) -> str | None:
    """Erase users from `release`, and return the id of the resulting clean release, or None."""
    try:
        with _open_release(erasure, release) as (directory, manifest):
            rewriter = ReleaseRewriter(erasure, directory, manifest)
            if rewriter.is_clean:
                return release
            if not rewriter.has_erased_item:
                number = max(erasure.revision, layout.parse_revision_number(release) + 1)
                revision = layout.format_revision_id(release, number)
                if not erasure.is_dry_run:
                    _write_revision(erasure, rewriter, directory, manifest, revision)
                erasure.receipt.releases[release] = revision
                return revision
    except DataError:
        pass  # A corrupt release may contain an erased user's data.
    except ConfigError, OSError, pl.exceptions.PolarsError:
        erasure.receipt.left.append(f"The release {release} could not be rewritten. Run again.")
        return None

    if is_live:
        erasure.receipt.left.append(
            f"The live release {release} cannot be rewritten, since it is corrupt or has an erased "
            "user among its items. Publish another release."
        )
        return None
    erasure.receipt.releases[release] = None
    if not erasure.is_dry_run:
        releases.delete_release(erasure.store, release)
    return None


def _write_revision(
    erasure: ErasurePass,
    rewriter: ReleaseRewriter,
    directory: Path,
    manifest: Manifest,
    revision: str,
) -> None:
    # Edited as plain JSON, so that the manifest retains its original format version.
    document = json.loads((directory / layout.MANIFEST).read_bytes())
    document["id"] = revision
    document["notes"] = list(dict.fromkeys([*manifest.notes, _REVISION_NOTE]))
    with TempDirectory() as temp_directory:
        for name in manifest.checksums:
            path = rewriter.rewrite_file(name, Path(temp_directory) / "file")
            document["checksums"][name] = release_files.compute_checksum(path)
            erasure.store.upload(layout.get_release_key(revision, name), path)
    data = json.dumps(document, indent=1).encode()
    erasure.store.write(layout.get_release_key(revision, layout.MANIFEST), data)


def _delete_superseded_releases(erasure: ErasurePass) -> None:
    store = erasure.store
    pointer.advance_to_newest_revision(store)
    for release in releases.list_superseded_ids(store):
        releases.verify_stored_release(
            store, releases.get_newest_revision(store, release), quick=True
        )
        releases.delete_release(store, release)
    pointer.advance_to_newest_revision(store)


def _delete_abandoned_uploads(erasure: ErasurePass) -> None:
    """Delete incomplete releases older than `erasure.start_time` and `erasure.revision`."""
    store = erasure.store
    entries = store.list_entries(layout.RELEASES)
    started = {layout.parse_release_id(entry.key) for entry in entries}
    active = {layout.parse_release_id(e.key) for e in entries if e.modified >= erasure.start_time}
    for release in filter(None, started - active - set(releases.list_release_ids(store))):
        if layout.parse_revision_number(release) < erasure.revision:
            releases.delete_release(store, release)
