"""Random tables and rules, with every published, exported and returned row checked by SQLite."""

import json
import random
from typing import NamedTuple

import polars as pl
import pytest

from harness.projects import Project, get_small_shop
from harness.rule_oracle import ITEM_TYPES, USER_TYPES, Condition, RuleOracle, draw_condition
from nightrec.recmodels import Recommender
from nightrec.schemas import layout
from nightrec.tasks.export.exports import export_live

pytestmark = pytest.mark.xdist_group("rule_properties")
SHOP, EVENTS = get_small_shop()
ITEM_IDS = sorted(set(EVENTS["item"]))
LIST_LENGTH = 8
UNLISTED_USER = "u000"  # This user has events, and no row in the user table.
USER_IDS = sorted({*SHOP.user_ids, "new1", "new2", "new3"} - {UNLISTED_USER})
SHELVES = {
    "extra": {"kind": "for_you"},
    "again": {"kind": "again"},
    "pairs": {"kind": "together"},
    "local": {"kind": "popular", "by": "user.country"},
    "fans": {"kind": "audience"},
}
NIGHT_SEED = 0
REFILTER_SEEDS = range(1, 4)


class Case(NamedTuple):
    """A published release, with the oracle and each list's condition."""

    project: Project
    oracle: RuleOracle
    main: Condition
    extra: Condition

    def find_user_items(self, condition):
        """Map each user's id to the items that `condition` allows."""
        items = {
            user["id"]: self.oracle.find_allowed_items(condition, user)
            for user in self.oracle.users
        }
        return items | {UNLISTED_USER: self.oracle.find_visitor_items(condition)}


def configure_case(project, seed):
    """Draw tables and rules until most users may see an item, and write them to `project`."""
    generator = random.Random(seed)
    oracle = RuleOracle(seed, USER_IDS, ITEM_IDS)
    while True:
        main = draw_condition(generator)
        counts = [len(oracle.find_allowed_items(main, user)) for user in oracle.users[:30]]
        reads_attribute = any(f"user.{name}" in main.rule for name in USER_TYPES)
        if reads_attribute and 0 < sorted(counts)[10] < 150:
            break
    added = draw_condition(generator, depth=1)
    oracle.write_tables(project.directory)
    shelves = SHELVES | {"extra": SHELVES["extra"] | {"where": added.rule}}
    project.configure(lists={"where": main.rule}, shelves=shelves)
    return Case(
        project, oracle, main, Condition(*map("({}) AND ({})".format, main, added, strict=True))
    )


@pytest.fixture(scope="module")
def night_case(server, tmp_path_factory):
    project = Project(
        tmp_path_factory.mktemp("rules"),
        items={"path": "items.csv", "id": "id", "available": "available", "types": ITEM_TYPES},
        users={"path": "users.csv", "id": "id", "types": USER_TYPES},
        lists={"length": LIST_LENGTH},
        models={"use": ["slim"]},
    )
    project.write("all.csv", EVENTS)
    case = configure_case(project, NIGHT_SEED)
    project.run()
    return case


@pytest.fixture(scope="module", params=[NIGHT_SEED, *REFILTER_SEEDS])
def case(request, night_case, tmp_path_factory):
    """Return the night's release, or that release refiltered to other tables and rules."""
    if request.param == NIGHT_SEED:
        return night_case
    project = night_case.project.copy(tmp_path_factory.mktemp("refiltered"))
    refiltered_case = configure_case(project, request.param)
    result = project.invoke("refilter", "--force")
    assert result.returncode == 0, result.stderr
    return refiltered_case


def find_violations(rows, key, allowed_items, item="item_id"):
    """Return the (key, item) pairs of `rows` whose item is not in `allowed_items[key]`."""
    return [pair for pair in rows.select(key, item).rows() if pair[1] not in allowed_items[pair[0]]]


@pytest.mark.parametrize("table", ["recommendations", "shelves/again", "shelves/fans"])
def test_published_user_rows_satisfy_the_rule(case, table):
    rows = case.project.read_table(table)

    assert rows.height > 0
    assert find_violations(rows, "user_id", case.find_user_items(case.main)) == []


def test_shelf_rows_satisfy_both_rules(case):
    rows = case.project.read_table("shelves/extra")

    assert find_violations(rows, "user_id", case.find_user_items(case.extra)) == []


def test_each_list_is_as_long_as_the_rule_allows(case):
    seen_items = dict(EVENTS.group_by("user").agg("item").rows())
    expected_lengths = {
        user_id: min(len(items - set(seen_items.get(user_id, ()))), LIST_LENGTH)
        for user_id, items in case.find_user_items(case.main).items()
    }

    lengths = dict(case.project.read_table().group_by("user_id").len().rows())

    assert {user_id: lengths.get(user_id, 0) for user_id in expected_lengths} == expected_lengths


