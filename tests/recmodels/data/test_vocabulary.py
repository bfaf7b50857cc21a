import numpy as np
import polars as pl
import pytest

from nightrec.recmodels.data import UNKNOWN, lookup_indices, to_id_series


@pytest.mark.parametrize("container", [list, np.array, pl.Series])
@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([7.0, 7.5, float("nan")], ["7", "7.5", None]),
        ([7, -1], ["7", "-1"]),
        (["007", " 7"], ["007", " 7"]),
    ],
)
def test_ids_convert_to_the_same_text_from_any_container(container, ids, expected):
    assert to_id_series(container(ids)).to_list() == expected


def test_single_id_lookup_matches_batch_lookup():
    vocabulary = pl.Series(["b", "d"])
    ids = ["a", "b", "c", "d", "e", None]
    expected = [UNKNOWN, 0, UNKNOWN, 1, UNKNOWN, UNKNOWN]
    assert lookup_indices(vocabulary, ids).tolist() == expected
    assert [lookup_indices(vocabulary, [single_id])[0] for single_id in ids] == expected
