import itertools
from functools import cache

import pytest

from nightrec.recmodels.data.windows import plan_windows
from nightrec.schemas import ModelConfig
from tests.recmodels.data.log_builders import START_DAY, build_log

EVENT_COUNT = 8000
LOG_LENGTHS_DAYS = [400, 40, 4]


@cache
def plan_windows_for_uniform_log(log_days):
    rows = [(str(n % 200), str(n), n * log_days / EVENT_COUNT) for n in range(EVENT_COUNT)]
    return plan_windows(build_log(rows), START_DAY + log_days, ModelConfig())


@pytest.mark.parametrize(("log_days", "expected_days"), [(400, 14), (40, 4), (4, 0.5)])
def test_window_length_is_reduced_for_a_shorter_log(log_days, expected_days):
    test_window = plan_windows_for_uniform_log(log_days)[-2]
    assert test_window.end - test_window.start == pytest.approx(expected_days, abs=0.01)


@pytest.mark.parametrize(("log_days", "expected_gap_days"), [(400, 1), (40, 0), (4, 0)])
def test_windows_have_gaps_only_if_their_length_is_a_multiple_of_seven_days(
    log_days, expected_gap_days
):
    past_windows = plan_windows_for_uniform_log(log_days)[:-1]
    gaps = [later.start - earlier.end for earlier, later in itertools.pairwise(past_windows)]
    assert gaps == pytest.approx([expected_gap_days] * 4)


@pytest.mark.parametrize("log_days", LOG_LENGTHS_DAYS)
def test_windows_start_at_distinct_times_of_the_week(log_days):
    assert (
        len({round(window.start % 7, 1) for window in plan_windows_for_uniform_log(log_days)[:-1]})
        == 5
    )


@pytest.mark.parametrize("log_days", LOG_LENGTHS_DAYS)
def test_stages_are_in_walk_forward_order(log_days):
    stages = [window.stage for window in plan_windows_for_uniform_log(log_days)]
    assert stages == ["training", "training", "tuning", "validation", "test", "final"]


@pytest.mark.parametrize("log_days", LOG_LENGTHS_DAYS)
def test_the_final_window_starts_at_the_cutoff(log_days):
    assert plan_windows_for_uniform_log(log_days)[-1].start == START_DAY + log_days
