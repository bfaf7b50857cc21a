"""Tests of the lossless migration of alarm state from earlier formats to the current format."""

import json
from pathlib import Path

import pytest

from nightrec.schemas import ConfigError, layout
from nightrec.schemas.checks import AlarmState, CheckKind
from nightrec.tasks.store import open_store
from nightrec.tasks.store.documents import ALARMS

FIXTURES = Path(__file__).parents[2] / "fixtures"
OLD_ALARMS = (FIXTURES / "format-2/shop/store" / layout.ALARMS).read_bytes()


@pytest.fixture
def store(tmp_path):
    store = open_store(str(tmp_path))
    store.write(layout.ALARMS, OLD_ALARMS)
    return store


def test_store_without_alarms_loads_the_default_state():
    assert ALARMS.load(open_store(str(FIXTURES / "format-1/shop/store"))) == AlarmState()


def test_format_1_alarms_load_with_equal_content(store):
    old_document = json.loads(OLD_ALARMS)
    (old_acceptance,) = old_document["accepted"]

    assert ALARMS.load(store).model_dump(mode="json") == {
        "format_version": layout.ALARMS_VERSION,
        "open_since": old_document["open_since"],
        "accepted": [old_acceptance | {"checks": [CheckKind.VOLUME], "subject": None}],
        "last_valid_snapshots": old_document["sound_tables"],
        "last_valid_delivery_time": old_document["sound_through"],
    }


def test_update_saves_format_1_alarms_in_the_current_format(store):
    expected_state = ALARMS.load(store)

    ALARMS.update(store, lambda _: None)

    document = json.loads(store.read(layout.ALARMS))
    assert document["format_version"] == layout.ALARMS_VERSION
    assert document.keys() == AlarmState.model_fields.keys()
    assert ALARMS.load(store) == expected_state


def test_newer_format_is_rejected(store):
    store.write(layout.ALARMS, json.dumps({"format_version": layout.ALARMS_VERSION + 1}).encode())
    with pytest.raises(ConfigError, match="Upgrade nightrec"):
        ALARMS.load(store)
