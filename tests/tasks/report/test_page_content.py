"""Tests of the report and front page content over a sequence of failed and successful runs."""

import re
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

from harness.projects import HOSTILE, Project
from nightrec.recmodels import Recommender
from nightrec.schemas.errors import ConfigError, RefusedError

pytestmark = pytest.mark.xdist_group("page_content")


def extract_text(html):
    body = html.partition("</style>")[2]
    return " ".join(re.sub(r"<[^>]+>", " ", body).split())


def read_report(outcome):
    return Path(outcome.location, "report.html").read_text()


@pytest.fixture(scope="module")
def scenario(server, tmp_path_factory):
    """Return the outcomes and front page snapshots of a sequence of runs.

    The steps are a publication, a gate refusal, a forced promotion, a rollback and three more runs.
    """
    project = Project.create_shop(tmp_path_factory.mktemp("pages"))
    front_page = project.directory / "store/index.html"
    scenario = SimpleNamespace(project=project, front_pages={})
    project.write("bad.csv", "user,item,time,rating\nu001,,2025-12-01,\n")
    project.ingest()
    scenario.first = project.run("2025-12-22")

    with pytest.raises(RefusedError) as error:
        project.run("2025-12-24", models="trending")
    scenario.refused = error.value.result
    scenario.front_pages["refused"] = front_page.read_text()

    project.run("2025-12-24", models="trending", promote="force")
    scenario.front_pages["forced"] = front_page.read_text()

    assert project.invoke("rollback", "--note", HOSTILE).returncode == 0
    scenario.front_pages["pinned"] = front_page.read_text()

    scenario.held = project.run("2025-12-26")
    with pytest.raises(ConfigError):
        project.run("soon")
    scenario.last = project.run()
    scenario.front_pages["last"] = front_page.read_text()
    return scenario


def test_manifest_concentration_matches_the_published_rows(scenario):
    rows = pl.read_parquet(Path(scenario.last.location, "recommendations.parquet"))
    expected = rows["item_id"].value_counts()["count"].top_k(10).sum() / rows.height
    top_items = scenario.last.manifest.concentration["lists"].top_items
    assert top_items.slot_fraction == pytest.approx(expected, abs=1e-4)


def test_report_shows_the_concentration_of_the_fallback(scenario):
    group = scenario.last.manifest.concentration["fallback"].top_category
    expected = f"{group.slot_fraction:.0%} {group.event_fraction:.0%}"
    assert expected in extract_text(read_report(scenario.last))


def test_report_shows_the_count_of_discontinued_items(scenario):
    count = scenario.last.manifest.heuristics.discontinued_items
    assert f"Discontinued items {count} items" in extract_text(read_report(scenario.last))


def test_first_release_counts_rows_ingested_before_the_run(scenario):
    accounting = scenario.first.manifest.accounting
    quarantined_count = 1

    event_count = scenario.project.read_events().height
    assert accounting.read == event_count + quarantined_count + accounting.duplicate


def test_subsequent_release_counts_only_newly_ingested_rows(scenario):
    assert scenario.refused.manifest.accounting.read == 0


def test_report_shows_the_quarantined_row_count(scenario):
    report = extract_text(read_report(scenario.first))

    assert re.search(r"no item 1 .*bad\.csv 1 0 0 1 1", report)


def test_report_shows_the_skipped_row_count(scenario):
    report = extract_text(read_report(scenario.first))

    assert "skipped 2 Lines that are not data" in report


def test_report_shows_the_reason_for_a_skipped_check(scenario):
    assert "churn skipped No earlier live release" in extract_text(read_report(scenario.first))


def test_report_contains_no_user_id_by_default(scenario):
    assert not re.search(r"\bu\d{3}\b", extract_text(read_report(scenario.first)))


def test_visitor_example_matches_the_recommender(scenario):
    entries = re.findall(r"<code>(i\d+)</code><small>([^<(]*)", read_report(scenario.first))
    history = [item for item, _ in reversed(entries[:3])]
    example_rows = [(item, reason.strip()) for item, reason in entries[3:8]]

    served = Recommender.load(scenario.first.location).recommend(history=history)

    assert example_rows == served.select("item_id", "reason").head(5).rows()


def test_gate_refusal_message_contains_the_live_release_id(scenario):
    assert f"{scenario.first.manifest.id} stays live" in scenario.refused.message


def test_report_of_refused_release_contains_the_failed_check(scenario):
    report = extract_text(read_report(scenario.refused))

    assert "“against the live settings” failed" in report


def test_report_of_refused_release_contains_the_live_release_id(scenario):
    report = extract_text(read_report(scenario.refused))

    assert f"{scenario.first.manifest.id} was live at the time" in report


@pytest.mark.parametrize(
    ("step", "expected_text"),
    [
        ("refused", "The last run ended as Refused"),
        ("forced", "Someone forced it live"),
        ("pinned", "The lists of 2025-12-22 are live, and pinned"),
    ],
)
def test_front_page_shows_the_state_after_each_pointer_change_or_refusal(
    scenario, step, expected_text
):
    assert expected_text in extract_text(scenario.front_pages[step])


def test_front_page_escapes_the_rollback_note(scenario):
    assert "&lt;img" in scenario.front_pages["pinned"]
    assert "<img" not in scenario.front_pages["pinned"]


def test_front_page_marks_a_held_release_as_never_live(scenario):
    assert f"{scenario.held.manifest.id} never live" in extract_text(scenario.front_pages["last"])


def test_track_record_covers_only_the_pinned_release(scenario):
    (entry,) = scenario.last.manifest.track_record

    assert entry.release == scenario.first.manifest.id
    assert entry.days == 10
    assert not entry.finished


def test_front_page_shows_the_track_record(scenario):
    (entry,) = scenario.last.manifest.track_record

    expected_row = f"10, unfinished {entry.users} {entry.ndcg:.3f}"
    assert expected_row in extract_text(scenario.front_pages["last"])


def test_front_page_lists_the_runs_newest_first(scenario):
    states = re.findall(r"nightly \S+ (\w+) 20", extract_text(scenario.front_pages["last"]))

    assert states == ["Held", "BadConfig", "Held", "Published", "Refused", "Published"]
