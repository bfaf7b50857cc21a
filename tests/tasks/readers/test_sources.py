"""Tests of listing the source files that match a path."""

import os
from pathlib import Path

import pytest

from nightrec.schemas.errors import DataError
from nightrec.tasks.readers.sources import list_path
from nightrec.tasks.store.base import open_store
from tests.tasks.logs import CLEAN_LOG

DATA_FILES = [
    "a.csv",
    "licensed_plays.csv",
    "licenses.csv",
    "x/b.csv",
    "x/y/c.gz",
    "z[1]/_k=1/d.csv",
]
NON_DATA_FILES = [
    "LICENSE",
    "LICENSE-2.0.txt",
    "x/Readme.txt",
    "x/_SUCCESS",
    "_tmp/e.csv",
    "f.csv.part",
]


def list_source_names(path, ignore=()):
    return [source.name for source in list_path(path, ignore).sources]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", DATA_FILES),
        ("*", DATA_FILES),
        ("*.csv", DATA_FILES[:3]),
        ("**.csv", DATA_FILES[:3]),
        ("*/*.csv", ["x/b.csv"]),
        ("**/?.csv", ["a.csv", "x/b.csv", DATA_FILES[-1]]),
        ("[wx]/", ["x/b.csv", "x/y/c.gz"]),
        ("*/y", ["x/y/c.gz"]),
        ("z[1]/*", DATA_FILES[-1:]),
        ("_tmp", ["_tmp/e.csv"]),
        ("LICENSE", ["LICENSE"]),
        ("a", []),
    ],
)
def test_glob_matches_the_same_files_on_disk_and_in_s3(location, pattern, expected):
    store = open_store(location)
    for key in DATA_FILES + NON_DATA_FILES:
        store.write(f"logs/{key}", b"x")
    names = list_source_names(f"{location}/logs/{pattern}")
    assert names == [f"{location}/logs/{key}" for key in expected]


def test_symlink_to_a_directory_is_followed(project, tmp_path):
    project.write("../elsewhere/a.csv", CLEAN_LOG)
    (tmp_path / "logs/link").symlink_to(tmp_path / "elsewhere")
    assert project.ingest().kept == 2


@pytest.fixture
def log_directory(project, monkeypatch):
    """Return a directory with one log file and subdirectories that cannot be listed."""
    for name in (".", "locked", "lost+found", "_temporary"):
        project.write(f"{name}/a.csv", CLEAN_LOG)
    root = project.directory / "logs"
    listdir = os.listdir

    def deny_subdirectories(directory):  # File modes do not apply to root.
        if Path(directory).parent == root:
            raise PermissionError(13, "Permission denied", str(directory))
        return listdir(directory)

    monkeypatch.setattr(os, "listdir", deny_subdirectories)
    return str(root)


def test_unreadable_matching_directory_raises_data_error(log_directory):
    with pytest.raises(DataError, match=r"logs/locked: Permission denied\. Let this user"):
        list_path(log_directory)


def test_directory_that_the_glob_cannot_match_is_not_opened(log_directory):
    assert list_source_names(f"{log_directory}/*.csv") == [f"{log_directory}/a.csv"]


def test_ignored_and_non_data_directories_are_not_opened(log_directory):
    names = list_source_names(log_directory, ignore=[f"{log_directory}/locked"])
    assert names == [f"{log_directory}/a.csv"]
