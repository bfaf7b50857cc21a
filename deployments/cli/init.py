"""The `init` command, which infers a config from log files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from nightrec.deployments import terminal
from nightrec.deployments.cli.options import AsJson
from nightrec.schemas import ConfigError, DataError
from nightrec.schemas.hints import InitHintRenderer
lazy from nightrec.tasks.config_inference.proposal import Proposal, propose_config

app = Typer()
Output = Annotated[Path, Option("--output", "-o", help="The config to write.")]
Column = Annotated[str | None, Option(metavar="COLUMN", help="Default: by names and values.")]
_KEYS_WITH_FLAGS = ("user", "item", "time", "time_format")


@app.command("init")
def write_config(
    logs: Annotated[str, Argument(help="A file, directory, quoted glob or s3:// prefix.")],
    output: Output = Path("nightrec.toml"),
    user: Column = None,
    item: Column = None,
    time: Column = None,
    encoding: Annotated[str, Option(help="If the files are not in UTF-8.")] = "utf-8",
    separator: Annotated[str | None, Option(help="If it is an unusual one.")] = None,
    time_format: Annotated[str | None, Option(help="For dates like 03/04/2026: %d/%m/%Y.")] = None,
    as_json: AsJson = False,
) -> None:
    """Inspect log files and write a config for them. Exits with 3 if it is only a draft."""
    if output.exists():
        raise ConfigError(
            f"{output} already exists.", hint="Remove it, or name another file with --output."
        )
    roles = {
        role: name for role, name in {"user": user, "item": item, "time": time}.items() if name
    }
    try:
        proposal = propose_config(
            logs, output.absolute().parent, encoding, separator, time_format, roles
        )
    except (ConfigError, DataError) as error:  # There is no config yet to set a key in.
        error.hint = InitHintRenderer().render(error.hint)
        raise
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(proposal.toml, "utf-8")
    if as_json:
        fields = proposal._asdict()
        del fields["toml"]
        terminal.print_json({"config": output} | fields)
    else:
        _print_proposal(proposal)
    if proposal.doubts:
        raise _build_ambiguous_config_error(output, proposal.doubts)
    if not as_json:
        terminal.print_line(
            f"Wrote {output}. Check it, then: nightrec run {output} --as-of latest", "bold"
        )


def _build_ambiguous_config_error(output: Path, ambiguities: dict[str, str]) -> DataError:
    reasons = " ".join(f"logs.{key}: {reason}" for key, reason in ambiguities.items())
    hint = "Edit the file"
    if flags := [f"--{key.replace('_', '-')}" for key in ambiguities if key in _KEYS_WITH_FLAGS]:
        hint += f", or remove it and run init again with {' and '.join(flags)}"
    return DataError(f"{output} is only a draft. Check these choices. {reasons}", hint=f"{hint}.")


def _print_proposal(proposal: Proposal) -> None:
    sections = {
        "logs": proposal.logs,
        "events": proposal.event_rules,
        "items": proposal.items,
        "users": proposal.users,
        "lists": {key: value for key, value in proposal.lists.items() if key != "deny"},
    }
    sections |= {f"shelves.{name}": shelf for name, shelf in proposal.shelves.items()}
    terminal.print_table(
        {"Key": f"{name}.{key}", "Value": value}
        for name, section in sections.items()
        for key, value in section.items()
    )
    if proposal.fees:
        terminal.print_line("These look like fees, and not products, so lists.deny names them:")
        terminal.print_table(proposal.fees)
    if proposal.events:
        terminal.print_line("The first events, as understood:")
        terminal.print_table(proposal.events)
