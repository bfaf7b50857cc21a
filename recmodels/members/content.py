"""Cold-start scores and similar items from the items' titles and attributes.

A kernel ridge regression maps the text of the support items to a user's collaborative scores, and
then predicts the scores of items that have no interactions. The support items are the first in
`Trends.items_by_recent_popularity`.
The solver allocates a dense support x support matrix, which `max_items` bounds.
"""

from functools import cached_property
from typing import Self, override

import numpy as np
import polars as pl
from pydantic import Field
from scipy import linalg, sparse

from nightrec.recmodels.data import Catalogue, Fold
from nightrec.recmodels.data.catalogue import build_membership_matrix
from nightrec.recmodels.data.vocabulary import build_vocabulary
from nightrec.recmodels.kernels import (
    Compute,
    Pairs,
    RankedLists,
    multiply_to_dense,
    replace_values,
    split_into_slices,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.neighbours import find_nearest_neighbours
from nightrec.recmodels.members import ColdStartMember, Context, MemberExplanation, Request, Size
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.rules.reasons import DESCRIBED_LIKE, Reasons, find_largest_terms
from nightrec.schemas import Section

_MAX_WORD_LENGTH = 24  # In characters. A longer word is truncated.
_NGRAM_LENGTHS = (3, 4, 5)
_TAG_WEIGHT = 0.5  # Relative to the title.
_POPULARITY_WEIGHT = 0.5  # Relative to the user's own preferences.
_HISTORY_HALF_LIFE_DAYS = 120.0
_TREND_HALF_LIFE_DAYS = 7.0

_MAX_RARE_ITEM_USERS = 100  # With more users, an item has enough neighbours without its text.
_NEIGHBOUR_COUNT = 50
_MAX_ITEMS_PER_TERM = 2000  # The search for neighbours ignores more common terms.

# With more cold-start items, there are fewer support items and fewer weights for each.
_MAX_MULTIPLICATIONS = 2e11  # Bounds cold-start items x support items squared.
_MAX_TOTAL_WEIGHTS = 400_000
_MIN_WEIGHTS_PER_ITEM = 8
_SOLVE_BLOCK_ITEMS = 1024


class ContentSettings(Section):
    """The section `[models.content]`."""

    l2: float = Field(0.3, gt=0)
    """The L2 penalty of the kernel ridge regression."""
    max_items: int = Field(3000, ge=1)
    """The regression is trained on this many items, those most popular recently."""


class ContentMember(ColdStartMember):
    """Scores cold-start items by kernel ridge regression on their text.

    Attributes:
        support_items: The sorted indices of the items that the regression is trained on.
        weights: Support items x cold-start items.
        prior: Each cold-start item's predicted fraction of all interactions.
        graph: Items x items of text similarity, with rows only for items that have at most
            `_MAX_RARE_ITEM_USERS` users.
    """

    support_items: np.ndarray
    weights: sparse.csr_array
    prior: np.ndarray
    graph: sparse.csr_array

    name = "content"
    about = "Items that nobody has had yet, by their descriptions."
    version = 2
    renamed_fields = {2: {"teachers": "support_items", "unsold": "cold_start_items"}}
    Settings = ContentSettings
    automatic = True
    explains = {"content_score": None}

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: ContentSettings, context: Context) -> Self:
        trends = fold.trends
        terms = build_term_matrix(fold.catalogue)
        has_terms = np.diff(terms.indptr) > 0
        has_no_feedback = fold.feedback_user_counts == 0
        cold_items = np.flatnonzero(has_terms & has_no_feedback & fold.catalogue.available)
        support_count = 0
        if len(cold_items):
            affordable_count = int((_MAX_MULTIPLICATIONS / len(cold_items)) ** 0.5)
            support_count = min(settings.max_items, affordable_count)
        by_popularity = trends.items_by_recent_popularity
        can_support = has_terms & (trends.users > 0)
        support_items = np.sort(by_popularity[can_support[by_popularity]][:support_count])

        weights = _solve_kernel_ridge(terms[support_items], terms[cold_items], settings.l2)
        half_life = _TREND_HALF_LIFE_DAYS * fold.time_scale
        prior = trends.compute_share(half_life)[support_items] @ weights
        boosts = sparse.diags_array(trends.compute_lift(half_life)[support_items] ** 0.5)
        rare_items = np.flatnonzero(has_terms & (trends.users <= _MAX_RARE_ITEM_USERS))
        return cls(
            cold_start_items=cold_items,
            support_items=support_items,
            weights=to_canonical_csr(boosts @ weights),
            prior=prior.astype(np.float32),
            graph=_find_text_neighbours(terms, rare_items, context.compute),
        )

    @classmethod
    @override
    def memory(cls, size: Size, settings: ContentSettings) -> dict[str, float]:
        kernel_bytes = 16.0 * min(size.items, settings.max_items) ** 2
        term_bytes = 3000 * size.items
        return {"max_items": kernel_bytes + term_bytes}

    def predict_cold_start_scores(self, request: Request) -> np.ndarray:
        """Return scores of shape (users, cold-start items), on the scale of SLIM's scores."""
        return request.memoize(self, lambda: self._compute_scores(request))

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        scores = self.predict_cold_start_scores(request)
        return request.top(scores, k, self.cold_start_items, floor=-np.inf)

    @override
    def compute_threshold(self, request: Request) -> np.ndarray | float:
        """Return the last score of each user's SLIM list, or infinity if SLIM is not fitted."""
        slim = request.members.get(SlimMember.name)
        if slim is None:
            return np.inf
        return slim.candidates(request, request.rules.length).scores[:, -1:]

    @override
    def similar(self, items: np.ndarray) -> sparse.csr_array:
        return self.graph[items]

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        histories = request.users.apply_decay(request.fold.scale_half_life(_HISTORY_HALF_LIFE_DAYS))
        column_pairs = Pairs(pairs.rows, np.searchsorted(self.cold_start_items, pairs.items))
        cited_items = find_largest_terms(
            histories, self._weights_by_target, column_pairs, request.rules.citable
        )
        return Reasons.from_cited_items(cited_items, DESCRIBED_LIKE, request.fold)

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation | None:
        matches = np.flatnonzero(self.cold_start_items == item)
        if not len(matches):
            return None
        score = float(self.predict_cold_start_scores(request)[0, matches[0]])
        sentence = f"Nobody has had it yet. From its title and attributes it scores {score:.4f}."
        return MemberExplanation({"content_score": score}, sentence)

    def _compute_scores(self, request: Request) -> np.ndarray:
        """Average the predictions from the decayed history and from SLIM's scores."""
        half_life = request.fold.scale_half_life(_HISTORY_HALF_LIFE_DAYS)
        targets = [request.users.apply_decay(half_life)]
        if slim := request.members.get(SlimMember.name):
            targets.append(sparse.csr_array(request.get_scores(slim)))
        support_totals = sum(target @ self._support_indicator for target in targets)
        popularity_scores = np.outer(_POPULARITY_WEIGHT * support_totals, self.prior)
        personal_scores = sum(multiply_to_dense(target, self._full_weights) for target in targets)
        return (personal_scores + popularity_scores) / len(targets)

    @cached_property
    def _support_indicator(self) -> np.ndarray:
        return np.bincount(self.support_items, minlength=self.graph.shape[0]).astype(np.float32)

    @cached_property
    def _full_weights(self) -> sparse.csr_array:
        """`weights` expanded to a row for every item, to avoid a column selection per request."""
        selection = sparse.eye_array(self.graph.shape[0], format="csc")[:, self.support_items]
        return to_canonical_csr(selection @ self.weights)

    @cached_property
    def _weights_by_target(self) -> sparse.csr_array:
        return to_canonical_csr(self._full_weights.T)


