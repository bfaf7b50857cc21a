"""Inference of a `lists.max_per_category` that leaves the lists full."""

from collections import Counter

import polars as pl

from nightrec.schemas.lists import ListsConfig

_MIN_CATEGORIZED_FRACTION = 0.5
_MAX_DISTINCT_FRACTION = 0.5  # With more categories per item, the column is closer to an id.
# The capped catalogue must fill this many lists, so that seen and unavailable items leave enough.
_MIN_CAPACITY_FACTOR = 1.5


def infer_category_cap(categories: pl.Series, separator: str) -> int | None:
    """Return the smallest usable cap from a quarter to half of the default list length, or None.

    Args:
        categories: The category of each item as text, or null.
        separator: The separator between the categories of one item.
    """
    item_tags = [
        {tag.strip() for tag in value.split(separator)} for value in categories.drop_nulls()
    ]
    if len(item_tags) < _MIN_CATEGORIZED_FRACTION * len(categories):
        return None
    if len(set().union(*item_tags)) > _MAX_DISTINCT_FRACTION * len(item_tags):
        return None
    length = ListsConfig().length
    # Items with many categories exhaust the caps soonest, so this order gives a low estimate.
    item_tags.sort(key=len, reverse=True)
    for cap in range(length // 4, length // 2 + 1):
        if _can_fill(item_tags, cap, _MIN_CAPACITY_FACTOR * length):
            return cap
    return None


def _can_fill(item_tags: list[set[str]], cap: int, slot_count: float) -> bool:
    """Return whether taking `item_tags` in order, at most `cap` per tag, fills `slot_count`."""
    tag_counts = Counter[str]()
    filled_count = 0
    for tags in item_tags:
        if all(tag_counts[tag] < cap for tag in tags):
            tag_counts.update(tags)
            filled_count += 1
            if filled_count >= slot_count:
                return True
    return False
