"""Tests of exit codes when the Prefect server is unreachable or returns an HTTP error."""

import pytest
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_MAX_RETRIES, temporary_settings

from harness.projects import Project
from harness.services import FaultProxy, find_free_port
from nightrec.deployments.post_publish import propagate_pointer_change
from nightrec.schemas import NightrecError, layout


def override_prefect_api_url(url):
    return temporary_settings({PREFECT_API_URL: f"{url}/api", PREFECT_CLIENT_MAX_RETRIES: 0})


def get_exit_code(project, server_url):
    with (
        override_prefect_api_url(server_url),
        pytest.raises(NightrecError, match="Prefect server") as raised,
    ):
        project.run()
    return raised.value.exit_code


def test_refused_connection_yields_exit_code_1(tmp_path):
    assert get_exit_code(Project(tmp_path), f"http://127.0.0.1:{find_free_port()}") == 1


@pytest.mark.parametrize(("status", "expected_exit_code"), [(502, 1), (503, 1), (401, 2), (403, 2)])
def test_exit_code_depends_on_the_http_status(tmp_path, status, expected_exit_code):
    with FaultProxy(f"http://127.0.0.1:{find_free_port()}") as proxy:
        proxy.get_fault = lambda request: (status, "")
        assert get_exit_code(Project(tmp_path), proxy.url) == expected_exit_code


def test_pointer_change_propagates_if_the_server_is_unreachable(tmp_path):
    project = Project(tmp_path)
    with override_prefect_api_url(f"http://127.0.0.1:{find_free_port()}"):
        propagate_pointer_change(project.path, project.config, project.store)
    assert project.store.read(layout.FRONT_PAGE)
