"""Commands that ingest, correct and verify the stored events. None starts a Prefect server."""

import contextlib
from typing import Annotated

from typer import Exit, Option, Typer

from nightrec.deployments import terminal
from nightrec.deployments.cli.options import AsJson, ConfigPath, open_config, resolve_source
from nightrec.schemas import Accounting, ConfigError, DataError, dates
from nightrec.schemas.errors import CorruptDataError
from nightrec.tasks.store import open_store
lazy from nightrec.tasks.erasure.forget import guard_against_erasures, resume_erasure
lazy from nightrec.tasks.erasure.writers import register_writer
lazy from nightrec.tasks.event_store import ledger
lazy from nightrec.tasks.ingest import logs, quarantine, snapshots
lazy from nightrec.tasks.maintenance.rebuild import rebuild_logs
lazy from nightrec.tasks.maintenance.repair import repair_store
lazy from nightrec.tasks.maintenance.replace import replace_period
lazy from nightrec.tasks.maintenance.verify import verify_store

app = Typer()
Rebuild = Annotated[
    bool, Option("--rebuild", help="Read every file again, after a change of mapping.")
]
FilesOnly = Annotated[
    bool, Option("--files-only", help="With --rebuild: drop the events that are in no file.")
]
ReplacedPeriod = Annotated[
    tuple[str, str] | None,
    Option(metavar="FROM TO", help="Replace these days' events, both included."),
]
CorrectedSource = Annotated[
    str | None, Option(help="The corrected files for --replace. Default: logs.path.")
]
Repair = Annotated[bool, Option("--repair", help="Repair the files that can be repaired.")]


@app.command("ingest")
def ingest_events(
    config_path: ConfigPath,
    rebuild: Rebuild = False,
    files_only: FilesOnly = False,
    replace: ReplacedPeriod = None,
    source: CorrectedSource = None,
    as_json: AsJson = False,
) -> None:
    """Ingest and validate the logs and tables, without training."""
    config = open_config(config_path)
    if (rebuild and replace) or (source and not replace) or (files_only and not rebuild):
        raise ConfigError("Give either --rebuild [--files-only], or --replace [--source PATH].")
    snapshots.require_rule_columns(config)
    store = open_store(config.store)
    carried_count = 0
    with guard_against_erasures(config, store):
        if replace:
            first_day, last_day = map(dates.parse_day, replace)
            source = resolve_source(source) if source else None
            accounting = replace_period(config, store, first_day, last_day, source)
        elif rebuild:
            accounting, carried_count = rebuild_logs(config, store, files_only)
        else:
            accounting = logs.ingest_logs(config, store)
        snapshots.take_snapshots(config, store)
    table_accounting = ledger.load_ledger(store).table_accounting
    if as_json:
        result = accounting.model_dump()
        if rebuild:
            result["carried"] = carried_count
        if table_accounting:
            result["tables"] = table_accounting
        terminal.print_json(result)
    else:
        _print_log_accounting(accounting, carried_count)
        for table_name, counts in table_accounting.items():
            _print_table_accounting(table_name, counts)
    quarantine.require_bad_fraction_within_limit(store, accounting, config.logs.max_bad_share)


@app.command("verify")
def verify_files(config_path: ConfigPath, repair: Repair = False, as_json: AsJson = False) -> None:
    """Check every stored file against its checksum. Exits with 3 if one is corrupt or missing."""
    config = open_config(config_path)
    store = open_store(config.store)
    checked_count, errors = verify_store(config, store)
    if not checked_count:
        raise ConfigError(
            f"Nothing is stored in {store.get_location()}.", hint="Check `store` in the config."
        )
    repairs = []
    is_intact = not errors
    if repair:
        with register_writer(store):
            repairs = repair_store(config, store, errors)
        with contextlib.suppress(CorruptDataError):  # Remaining errors are reported below.
            resume_erasure(config, store)
        is_intact = all(result.is_whole for result in repairs)

    if as_json:
        terminal.print_json(
            {
                "whole": is_intact,
                "checked": checked_count,
                "faults": [error._asdict() for error in errors],
                "repairs": [result._asdict() for result in repairs],
            }
        )
    else:
        for error in errors:
            terminal.print_line(f"{error.fault}.")
        for result in repairs:
            terminal.print_line(f"{result.key}: {result.outcome}.")
        summary = _summarize_verification(len(errors), repair, is_intact)
        terminal.print_line(f"Of {checked_count:,} files and releases, {summary}.", "bold")
    raise Exit(0 if is_intact else DataError.exit_code)


def _summarize_verification(error_count: int, was_repair_run: bool, is_intact: bool) -> str:
    if not error_count:
        return "all are intact"
    if not was_repair_run:
        return f"{error_count:,} are damaged. Run `nightrec verify CONFIG --repair`"
    if is_intact:
        return f"{error_count:,} were damaged, and all are repaired"
    return f"{error_count:,} were damaged, and not all could be repaired"


def _print_log_accounting(accounting: Accounting, carried_count: int) -> None:
    terminal.print_line(
        f"{accounting.files:,} new files, {accounting.unchanged_files:,} unchanged."
    )
    counts = accounting.get_outcome_counts()
    terminal.print_table([{outcome.capitalize(): count for outcome, count in counts.items()}])
    if carried_count:
        terminal.print_line(
            f"{carried_count:,} more events, which are no longer in any file, were carried over. "
            "They have no values in newly mapped columns, and `where` could use only mapped ones."
        )


def _print_table_accounting(table_name: str, counts: Accounting) -> None:
    terminal.print_line(
        f"The {table_name} table has {counts.kept:,} ids. It also has {counts.duplicate:,} "
        f"further rows of those, {counts.anonymous:,} rows with no id, {counts.erased:,} "
        f"of erased users and {counts.skipped:,} skipped lines."
    )
