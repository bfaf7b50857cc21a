"""Deletion of expired releases, unused cache entries, and orphaned files of killed runs."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from nightrec.schemas import Config, layout
from nightrec.tasks.store import pointer, releases
from nightrec.tasks.store.base import Store
from nightrec.tasks.store.leases import lease_release

_SECONDS_PER_MINUTE = 60
_SECONDS_PER_DAY = 86_400
# No running command can own a file that is older than a day and than this many run timeouts.
_ABANDONED_AFTER_TIMEOUTS = 2


def delete_expired_objects(
    store: Store, config: Config, used_cache_names: Collection[str] | None = None
) -> None:
    """Delete the releases that `[schedule]` no longer retains, and abandoned files.

    Args:
        store: The store to clean.
        config: Specifies the retention of releases, and the timeout of a run.
        used_cache_names: The cache entries that the newest nightly run used. Other entries are
            deleted after one day or `_ABANDONED_AFTER_TIMEOUTS` run timeouts, whichever is longer.
            None leaves the cache unchanged.
    """
    delete_expired_releases(store, config)

    abandoned_before = _get_abandonment_cutoff(config)
    store.delete(_list_keys_before(store, layout.PENDING, abandoned_before))
    store.delete(_list_keys_before(store, layout.LEGACY_LEASES, abandoned_before))
    if used_cache_names is not None:
        used_keys = {layout.get_cache_key(name) for name in used_cache_names}
        old_keys = _list_keys_before(store, layout.CACHE, abandoned_before)
        # A shard's key is its entry's key, a dot and a suffix.
        store.delete(key for key in old_keys if key.partition(".")[0] not in used_keys)
    store.delete_incomplete_writes(abandoned_before)


def delete_expired_releases(store: Store, config: Config, only_refilters: bool = False) -> None:
    """Delete expired releases, except the newest `schedule.keep_releases` and those in use.

    A refilter does not count toward `keep_releases`.

    Args:
        store: The store to clean.
        config: Specifies the retention of releases, and the timeout of a run.
        only_refilters: Whether to keep every base release, even an expired one.
    """
    newest_ids = releases.list_base_releases(store)[-config.schedule.keep_releases :]
    retained_ids = _find_rollback_targets(store, newest_ids) | _find_releases_in_use(store)
    for release in _list_expired_releases(store, config, retained_ids):
        if only_refilters and not layout.parse_refilter_number(release):
            continue
        with lease_release(store, release, "delete") as is_acquired:
            # Checked again under the lease, since a rollback may have made the release live.
            if is_acquired and release not in _find_releases_in_use(store):
                releases.delete_release(store, release)
    _delete_unused_refilter_counters(store)


def _list_expired_releases(store: Store, config: Config, retained_ids: set[str]) -> list[str]:
    """List the releases outside `retained_ids` that are expired or abandoned.

    A base release expires `keep_days` after it was built, and a refilter that long after it first
    went live. Incomplete uploads, superseded revisions and unused refilters can be abandoned.
    """
    expired_before = time.time() - config.schedule.keep_days * _SECONDS_PER_DAY
    abandoned_before = _get_abandonment_cutoff(config)
    modified_times: dict[str, float] = defaultdict(float)
    for entry in store.list_entries(layout.RELEASES):
        if (release := layout.parse_release_id(entry.key)) and release not in retained_ids:
            modified_times[release] = max(modified_times[release], entry.modified)
    first_live_times = {
        layout.get_original_id(change.release): change.time.timestamp()
        for change in reversed(pointer.list_changes(store))
    }
    current_ids = releases.list_release_ids(store)

    def is_expired(release: str) -> bool:
        modified_time = modified_times[release]
        if release not in current_ids:
            return modified_time < abandoned_before
        if not layout.parse_refilter_number(release):
            return releases.get_build_time(store, release, modified_time) < expired_before
        if live_time := first_live_times.get(layout.get_original_id(release)):
            return live_time < expired_before
        return modified_time < abandoned_before

    return list(filter(is_expired, modified_times))


def _get_abandonment_cutoff(config: Config) -> float:
    """Return the Unix time before which no running command can have written a file."""
    timeout_seconds = _SECONDS_PER_MINUTE * config.compute.max_minutes
    return time.time() - max(_SECONDS_PER_DAY, _ABANDONED_AFTER_TIMEOUTS * timeout_seconds)


def _find_rollback_targets(store: Store, release_ids: Iterable[str]) -> set[str]:
    """Return the base release of each of `release_ids`, and the base's last served refilter."""
    targets = set()
    for base_id in map(layout.get_base_id, release_ids):
        targets.add(releases.get_newest_revision(store, base_id))
        targets.add(pointer.find_last_served_release(store, base_id))
    return targets


def _find_releases_in_use(store: Store) -> set[str]:
    """Return the live release and its base, the default rollback target, and the previous one."""
    current = pointer.read_pointer(store)
    if not current:
        return set()
    used_ids = _find_rollback_targets(store, pointer.get_lineage(store).releases[-2:])
    live_id = layout.get_original_id(current.release)
    for change in reversed(pointer.list_changes(store)):
        if change.previous and layout.get_original_id(change.previous) != live_id:
            used_ids.add(releases.get_newest_revision(store, change.previous))
            break
    return {current.release, *used_ids}


def _delete_unused_refilter_counters(store: Store) -> None:
    # Listed before the releases, so that the counter of a release written meanwhile is not seen.
    counter_keys = set(store.list_keys(layout.REFILTER_COUNTERS))
    used_keys = map(layout.get_refilter_counter_key, releases.list_release_ids(store))
    store.delete(sorted(counter_keys.difference(used_keys)))


def _list_keys_before(store: Store, prefix: str, before: float) -> list[str]:
    return [entry.key for entry in store.list_entries(prefix) if entry.modified < before]
