"""Inference of the field order of numeric dates such as 03/04/26."""

import contextlib
from collections.abc import Collection
from datetime import date, timedelta
from typing import Literal, get_args

import polars as pl

DateOrder = Literal["dmy", "mdy", "ymd"]
DateParts = tuple[str, str, str]
NUMERIC_DATE = r"^[A-Za-z,\s]*([0-9]{1,2})[/-]([0-9]{1,2})[/-]([0-9]{4}|[0-9]{2})(?:\D|$)"
_TWO_DIGIT_YEAR_PIVOT = 70  # 70 is 1970, and 69 is 2069.
_FUTURE_TOLERANCE = timedelta(days=31)  # A date up to this far ahead does not count as future.


def extract_numeric_dates(text: pl.Series) -> set[DateParts]:
    """Return the distinct numeric dates at the start of the values of `text`, as 3-tuples."""
    return set(text.str.extract_groups(NUMERIC_DATE).struct.unnest().drop_nulls().unique().rows())


def infer_date_order(dates: Collection[DateParts]) -> DateOrder | None:
    """Return the unique field order that is consistent with `dates`, or None.

    The result also applies to later files. A date such as 11/11/2025 is consistent with both
    "dmy" and "mdy", and so does not discriminate between the two orders.
    """
    orders = _find_consistent_orders(dates)
    return orders[0] if len(orders) == 1 else None


def choose_parsing_order(dates: Collection[DateParts]) -> DateOrder | None:
    """Return an order for parsing `dates`, or None if the valid orders yield different dates.

    The result is valid for these dates only. To record an order, use `infer_date_order`.
    """
    orders = _find_consistent_orders(dates)
    for candidates in filter(None, map(_parse_date_in_each_order, dates)):
        if len({candidates[order] for order in orders}) != 1:
            return None
    return orders[0] if orders else None


def _find_consistent_orders(dates: Collection[DateParts]) -> list[DateOrder]:
    """Return the orders that are valid for all `dates`, ignoring dates with no valid order."""
    all_candidates = list(filter(None, map(_parse_date_in_each_order, dates)))
    orders = [
        order
        for order in get_args(DateOrder)
        if all(order in candidates for candidates in all_candidates)
    ]
    first_fields = {fields[0] for fields in dates}
    last_fields = {fields[2] for fields in dates}
    # Days change more often than years, so a first field that varies more is not the year.
    if len(first_fields) > len(last_fields) and len(orders) > 1:
        return [order for order in orders if order != "ymd"]
    return orders


def get_order_from_format(time_format: str) -> DateOrder | None:
    """Return the date order of the strftime `time_format`, or None without `%d` or `%m`."""
    day_index = time_format.find("%d")
    month_index = time_format.find("%m")
    year_index = time_format.replace("%Y", "%y").find("%y")
    if day_index < 0 or month_index < 0:
        return None
    if 0 <= year_index < month_index:
        return "ymd"
    return "dmy" if day_index < month_index else "mdy"


def _parse_date_in_each_order(fields: DateParts) -> dict[DateOrder, date]:
    """Return the date that `fields` denote under each valid field order.

    An order that puts a two-digit year in the future is returned only if all valid orders do.
    """
    candidates: dict[DateOrder, date] = {}
    for order in get_args(DateOrder):
        day, month, year = (fields[order.index(letter)] for letter in "dmy")
        if len(year) == 4:
            century = 0
        elif len(year) == 2:
            century = 1900 if int(year) >= _TWO_DIGIT_YEAR_PIVOT else 2000
        else:
            continue
        with contextlib.suppress(ValueError):
            candidates[order] = date(century + int(year), int(month), int(day))
    if len(fields[2]) != 2:
        return candidates
    max_date = date.today() + _FUTURE_TOLERANCE
    return {order: day for order, day in candidates.items() if day <= max_date} or candidates
