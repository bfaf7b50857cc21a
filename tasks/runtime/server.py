"""The Prefect servers that nightrec starts: on loopback, with a password, restarted on exit."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from prefect.settings import get_current_settings

from nightrec.schemas import ConfigError, NightrecError
from nightrec.schemas.hints import Option
from nightrec.tasks.runtime.environment import SERVER_ADDRESS_PATH, get_missing_variables

LOOPBACK = "127.0.0.1"
_START_TIMEOUT_SECONDS = 180
_STOP_TIMEOUT_SECONDS = 10
_PORT_TIMEOUT_SECONDS = 5  # The server of a killed process releases its port after a delay.
_RESTART_POLL_SECONDS = 1
# Prefect starts its own temporary server with these: no UI and no schedules, which saves seconds.
# They are undocumented; without them the server would only start more slowly.
_TEMPORARY_SERVER_VARIABLES = {
    "PREFECT_UI_ENABLED": "0",
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT__SERVER_FINAL": "1",
}


def get_private_directory() -> Path:
    """Return nightrec's directory in Prefect's home, created if absent with owner-only access."""
    directory = get_current_settings().home / "nightrec"
    directory.mkdir(0o700, parents=True, exist_ok=True)
    return directory


def get_password_path() -> Path:
    """Return the path of the file that contains the generated password."""
    return get_private_directory() / "password"


def get_address_path() -> Path:
    """Return the path of the file with the API URL of the server that `nightrec serve` runs."""
    return get_private_directory() / SERVER_ADDRESS_PATH.name


def load_password() -> str:
    """Return `name:password` from Prefect's settings, or else from a file that is created once.

    Raises:
        ConfigError: If the password file is empty.
    """
    settings = get_current_settings()
    if auth_string := settings.server.api.auth_string or settings.api.auth_string:
        return auth_string.get_secret_value()
    path = get_password_path()
    if not path.exists():
        # The temporary file has mode 0600, and the link lets only one of two processes win.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temp_file:
            print(f"nightrec:{secrets.token_urlsafe(24)}", file=temp_file, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(temp_file.name, path)
    path.chmod(0o600)
    password = path.read_text().strip()
    if not password:
        raise ConfigError(f"{path} is empty.", hint="Delete it, and a new password is generated.")
    return password


@contextlib.contextmanager
def run_local_server(port: int | None = None) -> Iterator[str]:
    """Run a Prefect server on `port` while the context is active, and yield the API URL.

    Args:
        port: The port of a full server, with the UI and schedules. None starts a temporary
            server on a free port, for the flows of one process.

    Raises:
        ConfigError: If `port` is in use.
        NightrecError: If the server does not start.
    """
    is_temporary = not port
    port = _wait_for_free_port(port or 0)
    api_url = f"http://{LOOPBACK}:{port}/api"
    command = _build_command(port, is_temporary)
    environment = _build_environment(port, is_temporary)
    process = _start_process(command, environment)
    has_ended = threading.Event()

    def restart_on_exit() -> None:
        nonlocal process
        while not has_ended.wait(_RESTART_POLL_SECONDS):
            if process.poll() is not None:
                process = _start_process(command, environment)

    supervisor = threading.Thread(target=restart_on_exit, daemon=True)
    try:
        _wait_until_healthy(process, api_url)
        supervisor.start()
        yield api_url
    finally:
        has_ended.set()
        if supervisor.is_alive():
            supervisor.join()
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_SECONDS)
        process.kill()


def _build_command(port: int, is_temporary: bool) -> list[str]:
    watchdog = [sys.executable, "-m", "nightrec.tasks.runtime.parent_watchdog", str(os.getpid())]
    if is_temporary:
        program = ["uvicorn", "--factory", "prefect.server.api.server:create_app"]
    else:
        program = ["prefect", "server", "start"]
    return [*watchdog, *program, "--host", LOOPBACK, "--port", str(port)]


def _build_environment(port: int, is_temporary: bool) -> dict[str, str]:
    origin = f"http://{LOOPBACK}:{port}"
    environment = os.environ | get_missing_variables()
    environment |= get_current_settings().to_environment_variables(exclude_unset=True)
    environment |= {
        "PREFECT_SERVER_API_AUTH_STRING": load_password(),
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"{origin},http://localhost:{port}",
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_API_URL": f"{origin}/api",
        "DO_NOT_TRACK": "1",
    }
    if is_temporary:
        environment |= _TEMPORARY_SERVER_VARIABLES
    return environment


def _start_process(command: list[str], environment: dict[str, str]) -> subprocess.Popen:
    # In a new session the server survives Ctrl-C, and can still record how the run ended.
    return subprocess.Popen(
        command,
        env=environment,
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _wait_for_free_port(port: int) -> int:
    """Wait until `port` can be bound and return `port`, or any free port if `port` is 0."""
    deadline = time.monotonic() + _PORT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_server((LOOPBACK, port)) as probe:
            return probe.getsockname()[1]
        time.sleep(0.2)
    raise ConfigError(
        f"Port {port} is in use.",
        hint=t"Choose another with {Option('port')}, or if a Prefect server is there, set "
        t"PREFECT_API_URL=http://{LOOPBACK}:{port}/api.",
    )


def _wait_until_healthy(process: subprocess.Popen, api_url: str) -> None:
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{api_url}/health", trust_env=False).is_success:
                return
        time.sleep(0.1)
    raise NightrecError(
        "The Prefect server did not start.", hint="Run `prefect server start` to see why."
    )
