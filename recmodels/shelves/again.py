"""The `again` shelf: the items in a user's history, ranked by the probability of a repeat.

Boosted trees learn that probability from the fold's events. The training examples are the histories
at `_TRAINING_CUTOFF_COUNT` earlier cutoffs, labelled by the items repeated within the horizon.
"""

from dataclasses import replace
from functools import partial
from typing import Annotated, NamedTuple, Self, override

import numpy as np
from pydantic import PlainValidator
from scipy import sparse, special

from nightrec.recmodels.algorithms.boosted_trees import BoostedTrees, TreeSettings
from nightrec.recmodels.data import Trends, UserBatch
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.data.negative_sampling import sample_negatives
from nightrec.recmodels.kernels import (
    Pairs,
    RankedLists,
    gather_entries,
    get_entry_rows,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.members import Context, Feature, Member, Request
from nightrec.recmodels.members.ranker import MISSING_FEATURE_VALUE
from nightrec.recmodels.members.registry import restore_member
from nightrec.recmodels.members.repeats import (
    DEFAULT_HALF_LIFE_INDEX,
    REPEAT_HALF_LIVES,
    RepeatsMember,
    compute_history_scores,
)
from nightrec.recmodels.ranking.list_generation import FALLBACK_MEMBER, ListGenerator
from nightrec.recmodels.rules.reasons import IN_HISTORY, Reasons
from nightrec.recmodels.shelves.base import ScoreListGenerator, Shelf
from nightrec.recmodels.shelves.context import EvaluationCases, ShelfContext
from nightrec.recmodels.shelves.event_types import select_event_types
from nightrec.schemas import Section

_TRAINING_CUTOFF_COUNT = 3
_MAX_FIT_EVENTS = 1_000_000  # The size of the sample that trends and repeat rates are fitted on.
_MAX_EXAMPLE_EVENTS = 60_000  # The size of the sample that yields the examples of one cutoff.
_NEGATIVE_SAMPLING_RATE = 0.2
_MIN_POSITIVE_EXAMPLES = 100  # With fewer positive examples, no trees are fitted.
_TIE_BREAK_WEIGHT = 1e-3  # The weight of the history score, which is added to the trees' logit.
_TREE_SETTINGS = TreeSettings(trees=80, learning_rate=0.15)


class _Examples(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


class BuyAgainShelf(Shelf, ListGenerator):
    """Lists the items of each user's history that are most likely to be repeated next.

    Attributes:
        habits: The fitted `repeats` member, which supplies most of the trees' features.
        trees: The classifier. None if the log has no timestamps or yields fewer than
            `_MIN_POSITIVE_EXAMPLES` positive examples. Items are then ranked by frequency and
            recency.
        event_types: The types of the events that make up a history, or None for all types.
    """

    habits: Annotated[Member, PlainValidator(restore_member)]
    trees: BoostedTrees | None
    event_types: list[str] | None = None

    kind = "again"
    baseline = "the user's own history"

    @classmethod
    @override
    def fit(cls, context: ShelfContext) -> Self:
        fold = context.fold.without_bots
        users = fold.users.sample(_MAX_FIT_EVENTS, context.seed)
        event_types = context.settings.event_types
        sample_fold = select_event_types(replace(fold, users=users), event_types)
        repeats = RepeatsMember.fit(sample_fold, Section(), Context())
        trees = _fit_trees(context, users, repeats) if fold.has_timestamps else None
        return cls(repeats, trees, event_types)

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        return request.top(request.memoize(self, lambda: self._compute_scores(request)), k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        return Reasons.from_text(IN_HISTORY, len(pairs.rows))

    @override
    def build_evaluation_cases(self, context: ShelfContext, end: float) -> EvaluationCases:
        """Return the users who repeated an item, with only the repeated items as relevant."""
        users, truth = context.build_user_cases(end)
        histories = context.selected_fold.users.take(users.rows).liked
        repeated = to_canonical_csr(truth.items[:, : users.n_items] * histories)
        rows = np.flatnonzero(np.diff(repeated.indptr))
        return EvaluationCases(users.take(rows), GroundTruth(repeated[rows], truth.k))

    @override
    def build_baselines(self, context: ShelfContext) -> list[ListGenerator]:
        return [
            ScoreListGenerator(partial(self._compute_baseline_scores, index))
            for index in range(len(REPEAT_HALF_LIVES))
        ]

    def _select_events(self, request: Request) -> Request:
        """Return `request` with only `event_types` as positive events, and a cache of its own."""
        if self.event_types is None:
            return request
        fold = select_event_types(request.fold, self.event_types)
        return Request(fold, request.rules, request.members)

    def _compute_baseline_scores(self, half_life_index: int, request: Request) -> sparse.csr_array:
        return compute_history_scores(self._select_events(request), half_life_index)

    def _compute_scores(self, request: Request) -> sparse.csr_array:
        request = self._select_events(request)
        history_scores = compute_history_scores(request, DEFAULT_HALF_LIFE_INDEX)
        if not self.trees or not history_scores.nnz:
            return history_scores
        logits = self.trees.predict_logits(_stack_features(_compute_features(request, self.habits)))
        probabilities = special.expit(logits + _TIE_BREAK_WEIGHT * history_scores.data)
        return replace_values(history_scores, probabilities)


def _fit_trees(context: ShelfContext, users: UserBatch, repeats: Member) -> BoostedTrees | None:
    """Fit the repeat classifier on the histories of `users` at earlier cutoffs.

    Returns:
        The trees, or None with fewer than `_MIN_POSITIVE_EXAMPLES` positive examples.
    """
    horizon_days = context.horizon_days
    stride_days = horizon_days
    if horizon_days >= 7:
        stride_days += 1  # So that the cutoffs fall on different weekdays.
    batches = []
    for index in range(_TRAINING_CUTOFF_COUNT):
        cutoff = users.cutoff_day - horizon_days - index * stride_days
        examples = _build_examples(context, users, cutoff, horizon_days)
        if examples is not None:
            batches.append(examples)
    if sum(batch.labels.sum() for batch in batches) < _MIN_POSITIVE_EXAMPLES:
        return None
    weights = np.concatenate([batch.weights for batch in batches])
    probe_features = _compute_features(context.request.take(slice(1)), repeats)
    return BoostedTrees.fit(
        np.concatenate([batch.features for batch in batches]),
        np.concatenate([batch.labels for batch in batches]),
        weights / weights.mean(),
        [feature.is_monotonic for feature in probe_features],
        _TREE_SETTINGS,
        context.seed,
        context.compute.threads,
    )


def _build_examples(
    context: ShelfContext, users: UserBatch, cutoff: float, horizon_days: float
) -> _Examples | None:
    """Label the histories at `cutoff` of the users who repeated an item within the horizon.

    Returns:
        An example for each sampled user-item pair, or None if no user repeated an item.
    """
    selected = select_event_types(replace(context.fold, users=users), context.settings.event_types)
    past = selected.users.filter_time_range(end=cutoff)
    future_items = selected.users.filter_time_range(cutoff, cutoff + horizon_days).liked
    repeated = to_canonical_csr(past.liked * future_items)
    if not repeated.nnz:
        return None
    trends = Trends.from_users(users.filter_time_range(end=cutoff), context.fold.time_scale)
    fold = replace(context.fold, users=past, trends=trends)
    repeats = RepeatsMember.fit(fold, Section(), Context())

    # The rows are renumbered, so that `sample.rows` indexes `repeated`.
    sample = replace(past, rows=np.arange(len(past))).take(np.flatnonzero(np.diff(repeated.indptr)))
    sample = sample.sample(_MAX_EXAMPLE_EVENTS, context.seed)
    truth = GroundTruth(repeated[sample.rows], context.policy.setup.evaluation.k)
    pair_rows = get_entry_rows(sample.liked)
    labels = gather_entries(truth.items, pair_rows, sample.liked.indices) > 0
    rng = np.random.default_rng(context.seed)
    is_selected, weights = sample_negatives(labels, _NEGATIVE_SAMPLING_RATE, rng)
    weights /= truth.compute_ideal_dcg()[pair_rows]  # Normalize per user, as NDCG does.

    request = Request(replace(fold, users=sample), context.request.rules, context.request.members)
    features = _stack_features(_compute_features(request, repeats), is_selected)
    return _Examples(features, labels[is_selected], weights[is_selected])


def _compute_features(request: Request, repeats: Member) -> list[Feature]:
    """Return the repeat and trend features of each stored entry of `request.users.liked`."""
    liked = request.users.liked
    pairs = Pairs(get_entry_rows(liked), liked.indices)
    trending = request.members[FALLBACK_MEMBER]
    return [*repeats.features(request, pairs), *trending.features(request, pairs)]


def _stack_features(features: list[Feature], rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    """Stack `features` into a (rows, features) matrix, with `MISSING_FEATURE_VALUE` for NaN."""
    matrix = np.array([feature.values[rows] for feature in features], np.float32).T
    return np.fmax(matrix, MISSING_FEATURE_VALUE)
