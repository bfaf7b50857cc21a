"""Rebuilding of the stored events under a changed config.

All source files are read again. Stored events whose files no longer exist are converted and
retained, as are the corrections.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nightrec.schemas import Accounting, Config, ConfigError, layout
from nightrec.schemas.hints import Option
from nightrec.schemas.parsing.events import get_event_schema
from nightrec.tasks.event_store import EventStore, event_rows, revisions
from nightrec.tasks.event_store.ledger import Ledger
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.ingest import logs
from nightrec.tasks.ingest.day_partitions import DayPartitions
from nightrec.tasks.ingest.staging import Staging
from nightrec.tasks.maintenance.conversion import EventConversion
from nightrec.tasks.store import Store


class RebuildResult(NamedTuple):
    """The result of a rebuild.

    Attributes:
        accounting: The row counts of the source files.
        carried_count: The number of retained events that are in no source file.
    """

    accounting: Accounting
    carried_count: int


def rebuild_logs(config: Config, store: Store, files_only: bool = False) -> RebuildResult:
    """Re-ingest all source files under `config`, in one revision that archives the old events.

    Args:
        config: The new config.
        store: The store to rebuild.
        files_only: Whether to discard the corrections, and the events that are in no source file.

    Raises:
        ConfigError: If `files_only` is False, and corrections or events without a source file
            cannot be converted to `config`.
        DataError: If the source files cannot be ingested.
    """
    event_store = EventStore.open(store)
    old_ledger = event_store.ledger
    exclusions = Exclusions.from_store(config, store)
    new_ledger = Ledger(erasures=old_ledger.erasures)
    new_ledger.record_ingest_settings(config)
    if old_ledger.rebuilding or not old_ledger.column_mapping:
        files_only = True
    sources = logs.find_logs(config, Ledger() if files_only else old_ledger)
    with (
        Staging(config, exclusions, sources) as staging,
        DayPartitions() as carried_events,
        DayPartitions() as corrections,
    ):
        if sources:
            logs.require_events(staging)
        staging.raise_failures()
        logs.require_distinct_event_ids(staging)
        rebuild = _Rebuild(event_store, staging, carried_events, corrections)
        if not files_only:
            rebuild.convert_retained_events()
            new_ledger.replaced = event_store.ledger.replaced

        # Carrying events over saves the inventory, so `old_ledger` is outdated here.
        ledger = revisions.commit_revision(
            store, event_store.ledger, new_ledger, rebuild.generate_files()
        )
        rebuilt_store = EventStore(store, ledger)
        kept_count = rebuild.kept_count + logs.deduplicate_event_ids(rebuilt_store, staging)
        store.delete(store.list_keys(layout.QUARANTINE))
        logs.record_files(rebuilt_store, staging, kept_count)
        return RebuildResult(staging.build_accounting(kept_count), rebuild.carried_count)


@dataclass
class _Rebuild:
    """Generates the event and correction files of a rebuild.

    Attributes:
        event_store: The events before the rebuild.
        staging: The source files, read under the new config.
        carried_events: The converted events that are in no source file.
        corrections: The converted corrections.
        kept_count: The number of events that `generate_files` has taken from the source files.
        carried_count: The number of additional events taken from `carried_events`.
    """

    event_store: EventStore
    staging: Staging
    carried_events: DayPartitions
    corrections: DayPartitions
    kept_count: int = 0
    carried_count: int = 0

    def convert_retained_events(self) -> None:
        """Populate `carried_events` and `corrections` from `event_store`.

        The source files are read a second time, under the old config, to find which stored events
        they contain.
        """
        event_store = self.event_store
        config = self.staging.config
        old_config = event_store.ledger.restore_ingest_config(config)
        known_files = Ledger(files=event_store.ledger.files)
        at_risk_count = 0
        with Staging(
            old_config, self.staging.exclusions, self.staging.sources, known_files
        ) as old_staging:
            logs.remove_truncated_rows(event_store, old_staging)
            event_store.save_inventory()
            conversion = EventConversion.infer_from_events(
                old_config, config, old_staging, self.staging
            )
            for day in event_store.list_days():
                sourceless_events = event_store.read_day(day)
                correction = event_store.read_correction(day)
                source_events = old_staging.try_read_events(day)
                if source_events is not None:
                    source_events = event_rows.apply_correction(source_events, correction)
                    sourceless_events = event_rows.subtract_events(sourceless_events, source_events)
                at_risk_count += sourceless_events.height
                if correction is not None:
                    removed_events, _ = event_rows.split_correction(correction)
                    at_risk_count += removed_events.height
                if conversion:
                    converted_events = conversion.convert_events(sourceless_events)
                    self.carried_events.add(conversion.apply_row_filter(converted_events))
                    if correction is not None:
                        self.corrections.add(conversion.convert_events(correction))
        if at_risk_count and not conversion:
            raise ConfigError(
                f"{at_risk_count:,} stored or corrected events are in no file at "
                f"{config.logs.display_name}, and cannot be converted, because the new settings "
                "give different users, items or times. Nothing was changed.",
                hint=t"Restore those files or the settings, or use a new store. To discard those "
                t"events and any corrections, run again with {Option('files_only')}.",
            )

    def generate_files(self) -> Iterator[revisions.RevisedFile]:
        """Yield every event and correction file. A day without rows yields an empty file."""
        no_events = get_event_schema(self.staging.config.logs).to_frame()
        days = {
            *self.event_store.list_days(),
            *self.staging.list_days(),
            *self.carried_events.list_days(),
        }
        for day in sorted(days, key=str):
            source_events = event_rows.apply_correction(
                event_rows.union_events(no_events, self.staging.try_read_events(day)),
                self.corrections.try_read_events(day),
            )
            events = event_rows.union_events(
                source_events, self.carried_events.try_read_events(day)
            )
            self.kept_count += source_events.height
            self.carried_count += events.height - source_events.height
            yield layout.get_events_key(day), events

        old_correction_keys = self.event_store.list_keys(layout.CORRECTIONS)
        old_corrected_days = map(layout.parse_events_day, old_correction_keys)
        for day in {*old_corrected_days, *self.corrections.list_days()}:
            correction = self.corrections.try_read_events(day)
            if correction is None:
                correction = event_rows.build_correction(no_events, no_events)
            yield layout.get_corrections_key(day), correction
