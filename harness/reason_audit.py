"""An audit of published reasons against raw events, by the definitions in docs/shelves.md.

It imports nothing from nightrec, so that it shares no mistake with the code that it checks.
"""

import math
import re
from collections import defaultdict
from datetime import timedelta
from functools import cache
from zoneinfo import ZoneInfo

import polars as pl

VERBS_BY_TYPE = {"view": "viewed", "cart": "added to cart", "purchase": "bought", "buy": "bought"}
DAY = timedelta(days=1)

# A kind's name is also the suffix of the `ReasonAuditor` method that checks it.
PATTERNS = {
    "own_events": (
        r"(?P<verb>viewed|added to cart|bought|ordered|used)"
        r"(?: (?P<count>[\d,]+) times, last)? on (?P<date>\d+ \w+(?: \d{4})?)"
    ),
    "in_history": r"in this history",
    "held_before": r"held before",
    "rising": r"rising: (?P<factor>\d+) times its usual rate(?:, and (?P<other_reason>.+))?",
    "new": r"new",
    "popular_lately": r"popular lately",
    "popular_overall": r"popular overall",
    "popular_in": r"popular in (?P<group>.+)",
    "goes_with": r"goes with (?P<label>.+)",
    "often_follows": r"often follows (?P<label>.+)",
    "often_taken_with": r"often taken with (?P<label>.+)",
    "taken_with_items_like": r"taken with items like (?P<label>.+)",
    "described_like": r"described like (?P<label>.+)",
    "similar_histories": r"liked by people with similar histories",
    "has_interacted_with": r"has interacted with (?P<label>.+)",
    "active_lately": r"active lately",
    "featured": r"featured",
}


def parse_reason(reason):
    """Return the kind of `reason` and its fields, or raise `ValueError` for an unknown kind."""
    for kind, pattern in PATTERNS.items():
        if match := re.fullmatch(pattern, reason, re.DOTALL):
            return kind, match.groupdict()
    raise ValueError(f"The reason {reason!r} is of no known kind.")


def find_popular_items(interactions):
    counts = interactions.group_by("item").agg(users=pl.col("user").n_unique())
    users = pl.col("users")
    return set(counts.filter(users >= 5, users >= users.mean())["item"])


def find_holding_ends(events, reversals):
    """Return each user and item's `end`: the time of the last reversal that left no quantity.

    With a `quantity` column, `events` must have only purchases and reversals for such a pair.
    """
    quantity = pl.col("quantity") if "quantity" in events else pl.lit(None, pl.Float64)
    rows = events.select(
        "user", "item", "time", is_reversal=pl.col("event").is_in(reversals), quantity=quantity
    )
    balances = defaultdict(float)
    ends = {}
    for user, item, time, is_reversal, quantity in rows.sort("time", "is_reversal").iter_rows():
        if not is_reversal:
            balances[user, item] += quantity or 0
            continue
        sold_quantity = abs(quantity or math.inf)
        balances[user, item] -= sold_quantity
        if balances[user, item] < 1e-5 * sold_quantity:
            balances[user, item] = 0
            ends[user, item] = time
    schema = {"user": pl.String, "item": pl.String, "end": events.schema["time"]}
    return pl.DataFrame([(*pair, time) for pair, time in ends.items()], schema, orient="row")


