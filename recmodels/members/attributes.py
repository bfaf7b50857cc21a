"""Ranker features from the item and user tables, and from the similarity of titles and tags."""

from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Self, override

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.data.catalogue import build_membership_matrix
from nightrec.recmodels.kernels import product, replace_values
from nightrec.recmodels.kernels.products import compute_row_dot_products
from nightrec.recmodels.members import Context, Feature, FeatureMember, Pairs, Request
from nightrec.recmodels.members.affinities import (
    NumberProfile,
    TextProfile,
    compute_category_trends,
    compute_history_value_shares,
)
from nightrec.recmodels.members.history import weight_histories_by_recency
from nightrec.schemas import Section

# A feature that is derived from one attribute is named by one of these and the column's name.
ITEM_PREFIX = "item."
USER_PREFIX = "user."
AFFINITY_PREFIX = "affinity."
ATTRIBUTE_FEATURE_PREFIXES = (ITEM_PREFIX, USER_PREFIX, AFFINITY_PREFIX)
MAX_AFFINITIES = 12  # Each costs a sparse dot product for each candidate.

_MEMORY_DAYS = 7.0  # Of the histories that affinities are computed from, at time scale 1.
# Each history is smoothed with this many pseudo-items that have the global term distribution.
_PRIOR_ITEM_COUNT = 3


@dataclass(frozen=True, eq=False)
class TermProfile:
    """The items' terms, which are either tags or title words.

    Attributes:
        item_terms: Items x terms of weights.
        global_shares: Each term's smoothed fraction of all positive interactions.
    """

    item_terms: sparse.csr_array
    global_shares: np.ndarray

    @classmethod
    def from_items(cls, item_terms: sparse.csr_array, user_counts: np.ndarray) -> Self:
        """Build the profile from `item_terms` (items x terms) and the items' `user_counts`."""
        shares = (user_counts @ item_terms + 0.1) / (user_counts.sum() + 1)
        return cls(item_terms, shares.astype(np.float32))

    def compute_affinity(self, histories: sparse.csr_array, pairs: Pairs) -> np.ndarray:
        """Compute the term affinity of each user-item pair in `pairs`.

        The affinity is the sum, over the item's terms, of the log ratio of the term's frequency in
        the user's history to its global frequency.

        Args:
            histories: Users x items of positive interactions.
            pairs: The user rows and items to compute it for.
        """
        user_terms = product(histories, self.item_terms)
        ratios = user_terms.data / self.global_shares[user_terms.indices] / _PRIOR_ITEM_COUNT
        log_lifts = replace_values(user_terms, np.log1p(ratios))
        # The log ratio of a term that is absent from the history. It keeps `log_lifts` sparse.
        offsets = -np.log1p(np.diff(histories.indptr) / _PRIOR_ITEM_COUNT).astype(np.float32)
        return (
            compute_row_dot_products(log_lifts, self.item_terms, *pairs)
            + offsets[pairs.rows] * self._item_weight_sums[pairs.items]
        )

    def compute_cosine(self, histories: sparse.csr_array, pairs: Pairs) -> np.ndarray:
        """Compute the cosine similarity of the user's and the item's terms for each of `pairs`.

        The rows of `item_terms` must have unit length.
        """
        user_terms = product(histories, self.item_terms)
        squares = replace_values(user_terms, user_terms.data**2)
        norms = np.sqrt(squares @ np.ones_like(self.global_shares) + np.float32(1e-9))
        return compute_row_dot_products(user_terms, self.item_terms, *pairs) / norms[pairs.rows]

    @cached_property
    def _item_weight_sums(self) -> np.ndarray:
        return self.item_terms.sum(axis=1)


