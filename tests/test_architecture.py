"""Tests that each member, and each area of the store, is encapsulated in one module.

import-linter enforces the layers of the packages. See `pyproject.toml`.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pytest

from harness.projects import END, Project
from nightrec.recmodels import Recommender
from nightrec.recmodels.members.registry import BUILT_IN, load_member_classes
from nightrec.schemas.errors import ConfigError
from nightrec.tasks.runtime.code_version import get_plugin_digests

ROOT = Path(__file__).parents[1]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for directory in ("deployments", "flows", "recmodels", "schemas", "tasks")
    for path in (ROOT / directory).rglob("*")
    if path.suffix in (".py", ".jinja")
}
STORE_AREAS = (
    "events|corrections|pending|holds|quarantine|archive|attributes|releases|claims|log|tuning|"
    "work|model"
)

shares_plugin_run = pytest.mark.xdist_group("plugin")


def find_imported_modules(source):
    """Return the modules that `source` imports, with `module.name` for each `from` import."""
    modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module)
            modules.update(f"{node.module}.{alias.name}" for alias in node.names)
    return modules


def test_other_packages_import_only_allowlisted_member_modules():
    member_modules = {member_class.__module__ for member_class in BUILT_IN}
    dependencies = set()
    for path, source in SOURCES.items():
        if path.endswith(".py") and not path.startswith("recmodels/members/"):
            for module in find_imported_modules(source) & member_modules:
                dependencies.add((path.rpartition("/")[0], module.rpartition(".")[2]))

    assert dependencies == {
        ("recmodels/ranking", "trending"),  # The fallback list.
        ("recmodels/ranking", "dual_gcn"),  # The blend with preference.
        ("recmodels/ranking", "item_graph"),  # The evidence that similar items need.
        ("recmodels/ranking", "content"),
        ("recmodels/shelves", "repeats"),  # The `again` shelf.
        ("recmodels/shelves", "history"),  # The baseline of the `for_you` shelf.
    }


def test_only_the_layout_module_contains_store_keys():
    key_pattern = rf"[\"']({STORE_AREAS})/|[\"']\w+\.(json|parquet|safetensors|html)[\"']"

    paths = [path for path, source in SOURCES.items() if re.search(key_pattern, source)]

    assert paths == ["schemas/layout.py"]


def test_model_index_matches_the_member_kinds_and_versions_in_the_manifest(full_run):
    index = json.loads((Path(full_run.outcome.location) / "model/index.json").read_text())
    records = full_run.outcome.manifest.models.values()

    indexed = {(entry["kind"], entry["version"]) for entry in index["members"]}

    assert indexed == {(record.kind, record.version) for record in records if not record.skipped}


def test_users_file_contains_histories_and_per_user_parameters(full_run):
    users = pl.read_parquet(Path(full_run.outcome.location) / "model/users.parquet")

    assert users["user_id"].equals(full_run.read_table()["user_id"].unique(maintain_order=True))
    column_prefixes = {name.partition(".")[0] for name in users.columns}
    assert column_prefixes >= {"item", "dual_gcn", "rating_stack"}


def test_weight_files_contain_no_plaintext_user_id_or_class_path(full_run):
    paths = list(Path(full_run.outcome.location).rglob("*.safetensors"))

    assert paths
    for path in paths:
        assert not re.search(rb"u00\d<img|nightrec\.", path.read_bytes()), path


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """Return a site directory with examples/ease installed according to its pyproject.toml."""
    directory = tmp_path_factory.mktemp("site")
    pyproject = tomllib.loads((ROOT / "examples/ease/pyproject.toml").read_text())
    for module in pyproject["tool"]["setuptools"]["py-modules"]:
        shutil.copy(ROOT / f"examples/ease/{module}.py", directory)
    project = pyproject["project"]
    metadata_directory = directory / f"nightrec_ease-{project['version']}.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(
        f"Name: {project['name']}\nVersion: {project['version']}\n"
    )
    lines = []
    for group, entry_points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {value}" for name, value in entry_points.items())]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
    return directory


@contextmanager
def load_plugins(site_directory):
    """Make the plugins in `site_directory` available in this process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site_directory)
        load_member_classes.cache_clear()
        get_plugin_digests.cache_clear()
        try:
            yield
        finally:
            load_member_classes.cache_clear()
            get_plugin_digests.cache_clear()


@pytest.fixture(scope="module")
def plugin_project(server, site_directory, tmp_path_factory):
    """Return a project after one run with the plugin and tuning. The plugin is then uninstalled."""
    models = {"use": ["ease", "stack"], "ease": {"max_items": 150}}
    project = Project.create_shop(tmp_path_factory.mktemp("plugin"), models=models)
    with load_plugins(site_directory):
        project.outcome = project.run(END, trials=1)
    return project


def test_plugin_passes_the_contract_suite(site_directory):
    command = [sys.executable, "-m", "pytest", ROOT / "tests/recmodels/test_members.py"]
    environment = os.environ | {"PYTHONPATH": str(site_directory)}

    result = subprocess.run(
        [*command, "-k", "ease"], capture_output=True, text=True, env=environment
    )

    assert result.returncode == 0, result.stdout  # It is 5 if no test is selected.


@shares_plugin_run
def test_manifest_records_the_plugin_and_its_settings(plugin_project):
    record = plugin_project.outcome.manifest.models["ease"]

    assert record.kind == "ease"
    assert record.version == 1
    assert record.settings["max_items"] == 150


@shares_plugin_run
def test_plugin_ndcg_exceeds_the_trending_baseline(plugin_project):
    models = plugin_project.outcome.manifest.models
    assert models["ease"].metrics["ndcg"] > models["trending"].metrics["ndcg"]


@shares_plugin_run
def test_plugin_has_a_positive_ablation_gain_in_the_stack(plugin_project):
    details = plugin_project.outcome.manifest.models["stack"].details
    assert details["members"]["ease"]["gain"] > 0


@shares_plugin_run
def test_tuning_result_includes_the_plugin_hyperparameter(plugin_project):
    settings = plugin_project.outcome.manifest.inputs.tuning.settings
    stack_settings = ["stack.learning_rate", "stack.leaf_rows", "stack.l2", "stack.feature_share"]
    assert list(settings) == ["item_graph.half_life_days", "ease.l2", *stack_settings]


@shares_plugin_run
def test_loaded_release_with_the_plugin_serves_the_published_list(plugin_project, site_directory):
    with load_plugins(site_directory):
        served = json.loads(plugin_project.invoke("recommend", "u001", "--json").stdout)

    published = plugin_project.read_table().filter(user_id="u001")
    assert [row["item_id"] for row in served] == published["item_id"].to_list()


@shares_plugin_run
def test_loading_a_release_without_its_plugin_raises_config_error(plugin_project):
    with pytest.raises(ConfigError, match="kind `ease`, which is not installed"):
        Recommender.load(plugin_project.directory / "store")


@shares_plugin_run
def test_run_publishes_after_the_live_releases_plugin_is_uninstalled(plugin_project, tmp_path):
    project = plugin_project.copy(tmp_path / "shop")
    project.document["models"] = {"use": ["slim"]}

    assert project.configure().run().status == "published"
