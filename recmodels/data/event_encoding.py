"""Conversion of frames of stored events to sorted numeric columns, with a low peak memory."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import polars as pl

from nightrec.recmodels.data.orders import PENDING_REVERSAL
from nightrec.recmodels.data.sessions import NO_SESSION
from nightrec.recmodels.data.user_batch import SEEN, SHOWN
from nightrec.recmodels.data.vocabulary import build_vocabulary, lookup_indices
from nightrec.recmodels.kernels import kernel, split_into_slices
from nightrec.schemas import columns
from nightrec.schemas.config import EventsConfig

BLOCK_SIZE = 1 << 18  # Events processed at once. It bounds the size of temporary arrays.
STRENGTH_COLUMN = "strength"
FLAGS_COLUMN = "flags"
_NORMALIZED_EVENT_TYPE = (
    pl.col(columns.EVENT).cast(pl.String).str.strip_chars().str.to_lowercase().fill_null("")
)


class EncodedIds(NamedTuple):
    """A dictionary-encoded column.

    Attributes:
        ids: The sorted distinct values.
        codes: For each row, the index of its value in `ids`.
    """

    ids: pl.Series
    codes: np.ndarray


def compact_events(events: pl.DataFrame, config: EventsConfig) -> pl.DataFrame:
    """Reduce stored events to the compact columns that `EventLog.from_daily_frames` takes.

    Returns:
        The events sorted by time, with ties broken by every other column except the user and the
        item, so that the order within a user-item pair does not depend on the order of the input.
        Times are in microseconds, quantities are negated and order ids are hashed.
    """
    names = events.columns
    selection = [pl.col(columns.TIME).dt.epoch("us")]
    if columns.QUANTITY in names or (config.reversals and columns.EVENT in names):
        # It is the second sort key, so at equal times purchases precede returns and reversals.
        selection.append(_negate_quantity(names, config))
    selection.extend(_derive_strength_and_flags(names, config))
    if columns.ORDER in names:
        selection.append(_hash_order_ids())
    if columns.SESSION in names:
        selection.append(pl.col(columns.SESSION).fill_null(NO_SESSION).cast(pl.UInt32))
    if columns.VALUE in names:
        selection.append(pl.col(columns.VALUE).fill_null(0).cast(pl.Float32))
    if columns.RATING in names:
        selection.append(pl.col(columns.RATING).cast(pl.Float32))
    context_names = [name for name in names if name.startswith(columns.CONTEXT_PREFIX)]
    selection.append(pl.col(context_names).cast(pl.String).cast(pl.Categorical))
    if columns.EVENT in names:
        # It is the last sort key, so it only orders events that are otherwise equal.
        selection.append(pl.col(columns.EVENT).cast(pl.String).fill_null("").cast(pl.Categorical))
    ids = pl.col(columns.USER, columns.ITEM).cast(pl.String).cast(pl.Categorical)
    compact = events.select(*selection, ids)
    return compact.sort(compact.columns[:-2])


def pop_column(frames: list[pl.DataFrame], name: str) -> pl.Series:
    """Remove the column `name` from all `frames` in place, and return the concatenation.

    The frames retain no reference to the data, so the caller can free the memory.
    """
    return pl.concat([frame.drop_in_place(name) for frame in frames], rechunk=False)


def encode_ids(ids: pl.Series) -> EncodedIds:
    """Dictionary-encode the categorical `ids` as a sorted vocabulary and int32 codes."""
    distinct_ids = ids.unique()
    vocabulary = build_vocabulary(distinct_ids)
    physical_codes = distinct_ids.to_physical()
    code_table = np.zeros(int(physical_codes.max()) + 1, np.int32)  # type: ignore[arg-type]
    code_table[physical_codes.to_numpy()] = lookup_indices(vocabulary, distinct_ids)
    return EncodedIds(vocabulary, gather_in_blocks(code_table, ids.to_physical().to_numpy()))


def encode_event_types(raw_types: pl.Series) -> EncodedIds:
    """Dictionary-encode `raw_types`, ignoring case and surrounding whitespace."""
    raw = encode_ids(raw_types)
    normalized = raw.ids.to_frame(columns.EVENT).select(_NORMALIZED_EVENT_TYPE).to_series()
    names = build_vocabulary(normalized.unique())
    code_by_raw_code = lookup_indices(names, normalized).astype(np.min_scalar_type(len(names)))
    return EncodedIds(names, gather_in_blocks(code_by_raw_code, raw.codes))


def argsort_by_user_and_item(users: EncodedIds, items: EncodedIds) -> np.ndarray:
    """Return the int32 permutation that stably sorts events by user, then by item."""
    permutation = np.arange(len(users.codes), dtype=np.int32)
    for sort_key in (items, users):
        permutation = _apply_counting_sort(
            gather_in_blocks(sort_key.codes, permutation), len(sort_key.ids), permutation
        )
    return permutation


def gather_in_blocks(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `values[indices]` without the 64-bit copy of all `indices` that NumPy would make."""
    result = np.empty(len(indices), values.dtype)
    for block in split_into_slices(len(indices), BLOCK_SIZE):
        result[block] = values.take(indices[block])
    return result


