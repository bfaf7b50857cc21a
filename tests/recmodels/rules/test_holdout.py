import pytest

from nightrec.recmodels.data import AttributeTables, Fold, Window
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.schemas import ModelConfig
from tests.recmodels.data.log_builders import START_DAY, build_log


@pytest.fixture(scope="module")
def holdout():
    rows = [("known", "old", 0), ("cold", "old", 6)]
    rows += [("known", "repeated", day) for day in (5, 6, 7)]
    rows += [("known", f"at_cutoff_{index}", 5) for index in range(5)]
    log = build_log(rows)
    window = Window("test", START_DAY + 5, START_DAY + 9, 1)
    fold = Fold.from_log(log, AttributeTables(), window.start)
    return Holdout.from_window(log, fold, window, ModelConfig())


def test_ground_truth_counts_each_pair_once_from_the_cutoff_on(holdout):
    assert holdout.truth.items.toarray().tolist() == [[0, 1, 1, 1, 1, 1, 1]]


def test_users_without_history_are_in_the_cold_start_ground_truth(holdout):
    assert holdout.cold.items.toarray().tolist() == [[1]]
