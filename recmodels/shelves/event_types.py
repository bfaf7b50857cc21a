"""Restricting a shelf to the event types in its `events`."""

from dataclasses import replace

import numpy as np

from nightrec.recmodels.data import Fold, UserBatch


def match_event_types(users: UserBatch, event_types: list[str]) -> np.ndarray:
    """Return booleans of shape (events,): whether the event has one of `event_types`."""
    if users.event_type is None:
        return np.zeros(len(users.item), bool)
    is_match = np.array([name in event_types for name in users.event_type_names], bool)
    return is_match[users.event_type]


def select_event_types(fold: Fold, event_types: list[str] | None) -> Fold:
    """Return `fold` with a zero strength for the events of other types. None selects all types.

    The flags are retained, so an event of another type still excludes a seen or returned item.
    Every selected event is a hit, regardless of `events.target`.
    """
    if event_types is None:
        return fold
    users = replace(fold.users.restrict_to_types(event_types), target_types=None)
    return replace(fold, users=users)