def build_term_matrix(catalogue: Catalogue) -> sparse.csr_array:
    """Build an items x terms TF-IDF matrix from `catalogue`, with rows of unit length.

    The terms are the character n-grams of title words, the categories, and the text attributes.
    """
    item_count = len(catalogue.ids)
    title_words = catalogue.split_titles()
    word_ngrams = _build_ngram_matrix(build_vocabulary(title_words.explode()))
    title_ngrams = build_membership_matrix([title_words], item_count) @ word_ngrams
    attribute_tags = build_membership_matrix(catalogue.attributes.values(), item_count)
    tags = sparse.hstack([catalogue.categories, attribute_tags])
    title_weights = _apply_sublinear_tf_idf(to_canonical_csr(title_ngrams))
    tag_weights = _TAG_WEIGHT * _apply_sublinear_tf_idf(to_canonical_csr(tags))
    return _normalize_rows(to_canonical_csr(sparse.hstack([title_weights, tag_weights])))


def _build_ngram_matrix(words: pl.Series) -> sparse.csr_array:
    """Build a binary matrix of `words` x character n-grams, padding each word with spaces."""
    padded_words = " " + words.str.head(_MAX_WORD_LENGTH) + " "
    max_padded_length = _MAX_WORD_LENGTH + 2
    slices = [
        pl.first().str.slice(offset, length)
        for length in _NGRAM_LENGTHS
        for offset in range(max_padded_length - length + 1)
    ]
    ngrams = pl.concat_list(slices).list.filter(pl.element().str.len_chars() >= _NGRAM_LENGTHS[0])
    return build_membership_matrix([padded_words.to_frame().select(ngrams).to_series()], len(words))


