"""The `together` shelf: the items that are ordered with an item, or with the items of a basket.

An item's candidates are its most frequently co-ordered items. Boosted trees rerank the candidates
from the co-occurrence counts, recent trends and title similarity. The trees are trained on the
orders of the fold's last horizon, with features from the orders before it. With
`category_backoff`, the complements of the item's category follow those candidates.
"""

from functools import cached_property
from typing import Self, override

import numpy as np
import polars as pl
from scipy import sparse, special

from nightrec.recmodels.algorithms.boosted_trees import BoostedTrees, TreeSettings
from nightrec.recmodels.data import UNKNOWN
from nightrec.recmodels.data.associations import MIN_FREQUENT_USERS
from nightrec.recmodels.data.bot_detection import compute_user_weights
from nightrec.recmodels.data.metrics import compute_ideal_dcg
from nightrec.recmodels.data.negative_sampling import sample_negatives
from nightrec.recmodels.data.orders import NO_ORDER
from nightrec.recmodels.kernels import (
    NO_ITEM,
    Pairs,
    RankedLists,
    gather_entries,
    get_entry_rows,
    product,
    replace_values,
    split_into_slices,
    to_canonical_csr,
)
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import ListGenerator
from nightrec.recmodels.rules.reasons import GOES_WITH, Reasons, find_largest_terms
from nightrec.recmodels.shelves.base import ScoreListGenerator, Shelf
from nightrec.recmodels.shelves.baskets import Baskets, CoOccurrences
from nightrec.recmodels.shelves.complements import CategoryComplements
from nightrec.recmodels.shelves.context import EvaluationCases, ShelfContext, select_retained_pairs
from nightrec.schemas import columns

_CANDIDATE_COUNT = 100  # Per item, unless `rules.depth` is greater.
_BLOCK_ITEMS = 1024  # Items whose candidates are scored at once.
_MAX_TRAINING_ORDERS = 6000
_NEGATIVE_SAMPLING_RATE = 0.15
_MIN_POSITIVE_EXAMPLES = 300  # With fewer positive examples, no trees are fitted.
# The weight of the count-based log probability in the final logit. The trees have the remaining
# weight. They are trained on a single window, which they can overfit.
_COUNT_WEIGHT = 0.5
_TREE_SETTINGS = TreeSettings(trees=60, learning_rate=0.2, leaf_rows=200, feature_share=0.5)


