"""Applying the newest tables to the release that is live, or that is about to go live.

This module imports no Prefect, so the `refilter` and `rollback` commands need no server.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

from nightrec.schemas import DataError, Manifest, ModelConfig, NightrecError, StoreError
from nightrec.schemas.config import RecommenderConfig
from nightrec.schemas.hints import Option
from nightrec.schemas.manifest import RefilterOutcome
from nightrec.schemas.pointer import Pointer
from nightrec.tasks.data_checks.newest_tables import select_newest_tables, try_take_snapshots
from nightrec.tasks.erasure.forget import resume_overlapping_erasure
from nightrec.tasks.erasure.writers import register_writer
from nightrec.tasks.ingest.snapshots import require_rule_columns, take_snapshots
from nightrec.tasks.runtime import Run
from nightrec.tasks.store import pointer, releases, retention
lazy from nightrec.tasks.release.refilter import refilter_release

_MAX_ATTEMPTS = 10  # A refilter starts again whenever another release goes live during it.
_AUTOMATIC_NOTE = "The newest tables, applied by a nightly run that published nothing."


def refilter_on_request(run: Run, note: str = "", force: bool = False) -> RefilterOutcome:
    """Read and check the tables, and apply them and the config's rules to the live release.

    Args:
        run: Provides the config and the store.
        note: A comment for the pointer log.
        force: Whether to accept a table that fails its check.

    Raises:
        ConfigError: If no release is live, or a table or a rule is misconfigured.
        DataError: If a table is unreadable, or fails its check without `force`.
        RefusedError: If the refiltered lists fail the validity checks.
    """
    pointer.require_pointer(run.store)
    require_rule_columns(run.config)
    take_snapshots(run.config, run.store)
    if failures := select_newest_tables(run, accept=force).describe_failures():
        if not force:
            raise DataError(
                f"Nothing was refiltered. {failures}",
                hint=t"Fix the export. If the table is correct, run once with {Option('force')}, "
                t"which is stored.",
            )
        note = f"{note} Overrides: {failures}".strip()
    outcome = _refilter_live_release(run, run.config, note)
    if outcome.status == "unchanged":
        outcome.message = f"Nothing changed: {outcome.release} obeys the newest tables and rules."
    with contextlib.suppress(StoreError):  # The next nightly run retries.
        retention.delete_expired_releases(run.store, run.config, only_refilters=True)
    return outcome


def try_refilter_live_release(
    run: Run, config: RecommenderConfig | None = None, reads_tables: bool = False
) -> RefilterOutcome:
    """Apply the newest valid tables to the live release, and report any failure in the result.

    Args:
        run: Provides the config and the store, in which a release is live.
        config: The rules to apply. None applies the live release's own rules.
        reads_tables: Whether to first take snapshots of the tables whose sources are readable.
    """
    warnings = try_take_snapshots(run) if reads_tables else []
    try:
        outcome = _refilter_live_release(run, config, _AUTOMATIC_NOTE)
    except NightrecError as error:
        outcome = _create_failure(pointer.require_pointer(run.store).release, error)
    outcome.message = _join_sentences(outcome.message, *warnings)
    return outcome


def refilter_with_newest_tables(
    run: Run, manifest: Manifest, config: RecommenderConfig | None = None, accept: bool = False
) -> RefilterOutcome:
    """Write a refilter of `manifest`'s release if a row changes, without moving the pointer.

    Args:
        run: Provides the tables' config and the store.
        manifest: The manifest of the release to refilter.
        config: The rules to apply. None applies the release's own rules.
        accept: Whether to use a newest table that fails its check, instead of the last valid one.

    Raises:
        RefusedError: If the refiltered lists fail the validity checks.
    """
    warnings = [] if config else _take_snapshots_for_own_rules(run, manifest)
    tables = select_newest_tables(run, accept)
    outcome = RefilterOutcome(status="unchanged", release=manifest.id, previous=manifest.id)
    refiltered = None
    if config or not _has_snapshots(manifest, tables.snapshot_keys):
        refiltered = refilter_release(run, manifest.id, config, tables.snapshot_keys)
    if refiltered and refiltered.refilter:
        outcome.status = "refiltered"
        outcome.release = refiltered.id
        applied = "the newest tables and the config's rules" if config else "the newest tables"
        outcome.message = (
            f"Refiltered {manifest.id} as {refiltered.id}, with {applied}. "
            f"{refiltered.refilter.format_summary()}"
        )
    if tables.failed_checks and not accept:
        warnings.append(f"A table's last valid snapshot is used. {tables.describe_failures()}")
    outcome.message = _join_sentences(outcome.message, *warnings)
    return outcome


def refilter_and_roll_back(
    run: Run, release: str | None, note: str, force: bool
) -> tuple[Pointer, str]:
    """Apply the newest valid tables to `release`, then make the result live and pin it.

    Args:
        run: Provides the config and the store.
        release: The release's id. By default it is the live release's predecessor.
        note: A comment for the pointer log.
        force: Whether to allow a release that the gate refused, or that cannot be refiltered.

    Returns:
        The new pointer, and a message that describes it and the refilter.
    """
    messages = []

    def refilter_target(manifest: Manifest) -> str:
        warnings = try_take_snapshots(run)
        try:
            outcome = refilter_with_newest_tables(run, manifest)
        except NightrecError as error:
            outcome = _create_failure(manifest.id, error)
            if not force:
                error.message = f"Nothing was rolled back. {outcome.message}"
                error.hint = t"To make it live as it is, run again with {Option('force')}."
                raise
        messages.extend([outcome.message, *warnings])
        return outcome.release

    # Unlike `guard_against_erasures`, this cannot fail on the state of the event files.
    with register_writer(run.store):
        pointer.roll_back_release(run.store, release, note, force, refilter_target)
    with contextlib.suppress(NightrecError):  # `status` reports an unfinished erasure.
        resume_overlapping_erasure(run.config, run.store)
    current = pointer.require_pointer(run.store)
    return current, _join_sentences(*messages, pointer.describe_pointer(current, run.hints))


def _refilter_live_release(
    run: Run, config: RecommenderConfig | None, note: str
) -> RefilterOutcome:
    """Replace the live release by its refilter, starting again if the pointer moves meanwhile."""
    store = run.store
    for _ in range(_MAX_ATTEMPTS):
        source_id = pointer.require_pointer(store).release
        try:
            manifest = releases.read_manifest(store, source_id)
            outcome = refilter_with_newest_tables(run, manifest, config)
        except NightrecError, OSError:  # An erasure deletes the release that it replaces.
            if pointer.require_pointer(store).release == source_id:
                raise
            continue
        if outcome.status == "unchanged":
            if pointer.require_pointer(store).release == source_id:
                return outcome
        elif pointer.replace_with_refilter(store, source_id, outcome.release, note):
            return outcome
        else:
            releases.delete_release(store, outcome.release)
    raise StoreError(
        f"Another release went live during each of {_MAX_ATTEMPTS} attempts to refilter.",
        hint="Run fewer commands concurrently.",
    )


def _take_snapshots_for_own_rules(run: Run, manifest: Manifest) -> list[str]:
    """Read the tables again if the rules of `manifest` read a column that `run.config` does not.

    A snapshot omits such a column. Returns a warning for each table that cannot be read.
    """
    sections = manifest.inputs.config
    own = ModelConfig(lists=sections["lists"], shelves=sections.get("shelves", {}))
    logs = run.config.logs
    if manifest.inputs.context_columns is not None:  # They decide which columns are the table's.
        logs = logs.model_copy(update={"context": manifest.inputs.context_columns})
    config = run.config.model_copy(
        update={"lists": own.lists, "shelves": own.shelves, "logs": logs}
    )
    if all(
        config.get_table_columns(side).keys() <= run.config.get_table_columns(side).keys()
        for side in ("item", "user")
    ):
        return []
    return try_take_snapshots(replace(run, config=config))


def _has_snapshots(manifest: Manifest, snapshot_keys: Mapping[str, str]) -> bool:
    """Return whether the release of `manifest` was built from all of `snapshot_keys`."""
    return snapshot_keys.items() <= manifest.inputs.snapshots.items()


def _create_failure(release: str, error: NightrecError) -> RefilterOutcome:
    message = f"The newest tables cannot be applied to {release}. {error.message}"
    return RefilterOutcome(status="failed", release=release, previous=release, message=message)


def _join_sentences(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
