"""Connections to SQL databases, and errors that expose neither URLs nor row values."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from nightrec.schemas.errors import ConfigError, DatabaseError, DataError, NightrecError
from nightrec.tasks.databases import import_driver, read_database_url

POSTGRES = "postgresql"
SQLITE = "sqlite"
CONNECT_TIMEOUT_SECONDS = 20
SQLITE_BUSY_TIMEOUT_SECONDS = 120.0

_LOCATION_AND_QUERY = re.compile(r"://((?:[^@/]*@)?[^?]*)\??(.*)")
_LOGIN_REFUSED = re.compile(
    r"authentication failed|no password supplied|pg_hba|no such (database|user)"
    r"|(role|database) .* does not exist"
)
_CONNECTION_LOST = re.compile(r"connection|server closed|EOF|SSL", re.I)
_SERVER_MESSAGE = re.compile(r"(?:ERROR: +|query: |^)(?!.*(?:ERROR: |query: ))([^\n]+)")
_SQLITE_STATEMENT_ERROR = re.compile(r"query: .*(no such|syntax error|ambiguous)")
# Syntax and access rules, schema names, dependent objects. Their messages quote only names and SQL.
_STATEMENT_ERROR_CLASSES = ("42", "3F", "2B")
_ENCODING_SQLSTATES = ("22021", "22P05")
_CAUSE_BY_SQLSTATE = {
    "25006": "the server is read-only, as a standby is",
    "53100": "its disk is full",
    "55P03": "a lock timeout",
    "57014": "a statement timeout or a cancellation; check this role's statement_timeout",
}


def get_dialect(variable: str) -> str:
    """Return the scheme of the URL in `variable`, without a SQLAlchemy suffix such as +psycopg."""
    scheme = read_database_url(variable).partition("://")[0].partition("+")[0].lower()
    return POSTGRES if scheme == "postgres" else scheme


def quote_identifier(name: str) -> str:
    """Quote `name` as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def _build_postgres_url(variable: str) -> str:
    """Return the URL in `variable` for libpq, with UTF-8 as the client encoding."""
    location, query = _LOCATION_AND_QUERY.findall(read_database_url(variable))[0]
    # Of two values for one parameter, libpq takes the last.
    parameters = [f"connect_timeout={CONNECT_TIMEOUT_SECONDS}", query, "client_encoding=UTF8"]
    return f"{POSTGRES}://{location}?{'&'.join(filter(None, parameters))}"


