import numpy as np
import polars as pl
import pytest
from sklearn.kernel_ridge import KernelRidge

from nightrec.recmodels.members import Request
from nightrec.recmodels.members.content import build_term_matrix
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving.recommender import Recommender
from nightrec.schemas.config import RecommenderConfig
from nightrec.schemas.lists import ListsConfig
from tests.recmodels.training_runs import build_fold, fit_default_member

pytestmark = pytest.mark.xdist_group("content")

PRODUCTS = ("teapot", "lantern", "doormat")
COLOURS = ["red", "blue", "green", "amber", "ivory", "slate"] * 3
COLD_START_ITEMS = [f"new-{product}" for product in PRODUCTS]

for_each_product = pytest.mark.parametrize("product", PRODUCTS)


@pytest.fixture(scope="module")
def recommender():
    """Return a recommender with one cold-start item for each product type.

    Each user buys items of only one product type.
    """
    random = np.random.default_rng(0)
    titles = {}
    rows = []
    for product in PRODUCTS:
        titles[f"new-{product}"] = f"Painted {product.upper()}S"
        for index, colour in enumerate(COLOURS):
            titles[f"{product}{index}"] = f"{colour} {product} no. {index}"
        for user in range(60):
            for index in random.choice(len(COLOURS), 4, replace=False):
                rows.append((f"{product}-user{user}", f"{product}{index}", random.uniform(1, 30)))
    items = pl.DataFrame({"item_id": [*titles], "title": [*titles.values()], "listed": True})
    fold = build_fold(rows, items.sort("item_id"))
    members = {
        name: fit_default_member(load_member_classes()[name], fold)
        for name in ("trending", "slim", "item_graph", "content")
    }
    policy = Policy(RecommenderConfig(lists=ListsConfig(similar=5)))
    return Recommender(PublishedModel("slim"), members, fold, policy)


@for_each_product
def test_matching_cold_start_item_ranks_first_for_a_known_user(recommender, product):
    rows = recommender.recommend(f"{product}-user1", allow=COLD_START_ITEMS)
    assert rows["item_id"][0] == f"new-{product}"


@for_each_product
def test_matching_cold_start_item_ranks_first_for_an_unknown_user(recommender, product):
    rows = recommender.recommend(history=[f"{product}3"], allow=COLD_START_ITEMS)
    assert rows["item_id"][0] == f"new-{product}"


@for_each_product
def test_cold_start_item_is_inserted_at_rank_11(recommender, product):
    rows = recommender.recommend(f"{product}-user1")

    cold_rows = rows.filter(pl.col("item_id").is_in(COLD_START_ITEMS))
    assert cold_rows.select("rank", "item_id").row(0) == (11, f"new-{product}")
    assert cold_rows.height <= 2
    assert rows.filter(source="slim")["score"].is_sorted(descending=True)


@for_each_product
def test_similar_items_of_a_cold_start_item_are_based_on_title_similarity(recommender, product):
    rows = recommender.similar(f"new-{product}")

    assert rows["source"].to_list() == ["content"] * 5
    assert rows["similar_item_id"].str.contains(product).sum() >= 3


def test_scores_match_scikit_learn_kernel_ridge(recommender):
    member = recommender.members["content"]
    fold = recommender.fold
    support = member.support_items
    histories = fold.users.apply_decay(120.0)[:, support].toarray()
    targets = histories * np.sqrt(fold.trends.compute_lift(7.0)[support])
    targets += np.outer(histories.sum(axis=1) / 2, fold.trends.compute_share(7.0)[support])
    terms = build_term_matrix(fold.catalogue)
    ridge = KernelRidge(alpha=0.3, kernel="poly", degree=2, gamma=1, coef0=0)
    expected = ridge.fit(terms[support], targets.T).predict(terms[member.cold_start_items])

    scores = member.predict_cold_start_scores(Request(fold, recommender.rules, {}))

    np.testing.assert_allclose(scores, expected.T, atol=1e-5)
