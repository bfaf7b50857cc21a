"""Inference of `[logs]` and `[events]` settings from a log's values."""

import polars as pl

from nightrec.recmodels.data.ratings import infer_like_rating
from nightrec.schemas.parsing import date_order, ids, values
from nightrec.tasks.config_inference.file_sample import TableSample
from nightrec.tasks.config_inference.role_assignment import ID_ROLES

_GUEST_IDS = ("-1", "guest", "anonymous", "anon", "unknown")
_ZERO_IDS = ("0", "0.0")
# The most frequent id is treated as a guest placeholder if it exceeds these thresholds.
_MIN_USER_COUNT = 20
_MIN_DOMINANCE_RATIO = 20
_MIN_DOMINANT_FRACTION = 0.1
_MIN_ZERO_DOMINANCE_RATIO = 2
_TIME_OF_DAY_FORMATS = ("", " %I:%M %p", " %I:%M:%S %p", " %H:%M", " %H:%M:%S")
_TIME_FORMAT_SAMPLE_SIZE = 200


def collect_values(samples: list[TableSample], role: str) -> pl.Series:
    """Concatenate the `role` column of `samples`. Results for different roles are row-aligned."""
    return pl.concat(sample.get_values(role) for sample in samples)


def find_guest_ids(samples: list[TableSample]) -> list[str]:
    """Return the user ids in `samples` that are placeholders for anonymous users."""
    counts = collect_values(samples, "user").drop_nulls().value_counts(sort=True)
    guest_ids = {user_id for user_id in counts["user"] if user_id.lower() in _GUEST_IDS}
    if counts.height > 1:
        top_id, top_count = counts.row(0)
        dominance_ratio = top_count / counts["count"][1]
        is_dominant = (
            counts.height > _MIN_USER_COUNT
            and dominance_ratio > _MIN_DOMINANCE_RATIO
            and top_count > _MIN_DOMINANT_FRACTION * int(counts["count"].sum())
        )
        if is_dominant or (top_id in _ZERO_IDS and dominance_ratio >= _MIN_ZERO_DOMINANCE_RATIO):
            guest_ids.add(top_id)
    return sorted(guest_ids)


def has_mixed_id_formats(samples: list[TableSample]) -> bool:
    """Return whether a user or item id in `samples` has two formats, such as 17 and 17.0."""
    return any(ids.count_id_format_duplicates(collect_values(samples, role)) for role in ID_ROLES)


def propose_like_rating(samples: list[TableSample]) -> float:
    """Return the `events.like_rating` for the scale of the ratings in `samples`."""
    text = collect_values(samples, "rating")
    has_decimal_point = text.str.contains(".", literal=True).any()
    return infer_like_rating(values.parse_numbers(text, not has_decimal_point).to_numpy())


def infer_time_format(times: pl.Series) -> str | None:
    """Infer the `strptime` format of numeric dates in `times`, such as 03/04/2026.

    Returns:
        The format; "" if `times` has no such date; or None if the field order is ambiguous.
    """
    numeric_dates = date_order.extract_numeric_dates(times)
    if not numeric_dates:
        return ""
    order = date_order.infer_date_order(numeric_dates)
    if order is None:
        return None
    sample = times.drop_nulls().head(_TIME_FORMAT_SAMPLE_SIZE)
    has_century = len(max(numeric_dates)[2]) == len("2026")
    directives = order.replace("y", "Y") if has_century else order
    separator = "/" if "/" in sample[0] else "-"
    date_format = separator.join(f"%{directive}" for directive in directives)
    return max(
        (date_format + time_of_day_format for time_of_day_format in _TIME_OF_DAY_FORMATS),
        key=lambda time_format: sample.str.to_datetime(time_format, strict=False).count(),
    )
