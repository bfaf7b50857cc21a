"""NDCG@10 on the carts and purchases of known users, against a recently-viewed baseline.

Viewed items may be listed, and purchased items may not. The evaluator shares no code with nightrec.
"""

import argparse
import itertools
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
from scipy import sparse

from benchmarks.holdout import GAINS, PAIR
from benchmarks.logs import LOGS

WINDOW_DAYS = 14
MAX_COVISIT_HISTORY_ITEMS = 50
EVENT_TYPES = {  # The cart type and the purchase type.
    "rees46-electronics": ("cart", "purchase"),
    "retailrocket": ("addtocart", "transaction"),
}
DATES = {
    "rees46-electronics": ("2020-12-20", "2021-01-03", "2021-01-17", "2021-01-31", "2021-02-14"),
    "retailrocket": ("2015-07-10", "2015-07-24", "2015-08-07", "2015-08-21", "2015-09-04"),
}


class ConversionWindow:
    """The users with an event before `as_of`, and the items that they then cart or purchase.

    Attributes:
        user_ids: The sorted ids of the evaluated users.
    """

    def __init__(self, events, as_of, purchase_type):
        start = datetime.fromisoformat(as_of).replace(tzinfo=UTC)
        past = events.filter(pl.col("time") < start)
        is_in_window = pl.col("time").is_between(start, start + timedelta(WINDOW_DAYS), "left")
        hits = events.filter(is_in_window, pl.col("event") != "view")
        hits = hits.join(past, on="user_id", how="semi")
        hits = hits.join(past.filter(event=purchase_type), on=PAIR, how="anti")
        hits = hits.group_by("user_id").agg("item_id").sort("user_id")
        self.user_ids = hits["user_id"]
        self._hits = [set(items) for items in hits["item_id"].to_list()]

        all_user_ids = past["user_id"].unique().sort()
        item_ids = past["item_id"].unique().sort()
        self._item_ids = item_ids.to_numpy()
        self._rows = all_user_ids.search_sorted(self.user_ids).to_numpy()
        self._cells = (
            all_user_ids.search_sorted(past["user_id"]).to_numpy(),
            item_ids.search_sorted(past["item_id"]).to_numpy(),
        )
        self._age_days = (start - past["time"]).dt.total_seconds().to_numpy() / 86_400
        self._is_conversion = (past["event"] != "view").to_numpy()
        is_purchase = (past["event"] == purchase_type).to_numpy()
        self._purchases = self._sum_events(is_purchase)[self._rows]

    def score_lists(self, lists):
        """Return each user's NDCG@10 for `lists`, which are item ids aligned with `user_ids`."""
        ndcg = []
        for items, hits in zip(lists, self._hits, strict=True):
            dcg = sum(gain for gain, item in zip(GAINS, items, strict=False) if item in hits)
            ndcg.append(dcg / GAINS[: len(hits)].sum())
        return np.array(ndcg)

    def score_recently_viewed(self):
        """Return each user's NDCG@10 for the baseline, at its best setting on this window."""
        visits = self._sum_events(np.ones(len(self._age_days))).sign()
        visits = visits * (visits.sum(axis=1) <= MAX_COVISIT_HISTORY_ITEMS)[:, None]
        visits = sparse.csr_array(visits)
        visits.eliminate_zeros()
        covisits = visits.T @ self._sum_decayed_events(30, 3).sqrt()
        covisits = covisits - sparse.diags_array(covisits.diagonal())
        covisits = sparse.csr_array(covisits / (covisits.sum(axis=1) + 3)[:, None])
        conversions = self._sum_events(self._is_conversion * 0.5 ** (self._age_days / 7))
        trend = conversions.sum(axis=0)
        results = []
        for half_life, conversion_weight in itertools.product((1, 7, 30), (1, 5)):
            history = self._sum_decayed_events(half_life, conversion_weight)[self._rows]
            history = sparse.csr_array(history / history.sum(axis=1)[:, None])
            related = history @ covisits
            for related_weight in (0.1, 1):
                scores = history + related_weight * related
                results.append(self.score_lists(self._rank_items(scores, trend)))
        return max(results, key=np.mean)

    def _sum_events(self, weights):
        return sparse.csr_array((weights.astype(float), self._cells))

    def _sum_decayed_events(self, half_life, conversion_weight):
        weights = np.where(self._is_conversion, conversion_weight, 1)
        return self._sum_events(weights * 0.5 ** (self._age_days / half_life))

    def _rank_items(self, scores, trend):
        """Yield each user's best unpurchased item ids by `scores`, with ties broken by `trend`."""
        trending_items = np.argsort(-trend)[: 3 * len(GAINS)]
        for row in range(len(self._rows)):
            row_scores = scores[[row]]
            ranking = np.lexsort((-trend[row_scores.indices], -row_scores.data))
            items = dict.fromkeys([*row_scores.indices[ranking], *trending_items])
            purchased = set(self._purchases[[row]].nonzero()[1])
            yield self._item_ids[[item for item in items if item not in purchased][: len(GAINS)]]


def fit_recommender(name, as_of, members):
    cart_type, purchase_type = EVENT_TYPES[name]
    funnel = {"seen": [purchase_type], "target": [cart_type, purchase_type]}
    log = LOGS[name]
    return log.fit_recommender(as_of, events=log.events | funnel, models={"use": members})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", choices=DATES)
    parser.add_argument("--dates", nargs="+")
    parser.add_argument("--models", nargs="+", default=["funnel", "covisits", "stack"])
    args = parser.parse_args()
    events = LOGS[args.log].load_events()
    results = []
    for as_of in args.dates or DATES[args.log]:
        window = ConversionWindow(events, as_of, EVENT_TYPES[args.log][1])
        recommender = fit_recommender(args.log, as_of, args.models)
        rows = recommender.recommend_many(window.user_ids, len(GAINS))
        lists = dict(rows.group_by("user_id").agg("item_id").rows())
        ndcg = window.score_lists(lists.get(user_id, ()) for user_id in window.user_ids)
        baseline_ndcg = window.score_recently_viewed()
        results.append([ndcg, baseline_ndcg])
        print(
            f"{as_of}: {len(ndcg)} users, {recommender.name} {ndcg.mean():.4f}, "
            f"recently viewed {baseline_ndcg.mean():.4f}"
        )
    ndcg, baseline_ndcg = np.hstack(results)
    standard_error = (ndcg - baseline_ndcg).std() / len(ndcg) ** 0.5 / baseline_ndcg.mean()
    print(f"Pooled ratio {ndcg.mean() / baseline_ndcg.mean():.3f} ± {standard_error:.3f}")


if __name__ == "__main__":
    main()
