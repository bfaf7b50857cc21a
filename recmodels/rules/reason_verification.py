"""Verification of the claims that members and shelves propose, against the log's statistics.

A row gets the first of these that is true, or else no reason:

1. The item is in the user's own history.
2. The proposed claim, if it relates the item to the history.
3. The item is rising, new, popular lately or popular overall.
"""

import re
from functools import lru_cache, partial
from itertools import repeat

import numpy as np

from nightrec.recmodels.data import Catalogue, Fold
from nightrec.recmodels.data.associations import ASSOCIATED, FOLLOWS, Associations
from nightrec.recmodels.data.item_activity import ItemActivity
from nightrec.recmodels.kernels import NO_ITEM, Pairs
from nightrec.recmodels.kernels.products import compute_row_dot_products
from nightrec.recmodels.rules.history_reasons import describe_pair_events
from nightrec.recmodels.rules.reasons import (
    CLAIMS,
    DESCRIBED_LIKE,
    GOES_WITH,
    OFTEN_FOLLOWS,
    SIMILAR_HISTORIES,
    Reasons,
)

_CLAIM_CODES = {claim: code for code, claim in enumerate(CLAIMS)}
_NO_CLAIM = -1  # The code of a text that is published as it is.
_MIN_SHARED_HISTORY_ITEMS = 2
_MAX_CHECKED_HISTORY_ITEMS = 200  # It bounds the cost of verifying `SIMILAR_HISTORIES`.
_MIN_SHARED_WORD_FRACTION = 0.5


def verify_reasons(fold: Fold, pairs: Pairs, proposed: Reasons, timezone: str) -> Reasons:
    """Replace each claim in `proposed` by a true reason, or by None. Other texts are retained.

    Args:
        fold: The fold of the request, whose `statistics` the claims are verified against.
        pairs: The listed rows and items.
        proposed: A proposed reason for each of `pairs`. It is modified in place and returned.
        timezone: The time zone of the dates in reasons.
    """
    codes = np.fromiter(
        map(_CLAIM_CODES.get, proposed.text, repeat(_NO_CLAIM)), np.int8, len(proposed.text)
    )
    pending = np.flatnonzero(codes != _NO_CLAIM)
    cited_items = proposed.because[pending]
    proposed.because[pending] = NO_ITEM
    proposed.text[pending] = None
    if fold.statistics is None or not len(pending):
        return proposed

    history_indices, history_texts = describe_pair_events(fold, pairs.take(pending), timezone)
    if len(history_indices):
        proposed.text[pending[history_indices]] = history_texts
        proposed.because[pending[history_indices], 0] = pairs.items[pending[history_indices]]
        pending = np.delete(pending, history_indices)
        cited_items = np.delete(cited_items, history_indices, axis=0)

    texts, is_cited = _verify_claims(fold, pairs.take(pending), codes[pending], cited_items)
    proposed.text[pending] = texts
    proposed.because[pending[is_cited]] = cited_items[is_cited]
    return proposed


