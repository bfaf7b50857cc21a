"""Tests of null tokens, alternative formats and rounded values in user and item ids."""

from datetime import date

import polars as pl
import pytest

from nightrec.schemas.errors import DataError
from nightrec.tasks.erasure.forget import erase_users
from nightrec.tasks.event_store import EventStore
from tests.tasks.logs import HEADER, create_utc_time

UUID = "abcdef00-0000-0000-0000-000000000005"
ID_FORMAT_PAIRS = [("17", "17.0", "17"), ("17.0", "17", "17"), (UUID, UUID.upper(), UUID)]


def write_pairs(project, file_name, pairs):
    """Write a log with one event for each `user,item` string in `pairs`."""
    project.write(file_name, HEADER + "".join(f"{pair},2025-12-30\n" for pair in pairs))


def load_event_log(project):
    run, dataset = project.load_dataset()
    return dataset.events.load(run)


@pytest.fixture
def project_with_unnormalized_ids(project):
    """Return a project whose store contains ids that an earlier version did not normalize."""
    write_pairs(project, "a.csv", ["u,a", "v,a"])
    project.ingest()
    old_events = pl.DataFrame(
        {
            "user_id": ["NULL", " u ", "v"],
            "item_id": ["b", "a", "\\N"],
            "time": create_utc_time(2025, 12, 30),
        }
    )
    event_store = EventStore.open(project.store)
    event_store.add_events(date(2025, 12, 30), old_events)
    event_store.save_inventory()
    return project


def test_null_tokens_and_configured_user_ids_are_anonymous(project):
    tokens = ["NULL", "\\N", "NaN", "undefined", "(not set)", "0"]
    write_pairs(project, "a.csv", ["u,a", *(f"{token},a" for token in tokens)])
    assert project.configure(logs={"anonymous": ["0"]}).ingest().anonymous == len(tokens)


def test_null_token_as_item_id_is_quarantined(project):
    write_pairs(project, "a.csv", ["u,a", "u,None"])
    assert project.ingest().quarantined == 1


def test_ids_that_resemble_null_tokens_are_ingested_as_ids(project):
    write_pairs(project, "a.csv", [" Nan ,NA\t"])
    project.ingest()
    assert project.read_events()["user_id", "item_id"].rows() == [("Nan", "NA")]


def test_stored_ids_are_normalized_on_load(project_with_unnormalized_ids):
    log = load_event_log(project_with_unnormalized_ids)
    assert log.user_ids.to_list() == ["u", "v"]
    assert log.item_ids.to_list() == ["a"]
    assert len(log.time) == 2


def test_erasure_matches_unnormalized_stored_ids(project_with_unnormalized_ids):
    project = project_with_unnormalized_ids
    assert erase_users(project.config, project.store, ["u"]).events == 2


@pytest.mark.parametrize(("first_id", "second_id", "joined_id"), ID_FORMAT_PAIRS)
def test_id_in_two_formats_requires_the_join_spellings_option(
    project, first_id, second_id, joined_id
):
    write_pairs(project, "a.csv", [f"{first_id},a"])
    assert load_event_log(project).user_ids.to_list() == [first_id]
    write_pairs(project, "b.csv", [f"{second_id},b"])

    with pytest.raises(DataError, match="join_spellings"):
        project.ingest()
    assert project.read_events().height == 1

    log = load_event_log(project.configure(logs={"join_spellings": True}))
    assert log.user_ids.to_list() == [joined_id]
    assert len(log.time) == 2


@pytest.mark.parametrize(
    "item_ids", [["4.71E+12", "5E+12"], [f"{digit}2345678901234500" for digit in range(1, 6)]]
)
def test_ids_rounded_by_a_spreadsheet_are_rejected(project, item_ids):
    write_pairs(project, "a.csv", [f"u,{item_id}" for item_id in item_ids])
    with pytest.raises(DataError, match="rounded by a spreadsheet"):
        project.ingest()
