"""Tests of the lists, the model and the manifest that a refilter writes."""

import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from harness.projects import Project, get_small_shop
from nightrec.recmodels import Recommender
from nightrec.recmodels.data import Catalogue
from nightrec.recmodels.serving import list_revision
from nightrec.recmodels.serving.loading import load_release
from nightrec.recmodels.serving.published_users import build_user_rows
from nightrec.recmodels.serving.refilter import Refilter
from nightrec.recmodels.serving.release import MAIN_LIST
from nightrec.recmodels.serving.stored_lists import StoredLists
from nightrec.schemas import ConfigError, DataError, StoreError, columns, layout
from nightrec.schemas.errors import RefusedError
from nightrec.tasks.erasure.forget import erase_users
from nightrec.tasks.event_store import removals
from nightrec.tasks.ingest.snapshots import take_snapshots
from nightrec.tasks.release.refilter import refilter_release
from nightrec.tasks.store import releases

pytestmark = pytest.mark.xdist_group("refilter_lists")

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHOP, _ = get_small_shop()
ITEMS = SHOP.build_item_table().with_columns(in_stock=True)
USERS = SHOP.build_user_table().with_columns(budget=1000)
SHELVES = {
    "mixed": {"kind": "for_you", "length": 8, "max_per_category": 2},
    "featured": {"kind": "for_you", "reserve": [{"where": "item.price < 8", "ranks": [3]}]},
    "again": {"kind": "again"},
    "together": {"kind": "together"},
    "local": {"kind": "popular", "by": "region"},
    "audience": {"kind": "audience"},
}


def write_tables(project, items=ITEMS, users=USERS):
    items.write_csv(project.directory / "items.csv")
    users.write_csv(project.directory / "users.csv")


def withdraw_items(item_ids):
    return ITEMS.with_columns(in_stock=~pl.col("item").is_in(item_ids))


def refilter_project(project, release=None, uses_config=True):
    run = project.run_context
    take_snapshots(run.config, run.store)
    keys = {
        name: run.store.list_keys(layout.get_snapshot_prefix(name))[-1]
        for name in ("items", "users")
    }
    config = run.config if uses_config else None
    return refilter_release(run, release or project.live_release, config, keys)


def get_directory(project, release):
    return project.directory / "store" / layout.get_release_key(release)


def read_lists(project, release=None, name="recommendations"):
    rows = project.read_table(name, release)
    return dict(rows.group_by("user_id", maintain_order=True).agg("item_id").iter_rows())


def list_best_sellers(project, count):
    counts = project.read_table()["item_id"].value_counts()
    return counts.sort("count", "item_id", descending=True)["item_id"][:count].to_list()


def assert_python_returns_published_rows(project, release):
    recommender = Recommender.load(get_directory(project, release))
    rows = project.read_table(release=release)
    returned = recommender.recommend_many(rows["user_id"].unique(maintain_order=True))
    assert_frame_equal(returned.drop("title"), rows)


@pytest.fixture(scope="module")
def published_project(server, tmp_path_factory):
    project = Project.create_shop(
        tmp_path_factory.mktemp("refilter"),
        models={"use": ["slim", "stack"]},
        items={"available": "in_stock", "attributes": ["look"]},
        users={"path": "users.csv", "id": "user", "attributes": []},
        lists={"where": "item.price <= user.budget"},
        shelves=SHELVES,
        report={"sample_users": 2},
    )
    write_tables(project)
    project.run()
    return project


@pytest.fixture
def project(published_project, tmp_path):
    return published_project.copy(tmp_path)


@pytest.fixture(scope="module")
def refiltered(published_project, tmp_path_factory):
    """Return a project with the attributes `withdrawn` and `manifest`, after a refilter."""
    project = published_project.copy(tmp_path_factory.mktemp("refiltered"))
    project.withdrawn = list_best_sellers(project, 3)
    write_tables(project, withdraw_items(project.withdrawn))
    project.manifest = refilter_project(project, uses_config=False)
    return project