def _verify_claims(
    fold: Fold, pairs: Pairs, codes: np.ndarray, cited_items: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a text or None for each of `pairs`, and whether the text names a cited item."""
    assert fold.statistics
    activity = fold.statistics.activity
    associations = fold.statistics.associations
    texts = _describe_activity(activity, pairs.items, fold.has_timestamps)

    indices = np.flatnonzero(codes == _CLAIM_CODES[SIMILAR_HISTORIES])
    if len(indices):
        is_true = _has_similar_histories(fold, associations, pairs.take(indices))
        texts[indices[is_true]] = SIMILAR_HISTORIES

    finders = {
        OFTEN_FOLLOWS: partial(associations.find_first, flag=FOLLOWS),
        DESCRIBED_LIKE: partial(_find_first_described_alike, fold.catalogue),
        GOES_WITH: partial(associations.find_first, flag=ASSOCIATED),
    }
    is_cited = np.zeros(len(codes), bool)
    for claim, find_first in finders.items():
        is_tried = cited_items[:, 0] != NO_ITEM
        is_tried &= ~is_cited if claim == GOES_WITH else codes == _CLAIM_CODES[claim]
        indices = np.flatnonzero(is_tried)
        if not len(indices):
            continue
        named_items = find_first(cited_items[indices], pairs.items[indices])
        indices = indices[named_items != NO_ITEM]
        distinct_items, inverse = np.unique(
            named_items[named_items != NO_ITEM], return_inverse=True
        )
        claim_texts = (f"{claim} " + fold.catalogue.labels[distinct_items])[inverse]
        is_rising = activity.rising_factors[pairs.items[indices]] > 0
        claim_texts[is_rising] = texts[indices[is_rising]] + ", and " + claim_texts[is_rising]
        texts[indices] = claim_texts
        is_cited[indices] = True
    return texts, is_cited


def _describe_activity(
    activity: ItemActivity, items: np.ndarray, has_timestamps: bool
) -> np.ndarray:
    """Return the most specific true text on the activity of each of `items`, or None."""
    texts = np.full(len(items), None, object)
    texts[activity.is_popular[items]] = "popular overall" if has_timestamps else "popular"
    texts[activity.is_popular_lately[items]] = "popular lately"
    texts[activity.is_new[items]] = "new"
    factors = activity.rising_factors[items]
    for factor in set(factors[factors > 0].tolist()):
        texts[factors == factor] = f"rising: {factor} times its usual rate"
    return texts


def _has_similar_histories(fold: Fold, associations: Associations, pairs: Pairs) -> np.ndarray:
    """Return whether each item is associated with enough items of its row's history.

    That is `_MIN_SHARED_HISTORY_ITEMS` items, or all the items of a shorter history.
    """
    histories = fold.users.liked
    starts = histories.indptr[pairs.rows]
    lengths = np.minimum(histories.indptr[pairs.rows + 1] - starts, _MAX_CHECKED_HISTORY_ITEMS)
    pair_indices = np.arange(len(lengths)).repeat(lengths)
    entries = (starts - lengths.cumsum() + lengths)[pair_indices] + np.arange(len(pair_indices))
    is_associated = associations.has_flag(
        histories.indices[entries], pairs.items[pair_indices], ASSOCIATED
    )
    counts = np.bincount(pair_indices[is_associated], minlength=len(lengths))
    return counts >= np.clip(lengths, 1, _MIN_SHARED_HISTORY_ITEMS)


def _find_first_described_alike(
    catalogue: Catalogue, candidates: np.ndarray, items: np.ndarray
) -> np.ndarray:
    """Return each row's first of `candidates` that is described like its item, or `NO_ITEM`."""
    categories = catalogue.categories
    rows, positions = np.nonzero(candidates != NO_ITEM)
    pairs = (items[rows], candidates[rows, positions])
    is_alike = compute_row_dot_products(categories, categories, *pairs) > 0
    titles = [catalogue.titles.gather(side[~is_alike]).to_list() for side in pairs]
    is_alike[~is_alike] = list(map(_share_words, *titles, strict=True))
    is_match = np.zeros(candidates.shape, bool)
    is_match[rows, positions] = is_alike
    first_matches = candidates[np.arange(len(items)), is_match.argmax(axis=1)]
    return np.where(is_match.any(axis=1), first_matches, NO_ITEM)


@lru_cache(100_000)
def _share_words(first_title: str | None, second_title: str | None) -> bool:
    """Return whether `_MIN_SHARED_WORD_FRACTION` of the shorter title's words are in the other."""
    first_words, second_words = (
        set(re.findall(r"\w+", (title or "").lower())) for title in (first_title, second_title)
    )
    required_count = _MIN_SHARED_WORD_FRACTION * min(len(first_words), len(second_words))
    return len(first_words & second_words) >= max(required_count, 1)
