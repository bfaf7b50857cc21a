"""Serialization of a proposed config as commented TOML."""

from typing import Any

import tomlkit

_HEADER_COMMENT = (
    "Proposed by `nightrec init`. Every other key has a default: see docs/settings.md."
)
_USER_ATTRIBUTES_COMMENT = "Only these columns are stored, and the rankers see them."
_FUNNEL_COMMENT = "Its types form a funnel, which [events] describes."
_COMMENTS = {
    "store": "Or s3://bucket/prefix. Relative paths start at this file.",
    "timezone": "Where days begin, and the zone of times that name none.",
    "columns": "The files have no header.",
    "order": "Rows with the same value are one basket.",
    "quantity": "A negative one is a return.",
    "deny": "These look like fees, and not products. Remove any that is a product.",
    "event": (
        "Give each type a weight under [events], such as weights = { view = 1, purchase = 5 }."
    ),
    "like_rating": "A lower rating is a dislike. Inferred from the scale of the ratings.",
    "max_per_category": "Keeps one category from filling a list. Shelves inherit it.",
    "event_id": "Rows with the same value are one event.",
    "part": "The file or sheet within it.",
    "time_of_day": "The clock time that goes with the date.",
    "shown": "The items that were shown with each event.",
    "anonymous": "These look like the ids of all guests. Remove any that is one person.",
    "join_spellings": "Some ids come both as 17 and as 17.0, or in both cases.",
    "weights": "Types with weight 0, such as a sale or refund, and unlisted types are ignored.",
    "types": "A value that does not fit its column's type is null, and is counted.",
    "static": "Past windows see today's values. Remove any that later events determine.",
    "impressions": "Shown, which is not liked.",
    "session": "A user's rows with the same value are one visit.",
    "value": "The monetary value of each event. The metrics are also given by value.",
    "seen": "Only these types exclude an item from the user's lists.",
    "target": "The hits for the rankers, the metrics and the gate. All types are trained on.",
    "reversals": "These types end a holding.",
}
_SHELF_COMMENTS = {
    "next": "For a product page: what is viewed next. See docs/shop.md.",
    "recent": "For a reminder: the user's abandoned cart.",
    "together": "For the cart: what is bought with each item.",
}


def format_config(document: dict[str, Any], doubts: dict[str, str]) -> str:
    """Format `document` as TOML, with a CHECK comment on each key of `[logs]` in `doubts`."""
    toml: Any = tomlkit.document().add(tomlkit.comment(_HEADER_COMMENT))
    toml.update(document)
    sections = [toml[name] for name, value in document.items() if isinstance(value, dict)]
    for table in (toml, *sections):
        for key in _COMMENTS.keys() & table.keys():
            table.item(key).comment(_COMMENTS[key])
    if "users" in toml:
        toml["users"].item("attributes").comment(_USER_ATTRIBUTES_COMMENT)
    for shelf in toml.get("shelves", {}).values():
        shelf.item("kind").comment(_SHELF_COMMENTS[shelf["kind"]])
    logs = toml["logs"]
    if "target" in document.get("events", {}):
        logs.item("event").comment(_FUNNEL_COMMENT)
    notes = {}
    if "time" not in logs:
        notes["time"] = "No time column was found, so evaluation will use a random split."
    for key, reason in doubts.items():
        notes[key] = f"CHECK: {''.join(filter(str.isprintable, reason))}"
    for key, note in notes.items():
        if key in logs:
            logs.item(key).comment(note)
        else:
            logs.add(tomlkit.comment(f'{key} = "..."  # {note}'))
    return tomlkit.dumps(toml)
