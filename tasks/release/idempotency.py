"""Idempotency keys, which map a run's inputs to a release to prevent duplicate builds."""

from nightrec.recmodels.serving import release_files
from nightrec.schemas import ConfigError, DataError, Manifest, Promotion, layout
from nightrec.schemas.checks import CheckKind
from nightrec.tasks.dataset.run_inputs import RunInputs
from nightrec.tasks.runtime import Run, pipeline_task
from nightrec.tasks.store import pointer, releases


def find_release_for_inputs(run: Run, key: str) -> Manifest | None:
    """Return the manifest of the release whose inputs have the idempotency key `key`.

    Returns:
        None if the release is missing, is corrupt, or was affected by a crash, since a
        crash may not recur.
    """
    stored_id = run.store.read(layout.get_idempotency_key(key))
    if stored_id is None:
        return None
    release_id = stored_id.decode(errors="replace")
    try:
        with releases.open_release_directory(run.store, release_id) as directory:
            _, manifest = release_files.verify_release(directory)
    except ConfigError, DataError:
        return None
    if any(record.crashed for record in manifest.models.values()):
        return None
    if any(check.kind == CheckKind.LIVE_MODEL for check in manifest.verdict.checks):
        return None
    return manifest


@pipeline_task("Look for an equal release")
def find_release(run: Run, run_inputs: RunInputs, promote: Promotion) -> Manifest | None:
    """Return an existing release for `run_inputs`, or None if `run` must build a release.

    With `promote="gate"`, the baseline of the release's verdict must be the current live release.
    """
    manifest = find_release_for_inputs(run, run_inputs.release_inputs.key)
    if manifest is None or promote != "gate":
        return manifest
    if pointer.is_verdict_outdated(pointer.read_pointer(run.store), manifest):
        return None
    return manifest


def register_idempotency_key(run: Run, manifest: Manifest) -> Manifest:
    """Register `manifest` under its idempotency key, unless a concurrent run registered first.

    Returns:
        `manifest`, or the other run's manifest, in which case this run's release is deleted.
    """
    retained = manifest

    def choose_release_id(stored_id: bytes | None) -> bytes | None:
        nonlocal retained
        existing = find_release_for_inputs(run, manifest.inputs.key) if stored_id else None
        if existing and _has_equivalent_verdict(existing, manifest):
            retained = existing
            return None
        retained = manifest
        return manifest.id.encode()

    run.store.update(layout.get_idempotency_key(manifest.inputs.key), choose_release_id)
    if retained.id != manifest.id:
        releases.delete_release(run.store, manifest.id)
    return retained


def _has_equivalent_verdict(existing: Manifest, manifest: Manifest) -> bool:
    """Return whether `manifest` was compared with `existing`, or both with the same release."""
    equivalent_ids = map(layout.get_base_id, (existing.id, existing.verdict.against or ""))
    return layout.get_base_id(manifest.verdict.against or "") in equivalent_ids
