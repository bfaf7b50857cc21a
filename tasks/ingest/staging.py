"""Reading and validating log files in bounded memory, before anything in the store changes.

A file's last line may be complete, or still being written. That line's event is stored, and the
event's fingerprint is recorded in the ledger, so that the event can be removed if the line was
truncated.
"""

import contextlib
import hashlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import override

import polars as pl

from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import Accounting, Config, DataError, columns
from nightrec.tasks.event_store.ledger import LastRow, Ledger, Watermark
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.ingest.day_partitions import DayPartitions
from nightrec.tasks.ingest.row_filter import RowFilter
from nightrec.tasks.ingest.validation import (
    ChunkValidator,
    DateOrderResolver,
    ValidatedChunk,
    get_columns_to_read,
)
from nightrec.tasks.readers import watermarks
from nightrec.tasks.readers.chunks import (
    MAX_REJECTED_ROWS,
    OmittedFields,
    create_excess_bad_rows_error,
)
from nightrec.tasks.readers.queries import QuerySource
from nightrec.tasks.readers.reader import translate_read_errors
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.runtime import progress

_FILE_INDEX = "file_index"  # The column that links a buffered event to its `StagedFile`.
_ID_SAMPLE_ROWS_PER_CHUNK = 2000
# A file continues an earlier one if it has that file's last bytes at the same offset.
_SUFFIX_BYTES = 4096
_SHORT_DIGEST_LENGTH = 32


@dataclass
class StagedFile:
    """The counts and metadata of one staged source, excluding its events.

    Attributes:
        source: The file or the table.
        index: The source's index in `Staging.files`.
        digest: The SHA-256 of the source's content and partition values.
        is_new: Whether no earlier file had that digest. Only a new file is parsed.
        error: The first read error. If set, all events of the source are excluded.
        row_count: The number of rows that have been validated.
        valid_count: The number of staged events, including duplicates.
        anonymous_count: The number of rows without a user.
        filtered_count: The number of rows that the config excludes, and empty lists.
        erased_count: The number of events of erased users.
        expired_count: The number of events from before the retention period.
        skipped_count: The number of non-data lines, such as headers and totals.
        quarantined_blocks: The number, reason and time of the bad rows, for each chunk that has bad
            rows.
        size_bytes: The file's size at read time.
        suffix_digest: The digest of the file's last _SUFFIX_BYTES bytes.
        last_row: The fingerprint of the file's last row, if that row is a staged event.
        watermark: For a table with a cursor, the start position of the next read.
        continued_rows: The last rows of the earlier files that are prefixes of this file.
    """

    source: Source
    index: int
    digest: str = ""
    is_new: bool = False
    error: DataError | None = None
    row_count: int = 0
    valid_count: int = 0
    anonymous_count: int = 0
    filtered_count: int = 0
    erased_count: int = 0
    expired_count: int = 0
    skipped_count: int = 0
    quarantined_blocks: list[pl.DataFrame] = field(default_factory=list)
    size_bytes: int = 0
    suffix_digest: str = ""
    last_row: LastRow | None = None
    watermark: Watermark | None = None
    continued_rows: list[LastRow] = field(default_factory=list)

    @property
    def quarantined_count(self) -> int:
        """The number of bad rows."""
        return sum(block.height for block in self.quarantined_blocks)

    def add_skipped_lines(self, line_count: int) -> None:
        """Add `line_count` to `skipped_count`."""
        self.skipped_count += line_count

    @contextlib.contextmanager
    def capture_error(self) -> Iterator[None]:
        """Suppress a DataError in the block, and record the first error in `self.error`."""
        try:
            yield
        except DataError as error:
            self.error = self.error or error