class TestWithdrawnBestSellers:
    def test_no_table_lists_or_cites_them(self, refiltered):
        directory = get_directory(refiltered, refiltered.manifest.id)
        paths = [path for path in directory.rglob("*.parquet") if path.parent.name != "model"]
        assert len(paths) > len(SHELVES) + 3
        for path in paths:
            rows = pl.read_parquet(path)
            listed = rows.get_column("similar_item_id", default=None)
            if listed is None:
                listed = rows.get_column("item_id", default=pl.Series(dtype=pl.String))
            assert not listed.is_in(refiltered.withdrawn).any(), path
            if "because" in rows:
                assert not rows["because"].explode().is_in(refiltered.withdrawn).any(), path

    def test_lists_stay_full_and_keep_the_order_of_their_other_items(self, refiltered):
        lists = read_lists(refiltered, refiltered.manifest.id)
        for user, items in read_lists(refiltered).items():
            retained = [item for item in items if item not in refiltered.withdrawn]
            assert lists[user][: len(retained)] == retained
            assert len(lists[user]) == len(items)

    def test_new_rows_are_personalized(self, refiltered):
        rows = refiltered.read_table(release=refiltered.manifest.id)
        new_rows = rows.join(refiltered.read_table(), ["user_id", "item_id"], "anti")
        assert (new_rows["source"] == "slim_trend").mean() > 0.9

    def test_the_category_cap_still_holds(self, refiltered):
        rows = refiltered.read_table("shelves/mixed", refiltered.manifest.id)
        rows = rows.join(ITEMS, left_on="item_id", right_on="item")
        assert rows.group_by("user_id", "category").len()["len"].max() == 2

    def test_reserved_rows_stay_at_their_rank(self, refiltered):
        rows = refiltered.read_table("shelves/featured", refiltered.manifest.id)
        assert rows.filter(source="reserve")["rank"].unique().to_list() == [3]

    def test_python_returns_the_published_rows(self, refiltered):
        assert_python_returns_published_rows(refiltered, refiltered.manifest.id)

    def test_a_saved_copy_returns_the_published_shelf(self, refiltered, tmp_path):
        Recommender.load(get_directory(refiltered, refiltered.manifest.id)).save(tmp_path)
        recommender = Recommender.load(tmp_path)
        rows = refiltered.read_table("shelves/mixed", refiltered.manifest.id).head(400)
        for (user,), expected in rows.group_by("user_id"):
            returned = recommender.shelf("mixed", user).drop("title")
            assert_frame_equal(returned.head(expected.height), expected)

    def test_queries_with_options_obey_the_new_table(self, refiltered):
        recommender = Recommender.load(get_directory(refiltered, refiltered.manifest.id))
        user, items = next(iter(read_lists(refiltered, refiltered.manifest.id).items()))
        assert recommender.recommend(user, 5)["item_id"].to_list() == items[:5]
        for options in ({"deny": items[:1]}, {"history": items[:1]}):
            assert items[0] not in recommender.recommend(user, **options)["item_id"]
        assert not recommender.recommend(user, 200)["item_id"].is_in(refiltered.withdrawn).any()

    def test_the_manifest_counts_the_changes(self, refiltered):
        record = refiltered.manifest.refilter
        removed_count = refiltered.read_table()["item_id"].is_in(refiltered.withdrawn).sum()
        rows = refiltered.read_table(release=refiltered.manifest.id)
        changed_rows = rows.join(
            refiltered.read_table(), rows.drop("score").columns, "anti", nulls_equal=True
        )
        changes = record.changes[layout.RECOMMENDATIONS]
        assert record.source == refiltered.live_release
        assert changes.removed_rows == changes.added_rows == removed_count
        assert changes.changed_lists == changed_rows["user_id"].n_unique()

    def test_the_report_lists_none_of_them(self, refiltered):
        page = (get_directory(refiltered, refiltered.manifest.id) / layout.REPORT).read_text()
        example_lists = "".join(part.partition("</ol>")[0] for part in page.split("<ol>")[1:])
        assert example_lists
        assert not any(item in example_lists for item in refiltered.withdrawn)

    def test_the_rows_do_not_depend_on_the_block_size(self, refiltered, tmp_path, monkeypatch):
        monkeypatch.setattr(list_revision, "_SCORE_BLOCK_CELLS", 40 * ITEMS.height)
        monkeypatch.setattr("nightrec.recmodels.members.base._MAX_BLOCK_USERS", 100)
        project = refiltered.copy(tmp_path)
        release = refilter_project(project, uses_config=False).id
        for name in ("recommendations", "shelves/featured"):
            expected = project.read_table(name, refiltered.manifest.id)
            assert_frame_equal(project.read_table(name, release), expected)

    def test_restocking_them_lists_them_again(self, refiltered, tmp_path):
        project = refiltered.copy(tmp_path)
        write_tables(project)
        manifest = refilter_project(project, refiltered.manifest.id)
        original_count, count = (
            project.read_table(release=release)["item_id"].is_in(refiltered.withdrawn).sum()
            for release in (None, manifest.id)
        )
        assert count > original_count / 2
        assert_python_returns_published_rows(project, manifest.id)

    def test_an_erasure_removes_the_replayed_list(self, refiltered, tmp_path, monkeypatch):
        monkeypatch.setattr("nightrec.tasks.erasure.revisions.READER_GRACE_SECONDS", 0)
        project = refiltered.copy(tmp_path)
        user = next(iter(read_lists(project)))
        erase_users(project.config, project.store, [user])
        release = releases.get_newest_revision(project.store, refiltered.manifest.id)
        for path in get_directory(project, release).rglob("*.*"):
            is_table = path.suffix == ".parquet"
            content = (
                pl.read_parquet(path).write_ndjson().encode() if is_table else path.read_bytes()
            )
            assert f'"{user}"'.encode() not in content, path
        assert_python_returns_published_rows(project, release)


