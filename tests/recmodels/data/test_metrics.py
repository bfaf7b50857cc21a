import numpy as np
import pytest
from scipy import sparse, stats
from sklearn.metrics import average_precision_score, ndcg_score, precision_score, recall_score

from nightrec.recmodels.data import metrics
from nightrec.recmodels.kernels import NO_ITEM


def compute_reference_metrics(is_relevant, scores, listed_items):
    k = len(listed_items)
    is_listed = np.isin(np.arange(len(scores)), listed_items)
    is_hit = is_relevant[listed_items]
    list_precision = average_precision_score(is_hit, scores[listed_items]) if is_hit.any() else 0
    return {
        "ndcg": ndcg_score([is_relevant], [scores], k=k),
        "recall": recall_score(is_relevant, is_listed),
        "precision": precision_score(is_relevant, is_listed),
        "map": list_precision * is_hit.sum() / min(is_relevant.sum(), k),
        "hit_rate": float(is_hit.any()),
    }


def test_accuracy_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    scores = rng.random((40, 60))
    is_relevant = rng.random((40, 60)) < rng.uniform(0.02, 0.4, (40, 1))
    is_relevant[:, 0] = True
    lists = np.argsort(-scores, axis=1)[:, :10].astype(np.int32)
    accuracy = metrics.compute_accuracy(lists, sparse.csr_array(is_relevant))
    for user in range(len(lists)):
        expected = compute_reference_metrics(is_relevant[user], scores[user], lists[user])
        assert {name: values[user] for name, values in accuracy.items()} == pytest.approx(expected)


def test_users_with_an_empty_list_score_zero():
    lists = np.full((10, 3), NO_ITEM)
    lists[0, 0] = 4
    truth = sparse.csr_array(np.tile(np.arange(5) == 4, (10, 1)))
    assert metrics.compute_accuracy(lists, truth)["recall"].tolist() == [1] + [0] * 9


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("coverage", 2 / 5),
        ("ipw_recall", 5 / 6),
        ("tail_recall", 1),
        ("popularity_bias", 14.5 / (10_643 / 131)),
    ],
)
def test_popularity_bias_metric_matches_the_hand_computed_value(name, expected):
    popularity = np.array([100, 25, 4, 1, 1])
    truth = sparse.csr_array(np.array([[1, 0, 1, 0, 0]]))
    summary = metrics.summarize_lists(np.array([[2, 1]]), truth, popularity)
    assert summary[name] == pytest.approx(expected)


def test_mean_interval_matches_the_scipy_t_interval():
    values = np.random.default_rng(0).normal(size=12)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    interval = metrics.compute_mean_interval(values)
    assert interval.low == pytest.approx(expected.low)
    assert interval.high == pytest.approx(expected.high)
