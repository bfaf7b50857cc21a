import os
import re
import subprocess
import sys
from datetime import UTC, date, datetime
from pathlib import Path

import httpx
import polars as pl
import pytest

from harness.projects import Project
from harness.services import create_api_client, is_listening, run_process, wait_until
from harness.serving import ServedProject

pytestmark = [pytest.mark.drill, pytest.mark.xdist_group("serve")]
ROOT = Path(__file__).parents[2]


def test_api_client_retries_on_503(monkeypatch):
    replies = iter([httpx.Response(503), httpx.Response(503), httpx.Response(201, json={"id": 1})])
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda *_: next(replies))
    assert create_api_client("http://127.0.0.1:1").post("/").json() == {"id": 1}


@pytest.fixture(scope="module")
def served_project(prefect_home, tmp_path_factory):
    """Yield a running `ServedProject`, with an HTTP proxy that loopback requests must bypass."""
    shift = datetime.now(UTC).date() - date(2026, 1, 1)
    project = Project.create_shop(
        tmp_path_factory.mktemp("served") / "shop",
        change=lambda events: events.with_columns(pl.col("time") + shift),
        schedule={"nightly": "30 3 29 2 *", "tuning": ""},
        timezone="Asia/Tokyo",
        checks={"enabled": False},  # How much of Tokyo's last day is logged depends on the hour.
    )
    served_project = ServedProject(project)
    prefect_home(served_project.home)
    proxy = "http://127.0.0.1:1"
    with served_project.run_server(HTTP_PROXY=proxy, http_proxy=proxy, NO_PROXY="", no_proxy=""):
        yield served_project
    wait_until(lambda: not is_listening(served_project.port))


@pytest.fixture
def page_urls(served_project):
    """Return the front page and report URLs, publishing a release first if none is live."""
    if not served_project.project.live_release:
        served_project.wait_for_run(served_project.create_run())
    artifact = wait_until(
        lambda: served_project.api.get("/artifacts/nightrec-pages/latest").json().get("data")
    )
    return re.findall(r"\((http\S+)\)", artifact)


def test_schedule_uses_the_configured_timezone(served_project):
    assert served_project.get_deployment()["schedules"][0]["schedule"]["timezone"] == "Asia/Tokyo"


def test_api_rejects_cross_origin_requests(served_project):
    headers = {"Origin": "http://other.example", "Access-Control-Request-Method": "POST"}
    response = create_api_client(f"{served_project.url}/api").options(
        "/deployments/", headers=headers
    )
    assert response.status_code >= 400


def test_api_requires_the_password(served_project):
    response = create_api_client(f"{served_project.url}/api").post("/deployments/count", json={})
    assert response.status_code == 401


def test_password_file_has_mode_0600(served_project):
    assert (served_project.home / "nightrec/password").stat().st_mode & 0o777 == 0o600


def test_run_submitted_from_the_ui_with_default_parameters_publishes(served_project, browser):
    def fetch_route_with_retry(route):
        def try_fetch_route():
            response = route.fetch()
            return None if response.status == 503 else response

        route.fulfill(response=wait_until(try_fetch_route))

    page = browser.new_page()
    page.route("**/api/**", fetch_route_with_retry)
    page.goto(served_project.url)
    page.locator("input[type=password]").fill(served_project.password)
    page.keyboard.press("Enter")
    page.get_by_text("Deployments").first.wait_for()
    page.goto(
        f"{served_project.url}/deployments/deployment/{served_project.get_deployment()['id']}/run"
    )
    page.get_by_text("Blank is the day this run is scheduled for").wait_for()
    with page.expect_response("**/create_flow_run"):
        page.get_by_role("button", name="Submit").click()
    assert wait_until(lambda: served_project.project.live_release)
    page.goto(f"{served_project.url}/runs")
    page.get_by_text("Published").first.wait_for()
    page.unroute_all(behavior="ignoreErrors")
    page.close()


def test_artifact_links_to_the_front_page_and_the_report(served_project, page_urls):
    front_page_url, report_url = page_urls
    client = create_api_client(front_page_url, auth=served_project.credentials)
    assert served_project.project.live_release in client.get(front_page_url).text
    assert "best simple baseline" in client.get(report_url).text


def test_pages_require_the_password(page_urls):
    report_url = page_urls[1]
    client = create_api_client(report_url, auth=("nightrec", "wrong"))
    assert client.get(report_url).status_code == 401


def test_page_server_returns_404_for_the_manifest(served_project, page_urls):
    manifest_url = page_urls[1].replace("report.html", "manifest.json")
    client = create_api_client(manifest_url, auth=served_project.credentials)
    assert client.get(manifest_url).status_code == 404


@pytest.fixture(scope="module")
def late_run(served_project):
    """Return a finished run that was scheduled for a time before the first event."""
    state = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2020-01-01T20:00:00Z"}}
    return served_project.wait_for_run(served_project.create_run(state=state))


def test_late_run_uses_its_scheduled_date_in_the_time_zone_of_the_config(late_run):
    assert late_run["name"] == "nightly shop 2020-01-02"


def test_hint_of_a_deployment_run_references_the_form_field(late_run):
    assert "the field `as_of` set to latest" in late_run["state"]["message"]


def test_backfill_subflows_do_not_wait_for_the_lock_of_their_parent(served_project):
    run = served_project.wait_for_run(
        served_project.create_run("backfill", first="2020-01-02", last="2020-01-02")
    )
    assert run["state_name"] == "Incomplete"


def test_work_pool_deployment_runs_on_a_worker(server, tmp_path):
    project = Project.create_shop(tmp_path)
    api = create_api_client(server)
    environment = os.environ | {"NIGHTREC_CONFIG": str(project.path), "NIGHTREC_POOL": "team"}
    worker = [sys.executable, "-m", "prefect", "worker", "start", "--pool", "team"]
    worker += ["--type", "process", "--install-policy", "never"]
    with run_process(worker, env={"PREFECT_WORKER_QUERY_SECONDS": "1"}, cwd=tmp_path):
        wait_until(lambda: api.get("/work_pools/team").is_success)
        deploy = [
            "--no-prompt",
            "deploy",
            "--prefect-file",
            ROOT / "deployments/prefect.yaml",
            "--all",
        ]
        subprocess.run(
            [sys.executable, "-m", "prefect", *deploy],
            env=environment,
            cwd=tmp_path,
            check=True,
            capture_output=True,
        )
        deployment = api.get("/deployments/name/nightrec-nightly/nightly").json()
        api.post(
            f"/deployments/{deployment['id']}/create_flow_run",
            json={"parameters": {"as_of": "latest"}},
        ).raise_for_status()
        assert wait_until(lambda: project.live_release).startswith("2026-01-01")
