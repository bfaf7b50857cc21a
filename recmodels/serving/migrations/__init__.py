"""Read-time migration of releases from earlier formats to the current format.

| Format | Written by | Difference from the next format |
|---|---|---|
| 1 | 0.1.0 | The model is one file, lists have no reasons, the manifest has no `newest_event` |
| 2 | 0.2.0 | The fold has no statistics or event types, and fields and features are renamed |

Stored files are never upgraded in place. To change the format, increment `layout.RELEASE_VERSION`,
add a `ModelReader` subclass for the previous format, and return it from `open_model`.
"""

from datetime import datetime, timedelta
from pathlib import Path

# `nightrec status` reads only manifests, and starts faster without these imports.
lazy import polars as pl

from nightrec.schemas import columns, dates
from nightrec.schemas.checks import CheckKind
from nightrec.schemas.manifest import Manifest, SavedModelManifest
lazy from nightrec.recmodels.serving.migrations.format_1 import Format1Reader
lazy from nightrec.recmodels.serving.migrations.format_2 import Format2Reader
lazy from nightrec.recmodels.serving.model_reader import ModelReader


def open_model(directory: Path, manifest: Manifest | SavedModelManifest) -> ModelReader:
    """Return the reader for the verified `directory`, selected by `manifest.format_version`."""
    if manifest.format_version == 1:
        return Format1Reader(directory, manifest)
    if manifest.format_version == 2:
        return Format2Reader(directory, manifest)
    return ModelReader(directory, manifest)


def upgrade_table(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert `rows` of a list, shelf or similar-items table to the current format's columns.

    The lists of format 1 get a null `reason`. Similar items have no reason in any format.
    """
    if columns.REASON in rows or columns.SIMILAR_ITEM in rows:
        return rows
    return rows.with_columns(pl.lit(None, pl.String).alias(columns.REASON))


def get_newest_event_time(manifest: Manifest, timezone: str) -> datetime | None:
    """Return the time of the release's newest event, or None if absent from `manifest`.

    Format 1 records the time only in the freshness check, relative to the cutoff in `timezone`.
    """
    if manifest.inputs.newest_event:
        return manifest.inputs.newest_event
    for check in manifest.data_checks:
        if check.kind == CheckKind.FRESHNESS:
            cutoff = dates.get_day_start(manifest.as_of, timezone)
            return cutoff - timedelta(days=check.numbers["silence_days"])
    return None
