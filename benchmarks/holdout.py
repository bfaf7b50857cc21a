"""Evaluation on the events after a date, with simple baselines tuned on those events.

This module shares no code with nightrec.
"""

import itertools
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import polars as pl
from scipy import linalg, sparse

PAIR = ["user_id", "item_id"]
GAINS = 1 / np.log2(np.arange(2, 12))
TREND_DAYS = (1 / 48, 1 / 12, 1 / 4, 1, 3, 7, 30, 365)
OWN_HISTORY_HALF_LIVES = (1, 7, 30, 120)
TRENDING_ITEM_COUNT = 2000
EASE_ITEM_COUNT = 5000
EASE_PENALTIES = (100, 400, 1600)
USERS_PER_BLOCK = 1000
KNN_NEIGHBOUR_COUNT = 100
MAX_KNN_PAIR_COUNT = 200_000_000
FILL_ITEM_COUNT = 300


class HoldoutWindow:
    """Scores top-10 lists on the `days` days from `as_of`.

    A hit is an item that a known user interacted with in the window and, unless `repeats`, not
    before `as_of`. Every `score_*` method returns one NDCG@10 for each user in `truth`.

    Attributes:
        truth: The hits of each evaluated user, by user id.
        items: The sorted ids of the items with an earlier event.
        evaluated_rows: The evaluated users' rows in `seen`.
        seen: The binary users x items matrix of the earlier events.
    """

    def __init__(self, events, as_of, days, repeats=False):
        start = datetime.fromisoformat(as_of).replace(tzinfo=UTC)
        past = events.filter(pl.col("time") < start)
        hits = events.filter(pl.col("time").is_between(start, start + timedelta(days), "left"))
        hits = hits.join(past, on="user_id", how="semi")
        if not repeats:
            hits = hits.join(past, on=PAIR, how="anti")
        hits_by_user = hits.group_by("user_id").agg("item_id").sort("user_id")
        users = past["user_id"].unique().sort()
        self.repeats = repeats
        self.truth = {user: set(items) for user, items in hits_by_user.rows()}
        self.items = past["item_id"].unique().sort()
        self.evaluated_rows = users.search_sorted(hits_by_user["user_id"]).to_numpy()
        self._event_rows = users.search_sorted(past["user_id"]).to_numpy()
        self._event_columns = self.items.search_sorted(past["item_id"]).to_numpy()
        self._age_days = (start - past["time"]).dt.total_seconds().to_numpy() / 86_400
        self.seen = self._build_decayed_matrix(np.inf).sign()

    def score_lists(self, lists):
        """Return each user's NDCG@10 for `lists`, a mapping from user id to ranked item ids."""
        ndcg = []
        for user, hits in self.truth.items():
            ranked = zip(GAINS, lists.get(user, ()), strict=False)
            dcg = sum(gain for gain, item in ranked if item in hits)
            ndcg.append(dcg / GAINS[: len(hits)].sum())
        return np.array(ndcg)

    def score_table(self, table):
        """Return each user's NDCG@10 for the published `table`, whose rows are in rank order."""
        return self.score_lists(dict(table.group_by("user_id").agg("item_id").rows()))

    def score_baselines(self):
        """Return each baseline's per-user NDCG by name, at its best setting on the test window."""
        candidates = {"trending": map(self.score_trending, TREND_DAYS), **self._score_ease()}
        pair_count = (self.seen.sum(axis=1).astype(float) ** 2).sum()
        if len(self.items) > EASE_ITEM_COUNT and pair_count < MAX_KNN_PAIR_COUNT:
            candidates["kNN x trend"] = self._score_item_knn()
        if self.repeats:
            candidates["own history"] = map(self.score_user_history, OWN_HISTORY_HALF_LIVES)
        return {name: max(scores, key=np.mean) for name, scores in candidates.items()}

    def score_trending(self, half_life):
        popularity = self._build_decayed_matrix(half_life).sum(axis=0)
        columns = np.argsort(-popularity)[:TRENDING_ITEM_COUNT]
        return self._score_model(columns, lambda rows: np.tile(popularity[columns], (len(rows), 1)))

    def score_user_history(self, half_life):
        history = self._build_decayed_matrix(half_life)[self.evaluated_rows]
        return self._score_sparse(history, trend_weight=1)

    def _score_item_knn(self):
        """Yield the scores of cosine item-kNN over all items, for each blend with the trend."""
        user_weights = self.seen.sum(axis=1).clip(1) ** -0.25
        x = sparse.csr_array(self._build_decayed_matrix(60).sqrt() * user_weights[:, None])
        norms = np.sqrt((x * x).sum(axis=0) + 3)
        x = sparse.csr_array(x / norms)
        similarities = sparse.csr_array(x.T @ x)
        rows = np.repeat(np.arange(x.shape[1]), np.diff(similarities.indptr))
        entries = pl.DataFrame({"row": rows, "value": similarities.data})
        ranks = entries.select(pl.col("value").rank("ordinal", descending=True).over("row"))
        similarities.data[ranks["value"].to_numpy() > KNN_NEIGHBOUR_COUNT] = 0
        similarities.eliminate_zeros()
        recent, older = (self._build_decayed_matrix(days).sum(axis=0) for days in (7, 60))
        lift = (recent + 0.1) / (older + 1)
        for half_life in (3, 30):
            history = self._build_decayed_matrix(half_life)[self.evaluated_rows].sqrt()
            scores = sparse.csr_array(history / (history.sum(axis=1)[:, None] + 1e-30))
            scores = scores @ similarities
            for power, trend_weight in itertools.product((0, 1), (1e-6, 0.3)):
                yield self._score_sparse(sparse.csr_array(scores * lift**power), trend_weight)

    def _score_ease(self):
        """Score EASE at each penalty, with and without weighting by each item's 3-day lift."""
        columns = np.argsort(-self.seen.sum(axis=0))[:EASE_ITEM_COUNT]
        x = self.seen[:, columns]
        total = self._build_decayed_matrix(np.inf).sum(axis=0)
        total = total + total.mean() / 5
        recent = self._build_decayed_matrix(3).sum(axis=0)
        lift = (0.01 + recent / total * total.sum() / recent.sum())[columns] ** 0.75
        base_rate = 0.3 * x.mean(axis=0)
        gram = (x.T @ x).toarray()
        identity = np.eye(len(columns), dtype=np.float32)

        def predict_ease_scores(weights, rows):
            return x[rows] @ weights

        def predict_trend_scores(weights, rows):
            return (x[rows] @ weights + base_rate).clip(0) * lift

        scores = {"EASE": [], "EASE x trend": []}
        for penalty in EASE_PENALTIES:
            inverse = linalg.inv(gram + penalty * identity)
            weights = np.ascontiguousarray(identity - inverse / inverse.diagonal())
            for name, predict in (
                ("EASE", predict_ease_scores),
                ("EASE x trend", predict_trend_scores),
            ):
                scores[name].append(self._score_model(columns, partial(predict, weights)))
        return scores

    def _build_decayed_matrix(self, half_life):
        weights = np.exp2(-self._age_days / half_life).astype(np.float32)
        return sparse.csr_array((weights, (self._event_rows, self._event_columns)))

    def _score_sparse(self, scores, trend_weight):
        """Return each user's NDCG@10 for `scores` plus `trend_weight` x the week's item shares."""
        popularity = self._build_decayed_matrix(7).sum(axis=0)
        shares = popularity / popularity.sum()
        fill_items = np.argsort(-shares)[:FILL_ITEM_COUNT]
        fill_scores = trend_weight * shares[fill_items]
        item_ids = self.items.to_numpy()
        seen = self.seen[self.evaluated_rows]
        lists = []
        for row in range(scores.shape[0]):
            entries = slice(*scores.indptr[row : row + 2])
            items, indices = np.unique(
                np.r_[scores.indices[entries], fill_items], return_inverse=True
            )
            totals = np.bincount(indices, np.r_[scores.data[entries], fill_scores])
            if not self.repeats:
                totals[np.isin(items, seen.indices[slice(*seen.indptr[row : row + 2])])] = -np.inf
            lists.append(item_ids[items[np.argsort(-totals)[: len(GAINS)]]])
        return self.score_lists(dict(zip(self.truth, lists, strict=True)))

    def _score_model(self, columns, predict):
        """Return each user's NDCG@10 for `predict`, which maps user rows to scores of `columns`."""
        seen = self.seen[:, columns]
        item_ids = self.items.to_numpy()[columns]
        lists = []
        block_count = len(self.evaluated_rows) // USERS_PER_BLOCK + 1
        for rows in np.array_split(self.evaluated_rows, block_count):
            scores = predict(rows)
            if not self.repeats:
                scores[seen[rows].nonzero()] = -np.inf
            top = np.argpartition(-scores, len(GAINS), axis=1)[:, : len(GAINS)]
            order = np.argsort(-np.take_along_axis(scores, top, axis=1), axis=1)
            lists.extend(item_ids[np.take_along_axis(top, order, axis=1)])
        return self.score_lists(dict(zip(self.truth, lists, strict=True)))
