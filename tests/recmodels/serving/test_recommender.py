"""Tests of `Recommender` on a published release that contains every member."""

import polars as pl
import pytest

from harness.projects import HOSTILE, get_small_shop
from nightrec.recmodels import Recommender
from nightrec.recmodels.serving import model_writer
from nightrec.recmodels.serving.loading import load_release
from nightrec.schemas.errors import ConfigError

USER = f"u001{HOSTILE}"
MAX_PER_CATEGORY = 6  # As `full_run` configures it.
SHOP, EVENTS = get_small_shop()
CATEGORIES = SHOP.build_item_table().select(item_id="item", category="category")
FILTERS = {"allow": CATEGORIES["item_id"][:40], "deny": ["i001", "i020"]}


@pytest.fixture(scope="module")
def recommender(full_run):
    return Recommender.load(full_run.outcome.location)


@pytest.fixture(scope="module")
def top_row(recommender):
    return recommender.recommend(USER).row(0, named=True)


@pytest.fixture(scope="module")
def top_explanation(recommender, top_row):
    return recommender.explain(USER, top_row["item_id"])


@pytest.fixture(scope="module")
def stages_by_item(recommender):
    items = [*recommender.fold.catalogue.ids[::3], "unknown"]
    return {item: recommender.explain(USER, item).stage for item in items}


@pytest.fixture(params=["known user", "visitor", "similar items"])
def filtered_items(request, recommender):
    if request.param == "similar items":
        return recommender.similar("i005", 30, **FILTERS)["similar_item_id"]
    user = USER if request.param == "known user" else None
    return recommender.recommend(user, **FILTERS)["item_id"]


def test_recommender_name_equals_the_published_model_name(recommender):
    assert recommender.name == "stack"


def test_recommend_reproduces_every_published_list(full_run, recommender):
    published = full_run.read_table()
    users = published["user_id"].unique(maintain_order=True)

    batch_rows = recommender.recommend_many(users)
    single_rows = pl.concat(map(recommender.recommend, users.gather_every(10)))

    assert batch_rows.select(published.columns).equals(published)
    assert single_rows.drop("title").equals(
        published.join(single_rows, "user_id", "semi", maintain_order="left")
    )


def test_smaller_k_returns_a_prefix_of_the_list(recommender):
    assert recommender.recommend(USER, 3).equals(recommender.recommend(USER).head(3))


def test_similar_reproduces_the_published_rows(full_run, recommender):
    published = full_run.read_table("similar_items").filter(item_id="i005")

    assert recommender.similar("i005").drop("title").equals(published)


def test_recommend_returns_the_fallback_list_for_an_unknown_user(full_run, recommender):
    served = recommender.recommend("unknown")

    assert set(served["source"]) == {"trending"}
    assert served["item_id"].equals(full_run.read_table("fallback")["item_id"].head(20))


def test_recommend_returns_a_personalized_list_for_an_anonymous_history(recommender):
    lamps = CATEGORIES.filter(category="lamp")["item_id"]

    served = recommender.recommend(history=[*lamps[:6], "unknown"])

    assert set(served["source"]) == {"stack"}
    assert set(served["item_id"]).isdisjoint(lamps[:6])
    assert len(set(served["item_id"][:10]) & set(lamps)) >= 4


def test_published_lists_satisfy_max_per_category(full_run):
    rows = full_run.read_table().join(CATEGORIES, on="item_id")

    assert rows.group_by("user_id", "category").len()["len"].max() == MAX_PER_CATEGORY


def test_filtered_list_contains_only_allowed_items_that_are_not_denied(filtered_items):
    assert set(filtered_items) <= set(FILTERS["allow"]) - set(FILTERS["deny"])


def test_filtered_list_satisfies_max_per_category(filtered_items):
    categories = CATEGORIES.filter(pl.col("item_id").is_in(filtered_items.implode()))["category"]

    assert categories.value_counts()["count"].max() == MAX_PER_CATEGORY


def test_explanation_of_a_listed_item_matches_its_row(top_row, top_explanation):
    assert top_explanation.stage == "listed"
    assert top_explanation.rank == 1
    assert top_explanation.title == top_row["title"]
    assert top_explanation.because == top_row["because"]
    assert top_explanation.reason.endswith(f"Reason: {top_row['reason']}.")


def test_slim_terms_sum_to_the_slim_score(top_explanation):
    total = sum(term["term"] for term in top_explanation.slim_terms)

    assert total == pytest.approx(top_explanation.slim_score, rel=1e-4)


def test_explanation_includes_the_dual_gcn_probabilities(top_explanation):
    assert 0 < top_explanation.preference * top_explanation.exposure < 1


def test_explanation_includes_the_gcfm_crossings(top_explanation):
    assert top_explanation.crossings[0]["contribution"] != 0


def test_explain_reports_distinct_stages_for_listed_and_excluded_items(stages_by_item):
    assert {"listed", "seen", "candidates", "ranking", "catalogue"} <= set(stages_by_item.values())


def test_explanation_stage_equals_seen_only_for_history_items(stages_by_item):
    history = set(EVENTS.filter(user="u001")["item"])

    seen_items = {item for item, stage in stages_by_item.items() if stage == "seen"}

    assert seen_items == history & stages_by_item.keys()


def test_recommend_rejects_a_k_of_zero(recommender):
    with pytest.raises(ConfigError, match="k must be between 1 and 10,000, but is 0"):
        recommender.recommend(USER, 0)


def test_similar_rejects_an_unknown_item(recommender):
    with pytest.raises(ConfigError, match="no item 'unknown'"):
        recommender.similar("unknown")


def test_load_rejects_a_directory_without_a_manifest(tmp_path):
    with pytest.raises(ConfigError, match=r"no manifest\.json"):
        Recommender.load(tmp_path)


def test_partial_load_reads_only_the_requested_row_group(recommender, tmp_path, monkeypatch):
    monkeypatch.setattr(model_writer, "_EVENTS_PER_ROW_GROUP", 1000)
    recommender.save(tmp_path)
    user = recommender.fold.users.ids[300]

    partial = Recommender.from_release(load_release(tmp_path, [user]))

    assert len(partial.fold.users) < 50
    assert partial.recommend(user).equals(recommender.recommend(user))
