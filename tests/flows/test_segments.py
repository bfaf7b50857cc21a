"""Tests of a nightly run under a rule that gives each country its own items."""

import json

import polars as pl
import pytest

from harness.decoding import find_files_containing
from harness.projects import Project, get_small_shop
from nightrec.schemas import layout
from nightrec.schemas.errors import RefusedError
from nightrec.tasks.erasure import revisions
from nightrec.tasks.erasure.forget import erase_users
from nightrec.tasks.maintenance.verify import verify_store
from nightrec.tasks.store import releases

pytestmark = pytest.mark.xdist_group("segments")

NEW_USER = "newcomer@example.org"  # Has no events, and is the only user in Andorra.
SHOP, EVENTS = get_small_shop()
ROW_INDEX = pl.int_range(pl.len())
ITEMS = SHOP.build_item_table().with_columns(
    market=pl.lit(pl.Series(["France", "Spain", "Andorra"])).gather(ROW_INDEX % 3)
)
# Most users are in a country with no items.
COUNTRIES = pl.Series(["France", "Spain", "Atlantis", "Atlantis", "Atlantis"])
USERS = EVENTS.select(pl.col("user").unique().sort())
USERS = USERS.with_columns(Country=pl.lit(COUNTRIES).gather(ROW_INDEX % 5))
USERS = pl.concat([USERS, pl.DataFrame({"user": NEW_USER, "Country": "Andorra"})])
UNLISTED_USERS = USERS.filter(Country="Atlantis")["user"]


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    project = Project.create_shop(
        tmp_path_factory.mktemp("markets"),
        users={"path": "users.csv", "id": "user"},
        lists={"where": "user.Country = item.market"},
        shelves={"together": {"kind": "together"}},
    )
    ITEMS.write_csv(project.directory / "items.csv")
    USERS.write_csv(project.directory / "users.csv")
    assert project.run().status == "published"
    return project


def read_report(project):
    return project.store.read(layout.get_release_key(project.live_release, layout.REPORT)).decode()


def read_segment_rows(project, name, country):
    segment = project.read_table("segments").filter(pl.col("user.Country") == country)["segment"]
    return project.read_table(f"segments/{name}").filter(segment=segment.item())


def invoke_json(project, *arguments):
    result = project.invoke(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_user_has_a_sorted_row_or_is_named_as_without_a_list(project):
    listed_users = project.read_table()["user_id"]
    assert listed_users.is_sorted()
    assert set(listed_users) == set(USERS["user"]) - set(UNLISTED_USERS)
    assert project.read_table("users_without_list")["user_id"].to_list() == sorted(UNLISTED_USERS)


def test_manifest_and_report_count_the_users_without_a_list(project):
    manifest = releases.read_manifest(project.store, project.live_release)
    assert manifest.users_without_list == len(UNLISTED_USERS)
    assert f"{len(UNLISTED_USERS)} users have no list" in read_report(project)


def test_empty_fallback_is_published_with_a_note(project):
    assert project.read_table("fallback").is_empty()
    notes = releases.read_manifest(project.store, project.live_release).notes
    assert any("users.defaults" in note for note in notes)


def test_report_examples_are_from_one_market_and_name_none(project):
    page = read_report(project)
    examples = page.partition("<h2>Examples</h2>")[2].partition("<h2>")[0]
    is_shown = pl.Series([f"<code>{item}</code>" in examples for item in ITEMS["item"]])
    assert ITEMS.filter(is_shown)["market"].n_unique() == 1
    assert "No item is eligible" not in examples
    assert not any(country in page for country in COUNTRIES)


def test_cli_returns_the_published_rows_of_a_user_without_events(project):
    published = project.read_table().filter(user_id=NEW_USER)
    rows = invoke_json(project, "recommend", NEW_USER)
    assert [row["item_id"] for row in rows] == published["item_id"].to_list()
    assert "has no user" not in project.invoke("recommend", NEW_USER).stdout


def test_cli_attribute_selects_the_segment(project):
    option = ("--attribute", "Country=Spain")
    fallback = read_segment_rows(project, "fallback", "Spain")["item_id"]
    rows = invoke_json(project, "recommend", *option)
    assert [row["item_id"] for row in rows] == fallback[:20].to_list()
    similar = read_segment_rows(project, "similar_items", "Spain").filter(item_id=fallback[0])
    rows = invoke_json(project, "similar", fallback[0], *option)
    assert [row["similar_item_id"] for row in rows] == similar["similar_item_id"].to_list() != []
    assert invoke_json(project, "explain", "visitor", fallback[0], *option)["rank"] == 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["recommend"], "--attribute Country=VALUE"),
        (["similar", ITEMS["item"][0]], "--attribute Country=VALUE"),
        (["recommend", UNLISTED_USERS[0]], "allows no item for this user"),
        (["recommend", NEW_USER, "--allow", ITEMS["item"][0]], "--allow"),
    ],
)
def test_cli_explains_an_empty_list(project, arguments, expected):
    result = project.invoke(*arguments)
    assert result.returncode == 0
    assert expected in result.stderr


def test_cli_rejects_an_attribute_without_a_value(project):
    result = project.invoke("recommend", "--attribute", "Country")
    assert result.returncode == 2
    assert "NAME=VALUE" in result.stderr


def test_verify_detects_a_corrupt_segment_file(project, tmp_path):
    project = project.copy(tmp_path)
    path = layout.get_segment_path(layout.FALLBACK)
    project.store.write(layout.get_release_key(project.live_release, path), b"corrupt")
    (corruption,) = verify_store(project.config, project.store).corruptions
    assert path in corruption.fault


def test_erasure_removes_the_users_and_the_segment_that_only_they_had(
    project, tmp_path, monkeypatch
):
    monkeypatch.setattr(revisions, "READER_GRACE_SECONDS", 0)
    spanish_rows = read_segment_rows(project, "similar_items", "Spain")
    project = project.copy(tmp_path)
    erase_users(project.config, project.store, [NEW_USER, UNLISTED_USERS[0]])
    assert not find_files_containing(project.store, NEW_USER)
    assert project.read_table("users_without_list")["user_id"].to_list() == sorted(
        UNLISTED_USERS[1:]
    )
    segments = project.read_table("segments")
    assert segments["user.Country"].to_list() == ["Atlantis", "France", "Spain"]
    for name in ("fallback", "similar_items", "shelves/together"):
        assert set(project.read_table(f"segments/{name}")["segment"]) == set(
            segments["segment"][1:]
        )
    assert read_segment_rows(project, "similar_items", "Spain").equals(spanish_rows)
    assert not verify_store(project.config, project.store).corruptions


def test_release_in_which_nobody_has_a_list_is_refused(project, tmp_path):
    project = project.copy(tmp_path).configure(lists={"where": "user.Country = item.category"})
    with pytest.raises(RefusedError, match=f"Only 0 of {USERS.height} users"):
        project.run()
