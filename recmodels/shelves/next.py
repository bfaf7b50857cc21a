"""The `next` shelf: the items that visitors go on to after an item.

Most items have few co-visits, so the score adds two back-off terms to the co-visitation
probability: paths of two steps, and the popular items of the key's own category.
"""

from dataclasses import replace
from typing import Self, override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.covisitation import build_covisitation
from nightrec.recmodels.algorithms.sessions.log import SessionLog
from nightrec.recmodels.data.associations import ASSOCIATED
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.data.session_cases import sample_session_cases
from nightrec.recmodels.kernels import (
    Pairs,
    RankedLists,
    gather_entries,
    product,
    replace_values,
    split_into_slices,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.top_k import select_top_k
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import ListGenerator
from nightrec.recmodels.ranking.similar_items import find_smallest_categories
from nightrec.recmodels.rules.reasons import DESCRIBED_LIKE, OFTEN_FOLLOWS, Reasons
from nightrec.recmodels.shelves.base import ScoreListGenerator, Shelf
from nightrec.recmodels.shelves.context import EvaluationCases, ShelfContext, select_retained_pairs
from nightrec.schemas import ModelConfig, columns

_CANDIDATE_COUNT = 50  # Per item, unless `rules.depth` is greater.
_BLOCK_ITEMS = 4096  # Items whose candidates are scored at once.
_PATH_NEIGHBOUR_COUNT = 20  # The branching factor of each step of a two-step path.
_PATH_WEIGHT = 1.0
_CATEGORY_WEIGHT = 0.1
_CATEGORY_HALF_LIFE_DAYS = 30.0  # Of an item's popularity in its category.
# A score is multiplied by a power of the ratio of the item's short-term and long-term rates.
_TREND_HALF_LIVES_DAYS = (3.0, 90.0)
_TREND_EXPONENT = 0.2
_TREND_PSEUDO_COUNT = 3.0  # In events at the long half-life.


class ViewedNextShelf(Shelf, ListGenerator):
    """Lists the items that follow one item in a session.

    Attributes:
        scores: Shape (items, items): the score of the column's item after the row's item.
    """

    scores: sparse.csr_array

    kind = "next"
    baseline = "plain co-visitation"
    key = columns.WITH_ITEM
    needs_sessions = True
    scores_per_key = _CANDIDATE_COUNT

    @classmethod
    @override
    def fit(cls, context: ShelfContext) -> Self:
        log = _build_session_log(context)
        covisitation = build_covisitation(log, context.retained_item_count)
        steps = _select_top_entries(covisitation, _PATH_NEIGHBOUR_COUNT)
        memberships, category_shares = _compute_category_shares(context, log)
        trend_factors = _compute_trend_factors(log)
        candidate_count = max(_CANDIDATE_COUNT, context.request.rules.depth)
        self_pairs = to_canonical_csr(sparse.eye_array(log.item_count))

        def score_block(block: slice) -> sparse.csr_array:
            scores = to_canonical_csr(
                covisitation[block]
                + _PATH_WEIGHT * to_canonical_csr(product(steps[block], steps))
                + _CATEGORY_WEIGHT * product(memberships[block], category_shares)
            )
            scores = replace_values(scores, scores.data * trend_factors[scores.indices])
            mask = context.build_candidate_mask(np.arange(log.item_count)[block])
            pairs = select_retained_pairs(scores, candidate_count, mask, self_pairs[block])
            return _select_entries(scores, pairs)

        blocks = split_into_slices(log.item_count, _BLOCK_ITEMS)
        return cls(to_canonical_csr(sparse.vstack(context.compute.map(score_block, blocks))))

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        return request.top(self.scores[request.users.item], k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        keys = request.users.item[pairs.rows]
        reasons = Reasons.from_text(DESCRIBED_LIKE, len(keys))
        if statistics := request.fold.statistics:
            is_associated = statistics.associations.has_flag(keys, pairs.items, ASSOCIATED)
            reasons.text[is_associated] = OFTEN_FOLLOWS
        is_citable = request.rules.citable[keys]
        reasons.because[is_citable, 0] = keys[is_citable]
        return reasons

    @override
    def get_keys(self, request: Request) -> pl.Series:
        return request.fold.catalogue.ids.filter(np.diff(self.scores.indptr) > 0)

    @override
    def build_evaluation_cases(self, context: ShelfContext, end: float) -> EvaluationCases:
        """Sample sessions. The last known item of the first half is the key of the second half."""
        log = context.log
        if event_types := context.settings.event_types:
            log = replace(log, strength=log.users.restrict_to_types(event_types).strength)
        config = ModelConfig(seed=context.seed, evaluation=context.policy.setup.evaluation)
        prefixes, truth = sample_session_cases(log, context.fold, end, config)
        sessions = prefixes.sessions
        key_ids = context.fold.catalogue.ids.gather(sessions.item[sessions.indptr[1:] - 1])
        truth = GroundTruth(truth.items[sessions.rows], min(truth.k, context.settings.length))
        return EvaluationCases(self.build_query_rows(context.fold, key_ids), truth)

    @override
    def build_baselines(self, context: ShelfContext) -> list[ListGenerator]:
        covisitation = build_covisitation(_build_session_log(context), context.retained_item_count)
        return [ScoreListGenerator(lambda request: covisitation[request.users.item])]


def _build_session_log(context: ShelfContext) -> SessionLog:
    """Return the sessions of the shelf's event types, without bots and repeated items."""
    users = context.selected_fold.users.without_bots
    return SessionLog.from_users(users, context.fold.time_scale).deduplicate_items()


def _compute_category_shares(
    context: ShelfContext, log: SessionLog
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return each item's smallest category, and the most popular allowed items of each category.

    Returns:
        A binary matrix of shape (items, categories), and the items' fractions of each category's
        recent events, of shape (categories, items).
    """
    rules = context.request.rules
    categories = context.fold.catalogue.categories
    pairs = find_smallest_categories(categories, np.arange(log.item_count))
    counts = _count_events(log, _CATEGORY_HALF_LIFE_DAYS) * rules.allowed
    shares = to_canonical_csr(categories.T.multiply(counts))
    shares.data /= shares.sum(axis=1).repeat(np.diff(shares.indptr))
    # One more than the depth, since the key itself is never listed.
    top_shares = _select_top_entries(shares, max(_CANDIDATE_COUNT, rules.depth) + 1)
    return _select_entries(categories, pairs), top_shares


def _compute_trend_factors(log: SessionLog) -> np.ndarray:
    """Return float32 factors of shape (items,), which are higher for items whose rate is rising."""
    short_term, long_term = (_count_events(log, days) for days in _TREND_HALF_LIVES_DAYS)
    mean_ratio = short_term.sum() / long_term.sum() if len(log.item) else 1.0
    ratios = (short_term / mean_ratio + _TREND_PSEUDO_COUNT) / (long_term + _TREND_PSEUDO_COUNT)
    return (ratios**_TREND_EXPONENT).astype(np.float32)


def _count_events(log: SessionLog, half_life_days: float) -> np.ndarray:
    return np.bincount(log.item, log.compute_decay(half_life_days), log.item_count)


def _select_top_entries(matrix: sparse.csr_array, k: int) -> sparse.csr_array:
    return _select_entries(matrix, Pairs.from_lists(select_top_k(matrix, k, floor=0).items))


def _select_entries(matrix: sparse.csr_array, pairs: Pairs) -> sparse.csr_array:
    return to_canonical_csr(sparse.coo_array((gather_entries(matrix, *pairs), pairs), matrix.shape))
