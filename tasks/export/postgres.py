"""Export to PostgreSQL: one transaction loads new tables and switches the views to them.

Readers use the views, so their grants and dependent views persist across releases. All locks and
settings are transaction-scoped, so the connection can use a transaction pooler.
"""

import contextlib
import io
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

import polars as pl

from nightrec.schemas.errors import ConfigError, DatabaseError
from nightrec.schemas.sources import ExportConfig
from nightrec.tasks.databases import sql
from nightrec.tasks.databases.sql import quote_identifier
from nightrec.tasks.export.postgres_catalog import (
    OWNER_COMMENT,
    RELEASE_VIEW,
    Catalog,
    format_table_name,
)
from nightrec.tasks.export.tables import RELEASE_ID_COLUMN, ExportTable

EXPORT_LOCK_TIMEOUT_SECONDS = 600.0  # For the lock of another export to the same schema.
LOCK_RETRY_TIMEOUT_SECONDS = 120.0  # For other sessions' locks on the exported views and tables.
# The lock timeout per attempt. It is below deadlock_timeout, so no queued reader is aborted.
_LOCK_ATTEMPT_SECONDS = 0.3
# A hung export's lock is released after this timeout, which also covers a download from S3.
_IDLE_TIMEOUT_SECONDS = 600.0
_MAX_IDENTIFIER_LENGTH = 63  # PostgreSQL silently truncates a longer name.
_LOCK_NOT_AVAILABLE = "55P03"
_DEPENDENT_OBJECTS_EXIST = "2BP01"
_COLUMN_TYPES = {
    pl.String: 'text COLLATE "C"',
    pl.Int32: "integer",
    pl.Float32: "real",
    pl.List: "text[]",
}
_RELEASE_COLUMNS = "release text, as_of date, exported timestamptz"