def test_plain_lists_suit_every_segment(case):
    listed_items = {
        *case.project.read_table("fallback")["item_id"],
        *case.project.read_table("similar_items")["similar_item_id"],
        *case.project.read_table("shelves/pairs")["item_id"],
    }

    assert listed_items <= case.oracle.find_visitor_items(case.main)


def test_group_lists_suit_every_member_who_may_see_an_item(case):
    group_items = dict(
        case.project.read_table("shelves/local").group_by(pl.first()).agg("item_id").rows()
    )
    user_items = case.find_user_items(case.main)

    for user in case.oracle.users:
        if allowed_items := user_items[user["id"]]:
            assert set(group_items.get(user["country"], ())) <= allowed_items


def test_python_results_satisfy_the_rule(case):
    recommender = Recommender.load(case.project.directory / "store")
    user_items = case.find_user_items(case.main)

    for user_id in [UNLISTED_USER, *USER_IDS[:12]]:
        ranking = recommender.rank(user_id, ITEM_IDS)
        assert set(ranking.filter(pl.col("source") != "unranked")["item_id"]) == user_items[user_id]
        rows = recommender.recommend(user_id, k=50, history=ITEM_IDS[:3])
        assert set(rows["item_id"]) <= user_items[user_id]


def test_python_returns_the_published_rows(case):
    recommender = Recommender.load(case.project.directory / "store")
    pair_columns = ["user_id", "item_id"]

    rows = recommender.recommend_many(sorted([UNLISTED_USER, *USER_IDS]))

    assert rows.select(pair_columns).equals(case.project.read_table().select(pair_columns))


def test_visitor_with_attributes_gets_the_permitted_items(case):
    recommender = Recommender.load(case.project.directory / "store")
    names = [name for name in USER_TYPES if f"user.{name}" in case.main.rule]

    for user in case.oracle.users[:8]:
        attributes = {name: user[name] for name in names if user[name] is not None}
        allowed_items = case.oracle.find_visitor_items(case.main, attributes)
        item_id = ITEM_IDS[0]
        fallback = recommender.recommend(k=len(ITEM_IDS), attributes=attributes)
        assert set(fallback["item_id"]) == allowed_items
        similar = recommender.similar(item_id, attributes=attributes)
        together = recommender.together(item_id, attributes=attributes)
        assert {*similar["similar_item_id"], *together["item_id"]} <= allowed_items


@pytest.mark.parametrize(
    ("table", "item"),
    [("fallback", "item_id"), ("similar_items", "similar_item_id"), ("shelves/pairs", "item_id")],
)
def test_segment_rows_satisfy_the_rule(case, table, item):
    segments = case.project.read_table("segments")
    rows = case.project.read_table(layout.get_segment_path(table))
    segment_items = dict(rows.group_by("segment").agg(item).rows())

    assert rows.height > 0
    for combination in segments.iter_rows(named=True):
        listed_items = set(segment_items.get(combination.pop("segment"), ()))
        attributes = case.oracle.parse_attributes(combination)
        assert listed_items <= case.oracle.find_visitor_items(case.main, attributes)


def test_exports_serve_each_user_only_permitted_items(night_case, postgres, redis, tmp_path):
    exports = {
        "warehouse": {"kind": "postgres", "url_env": "SHOP_DB"},
        "site": {"kind": "redis", "url_env": "SITE_REDIS"},
    }
    project = night_case.project.copy(tmp_path).configure(exports=exports)
    user_items = night_case.find_user_items(night_case.main)

    assert not any(result.error for result in export_live(project.config, project.store))

    rows = postgres.query("SELECT * FROM nightrec.recommendations")
    assert find_violations(rows, "user_id", user_items) == []
    users_without_list = postgres.query("SELECT * FROM nightrec.users_without_list")["user_id"]
    assert {*rows["user_id"], *users_without_list} == user_items.keys()
    lists = redis.hgetall("nightrec:recommendations")
    assert lists.keys() == user_items.keys()
    for user_id, text in lists.items():
        assert {entry["item_id"] for entry in json.loads(text)} <= user_items[user_id]
    segments = redis.hgetall("nightrec:segments")
    assert len(segments) == len(postgres.query("SELECT * FROM nightrec.segments")) > 1
    for field, segment in segments.items():
        combination = dict(assignment.split("=") for assignment in field.split("&"))
        attributes = night_case.oracle.parse_attributes(combination)
        entries = json.loads(redis.hget("nightrec:segment_fallback", segment) or "[]")
        allowed_items = night_case.oracle.find_visitor_items(night_case.main, attributes)
        assert {entry["item_id"] for entry in entries} == allowed_items
