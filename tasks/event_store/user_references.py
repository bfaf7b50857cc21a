"""Canonicalization of user ids for erasure, and detection of user ids in other columns."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import polars as pl

from nightrec.schemas import Config, columns
from nightrec.schemas.parsing import ids, values

_EMAIL = r"^[^@\s]+@[^@\s]+\.[^@\s]+$"
_UUID = r"^\{?[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}\}?$"
_HEX_DIGEST = r"^[0-9a-fA-F]{24,}$"
# A shorter code, such as A4, is too often a size or a grade.
_MIN_CODE_LENGTH = 4
_COLUMN_PREFIX = re.compile(
    rf"^({columns.ATTRIBUTE_PREFIX}|{columns.CONTEXT_PREFIX}|item\.|user\.)"
)
_PERSON_COLUMN = re.compile(
    r"((user|customer|member|buyer|seller|owner|author|creator|uploader|host|referrer|inviter"
    r"|sponsor|friend|manager|recipient|sender|username|email)s?|edby|soldby|boughtby)(ids?)?$"
)
_RULE_COLUMN = r"""((?:user|item|with_item)\.(?:\w+|"[^"]*"))"""
_EQUALITY = re.compile(rf"{_RULE_COLUMN}\s*(?:=|!=|<>)\s*{_RULE_COLUMN}", re.IGNORECASE)


def canonicalize_user_ids(user_ids: pl.Series) -> pl.Series:
    """Return the canonical form of each of `user_ids`, regardless of `logs.join_spellings`.

    Padding and a trailing `.0` are dropped. E-mail addresses, UUIDs and hexadecimal digests become
    lower case. Other ids retain their case and leading zeros, which can be significant.
    """
    stripped = user_ids.str.strip_chars().str.normalize("NFC")
    joined = ids.normalize_ids(stripped, join_spellings=True).fill_null(stripped)
    ignores_case = joined.str.contains(f"{_EMAIL}|{_UUID}|{_HEX_DIGEST}").fill_null(False)
    return joined.str.to_lowercase().str.strip_chars("{}").zip_with(ignores_case, joined)


def is_person_column_name(name: str) -> bool:
    """Return whether the column `name` denotes a person, such as `seller_id` or `referred_by`."""
    return bool(_PERSON_COLUMN.search(_normalize_name(name)))


@dataclass(frozen=True)
class UserColumns:
    """Selects the cells that may reference a user id, excluding coincidentally equal values.

    An id such as `17` or `red` can equal a price or a colour, so it matches only in a user
    column. An id such as `zoe@example.org` or `u1042` matches in any attribute column.

    Attributes:
        names: Normalized names of the columns that contain user ids according to the config.
        infers_from_names: Whether names such as `seller` also match. False once
            `erasure.user_columns` is set.
        items_are_users: Whether `erasure.user_columns` includes the log's item column.
    """

    names: frozenset[str] = frozenset()
    infers_from_names: bool = True
    items_are_users: bool = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Collect the columns that `erasure.user_columns`, `logs.user` and the rules identify."""
        declared = set(map(_normalize_name, config.erasure.user_columns or ()))
        implied = map(_normalize_name, [config.logs.user, *_find_columns_compared_with_id(config)])
        return cls(
            names=frozenset({*declared, *implied}),
            infers_from_names=config.erasure.user_columns is None,
            items_are_users=_normalize_name(config.logs.item) in declared,
        )

    def is_user_column(self, column_name: str) -> bool:
        """Return whether `column_name` is declared or inferred to contain user ids."""
        if _normalize_name(column_name) in self.names:
            return True
        return self.infers_from_names and is_person_column_name(column_name)

    def select_candidates(self, column: pl.Series, column_name: str) -> pl.Series:
        """Return the distinct values or tags in `column` that could be user ids."""
        is_user_column = self.is_user_column(column_name)
        flat = column.explode() if column.dtype == pl.List else column
        if flat.dtype != pl.String and not (is_user_column and flat.dtype.is_numeric()):
            return pl.Series(dtype=pl.String)
        distinct = values.to_text(flat.unique()).drop_nulls()
        if is_user_column:
            return distinct
        is_code = distinct.str.contains(r"\p{L}") & distinct.str.contains(r"\d")
        is_code &= distinct.str.len_chars() >= _MIN_CODE_LENGTH
        return distinct.filter(is_code | distinct.str.contains("@", literal=True))

    def select_item_candidates(self, item_ids: pl.Series) -> pl.Series:
        """Return the distinct `item_ids` that could be user ids, as in a follower graph.

        Erasing an item deletes other users' events, so only e-mail addresses and UUIDs are
        returned unless `items_are_users` is set.
        """
        distinct = item_ids.unique().drop_nulls()
        if self.items_are_users:
            return distinct
        return distinct.filter(distinct.str.contains(f"{_EMAIL}|{_UUID}"))


def remove_values(column: pl.Series, removed: Collection[str]) -> pl.Series:
    """Replace the `removed` values in `column` by null, or drop them from each list of tags."""
    if column.dtype == pl.List:
        return column.list.filter(~pl.element().is_in(removed).fill_null(False))
    return column.set(values.to_text(column).is_in(removed).fill_null(False), None)


def _normalize_name(column_name: str) -> str:
    return columns.normalize_column_name(_COLUMN_PREFIX.sub("", column_name))


def _find_columns_compared_with_id(config: Config) -> list[str]:
    """Return the columns that rules in `config` compare with `user.id`, such as `item.shop`."""
    names = []
    for rules in config.all_lists.values():
        for _, expression in rules.get_expressions():
            for operands in _EQUALITY.findall(expression.sql):
                others = [name for name in operands if name.lower() not in ("user.id", "item.id")]
                if "user.id" in map(str.lower, operands):
                    names += [name.partition(".")[2] for name in others]
    return names
