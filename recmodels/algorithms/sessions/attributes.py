"""Item attributes, encoded as terms and numbers for the session model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.products import Query
from nightrec.recmodels.data.catalogue import Catalogue, apply_tf_idf, build_membership_matrix
from nightrec.recmodels.kernels import NO_ITEM, kernel
from nightrec.recmodels.kernels.top_k import select_top_k

_MAX_FIELD_COUNT = 6
_MAX_NUMBER_COUNT = 4
_MAX_FIELD_TERMS = 8  # For one item. Its rarest terms are retained.


@dataclass(frozen=True, eq=False)
class ItemAttributes:
    """The attributes of each item. A term is one value of a field, such as a brand or a word.

    Attributes:
        terms: int32 term indices of shape (items, width), padded with `NO_ITEM`.
        weights: The float32 TF-IDF weight of each entry of `terms`.
        field_offsets: Field f has the columns `field_offsets[f]:field_offsets[f + 1]` of `terms`,
            with its rarest term first.
        term_count: The number of terms in all fields.
        numbers: float32 of shape (items, numeric attributes): quantiles in (0, 1], or NaN.
    """

    terms: np.ndarray
    weights: np.ndarray
    field_offsets: list[int]
    term_count: int
    numbers: np.ndarray

    @classmethod
    def from_arrays(
        cls,
        item_count: int,
        fields: Sequence[sparse.csr_array] = (),
        numbers: Sequence[np.ndarray] = (),
    ) -> Self:
        """Encode the first 6 informative `fields` and the first 4 `numbers`.

        Args:
            item_count: The number of items.
            fields: A binary items x values matrix for each categorical attribute.
            numbers: An array of shape (items,) for each numeric attribute, NaN where missing.
        """
        terms = [np.empty((item_count, 0), np.int32)]
        weights = [np.empty((item_count, 0), np.float32)]
        term_count = 0
        for field in fields:
            if len(terms) > _MAX_FIELD_COUNT:
                break
            matrix = apply_tf_idf(field)
            if not matrix.data.any():
                continue
            width = min(int(np.diff(matrix.indptr).max()), _MAX_FIELD_TERMS)
            top = select_top_k(matrix, width, floor=0)
            terms.append(np.where(top.items == NO_ITEM, top.items, top.items + term_count))
            weights.append(top.scores)
            term_count += matrix.shape[1]
        quantiles = [_to_quantiles(values) for values in numbers[:_MAX_NUMBER_COUNT]]
        return cls(
            terms=np.hstack(terms),
            weights=np.hstack(weights),
            field_offsets=np.cumsum([block.shape[1] for block in terms]).tolist(),
            term_count=term_count,
            numbers=np.column_stack([np.empty((item_count, 0)), *quantiles]).astype(np.float32),
        )

    @classmethod
    def from_catalogue(cls, catalogue: Catalogue) -> Self:
        """Encode the categories, the title words and the attributes of `catalogue`."""
        item_count = len(catalogue.ids)
        columns = [catalogue.split_titles(), *catalogue.attributes.values()]
        fields = [build_membership_matrix([column], item_count) for column in columns]
        numbers = [column.to_numpy() for column in columns if column.dtype.is_numeric()]
        return cls.from_arrays(item_count, [catalogue.categories, *fields], numbers)

    @property
    def feature_layout(self) -> tuple[int, int]:
        """The number of fields and of numbers, which determine the ranker's feature columns."""
        return len(self.field_offsets) - 1, self.numbers.shape[1]

    def to_matrix(self, columns: slice | list[int] = slice(None)) -> sparse.csr_array:
        """Return the items x terms matrix of the weights in `columns` of `terms`."""
        terms = self.terms[:, columns]
        is_valid = terms != NO_ITEM
        indptr = np.r_[0, is_valid.sum(axis=1).cumsum()].astype(np.int32)
        arrays = (self.weights[:, columns][is_valid], terms[is_valid], indptr)
        return sparse.csr_array(arrays, (len(terms), self.term_count))

    def compute_similarities(self, query: Query, candidates: np.ndarray) -> np.ndarray:
        """Return the weighted sum of the cosines between a query's items and each candidate.

        The result has the shape (n_fields, n_prefixes, n_candidates).
        """
        if not self.term_count:
            return np.empty((0, *candidates.shape), np.float32)
        return _compute_similarities(
            *query.to_kernel_arrays(),
            candidates,
            self.terms,
            self.weights,
            np.array(self.field_offsets),
            self.term_count,
        )


def _to_quantiles(values: np.ndarray) -> np.ndarray:
    """Return the empirical distribution function at each of `values`, preserving NaN."""
    is_known = ~np.isnan(values)
    ranks = np.searchsorted(np.sort(values[is_known]), values, side="right")
    return np.where(is_known, ranks / max(is_known.sum(), 1), np.nan)


@kernel
def _compute_similarities(
    items: np.ndarray,
    item_weights: np.ndarray,
    candidates: np.ndarray,
    terms: np.ndarray,
    weights: np.ndarray,
    field_offsets: np.ndarray,
    term_count: int,
) -> np.ndarray:
    result = np.zeros((len(field_offsets) - 1, len(items), candidates.shape[1]), np.float32)
    # Padding indexes the extra element, with a weight of 0.
    profile = np.zeros(term_count + 1, np.float32)
    for prefix in range(len(items)):
        for position, item in enumerate(items[prefix]):
            for column in range(terms.shape[1] if item >= 0 else 0):
                term_weight = item_weights[prefix, position] * weights[item, column]
                profile[terms[item, column]] += term_weight
        for index, item in enumerate(candidates[prefix]):
            for field in range(len(result)):
                for column in range(field_offsets[field], field_offsets[field + 1]):
                    product = profile[terms[item, column]] * weights[item, column]
                    result[field, prefix, index] += product
        for item in items[prefix]:
            for term in terms[item]:
                profile[term] = 0
    return result
