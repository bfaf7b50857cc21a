"""Tests of the id formats, columns and id files that an erasure matches."""

import json

import polars as pl
import pytest
from typer.testing import CliRunner

from harness.decoding import find_files_containing
from harness.projects import Project
from nightrec.deployments.cli import app
from nightrec.schemas.errors import ConfigError
from nightrec.tasks.erasure.forget import erase_users, resume_erasure
from nightrec.tasks.erasure.id_file import read_id_file
from nightrec.tasks.erasure.report_examples import remove_examples
from nightrec.tasks.event_store import removals
from nightrec.tasks.ingest.snapshots import Snapshots, get_attribute_tables
from nightrec.tasks.store.documents import REMOVALS

UUID = "3f2b8c1e-9a4d-4c6b-8e2f-1a2b3c4d5e6f"
ITEM_TABLE = {"path": "items.csv", "id": "item"}


def write_log(project, name, *user_ids):
    rows = (f"{user_id},i{index},2026-01-0{index + 1}\n" for index, user_id in enumerate(user_ids))
    project.write(name, "user,item,time\n" + "".join(rows))


def erase_user(project, *user_ids):
    return erase_users(project.config, project.store, user_ids)


def read_item_snapshot(project):
    snapshots = Snapshots(project.store, "items", get_attribute_tables(project.config)["items"])
    return pl.read_parquet(project.store.read(snapshots.keys[-1]))


def create_project_with_item_table(directory, items_text, **sections):
    project = Project(directory, items=ITEM_TABLE, **sections)
    write_log(project, "log.csv", "17", "18", "u1042")
    (directory / "items.csv").write_text(items_text)
    project.ingest()
    return project


@pytest.mark.parametrize(
    ("stored_id", "typed_id", "later_id"),
    [
        ("12273.0", "12273.0", "12273"),
        ("12273", "12273.0", "12273.00"),
        (UUID.upper(), UUID, f"{{{UUID}}}"),
        ("Zoe@Example.org", " zoe@example.org", "ZOE@EXAMPLE.ORG"),
    ],
)
def test_erasure_matches_every_id_format(tmp_path, stored_id, typed_id, later_id):
    project = Project(tmp_path)
    write_log(project, "first.csv", stored_id, "other")
    project.ingest()

    assert erase_user(project, typed_id).events == 1
    write_log(project, "later.csv", later_id, "other", stored_id)
    accounting = project.configure(logs={"join_spellings": True}).ingest()

    assert accounting.erased == 2
    assert project.read_events()["user_id"].to_list() == ["other"]


@pytest.mark.parametrize(("erased_id", "other_id"), [("007", "7"), ("aB3x", "Ab3X")])
def test_erasure_retains_a_similar_but_different_id(tmp_path, erased_id, other_id):
    project = Project(tmp_path)
    write_log(project, "log.csv", erased_id, other_id)
    project.ingest()

    erase_user(project, erased_id)

    assert project.read_events()["user_id"].to_list() == [other_id]


def test_verbatim_hash_of_version_0_2_matches_the_canonical_id(tmp_path):
    project = Project(tmp_path, logs={"join_spellings": True})
    write_log(project, "log.csv", "12273", "other")
    project.ingest()
    removals.record_erasure(project.store, ["12273.0"])
    old_fields = {"has_verbatim_hashes": True, "is_finished": True}
    REMOVALS.update(project.store, lambda record: vars(record).update(old_fields))

    resume_erasure(project.config, project.store)

    assert project.read_events()["user_id"].to_list() == ["other"]


def test_numeric_id_is_erased_only_from_user_columns(tmp_path):
    items = "item,seller_id,price,likes\ni0,17,17,u1042|u7000\ni1,18,18,u1042\ni2,17,19,u7000\n"
    attributes = {"attributes": ["seller_id", "price", "likes"]}
    project = create_project_with_item_table(tmp_path, items).configure(items=attributes)
    project.ingest()

    receipt = erase_user(project, "17", "u1042")

    assert receipt.reference_columns == ["items.likes", "items.seller_id"]
    assert read_item_snapshot(project).to_dict(as_series=False) == {
        "item": ["i0", "i1", "i2"],
        "likes": ["u7000", None, "u7000"],
        "price": ["17", "18", "19"],
        "seller_id": [None, "18", None],
    }


def test_reingested_table_does_not_restore_an_erased_reference(tmp_path):
    project = create_project_with_item_table(tmp_path, "item,seller\ni0,17\ni1,18\n")
    erase_user(project, "17")
    (tmp_path / "items.csv").write_text("item,seller\ni0,17\ni1,18\ni2,17.0\n")

    project.ingest()

    assert read_item_snapshot(project)["seller"].to_list() == [None, "18", None]


