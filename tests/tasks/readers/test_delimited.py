"""Tests of reading delimited text: separators, quotes, escapes, encodings and malformed rows."""

import pytest

from nightrec.schemas.errors import DataError
from nightrec.schemas.hints import InitHintRenderer
from nightrec.tasks.ingest.snapshots import read_table
from nightrec.tasks.readers.source_discovery import list_sources
from tests.tasks.file_builders import EVENTS
from tests.tasks.logs import CLEAN_LOG, HEADER

DIALECTS = {
    "byte order mark and CRLF": "\ufeff" + CLEAN_LOG.replace("\n", "\r\n"),
    "CR": CLEAN_LOG.replace("\n", "\r"),
    "semicolon and decimal comma": "sep=;\n" + CLEAN_LOG.replace(",", ";").replace("4.5", "4,5"),
    "tab and padded name": CLEAN_LOG.replace(",", "\t").replace("user", " USER "),
    "double colon": CLEAN_LOG.replace(",", "::"),
    "padded": CLEAN_LOG.replace(",", ", "),
    "padded and quoted": CLEAN_LOG.replace(",", ", ").replace("007", '"007"'),
    "title and blank rows": (
        "Events by user, March\n,,,\n\n" + CLEAN_LOG.replace("\nbo", "\n,,,\n\nbo") + "\n\n"
    ),
    "trailing separators": CLEAN_LOG.replace("\n", ",,\n"),
}


def format_log_with_titles(titles):
    rows = (f"u,{title},{index},2026-01-01\n" for index, title in enumerate(titles))
    return "user,title,item,time\n" + "".join(rows)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_is_detected(project, dialect):
    project.write("a.csv", DIALECTS[dialect])
    assert project.configure(logs={"rating": "rating"}).ingest().read == 2
    assert project.read_events().rows() == EVENTS


def test_ids_are_stored_verbatim(project):
    items = ["007", "7", "1e3", "1000", "NA", "9007199254740993"]
    project.write("a.csv", HEADER + "".join(f"u,{item},2026-01-01\n" for item in items))
    project.ingest()
    assert project.read_events()["item_id"].to_list() == sorted(items)


def test_quote_inside_a_field_is_literal(project):
    project.write("a.csv", format_log_with_titles(['12" plate', "cup", 'a 6" nail', '"Best" mug']))
    assert project.ingest().kept == 4


@pytest.mark.parametrize("later_title", ['"6 nail', 'nail 6"', "nail"])
def test_unclosed_quote_is_rejected_until_quoting_is_disabled(project, later_title):
    project.write("a.csv", format_log_with_titles(['"12 plate', "cup", later_title, "mug"]))
    with pytest.raises(DataError, match='quote = ""'):
        project.ingest()
    assert project.configure(logs={"quote": ""}).ingest().kept == 4


@pytest.mark.parametrize(
    ("cell", "expected_title"),
    [
        (r'"Pizza 12\" large"', 'Pizza 12" large'),
        (r'"a \"b\", c\\d \N"', r'a "b", c\d \N'),
        (r"Salt\, fine", "Salt, fine"),
        (r'"C:\dir\"', "C:\\dir\\"),
        (r'"{""a"": ""x\""y""}"', r'{"a": "x\"y"}'),
    ],
)
def test_backslash_is_an_escape_only_if_the_row_is_otherwise_malformed(
    project, cell, expected_title
):
    (project.directory / "items.csv").write_text(f"item,title,size\na,{cell},1\nb,Mug,2\n")
    table = project.configure(items={"path": "items.csv", "id": "item"}).config.items
    rows, _ = read_table(table, list_sources(table))
    assert rows["title"].to_list() == [expected_title, "Mug"]


def test_second_header_in_another_order_is_rejected(project):
    project.write("a.csv", f"{HEADER}u,a,2026-01-01\nitem,user,time\nb,v,2026-01-01\n")
    with pytest.raises(DataError, match="second header"):
        project.ingest()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_file_requires_the_encoding_setting(project, encoding):
    project.write("a.csv", CLEAN_LOG.encode(encoding))
    with pytest.raises(DataError, match=r"`logs\.encoding`"):
        project.ingest()
    project.configure(logs={"encoding": encoding}).ingest()
    assert project.read_events()["item_id"].to_list() == ["007", "é"]


def test_error_for_several_unreadable_files_keeps_the_structured_hint(project):
    project.write("a.csv", CLEAN_LOG.encode("cp1252"))
    project.write("b.csv", CLEAN_LOG.encode("utf-16"))
    with pytest.raises(DataError, match="1 more files") as raised:
        project.ingest()
    assert "--encoding" in raised.value.format_message(InitHintRenderer())
