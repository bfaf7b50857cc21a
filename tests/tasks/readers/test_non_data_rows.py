"""Tests that possible data rows are retained, and non-data lines are skipped, not quarantined."""

import pytest

from nightrec.schemas.errors import ConfigError, DataError
from nightrec.tasks.ingest.snapshots import read_table
from nightrec.tasks.readers import text
from nightrec.tasks.readers.source_discovery import list_sources
from tests.tasks.file_builders import FIRST, TYPED_ROWS, build_workbook, build_zip
from tests.tasks.logs import CLEAN_LOG, HEADER

UNTIMED_LOG = "user,item,rating\nann,a,4\nbo,b,3\n"
ITEM_TABLE = "item,title,stock\na,Mug,100\nb,Cup,23\n"


def read_item_ids(project, content):
    (project.directory / "items.csv").write_text(content)
    table = project.configure(items={"path": "items.csv", "id": "item"}).config.items
    return read_table(table, list_sources(table))[0]["item"].to_list()


@pytest.mark.parametrize("user", ["Sum 41", "Total", "Grand Total:", "# 7", "2 rows", "--"])
def test_last_event_is_kept_regardless_of_user_id(project, user):
    project.write("a.csv", f"user,item,time,rating\nann,1,1700000001,4\n{user},3,1700000002,\n")
    project.configure(logs={"rating": "rating"}).ingest()
    assert set(project.read_events()["user_id"]) == {"ann", user}


def test_event_whose_first_cell_is_the_item_id_total_is_kept(project):
    project.write("a.csv", "item,user,time\nTotal,u,2026-01-01\n")
    assert project.ingest().kept == 1


def test_event_with_month_first_date_is_not_skipped_as_a_total(project):
    project.write("a.csv", f"{HEADER}ann,1,03/24/2026\nTotal,3,03/25/2026\n")
    assert project.ingest().kept == 2


def test_complete_row_of_untimed_log_is_kept(project):
    project.write("a.csv", f"{UNTIMED_LOG}Total,3,5\n")
    assert project.configure(logs={"time": None, "rating": "rating"}).ingest().kept == 3


def test_events_above_the_header_are_kept(project):
    project.write("a.csv", f"Shop,Acme,March\nann,a,2026-01-01\n{HEADER}bo,b,2026-01-02\n")
    project.ingest()
    assert project.read_events()["user_id"].to_list() == ["ann", "bo"]


@pytest.mark.parametrize(
    "line",
    [
        "Total,,,7.5",
        "Total,2,2,7.5",
        "Total,-,-,$7.50",
        "Total March,,,7.5",
        ",,Sum:,7.5",
        ",,,7.5",
        "Total,7.5",
        "Total: 2 events",
        "(2 rows)",
        "2 rows selected.",
        "Exported by Ann,,,",
        "```",
        "# one, two, three, four",
        "#comment",
        "-----,-----,-----,-----",
        "==========",
    ],
)
def test_non_data_line_in_a_log_is_skipped(project, line):
    project.write("a.csv", CLEAN_LOG.replace("\nbo", f"\n{line}\nbo") + line)
    accounting = project.configure(logs={"rating": "rating"}).ingest()
    assert accounting.read == accounting.kept == 2


def test_total_without_an_item_is_skipped_in_an_untimed_log(project):
    project.write("a.csv", f"{UNTIMED_LOG}Total,,123\n")
    assert project.configure(logs={"time": None, "rating": "rating"}).ingest().read == 2


@pytest.mark.parametrize(
    "line", ["Sum 41,3", "Sum 41,3,never", "Total,,2026-01-01", "#1001,a", "u;a;2026-01-01 10:00"]
)
def test_malformed_event_is_quarantined(project, line):
    project.write("a.csv", f"{HEADER}ann,a,2026-01-01\n{line}\n")
    assert project.ingest().quarantined == 1


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("title,item,genre\nUp,1,Family\nTotal Recall,2,\n", ["1", "2"]),
        ("title,item,genre\nUp,1,Family\nTotal,2,\n", ["1", "2"]),
        (f"{ITEM_TABLE}Total Recall,,2\n", ["Total Recall", "a", "b"]),
        (f"{ITEM_TABLE}Total,Toothpaste,\n", ["Total", "a", "b"]),
        (f"{ITEM_TABLE}Total,,5\nc,Jug,1\n", ["Total", "a", "b", "c"]),
    ],
)
def test_table_row_that_resembles_a_total_is_kept(project, content, expected):
    assert read_item_ids(project, content) == expected


@pytest.mark.parametrize(
    "footer", ["Total,,123", "Subtotal,,123\n\nGrand total,,123\nExported by Ann,,", "```"]
)
def test_table_footer_is_skipped(project, footer):
    assert read_item_ids(project, f"{ITEM_TABLE}{footer}\n") == ["a", "b"]


def test_row_with_missing_fields_is_not_treated_as_a_footer(project):
    with pytest.raises(DataError, match="row 3 has 2 fields"):
        read_item_ids(project, "title,item,genre\nUp,1,Family\nTotal Recall,2\n")


@pytest.mark.parametrize("block_size", range(18, 60, 3))
def test_table_rows_do_not_depend_on_block_size(project, monkeypatch, block_size):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block_size)
    content = f"{ITEM_TABLE}Sum,,5\nc,Jug,1\nSubtotal,,129\n\n\nGrand total,,129\n"
    assert read_item_ids(project, content) == ["Sum", "a", "b", "c"]


@pytest.mark.parametrize(
    "content",
    [
        build_zip({"1.csv": CLEAN_LOG, "2.csv": ",".join(FIRST)}),
        build_workbook(One=TYPED_ROWS, Two=TYPED_ROWS[1:]),
    ],
    ids=["archive", "workbook"],
)
def test_headerless_continuation_part_is_rejected(project, content):
    project.write("a", content)
    with pytest.raises(ConfigError, match=r"does not look like a header.*`part`"):
        project.ingest()


def test_unclosed_quote_spanning_rows_and_a_comment_is_rejected(project):
    rows = "".join(f"bo,{item},2026-01-01\n" for item in range(4))
    project.write("a.csv", f'{HEADER}ann,a,2026-01-01\n"cy,b,2026-01-01\n{rows}# note\n{rows}')
    with pytest.raises(DataError, match="quote that never closes"):
        project.ingest()
