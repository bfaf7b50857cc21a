"""Tests of SLIM's three solvers against scikit-learn and the optimality conditions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import ElasticNet

from nightrec.recmodels import SLIM, Compute
from nightrec.recmodels.algorithms.slim.problem import SlimProblem
from nightrec.schemas.errors import ConfigError, DataError

# One worker compiles the solvers.
pytestmark = pytest.mark.xdist_group("slim")

ITEM_COUNT = 70


@pytest.fixture(params=["working set", "residual"])
def exact_solver(request, monkeypatch):
    """Force the working-set solver or the residual solver, according to the fixture parameter."""
    use_gram = request.param == "working set"
    monkeypatch.setattr(SlimProblem, "_is_gram_cheaper", lambda *_: use_gram)


def generate_interactions(seed=0, user_count=150, item_count=ITEM_COUNT, is_weighted=False):
    rng = np.random.default_rng(seed)
    draws = rng.random((user_count, item_count))
    x = (draws < rng.random(item_count) * rng.random((user_count, 1))).astype(float)
    return x * rng.uniform(0.5, 3, x.shape) if is_weighted else x


def fit_elastic_net(design, target, l1, l2, positive=True):
    """Return scikit-learn's coefficients of `target` on `design`, with penalties `l1` and `l2`."""
    model = ElasticNet(
        alpha=(l1 + l2) / len(target),
        l1_ratio=l1 / (l1 + l2),
        positive=positive,
        fit_intercept=False,
        tol=1e-10,
        max_iter=100_000,
    )
    return model.fit(design, target).coef_


@pytest.mark.parametrize(
    ("l1", "l2", "positive", "is_weighted"),
    [(2, 2, True, False), (0.1, 50, True, True), (1, 10, False, False)],
)
def test_weights_match_scikit_learn(exact_solver, l1, l2, positive, is_weighted):
    x = generate_interactions(is_weighted=is_weighted)
    weights = SLIM(l1=l1, l2=l2, positive=positive).fit(sparse.csr_matrix(x)).weights.toarray()
    assert (weights >= 0).all() == positive
    for item in range(ITEM_COUNT):
        design = x * (np.arange(ITEM_COUNT) != item)
        expected = fit_elastic_net(design, x[:, item], l1, l2, positive)
        np.testing.assert_allclose(weights[:, item], expected, atol=2e-3)


@given(
    seed=st.integers(0, 999),
    user_count=st.integers(1, 60),
    item_count=st.integers(1, 330),
    l1=st.sampled_from([0, 0.5, 3]),
    l2=st.sampled_from([0.5, 40]),
)
def test_weights_satisfy_the_kkt_conditions(exact_solver, seed, user_count, item_count, l1, l2):
    x = generate_interactions(seed, user_count, item_count)
    model = SLIM(l1=l1, l2=l2, tolerance=1e-5, max_sweeps=20_000).fit(x)
    weights = model.weights.toarray().astype(float)
    gradient = l2 * weights + l1 - x.T @ (x - x @ weights)
    np.fill_diagonal(gradient, 0)
    curvatures = x.sum(axis=0)[:, None] + l2
    assert (weights >= 0).all()
    assert not weights.diagonal().any()
    assert gradient.min() > -5e-3
    assert np.minimum(gradient, weights * curvatures).max() < 5e-3


def test_neighbourhood_solver_is_exact_when_all_items_are_neighbours():
    x = generate_interactions(is_weighted=True)
    actual = SLIM(neighbours=ITEM_COUNT).fit(x).weights.toarray()
    np.testing.assert_allclose(actual, SLIM().fit(x).weights.toarray(), atol=1e-3)


def test_neighbours_limits_the_weights_per_column():
    x = generate_interactions(is_weighted=True)
    assert SLIM().fit(x).weights.count_nonzero(axis=0).max() > 30
    assert SLIM(neighbours=30).fit(x).weights.count_nonzero(axis=0).max() <= 30