class BoughtTogetherShelf(Shelf, ListGenerator):
    """Lists the items ordered with a basket. Each published row is a basket of one item.

    Attributes:
        weights: Shape (items, items): the probability that an order with the row's item also
            contains the column's. A basket's scores are the sum of its items' rows.
        is_frequent: For each entry of `weights`, whether `MIN_FREQUENT_USERS` users had both items
            in one order. None in a release of format 2.
        is_backoff: For each entry of `weights`, whether it is a complement of the row's category,
            and so has a small score instead of a probability. None without `category_backoff`.
    """

    weights: sparse.csr_array
    is_frequent: np.ndarray | None = None
    is_backoff: np.ndarray | None = None

    kind = "together"
    baseline = "the count of shared orders"
    key = columns.WITH_ITEM
    takes_basket = True
    scores_per_key = _CANDIDATE_COUNT

    @classmethod
    @override
    def fit(cls, context: ShelfContext) -> Self:
        baskets = _get_baskets(context)
        co_occurrences = CoOccurrences(baskets, context.fold)
        trees = _fit_trees(context, baskets)
        rules = context.request.rules
        item_count = context.fold.users.n_items
        candidate_count = max(_CANDIDATE_COUNT, rules.depth)

        def score_block(block: slice) -> sparse.csr_array:
            items = np.arange(item_count)[block]
            pairs, features = co_occurrences.generate_candidates(
                items, candidate_count, context.build_candidate_mask(items)
            )
            probabilities = _predict_probabilities(trees, features)
            return sparse.csr_array((probabilities, pairs), (len(items), item_count))

        blocks = split_into_slices(item_count, _BLOCK_ITEMS)
        weights = to_canonical_csr(sparse.vstack(context.compute.map(score_block, blocks)))
        is_backoff = None
        if context.settings.category_backoff:
            backoff = _score_category_complements(context, baskets, weights)
            weights = to_canonical_csr(weights + backoff)
            is_backoff = gather_entries(backoff, get_entry_rows(weights), weights.indices) > 0
        return cls(weights, baskets.count_pair_users(weights) >= MIN_FREQUENT_USERS, is_backoff)

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        return request.top(product(request.users.liked, self.weights), k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        because = find_largest_terms(
            request.users.liked, self._weights_by_target, pairs, request.rules.citable
        )
        reasons = Reasons.from_cited_items(because, GOES_WITH, request.fold)
        cited = np.flatnonzero(because[:, 0] != NO_ITEM)
        for prefix, flagged_pairs in self._pairs_by_reason.items():
            is_flagged = gather_entries(flagged_pairs, because[cited, 0], pairs.items[cited]) > 0
            indices = cited[is_flagged]
            flagged_reasons = Reasons.from_cited_items(because[indices], prefix, request.fold)
            reasons.text[indices] = flagged_reasons.text
        return reasons

    @override
    def get_keys(self, request: Request) -> pl.Series:
        return request.fold.catalogue.ids.filter(np.diff(self.weights.indptr) > 0)

    @override
    def build_evaluation_cases(self, context: ShelfContext, end: float) -> EvaluationCases:
        """Sample the orders between the cutoff and `end` as evaluation cases.

        One known item of each order is the query, and the order's other items are relevant.
        """
        lines = _assign_order_indices(context, context.get_future_events(end))
        lines = lines.unique(["order", "item"], keep="first")
        lines = lines.filter(pl.len().over("order") > 1).sort("event")
        known_lines = lines.filter(pl.col("item") != UNKNOWN)
        permutation = np.random.default_rng(context.seed).permutation(known_lines.height)
        query_lines = known_lines[permutation].unique("order", keep="first").sort("order")
        query_lines = context.sample_rows(query_lines)

        cases = query_lines.select("order").with_row_index("case")
        relevant_lines = lines.join(cases, "order").join(query_lines, "event", "anti")
        case_indices = relevant_lines["case"].to_numpy()
        query_ids = context.fold.catalogue.ids.gather(query_lines["item"].to_numpy())
        return EvaluationCases(
            self.build_query_rows(context.fold, query_ids),
            context.build_ground_truth(case_indices, relevant_lines, cases.height),
        )

    @override
    def build_baselines(self, context: ShelfContext) -> list[ListGenerator]:
        orders = _get_baskets(context).items
        orders_by_item = to_canonical_csr(orders.T)

        def count_shared_orders(request: Request) -> sparse.csr_array:
            return product(orders_by_item[request.users.item], orders)

        return [ScoreListGenerator(count_shared_orders)]

    @cached_property
    def _pairs_by_reason(self) -> dict[str, sparse.csr_array]:
        """For the prefix of each reason that the fit has verified, the pairs that it is true of."""
        flags = {"taken with items like": self.is_backoff, "often taken with": self.is_frequent}
        return {
            prefix: to_canonical_csr(replace_values(self.weights, is_true))
            for prefix, is_true in flags.items()
            if is_true is not None
        }

    @cached_property
    def _weights_by_target(self) -> sparse.csr_array:
        return to_canonical_csr(self.weights.T)


def _score_category_complements(
    context: ShelfContext, baskets: Baskets, weights: sparse.csr_array
) -> sparse.csr_array:
    """Return the back-off entries that extend each row of `weights`, in a matrix of its shape."""
    complements = CategoryComplements(baskets, context.fold)
    item_count = weights.shape[0]

    def score_block(block: slice) -> sparse.csr_array:
        items = np.arange(item_count)[block]
        scores = complements.score_items(items, weights[block])
        mask = context.build_candidate_mask(items)
        pairs = select_retained_pairs(scores, context.request.rules.depth, mask)
        return sparse.csr_array((gather_entries(scores, *pairs), pairs), scores.shape)

    blocks = split_into_slices(item_count, _BLOCK_ITEMS)
    return to_canonical_csr(sparse.vstack(context.compute.map(score_block, blocks)))


def _predict_probabilities(trees: BoostedTrees | None, features: np.ndarray) -> np.ndarray:
    log_probabilities = features[:, 0]
    if trees is None:
        return np.exp(log_probabilities)
    tree_logits = trees.predict_logits(features)
    return special.expit((1 - _COUNT_WEIGHT) * tree_logits + _COUNT_WEIGHT * log_probabilities)


def _fit_trees(context: ShelfContext, baskets: Baskets) -> BoostedTrees | None:
    """Fit the reranker on the `baskets` of the last `context.horizon_days` days.

    One random item of each basket is the query. Each of its candidates is an example, which is
    positive if the basket contains the candidate.

    Returns:
        The trees, or None if the log has no timestamps or yields fewer than
        `_MIN_POSITIVE_EXAMPLES` positive examples.
    """
    fold = context.fold
    past, recent = baskets.split_by_age(context.horizon_days)
    if not fold.has_timestamps or not past.items.nnz or not recent.items.nnz:
        return None
    rng = np.random.default_rng(context.seed)
    orders = recent.items[rng.permutation(recent.items.shape[0])[:_MAX_TRAINING_ORDERS]]
    order_sizes = np.diff(orders.indptr)
    order_queries = orders.indices[orders.indptr[:-1] + rng.integers(order_sizes)]
    query_items, query_indices = np.unique(order_queries, return_inverse=True)
    pairs, features = CoOccurrences(past, fold).generate_candidates(
        query_items, _CANDIDATE_COUNT, fold.catalogue.available
    )

    # Shape (orders, items). An entry is an example, and its value is the row of its features.
    shape = (len(query_items), orders.shape[1])
    examples = sparse.csr_array((np.arange(len(features)), pairs), shape)[query_indices]
    example_orders = np.arange(len(query_indices)).repeat(np.diff(examples.indptr))
    labels = gather_entries(orders, example_orders, examples.indices) > 0
    if labels.sum() < _MIN_POSITIVE_EXAMPLES:
        return None
    is_selected, weights = sample_negatives(labels, _NEGATIVE_SAMPLING_RATE, rng)
    ideal_dcg = compute_ideal_dcg(order_sizes - 1, context.policy.setup.evaluation.k)
    weights[labels] /= ideal_dcg[example_orders[labels]]  # Normalize per order, as NDCG does.
    weights = weights[is_selected]
    return BoostedTrees.fit(
        features[examples.data[is_selected]],
        labels[is_selected],
        weights / weights.mean(),
        CoOccurrences.IS_INCREASING,
        _TREE_SETTINGS,
        context.seed,
        context.compute.threads,
    )


def _get_baskets(context: ShelfContext) -> Baskets:
    """Return the baskets before the cutoff, which the fit and the baseline share."""

    def build_baskets() -> Baskets:
        events = _assign_order_indices(context, context.past_events)
        return Baskets.from_events(_subsample_orders(context, events), context.fold.users.n_items)

    return context.request.memoize(Baskets, build_baskets)


def _subsample_orders(context: ShelfContext, events: pl.DataFrame) -> pl.DataFrame:
    """Retain each order in `events` with a probability equal to its user's influence weight."""
    weights = compute_user_weights(context.fold.users, context.fold.time_scale)
    users = context.fold_user_indices[events["user"].to_numpy()]
    orders = events["order"].to_numpy()
    draws = np.random.default_rng(context.seed).random(orders.max(initial=-1) + 1)
    return events.filter(draws[orders] < weights[users])


def _assign_order_indices(context: ShelfContext, events: pl.DataFrame) -> pl.DataFrame:
    """Return `events` with an `order` column of zero-based order indices.

    A user's events without an order id form one order a day, or a single order if there are no
    times.
    """
    if context.fold.has_timestamps:
        # The modulus makes the days after the cutoff, whose ages are negative, fit the key.
        order_keys = np.ceil(events["age"].to_numpy()).astype(np.int64) % 2**31
    else:
        order_keys = np.zeros(events.height, np.int64)
    if context.log.order is not None:
        order_hashes = context.log.order[events["event"].to_numpy()]
        order_keys = np.where(order_hashes == NO_ORDER, order_keys, order_hashes)
    # The user is in the high 32 bits, and the order hash or the day in the low 32 bits.
    order_keys += events["user"].to_numpy().astype(np.int64) << 32
    return events.with_columns(order=np.unique(order_keys, return_inverse=True)[1])
