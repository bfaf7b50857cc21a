"""Point-in-time versions of the item and user tables at each cutoff."""

from collections.abc import Mapping
from datetime import timedelta

import polars as pl

from nightrec.recmodels.data import AttributeTables, EventLog, Fold, Window, from_epoch_days
from nightrec.recmodels.data.attribute_tables import (
    build_item_table,
    build_static_item_table,
    build_static_user_table,
    build_user_table,
    limit_feature_names,
    select_feature_columns,
)
from nightrec.recmodels.data.vocabulary import describe_id_format
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.rules.rule_types import get_column_sources
from nightrec.schemas import DataError, columns, dates
from nightrec.schemas.config import ItemsConfig
from nightrec.schemas.table_types import ColumnTypes, count_unfit_values
from nightrec.tasks.ingest.snapshots import (
    COLUMN_TYPES,
    Snapshots,
    get_attribute_tables,
    get_rule_columns,
)
from nightrec.tasks.runtime import Run


class TableHistory:
    """The snapshots of a run's attribute tables, which are named "items" and "users".

    Each cutoff uses the last preceding snapshot. A cutoff with no preceding snapshot uses only the
    current values of the static columns: the items' titles and categories, and those in `static`.

    Args:
        run: Provides the config, the store and the date.
        current_keys: The snapshots to use as the current ones, whatever the run's date.

    Attributes:
        snapshots: Each table's snapshots.
        current_keys: The key of each table's current snapshot: the last snapshot up to the end of
            the run's day, or else the newest.
        late_tables: The tables that have no snapshot up to the end of the run's day.
    """

    def __init__(self, run: Run, current_keys: Mapping[str, str] | None = None) -> None:
        self._as_of = run.as_of
        self._config = run.config
        self._store = run.store
        self.snapshots = {
            name: Snapshots(run.store, name, table)
            for name, table in get_attribute_tables(run.config).items()
        }
        self.current_keys: dict[str, str] = {}
        self.late_tables: list[str] = []
        day_end = dates.get_day_start(run.as_of + timedelta(days=1), run.config.timezone)
        for name, snapshots in self.snapshots.items():
            key = (current_keys or {}).get(name) or snapshots.find_key_before(day_end)
            if not key:
                key = snapshots.keys[-1]
                self.late_tables.append(name)
            self.current_keys[name] = key

    def validate_ids(self, log: EventLog) -> list[str]:
        """Check that each current table has an id in `log`, and return notes for the manifest.

        Raises:
            DataError: If no id of a table is in `log`.
        """
        notes = []
        for name, snapshots in self.snapshots.items():
            table = snapshots.table
            rows = snapshots.read_rows(self.current_keys[name])
            log_ids = log.item_ids if isinstance(table, ItemsConfig) else log.user_ids
            if not log_ids.is_in(rows[table.id].implode()).any():
                raise DataError(
                    f"No id in {table.display_name} is in the log: its ids look like "
                    f"{describe_id_format(rows[table.id][0])} and the log's like "
                    f"{describe_id_format(log_ids[0])}.",
                    hint="Check the `id` column and how its values are written.",
                )
            column_names = list(select_feature_columns(rows, table, snapshots.get_types(rows)))
            used_names = limit_feature_names(column_names, table)
            if used_names != column_names:
                notes.append(
                    f"Of {table.display_name}, only {', '.join(used_names)} are used. "
                    "Choose with `attributes`."
                )
            if name in self.late_tables and isinstance(table, ItemsConfig):
                notes.append(
                    f"The item table was first seen after {self._as_of}, so only items with "
                    "earlier events are recommended."
                )
        return notes

    def build_tables(self, window: Window, log: EventLog) -> AttributeTables:
        """Build the tables at `window.start`. Static tables omit ids that `log` first has later."""
        known_ids = {
            "items": log.item_ids.filter(log.item_first_seen_times < window.start),
            "users": log.user_ids.filter(log.user_first_seen_times < window.start),
        }
        tables = {}
        for name, snapshots in self.snapshots.items():
            key: str | None = self.current_keys[name]
            if window.stage != "final":
                key = snapshots.find_key_before(from_epoch_days(window.start))
            tables[name] = self._build_table(name, key, known_ids[name])
        return AttributeTables(**tables)

    def build_current_item_table(self, item_ids: pl.Series) -> pl.DataFrame | None:
        """Build the current item table for a catalogue of `item_ids`, to which it adds no item."""
        if "items" not in self.snapshots:
            return None
        table = self._build_table("items", self.current_keys["items"], item_ids)
        assert table is not None
        return table.drop(columns.LISTED)

    def build_policy(self, log: EventLog | Fold) -> Policy:
        """Build the policy, which contains the list rules, from `log` and the current snapshots."""
        rule_attributes = {
            name: snapshots.read_columns(
                self.current_keys[name], get_rule_columns(self._config, name)
            )
            for name, snapshots in self.snapshots.items()
        }
        stored_types = COLUMN_TYPES.load(self._store)
        policy = Policy.from_tables(
            self._config,
            log,
            rule_attributes.get("users"),
            rule_attributes.get("items"),
            stored_types,
        )
        # An ingest records the tables' types, but does not see the users' latest context.
        sources = get_column_sources(self._config)
        context_types = {
            sources[rule_name].name: column_type
            for rule_name, column_type in self._get_context_types(policy).items()
        }
        if context_types:
            COLUMN_TYPES.update(
                self._store, lambda stored: stored.record_types("logs", context_types)
            )
        return policy

    def count_unfit_values(self, policy: Policy) -> dict[str, int]:
        """Count the values that do not fit their type, in the current tables and in the context.

        Returns:
            The positive counts, under keys such as `items.price` and `logs.device`.
        """
        counts = {
            f"{name}.{column}": unfit_count
            for name, snapshots in self.snapshots.items()
            for column, (unfit_count, _) in snapshots.count_unfit_values(
                self.current_keys[name]
            ).items()
        }
        if context_types := self._get_context_types(policy):
            sources = get_column_sources(self._config)
            for rule_name, unfit_count in count_unfit_values(policy.users, context_types).items():
                counts[f"logs.{sources[rule_name].name}"] = unfit_count
        return counts

    def _get_context_types(self, policy: Policy) -> ColumnTypes:
        """Return the types of the context columns in `policy`, by their names in the rules."""
        names = self._config.get_context_columns()
        return {name: policy.types[name] for name in names if name in policy.types}

    def _build_table(self, name: str, key: str | None, known_ids: pl.Series) -> pl.DataFrame | None:
        snapshots = self.snapshots[name]
        table = snapshots.table
        rows = snapshots.read_rows(key or self.current_keys[name])
        types = snapshots.get_types(rows)
        if not isinstance(table, ItemsConfig):
            if not key:
                return build_static_user_table(rows, table, known_ids, types)
            return build_user_table(rows, table, types)
        if not key:
            return build_static_item_table(rows, table, known_ids, types)
        return build_item_table(rows, table, listed=name not in self.late_tables, types=types)