def test_changed_and_new_users_get_lists_under_their_rules_and_others_keep_theirs(project):
    lists = read_lists(project)
    user = next(iter(lists))
    users = USERS.with_columns(budget=pl.when(user=user).then(9).otherwise("budget"))
    new_user = pl.DataFrame([("new", "north", 9)], users.schema, orient="row")
    write_tables(project, users=pl.concat([users, new_user]))
    new_lists = read_lists(project, refilter_project(project).id)
    affordable = set(ITEMS.filter(pl.col("price") <= 9)["item"])
    for changed_user in (user, "new"):
        items = new_lists.pop(changed_user)
        assert items
        assert set(items) <= affordable
    del lists[user]
    assert new_lists == lists


def test_a_blank_value_in_a_new_table_row_overrides_the_default(project):
    user = next(iter(read_lists(project)))
    write_tables(project, users=USERS.filter(pl.col("user") != user))
    with_default = refilter_project(project.configure(users={"defaults": {"budget": 1000}}))
    assert user in read_lists(project, with_default.id)

    write_tables(
        project, users=USERS.with_columns(budget=pl.when(pl.col("user") != user).then(1000))
    )
    assert user not in read_lists(project, refilter_project(project, with_default.id).id)


def test_a_new_category_invalidates_a_reason_that_compares_descriptions(project):
    previous = load_release(get_directory(project, project.live_release))
    catalogue = previous.fold.catalogue
    rows = project.read_table().filter(pl.col("because").list.len() > 0).head(1)
    rows = rows.with_columns(rank=1)
    table = ITEMS.select("title", "category", item_id="item").sort("item_id")
    is_listed = pl.col("item_id") == rows["item_id"].item()
    other_category = table.filter(table["category"] != table.filter(is_listed)["category"].item())
    category = pl.when(is_listed).then(pl.lit(other_category["category"][0])).otherwise("category")
    categories = Catalogue.from_table(
        catalogue.ids, table.with_columns(category=category, **{columns.LISTED: False})
    ).categories
    refilter = Refilter.from_tables(
        previous, replace(catalogue, categories=categories), previous.policy
    )
    changes = refilter.find_rule_changes(MAIN_LIST)
    users = build_user_rows(previous.fold, rows["user_id"])
    request = refilter.release.get_list_builder(MAIN_LIST).build_request(users)

    for reason, is_valid in [("goes with it", True), ("described like it", False)]:
        stored = StoredLists(rows.with_columns(reason=pl.lit(reason)), catalogue.ids)
        retained = stored.filter_lists(request, changes.citable, changes.has_new_description)
        assert retained.has_valid_reason[0, 0] == is_valid


def test_the_manifest_counts_the_unfit_values_of_the_new_table(project):
    user = next(iter(read_lists(project)))
    budget = pl.when(user=user).then(pl.lit("unknown")).otherwise(pl.lit("1000"))
    write_tables(project, users=USERS.with_columns(budget=budget))
    manifest = refilter_project(project)
    assert manifest.inputs.unfit_values == {"users.budget": 1}
    assert manifest.users_without_list == 1
    assert user not in read_lists(project, manifest.id)


def test_a_release_on_s3_is_refiltered(project, bucket):
    (withdrawn,) = list_best_sellers(project, 1)
    local_store = project.store
    store = project.configure(store=bucket).store
    for key in local_store.list_keys(""):
        if not key.startswith(layout.CACHE):
            store.write(key, local_store.read(key))
    write_tables(project, withdraw_items([withdrawn]))

    result = project.invoke("refilter")

    assert result.returncode == 0, result.stderr
    assert project.live_release.endswith("-f1")
    assert withdrawn not in project.read_table()["item_id"]


