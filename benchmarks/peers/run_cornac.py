"""TIFU-KNN (Hu et al. 2020) on Cornac's user vectors, with a user's UTC day as a basket.

`TIFUKNN.score` in Cornac 3.4.0 averages the neighbours' vectors over both axes. That adds one
constant to every item, so its ranking is that of `alpha=1`. `TIFUKNN.fit` also builds a k-d tree
on a dense users x items matrix. This script therefore finds the exact nearest neighbours with
sparse products, and averages them for each item, as the paper does. The grid includes `alpha=1`.
"""

import time
from collections import defaultdict
from itertools import batched, product

import numpy as np
import pyarrow as pa
from cornac.data import BasketDataset
from cornac.models import TIFUKNN, NextBasketRecommender
from scipy import sparse

from benchmarks.peers.protocol import USERS_PER_BLOCK, load_task, select_top_items

# The first value of each is Cornac's default, which its Ta-Feng example uses.
DECAY_RATES = ((0.9, 0.7), (0.9, 1.0), (1.0, 0.7), (0.9, 0.4), (0.7, 0.7))  # (within, group)
NEIGHBOUR_COUNTS = (300, 100, 900)
ALPHAS = (0.7, 0.9, 0.5, 0.2)
BLENDS = (*product(NEIGHBOUR_COUNTS, ALPHAS), (NEIGHBOUR_COUNTS[0], 1.0))
VALIDATION_BUDGET_FRACTION = 0.7


def build_dataset(split):
    users, items = split.events["user_id"].to_pylist(), split.events["item_id"].to_pylist()
    days = split.events["time"].cast(pa.date32()).cast(pa.int32()).to_pylist()
    rows = [(user, (user, day), item) for user, day, item in zip(users, days, items, strict=True)]
    return BasketDataset.from_ubi(rows)


def compute_user_vectors(dataset, within_decay_rate, group_decay_rate):
    """Return Cornac's vector of each user's baskets, as a sparse users x items matrix."""
    model = TIFUKNN(within_decay_rate=within_decay_rate, group_decay_rate=group_decay_rate)
    NextBasketRecommender.fit(model, dataset)  # Sets the item count and builds no k-d tree.
    indices, values = [], []
    for _, _, [baskets] in dataset.ubi_iter(batch_size=1, shuffle=False):
        items = np.unique(np.concatenate(baskets))
        indices.append(items)
        values.append(model._compute_user_vector(baskets)[items])
    indptr = np.cumsum([0, *map(len, indices)])
    return sparse.csr_array((np.concatenate(values), np.concatenate(indices), indptr))


def average_neighbours(vectors, distances, neighbour_count):
    """Return, for each row of `distances`, the dense mean of its nearest `vectors`."""
    neighbour_count = min(neighbour_count, vectors.shape[0] - 1)
    neighbours = np.argpartition(distances, neighbour_count, axis=1)[:, :neighbour_count]
    weights = np.full(neighbours.size, 1 / neighbour_count, np.float32)
    indptr = np.arange(len(distances) + 1) * neighbour_count
    selection = sparse.csr_array((weights, neighbours.ravel(), indptr), shape=distances.shape)
    return (selection @ vectors).toarray()


def generate_lists(split, dataset, decay_rates, blends):
    """Return the users' lists for each `(neighbour_count, alpha)` of `blends`."""
    vectors = compute_user_vectors(dataset, *decay_rates)
    transposed_vectors = vectors.T.tocsr()
    squared_norms = (vectors * vectors).sum(axis=1)
    lists_by_blend = defaultdict(dict)
    for users in batched(split.users, USERS_PER_BLOCK, strict=False):
        rows = [dataset.uid_map[user] for user in users]
        # Squared Euclidean distances, less each query's own squared norm.
        distances = squared_norms - 2 * (vectors[rows] @ transposed_vectors).toarray()
        distances[np.arange(len(rows)), rows] = np.inf
        counts = {count for count, _ in blends}
        means = {count: average_neighbours(vectors, distances, count) for count in counts}
        user_vectors = vectors[rows].toarray()
        for count, alpha in blends:
            scores = alpha * user_vectors + (1 - alpha) * means[count]
            scores[scores == 0] = -np.inf
            lists_by_blend[count, alpha] |= select_top_items(split, users, scores, dataset.iid_map)
    return lists_by_blend


def main():
    task = load_task()
    dataset = build_dataset(task.validation)
    ndcg_by_setting = {}
    for decay_rates in DECAY_RATES:
        for blend, lists in generate_lists(task.validation, dataset, decay_rates, BLENDS).items():
            ndcg_by_setting[decay_rates, blend] = task.score_validation_lists(lists)
        if time.process_time() >= task.budget_seconds * VALIDATION_BUDGET_FRACTION:
            break
    decay_rates, blend = max(ndcg_by_setting, key=ndcg_by_setting.get)
    lists = generate_lists(task.final, build_dataset(task.final), decay_rates, [blend])[blend]
    names = ("within_decay_rate", "group_decay_rate", "n_neighbors", "alpha")
    details = {
        "parameters": dict(zip(names, (*decay_rates, *blend), strict=True)),
        "setting_count": len(ndcg_by_setting),
        "validation_ndcg": ndcg_by_setting[decay_rates, blend],
    }
    task.write_result("cornac", lists, details)


if __name__ == "__main__":
    main()
