"""Comparison of external lists with a release's lists, on the events after the release."""

from datetime import date, timedelta
from typing import Any, NamedTuple

import polars as pl

from nightrec.recmodels.data import EventLog
from nightrec.recmodels.data.event_encoding import compact_events
from nightrec.recmodels.evaluation.comparison import FutureInteractions
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.serving.frames import generate_lists_with_baselines
from nightrec.recmodels.serving.recommender import Recommender
from nightrec.schemas import Config, ConfigError, DataError, columns, dates
from nightrec.schemas.hints import Option
from nightrec.schemas.parsing import values
from nightrec.schemas.parsing.events import normalize_stored_events
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.config_inference.file_sample import sample_table
from nightrec.tasks.event_store import EventStore
from nightrec.tasks.readers.chunks import describe_columns
from nightrec.tasks.readers.reader import read_chunks, translate_read_errors
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.readers.sources import Source
from nightrec.tasks.store import Store, releases

# The two systems' names in the result's `model` column.
_RELEASE_LABEL = "nightrec"
_EXTERNAL_LABEL = "theirs"
# Accepted besides the log's column names and those that `init` recognises. The dotted names are
# Amazon Personalize's.
_COLUMN_ALIASES = {
    columns.USER: (columns.USER, "input.userId"),
    columns.ITEM: (columns.ITEM, "items", "recommendations", "output.recommendedItems"),
    columns.RANK: (columns.RANK, "position"),
    columns.SCORE: (columns.SCORE, "prediction"),
}


class Comparison(NamedTuple):
    """The result of `nightrec compare`. The field names are the keys of the JSON output.

    Attributes:
        release: The release's id.
        first: The first day of the evaluated events.
        last: The date of the last evaluated event.
        k: The evaluated list length.
        users_without_theirs: The known users with no external list, which no metric includes.
        rows: The metrics of the release, the external lists and the baselines, in that order.
    """

    release: str
    first: date
    last: date
    k: int
    users_without_theirs: int
    rows: list[dict[str, Any]]


def read_external_lists(config: Config, path: str) -> pl.DataFrame:
    """Read an external system's recommendation lists from the files that match `path`.

    Returns:
        Rows with user_id and item_id, best first: by rank, or else by score, or else in file order.

    Raises:
        ConfigError: If no file matches `path`.
        DataError: If the files are empty, lack a column or have a malformed row.
    """
    source_config = SourceConfig(path=path)
    sources = list_sources(source_config)
    if not sources:
        raise ConfigError(f"No file is at {path}.", hint="Give the other system's lists.")
    chunks = [chunk for source in sources for chunk in _read_file(config, source, source_config)]
    if all(chunk.is_empty() for chunk in chunks):
        raise DataError(f"{path} holds no lists.", hint="Export them again.")
    rows = pl.concat(chunks, how="diagonal")
    if columns.RANK in rows:
        return rows.sort(columns.RANK, maintain_order=True)
    if columns.SCORE in rows:
        return rows.sort(columns.SCORE, descending=True, maintain_order=True)
    return rows


def compare_external_lists(
    config: Config, store: Store, release: str, external_rows: pl.DataFrame, days: int | None
) -> Comparison:
    """Evaluate `release` and `external_rows` on their common users, with equal exclusions.

    Args:
        config: The project's config.
        store: The project's store.
        release: The id of the release to compare.
        external_rows: The result of `read_external_lists`.
        days: The number of days of events to evaluate on. None means the length of one window.
    """
    with releases.open_release_directory(store, release) as directory:
        recommender = Recommender.load(directory)
    window_days = releases.read_manifest(store, release).split.window_days
    first_day = recommender.as_of
    k = config.evaluation.k
    log, last_day = load_future_events(config, store, first_day, days or max(round(window_days), 1))
    external_user_ids = external_rows[columns.USER].unique()
    holdout = FutureInteractions(
        recommender.fold, log, recommender.rules.repeats, k, external_user_ids
    )
    lists_by_model = generate_lists_with_baselines(recommender, holdout)
    compared_lists = {
        _RELEASE_LABEL: lists_by_model.pop(recommender.name),
        _EXTERNAL_LABEL: holdout.to_item_lists(external_rows),
    }
    table = holdout.compare_lists(compared_lists | lists_by_model)
    is_known = log.user_ids.is_in(recommender.fold.users.ids.implode())
    has_external_list = log.user_ids.is_in(external_user_ids.implode())
    omitted_count = int((is_known & ~has_external_list).sum())
    return Comparison(release, first_day, last_day, k, omitted_count, table.to_dicts())


