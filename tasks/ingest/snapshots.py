"""The item and user tables, stored as dated snapshots for point-in-time reads.

A `table_name` is "items" or "users".
"""

import contextlib
import hashlib
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache

import polars as pl

from nightrec.schemas import Accounting, layout
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.config import Config, ItemsConfig, TableConfig
from nightrec.schemas.config_file import require_columns
from nightrec.schemas.errors import ConfigError, CorruptDataError, DataError, MissingColumnError
from nightrec.schemas.hints import Command
from nightrec.schemas.parsing import ids, values
from nightrec.schemas.table_types import (
    ColumnTypes,
    StoredTypes,
    count_unfit_values,
    require_declared_columns,
)
from nightrec.tasks.event_store import ledger
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.readers.chunks import (
    ROW,
    Chunk,
    ColumnSelection,
    find_omitted_field_error,
    match_columns,
    normalize_column_names,
)
from nightrec.tasks.readers.queries import QuerySource
from nightrec.tasks.readers.reader import read_chunks, translate_read_errors
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.readers.watermarks import CURSOR
from nightrec.tasks.store import Store
from nightrec.tasks.store.documents import DocumentAccessor
from nightrec.tasks.store.parquet import read_parquet, to_parquet
lazy from nightrec.recmodels.data.attribute_tables import select_feature_columns

COLUMN_TYPES = DocumentAccessor(StoredTypes, layout.COLUMN_TYPES)

_LARGE_CHUNK_ROWS = 50_000  # A larger chunk is reduced to one row per id as soon as it is read.
_SNAPSHOT_DIGEST_LENGTH = 16


def get_named_columns(table: TableConfig) -> list[str]:
    """Return the columns that the config `table` references, starting with the id."""
    roles = (table.title, table.category, table.available) if isinstance(table, ItemsConfig) else ()
    names = list(dict.fromkeys(filter(None, (table.id, *roles, *(table.attributes or ())))))
    for name in table.static:
        if normalize_column_name(name) not in normalize_column_names(names):
            names.append(name)
    return names


def read_table(
    table: TableConfig, sources: list[Source], is_log: bool = False, join_spellings: bool = False
) -> tuple[pl.DataFrame, Accounting]:
    """Read an attribute table as text columns, with one row per id.

    Rows of one file with the same id, such as a product's variants, are merged by taking each
    column's last non-null value. A row of a later file, or with a greater cursor, is a newer
    version and replaces the whole row, so that a value can be cleared.

    Args:
        table: Specifies the columns.
        sources: The files or the query, oldest first.
        is_log: Whether `sources` are log files. Malformed rows are then handled by the log ingest,
            all files are treated as a single file, and each item's most frequent title is used.
        join_spellings: The value of `logs.join_spellings`, which merges format variants of an id.

    Returns:
        The table, and the line counts. A row with no id counts as anonymous.

    Raises:
        DataError: If the table is empty or has a malformed row.
    """
    title = table.title if is_log and isinstance(table, ItemsConfig) else None
    source_tables = []
    title_samples = []
    omitted_fields = []
    accounting = Accounting(files=len(sources))
    for source in sources:
        blocks = []
        for rows, chunk in _read_text_chunks(table, source, is_log):
            rows = rows.with_columns(ids.normalize_ids(rows[table.id], join_spellings))
            omitted_fields.append(chunk.omitted_fields)
            accounting.skipped += chunk.skipped_count
            accounting.filtered += chunk.empty_list_count
            accounting.anonymous += rows[table.id].null_count()
            accounting.duplicate += rows[table.id].count()  # Less the rows that are kept, below.
            blocks.append(rows if rows.height < _LARGE_CHUNK_ROWS else _merge_rows(rows, table.id))
            if title and title != table.id:
                step = rows.height // _LARGE_CHUNK_ROWS + 1
                title_samples.append(rows.select(table.id, title).gather_every(step))
        if blocks:
            source_tables.append(_merge_rows(pl.concat(blocks, how="diagonal"), table.id))

    rows = pl.concat(source_tables, how="diagonal") if source_tables else pl.DataFrame()
    if error := find_omitted_field_error(omitted_fields, only_misspelt=not rows.is_empty()):
        raise error
    if rows.is_empty():
        raise DataError(f"The table at {table.display_name} has no rows.", hint="Export it again.")
    rows = _merge_rows(rows, table.id) if is_log else _keep_newest_rows(rows, table.id)
    rows = rows.drop(CURSOR, strict=False)
    if title_samples:
        titles = pl.concat(title_samples).drop_nulls()
        rows = rows.update(titles.group_by(table.id).agg(pl.all().mode().min()), on=table.id)
    accounting.kept = rows.height
    accounting.duplicate -= rows.height
    return rows.sort(table.id).select(sorted(rows.columns)), accounting


