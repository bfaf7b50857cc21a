"""A table or a query in PostgreSQL, SQLite or another ADBC database, as a source."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, override

import pyarrow as pa

from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.databases import read_database_url, sql
from nightrec.tasks.databases.sql import quote_identifier
from nightrec.tasks.readers.queries import QueryEngine, QuerySource

# The PostgreSQL types that the driver converts to Arrow without changing their meaning.
_NATIVE_TYPE_NAMES = {"bool", "int2", "int4", "int8", "float4", "float8", "text", "varchar"}


class _AdbcEngine(QueryEngine):
    """A query engine for any ADBC database, which uses the driver's default types."""

    def __init__(self, cursor: Any, source_config: SourceConfig) -> None:
        self.cursor = cursor
        if source_config.query:
            self.relation = f"(\n{source_config.query.strip().rstrip(';')}\n) AS t"
        elif '"' in source_config.table:
            self.relation = f"{source_config.table} AS t"
        else:
            self.relation = (
                f"{'.'.join(map(quote_identifier, source_config.table.split('.')))} AS t"
            )
        self.identity = (
            read_database_url(source_config.url_env).rpartition("@")[2].partition("?")[0]
        )

    @override
    def execute_query(self, sql: str) -> pa.RecordBatchReader:
        # fetch_record_batch() unwraps this reader, and so loses the SQLSTATE of a mid-stream error.
        return self.cursor.execute(sql)._results.reader


class _PostgresEngine(_AdbcEngine):
    """Reads one snapshot of the database, and casts the types that the driver would misread."""

    def __init__(self, cursor: Any, source_config: SourceConfig) -> None:
        super().__init__(cursor, source_config)
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    @override
    def format_value_expression(self, column: pa.Field) -> str:
        name = quote_identifier(column.name)
        if not pa.types.is_list(column.type) or _has_fields(column):
            return _convert_postgres_value(name, column)
        element = _convert_postgres_value("e", column.type.value_field)
        if element == "e":
            return name
        elements = f"SELECT {element} FROM unnest(t.{name}) AS e"
        return f"CASE WHEN {name} IS NOT NULL THEN ARRAY({elements}) END"

    @override
    def format_cursor_expression(self, column: pa.Field) -> str:
        name = quote_identifier(column.name)
        type_name = _get_postgres_type_name(column)
        if type_name == "oid":
            return f"CAST({name} AS bigint)"
        if type_name == "numeric":
            return f"CASE WHEN abs({name}) < 9e18 THEN CAST(floor({name}) AS bigint) END"
        if type_name in _NATIVE_TYPE_NAMES or _is_date_or_timestamp(column):
            return name
        return f"CAST({name} AS text)"


def _get_postgres_type_name(field: pa.Field) -> str:
    """Return the base type name of `field`, or its declared element type if it is an array."""
    return (field.metadata or {}).get(b"POSTGRESQL:type", b"").decode()


def _has_fields(field: pa.Field) -> bool:
    """Return whether `field` is a composite or JSON value, or an array of such values."""
    if pa.types.is_list(field.type):
        return _has_fields(field.type.value_field)
    return pa.types.is_struct(field.type) or _get_postgres_type_name(field) in ("json", "jsonb")


def _is_date_or_timestamp(field: pa.Field) -> bool:
    return pa.types.is_date(field.type) or pa.types.is_timestamp(field.type)


def _convert_postgres_value(value: str, field: pa.Field) -> str:
    """Return SQL that converts the expression `value` to a type that the driver reads correctly."""
    type_name = _get_postgres_type_name(field)
    if type_name in _NATIVE_TYPE_NAMES:
        return value
    if _is_date_or_timestamp(field):
        return f"CASE WHEN {value} >= '0001-01-01 Z' AND {value} < '10000-01-01 Z' THEN {value} END"
    if pa.types.is_interval(field.type):
        return f"CASE WHEN isfinite({value}) THEN CAST(extract(epoch FROM {value}) AS float8) END"
    if _has_fields(field):
        return f"CAST(to_json({value}) AS text)"
    # The driver returns money as an int64 of minor units, whose scale depends on lc_monetary.
    if type_name == "numeric" or pa.types.is_int64(field.type):
        return f"CAST(nullif(CAST({value} AS numeric), 'NaN') AS text)"
    return f"CAST({value} AS text)"


class _SqliteEngine(_AdbcEngine):
    """A SQLite engine that reads values as text, as the driver infers types from the first rows."""

    def __init__(self, cursor: Any, source_config: SourceConfig) -> None:
        super().__init__(cursor, source_config)
        cursor.execute(f"PRAGMA busy_timeout = {sql.SQLITE_BUSY_TIMEOUT_SECONDS * 1000:.0f}")

    @override
    def format_value_expression(self, column: pa.Field) -> str:
        name = quote_identifier(column.name)
        return (
            f"CASE WHEN typeof({name}) = 'blob' THEN lower(hex({name})) "
            f"WHEN typeof({name}) = 'real' AND {name} = CAST({name} AS INTEGER) "
            f"THEN CAST(CAST({name} AS INTEGER) AS TEXT) "
            f"ELSE coalesce(CAST({name} AS TEXT), '') END"
        )

    @override
    def format_cursor_expression(self, column: pa.Field) -> str:
        name = quote_identifier(column.name)
        self.cursor.execute(f"SELECT {name} FROM {self.relation} WHERE {name} IS NOT NULL LIMIT 1")
        is_text = any(isinstance(value, str) for (value,) in self.cursor.fetchall())
        return self.format_value_expression(column) if is_text else f"CAST({name} AS INTEGER)"


def create_database_source(source_config: SourceConfig) -> QuerySource:
    """Create the source for `source_config`, without connecting.

    Raises:
        ConfigError: If the environment variable `source_config.url_env` contains no URL.
    """
    read_database_url(source_config.url_env)
    return QuerySource(
        source_config.display_name,
        "",
        connect=partial(_open_engine, source_config),
        cursor=source_config.cursor,
    )


@contextlib.contextmanager
def _open_engine(source_config: SourceConfig) -> Iterator[QueryEngine]:
    engine_classes = {sql.POSTGRES: _PostgresEngine, sql.SQLITE: _SqliteEngine}
    engine_class = engine_classes.get(sql.get_dialect(source_config.url_env), _AdbcEngine)
    with sql.open_cursor(source_config.url_env) as cursor:
        yield engine_class(cursor, source_config)
        cursor.connection.rollback()  # A pooler discards a backend that is left in a transaction.
