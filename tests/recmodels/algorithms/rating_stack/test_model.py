"""RatingStack on ratings from a rank-2 model with item biases."""

from typing import NamedTuple
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from sklearn.metrics import root_mean_squared_error

from nightrec.recmodels import Compute, RatingStack
from nightrec.recmodels.algorithms import torch_setup
from nightrec.recmodels.algorithms.rating_stack import model as model_module
from nightrec.recmodels.algorithms.rating_stack.networks import Architecture, PredictionHead
from nightrec.recmodels.algorithms.rating_stack.trained import TrainedRatings
from nightrec.schemas.errors import DataError

pytestmark = pytest.mark.xdist_group("rating_stack")

UNKNOWN_USER = 999


class Ratings(NamedTuple):
    users: np.ndarray
    items: np.ndarray
    values: np.ndarray

    def take(self, selection):
        return Ratings(*(array[selection] for array in self))


def create_model(**settings):
    return RatingStack(compute=Compute(threads=1), **settings)


@pytest.fixture(scope="module")
def all_ratings():
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.permutation(150 * 100)[:9000], 100)
    user_factors = rng.normal(size=(150, 2))
    item_factors = rng.normal(size=(100, 2))
    interactions = (user_factors[users] * item_factors[items]).sum(1)
    values = 3 + 0.5 * interactions + 0.3 * item_factors[items, 0] + rng.normal(0, 0.2, 9000)
    return Ratings(users, np.char.add("film ", items.astype(str)), values.clip(1, 5))


@pytest.fixture(scope="module")
def training(all_ratings):
    return all_ratings.take(slice(8000))


@pytest.fixture(scope="module")
def held_out(all_ratings):
    return all_ratings.take(slice(8000, None))


@pytest.fixture(scope="module")
def model(training):
    return create_model().fit(*training)


def test_rmse_is_below_45_percent_of_the_rating_standard_deviation(model, held_out):
    predictions = model.predict(held_out.users, held_out.items)
    assert root_mean_squared_error(held_out.values, predictions) < 0.45 * held_out.values.std()


def test_stack_is_at_least_as_accurate_as_each_base_learner(model, held_out):
    users, items, values = held_out
    stack_rmse = root_mean_squared_error(values, model.predict(users, items))
    for name, predictions in model.predict_bases(users, items).items():
        assert stack_rmse <= root_mean_squared_error(values, predictions), name


def test_predictions_are_unbiased(model, held_out):
    errors = model.predict(held_out.users, held_out.items) - held_out.values
    assert abs(errors.mean()) < 0.1 * held_out.values.std()


def test_prediction_for_an_unknown_user_and_item_is_the_global_mean(model, training):
    (prediction,) = model.predict([UNKNOWN_USER], ["new"])
    assert prediction == pytest.approx(training.values.mean(), abs=0.15)


def test_predictions_for_an_unknown_user_correlate_with_the_item_means(model, training):
    items = np.unique(training.items)
    item_means = [training.values[training.items == item].mean() for item in items]
    predictions = model.predict([UNKNOWN_USER] * len(items), items)
    assert np.corrcoef(predictions, item_means)[0, 1] > 0.9


@pytest.mark.parametrize("user", [3.0, "3"])
def test_ids_are_compared_as_text(model, user):
    prediction = model.predict([user], ["film 1"])
    assert prediction == model.predict([3], ["film 1"])
    assert prediction != model.predict([UNKNOWN_USER], ["film 1"])


def test_meta_learner_is_fitted_on_ratings_held_out_from_the_first_round(training, monkeypatch):
    def get_pairs(users, items):
        return set(zip(users, items, strict=True))

    dataset_spy = Mock(wraps=model_module.DeviceRatings)
    monkeypatch.setattr(model_module, "DeviceRatings", dataset_spy)
    original = TrainedRatings.build_meta_features
    with patch.object(
        TrainedRatings, "build_meta_features", autospec=True, side_effect=original
    ) as features_spy:
        create_model(steps=2).fit(*training)
    first_round, second_round = (get_pairs(*call.args[:2]) for call in dataset_spy.call_args_list)
    meta_pairs = get_pairs(*features_spy.call_args.args[1:])
    assert meta_pairs
    assert meta_pairs.isdisjoint(first_round)
    assert second_round == first_round | meta_pairs


def test_predictions_do_not_depend_on_the_order_of_the_training_rows(training):
    users, items, _ = training
    expected = create_model(steps=5).fit(*training).predict(users, items)
    reversed_model = create_model(steps=5).fit(*training.take(slice(None, None, -1)))
    np.testing.assert_array_equal(reversed_model.predict(users, items), expected)


def test_single_training_rating_is_predicted_for_every_pair():
    model = create_model(steps=5).fit(["a"], ["b"], [4])
    assert model.predict(["a", "z"], ["b", "z"]).tolist() == [4, 4]


@pytest.mark.parametrize(
    ("users", "items", "ratings", "message"),
    [
        (["a"], ["b"], [np.nan], "finite"),
        (["a"], ["b", "c"], [1], "got 1, 2 and 1"),
        (["a", None], ["b", "c"], [1, 2], "users has 1 null"),
    ],
)
def test_invalid_ratings_raise_data_error(users, items, ratings, message):
    with pytest.raises(DataError, match=message):
        create_model().fit(users, items, ratings)


@pytest.mark.parametrize(("index", "is_dense"), [(0, False), (1, True)], ids=["dot", "dense"])
def test_compiled_head_matches_the_torch_head(index, is_dense):
    rng = np.random.default_rng(0)
    users, items = rng.integers(30, size=(2, 400))
    model = create_model(dot_sizes=(3,), dense_sizes=(3,), steps=20)
    trained = model.fit_rows(users, items, rng.uniform(1, 5, 400), (30, 30))
    architecture = Architecture(is_dense, embedding_size=3)
    head = PredictionHead(architecture, torch.Generator())
    head = torch_setup.load_frozen_weights(head, trained.heads[index])
    columns = slice(index * architecture.width, (index + 1) * architecture.width)
    expected = head(
        torch.tensor(trained.users[users, columns]).double(),
        torch.tensor(trained.items[items, columns]).double(),
    )
    actual = trained.build_meta_features(users, items)[:, index]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
