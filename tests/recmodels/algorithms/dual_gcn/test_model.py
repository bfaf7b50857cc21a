"""Tests of DualGCN on a log with two clusters of users and items."""

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.metrics import roc_auc_score

from nightrec.recmodels import Compute, DualGCN
from nightrec.recmodels.algorithms.dual_gcn import likelihood
from nightrec.schemas.errors import ConfigError, DataError, TrainingError

pytestmark = pytest.mark.xdist_group("dual_gcn")

USERS = np.arange(120)
ITEM_COUNT = 80
IS_PREFERRED = USERS[:, None] % 2 == np.arange(ITEM_COUNT) % 2


def generate_clicks(seed=0):
    draws = np.random.default_rng(seed).random(IS_PREFERRED.shape)
    return sparse.csr_array(draws < np.where(IS_PREFERRED, 0.3, 0.01))


def compute_auc(scores):
    return roc_auc_score(IS_PREFERRED.ravel(), scores.ravel())


def create_model(**settings):
    return DualGCN(compute=Compute(threads=1), **settings)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({}, id="dual"),
        pytest.param({"variant": "single"}, id="lightgcn"),
        pytest.param({"variant": "single", "layers": 0, "l2": 2, "negative_weight": 0.3}, id="mf"),
        pytest.param({"variant": "ipw"}, id="ipw"),
    ],
)
def fitted_variant(request):
    return create_model(**request.param).fit(generate_clicks())


@pytest.fixture(scope="module")
def early_stopped_model():
    return create_model(seed=3, steps=1000).fit(generate_clicks())


def test_scores_recover_the_preferences_of_training_users(fitted_variant):
    assert compute_auc(fitted_variant.score(USERS)) > 0.9


def test_fold_in_recovers_the_preferences_of_new_users(fitted_variant):
    assert compute_auc(fitted_variant.score_histories(generate_clicks(seed=1))) > 0.9


def test_scores_recover_preferences_that_only_the_impressions_reveal():
    impressions = generate_clicks().toarray()
    clicks = impressions & (np.random.default_rng(1).random(impressions.shape) < 0.3)

    def compute_unseen_auc(**settings):
        model = create_model(steps=40, patience=None, l2=5, negative_weight=0.3, **settings)
        scores = model.fit(clicks, impressions=impressions).score(USERS)
        return roc_auc_score(IS_PREFERRED[~impressions], scores[~impressions])

    assert compute_unseen_auc() > 0.8
    assert compute_unseen_auc(exposure_evidence=0) < 0.7


def test_negative_spectral_weight_increases_the_spectral_gap():
    def compute_exposure_gap(weight):
        model = create_model(exposure_spectral=weight, spectral_rank=1, steps=60, patience=None)
        singular_values = model.fit(generate_clicks()).spectra()[1]
        return singular_values[0] - singular_values[1]

    assert compute_exposure_gap(-0.9) > 1.5 * compute_exposure_gap(0)


def test_early_stopping_ends_training_before_the_step_limit(early_stopped_model):
    assert early_stopped_model.best_steps < 500


def test_same_seed_produces_identical_scores(early_stopped_model):
    repeated = create_model(seed=3, steps=1000).fit(generate_clicks())
    np.testing.assert_array_equal(repeated.score(USERS), early_stopped_model.score(USERS))


def test_warm_start_restores_the_previous_weights(early_stopped_model):
    model = create_model(seed=9, steps=1, learning_rate=1e-9, patience=None)
    model.fit(generate_clicks(), start=early_stopped_model.weights)
    np.testing.assert_allclose(
        model.click_probability([1]), early_stopped_model.click_probability([1]), atol=1e-5
    )


def test_scores_are_finite_if_a_user_has_no_negatives_to_sample(monkeypatch):
    monkeypatch.setattr(likelihood, "MAX_EXACT_PAIRS", 0)
    clicks = sparse.vstack([generate_clicks(), np.ones((1, ITEM_COUNT))])
    model = create_model(steps=20, negatives=10).fit(clicks)
    assert np.isfinite(model.score([0, len(USERS)])).all()


def test_divergence_raises_training_error():
    with pytest.raises(TrainingError, match="learning_rate"):
        create_model(learning_rate=1e20, steps=20).fit(generate_clicks())


@pytest.mark.parametrize(
    ("x", "arguments", "error_class", "message"),
    [
        (np.zeros((2, 2)), {}, DataError, "at least one click"),
        (-np.eye(2), {}, DataError, "minimum is -1"),
        (np.eye(2), {"impressions": np.eye(3)}, ConfigError, "impressions must have the shape"),
        (np.eye(2), {"validation": np.eye(3)}, ConfigError, "validation must have the shape"),
        (np.eye(2), {"validation": np.zeros((2, 2))}, DataError, "validation has no clicks"),
    ],
)
def test_invalid_matrix_raises_an_error(x, arguments, error_class, message):
    with pytest.raises(error_class, match=message):
        create_model().fit(x, **arguments)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_model_trains_on_a_cuda_device():
    model = DualGCN(compute=Compute(device="cuda"), steps=40).fit(generate_clicks())
    assert compute_auc(model.score(USERS)) > 0.9


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_device_without_a_gpu_raises_config_error():
    with pytest.raises(ConfigError, match="no GPU"):
        DualGCN(compute=Compute(device="cuda")).fit(generate_clicks())
