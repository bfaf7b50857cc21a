"""Converting a caller's ids and options to catalogue indices, query rows and rules."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, Fold, UserBatch, lookup_indices, to_id_series
from nightrec.recmodels.data.user_batch import IN_BASKET, SEEN
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.policy import Policy
from nightrec.schemas import ConfigError, columns
from nightrec.schemas.config import UserColumns
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.parsing.ids import normalize_ids

MAX_LIST_LENGTH = 10_000  # The largest `k`, and the most items that one call can rank.
OptionalIds = Iterable[Any] | None
OptionalAttributes = Mapping[str, Any] | None
_HYPHENATED_UUID = r"^([0-9a-f]{8})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{4})-([0-9a-f]{12})$"


def resolve_ids(vocabulary: pl.Series, values: Iterable[Any]) -> tuple[pl.Series, np.ndarray]:
    """Convert `values` to text ids, and look up the ids in `vocabulary`.

    Args:
        vocabulary: The sorted ids of the release.
        values: Ids, or a single id, as text, numbers or UUIDs.

    Returns:
        The ids as text, and their indices. An id that is not in `vocabulary` has index `UNKNOWN`.

    Raises:
        ConfigError: If `values` is a frame, or a number or UUID is in `vocabulary` only in another
            format, such as 007.
    """
    if hasattr(values, "columns"):
        raise ConfigError("Expected ids, but got a frame.", hint="Pass a list or a column of ids.")
    is_scalar = isinstance(values, str | bytes) or not isinstance(values, Iterable)
    raw_ids = [values] if is_scalar else list(values)
    ids = to_id_series(values if isinstance(values, pl.Series) else raw_ids)
    indices = lookup_indices(vocabulary, ids)
    unmatched_positions = [
        position
        for position in np.flatnonzero(indices == UNKNOWN).tolist()
        if not isinstance(raw_ids[position], str | None)
    ]
    if unmatched_positions:
        _reject_other_id_formats(vocabulary, ids[unmatched_positions])
    return ids, indices


def _reject_other_id_formats(vocabulary: pl.Series, unmatched_ids: pl.Series) -> None:
    is_variant = _normalize_id_format(vocabulary).is_in(
        _normalize_id_format(unmatched_ids).implode()
    )
    if is_variant.any():
        raise ConfigError(
            f"The release has that id only as {vocabulary.filter(is_variant)[0]!r}, which a "
            "number or UUID object does not match.",
            hint="Pass ids as text, spelled as in the log.",
        )


def _normalize_id_format(ids: pl.Series) -> pl.Series:
    """Canonicalize `ids`: lowercase, and strip UUID hyphens, leading zeros and a `.0` suffix."""
    ids = ids.str.to_lowercase().str.replace(_HYPHENATED_UUID, "${1}${2}${3}${4}${5}")
    return ids.str.replace(r"^0*(\d+?)(\.0+)?$", "${1}")


def resolve_known_items(fold: Fold, items: Iterable[Any]) -> np.ndarray:
    """Return the catalogue indices of `items`, omitting unknown items."""
    _, indices = resolve_ids(fold.catalogue.ids, items)
    return indices[indices != UNKNOWN]


def resolve_item(fold: Fold, item: Any) -> np.ndarray:
    """Return the catalogue index of `item`, in an array of shape (1,).

    Raises:
        ConfigError: If `item` is not in the catalogue.
    """
    indices = resolve_known_items(fold, [item])
    if not len(indices):
        raise ConfigError(
            f"The release has no item {to_id_series([item])[0]!r}.",
            hint="Ids are text: 007 is not 7.",
        )
    return indices


def build_user_query(
    fold: Fold,
    policy: Policy,
    user: Any,
    history: OptionalIds = None,
    attributes: OptionalAttributes = None,
) -> UserBatch:
    """Build the one-row query for `user`, with optional `history` and `attributes`.

    Args:
        fold: Provides the stored history of a known user.
        policy: Lists the user attributes that the rules read.
        user: A user id, or None for an anonymous user.
        history: Item ids to append as new events. If `user` is not None they are the user's
            basket, whose items are never listed. Unknown items are ignored.
        attributes: Values of `user.*` attributes for the rules, by name without the prefix.

    Raises:
        ConfigError: If no rule reads one of `attributes`.
    """
    ids, (user_index,) = resolve_ids(fold.users.ids, [user])
    if user_index == UNKNOWN:
        query = fold.users.create_unknown_users(ids)
    else:
        query = fold.users.take(slice(user_index, user_index + 1))
    if history is not None:
        items = resolve_known_items(fold, history)
        flags = SEEN if user is None else SEEN | IN_BASKET
        query = query.append_events(np.zeros(len(items), int), items, flags)
    return apply_attributes(query, policy, attributes)


def build_item_queries(fold: Fold, items: np.ndarray) -> UserBatch:
    """Build one single-item query for each of the catalogue indices `items`."""
    return fold.users.create_single_item_rows(fold.catalogue.ids.gather(items), items)


def apply_attributes(
    queries: UserBatch, policy: Policy, attributes: OptionalAttributes
) -> UserBatch:
    """Return `queries` with a caller's `attributes` as the `user.*` values of every row.

    Raises:
        ConfigError: If no rule reads one of `attributes`.
    """
    values = _build_rule_attributes(policy, attributes or {})
    return apply_rule_attributes(queries, values) if values.width else queries


def apply_rule_attributes(queries: UserBatch, values: pl.DataFrame) -> UserBatch:
    """Return `queries` with the one row of `values` as the rule attributes of every row.

    The values that `queries` already has, such as the key of a group, take precedence.
    """
    rule_attributes = values[np.zeros(len(queries), np.uint32)]
    if queries.rule_attributes is not None:
        rule_attributes = rule_attributes.with_columns(queries.rule_attributes)
    return replace(queries, rule_attributes=rule_attributes)


def build_basket_query(fold: Fold, items: np.ndarray) -> UserBatch:
    """Build the one-row query for a basket with the catalogue indices `items`.

    The row's id is the item's id for a basket of one item, and null otherwise.
    """
    item_ids = fold.catalogue.ids
    row_ids = item_ids[items] if len(items) == 1 else item_ids.clear(1)
    query = fold.users.create_visitor_rows(row_ids)
    return query.append_events(np.zeros(len(items), int), items, SEEN | IN_BASKET)


def restrict_rules(
    fold: Fold, rules: Rules, k: int | None, allow: OptionalIds = None, deny: OptionalIds = None
) -> Rules:
    """Return a copy of `rules` with the length `k` and the `allow` and `deny` lists applied.

    Args:
        fold: Provides the catalogue.
        rules: The release's rules.
        k: The list length. None keeps the length of `rules`.
        allow: The only items that may be listed. None sets no restriction.
        deny: Items that may be neither listed nor cited in a reason.

    Raises:
        ConfigError: If `k` is not between 1 and `MAX_LIST_LENGTH`.
    """
    if k is not None and not 1 <= k <= MAX_LIST_LENGTH:
        raise ConfigError(f"k must be between 1 and {MAX_LIST_LENGTH:,}, but is {k}.")
    allowed = rules.allowed.copy()
    citable = rules.citable.copy()
    if allow is not None:
        allowed &= _build_item_mask(fold, allow, rules.join_spellings)
    if deny is not None:
        is_denied = _build_item_mask(fold, deny, rules.join_spellings)
        allowed[is_denied] = False
        citable[is_denied] = False
    return replace(rules, allowed=allowed, citable=citable, length=k or rules.length)


def _build_item_mask(fold: Fold, items: Iterable[Any], join_spellings: bool) -> np.ndarray:
    """Return booleans of shape (items,): whether `items` has the id, normalized as in ingest."""
    item_ids, indices = resolve_ids(fold.catalogue.ids, items)
    is_listed = np.zeros(len(fold.catalogue.ids), bool)
    is_listed[indices[indices != UNKNOWN]] = True
    if UNKNOWN in indices:
        normalized_ids = normalize_ids(item_ids.filter(indices == UNKNOWN), join_spellings)
        is_listed[fold.catalogue.find_known_indices(normalized_ids)] = True
    return is_listed


def _build_rule_attributes(policy: Policy, attributes: Mapping[str, Any]) -> pl.DataFrame:
    """Return one row of `attributes` as text, under the rules' names. None values are omitted."""
    rule_columns = policy.segments.names
    values_by_column: dict[str, pl.Series] = {}
    for key, value in attributes.items():
        key = key.removeprefix("user.")
        normalized_key = columns.normalize_column_name(f"user.{key}")
        matching_columns = [
            name for name in rule_columns if columns.normalize_column_name(name) == normalized_key
        ]
        if not matching_columns:
            suggestion = suggest_name(key, [name.removeprefix("user.") for name in rule_columns])
            raise ConfigError(
                f"No rule reads user.{key}.",
                hint=suggestion.strip() or "Remove it from `attributes`.",
            )
        if isinstance(value, list | tuple | set):
            separator = (policy.setup.users or UserColumns(id=columns.USER)).list_separator
            value = separator.join(to_id_series(value).drop_nulls())
        text = to_id_series([value])
        column_type = policy.types.get(matching_columns[0])
        if isinstance(value, Number) and column_type and column_type.decimal_comma:
            text = text.str.replace(".", ",", literal=True)  # It is parsed like a stored value.
        if not text.has_nulls():
            values_by_column |= dict.fromkeys(matching_columns, text)
    return pl.DataFrame(values_by_column)
