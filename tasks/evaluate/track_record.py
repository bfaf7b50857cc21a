"""The track record: each release's accuracy on the events of its serving intervals."""

from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, EventLog, lookup_indices, to_epoch_days
from nightrec.recmodels.data.ground_truth import GroundTruth, sample_window_interactions
from nightrec.recmodels.kernels.top_k import NO_ITEM, select_top_k
from nightrec.schemas import DataError, columns, dates, layout
from nightrec.schemas.manifest import Manifest, TrackEntry
from nightrec.schemas.pointer import Pointer, PointerChange
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.runtime import Run, pipeline_task
from nightrec.tasks.store import pointer, releases

_MAX_PUBLISH_DELAY = timedelta(days=2)  # A release that goes live later than this is a replay.
_LATE_EVENT_PERIOD = timedelta(days=2)  # For this long after its end, an interval is rescored.
_MAX_SCORED_INTERVALS = 20  # Older intervals reuse an earlier manifest's entry.
_MAX_ENTRIES = 120
_DATE_LENGTH = len("YYYY-MM-DD")  # A release's id starts with its date.


class TrackRecord(NamedTuple):
    """One entry for each serving interval, oldest first, and notes for the manifest."""

    entries: list[TrackEntry]
    notes: list[str]


class ServingInterval(NamedTuple):
    """A period in which `release` was live. `until` is None if the period has not ended."""

    release: str
    since: datetime
    until: datetime | None


@pipeline_task("Score the served lists", needs="store")
def compute_track_record(run: Run, dataset: Dataset) -> TrackRecord:
    """Score each release on the events of the release's serving intervals."""
    if not dataset.has_timestamps:
        return TrackRecord([], [])
    manifests = _read_recent_manifests(run)
    previous_entries = {
        (entry.release, entry.since): entry
        for manifest in manifests
        for entry in manifest.track_record
    }
    log = dataset.events.load(run)
    entries = []
    notes = []
    intervals = list_serving_intervals(run, manifests)[-_MAX_ENTRIES:]
    for age, interval in enumerate(reversed(intervals)):
        entry = previous_entries.get((interval.release, interval.since))
        if age < _MAX_SCORED_INTERVALS and not _is_final(entry, interval, run.cutoff):
            try:
                entry = _score_interval(run, log, interval) or entry
            except DataError:
                notes.append(
                    f"The track record leaves out {interval.release}, whose lists are damaged."
                )
        if entry:
            entries.append(entry)
    return TrackRecord(entries[::-1], notes)


def list_serving_intervals(run: Run, manifests: list[Manifest]) -> list[ServingInterval]:
    """Return the periods in which each release was live before the run's cutoff, oldest first.

    Args:
        run: Provides the store, whose pointer log is read, and the cutoff.
        manifests: The release manifests that determine a rollback's date during a replay.
    """
    # Of several changes at one instant, only the last takes effect.
    releases_by_start: dict[datetime, str] = {}
    is_replay = False
    for change in pointer.list_changes(run.store):
        replay_time = _get_replay_time(run, change, manifests)
        # A refilter can follow the promotion of its base after any delay.
        if layout.get_base_id(change.release) != layout.get_base_id(change.previous or ""):
            is_replay = change.time > max(run.cutoff, replay_time + _MAX_PUBLISH_DELAY)
        start_time = replay_time if is_replay else change.time
        if releases_by_start:
            start_time = max(start_time, next(reversed(releases_by_start)))
        releases_by_start[start_time] = layout.get_original_id(change.release)

    intervals: list[ServingInterval] = []
    for start_time, release in releases_by_start.items():
        if intervals and intervals[-1].release == release:
            continue
        if intervals and start_time <= run.cutoff:
            intervals[-1] = intervals[-1]._replace(until=start_time)
        intervals.append(ServingInterval(release, start_time, None))
    return [interval for interval in intervals if interval.since < (interval.until or run.cutoff)]


