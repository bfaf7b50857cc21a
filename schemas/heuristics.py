"""The manifest's records of what the heuristics affected, and of the lists' concentration."""

from pydantic import BaseModel

_MAX_SLOT_FRACTION = 0.5  # A group of items that fills more of the slots can cause a warning.


class FeedbackCounts(BaseModel):
    """The users and events of a fold that training excluded or down-weighted.

    Attributes:
        like_rating: The lowest rating that is a positive interaction, configured or inferred.
            None if the log has no ratings.
        low_rating_events: The number of events with a rating below `like_rating`.
        bot_users: The number of accounts in shilling rings, on which no member trains.
        bot_events: The number of events of those accounts.
        down_weighted_users: The number of other accounts whose influence was limited.
        down_weighted_events: The number of events of those accounts.
    """

    like_rating: float | None = None
    low_rating_events: int = 0
    bot_users: int = 0
    bot_events: int = 0
    down_weighted_users: int = 0
    down_weighted_events: int = 0


class HeuristicCounts(FeedbackCounts):
    """The numbers of users, events and items that each heuristic affected.

    Attributes:
        discontinued_items: The number of items that are excluded from the main list because their
            events have stopped.
        unavailable_items: The number of items that are excluded by `items.available`, including
            those with a blank value or no row.
    """

    discontinued_items: int = 0
    unavailable_items: int = 0


class GroupFractions(BaseModel):
    """The exposure of a group of items, beside its demand.

    Attributes:
        slot_fraction: The fraction of the lists' rows that have an item of the group.
        event_fraction: The fraction of the recent positive events that are on the group's items.
        top_item: The id of the group's most frequently listed item.
    """

    slot_fraction: float
    event_fraction: float
    top_item: str

    @property
    def is_excessive(self) -> bool:
        """Whether the group fills most slots, and a larger fraction than of the events."""
        return self.slot_fraction > max(_MAX_SLOT_FRACTION, self.event_fraction)


class Concentration(BaseModel):
    """The concentration of a set of lists on a few items.

    Attributes:
        top_items: The ten most frequently listed items.
        top_category: The most frequently listed category. None without `items.category`.
    """

    top_items: GroupFractions
    top_category: GroupFractions | None = None
