"""Promoting a release to live, and deleting expired files afterwards."""

import logging

import polars as pl

from nightrec.schemas import DataError, Manifest, Outcome, Promotion, StoreError, columns, layout
from nightrec.schemas.checks import CheckKind
from nightrec.schemas.errors import RefusedError
from nightrec.schemas.hints import Hint, Option
from nightrec.schemas.manifest import RefilterOutcome
from nightrec.schemas.pointer import Pointer
from nightrec.tasks.erasure.tasks import get_revised_manifest
from nightrec.tasks.release import missed_dates
from nightrec.tasks.release.live_refilter import refilter_with_newest_tables
from nightrec.tasks.runtime import Run, cache, pipeline_task
from nightrec.tasks.store import pointer, releases, retention
from nightrec.tasks.store.parquet import scan_parquet

_FORCE_HINT = t"To publish it anyway, run again with {Option('promote', 'force')}."


def _get_refusal_message(outcome: Outcome | None) -> str | None:
    return outcome.message if outcome and outcome.status == "refused" else None


@pipeline_task("Publish", get_failure_message=_get_refusal_message)
def publish_release(run: Run, manifest: Manifest, promote: Promotion) -> Outcome | None:
    """Set the live pointer to the release of `manifest`, if the gate and `promote` allow.

    A release that was built from older tables than the newest valid ones is refiltered first.

    Args:
        run: The current run.
        manifest: The release's manifest.
        promote: `gate` publishes a release that passed the gate. `force` also overrides a rollback
            of equal inputs, and every failed check except validity. `never` leaves the pointer
            unchanged.

    Returns:
        The outcome, or None if another release was promoted since the gate ran, in which case
        the caller must run the gate again.
    """
    manifest = get_revised_manifest(run, manifest)
    live = pointer.read_pointer(run.store)
    if live and pointer.is_release_live(live, manifest.id):
        # This writes the log entry, in case the earlier run was killed before it did.
        pointer.promote_release(run.store, manifest)
        message = f"Nothing new: {live.release} is live, from the same inputs."
        return _create_outcome(run, manifest, "nothing_new", message)
    if refusal := _find_gate_refusal(manifest, live, promote):
        return _create_outcome(run, manifest, "refused", refusal)
    if promote == "never":
        message = f"Built {manifest.id} and left the pointer unchanged."
        return _create_outcome(run, manifest, "held", message)

    if blocker := pointer.get_promotion_blocker(live, manifest, run.hints):
        pointer.restore_pointer(run.store)
        return _create_held_outcome(run, manifest, blocker)
    rollback_message = _find_rolled_back_duplicate(run, manifest)
    if rollback_message and promote != "force":
        refusal = t"{rollback_message} {_describe_live_release(live)} {_FORCE_HINT}"
        return _create_outcome(run, manifest, "refused", refusal)
    try:
        refilter = refilter_with_newest_tables(run, manifest, accept=promote == "force")
    except RefusedError as error:
        refusal = t"{error.message} {_describe_live_release(live)} {error.hint}"
        return _create_outcome(run, manifest, "refused", refusal)
    return _promote_release(run, manifest, refilter, promote, rollback_message)


def _promote_release(
    run: Run,
    manifest: Manifest,
    refilter: RefilterOutcome,
    promote: Promotion,
    rollback_message: str | None,
) -> Outcome | None:
    """Make `refilter.release` live under the verdict of `manifest`, as in `publish_release`."""
    refiltered = None
    if refilter.status == "refiltered":
        refiltered = releases.read_manifest(run.store, refilter.release)
    blocker = pointer.promote_release(
        run.store,
        manifest,
        _describe_overrides(manifest, rollback_message),
        gated=promote == "gate",
        hints=run.hints,
        refilter_id=refilter.release,
    )
    if not blocker:
        served = refiltered or manifest
        message = f"Published {served.id} with {served.published_model}."
        return _create_outcome(run, served, "published", message).with_refilter(refilter)
    if refiltered:
        releases.delete_release(run.store, refiltered.id)
    if blocker == pointer.OUTDATED_VERDICT:
        return None
    return _create_held_outcome(run, manifest, blocker)


@pipeline_task("Look for missed dates")
def add_missed_dates(run: Run, outcome: Outcome) -> Outcome:
    """Add to `outcome` the scheduled dates with no release, from the last release to `run`."""
    missed = missed_dates.find_missed_dates(run.config, run.store, run.as_of)
    if not missed:
        return outcome
    description = run.hints.render(missed_dates.describe_missed_dates(missed))
    message = f"{outcome.message} {description}"
    return outcome.model_copy(update={"missed": missed, "message": message})


@pipeline_task("Delete cached results")
def delete_cached_results(run: Run, results: list[cache.CachedResult]) -> None:
    """Delete the `results` that this run computed, retaining cache hits for the nightly run."""
    cache.delete_results(run, [result for result in results if not result.timing.reused])


