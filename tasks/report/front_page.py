"""The store's front page, which shows the live release and the latest runs' final states."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from nightrec.schemas import Config, Manifest, layout
from nightrec.schemas.pointer import Pointer, PointerChange
from nightrec.schemas.run_state import RunHistory, RunRecord
from nightrec.tasks.report import rendering, summary
from nightrec.tasks.store import Store, pointer, releases
from nightrec.tasks.store.documents import EXPORT_STATE, RUN_HISTORY

# The limit is for each flow, so that many runs of one cannot evict the records of another.
_MAX_RUNS_PER_FLOW = 14
_MAX_LISTED_RELEASES = 20
_MAX_LISTED_CHANGES = 10
_ACTION_LABELS = {
    "promote": "Published",
    "override": "Forced live",
    "rollback": "Rolled back and pinned",
    "unpin": "Unpinned",
    "refilter": "Refiltered",
}


def update_front_page(config: Config, store: Store, run_record: RunRecord | None = None) -> None:
    """Render and write the front page from the current state of `store`.

    The write is conditional, and the page is rendered again after a conflict, so that a
    concurrent writer cannot leave an older page in place.

    Args:
        config: The config, which defines the exports.
        store: The store that contains the front page.
        run_record: A run that has just ended, to add to the run history first.
    """
    if run_record:
        RUN_HISTORY.update(store, partial(_append_run_record, run_record))
    store.update(layout.FRONT_PAGE, lambda _: _render_page(config, store).encode())


def _append_run_record(run_record: RunRecord, history: RunHistory) -> None:
    same_flow_runs = [run for run in history.runs if run.flow == run_record.flow]
    evicted_runs = same_flow_runs[: -(_MAX_RUNS_PER_FLOW - 1)]
    history.runs = [*(run for run in history.runs if run not in evicted_runs), run_record]


def _render_page(config: Config, store: Store) -> str:
    live = pointer.read_pointer(store)
    changes = pointer.list_changes(store)
    release_ids = releases.list_release_ids(store)
    manifests = _read_listed_manifests(store, releases.list_base_releases(store), live)
    live_manifest = manifests.get(live.release) if live else None
    newest_manifest = next(filter(None, manifests.values()), None)
    revisions = {layout.get_original_id(release_id): release_id for release_id in release_ids}
    once_live_ids = {layout.get_base_id(change.release) for change in changes}
    exported = EXPORT_STATE.load(store).exported
    stale_exports = [name for name in config.exports if live and exported.get(name) != live.release]
    latest_changes = reversed(changes[-_MAX_LISTED_CHANGES:])
    return rendering.render_template(
        "front_page",
        now=datetime.now(UTC),
        live=live,
        latest_switch=_find_latest_switch(changes, layout.get_original_id),
        promotion=_find_latest_switch(changes, layout.get_base_id),
        headline=live_manifest and summary.format_headline(live_manifest),
        stale_exports=stale_exports,
        runs=RUN_HISTORY.load(store).runs[::-1],
        get_stored_revision=lambda release: revisions.get(layout.get_original_id(release or "")),
        was_live=lambda release: layout.get_base_id(release) in once_live_ids,
        manifests=manifests,
        pointer_changes=[(change, _describe_pointer_action(change)) for change in latest_changes],
        track_record=rendering.build_track_record_view(
            newest_manifest.track_record if newest_manifest else []
        ),
    )


def _read_listed_manifests(
    store: Store, release_ids: list[str], live: Pointer | None
) -> dict[str, Manifest | None]:
    """Read the live and newest manifests, by descending date. An unreadable manifest is None."""
    listed_ids = release_ids[-_MAX_LISTED_RELEASES:][::-1]
    if live:
        listed_ids = list(dict.fromkeys([live.release, *listed_ids]))
    listed_ids.sort(key=lambda release_id: release_id[:10], reverse=True)  # Its ISO date.
    return {release_id: releases.try_read_manifest(store, release_id) for release_id in listed_ids}


def _find_latest_switch(
    changes: list[PointerChange], get_id: Callable[[str], str]
) -> PointerChange | None:
    """Return the last of `changes` whose two releases have different results of `get_id`."""
    for change in reversed(changes):
        if get_id(change.release) != get_id(change.previous or ""):
            return change
    return None


def _describe_pointer_action(change: PointerChange) -> str:
    if change.note == pointer.ERASURE_NOTE:
        return "Revised for an erasure"
    return _ACTION_LABELS[change.action]
