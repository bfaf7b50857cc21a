"""The environment variables that nightrec needs for Prefect and S3.

The variables disable Prefect's analytics, exempt loopback from HTTP_PROXY, and give Prefect a home
directory in a container without a home directory. Prefect and the HTTP clients offer no other way
to set these options. A nightrec entry point calls `configure_process`; inside any other program,
`use_environment` applies the variables within a context.
"""

import contextlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_ANALYTICS_OFF = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
# The sources from which Prefect can read an API URL, besides the profiles in its home directory.
_SERVER_VARIABLES = {"PREFECT_API_URL", "PREFECT_PROFILE", "PREFECT_PROFILES_PATH"}
_SETTINGS_FILES = (".env", "prefect.toml", "pyproject.toml")
SERVER_ADDRESS_PATH = Path("nightrec", "address")  # Relative to Prefect's home directory.


class _EnvironmentOverride:
    """A thread-safe, reference-counted override of the environment variables."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._block_count = 0
        self._previous_values: dict[str, str | None] = {}

    def apply_variables(self) -> None:
        with self._lock:
            self._block_count += 1
            for name, value in get_missing_variables().items():
                self._previous_values.setdefault(name, os.environ.get(name))
                os.environ[name] = value

    def restore_variables(self) -> None:
        with self._lock:
            self._block_count -= 1
            if self._block_count:
                return
            for name, value in self._previous_values.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            self._previous_values.clear()


_override = _EnvironmentOverride()


def configure_process() -> None:
    """Set nightrec's environment variables for this process, before Prefect is imported."""
    os.environ.update(get_missing_variables())


@contextlib.contextmanager
def use_environment() -> Iterator[None]:
    """Set nightrec's environment variables in the block, and restore them on exit."""
    _override.apply_variables()
    try:
        yield
    finally:
        _override.restore_variables()


def get_missing_variables() -> dict[str, str]:
    """Return the required variables that `os.environ` lacks, preserving user-set values."""
    variables = {name: value for name, value in _ANALYTICS_OFF.items() if name not in os.environ}
    if "PREFECT_HOME" not in os.environ and not _has_writable_home():
        # Prefect needs a directory for its temporary server's database.
        variables["PREFECT_HOME"] = _create_temporary_home().name
    # A proxy cannot reach a Prefect or S3 server on this machine.
    exempt_hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if exempt_hosts != "*":
        hosts = dict.fromkeys([*filter(None, exempt_hosts.split(",")), *_LOOPBACK_HOSTS])
        for name in ("no_proxy", "NO_PROXY"):
            variables[name] = ",".join(hosts)
    return {name: value for name, value in variables.items() if os.environ.get(name) != value}


def may_have_prefect_server() -> bool:
    """Return False if nothing can specify a Prefect server. Importing Prefect takes a second."""
    if "prefect" in sys.modules or _SERVER_VARIABLES.intersection(map(str.upper, os.environ)):
        return True
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    paths = [*map(Path, _SETTINGS_FILES), home / "profiles.toml", home / SERVER_ADDRESS_PATH]
    return any(path.exists() for path in paths)


def _has_writable_home() -> bool:
    return any(os.access(Path(name).expanduser(), os.W_OK) for name in ("~/.prefect", "~"))


@cache
def _create_temporary_home() -> tempfile.TemporaryDirectory[str]:
    """Create a directory that is deleted when this process exits."""
    return tempfile.TemporaryDirectory(prefix="nightrec-")
