"""Tests of GCFM on labels that depend on a feature cross, a numeric and a multi-valued feature."""

import itertools
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
import pytest
import torch
from scipy import special
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_auc_score

from nightrec.recmodels import GCFM, Compute
from nightrec.recmodels.algorithms.gcfm.fields import encode_samples
from nightrec.recmodels.algorithms.gcfm.trained import TrainedGCFM
from nightrec.recmodels.data import codec
from nightrec.schemas.errors import DataError, TrainingError

pytestmark = pytest.mark.xdist_group("gcfm")


class Table(NamedTuple):
    frame: pl.DataFrame
    labels: np.ndarray
    true_probabilities: np.ndarray


@cache
def generate_table(row_count, seed):
    rng = np.random.default_rng(seed)
    left = rng.integers(4, size=row_count)
    right = rng.integers(4, size=row_count)
    numbers = rng.normal(size=row_count)
    tags = [list(rng.choice(list("abcde"), rng.integers(3), replace=False)) for _ in left]
    frame = pl.DataFrame(
        {
            "left": left.astype(str),
            "right": right.astype(str),
            "number": numbers,
            "tags": tags,
            "constant": np.zeros(row_count, int),
        }
    )
    crossing_effect = np.where(left % 2 == right % 2, 1.5, -1.5)
    tag_effect = [0.5 if "a" in row_tags else -0.5 for row_tags in tags]
    probabilities = special.expit(crossing_effect + numbers + tag_effect)
    return Table(frame, rng.random(row_count) < probabilities, probabilities)


def fit_model(table, **settings):
    return GCFM(compute=Compute(threads=1), **settings).fit(table.frame, table.labels)


def encode_tensors(trained, frame):
    rows, weights = map(torch.from_numpy, encode_samples(trained.fields, frame))
    return rows, weights.double()


@pytest.fixture(scope="module")
def model():
    return fit_model(generate_table(6000, seed=0))


def test_auc_is_within_0_02_of_the_bayes_optimal_auc(model):
    frame, labels, true_probabilities = generate_table(8000, seed=1)
    auc = roc_auc_score(labels, model.predict_proba(frame))
    assert auc > roc_auc_score(labels, true_probabilities) - 0.02


def test_probabilities_are_calibrated(model):
    frame, labels, _ = generate_table(8000, seed=1)
    observed, predicted = calibration_curve(
        labels, model.predict_proba(frame), n_bins=5, strategy="quantile"
    )
    np.testing.assert_allclose(observed, predicted, atol=0.05)


@pytest.mark.parametrize(
    "settings",
    [{"layers": 2, "pooling": "max"}, {"graph": "threshold", "pooling": "sum", "hidden": 0}],
)
def test_non_default_architectures_learn_the_crossing(settings):
    model = fit_model(generate_table(3000, seed=0), epochs=8, **settings)
    frame, labels, _ = generate_table(8000, seed=1)
    assert roc_auc_score(labels, model.predict_proba(frame)) > 0.8


@pytest.mark.parametrize("columns", [["left", "right"], ["number"]])
def test_model_learns_from_columns_of_a_single_type(columns):
    table = generate_table(1500, seed=0)
    table = table._replace(frame=table.frame[columns])
    model = fit_model(table, epochs=8)
    assert roc_auc_score(table.labels, model.predict_proba(table.frame)) > 0.62


def test_null_unseen_and_infinite_values_yield_valid_probabilities(model):
    frame = pl.DataFrame(
        {
            "tags": [None, [], ["z", None]],
            "left": [None, "new", "1"],
            "right": ["0"] * 3,
            "number": [None, np.nan, np.inf],
            "constant": [None] * 3,
        }
    )
    probabilities = model.predict_proba(frame)
    assert ((probabilities > 0) & (probabilities < 1)).all()


def test_predict_proba_returns_an_empty_array_for_an_empty_frame(model):
    assert model.predict_proba(generate_table(100, seed=2).frame.clear()).shape == (0,)


