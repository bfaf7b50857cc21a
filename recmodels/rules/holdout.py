"""A window's evaluation set: sampled users' histories at its cutoff, and their ground truth."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nightrec.recmodels.data.event_log import EventLog
from nightrec.recmodels.data.fold import Fold
from nightrec.recmodels.data.ground_truth import (
    GroundTruth,
    sample_window_interactions,
    sum_target_values,
)
from nightrec.recmodels.data.vocabulary import lookup_indices
from nightrec.recmodels.data.windows import Window
from nightrec.recmodels.kernels import get_entry_rows
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.policy import Policy
from nightrec.schemas import ModelConfig

_MAX_RATING_USERS = 20_000  # The maximum number of users whose ratings are held out.


@dataclass(frozen=True, eq=False)
class Holdout:
    """The fold, list rules and ground truth for evaluating a model on one window.

    Attributes:
        fold: The window's fold, with only the sampled known users.
        rules: The rules that members learn under, which omit the business rules and have a length
            of at least `evaluation.k`. `with_served_rules` replaces them.
        truth: The ground truth of the rows of `fold.users`.
        cold: The ground truth of a sample of cold-start users, who have no history.
        ratings: Three parallel arrays of ratings given in the window: the user's index in the
            complete fold, the item's index, and the rating. An index may be `UNKNOWN`.
    """

    fold: Fold
    rules: Rules
    truth: GroundTruth
    cold: GroundTruth
    ratings: tuple[np.ndarray, np.ndarray, np.ndarray]

    @classmethod
    def from_window(cls, log: EventLog, fold: Fold, window: Window, config: ModelConfig) -> Self:
        """Build the holdout of `window`, with up to `evaluation.max_users` users per group.

        The two groups are the known users and the cold-start users.
        """
        user_indices = lookup_indices(fold.users.ids, log.user_ids)
        item_indices = lookup_indices(fold.catalogue.ids, log.item_ids)
        item_count = fold.users.n_items
        k = config.evaluation.k

        known = sample_window_interactions(log, window.start, window.end, config)
        cold = sample_window_interactions(log, window.start, window.end, config, known_users=False)
        values = sum_target_values(log, known.users, known.liked, window.start, window.end)
        rating_users, rating_items, ratings = _sample_ratings(log, window)
        rules = Rules.from_settings(fold, config.lists)
        return cls(
            fold=fold.take(user_indices[known.users]),
            rules=replace(rules, length=max(rules.length, k)),
            truth=GroundTruth.from_log_indices(known.liked, item_indices, item_count, k, values),
            cold=GroundTruth.from_log_indices(cold.liked, item_indices, item_count, k),
            ratings=(user_indices[rating_users], item_indices[rating_items], ratings),
        )

    def with_served_rules(self, policy: Policy) -> Self:
        """Return a copy with every rule of the main list, and its published length.

        The rules read the current attribute values in `policy`, and not those at the cutoff.
        """
        return replace(self, rules=Rules.from_settings(self.fold, policy.setup.lists, policy))


def _sample_ratings(log: EventLog, window: Window) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return user indices, item indices and last ratings of a user sample of `log` in `window`."""
    active_users = np.empty(0, np.intp)
    if log.rating is not None:
        active_users = np.flatnonzero(log.users.has_events_between(window.start, window.end))
    step = len(active_users) // _MAX_RATING_USERS + 1
    users = log.users.take(active_users[::step]).filter_time_range(window.start, window.end)
    ratings = users.get_last_ratings()
    return users.rows[get_entry_rows(ratings)], ratings.indices, ratings.data
