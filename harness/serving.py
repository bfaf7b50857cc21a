"""`nightrec serve` in a subprocess, with a dedicated Prefect server."""

import contextlib
import sys
from pathlib import Path

from harness.services import create_api_client, find_free_port, run_process, wait_until

_DEPLOYMENT_COUNT = 5
_FINAL_STATE_TYPES = ("COMPLETED", "FAILED", "CRASHED", "CANCELLED")


class ServedProject:
    """Starts `nightrec serve` for a project, and calls its Prefect API."""

    def __init__(self, project):
        self.project = project
        self.port = find_free_port()
        self.home = project.directory / "home"
        self.url = f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def run_server(self, **environment):
        """Start `serve` as a process group leader, and yield the process once deployments exist."""
        command = [Path(sys.executable).with_name("nightrec"), "serve", self.project.path]
        settings = {
            "PREFECT_HOME": str(self.home),
            "PREFECT_RUNNER_POLL_FREQUENCY": "1",
            "PREFECT_API_URL": "",
            **environment,
        }
        with run_process(
            [*command, "--port", self.port], self.port, settings, start_new_session=True
        ) as process:
            wait_until(
                lambda: self.api.post("/deployments/count", json={}).json() == _DEPLOYMENT_COUNT
            )
            yield process

    @property
    def password(self):
        return (self.home / "nightrec/password").read_text().strip()

    @property
    def credentials(self):
        return tuple(self.password.split(":"))

    @property
    def api(self):
        return create_api_client(f"{self.url}/api", auth=self.credentials)

    def get_deployment(self, flow="nightly"):
        path = f"/deployments/name/nightrec-{flow}/{self.project.directory.name}-{flow}"
        return self.api.get(path).json()

    def create_run(self, flow="nightly", state=None, **parameters):
        """Create a run of the deployment of `flow` with `parameters`, and return its id."""
        body = {"parameters": parameters}
        if state:
            body["state"] = state
        path = f"/deployments/{self.get_deployment(flow)['id']}/create_flow_run"
        return self.api.post(path, json=body).raise_for_status().json()["id"]

    def get_run(self, run_id):
        return self.api.get(f"/flow_runs/{run_id}").json()

    def wait_for_run(self, run_id, *state_types):
        """Return the flow run `run_id` once its state is final or is in `state_types`."""

        def get_matching_run():
            run = self.get_run(run_id)
            return run if run["state_type"] in (*state_types, *_FINAL_STATE_TYPES) else None

        return wait_until(get_matching_run)
