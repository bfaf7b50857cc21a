"""Statistics of one sampled column, from which its role is inferred."""

from functools import cached_property

import polars as pl

from nightrec.schemas.parsing import ids, times, values
from nightrec.tasks.config_inference import column_names

# A column is complete if it has a value for at least this fraction of the items.
MIN_COMPLETE_COVERAGE = 0.95
# The fraction of values that must match for the column to count as matching.
_MAJORITY_FRACTION = 0.8
_MIN_NUMERIC_FRACTION = 0.9
_MIN_LINE_NUMBER_FRACTION = 0.9
_FIRST_LINE_NUMBERS = (0, 1, 10, 100, 1000, 10_000)
_MIN_FIRST_TO_LAST_LINE_RATIO = 1.25
_MAX_DETERMINED_VALUES_PER_KEY = 1.05
_MIN_REPEAT_COUNT = 20
_MIN_CONSTANT_ROW_COUNT = 5
_TIME_SAMPLE_SIZE = 1000
_EMAIL_SCORE = 0.5

_EMAIL = r"^[^@\s]+@[^@\s]+\.\w+$"
_EPOCH = r"^(\d{8,19})(\.\d+)?$"
_BOOLEAN = r"(?i)^(true|false|yes|no)$"
# A line of HTML or SQL that was split at its commas.
_SOURCE_CODE = r"^<|\([^)]*$|^[^(]*\)"
_JSON = r"^(\{.*\}|\[.*\])$"
# A workbook stores a time of day on its epoch date.
_TIME_OF_DAY = r"^(1899-12-3[01] )?\d\d?:\d\d(:\d\d(\.\d+)?)?\W*([aApP][mM])?$"


