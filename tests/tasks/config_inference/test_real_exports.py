"""Tests that `init` maps real systems' exports correctly, or reports the ambiguity in a draft."""

import pytest
from typer.testing import CliRunner

from harness.projects import Project
from nightrec.deployments.cli.init import app
from nightrec.recmodels.data import EventLog
from nightrec.schemas.errors import DataError
from nightrec.tasks.config_inference.proposal import propose_config
from nightrec.tasks.ingest.snapshots import Snapshots, read_snapshot
from tests.tasks import exports
from tests.tasks.exports import format_csv, format_json_lines, generate_order_lines

LINE_COUNT = len(generate_order_lines())
LOG = {"user_id": "{customer}", "item_id": "{product}", "time": "{time:%F %T}"}
PRODUCT_LINES = list({line["product"]: line for line in generate_order_lines()}.values())
CUSTOMER_LINES = list({line["customer"]: line for line in generate_order_lines()}.values())
CUSTOMERS = {
    "id": "{customer}",
    "name": "{person}",
    "contact": "{email}",
    "zip": "1000{store}",
    "segment": "{category}",
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def propose_config_for_files(directory, files, path="in"):
    write_files(directory / "in", files)
    return propose_config(str(directory / path), directory)


def create_project(directory, proposal):
    project = Project(directory)
    project.path.write_text(proposal.toml)
    return project


EXPECTED_MAPPINGS = {
    "woocommerce": (
        format_csv(exports.WOOCOMMERCE),
        {"user": "Email (Billing)", "item": "SKU", "time": "Order Date"}
        | {"order": "Order Number", "quantity": "Quantity (- Refund)"},
    ),
    "shopify": (
        format_csv(exports.SHOPIFY),
        {"user": "Email", "item": "Lineitem sku", "time": "Created at"}
        | {"order": "Name", "quantity": "Lineitem quantity"},
    ),
    "magento": (
        format_csv(exports.MAGENTO),
        {"user": "customer_email", "item": "product_id", "time": "created_at"}
        | {"order": "order_id", "quantity": "qty_ordered"},
    ),
    "amplitude": (
        format_csv(exports.AMPLITUDE),
        {"user": "user_id", "item": "event_properties.video_id", "time": "event_time"}
        | {"event": "event_type"},
    ),
    "mixpanel": (
        format_json_lines(exports.MIXPANEL),
        {"user": "properties.distinct_id", "item": "properties.Product ID"}
        | {"time": "properties.time", "event": "event", "event_id": "properties.$insert_id"},
    ),
    "segment": (
        format_json_lines(exports.SEGMENT),
        {"user": "anonymousId", "item": "properties.product_id", "time": "timestamp"}
        | {"event": "event", "event_id": "messageId"},
    ),
    "ga4": (
        format_json_lines(exports.GA4),
        {"user": "user_pseudo_id", "item": "items.item_id", "time": "event_timestamp"}
        | {"event": "event_name"},
    ),
    "square": (
        format_csv(exports.SQUARE),
        {"user": "Customer ID", "item": "Item", "time": "Date", "time_of_day": "Time"}
        | {"event": "Event Type", "order": "Transaction ID", "quantity": "Qty"},
    ),
    "library": (
        format_csv(exports.LIBRARY_LOANS),
        {"user": "Patron Barcode", "item": "Item Barcode", "time": "Checkout Date"},
    ),
    "broker": (
        format_csv(exports.BROKER),
        {"user": "customerID", "item": "ISIN", "time": "timestamp"}
        | {"event": "transactionType", "quantity": "units"},
    ),
}


@pytest.mark.parametrize("system", EXPECTED_MAPPINGS)
def test_third_party_export_produces_an_ingestible_mapping(tmp_path, system):
    content, expected = EXPECTED_MAPPINGS[system]
    proposal = propose_config_for_files(tmp_path, {"export": content})
    assert proposal.logs == {"path": "in"} | expected
    assert proposal.doubts == {}
    counts = create_project(tmp_path, proposal).ingest()
    assert counts.kept + counts.duplicate == LINE_COUNT


@pytest.mark.parametrize(
    ("templates", "key"),
    [
        pytest.param(exports.STRIPE, "item", id="no product column"),
        pytest.param(LOG | {"item_id": "{row}"}, "item", id="row id"),
        pytest.param(LOG | {"customer_id": "{store}"}, "user", id="independent ids"),
        pytest.param(
            {"user": "{customer}", "store_id": "{store}", "dish": "{title}"}, "item", id="unnamed"
        ),
        pytest.param({"Account": "{side}", "sku": "{product}"}, "user", id="two values"),
        pytest.param(
            exports.LIBRARY_LOANS | {"Item Barcode": "31{product}-{store}"}, "item", id="copies"
        ),
        pytest.param(
            LOG | {"item_id": lambda line: line["product"] if line["product"] % 4 else ""},
            "item",
            id="often empty",
        ),
        pytest.param({"user": "{customer}", "Items": "{store}"}, "item", id="count"),
        pytest.param(LOG | {"date": "{later:%F %T}"}, "time", id="two times"),
        pytest.param(
            LOG | {"type": lambda line: ("Purchase", "Sale")[line["row"] % 2]}, "event", id="sale"
        ),
    ],
)
def test_ambiguous_column_produces_a_warning(tmp_path, templates, key):
    assert list(propose_config_for_files(tmp_path, {"log.csv": format_csv(templates)}).doubts) == [
        key
    ]


@pytest.mark.parametrize("template", ["{line}", "{line}0"])
def test_line_number_is_not_the_item(tmp_path, template):
    templates = LOG | {
        "item_id": template,
        "document": "{order}",
        "time": "2026-01-05",
        "upc": "0{product}",
    }
    assert (
        propose_config_for_files(tmp_path, {"log.csv": format_csv(templates)}).logs["item"] == "upc"
    )


def test_dense_small_integer_item_ids_are_not_classified_as_line_numbers(tmp_path):
    rows = "".join(f"u{index % 7},{index % 9}\n" for index in range(60))
    assert (
        propose_config_for_files(tmp_path, {"log.csv": f"user,video_id\n{rows}"}).logs["item"]
        == "video_id"
    )


def test_email_column_maps_to_user_regardless_of_its_name(tmp_path):
    templates = {"Seller": "s{store}@example.org", "Contact": "{email}", "SKU": "{product}"}
    assert (
        propose_config_for_files(tmp_path, {"log.csv": format_csv(templates)}).logs["user"]
        == "Contact"
    )


@pytest.mark.parametrize("name", ["user_id", "item_id"])
def test_constant_column_is_rejected_as_an_id(tmp_path, name):
    with pytest.raises(DataError, match=f"`{name}` has only one value"):
        propose_config_for_files(tmp_path, {"log.csv": format_csv(LOG | {name: "7"})})


def test_column_that_is_constant_only_within_each_file_is_an_id(tmp_path):
    content = format_csv({"user_id": "{customer}", "time": "{time}"})
    files = {f"item_id={item}/part.csv": content for item in (1, 2)}
    assert propose_config_for_files(tmp_path, files).logs["item"] == "item_id"


def test_time_format_is_ambiguous_if_day_equals_month(tmp_path):
    proposal = propose_config_for_files(
        tmp_path, {"log.csv": format_csv(LOG | {"time": "11/11/2025 1:05 PM"})}
    )
    assert "time_format" not in proposal.logs
    assert list(proposal.doubts) == ["time_format"]


@pytest.mark.parametrize(
    ("name", "types", "reversals"),
    [
        ("transactionType", ("Buy", "Sell"), {"reversals": ["Sell"]}),
        ("Direction", ("B", "S"), {"reversals": ["S"]}),
        ("event", ("cart", "remove_from_cart"), {}),
        ("Record", ("Sale", "Refund"), {"reversals": ["Refund"]}),
        ("action", ("loan", "return"), {}),
    ],
)
def test_negative_event_type_has_zero_weight(tmp_path, name, types, reversals):
    templates = LOG | {name: lambda line: types[line["row"] % 2]}
    proposal = propose_config_for_files(tmp_path, {"log.csv": format_csv(templates)})
    assert proposal.event_rules == {"weights": {types[0]: 1, types[1]: 0}} | reversals


def test_broker_sell_events_are_not_positive_interactions(tmp_path):
    proposal = propose_config_for_files(tmp_path, {"log.csv": format_csv(exports.BROKER)})
    project = create_project(tmp_path, proposal)
    project.ingest()
    log = EventLog.from_frame(project.read_events(), project.config.events)
    assert (log.strength > 0).sum() == sum(line["side"] == "Buy" for line in generate_order_lines())


def test_refunds_with_negative_quantities_produce_no_event_weights(tmp_path):
    templates = LOG | {
        "type": lambda line: ("Sale", "Refund")[line["row"] % 2],
        "qty": lambda line: (1, -1)[line["row"] % 2],
    }
    assert propose_config_for_files(tmp_path, {"log.csv": format_csv(templates)}).event_rules == {}


@pytest.mark.parametrize("path", ["in", "in/orders.csv", "in/ord*.csv"])
def test_user_table_is_stored_without_personal_columns(tmp_path, path):
    files = {"orders.csv": format_csv(LOG), "customers.csv": format_csv(CUSTOMERS, CUSTOMER_LINES)}
    project = create_project(tmp_path, propose_config_for_files(tmp_path, files, path))
    project.ingest()
    snapshots = Snapshots(project.store, "users", project.config.users)
    assert read_snapshot(project.store, snapshots.keys[-1]).columns == ["id", "segment"]


def test_second_log_file_is_not_selected_as_the_user_table(tmp_path):
    files = {"log.csv": format_csv(LOG), "user_events.csv": format_csv(LOG, CUSTOMER_LINES)}
    assert propose_config_for_files(tmp_path, files, "in/log.csv").users == {}


def test_user_table_with_matching_integer_ids_is_not_the_item_table(tmp_path):
    files = {"orders.csv": format_csv(LOG), "customers.csv": format_csv(CUSTOMERS, CUSTOMER_LINES)}
    assert propose_config_for_files(tmp_path, files).items == {}


@pytest.mark.parametrize(
    ("templates", "title", "category"),
    [
        (
            {"assetShortName": "M{product}", "assetName": "{title}"}
            | {"assetSubCategory": "{store}", "assetCategory": "{category}"},
            "assetName",
            "assetCategory",
        ),
        ({"category_id": "{store}", "category_code": "home.{category}"}, None, "category_code"),
        (
            {"Title": "", "Name": "{title}", "Type": "{category}", "Product Category": ""},
            "Name",
            "Type",
        ),
    ],
)
def test_item_table_mapping_selects_the_best_scoring_columns(tmp_path, templates, title, category):
    table = format_csv({"Handle": "{product}"} | templates, PRODUCT_LINES)
    files = {"orders.csv": format_csv(LOG), "asset_information.csv": table}
    items = propose_config_for_files(tmp_path, files, "in/orders.csv").items
    assert items.get("title") == title
    assert items["category"] == category


def test_title_inference_prefers_track_name_over_artist_name(tmp_path):
    templates = LOG | {"artist_name": "{category}", "track_name": "{title}"}
    assert (
        propose_config_for_files(tmp_path, {"log.csv": format_csv(templates)}).items["title"]
        == "track_name"
    )


def test_shopify_product_export_is_the_item_table(tmp_path):
    rows = (f"{item},Mug {item},Type {item % 2},Red,\n{item},,,Blue,\n" for item in range(1, 13))
    header = "Handle,Title,Type,Option1 Value,Google Shopping / Google Product Category\n"
    files = {"orders.csv": format_csv(LOG), "products.csv": header + "".join(rows)}
    expected = {"path": "in/products.csv", "id": "Handle", "title": "Title", "category": "Type"}
    expected["types"] = {"Type": "tags"}
    assert propose_config_for_files(tmp_path, files).items == expected


@pytest.mark.parametrize(
    ("content", "category"),
    [
        pytest.param(format_csv(exports.REES46), "category_code", id="rees46"),
        pytest.param(format_json_lines(exports.GA4), "items.item_category", id="ga4"),
    ],
)
def test_log_category_column_maps_to_the_item_category(tmp_path, content, category):
    assert propose_config_for_files(tmp_path, {"log": content}).items["category"] == category


def test_differently_named_log_files_are_all_selected(tmp_path):
    files = {"orders_jan.csv": format_csv(LOG), "orders_feb.csv": format_csv(LOG)}
    files["customers.csv"] = format_csv(CUSTOMERS, CUSTOMER_LINES)
    assert propose_config_for_files(tmp_path, files).logs["path"] == "in/orders_*"


def test_omitted_log_file_produces_a_draft_config(tmp_path):
    files = {"shop.csv": format_csv(LOG), "web.csv": format_csv(LOG)}
    files["customers.csv"] = format_csv(CUSTOMERS, CUSTOMER_LINES)
    write_files(tmp_path / "in", files)
    config_path = tmp_path / "nightrec.toml"
    result = CliRunner().invoke(app, [str(tmp_path / "in"), "--output", str(config_path)])
    assert "# CHECK: This leaves out web.csv" in config_path.read_text()
    assert str(result.exception).endswith("Edit the file.")