def test_neighbourhood_solver_approximates_the_exact_scores():
    x = generate_interactions(is_weighted=True)
    exact_scores = x @ SLIM().fit(x).weights
    approximate_scores = x @ SLIM(neighbours=30).fit(x).weights
    assert np.corrcoef(approximate_scores.ravel(), exact_scores.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("neighbours", [0, 30])
def test_only_target_columns_have_nonzero_weights(exact_solver, neighbours):
    x = generate_interactions()
    is_target = np.arange(ITEM_COUNT) % 3 == 0
    model = SLIM(neighbours=neighbours)
    expected = model.fit(x).weights.toarray() * is_target
    actual = model.fit(x, targets=is_target).weights.toarray()
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_past_only_matches_scikit_learn_on_earlier_interactions():
    x = generate_interactions(item_count=40)
    # These timestamps are indistinguishable in float32.
    times = x * (1.7e9 + np.random.default_rng(1).integers(1, 8, x.shape))
    weights = SLIM(l1=0.5, l2=5, past_only=True).fit(x, times=times).weights.toarray()
    for item in range(x.shape[1]):
        target_times = np.where(x[:, [item]] > 0, times[:, [item]], np.inf)
        expected = fit_elastic_net(x * (times < target_times), x[:, item], l1=0.5, l2=5)
        np.testing.assert_allclose(weights[:, item], expected, atol=2e-3)


def test_past_only_weights_are_nonzero_only_from_earlier_to_later_items():
    times = np.tile([1, 2], (30, 1))
    weights = SLIM(l1=1, l2=1, past_only=True).fit(np.ones((30, 2)), times=times).weights.toarray()
    assert weights[0, 1] > 0.9
    assert weights[1, 0] == 0


def test_warm_start_converges_to_the_cold_start_solution(exact_solver):
    x = generate_interactions()
    start = sparse.random_array((ITEM_COUNT, ITEM_COUNT), density=0.3, rng=0)
    start += 0.5 * sparse.eye_array(ITEM_COUNT)
    expected = SLIM(l1=1, l2=10).fit(x).weights.toarray()
    actual = SLIM(l1=1, l2=10).fit(x, start=start).weights.toarray()
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_weights_are_identical_for_any_thread_count(exact_solver):
    x = generate_interactions(item_count=600)
    serial = SLIM(compute=Compute(1)).fit(x).weights
    parallel = SLIM(compute=Compute(3)).fit(x).weights
    assert serial.nnz > 0
    assert (serial != parallel).nnz == 0


def test_max_weights_keeps_the_largest_weights():
    x = generate_interactions()
    full = SLIM(l1=0.1).fit(x).weights.toarray()
    truncated = SLIM(l1=0.1, max_weights=3).fit(x).weights.toarray()
    assert np.count_nonzero(truncated, axis=0).max() == 3
    np.testing.assert_array_equal(np.sort(truncated, axis=0)[-3:], np.sort(full, axis=0)[-3:])


def test_co_occurrence_counts_above_uint16_do_not_overflow(exact_solver):
    weights = SLIM(l1=0, l2=70_000).fit(np.ones((70_000, 2))).weights.toarray()
    np.testing.assert_allclose(weights, [[0, 0.5], [0.5, 0]], atol=1e-3)


def test_fit_succeeds_if_the_gram_matrix_exceeds_the_memory_limit():
    entries = np.arange(400_000)
    x = sparse.csr_array((np.ones(len(entries)), (entries // 2, entries % 200_000)))
    weights = SLIM(l1=1, l2=2).fit(x).weights
    assert weights.nnz == 200_000
    np.testing.assert_allclose(weights.data, 0.25, atol=1e-4)


def test_nan_in_the_matrix_raises_data_error():
    with pytest.raises(DataError, match="NaN"):
        SLIM().fit(np.array([[1, np.nan]]))


@pytest.mark.parametrize(
    ("past_only", "arguments", "message"),
    [
        (True, {}, "requires times"),
        (False, {"times": np.eye(2)}, "past_only=False"),
        (False, {"start": np.eye(3)}, r"start must have shape .* got \(3, 3\)"),
        (False, {"start": np.full((2, 2), np.inf)}, "start contains NaN or infinity"),
    ],
)
def test_invalid_fit_argument_raises_config_error(past_only, arguments, message):
    with pytest.raises(ConfigError, match=message):
        SLIM(past_only=past_only).fit(np.eye(2), **arguments)
