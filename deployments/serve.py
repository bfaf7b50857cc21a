"""The implementation of `nightrec serve`: deployments, a local Prefect server and the pages."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import prefect
from prefect.deployments.runner import RunnerDeployment
from prefect.schedules import Cron, Schedule
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_UI_URL,
    temporary_settings,
)
from prefect.types.entrypoint import EntrypointType

from nightrec.deployments import terminal
from nightrec.deployments.pages import serve_pages
from nightrec.deployments.recovery import recover_runs
from nightrec.flows.backfill import backfill
from nightrec.flows.connection import connect_to_server
from nightrec.flows.lifecycle import get_project_name
from nightrec.flows.nightly import nightly
from nightrec.flows.refilter import refilter
from nightrec.flows.rollback import rollback
from nightrec.flows.tune import tune
from nightrec.schemas import Config, ConfigError
from nightrec.tasks.ingest.snapshots import require_rule_columns
from nightrec.tasks.report.artifacts import PAGES_URL_VARIABLE
from nightrec.tasks.runtime import Run, server
from nightrec.tasks.store import open_store


def build_deployments(config_path: Path, config: Config) -> list[RunnerDeployment]:
    """Return the project's deployments: nightly first, then tune, backfill, rollback, refilter.

    Raises:
        ConfigError: If a schedule is not a valid cron expression.
    """
    cron_by_flow: dict[Any, str] = {
        nightly: config.schedule.nightly,
        tune: config.schedule.tuning,
        backfill: "",
        rollback: "",
        refilter: "",
    }
    project = re.sub(r"[^\w.-]", "-", get_project_name(config_path))
    return [
        flow.to_deployment(
            name=f"{project}-{flow.name.removeprefix('nightrec-')}",
            description=f"{flow.description.splitlines()[0]} This one is for {project}.",
            tags=[project],
            schedules=_parse_schedules(cron, config.timezone),
            parameters={"config": str(config_path)},
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        for flow, cron in cron_by_flow.items()
    ]


def serve_forever(config_path: Path, config: Config, port: int) -> None:
    """Run the project's deployments on their schedules until the process is stopped.

    Args:
        config_path: The absolute path of the config file.
        config: The parsed config.
        port: The port of the local Prefect server, which starts only if `PREFECT_API_URL` is
            unset. The pages use the next port.
    """
    # Validate the members' settings and the rules at startup, before the first scheduled run.
    Run(config).with_models("")
    require_rule_columns(config)
    deployments = build_deployments(config_path, config)
    is_local_server = not PREFECT_API_URL.value()
    with contextlib.ExitStack() as stack:
        if is_local_server:
            stack.enter_context(_use_local_server(port))
        stack.enter_context(connect_to_server())
        store = open_store(config.store)
        pages_url = stack.enter_context(serve_pages(store, server.load_password(), port + 1))
        os.environ[PAGES_URL_VARIABLE] = pages_url
        for message in recover_runs(config, deployments, is_local_server):
            terminal.print_line(message)
        _print_startup_message(config, pages_url)
        prefect.serve(*deployments, pause_on_shutdown=False, print_starting_message=False)


@contextlib.contextmanager
def _use_local_server(port: int) -> Iterator[None]:
    """Start a Prefect server, connect this process to it, and record its URL for other commands."""
    with server.run_local_server(port) as api_url:
        settings: dict[Any, str] = {
            PREFECT_API_URL: api_url,
            PREFECT_UI_URL: api_url.removesuffix("/api"),
            PREFECT_API_AUTH_STRING: server.load_password(),
        }
        server.get_address_path().write_text(api_url)
        try:
            with temporary_settings(settings):
                yield
        finally:
            server.get_address_path().unlink(missing_ok=True)


def _print_startup_message(config: Config, pages_url: str) -> None:
    ui_url = re.sub(r"//[^/]*@", "//", PREFECT_UI_URL.value() or "")  # Without credentials.
    terminal.print_line(f"The Prefect UI is at {ui_url}/deployments", "bold")
    terminal.print_line(f"The front page and the reports are at {pages_url}", "bold")
    if server.get_password_path().exists():
        terminal.print_line(f"The password is the line in {server.get_password_path()}")
    for name, cron in (("nightly", config.schedule.nightly), ("tuning", config.schedule.tuning)):
        terminal.print_line(f"Schedule for {name}: {cron or 'none'} ({config.timezone})")


def _parse_schedules(cron: str, timezone: str) -> list[Schedule]:
    if not cron:
        return []
    try:
        return [Cron(cron, timezone=timezone)]
    except ValueError:
        raise ConfigError(
            f"{cron!r} under [schedule] is not a cron expression.",
            hint='Write it like "0 2 * * *", or "" for none.',
        ) from None
