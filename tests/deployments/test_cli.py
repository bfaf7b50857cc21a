import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness.projects import END, HOSTILE, Project, invoke_cli

ROOT = Path(__file__).parents[2]
USER = f"u001{HOSTILE}"


def list_published_items(project):
    return project.read_table().filter(user_id=USER)["item_id"].to_list()


def test_recommend_in_a_new_process_returns_the_published_list(full_run):
    rows = json.loads(full_run.run_cli("recommend", USER, "--json").stdout)
    assert [row["item_id"] for row in rows] == list_published_items(full_run)


@pytest.mark.parametrize(
    "arguments",
    [("recommend", "--history", "i005"), ("similar", "i005"), ("explain", USER, "i005")],
)
def test_markup_and_control_codes_are_printed_as_text(full_run, arguments):
    output = full_run.invoke(*arguments).stdout
    assert "[bold]" in output
    assert "\x1b" not in output


def test_recommend_accepts_ids_with_a_leading_minus(full_run):
    rows = json.loads(full_run.invoke("recommend", "-5", "-k", 3, "--deny", "-x", "--json").stdout)
    assert [row["user_id"] for row in rows] == ["-5"] * 3


def test_releases_command_lists_the_verdict_of_each_release(full_run):
    rows = json.loads(full_run.invoke("releases", "--json").stdout)
    assert [row["verdict"] for row in rows] == ["passed", "passed"]


def test_releases_command_marks_the_live_release(full_run):
    rows = json.loads(full_run.invoke("releases", "--json").stdout)
    assert [row["live"] for row in rows] == [None, "live"]


@pytest.mark.parametrize(("max_age_days", "exit_code"), [(1e-9, 1), (1e6, 0)])
def test_status_exit_code_depends_on_max_age(full_run, tmp_path, max_age_days, exit_code):
    store = str(full_run.directory / "store")
    reader = Project(tmp_path, store=store, schedule={"max_age_days": max_age_days})
    assert reader.invoke("status").returncode == exit_code


def test_pull_copies_a_release_only_into_a_new_directory(full_run, tmp_path):
    assert full_run.invoke("pull", tmp_path / "copy").returncode == 0
    assert (tmp_path / "copy/manifest.json").is_file()
    assert full_run.invoke("pull", tmp_path / "copy").returncode == 2


@pytest.mark.parametrize(
    ("command", "sections", "log", "exit_code", "expected_text"),
    [
        ("run", {"stor": "x"}, "", 2, "Did you mean `store`"),
        ("run", {}, "customer,item,time\nu,a,2026-01-01\n", 2, "no column `user`"),
        ("run", {}, "user,item,time\n", 3, "empty"),
        ("run", {}, "user,item,time\nu,a,2020-01-01\n", 3, "--as-of latest"),
        ("ingest", {}, "user,item,time\nu,a,2026-01-01\nu,b,soon\n", 3, "row 3"),
    ],
)
def test_invalid_input_produces_the_documented_error_report(
    server, tmp_path, command, sections, log, exit_code, expected_text
):
    project = Project(tmp_path, **sections)
    project.write("a.csv", log)
    result = project.invoke(command)
    (message,) = (line for line in result.stderr.splitlines() if " s  " not in line)
    assert result.returncode == exit_code
    assert expected_text in message
    assert not (tmp_path / "store/releases").exists()


def test_run_command_reports_refused_status_when_the_gate_fails(server, tmp_path):
    project = Project.create_shop(tmp_path)
    project.run("2025-12-31")
    result = project.invoke("run", "--as-of", END, "--models", "trending", "--json")
    assert result.returncode == 4
    assert json.loads(result.stdout)["status"] == "refused"


def test_cli_imports_third_party_compute_libraries_lazily():
    code = (
        "import sys, nightrec.deployments.cli; print({'prefect', 'torch', 'polars', 'numba', "
        "'boto3'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_ingest_does_not_import_prefect_torch_or_numba(tmp_path):
    project = Project(tmp_path)
    project.write("a.csv", "user,item,time\nu,a,2026-01-01\n")
    code = (
        "import atexit, sys; from nightrec.deployments.cli import main; "
        "atexit.register(lambda: print({'prefect', 'torch', 'numba'} & set(sys.modules))); main()"
    )
    command = [sys.executable, "-c", code, "ingest", project.path]
    assert subprocess.check_output(command, text=True).splitlines()[-1] == "set()"


def test_init_rejects_an_existing_output_file(tmp_path, monkeypatch):
    project = Project.create_shop(tmp_path)
    config_text = project.path.read_text()
    monkeypatch.chdir(tmp_path)
    assert invoke_cli("init", "logs/all.csv").returncode == 2
    assert project.path.read_text() == config_text


def test_run_publishes_with_the_generated_config_on_a_temporary_server(
    prefect_home, tmp_path, monkeypatch
):
    project = Project.create_shop(tmp_path)
    project.path.unlink()
    monkeypatch.chdir(tmp_path)
    assert invoke_cli("init", "logs/all.csv").returncode == 0
    environment = os.environ | {"PREFECT_HOME": str(prefect_home(tmp_path / "home"))}
    del environment["PREFECT_API_URL"]
    result = project.run_cli("run", "--as-of", "latest", "--models", "slim", env=environment)
    assert result.returncode == 0, result.stderr
    assert f"Published {END}" in result.stdout


def test_wheel_contains_every_source_file(tmp_path):
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    packages = ("deployments", "flows", "recmodels", "schemas", "tasks")
    for name in (*packages, "pyproject.toml", "README.md"):
        (source_directory / name).symlink_to(ROOT / name)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run([*build, "-o", tmp_path, source_directory], check=True, capture_output=True)
    wheel_names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    expected_names = {
        f"nightrec/{path.relative_to(ROOT)}"
        for package in packages
        for path in (ROOT / package).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert expected_names <= wheel_names
