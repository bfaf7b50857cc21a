"""Tests of config file validation, and of the generated reference of config keys."""

import re

import pytest

from harness import settings_page
from harness.projects import Project
from nightrec.recmodels.members.registry import BUILT_IN
from nightrec.recmodels.training.plan import TrainingPlan
from nightrec.schemas.config import Config
from nightrec.schemas.config_file import list_all_keys, load_config
from nightrec.schemas.errors import ConfigError


@pytest.mark.parametrize(
    ("sections", "expected_message"),
    [
        ({"logs": {"usr": "u"}}, "Did you mean `logs.user`"),
        ({"repeats": True}, "Did you mean `lists.repeats`"),
        ({"logs": {"item": None}}, "`logs.item` is missing"),
        ({"timezone": "Mars/Olympus"}, "IANA"),
        ({"logs": {"encoding": "klingon"}}, "cp1252"),
        ({"logs": {"table": "events"}}, "`url_env` needs exactly one of"),
        ({"models": {"slim": {"l1": -1}}}, "models.slim.l1"),
        ({"models": {"slim": {"l_1": 1}}}, "Did you mean `models.slim.l1`"),
        ({"models": {"slimm": {"l1": 1}}}, "Did you mean `slim`"),
        ({"models": {"use": ["als"]}}, "no model `als`"),
        ({"models": {"use": ["slim"]}, "lists": {"preference": 1}}, "dual_gcn"),
        ({"lists": {"max_per_category": 2}}, "items.category"),
        ({"events": {"weights": {"view": 1}}}, "logs.event"),
        ({"store": "gs://bucket"}, "s3://bucket/prefix"),
    ],
)
def test_invalid_config_raises_config_error_with_a_hint(tmp_path, sections, expected_message):
    with pytest.raises(ConfigError, match=re.escape(expected_message)):
        TrainingPlan.from_config(load_config(Project(tmp_path, **sections).path))


@pytest.mark.parametrize(
    "sections", [{"store": "s3://key:hunter2@bucket/x"}, {"secret": "hunter2"}]
)
def test_validation_error_omits_the_invalid_value(tmp_path, sections):
    with pytest.raises(ConfigError) as raised:
        load_config(Project(tmp_path, **sections).path)
    assert "hunter2" not in str(raised.value)


def test_relative_paths_resolve_against_the_config_directory(tmp_path):
    config = load_config(Project(tmp_path).path)
    assert config.store == str(tmp_path / "store")
    assert config.logs.path == str(tmp_path / "logs")


def test_settings_page_matches_the_field_descriptions():
    expected_page = settings_page.render_page()
    assert settings_page.PAGE.read_text() == expected_page, "Run `python -m harness.settings_page`."


def test_settings_page_lists_every_key():
    page = settings_page.PAGE.read_text()
    sections = [Config, *(member_class.Settings for member_class in BUILT_IN)]
    names = {key.rpartition(".")[2] for section in sections for key in list_all_keys(section)}
    missing_names = {name for name in names if not re.search(rf"[`\[.]{name}[`\].]", page)}
    assert missing_names == set()
