"""Commands that query a release for lists and explanations."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from nightrec.deployments import terminal
from nightrec.deployments.cli.options import (
    AsJson,
    ConfigPath,
    IdArgumentsCommand,
    ReleaseOption,
    open_config,
)
from nightrec.schemas import ConfigError, columns, dates, layout
from nightrec.tasks.store import open_store, pointer, releases
lazy from nightrec.recmodels.data.vocabulary import describe_id_format
lazy from nightrec.recmodels.serving.empty_lists import describe_empty_list
lazy from nightrec.recmodels.serving.recommender import Recommender, load_recommender
lazy from nightrec.tasks.release.served_rows import read_served_rows

app = Typer()
ListLength = Annotated[int | None, Option("-k", help="How many items. Default: as published.")]
AllowedItems = Annotated[
    list[str] | None, Option(metavar="ITEM", help="Only these items. Repeatable.")
]
DeniedItems = Annotated[
    list[str] | None, Option(metavar="ITEM", help="Never these items. Repeatable.")
]
Attributes = Annotated[
    list[str] | None,
    Option(
        "--attribute", metavar="NAME=VALUE", help="The value of user.NAME in the rules. Repeatable."
    ),
]
PastTime = Annotated[
    str | None,
    Option(metavar="TIME", help="Show the published rows that were live at this ISO date or time."),
]


@app.command("recommend", cls=IdArgumentsCommand)
def show_recommendations(
    config_path: ConfigPath,
    user: Annotated[
        str | None,
        Argument(help="Omit for an anonymous visitor. With --shelf, the user, item or group."),
    ] = None,
    history: Annotated[
        list[str] | None,
        Option(metavar="ITEM", help="An item of the visit. Repeat it, oldest first."),
    ] = None,
    shelf: Annotated[str | None, Option(metavar="NAME", help="Default: the main list.")] = None,
    k: ListLength = None,
    allow: AllowedItems = None,
    deny: DeniedItems = None,
    attribute_options: Attributes = None,
    release: ReleaseOption = None,
    at: PastTime = None,
    as_json: AsJson = False,
) -> None:
    """Show the list for a user, a basket or both; or one row of a shelf."""
    if shelf and bool(user) == bool(history):
        raise ConfigError("With --shelf, give one user, item or group, or a basket as --history.")
    if at is not None:
        if history or allow or deny or attribute_options or release:
            raise ConfigError(
                "--at shows rows as they were published, so it takes only --shelf, -k and --json.",
                hint="To query the model of an earlier release, use --release instead of --at.",
            )
        _show_served_rows(config_path, at, user, shelf, k, as_json)
        return
    attributes = _parse_attributes(attribute_options)
    recommender = _load_recommender(config_path, release, user, shelf)
    filters: dict[str, Any] = {
        "allow": allow or None,
        "deny": deny or None,
        "attributes": attributes,
    }
    if shelf:
        rows = recommender.shelf(shelf, history or user, k, **filters)
    else:
        rows = recommender.recommend(user, k, history=history or None, **filters)
    if rows.is_empty():
        terminal.print_error(describe_empty_list(recommender, shelf, user, attributes))
    elif shelf and recommender.policy.setup.shelves[shelf].by:
        _report_group_substitution(recommender, shelf, user, rows[0, 0])
    if as_json:
        terminal.print_json(rows.to_dicts())
        return

    key_column, listed_column = rows.columns[:2]
    known_users = recommender.fold.users.ids
    is_known = user in known_users or user in recommender.policy.users[columns.USER]
    if key_column == columns.USER and user is not None and not is_known:
        substitute = "what a visitor gets" if history or shelf else "the fallback list"
        terminal.print_line(
            f"The release has no user {user!r} (its ids look like "
            f"{describe_id_format(known_users[0])}), so this is {substitute}."
        )
    shown_columns = [columns.RANK, listed_column]
    if listed_column == columns.ITEM:
        shown_columns.append(columns.TITLE)
    shown_columns += [columns.SCORE, columns.SOURCE, columns.REASON]
    terminal.print_table(rows.select(shown_columns).to_dicts())


@app.command("similar", cls=IdArgumentsCommand)
def show_similar_items(
    config_path: ConfigPath,
    item: str,
    k: ListLength = None,
    allow: AllowedItems = None,
    deny: DeniedItems = None,
    attribute_options: Attributes = None,
    release: ReleaseOption = None,
    as_json: AsJson = False,
) -> None:
    """Show the items that are most similar to one item."""
    attributes = _parse_attributes(attribute_options)
    recommender = _load_recommender(config_path, release)
    rows = recommender.similar(
        item, k, allow=allow or None, deny=deny or None, attributes=attributes
    )
    if rows.is_empty():
        terminal.print_error(describe_empty_list(recommender, None, None, attributes))
    if as_json:
        terminal.print_json(rows.to_dicts())
        return
    terminal.print_line(f"Similar to {recommender.labels([item])[0]}:")
    shown_columns = (
        columns.RANK,
        columns.SIMILAR_ITEM,
        columns.TITLE,
        columns.SCORE,
        columns.SOURCE,
    )
    terminal.print_table(rows.select(shown_columns).to_dicts())


@app.command("explain", cls=IdArgumentsCommand)
def explain_item(
    config_path: ConfigPath,
    user: str,
    item: str,
    attribute_options: Attributes = None,
    release: ReleaseOption = None,
    as_json: AsJson = False,
) -> None:
    """Explain why an item is, or is not, on a user's list."""
    attributes = _parse_attributes(attribute_options)
    recommender = _load_recommender(config_path, release, user)
    explanation = recommender.explain(user, item, attributes=attributes)
    if as_json:
        terminal.print_json(explanation.to_dict())
        return
    terminal.print_line(f"{explanation.title or item}, for {user}: {explanation.reason}", "bold")
    for member_explanation in explanation.accounts:
        terminal.print_line(member_explanation.sentence)
        if member_explanation.rows:
            terminal.print_table(member_explanation.rows)