class PostgresTarget:
    """An `ExportTarget` on one PostgreSQL schema, through a psycopg cursor."""

    def __init__(self, cursor: Any, schema: str) -> None:
        self.cursor = cursor
        self.schema = schema

    def has_release(self, release: str, table_names: list[str]) -> bool:
        """Return whether the views `table_names` exist and the release view contains `release`."""
        with self._open_transaction():
            views = Catalog(self.cursor, self.schema).managed_views
            if not views.keys() >= {RELEASE_VIEW, *table_names}:
                return False
            rows = self._fetch_rows(f"SELECT release FROM {self._qualify_name(RELEASE_VIEW)}")
            return rows == [(release,)]

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Run the block in one transaction that holds the schema's advisory lock."""
        with self._open_transaction():
            # Not the key of 0.2.0, whose session lock may have leaked into a pooled backend.
            key = f"nightrec export {self.schema}"
            try:
                self._fetch_rows("SELECT 1 FROM pg_advisory_xact_lock(hashtext($1))", key)
            except self.cursor.connection.Error as error:
                if error.sqlstate != _LOCK_NOT_AVAILABLE:
                    raise
                raise DatabaseError(
                    f"Another export to the schema {self.schema} has held its lock for over "
                    f"{EXPORT_LOCK_TIMEOUT_SECONDS:g} s.",
                    hint="Wait for it, or end its session.",
                ) from None
            yield

    def write_release(self, release: str, tables: list[ExportTable]) -> None:
        """Load `tables` as a new generation and redefine the views. Requires `lock`."""
        if not self._fetch_rows("SELECT 1 FROM pg_namespace WHERE nspname = $1", self.schema):
            self.cursor.execute(f"CREATE SCHEMA {quote_identifier(self.schema)}")
        for name in Catalog(self.cursor, self.schema).list_legacy_tables():
            self._mark_table_as_managed(name)
        catalog = Catalog(self.cursor, self.schema)
        view_names = [*(table.name for table in tables), RELEASE_VIEW]
        self._require_available_view_names(catalog, view_names)

        generation = uuid.uuid4().hex[:8]
        for table in tables:
            name = format_table_name(generation, table.name)
            self._create_table(name, _format_columns(table.schema))
            self._copy_rows(name, table.iterate_batches())
            if key_columns := ", ".join(map(quote_identifier, table.key_columns)):
                target = f"{self._qualify_name(name)} ({key_columns})"
                self.cursor.execute(f"CREATE INDEX ON {target}")
                self.cursor.execute(f"ANALYZE {target}")
        name = format_table_name(generation, RELEASE_VIEW)
        self._create_table(name, _RELEASE_COLUMNS)
        row = {"release": release, "as_of": release[:10], "exported": datetime.now(UTC).isoformat()}
        self._copy_rows(name, [pl.DataFrame(row)])
        # The view of a table that is not in the release is retained, and is empty.
        for view in sorted(catalog.managed_views.keys() - view_names):
            old_table = self._qualify_name(catalog.managed_views[view])
            self._create_table(format_table_name(generation, view), f"LIKE {old_table}")
            view_names.append(view)
        self._switch_views(generation, view_names, release)

    def delete_stale_data(self) -> None:
        """Drop the managed tables that no managed view selects from.

        Raises:
            DatabaseError: If another session locks such a table beyond LOCK_RETRY_TIMEOUT_SECONDS.
            ConfigError: If another database object depends on such a table.
        """
        if not _retry_lock_attempt(self._try_drop_unused_tables):
            raise DatabaseError(
                f"The live release is in the schema {self.schema}, but tables of an earlier one "
                "remain, with any users who were erased since. Another session, such as pg_dump, "
                f"has locked them for over {LOCK_RETRY_TIMEOUT_SECONDS:g} s.",
                hint="Let that session end.",
            )

    def _require_available_view_names(self, catalog: Catalog, view_names: list[str]) -> None:
        foreign_names = catalog.relations.keys() - catalog.managed_views.keys()
        if conflicting_names := sorted(foreign_names.intersection(view_names)):
            raise ConfigError(
                f"The schema {self.schema} already has relations that nightrec did not create: "
                f"{', '.join(conflicting_names)}.",
                hint="Rename them, or give the export another `prefix`.",
            )

    def _create_table(self, name: str, columns: str) -> None:
        if len(name) > _MAX_IDENTIFIER_LENGTH:
            raise ConfigError(
                f"The table name {name} is over PostgreSQL's {_MAX_IDENTIFIER_LENGTH} characters.",
                hint="Give the shelf a shorter name.",
            )
        self.cursor.execute(f"CREATE TABLE {self._qualify_name(name)} ({columns})")
        self._mark_table_as_managed(name)

    def _copy_rows(self, name: str, chunks: Iterable[pl.DataFrame]) -> None:
        """Load `chunks` into the table `name` with COPY FREEZE.

        A REPEATABLE READ reader with an older snapshot uses the newest view definitions, and
        would read empty tables if the rows were not frozen.
        """
        statement = f"COPY {self._qualify_name(name)} FROM STDIN (FORMAT csv, FREEZE)"
        with self.cursor.copy(statement) as copy:
            for chunk in chunks:
                copy.write(_encode_csv(chunk))

    def _mark_table_as_managed(self, name: str) -> None:
        self.cursor.execute(f"COMMENT ON TABLE {self._qualify_name(name)} IS '{OWNER_COMMENT}'")

    def _switch_views(self, generation: str, view_names: list[str], release: str) -> None:
        catalog = Catalog(self.cursor, self.schema)
        self._require_available_view_names(catalog, view_names)  # Again, since loading takes time.
        statements = []
        for name in view_names:
            table = catalog.relations[format_table_name(generation, name)]
            old_table = catalog.relations.get(catalog.managed_views.get(name, ""))
            # The columns change with a shelf's kind, and with the attributes that the rules read.
            if old_table and old_table.columns != table.columns:
                statements.append(f"DROP VIEW {self._qualify_name(name)}")
            # The id is a constant of the view, so it takes no storage. An id never has a quote.
            added_column = (
                "" if name == RELEASE_VIEW else f", text '{release}' AS {RELEASE_ID_COLUMN}"
            )
            query = f"SELECT *{added_column} FROM {self._qualify_name(table.name)}"
            statements.append(f"CREATE OR REPLACE VIEW {self._qualify_name(name)} AS {query}")
        if not _retry_lock_attempt(lambda: self._try_execute_statements(statements)):
            raise DatabaseError(
                f"An open transaction has been reading the schema {self.schema} for over "
                f"{LOCK_RETRY_TIMEOUT_SECONDS:g} s, so its views keep the earlier release.",
                hint="End that transaction.",
            )

    def _try_drop_unused_tables(self) -> bool:
        """Drop the unused tables that are not locked, and return whether all were dropped."""
        is_complete = True
        dependency_error = None
        with self.lock():
            for name in Catalog(self.cursor, self.schema).list_unused_tables():
                try:
                    is_complete &= self._try_execute_statements(
                        [f"DROP TABLE {self._qualify_name(name)}"]
                    )
                except self.cursor.connection.Error as error:
                    if error.sqlstate != _DEPENDENT_OBJECTS_EXIST:
                        raise
                    dependency_error = ConfigError(
                        f"The table {self.schema}.{name} of an earlier release cannot be dropped, "
                        "because another object depends on it.",
                        hint="Base that object on the view.",
                    )
        if dependency_error:
            raise dependency_error
        return is_complete

    def _try_execute_statements(self, statements: list[str]) -> bool:
        """Execute `statements` atomically. On a lock timeout, roll back and return False."""
        self._set_local_timeout("lock_timeout", _LOCK_ATTEMPT_SECONDS)
        self.cursor.execute("SAVEPOINT attempt")
        try:
            for statement in statements:
                self.cursor.execute(statement)
        except self.cursor.connection.Error as error:
            if error.sqlstate not in (_LOCK_NOT_AVAILABLE, _DEPENDENT_OBJECTS_EXIST):
                raise
            self.cursor.execute("ROLLBACK TO SAVEPOINT attempt")  # It releases the locks too.
            if error.sqlstate == _DEPENDENT_OBJECTS_EXIST:
                raise
            return False
        return True

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[None]:
        # Regardless of the role's default, statements must see the last lock holder's writes.
        self.cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self._set_local_timeout("lock_timeout", EXPORT_LOCK_TIMEOUT_SECONDS)
        self._set_local_timeout("idle_in_transaction_session_timeout", _IDLE_TIMEOUT_SECONDS)
        yield
        self.cursor.connection.commit()

    def _set_local_timeout(self, setting: str, seconds: float) -> None:
        self.cursor.execute(f"SET LOCAL {setting} = {seconds * 1000:.0f}")

    def _qualify_name(self, name: str) -> str:
        return f"{quote_identifier(self.schema)}.{quote_identifier(name)}"

    def _fetch_rows(self, query: str, *parameters: str) -> list[tuple[Any, ...]]:
        return self.cursor.execute(query, parameters or None).fetchall()