@kernel
def _apply_counting_sort(keys: np.ndarray, key_count: int, values: np.ndarray) -> np.ndarray:
    """Sort `values` stably by `keys`, which lie in `range(key_count)`, with a counting sort."""
    offsets = np.zeros(key_count + 1, np.int64)
    sorted_values = np.empty_like(values)
    for key in keys:
        offsets[key + 1] += 1
    for key in range(key_count):
        offsets[key + 1] += offsets[key]
    for index, key in enumerate(keys):
        sorted_values[offsets[key]] = values[index]
        offsets[key] += 1
    return sorted_values


def _hash_order_ids() -> pl.Expr:
    """Hash order ids to non-zero 32-bit integers, and a null to `orders.NO_ORDER`.

    Collisions across users are harmless, since a hash only distinguishes the orders of one user.
    """
    order_id = pl.col(columns.ORDER)
    return _set_zero_where((order_id.hash() % (2**32 - 1) + 1).cast(pl.UInt32), order_id.is_null())


def _negate_quantity(names: list[str], config: EventsConfig) -> pl.Expr:
    """Return the negated quantity: positive for a return or reversal, negative for a purchase.

    If event types have weights, only the types with the highest weight are purchases. A positive
    quantity on another type, such as a cart event, becomes zero. The quantity of a reversal may
    have either sign. A reversal without a quantity gets infinity, and so ends any holding.
    """
    negated = -pl.col(columns.QUANTITY).fill_null(0) if columns.QUANTITY in names else pl.lit(0.0)
    reversed_quantity = pl.when(negated == 0).then(np.inf).otherwise(negated.abs())
    if config.weights and columns.EVENT in names:
        max_weight = max(config.weights.values())
        purchase_types = [name for name, weight in config.weights.items() if weight == max_weight]
        is_return_or_purchase = (negated > 0) | _match_event_types(purchase_types)
        negated = _set_zero_where(negated, ~is_return_or_purchase)
    if config.reversals and columns.EVENT in names:
        is_reversal = _match_event_types(config.reversals)
        negated = pl.when(is_reversal).then(reversed_quantity).otherwise(negated)
    return negated.cast(pl.Float32).alias(columns.QUANTITY)


def _derive_strength_and_flags(names: list[str], config: EventsConfig) -> tuple[pl.Expr, pl.Expr]:
    """Return expressions for the strength and flags columns, for a log with columns `names`."""
    strength = pl.lit(1.0)
    is_seen = pl.lit(True)
    is_shown = pl.lit(False)
    if columns.EVENT in names:
        is_shown = _match_event_types(config.impressions)
        if config.weights:
            weights = {name.lower(): weight for name, weight in config.weights.items()}
            strength = _NORMALIZED_EVENT_TYPE.replace_strict(
                weights, default=0.0, return_dtype=pl.Float64
            )
        strength = _set_zero_where(strength, is_shown)
        is_seen = strength > 0 if config.seen is None else _match_event_types(config.seen)
    elif columns.QUANTITY in names:
        is_seen = pl.col(columns.QUANTITY).ne_missing(0)
        strength = _set_zero_where(strength, ~is_seen)
    if columns.WEIGHT in names:
        strength = strength * pl.col(columns.WEIGHT).fill_null(1)
    if columns.SHOWN in names:
        is_impression = pl.col(columns.SHOWN)
        strength = _set_zero_where(strength, is_impression)
        is_seen = is_seen & ~is_impression
        is_shown = is_shown | is_impression
    flags = is_seen.cast(pl.UInt8) * SEEN + is_shown.cast(pl.UInt8) * SHOWN
    if config.reversals and columns.EVENT in names:
        flags = (
            pl.when(_match_event_types(config.reversals)).then(PENDING_REVERSAL).otherwise(flags)
        )
    return (
        strength.cast(pl.Float32).alias(STRENGTH_COLUMN),
        flags.cast(pl.UInt8).alias(FLAGS_COLUMN),
    )


def _match_event_types(type_names: Iterable[str]) -> pl.Expr:
    return _NORMALIZED_EVENT_TYPE.is_in([name.lower() for name in type_names])


def _set_zero_where(value: pl.Expr, condition: pl.Expr) -> pl.Expr:
    """Return `value` with zero where `condition` is true, preserving the name and dtype."""
    return value * ~condition