def _parse_attributes(options: list[str] | None) -> dict[str, str]:
    """Convert the values of `--attribute` to a mapping from name to value."""
    attributes = {}
    for option in options or []:
        name, separator, value = option.partition("=")
        if not name or not separator or name in attributes:
            raise ConfigError(
                "Each --attribute must be NAME=VALUE, with a different NAME.",
                hint="For example, --attribute Country=France.",
            )
        attributes[name] = value
    return attributes


def _show_served_rows(
    config_path: Path, at: str, key: str | None, shelf: str | None, k: int | None, as_json: bool
) -> None:
    """Print the published rows for `key` of the release that was live at the time `at`."""
    config = open_config(config_path)
    time = dates.parse_instant(at, config.timezone)
    served = read_served_rows(open_store(config.store), time, key, shelf, k)
    sentences = [f"At {time.isoformat(sep=' ')}, the live release was {served.release}."]
    if layout.parse_revision_number(served.release):
        sentences.append("It has been revised for an erasure, and has no rows of erased users.")
    if served.origin == "fallback":
        sentences.append("It has no list for this user, so this is its fallback list.")
    if served.rows.is_empty():
        sentences.append("There were no rows to serve.")
    rows = [row | {"release": served.release} for row in served.rows.to_dicts()]
    if as_json:
        if not rows:
            terminal.print_error(" ".join(sentences))
        terminal.print_json(rows)
        return
    terminal.print_line(" ".join(sentences))
    listed_column = served.rows.columns[0 if served.origin == "fallback" else 1]
    shown_columns = (columns.RANK, listed_column, columns.SCORE, columns.SOURCE, columns.REASON)
    terminal.print_table({name: row.get(name) for name in shown_columns} for row in rows)


def _report_group_substitution(
    recommender: Recommender, shelf: str, key: str | None, listed_group: str
) -> None:
    """Print a notice on standard error if `key` is not a group of `shelf`."""
    builder = recommender.get_shelf_builder(shelf)
    if listed_group != key:
        terminal.print_error(f"This is the list of the user's {builder.key}, {listed_group!r}.")
    elif key not in recommender.shelves[shelf].get_keys(builder.full_request):
        terminal.print_error(
            f"The shelf {shelf} has no {builder.key} or user {key!r}, so this is the global list."
        )


def _load_recommender(
    config_path: Path, release: str | None, user: str | None = None, shelf: str | None = None
) -> Recommender:
    """Load `release`, or the live release, with only the user rows that the query requires."""
    store = open_store(open_config(config_path).store)
    release = releases.get_newest_revision(store, release or pointer.require_pointer(store).release)
    shelf_record = releases.read_manifest(store, release).shelves.get(shelf or "")
    user_ids: list[str] | None = [] if user is None else [user]
    if shelf_record and shelf_record.kind == "audience":
        user_ids = None  # An audience is ranked among all users.
    with releases.open_release_directory(store, release) as directory:
        return load_recommender(directory, user_ids)
