"""Real servers on loopback, for the benchmarks and the tests."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import psutil

KEYS = {"AWS_ACCESS_KEY_ID": "nightrec-test", "AWS_SECRET_ACCESS_KEY": "not-a-real-secret"}
_DASK_COMMAND = [sys.executable, "-m", "dask"]
_DASK_LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
_SETPRIV_COMMAND = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    "--securebits=+no_setuid_fixup",
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]
# A prefix that runs a command as the user `nobody`, who can still read an install in root's home.
UNPRIVILEGED = _SETPRIV_COMMAND if os.geteuid() == 0 else []


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120):
    """Return the first truthy result of `condition`, or raise TimeoutError after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.1)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def run_process(command, port=None, env=None, **options):
    """Start `command`, wait until `port` is listening, and terminate the process on exit."""
    no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        list(map(str, command)), env=os.environ | (env or {}), **no_output | options
    )
    try:
        if port:
            wait_until(lambda: process.poll() is not None or is_listening(port))
        assert process.poll() is None, f"{command} did not start"
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextlib.contextmanager
def run_s3_server(directory, **minio_settings):
    """Run MinIO if on PATH, otherwise moto, and yield an S3 client's environment variables."""
    import boto3

    port = find_free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    if shutil.which("minio"):
        command = ["minio", "server", directory, "--address", f"127.0.0.1:{port}"]
    options = {
        "MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"],
        **dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off"),
        **minio_settings,
    }
    endpoint = f"http://127.0.0.1:{port}"
    with run_process(command, port, options):
        credentials = {name.lower(): value for name, value in KEYS.items()}
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, **credentials)
        client.create_bucket(Bucket="test")
        yield {
            **KEYS,
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


def assume_s3_role(statements):
    """Return the environment variables of temporary MinIO credentials with a session policy."""
    import boto3

    policy = {"Version": "2012-10-17", "Statement": statements}
    credentials = (
        boto3.session.Session()
        .client("sts")
        .assume_role(
            RoleArn="arn:minio:iam:::role/test", RoleSessionName="test", Policy=json.dumps(policy)
        )["Credentials"]
    )
    return {
        "AWS_ACCESS_KEY_ID": credentials["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": credentials["SecretAccessKey"],
        "AWS_SESSION_TOKEN": credentials["SessionToken"],
    }


class FaultProxy(ThreadingHTTPServer):
    """An HTTP proxy on loopback that records requests and injects faults.

    Attributes:
        requests: The method and path of each request.
        get_fault: Maps a request to None to forward it, to an HTTP status with an S3 error code,
            or to TRUNCATE to close the connection in the middle of the response body.
    """

    TRUNCATE = "truncate"

    def __init__(self, upstream_url):
        super().__init__(("127.0.0.1", 0), _FaultProxyHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream_address = urlsplit(upstream_url).netloc
        self.requests = []
        self.get_fault = lambda request: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()


class _FaultProxyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # For "Expect: 100-continue".

    def handle_request(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.get_fault(self)
        if isinstance(fault, tuple):
            status, error_code = fault
            body = f"<Error><Code>{error_code}</Code></Error>".encode()
            headers = [("Content-Length", len(body))]
        else:
            status, headers, body = self.forward_request(request_body)
        if fault == FaultProxy.TRUNCATE:
            body = body[: len(body) // 2]
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def forward_request(self, request_body):
        """Forward the request with its Host header, which the signature covers."""
        with contextlib.closing(HTTPConnection(self.server.upstream_address)) as connection:
            connection.request(self.command, self.path, request_body, dict(self.headers))
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request


def run_prefect_server(home, port, **environment):
    """Return a context manager that runs a Prefect server with its database in `home`."""
    command = [sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1"]
    settings = {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "DO_NOT_TRACK": "1",
    }
    return run_process([*command, "--port", port], port, settings | environment)


def run_dask_worker(address, directory):
    directory.mkdir()
    command = [*_DASK_COMMAND, "worker", address, "--nthreads", 1, "--no-nanny", *_DASK_LOOPBACK]
    return run_process(command, cwd=directory)


@contextlib.contextmanager
def run_dask_cluster(directory, workers=2):
    """Yield a scheduler's address and its worker processes, each with its own directory."""
    port = find_free_port()
    address = f"tcp://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        command = [*_DASK_COMMAND, "scheduler", "--port", port, *_DASK_LOOPBACK]
        stack.enter_context(run_process(command, port, cwd=directory))
        processes = [
            stack.enter_context(run_dask_worker(address, directory / f"worker{index}"))
            for index in range(workers)
        ]
        from distributed import Client

        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=120)
        yield address, processes


@contextlib.contextmanager
def use_prefect_server(directory):
    """Connect this process tree to a new Prefect server. Must precede the import of Prefect."""
    port = find_free_port()
    os.environ.update(
        PREFECT_API_URL=f"http://127.0.0.1:{port}/api",
        PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL",
        DO_NOT_TRACK="1",
    )
    with run_prefect_server(directory / "prefect", port):
        yield
        flush_prefect_queues()


def flush_prefect_queues():
    """Flush the queued events and logs, before the server stops."""
    if "prefect" in sys.modules:
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        for worker in (EventsWorker, APILogWorker):
            worker.drain_all()


class RetryingTransport(httpx.HTTPTransport):
    """Retries on 503, which Prefect's server returns while its SQLite database is locked."""

    def handle_request(self, request):
        def try_request():
            with contextlib.suppress(httpx.NetworkError):  # The server may be restarting.
                response = super(RetryingTransport, self).handle_request(request)
                response.read()
                return response.status_code != 503 and response

        return wait_until(try_request)


def create_api_client(url, **options):
    return httpx.Client(
        base_url=url, transport=RetryingTransport(), timeout=60, trust_env=False, **options
    )


def list_descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def have_exited(processes):
    def has_exited(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_exited, processes))
