"""Vocabularies: sorted series of distinct text ids, in which an id's position is its index."""

import re
from bisect import bisect_left
from typing import Any, cast

import numpy as np
import polars as pl

from nightrec.recmodels.data.python_objects import format_objects
from nightrec.schemas.parsing import values

UNKNOWN = -1
"""The index of an id that is not in a vocabulary."""

_MAX_ID_FORMAT_LENGTH = 40  # Characters of an id that `describe_id_format` shows.


def build_vocabulary(*id_columns: pl.Series) -> pl.Series:
    """Return the sorted distinct values of all `id_columns` as text, without nulls."""
    distinct_ids = pl.concat([column.unique().cast(pl.String) for column in id_columns])
    return distinct_ids.drop_nulls().unique().sort()


def lookup_indices(vocabulary: pl.Series, ids: Any) -> np.ndarray:
    """Return the index of each of `ids` in `vocabulary`, or `UNKNOWN`, as int32.

    Args:
        vocabulary: Sorted distinct text, such as `fold.catalogue.ids`.
        ids: A series, array or iterable of ids, as `to_id_series` accepts.
    """
    ids = to_id_series(ids)
    if vocabulary.is_empty():
        return np.full(len(ids), UNKNOWN, np.int32)
    last_index = len(vocabulary) - 1
    if len(ids) == 1 and (single_id := ids[0]) is not None:
        # For a single request, bisection is far faster than a polars query.
        index = min(bisect_left(cast(Any, vocabulary), single_id), last_index)
        return np.array([index if vocabulary[index] == single_id else UNKNOWN], np.int32)
    indices = np.minimum(vocabulary.search_sorted(ids).to_numpy(), last_index)
    is_known = vocabulary.gather(indices).eq_missing(ids).to_numpy()
    return np.where(is_known, indices.astype(np.int32), np.int32(UNKNOWN))


def to_id_series(ids: Any) -> pl.Series:
    """Convert a series, array or iterable of ids to text, so that the float 7.0 is the id "7".

    A typed column is converted by `values.to_text`, as in ingest, and Python objects by
    `format_objects`. Unlike `ids.normalize_ids`, this function does not modify text.
    """
    if isinstance(ids, np.ndarray) and ids.dtype != object:
        ids = pl.Series(ids)
    if not isinstance(ids, pl.Series) or ids.dtype == pl.Object:
        ids = format_objects(ids)
    return ids if ids.dtype == pl.String else values.to_text(ids)


def describe_id_format(example_id: str) -> str:
    """Return the quoted, masked pattern of `example_id`: `'Aa-99.0'` for `Ab-12.0`."""
    suffix = ".0" if example_id.endswith(".0") else ""
    pattern = example_id.removesuffix(suffix)[:_MAX_ID_FORMAT_LENGTH]
    pattern = re.sub(r"[^\W\d]", lambda match: "A" if match[0].isupper() else "a", pattern)
    return repr(re.sub(r"\d", "9", pattern) + suffix)


def gather_with_fill(array: np.ndarray, indices: np.ndarray, fill_value: float) -> np.ndarray:
    """Return `array[indices]`, with `fill_value` in the rows whose index is `UNKNOWN`."""
    result = array[indices]
    result[indices == UNKNOWN] = fill_value
    return result
