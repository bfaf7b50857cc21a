"""End-to-end tests of shelves and business rules in a nightly run."""

import json
from pathlib import Path

import polars as pl
import pytest

from harness.projects import Project, get_small_shop
from nightrec.recmodels import Recommender
from nightrec.recmodels.shelves.together import BoughtTogetherShelf
from nightrec.schemas import ConfigError
from nightrec.schemas.errors import RefusedError

pytestmark = pytest.mark.xdist_group("shelves")
SHELVES = {
    "cheap": {"kind": "for_you", "where": "item.price < 12", "length": 5},
    "again": {"kind": "again"},
    "together": {"kind": "together", "where": "item.price < 15"},
    "local": {"kind": "popular", "by": "region"},
    "aisle": {"kind": "popular", "by": "category", "where": "item.price < 15"},
    "audience": {"kind": "audience"},
    "next": {"kind": "next", "where": "item.price < 2 * with_item.price", "length": 5},
    "recent": {"kind": "recent", "length": 5},
}
KEY_COLUMNS = {
    "cheap": "user_id",
    "again": "user_id",
    "together": "with_item_id",
    "local": "region",
    "aisle": "category",
    "audience": "item_id",
    "next": "with_item_id",
    "recent": "user_id",
}
RULES = {
    "where": "user.region != 'north' OR item.price < 20",
    "boost": "1 + item.price / 50",
    "reserve": [{"where": "item.age_days < 30", "ranks": [4]}],
    "rotate": 0.3,
    "diversity": 0.3,
}


def create_project(directory, **sections):
    project = Project.create_shop(directory, users={"path": "users.csv", "id": "user"}, **sections)
    shop, _ = get_small_shop()
    shop.build_user_table().write_csv(directory / "users.csv")
    return project.configure(items={"attributes": ["look"]})


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    project = create_project(tmp_path_factory.mktemp("shelves"), shelves=SHELVES, lists=RULES)
    project.outcome = project.run()
    return project


@pytest.fixture(scope="module")
def manifest(project):
    return project.outcome.manifest


@pytest.fixture(scope="module")
def recommender(project):
    return Recommender.load(project.outcome.location)


@pytest.fixture(scope="module")
def report_html(project):
    return (Path(project.outcome.location) / "report.html").read_text()


@pytest.fixture(scope="module")
def gate_error(project):
    """Return the `RefusedError` of a rerun with a changed rule and a reversed `together` shelf."""
    original_rank = BoughtTogetherShelf.rank

    def rank_items_in_reverse(shelf, request, k):
        ranked = original_rank(shelf, request, 200)
        return ranked._replace(items=ranked.items[:, ::-1].copy())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BoughtTogetherShelf, "rank", rank_items_in_reverse)
        with pytest.raises(RefusedError) as error:
            project.configure(lists={"rotate": 0.2}).run()
    return error.value


@pytest.mark.parametrize("name", SHELVES)
def test_shelf_table_has_its_key_and_the_main_list_columns(project, name):
    listed_column = "user_id" if name == "audience" else "item_id"
    expected = [KEY_COLUMNS[name], listed_column, *project.read_table().columns[2:]]
    assert project.read_table(f"shelves/{name}").columns == expected


@pytest.mark.parametrize("name", SHELVES)
def test_recommender_shelf_returns_the_published_rows(project, recommender, name):
    published = project.read_table(f"shelves/{name}")
    keys = published[KEY_COLUMNS[name]].unique(maintain_order=True)[::5]
    served = pl.concat(recommender.shelf(name, key) for key in keys)
    expected = published.filter(pl.col(KEY_COLUMNS[name]).is_in(keys.implode()))
    assert served.drop("title").equals(expected)


@pytest.mark.parametrize("name", SHELVES)
def test_shelf_is_evaluated_against_its_baseline(manifest, name):
    record = manifest.shelves[name]
    assert record.cases > 50
    assert record.metrics["ndcg"] > 0
    assert record.metrics["baseline"] > 0


@pytest.mark.parametrize("name", SHELVES)
def test_report_contains_the_baseline_name_of_each_shelf(manifest, report_html, name):
    assert manifest.shelves[name].baseline.replace("'", "&#39;") in report_html


