"""Column names of the stored and published tables."""

import re
from typing import Literal

TypeName = Literal["integer", "number", "date", "boolean", "text", "tags"]

# Events.
USER = "user_id"
ITEM = "item_id"
TIME = "time"
RATING = "rating"
EVENT = "event"
WEIGHT = "weight"
EVENT_ID = "event_id"
ORDER = "order_id"
SESSION = "session"  # A 32-bit digest of the session id.
QUANTITY = "quantity"
VALUE = "value"
SHOWN = "shown"
CONTEXT_PREFIX = "context_"
NUMERIC_COLUMNS = (RATING, WEIGHT, QUANTITY, VALUE)
# The key of `[logs]` that maps each stored column. The order is that of the stored columns.
CONFIG_KEYS = frozendict(
    {
        USER: "user",
        ITEM: "item",
        TIME: "time",
        RATING: "rating",
        EVENT: "event",
        WEIGHT: "weight",
        EVENT_ID: "event_id",
        ORDER: "order",
        QUANTITY: "quantity",
        SHOWN: "shown",
        SESSION: "session",
        VALUE: "value",
    }
)

# Attribute tables.
TITLE = "title"
CATEGORY = "category"
AVAILABLE = "available"
LISTED = "listed"
ATTRIBUTE_PREFIX = "attribute_"

# Published lists.
RANK = "rank"
SCORE = "score"
SOURCE = "source"
BECAUSE = "because"
REASON = "reason"  # Also a column of the quarantine files.
SEGMENT = "segment"
SIMILAR_ITEM = "similar_item_id"
WITH_ITEM = "with_item_id"
LIST_COLUMNS = (ITEM, RANK, SCORE, SOURCE, BECAUSE, REASON, TITLE)

# Quarantine files.
FILE = "file"
ROW = "row"


def normalize_column_name(name: str) -> str:
    """Case-fold `name`, and remove whitespace, `_`, `-`, byte order marks and outer quotes."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).strip('"').casefold()
