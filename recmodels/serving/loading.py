"""Loading a release of any format from a local directory."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import polars as pl

from nightrec.recmodels.serving import migrations
from nightrec.recmodels.serving.release import (
    PrecomputedLists,
    Release,
    get_list_path,
    get_user_keyed_lists,
)
from nightrec.recmodels.serving.release_files import resolve_live_directory, verify_model_directory
from nightrec.recmodels.serving.stored_lists import StoredLists
from nightrec.schemas import Manifest, NightrecError, columns, layout
from nightrec.schemas.manifest import SavedModelManifest


def load_release(directory: Path, user_ids: Collection[str] | None = None) -> Release:
    """Verify and load a saved model, a release, or the live release of a local store.

    Args:
        directory: The directory of a saved model, a release or a local store.
        user_ids: The users that will be queried, so that other row groups can be skipped. None
            reads all users.

    Raises:
        ConfigError: If `directory` has no model, its format is newer than this version's, or one
            of its members is not installed.
        DataError: If a file is missing or does not match its checksum.
    """
    while True:
        release_directory = resolve_live_directory(directory)
        try:
            manifest = verify_model_directory(release_directory)
            release = read_models(release_directory, manifest, user_ids)
            if _has_edited_lists(manifest):
                release = attach_stored_lists(release, release_directory, user_ids)
            return release
        except NightrecError, OSError, pl.exceptions.PolarsError:
            # An erasure can replace the live release during the read. Retry only in that case.
            if resolve_live_directory(directory) == release_directory:
                raise


def read_models(
    directory: Path,
    manifest: Manifest | SavedModelManifest,
    user_ids: Collection[str] | None = None,
) -> Release:
    """Read the release in the verified `directory`, without its stored lists."""
    release = migrations.open_model(directory, manifest).read_release(user_ids)
    if isinstance(manifest, Manifest) and manifest.published_model != release.name:
        # A refilter of a release of format 1 retains the rows of a ranker that it does not have.
        return replace(release, precomputed_lists=PrecomputedLists(manifest.published_model, None))
    return release


def attach_stored_lists(
    release: Release, directory: Path, user_ids: Collection[str] | None = None
) -> Release:
    """Return `release`, replaying the lists in `directory` for `user_ids` or else for all users."""
    stored_lists = {}
    for name in get_user_keyed_lists(release.policy.setup):
        rows = pl.scan_parquet(directory / get_list_path(name), glob=False)
        if user_ids is not None:
            rows = rows.filter(pl.col(columns.USER).is_in(list(user_ids)))
        stored_lists[name] = StoredLists(rows.collect().rechunk(), release.fold.catalogue.ids)
    return replace(release, stored_lists=stored_lists)


def _has_edited_lists(manifest: Manifest | SavedModelManifest) -> bool:
    """Return whether `manifest` describes a refiltered release, or a model saved from one."""
    if isinstance(manifest, Manifest):
        return manifest.refilter is not None
    return layout.RECOMMENDATIONS in manifest.checksums
