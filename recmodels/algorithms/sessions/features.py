"""The ranker's features of a prefix and a candidate. None depends on the other candidates."""

import numpy as np

from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.algorithms.sessions.covisitation import SAME_SESSION, USER_COUNT
from nightrec.recmodels.algorithms.sessions.products import Query, gather_query
from nightrec.recmodels.algorithms.sessions.tables import Retrieval, SessionTables
from nightrec.recmodels.kernels import NO_ITEM

_MISSING = -2.0  # Below every quantile and every difference of quantiles.
_SMOOTHING = 1e-3


def compute_features(
    tables: SessionTables, attributes: ItemAttributes, retrieval: Retrieval
) -> np.ndarray:
    """Return float32 features of shape (n_features, n_prefixes, n_candidates).

    The features of `NO_ITEM` candidates are finite and meaningless.
    """
    candidates = retrieval.candidates.items
    items = retrieval.history.rows
    columns = [
        *_compute_pair_features(tables, retrieval),
        *_compute_attribute_features(tables, attributes, retrieval),
        *np.moveaxis(tables.item_features[candidates], 2, 0),
        (items != NO_ITEM).sum(axis=1, keepdims=True),
        tables.support[items[:, :1]],
    ]
    features = np.empty((len(columns), *candidates.shape), np.float32)
    for index, column in enumerate(columns):
        features[index] = column
    return features


def _compute_pair_features(tables: SessionTables, retrieval: Retrieval) -> list[np.ndarray]:
    """Return the co-visitation scores from the last item, the whole prefix and the second hop."""
    candidates, blend = retrieval.candidates
    items, weights = retrieval.history
    support = tables.support[items] + 1
    candidate_support = tables.support[candidates] + 1

    def gather_counts(rows: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
        query = Query(rows, row_weights)
        return gather_query(query, tables.transitions, candidates, tables.pair_counts)

    def gather_transitions(query: Query) -> np.ndarray:
        return gather_query(query, tables.transitions, candidates)[0]

    first_hop = gather_transitions(retrieval.history)
    second_hop = gather_transitions(retrieval.second_hop)
    from_last = gather_transitions(Query(items[:, :1], np.ones((len(items), 1))))
    from_older = gather_transitions(Query(items[:, 1:], np.ones(items[:, 1:].shape)))
    counts = gather_counts(items, weights)
    cosines = gather_counts(items, weights / np.sqrt(support)) / np.sqrt(candidate_support)
    return [
        blend,
        blend / (retrieval.second_hop.weights[:, :1] + _SMOOTHING),
        first_hop / (blend + _SMOOTHING**3),
        second_hop,
        second_hop / np.sqrt(candidate_support),
        from_last,
        from_older,
        np.sqrt(from_last * from_older),
        *gather_counts(items, weights / support),
        counts[USER_COUNT],
        counts[SAME_SESSION] / candidate_support,
        cosines[SAME_SESSION],
        cosines[:USER_COUNT].sum(axis=0),
    ]


def _compute_attribute_features(
    tables: SessionTables, attributes: ItemAttributes, retrieval: Retrieval
) -> list[np.ndarray]:
    """Return each field's similarities and transitions, and each number's difference."""
    candidates = retrieval.candidates.items
    items, weights = retrieval.history
    last_item = Query(items[:, :1], np.ones((len(items), 1)))
    columns = [
        *gather_query(retrieval.terms, tables.transitions, candidates),
        *attributes.compute_similarities(retrieval.history, candidates),
        *attributes.compute_similarities(last_item, candidates),
    ]
    for column in attributes.field_offsets[:-1]:
        terms = attributes.terms[:, column]
        query = Query(terms[items], weights)
        columns.extend(gather_query(query, tables.term_transitions, terms[candidates]))
    for quantiles in attributes.numbers.T:
        difference = quantiles[candidates] - quantiles[items[:, :1]]
        for values in (quantiles[candidates], difference, np.abs(difference)):
            columns.append(np.where(np.isnan(values), _MISSING, values))
    return columns
