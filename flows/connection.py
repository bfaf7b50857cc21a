"""Connection of flows to a Prefect server, and recovery of flow results on server failure."""

import atexit
import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx
from prefect import Flow
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import State
from prefect.context import FlowRunContext
from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    get_current_settings,
    temporary_settings,
)

from nightrec.flows.prefect_workarounds import (
    disable_retries_while_server_is_down,
    discard_unsent_events,
)
from nightrec.schemas import ConfigError, NightrecError
from nightrec.tasks.runtime import server
from nightrec.tasks.runtime.environment import use_environment

_logger = logging.getLogger("nightrec.flows")
_final_states: ContextVar[list[State]] = ContextVar("final_states")


class ServerUnavailableError(NightrecError):
    """The Prefect server did not respond. A later attempt may succeed."""


class NightrecFlow(Flow):
    """A flow that connects to the configured or a temporary Prefect server when called.

    `NightrecFlow` subclasses `Flow` instead of wrapping a flow, because deployments need a `Flow`
    at the same import path that Python users call. Prefect's hooks run too late: the flow run has
    already been created.
    """

    def __call__(self, *args: Any, return_state: bool = False, **kwargs: Any) -> Any:
        """Run the flow, and return its result or, with `return_state`, its final state."""
        final_states: list[State] = []
        try:
            with (
                _final_states.set(final_states),
                connect_to_server(),
                disable_retries_while_server_is_down(),
            ):
                state: Any = super().__call__(*args, return_state=True, **kwargs)
        except httpx.HTTPError, AssertionError:  # Prefect can assert before a retry.
            if not final_states:
                raise
            state = final_states[-1]
            discard_unsent_events()
            _logger.warning(
                "The Prefect server stopped answering, so it does not show how this run ended."
            )
        if return_state:
            return state
        if isinstance(state.data, BaseException):
            raise state.data
        return state.result()


def nightrec_flow(name: str, get_run_name: Callable[[], str]) -> Callable[[Callable], Any]:
    """Return a decorator that declares a `NightrecFlow` named `nightrec-{name}`."""

    def declare_flow(function: Callable) -> NightrecFlow:
        return NightrecFlow(
            function, name=f"nightrec-{name}", flow_run_name=get_run_name, persist_result=False
        )

    return declare_flow


def record_final_state(state: State) -> None:
    """Record the final `state` for the flow's caller, as a fallback if the server is down."""
    _final_states.get([]).append(state)


@contextlib.contextmanager
def connect_to_server() -> Iterator[None]:
    """Connect to the first Prefect server that is defined: configured, inherited or temporary.

    Raises:
        ConfigError: If the server rejects the credentials, or its URL has no valid scheme.
        ServerUnavailableError: If the server does not respond.
    """
    with use_environment(), temporary_settings(_get_connection_settings()):
        with get_client(sync_client=True) as client:
            _require_reachable_server(client)
        yield


def _get_connection_settings() -> dict[Any, str]:
    """Return settings that always set `PREFECT_API_URL`, so that workers start no server."""
    settings = get_current_settings()
    url = settings.api.url
    if not url and (parent := FlowRunContext.get()):
        url = str(parent.client.api_url).rstrip("/")
    if not url:
        return {
            PREFECT_API_URL: _start_temporary_server(),
            PREFECT_API_AUTH_STRING: server.load_password(),
        }
    is_local = urlsplit(url).hostname in (server.LOOPBACK, "localhost")
    if is_local and not settings.api.auth_string and _requires_password(url):
        return {PREFECT_API_URL: url, PREFECT_API_AUTH_STRING: server.load_password()}
    return {PREFECT_API_URL: url}


@cache
def _start_temporary_server() -> str:
    """Start a Prefect server for the lifetime of this process, and return its URL."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(server.run_local_server())


def _requires_password(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/hello", trust_env=False).status_code == httpx.codes.UNAUTHORIZED
    return False


def _require_reachable_server(client: SyncPrefectClient) -> None:
    host = client.api_url.host
    try:
        client.hello()
    except httpx.UnsupportedProtocol:
        raise ConfigError("PREFECT_API_URL must start with http:// or https://.") from None
    except (httpx.TransportError, PrefectHTTPStatusError) as error:
        if isinstance(error, PrefectHTTPStatusError) and error.response.status_code in (401, 403):
            raise ConfigError(
                f"The Prefect server on {host} refuses this login.",
                hint="Set PREFECT_API_AUTH_STRING, or for Prefect Cloud PREFECT_API_KEY.",
            ) from None
        raise ServerUnavailableError(
            f"The Prefect server on {host} does not answer.",
            hint="Start it, or unset PREFECT_API_URL to use a temporary one.",
        ) from None