@contextlib.contextmanager
def open_cursor(variable: str) -> Iterator[Any]:
    """Yield an ADBC cursor on the database whose URL is in the environment variable `variable`.

    In PostgreSQL and SQLite the cursor is in a transaction: a pooler could send
    the round trips of one statement to different backends.

    Raises:
        NightrecError: In place of any error of the driver; see `_translate_error`.
    """
    connection = _open_connection(variable)
    try:
        with contextlib.closing(connection), connection.cursor() as cursor:
            yield cursor
    except (connection.Error, pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # From a local file. A failed result stream has none.
            raise
        raise _translate_error(variable, error) from None


@contextlib.contextmanager
def open_psycopg_cursor(variable: str) -> Iterator[Any]:
    """Yield a psycopg cursor for the URL in `variable`, with $1 placeholders.

    Unlike an ADBC cursor, a psycopg cursor supports COPY with FREEZE.

    Raises:
        NightrecError: In place of any error of the driver; see `_translate_error`.
    """
    psycopg = import_driver("psycopg", "postgres")
    try:
        # A prepared statement is session state, which a transaction pooler may not keep.
        connection = psycopg.connect(_build_postgres_url(variable), prepare_threshold=None)
    except psycopg.Error as error:
        raise _translate_connect_error(variable, error) from None
    try:
        with contextlib.closing(connection), psycopg.RawCursor(connection) as cursor:
            yield cursor
    except psycopg.Error as error:
        raise _translate_error(variable, error) from None


def _open_connection(variable: str) -> Any:
    scheme = get_dialect(variable)
    manager = import_driver("adbc_driver_manager.dbapi", SQLITE if scheme == SQLITE else "postgres")
    try:
        if scheme == SQLITE:
            uri = f"{_find_sqlite_file(variable).as_uri()}?mode=ro"
            return import_driver("adbc_driver_sqlite.dbapi", SQLITE).connect(uri)
        if scheme == POSTGRES:
            postgres = import_driver("adbc_driver_postgresql.dbapi", "postgres")
            return postgres.connect(_build_postgres_url(variable))
        return manager.connect(uri=read_database_url(variable), autocommit=True)
    except manager.Error as error:
        if scheme not in (POSTGRES, SQLITE) and error.status_code.name == "NOT_FOUND":
            raise ConfigError(
                f"No ADBC driver is installed for the URL scheme in {variable}.",
                hint="Install one, or give a postgresql:// or sqlite:/// URL.",
            ) from None
        raise _translate_connect_error(variable, error) from None


def _find_sqlite_file(variable: str) -> Path:
    """Find the SQLite file of the URL in `variable`, trying a relative, then an absolute path.

    Libraries differ on whether the path after three slashes is absolute.
    """
    location = read_database_url(variable).partition("://")[2]
    for file in (Path(location.removeprefix("/")), Path(location)):
        if file.is_file():
            return file.absolute()
    raise ConfigError(
        f"No file is at the path in {variable}.", hint="Write it like sqlite:////data/shop.db."
    )


def _translate_connect_error(variable: str, error: Exception) -> NightrecError:
    """Translate a connection `error`, omitting the message, which can contain the URL."""
    if _LOGIN_REFUSED.search(str(error)):
        return ConfigError(
            f"The database in {variable} refuses this login.",
            hint="Check the user, the password and the database's name.",
        )
    return DatabaseError(
        f"The database in {variable} does not answer.",
        hint="Check that it is up, its host and port, and that any special character in the "
        "password is percent-encoded.",
    )


def _translate_error(variable: str, error: Exception) -> NightrecError:
    """Translate a statement's `error`, omitting any message that can contain row values.

    Returns:
        A ConfigError for an invalid statement or a missing privilege, a DataError for text that
        cannot be transcoded, and a DatabaseError, which is retried, for anything else.
    """
    sqlstate = getattr(error, "sqlstate", None) or ""
    text = str(error)
    is_statement_error = sqlstate.startswith(_STATEMENT_ERROR_CLASSES) or (
        not sqlstate and _SQLITE_STATEMENT_ERROR.search(text)
    )
    if is_statement_error and (message := _SERVER_MESSAGE.search(text)):
        return ConfigError(
            f"The database in {variable} says: {message[1].rstrip('. ')}.",
            hint="Correct the config, or this user's privileges.",
        )
    if sqlstate in _ENCODING_SQLSTATES:
        return DataError(
            f"The database in {variable} cannot convert a value between its encoding and UTF-8 "
            f"(SQLSTATE {sqlstate}).",
            hint="An export needs a database whose encoding holds every id and title, such as "
            "UTF8. To read a SQL_ASCII column, name its real encoding in `query`: "
            "convert_from(convert(convert_to(COLUMN, 'SQL_ASCII'), 'LATIN1', 'UTF8'), 'UTF8').",
        )
    if "database is locked" in text:
        return DatabaseError(
            f"The SQLite file in {variable} was locked by a writer for over "
            f"{SQLITE_BUSY_TIMEOUT_SECONDS:g} s.",
            hint="Run again, or set its journal_mode to WAL.",
        )
    if _CONNECTION_LOST.search(text):
        cause = f"The connection to the database in {variable} was lost"
    else:
        cause = f"The database in {variable} failed"
    if sqlstate:
        cause += f" with SQLSTATE {sqlstate}"
    if sqlstate in _CAUSE_BY_SQLSTATE:
        cause += f" ({_CAUSE_BY_SQLSTATE[sqlstate]})"
    return DatabaseError(
        f"{cause}. No data was lost.", hint="Run again. The database's log may have details."
    )
