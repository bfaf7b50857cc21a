"""Commands that inspect, export, refilter and copy releases, and move the pointer."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

from nightrec.deployments import terminal
from nightrec.deployments.cli.options import AsJson, ConfigPath, ReleaseOption, open_config
from nightrec.schemas import ConfigError
from nightrec.tasks.release.health import check_health
from nightrec.tasks.store import Store, open_store, pointer, releases
lazy from nightrec.deployments.post_publish import propagate_pointer_change
lazy from nightrec.tasks.erasure.forget import guard_against_erasures, resume_erasure
lazy from nightrec.tasks.export import exports
lazy from nightrec.tasks.release import live_refilter
lazy from nightrec.tasks.release.prometheus import format_prometheus
lazy from nightrec.tasks.runtime import Run

app = Typer()
Unpin = Annotated[bool, Option("--unpin", help="Remove the pin, so that the next run publishes.")]
Note = Annotated[str, Option(help="The reason, for the log.")]
Prometheus = Annotated[bool, Option("--prometheus", help="Print metrics, and exit with 0.")]
OutputDirectory = Annotated[
    Path | None, Argument(help="A new directory. Default: the release's id.")
]


@app.command("releases")
def list_releases(
    config_path: ConfigPath,
    log: Annotated[bool, Option("--log", help="Show each change of the live release.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the releases, oldest first."""
    store = open_store(open_config(config_path).store)
    if log:
        rows = [
            change.model_dump(mode="json", exclude={"format_version", "id"})
            for change in pointer.list_changes(store)
        ]
    else:
        rows = _build_release_rows(store)
    if as_json:
        terminal.print_json(rows)
    elif rows:
        terminal.print_table(rows)
    else:
        terminal.print_line(f"Nothing has been published to {store.get_location()}.")


def _build_release_rows(store: Store) -> list[dict[str, Any]]:
    live_pointer = pointer.read_pointer(store)
    rows = []
    for release in releases.list_release_ids(store):
        row: dict[str, Any] = {
            "release": release,
            "as_of": release[: len("YYYY-MM-DD")],
            "model": None,
            "ndcg": None,
            "verdict": "unreadable",
            "live": None,
        }
        if manifest := releases.try_read_manifest(store, release):
            row["model"] = manifest.published_model
            row["ndcg"] = manifest.models[manifest.published_model].metrics.get("ndcg")
            row["verdict"] = "passed" if manifest.verdict.passed else "refused"
        if live_pointer and live_pointer.release == release:
            row["live"] = "pinned" if live_pointer.pinned else "live"
        rows.append(row)
    return rows


@app.command("status")
def show_status(
    config_path: ConfigPath, as_json: AsJson = False, prometheus: Prometheus = False
) -> None:
    """Show the live release. Exits with 1 if it is missing, corrupt, too old or not exported."""
    config = open_config(config_path)
    store = open_store(config.store)
    health = check_health(config, store)
    if prometheus:
        print(format_prometheus(health, store.get_location()), end="")
        return
    if as_json:
        terminal.print_json(health)
    else:
        terminal.print_line(health.message)
    raise Exit(0 if health.healthy else 1)


@app.command("export")
def export_release(config_path: ConfigPath, as_json: AsJson = False) -> None:
    """Send the live lists and shelves to each of the config's exports."""
    config = open_config(config_path)
    if not config.exports:
        raise ConfigError(
            "The config has no export.", hint="Add [exports.NAME], with `kind` and `url_env`."
        )
    store = open_store(config.store)
    pointer.require_pointer(store)
    results = propagate_pointer_change(config_path, config, store, force_export=True)
    resume_erasure(config, store)
    rows = [{"export": result.name, "release": result.release} for result in results]
    if as_json:
        terminal.print_json(rows)
    else:
        terminal.print_table(rows)
    exports.require_success(results)


@app.command("rollback")
def roll_back_release(
    config_path: ConfigPath,
    release: Annotated[str | None, Argument(help="Default: the one that was live before.")] = None,
    unpin: Unpin = False,
    note: Note = "",
    force: Annotated[
        bool, Option("--force", help="Allow one that was refused, or cannot be refiltered.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Apply the newest tables to an earlier release, make it live, and pin it."""
    pointer.validate_rollback_request(release, unpin)
    config = open_config(config_path)
    store = open_store(config.store)
    if unpin:
        new_pointer = pointer.unpin_release(store, note)
        message = pointer.describe_pointer(new_pointer)
    else:
        new_pointer, message = live_refilter.refilter_and_roll_back(
            Run(config), release, note, force
        )
    if as_json:
        terminal.print_json(new_pointer)
    else:
        terminal.print_line(message)
    exports.require_success(propagate_pointer_change(config_path, config, store))


@app.command("refilter")
def refilter_live_release(
    config_path: ConfigPath,
    note: Note = "",
    force: Annotated[bool, Option("--force", help="Accept a table that fails its check.")] = False,
    as_json: AsJson = False,
) -> None:
    """Apply today's tables and rules to the live release, without training."""
    config = open_config(config_path)
    run = Run(config)
    with guard_against_erasures(config, run.store):
        outcome = live_refilter.refilter_on_request(run, note, force)
    if as_json:
        terminal.print_json(outcome)
    else:
        terminal.print_line(outcome.message)
    exports.require_success(propagate_pointer_change(config_path, config, run.store))


@app.command("pull")
def pull_release(
    config_path: ConfigPath,
    directory: OutputDirectory = None,
    release: ReleaseOption = None,
    as_json: AsJson = False,
) -> None:
    """Copy a release to a local directory, verifying every file's checksum."""
    store = open_store(open_config(config_path).store)
    release = releases.get_newest_revision(store, release or pointer.require_pointer(store).release)
    directory = (directory or Path(release)).absolute()
    releases.download_release(store, release, directory)
    if as_json:
        terminal.print_json({"release": release, "folder": directory})
    else:
        terminal.print_line(f"{release} is in {directory}.")
