"""Uploading a release's files, and then its manifest, which is the completion marker."""

import math
from pathlib import Path

import polars as pl

from nightrec.recmodels.serving import release_files
from nightrec.recmodels.serving.loading import load_release
from nightrec.recmodels.serving.recommender import Recommender
from nightrec.schemas import DataError, Manifest, StoreError, columns, layout
from nightrec.tasks.runtime import Run
from nightrec.tasks.store import releases

_VERIFIED_USER_COUNT = 5  # How many users' lists are recomputed from the uploaded model.


def upload_release(run: Run, manifest: Manifest, directory: Path, user_ids: pl.Series) -> Manifest:
    """Upload the files in `directory` and then `manifest`, and verify the upload.

    Args:
        run: Provides the store.
        manifest: The release's manifest, without checksums.
        directory: Every other file of the release.
        user_ids: The published users with events, a few of whose lists are verified.

    Returns:
        `manifest` with checksums.

    Raises:
        StoreError: If the upload fails to load or produces different lists. The upload is deleted.
    """
    checksums = release_files.compute_checksums(directory)
    for name in checksums:
        run.store.upload(layout.get_release_key(manifest.id, name), directory / name)
    manifest = manifest.model_copy(update={"checksums": checksums})
    run.store.write(layout.get_release_key(manifest.id, layout.MANIFEST), manifest.to_bytes())

    sample_ids = user_ids.gather_every(max(math.ceil(len(user_ids) / _VERIFIED_USER_COUNT), 1))
    try:
        _verify_upload(run, manifest, sample_ids)
    except DataError as error:
        releases.delete_release(run.store, manifest.id)
        message = f"The uploaded release failed verification, and was deleted. {error.message}"
        raise StoreError(message, hint=error.hint) from None
    return manifest


def _verify_upload(run: Run, manifest: Manifest, user_ids: pl.Series) -> None:
    """Load the uploaded release of `manifest`, and verify its lists for `user_ids`.

    Raises:
        DataError: If a file is corrupt, or a recomputed list differs from the written list.
    """
    with releases.open_release_directory(run.store, manifest.id) as directory:
        recommender = Recommender.from_release(load_release(directory, user_ids.to_list()))
    rows = releases.read_table(
        run.store, manifest.id, layout.RECOMMENDATIONS, [columns.USER, columns.ITEM], user_ids
    )
    if not manifest.verdict.passed:
        return
    for user_id in user_ids:
        written_items = rows.filter(pl.col(columns.USER) == user_id)[columns.ITEM]
        if recommender.recommend(user_id)[columns.ITEM].to_list() != written_items.to_list():
            raise DataError("Its model gives other lists than those written.")
