"""Commands that run the flows."""

import contextlib
import os
from collections.abc import Callable
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from nightrec.deployments import terminal
from nightrec.deployments.cli.lists import show_recommendations
from nightrec.deployments.cli.options import (
    AsJson,
    AsOf,
    ConfigPath,
    ModelNames,
    open_config,
    resolve_source,
)
from nightrec.schemas import dates, layout
from nightrec.schemas.errors import RefusedError, UnfinishedError
from nightrec.schemas.manifest import DateResult, Outcome, Promotion, TuningResult
from nightrec.tasks.report import summary
from nightrec.tasks.store import open_store
lazy from nightrec.deployments import demo
lazy from nightrec.deployments.serve import serve_forever
lazy from nightrec.tasks.erasure.forget import guard_against_erasures
lazy from nightrec.tasks.evaluate import external_comparison
lazy from nightrec.tasks.ingest.logs import ingest_logs

app = Typer()
DemoDirectory = Annotated[Path, Argument(help="The directory for the shop's files and store.")]
Promote = Annotated[Promotion, Option(help="never: only build. force: accept failed checks.")]
PromoteNewest = Annotated[bool, Option("--promote", help="Make the newest passed release live.")]
Port = Annotated[
    int,
    Option(
        min=1,
        max=65534,
        help="The Prefect UI's port, if no server is configured. The reports use the next one.",
    ),
]

_DEMO_TRIAL_COUNT = 2
_DEMO_LIST_LENGTH = 5
# `compare` checks that events follow its date before training, when the window is still unknown.
_PRECHECK_DAYS = 14
_PREFECT_LOG_LEVEL_VARIABLES = (
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL",
    "PREFECT_INTERNAL_LOGGING_LEVEL",
)
_COMPARISON_HEADERS = {
    "model": "Lists",
    "ndcg": "NDCG",
    "recall": "Recall",
    "hit_rate": "Hits",
    "ndcg_lead": "Our lead in NDCG",
    "ndcg_lead_low": "From",
    "ndcg_lead_high": "To",
}


@app.command("demo")
def run_demo(directory: DemoDirectory = Path("nightrec-demo"), as_json: AsJson = False) -> None:
    """Simulate a shop and run the whole pipeline on it."""
    shop = demo.create_shop(datetime.now(UTC).date())
    config_path = demo.write_demo(directory, shop)
    if not as_json:
        terminal.print_line(
            f"A simulated shop is in {directory}. It has the views, carts and purchases of "
            f"{shop.size.users:,} made-up users, and of anonymous visitors."
        )
    demo.precompile_kernels_in_background(shop)
    run_nightly(config_path, dates.LATEST, trials=_DEMO_TRIAL_COUNT, as_json=as_json)
    if as_json:
        return
    command = f"nightrec recommend {config_path} {shop.user_ids[1]}"
    terminal.print_line(f"These figures are from simulated data. For a user's list: {command}")
    items, titles = demo.select_visitor_session(shop).get_columns()
    terminal.print_line(f"A new visitor views {', then '.join(titles)}, and gets:", "bold")
    history_options = " ".join(f"--history {item}" for item in items)
    terminal.print_line(
        f"nightrec recommend {config_path} {history_options} -k {_DEMO_LIST_LENGTH}"
    )
    show_recommendations(config_path, history=items.to_list(), k=_DEMO_LIST_LENGTH)