def _get_replay_time(run: Run, change: PointerChange, manifests: list[Manifest]) -> datetime:
    """Return the time of `change` in event time, for use if past dates were replayed.

    A promotion applies from the start of its release's date. A rollback or a refilter applies
    from the newest date that had been built.
    """
    day = Pointer.from_change(change).as_of
    if change.action in ("rollback", "refilter"):
        for manifest in manifests:
            if manifest.created < change.time:
                day = max(day, manifest.as_of)
    return dates.get_day_start(day, run.config.timezone)


def _read_recent_manifests(run: Run) -> list[Manifest]:
    earlier_ids = [
        release_id
        for release_id in releases.list_base_releases(run.store)
        if release_id[:_DATE_LENGTH] < str(run.as_of)
    ]
    manifests = [
        releases.try_read_manifest(run.store, release_id)
        for release_id in earlier_ids[-_MAX_SCORED_INTERVALS:]
    ]
    return [manifest for manifest in manifests if manifest]


def _is_final(entry: TrackEntry | None, interval: ServingInterval, cutoff: datetime) -> bool:
    """Return whether `entry` is finished and `interval` cannot receive late events.

    Late events are expected until `interval` ended over `_LATE_EVENT_PERIOD` before `cutoff`.
    """
    if not entry or not entry.finished or not interval.until:
        return False
    return interval.until < cutoff - _LATE_EVENT_PERIOD


def _score_interval(run: Run, log: EventLog, interval: ServingInterval) -> TrackEntry | None:
    """Compute the NDCG of the served lists and of the fallback list during `interval`.

    Return None if `interval` has no evaluable user, or the release's manifest is unreadable.
    """
    k = run.config.evaluation.k
    revision = releases.get_newest_revision(run.store, interval.release)
    start_day = to_epoch_days(interval.since)
    end_day = to_epoch_days(interval.until or run.cutoff)
    users, positives, excluded = sample_window_interactions(log, start_day, end_day, run.config)
    if not len(users):
        return None
    manifest = releases.try_read_manifest(run.store, revision)
    if not manifest:
        return None

    fallback_rows = releases.read_table(run.store, manifest.id, layout.FALLBACK, [columns.ITEM])
    fallback_items = lookup_indices(log.item_ids, fallback_rows[columns.ITEM])
    fallback_items = fallback_items[fallback_items != UNKNOWN]
    scores = np.tile(-np.arange(len(fallback_items)), (len(users), 1))
    positions = select_top_k(scores, k, excluded[:, fallback_items]).items
    # An empty position is NO_ITEM, which indexes the last element.
    fallback_lists = np.append(fallback_items, NO_ITEM)[positions]

    served_lists = fallback_lists.copy()  # A user who has no published rows got the fallback.
    user_ids = log.user_ids.gather(users)
    if layout.USERS_WITHOUT_LIST in manifest.checksums:
        unserved_users = releases.read_table(
            run.store, manifest.id, layout.USERS_WITHOUT_LIST, [columns.USER], user_ids
        )
        served_lists[lookup_indices(user_ids, unserved_users[columns.USER])] = NO_ITEM
    column_names = [columns.USER, columns.ITEM, columns.RANK]
    rows = releases.read_table(
        run.store, manifest.id, layout.RECOMMENDATIONS, column_names, user_ids
    ).filter(pl.col(columns.RANK) <= k)
    row_users = lookup_indices(user_ids, rows[columns.USER])
    row_items = lookup_indices(log.item_ids, rows[columns.ITEM])
    served_lists[row_users] = NO_ITEM
    served_lists[row_users, rows[columns.RANK].to_numpy() - 1] = row_items

    ground_truth = GroundTruth(positives, k)
    return TrackEntry(
        release=interval.release,
        as_of=manifest.as_of,
        model=manifest.published_model,
        since=interval.since,
        days=round(end_day - start_day, 2),
        finished=bool(interval.until),
        users=len(users),
        ndcg=ground_truth.compute_ndcg(served_lists).mean(),
        fallback_ndcg=ground_truth.compute_ndcg(fallback_lists).mean(),
    )
