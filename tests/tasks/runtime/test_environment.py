"""Tests that the environment variables for Prefect and S3 are set only temporarily."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nightrec.tasks.runtime import environment

REPOSITORY = Path(__file__).parents[3]
MANAGED_PREFIXES = ("DO_NOT_TRACK", "PREFECT_", "NO_PROXY", "no_proxy", "GOMP_", "THP_")
# Libraries such as scikit-learn set variables on import too, so only nightrec's writes count.
IMPORT_SCRIPT = """
import json, os, sys

before = dict(os.environ)
written_names = set()

def record_write(event, arguments):
    if event in ("os.putenv", "os.unsetenv"):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("os", "collections.abc", "_collections_abc"):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("nightrec"):
            written_names.add(os.fsdecode(arguments[0]))

sys.addaudithook(record_write)
from harness.import_modules import import_modules
import_modules()
print(json.dumps(sorted(n for n in written_names if os.environ.get(n) != before.get(n))))
"""


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(MANAGED_PREFIXES)
    }
    monkeypatch.setattr(os, "environ", variables)


def test_importing_every_module_leaves_the_environment_unchanged(tmp_path):
    variables = os.environ | {"HOME": str(tmp_path), "CI": "1"}
    output = subprocess.check_output(
        [sys.executable, "-c", IMPORT_SCRIPT], env=variables, cwd=REPOSITORY
    )
    assert json.loads(output) == []


def test_use_environment_disables_analytics():
    with environment.use_environment():
        assert os.environ["DO_NOT_TRACK"] == "1"
        assert os.environ["PREFECT_SERVER_ANALYTICS_ENABLED"] == "false"


@pytest.mark.parametrize(
    ("no_proxy", "expected"),
    [("", "127.0.0.1,localhost"), ("intranet", "intranet,127.0.0.1,localhost"), ("*", "*")],
)
def test_use_environment_adds_loopback_hosts_to_no_proxy(no_proxy, expected):
    os.environ["no_proxy"] = no_proxy
    with environment.use_environment():
        assert os.environ["no_proxy"] == expected


def test_variables_are_restored_when_the_outermost_context_exits():
    os.environ["no_proxy"] = "intranet"
    before = dict(os.environ)
    with environment.use_environment():
        with environment.use_environment():
            pass
        assert "DO_NOT_TRACK" in os.environ
    assert os.environ == before


def test_prefect_home_is_temporary_if_the_home_directory_is_missing(tmp_path):
    os.environ["HOME"] = str(tmp_path / "missing")
    environment.configure_process()
    assert os.access(os.environ["PREFECT_HOME"], os.W_OK)