def load_future_events(
    config: Config, store: Store, first_day: date, days: int
) -> tuple[EventLog, date]:
    """Return the events in the `days` days from `first_day`, and the date of the last event.

    Raises:
        ConfigError: If the log has no time column.
        DataError: If the store has no event in that period.
    """
    if not config.logs.time:
        raise ConfigError("Lists are compared on later events, so set logs.time.")
    start_time = dates.get_day_start(first_day, config.timezone)
    end_time = dates.get_day_start(first_day + timedelta(days=days), config.timezone)

    def compact_day(events: pl.DataFrame) -> pl.DataFrame:
        events = events.filter(pl.col(columns.TIME).is_between(start_time, end_time, "left"))
        return compact_events(normalize_stored_events(events, config.logs), config.events)

    event_store = EventStore.open(store)
    daily_frames = event_store.load_days(end_time, compact_day, Compute(), start_time)
    has_events = any(not frame.is_empty() for frame in daily_frames)
    last_event_time = event_store.find_last_event_time(end_time) if has_events else None
    if not last_event_time:
        raise DataError(
            f"The store has no event from {first_day} on.",
            hint=t"Give an earlier {Option('as_of')}, or wait.",
        )
    log = EventLog.from_daily_frames(daily_frames, config.seed, config.events.like_rating)
    log = log.with_target(config.events)
    return log, dates.to_local_date(last_event_time, config.timezone)


def _read_file(config: Config, source: Source, source_config: SourceConfig) -> list[pl.DataFrame]:
    column_names = _find_columns(config, source, source_config)
    if not column_names:
        return []
    chunks = []
    with source.open_local_copy() as path, translate_read_errors(source.name):
        for load_chunk in read_chunks(source, path, source_config, list(column_names.values())):
            chunk = load_chunk()
            if not chunk.rejected_rows.is_empty():
                reason = chunk.rejected_rows[columns.REASON][0]
                raise DataError(f"A row of {source.name} has {reason}.", hint="Correct the file.")
            rows = pl.DataFrame({role: chunk.rows[name] for role, name in column_names.items()})
            chunks.append(_parse_rows(source, rows, chunk.decimal_comma))
    return chunks


def _find_columns(config: Config, source: Source, source_config: SourceConfig) -> dict[str, str]:
    """Map each role, such as user_id or rank, to a column of `source`, or return {} if empty."""
    sample = next(iter(sample_table(source, source_config)), None)
    if not sample:
        return {}
    header = {columns.normalize_column_name(name): name for name in sample.rows.columns}
    log_columns = {columns.USER: [config.logs.user], columns.ITEM: [config.logs.item]}
    column_names = {}
    for role, aliases in _COLUMN_ALIASES.items():
        candidates = [
            header.get(columns.normalize_column_name(alias))
            for alias in (*log_columns.get(role, ()), *aliases)
        ]
        candidates.append(sample.role_assignment.named.get(role.removesuffix("_id")))
        if name := next(filter(None, candidates), None):
            column_names[role] = name
    has_header = not sample.columns  # The sample names the columns only if the file does not.
    if not has_header or not log_columns.keys() <= column_names.keys():
        raise DataError(
            f"{source.name} needs a header with user_id and item_id, and rank or score unless its "
            f"rows are in order. {describe_columns(sample.rows.columns) if has_header else ''}"
        )
    return column_names


def _parse_rows(source: Source, rows: pl.DataFrame, decimal_comma: bool) -> pl.DataFrame:
    """Parse the ids in `rows` as text and ranks and scores as numbers, exploding item lists."""
    if rows[columns.ITEM].dtype.is_nested():
        rows = rows.select(columns.USER, columns.ITEM).explode(columns.ITEM)
    ids = values.to_text_table(rows.select(columns.USER, columns.ITEM), "|")
    numbers = [values.parse_numbers(column, decimal_comma) for column in rows.drop(ids.columns)]
    parsed_rows = ids.with_columns(numbers).drop_nulls(ids.columns)
    if numbers:
        sort_column = numbers[0].name
        if not parsed_rows[sort_column].is_finite().all(ignore_nulls=False):
            raise DataError(
                f"A `{sort_column}` in {source.name} is not a number.", hint="Correct the file."
            )
    return parsed_rows
