"""A simulated shop with a conversion funnel: sessions of views, carts and purchases.

Each view is the user's choice among a few shown items. After the first view of a session, most of
those are links of the previous item. Adding an item to the cart often leads to its complement, in
another category. A session's cart is purchased whole or abandoned, and a registered user may return
to purchase an abandoned cart. An anonymous visitor has one session, under an id of its own.
"""

from datetime import UTC, datetime, time
from functools import cached_property
from typing import override

import numpy as np
import polars as pl
from scipy import special

from nightrec.recmodels.data.simulator import BaseShop, compute_weekday_factor, draw_ratings

VISITOR_ID_PREFIX = "v"

_VISITOR_SESSION_FRACTION = 0.5
_MEAN_SESSION_VIEWS = 4
_MAX_SESSION_VIEWS = 20
_SHOWN_ITEMS_PER_VIEW = 3
_LINKS_PER_ITEM = 4
_LINK_PROBABILITY = 0.7  # The probability that a shown item is a link of the previous item.
_MAX_CART_PROBABILITY = 0.4  # A view's cart probability is this times the user's preference.
_COMPLEMENT_VIEW_PROBABILITY = 0.6  # The probability that a cart is followed by its complement.
_COMPLEMENT_CART_PROBABILITY = 0.6
_CHECKOUT_PROBABILITY = 0.55
_RECOVERY_PROBABILITY = 0.4  # The probability that a registered user buys an abandoned cart later.
_MAX_RECOVERY_DELAY_DAYS = 5
_RATING_PROBABILITY = 0.5  # The probability that a purchase has a rating.
_VIEW_SECONDS = 60  # The interval between the views of a session.
_CART_DELAY_SECONDS = 20  # From a view to its cart event.
_LAST_SESSION_START_SECONDS = 85_000  # After midnight, so that a session ends on the same day.
# These distinguish the seeds of the random streams from those of `SimulatedShop`.
_CATALOGUE_STREAM = 1
_SESSION_STREAM = 2