def _read_text_chunks(
    table: TableConfig, source: Source, is_log: bool
) -> Iterator[tuple[pl.DataFrame, Chunk]]:
    """Yield (text rows with the cursor column if present, chunk) for each chunk of `source`."""
    names = get_named_columns(table)
    reads_all_columns = table.attributes is None
    query = source.restrict(None if reads_all_columns else names)
    if isinstance(source, QuerySource) and source.cursor:
        names = [*names, CURSOR]
    with query.open_local_copy() as path, translate_read_errors(source.name):
        row_offset = 0
        for parse_chunk in read_chunks(source, path, table, names, reads_all_columns, table.id):
            chunk = parse_chunk()
            # A dropped row could be a withdrawn item, so none is tolerated.
            if not is_log and not chunk.rejected_rows.is_empty():
                row_number, reason = chunk.rejected_rows.row(0)
                raise DataError(
                    f"{source.name} row {row_offset + row_number} has {reason}.",
                    hint="Correct that row. Quote values that contain the separator.",
                )
            row_offset += chunk.length
            cells = chunk.rows.select(pl.exclude(ROW, CURSOR))
            rows = values.to_text_table(cells, table.list_separator)
            yield rows.hstack(chunk.rows.select(pl.col(f"^{CURSOR}$"))), chunk


def _merge_rows(rows: pl.DataFrame, id_column: str) -> pl.DataFrame:
    """Merge `rows` by `id_column`: the newest by cursor, else each column's last non-null value."""
    rows = rows.drop_nulls(id_column)
    if CURSOR in rows:
        return _keep_newest_rows(rows, id_column)
    return rows.group_by(id_column).agg(pl.all().last(ignore_nulls=True))


def _keep_newest_rows(rows: pl.DataFrame, id_column: str) -> pl.DataFrame:
    if CURSOR in rows:
        rows = rows.sort(CURSOR, maintain_order=True)
    return rows.unique(id_column, keep="last")


def get_attribute_tables(config: Config) -> dict[str, TableConfig]:
    """Return the attribute tables of `config`, keyed by `items` and `users`."""
    items = config.items
    if items and items.attributes is None and items.shares_rows_with(config.logs):
        # A log's other columns describe its events and its users, and not the item.
        items = items.model_copy(update={"attributes": ()})
    tables = {"items": items, "users": config.user_table}
    return {table_name: table for table_name, table in tables.items() if table}


def get_rule_columns(config: Config, table_name: str) -> list[str]:
    """Return the columns of the table `table_name` that the list rules reference."""
    return list(config.get_table_columns(_get_entity_name(table_name)).values())


def _get_entity_name(table_name: str) -> str:
    """Return the prefix that rules use for the columns of `table_name`: `item` or `user`."""
    return table_name.removesuffix("s")


def require_rule_columns(config: Config) -> None:
    """Check that the columns referenced by the rules of `config` exist in each table's head.

    Raises:
        ConfigError: If a table has no file, or lacks a column that a rule reads.
    """
    for table_name, table in get_attribute_tables(config).items():
        if not get_rule_columns(config, table_name):
            continue
        source = _require_sources(table)[0]
        with (
            source.restrict(None, limit=1).open_local_copy() as path,
            translate_read_errors(source.name),
            contextlib.closing(read_chunks(source, path, table, [table.id], others=True)) as chunks,
        ):
            if parse_chunk := next(chunks, None):
                names = parse_chunk().rows.drop(ROW).columns
                require_columns(config, _get_entity_name(table_name), names)


def drop_unused_columns(
    config: Config, store: Store, table_name: str, rows: pl.DataFrame
) -> pl.DataFrame:
    """Drop the columns of `rows` that neither `config` references nor a ranker would select.

    The dropped columns, such as names and e-mail addresses, are personal data that nothing reads.
    """
    table = _get_snapshot_configs(config)[table_name]
    used_names = normalize_column_names(
        [*get_named_columns(table), *get_rule_columns(config, table_name)]
    )
    if table.attributes is None:
        types = COLUMN_TYPES.load(store).resolve_types(table_name, table, rows, config.timezone)
        used_names |= normalize_column_names(select_feature_columns(rows, table, types))
    return rows.drop(name for name in rows.columns if normalize_column_name(name) not in used_names)


