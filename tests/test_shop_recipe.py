"""Tests that the files and the config in docs/shop.md work as the page says."""

import re
import tomllib
from pathlib import Path

import pytest

from harness.projects import Project
from nightrec.tasks.config_inference.proposal import propose_config

PAGE = (Path(__file__).parents[1] / "docs/shop.md").read_text()


def find_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def project(tmp_path):
    events, products = find_code_blocks("csv")
    (config,) = find_code_blocks("toml")
    project = Project(tmp_path)
    project.path.write_text(config)
    (tmp_path / "export").mkdir()
    (tmp_path / "export/events-2026-03-04.csv").write_text(events)
    (tmp_path / "export/products.csv").write_text(products)
    return project


def test_recipe_config_ingests_every_row_of_the_export(project):
    accounting = project.ingest()
    assert accounting.kept == accounting.read == 9
    assert project.read_events()["value"].sum() == 274


def test_recipe_reads_exactly_the_configured_shelves(project):
    assert set(re.findall(r"\bshelf_(\w+)", PAGE)) == project.config.shelves.keys()


def test_init_proposes_the_recipe_config(project):
    expected = tomllib.loads(project.path.read_text())
    del expected["shelves"]["left_in_cart"]["max_age_days"]
    proposal = propose_config(str(project.directory / "export/events-*.csv"), project.directory)
    assert proposal.logs == expected["logs"]
    assert proposal.event_rules == expected["events"]
    assert proposal.shelves == expected["shelves"]
