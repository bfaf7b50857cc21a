"""Tests of `static`: the attributes that windows before the first snapshot may see."""

import polars as pl
import pytest

from harness.projects import Project, get_small_shop
from nightrec.recmodels import Recommender
from nightrec.recmodels.data.attribute_tables import MAX_ATTRIBUTES, build_user_table
from nightrec.recmodels.data.catalogue import extract_attributes
from nightrec.schemas import ConfigError, NightrecError
from nightrec.schemas.config import TableColumns
from nightrec.tasks.config_inference.static_columns import propose_static_columns


@pytest.fixture
def shop_project(tmp_path):
    shop, _ = get_small_shop()
    users = shop.build_user_table().with_columns(tier=pl.int_range(pl.len()) % 3)
    users.write_csv(tmp_path / "users.csv")
    return Project.create_shop(
        tmp_path,
        items={"static": ["Price"]},
        users={"path": "users.csv", "id": "user", "static": ["region"]},
    )


def get_past_table_references(dataset):
    return [dataset.tables[window.start] for window in dataset.windows[:-1]]


def test_past_windows_see_only_static_columns_on_the_first_night(shop_project):
    run, dataset = shop_project.load_dataset()

    past_tables = [reference.load(run) for reference in get_past_table_references(dataset)]

    assert len(past_tables) > 1
    for tables in past_tables:
        assert extract_attributes(tables.items).keys() == {"category", "Price"}
        assert extract_attributes(tables.users).keys() == {"region"}


def test_added_rows_do_not_change_the_cache_keys_of_past_windows(shop_project):
    _, dataset = shop_project.load_dataset()
    for name, id_column in (("items.csv", "item"), ("users.csv", "user")):
        rows = pl.read_csv(shop_project.directory / name)
        new_row = rows.head(1).with_columns(pl.lit("added").alias(id_column))
        pl.concat([new_row, rows]).write_csv(shop_project.directory / name)

    _, later_dataset = shop_project.load_dataset()

    assert later_dataset.snapshot_keys != dataset.snapshot_keys
    assert [reference.key for reference in get_past_table_references(later_dataset)] == [
        reference.key for reference in get_past_table_references(dataset)
    ]


def test_static_column_is_read_although_attributes_omits_it(shop_project):
    shop_project.configure(users={"attributes": ["tier"]})

    run, dataset = shop_project.load_dataset()

    tables = get_past_table_references(dataset)[0].load(run)
    assert extract_attributes(tables.users).keys() == {"region"}


def test_unknown_static_column_fails_the_ingest(shop_project):
    shop_project.configure(items={"static": ["prise"]})

    with pytest.raises(NightrecError, match="prise"):
        shop_project.ingest()


@pytest.mark.parametrize(
    ("static", "message"), [(["prise"], "`static` names `prise`"), (7, "not a list")]
)
def test_fit_rejects_an_invalid_static_option(static, message):
    shop, events = get_small_shop()

    with pytest.raises(ConfigError, match=message):
        Recommender.fit(
            events.head(50), user="user", item="item", items=shop.build_item_table(), static=static
        )


def test_static_column_takes_precedence_at_the_attribute_limit():
    names = [f"column{index}" for index in range(MAX_ATTRIBUTES + 2)]
    rows = pl.DataFrame({"id": list("abcd")} | {name: list("xxyy") for name in names})

    table = build_user_table(rows, TableColumns(id="id", static=(names[-1],)))

    assert list(extract_attributes(table)) == [*names[: MAX_ATTRIBUTES - 1], names[-1]]


@pytest.mark.parametrize(
    ("table_name", "static_names", "other_names"),
    [
        ("items", ["Brand", "assetSubCategory"], ["units_sold", "brand_rank", "price", "x1"]),
        ("users", ["riskLevel", "age_group"], ["last_city", "loyalty_tier", "churn_risk"]),
    ],
)
def test_init_proposes_only_fixed_properties(table_name, static_names, other_names):
    assert propose_static_columns(table_name, [*other_names, *static_names]) == static_names
