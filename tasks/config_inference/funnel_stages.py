"""Recognition of a conversion funnel's stages by the names of a log's event types."""

import re
from collections.abc import Iterable
from enum import IntEnum

from nightrec.tasks.config_inference.column_names import split_words


class Stage(IntEnum):
    """A stage of a funnel. Its value is the weight that `init` proposes for its event types."""

    VIEW = 1
    WISHLIST = 2
    CART = 3
    CHECKOUT = 4
    PURCHASE = 5


_PRODUCT = "((product|item|content|page)s?)?"
_CART = "(shopping)?(cart|basket|bag)s?"
# Matched against a type's lower-case words, concatenated: `addtocart` equals `Add To Cart`.
_STAGE_PATTERNS = {
    Stage.VIEW: re.compile(
        f"{_PRODUCT}(details?)?(view|click|select)(s|ed)?{_PRODUCT}(details?)?"
        f"|{_PRODUCT}details?|i?pv"
    ),
    Stage.WISHLIST: re.compile(
        f"{_PRODUCT}(add(ed)?(to)?)?(wish(list)?(ed)?|fav(ou?rite[sd]?)?)(add(ed)?)?"
    ),
    Stage.CART: re.compile(
        f"{_PRODUCT}(add(ed)?{_PRODUCT}(to|2)?)?{_CART}(add(ed)?)?|{_PRODUCT}add(ed)?{_PRODUCT}|atc"
    ),
    Stage.CHECKOUT: re.compile(
        "(begin|start(ed)?|initiated?)?checkouts?(started|progress)?|add(payment|shipping)info"
    ),
    Stage.PURCHASE: re.compile(
        f"(ecommerce|completed?|placed?)?{_PRODUCT}"
        f"(purchase[sd]?|buy|bought|transactions?|order(s|ed)?|sales?){_PRODUCT}(completed?|placed)?"
        "|checkoutcompleted?|conversion"
    ),
}
# A list or a promotion shows items that the user did not choose.
_LIST_VIEW = re.compile(
    f"view(ed)?({_PRODUCT}list|promotion|searchresults)|({_PRODUCT}list|promotion)view(ed)?"
)


def find_stages(event_types: Iterable[str]) -> dict[str, Stage]:
    """Return the stage of each recognized type in `event_types`, in the order of the stages.

    The result is empty unless the types form a funnel, which needs two stages, one of them a cart
    or a later stage. A checkout and a purchase alone are not a funnel.
    """
    names = sorted(event_types)
    stages = {
        name: stage
        for stage, pattern in _STAGE_PATTERNS.items()
        for name in names
        if pattern.fullmatch(_concatenate_words(name))
    }
    distinct_stages = set(stages.values())
    is_funnel = len(distinct_stages) > 1 and min(distinct_stages) <= Stage.CART <= max(
        distinct_stages
    )
    return stages if is_funnel else {}


def select_types(stages: dict[str, Stage], *selected_stages: Stage) -> list[str]:
    """Return the event types of `stages` that belong to one of `selected_stages`."""
    return [name for name, stage in stages.items() if stage in selected_stages]


def is_list_view(event_type: str) -> bool:
    """Return whether `event_type` is the display of a list of items, such as `view_item_list`."""
    return bool(_LIST_VIEW.fullmatch(_concatenate_words(event_type)))


def _concatenate_words(name: str) -> str:
    return "".join(split_words(name))
