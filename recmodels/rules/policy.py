"""A config's list rules, together with the current values of the columns that they read.

Models never see these columns, so changing a rule does not refit any model.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Self

import numpy as np
import polars as pl

from nightrec.recmodels.data import EventLog, Fold
from nightrec.recmodels.data.fold import find_latest_context
from nightrec.recmodels.rules.rule_types import BUILT_IN_TYPES, check_rule_types, resolve_rule_types
from nightrec.recmodels.rules.segments import HAS_TABLE_ROW, Segments
from nightrec.schemas import ConfigError, columns
from nightrec.schemas.column_types import ColumnType
from nightrec.schemas.config import RecommenderConfig
from nightrec.schemas.config_file import require_columns
from nightrec.schemas.table_types import StoredTypes


def _create_empty_table(id_column: str) -> pl.DataFrame:
    return pl.DataFrame(schema={id_column: pl.String})


@dataclass(frozen=True, eq=False)
class Policy:
    """The config and the attribute columns that the list rules read, as stored in a release.

    Attributes:
        setup: The config, with `models` at its defaults.
        users: The column `user_id`, which is the sort key, and as text the user and context columns
            that the rules read, under names such as `user.region`. If both sources are read,
            also the Boolean column `HAS_TABLE_ROW`.
        items: The same layout as `users`, with `item_id` and names such as `item.margin`.
        types: The type of each of those columns and of the built-in columns, for `bind_types`.
            An undeclared column that has never had a value is omitted.
    """

    setup: RecommenderConfig = field(default_factory=RecommenderConfig)
    users: pl.DataFrame = field(default_factory=lambda: _create_empty_table(columns.USER))
    items: pl.DataFrame = field(default_factory=lambda: _create_empty_table(columns.ITEM))
    types: dict[str, ColumnType] = field(default_factory=lambda: dict(BUILT_IN_TYPES))

    @classmethod
    def from_tables(
        cls,
        config: RecommenderConfig,
        log: EventLog | Fold,
        users: pl.DataFrame | None,
        items: pl.DataFrame | None,
        stored_types: StoredTypes | None = None,
    ) -> Self:
        """Build a policy from the user, item and context columns that `config`'s rules read.

        Args:
            config: The config. Only the `RecommenderConfig` sections are retained.
            log: The events, or their final fold, which provide each user's latest context.
            users: The user table as text, sorted by id, or None.
            items: The item table as text, sorted by id, or None.
            stored_types: The types that were inferred earlier. Any other type is inferred now.

        Raises:
            ConfigError: If a rule references a missing column, or has a type mismatch.
        """
        user_table = _select_rule_columns(config, "user", users)
        item_table = _select_rule_columns(config, "item", items)
        if context_columns := config.get_context_columns():
            user_table = _join_latest_context(user_table, log, context_columns)
        values = user_table.to_dict() | item_table.to_dict()
        column_types = resolve_rule_types(config, values, stored_types or StoredTypes())
        check_rule_types(config, values, column_types)
        return cls(_copy_without_models(config), user_table, item_table, column_types)

    @cached_property
    def segments(self) -> Segments:
        """The users' attributes, from which those of any query row are resolved."""
        return Segments(self.users, self.setup, self.types)


def _select_rule_columns(
    config: RecommenderConfig, entity: Literal["user", "item"], rows: pl.DataFrame | None
) -> pl.DataFrame:
    """Select the id column of `rows` and the columns that the rules read, under rule names."""
    id_column = columns.USER if entity == "user" else columns.ITEM
    if rows is None:
        return _create_empty_table(id_column)
    source_names = require_columns(config, entity, rows.columns)
    if entity == "item" and not source_names:  # Every user of the table has a published row.
        return _create_empty_table(id_column)
    table_config = config.users if entity == "user" else config.items
    assert table_config is not None
    source_names = {id_column: table_config.id} | source_names
    return pl.DataFrame({name: rows[source_name] for name, source_name in source_names.items()})


def _join_latest_context(
    user_table: pl.DataFrame, log: EventLog | Fold, context_columns: dict[str, str]
) -> pl.DataFrame:
    """Join each user's latest context in `log` to `user_table`.

    `context_columns` maps a column's name in the rules to its name in `log`.
    """
    if isinstance(log, EventLog):
        user_ids = log.user_ids
        latest = find_latest_context(log, np.inf, context_columns.values())
    else:
        user_ids = log.users.ids
        latest = log.users.attributes
    for rule_name, log_name in context_columns.items():
        if log_name not in latest:
            raise ConfigError(
                f"A rule reads {rule_name}, but the release was trained without that context.",
                hint="Publish a new release.",
            )
    context = {rule_name: latest[log_name] for rule_name, log_name in context_columns.items()}
    context_table = pl.DataFrame({columns.USER: user_ids, **context})
    joined = user_table.join(context_table, columns.USER, "full", coalesce=True).sort(columns.USER)
    if user_table.width == 1:
        return joined
    has_table_row = joined[columns.USER].is_in(user_table[columns.USER].implode())
    return joined.with_columns(has_table_row.alias(HAS_TABLE_ROW))


def _copy_without_models(config: RecommenderConfig) -> RecommenderConfig:
    """Return `config` as a `RecommenderConfig` with the default `models` section.

    A release stores its model settings separately.
    """
    names = RecommenderConfig.model_fields.keys() - {"models"}
    sections = RecommenderConfig(**{name: getattr(config, name) for name in names})
    # The round trip drops the fields that subclasses of the sections add, such as paths.
    return RecommenderConfig(**sections.model_dump())
