"""The config's `[lists]` and `[shelves]` sections: the list types and their rules."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from nightrec.schemas.section import Fraction, Names, Section
lazy from nightrec.schemas.expressions import (
    WITH_ITEM_PREFIX,
    Expression,
    ResultType,
    parse_expression,
)

# Rules that apply only when lists are generated. Fitting and tuning ignore them.
BUSINESS_RULES = ("where", "boost", "reserve", "rotate", "diversity")
# Rules that reorder a list of items, and so do not apply to an audience, which lists users.
RERANKING_KEYS = ("max_per_category", "reserve", "rotate", "diversity")

ShelfKind = Literal["for_you", "again", "together", "popular", "audience", "recent", "next"]
# The keys of a shelf that its fit reads, so that a refilter cannot change them.
FITTED_SHELF_KEYS = ("kind", "by", "events", "max_age_days", "category_backoff")
_WITH_ITEM_KINDS = ("together", "next")  # The kinds that are keyed by `with_item_id`.
_OWN_ITEM_KINDS = ("again", "recent")  # The kinds that list only items of the user's history.


def _validate_condition(sql: str) -> str:
    return parse_expression(sql, "condition").sql if sql.strip() else ""


def _validate_factor(sql: str) -> str:
    return parse_expression(sql, "number").sql if sql.strip() else ""


Condition = Annotated[str, AfterValidator(_validate_condition)]
Factor = Annotated[str, AfterValidator(_validate_factor)]


class ReserveConfig(Section):
    """One entry of `reserve`: ranks reserved for items that satisfy a condition."""

    where: Condition = Field(pattern=r"\S")
    """The SQL condition that an item must meet to take a reserved rank."""
    ranks: tuple[PositiveInt, ...] = Field(min_length=1)
    """The reserved ranks, counted from 1."""


class ListRules(Section):
    """The eligibility and reranking rules that the main list and every shelf have."""

    length: int = Field(20, ge=1, le=1000)
    """The number of rows in each list."""
    repeats: bool = False
    """Whether a list may contain items that the user has already seen."""
    deny: Names = ()
    """Ids of items that are never listed, and never cited in a reason."""
    keep_stopped: bool = False
    """Whether to list items whose events have stopped. `items.available` disables that guess."""
    max_per_category: int | None = Field(None, ge=1)
    """The maximum number of items of one category in a list."""
    where: Condition = ""
    """A SQL condition that the user and the item must meet, such as `"item.price < 20"`."""
    boost: Factor = ""
    """A SQL expression that multiplies each score, such as `"1 + item.margin"`."""
    reserve: tuple[ReserveConfig, ...] = Field((), max_length=10)
    """Ranks that are reserved for the user's highest-scoring items that meet a condition."""
    rotate: Fraction = 0.0
    """The fraction of ranks whose items change from night to night."""
    diversity: Fraction = 0.0
    """From 0 to 1, the reranking penalty on an item's similarity to higher-ranked items."""

    @model_validator(mode="after")
    def _validate_reserved_ranks(self) -> Self:
        ranks = [rank for reserve in self.reserve for rank in reserve.ranks]
        if len(set(ranks)) < len(ranks):
            raise ValueError("reserve names a rank twice")
        if max(ranks, default=0) > self.length:
            raise ValueError(f"reserve names rank {max(ranks)}, but the length is {self.length}")
        return self

    def get_expressions(self) -> list[tuple[str, Expression]]:
        """Return `(config key, parsed expression)` for each SQL expression that is set."""
        rules: list[tuple[str, str, ResultType]] = [
            ("boost", self.boost, "number"),
            ("where", self.where, "condition"),
        ]
        rules += [("reserve", reserve.where, "condition") for reserve in self.reserve]
        return [(key, parse_expression(sql, result_type)) for key, sql, result_type in rules if sql]

    def _reject_with_item_columns(self) -> None:
        for key, expression in self.get_expressions():
            for name in expression.names:
                if name.startswith(WITH_ITEM_PREFIX):
                    raise ValueError(
                        f"`{key}` names {name}, but this list is not keyed by an item. Move the "
                        f"rule to a shelf of kind {' or '.join(_WITH_ITEM_KINDS)}"
                    )

    def with_defaults_for(self, *keys: str) -> Self:
        """Return a copy in which the rules named in `keys` have their default values."""
        return self.model_copy(update={key: type(self).model_fields[key].default for key in keys})


class ListsConfig(ListRules):
    """The `[lists]` section: the main list's rules, which every shelf inherits."""

    similar: int = Field(10, ge=1, le=1000)
    """The number of similar items that are published for each item."""
    preference: Fraction = 0.0
    """The ranking objective, from 0 (click probability) to 1 (preference, given exposure)."""

    @model_validator(mode="after")
    def _validate_rule_columns(self) -> Self:
        self._reject_with_item_columns()
        return self

    active_days: int | None = Field(None, ge=1, le=36_500)
    """If set, only users with an event in this many days before the run's date get published rows,
    in the main list and the shelves keyed by user. The others can still be queried."""


