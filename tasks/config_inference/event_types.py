"""Recognition of event types by their values, and inference of the `[events]` section."""

import re
from typing import Any

import polars as pl

from nightrec.tasks.config_inference import funnel_stages
from nightrec.tasks.config_inference.column_names import split_words
from nightrec.tasks.config_inference.column_profile import ColumnProfile
from nightrec.tasks.config_inference.funnel_stages import Stage

MAX_EVENT_TYPE_COUNT = 200
_MIN_RECOGNIZED_FRACTION = 0.5
_MIN_ITEM_FILL_RATE = 0.5

# Matched against a type's lower-case words, joined by spaces.
_IMPRESSION = re.compile("impressions?|shown")
_BUY = re.compile(r"buy\b.*|bought|b|purchase")
_POSITIVE = re.compile(
    r"(buy|bought|purchase|sale|view|click|cart|add to cart|play|like|check ?out|issue|loan)\b.*"
)
_SELL = re.compile(r"sell\b.*|sold|s|sale|redemption")
_PURCHASE = re.compile(r"b|.*\b(buy|bought|purchase|sale|order|transaction|payment)(s|e?d)?\b.*")
_REFUND_WORDS = "refund(ed)?|return(ed)?|cancel(l?ed)?|void(ed)?|chargeback"
_REFUND = re.compile(f"(.* )?({_REFUND_WORDS})( .*)?")
# A type that undoes an earlier event, or that expresses a dislike.
_NEGATIVE = re.compile(
    rf"(.* )?({_REFUND_WORDS}|removed?|removefrom\w+|dislike"
    r"|un(like|follow|subscribe|favou?rite))( .*)?"
)
# These types are negative only if their opposite occurs: in a shop's log, a sale is a purchase.
_NEGATIVE_BY_OPPOSITE = {
    _BUY: _SELL,
    re.compile("check ?out"): re.compile("check ?in"),
}


def has_event_type_values(column: ColumnProfile) -> bool:
    """Return whether over half of the distinct values of `column` are recognized event types."""
    if not 1 < column.distinct_count <= MAX_EVENT_TYPE_COUNT:
        return False
    event_types = column.non_null.unique().to_list()
    positive_types = _filter_types(event_types, _POSITIVE) | find_funnel_stages(event_types).keys()
    # `B` and `S` could as well be sizes or grades, so they count only as a pair.
    if {event_type.lower() for event_type in event_types} == {"b", "s"}:
        return True
    recognized_types = positive_types | _find_negative_types(event_types)
    return bool(positive_types) and len(recognized_types) > _MIN_RECOGNIZED_FRACTION * len(
        event_types
    )


def is_sale_ambiguous(column: ColumnProfile) -> bool:
    """Return whether `column` contains both purchases and `sale`, which could mean a purchase."""
    negative_types = _find_negative_types(column.non_null.unique().to_list())
    return any(event_type.lower() == "sale" for event_type in negative_types)


def find_funnel_stages(event_types: list[str]) -> dict[str, Stage]:
    """Return the funnel stage of each recognized positive type, or {} if there is no funnel."""
    return funnel_stages.find_stages(set(event_types) - _find_negative_types(event_types))


def find_omitted_purchase_type(event_types: pl.Series, stages: dict[str, Stage]) -> str | None:
    """Return a purchase type of `event_types` if the funnel `stages` has none, or else None."""
    if not stages or Stage.PURCHASE in stages.values():
        return None
    all_stages = find_funnel_stages(event_types.drop_nulls().unique().to_list())
    return next(iter(funnel_stages.select_types(all_stages, Stage.PURCHASE)), None)


def infer_event_rules(
    event_types: pl.Series, items: pl.Series, quantities: pl.Series
) -> tuple[dict[str, Any], dict[str, Stage]]:
    """Infer the `[events]` section from row-aligned `event_types`, `items` and `quantities`.

    A type is omitted if at most half of its rows have an item. A negative type, such as a refund,
    has weight 0, unless its negative quantities already denote returns. In a funnel, the weights
    increase with the stage, and the stages from the cart on are the target.

    Returns:
        The section, and the funnel stage of each recognized type, which is {} without a funnel.
    """
    rows = pl.DataFrame({"type": event_types, "item": items, "quantity": quantities})
    statistics = (
        rows.drop_nulls("type")
        .group_by("type")
        .agg(
            has_items=pl.col("item").is_not_null().mean() > _MIN_ITEM_FILL_RATE,
            is_signed=pl.col("quantity").str.starts_with("-").all(ignore_nulls=False),
        )
        .sort("type")
    )
    all_types = statistics["type"].to_list()
    item_types = statistics.filter("has_items")["type"].to_list()
    stages = find_funnel_stages(item_types)
    impression_types = _filter_types(all_types, _IMPRESSION)
    if stages:
        impression_types |= set(filter(funnel_stages.is_list_view, item_types))
    ignored_types = _find_negative_types(all_types) - set(statistics.filter("is_signed")["type"])
    weights = {name: int(stage) for name, stage in stages.items()}
    for name in item_types:
        if name not in impression_types:
            weights.setdefault(name, 0 if name in ignored_types else 1)

    rules: dict[str, Any] = {}
    if impression_types:
        rules["impressions"] = sorted(impression_types)
    excludes_a_type = 0 in weights.values() or len(item_types) < len(all_types)
    if stages or (excludes_a_type and any(weights.values())):
        rules["weights"] = weights
        if reversal_types := _find_reversal_types(weights):
            rules["reversals"] = sorted(reversal_types)
    if stages:
        rules["seen"] = funnel_stages.select_types(stages, max(stages.values()))
        rules["target"] = [name for name, stage in stages.items() if stage >= Stage.CART]
    return rules, stages


def _find_reversal_types(weights: dict[str, int]) -> set[str]:
    """Return the types with weight 0 that undo a purchase. A loan's return is not one of them."""
    if not _filter_types([name for name, weight in weights.items() if weight], _PURCHASE):
        return set()
    ignored_types = [name for name, weight in weights.items() if not weight]
    return _filter_types(ignored_types, _REFUND) | _filter_types(ignored_types, _SELL)


def _find_negative_types(event_types: list[str]) -> set[str]:
    negative_types = _filter_types(event_types, _NEGATIVE)
    for opposite_pattern, pattern in _NEGATIVE_BY_OPPOSITE.items():
        if _filter_types(event_types, opposite_pattern):
            negative_types |= _filter_types(event_types, pattern)
    return negative_types


def _filter_types(event_types: list[str], pattern: re.Pattern[str]) -> set[str]:
    return {name for name in event_types if pattern.fullmatch(" ".join(split_words(name)))}
