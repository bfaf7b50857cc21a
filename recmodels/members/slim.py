"""SLIM (Ning and Karypis 2011) as a member. A score is a sum of weights from a user's history."""

from dataclasses import replace
from functools import cached_property
from typing import Self, override

import numpy as np
import polars as pl
from pydantic import Field
from scipy import sparse

from nightrec.recmodels.algorithms.slim.model import SLIM
from nightrec.recmodels.algorithms.slim.problem import MAX_GRAM_BYTES
from nightrec.recmodels.algorithms.slim.settings import SlimSettings
from nightrec.recmodels.data import UNKNOWN, Fold
from nightrec.recmodels.kernels import gather_entries, product
from nightrec.recmodels.kernels.arrays import replace_values, to_canonical_csr
from nightrec.recmodels.kernels.top_k import NO_ITEM, select_top_k
from nightrec.recmodels.members import (
    Between,
    Context,
    Feature,
    GeneratorMember,
    IndexMapping,
    MemberExplanation,
    Pairs,
    Request,
    Size,
)
from nightrec.recmodels.rules.reasons import GOES_WITH, Reasons, find_largest_terms
from nightrec.schemas import columns

_EXPLAINED_TERM_COUNT = 8
# Additional items of a category would score no higher, and would lengthen every user's sparse row.
_MAX_BACK_OFF_ITEMS_PER_CATEGORY = 100
_POPULARITY_TIE_BREAK = 1e-3


class NightlySlimSettings(SlimSettings):
    """The section `[models.slim]`."""

    neighbours: int = Field(120, ge=0, le=5000)
    max_weights: int | None = Field(300, ge=1)
    half_life_days: float | None = Field(None, gt=0)
    """The half-life of the training data, at the log's time scale. By default there is no decay."""
    back_off_below: int = Field(5, ge=0)
    """Items with fewer users also get their category's mean weights, up to 100 items a category."""