@pytest.mark.parametrize("reason", ["often taken with", "popular in"])
def test_report_shows_example_reasons_of_shelves(report_html, reason):
    assert reason in report_html


def test_report_contains_no_user_id(report_html):
    shop, _ = get_small_shop()
    for user in shop.user_ids:
        assert f">{user}<" not in report_html
        assert f" {user}<" not in report_html


def test_segment_rows_meet_a_condition_on_the_key(project):
    prices = dict(get_small_shop()[0].build_item_table().select("item", "price").rows())
    pairs = project.read_table("segments/shelves/next").select("with_item_id", "item_id").rows()
    assert pairs
    assert all(prices[item] < 2 * prices[key] for key, item in pairs)


def test_manifest_records_the_cost_of_each_business_rule(manifest):
    costs = manifest.rules
    assert costs.keys() - {"stopped"} == {*RULES, "all"}
    assert 0 < costs["diversity"]["cost"] < costs["all"]["cost"]
    assert costs["all"]["low"] > 0


@pytest.mark.parametrize("name", ["cheap", "together", "aisle"])
def test_manifest_records_the_cost_of_a_shelf_condition(manifest, name):
    assert manifest.shelves[name].rules["where"]["cost"] > 0


def test_recommend_command_prints_the_published_audience(project):
    result = project.invoke("recommend", "i004", "--shelf", "audience", "--json")
    published = project.read_table("shelves/audience").filter(item_id="i004")
    assert [row["user_id"] for row in json.loads(result.stdout)] == published["user_id"].to_list()


def test_recommend_command_accepts_basket_items_as_history(project):
    history = ["--history", "i001", "--history", "i002"]
    assert "often taken with" in project.invoke("recommend", "--shelf", "together", *history).stdout


def test_recommend_command_prints_the_group_of_a_user(project):
    region = pl.read_csv(project.path.parent / "users.csv").filter(user="u001")["region"].item()
    result = project.invoke("recommend", "u001", "--shelf", "local", "--json")
    published = project.read_table("shelves/local").filter(region=region)
    assert [row["item_id"] for row in json.loads(result.stdout)] == published["item_id"].to_list()
    assert region in result.stderr


def test_recommend_command_reports_an_unknown_group(project):
    assert "the global list" in project.invoke("recommend", "nowhere", "--shelf", "local").stderr


def test_recommend_command_suggests_a_similar_shelf_name(project):
    assert "Did you mean `again`" in project.invoke("recommend", "u001", "--shelf", "agian").stderr


def test_gate_rejects_a_release_whose_shelf_underperforms_its_baseline(
    project, manifest, gate_error
):
    assert "The shelf together: Test NDCG" in str(gate_error)
    assert project.live_release == manifest.id


def test_changing_a_rule_reuses_the_fitted_members(gate_error):
    steps = gate_error.result.manifest.steps
    assert [step.reused for step in steps if step.name == "Fit slim"] == [True]


def test_shelves_that_their_rule_empties_are_published_empty_with_a_note(server, tmp_path):
    shelves = {name: shelf | {"where": "item.price < 0"} for name, shelf in SHELVES.items()}
    project = create_project(tmp_path, models={"use": []}, shelves=shelves)

    outcome = project.run()

    assert outcome.status == "published"
    for name in SHELVES:
        assert project.read_table(f"shelves/{name}").is_empty()
        assert f"The shelf {name} is published empty" in " ".join(outcome.manifest.notes)


def test_promote_force_does_not_publish_a_shelf_that_is_empty_without_its_rule(server, tmp_path):
    project = create_project(
        tmp_path,
        change=lambda events: events.with_row_index("order"),
        logs={"order": "order"},
        models={"use": []},
        shelves={"together": SHELVES["together"]},
    )
    with pytest.raises(RefusedError, match="The shelf together is empty, even without its rules"):
        project.run(promote="force")


def test_unknown_rule_column_fails_the_run_before_ingest(server, tmp_path):
    project = create_project(tmp_path, lists={"boost": "item.prize"})
    with pytest.raises(ConfigError, match=r"lists\.boost names item\.prize.*Did you mean `price`"):
        project.run()
    assert not project.store.list_keys("events/")
