"""Tests of the stored column types of attribute tables: inference, persistence and validation."""

import polars as pl
import pytest

from harness.projects import Project
from nightrec.recmodels.data.attribute_tables import select_feature_columns
from nightrec.schemas import ConfigError, DataError, layout
from nightrec.schemas.config_file import load_config
from nightrec.tasks.config_inference.proposal import propose_config
from nightrec.tasks.data_checks.tables import check_table
from nightrec.tasks.ingest.snapshots import Snapshots

TABLE = {"path": "items.csv", "id": "item", "attributes": ["x"]}


def ingest_column(project, cells, **table_settings):
    rows = "".join(f'i{index},"{cell}"\n' for index, cell in enumerate(cells))
    (project.directory / "items.csv").write_text("item,x\n" + rows)
    project.configure(items=TABLE | table_settings).ingest()
    return Snapshots(project.store, "items", project.config.items)


def get_type(snapshots):
    return snapshots.get_types(snapshots.read_rows(snapshots.keys[-1])).get("x")


@pytest.fixture
def shop(tmp_path):
    project = Project(tmp_path, items=TABLE)
    project.write("log.csv", "user,item,time\nu1,i0,2026-01-01\n")
    return project


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["34", "unknown", "-2"], "integer"),
        (["12.00", "13.00"], "number"),
        (["19,99", "1.234,50", "N/A"], "number"),
        (["£5", "£19.99"], "number"),
        (["£5", "$19.99"], "text"),
        (["01234", "90210"], "text"),
        (["38", "40", "XL"], "text"),
        (["1.2.10", "1.3.11"], "text"),
        (["yes", "No"], "boolean"),
        (["21/01/2025", "3 March 1955"], "date"),
        (["A|B", "A"], "tags"),
    ],
)
def test_type_is_inferred_from_the_values(shop, cells, expected):
    assert get_type(ingest_column(shop, cells)).name == expected


def test_later_value_that_does_not_fit_is_a_counted_null_in_the_feature(shop):
    ingest_column(shop, ["1", "2", "3", "4", "5"])

    snapshots = ingest_column(shop, ["1", "2", "soon", "007", ""])

    rows = snapshots.read_rows(snapshots.keys[-1])
    features = select_feature_columns(rows, snapshots.table, snapshots.get_types(rows))
    assert features["x"].to_list() == [1, 2, None, None, None]
    assert snapshots.count_unfit_values(snapshots.keys[-1]) == {"x": (2, 4)}


@pytest.mark.parametrize(
    ("first_cells", "later_cells", "types", "expected"),
    [
        (["5", "20"], ["5", "19.99"], {}, "number"),
        (["5", "20"], ["5", "19,99"], {}, "number"),
        (["5", "20"], ["5", "19.99"], {"x": "integer"}, "integer"),
        (["5", "20"], [str(2**53 + 1), "19.99"], {}, "integer"),
        (["5", "20"], ["5", "1.23457E+11"], {}, "integer"),
        (["Horror", "Music"], ["Horror|Music", "Music"], {}, "tags"),
        (["Horror", "Music"], ["Horror|Music", "Music"], {"x": "text"}, "text"),
    ],
)
def test_inferred_type_widens_once_if_that_is_exact(
    shop, first_cells, later_cells, types, expected
):
    ingest_column(shop, first_cells, types=types)
    ingest_column(shop, later_cells, types=types)

    assert get_type(ingest_column(shop, first_cells, types=types)).name == expected


def test_misspelt_declaration_is_rejected_with_explicit_attributes(shop):
    with pytest.raises(DataError, match="prise"):
        ingest_column(shop, ["1", "2"], types={"prise": "number"})


def test_empty_column_gets_its_type_from_its_first_values(shop):
    assert get_type(ingest_column(shop, ["", "NULL"])) is None
    assert get_type(ingest_column(shop, ["1", "22"])).name == "integer"


def test_date_order_is_retained_when_later_dates_are_ambiguous(shop):
    ingest_column(shop, ["01/21/2025"])

    column_type = get_type(ingest_column(shop, ["03/04/2025", "03/05/2025"]))

    assert column_type.parse_text(pl.Series(["03/04/2025"]))[0].month == 3


def test_declaration_overrides_the_stored_type(shop):
    ingest_column(shop, ["1", "2"])

    assert get_type(ingest_column(shop, ["1", "02"], types={"X": "text"})).name == "text"


def test_declaration_that_no_value_fits_is_rejected(shop):
    with pytest.raises(ConfigError, match="no value fits"):
        ingest_column(shop, ["red", "blue"], types={"x": "date"})


def test_types_survive_a_rebuild_and_a_repair_of_the_ledger(shop):
    ingest_column(shop, ["1", "2"])
    ingest_column(shop, ["1", "two"])
    shop.store.write(layout.LEDGER, b"{")

    assert shop.invoke("verify", "--repair").returncode == 0
    assert shop.invoke("ingest", "--rebuild").returncode == 0

    assert get_type(ingest_column(shop, ["1", "three"])).name == "integer"


@pytest.mark.parametrize(("cells", "passes"), [(["1", "2", "x"], True), (["1", "y", "x"], False)])
def test_table_check_fails_if_most_of_a_column_stops_fitting(shop, cells, passes):
    ingest_column(shop, ["1", "2", "33"])
    snapshots = ingest_column(shop, cells)

    (finding,) = check_table(snapshots, *reversed(snapshots.keys), pl.Series(["i0"]), 0.3)

    assert finding.check.passed == passes


def test_decimal_comma_in_one_column_makes_points_group_digits_in_another(shop):
    (shop.directory / "items.csv").write_text("item;x;price\ni0;1.200;19,99\ni1;3;5\n")
    shop.configure(items={"attributes": ["x", "price"]}).ingest()

    column_type = get_type(Snapshots(shop.store, "items", shop.config.items))

    assert column_type.parse_text(pl.Series(["1.200"]))[0] == 1200


def test_dataset_counts_unfit_table_and_context_values_without_quoting_them(tmp_path):
    project = Project(tmp_path, items=TABLE, lists={"where": "item.x <= user.age"})
    project.configure(logs={"context": ["age"]})
    header = "user,item,time,age\n"
    project.write("1.csv", header + "u1,i0,2025-12-01,30\nu2,i1,2025-12-02,9\n")
    ingest_column(project, ["0", "18", "18"])
    project.load_dataset()
    project.write("2.csv", header + "u3,i0,2025-12-03,adult\n")
    ingest_column(project, ["0", "18", "teen"])

    _, dataset = project.load_dataset()

    assert dataset.unfit_values == {"items.x": 1, "logs.age": 1}
    assert "null: 1 in items.x, 1 in logs.age." in " ".join(dataset.notes)


def test_init_declares_the_inferred_types(tmp_path):
    (tmp_path / "events.csv").write_text(
        "user_id,item_id,time\n" + "".join(f"u{n % 5},i{n % 4},2026-01-01\n" for n in range(20))
    )
    rows = (
        f"i{n},Film {n},2{n}/01/2025,{n}.5,0{n % 2},{['1', 'XL'][n % 2]},{n}\n" for n in range(4)
    )
    (tmp_path / "items.csv").write_text("item_id,title,added,price,code,size,fee\n" + "".join(rows))
    config_path = tmp_path / "nightrec.toml"

    config_path.write_text(propose_config(str(tmp_path / "events.csv"), tmp_path).toml)

    types = load_config(config_path).items.types
    assert types == {"added": "date", "code": "text", "fee": "number", "price": "number"}