def _get_snapshot_configs(config: Config) -> dict[str, TableConfig]:
    """Return the table configs, with rule columns appended to explicit `attributes`."""
    return {
        table_name: _append_attributes(table, get_rule_columns(config, table_name))
        for table_name, table in get_attribute_tables(config).items()
    }


def _append_attributes(table: TableConfig, names: list[str]) -> TableConfig:
    """Return `table` with those `names` that it lacks appended to its explicit `attributes`."""
    if table.attributes is None:
        return table
    configured_names = normalize_column_names(get_named_columns(table))
    names_by_key = {normalize_column_name(name): name for name in names}
    extra_names = [name for key, name in names_by_key.items() if key not in configured_names]
    return table.model_copy(update={"attributes": (*table.attributes, *extra_names)})


def take_snapshots(config: Config, store: Store, only_table: str | None = None) -> None:
    """Write a snapshot of each attribute table of `config`, or of `only_table`, if it changed.

    Raises:
        ConfigError: If a table has no file.
        DataError: If a table is empty, lacks a column or has a malformed row.
    """
    for table_name, table in _get_snapshot_configs(config).items():
        if only_table in (None, table_name):
            _take_snapshot(config, store, table_name, table)


def restore_snapshots(config: Config, store: Store, damaged_keys: list[str]) -> list[str]:
    """Rewrite each snapshot in `damaged_keys` that the table's current files reproduce.

    Returns:
        The keys that were restored.
    """
    restored_keys = []
    for table_name, table in _get_snapshot_configs(config).items():
        stored_keys = store.list_keys(layout.get_snapshot_prefix(table_name))
        for key in damaged_keys:
            if key not in stored_keys:
                continue
            previous_key = max((other for other in stored_keys if other < key), default="")
            with contextlib.suppress(CorruptDataError):
                rows, _ = _read_snapshot_rows(
                    config, store, table_name, _require_sources(table), previous_key
                )
                if compute_snapshot_digest(rows) == layout.parse_snapshot_digest(key):
                    store.write(key, to_parquet(rows))
                    restored_keys.append(key)
    return restored_keys


def read_snapshot(store: Store, key: str) -> pl.DataFrame:
    """Read the snapshot at `key`.

    Raises:
        CorruptDataError: If the content does not match the digest in `key`.
    """
    rows = read_parquet(store, key)
    if compute_snapshot_digest(rows) != layout.parse_snapshot_digest(key):
        raise CorruptDataError(f"{key} in the store is damaged")
    return rows


def _take_snapshot(config: Config, store: Store, table_name: str, table: TableConfig) -> None:
    newest_key = max(store.list_keys(layout.get_snapshot_prefix(table_name)), default="")
    is_log = table.shares_rows_with(config.logs)
    # A log's files may all have been rotated away.
    sources = list_sources(table) if newest_key and is_log else _require_sources(table)
    if not sources:
        return

    def fingerprint_inputs(snapshot_key: str) -> str:
        inputs = [
            snapshot_key,
            table.model_dump_json(),
            config.logs.join_spellings,
            config.timezone,
            get_rule_columns(config, table_name),
            config.erasure.user_columns,
            *(f"{source.name} {source.etag}" for source in sources),
        ]
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    has_types = table_name in COLUMN_TYPES.load(store).sections
    if has_types and all(source.etag for source in sources):
        recorded_fingerprint = ledger.load_ledger(store).tables.get(table_name)
        if recorded_fingerprint == fingerprint_inputs(newest_key):
            return
    rows, accounting = _read_snapshot_rows(config, store, table_name, sources, newest_key)

    def record_types(stored: StoredTypes) -> None:
        stored.record_types(
            table_name, stored.resolve_types(table_name, table, rows, config.timezone)
        )

    COLUMN_TYPES.update(store, record_types)
    digest = compute_snapshot_digest(rows)
    if digest != layout.parse_snapshot_digest(newest_key):
        newest_key = layout.get_snapshot_key(table_name, datetime.now(UTC), digest)
        store.write(newest_key, to_parquet(rows))

    def record_read(current: ledger.Ledger) -> None:
        current.tables[table_name] = fingerprint_inputs(newest_key)
        if not is_log:  # The log's own accounting covers those lines.
            current.table_accounting[table_name] = accounting

    ledger.update_ledger(store, record_read)


