"""Set operations on event rows, and the corrections that `ingest --replace` stores.

A correction is a table of events with the Boolean column `REMOVED`, which is true for the events
that the correction removed from a day, and false for the events that it added.
"""

import numpy as np
import polars as pl

from nightrec.schemas import columns

# Every column mapping stores these columns, so they identify an event across a rebuild.
KEY_COLUMNS = [columns.USER, columns.ITEM, columns.TIME]
# Rows with an event id that are equal in these columns are duplicates.
IDENTITY_COLUMNS = [columns.EVENT_ID, columns.USER, columns.ITEM]
REMOVED = "removed"


def deduplicate_events(events: pl.DataFrame) -> pl.DataFrame:
    """Drop exact duplicates, and all but the earliest row of each event id, user and item.

    The retained rows do not depend on the order of `events`.
    """
    if columns.EVENT_ID in events.columns:
        events = events.sort(columns.TIME, pl.exclude(columns.TIME))
        is_first = pl.struct(IDENTITY_COLUMNS).is_first_distinct()
        events = events.filter(pl.col(columns.EVENT_ID).is_null() | is_first)
    # Only rows with equal hashes can be equal, and hashing is much cheaper than comparing.
    hashes = events.hash_rows()
    sorted_hashes = np.sort(hashes.to_numpy())
    repeated_hashes = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    if not len(repeated_hashes):
        return events
    candidates = events.with_row_index().filter(hashes.is_in(pl.Series(repeated_hashes).implode()))
    duplicate_indices = candidates.filter(~pl.struct(events.columns).is_first_distinct())["index"]
    is_retained = pl.repeat(True, events.height, eager=True).scatter(duplicate_indices, False)
    return events.filter(is_retained)


def union_events(*frames: pl.DataFrame | None) -> pl.DataFrame:
    """Concatenate and deduplicate `frames`, of which at least one must not be None."""
    return deduplicate_events(pl.concat(frame for frame in frames if frame is not None))


def subtract_events(
    events: pl.DataFrame, others: pl.DataFrame | None, on: list[str] | None = None
) -> pl.DataFrame:
    """Return the `events` that match no row of `others` in the columns `on`, by default all."""
    if others is None:
        return events
    return events.join(
        others, on or events.columns, "anti", nulls_equal=True, maintain_order="left"
    )


def apply_correction(events: pl.DataFrame, correction: pl.DataFrame | None) -> pl.DataFrame:
    """Return `events` without the rows that `correction` removed. Added rows are not appended."""
    if correction is None:
        return events
    removed, _ = split_correction(correction)
    return subtract_events(events, removed, KEY_COLUMNS)


def build_correction(old_events: pl.DataFrame, new_events: pl.DataFrame) -> pl.DataFrame:
    """Build the correction that replaces `old_events` by `new_events`."""
    removed = subtract_events(old_events, new_events).with_columns(**{REMOVED: True})
    added = new_events.with_columns(**{REMOVED: False})
    return pl.concat([removed, added])


def split_correction(correction: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split `correction` into its removed events and its added events."""
    is_removed = correction[REMOVED]
    events = correction.drop(REMOVED)
    return events.filter(is_removed), events.filter(~is_removed)
