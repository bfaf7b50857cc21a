"""`SessionModel` on a shop in which a session stays in one category and moves to higher prices."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.algorithms.sessions.log import Prefixes, SessionLog
from nightrec.recmodels.algorithms.sessions.model import SessionModel, SessionSettings
from nightrec.recmodels.algorithms.sessions.training import plan_windows
from nightrec.recmodels.data import codec
from nightrec.recmodels.kernels import NO_ITEM
from nightrec.recmodels.kernels.top_k import select_top_k

CATEGORY_SIZE = 40
ITEM_COUNT = 20 * CATEGORY_SIZE
CATEGORIES = np.arange(ITEM_COUNT) // CATEGORY_SIZE
COLD_ITEM = ITEM_COUNT - 1  # It has no event.


def draw_pairs(count, seed):
    """Draw sessions of two items, of which a third are in category 0."""
    rng = np.random.default_rng(seed)
    categories = rng.integers(20, size=count) * (rng.random(count) > 1 / 3)
    offsets = rng.random((count, CATEGORY_SIZE - 1)).argsort(axis=1)[:, :2]
    return CATEGORY_SIZE * categories[:, None] + np.sort(offsets, axis=1)


def build_log(pairs):
    return SessionLog(
        indptr=np.arange(0, pairs.size + 1, 2),
        item=pairs.ravel(),
        time=np.linspace(0.01, 39.99, pairs.size),
        strength=np.ones(pairs.size, np.float32),
        user=np.arange(len(pairs)),
        item_count=ITEM_COUNT,
        cutoff_day=40.0,
    )


def fit_model(session_count=5000, threads=1):
    categories = sparse.csr_array(np.eye(20, dtype=np.float32)[CATEGORIES])
    prices = np.arange(ITEM_COUNT, dtype=float)
    prices[COLD_ITEM] = np.nan
    attributes = ItemAttributes.from_arrays(ITEM_COUNT, [categories], [prices])
    log = build_log(draw_pairs(session_count, seed=0))
    return SessionModel.fit(log, SessionSettings(), attributes, threads=threads)


@pytest.fixture(scope="module")
def model():
    return fit_model()


def rank_items(model, *histories, k=10):
    return model.rank(Prefixes.from_lists(list(histories)), k).items


def test_the_trees_beat_the_fixed_blend_on_new_sessions(model):
    pairs = draw_pairs(1000, seed=1)
    blend = replace(model, trees=None)
    hit_count = np.sum(rank_items(model, *pairs[:, :1]) == pairs[:, 1:])
    assert hit_count > 1.2 * np.sum(rank_items(blend, *pairs[:, :1]) == pairs[:, 1:])


def test_an_item_with_no_event_is_continued_in_its_category(model):
    assert (CATEGORIES[rank_items(model, [COLD_ITEM])] == CATEGORIES[COLD_ITEM]).all()


def test_the_newest_item_outweighs_the_oldest(model):
    lists = rank_items(replace(model, trees=None), [50, 90], [90, 50])
    assert np.median(CATEGORIES[lists], axis=1).tolist() == [2, 1]


def test_no_item_of_a_long_prefix_is_listed(model):
    assert rank_items(model, list(range(30)), k=50).min() >= 30


def test_an_empty_prefix_gets_trending_items(model):
    assert (CATEGORIES[rank_items(replace(model, trees=None), [])] == 0).all()


def test_a_filter_changes_the_candidates_but_not_their_scores(model):
    prefixes = Prefixes.from_lists([[45, 50]])
    is_even = np.arange(ITEM_COUNT) % 2 == 0
    unfiltered = model.rank(prefixes, ITEM_COUNT)
    filtered = model.rank(
        prefixes, 200, lambda scores, k: select_top_k(scores, k, allowed=is_even, floor=0)
    )
    is_expected = is_even[unfiltered.items] & (unfiltered.items != NO_ITEM)
    assert filtered.items[0, :10].tolist() == unfiltered.items[is_expected][:10].tolist()
    assert filtered.scores[0, :10].tolist() == unfiltered.scores[is_expected][:10].tolist()


def test_a_list_does_not_depend_on_the_batch(model):
    batch = rank_items(model, [3, 4], [], [45, 3], [COLD_ITEM])
    assert batch[2].tolist() == rank_items(model, [45, 3])[0].tolist()


def test_an_entry_cites_the_prefix_item_that_it_was_visited_with():
    log = build_log(np.array([[1, 2], [3, 4], [5, 6]]))
    lists = SessionModel.fit(log, SessionSettings()).rank(Prefixes.from_lists([[1, 3]]), 4)
    citations = dict(zip(lists.items[0], lists.cited[0], strict=True))
    assert citations == {2: 1, 4: 3, 5: NO_ITEM, 6: NO_ITEM}


def test_a_small_log_uses_the_fixed_blend():
    assert fit_model(session_count=300).trees is None


def test_a_log_with_no_event_lists_nothing():
    model = SessionModel.fit(build_log(np.empty((0, 2), int)), SessionSettings())
    assert (rank_items(model, [1]) == NO_ITEM).all()


def test_training_sessions_start_after_their_cutoff():
    log = build_log(draw_pairs(5000, seed=0))
    windows = plan_windows(log, 1000, np.random.default_rng(0))
    assert [window.cutoff_day for window in windows] == [37, 34, 31, 28]
    for cutoff_day, sessions in windows:
        assert (
            log.select_events_before(cutoff_day).time.max() < log.time[log.indptr[sessions]].min()
        )


def test_the_fit_does_not_depend_on_the_thread_count(model):
    assert codec.encode(fit_model(threads=2)).data == codec.encode(model).data


def test_a_decoded_model_ranks_alike(model):
    decoded = codec.validate_tree(SessionModel, codec.decode(codec.encode(model).data))
    assert rank_items(decoded, [45, 3]).tolist() == rank_items(model, [45, 3]).tolist()
