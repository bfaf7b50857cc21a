import numpy as np
import polars as pl
import pytest

from nightrec.recmodels import Compute, Recommender

pytestmark = pytest.mark.xdist_group("similar_items")

PENS = [f"pen{index}" for index in range(20)]
# For each item, its title and category.
DESCRIPTIONS = {
    "torch": ("steel torch", "camping"),
    "battery": ("alkaline cell", "power"),
    "small torch": ("small steel torch", "gifts"),
    "tent": ("biro shelter", "camping"),
    "harp": ("lyre", "music"),
    "best seller": ("mug", "kitchen"),
} | {pen: (f"biro {pen}", "office") for pen in PENS}


@pytest.fixture(scope="module")
def recommender():
    random = np.random.default_rng(0)
    rows = []
    for index in range(300):
        rows += [(f"u{index}", item) for item in ("best seller", random.choice(PENS))]
    rows += [(f"camper{index}", item) for index in range(6) for item in ("torch", "battery")]
    rows += [("camper0", "best seller"), ("u0", "harp"), ("u1", "tent"), ("u2", "small torch")]
    items = [(item, *description) for item, description in DESCRIPTIONS.items()]
    return Recommender.fit(
        pl.DataFrame(rows, ["user", "item"], orient="row"),
        user="user",
        item="item",
        items=pl.DataFrame(items, ["item", "title", "category"], orient="row"),
        title="title",
        category="category",
        models={"use": []},
        shelves={},
        compute=Compute(1),
    )


def test_neighbours_are_followed_by_similar_titles_and_then_by_the_category(recommender):
    rows = recommender.similar("torch")

    assert rows.select("similar_item_id", "source").rows() == [
        ("battery", "item_graph"),
        ("small torch", "content"),
        ("tent", "category"),
    ]


def test_scores_descend_across_sources(recommender):
    assert recommender.similar("torch")["score"].is_sorted(descending=True)


def test_one_co_occurrence_with_a_best_seller_yields_an_empty_list(recommender):
    assert recommender.similar("harp").is_empty()


def test_denied_item_is_not_listed_from_the_category(recommender):
    assert "tent" not in recommender.similar("torch", deny=["tent"])["similar_item_id"]


def test_published_rows_equal_those_of_single_queries(recommender):
    queried = pl.concat(map(recommender.similar, recommender.fold.catalogue.ids))

    assert recommender.build_similar_items().equals(queried)
