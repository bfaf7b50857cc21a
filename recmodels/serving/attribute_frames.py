"""Conversion of a caller's user and item frames to text tables with declared types."""

from collections.abc import Iterable, Sequence
from typing import Any

import polars as pl

from nightrec.recmodels.serving.frame_conversion import convert_frame
from nightrec.recmodels.serving.in_memory_training import AttributeFrames
from nightrec.schemas import ConfigError
from nightrec.schemas.columns import TypeName, normalize_column_name
from nightrec.schemas.config import ItemColumns, RecommenderConfig, TableColumns
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.parsing import ids, values


def parse_attribute_frames(
    config: RecommenderConfig, users: Any, items: Any, static_names: Sequence[str] = ()
) -> tuple[RecommenderConfig, AttributeFrames]:
    """Convert the frames `users` and `items`, each of which may be None.

    A column's type is its entry in `config.logs.types`, which is the `types` option of
    `Recommender.fit`, or else follows from its dtype. The type of a string column is inferred.
    Each of `static_names` is static in every frame that has that column.

    Returns:
        `config` with the types and static columns declared in each table's section, and the tables.

    Raises:
        ConfigError: If a frame lacks a column that `config` names, or no frame has a column that
            `config.logs.types` or `static_names` names.
    """
    declared_types = {
        normalize_column_name(name): type_name for name, type_name in config.logs.types.items()
    }
    static_keys = set(map(normalize_column_name, static_names))
    column_names: list[str] = []
    tables = {}
    for section, frame in (("users", users), ("items", items)):
        if frame is None:
            continue
        table = getattr(config, section)
        rows = convert_frame(frame, _list_required_columns(table), keep_other_columns=True)
        column_names += rows.columns
        types = {
            name: declared_types.get(normalize_column_name(name)) or _get_type_name(dtype)
            for name, dtype in rows.schema.items()
        }
        declarations = {
            "types": {name: types[name] for name in types if types[name]},
            "static": tuple(name for name in types if normalize_column_name(name) in static_keys),
        }
        table = table.model_copy(update=declarations)
        config = config.model_copy(update={section: table})
        tables[section] = _convert_to_text_table(rows, table, config.logs.join_spellings)
    typed_names = [*config.logs.context, *column_names]
    _require_columns("types", config.logs.types, typed_names, "`items`, `users` or `context`")
    _require_columns("static", static_names, column_names, "`items` or `users`")
    return config, AttributeFrames(**tables)


def _require_columns(
    option: str, names: Iterable[str], column_names: list[str], sources: str
) -> None:
    """Raise `ConfigError` if one of the `names` in `option` is not in `column_names`."""
    for name in names:
        if normalize_column_name(name) not in map(normalize_column_name, column_names):
            raise ConfigError(
                f"`{option}` names `{name}`, which is not in {sources}.",
                hint=suggest_name(name, column_names).strip() or "Remove it.",
            )


def _list_required_columns(table: TableColumns) -> list[str]:
    if isinstance(table, ItemColumns):
        return [table.id, *filter(None, (table.title, table.category, table.available))]
    return [table.id]


def _get_type_name(dtype: pl.DataType) -> TypeName | None:
    """Return the type that `dtype` determines, or None if the type must be inferred."""
    if dtype.is_integer():
        return "integer"
    if dtype.is_numeric():
        return "number"
    if dtype in (pl.Date, pl.Datetime):
        return "date"
    if dtype == pl.Boolean:
        return "boolean"
    return "tags" if dtype == pl.List else None


def _convert_to_text_table(
    rows: pl.DataFrame, table: TableColumns, join_spellings: bool
) -> pl.DataFrame:
    """Convert `rows` to text columns, with one row per id, sorted by id."""
    rows = values.to_text_table(rows, table.list_separator)
    rows = rows.with_columns(ids.normalize_ids(rows[table.id], join_spellings))
    # As in a file, each column keeps its last non-null value among the rows of one id.
    rows = rows.drop_nulls(table.id).group_by(table.id).agg(pl.all().last(ignore_nulls=True))
    return rows.sort(table.id)