@pytest.mark.parametrize(
    ("sections", "expected_columns"),
    [
        ({"erasure": {"user_columns": ["shop"]}}, ["items.shop"]),
        ({"lists": {"where": "item.shop != user.id"}}, ["items.author_id", "items.shop"]),
    ],
)
def test_config_determines_the_user_id_columns(tmp_path, sections, expected_columns):
    project = create_project_with_item_table(
        tmp_path, "item,shop,author_id\ni0,17,17\ni1,18,18\n", **sections
    )

    assert erase_user(project, "17").reference_columns == expected_columns


def test_erasure_removes_an_id_from_both_user_and_item_columns(tmp_path):
    project = Project(tmp_path)
    pairs = [
        "al@example.org,zoe@example.org",
        "zoe@example.org,al@example.org",
        "bo,al@example.org",
    ]
    project.write("follows.csv", "user,item,time\n" + "".join(f"{p},2026-01-01\n" for p in pairs))
    project.ingest()

    erase_user(project, "zoe@example.org")

    assert find_files_containing(project.store, "zoe@") == []
    assert project.read_events()["user_id"].to_list() == ["bo"]


def test_item_table_read_from_the_log_stores_no_customer_column(tmp_path):
    project = Project(tmp_path, items={"path": "logs", "id": "item", "title": "title"})
    rows = (f"u{n % 2},i{n},2026-01-01,Mug {n},c{n % 2}@example.org\n" for n in range(8))
    project.write("orders.csv", "user,item,time,title,email\n" + "".join(rows))

    project.ingest()

    assert find_files_containing(project.store, "@example.org") == []
    assert read_item_snapshot(project).columns == ["item", "title"]


def test_user_snapshot_omits_unused_columns(tmp_path):
    project = Project(tmp_path, users={"path": "users.csv", "id": "user"})
    write_log(project, "log.csv", "u0", "u1")
    rows = (f"u{n},c{n}@example.org,{'north' if n % 2 else 'south'}\n" for n in range(8))
    (tmp_path / "users.csv").write_text("user,email,region\n" + "".join(rows))

    project.ingest()

    assert find_files_containing(project.store, "@example.org") == []
    assert find_files_containing(project.store, "north")


def test_remove_examples_ignores_substring_matches_of_the_id():
    def render_page(*user_ids):
        examples = (f"<h3>{user} · 17 items in all</h3>\n<div>Mug 17</div>\n" for user in user_ids)
        return f"<h2>Sample users</h2>\n{''.join(examples)}<h2>Checks</h2>"

    page = remove_examples(render_page("170", "17", "217"), ["17"], [])

    assert page == render_page("170", "217")


@pytest.mark.parametrize(
    "text",
    [
        "007\nb c\n",
        "\ufeff007\r\n\r\n b c \r\n",
        "Requests\n\nDate;User\n1;007\n2;b c\n",
        "id,user\n1,007\n2,b c\n",
        "id\n007\nb c",
        "Customer ID\n007\nb c",
    ],
)
def test_unambiguous_id_file_is_read(tmp_path, text):
    (tmp_path / "ids").write_text(text)

    id_file = read_id_file(Project(tmp_path).config, tmp_path / "ids")

    assert id_file.user_ids == ["007", "b c"]


@pytest.mark.parametrize(
    ("log_user_column", "text"),
    [
        ("user", "id,customer_id\n1,17\n2,18\n"),
        ("user", "ticket;user_id\n1;17\n"),
        ("user", "ticket_id\n1\n2\n"),
        ("user", "Ticket\n1\n2\n"),
        ("user", '{"id": 1}\n{"id": 2}\n'),
        ("id", "id,customer_id\n1,17\n2,18\n"),
    ],
)
def test_ambiguous_id_file_is_rejected(tmp_path, log_user_column, text):
    (tmp_path / "ids").write_text(text)
    config = Project(tmp_path, logs={"user": log_user_column}).config

    with pytest.raises(ConfigError, match="--column"):
        read_id_file(config, tmp_path / "ids")


@pytest.fixture
def forget_result(tmp_path):
    """Return a project and the CLI result of `forget --column customer_id` for that project."""
    project = Project(tmp_path)
    write_log(project, "log.csv", "1", "2", "17")
    project.ingest()
    (tmp_path / "tickets.csv").write_text("id,customer_id\n1,17\n")
    options = ["--file", str(tmp_path / "tickets.csv"), "--column", "customer_id", "--json"]

    return project, CliRunner().invoke(app, ["forget", str(project.path), *options])


def test_forget_reports_the_selected_column(forget_result):
    _, result = forget_result

    assert json.loads(result.stdout)["column"] == "customer_id"


def test_forget_erases_the_ids_in_the_selected_column(forget_result):
    project, _ = forget_result
    assert project.read_events()["user_id"].to_list() == ["1", "2"]
