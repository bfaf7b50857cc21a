"""Tests of padding lists from the fallback ranking under a mask."""

import numpy as np
from scipy import sparse

from nightrec.recmodels.kernels import NO_ITEM, EligibilityMask, RankedLists
from nightrec.recmodels.kernels.bitsets import pack_bits
from nightrec.recmodels.rules.fill import FilledLists, fill_lists

ITEM_COUNT = 3000
LENGTH = 10


def test_each_row_gets_its_first_eligible_fallback_items_at_any_selectivity():
    rng = np.random.default_rng(0)
    table = rng.random((5, ITEM_COUNT)) < np.array([[0], [0.002], [0.006], [0.02], [0.9]])
    rows = rng.integers(5, size=30, dtype=np.int32)
    allowed = rng.random(ITEM_COUNT) < 0.8
    is_excluded = rng.random((30, ITEM_COUNT)) < 0.1
    ranking = rng.permutation(ITEM_COUNT)[:2500].astype(np.int32)

    lists = fill_lists(
        FilledLists.from_ranked(RankedLists.create_empty(30)),
        RankedLists(ranking, np.ones(len(ranking), np.float32)),
        LENGTH,
        sparse.csr_array(is_excluded),
        EligibilityMask(pack_bits(table), rows, allowed),
    )

    for items, is_eligible in zip(lists.items, table[rows] & allowed & ~is_excluded, strict=True):
        assert items[items != NO_ITEM].tolist() == ranking[is_eligible[ranking]][:LENGTH].tolist()