class ShelfConfig(ListRules):
    """A `[shelves.NAME]` section: a further list, with its own kind and rules."""

    kind: ShelfKind
    """One of `for_you`, `again`, `recent`, `together`, `next`, `popular` and `audience`."""
    by: str | None = Field(None, min_length=1)
    """The column by which a `popular` shelf is grouped."""
    events: Names = ()
    """The event types that the shelf is built and evaluated from. By default, all are."""
    max_age_days: float | None = Field(None, gt=0)
    """The age at which an item leaves a `recent` shelf. The default is 30 days."""
    category_backoff: bool = False
    """Whether a `together` shelf continues each list with the items of other categories that were
    in one order with items of the key's category."""
    override_filters: bool = False
    """Whether `deny` and `where` replace those of `[lists]`, instead of adding to them."""

    @model_validator(mode="after")
    def _validate_keys_for_kind(self) -> Self:
        if (self.kind == "popular") != bool(self.by):
            raise ValueError('a shelf of kind "popular" needs `by`, and no other kind takes it')
        if self.kind == "audience":
            for key in RERANKING_KEYS:
                if getattr(self, key):
                    raise ValueError(f"an audience lists users, so `{key}` has no meaning there")
        if self.kind == "for_you" and self.events:
            raise ValueError(
                'a shelf of kind "for_you" ranks with the model of the main list, so it takes no '
                "`events`. Set events.target instead"
            )
        if self.max_age_days and self.kind != "recent":
            raise ValueError('only a shelf of kind "recent" takes `max_age_days`')
        if self.category_backoff and self.kind != "together":
            raise ValueError('only a shelf of kind "together" takes `category_backoff`')
        if self.kind not in _WITH_ITEM_KINDS:
            self._reject_with_item_columns()
        return self

    @property
    def event_types(self) -> list[str] | None:
        """The sorted values of `events` in lower case, or None for all types."""
        return sorted({name.strip().lower() for name in self.events}) or None


def inherit_list_rules(shelf: object, lists: ListsConfig) -> object:
    """Return `shelf` with its omitted keys inherited from `lists`.

    A non-empty `deny` or `where` is merged with that of `lists`, unless `override_filters` is set.
    The function is idempotent, because a stored config is validated again when it is loaded.

    Args:
        shelf: The section before validation. A non-dict value is returned unchanged.
        lists: The rules to inherit.
    """
    if not isinstance(shelf, dict):
        return shelf
    if shelf.get("kind") == "audience":
        lists = lists.with_defaults_for(*RERANKING_KEYS)
    rules = lists.model_dump(include=set(ListRules.model_fields))
    if isinstance(shelf.get("length"), int):
        rules["reserve"] = _truncate_reserved_ranks(rules["reserve"], shelf["length"])
    rules |= shelf
    if not shelf.get("override_filters"):
        rules |= _merge_filters(shelf, lists)
    if shelf.get("kind") in _OWN_ITEM_KINDS:
        rules["repeats"] = True
    return rules


def join_conditions(first: str, second: str) -> str:
    """Return the SQL conjunction of two conditions. Its newlines end any trailing comment."""
    return f"({first}\n) AND ({second}\n)"


def extends_condition(condition: str, base: str) -> bool:
    """Return whether `condition` is `join_conditions(base, other)` for some other condition."""
    return condition.startswith(join_conditions(base, "").removesuffix("\n)"))


def _merge_filters(shelf: dict[str, Any], lists: ListsConfig) -> dict[str, Any]:
    """Return the `deny` and `where` of `shelf` that are not empty, with those of `lists` added.

    A value of an invalid type is omitted, so that validation reports it.
    """
    merged: dict[str, Any] = {}
    match shelf.get("deny"):
        case "":
            merged["deny"] = []
        case str(item_id):
            merged["deny"] = _append_new_ids(lists.deny, [item_id])
        case list(item_ids) | tuple(item_ids) | set(item_ids) if item_ids:
            merged["deny"] = _append_new_ids(lists.deny, item_ids)
    where = shelf.get("where")
    if lists.where and isinstance(where, str) and where.strip():
        is_merged = where == lists.where or extends_condition(where, lists.where)
        merged["where"] = where if is_merged else join_conditions(lists.where, where)
    return merged


def _append_new_ids(ids: tuple[str, ...], other_ids: Iterable[Any]) -> list[Any]:
    return [*ids, *(item_id for item_id in other_ids if item_id not in ids)]


def _truncate_reserved_ranks(reserves: list[dict[str, Any]], length: int) -> list[dict[str, Any]]:
    """Drop the ranks beyond `length` from `reserves`, and any entry left without ranks."""
    truncated = []
    for reserve in reserves:
        ranks = [rank for rank in reserve["ranks"] if rank <= length]
        if ranks:
            truncated.append(reserve | {"ranks": ranks})
    return truncated
