"""Generation of item-to-item similarity lists, which are short rather than padded."""

from typing import override

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data.associations import SIMILAR
from nightrec.recmodels.kernels import (
    NO_ITEM,
    Pairs,
    RankedLists,
    gather_entries,
    get_entry_rows,
    replace_values,
    to_canonical_csr,
)
from nightrec.recmodels.kernels.top_k import select_top_k
from nightrec.recmodels.members import Member, Request
from nightrec.recmodels.members.content import ContentMember
from nightrec.recmodels.members.item_graph import ItemGraphMember
from nightrec.recmodels.ranking.list_generation import ListGenerator
from nightrec.recmodels.rules.reasons import Reasons

CATEGORY_SOURCE = "category"  # The `source` of a row that only shares a category with the item.
_MIN_TEXT_SIMILARITY = 0.25
_MAX_CATEGORY_SCORE = 0.1
_MAX_CATEGORY_FRACTION = 0.5  # A category with more of the catalogue's items implies no similarity.
_MIN_CATEGORY_CANDIDATES = 100


class SimilarItemsGenerator(ListGenerator):
    """Generator of similar-item lists, for a request with one item per row.

    A list has the neighbours of each member, from the last in training order to the first and with
    cold-start members last. Then come the popular items of the item's smallest category.
    """

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        similarities = self._get_neighbours(request)
        matrices = list(similarities.values())
        if request.fold.catalogue.categories.nnz:
            matrices.append(_remove_entries(_score_category_items(request, k), matrices))
        lists = [request.top(matrix, k) for matrix in matrices]
        items = np.hstack([ranked.items for ranked in lists])
        scores = np.hstack([ranked.scores for ranked in lists])
        order = np.argsort(items == NO_ITEM, axis=1, kind="stable")[:, :k]
        # The sources' scales differ, so a score is limited to the one above it.
        scores = np.minimum.accumulate(np.take_along_axis(scores, order, axis=1), axis=1)
        return RankedLists(np.take_along_axis(items, order, axis=1), scores)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        return Reasons.from_text(None, len(pairs.rows))

    def find_sources(self, request: Request, pairs: Pairs) -> pl.Series:
        """Return the name of the member that proposed each of `pairs`, or `CATEGORY_SOURCE`."""
        similarities = self._get_neighbours(request)
        source_indices = np.full(len(pairs.rows), len(similarities))
        for index, matrix in enumerate(similarities.values()):
            source_indices[gather_entries(matrix, *pairs) > 0] = index
        return pl.Series([*similarities, CATEGORY_SOURCE]).gather(source_indices)

    def _get_neighbours(self, request: Request) -> dict[str, sparse.csr_array]:
        return request.memoize(SimilarItemsGenerator, lambda: _collect_neighbours(request))


def _collect_neighbours(request: Request) -> dict[str, sparse.csr_array]:
    """Return each member's (rows, items) similarities in list order, with no pair twice."""
    members = list(reversed(list(request.members.values())))
    members.sort(key=lambda member: member.role == "cold_start")
    similarities: dict[str, sparse.csr_array] = {}
    for member in members:
        matrix = member.similar(request.users.item)
        if matrix is not None:
            matrix = _remove_weak_neighbours(request, member, to_canonical_csr(matrix))
            similarities[member.name] = _remove_entries(matrix, list(similarities.values()))
    return similarities


def _remove_weak_neighbours(
    request: Request, member: Member, matrix: sparse.csr_array
) -> sparse.csr_array:
    """Remove the chance co-occurrences or the weak text matches from the `matrix` of `member`."""
    statistics = request.fold.statistics
    if isinstance(member, ItemGraphMember) and statistics:
        query_items = request.users.item[get_entry_rows(matrix)]
        is_similar = statistics.associations.has_flag(query_items, matrix.indices, SIMILAR)
    elif isinstance(member, ContentMember):
        is_similar = matrix.data >= _MIN_TEXT_SIMILARITY
    else:
        is_similar = matrix.data > 0
    return to_canonical_csr(replace_values(matrix, matrix.data * is_similar))


def _remove_entries(matrix: sparse.csr_array, others: list[sparse.csr_array]) -> sparse.csr_array:
    """Return `matrix` without the entries that any of `others` has."""
    rows = get_entry_rows(matrix)
    values = matrix.data.copy()
    for other in others:
        values[gather_entries(other, rows, matrix.indices) > 0] = 0
    return to_canonical_csr(replace_values(matrix, values))


def find_smallest_categories(categories: sparse.csr_array, items: np.ndarray) -> Pairs:
    """Return pairs of an index in `items` and the smallest category of that item.

    `categories` has shape (items, categories). A category with over `_MAX_CATEGORY_FRACTION` of the
    catalogue is ignored, so an item may have no pair.
    """
    item_count, category_count = categories.shape
    sizes = np.bincount(categories.indices, minlength=category_count)
    memberships = categories[items]
    member_sizes = sizes[memberships.indices]
    is_informative = member_sizes <= _MAX_CATEGORY_FRACTION * item_count
    specificity = replace_values(memberships, (is_informative / member_sizes).astype(np.float32))
    return Pairs.from_lists(select_top_k(specificity, 1, floor=0).items)


def _score_category_items(request: Request, k: int) -> sparse.csr_array:
    """Score the allowed items of each row's smallest category, by their recent popularity."""
    categories = request.fold.catalogue.categories
    item_count = request.users.n_items
    rows, row_categories = find_smallest_categories(categories, request.users.item)
    if not len(rows):
        return to_canonical_csr((len(request.users), item_count))

    distinct_categories, category_indices = np.unique(row_categories, return_inverse=True)
    popularity = np.empty(item_count, np.float32)
    popularity[request.fold.trends.items_by_recent_popularity] = np.linspace(
        _MAX_CATEGORY_SCORE, 0, item_count, endpoint=False
    )
    members = to_canonical_csr(categories[:, distinct_categories].T)
    scores = replace_values(members, popularity[members.indices])
    # Up to `k` candidates are already listed as neighbours, and one is the item itself.
    candidate_count = max(2 * k + 1, _MIN_CATEGORY_CANDIDATES)
    # All rows of a request are for one visitor, whose rules may allow few of a category's items.
    mask = request.rules.build_mask(request.users)
    allowed = mask.is_allowed(np.zeros(item_count, np.int32), np.arange(item_count))
    top_items = select_top_k(scores, candidate_count, None, allowed, floor=0).items
    positions, items = Pairs.from_lists(top_items[category_indices])
    shape = (len(request.users), item_count)
    return to_canonical_csr(sparse.coo_array((popularity[items], (rows[positions], items)), shape))