def _apply_sublinear_tf_idf(counts: sparse.csr_array) -> sparse.csr_array:
    """Weight `counts` (items x terms) by (1 + log tf) * (1 + log idf), and normalize the rows.

    Terms that occur in only one item are dropped. The weight differs from that of
    `catalogue.apply_tf_idf`, which is tf * log idf.
    """
    item_counts = np.bincount(counts.indices, minlength=counts.shape[1])[counts.indices]
    idf = np.where(item_counts > 1, 1 + np.log(counts.shape[0] / item_counts), 0)
    weights = replace_values(counts, (1 + np.log(counts.data)) * idf)
    return _normalize_rows(to_canonical_csr(weights))


def _normalize_rows(matrix: sparse.csr_array) -> sparse.csr_array:
    norms = np.sqrt(replace_values(matrix, matrix.data**2).sum(axis=1))
    return replace_values(matrix, matrix.data / np.repeat(norms, np.diff(matrix.indptr)))


def _solve_kernel_ridge(
    support_terms: sparse.csr_array, target_terms: sparse.csr_array, l2: float
) -> sparse.csr_array:
    """Return kernel ridge weights (support items x target items), pruned by magnitude.

    The kernel is the squared cosine, so that one near duplicate outweighs many weak matches.
    """
    support_count = support_terms.shape[0]
    target_count = target_terms.shape[0]
    if not support_count:
        return sparse.csr_array((0, target_count), dtype=np.float32)
    support_by_term = to_canonical_csr(support_terms.T)
    kernel = multiply_to_dense(support_terms, support_by_term) ** 2
    kernel[np.diag_indices_from(kernel)] += l2
    cholesky = linalg.cho_factor(kernel, overwrite_a=True)
    retained_count = max(_MAX_TOTAL_WEIGHTS // target_count, _MIN_WEIGHTS_PER_ITEM)
    dropped_count = max(support_count - retained_count, 0)
    blocks = []
    for rows in split_into_slices(target_count, _SOLVE_BLOCK_ITEMS):
        cross_kernel = multiply_to_dense(target_terms[rows], support_by_term).T ** 2
        weights = linalg.cho_solve(cholesky, cross_kernel)
        del cross_kernel
        thresholds = np.partition(np.abs(weights), dropped_count, axis=0)[dropped_count]
        blocks.append(sparse.csc_array(weights * (np.abs(weights) >= thresholds)))
    return to_canonical_csr(sparse.hstack(blocks))


def _find_text_neighbours(
    terms: sparse.csr_array, items: np.ndarray, compute: Compute
) -> sparse.csr_array:
    """Return an items x items similarity matrix of `terms`, with entries only in rows `items`."""
    by_term = to_canonical_csr(terms.T)
    by_term = by_term[np.flatnonzero(np.diff(by_term.indptr) <= _MAX_ITEMS_PER_TERM)]
    norms = np.ones(terms.shape[0])
    return find_nearest_neighbours(by_term, norms, items, _NEIGHBOUR_COUNT, compute)
