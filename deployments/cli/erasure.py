"""The commands that delete data permanently: `forget` and `expire`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from nightrec.deployments import terminal
from nightrec.deployments.cli.options import AsJson, ConfigPath, open_config
from nightrec.schemas import ConfigError, DataError
from nightrec.schemas.errors import UnfinishedError
from nightrec.tasks.erasure.receipt import Receipt
from nightrec.tasks.store import open_store
lazy from nightrec.deployments.post_publish import propagate_pointer_change
lazy from nightrec.tasks.erasure.forget import erase_users, resume_erasure
lazy from nightrec.tasks.erasure.id_file import read_id_file
lazy from nightrec.tasks.event_store.expiry import apply_expiry, plan_expiry
lazy from nightrec.tasks.export import exports

app = Typer()
_RECEIPT_LABELS = {
    "events": "Events",
    "archived_events": "Events in archives and corrections",
    "snapshot_rows": "Rows in the tables' snapshots",
    "saved_work": "Cache files",
    "unreadable_files": "Damaged files, which could hold anyone",
}


@app.command("forget")
def forget_users(
    config_path: ConfigPath,
    users: Annotated[
        list[str] | None, Argument(metavar="USER...", help="Ids, as in the log.")
    ] = None,
    file: Annotated[
        Path | None, Option(help="More ids: one a line, or a column of a table.")
    ] = None,
    column: Annotated[
        str | None,
        Option(metavar="NAME", help="The file's column of ids. Default: the log's user column."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only show what would be erased.")] = False,
    as_json: AsJson = False,
) -> None:
    """Erase users from the store and the exports, permanently."""
    config = open_config(config_path)
    if column and not file:
        raise ConfigError("--column names a column of --file.", hint="Give both, or neither.")
    user_ids = set(filter(str.strip, users or ()))
    if file:
        file_ids, column = read_id_file(config, file.absolute(), column)
        user_ids.update(file_ids)
    if not user_ids:
        raise ConfigError("Give the users' ids, or with --file a file that holds some.")

    store = open_store(config.store)
    receipt = erase_users(config, store, user_ids, dry_run)
    receipt.column = column
    export_results = [] if dry_run else propagate_pointer_change(config_path, config, store)
    failed_exports = {result.name for result in export_results if result.error}
    if export_results and not failed_exports and not receipt.left:
        resume_erasure(config, store)  # An export may have succeeded only on this retry.
    receipt.exports = [name for name in config.exports if name not in failed_exports]

    if as_json:
        terminal.print_json(receipt)
    else:
        _print_receipt(receipt)
    if receipt.left:
        raise UnfinishedError(
            f"The erasure is not finished. {' '.join(receipt.left)}",
            exit_code=DataError.exit_code,
            hint="Then forget them again.",
        )
    exports.require_success(export_results)


@app.command("expire")
def expire_events(
    config_path: ConfigPath,
    confirm: Annotated[bool, Option("--confirm", help="Delete them permanently.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show the events that are older than retention.events_days, or with --confirm delete them."""
    config = open_config(config_path)
    store = open_store(config.store)
    plan = plan_expiry(config, store)
    if confirm:
        apply_expiry(store, plan)
    if as_json:
        terminal.print_json(plan._asdict() | {"deleted": confirm})
    elif confirm:
        terminal.print_line(f"Deleted {plan.format_summary()}.")
    else:
        terminal.print_line(
            f"Nothing was changed. With --confirm, this deletes {plan.format_summary()}."
        )


def _print_receipt(receipt: Receipt) -> None:
    users = "1 user" if receipt.users == 1 else f"{receipt.users:,} users"
    if receipt.dry_run:
        action = "Nothing was changed. This would erase"
    else:
        action = f"At {receipt.time:%Y-%m-%d %H:%M} UTC, erased"
    source = f", read from the column `{receipt.column}`" if receipt.column else ""
    terminal.print_line(f"{action} {users}{source}:", "bold")
    terminal.print_table(
        {"Data": label, "Count": getattr(receipt, key)} for key, label in _RECEIPT_LABELS.items()
    )
    if receipt.releases:
        replaced = sorted(receipt.releases.items())
        terminal.print_table(
            {"Release": old, "Replaced by": new or "nothing: it cannot be rewritten"}
            for old, new in replaced
        )
    if receipt.reference_columns:
        terminal.print_line(f"Cells that named them: {', '.join(receipt.reference_columns)}.")
    if receipt.exports:
        terminal.print_line(f"Exports: {', '.join(receipt.exports)}.")
    if receipt.not_found:
        terminal.print_line(
            f"The store held nothing under {receipt.not_found:,} of the ids. Ids are text, so "
            "check their spelling: 007 is not 7."
        )
