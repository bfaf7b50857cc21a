"""The `nightrec status` health check of the live release's integrity, age and exports."""

import os
from datetime import UTC, date, datetime, timedelta

from pydantic import BaseModel

from nightrec.recmodels.serving import migrations
from nightrec.schemas import Config, ConfigError, Manifest, dates, layout
from nightrec.schemas.checks import CheckKind
from nightrec.schemas.errors import CorruptDataError, NightrecError
from nightrec.schemas.hints import Command, Hint, HintRenderer, Option
from nightrec.schemas.pointer import Pointer
from nightrec.tasks.release import missed_dates
from nightrec.tasks.store import Store, pointer, releases
from nightrec.tasks.store.documents import EXPORT_STATE, REMOVALS
lazy from nightrec.tasks.export.exports import is_serving

_DAY = timedelta(days=1)


class Health(BaseModel):
    """The state of a store, as `nightrec status --json` prints it.

    Attributes:
        healthy: Whether a release is live and no problem was found.
        release: The id of the live release.
        as_of: The live release's cutoff date.
        pinned: Whether a rollback pins the live release.
        age_days: The days since `as_of`.
        newest_event_days: The days since the newest event of the live release.
        missed: The scheduled dates immediately before `as_of` that have no release.
        ndcg: The published model's NDCG on its test window.
        exports: For each export, whether the target contains only the complete live release.
        erasure_unfinished: Whether an erasure is in progress or was interrupted.
        message: The state and every problem, in sentences.
    """

    healthy: bool = False
    release: str | None = None
    as_of: date | None = None
    pinned: bool = False
    age_days: float | None = None
    newest_event_days: float | None = None
    missed: list[date] = []
    ndcg: float | None = None
    exports: dict[str, bool] = {}
    erasure_unfinished: bool = False
    message: str = "Nothing is live."


def check_health(config: Config, store: Store) -> Health:
    """Check the pointer, the live release's files and age, the exports, and pending removals."""
    live = pointer.read_pointer(store)
    if not live:
        return Health()
    return _HealthChecker(config, store, live).run_checks()


class _HealthChecker:
    """Runner of the health checks, which populate a `Health` result and collect problems."""

    def __init__(self, config: Config, store: Store, live: Pointer) -> None:
        self._config = config
        self._store = store
        self._live = live
        self._now = datetime.now(UTC)
        self._age_days = (self._now - dates.get_day_start(live.as_of, config.timezone)) / _DAY
        self._problems: list[Hint] = []
        self._health = Health(
            release=live.release,
            as_of=live.as_of,
            pinned=live.pinned,
            age_days=self._age_days,
            exports=dict.fromkeys(config.exports, False),
        )

    def run_checks(self) -> Health:
        self._check_pointer()
        self._check_release()
        self._check_state_documents()
        for name in self._config.exports:
            self._check_export(name)
        health = self._health
        if health.erasure_unfinished:
            self._problems.append("An erasure is not finished. Run its `nightrec forget` again.")
        health.healthy = not self._problems
        if health.healthy:
            as_of = self._live.as_of
            health.missed = missed_dates.find_missed_dates(self._config, self._store, as_of)
        health.message = self._format_message()
        return health

    def _check_pointer(self) -> None:
        max_age_days = self._config.schedule.max_age_days
        if self._age_days > max_age_days:
            self._problems.append(f"That is too old: schedule.max_age_days is {max_age_days:g}.")
        if pointer.is_future_dated(self._live):
            self._problems.append("Its date is in the future; the next run replaces it.")
        # Other programs read the pointer's file directly, and cannot recover it from the log.
        if Pointer.load_or_recover(self._store.read(layout.POINTER), ()) is None:
            self._problems.append(
                t"{layout.POINTER} is missing or corrupt. {CorruptDataError.default_hint}"
            )

    def _check_release(self) -> None:
        try:
            manifest = releases.verify_stored_release(self._store, self._live.release, quick=True)
        except (CorruptDataError, ConfigError) as error:
            self._problems.append(str(error))
            return
        self._health.ndcg = manifest.models[manifest.published_model].metrics.get("ndcg")
        newest_time = migrations.get_newest_event_time(manifest, self._config.timezone)
        if not newest_time:
            return
        event_age_days = (self._now - newest_time) / _DAY
        self._health.newest_event_days = event_age_days
        release_age_days = max(self._age_days, self._config.schedule.max_age_days)
        if event_age_days > release_age_days + self._get_allowed_gap_days(manifest):
            self._problems.append(
                f"Its newest event is {event_age_days:.1f} days old. Check the export of the logs."
            )

    def _get_allowed_gap_days(self, manifest: Manifest) -> float:
        """Return the maximum gap without events, in days, from `manifest` or else the config."""
        for check in reversed(manifest.data_checks):
            if check.kind == CheckKind.FRESHNESS:
                return check.numbers["allowed_days"]
        return self._config.checks.max_silence_days + 1

    def _check_state_documents(self) -> None:
        """Check the last exported release of each export, and whether a removal is pending."""
        try:
            exported_releases = EXPORT_STATE.load(self._store).exported
            for name in self._config.exports:
                self._health.exports[name] = exported_releases.get(name) == self._live.release
            removals = REMOVALS.load(self._store)
        except CorruptDataError as error:
            self._problems.append(str(error))
            return
        self._health.erasure_unfinished = not removals.is_finished
        if removals.unconfirmed_as_of and self._config.retention.events_days:
            self._problems.append(
                t"An unusually large expiry awaits confirmation. Run {Command('expire')} to see "
                t"it, and {Command('expire', Option('confirm'))} if it is intended."
            )

    def _check_export(self, name: str) -> None:
        export = self._config.exports[name]
        is_current = self._health.exports
        # A monitor may run without the database's credentials. It then trusts the stored state.
        if is_current[name] and export.url_env in os.environ:
            try:
                is_current[name] = is_serving(self._store, export, self._live.release)
            except NightrecError as error:
                is_current[name] = False
                self._problems.append(f"The export {name} cannot be checked. {error}")
                return
        if not is_current[name]:
            self._problems.append(
                t"The export {name} lacks a part of it, or keeps an earlier release. "
                t"Run {Command('export')}."
            )

    def _format_message(self) -> str:
        sentences: list[Hint] = [
            f"{self._live.release} is live, and its data ends {self._age_days:.1f} days ago.",
            *self._problems,
        ]
        if self._live.pinned:
            sentences.append(
                t"It is pinned by a rollback; unpin it with {Command('rollback', Option('unpin'))}."
            )
        if self._health.missed:
            sentences.append(missed_dates.describe_missed_dates(self._health.missed))
        return " ".join(map(HintRenderer().render, sentences))