def _read_snapshot_rows(
    config: Config, store: Store, table_name: str, sources: list[Source], previous_key: str
) -> tuple[pl.DataFrame, Accounting]:
    """Read the table `table_name` from `sources`, without unused columns or erased users."""
    table = _get_snapshot_configs(config)[table_name]
    table = _append_attributes(table, list(table.types))  # So that a misspelt key is reported.
    is_log = table.shares_rows_with(config.logs)
    rows, accounting = read_table(table, sources, is_log, config.logs.join_spellings)
    if is_log and previous_key:  # A log's files rotate away, and their ids must stay.
        previous = read_snapshot(store, previous_key)
        if table.id in previous:
            previous = previous.select(name for name in previous.columns if name in rows)
            merged = pl.concat([previous, rows], how="diagonal").select(rows.columns)
            rows = _keep_newest_rows(merged, table.id).sort(table.id)
    require_declared_columns(table_name, table, rows.columns)
    rows = drop_unused_columns(config, store, table_name, rows)
    exclusions = Exclusions.from_store(config, store)
    retained = exclusions.erase_from_table(
        rows, table.id, table_name == "users", table.list_separator
    )
    accounting.erased = min(rows.height - retained.height, accounting.kept)
    accounting.kept -= accounting.erased
    return retained, accounting


def _require_sources(table: TableConfig) -> list[Source]:
    sources = list_sources(table)
    if not sources:
        raise ConfigError(
            f"No file is at {table.display_name}.", hint="Correct that path in the config."
        )
    return sources


def compute_snapshot_digest(rows: pl.DataFrame) -> str:
    """Return the digest of `rows` for use in a snapshot key."""
    return hashlib.sha256(rows.write_csv().encode()).hexdigest()[:_SNAPSHOT_DIGEST_LENGTH]


class Snapshots:
    """The stored versions of one attribute table.

    Attributes:
        table_name: The table's name.
        table: The table's config.
        keys: The snapshot keys, oldest first.
        read_rows: Returns the snapshot at a key, in the config's columns, with memoization.

    Raises:
        DataError: If the store has no snapshot of the table.
    """

    def __init__(self, store: Store, table_name: str, table: TableConfig) -> None:
        self._store = store
        self.table_name = table_name
        self.table = table
        self.keys = store.list_keys(layout.get_snapshot_prefix(table_name))
        if not self.keys:
            raise DataError(
                f"The {table_name} table is not in the store.", hint=t"Run {Command('ingest')}."
            )
        self.read_rows = cache(self._read_configured_columns)
        self._stored_types = COLUMN_TYPES.load(store)

    def get_types(self, rows: pl.DataFrame) -> ColumnTypes:
        """Return the type of each column of the snapshot `rows` that has ever had a value."""
        return self._stored_types.resolve_types(self.table_name, self.table, rows)

    def find_key_before(self, instant: datetime) -> str | None:
        """Return the last snapshot key before `instant`, or None if absent or lacking columns."""
        end_key = layout.get_snapshot_key(self.table_name, instant)
        earlier_keys = [key for key in self.keys if key < end_key]
        if not earlier_keys:
            return None
        try:
            self.read_rows(earlier_keys[-1])
        except MissingColumnError:
            return None
        return earlier_keys[-1]

    def count_unfit_values(self, key: str) -> dict[str, tuple[int, int]]:
        """Validate the snapshot at `key` against its types.

        Returns:
            For each column with values that do not fit, their number and that of all its values.
        """
        rows = self._read_with_renamed_columns(key, [self.table.id])
        counts = count_unfit_values(rows, self.get_types(rows))
        return {name: (count, rows[name].count()) for name, count in counts.items()}

    def read_columns(self, key: str, names: list[str]) -> pl.DataFrame:
        """Read the snapshot at `key`, with its columns renamed to the id and `names` they match.

        A snapshot that predates a rule may lack the rule's columns. The newest snapshot is then
        read instead.
        """
        with contextlib.suppress(MissingColumnError):
            return self._read_with_renamed_columns(key, [self.table.id, *names])
        return self._read_with_renamed_columns(self.keys[-1], [self.table.id, *names])

    def _read_configured_columns(self, key: str) -> pl.DataFrame:
        names = get_named_columns(self.table)
        rows = self._read_with_renamed_columns(key, names)
        return rows if self.table.attributes is None else rows.select(names)

    def _read_with_renamed_columns(self, key: str, names: list[str]) -> pl.DataFrame:
        """Read the snapshot at `key`, and rename the columns that match `names` to `names`."""
        rows = read_snapshot(self._store, key)
        indices = match_columns(self._store.get_location(key), rows.columns, ColumnSelection(names))
        return rows.rename({rows.columns[index]: name for name, index in indices.items()})
