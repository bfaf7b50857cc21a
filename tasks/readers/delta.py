"""Delta Lake tables as sources, and detection of the unsupported Iceberg and Hudi formats."""

import contextlib
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import PurePosixPath
from typing import override

import pyarrow as pa

from nightrec.schemas import ConfigError, DataError, NightrecError, StoreError
from nightrec.schemas.errors import describe_without_message
from nightrec.schemas.sources import S3_SCHEME, SourceConfig
from nightrec.tasks.databases import import_driver
from nightrec.tasks.readers.queries import QueryEngine, QuerySource
from nightrec.tasks.readers.sources import PathListing, Source, compile_glob
from nightrec.tasks.store.base import AccessDeniedError
lazy from nightrec.tasks.store.s3 import S3Store

_DELTA_LOG = "_delta_log"
# Log cleanup deletes the first commit only after a checkpoint.
_DELTA_PROBE_NAMES = ("_last_checkpoint", f"{0:020}.json")
_HUDI_PROBE_NAMES = ("hoodie.properties",)
_TABLE_FILE_SUFFIXES = {".parquet", ".parq", ".pq", ""}  # Trino writes no suffix.
# Final glob components that exclude no row, such as `**`, `day=*` and `part-*.snappy.parquet`.
_UNSELECTIVE_GLOB_SUFFIX = re.compile(r"((^|/)(part-|[^/=]+=)?\*+(\.\w+)*)+$")
# deltalake raises the same types for a damaged table as for a failed request.
_ACCESS_DENIED_MESSAGE = re.compile(r"lacked (the necessary privileges|valid authentication)")
_REQUEST_FAILED_MESSAGE = re.compile(r"Generic (S3|HTTP) error")


class _DeltaEngine(QueryEngine):
    relation = "t"

    def __init__(self, root: str) -> None:
        deltalake = import_driver("deltalake", "delta")
        options = S3Store(root).get_deltalake_options() if root.startswith(S3_SCHEME) else None
        table = deltalake.DeltaTable(root, storage_options=options)
        self.identity = table.metadata().id
        self._queries = deltalake.QueryBuilder()
        self._queries.register(self.relation, table)

    @override
    def execute_query(self, sql: str) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_stream(self._queries.execute(sql))


def resolve_tables(source_config: SourceConfig, listing: PathListing) -> list[Source]:
    """Return the sources of `listing`, with each Delta table in place of its files.

    Raises:
        ConfigError: If `source_config.path` selects files of an Iceberg or Hudi table, or only
            a part of a Delta table.
    """
    roots = _find_delta_roots(listing)
    tables: list[Source] = [_create_delta_source(source_config, listing, root) for root in roots]
    prefixes = tuple(f"{root}/" for root in roots)
    return tables + [file for file in listing.sources if not file.name.startswith(prefixes)]


def _find_delta_roots(listing: PathListing) -> list[str]:
    """Return the innermost Delta table root of each candidate file in `listing`."""

    @cache
    def find_root(directory: str) -> str | None:
        # Delta is checked first, because UniForm also writes the other formats' metadata.
        if listing.has_directory(f"{directory}/{_DELTA_LOG}", _DELTA_PROBE_NAMES):
            return directory
        if listing.has_directory(f"{directory}/.hoodie", _HUDI_PROBE_NAMES):
            raise _create_unsupported_format_error(directory, "Apache Hudi")
        if _is_iceberg_root(listing, directory):
            raise _create_unsupported_format_error(directory, "Apache Iceberg")
        if "/" not in directory.removeprefix(S3_SCHEME):
            return None
        return find_root(directory.rpartition("/")[0])

    roots = {
        find_root(file.name.rpartition("/")[0])
        for file in listing.sources
        if PurePosixPath(file.name).suffix.lower() in _TABLE_FILE_SUFFIXES
    }
    return sorted(filter(None, roots))


def _is_iceberg_root(listing: PathListing, directory: str) -> bool:
    metadata_directory = f"{directory}/metadata"
    if not listing.covers_directory(metadata_directory):
        # No metadata file has a fixed name, so this costs a listing. Iceberg keeps its files in
        # `data`, or after a migration from Hive in the root or in partition directories.
        child_name = listing.base.removeprefix(f"{directory}/").partition("/")[0]
        if child_name not in ("data", "") and "=" not in child_name:
            return False
    with contextlib.suppress(DataError, AccessDeniedError):  # It may be outside the user's path.
        files = listing.list_directory(metadata_directory)
        return any(fnmatch(file.name, "*.metadata.json*") for file in files)
    return False


def _create_unsupported_format_error(root: str, format_name: str) -> ConfigError:
    return ConfigError(
        f"{root} is an {format_name} table, whose files include deleted rows. nightrec does not "
        "read that format.",
        hint="Export its current rows to Parquet, or use Delta Lake.",
    )


def _create_delta_source(
    source_config: SourceConfig, listing: PathListing, root: str
) -> QuerySource:
    if not _selects_entire_table(listing, root):
        raise ConfigError(
            f"{source_config.path} is a part of the Delta table {root}.",
            hint="Give that directory as the path, and select rows with logs.where.",
        )
    log_files = listing.list_directory(f"{root}/{_DELTA_LOG}")
    commit_etags = [
        f"{PurePosixPath(file.name).name} {file.etag}"
        for file in log_files
        if fnmatch(PurePosixPath(file.name).name, "[0-9]*.json")
    ]
    etag = max(commit_etags, default="")
    return QuerySource(root, etag, connect=partial(_open_engine, root), cursor=source_config.cursor)


def _selects_entire_table(listing: PathListing, root: str) -> bool:
    if not f"{root}/".startswith(listing.base):
        return False
    selective_glob = _UNSELECTIVE_GLOB_SUFFIX.sub("", listing.glob)
    if not selective_glob:
        return True
    relative_root = root[len(listing.base) :]
    return bool(relative_root) and compile_glob(selective_glob)(relative_root)


@contextlib.contextmanager
def _open_engine(root: str) -> Iterator[QueryEngine]:
    exceptions = import_driver("deltalake.exceptions", "delta")
    try:
        yield _DeltaEngine(root)
    except (exceptions.DeltaError, pa.ArrowException, OSError) as error:
        raise _translate_error(root, error) from None


def _translate_error(root: str, error: Exception) -> NightrecError:
    summary = f"Cannot read the Delta table {root}"
    if root.startswith(S3_SCHEME) and _ACCESS_DENIED_MESSAGE.search(str(error)):
        return AccessDeniedError(
            f"{summary}: access is denied.",
            hint="Allow s3:GetObject and s3:ListBucket on its prefix.",
        )
    if root.startswith(S3_SCHEME) and _REQUEST_FAILED_MESSAGE.search(str(error)):
        return StoreError(f"{summary}: a request to S3 failed.", hint="Run again later.")
    return DataError(
        f"{summary}: {describe_without_message(error)}.",
        hint="Check that no file is missing or damaged, and upgrade deltalake if a newer program "
        "wrote it.",
    )
