"""Tests of the lossless migration of ledgers from earlier formats to the current format."""

import json
import shutil
from pathlib import Path

import pytest

from nightrec.schemas import layout
from nightrec.tasks.event_store import EventStore
from nightrec.tasks.event_store.ledger import Ledger, load_ledger
from nightrec.tasks.store import open_store

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.fixture(params=["format-1", "format-2"])
def store(request, tmp_path):
    shutil.copytree(FIXTURES / request.param / "shop/store", tmp_path / "store")
    return open_store(str(tmp_path / "store"))


def read_document(store):
    return json.loads(store.read(layout.LEDGER))


def rename_old_fields(document):
    """Return the old ledger `document` with current field names and no `format_version`."""
    del document["format_version"]
    document["column_mapping"] = document.pop("meaning")
    document["parser_options"] = document.pop("cures")
    for record in document["files"].values():
        record["etag"] = record.pop("stamp")
    return document


def assert_contains(actual, expected):
    """Assert that `actual` equals the JSON value `expected`, ignoring extra keys in `actual`."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_element, expected_element in zip(actual, expected, strict=True):
            assert_contains(actual_element, expected_element)
    else:
        assert actual == expected


def test_legacy_format_ledger_loads_without_data_loss(store):
    expected_content = rename_old_fields(read_document(store))
    assert_contains(load_ledger(store).model_dump(mode="json"), expected_content)


def test_old_ledger_is_saved_with_equal_content_in_the_current_format(store):
    expected_content = rename_old_fields(read_document(store))

    EventStore.open(store).save_inventory()

    document = read_document(store)
    assert document["format_version"] == layout.LEDGER_VERSION
    assert document.keys() == Ledger.model_fields.keys()
    assert_contains(document, expected_content)


def test_old_parser_options_are_migrated(store):
    document = read_document(store) | {"cures": {"encoding": "cp1252"}}
    store.write(layout.LEDGER, json.dumps(document).encode())
    assert load_ledger(store).parser_options == {"encoding": "cp1252"}


def test_event_files_match_the_inventory_after_the_migration(store):
    EventStore.open(store).save_inventory()

    event_store = EventStore.open(store)
    assert event_store.list_days()
    for day in event_store.list_days():
        assert event_store.read_day(day).height == event_store.get_row_count(day)
