"""A simulated shop of any size, whose true preference and exposure probabilities are known.

Each visit generates impressions for one user. Exposure favours items that are in season, that are
promoted in the user's region, and that are in the user's favourite categories. The user clicks a
shown item with a probability that is computed from latent user and item factors.
`funnel_simulator.py` generates views, carts and purchases for the same users and items.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import override

import numpy as np
import polars as pl
from scipy import special

from nightrec.recmodels.kernels import split_into_slices

_REGIONS = ("north", "east", "south", "west")
_CATEGORY_NAMES = (
    *("mug", "lamp", "scarf", "kettle", "notebook", "planter"),
    *("rug", "candle", "clock", "basket", "apron", "vase"),
)
# An item's style is the name of its largest latent factor.
_STYLE_NAMES = ("Amber", "Slate", "Linen", "Oak", "Coral", "Moss", "Indigo", "Brass")
_FACTOR_COUNT = len(_STYLE_NAMES)
_DEFAULT_END = date(2026, 1, 1)
_ITEMS_PER_CATEGORY = 100  # In a shop that is too large for `_CATEGORY_NAMES` alone.
_FAVOURITE_CATEGORY_COUNT = 2
_NEW_ITEM_FRACTION = 0.3  # The items that launch during the log.
_IMPRESSIONS_PER_VISIT = 12
_BROWSING_PROBABILITY = 0.6  # The probability that an impression is of a favourite category.
_RATING_PROBABILITY = 0.4  # The probability that a click has a rating.
_WEEKLY_AMPLITUDE = 0.2  # The relative variation of the number of visits over a week.
_SEASON_AMPLITUDE = 4  # The exposure that an item gains at its peak, relative to off season.
_SEASON_WIDTH_DAYS = 12
_MIN_EXPOSURE_WEIGHT = 1e-9  # Keeps the weights of a category with no launched item positive.
_LAST_VISIT_START_SECONDS = 85_000  # After midnight, so that a visit ends on the same day.
_VISIT_SECONDS = 900
_CALIBRATION_IMPRESSIONS = 50_000  # The sample size for estimating the click rate.
_BLOCK_SIZE = 1 << 16  # Impressions whose factors are gathered at once.


@dataclass(frozen=True)
class ShopSize:
    """The size of a simulated shop.

    Attributes:
        users: The number of users, some of whom may have no event.
        items: The number of items.
        clicks: The approximate number of clicks, or of a funnel's views, over all days.
        days: The length of the log in days.
    """

    users: int = 2000
    items: int = 600
    clicks: int = 60_000
    days: int = 120


class BaseShop(ABC):
    """The users and items of a deterministic simulation. A subclass generates their events.

    Args:
        size: The size of the shop, by default `ShopSize()`.
        seed: The seed of all random draws.
        skew: The standard deviation of the items' log promotion weights. A higher value lowers the
            smallest propensities.
        end: The day after the last day of the log.

    Attributes:
        user_ids: Sorted text of shape (users,). The methods take indices into `user_ids`.
        item_ids: Sorted text of shape (items,).
        category: Each item's category index, in ascending order.
    """

    def __init__(
        self,
        size: ShopSize | None = None,
        seed: int = 0,
        skew: float = 1.0,
        end: date = _DEFAULT_END,
    ) -> None:
        size = size or ShopSize()
        self.size = size
        self.seed = seed
        self.end = end
        self.user_ids = _generate_ids("u", size.users)
        self.item_ids = _generate_ids("i", size.items)
        category_count = max(len(_CATEGORY_NAMES), size.items // _ITEMS_PER_CATEGORY)
        category_count = min(category_count, size.items)
        self.category = np.arange(size.items) * category_count // size.items
        rng = np.random.default_rng(seed)

        # Preference: item factors cluster by category, and user factors by favourite category.
        centroids = rng.normal(size=(category_count, _FACTOR_COUNT))
        item_noise = rng.normal(size=(size.items, _FACTOR_COUNT))
        self._item_factors = (0.7 * centroids[self.category] + 0.7 * item_noise).astype(np.float32)
        self._favourite_categories = rng.integers(
            category_count, size=(size.users, _FAVOURITE_CATEGORY_COUNT)
        )
        user_factors = 0.4 * rng.normal(size=(size.users, _FACTOR_COUNT))
        user_factors += 0.25 * centroids[self._favourite_categories].sum(axis=1)
        self._user_factors = user_factors.astype(np.float32)
        self._item_biases = rng.normal(-2.0, 0.5, size.items).astype(np.float32)

        # Exposure, which does not depend on an item's factors or bias.
        self._user_activity = rng.lognormal(0, 0.8, size.users)
        self._user_regions = rng.integers(len(_REGIONS), size=size.users)
        global_promotion = rng.lognormal(0, skew, size.items)
        regional_promotion = rng.lognormal(0, 0.7 * skew, (len(_REGIONS), size.items))
        self._promotion_weights = global_promotion * regional_promotion
        is_new = rng.random(size.items) < _NEW_ITEM_FRACTION
        self._launch_days = np.where(is_new, rng.uniform(0, size.days, size.items), -1)
        self._peak_days = np.maximum(self._launch_days, rng.uniform(0, size.days, size.items))

        self._prices = rng.lognormal(2.5, 0.6, size.items).round(2)

    def compute_preference(self, users: np.ndarray) -> np.ndarray:
        """Return the probability of a click given an impression, of shape (users, items)."""
        return special.expit(self._user_factors[users] @ self._item_factors.T + self._item_biases)

    @abstractmethod
    def simulate_day(self, day: int, impressions: bool = False) -> pl.DataFrame:
        """Simulate the events of the UTC day with index `day`, sorted by time."""

    def simulate_events(self, impressions: bool = False) -> pl.DataFrame:
        """Return the concatenated results of `simulate_day` for all days."""
        return pl.concat(self.simulate_day(day, impressions) for day in range(self.size.days))

    def get_date(self, day: int) -> date:
        """Return the calendar date of the day index `day`."""
        return self.end - timedelta(self.size.days - day)

    def build_item_table(self) -> pl.DataFrame:
        """Return the columns `item`, `title`, `category`, `look` and `price`."""
        categories = [_format_category(index) for index in self.category.tolist()]
        styles = [_STYLE_NAMES[factor] for factor in self._item_factors.argmax(axis=1)]
        titles = [f"{styles[i]} {categories[i]} no. {i}" for i in range(self.size.items)]
        return pl.DataFrame(
            {
                "item": self.item_ids,
                "title": titles,
                "category": categories,
                "look": styles,
                "price": self._prices,
            }
        )

    def build_user_table(self) -> pl.DataFrame:
        """Return the columns `user` and `region`."""
        return pl.select(user=self.user_ids, region=pl.Series(_REGIONS).gather(self._user_regions))

    def _compute_logits(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return the click logit of each pair in the parallel arrays `users` and `items`."""
        dot_products = np.empty(len(users))
        for block in split_into_slices(len(users), _BLOCK_SIZE):
            user_factors = self._user_factors[users[block]]
            item_factors = self._item_factors[items[block]]
            dot_products[block] = np.einsum("ij,ij->i", user_factors, item_factors)
        return dot_products + self._item_biases[items]

    def _compute_exposure_weights(self, day: int) -> np.ndarray:
        """Return the unnormalized item sampling weights on `day`, of shape (regions, items)."""
        peak_distances = (day - self._peak_days) / _SEASON_WIDTH_DAYS
        season_factors = 1 + _SEASON_AMPLITUDE * np.exp(-(peak_distances**2))
        season_factors[self._launch_days > day] = 0
        return self._promotion_weights * (season_factors + _MIN_EXPOSURE_WEIGHT)

    def _draw_users(self, count: int, rng: np.random.Generator) -> np.ndarray:
        probabilities = self._user_activity / self._user_activity.sum()
        return rng.choice(self.size.users, count, p=probabilities)

    def _draw_shown_items(
        self, users: np.ndarray, day: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draw one item for each entry of `users`, by inverse transform sampling.

        One cumulative table covers all regions. Each draw is limited to the range of the user's
        region, and when browsing to the range of one favourite category.
        """
        cumulative_weights = np.insert(self._compute_exposure_weights(day).cumsum(), 0, 0)
        favourite_indices = rng.integers(_FAVOURITE_CATEGORY_COUNT, size=len(users))
        categories = self._favourite_categories[users, favourite_indices]
        is_browsing = rng.random(len(users)) < _BROWSING_PROBABILITY
        category_bounds = np.searchsorted(self.category, np.arange(self.category[-1] + 2))
        offsets = self._user_regions[users] * self.size.items
        starts = offsets + np.where(is_browsing, category_bounds[categories], 0)
        stops = offsets + np.where(is_browsing, category_bounds[categories + 1], self.size.items)
        points = rng.uniform(cumulative_weights[starts], cumulative_weights[stops])
        indices = np.searchsorted(cumulative_weights, points, "right") - 1
        return np.clip(indices, starts, stops - 1) - offsets


class SimulatedShop(BaseShop):
    """A shop whose events are impressions and clicks, with known exposure probabilities."""

    def compute_exposure(self, users: np.ndarray) -> np.ndarray:
        """Return the probability of at least one impression in the log, of shape (users, items)."""
        total_impressions = self._visits_per_day * _IMPRESSIONS_PER_VISIT
        activity = self._user_activity
        daily_impressions = total_impressions * activity[users] / activity.sum()
        # Of shape (regions, items), summed over the days.
        catalogue_fractions = np.zeros(self._promotion_weights.shape)
        category_fractions = np.zeros(self._promotion_weights.shape)
        for day in range(self.size.days):
            weights = self._compute_exposure_weights(day)
            catalogue_fractions += weights / weights.sum(axis=1, keepdims=True)
            category_totals = np.array([np.bincount(self.category, row) for row in weights])
            category_fractions += weights / category_totals[:, self.category]
        favourite_fractions = (self._favourite_categories[users, :, None] == self.category).mean(1)
        regions = self._user_regions[users]
        exposure_fractions = (1 - _BROWSING_PROBABILITY) * catalogue_fractions[regions]
        exposure_fractions += (
            _BROWSING_PROBABILITY * favourite_fractions * category_fractions[regions]
        )
        return 1 - np.exp(-daily_impressions[:, None] * exposure_fractions)

    @override
    def simulate_day(self, day: int, impressions: bool = False) -> pl.DataFrame:
        """Simulate the events of the UTC day with index `day`.

        Args:
            day: The index of the day, in `range(size.days)`.
            impressions: Whether to include the impressions that were not clicked.

        Returns:
            The columns `user`, `item`, `time`, `event` and `rating`, sorted by time.
        """
        rng = np.random.default_rng([self.seed, day])
        visit_count = rng.poisson(self._visits_per_day * compute_weekday_factor(day))
        users = np.repeat(self._draw_users(visit_count, rng), _IMPRESSIONS_PER_VISIT)
        visit_starts = rng.integers(_LAST_VISIT_START_SECONDS, size=visit_count)
        seconds = np.repeat(visit_starts, _IMPRESSIONS_PER_VISIT)
        seconds += rng.integers(_VISIT_SECONDS, size=len(users))
        items = self._draw_shown_items(users, day, rng)
        logits = self._compute_logits(users, items)
        is_clicked = rng.random(len(users)) < special.expit(logits)
        ratings = draw_ratings(logits, rng)
        is_rated = is_clicked & (rng.random(len(users)) < _RATING_PROBABILITY)
        midnight = datetime.combine(self.get_date(day), time(), UTC)
        events = pl.select(
            user=self.user_ids.gather(users),
            item=self.item_ids.gather(items),
            time=midnight + pl.duration(seconds=pl.lit(pl.Series(seconds))),
            event=pl.Series(["impression", "click"]).gather(is_clicked.astype(np.int8)),
            rating=pl.Series(np.where(is_rated, ratings, np.nan), nan_to_null=True).cast(pl.Int8),
        )
        if not impressions:
            events = events.filter(is_clicked)
        return events.sort("time", maintain_order=True)

    @cached_property
    def _visits_per_day(self) -> float:
        """The mean number of daily visits that yields about `size.clicks` clicks in total."""
        rng = np.random.default_rng(self.seed)
        users = self._draw_users(_CALIBRATION_IMPRESSIONS, rng)
        items = self._draw_shown_items(users, self.size.days // 2, rng)
        click_rate = float(special.expit(self._compute_logits(users, items)).mean())
        return self.size.clicks / (click_rate * _IMPRESSIONS_PER_VISIT * self.size.days)


def compute_weekday_factor(day: int) -> float:
    """Return the number of visits on the day index `day`, relative to the weekly mean."""
    return float(1 + _WEEKLY_AMPLITUDE * np.sin(day * 2 * np.pi / 7))


def draw_ratings(logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a rating from 1 to 5 for each of the preference `logits`."""
    return np.clip(np.round(3.4 + 0.5 * logits + rng.normal(0, 0.7, len(logits))), 1, 5)


def _format_category(index: int) -> str:
    """Return the name of category `index`, with a numeric suffix beyond `_CATEGORY_NAMES`."""
    suffix, name_index = divmod(index, len(_CATEGORY_NAMES))
    return f"{_CATEGORY_NAMES[name_index]}{suffix or ''}"


def _generate_ids(prefix: str, count: int) -> pl.Series:
    """Return `count` ids with `prefix`, zero-padded so that text order equals numeric order."""
    numbers = pl.int_range(count, eager=True).cast(pl.String).str.zfill(len(str(count)))
    return (prefix + numbers).alias("id")
