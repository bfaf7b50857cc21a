"""Conversion of Python objects, such as UUIDs, to their text representation in a data file."""

import math
from collections.abc import Iterable
from datetime import timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import polars as pl

# Matched by name, because pandas is never imported.
_MISSING_VALUE_TYPES = ("NoneType", "NAType", "NaTType")
_COLLECTION_TYPES = (list, tuple, set, frozenset, np.ndarray)
_MAX_EXACT_FLOAT = 2.0**53


def format_objects(objects: Iterable[Any]) -> pl.Series:
    """Convert each of `objects` to text independently, so that a column may mix types.

    A missing value becomes null, 7.0 becomes "7", a duration becomes its seconds, and any other
    scalar becomes its `str`. If any object is a collection, the result contains lists of text.
    """
    objects = list(objects)
    if any(issubclass(object_type, _COLLECTION_TYPES) for object_type in set(map(type, objects))):
        return pl.Series(list(map(_format_collection, objects)), dtype=pl.List(pl.String))
    return pl.Series(list(map(_format_scalar, objects)), dtype=pl.String)


def _format_collection(value: Any) -> list[str]:
    if not isinstance(value, _COLLECTION_TYPES):
        text = _format_scalar(value)
        return [] if text is None else [text]
    texts = [text for element in value for text in _format_collection(element)]
    return sorted(texts) if isinstance(value, set | frozenset) else texts


def _format_scalar(value: Any) -> str | None:
    if type(value) is str:
        return value
    if type(value).__name__ in _MISSING_VALUE_TYPES:
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, timedelta | np.timedelta64):
        return _format_number(value / np.timedelta64(1, "s"))
    if isinstance(value, float | np.floating | Decimal):
        return _format_number(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)


def _format_number(number: Any) -> str | None:
    if math.isnan(number):
        return None
    if not isinstance(number, Decimal) and abs(number) >= _MAX_EXACT_FLOAT:
        # The float may have lost digits. Validation rejects an id that has an exponent.
        return f"{number:.16e}"
    if math.isfinite(number) and number == int(number):
        return str(int(number))
    return str(number)
