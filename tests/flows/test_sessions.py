"""The session member in a nightly run: its record, gate check, report and refilter."""

import json
from pathlib import Path

import pytest

from harness.projects import Project
from nightrec.recmodels import Recommender
from tests.recmodels.visits import simulate_visits

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.xdist_group("session_flow")]


@pytest.fixture(scope="module")
def project(server, tmp_path_factory):
    models = {"use": ["session"], "session": {"trees": 0}}
    return Project.create_shop(
        tmp_path_factory.mktemp("sessions"),
        models=models,
        change=lambda events: simulate_visits(),
        items=None,
        logs={"rating": None},
        shelves={},
        evaluation={"max_users": 200},
    )


@pytest.fixture(scope="module")
def outcome(project):
    return project.run()


def test_gate_compares_the_session_lists_with_covisitation(outcome):
    manifest = outcome.manifest

    (check,) = [check for check in manifest.verdict.checks if check.subject == "session lists"]

    assert manifest.sessions.model == "session"
    assert check.numbers["baseline"] == manifest.sessions.metrics["baseline"] > 0


def test_report_states_the_session_results(outcome):
    report = Path(outcome.location, "report.html").read_text()

    assert f"On {outcome.manifest.sessions.cases} test sessions" in report


def test_command_reads_the_history_oldest_first(project, outcome):
    result = project.invoke("recommend", "--history", "i010", "--history", "i080", "--json")

    assert json.loads(result.stdout)[0]["item_id"] == "i081"


def test_refiltered_release_applies_its_rules_to_session_lists(project, outcome, tmp_path):
    refiltered = project.copy(tmp_path).configure(lists={"deny": ["i081"]})
    assert refiltered.invoke("refilter").returncode == 0

    rows = Recommender.load(tmp_path / "store").recommend(history=["i080"])

    assert rows.select("item_id", "source").row(0) == ("i082", "session")
