"""Factories of projects with an empty store, for the public logs."""

import tomllib
from pathlib import Path

from benchmarks import data
from harness.projects import Project

EXAMPLES = Path(__file__).parents[1] / "examples"


def create_example_project(name, directory, **sections):
    document = tomllib.loads((EXAMPLES / f"{name}.toml").read_text())
    for table in ("logs", "items"):
        relative = document[table]["path"].removeprefix(f"data/{name}/")
        document[table]["path"] = str(data.get_data_directory(name).absolute() / relative)
    return Project(directory, **document | {"store": "store"}).configure(**sections)


def create_minimal_project(events, directory, **sections):
    """Create a project for `events` whose config maps only the user, item and time columns."""
    project = Project(directory, **sections)
    project.write("events.parquet", events.select(user="user_id", item="item_id", time="time"))
    return project
