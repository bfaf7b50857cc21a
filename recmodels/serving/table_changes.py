"""Reading a published table by key, and counting its differences from a new version."""

from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from nightrec.recmodels.serving.migrations import upgrade_table
from nightrec.schemas import columns
from nightrec.schemas.refilter import TableChanges

_OFFSET = "(offset)"
_ROW_COUNT = "(row count)"


class PublishedTable:
    """A Parquet file of lists, whose first column is the key. Only requested rows are decoded."""

    def __init__(self, path: Path) -> None:
        self._rows = pl.scan_parquet(path, glob=False)

    def read_lists(self, keys: pl.Series) -> pl.DataFrame:
        """Return the rows of `keys` in the current format. The keys should be close together."""
        is_requested = pl.first().is_in(keys.implode())
        ranges = self._row_ranges.filter(is_requested)
        if ranges.is_empty():
            return upgrade_table(self._rows.clear().collect())
        start = ranges[_OFFSET][0]
        row_count = ranges[_OFFSET][-1] + ranges[_ROW_COUNT][-1] - start
        rows = self._rows.slice(start, row_count)
        if ranges[_ROW_COUNT].sum() < row_count:
            rows = rows.filter(is_requested)
        return upgrade_table(rows.collect().rechunk())

    def count_removed_lists(self, retained_keys: pl.Series) -> TableChanges:
        """Count the lists, and their rows, whose key is not among `retained_keys`."""
        ranges = self._row_ranges.filter(~pl.first().is_in(retained_keys.implode()))
        return TableChanges(removed_rows=ranges[_ROW_COUNT].sum(), changed_lists=ranges.height)

    @cached_property
    def _row_ranges(self) -> pl.DataFrame:
        """Each list's key, the offset of its first row and its row count."""
        runs = self._rows.select(pl.first().rle()).collect(engine="streaming").to_series()
        row_counts = runs.struct["len"].cast(pl.Int64)
        offsets = row_counts.cum_sum() - row_counts
        return pl.DataFrame({"key": runs.struct["value"], _OFFSET: offsets, _ROW_COUNT: row_counts})


def count_file_changes(previous_path: Path, path: Path) -> TableChanges:
    """Compare two versions of a Parquet file. A file that does not exist has no rows."""
    if not previous_path.exists():
        rows = pl.read_parquet(path, glob=False)
        return count_changes(rows.clear(), rows)
    previous = pl.read_parquet(previous_path, glob=False)
    if columns.RANK in previous:
        previous = upgrade_table(previous)
    rows = pl.read_parquet(path, glob=False) if path.exists() else previous.clear()
    if previous.columns != rows.columns:  # The rules read other attributes, so the segments differ.
        return count_changes(previous, previous.clear()) + count_changes(rows.clear(), rows)
    return count_changes(previous, rows)


def count_changes(previous: pl.DataFrame, rows: pl.DataFrame) -> TableChanges:
    """Compare two tables of lists. In a table without ranks, each row counts as a list."""
    id_names = key_names = rows.columns
    if columns.RANK in rows:
        id_names = rows.columns[: rows.get_column_index(columns.RANK)]
        key_names = id_names[:-1]  # The fallback is one list, without a key.
    previous_hashes, previous_lengths = _hash_lists(previous)
    hashes, lengths = _hash_lists(rows)
    # Only the lists that differ are compared row by row.
    previous = previous[id_names].filter(~np.isin(previous_hashes, hashes).repeat(previous_lengths))
    rows = rows[id_names].filter(~np.isin(hashes, previous_hashes).repeat(lengths))
    changed_rows = pl.concat([previous, rows])
    list_count = changed_rows[key_names].n_unique() if key_names else min(changed_rows.height, 1)
    common_count = int(rows.hash_rows().is_in(previous.hash_rows().implode()).sum())
    return TableChanges(
        added_rows=rows.height - common_count,
        removed_rows=previous.height - common_count,
        changed_lists=list_count,
    )


def _hash_lists(rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return each list's hash of all columns but the score, and each list's length."""
    starts = np.arange(rows.height)
    if columns.RANK in rows:
        starts = np.flatnonzero(rows[columns.RANK].to_numpy() == 1)
    row_hashes = rows.drop(columns.SCORE, strict=False).hash_rows().to_numpy()
    return np.add.reduceat(row_hashes, starts), np.diff(starts, append=rows.height)
