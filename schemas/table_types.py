"""The types of a table's columns: declared in the config, or inferred once and then stored."""

from collections.abc import Mapping
from dataclasses import replace

import polars as pl
lazy import pandera.polars as pa

from nightrec.schemas import layout
from nightrec.schemas.column_types import (
    ColumnType,
    infer_column_type,
    infer_decimal_comma,
    select_informative_values,
    widen_column_type,
)
from nightrec.schemas.columns import TypeName, normalize_column_name
from nightrec.schemas.config import ItemColumns, LogColumns, TableColumns
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.documents import VersionedDocument
from nightrec.schemas.errors import ConfigError

type ColumnTypes = dict[str, ColumnType]


class StoredTypes(VersionedDocument):
    """The type of each column that has had a value.

    Attributes:
        sections: For `items`, `users` and `logs` (the context), the types by normalized name.
    """

    format_version: int = layout.COLUMN_TYPES_VERSION
    sections: dict[str, dict[str, ColumnType]] = {}

    def resolve_types(
        self,
        section: str,
        table: TableColumns | LogColumns,
        rows: pl.DataFrame,
        timezone: str | None = None,
    ) -> ColumnTypes:
        """Return the type of each column of `rows`: declared, or else stored, or else inferred.

        A stored type is widened by `widen_column_type`, unless it is declared or a title.
        The id column is omitted, and so is an undeclared new column with no informative value.

        Args:
            section: `items`, `users` or `logs`.
            table: That section of the config.
            rows: Text columns, under their source names.
            timezone: The config's time zone, or None to retain the stored one.

        Raises:
            ConfigError: If a type is newly declared, and none of the column's values fits it.
        """
        declared_names = {normalize_column_name(name): table.types[name] for name in table.types}
        options = {"timezone": timezone}
        if isinstance(table, TableColumns):
            options |= {"list_separator": table.list_separator, "date_order": table.date_order}
            rows = rows.drop(table.id, strict=False)
        overrides = {key: value for key, value in options.items() if value}
        text_type = ColumnType("text", decimal_comma=infer_decimal_comma(rows))
        text_type = replace(text_type, **overrides)  # type: ignore[arg-type]
        types = {}
        for column in rows:
            key = normalize_column_name(column.name)
            column_type = self.sections.get(section, {}).get(key)
            if column_type:
                column_type = replace(column_type, **overrides)  # type: ignore[arg-type]
            if declared_name := declared_names.get(key):
                column_type = _apply_declaration(
                    section, column, declared_name, column_type or text_type
                )
            elif not column_type:
                column_type = _infer_role_type(table, column, text_type)
            elif not _is_title(table, column):
                column_type = widen_column_type(column_type, column)
            if column_type and column_type.name == "date":
                column_type = column_type.with_format_of(column.drop_nulls().unique())
            if column_type:
                types[column.name] = column_type
        return types

    def record_types(self, section: str, types: Mapping[str, ColumnType]) -> None:
        """Add `types`, which is keyed by source name, to the stored types of `section`."""
        new_types = {normalize_column_name(name): types[name] for name in types}
        self.sections[section] = self.sections.get(section, {}) | new_types


def require_declared_columns(section: str, table: TableColumns, names: list[str]) -> None:
    """Check that each key of `table.types` is one of the table's column `names`.

    Raises:
        ConfigError: If one is not.
    """
    normalized_names = set(map(normalize_column_name, names))
    for name in table.types:
        if normalize_column_name(name) not in normalized_names:
            raise ConfigError(
                f"{section}.types names `{name}`, which is not a column of the table."
                f"{suggest_name(name, names)}",
                hint="Correct or remove that entry.",
            )


def count_unfit_values(rows: pl.DataFrame, types: Mapping[str, ColumnType]) -> dict[str, int]:
    """Validate the text columns `rows` against `types`.

    Returns:
        For each column with values that do not fit its type, their number. A blank is not counted.
    """
    checked_columns = {
        name: pa.Column(pl.String, _build_type_check(column_type), nullable=True)
        for name, column_type in types.items()
        if name in rows and column_type.name not in ("text", "tags")
    }
    # pandera reads a name such as `^id$` as a pattern, so the columns are renamed to their indices.
    names = list(checked_columns)
    schema = pa.DataFrameSchema({str(index): checked_columns[n] for index, n in enumerate(names)})
    try:
        schema.validate(pl.DataFrame({str(i): rows[n] for i, n in enumerate(names)}), lazy=True)
    except pa.errors.SchemaErrors as errors:
        counts = errors.failure_cases["column"].value_counts().sort("column")
        return {names[int(index)]: count for index, count in counts.iter_rows()}
    return {}


def format_declaration(section: str, column_name: str, type_name: TypeName) -> str:
    """Return the config line that declares the type of `column_name`, for a hint."""
    key = column_name if column_name.isidentifier() else f'"{column_name}"'
    return f'{section}.types = {{ {key} = "{type_name}" }}'


def _build_type_check(column_type: ColumnType) -> pa.Check:
    def check_values(data: pa.PolarsData) -> pl.LazyFrame:
        text = data.lazyframe.select(data.key).collect().to_series()
        return (column_type.parse_text(text).is_not_null() | text.is_null()).to_frame().lazy()

    return pa.Check(check_values, name=column_type.name)


def _apply_declaration(
    section: str, column: pl.Series, type_name: TypeName, previous_type: ColumnType
) -> ColumnType:
    """Return the declared type of `column`. Its format is inferred only if the type changes."""
    column_type = replace(previous_type, name=type_name, is_orderable=True)
    if previous_type.name == type_name:
        return column_type
    distinct = select_informative_values(column)
    column_type = column_type.with_format_of(distinct)
    has_fitting_value = column_type.parse_text(distinct).count() > 0
    if len(distinct) and not has_fitting_value and not column_type.lacks_date_order(distinct):
        raise ConfigError(
            f"{section}.types declares `{column.name}` as {type_name}, but no value fits it.",
            hint="Correct the type, or the column's values.",
        )
    return column_type


def _is_title(table: TableColumns | LogColumns, column: pl.Series) -> bool:
    if not isinstance(table, ItemColumns) or not table.title:
        return False
    return normalize_column_name(column.name) == normalize_column_name(table.title)


def _infer_role_type(
    table: TableColumns | LogColumns, column: pl.Series, text_type: ColumnType
) -> ColumnType | None:
    """Infer the type of `column`. A title is text, and a category of text is tags."""
    if _is_title(table, column):
        return text_type
    column_type = infer_column_type(column, text_type)
    is_category = isinstance(table, ItemColumns) and column.name == table.category
    if is_category and column_type and column_type.name == "text":
        return replace(text_type, name="tags")
    return column_type
