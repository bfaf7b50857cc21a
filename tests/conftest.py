import fcntl
import gc
import json
import os
import shutil
import tempfile
import threading
import uuid
from functools import cache, partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from harness import databases, services
from nightrec.recmodels.algorithms.torch_environment import configure_torch_environment

# Prefect reads its settings when it is imported, so they are set before any test module loads.
PORT = services.find_free_port()
HOME = tempfile.mkdtemp(prefix="nightrec-tests-")
for name in [name for name in os.environ if name.startswith(("AWS_", "PREFECT_"))]:
    del os.environ[name]
os.environ.update(
    services.KEYS,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_HOME=HOME,
    PREFECT_API_URL=f"http://127.0.0.1:{PORT}/api",
    POLARS_MAX_THREADS="1",  # The workers already saturate the cores.
)
# Match the process configuration of the command line.
gc.set_threshold(100_000)
configure_torch_environment()
TASK_STATES = "prefect.task_engine.emit_task_run_state_change_event"
# The tests in these directories call few or no numba kernels.
KERNEL_FREE_DIRECTORIES = {
    *("config_inference", "event_store", "export", "ingest", "maintenance"),
    *("parsing", "readers", "schemas", "store"),
}
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def get_scheduling_rank(item):
    """Return the sort key of the test `item`. xdist starts tests with a lower rank first.

    One worker compiles the kernels in `full_run` while the others run tests that need none, and
    later load them from numba's cache. xdist groups precede single tests, so that the workers
    finish at about the same time.
    """
    if "full_run" in item.fixturenames:
        return 0
    if item.path.parent.name in KERNEL_FREE_DIRECTORIES:
        return 1
    return 2 if item.get_closest_marker("xdist_group") else 3


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sort `items` for xdist, and put the tests that use `full_run` in one xdist group."""
    items.sort(key=get_scheduling_rank)
    for item in items:
        if "full_run" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("full_run"))


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, which would scan them for seconds."""
    gc.freeze()


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def prefect_home(pytestconfig):
    """Return a function that copies an empty Prefect database to a directory.

    The template database takes 10 s to create, so it is kept in pytest's cache, for all xdist
    workers and for later sessions with the same version of Prefect.
    """
    cache_directory = pytestconfig.cache.mkdir(f"prefect-{metadata.version('prefect')}")
    template = cache_directory / "template"
    with (cache_directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not template.exists():
            # An interrupted session must not leave a partial template.
            staging_directory = Path(tempfile.mkdtemp(dir=cache_directory))
            with services.run_prefect_server(staging_directory / "home", services.find_free_port()):
                pass
            (staging_directory / "home").rename(template)
            staging_directory.rmdir()
    return partial(shutil.copytree, template, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def server(prefect_home):
    """Run a Prefect server and yield its API URL. Task state events are disabled for speed."""
    unused = (f"PREFECT_SERVER_SERVICES_{name}_ENABLED" for name in ("TRIGGERS", "EVENT_PERSISTER"))
    with (
        services.run_prefect_server(prefect_home(HOME), PORT, **dict.fromkeys(unused, "false")),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(TASK_STATES, lambda **_: None)
        yield os.environ["PREFECT_API_URL"]
        services.flush_prefect_queues()


@pytest.fixture
def task_states(server, monkeypatch):
    """Enable Prefect's task state events, for tests that read task runs from `server`."""
    from prefect.utilities.engine import emit_task_run_state_change_event

    monkeypatch.setattr(TASK_STATES, emit_task_run_state_change_event)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Run an S3 server, and yield the environment variables that select it."""
    from botocore.loaders import create_loader

    with (
        services.run_s3_server(tmp_path_factory.mktemp("s3")) as environment,
        pytest.MonkeyPatch.context() as patch,
    ):
        # Each boto3 session otherwise parses botocore's service models again, which takes 0.15 s.
        patch.setattr("botocore.session.create_loader", cache(create_loader))
        for name, value in environment.items():
            patch.setenv(name, value)
        yield environment


@pytest.fixture
def bucket(s3):
    return f"s3://test/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", "s3"])
def location(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "store")
    return request.getfixturevalue("bucket")


@pytest.fixture(scope="session")
def postgres_server():
    if not shutil.which("initdb"):
        pytest.skip("put PostgreSQL's initdb and postgres on PATH")
    with databases.run_postgres_server("fsync=off") as url:
        yield url


@pytest.fixture
def postgres(postgres_server, monkeypatch):
    """Create a PostgreSQL database, set `SHOP_DB` to its URL, and return a client."""
    name = f"shop_{uuid.uuid4().hex}"
    databases.Database(f"{postgres_server}/postgres").execute(f"CREATE DATABASE {name}")
    url = f"{postgres_server}/{name}"
    monkeypatch.setenv("SHOP_DB", url)
    return databases.Database(url)


@pytest.fixture
def redis(monkeypatch):
    """Start a Redis server, set `SITE_REDIS` to its URL, and yield a client."""
    from redis import Redis

    if not shutil.which("redis-server"):
        pytest.skip("put redis-server on PATH")
    with databases.run_redis_server() as url, Redis.from_url(url, decode_responses=True) as client:
        monkeypatch.setenv("SITE_REDIS", url)
        yield client


@pytest.fixture(scope="session")
def public_data():
    directory = Path(os.environ.get("NIGHTREC_DATA", "examples/data")).absolute()
    if not (directory / "online-retail").is_dir():
        pytest.skip("set NIGHTREC_DATA to the directory of the public data sets")
    return directory


@pytest.fixture(scope="session")
def full_run(server, tmp_path_factory):
    """Return a project after a run of all members, on data with markup and control characters."""
    from harness.projects import HOSTILE, Project

    project = Project.create_shop(
        tmp_path_factory.mktemp("full"),
        hostile=True,
        models="all",
        lists={"max_per_category": 6},
        report={"sample_users": 4},
    )
    project.run("2025-12-28", models="slim")
    project.outcome = project.run(trials=2)
    assert HOSTILE in (project.directory / "items.csv").read_text()
    return project


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("put chromium on PATH for the browser tests")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        )


class ReceivedAlerts(list):
    """Alert messages received from the Prefect block `custom-webhook/on-call`."""

    status = 200


@pytest.fixture
def alerts(server):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    received = ReceivedAlerts()

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append(json.loads(body)["text"])
            self.send_response(received.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as hook:
        threading.Thread(target=hook.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{hook.server_port}/hunter2"
        body = {"text": "{{subject}} {{body}}"}
        block = CustomWebhookNotificationBlock(name="n", url=url, json_data=body)
        block.save("on-call", overwrite=True)
        yield received
        hook.shutdown()
