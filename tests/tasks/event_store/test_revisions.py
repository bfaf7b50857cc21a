"""Tests that a revision is atomic under process kills and concurrent ingests."""

import itertools
import shutil

import pytest

from nightrec.schemas import layout
from nightrec.schemas.errors import StoreError
from nightrec.tasks.event_store import revisions
from nightrec.tasks.store.local import LocalStore
from tests.tasks.daily_logs import (
    HEADER,
    create_ingested_project,
    delete_log_files,
    format_day_rows,
    read_item_sequence,
    rebuild_project,
    repair_project,
    replace_days,
)

COMMANDS = {
    "replace": lambda project: replace_days(project, format_day_rows(2, "z")),
    "rebuild": rebuild_project,
    "repair": repair_project,
}


def run_command_with_write_limit(command, project, write_limit):
    """Call `command(project)`, raising `StoreError` on every write after the first `write_limit`.

    Returns:
        True if `command` completed, and False if `command` raised `StoreError`.
    """
    write_counter = itertools.count()

    def limit_writes(write):
        def write_with_fault_injection(*arguments):
            if next(write_counter) >= write_limit:
                raise StoreError("killed")
            return write(*arguments)

        return write_with_fault_injection

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write", "upload", "compare_and_swap"):
            patch.setattr(LocalStore, name, limit_writes(getattr(LocalStore, name)))
        try:
            command(project)
        except StoreError:
            return False
    return True


@pytest.mark.parametrize("command_name", COMMANDS)
def test_revision_is_crash_safe_at_every_write(tmp_path, command_name):
    command = COMMANDS[command_name]
    project = delete_log_files(create_ingested_project(tmp_path, day_count=3), days=[1])
    old_events = project.read_events()
    if command_name == "rebuild":
        project.configure(timezone="Asia/Tokyo")
    if command_name == "repair":
        project.store.delete(project.store.list_keys(layout.EVENTS)[1:])
    store_directory = tmp_path / "store"
    backup_directory = shutil.copytree(store_directory, tmp_path / "backup")
    command(project)
    new_events = project.read_events()

    for write_limit in itertools.count():
        shutil.rmtree(store_directory)
        shutil.copytree(backup_directory, store_directory)
        if run_command_with_write_limit(command, project, write_limit):
            break
        if command_name != "repair":  # Before a repair, the events cannot be read.
            events = project.read_events()
            assert events.equals(old_events) or events.equals(new_events)
        command(project)
        project.ingest()
        assert project.read_events().equals(new_events)

    assert write_limit > 3


def test_revision_fails_without_data_loss_after_a_concurrent_ingest(tmp_path, monkeypatch):
    project = create_ingested_project(tmp_path)
    commit_revision = revisions.commit_revision

    def commit_revision_after_concurrent_ingest(*arguments):
        project.write("late.csv", HEADER + format_day_rows(5, "l"))
        project.ingest()
        return commit_revision(*arguments)

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="concurrently"):
        patch.setattr(revisions, "commit_revision", commit_revision_after_concurrent_ingest)
        replace_days(project, format_day_rows(2, "z"))
    replace_days(project, format_day_rows(2, "z"))

    assert read_item_sequence(project) == "abc" + "z" + "abc" + "albc" + "abc"