class FunnelShop(BaseShop):
    """A shop whose events are the views, carts and purchases of users and anonymous visitors.

    The user table has only the registered users. A visitor's id starts with `VISITOR_ID_PREFIX`.
    """

    @cached_property
    def links(self) -> np.ndarray:
        """The items of the same category that each item's page shows, of shape (items, links)."""
        rng = np.random.default_rng([self.seed, 0, _CATALOGUE_STREAM])
        categories = np.repeat(self.category[:, None], _LINKS_PER_ITEM, axis=1)
        return self._draw_category_items(categories, rng)

    @cached_property
    def complements(self) -> np.ndarray:
        """The item of the next category that is bought with each item, of shape (items,)."""
        rng = np.random.default_rng([self.seed, 1, _CATALOGUE_STREAM])
        return self._draw_category_items((self.category + 1) % (self.category[-1] + 1), rng)

    @override
    def simulate_day(self, day: int, impressions: bool = False) -> pl.DataFrame:
        """Simulate the events of the UTC day with index `day`.

        Args:
            day: The index of the day. The log's days are `range(size.days)`.
            impressions: Whether to include the shown items that were not viewed.

        Returns:
            The columns `user`, `item`, `time`, `event` and `session`, sorted by time, and `order`,
            `revenue` and `rating`, which are null except in purchases.
        """
        views = self._get_views(day)
        carts = views.filter("is_carted")
        recovered_carts = self._get_recovered_carts(day)
        purchases = pl.concat([carts.filter("is_checked_out"), recovered_carts])
        purchase_columns = {
            "order": "o" + pl.col("session"),
            "revenue": pl.col("price"),
            "rating": pl.col("score"),
        }
        events_by_type = {
            "view": pl.concat([views, recovered_carts]),
            "cart": carts.with_columns(pl.col("second") + _CART_DELAY_SECONDS),
            "purchase": purchases.with_columns(second="checkout_second", **purchase_columns),
        }
        if impressions:
            shown = views.explode("shown").filter(pl.col("shown") != pl.col("item"))
            shown = shown.unique(["session", "step", "shown"], maintain_order=True)
            events_by_type["impression"] = shown.with_columns(item="shown")
        events = pl.concat(
            (
                rows.drop("shown").with_columns(event=pl.lit(event_type))
                for event_type, rows in events_by_type.items()
            ),
            how="diagonal",
        )
        midnight = datetime.combine(self.get_date(day), time(), UTC)
        events = events.with_columns(
            item=self.item_ids.gather(events["item"]), time=midnight + pl.duration(seconds="second")
        )
        events = events.select("user", "item", "time", "event", "session", *purchase_columns)
        return events.sort("time", maintain_order=True)

    @cached_property
    def _views_by_day(self) -> dict[int, pl.DataFrame]:
        """The cached results of `_simulate_views`, which later days read for abandoned carts."""
        return {}

    def _get_views(self, day: int) -> pl.DataFrame:
        if day not in self._views_by_day:
            self._views_by_day[day] = self._simulate_views(day)
        return self._views_by_day[day]

    def _get_recovered_carts(self, day: int) -> pl.DataFrame:
        """Return the abandoned cart rows that are purchased on `day`, each in a new session."""
        first_day = max(0, day - _MAX_RECOVERY_DELAY_DAYS)
        views = pl.concat(map(self._get_views, range(first_day, day + 1)))
        carts = views.filter("is_carted", recovery_day=day)
        return carts.with_columns(pl.col("session") + "r")

    def _simulate_views(self, day: int) -> pl.DataFrame:
        """Return a row for each view of the sessions that start on `day`, with their outcomes."""
        rng = np.random.default_rng([self.seed, day, _SESSION_STREAM])
        mean_session_count = self.size.clicks / (_MEAN_SESSION_VIEWS * self.size.days)
        session_count = rng.poisson(mean_session_count * compute_weekday_factor(day))
        # A visitor has the preferences of a randomly drawn user.
        users = self._draw_users(session_count, rng)
        views = self._draw_views(users, day, rng)
        sessions = self._draw_sessions(users, day, rng)

        items = views["item"].to_numpy()
        ratings = draw_ratings(views["logit"].to_numpy(), rng)
        is_rated = rng.random(len(items)) < _RATING_PROBABILITY
        view_count = pl.len().over("session")
        return views.hstack(sessions[views["session_index"]]).with_columns(
            is_carted=pl.col("is_carted")
            & (pl.col("is_carted").cum_sum().over("session", "item") == 1),
            second=pl.col("start_second") + pl.col("step") * _VIEW_SECONDS,
            checkout_second=pl.col("start_second") + view_count * _VIEW_SECONDS,
            price=self._prices[items],
            score=pl.Series(np.where(is_rated, ratings, np.nan), nan_to_null=True).cast(pl.Int8),
        )

    def _draw_sessions(self, users: np.ndarray, day: int, rng: np.random.Generator) -> pl.DataFrame:
        """Draw the ids, the start time and the cart's outcome of a session for each of `users`."""
        count = len(users)
        is_visitor = rng.random(count) < _VISITOR_SESSION_FRACTION
        is_checked_out = rng.random(count) < _CHECKOUT_PROBABILITY
        is_recovered = ~is_visitor & ~is_checked_out & (rng.random(count) < _RECOVERY_PROBABILITY)
        recovery_days = day + 1 + rng.integers(_MAX_RECOVERY_DELAY_DAYS, size=count)
        suffixes = f"{day}-" + pl.int_range(count, eager=True).cast(pl.String)
        visitor_ids = VISITOR_ID_PREFIX + suffixes
        return pl.DataFrame(
            {
                "user": visitor_ids.zip_with(pl.Series(is_visitor), self.user_ids.gather(users)),
                "session": "s" + suffixes,
                "start_second": rng.integers(_LAST_SESSION_START_SECONDS, size=count),
                "is_checked_out": is_checked_out,
                "recovery_day": np.where(is_recovered, recovery_days, -1),
            }
        )

    def _draw_views(self, users: np.ndarray, day: int, rng: np.random.Generator) -> pl.DataFrame:
        """Draw the views of a session for each of `users`, one step of all sessions at a time."""
        sessions = np.arange(len(users))
        items = np.zeros(len(users), np.int64)  # The previous item of each of `sessions`.
        is_complement = np.zeros(len(users), bool)
        is_launched = self._launch_days <= day
        steps = []
        for step in range(_MAX_SESSION_VIEWS):
            shown_users = np.repeat(users[sessions], _SHOWN_ITEMS_PER_VIEW)
            shown = self._draw_shown_items(shown_users, day, rng).reshape(-1, _SHOWN_ITEMS_PER_VIEW)
            if step:
                links = self.links[items[:, None], rng.integers(_LINKS_PER_ITEM, size=shown.shape)]
                is_link = (rng.random(shown.shape) < _LINK_PROBABILITY) & is_launched[links]
                shown = np.where(is_link, links, shown)
                shown[is_complement] = self.complements[items[is_complement], None]
            shown_logits = self._compute_logits(shown_users, shown.ravel()).reshape(shown.shape)
            # The Gumbel-max trick samples from the softmax of the logits.
            choices = (shown_logits + rng.gumbel(size=shown.shape)).argmax(axis=1)
            rows = np.arange(len(sessions))
            items = shown[rows, choices]
            logits = shown_logits[rows, choices]
            cart_probabilities = _MAX_CART_PROBABILITY * special.expit(logits)
            cart_probabilities[is_complement] = _COMPLEMENT_CART_PROBABILITY
            is_carted = rng.random(len(rows)) < cart_probabilities
            step_columns: dict[str, np.ndarray] = {
                "session_index": sessions,
                "step": np.full_like(rows, step),
            }
            step_columns |= {"item": items, "shown": shown, "logit": logits, "is_carted": is_carted}
            steps.append(step_columns)

            is_active = rng.random(len(rows)) > 1 / _MEAN_SESSION_VIEWS
            is_complement = is_carted & ~is_complement & is_launched[self.complements[items]]
            is_complement &= rng.random(len(rows)) < _COMPLEMENT_VIEW_PROBABILITY
            sessions = sessions[is_active]
            items = items[is_active]
            is_complement = is_complement[is_active]
        return pl.DataFrame(
            {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
        )

    def _draw_category_items(self, categories: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw one item uniformly from each of `categories`, in an array of the same shape."""
        starts = np.searchsorted(self.category, categories)
        return rng.integers(starts, np.searchsorted(self.category, categories, "right"))
