"""`RecommenderConfig`, which resolves the columns that the list rules read."""

from typing import Self

from pydantic import model_validator

from nightrec.schemas import columns
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config.inputs import ItemColumns, LogColumns, UserColumns
from nightrec.schemas.config.model import ModelConfig
from nightrec.schemas.lists import ShelfConfig

# The columns that a rule can read without an attribute table.
USER_ID = "user.id"
ITEM_ID = "item.id"
ITEM_AGE = "item.age_days"
BUILT_IN_COLUMNS = (USER_ID, ITEM_ID, ITEM_AGE)


class RecommenderConfig(ModelConfig):
    """The config of `Recommender.fit`: a `ModelConfig` with the input's column names."""

    logs: LogColumns = LogColumns(user=columns.USER, item=columns.ITEM, time=columns.TIME)
    items: ItemColumns | None = None
    users: UserColumns | None = None

    @property
    def user_table(self) -> UserColumns | None:
        """The `[users]` section if it describes a table, and not only `defaults`."""
        return self.users if self.users and self.users.id else None

    @model_validator(mode="after")
    def _validate_dependencies(self) -> Self:
        """Check that the columns and tables that other keys depend on are configured."""
        self._validate_event_columns()
        self._validate_shelf_events()
        self._validate_reranking_columns()
        self._validate_group_columns()
        self._validate_rule_tables()
        return self

    def _validate_event_columns(self) -> None:
        events = self.events
        has_event_types = events.weights or events.impressions or events.seen is not None
        if (has_event_types or events.target or events.reversals) and not self.logs.event:
            raise ValueError("[events] names event types, so set logs.event to their column")
        if events.like_rating is not None and not self.logs.rating:
            raise ValueError("events.like_rating needs logs.rating, the column of ratings")
        if self.lists.active_days and not self.logs.time:
            raise ValueError("lists.active_days needs logs.time, the column of timestamps")

    def _validate_shelf_events(self) -> None:
        weighted_types = [name.lower() for name, weight in self.events.weights.items() if weight]
        for name, shelf in self.shelves.items():
            for event_type in shelf.event_types or ():
                if not self.logs.event:
                    raise ValueError(f"shelves.{name}.events needs logs.event, the column of types")
                if self.events.weights and event_type not in weighted_types:
                    raise ValueError(
                        f"shelves.{name}.events names `{event_type}`, which has no weight in "
                        f"events.weights. The weighted types are {', '.join(weighted_types)}"
                    )

    def _validate_reranking_columns(self) -> None:
        items = self.items or ItemColumns(id="")
        for name, shelf in self.shelves.items():
            if shelf.category_backoff and not items.category:
                raise ValueError(f"shelves.{name}.category_backoff needs items.category")
        for section, rules in self.all_lists.items():
            if rules.max_per_category and not items.category:
                raise ValueError(f"{section}.max_per_category needs items.category")
            if rules.diversity and not (items.title or items.category):
                raise ValueError(f"{section}.diversity needs items.title or items.category")

    def _validate_group_columns(self) -> None:
        for name, shelf in self.shelves.items():
            group_column = self.resolve_group_column(shelf)
            if group_column in BUILT_IN_COLUMNS:
                raise ValueError(f"shelves.{name}.by must be a column whose values recur")
            if shelf.by in columns.LIST_COLUMNS:
                raise ValueError(
                    f"shelves.{name}.by is also a column of the shelf, so write {group_column}"
                )

    def _validate_rule_tables(self) -> None:
        context_columns = self.get_context_columns()
        for rule_column, key in self.get_rule_columns().items():
            table_section = f"{rule_column.partition('.')[0]}s"
            table = self.user_table if table_section == "users" else self.items
            if rule_column in context_columns or table:
                continue
            message = f"{key} names {rule_column}, so it needs a table under [{table_section}]"
            if table_section == "users":
                message += ", or that column in logs.context"
            raise ValueError(message)

    def resolve_group_column(self, shelf: ShelfConfig) -> str:
        """Return `shelf.by` qualified with the `user.` or `item.` prefix of rule expressions.

        A context column resolves to `user.`. Any other name resolves to `item.` if the name is the
        category column, or if the item table is the only table.
        """
        column = shelf.by or ""
        if column.startswith(("user.", "item.")):
            return column
        normalized_name = normalize_column_name(column)
        if not self.items or normalized_name in map(normalize_column_name, self.logs.context):
            return f"user.{column}"
        category = self.items.category
        is_category = category and normalized_name in ("category", normalize_column_name(category))
        if is_category or not self.user_table:
            return f"item.{column}"
        return f"user.{column}"

    def get_rule_columns(self) -> dict[str, str]:
        """Map each data column that the list rules read to a config key referencing the column.

        An example is `{"item.price": "lists.where"}`. `BUILT_IN_COLUMNS` are omitted.
        """
        keys_by_column = {
            self.resolve_group_column(shelf): f"shelves.{name}.by"
            for name, shelf in self.shelves.items()
            if shelf.by
        }
        # Reversed, so that an inherited rule is attributed to `[lists]` and not to a shelf.
        for section, rules in reversed(self.all_lists.items()):
            for key, expression in rules.get_expressions():
                keys_by_column |= dict.fromkeys(expression.source_names, f"{section}.{key}")
        return {name: key for name, key in keys_by_column.items() if name not in BUILT_IN_COLUMNS}

    def get_context_columns(self) -> dict[str, str]:
        """Map each rule column that is in `logs.context` to its name in the stored events."""
        stored_names = {
            normalize_column_name(f"user.{name}"): columns.CONTEXT_PREFIX + name
            for name in self.logs.context
        }
        return {
            rule_column: stored_names[normalize_column_name(rule_column)]
            for rule_column in self.get_rule_columns()
            if normalize_column_name(rule_column) in stored_names
        }

    def get_user_defaults(self) -> dict[str, str]:
        """Map each rule column that has a value in `users.defaults` to that value, as text."""
        if not self.users:
            return {}
        texts = {}
        for name, value in self.users.defaults.items():
            text = value if isinstance(value, str) else self.users.list_separator.join(value)
            texts[normalize_column_name(f"user.{name}")] = text
        return {
            rule_column: texts[normalize_column_name(rule_column)]
            for rule_column in self.get_rule_columns()
            if normalize_column_name(rule_column) in texts
        }

    def get_table_columns(self, side: str) -> dict[str, str]:
        """Map each rule column in the table of `side`, `"user"` or `"item"`, to its source name."""
        role_columns: dict[str, str | None] = {}
        if self.items:
            role_columns = {"item.title": self.items.title, "item.category": self.items.category}
        context_columns = self.get_context_columns()
        return {
            rule_column: role_columns.get(rule_column) or rule_column.partition(".")[2]
            for rule_column in self.get_rule_columns()
            if rule_column.startswith(side) and rule_column not in context_columns
        }
