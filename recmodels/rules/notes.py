"""Notes on the settings that have no effect, usually because of a typo."""

import polars as pl

from nightrec.recmodels.data import AttributeTables, EventLog
from nightrec.schemas import columns
from nightrec.schemas.config import RecommenderConfig
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.parsing.ids import normalize_ids

_MAX_SHOWN_IDS = 10


def describe_unused_settings(
    config: RecommenderConfig, item_ids: pl.Series, tables: AttributeTables
) -> list[str]:
    """Return notes on the denied ids that match no item, and on the defaults that no rule reads.

    Args:
        config: The config whose rules are checked.
        item_ids: The ids of the items with events.
        tables: The current tables, which provide the ids of the other items.
    """
    if tables.items is not None:
        item_ids = pl.concat([item_ids, tables.items[columns.ITEM]])
    return [*_describe_unmatched_ids(config, item_ids), *_describe_unread_defaults(config)]


def describe_absent_targets(log: EventLog) -> list[str]:
    """Return a note on each type in `events.target` that no event of `log` has."""
    return [
        f"events.target has `{name}`, but no event has that type."
        for name in log.target_types or ()
        if name not in log.event_type_names
    ]


def _describe_unmatched_ids(config: RecommenderConfig, item_ids: pl.Series) -> list[str]:
    notes = []
    for section, rules in config.all_lists.items():
        inherited_ids = set() if rules is config.lists else set(config.lists.deny)
        denied_ids = pl.Series(sorted(set(rules.deny) - inherited_ids), dtype=pl.String)
        is_matched = normalize_ids(denied_ids, config.logs.join_spellings).is_in(item_ids.implode())
        unmatched_ids = denied_ids.filter(~is_matched.fill_null(False))
        if unmatched_ids.is_empty():
            continue
        shown_ids = ", ".join(map(repr, unmatched_ids.head(_MAX_SHOWN_IDS)))
        if len(unmatched_ids) > _MAX_SHOWN_IDS:
            shown_ids += f" and {len(unmatched_ids) - _MAX_SHOWN_IDS:,} more"
        notes.append(f"{section}.deny has ids that match no item: {shown_ids}.")
    return notes


def _describe_unread_defaults(config: RecommenderConfig) -> list[str]:
    rule_columns = list(config.get_rule_columns())
    normalized_columns = set(map(columns.normalize_column_name, rule_columns))
    return [
        f"users.defaults has `{name}`, but no rule reads user.{name}."
        + suggest_name(f"user.{name}", rule_columns)
        for name in (config.users.defaults if config.users else ())
        if columns.normalize_column_name(f"user.{name}") not in normalized_columns
    ]