def _format_columns(schema: pl.Schema) -> str:
    columns = (
        f"{quote_identifier(name)} {_COLUMN_TYPES[dtype.base_type()]}"
        for name, dtype in schema.items()
    )
    return ", ".join(columns)


def _encode_csv(rows: pl.DataFrame) -> bytes:
    """Encode `rows` for COPY, with each list of strings as an array literal."""
    escaped = pl.element().str.replace_many(["\\", '"'], ["\\\\", '\\"'])
    element = ('"' + escaped + '"').fill_null("NULL")
    lists = pl.col(pl.List(pl.String))
    literals = (pl.lit("{") + lists.list.eval(element).list.join(",") + "}").name.keep()
    buffer = io.BytesIO()
    rows.with_columns(literals).write_csv(buffer, include_header=False)
    return buffer.getvalue()


def _retry_lock_attempt(attempt: Callable[[], bool]) -> bool:
    """Retry `attempt` for up to LOCK_RETRY_TIMEOUT_SECONDS. Return True on success."""
    deadline = time.monotonic() + LOCK_RETRY_TIMEOUT_SECONDS
    while not attempt():
        if time.monotonic() > deadline:
            return False
        time.sleep(_LOCK_ATTEMPT_SECONDS)
    return True


@contextlib.contextmanager
def open_target(export: ExportConfig) -> Iterator[PostgresTarget]:
    """Connect to the PostgreSQL database whose URL is in the variable `export.url_env`."""
    if sql.get_dialect(export.url_env) != sql.POSTGRES:
        raise ConfigError(f"Give {export.url_env} an address that starts with postgresql://.")
    with sql.open_psycopg_cursor(export.url_env) as cursor:
        yield PostgresTarget(cursor, export.prefix)
