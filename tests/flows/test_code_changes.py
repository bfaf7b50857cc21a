"""Tests that a code change invalidates cached fits, releases and tuning studies."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest

from harness.projects import END, Project
from nightrec.flows.rollback import rollback
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.recmodels.serving import visitor_lists
from nightrec.schemas.errors import RefusedError
from nightrec.tasks.backfill import dates
from nightrec.tasks.runtime import code_version
from nightrec.tasks.tune.search import plan_search

pytestmark = pytest.mark.xdist_group("code_changes")
PLUGIN_FILES = {
    "acme/__init__.py": """
import numpy as np

from acme import weights
from nightrec.recmodels.members import Member
from nightrec.schemas import Section

class AcmeSettings(Section):
    power: int = 1

class Acme(Member):
    name = "acme"
    Settings = AcmeSettings
    search_space = {"power": [1, 2]}

    @classmethod
    def fit(cls, fold, settings, context):
        return cls()

    def score(self, request):
        liked = request.fold.users.liked
        return np.tile(weights.compute_weights(request.fold), (liked.shape[0], 1))
""",
    "acme/weights.py": """
def compute_weights(fold):
    import acme_helpers, acme_library, shared_checkout
    return fold.trends.users.astype("float32") ** 1
""",
    "acme/stop_words.txt": "the",
    "acme_helpers.py": "LIMIT = 1",
    # The layout of an editable install: no RECORD file lists the sources.
    "acme-1.0.dist-info/METADATA": "Name: acme\nVersion: 1.0\n",
    "acme-1.0.dist-info/entry_points.txt": "[nightrec.members]\nacme = acme:Acme\n",
    "acme_library.py": "",
    "acme_library-2.0.dist-info/METADATA": "Name: acme-library\nVersion: 2.0\n",
    "acme_library-2.0.dist-info/RECORD": "acme_library.py,sha256=first,0\n",
    "shared_checkout.py": "LIMIT = 1",
    "shared_checkout-1.0.dist-info/METADATA": "Name: shared-checkout\nVersion: 1.0\n",
    "shared_checkout-1.0.dist-info/top_level.txt": "shared_checkout\n",
    "shared_checkout-1.0.dist-info/direct_url.json": json.dumps(
        {"url": "file:///checkout", "dir_info": {"editable": True}}
    ),
    "unrelated.py": "LIMIT = 1",
}


def unload_plugins():
    """Unload the plugin modules and clear the plugin caches, to simulate a new process."""
    for name in [name for name in sys.modules if name.startswith(("acme", "shared_checkout"))]:
        del sys.modules[name]
    importlib.invalidate_caches()
    load_member_classes.cache_clear()
    code_version.get_plugin_digests.cache_clear()


@pytest.fixture
def edit_plugin(tmp_path, monkeypatch):
    """Install the plugin `acme`, and return a function that replaces text in a plugin file."""
    site_directory = tmp_path / "site"
    for name, text in PLUGIN_FILES.items():
        (site_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (site_directory / name).write_text(text)
    monkeypatch.syspath_prepend(site_directory)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    # Scanning every installed distribution would take a second for each digest.
    list_distributions = partial(metadata.distributions, path=[str(site_directory)])
    monkeypatch.setattr(metadata, "distributions", list_distributions)
    unload_plugins()

    def replace_text(name, old_text, new_text):
        assert old_text in PLUGIN_FILES[name]
        (site_directory / name).write_text(PLUGIN_FILES[name].replace(old_text, new_text))
        unload_plugins()

    yield replace_text
    unload_plugins()


def change_core_version(monkeypatch):
    monkeypatch.setitem(code_version.CORE_VERSIONS, "nightrec.tasks", "another digest")


def get_reused_fits(manifest):
    return {step.name: step.reused for step in manifest.steps if step.name.startswith("Fit ")}


@pytest.mark.parametrize(
    ("name", "old_text", "new_text", "is_changed"),
    [
        ("acme-1.0.dist-info/METADATA", "1.0", "1.1", True),
        ("acme/weights.py", "** 1", "** 2", True),
        ("acme/stop_words.txt", "the", "a", True),
        ("acme_helpers.py", "1", "2", True),
        ("acme_library-2.0.dist-info/RECORD", "first", "second", True),
        ("shared_checkout.py", "1", "2", True),
        ("unrelated.py", "1", "2", False),
    ],
)
def test_plugin_digest_depends_only_on_the_plugin_and_its_imports(
    edit_plugin, name, old_text, new_text, is_changed
):
    before = code_version.get_plugin_digests()
    edit_plugin(name, old_text, new_text)
    assert (code_version.get_plugin_digests() != before) == is_changed


def test_core_digests_depend_only_on_source_content(tmp_path):
    packages = ("flows", "recmodels", "schemas", "tasks")
    for package in packages:
        shutil.copytree(
            Path(__file__).parents[2] / package,
            tmp_path / "nightrec" / package,
            ignore=shutil.ignore_patterns("*.nb?"),
        )
    for name in ("recmodels/kernels/compute.py", "schemas/errors.py", "tasks/train/fits.py"):
        with (tmp_path / "nightrec" / name).open("a") as file:
            file.write("FIXED = True\n")
    script = (
        "import json; from nightrec.tasks.runtime.code_version import CORE_VERSIONS; "
        "print(json.dumps(CORE_VERSIONS))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    versions = json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))
    changed = {name for name in versions if versions[name] != code_version.CORE_VERSIONS[name]}
    assert changed == {"nightrec.recmodels", "nightrec.schemas", "nightrec.tasks"}


def test_plugin_code_change_invalidates_only_dependent_results(server, edit_plugin, tmp_path):
    project = Project.create_shop(tmp_path / "shop", models={"use": ["acme"]})
    first = project.run().manifest
    edit_plugin("acme/weights.py", "** 1", "** 0.5")
    second = project.run().manifest
    assert second.id != first.id
    assert get_reused_fits(second)["Fit acme"] is False
    assert get_reused_fits(second)["Fit trending"] is True


def test_plugin_code_change_starts_a_new_tuning_study(edit_plugin, tmp_path):
    project = Project.create_shop(tmp_path / "shop", models={"use": ["acme"]})
    run, dataset = project.load_dataset()
    before = plan_search.function(run, dataset).study
    edit_plugin("acme/weights.py", "** 1", "** 2")
    assert plan_search.function(run, dataset).study != before


def test_core_code_change_starts_a_new_tuning_study(tmp_path, monkeypatch):
    run, dataset = Project.create_shop(tmp_path).load_dataset()
    before = plan_search.function(run, dataset).study
    change_core_version(monkeypatch)
    assert plan_search.function(run, dataset).study != before


@pytest.fixture(scope="module")
def published_project(server, tmp_path_factory):
    project = Project.create_shop(
        tmp_path_factory.mktemp("published"), models={"use": ["trending"]}
    )
    project.run("2025-12-31")
    project.run()
    return project


@pytest.fixture
def project(published_project, tmp_path):
    return published_project.copy(tmp_path / "shop")


def test_core_code_change_rebuilds_the_release_without_cached_fits(project, monkeypatch):
    old_release = project.live_release
    change_core_version(monkeypatch)
    outcome = project.run()
    assert outcome.status == "published"
    assert outcome.manifest.id != old_release
    assert set(get_reused_fits(outcome.manifest).values()) == {False}


def test_backfill_skips_a_date_only_while_the_code_is_unchanged(project, monkeypatch):
    monkeypatch.setattr(dates, "_run_in_subprocess", lambda *_: "rebuilt")
    assert (
        dates.build_date.function(project.run_context, END, None, 1).release == project.live_release
    )
    change_core_version(monkeypatch)
    assert dates.build_date.function(project.run_context, END, None, 1) == "rebuilt"


def test_gate_rejects_rolled_back_lists_after_an_upgrade(project, monkeypatch):
    rollback(project.path)
    rollback(project.path, unpin=True)
    change_core_version(monkeypatch)
    with pytest.raises(RefusedError, match="same data, config and lists"):
        project.run()


def test_code_change_that_alters_rolled_back_lists_is_published(project, monkeypatch):
    rollback(project.path)
    rollback(project.path, unpin=True)
    change_core_version(monkeypatch)
    monkeypatch.setattr(visitor_lists, "_MIN_FALLBACK_LENGTH", 1)
    assert project.run().status == "published"
