"""Tests that a file's line count equals `read + skipped`."""

import io
import json

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.projects import Project
from nightrec.tasks.readers import text
from tests.tasks.file_builders import build_zip
from tests.tasks.logs import CLEAN_LOG

HEADER = "user,item,time,note"
START_SECONDS = 1_700_000_000
USERS = ["ann", "Total", "Sum 41", "Grand total:", "user", "# 1", "3 rows", "---"]
ITEMS = ["3", "Total Recall", "item", "---"]
NOTES = ["", "7.5", "a,b", "two\nlines", "a\n\nTotal"]
EVENTS = st.tuples(st.sampled_from(USERS), st.sampled_from(ITEMS), st.sampled_from(NOTES))
CSV_LINES = {
    "skipped": ["", "  ", ",,,", HEADER, "Total,,,7", "Sum,3,5,", "(3 rows)", "```", "# c", "---"],
    "quarantined": ["Sum 41,3", "u,a,never,", "u,,1700000000,", "u,a,1700000000,,"],
    "anonymous": [",a,1700000000,", "NULL,Total,1700000000,"],
}
JSON_LINES = {
    "skipped": ["", "  ", "{}", "null", "```", "// comment", '{"index": 1}'],
    "quarantined": ['{"user": "u', "[1]", '{"user": "u", "time": 1700000000}'],
    "anonymous": ['{"item": "a", "time": 1700000000}'],
}


def format_csv_event(user, item, seconds, note):
    quoted_note = f'"{note}"' if note else ""
    return f"{user},{item},{seconds},{quoted_note}"


def format_json_event(user, item, seconds, note):
    return json.dumps({"user": user, "item": item, "time": seconds, "note": note})


@st.composite
def generate_log(draw):
    """Generate a file's lines, the expected events, and the expected counts of other outcomes."""
    is_json = draw(st.booleans())
    other_lines = JSON_LINES if is_json else CSV_LINES
    format_event = format_json_event if is_json else format_csv_event
    lines = draw(st.sampled_from([[], ["```"], ["# Sales, March", ""]])).copy()
    if not is_json:
        lines.append(HEADER)
    counts = {"skipped": len(lines), "quarantined": 0, "anonymous": 0}
    events = []
    outcomes = draw(st.lists(st.sampled_from(["kept", *other_lines]), max_size=40))
    for outcome in ["kept", *outcomes]:
        if outcome == "kept":
            user, item, note = draw(EVENTS)
            events.append((user, item, START_SECONDS + len(events)))
            event_lines = format_event(*events[-1], note).split("\n")
            lines += event_lines
            counts["skipped"] += len(event_lines) - 1
        else:
            lines.append(draw(st.sampled_from(other_lines[outcome])))
            counts[outcome] += 1
    return lines, events, counts


@settings(max_examples=50)
@given(
    generate_log(),
    st.sampled_from([100, 137, text.BLOCK_CHARACTERS]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_every_line_is_classified_correctly_at_any_block_size(
    tmp_path_factory, log, block_size, newline
):
    lines, expected_events, expected_counts = log
    project = Project(tmp_path_factory.mktemp("log"))
    # Only an empty last line needs a line ending in order to exist.
    project.write("a", newline.join(lines) + ("" if lines[-1] else newline))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "BLOCK_CHARACTERS", block_size)
        accounting = project.ingest()
    assert accounting.read + accounting.skipped == len(lines)
    assert accounting.model_dump(include=set(expected_counts)) == expected_counts
    stored_events = project.read_events().with_columns(pl.col("time").dt.epoch("s"))
    assert stored_events.rows() == sorted(expected_events)


@pytest.mark.parametrize(("content", "line_count"), [(HEADER, 1), (f"{HEADER}\n", 1), ("\n \n", 2)])
def test_file_without_data_rows_is_counted(project, content, line_count):
    project.write("a.csv", CLEAN_LOG)
    project.ingest()
    project.write("b.csv", content)
    assert project.ingest().skipped == line_count


def test_skipped_archive_member_is_counted(project):
    project.write("a.zip", build_zip({"a.txt": "Ask Ann\n\nor Bo", "log.csv": CLEAN_LOG}))
    assert project.ingest().skipped == 3 + 1


def test_workbook_counts_the_rows_of_every_sheet(project):
    sheets = {
        "Log": [
            ["March"],
            [],
            HEADER.split(","),
            ["u", "a", "2026-01-01", "two\nlines"],
            ["Total"],
        ],
        "Notes": [["two\nlines"], [], ["Ask Ann"]],
        "Hidden": [["x"], ["y"]],
    }
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(row_index, 0, row)
        sheet.hide()
    project.write("a.xlsx", buffer.getvalue())
    accounting = project.ingest()
    assert accounting.read == 1
    assert accounting.skipped == 4 + 3 + 2


def test_blank_parquet_row_is_counted(project):
    rows = {"user": ["u", None], "item": ["a", " "], "time": ["2026-01-01", None]}
    project.write("a.parquet", pl.DataFrame(rows))
    assert project.ingest().skipped == 1


def test_each_list_element_is_counted_as_a_row(project):
    records = [{"user": "u", "item": ["a", "b"], "time": START_SECONDS}, {"item": ["", "c"]}, None]
    project.write("a.json", json.dumps(records))
    accounting = project.ingest()
    assert accounting.read == 4
    assert accounting.skipped == 1


def test_ingest_command_prints_skipped_lines_as_json(project):
    project.write("a.csv", f"```csv\n{CLEAN_LOG}```\n")
    result = project.invoke("ingest", "--json")
    assert result.returncode == 0
    assert json.loads(result.stdout)["skipped"] == 3


def test_ingest_command_shows_skipped_lines_in_its_table(project):
    project.write("a.csv", CLEAN_LOG)
    assert "Skipped" in project.invoke("ingest").stdout