def test_a_change_that_affects_no_list_writes_nothing(project):
    assert refilter_project(project) is None
    write_tables(project, ITEMS.with_columns(pl.col("price").replace(ITEMS["price"].max(), 999)))
    assert refilter_project(project) is None
    assert releases.list_release_ids(project.store) == [project.live_release]


def test_a_new_title_replaces_the_old_one_in_reasons(project):
    cited_item = project.read_table()["because"].list.first().drop_nulls().mode().min()
    old_title = ITEMS.filter(item=cited_item)["title"].item()
    write_tables(project, ITEMS.with_columns(pl.col("title").replace(old_title, "Renamed")))
    rows = project.read_table(release=refilter_project(project).id)
    assert not rows["reason"].str.ends_with(old_title).any()
    assert rows["reason"].str.contains("Renamed").any()


def test_the_configs_rules_apply_and_those_that_need_training_get_a_note(project):
    shelves = {"audience": None, "added": {"kind": "again"}}
    project.configure(
        lists={"length": 6, "where": "item.price < 15", "deny": ["typo"]}, shelves=shelves
    )
    manifest = refilter_project(project)
    rows = project.read_table(release=manifest.id).join(ITEMS, left_on="item_id", right_on="item")
    assert rows["rank"].max() == 6
    assert rows["price"].max() < 15
    assert set(manifest.shelves) == set(SHELVES) - {"audience"}
    assert any("new shelf added needs training" in note for note in manifest.notes)
    assert any("'typo'" in note for note in manifest.notes)


def test_a_shelf_that_a_rule_empties_is_filled_again_when_the_rule_is_dropped(project):
    project.configure(shelves={"again": {"kind": "again", "where": "item.price < 0"}})
    emptied = refilter_project(project)
    assert project.read_table("shelves/again", emptied.id).is_empty()
    refilled = refilter_project(project.configure(shelves=SHELVES), emptied.id)
    name = "shelves/again"
    assert read_lists(project, refilled.id, name) == read_lists(project, name=name)


def test_another_kind_of_shelf_is_an_error(project):
    project.configure(shelves={"again": {"kind": "together"}})
    with pytest.raises(ConfigError, match=r"shelves\.again has another `kind`"):
        refilter_project(project)


def test_a_column_of_the_releases_rules_that_the_snapshot_lacks_is_an_error(project):
    project.configure(lists={"where": None})
    write_tables(project, users=USERS.drop("budget"))
    with pytest.raises(DataError, match="budget"):
        refilter_project(project, uses_config=False)


def test_lists_that_fail_the_validity_check_are_not_written(project):
    write_tables(project, ITEMS.with_columns(in_stock=False))
    keys = project.store.list_keys(layout.RELEASES)
    with pytest.raises(RefusedError, match="Only 0 of"):
        refilter_project(project)
    assert project.store.list_keys(layout.RELEASES) == keys


def test_users_of_an_unfinished_erasure_are_not_copied(project):
    write_tables(project, withdraw_items(list_best_sellers(project, 1)))
    removals.record_erasure(project.store, {next(iter(read_lists(project)))})
    with pytest.raises(StoreError, match="An erasure has not yet removed"):
        refilter_project(project)


@pytest.mark.parametrize("store_format", ["format-1", "format-2"])
def test_a_release_of_an_earlier_format_is_refiltered(store_format, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / store_format / "shop", tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("SHOP_DB", "sqlite:///shop.db")
    project = Project(tmp_path, **tomllib.loads((tmp_path / "nightrec.toml").read_text()))
    if "url_env" in project.document["logs"]:
        project.configure(logs={"path": None})
    (withdrawn,) = list_best_sellers(project, 1)
    items = pl.read_csv(tmp_path / "items.csv").with_columns(in_stock=pl.col("item") != withdrawn)
    items.write_csv(tmp_path / "items.csv")
    manifest = refilter_project(
        project.configure(items={"available": "in_stock"}), uses_config=False
    )

    lists = read_lists(project, manifest.id)
    for user, items in read_lists(project).items():
        retained = [item for item in lists[user] if item in items]
        assert retained == sorted(retained, key=items.index)
        assert len(lists[user]) == len(items)
        assert withdrawn not in lists[user]
    assert_python_returns_published_rows(project, manifest.id)
    assert Recommender.load(get_directory(project, manifest.id)).name == manifest.published_model