def test_logits_do_not_depend_on_the_batch(model):
    frame = generate_table(100, seed=2).frame
    row_by_row = np.concatenate([model.trained.predict_logits(frame[row]) for row in range(40)])
    np.testing.assert_array_equal(row_by_row, model.trained.predict_logits(frame)[:40])


def test_logits_are_identical_after_serialization(model):
    frame = generate_table(100, seed=2).frame
    restored = codec.validate_tree(TrainedGCFM, codec.decode(codec.encode(model.trained).data))
    expected = model.trained.predict_logits(frame)
    np.testing.assert_array_equal(restored.predict_logits(frame), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"density": 0},
        {"density": 0.5, "distance": "euclidean", "pooling": "mean"},
        {"density": 1, "graph": "threshold", "dim": 5},
        {"density": 0.3, "layers": 3, "pooling": "max", "filters": 3},
        {"density": 0.5, "graph": "threshold", "pooling": "sum", "hidden": 0},
    ],
)
def test_compiled_scorer_matches_the_torch_network(settings):
    trained = fit_model(generate_table(1000, seed=0), max_steps=30, **settings).trained
    frame = generate_table(101, seed=1).frame.with_columns(pl.col("left").replace("0", "new"))
    expected = trained.slope * trained.network(*encode_tensors(trained, frame)) + trained.intercept
    np.testing.assert_allclose(trained.predict_logits(frame), expected, atol=1e-4)


def test_explanation_is_identical_after_serialization(model):
    frame = generate_table(4, seed=3).frame
    restored = codec.validate_tree(TrainedGCFM, codec.decode(codec.encode(model.trained).data))
    assert restored.explain(frame).equals(model.explain(frame))


def test_explanation_has_each_pair_of_fields_once(model):
    frame = generate_table(4, seed=3).frame
    pairs = model.explain(frame.head(1)).select("field", "neighbour").rows()
    assert sorted(pairs) == sorted(itertools.combinations(frame.columns, 2))


def test_leading_contribution_is_the_true_interaction_effect_of_each_row(model):
    leading = model.explain(generate_table(20, seed=3).frame).group_by("row").first()
    assert set(leading.select("field", "neighbour").rows()) == {("left", "right")}
    is_match = leading["field_value"].cast(int) % 2 == leading["neighbour_value"].cast(int) % 2
    errors = leading["contribution"].to_numpy() - np.where(is_match, 1.5, -1.5)
    assert np.abs(errors).mean() < 0.3


def test_constant_field_has_no_interaction_effect(model):
    pairs = model.explain(generate_table(4, seed=3).frame).filter(neighbour="constant")
    np.testing.assert_allclose(pairs["contribution"], np.zeros(16), atol=1e-5)


def test_additive_model_has_no_interaction_effect():
    table = generate_table(1000, seed=0)
    model = fit_model(table, density=0, max_steps=30)
    contributions = model.explain(table.frame.head(4))["contribution"]
    np.testing.assert_allclose(contributions, np.zeros(40), atol=1e-5)


def test_explanation_has_the_values_as_text(model):
    row = {"left": None, "right": "0", "number": 1 / 3, "tags": ["a", "b"], "constant": np.nan}
    pairs = model.explain(pl.DataFrame([row]))
    values = dict(pairs.select("field", "field_value").rows())
    values |= pairs.select("neighbour", "neighbour_value").rows()
    assert values == row | {"number": "0.333333", "tags": "a, b", "constant": None}


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [
        ([0, 2], None, "0 or 1"),
        ([0], None, "y must have one value per row"),
        ([0, 1], [1], "weights must have one value per row"),
        ([0, 1], [1, 0], "positive and finite"),
    ],
)
def test_invalid_labels_or_weights_raise_data_error(labels, weights, message):
    with pytest.raises(DataError, match=message):
        GCFM().fit(pl.DataFrame({"column": ["a", "b"]}), labels, weights=weights)


def test_missing_column_raises_data_error(model):
    with pytest.raises(DataError, match="tags"):
        model.predict_proba(generate_table(100, seed=0).frame.drop("tags"))


def test_divergence_raises_training_error():
    with pytest.raises(TrainingError, match="learning_rate"):
        fit_model(generate_table(100, seed=0), learning_rate=1e12)
