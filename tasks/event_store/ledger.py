"""The ledger: which sources were ingested under which settings, and which event files must exist.

The field names of these classes are stored in ledger.json. Renaming a field requires a new
`layout.LEDGER_VERSION` and a step in `Ledger.upgrade_fields`.
"""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from nightrec.schemas import Config, ConfigError, columns, layout
from nightrec.schemas.accounting import Accounting, IngestSummary
from nightrec.schemas.checksums import compute_sha256
from nightrec.schemas.config import LogsConfig
from nightrec.schemas.documents import VersionedDocument, rename_fields
from nightrec.schemas.hints import Command, Option
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.event_store.footer_checksum import FileVersion
from nightrec.tasks.store import Store
from nightrec.tasks.store.documents import DocumentAccessor

# Setting one of these keys of `[logs]` makes invalid files readable, and does not change how valid
# ones are read. So adding one needs no rebuild, whereas changing its value does.
_PARSER_OPTION_KEYS = {
    "separator",
    "time_format",
    "encoding",
    "quote",
    "columns",
    "anonymous",
    "join_spellings",
}
_FILE_IDENTITY_LENGTH = 16  # Hexadecimal digits.
_REBUILD_HINT = (
    t"Run {Command('ingest', Option('rebuild'))} to read the files again (events whose files are "
    t"gone are kept), or restore the settings, or use a new store."
)


class LastRow(BaseModel):
    """The event on a file's last line, which may be truncated if the file was still being written.

    Attributes:
        size: The file's size in bytes.
        ending: A digest of the file's last bytes.
        time: The event's time.
        item: The event's item id.
        row: A digest of the event.
    """

    size: int
    ending: str
    time: datetime | None
    item: str
    row: str


class TableHead(BaseModel):
    """The rows with the lowest cursor values at the last full read, to detect a sequence reset.

    Attributes:
        end_literal: An exclusive upper bound on the cursor, as a SQL literal.
        row_digests: A digest of every row below `end_literal`.
    """

    end_literal: str
    row_digests: list[str]


class Watermark(BaseModel):
    """The cursor position of an incremental table read, and digests that identify the table.

    Attributes:
        of: A digest that identifies the table and its cursor column.
        literal: The cursor value to start from, as a SQL literal.
        row_digests: Digests of the first rows from `literal` on. Absent in version 0.2.0.
        head: The table's first rows.
    """

    of: str
    literal: str
    row_digests: list[str] = []
    head: TableHead | None = None


class SourceFileRecord(BaseModel):
    """The state of a source file or database table when it was last ingested.

    Attributes:
        etag: A value that changes with the content and is cheap to compute, or "" if absent.
        digest: A digest of the content.
        arrived: The ingest timestamp, which is equal for all files of one ingest.
        valid: The number of valid rows.
        tail: The source's last row, if it may be truncated.
        mark: The watermark of a table that is read incrementally.
    """

    etag: str
    digest: str
    arrived: datetime | None = None
    valid: int = 0
    tail: LastRow | None = None
    mark: Watermark | None = None


class IngestRecord(BaseModel):
    """The row counts and the `IngestSummary` of one ingest."""

    accounting: Accounting
    intake: IngestSummary


class InventoryEntry(BaseModel):
    """The expected state of an event or correction file.

    Attributes:
        rows: The number of rows at `version`.
        version: The oldest acceptable version. A killed ingest can leave a newer version.
        checksum: The SHA-256 of a file of format 1, which has no footer checksum.
    """

    rows: int
    version: FileVersion = FileVersion(0, 0)
    checksum: str | None = None


