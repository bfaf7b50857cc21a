"""Workarounds that use Prefect's internals where no public API exists.

Both workarounds only reduce the shutdown time of a flow run after a server failure. If a later
Prefect version changes these internals, the only effect is a slower shutdown.
"""

import contextlib
import socket
import threading
from collections.abc import Iterator
from urllib.parse import urlsplit

from prefect.events.worker import EventsWorker
from prefect.settings import get_current_settings

_PING_INTERVAL_SECONDS = 2.0
_MAX_REFUSED_PINGS = 3


@contextlib.contextmanager
def disable_retries_while_server_is_down() -> Iterator[None]:
    """Set the client's `max_retries` to 0 after `_MAX_REFUSED_PINGS` refused connections.

    Prefect would otherwise retry each request for a minute. `temporary_settings` does not affect a
    request in progress, but the client reads the current settings object again before every
    attempt, so a background thread changes that object. Enter this context manager inside
    `temporary_settings`.
    """
    settings = get_current_settings()
    max_retries = settings.client.max_retries
    has_ended = threading.Event()

    def monitor_server() -> None:
        refused_count = 0
        while not has_ended.wait(_PING_INTERVAL_SECONDS):
            if _refuses_connections(settings.api.url or ""):
                refused_count += 1
            else:
                refused_count = 0
            settings.client.max_retries = max_retries if refused_count < _MAX_REFUSED_PINGS else 0

    threading.Thread(target=monitor_server, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def discard_unsent_events() -> None:
    """Clear Prefect's private event queues, which would delay exit by seconds per event."""
    with contextlib.suppress(AttributeError):
        for worker in EventsWorker._instances.values():  # type: ignore[misc]
            worker._queue.queue.clear()


def _refuses_connections(url: str) -> bool:
    """Return whether a TCP connection to `url` is refused.

    Any other error returns False, because the server may be overloaded or behind a proxy.
    """
    address = urlsplit(url)
    port = address.port or (443 if address.scheme == "https" else 80)
    try:
        socket.create_connection((address.hostname, port), _PING_INTERVAL_SECONDS).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
