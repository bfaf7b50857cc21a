"""The value types that members accept and return."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

_LOG_SCORE_OFFSET = np.float32(1e-4)  # Keeps the logarithm of a zero score finite.
_HOURS_PER_DAY = 24


class Between(NamedTuple):
    """The search range of a continuous setting. A discrete setting takes a list or a `range`.

    Attributes:
        low: The smallest value.
        high: The largest value.
        log: Whether to search on a logarithmic scale.
    """

    low: float
    high: float
    log: bool = True


class Size(NamedTuple):
    """The size of a data set, for estimating memory.

    Attributes:
        events: The number of events.
        users: The number of users.
        items: The number of items.
    """

    events: int
    users: int
    items: int


class IndexMapping(NamedTuple):
    """A mapping from the indices of a fold to those of an earlier fold.

    Attributes:
        users: For each user of the later fold, the index in the earlier fold, or `UNKNOWN`.
        items: For each item of the later fold, the index in the earlier fold, or `UNKNOWN`.
    """

    users: np.ndarray
    items: np.ndarray


class Feature(NamedTuple):
    """An input of the rankers.

    Rankers train on earlier cutoffs, so values must be comparable across cutoffs. A fraction or a
    ratio is comparable, and a raw count is not.

    Attributes:
        name: The column name, unique among all members' features. Explanations show it, and the
            rankers store it. docs/features.md lists the built-in names.
        values: One value for each user-item pair.
        is_monotonic: Whether the stack's trees must be non-decreasing in this feature.
        is_prior: Whether this is a log score that the stack mixes in directly, as a safeguard
            against a distribution shift that degrades the rankers' accuracy.
    """

    name: str
    values: np.ndarray | pl.Series
    is_monotonic: bool = False
    is_prior: bool = False

    @classmethod
    def from_scores(cls, name: str, scores: np.ndarray) -> Self:
        """Build a monotonic feature from the logarithm of `scores`, which are clipped at zero."""
        log_scores = np.log(np.maximum(scores, 0).astype(np.float32) + _LOG_SCORE_OFFSET)
        return cls(name, log_scores, is_monotonic=True)


class MemberExplanation(NamedTuple):
    """One member's contribution to an `Explanation`.

    Attributes:
        values: Machine-readable values, under keys that the member declares in `explains`.
        sentence: A human-readable summary of `values`.
        rows: The rows of a table to show below the sentence.
    """

    values: dict[str, Any]
    sentence: str
    rows: Sequence[Mapping[str, Any]] = ()


def format_period(days: float) -> str:
    """Format a period of `days` for the name of a feature, such as "6h" or "30d"."""
    return f"{days * _HOURS_PER_DAY:g}h" if days < 1 else f"{days:g}d"
