"""The tables of a release, in the form that every export target reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl
from pyarrow import parquet

from nightrec.recmodels.serving import migrations
from nightrec.schemas import Manifest, columns, layout

RELEASE_ID_COLUMN = "release_id"  # Added to every exported row.
RECOMMENDATIONS = "recommendations"
FALLBACK = "fallback"
SIMILAR_ITEMS = "similar_items"
SEGMENTS = "segments"
USERS_WITHOUT_LIST = "users_without_list"
MAIN_TABLE_NAMES = (RECOMMENDATIONS, FALLBACK, SIMILAR_ITEMS)  # Every release has these tables.

_SHELF_PREFIX = "shelf_"
_SEGMENT_PREFIX = "segment_"
_LIST_NAME_PATTERN = f"(?:{'|'.join(MAIN_TABLE_NAMES)}|{_SHELF_PREFIX}[a-z0-9_-]+)"
TABLE_NAME_PATTERN = (
    f"(?:(?:{_SEGMENT_PREFIX})?{_LIST_NAME_PATTERN}|{SEGMENTS}|{USERS_WITHOUT_LIST})"
)
_BATCH_ROW_COUNT = 200_000  # It bounds the memory that an export uses.


class ExportTable(NamedTuple):
    """One Parquet table of a release.

    The columns follow the current release format, so that a rollback to a release of an
    earlier format does not change the exported columns.

    Attributes:
        name: The table's name in the export target.
        file: The path of the local Parquet file.
    """

    name: str
    file: Path

    @property
    def key_columns(self) -> list[str]:
        """The columns by which a site looks up rows. The fallback is one list, and has none."""
        names = self.schema.names()
        if self.name == SEGMENTS:
            return [name for name in names if name != columns.SEGMENT]
        key_count = 0 if self.name.removeprefix(_SEGMENT_PREFIX) == FALLBACK else 1
        if self.name.startswith(_SEGMENT_PREFIX):
            key_count += 1
        return names[:key_count]

    @property
    def schema(self) -> pl.Schema:
        """The schema of the batches."""
        no_rows = pl.DataFrame(parquet.read_schema(self.file).empty_table())
        return self._upgrade_rows(no_rows).schema

    def iterate_batches(self) -> Iterator[pl.DataFrame]:
        """Yield the rows in file order. A list can span two batches."""
        with parquet.ParquetFile(self.file) as file:
            for batch in file.iter_batches(_BATCH_ROW_COUNT):
                yield self._upgrade_rows(pl.DataFrame(batch))

    def _upgrade_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        return migrations.upgrade_table(rows) if columns.RANK in rows else rows


def get_table_files(manifest: Manifest) -> dict[str, str]:
    """Map the name of each table of the release to the table's path within the release."""
    list_files = {
        RECOMMENDATIONS: layout.RECOMMENDATIONS,
        FALLBACK: layout.FALLBACK,
        SIMILAR_ITEMS: layout.SIMILAR_ITEMS,
    }
    list_files |= {_SHELF_PREFIX + name: layout.get_shelf_path(name) for name in manifest.shelves}
    optional_files = {SEGMENTS: layout.SEGMENTS, USERS_WITHOUT_LIST: layout.USERS_WITHOUT_LIST}
    for name, path in list_files.items():
        optional_files[_SEGMENT_PREFIX + name] = layout.get_segment_path(path)
    return list_files | {
        name: path for name, path in optional_files.items() if path in manifest.checksums
    }


def list_tables(directory: Path, manifest: Manifest) -> list[ExportTable]:
    """Return the tables of the release in `directory`."""
    return [ExportTable(name, directory / path) for name, path in get_table_files(manifest).items()]
