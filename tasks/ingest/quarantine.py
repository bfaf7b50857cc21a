"""The quarantine: the file, number, reason and time of each bad row.

A row's text may be personal data, so the text is not stored.
"""

import polars as pl

from nightrec.schemas import Accounting, DataError, columns, layout
from nightrec.schemas.hints import ConfigKey
from nightrec.tasks.ingest.staging import StagedFile
from nightrec.tasks.store import Store
from nightrec.tasks.store.parquet import read_parquet, to_parquet

_EXAMPLE_ROW_COUNT = 3


def build_quarantine_table(file: StagedFile) -> pl.DataFrame:
    """Build the table of the bad rows of `file`, which must have at least one bad row."""
    file_name = pl.lit(file.source.name).alias(columns.FILE)
    return pl.concat(file.quarantined_blocks).select(file_name, pl.all())


def format_examples(bad_rows: pl.DataFrame) -> str:
    """Format `bad_rows`, a quarantine table, as `FILE row N: REASON`, joined by semicolons."""
    rows = bad_rows.select(columns.FILE, columns.ROW, columns.REASON).iter_rows()
    return "; ".join(f"{name} row {row_number}: {reason}" for name, row_number, reason in rows)


def save_quarantine(store: Store, files: list[StagedFile]) -> None:
    """Write a quarantine table for each of `files` that has bad rows, keyed by file digest."""
    for file in files:
        if file.quarantined_count:
            table = build_quarantine_table(file)
            store.write(layout.get_quarantine_key(file.digest), to_parquet(table))


def describe_excess_bad_rows(
    store: Store, bad_rows: pl.DataFrame, bad_count: int, valid_count: int, max_share: float
) -> str | None:
    """Return an error message and hint if the fraction of bad rows exceeds `max_share`.

    Args:
        store: The store whose quarantine the message names.
        bad_rows: A quarantine table to take examples from.
        bad_count: The number of quarantined rows.
        valid_count: The number of valid rows.
        max_share: The value of `logs.max_bad_share`.
    """
    error = _check_bad_row_fraction(store, bad_rows, bad_count, valid_count, max_share)
    return str(error) if error else None


def require_bad_fraction_within_limit(
    store: Store, accounting: Accounting, max_share: float
) -> None:
    """Check the bad-row fraction in `accounting`, after the quarantine tables are saved.

    Raises:
        DataError: If the fraction of quarantined rows exceeds `max_share`.
    """
    if not accounting.quarantined:
        return
    newest_entry = max(store.list_entries(layout.QUARANTINE), key=lambda entry: entry.modified)
    bad_rows = read_parquet(store, newest_entry.key)
    valid_count = accounting.kept + accounting.duplicate
    if error := _check_bad_row_fraction(
        store, bad_rows, accounting.quarantined, valid_count, max_share
    ):
        raise error


def _check_bad_row_fraction(
    store: Store, bad_rows: pl.DataFrame, bad_count: int, valid_count: int, max_share: float
) -> DataError | None:
    row_count = bad_count + valid_count
    share = bad_count / max(row_count, 1)
    if share <= max_share:
        return None
    examples = format_examples(bad_rows.head(_EXAMPLE_ROW_COUNT))
    return DataError(
        f"{bad_count:,} of {row_count:,} rows ({share:.1%}) are quarantined, and "
        f"logs.max_bad_share allows {max_share:.1%}. For example, {examples}. All are listed in "
        f"{store.get_location(layout.QUARANTINE)}.",
        hint=t"Correct or remove those files, set {ConfigKey('logs.time_format')} if the times "
        t"are misread, or raise the limit.",
    )