class ReasonAuditor:
    """Recomputes reasons from the events of a log with timestamps.

    Args:
        events: The columns `user`, `item`, `time` and `is_interaction`, and optionally `event`,
            `quantity`, `order` and `group`. Times have a time zone, and no row is a duplicate.
        cutoff: The start of the release's as-of date.
        items: The column `item`, and optionally `title`, `category` and `is_featured`.
        time_scale: The log's time scale.
        timezone: The config's time zone.
        reversals: The event types that end a holding.
    """

    def __init__(self, events, cutoff, items, time_scale=1.0, timezone="UTC", reversals=()):
        events = events.filter(pl.col("time") < cutoff)
        age = (cutoff - pl.col("time")).dt.total_microseconds() / (DAY / timedelta(microseconds=1))
        events = events.with_columns(age=age, day=age.ceil())
        self.scale = min(time_scale, 1)
        self.timezone = ZoneInfo(timezone)
        self.items = items.rows_by_key("item", named=True, unique=True)
        self.item_ages = dict(events.group_by("item").agg(pl.col("age").max()).rows())
        self.log_age = events["age"].max()

        interactions = events.filter("is_interaction")
        if reversals:
            interactions = interactions.filter(~pl.col("event").is_in(reversals))
        basket = pl.col("day").cast(pl.String)
        if "order" in events:
            basket = pl.coalesce("order " + pl.col("order"), basket)
        self.interactions = interactions.with_columns(basket=basket)
        histories = self.interactions
        self.ended_holdings = set()
        if reversals:
            holding_ends = find_holding_ends(events, reversals)
            self.ended_holdings = set(holding_ends.select("user", "item").rows())
            histories = histories.join(holding_ends, ["user", "item"], "left")
            histories = histories.filter(pl.col("end").is_null() | (pl.col("time") > pl.col("end")))
        self.user_count = interactions["user"].n_unique()
        self.popular_overall = find_popular_items(interactions)
        self.popular_lately = find_popular_items(self.select_recent(interactions, 14))
        self.get_item_events = cache(lambda item: self.interactions.filter(item=item))
        self.get_user_events = cache(lambda user: histories.filter(user=user))
        self.get_item_users = cache(lambda item: set(self.get_item_events(item)["user"]))
        self.get_popular_in_group = cache(
            lambda group: find_popular_items(
                self.select_recent(interactions.filter(group=group), 90)
            )
        )

    def audit_rows(self, rows):
        """Return `rows` with the columns `kind` and `is_true`.

        Args:
            rows: The columns `item_id`, `because` and `reason`, and the list's key: `user_id`,
                `with_item_id`, `group` or, for an anonymous user, `history`.

        Raises:
            ValueError: If a reason is of no known kind.
        """
        results = [self.check_row(row) for row in rows.iter_rows(named=True)]
        schema = {"kind": pl.String, "is_true": pl.Boolean}
        return rows.hstack(pl.DataFrame(results, schema, orient="row"))

    def check_row(self, row):
        if row["reason"] is None:
            return "absent", not row["because"]
        kind, fields = parse_reason(row["reason"])
        is_true = getattr(self, f"check_{kind}")(row, **fields)
        return kind, is_true and set(row["because"]) <= self.get_history(row)

    def check_held_before(self, row):
        return (row["user_id"], row["item_id"]) in self.ended_holdings

    def check_own_events(self, row, verb, count, date):
        events = self.get_user_events(row["user_id"]).filter(item=row["item_id"])
        if verb == "ordered":
            events = events.filter(pl.col("quantity") > 0)
        elif verb != "used":
            verbs = pl.col("event").replace_strict(VERBS_BY_TYPE, default=None)
            events = events.filter(verbs == verb)
        if events.is_empty():
            return False
        actual_count = events.height
        if "order" in events:
            actual_count = events["order"].drop_nulls().n_unique() + events["order"].null_count()
        last = events["time"].max().astimezone(self.timezone)
        dates = [f"{last.day} {last:%B %Y}"]
        if events["age"].min() < 365:
            dates.append(f"{last.day} {last:%B}")
        return actual_count == int((count or "1").replace(",", "")) and date in dates

    def check_in_history(self, row):
        return row["item_id"] in self.get_history(row)

    def check_rising(self, row, factor, other_reason):
        events = self.get_item_events(row["item_id"])
        recent_days = 7 * self.scale
        recent = self.select_recent(events, 7)
        earlier_days = self.item_ages.get(row["item_id"], 0) - recent_days
        if recent["user"].n_unique() < 20 or earlier_days < recent_days or int(factor) < 2:
            return False
        for days in (min(28 * self.scale, earlier_days), earlier_days):
            age = pl.col("age")
            usual = events.filter(age > recent_days, age <= recent_days + days + 1e-9)
            for count in (len, lambda frame: frame.n_unique(["user", "day"])):
                if count(recent) / recent_days + 1e-6 < int(factor) * count(usual) / days:
                    return False
        return not other_reason or self.check_row(row | {"reason": other_reason})[1]

    def check_new(self, row):
        age = self.item_ages.get(row["item_id"], math.inf)
        return age <= 30 * self.scale <= self.log_age - age

    def check_popular_lately(self, row):
        return row["item_id"] in self.popular_lately

    def check_popular_overall(self, row):
        return row["item_id"] in self.popular_overall

    def check_popular_in(self, row, group):
        return group == row["group"] and row["item_id"] in self.get_popular_in_group(group)

    def check_goes_with(self, row, label):
        return any(self.is_associated(row, item) for item in self.find_named_items(row, label))

    def check_often_follows(self, row, label):
        for item in self.find_named_items(row, label):
            pairs = self.join_events(row, item, ["user"])
            followers = pairs.filter(pl.col("time") > pl.col("time_right"))["user"]
            if followers.n_unique() >= 5 and self.is_associated(row, item):
                return True
        return False

    def check_often_taken_with(self, row, label):
        return any(
            self.join_events(row, item, ["user", "basket"])["user"].n_unique() >= 5
            for item in self.find_named_items(row, label)
        )

    def check_taken_with_items_like(self, row, label):
        for item in self.find_named_items(row, label):
            category = self.items[item].get("category")
            similar_items = [
                other
                for other, values in self.items.items()
                if category and values["category"] == category and other != row["item_id"]
            ]
            events = self.interactions.filter(pl.col("item").is_in(similar_items))
            pairs = self.get_item_events(row["item_id"]).join(events, ["user", "basket"])
            if pairs["user"].n_unique() >= 3:
                return True
        return False

    def check_described_like(self, row, label):
        first = self.items[row["item_id"]]
        for item in self.find_named_items(row, label):
            second = self.items[item]
            if first.get("category") and first["category"] == second["category"]:
                return True
            first_words, second_words = (
                set(re.findall(r"\w+", (values.get("title") or "").lower()))
                for values in (first, second)
            )
            required_count = max(min(len(first_words), len(second_words)) / 2, 1)
            if len(first_words & second_words) >= required_count:
                return True
        return False

    def check_similar_histories(self, row):
        history = self.get_history(row) - {row["item_id"]}
        count = sum(self.is_associated(row, item) for item in history)
        return count >= max(min(len(history), 2), 1)

    def check_has_interacted_with(self, row, label):
        return label in map(self.get_label, row["because"])

    def check_active_lately(self, row):
        return not self.select_recent(self.interactions.filter(user=row["user_id"]), 14).is_empty()

    def check_featured(self, row):
        return self.items[row["item_id"]]["is_featured"]

    def select_recent(self, events, days):
        return events.filter(pl.col("age") <= days * self.scale)

    def get_history(self, row):
        if row.get("user_id") is not None:
            return set(self.get_user_events(row["user_id"])["item"])
        return set(row.get("history") or [row.get("with_item_id")])

    def get_label(self, item):
        return self.items.get(item, {}).get("title") or item

    def find_named_items(self, row, label):
        """Return the items of `because` that have `label`, other than the listed item."""
        cited_items = set(row["because"]) - {row["item_id"]}
        return [item for item in cited_items if self.get_label(item) == label]

    def is_associated(self, row, item):
        first_users, second_users = map(self.get_item_users, (row["item_id"], item))
        shared_count = len((first_users & second_users) - {row.get("user_id")})
        expected = len(first_users) * len(second_users) / self.user_count
        return shared_count >= max(3, expected + 2 * math.sqrt(expected) - 1e-9)

    def join_events(self, row, item, keys):
        """Join the interactions of other users with the listed item to those with `item`."""
        listed_events = self.get_item_events(row["item_id"])
        listed_events = listed_events.filter(pl.col("user").ne_missing(row.get("user_id")))
        return listed_events.join(self.get_item_events(item), keys)
