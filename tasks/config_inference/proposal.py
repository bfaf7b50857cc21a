"""Assembly of the config that `nightrec init` proposes."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from pydantic import ValidationError

from nightrec.schemas import ConfigError, DataError
from nightrec.schemas.config import Config, ItemsConfig
from nightrec.schemas.sources import S3_SCHEME, SourceConfig
from nightrec.tasks.config_inference import attribute_tables, log_selection, log_values
from nightrec.tasks.config_inference.category_cap import infer_category_cap
from nightrec.tasks.config_inference.column_types import propose_declarations
from nightrec.tasks.config_inference.config_text import format_config
from nightrec.tasks.config_inference.event_types import (
    find_omitted_purchase_type,
    infer_event_rules,
)
from nightrec.tasks.config_inference.fees import find_likely_fees
from nightrec.tasks.config_inference.file_sample import TableSample
from nightrec.tasks.config_inference.funnel_stages import Stage
from nightrec.tasks.config_inference.log_values import collect_values
from nightrec.tasks.config_inference.shelves import propose_shelves
from nightrec.tasks.ingest.snapshots import read_table
from nightrec.tasks.ingest.validation import ChunkValidator, DateOrderResolver
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.readers.sources import Source

_MAX_ITEM_TABLE_FILES = 400
_PREVIEW_READ_ROWS = 1000
_PREVIEW_EVENT_COUNT = 5
_MINUTE_PRECISION = 2  # A value of `ColumnProfile.time_precision`.
_DATE_ORDER_WARNING = (
    "The dates do not show whether the day, the month or the year is first. Give a format such "
    'as "%d/%m/%Y".'
)


class Proposal(NamedTuple):
    """A proposed config.

    Attributes:
        toml: The text of the config file.
        logs: The `[logs]` section.
        items: The `[items]` section, which may be empty.
        users: The `[users]` section, which may be empty.
        event_rules: The `[events]` section, which may be empty.
        lists: The `[lists]` section, which may be empty.
        shelves: The `[shelves]` section, which is empty unless the log has a funnel.
        events: Up to `_PREVIEW_EVENT_COUNT` events, parsed with the config.
        fees: The id and title of each item in `lists.deny`.
        doubts: A warning message for each ambiguous key of `[logs]`.
    """

    toml: str
    logs: dict[str, Any]
    items: dict[str, Any]
    users: dict[str, Any]
    event_rules: dict[str, Any]
    lists: dict[str, Any]
    shelves: dict[str, dict[str, Any]]
    events: list[dict[str, Any]]
    fees: list[dict[str, Any]]
    doubts: dict[str, str]


def propose_config(
    path: str,
    config_directory: Path,
    encoding: str = "utf-8",
    separator: str | None = None,
    time_format: str | None = None,
    roles: dict[str, str] | None = None,
) -> Proposal:
    """Sample the files at `path` and propose a config for them.

    Args:
        path: A file, directory, glob or S3 prefix.
        config_directory: The config's output directory. Paths in this directory are made relative.
        encoding: The encoding of text files.
        separator: The field separator, or None for auto-detection.
        time_format: The `strptime` format of the time column, or None to infer the format.
        roles: Column names by role, which override inference.

    Raises:
        ConfigError: If an argument is invalid, or no file is at `path`.
        DataError: If no file can be read as a log.
    """
    reader_options = {}
    if encoding != "utf-8":
        reader_options["encoding"] = encoding
    if separator:
        reader_options["separator"] = separator
    origin = _build_source_config(path, reader_options)
    sources = list_sources(origin, ignore=[str(config_directory / "store")])
    if not sources:
        raise ConfigError(
            f"No file is at {path}.",
            hint="Give a file, a directory, a quoted glob or an s3:// prefix.",
        )
    samples = log_selection.sample_sources(sources, origin, roles or {})
    log = log_selection.select_log(samples, roles or {})
    log_samples = [sample for sample in samples if log_selection.is_same_log(sample, log)]
    table_samples = [sample for sample in samples if sample not in log_samples]
    if not path.startswith(S3_SCHEME):
        table_samples += attribute_tables.sample_sibling_tables(log, sources, origin)

    doubts = dict(log.role_assignment.doubts)
    location, path_warning = log_selection.locate_log(origin.path, sources, log, samples)
    location |= reader_options
    if path_warning:
        doubts["path"] = path_warning
    time_format = time_format or log_values.infer_time_format(collect_values(log_samples, "time"))
    if time_format is None:
        doubts["time_format"] = _DATE_ORDER_WARNING
    value_settings = {
        "time_format": time_format,
        "anonymous": log_values.find_guest_ids(log_samples),
        "join_spellings": log_values.has_mixed_id_formats(log_samples),
    }
    logs = location | _build_column_mapping(log) | _drop_empty_values(value_settings)
    event_rules, stages = _propose_event_rules(log, log_samples)
    if purchase_type := find_omitted_purchase_type(collect_values(log_samples, "event"), stages):
        doubts["event"] = (
            f"Most `{purchase_type}` rows have no item, so purchases are ignored. Export one row "
            "for each purchased item."
        )
    users = attribute_tables.propose_table("user", log, table_samples, reader_options)
    items = attribute_tables.propose_table("item", log, table_samples, reader_options)
    items = items or attribute_tables.propose_log_as_item_table(log, location)
    item_rows = _read_item_rows(items)
    fees = _find_fees(items, item_rows, log_samples)
    lists = _propose_list_rules(items, item_rows, fees, has_funnel=bool(stages))
    shelves = propose_shelves(stages, _has_clock_times(log), items.get("category"))

    sections = {"logs": logs, "events": event_rules, "items": items, "users": users, "lists": lists}
    document = {"store": "store", "timezone": "UTC"} | _drop_empty_values(
        sections | {"shelves": shelves}
    )
    events = [] if "time_format" in doubts else _preview_events(log.source, sources, document)
    items |= _drop_empty_values(propose_declarations("items", items))
    users |= _drop_empty_values(propose_declarations("users", users))
    for section in (logs, items, users):
        if section and Path(section["path"]).is_relative_to(config_directory):
            section["path"] = str(Path(section["path"]).relative_to(config_directory))
    toml = format_config(document, doubts)
    return Proposal(toml, logs, items, users, event_rules, lists, shelves, events, fees, doubts)


def _build_source_config(path: str, reader_options: dict[str, Any]) -> SourceConfig:
    try:
        return SourceConfig(path=path, **reader_options)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise ConfigError(f"`{first_error['loc'][0]}`: {first_error['msg']}.") from None


def _drop_empty_values(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value}


def _build_column_mapping(log: TableSample) -> dict[str, Any]:
    """Return the column keys of `[logs]` for `log`. Headerless columns are named by role."""
    mapping = {role: log.roles[role] for role in log_selection.LOG_ROLES if role in log.roles}
    if not log.columns:
        return mapping
    roles_by_name = {name: role for role, name in mapping.items()}
    header = [roles_by_name.get(name, name) for name in log.columns]
    return {"columns": header} | {role: role for role in mapping}


def _propose_event_rules(
    log: TableSample, log_samples: list[TableSample]
) -> tuple[dict[str, Any], dict[str, Stage]]:
    """Return the `[events]` section, and the funnel stage of each recognized event type."""
    event_rules, stages = infer_event_rules(
        *(collect_values(log_samples, role) for role in ("event", "item", "quantity"))
    )
    if "rating" in log.roles:
        event_rules["like_rating"] = log_values.propose_like_rating(log_samples)
    return event_rules, stages


def _has_clock_times(log: TableSample) -> bool:
    """Return whether the times of `log` have minutes. Whole hours may be dates with an offset."""
    time = log.role_assignment.get_column("time")
    if time is None or time.instants is None:
        return False
    return time.time_precision >= _MINUTE_PRECISION or "time_of_day" in log.roles


def _read_item_rows(items: dict[str, Any]) -> pl.DataFrame | None:
    """Read the ids, titles and categories of the `items` table, or return None if it has none."""
    if not items.keys() & {"title", "category"}:
        return None
    table = ItemsConfig(**items | {"attributes": []})
    sources = list_sources(table)
    sources = sources[:: len(sources) // _MAX_ITEM_TABLE_FILES + 1]
    with contextlib.suppress(DataError):  # The first ingest reports what is wrong with the table.
        rows, _ = read_table(table, sources, is_log=True)
        return rows
    return None


def _find_fees(
    items: dict[str, Any], item_rows: pl.DataFrame | None, log_samples: list[TableSample]
) -> list[dict[str, Any]]:
    """Find likely fees by title in `item_rows`, or else by item id in `log_samples`."""
    if item_rows is None or "title" not in items:
        return find_likely_fees(collect_values(log_samples, "item"), None).to_dicts()
    return find_likely_fees(item_rows[items["id"]], item_rows[items["title"]]).to_dicts()


def _propose_list_rules(
    items: dict[str, Any],
    item_rows: pl.DataFrame | None,
    fees: list[dict[str, Any]],
    has_funnel: bool,
) -> dict[str, Any]:
    """Return the `[lists]` section, which denies `fees` and caps the categories of `item_rows`.

    There is no cap if `has_funnel` is true, because a session usually stays within one category.
    """
    rules: dict[str, Any] = {"deny": [fee["item"] for fee in fees]}
    if item_rows is not None and "category" in items and not has_funnel:
        separator = ItemsConfig(**items).list_separator
        rules["max_per_category"] = infer_category_cap(item_rows[items["category"]], separator)
    return _drop_empty_values(rules)


def _preview_events(
    source: Source, sources: list[Source], document: dict[str, Any]
) -> list[dict[str, Any]]:
    """Parse and return the first events of `source`, which validates the config `document`."""
    config = Config.model_validate(document)
    with source.restrict(None, limit=_PREVIEW_READ_ROWS).open_local_copy() as path:
        validator = ChunkValidator(
            source, path, config, None, DateOrderResolver(config.logs, sources)
        )
        with contextlib.closing(validator.read_chunks()) as chunks:
            validated = validator.validate(next(chunks))
    if validated.events.is_empty() and not validated.quarantined.is_empty():
        row_number, reason, _ = validated.quarantined.row(0)
        raise DataError(
            f"No row of {source.name} can be read. For example, row {row_number}: {reason}."
        )
    formatted_times = pl.col(pl.Datetime).dt.strftime("%Y-%m-%d %H:%M:%S UTC")
    return validated.events.head(_PREVIEW_EVENT_COUNT).with_columns(formatted_times).to_dicts()
