"""Tests that `init` infers fees, orders, quantities and item titles from invoice lines."""

import polars as pl
import pytest

from harness.projects import Project, invoke_cli
from nightrec.schemas.config_file import load_config
from nightrec.tasks.config_inference.fees import find_likely_fees
from nightrec.tasks.ingest.snapshots import Snapshots

PRODUCTS = {f"{index}A": f"mug no. {index}" for index in range(300)}
INVOICE_LINES = pl.DataFrame(
    [*PRODUCTS.items(), ("POST", "POSTAGE")] * 2 + [("7A", "damaged")],
    ["StockCode", "Description"],
    orient="row",
).with_columns(
    InvoiceNo=pl.int_range(pl.len()) // 9,
    CustomerID=pl.int_range(pl.len()) // 18,
    Quantity=2,
    Date=pl.lit("2025-01-01"),
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Return a project with the config that `init` infers from `INVOICE_LINES`."""
    project = Project(tmp_path)
    project.write("lines.csv", INVOICE_LINES)
    project.path.unlink()
    monkeypatch.chdir(tmp_path)
    project.init_output = invoke_cli("init", "logs").stdout
    return project


def read_item_snapshot(project):
    snapshots = Snapshots(project.store, "items", load_config(project.path).items)
    return snapshots.read_rows(snapshots.keys[-1])


def test_fees_are_distinguished_from_products_with_similar_titles():
    fees = {
        "POST": "POSTAGE",
        "WEB": "Webshop postage",
        "77": "Next Day Carriage",
        "SHIP_1": "shipping_fee",
    }
    products = PRODUCTS | {
        "78": "Kiki's Delivery Service",
        "79": "POST BOX TIN",
        "PADS": "Cushion pads",
        "80": "Day",
    }
    rows = pl.DataFrame([*(products | fees).items()], ["item", "title"], orient="row")
    assert set(find_likely_fees(rows["item"], rows["title"])["item"]) == fees.keys()


def test_fee_is_detected_by_its_id_without_titles():
    fees = find_likely_fees(pl.Series([*PRODUCTS, "SHIPPING"]), None)
    assert fees["item"].to_list() == ["SHIPPING"]


def test_init_adds_fees_to_the_deny_list(project):
    assert load_config(project.path).lists.deny == ("POST",)


def test_init_reports_the_detected_fees(project):
    assert "look like fees" in project.init_output


def test_init_maps_invoice_columns_to_their_roles(project):
    logs = load_config(project.path).logs
    assert logs.order == "InvoiceNo"
    assert logs.quantity == "Quantity"


def test_item_title_is_the_most_frequent_description(project):
    project.ingest()
    assert read_item_snapshot(project).filter(StockCode="7A")["Description"].item() == "mug no. 7"


def test_titles_from_the_log_are_retained_after_their_file_is_deleted(project):
    project.ingest()
    (project.directory / "logs/lines.csv").unlink()
    project.ingest()
    project.write("more.csv", INVOICE_LINES.head(1).with_columns(StockCode=pl.lit("new")))
    project.ingest()
    assert read_item_snapshot(project).height == len(PRODUCTS) + 2