@app.command("run")
def run_nightly(
    config_path: ConfigPath,
    as_of: AsOf = "",
    models: ModelNames = "",
    promote: Promote = "gate",
    trials: Annotated[int, Option(min=0, help="Tuning trials to run first.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Run the nightly flow once."""
    _run_flow(
        "nightly",
        config_path,
        terminal.print_json if as_json else _print_outcome,
        as_of=_normalize_as_of(as_of),
        models=models,
        promote=promote,
        trials=trials,
    )


@app.command("tune")
def run_tuning(
    config_path: ConfigPath,
    as_of: AsOf = "",
    trials: Annotated[int, Option(min=0, help="Total trials. Default: tuning.trials.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Search for better hyperparameters, which later runs then use."""
    print_result = terminal.print_json if as_json else _print_tuning_result
    _run_flow("tune", config_path, print_result, as_of=_normalize_as_of(as_of), trials=trials)


@app.command("backfill")
def run_backfill(
    config_path: ConfigPath,
    first: Annotated[str, Option("--from", metavar="DATE", help="The first date.")],
    last: Annotated[str, Option("--to", metavar="DATE", help="The last date, included.")],
    models: ModelNames = "",
    parallel: Annotated[int, Option(min=1, help="Dates to build at once.")] = 1,
    promote: PromoteNewest = False,
    as_json: AsJson = False,
) -> None:
    """Build one release for each date in a range."""
    _run_flow(
        "backfill",
        config_path,
        terminal.print_json if as_json else _print_date_results,
        first=dates.parse_day(first),
        last=dates.parse_day(last),
        models=models,
        parallel=parallel,
        promote=promote,
    )


@app.command("compare")
def compare_lists(
    config_path: ConfigPath,
    lists: Annotated[str, Argument(help="A file of users and items, by rank or score.")],
    as_of: Annotated[
        str, Option(metavar="DATE", help="The other system used the events before this day.")
    ],
    days: Annotated[int | None, Option(min=1, max=3650, help="Default: one window.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score another system's lists and nightrec's on the events that followed."""
    config = open_config(config_path)
    cutoff_date = dates.parse_day(as_of)
    external_lists = external_comparison.read_external_lists(config, resolve_source(lists))
    store = open_store(config.store)
    with guard_against_erasures(config, store):
        ingest_logs(config, store)
    external_comparison.load_future_events(config, store, cutoff_date, days or _PRECHECK_DAYS)

    def print_comparison(outcome: Outcome) -> None:
        comparison = external_comparison.compare_external_lists(
            config, store, outcome.manifest.id, external_lists, days
        )
        if as_json:
            terminal.print_json(comparison._asdict())
        else:
            _print_comparison(comparison)

    with contextlib.suppress(RefusedError):  # The release is never promoted in any case.
        _run_flow("nightly", config_path, print_comparison, as_of=str(cutoff_date), promote="never")


@app.command("serve")
def serve_project(config_path: ConfigPath, port: Port = 4200) -> None:
    """Serve the schedules and the Prefect UI until stopped."""
    config = open_config(config_path)
    serve_forever(config_path.absolute(), config, port)


def _normalize_as_of(as_of: str) -> str:
    """Normalize `as_of` to "", "latest" or an ISO date, validating it before Prefect starts."""
    if as_of.lower() in ("", dates.LATEST):
        return as_of.lower()
    return str(dates.parse_day(as_of))


def _run_flow(
    flow_name: str, config_path: Path, print_result: Callable[[Any], None], **parameters: Any
) -> None:
    """Run the flow `flow_name` with a progress display, and pass its result to `print_result`."""
    open_config(config_path)
    for variable in _PREFECT_LOG_LEVEL_VARIABLES:
        os.environ.setdefault(variable, "CRITICAL")
    try:
        with terminal.show_progress():
            flow = getattr(import_module(f"nightrec.flows.{flow_name}"), flow_name)
            result = flow(config_path.absolute(), **parameters)
    except UnfinishedError as error:
        print_result(error.result)
        raise
    print_result(result)


def _print_outcome(outcome: Outcome) -> None:
    manifest = outcome.manifest
    if metric_rows := summary.build_metric_rows(manifest):
        terminal.print_line(f"{summary.format_caption(manifest)}:")
        terminal.print_table(metric_rows, bold=manifest.published_model)
    if shelf_rows := summary.build_shelf_rows(manifest):
        terminal.print_table(shelf_rows)
    messages = (
        summary.format_rule_costs(manifest.rules),
        summary.format_rating_errors(manifest),
        summary.format_session_results(manifest),
        *manifest.notes,
        summary.format_headline(manifest),
    )
    for message in filter(None, messages):
        terminal.print_line(message)
    if outcome.status != "refused":  # A refusal's message is printed as the error.
        terminal.print_line(outcome.message, "bold")
    store_location = outcome.location.rpartition(layout.RELEASES)[0]
    terminal.print_line(f"Release: {outcome.location}")
    terminal.print_line(f"Report:  {outcome.location}/{layout.REPORT}")
    terminal.print_line(f"Status:  {store_location}{layout.FRONT_PAGE}")


def _print_comparison(comparison: external_comparison.Comparison) -> None:
    nightrec_row, external_row = comparison.rows[:2]
    terminal.print_line(
        f"Top {comparison.k}, for {nightrec_row['users']:,} users, "
        f"from {comparison.first} to {comparison.last}:"
    )
    terminal.print_table(
        {header: row[key] for key, header in _COMPARISON_HEADERS.items()} for row in comparison.rows
    )
    if comparison.users_without_theirs:
        terminal.print_line(
            f"{comparison.users_without_theirs:,} more users have no list of theirs, "
            "and are left out."
        )
    lower_bound = external_row["ndcg_lead_low"]
    upper_bound = external_row["ndcg_lead_high"]
    if lower_bound > 0:
        verdict = "nightrec's lists are better"
    elif upper_bound < 0:
        verdict = "Their lists are better"
    else:
        verdict = "Neither is clearly better"
    terminal.print_line(
        f"{verdict}: the 95% interval of our lead is {lower_bound:+.4f} to {upper_bound:+.4f}.",
        "bold",
    )


def _print_tuning_result(result: TuningResult) -> None:
    terminal.print_table(summary.build_setting_rows(result))
    terminal.print_line(result.format_summary(), "bold")
    terminal.print_line(f"To explore the study: optuna-dashboard {result.journal}")


def _print_date_results(results: list[DateResult]) -> None:
    terminal.print_table(summary.build_date_rows(results))
