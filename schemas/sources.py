"""The config sections that locate input tables and export databases.

A config never contains credentials. A section references the environment variable that contains a
database's URL.
"""

import codecs
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from nightrec.schemas.section import Section

S3_SCHEME = "s3://"


def _resolve_location(location: str, info: ValidationInfo) -> str:
    """Validate an S3 URL, or resolve a local path against the directory in `info.context`."""
    if location.startswith(S3_SCHEME):
        bucket = location.removeprefix(S3_SCHEME).partition("/")[0]
        if not bucket or "@" in bucket:
            raise ValueError("write s3://bucket/prefix, and set credentials in the environment")
        return location
    if not location or "://" in location:
        raise ValueError("give a local path or s3://bucket/prefix; for a database, set url_env")
    return str(Path(info.context or Path.cwd()) / Path(location).expanduser())


def _normalize_encoding(name: str) -> str:
    try:
        "".encode(name)  # Unlike the lookup, this rejects codecs that are not text encodings.
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(
            "give an encoding that Python supports, such as cp1252 or utf-16"
        ) from None


def _validate_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("give the name of an environment variable, and set that to the URL")
    return name


Location = Annotated[str, AfterValidator(_resolve_location)]
VariableName = Annotated[str, AfterValidator(_validate_variable_name)]


class SourceConfig(Section):
    """The location of an input table, and the parser options that cannot be auto-detected."""

    path: Location = ""
    """A file, directory, glob or `s3://` prefix. Set either this or `url_env`."""
    url_env: VariableName = ""
    """The environment variable that contains the database's connection URL."""
    table: str = ""
    """The database table to read."""
    query: str = ""
    """A SQL query to read instead of a table."""
    cursor: str = ""
    """An increasing column, by which a database or Delta Lake table is read incrementally."""
    part: str = ""
    """The name or glob of the worksheets or archive members to read. By default, all are read."""
    columns: tuple[str, ...] | None = Field(None, min_length=1)
    """The column names of files that have no header row."""
    separator: str | None = Field(None, pattern=r"^[^\r\n\"]+$")
    """The field delimiter. Comma, semicolon, tab, `|`, `::`, space and Ctrl-A are detected."""
    quote: str = Field('"', pattern=r"^[!-~]?$")
    """The quote character. `""` disables quoting."""
    encoding: Annotated[str, AfterValidator(_normalize_encoding)] = "utf-8"
    """The character encoding of the files, which is never guessed."""

    @model_validator(mode="after")
    def _validate_location_keys(self) -> Self:
        if not self._requires_location():
            return self
        if bool(self.path) == bool(self.url_env):
            raise ValueError("give either `path`, for files, or `url_env`, for a database")
        selector_count = len([selector for selector in (self.table, self.query) if selector])
        expected_count = 1 if self.url_env else 0
        if selector_count != expected_count:
            raise ValueError("`url_env` needs exactly one of `table` and `query`, and both need it")
        return self

    def _requires_location(self) -> bool:
        """Return whether the section must name a source. A subclass can make that optional."""
        return True

    @property
    def display_name(self) -> str:
        """The source's label in messages: the path, or the URL variable and the table name."""
        return self.path or f"${self.url_env} ({self.table or 'the query'})"

    def shares_rows_with(self, other: SourceConfig) -> bool:
        """Return whether `other` reads the same files, table or query."""
        return (
            self.display_name == other.display_name
            and self.query == other.query
            and self.part == other.part
        )


class ExportConfig(Section):
    """An `[exports.NAME]` section: a database that receives the live lists."""

    kind: Literal["postgres", "redis"]
    """Either `postgres` or `redis`."""
    url_env: VariableName
    """The environment variable that contains the database's connection URL."""
    prefix: str = Field("nightrec", pattern=r"^[a-z][a-z0-9_]{0,39}$")
    """The name of the PostgreSQL schema, or the prefix of each Redis key."""
