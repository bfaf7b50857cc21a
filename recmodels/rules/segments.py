"""The user attributes that the rules read for a query row, and the segments of unknown users.

A *null* attribute is a blank or unfit value in a user's row of the user table. It fails a rule, as
in SQL. A *missing* attribute has no source: the query row is a visitor, an item or a user with no
row in the user table, or no event of the user has that context column. `users.defaults` supplies
missing attributes. For those still missing, a rule is evaluated for each segment, which is a
combination of the values that known users have.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, UserBatch, lookup_indices
from nightrec.recmodels.data.attribute_tables import split_tags
from nightrec.schemas.column_types import ColumnType
from nightrec.schemas.config import USER_ID, RecommenderConfig

USER_COUNT = "user_count"  # A column of `Segments.count_users`.
QUERY_ROW = "query_row"  # A column of `Segments.expand_rows`.
# A column of `Policy.users` if it joins the user table and the context: whether the user has a row
# in the user table.
HAS_TABLE_ROW = "has_table_row"
# The `user.id` of a row with no user. It is an arbitrary integer, so that it is also valid in a
# comparison with an integer column.
NEW_USER_ID = "8146290357713064219"
_MEMBER_SUFFIX = " (member)"


class Partition(NamedTuple):
    """The rows of a batch that miss the same attributes, before defaults apply.

    Attributes:
        row_indices: The rows' indices in the batch.
        given: The rows' `user.id`, and each attribute that is not missing.
    """

    row_indices: np.ndarray
    given: pl.DataFrame


class Segments:
    """The attribute values of all known users, from which missing attributes are resolved.

    All frames contain text, under the names that the rules use, such as `user.region`.

    Args:
        users: `Policy.users`, with all users of the release.
        config: Provides `users.defaults`, and the source of each column.
        types: `Policy.types`, by which a given value such as `18.0` agrees with `18`.

    Attributes:
        names: The user attributes that the rules read or that a shelf is grouped by.
        defaults: The value of `users.defaults` for each of `names` that has one.
    """

    def __init__(
        self, users: pl.DataFrame, config: RecommenderConfig, types: Mapping[str, ColumnType]
    ) -> None:
        self._types = types
        self._user_ids = users.to_series()
        self._users = users
        self._context_names = set(config.get_context_columns())
        self.names = [name for name in users.columns if name.startswith("user.")]
        self.defaults = config.get_user_defaults()
        self._member_cache: dict[tuple[tuple[str, ...], bool], pl.DataFrame] = {}

    def count_users(self, names: Sequence[str]) -> pl.DataFrame:
        """Return the distinct combinations of the attributes `names`, most frequent first.

        A user with a missing attribute has its default, or else is omitted.

        Returns:
            The columns `names`, which can contain nulls, and `USER_COUNT`.
        """
        counts = self._select_complete_users(names).group_by(names).len(USER_COUNT)
        return counts.sort([USER_COUNT, *names], descending=[True] + [False] * len(names))

    def get_values(self, rows: UserBatch, names: Sequence[str]) -> pl.DataFrame:
        """Return the attributes `names` of each of `rows`, with defaults, and null if missing."""
        partitions = self.partition_rows(rows)
        frames = [pl.DataFrame(schema=dict.fromkeys(names, pl.String))]
        frames += [self.apply_defaults(partition.given) for partition in partitions]
        values = pl.concat(frames, how="diagonal")[list(names)]
        if len(partitions) < 2:
            return values
        return values[np.argsort(np.concat([partition.row_indices for partition in partitions]))]

    def find_missing_values(self, user_ids: pl.Series, name: str) -> np.ndarray:
        """Return whether the attribute `name` is missing, as opposed to null, for each user."""
        indices = lookup_indices(self._user_ids, user_ids)
        return ~np.append(self._has_value[name], False)[indices]  # `UNKNOWN` is the last index.

    def partition_rows(self, rows: UserBatch) -> list[Partition]:
        """Partition `rows` by their missing attributes. `rule_attributes` override the tables."""
        ids = rows.ids if rows.row_type == "user" else rows.ids.clear(len(rows))
        indices = lookup_indices(self._user_ids, ids)
        is_stored = indices != UNKNOWN
        values = {USER_ID: ids.fill_null(NEW_USER_ID) if ids.has_nulls() else ids}
        is_given = {USER_ID: np.ones(len(rows), bool)}
        if is_stored.any():
            stored_rows = self._users[np.maximum(indices, 0)]
            for name in self.names:
                values[name] = stored_rows[name]
                is_given[name] = is_stored & self._has_value[name][indices]
        if rows.rule_attributes is not None:
            for column in rows.rule_attributes:
                values[column.name] = column
                is_given[column.name] = is_given[USER_ID]
        frame = pl.DataFrame(values)
        patterns = np.column_stack(list(is_given.values()))
        if patterns.all():
            return [Partition(np.arange(len(rows)), frame)]
        partitions = []
        remaining = np.arange(len(rows))
        while len(remaining):
            pattern = patterns[remaining[0]]
            has_pattern = (patterns[remaining] == pattern).all(axis=1)
            row_indices = remaining[has_pattern]
            remaining = remaining[~has_pattern]
            partitions.append(Partition(row_indices, frame[row_indices, np.flatnonzero(pattern)]))
        return partitions

    def apply_defaults(self, given: pl.DataFrame) -> pl.DataFrame:
        """Return `given` with a constant column for each default that it has no column for."""
        absent = {name: pl.lit(text) for name, text in self.defaults.items() if name not in given}
        return given.with_columns(**absent) if absent else given

    def expand_rows(
        self, given: pl.DataFrame, names: Sequence[str], is_group: bool
    ) -> pl.DataFrame:
        """Return the combinations of the attributes `names` that each row of `given` stands for.

        A visitor stands for the segments that agree with its given attributes, or for all segments
        if none agrees. Its given values and the defaults override those of the segments. A group
        stands for its members, and a group with no members is treated as a visitor.

        Args:
            given: Rows with the same given attributes, from `partition_rows`.
            names: The attributes to return, which can include `user.id`.
            is_group: Whether the rows are groups of users.

        Returns:
            The columns `QUERY_ROW`, which is an index into `given`, and `names`.
        """
        keys = [name for name in given.columns if name in self.names]
        rows = self.apply_defaults(given).with_row_index(QUERY_ROW)
        missing_names = [name for name in names if name not in rows]
        expansions = []
        if is_group:
            expansions.append(self._join_users(rows, keys, names, is_group=True))
            rows = rows.join(expansions[-1], QUERY_ROW, "anti")
        if keys and missing_names:
            expansions.append(self._join_users(rows, keys, missing_names, is_group=False))
            rows = rows.join(expansions[-1], QUERY_ROW, "anti")
        if missing_names:
            segments = self._get_distinct_users(missing_names, [], is_group=False)
            rows = rows.join(segments if segments.height else segments.clear(1), how="cross")
        return pl.concat(frame.select(QUERY_ROW, *names) for frame in [*expansions, rows])

    @cached_property
    def _has_value(self) -> dict[str, np.ndarray]:
        """For each attribute, booleans of shape (users,): whether it is not missing."""
        has_table_row = np.ones(self._users.height, bool)
        if HAS_TABLE_ROW in self._users:
            has_table_row = self._users[HAS_TABLE_ROW].to_numpy()
        masks = dict.fromkeys(self.names, has_table_row)
        for name in self._context_names.intersection(self.names):
            masks[name] = self._users[name].is_not_null().to_numpy()
        return masks

    def _select_complete_users(self, names: Sequence[str]) -> pl.DataFrame:
        """Return the columns `names`, with defaults, for the users who then miss none of them."""
        values = {}
        is_complete = np.ones(self._users.height, bool)
        for name in names:
            if name == USER_ID:
                values[name] = self._user_ids
            elif name in self.defaults:
                missing_rows = np.flatnonzero(~self._has_value[name])
                values[name] = self._users[name].clone().scatter(missing_rows, self.defaults[name])
            else:
                values[name] = self._users[name]
                is_complete &= self._has_value[name]
        return pl.DataFrame(values).filter(is_complete)

    def _join_users(
        self, rows: pl.DataFrame, keys: list[str], names: Sequence[str], is_group: bool
    ) -> pl.DataFrame:
        """Join `rows` to the users with equal `keys`, whose `names` replace those of `rows`."""
        key_columns = {
            key + _MEMBER_SUFFIX: rows[key] if is_group else self._parse_key(rows[key], key)
            for key in keys
        }
        rows = rows.with_columns(**key_columns)
        return rows.drop(names, strict=False).join(
            self._get_distinct_users(names, keys, is_group),
            list(key_columns),
            nulls_equal=True,
        )

    def _parse_key(self, text: pl.Series, name: str) -> pl.Series:
        """Return `text` in the type of the attribute `name`. Tags are compared as text."""
        column_type = self._types.get(name)
        return column_type.parse_text(text) if column_type and column_type.name != "tags" else text

    def _get_distinct_users(
        self, names: Sequence[str], keys: list[str], is_group: bool
    ) -> pl.DataFrame:
        """Return the cached distinct combinations of `names` and of the join columns for `keys`.

        With `is_group`, a user has a row for each tag of a key from the user table.
        """
        key_columns = {key + _MEMBER_SUFFIX: key for key in keys}
        cache_key = ((*names, *key_columns), is_group)
        if cache_key not in self._member_cache:
            users = self._select_complete_users([*names, *keys]).unique()
            users = users.select(*names, **key_columns)
            for column, key in key_columns.items():
                if not is_group:
                    users = users.with_columns(self._parse_key(users[column], key).alias(column))
                elif key not in self._context_names:
                    tags = split_tags(users[column], self._types.get(key))
                    users = users.with_columns(tags)
                    users = users.explode(column) if tags.dtype.is_nested() else users
            self._member_cache[cache_key] = users
        return self._member_cache[cache_key]