class ColumnProfile:
    """The values and cached statistics of one sampled column, used for role inference.

    Attributes:
        raw: The unconverted values.
        text: The values as id text, with null for a missing value.
        non_null: `text` without nulls.
        fill_rate: The fraction of rows that have a value.
        has_name: False if the file has no header, so that `name` was generated.
    """

    def __init__(self, raw: pl.Series, has_name: bool) -> None:
        self.raw = raw
        self.name = raw.name
        self.has_name = has_name
        self.text = ids.normalize_ids(values.to_text(raw))
        self.non_null = self.text.drop_nulls()
        self.fill_rate = len(self.non_null) / len(raw)

    def score_name(self, role: str) -> float:
        """Return the name score for `role`, from 0 to 1, or 0 if `has_name` is False."""
        return column_names.score_name(self.name, role) if self.has_name else 0.0

    def score_id(self, role: str) -> float:
        """Score the column for the `role` "user" or "item". E-mail addresses imply "user"."""
        if not self.has_emails:
            return self.score_name(role)
        if role == "item" or column_names.is_excluded(self.name, role):
            return 0.0
        return max(self.score_name(role), _EMAIL_SCORE)

    def has_majority_match(self, pattern: str) -> bool:
        """Return whether more than `_MAJORITY_FRACTION` of the non-null values match `pattern`."""
        return self.non_null.str.contains(pattern).sum() > _MAJORITY_FRACTION * len(self.non_null)

    @cached_property
    def distinct_count(self) -> int:
        """The number of distinct non-null values."""
        return self.non_null.n_unique()

    @property
    def distinct_ratio(self) -> float:
        """`distinct_count` as a fraction of the non-null value count."""
        return self.distinct_count / max(len(self.non_null), 1)

    @property
    def is_constant(self) -> bool:
        """Whether there is one distinct value and at least `_MIN_CONSTANT_ROW_COUNT` rows."""
        return self.distinct_count == 1 and len(self.raw) >= _MIN_CONSTANT_ROW_COUNT

    @cached_property
    def has_emails(self) -> bool:
        """Whether more than `_MAJORITY_FRACTION` of the non-null values are e-mail addresses."""
        return self.has_majority_match(_EMAIL)

    @cached_property
    def is_time_of_day(self) -> bool:
        """Whether more than `_MAJORITY_FRACTION` of the non-null values are times of day."""
        return self.has_majority_match(_TIME_OF_DAY)

    @cached_property
    def numbers(self) -> pl.Series | None:
        """The values as numbers, or None if the column is not numeric."""
        numbers = values.parse_numbers(
            self.non_null, decimal_comma=self.has_majority_match(r"^[^.]*$")
        )
        if numbers.is_finite().sum() > _MIN_NUMERIC_FRACTION * numbers.count():
            return numbers.drop_nans()
        return None

    @cached_property
    def instants(self) -> pl.Series | None:
        """A sample of the values as UTC instants, or None if they do not parse as times.

        A numeric column could contain ids, so such a column must have a time-like name, or be
        unnamed and have the digit count of an epoch timestamp.
        """
        if self.numbers is not None:
            is_unnamed_epoch = not self.has_name and self.has_majority_match(_EPOCH)
            if not (self.score_name("time") or is_unnamed_epoch):
                return None
        sample = self.non_null.gather_every(len(self.non_null) // _TIME_SAMPLE_SIZE + 1)
        day_first = times.parse_instants(sample, "UTC", None, lambda: "dmy")
        month_first = times.parse_instants(sample, "UTC", None, lambda: "mdy")
        instants = max(day_first, month_first, key=pl.Series.count).drop_nulls()
        return instants if len(instants) > _MAJORITY_FRACTION * len(sample) else None

    @cached_property
    def time_precision(self) -> int:
        """The time resolution: 0 for days, 1 for hours, 2 for minutes and 3 if finer."""
        assert self.instants is not None
        return sum(
            (self.instants.dt.truncate(unit) != self.instants).any() for unit in ("1d", "1h", "1m")
        )

    @cached_property
    def is_id_candidate(self) -> bool:
        """Whether the values are non-constant scalars other than times, JSON, code or Booleans."""
        if not self.fill_rate or self.is_constant or self.raw.dtype.is_nested():
            return False
        if self.is_time_of_day or any(
            map(self.has_majority_match, (_SOURCE_CODE, _JSON, _BOOLEAN))
        ):
            return False
        is_time = self.instants is not None and (self.has_name or self.numbers is None)
        return not is_time

    @cached_property
    def is_row_counter(self) -> bool:
        """Whether the values are consecutive integers that start at 1."""
        return self.text.equals(pl.int_range(1, len(self.raw) + 1, eager=True).cast(pl.String))

    def is_line_number_within(self, group: ColumnProfile) -> bool:
        """Return whether the values are line numbers within `group`, such as 1, 2 or 10, 20."""
        rows = pl.DataFrame({"value": self.text.cast(pl.Int64, strict=False), "group": group.text})
        rows = rows.drop_nulls()
        if rows.height < _MIN_CONSTANT_ROW_COUNT or rows["value"].min() not in _FIRST_LINE_NUMBERS:
            return False
        # Orders vary in length, so first lines outnumber last ones. Equal counts also arise where
        # each user has every item of a small catalogue.
        value_counts = rows["value"].sort().unique_counts()
        if value_counts[0] < _MIN_FIRST_TO_LAST_LINE_RATIO * value_counts[-1]:
            return False
        is_position = pl.col("value").rank("dense") == pl.col("value").rank("ordinal").over("group")
        return bool(rows.select(is_position.mean()).item() > _MIN_LINE_NUMBER_FRACTION)

    def measure_variation_within(self, group: ColumnProfile) -> float | None:
        """Return the fraction of repeated `group` values that introduce a new column value.

        The result is 0 if `group` determines this column, and None if fewer than
        `_MIN_REPEAT_COUNT` rows repeat a `group` value.
        """
        pairs = pl.DataFrame({"value": self.text, "group": group.text}).drop_nulls()
        group_count = pairs["group"].n_unique()
        repeat_count = pairs.height - group_count
        if repeat_count < _MIN_REPEAT_COUNT:
            return None
        return (pairs.n_unique() - group_count) / repeat_count

    def measure_coverage(self, key: ColumnProfile) -> float:
        """Return the fraction of the distinct `key` values that have a value in this column.

        Rows are not counted, because an export may populate only the first row of each key.
        """
        return key.text.filter(self.text.is_not_null()).n_unique() / key.text.n_unique()

    def is_attribute_of(self, key: ColumnProfile) -> bool:
        """Return whether this column is non-constant and functionally dependent on `key`."""
        return self.distinct_count > 1 and self.measure_variation_within(key) == 0

    def is_determined_by(self, key: ColumnProfile) -> bool:
        """Return whether this column is approximately functionally dependent on `key`."""
        pairs = pl.DataFrame({"value": self.text, "key": key.text}).drop_nulls()
        return pairs.n_unique() <= _MAX_DETERMINED_VALUES_PER_KEY * pairs["key"].n_unique()
