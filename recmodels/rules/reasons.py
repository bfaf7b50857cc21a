"""Reasons for listed items: a short text, and the history items that contributed most.

A member proposes one of `CLAIMS` as a text, and `reason_verification` replaces it by a sentence
that the log supports. Any other text is published as it is.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import NO_ITEM, CsrArrays, Pairs, kernel
from nightrec.recmodels.kernels.top_k import insert_sorted

MAX_CITED_ITEMS = 3

GOES_WITH = "goes with"
OFTEN_FOLLOWS = "often follows"
DESCRIBED_LIKE = "described like"
SIMILAR_HISTORIES = "liked by people with similar histories"
POPULAR_LATELY = "popular lately"
IN_HISTORY = "in this history"
CLAIMS = (GOES_WITH, OFTEN_FOLLOWS, DESCRIBED_LIKE, SIMILAR_HISTORIES, POPULAR_LATELY, IN_HISTORY)


class Reasons(NamedTuple):
    """The cited items and the reason text for a sequence of user-item pairs.

    Attributes:
        because: The cited items' indices, int32 of shape (pairs, MAX_CITED_ITEMS), strongest first
            and padded with `NO_ITEM`.
        text: Strings of shape (pairs,), or None for a pair with no reason. The type is an object
            array, because a single polars call would cost more than generating one user's list.
    """

    because: np.ndarray
    text: np.ndarray

    @classmethod
    def from_text(cls, text: str | np.ndarray | None, count: int) -> Reasons:
        """Return `count` reasons without citations. `text` is one string, or a string per pair."""
        because = np.full((count, MAX_CITED_ITEMS), NO_ITEM, np.int32)
        return cls(because, np.full(count, text, object))

    @classmethod
    def from_cited_items(cls, because: np.ndarray, prefix: str, fold: Fold) -> Reasons:
        """Return reasons whose text is `prefix` and the label of a cited item.

        If `prefix` is one of `CLAIMS`, verification later names the first cited item for which it
        is true. Otherwise the first cited item is named, and a pair with none has no reason.
        """
        if prefix in CLAIMS:
            return cls(because, np.full(len(because), prefix, object))
        cited_items, text_indices = np.unique(because[:, 0], return_inverse=True)
        texts = f"{prefix} " + fold.catalogue.labels[cited_items]
        texts[cited_items == NO_ITEM] = None
        return cls(because, texts[text_indices])


type ReasonProvider = Callable[[Pairs], Reasons]


def dispatch_reasons(
    pairs: Pairs, provider_indices: np.ndarray, providers: Sequence[ReasonProvider]
) -> Reasons:
    """Return the reason for each pair `i` from `providers[provider_indices[i]]`.

    Each provider is called at most once. A pair whose index matches no provider has no reason.
    """
    reasons = Reasons.from_text(None, len(provider_indices))
    for index, provider in enumerate(providers):
        pair_indices = np.flatnonzero(provider_indices == index)
        if len(pair_indices):
            because, text = provider(pairs.take(pair_indices))
            reasons.because[pair_indices] = because
            reasons.text[pair_indices] = text
    return reasons


def find_largest_terms(
    histories: sparse.csr_array,
    weights_by_target: sparse.csr_array,
    pairs: Pairs,
    citable: np.ndarray,
) -> np.ndarray:
    """Find the history items that contribute most to the scores of a linear item-item model.

    Args:
        histories: Shape (rows, source items).
        weights_by_target: Shape (target items, source items). A pair's score is the dot product of
            the user's row of `histories` and the item's row of `weights_by_target`.
        pairs: The pairs to explain. The search is fastest if equal rows are adjacent.
        citable: Booleans of shape (source items,): whether the item may be cited.

    Returns:
        The source items of the largest positive terms, in the layout of `Reasons.because`.
    """
    return _select_largest_terms(
        CsrArrays.from_matrix(histories),
        CsrArrays.from_matrix(weights_by_target),
        pairs.rows.astype(np.int64),
        pairs.items.astype(np.int32),
        citable,
    )


@kernel
def _select_largest_terms(
    histories: CsrArrays,
    weights: CsrArrays,
    rows: np.ndarray,
    items: np.ndarray,
    citable: np.ndarray,
) -> np.ndarray:
    because = np.full((len(rows), MAX_CITED_ITEMS), NO_ITEM, np.int32)
    top_terms = np.zeros(because.shape, np.float32)
    dense_history = np.zeros(len(citable), np.float32)  # The history of the current row.
    for pair, row in enumerate(rows):
        if pair == 0 or rows[pair - 1] != row:
            for entry in range(histories.indptr[row], histories.indptr[row + 1]):
                source = histories.indices[entry]
                dense_history[source] = histories.values[entry] if citable[source] else 0
        for entry in range(weights.indptr[items[pair]], weights.indptr[items[pair] + 1]):
            term = dense_history[weights.indices[entry]] * weights.values[entry]
            if term > top_terms[pair, MAX_CITED_ITEMS - 1]:
                insert_sorted(
                    because[pair], top_terms[pair], np.int64(weights.indices[entry]), term
                )
        if pair + 1 == len(rows) or rows[pair + 1] != row:
            for entry in range(histories.indptr[row], histories.indptr[row + 1]):
                dense_history[histories.indices[entry]] = 0
    return because
