"""Conversion of a caller's polars or pandas frame to the dtypes that the file readers produce.

pandas is used only through the methods of the objects that the caller passes.
"""

from typing import Any

import polars as pl

from nightrec.recmodels.data.python_objects import format_objects
from nightrec.schemas import ConfigError
from nightrec.schemas.config_file import suggest_name

_MAX_LISTED_COLUMNS = 30
# NumPy's kind codes for booleans, integers, floats, durations and datetimes.
_NATIVE_DTYPE_KINDS = "biufmM"


def convert_frame(
    frame: Any, required_columns: list[str], keep_other_columns: bool = False
) -> pl.DataFrame:
    """Convert `frame` to polars. A named level of a pandas index counts as a column.

    Args:
        frame: A polars DataFrame or LazyFrame, or a pandas DataFrame.
        required_columns: The names of the columns to convert.
        keep_other_columns: Whether to convert the remaining columns too.

    Raises:
        ConfigError: If `frame` is not a frame, or a required column is missing or duplicated.
    """
    named_columns = _list_columns(frame)
    names = [name for name, _ in named_columns]
    for name in required_columns:
        if name not in names:
            listed_names = ", ".join(names[:_MAX_LISTED_COLUMNS])
            hint = suggest_name(name, names).strip() or f"Its columns are: {listed_names}."
            raise ConfigError(f"The frame has no column `{name}`.", hint=hint)
        if names.count(name) > 1:
            raise ConfigError(
                f"The frame has {names.count(name)} columns named `{name}`.",
                hint="Rename all but one.",
            )
    converted = {}
    for name, column in named_columns:
        if keep_other_columns or name in required_columns:
            if not isinstance(column, pl.Series):
                column = _convert_pandas_column(column)
            converted[name] = _normalize_dtype(column)
    return pl.DataFrame(converted)


def _list_columns(frame: Any) -> list[tuple[str, Any]]:
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, pl.DataFrame):
        return [(column.name, column) for column in frame]
    if not (hasattr(frame, "columns") and hasattr(frame, "index")):
        raise ConfigError(f"Expected a polars or pandas frame, not a {type(frame).__name__}.")
    named_columns = [(str(name), column) for name, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns:
            named_columns.append((str(name), frame.index.get_level_values(level).to_series()))
    return named_columns


def _convert_pandas_column(column: Any) -> pl.Series:
    if hasattr(column, "cat"):
        categories = _convert_pandas_column(column.cat.categories.to_series())
        codes = pl.Series(column.cat.codes.to_numpy())
        return categories.gather(codes.set(codes < 0, None))
    if hasattr(column, "sparse"):
        column = column.sparse.to_dense()
    if column.dtype.name.startswith("period"):
        column = column.dt.start_time
    # polars accepts only IANA zones, which excludes a fixed offset such as +05:30.
    storage_dtype = getattr(column.dtype, "pyarrow_dtype", column.dtype)
    if getattr(storage_dtype, "tz", None) is not None:
        column = column.dt.tz_convert("UTC")
    if column.dtype.kind in _NATIVE_DTYPE_KINDS or column.dtype.type is str:
        return pl.Series(column.rename(None))
    return format_objects(column.tolist())


def _normalize_dtype(column: pl.Series) -> pl.Series:
    """Convert `column` to text unless its dtype is boolean, numeric or temporal."""
    dtype = column.dtype.inner if isinstance(column.dtype, pl.List) else column.dtype
    if dtype.is_numeric() or dtype.is_temporal() or dtype in (pl.Boolean, pl.String):
        return column
    if column.dtype in (pl.Categorical, pl.Enum):
        return column.cast(pl.String)
    return format_objects(column.to_list())
