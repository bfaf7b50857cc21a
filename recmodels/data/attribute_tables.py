"""Conversion of an item or user table, with text columns only, to the columns of a fold."""

from collections.abc import Iterable

import polars as pl

from nightrec.schemas import DataError, columns
from nightrec.schemas.column_types import ColumnType
from nightrec.schemas.config import ItemColumns, TableColumns
from nightrec.schemas.parsing import values
from nightrec.schemas.table_types import ColumnTypes, StoredTypes

MAX_ATTRIBUTES = 12  # Applies only if the config does not list the attributes.
_MAX_DISTINCT_VALUES = 5000  # A text column with more distinct values is not a feature.
_MAX_QUOTED_CHARACTERS = 40  # The maximum length of a value in an error message.


def build_user_table(
    rows: pl.DataFrame, table: TableColumns, types: ColumnTypes | None = None
) -> pl.DataFrame:
    """Return the `user_id` column and an `attribute_` column for each feature in `rows`.

    See `build_item_table` for the arguments.
    """
    types = _infer_types(rows, table) if types is None else types
    return _build_attribute_table(rows, table, types, columns.USER)


def build_item_table(
    rows: pl.DataFrame, table: ItemColumns, listed: bool, types: ColumnTypes | None = None
) -> pl.DataFrame:
    """Convert an item table to the columns that `AttributeTables.items` describes.

    Args:
        rows: The table, with every column as text.
        table: The names of the table's columns.
        listed: Whether the table's items can be recommended before their first event.
        types: The stored types of the columns. None infers the undeclared types from `rows`.

    Raises:
        DataError: If a value of the availability column is neither a boolean nor a number.
    """
    types = _infer_types(rows, table) if types is None else types
    frame = _build_attribute_table(rows, table, types, columns.ITEM)
    if table.title:
        frame = frame.with_columns(rows[table.title].alias(columns.TITLE))
    if table.category:
        categories = split_tags(rows[table.category], types.get(table.category))
        frame = frame.with_columns(categories.alias(columns.CATEGORY))
    if table.available and table.available in rows:
        is_available = parse_availability(rows[table.available])
        frame = frame.with_columns(is_available.alias(columns.AVAILABLE))
    return frame.with_columns(pl.lit(listed).alias(columns.LISTED))


def build_static_item_table(
    rows: pl.DataFrame, table: ItemColumns, item_ids: pl.Series, types: ColumnTypes | None = None
) -> pl.DataFrame:
    """Return the columns that are valid at earlier cutoffs: title, category and `table.static`.

    Args:
        rows: The table, with every column as text.
        table: The names of the table's columns.
        item_ids: The items with events before the cutoff. Other items are omitted, so that adding
            an item to the table does not change the cache key of an earlier fold.
        types: As in `build_item_table`.
    """
    types = _infer_types(rows, table) if types is None else types
    static_columns = [
        column
        for column in rows
        if column.name in (table.id, table.title, table.category)
        or (table.is_static(column.name) and column.name != table.available)
    ]
    # The rows are filtered last, so that every cutoff has the same features with the same dtypes.
    frame = build_item_table(pl.DataFrame(static_columns), table, listed=False, types=types)
    return frame.filter(pl.col(columns.ITEM).is_in(item_ids.implode()))


def build_static_user_table(
    rows: pl.DataFrame, table: TableColumns, user_ids: pl.Series, types: ColumnTypes | None = None
) -> pl.DataFrame | None:
    """Return the columns `table.static` for `user_ids`, or None if `table.static` is empty.

    See `build_static_item_table` for the arguments.
    """
    if not table.static:
        return None
    types = _infer_types(rows, table) if types is None else types
    static_columns = [
        column for column in rows if column.name == table.id or table.is_static(column.name)
    ]
    frame = build_user_table(pl.DataFrame(static_columns), table, types)
    return frame.filter(pl.col(columns.USER).is_in(user_ids.implode()))


