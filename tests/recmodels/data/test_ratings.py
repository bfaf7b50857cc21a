import numpy as np
import pytest

from nightrec.recmodels.data.ratings import SCALE_SAMPLE_SIZE, infer_like_rating
from tests.recmodels.data.log_builders import build_fold, build_log


@pytest.mark.parametrize(
    ("ratings", "expected_low_ratings"),
    [
        pytest.param([1, 2, 3, 4, 5], [1, 2], id="stars"),
        pytest.param([0.5, 2, 2.5, 3, 4.5, 5], [0.5, 2], id="half stars"),
        pytest.param([0, 1, 4, 5, 6, 10], [0, 1, 4], id="out of ten"),
        pytest.param([10, 49, 50, 95], [10, 49], id="percent"),
        pytest.param([0, 1], [0], id="thumbs"),
        pytest.param([-1, 1], [-1], id="signed thumbs"),
        pytest.param([-2, -1, 0, 1, 2], [-2, -1], id="signed with neutral"),
        pytest.param([4, 5], [], id="only high ratings"),
        pytest.param([1] * 3, [], id="constant one"),
        pytest.param([0] * 3, [], id="constant zero"),
        pytest.param([30] * 3, [], id="constant thirty"),
        pytest.param([1, 4, 5] * 100 + [99], [1], id="stars with an outlier"),
        pytest.param([1] * 60 + [2] * 25 + [3] * 10 + [12, 40], [], id="play counts"),
        pytest.param([0, 0, 0, 8, 10], [], id="zero means not rated"),
        pytest.param([30, 200, 4000], [], id="seconds"),
        pytest.param([np.nan], [], id="no rating"),
    ],
)
def test_inferred_threshold_separates_the_low_ratings_of_the_scale(ratings, expected_low_ratings):
    threshold = infer_like_rating(np.array(ratings, np.float32))
    assert sorted({rating for rating in ratings if rating < threshold}) == expected_low_ratings


def test_later_ratings_on_another_scale_do_not_change_the_threshold():
    rows = [(f"u{index}", "x", 0, 1 + index % 5) for index in range(SCALE_SAMPLE_SIZE)]
    rows += [(f"a{index}", "x", 1, 100) for index in range(SCALE_SAMPLE_SIZE)]
    assert build_log(rows, ["rating"]).like_rating == 2.5


def test_configured_threshold_overrides_the_inferred_threshold():
    rows = [("a", "x", 0, 1), ("b", "x", 0, 5)]
    assert build_fold(rows, 1, ["rating"], like_rating=0).trends.users.tolist() == [2]


def test_fold_counts_only_the_low_ratings_before_its_cutoff():
    rows = [("a", "x", 0, 1), ("b", "x", 0, 5), ("c", "x", 2, 1)]
    assert build_fold(rows, 1, ["rating"]).feedback_counts.low_rating_events == 1
