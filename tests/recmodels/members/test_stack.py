from unittest import mock

import pytest

from nightrec.recmodels.members import stack
from nightrec.recmodels.members.gcfm import GCFMMember
from tests.recmodels.training_runs import build_config, get_shop_events, run_training

pytestmark = pytest.mark.xdist_group("stack")


def train_and_get_mixture_weights():
    run = run_training(get_shop_events(), build_config("slim", "gcfm", "stack"))
    return run.members["stack"].get_fitted_settings()["shares"]


@pytest.fixture(scope="module")
def recorded_run():
    """Return the final mixture weights, and the number of windows in each call of EM."""
    with mock.patch.object(stack, "fit_mixture_weights", wraps=stack.fit_mixture_weights) as spy:
        weights = train_and_get_mixture_weights()
    return weights, [len(call.args[0]) for call in spy.call_args_list]


def test_mixture_is_fitted_only_on_windows_with_out_of_time_logits(recorded_run):
    _, window_counts = recorded_run
    assert window_counts == [0, 1, 2, 3]


def test_mixture_weights_sum_to_one(recorded_run):
    weights, _ = recorded_run
    assert sum(weights.values()) == pytest.approx(1)


def test_mixture_weight_decreases_for_a_ranker_with_negated_logits(recorded_run, monkeypatch):
    normal_weights, _ = recorded_run
    monkeypatch.setattr(
        GCFMMember, "predict_logits", lambda self, frame: -frame["slim_trend"].to_numpy()
    )

    weights = train_and_get_mixture_weights()

    assert weights["gcfm"] < 0.7 * normal_weights["gcfm"] < weights["stack"]