@pipeline_task("Clear old files")
def delete_expired_files(run: Run, results: list[cache.CachedResult]) -> None:
    """Delete expired releases, abandoned uploads, and cached results that no later run can use.

    A `StoreError` is only logged, since the release is already published and the next run retries.

    Args:
        run: The current run.
        results: All cached results that the run used.
    """
    try:
        cache.apply_retention_policies(run, results)
        live = pointer.read_pointer(run.store)
        retained_keys = {result.key for result in results if result.retention != "delete"}
        # A backfill, or a run that trained nothing, lacks the cache keys of the next nightly run.
        is_backfill = live and live.as_of > run.as_of
        can_prune_cache = retained_keys and not is_backfill
        retention.delete_expired_objects(
            run.store, run.config, retained_keys if can_prune_cache else None
        )
    except StoreError as error:
        logging.getLogger("nightrec.publish").warning("Could not delete expired files: %s", error)


def _create_outcome(run: Run, manifest: Manifest, status: str, message: Hint) -> Outcome:
    return Outcome(
        status=status,
        message=run.hints.render(message),
        location=run.store.get_location(layout.get_release_key(manifest.id)),
        manifest=manifest,
    )


def _create_held_outcome(run: Run, manifest: Manifest, blocker: str) -> Outcome:
    message = f"Built {manifest.id}, but it is not live: {blocker}."
    return _create_outcome(run, manifest, "held", message)


def _describe_live_release(live: Pointer | None) -> str:
    return f"{live.release} stays live." if live else "Nothing is live."


def _find_gate_refusal(manifest: Manifest, live: Pointer | None, promote: Promotion) -> Hint | None:
    """Return the Refused message if `manifest` failed the gate and `promote` is no override."""
    verdict = manifest.verdict
    is_valid = all(check.passed for check in verdict.checks if check.kind == CheckKind.VALIDITY)
    if verdict.passed or (promote == "force" and is_valid):
        return None
    hint: Hint = "Fix that, and run again."
    if is_valid:
        hint = t"Read the refused release's report. {_FORCE_HINT}"
    return t"The gate refused {manifest.id}. {verdict.reason} {_describe_live_release(live)} {hint}"


def _describe_overrides(manifest: Manifest, rollback_message: str | None) -> str | None:
    """Return the pointer log note that lists the failed checks and `rollback_message`, or None."""
    checks = (*manifest.verdict.checks, *manifest.data_checks)
    sentences = [check.detail for check in checks if not check.passed]
    return " ".join(filter(None, [*sentences, rollback_message])) or None


def _find_rolled_back_duplicate(run: Run, manifest: Manifest) -> str | None:
    """Return a rejection message if `manifest` duplicates a rolled-back release, else None.

    `manifest.inputs.key` depends on the code version. After a code upgrade, the same data and
    config still count as a duplicate unless the new code produces different lists.
    """
    _, withdrawn_ids = pointer.get_lineage(run.store)
    for release_id in sorted(withdrawn_ids):
        if not release_id.startswith(str(manifest.as_of)):
            continue
        revision_id = releases.get_newest_revision(run.store, release_id)
        withdrawn = releases.try_read_manifest(run.store, revision_id)
        if not withdrawn:
            continue
        if withdrawn.inputs.key == manifest.inputs.key:
            return f"A rollback withdrew {release_id}, and these are the same inputs."
        if _have_equal_data(withdrawn, manifest) and _may_have_equal_lists(
            run, withdrawn, manifest
        ):
            return (
                f"A rollback withdrew {release_id}. The code has changed since, but these are "
                "the same data, config and lists."
            )
    return None


def _have_equal_data(first: Manifest, second: Manifest) -> bool:
    fields = {"events_digest", "snapshots", "config"}
    return first.inputs.model_dump(include=fields) == second.inputs.model_dump(include=fields)


def _may_have_equal_lists(run: Run, first: Manifest, second: Manifest) -> bool:
    """Return whether `first` and `second` have equal lists, or True if a file is corrupt."""
    try:
        return _hash_lists(run, first) == _hash_lists(run, second)
    except DataError:
        return True


def _hash_lists(run: Run, manifest: Manifest) -> dict[str, int]:
    """Hash each list table of `manifest`, excluding scores, whose rounding varies by version."""
    names = [layout.RECOMMENDATIONS, layout.SIMILAR_ITEMS, layout.FALLBACK]
    names.extend(map(layout.get_shelf_path, manifest.shelves))
    row_hashes = pl.struct(pl.exclude(columns.SCORE)).hash()
    hashes = {}
    for name in manifest.checksums.keys() & names:
        with scan_parquet(run.store, layout.get_release_key(manifest.id, name)) as rows:
            hashes[name] = rows.select(row_hashes.bitwise_xor()).collect(engine="streaming").item()
    return hashes
