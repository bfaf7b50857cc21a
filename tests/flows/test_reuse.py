"""Tests that a run reuses cached results and produces the same lists as a run on an empty store."""

import os
from datetime import datetime

import polars as pl
import pytest

from harness.projects import QUICK, Project, get_small_shop
from nightrec.recmodels.data import from_epoch_days
from nightrec.recmodels.members.slim import SlimMember
from nightrec.schemas import layout

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.xdist_group("reuse")]
MODELS = {**QUICK, "use": ["slim", "stack"]}


def run_flow_and_record_fits(project, *args, **kwargs):
    """Run the nightly flow of `project`, and return the manifest and sorted SLIM fit cutoffs."""
    cutoffs = []
    original_fit = SlimMember.fit

    def record_cutoff_and_fit_member(fold, settings, context):
        cutoffs.append(f"{from_epoch_days(fold.users.cutoff_day):%m-%d}")
        return original_fit(fold, settings, context)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SlimMember, "fit", record_cutoff_and_fit_member)
        manifest = project.run(*args, **kwargs).manifest
    return manifest, sorted(cutoffs)


def write_late_event(project):
    event = get_small_shop()[1].head(1)
    project.write("late.csv", event.with_columns(time=datetime(2025, 12, 18), item=pl.lit("i003")))


class RunSequence:
    """Manifests and fit cutoffs of four consecutive runs on the same store."""

    def __init__(self, directory):
        self.project = Project.create_shop(directory, models=MODELS)
        self.manifests = {}
        self.cutoffs = {}
        self.record_run("first", "2025-12-29")
        with (directory / "items.csv").open("a") as table:
            table.write("new,A new title,mug,Oak,1.0\n")
        self.record_run("same windows", "2025-12-31")
        self.record_run("next windows")
        write_late_event(self.project)
        self.record_run("late event")

    def record_run(self, name, *args):
        self.manifests[name], self.cutoffs[name] = run_flow_and_record_fits(self.project, *args)


@pytest.fixture(scope="module")
def run_sequence(server, tmp_path_factory):
    return RunSequence(tmp_path_factory.mktemp("reuse"))


def test_first_run_fits_each_cutoff_once(run_sequence):
    assert len(run_sequence.cutoffs["first"]) == 6


def test_run_with_unchanged_windows_fits_only_the_final_cutoff(run_sequence):
    assert run_sequence.cutoffs["same windows"] == ["12-31"]


def test_run_with_unchanged_windows_reuses_the_ranker(run_sequence):
    steps = run_sequence.manifests["same windows"].steps
    assert [step.reused for step in steps if step.name == "Fit stack"] == [True]


def test_run_with_a_new_test_window_fits_its_start_and_the_final_cutoff(run_sequence):
    assert run_sequence.cutoffs["next windows"] == ["01-01", "12-26"]


def test_late_event_refits_only_the_cutoffs_after_it(run_sequence):
    assert run_sequence.cutoffs["late event"] == ["01-01", "12-20", "12-26"]


def test_cached_run_produces_the_same_lists_as_an_uncached_run(run_sequence, tmp_path):
    fresh_project = Project.create_shop(tmp_path, models=MODELS)
    write_late_event(fresh_project)
    fresh_project.run()
    assert run_sequence.project.read_table().equals(fresh_project.read_table())


def test_expired_cache_entries_are_deleted_unless_the_newest_run_used_them(tmp_path):
    project = Project.create_shop(tmp_path)
    project.run("2025-12-29")
    unused_key = layout.get_cache_key("unused")
    project.store.write(unused_key, b"x")
    for path in (tmp_path / "store/work").iterdir():
        os.utime(path, (0, 0))

    project.run("2025-12-10", promote="never")
    assert unused_key in project.store.list_keys(layout.CACHE)
    project.run("2025-12-30")
    assert unused_key not in project.store.list_keys(layout.CACHE)
    _, cutoffs = run_flow_and_record_fits(project, "2025-12-31")
    assert cutoffs == ["12-31"]
