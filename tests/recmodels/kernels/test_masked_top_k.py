"""Tests of top-k selection with exclusions and eligibility masks against NumPy references."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from nightrec.recmodels.kernels import NO_ITEM, EligibilityMask
from nightrec.recmodels.kernels.bitsets import RangeBitsets, pack_bits, unpack_bits
from nightrec.recmodels.kernels.top_k import select_top_k

SEEDS = st.integers(0, 10**6)


def draw_grouped_mask(rng):
    """Return a random grouped mask of shape (5, 70), exclusions, and the dense eligibility mask."""
    table = rng.random((3, 70)) < 0.6
    row_groups = rng.integers(3, size=5, dtype=np.int32)
    is_allowed = rng.random(70) < 0.8
    is_excluded = rng.random((5, 70)) < 0.2
    mask = EligibilityMask(pack_bits(table), row_groups, is_allowed)
    is_eligible = table[row_groups] & is_allowed & ~is_excluded
    return mask, sparse.csr_array(is_excluded), is_eligible


@given(SEEDS, st.integers(1, 130), st.integers(1, 40))
def test_top_k_equals_a_stable_sort_of_the_eligible_items(seed, item_count, k):
    rng = np.random.default_rng(seed)
    scores = rng.integers(-3, 9, (5, item_count)).astype(np.float32)
    scores[rng.random(scores.shape) < 0.05] = np.nan
    is_excluded = rng.random(scores.shape) < 0.3
    is_allowed = rng.random(item_count) < 0.8
    lists = select_top_k(scores, k, sparse.csr_array(is_excluded), is_allowed, floor=0).items
    is_eligible = is_allowed & ~is_excluded & (scores > 0)
    for row, listed_items in enumerate(lists):
        order = np.argsort(-scores[row], kind="stable")
        expected = order[is_eligible[row, order]].tolist() + [NO_ITEM] * k
        assert listed_items.tolist() == expected[:k]


@given(SEEDS)
def test_top_k_with_a_grouped_mask_equals_top_k_with_the_dense_mask(seed):
    rng = np.random.default_rng(seed)
    mask, excluded, is_eligible = draw_grouped_mask(rng)
    scores = rng.random(is_eligible.shape, np.float32)
    expected = select_top_k(scores * is_eligible, 8, floor=0).items
    np.testing.assert_array_equal(select_top_k(scores, 8, excluded, mask).items, expected)


@given(SEEDS)
def test_count_allowed_equals_the_row_sums_of_the_dense_mask(seed):
    mask, excluded, is_eligible = draw_grouped_mask(np.random.default_rng(seed))
    np.testing.assert_array_equal(mask.count_allowed(excluded), is_eligible.sum(axis=1))


@given(SEEDS)
def test_top_k_among_some_columns_equals_top_k_with_the_others_unscored(seed):
    rng = np.random.default_rng(seed)
    mask, excluded, _ = draw_grouped_mask(rng)
    among = rng.permutation(70)[:40]
    scores = rng.random((5, 70), np.float32) * np.isin(np.arange(70), among)
    expected = select_top_k(scores, 8, excluded, mask, floor=0).items
    for subset in (scores[:, among], sparse.csr_array(scores[:, among])):
        lists = select_top_k(subset, 8, excluded, mask, floor=0, among=among)
        np.testing.assert_array_equal(lists.items, expected)


@given(SEEDS, st.integers(1, 300))
def test_range_bitsets_contain_the_elements_of_each_slice(seed, size):
    rng = np.random.default_rng(seed)
    elements = rng.permutation(size)
    starts, stops = np.sort(rng.integers(size + 1, size=(2, 10)), axis=0)
    bitsets = RangeBitsets.from_elements(elements, size).select_slices(starts, stops)
    for flags, start, stop in zip(unpack_bits(bitsets, size), starts, stops, strict=True):
        assert set(np.flatnonzero(flags)) == set(elements[start:stop])