class SlimMember(GeneratorMember):
    """Scores items by SLIM. Items with under `back_off_below` users back off to category means.

    Attributes:
        weights: History items x scored items.
        to_category: History items x categories: the mean weight of each category's items.
        from_category: Categories x scored items: the fraction of that mean added to each item.
    """

    weights: sparse.csr_array
    to_category: sparse.csr_array
    from_category: sparse.csr_array

    name = "slim"
    about = "Items that go with those in the user's history."
    Settings = NightlySlimSettings
    search_space = {
        "l1": Between(0.1, 20),
        "l2": Between(1, 3000),
        "half_life_days": [7.0, 14.0, 30.0, 60.0, 120.0, 240.0, 480.0, None],
    }
    quota = 15
    optional = True
    explains = {"slim_score": None, "slim_terms": []}

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: NightlySlimSettings, context: Context) -> Self:
        past_only = settings.past_only and fold.has_timestamps
        options = settings.model_dump(include=set(SlimSettings.model_fields))
        options["past_only"] = past_only
        solver = SLIM(compute=context.compute, **options)
        weights = solver.fit(
            fold.users.apply_decay(fold.scale_half_life(settings.half_life_days)),
            start=context.start.weights if isinstance(context.start, cls) else None,
            times=fold.users.first_times if past_only else None,
            targets=fold.catalogue.available,
        ).weights.tocsr()
        back_off_shares = _compute_back_off_weights(fold, settings.back_off_below)
        averaging = _build_category_averaging(fold, np.diff(back_off_shares.indptr) > 0)
        return cls(
            weights=weights,
            to_category=to_canonical_csr(weights @ averaging),
            from_category=_limit_back_off_items(back_off_shares, fold),
        )

    @classmethod
    @override
    def memory(cls, size: Size, settings: NightlySlimSettings) -> dict[str, float]:
        if settings.neighbours and settings.positive and not settings.past_only:
            return {"neighbours": 50.0 * size.items * settings.neighbours + 24 * size.events}
        weight_count = min(size.items * (settings.max_weights or size.items), 10 * size.events)
        gram_bytes = 2.0 * size.items**2
        if gram_bytes > MAX_GRAM_BYTES:  # The solver then uses no Gram matrix.
            gram_bytes = 0
        return {"max_weights": 40.0 * weight_count + gram_bytes}

    @override
    def carried(self, moves: IndexMapping) -> Self:
        known_items = np.flatnonzero(moves.items != UNKNOWN)
        cells = (known_items, moves.items[known_items])
        shape = (len(moves.items), self.weights.shape[0])
        selection = to_canonical_csr(sparse.csr_array((np.ones(len(known_items)), cells), shape))
        return replace(self, weights=selection @ self.weights @ selection.T)

    @override
    def score(self, request: Request) -> sparse.csr_array:
        return self.score_with_decay(request, None)

    def score_with_decay(self, request: Request, half_life: float | None) -> sparse.csr_array:
        """Return cached users x items scores, from histories decayed at `half_life` days."""
        return request.memoize(
            (self, half_life), lambda: self._score_histories(request.users.apply_decay(half_life))
        )

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        recent_scores = self.score_with_decay(request, request.fold.recent_half_life)
        return [
            *super().features(request, pairs),
            Feature.from_scores("recent_slim", gather_entries(recent_scores, *pairs)),
        ]

    @override
    def reasons(self, request: Request, pairs: Pairs, half_life: float | None = None) -> Reasons:
        """Return reasons for `pairs` citing the largest SLIM terms, decayed at `half_life` days."""
        histories = request.users.apply_decay(half_life)
        cited_items = find_largest_terms(
            histories, self._weights_by_target, pairs, request.rules.citable
        )
        return Reasons.from_cited_items(cited_items, GOES_WITH, request.fold)

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation:
        history = request.users.liked
        catalogue = request.fold.catalogue
        back_off_weights = self.to_category[history.indices] @ self.from_category[:, [item]]
        item_weights = self.weights[history.indices][:, [item]] + back_off_weights
        values = history.data * item_weights.toarray()[:, 0]
        order = np.argsort(-np.abs(values), kind="stable")[: np.count_nonzero(values)]
        history_items = history.indices[order]
        terms = pl.DataFrame(
            {
                columns.ITEM: catalogue.ids[history_items],
                columns.TITLE: catalogue.titles[history_items],
                "term": values[order],
            }
        ).to_dicts()

        rows = terms[:_EXPLAINED_TERM_COUNT]
        other_values = [term["term"] for term in terms[_EXPLAINED_TERM_COUNT:]]
        if other_values:
            label = f"{len(other_values)} more"
            rows.append({columns.ITEM: label, columns.TITLE: None, "term": sum(other_values)})
        score = float(self.score(request)[0, item])
        sentence = f"SLIM score {score:.4f}, the sum of {len(terms)} terms from the user's history."
        return MemberExplanation({"slim_score": score, "slim_terms": terms}, sentence, rows)

    def _score_histories(self, histories: sparse.csr_array) -> sparse.csr_array:
        if not self.from_category.nnz:
            return product(histories, self.weights)
        category_scores = product(histories, self.to_category)
        inputs = sparse.hstack([histories, category_scores], format="csr")
        return product(inputs, self._weights_with_categories)

    @cached_property
    def _weights_by_target(self) -> sparse.csr_array:
        return to_canonical_csr(self.weights.T)

    @cached_property
    def _weights_with_categories(self) -> sparse.csr_array:
        return sparse.vstack([self.weights, self.from_category], format="csr")


def _compute_back_off_weights(fold: Fold, min_user_count: int) -> sparse.csr_array:
    """Return the category back-off weights, of shape (categories, items).

    An item's total weight decreases linearly from 1 at no users to 0 at `min_user_count` users.
    """
    categories = fold.catalogue.categories
    shares = np.maximum(min_user_count - fold.feedback_user_counts, 0) / max(min_user_count, 1)
    shares[~fold.catalogue.available] = 0
    return to_canonical_csr(categories.T * (shares / np.maximum(categories.sum(axis=1), 1)))


def _build_category_averaging(fold: Fold, is_needed: np.ndarray) -> sparse.csr_array:
    """Return an items x categories matrix that averages over each category's items with users.

    The columns of categories for which `is_needed` is false are zero.
    """
    memberships = fold.catalogue.categories * (fold.trends.users > 0)[:, None]
    return to_canonical_csr(memberships * (is_needed / np.maximum(memberships.sum(axis=0), 1)))


def _limit_back_off_items(shares: sparse.csr_array, fold: Fold) -> sparse.csr_array:
    """Retain the `_MAX_BACK_OFF_ITEMS_PER_CATEGORY` largest weights in each row of `shares`.

    Ties are broken by item popularity in `fold`.
    """
    popularity = fold.trends.shares[-1] / (fold.trends.shares[-1].max() + 1e-30)
    priorities = shares.data * (1 + _POPULARITY_TIE_BREAK * popularity[shares.indices])
    retained = select_top_k(
        replace_values(shares, priorities), _MAX_BACK_OFF_ITEMS_PER_CATEGORY, floor=0
    )
    rows, ranks = np.nonzero(retained.items != NO_ITEM)
    cells = (rows, retained.items[rows, ranks])
    return to_canonical_csr(sparse.coo_array((gather_entries(shares, *cells), cells), shares.shape))