def limit_feature_names(names: Iterable[str], table: TableColumns) -> list[str]:
    """Return the feature columns `names`, cut to `MAX_ATTRIBUTES` if `table` does not list them.

    Static columns take precedence, and are never dropped.
    """
    names = list(names)
    if table.attributes is not None:
        return names
    other_names = [name for name in names if not table.is_static(name)]
    static_count = len(names) - len(other_names)
    dropped_names = other_names[max(MAX_ATTRIBUTES - static_count, 0) :]
    return [name for name in names if name not in dropped_names]


def select_feature_columns(
    rows: pl.DataFrame, table: TableColumns, types: ColumnTypes
) -> dict[str, pl.Series]:
    """Return the columns of `rows` that are usable as ranker features, keyed by name.

    A column qualifies if it is not constant, and is either numeric or has values that occur at
    least twice on average. By their `types`, integers and numbers become Float32, tags become the
    result of `split_tags`, and other columns become categorical text. A category is never a number.
    """
    excluded_names = {table.id}
    if isinstance(table, ItemColumns):
        excluded_names.update(filter(None, (table.title, table.available)))
    features = {}
    for column in rows.drop(excluded_names, strict=False):
        if column.name not in types:
            continue
        if isinstance(table, ItemColumns) and column.name == table.category:
            feature = split_tags(column, types[column.name])  # A numeric code has no magnitude.
        else:
            feature = _convert_feature(column, types[column.name])
        flat_values = (feature.explode() if feature.dtype.is_nested() else feature).drop_nulls()
        distinct_count = flat_values.n_unique()
        has_recurring_values = distinct_count <= min(_MAX_DISTINCT_VALUES, len(flat_values) / 2)
        if distinct_count > 1 and (feature.dtype.is_numeric() or has_recurring_values):
            features[column.name] = feature
    return features


def parse_availability(column: pl.Series) -> pl.Series:
    """Parse `column`, which contains booleans or stock counts, to booleans.

    Nulls are preserved. The catalogue treats an item with a null, or with no row, as unavailable.

    Raises:
        DataError: If a value is neither a boolean nor a number.
    """
    stock_counts = values.parse_numbers(column, decimal_comma=False).fill_nan(None)
    is_available = values.parse_booleans(column).fill_null(stock_counts > 0)
    invalid_values = column.filter(is_available.is_null()).drop_nulls()
    if len(invalid_values):
        raise DataError(
            f"items.available holds {invalid_values[0][:_MAX_QUOTED_CHARACTERS]!r}, which is "
            "neither a boolean nor a number.",
            hint="Write true or false, yes or no, or a stock count.",
        )
    return is_available


def split_tags(column: pl.Series, column_type: ColumnType | None) -> pl.Series:
    """Split `column` on `column_type.list_separator` into lists of stripped tags.

    If the type is `text` or None, or no value contains the separator, the result is the stripped
    text instead of lists.
    """
    if (
        column_type is None
        or column_type.name == "text"
        or not column.str.contains(column_type.list_separator, literal=True).any()
    ):
        return column.str.strip_chars()
    return column.str.split(column_type.list_separator).list.eval(pl.element().str.strip_chars())


def _infer_types(rows: pl.DataFrame, table: TableColumns) -> ColumnTypes:
    section = "items" if isinstance(table, ItemColumns) else "users"
    return StoredTypes().resolve_types(section, table, rows)


def _convert_feature(column: pl.Series, column_type: ColumnType) -> pl.Series:
    if column_type.name == "tags":
        return split_tags(column, column_type)
    dtype = pl.Float32 if column_type.name in ("integer", "number") else pl.String
    return column_type.parse_text(column).cast(dtype).alias(column.name)


def _build_attribute_table(
    rows: pl.DataFrame, table: TableColumns, types: ColumnTypes, id_name: str
) -> pl.DataFrame:
    features = select_feature_columns(rows, table, types)
    attributes = [
        features[name].alias(columns.ATTRIBUTE_PREFIX + name)
        for name in limit_feature_names(features, table)
    ]
    return pl.DataFrame([rows[table.id].alias(id_name), *attributes])
