"""Co-visitation, sparse products and attributes, against direct implementations."""

from itertools import permutations

import numpy as np
import pytest
from scipy import sparse

from nightrec.recmodels.algorithms.sessions import covisitation
from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.algorithms.sessions.covisitation import build_covisitation, count_pairs
from nightrec.recmodels.algorithms.sessions.log import Prefixes, SessionLog
from nightrec.recmodels.algorithms.sessions.products import Query, gather_query, multiply_query
from nightrec.recmodels.data.catalogue import apply_tf_idf

ITEM_COUNT = 30


def build_log(sessions, users=None):
    indptr, item = Prefixes.from_lists(sessions)
    return SessionLog(
        indptr=indptr,
        item=item,
        time=np.linspace(0, 9, len(item)),
        strength=np.arange(1, len(item) + 1, dtype=np.float32),
        user=np.arange(len(sessions)) if users is None else np.array(users),
        item_count=ITEM_COUNT,
        cutoff_day=10.0,
        time_scale=0.5,
    )


def draw_log():
    rng = np.random.default_rng(0)
    sessions = [rng.permutation(ITEM_COUNT)[: rng.integers(1, 18)] for _ in range(25)]
    return build_log(sessions, np.sort(rng.integers(8, size=25)))


def count_pairs_directly(log):
    counts = np.zeros((ITEM_COUNT, ITEM_COUNT, covisitation.CHANNEL_COUNT))
    users = log.user[log.session]
    user_pairs = set()
    for event, other in permutations(range(len(log.item)), 2):
        source, target, distance = log.item[event], log.item[other], abs(event - other)
        is_near = users[event] == users[other] and distance <= covisitation.MAX_PAIR_DISTANCE
        if source == target or not is_near:
            continue
        half_lives = np.array(covisitation.HALF_LIVES) * log.time_scale
        repeat_count = np.sum((users == users[event]) & (log.item == source))
        long, medium, short = 0.5 ** ((10 - log.time[other]) / half_lives) / np.sqrt(repeat_count)
        cell = counts[source, target]
        if log.session[event] != log.session[other]:
            cell[covisitation.OTHER_SESSION] += long / np.sqrt(distance)
            continue
        cell[covisitation.FORWARD if other > event else covisitation.BACKWARD] += long / distance
        cell[covisitation.MEDIUM_TERM] += medium / distance
        cell[covisitation.SHORT_TERM] += short / distance
        cell[covisitation.SAME_SESSION] += long / np.sqrt(np.sum(log.session == log.session[event]))
        user_pairs.add((users[event], source, target))
    for _, source, target in user_pairs:
        counts[source, target, covisitation.USER_COUNT] += 1
    return counts


def draw_query(rng, row_count):
    """Return a query with padding and repeated rows, and the equivalent dense matrix."""
    query = Query(rng.integers(-1, row_count, (20, 4)), rng.random((20, 4)))
    dense = ((query.rows[:, :, None] == np.arange(row_count)) * query.weights[:, :, None]).sum(1)
    return query, dense


def test_pair_counts_equal_their_definition():
    log = draw_log()
    pairs = count_pairs(log, ITEM_COUNT)
    actual = np.zeros((ITEM_COUNT, ITEM_COUNT, covisitation.CHANNEL_COUNT))
    actual[np.arange(ITEM_COUNT).repeat(np.diff(pairs.blend.indptr)), pairs.blend.indices] = (
        pairs.counts
    )
    np.testing.assert_allclose(actual, count_pairs_directly(log), rtol=1e-4)


def test_pruning_retains_the_largest_entries_unchanged():
    complete = build_covisitation(draw_log(), ITEM_COUNT).toarray()
    expected = np.where(complete >= np.sort(complete, axis=1)[:, [-3]], complete, 0)
    np.testing.assert_allclose(build_covisitation(draw_log(), 3).toarray(), expected)


def test_a_later_item_outranks_an_earlier_item():
    table = build_covisitation(build_log([[1, 0, 2]] * 20)).toarray()
    assert table[0, 2] > 1.1 * table[0, 1] > 0


def test_min_user_count_removes_the_pairs_of_one_user():
    log = build_log([[0, 1], [0, 1], [0, 2], [0, 2]], users=[0, 0, 1, 2])
    assert build_covisitation(log, min_user_count=2)[[0]].indices.tolist() == [2]


def test_deduplication_retains_the_first_position_and_the_highest_strength():
    log = build_log([[4, 5, 4], [4]]).deduplicate_items()
    assert log.item.tolist() == [4, 5, 4]
    assert log.strength.tolist() == [3, 2, 4]


def test_the_event_limit_retains_the_newest_events():
    log = build_log([[1, 2], [3, 4], [5]]).deduplicate_items(max_event_count=2)
    assert log.item.tolist() == [4, 5]
    assert log.user.tolist() == [1, 2]


def test_newest_items_are_distinct_and_skip_unknown_items():
    prefixes = Prefixes.from_lists([[9, 1, 2, -1, 3, 2], [], [7]])
    assert prefixes.get_newest_items(3).tolist() == [[2, 3, 1], [-1, -1, -1], [7, -1, -1]]


def test_multiply_query_equals_the_dense_product_without_the_excluded_items():
    rng = np.random.default_rng(0)
    table = sparse.random_array((9, 12), density=0.4, rng=rng, dtype=np.float32).tocsr()
    query, dense = draw_query(rng, 9)
    excluded = rng.integers(12, size=(20, 3))
    expected = dense @ table
    np.put_along_axis(expected, excluded, 0, axis=1)
    actual = multiply_query(query, table, Prefixes.from_lists(list(excluded)))
    np.testing.assert_allclose(actual.toarray(), expected, rtol=1e-5)


def test_gather_query_equals_the_dense_product_at_repeated_and_padded_columns():
    rng = np.random.default_rng(0)
    table = sparse.random_array((9, 12), density=0.4, rng=rng, dtype=np.float32).tocsr()
    query, dense = draw_query(rng, 9)
    columns = rng.integers(-1, 12, (20, 8))
    expected = np.take_along_axis(dense @ table, columns, axis=1) * (columns >= 0)
    np.testing.assert_allclose(gather_query(query, table, columns)[0], expected, rtol=1e-5)


@pytest.mark.parametrize("field_index", [0, 1])
def test_similarities_equal_the_tf_idf_cosines_of_each_field(field_index):
    rng = np.random.default_rng(0)
    fields = [sparse.csr_array(rng.random((ITEM_COUNT, 5)) < 0.3, dtype=np.float32) for _ in "ab"]
    query, dense = draw_query(rng, ITEM_COUNT)
    candidates = rng.integers(ITEM_COUNT, size=(20, 6), dtype=np.int32)
    vectors = apply_tf_idf(fields[field_index]).toarray()
    expected = np.take_along_axis(dense @ vectors @ vectors.T, candidates, axis=1)
    actual = ItemAttributes.from_arrays(ITEM_COUNT, fields).compute_similarities(query, candidates)
    np.testing.assert_allclose(actual[field_index], expected, rtol=1e-5)
