"""Propagation of a pointer change to the exports, the front page and Prefect's events."""

import contextlib
from pathlib import Path

lazy from prefect.settings import PREFECT_API_URL, temporary_settings

from nightrec.schemas import Config, ConfigError
from nightrec.tasks.export.exports import ExportResult, describe_failures, export_live
from nightrec.tasks.report import front_page
from nightrec.tasks.runtime.environment import may_have_prefect_server
from nightrec.tasks.store import Store
lazy from nightrec.flows.alerts import Alerts
lazy from nightrec.flows.connection import ServerUnavailableError, connect_to_server
lazy from nightrec.tasks.export.announcements import emit_release_events
lazy from nightrec.tasks.runtime import server


def propagate_pointer_change(
    config_path: Path, config: Config, store: Store, force_export: bool = False
) -> list[ExportResult]:
    """Export the live release, update the front page, and notify a reachable Prefect server.

    Without a server, the next flow run emits the release event.

    Args:
        config_path: The config file, which identifies the project in an alert.
        config: The parsed config.
        store: The project's store.
        force_export: Export even to targets that are recorded as up to date.

    Returns:
        One result per export. A failed export sets its result's `error`, and does not raise.
    """
    results = export_live(config, store, force_export)
    front_page.update_front_page(config, store)
    with contextlib.ExitStack() as stack:
        if may_have_prefect_server() and _try_connect_to_server(stack):
            emit_release_events(store)
            if message := describe_failures(results):
                Alerts(str(config_path)).send("ExportFailed", message)
    return results


def _try_connect_to_server(stack: contextlib.ExitStack) -> bool:
    """Connect to the configured or the `serve` Prefect server, and return True on success."""
    try:
        url = PREFECT_API_URL.value() or server.get_address_path().read_text()
        stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        stack.enter_context(connect_to_server())
    except OSError, ConfigError, ServerUnavailableError:
        return False
    return True
