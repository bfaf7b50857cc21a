"""The report's tables of the heuristics' counts and of the lists' concentration."""

from nightrec.recmodels.serving.recommender import Recommender
from nightrec.schemas import Manifest
from nightrec.schemas.heuristics import HeuristicCounts


def build_heuristic_rows(counts: HeuristicCounts | None) -> list[dict[str, str]]:
    """Return a row for each heuristic that applies to the release of `counts`."""
    if counts is None:
        return []
    rows = []
    if counts.like_rating is not None:
        affected = f"{counts.low_rating_events:,} events"
        effect = f"A rating below {counts.like_rating:g} is a dislike. See events.like_rating."
        rows.append(("Low ratings", affected, effect))
    affected = f"{counts.bot_users:,} users, {counts.bot_events:,} events"
    rows.append(("Shilling rings", affected, "No model trains on them."))
    affected = f"{counts.down_weighted_users:,} users, {counts.down_weighted_events:,} events"
    rows.append(("Heavy accounts", affected, "Models train on them with a lower weight."))
    affected = f"{counts.discontinued_items:,} items"
    rows.append(("Discontinued items", affected, "Not listed. See lists.keep_stopped."))
    if counts.unavailable_items:
        affected = f"{counts.unavailable_items:,} items"
        effect = "Not listed: items.available is false or blank, or the item has no row."
        rows.append(("Unavailable items", affected, effect))
    return [dict(zip(("Heuristic", "Affected", "Effect"), row, strict=True)) for row in rows]


def build_concentration_rows(manifest: Manifest, recommender: Recommender) -> list[dict[str, str]]:
    """Return a row for the top items and the top category of each set of lists in `manifest`."""
    rows = []
    for name, concentration in manifest.concentration.items():
        groups = {"ten items": concentration.top_items, "category": concentration.top_category}
        for label, group in groups.items():
            if group is None:
                continue
            (title,) = recommender.labels([group.top_item])
            rows.append(
                {
                    "Group": f"Top {label} of the {name}",
                    "Most listed item": title,
                    "Slots": f"{group.slot_fraction:.0%}",
                    "Recent events": f"{group.event_fraction:.0%}",
                }
            )
    return rows