@dataclass(frozen=True, eq=False)
class AttributeProfiles:
    """The first `MAX_AFFINITIES` item attributes, and the trends of the categories.

    Attributes:
        texts: The attributes of text or tags, by column name.
        numbers: The numeric attributes, by column name.
        category_trends: By feature name, values of shape (items,). Empty without categories.
    """

    texts: dict[str, TextProfile]
    numbers: dict[str, NumberProfile]
    category_trends: dict[str, np.ndarray]

    @classmethod
    def from_fold(cls, fold: Fold) -> Self:
        """Build the profiles of the catalogue of `fold`."""
        texts = {}
        numbers = {}
        for name, column in islice(fold.catalogue.attributes.items(), MAX_AFFINITIES):
            if column.dtype.is_numeric():
                numbers[name] = NumberProfile.from_column(column)
            else:
                texts[name] = TextProfile.from_column(column, fold)
        return cls(texts, numbers, compute_category_trends(fold))

    def compute_features(self, fold: Fold, pairs: Pairs) -> list[Feature]:
        """Compute the affinities and the category features of `pairs` of the users of `fold`."""
        if not (self.texts or self.numbers or self.category_trends):
            return []
        histories = weight_histories_by_recency(fold.users, _MEMORY_DAYS * fold.time_scale)
        features = []
        for name, profile in (self.texts | self.numbers).items():
            affinities = profile.compute_affinity(histories, pairs)
            features.append(Feature(AFFINITY_PREFIX + name, affinities, is_monotonic=True))
        if self.category_trends:
            shares = compute_history_value_shares(histories, fold.catalogue.categories, pairs)
            features.append(Feature("category_share_of_history", shares, is_monotonic=True))
        for name, values in self.category_trends.items():
            features.append(Feature(name, values[pairs.items]))
        return features


class AttributesMember(FeatureMember):
    """Computes ranker features from the attribute columns and from item-history text similarity.

    Attributes:
        tags: The values of all text attributes.
        words: The TF-IDF weights of title words, in rows of unit length.
        profiles: What the affinities are computed from. None in a release of format 2.
    """

    tags: TermProfile
    words: TermProfile
    profiles: AttributeProfiles | None = None

    name = "attributes"
    about = "The columns of the item and user tables."
    version = 2
    renamed_fields = {
        2: {
            "tags.of_items": "item_terms",
            "tags.usual": "global_shares",
            "words.of_items": "item_terms",
            "words.usual": "global_shares",
        }
    }
    automatic = True

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: Section, context: Context) -> Self:
        tags = build_membership_matrix(fold.catalogue.attributes.values(), fold.users.n_items)
        return cls(
            TermProfile.from_items(tags, fold.trends.users),
            TermProfile.from_items(fold.catalogue.words, fold.trends.users),
            AttributeProfiles.from_fold(fold),
        )

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        features = [
            Feature(name, values, is_monotonic=True)
            for name, values in self._compute_similarities(request, pairs).items()
        ]
        for name, values in request.fold.catalogue.attributes.items():
            features.append(Feature(ITEM_PREFIX + name, values[pairs.items]))
        for name, values in request.users.attributes.items():
            features.append(Feature(USER_PREFIX + name, values[pairs.rows]))
        if self.profiles:
            features += self.profiles.compute_features(request.fold, pairs)
        return features

    def _compute_similarities(self, request: Request, pairs: Pairs) -> dict[str, np.ndarray]:
        histories = request.users.liked
        similarities = {}
        if self.tags.item_terms.nnz:
            tag_counts = np.maximum(np.diff(self.tags.item_terms.indptr)[pairs.items], 1)
            similarities["tag_affinity"] = self.tags.compute_affinity(histories, pairs) / tag_counts
        if self.words.item_terms.nnz:
            recent_histories = request.users.apply_decay(request.fold.recent_half_life)
            similarities["title_affinity"] = self.words.compute_affinity(histories, pairs)
            similarities["title_similarity"] = self.words.compute_cosine(histories, pairs)
            similarities["recent_title_similarity"] = self.words.compute_cosine(
                recent_histories, pairs
            )
        return similarities
