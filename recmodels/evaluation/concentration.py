"""The concentration of lists on a few items or on one category, compared with recent demand."""

from collections.abc import Iterable, Mapping

import numpy as np
import polars as pl

from nightrec.recmodels.data import UNKNOWN, Fold, lookup_indices
from nightrec.recmodels.data.windows import REFERENCE_HORIZON_DAYS
from nightrec.schemas.heuristics import Concentration, GroupFractions

USER_LISTS = "lists"
FALLBACK = "fallback"
_TOP_ITEM_COUNT = 10
_FRACTION_DIGITS = 4


def measure_concentration(
    fold: Fold, listed_ids: Mapping[str, Iterable[pl.Series]], has_categories: bool
) -> dict[str, Concentration]:
    """Measure the concentration of each set of lists that has a row.

    Args:
        fold: The complete fold from which the lists were generated.
        listed_ids: For `USER_LISTS` and `FALLBACK`, the item id of every row, in batches.
        has_categories: Whether `items.category` is set.
    """
    event_counts = _count_recent_events(fold)
    categories = fold.catalogue.categories
    results = {}
    for name, batches in listed_ids.items():
        slot_counts = _count_slots(fold, batches)
        if not slot_counts.any():
            continue
        top_items = np.argsort(-slot_counts, kind="stable")[:_TOP_ITEM_COUNT]
        top_items = top_items[slot_counts[top_items] > 0]
        result = Concentration(top_items=_measure_group(fold, top_items, slot_counts, event_counts))
        category_counts = slot_counts @ categories
        if has_categories and category_counts.any():
            category_items, _ = categories[:, [category_counts.argmax()]].nonzero()
            result.top_category = _measure_group(fold, category_items, slot_counts, event_counts)
        results[name] = result
    return results


def describe_excessive_concentration(concentration: Mapping[str, Concentration]) -> list[str]:
    """Return a warning for each group in `concentration` that fills most of the slots."""
    warnings = []
    for name, result in concentration.items():
        if result.top_category and result.top_category.is_excessive:
            warnings.append(
                f"One category, that of item {result.top_category.top_item}, fills "
                f"{_format_fractions(result.top_category, name)}. See lists.max_per_category."
            )
        # The fallback is a single list, so its top items always fill a fixed fraction of it.
        if name != FALLBACK and result.top_items.is_excessive:
            warnings.append(
                f"The top {_TOP_ITEM_COUNT} items fill "
                f"{_format_fractions(result.top_items, name)}. See lists.rotate."
            )
    return warnings


def _count_recent_events(fold: Fold) -> np.ndarray:
    """Count each item's positive events within one horizon of the last event, without bots."""
    users = fold.users.without_bots
    start = users.time.max() - REFERENCE_HORIZON_DAYS * fold.time_scale
    is_counted = (users.time >= start) & (users.strength > 0)
    return np.bincount(users.item[is_counted], minlength=users.n_items)


def _count_slots(fold: Fold, batches: Iterable[pl.Series]) -> np.ndarray:
    slot_counts = np.zeros(fold.users.n_items, np.int64)
    for item_ids in batches:
        distinct_ids, counts = item_ids.value_counts().get_columns()
        items = lookup_indices(fold.catalogue.ids, distinct_ids)
        is_known = items != UNKNOWN
        slot_counts[items[is_known]] += counts.to_numpy()[is_known]
    return slot_counts


def _measure_group(
    fold: Fold, items: np.ndarray, slot_counts: np.ndarray, event_counts: np.ndarray
) -> GroupFractions:
    slot_fraction = slot_counts[items].sum() / slot_counts.sum()
    event_fraction = event_counts[items].sum() / max(event_counts.sum(), 1)
    return GroupFractions(
        slot_fraction=round(slot_fraction, _FRACTION_DIGITS),
        event_fraction=round(event_fraction, _FRACTION_DIGITS),
        top_item=fold.catalogue.ids[int(items[slot_counts[items].argmax()])],
    )


def _format_fractions(group: GroupFractions, name: str) -> str:
    return (
        f"{group.slot_fraction:.0%} of the slots of the {name}, "
        f"against {group.event_fraction:.0%} of the recent events"
    )
