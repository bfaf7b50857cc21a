"""A project with one small log file per day, for the tests of the event store's maintenance."""

from datetime import date

from harness.projects import Project
from nightrec.tasks.maintenance.rebuild import rebuild_logs
from nightrec.tasks.maintenance.repair import repair_store
from nightrec.tasks.maintenance.replace import replace_period
from nightrec.tasks.maintenance.verify import verify_store

HEADER = "user,item,time,session,kind\n"


def format_day_rows(day, items="abc", utc_offset=""):
    """Return CSV rows for `day` of January 2026, with an event for each letter of `items`."""
    rows = []
    for index, item in enumerate(items):
        time = f"2026-01-{day:02} {8 * index + 1:02}:00:00{utc_offset}"
        rows.append(f"u{index},{item},{time},s{index},k{index % 2}\n")
    return "".join(rows)


def create_ingested_project(directory, day_count=6, utc_offset="", **sections):
    project = Project(directory, **sections)
    for day in range(1, day_count + 1):
        project.write(f"{day}.csv", HEADER + format_day_rows(day, utc_offset=utc_offset))
    project.ingest()
    return project


def delete_log_files(project, days=(1, 2, 3, 4)):
    for day in days:
        (project.directory / f"logs/{day}.csv").unlink()
    return project


def read_item_sequence(project):
    """Return the one-letter item ids of the stored events in time order, as one string."""
    return "".join(project.read_events().sort("time", "item_id")["item_id"])


def rebuild_project(project):
    return rebuild_logs(project.config, project.store)


def replace_days(project, rows, first_day=2, last_day=3):
    path = project.directory / "corrected.csv"
    path.write_text(HEADER + rows)
    first = date(2026, 1, first_day)
    last = date(2026, 1, last_day)
    return replace_period(project.config, project.store, first, last, str(path))


def find_corruptions(project):
    return verify_store(project.config, project.store).corruptions


def repair_project(project):
    return repair_store(project.config, project.store, find_corruptions(project))
