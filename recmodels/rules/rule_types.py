"""The types of the columns that the list rules read, and the check of the rules against them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from nightrec.schemas import ConfigError, columns
from nightrec.schemas.column_types import ColumnType, select_informative_values
from nightrec.schemas.columns import TypeName
from nightrec.schemas.config import ITEM_AGE, ITEM_ID, USER_ID, RecommenderConfig
from nightrec.schemas.table_types import ColumnTypes, StoredTypes, format_declaration
lazy from nightrec.schemas.expressions import Expression, TypeMismatchError, get_source_name

BUILT_IN_TYPES = frozendict(
    {USER_ID: ColumnType("text"), ITEM_ID: ColumnType("text"), ITEM_AGE: ColumnType("number")}
)


class ColumnSource(NamedTuple):
    """The origin of a rule's column: a config section (`items`, `users` or `logs`) and a name."""

    section: str
    name: str


def get_column_sources(config: RecommenderConfig) -> dict[str, ColumnSource]:
    """Map each column that the rules of `config` read from a table or the log to its source."""
    sources = {
        rule_name: ColumnSource("logs", stored_name.removeprefix(columns.CONTEXT_PREFIX))
        for rule_name, stored_name in config.get_context_columns().items()
    }
    for side in ("user", "item"):
        for rule_name, source_name in config.get_table_columns(side).items():
            sources[rule_name] = ColumnSource(f"{side}s", source_name)
    return sources


def resolve_rule_types(
    config: RecommenderConfig, values: Mapping[str, pl.Series], stored_types: StoredTypes
) -> ColumnTypes:
    """Return the type of each built-in column, and of each rule column that has had a value.

    Args:
        config: Has the rules and the declared types.
        values: The text of each rule column, under its name in the rules.
        stored_types: The types that were inferred earlier.
    """
    types = dict(BUILT_IN_TYPES)
    for rule_name, (section, source_name) in get_column_sources(config).items():
        table = getattr(config, section)
        rows = values[rule_name].alias(source_name).to_frame()
        source_types = stored_types.resolve_types(section, table, rows, config.timezone)
        if source_name in source_types:
            types[rule_name] = source_types[source_name]
        elif source_name == getattr(table, "id", None):
            types[rule_name] = ColumnType("text")
    return types


def check_rule_types(
    config: RecommenderConfig, values: Mapping[str, pl.Series], types: ColumnTypes
) -> None:
    """Check the rules and `users.defaults` of `config` against the `types` of the column `values`.

    Raises:
        ConfigError: If a rule or a default does not match a type, or a date order is unknown.
    """
    sources = get_column_sources(config)
    for section, settings in config.all_lists.items():
        for key, expression in settings.get_expressions():
            _check_expression(f"{section}.{key}", expression, values, types, sources)
            for name in sorted(sources.keys() & types.keys() & set(expression.source_names)):
                _check_date_order(name, values[name], types[name], sources[name])
    for name, text in config.get_user_defaults().items():
        if text and name in types and types[name].parse_text(pl.Series([text])).has_nulls():
            raise ConfigError(
                f"The value of {name} in users.defaults is not of its type, {types[name].name}.",
                hint=f"Correct the value, or declare the type in {sources[name].section}.types.",
            )


def _check_expression(
    key: str,
    expression: Expression,
    values: Mapping[str, pl.Series],
    types: ColumnTypes,
    sources: Mapping[str, ColumnSource],
) -> None:
    try:
        expression.bind_types(types)
    except TypeMismatchError as error:
        hint = "Compare text with 'quoted text', and numbers with numbers, or use CAST."
        cause = ""
        name = get_source_name(error.column or "")
        if source := sources.get(name):
            if name in types and types[name].name == "text":
                cause = _describe_unfit_values(values[name], types[name], error.suggested_type)
            declaration = format_declaration(*source, error.suggested_type)
            hint = (
                f"Correct the rule, or declare the column's type, such as {declaration}. A value "
                "that does not fit the type is null."
            )
        raise ConfigError(
            f"{key} does not match its columns' types: {error}.{cause}", hint=hint
        ) from None


def _describe_unfit_values(text: pl.Series, text_type: ColumnType, type_name: TypeName) -> str:
    """Return a sentence that counts the distinct values of `text` that do not fit `type_name`."""
    distinct = select_informative_values(text)
    column_type = replace(text_type, name=type_name).with_format_of(distinct)
    unfit_count = column_type.parse_text(distinct).null_count()
    if not unfit_count:
        return ""
    return (
        f" The type {type_name} does not fit {unfit_count:,} of its {len(distinct):,} distinct "
        "values, such as words, units or mixed currencies."
    )


def _check_date_order(
    name: str, text: pl.Series, column_type: ColumnType, source: ColumnSource
) -> None:
    """Reject a date column of which most values are null only because the order is unknown."""
    if (
        column_type.lacks_date_order(text)
        and column_type.parse_text(text).count() < text.count() / 2
    ):
        hint = "Write the dates as 2026-04-03."
        if source.section != "logs":
            hint = (
                f'Set {source.section}.date_order to "dmy" or "mdy", or write them as 2026-04-03.'
            )
        raise ConfigError(
            f"In {name}, dates like 03/04/2026 may have the day or the month first.", hint=hint
        )
