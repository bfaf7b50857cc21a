"""Tests of the quarantine of invalid rows, and of the recorded rejection reasons."""

import pytest

from harness.projects import Project


@pytest.fixture(scope="module")
def log_with_invalid_rows(tmp_path_factory):
    """Return the path, row accounting and quarantine table of an ingested log with invalid rows."""
    lines = [
        "user,item,w,time",
        "u,a,1,2026-01-01",
        "u,b,-1,2026-01-01",
        "",
        "u,c,inf,2026-01-01",
        "u,d",
        "u,e,1,2026-01-01,x",
        "u,,1,2026-01-01",
        "u,f,1,1970-01-01",
        "u,g,1,2026-01-01 12:3",
    ]
    project = Project(tmp_path_factory.mktemp("project"), logs={"weight": "w"})
    path = project.write("a.csv", "\n".join(lines))
    return path, project.ingest(), project.read_quarantine()


def test_bad_rows_are_counted(log_with_invalid_rows):
    _, accounting, _ = log_with_invalid_rows
    assert accounting.read == 8
    assert accounting.kept == 1
    assert accounting.quarantined == 7


def test_quarantine_records_the_file_and_row_number(log_with_invalid_rows):
    path, _, quarantine = log_with_invalid_rows
    assert set(quarantine["file"]) == {str(path)}
    assert quarantine["row"].to_list() == [3, 5, 6, 7, 8, 9, 10]


def test_quarantine_records_the_reason(log_with_invalid_rows):
    _, _, quarantine = log_with_invalid_rows
    expected_fragments = ["negative", "finite", "2 fields", "5 fields", "no item", "1990", "time"]
    for reason, fragment in zip(quarantine["reason"], expected_fragments, strict=True):
        assert fragment in reason


@pytest.mark.parametrize(
    ("separator", "cell", "expected_ratings"),
    [
        (";", "1,234", [1.234]),
        (";", "1.234", []),
        (";", "1.234,5", [1234.5]),
        (";", "4.5", [4.5]),
        (",", '"1,234"', []),
        (",", '"1,234.5"', [1234.5]),
        (",", "(3)", [-3]),
    ],
)
def test_number_is_read_only_if_it_is_unambiguous(project, separator, cell, expected_ratings):
    rows = [
        ["user", "item", "time", "rating"],
        ["u", "a", "2026-01-01", "1"],
        ["u", "b", "2026-01-01", cell],
    ]
    project.write("a.csv", "\n".join(map(separator.join, rows)))
    project.configure(logs={"rating": "rating"}).ingest()
    assert project.read_events()["rating"].to_list() == [1, *expected_ratings]
