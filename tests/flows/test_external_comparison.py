"""Tests of `nightrec compare`, which evaluates an external system's lists against nightrec's."""

import json
from datetime import datetime

import polars as pl
import pytest

from benchmarks.holdout import HoldoutWindow
from harness.projects import END, Project, get_small_shop

pytestmark = pytest.mark.xdist_group("external_comparison")
AS_OF = "2025-12-18"
WINDOW_DAYS = 14
OMITTED_USER_COUNT = 10  # Users with relevant items who are missing from the external lists.


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    # The independent evaluator counts every event, regardless of its rating.
    return Project.create_shop(tmp_path_factory.mktemp("compare"), events={"like_rating": 0})


@pytest.fixture(scope="module")
def events():
    _, events = get_small_shop()
    return events.rename({"user": "user_id", "item": "item_id"})


@pytest.fixture(scope="module")
def holdout_window(events):
    """Return the `HoldoutWindow` of `events` for the `WINDOW_DAYS` days starting at `AS_OF`."""
    utc_events = events.with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    return HoldoutWindow(utc_events, AS_OF, WINDOW_DAYS)


@pytest.fixture(scope="module")
def oracle_lists(holdout_window):
    """Return lists of exactly each user's relevant items, omitting `OMITTED_USER_COUNT` users."""
    rows = [(user, sorted(items)) for user, items in holdout_window.truth.items()]
    return pl.DataFrame(rows[OMITTED_USER_COUNT:], ["user", "items"], orient="row")


@pytest.fixture(scope="module")
def comparison(project, oracle_lists, tmp_path_factory):
    """Return the JSON output of `compare` for `oracle_lists`, written as nested JSON lines."""
    path = tmp_path_factory.mktemp("external") / "oracle.json"
    oracle_lists.select(
        input=pl.struct(userId="user"), output=pl.struct(recommendedItems="items")
    ).write_ndjson(path)
    result = project.invoke("compare", path, "--as-of", AS_OF, "--days", WINDOW_DAYS, "--json")
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def published_lists(project, comparison):
    return project.read_table(release=comparison["release"])


@pytest.fixture(scope="module")
def identical_lists_path(published_lists, tmp_path_factory):
    """Return the path of a CSV of `published_lists`, with renamed columns and reversed rows."""
    path = tmp_path_factory.mktemp("external") / "identical.csv"
    rows = published_lists.select(User="user_id", Item="item_id", Rank="rank")
    rows.reverse().write_csv(path, separator=";")
    return path


def test_nightrec_ndcg_matches_the_independent_evaluator(
    comparison, holdout_window, published_lists
):
    expected = holdout_window.score_table(published_lists)[OMITTED_USER_COUNT:].mean()
    assert comparison["rows"][0]["ndcg"] == pytest.approx(expected)


def test_oracle_lists_have_an_ndcg_of_1(comparison):
    assert comparison["rows"][1]["ndcg"] == pytest.approx(1)


def test_oracle_lists_significantly_outperform_nightrec(comparison):
    assert comparison["rows"][1]["ndcg_lead_high"] < 0


def test_returning_users_without_an_external_list_are_counted(comparison, events, oracle_lists):
    is_later = pl.col("time") >= datetime.fromisoformat(AS_OF)
    later_users = set(events.filter(is_later)["user_id"])
    past_users = set(events.filter(~is_later)["user_id"])
    expected = len((later_users & past_users) - set(oracle_lists["user"]))
    assert comparison["users_without_theirs"] == expected


@pytest.mark.usefixtures("comparison")
def test_compare_does_not_promote_a_release(project):
    assert project.live_release is None


def test_identical_lists_yield_a_zero_ndcg_difference(project, identical_lists_path):
    output = project.invoke("compare", identical_lists_path, "--as-of", AS_OF).stdout
    assert "Neither is clearly better: the 95% interval of our lead is +0.0000 to +0.0000" in output


def test_window_without_events_exits_with_a_data_error(project, identical_lists_path):
    result = project.invoke("compare", identical_lists_path, "--as-of", END)
    assert result.returncode == 3
    assert "no event from 2026-01-01 on" in result.stderr
