"""Tests of shelf key counts, and of the resulting memory estimate and sharding."""

import polars as pl
import pytest

from harness.projects import Project
from nightrec.recmodels.shelves import popular
from nightrec.schemas.errors import ConfigError
from nightrec.tasks.dataset.run_inputs import count_shelf_keys, resolve_run_inputs
from nightrec.tasks.release import candidate

USERS = {"path": "users.csv", "id": "user"}


def create_project(directory, group_count, **sections):
    project = Project.create_shop(directory, models={"use": ["trending"]}, users=USERS, **sections)
    indices = range(max(group_count, 500))
    users = {
        "user": [f"u{index:03}" for index in indices],
        "zip": [f"z{index % group_count}" for index in indices],
    }
    pl.DataFrame(users).write_csv(directory / "users.csv")
    return project.configure(shelves={"local": {"kind": "popular", "by": "user.zip"}})


def test_capacity_check_rejects_99_000_groups_with_2_gb_of_memory(tmp_path):
    run, data = create_project(tmp_path, 99_000, compute={"memory_gb": 2}).load_dataset()
    with pytest.raises(ConfigError, match=r"shelves\.local, with 99,000 groups"):
        resolve_run_inputs.function(run, data, [], [])


def test_keys_are_counted_for_every_shelf_that_is_not_keyed_by_user(tmp_path):
    def add_context(events):
        return events.with_columns(page=pl.int_range(pl.len()) % 700)

    shelves = {
        "by_page": {"kind": "popular", "by": "page"},
        "by_category": {"kind": "popular", "by": "category"},
        "together": {"kind": "together"},
        "audience": {"kind": "audience"},
        "again": {"kind": "again"},
    }
    project = Project.create_shop(tmp_path, change=add_context, logs={"context": ["page"]})
    run, data = project.configure(shelves=shelves).load_dataset()
    assert count_shelf_keys(run, data) == {
        "by_page": 700,
        "by_category": pl.read_csv(tmp_path / "items.csv")["category"].n_unique(),
        "together": data.size.items,
        "audience": data.size.items,
    }


def test_popular_shelf_is_invariant_to_partition_size(server, tmp_path, monkeypatch):
    default_project = create_project(tmp_path / "default", 30)
    default_project.run()
    monkeypatch.setattr(popular, "_BLOCK_CELLS", 1400)
    monkeypatch.setattr(candidate, "SHARD_ROWS", 250)
    blocked_project = create_project(tmp_path / "blocked", 30)
    blocked_project.run()
    expected = default_project.read_table("shelves/local")
    assert blocked_project.read_table("shelves/local").equals(expected)