class Staging(DayPartitions):
    """A buffer of valid events, which the constructor reads from sources not in `ledger`.

    A source that raises a DataError is excluded, and `raise_failures` reports the error.

    Args:
        config: Specifies the columns, the row filter and the thread count.
        exclusions: The erased users and the expired period, whose events are dropped.
        sources: All of the log's sources.
        ledger: The record of the files that need not be read. Default: read all.
        source_names: If given, no other source is read.

    Attributes:
        files: The result for each source that was opened.
        omitted_fields: For each chunk, the JSON fields that the chunk lacks.
        id_samples: For each chunk, a sample of the user ids and item ids.
    """

    def __init__(
        self,
        config: Config,
        exclusions: Exclusions,
        sources: list[Source],
        ledger: Ledger | None = None,
        source_names: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.exclusions = exclusions
        self.sources = sources
        self.thread_count = Compute(config.compute.threads).threads
        self.files: list[StagedFile] = []
        self.omitted_fields: list[OmittedFields] = []
        self.id_samples: list[pl.DataFrame] = []
        self._row_filter = RowFilter.from_config(config)
        self._pending: deque[tuple[StagedFile, Future[ValidatedChunk]]] = deque()
        self._read_sources(ledger or Ledger(), source_names)

    @property
    def new_files(self) -> list[StagedFile]:
        """The files that had new content, and were read without an error."""
        return [file for file in self.files if file.is_new and not file.error]

    @override
    def read_events(self, day: date | None) -> pl.DataFrame:
        events = super().read_events(day)
        failed_indices = [file.index for file in self.files if file.error and file.valid_count]
        if failed_indices:
            events = events.filter(~pl.col(_FILE_INDEX).is_in(failed_indices))
        return events.drop(_FILE_INDEX)

    def build_accounting(self, kept_count: int) -> Accounting:
        """Sum the row counts of the new files, given `kept_count` newly stored events."""
        new_files = self.new_files
        accounting = build_file_accounting(new_files, kept_count)
        return accounting.model_copy(update={"unchanged_files": len(self.sources) - len(new_files)})

    def raise_failures(self) -> None:
        """Raise an error if any file could not be read.

        Raises:
            DataError: With the first failure's message and hint, and the count of other failures.
        """
        errors = [file.error for file in self.files if file.error]
        if not errors:
            return
        message = errors[0].message
        if len(errors) > 1:
            message += f" {len(errors) - 1} more files could not be read either."
        raise DataError(message, hint=errors[0].hint)

    def _read_sources(self, ledger: Ledger, source_names: list[str] | None) -> None:
        sources = [
            source
            for source in self.sources
            if not ledger.is_source_unchanged(source.name, source.etag)
        ]
        if source_names is not None:
            requested_names = set(source_names)
            sources = [source for source in sources if source.name in requested_names]
        # A recorded file that no longer exists may have been renamed to any new one.
        missing_names = ledger.files.keys() - {source.name for source in self.sources}
        column_names = get_columns_to_read(self.config.logs, self._row_filter)
        date_orders = DateOrderResolver(self.config.logs, self.sources)
        digests: set[str] = set()
        with ThreadPoolExecutor(self.thread_count) as pool:
            for source in sources:
                watermark = ledger.get_watermark(source.name)
                file = StagedFile(source, len(self.files), watermark=watermark)
                self.files.append(file)
                with (
                    file.capture_error(),
                    source.restrict(column_names, watermark).open_local_copy() as path,
                    translate_read_errors(source.name),
                ):
                    file.size_bytes = path.stat().st_size
                    file.suffix_digest = _digest_suffix(path, file.size_bytes)
                    file.digest = _digest_file(source, path)
                    file.is_new = not ledger.has_content(file.digest) and file.digest not in digests
                    digests.add(file.digest)
                    if not file.is_new:
                        continue
                    earlier_names = {source.name, *missing_names}
                    file.continued_rows = _find_continued_rows(ledger, earlier_names, path)
                    validator = ChunkValidator(
                        source, path, self.config, self._row_filter, date_orders
                    )
                    self._submit_chunks(file, validator, pool, len(sources))
                    if str(path) != source.name:  # The local copy is about to be deleted.
                        self._collect_chunks(max_pending=0)
                    if isinstance(source, QuerySource) and source.cursor:
                        self._advance_watermark(file, path)
            self._collect_chunks(max_pending=0)
        self._partition_buffer()

    def _submit_chunks(
        self, file: StagedFile, validator: ChunkValidator, pool: ThreadPoolExecutor, file_count: int
    ) -> None:
        for pending_chunk in validator.read_chunks(file.add_skipped_lines):
            self._pending.append((file, pool.submit(validator.validate, pending_chunk)))
            self._collect_chunks(max_pending=self.thread_count + 1)
            progress.set_detail(
                f"file {len(self.files):,} of {file_count:,}, row {file.row_count:,}"
            )
            if file.error:
                break

    def _advance_watermark(self, file: StagedFile, result_path: Path) -> None:
        """Advance `file.watermark`, unless the bad-row fraction exceeds `logs.max_bad_share`.

        The bad rows are then read again after they are corrected.
        """
        watermark = watermarks.compute_watermark(file.source.name, result_path, self.config)
        row_count = file.quarantined_count + file.valid_count
        if file.quarantined_count <= self.config.logs.max_bad_share * row_count:
            file.watermark = watermark

    def _collect_chunks(self, max_pending: int) -> None:
        """Collect validated chunks in submission order until at most `max_pending` are pending."""
        while len(self._pending) > max_pending:
            file, future = self._pending.popleft()
            with file.capture_error():
                self._add_chunk(file, future.result())

    def _add_chunk(self, file: StagedFile, chunk: ValidatedChunk) -> None:
        if chunk.quarantined.height:
            row_in_file = pl.col(columns.ROW) + file.row_count
            file.quarantined_blocks.append(chunk.quarantined.with_columns(row_in_file))
        file.row_count += chunk.length
        unerased_events = self.exclusions.drop_erased(chunk.events)
        events = self.exclusions.drop_expired_events(unerased_events)
        file.erased_count += chunk.events.height - unerased_events.height
        file.expired_count += unerased_events.height - events.height
        file.valid_count += events.height
        file.anonymous_count += chunk.anonymous_count
        file.filtered_count += chunk.filtered_count
        file.skipped_count += chunk.skipped_count
        self.omitted_fields.append(chunk.omitted_fields)
        sample_step = events.height // _ID_SAMPLE_ROWS_PER_CHUNK + 1
        self.id_samples.append(events.select(columns.USER, columns.ITEM).gather_every(sample_step))
        if file.quarantined_count > max(MAX_REJECTED_ROWS, file.row_count / 2):
            first_reason = file.quarantined_blocks[0][columns.REASON][0]
            raise create_excess_bad_rows_error(file.source.name, first_reason)
        last_event = chunk.events.tail(1)
        if chunk.ends_in_event and last_event.equals(events.tail(1)):
            file.last_row = _fingerprint_last_row(file, last_event)
        else:
            file.last_row = None
        self.add(events.with_columns(pl.lit(file.index, pl.Int32).alias(_FILE_INDEX)))


def build_file_accounting(files: list[StagedFile], kept_count: int) -> Accounting:
    """Sum the counts of `files`. Valid events beyond `kept_count` count as duplicates."""
    return Accounting(
        files=len(files),
        kept=kept_count,
        duplicate=sum(file.valid_count for file in files) - kept_count,
        anonymous=sum(file.anonymous_count for file in files),
        filtered=sum(file.filtered_count for file in files),
        quarantined=sum(file.quarantined_count for file in files),
        erased=sum(file.erased_count for file in files),
        expired=sum(file.expired_count for file in files),
        skipped=sum(file.skipped_count for file in files),
    )


def select_last_row(events: pl.DataFrame, last_row: LastRow) -> pl.DataFrame:
    """Select the `events` that match the fingerprint `last_row`."""
    candidates = events.filter(
        pl.col(columns.TIME).eq_missing(last_row.time), pl.col(columns.ITEM) == last_row.item
    )
    is_match = [_digest_value(row) == last_row.row for row in candidates.rows()]
    return candidates.filter(pl.Series(is_match, dtype=pl.Boolean))


def _fingerprint_last_row(file: StagedFile, event: pl.DataFrame) -> LastRow:
    time, item = event.select(columns.TIME, columns.ITEM).row(0)
    return LastRow(
        size=file.size_bytes,
        ending=file.suffix_digest,
        time=time,
        item=item,
        row=_digest_value(event.row(0)),
    )


def _find_continued_rows(ledger: Ledger, names: set[str], path: Path) -> list[LastRow]:
    """Return the last row of each ledger file in `names` that is a prefix of `path`."""
    last_rows = filter(None, (ledger.files[name].tail for name in names & ledger.files.keys()))
    return [row for row in last_rows if _digest_suffix(path, row.size) == row.ending]


def _digest_file(source: Source, path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    # Equal files in two Hive partitions hold different events.
    digest.update(repr(source.get_partition_values()).encode())
    return digest.hexdigest()


def _digest_suffix(path: Path, end_offset: int) -> str:
    """Hash the _SUFFIX_BYTES bytes that precede `end_offset` in `path`."""
    with path.open("rb") as file:
        start_offset = file.seek(max(end_offset - _SUFFIX_BYTES, 0))
        return _digest_value(file.read(end_offset - start_offset))


def _digest_value(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:_SHORT_DIGEST_LENGTH]