class Ledger(VersionedDocument):
    """The document that describes the stored events and their sources.

    Attributes:
        column_mapping: The settings that determine the stored rows: the normalized source name of
            each column, the row filter and the time zone. Empty before the first ingest.
        parser_options: The parser options that have been set in any ingest.
        rebuilding: Whether a rebuild was interrupted, which only format 1 could record.
        path: The `logs.path` at which the files were last found.
        files: The last ingested state of each source.
        quarantined: The number of invalid rows of every content digest that has been ingested.
        tables: The state of each attribute table's files when they were last read.
        table_accounting: The row counts of each attribute table's last read.
        inventory: The expected state of each event and correction file, by key.
        ingests: The most recent ingests that read data.
        replaced: The start and end of each period that a correction replaced.
        erasures: The number of erasures, by which the loss of removals.json is detected.
        generation: The number of committed revisions (corrections, rebuilds and repairs).
        pending: The name of the last revision, until all its files are moved to their keys.
    """

    format_version: int = layout.LEDGER_VERSION
    column_mapping: dict[str, Any] = {}
    parser_options: dict[str, Any] = {}
    rebuilding: bool = False
    path: str | None = None
    files: dict[str, SourceFileRecord] = {}
    quarantined: dict[str, int] = {}
    tables: dict[str, str] = {}
    table_accounting: dict[str, Accounting] = {}
    inventory: dict[str, InventoryEntry] = {}
    ingests: list[IngestRecord] = []
    replaced: list[tuple[datetime, datetime]] = []
    erasures: int = 0
    generation: int = 0
    pending: str | None = None

    @classmethod
    def upgrade_fields(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        """Rename the fields of a `document` of format `version` 1 or 2 to the current names.

        Format 1 also requires `format_1.upgrade_ledger`.
        """
        if version == layout.LEDGER_VERSION:
            return document
        document = rename_fields(document, {"meaning": "column_mapping", "cures": "parser_options"})
        document["files"] = {
            name: rename_fields(record, {"stamp": "etag"})
            for name, record in document.get("files", {}).items()
        }
        if version == 2:
            document["format_version"] = layout.LEDGER_VERSION
        return document

    def has_content(self, digest: str) -> bool:
        """Return whether content with this `digest` has been ingested, under any file name."""
        return digest in self.quarantined

    def is_source_unchanged(self, name: str, etag: str) -> bool:
        """Return whether the source `name` was ingested at this `etag`, and need not be read."""
        record = self.files.get(name)
        if not record or not etag:
            return False
        return record.etag == etag and self.has_content(record.digest)

    def get_watermark(self, name: str) -> Watermark | None:
        """Return the watermark of the source `name`, or None if a full read is required."""
        record = self.files.get(name)
        return record.mark if record and self.has_content(record.digest) else None

    def get_inventory_entry(self, key: str) -> InventoryEntry:
        """Return the inventory entry of `key`, or an entry with 0 rows if `key` is absent."""
        return self.inventory.get(key) or InventoryEntry(rows=0)

    def get_file_identity(self, key: str) -> str:
        """Return the digest of `key` and the column mapping that the file's footer must have."""
        description = json.dumps([key, self.column_mapping], sort_keys=True)
        return compute_sha256([description.encode()])[:_FILE_IDENTITY_LENGTH]

    def record_ingest_settings(self, config: Config) -> None:
        """Record the ingest settings of `config` in this object.

        If `config` adds a parser option, the files that had invalid rows are marked as unread.

        Raises:
            ConfigError: If the settings conflict with those of the stored events, or a rebuild
                was interrupted.
        """
        if self.rebuilding:
            raise ConfigError("A rebuild of the stored events did not finish.", hint=_REBUILD_HINT)
        column_mapping = _build_column_mapping(config)
        parser_options = config.logs.model_dump(
            mode="json", include=_PARSER_OPTION_KEYS, exclude_defaults=True
        )
        changed_keys = self._find_changed_settings(column_mapping, parser_options)
        if self.column_mapping and changed_keys:
            raise ConfigError(
                f"The stored events were read with other settings for: {', '.join(changed_keys)}.",
                hint=_REBUILD_HINT,
            )
        if parser_options.keys() - self.parser_options.keys():
            self.quarantined = {
                digest: invalid_count
                for digest, invalid_count in self.quarantined.items()
                if not invalid_count
            }
        self.column_mapping = column_mapping
        self.parser_options = self.parser_options | parser_options

    def restore_ingest_config(self, config: Config) -> Config:
        """Return a copy of `config` with the ingest settings that this ledger recorded.

        The log location in `config` is preserved.
        """
        mapping_settings = {}
        context_columns = []
        for name, value in self.column_mapping.items():
            if name.startswith(columns.CONTEXT_PREFIX):
                context_columns.append(name.removeprefix(columns.CONTEXT_PREFIX))
            elif name == "types":
                mapping_settings[name] = json.loads(value)
            else:
                mapping_settings[columns.CONFIG_KEYS.get(name, name)] = value or None
        location_keys = set(SourceConfig.model_fields) - _PARSER_OPTION_KEYS - {"part"}
        location = config.logs.model_dump(include=location_keys, exclude_defaults=True)
        logs = LogsConfig(
            **location, context=context_columns, **mapping_settings, **self.parser_options
        )
        return config.model_copy(update={"logs": logs})

    def _find_changed_settings(
        self, column_mapping: dict[str, str], parser_options: dict[str, Any]
    ) -> list[str]:
        """Return the sorted keys of `column_mapping` and `parser_options` whose value changed.

        An added or omitted parser option does not count as a change.
        """
        changed_keys = [
            key
            for key in {*column_mapping, *self.column_mapping}
            if column_mapping.get(key) != self.column_mapping.get(key)
        ]
        for key, stored_value in self.parser_options.items():
            if key in parser_options and parser_options[key] != stored_value:
                changed_keys.append(key)
        return sorted(changed_keys)


_LEDGER = DocumentAccessor(Ledger, layout.LEDGER)


def load_ledger(store: Store) -> Ledger:
    """Load the ledger from `store`, or return an empty `Ledger` if it does not exist.

    Raises:
        CorruptDataError: If the ledger is invalid.
    """
    return _LEDGER.load(store)


def update_ledger(store: Store, edit: Callable[[Ledger], object]) -> Ledger:
    """Apply the in-place `edit` atomically, retrying on conflict, and return the ledger."""
    return _LEDGER.update(store, edit)


def _build_column_mapping(config: Config) -> dict[str, str]:
    """Return the value that `Ledger.column_mapping` has for events ingested under `config`."""
    logs = config.logs
    mapping = {
        column: columns.normalize_column_name(source_name)
        for column, source_name in logs.get_column_mapping().items()
    }
    if time_of_day := columns.normalize_column_name(logs.time_of_day or ""):
        mapping["time_of_day"] = time_of_day
    if logs.part:
        mapping["part"] = logs.part
    mapping["where"] = " ".join((logs.where or "").split())
    # Only the types of the columns that `where` reads affect the stored rows.
    condition = columns.normalize_column_name(mapping["where"])
    filter_types = {
        name: type_name
        for name, type_name in logs.types.items()
        if columns.normalize_column_name(name) in condition
    }
    if filter_types:
        mapping["types"] = json.dumps(filter_types, sort_keys=True)
    mapping["timezone"] = logs.timezone or config.timezone
    return mapping
