"""The shelves that `init` proposes for a log with a funnel."""

import re
from typing import Any

from nightrec.tasks.config_inference.funnel_stages import Stage, select_types


def propose_shelves(
    stages: dict[str, Stage], has_clock_times: bool, category: str | None
) -> dict[str, dict[str, Any]]:
    """Return the `[shelves]` section, with each shelf that the log has the events for.

    Args:
        stages: The stage of each event type. If it is empty, so is the result.
        has_clock_times: Whether the times have minutes, and so order a session's events.
        category: The item table's category column, if it has one.
    """
    shelves: dict[str, dict[str, Any]] = {}
    if has_clock_times and select_types(stages, Stage.VIEW):
        shelves["viewed_next"] = {"kind": "next"}
    # A `recent` shelf drops an item at a later stage than its own, so it includes the checkouts.
    cart_types = [
        name for name, stage in stages.items() if Stage.CART <= stage < max(stages.values())
    ]
    if cart_types:
        shelves["left_in_cart"] = {"kind": "recent", "events": cart_types}
    if purchase_types := select_types(stages, Stage.PURCHASE):
        shelves["cross_sell"] = {"kind": "together", "events": purchase_types}
        if category:
            column = _quote_identifier(category)
            shelves["cross_sell"]["where"] = f"item.{column} != with_item.{column}"
            shelves["cross_sell"]["category_backoff"] = True
    return shelves


def _quote_identifier(name: str) -> str:
    """Return `name` as a SQL identifier, in double quotes unless it is a single word."""
    if re.fullmatch(r"[A-Za-z_]\w*", name):
        return name
    escaped_name = name.replace('"', '""')
    return f'"{escaped_name}"'
