"""Training and evaluating on a caller's data frames, which are parsed like a log's files."""

from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter, ValidationError

from nightrec.recmodels.data import EventLog, from_epoch_days
from nightrec.recmodels.evaluation.comparison import FutureInteractions
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import PublishedModel
from nightrec.recmodels.serving.attribute_frames import parse_attribute_frames
from nightrec.recmodels.serving.frame_conversion import convert_frame
from nightrec.recmodels.serving.in_memory_training import train_in_memory
from nightrec.recmodels.serving.query import restrict_rules
from nightrec.recmodels.serving.release import Release
from nightrec.schemas import ConfigError, DataError, columns, dates
from nightrec.schemas.config import LogColumns, RecommenderConfig
from nightrec.schemas.config_file import format_validation_error
from nightrec.schemas.parsing import date_order, ids, times, values
from nightrec.schemas.parsing.events import (
    convert_events,
    find_ignorable_itemless_rows,
    normalize_stored_events,
)
from nightrec.schemas.section import Names

_ITEM_COLUMN_OPTIONS = ("title", "category", "available")
_DEFAULT_SHELF_KINDS = ("again", "together")
_TEST_METRICS = ("ndcg", "ndcg_low", "ndcg_high", "recall", "hit_rate", "coverage")
# Recorded only with `logs.value`, or only if seen items may be listed.
_OPTIONAL_METRICS = ("value_recall", "value_ndcg", "ndcg_new", "ndcg_seen")


def fit_frame(
    frame: Any,
    as_of: str | date | None = None,
    items: Any = None,
    users: Any = None,
    compute: Compute | None = None,
    **options: Any,
) -> Release:
    """Train a release on a frame of events. `Recommender.fit` documents the arguments."""
    log_columns = {key: options.pop(key) for key in LogColumns.model_fields if key in options}
    item_columns = {}
    for key in _ITEM_COLUMN_OPTIONS:
        if column_name := options.pop(key, None):
            item_columns[key] = column_name
    if item_columns and items is None:
        raise ConfigError(
            f"`{next(iter(item_columns))}` names a column of the item table, but `items` is None.",
            hint="Pass the item table as `items`.",
        )
    document: dict[str, Any] = {
        "logs": log_columns,
        "shelves": {kind: {"kind": kind} for kind in _DEFAULT_SHELF_KINDS},
    }
    if items is not None:
        document["items"] = {"id": log_columns["item"], **item_columns}
    if users is not None:
        document["users"] = {"id": log_columns["user"]}
    if defaults := options.pop("defaults", None):
        document.setdefault("users", {})["defaults"] = defaults
    static_names = _validate_static_names(options.pop("static", None) or ())
    config = _validate_config(document | options)

    events = parse_events(frame, config)
    cutoff = _resolve_cutoff(as_of, events, config.timezone)
    config, attribute_frames = parse_attribute_frames(config, users, items, static_names)
    return train_in_memory(events, cutoff, config, compute or Compute(), attribute_frames)


def parse_events(frame: Any, config: RecommenderConfig) -> pl.DataFrame:
    """Convert `frame` to deduplicated events with the event store's schema.

    Rows with no user are anonymous traffic, and are omitted.

    Raises:
        ConfigError: If `frame` is not a frame, or lacks a column that `config.logs` specifies.
        DataError: If any other row is invalid, no row has a user, or an id has two formats.
    """
    rows = convert_frame(frame, config.logs.get_source_columns())
    parse_times = partial(_parse_times, timezone=config.timezone)
    events, error_masks = convert_events(rows, config.logs, parse_times)
    is_ignorable = find_ignorable_itemless_rows(events, config.events)
    is_retained = events[columns.USER].is_not_null() & ~is_ignorable
    for description, is_invalid in error_masks.items():
        invalid_rows = (is_invalid & is_retained).arg_true()
        if len(invalid_rows):
            raise DataError(
                f"The frame has {len(invalid_rows):,} invalid rows, of which the first is row "
                f"{invalid_rows[0]}: {description}.",
                hint="Correct or drop them.",
            )
    if not is_retained.any():
        raise DataError(f"The frame has no row with a user in `{config.logs.user}`.")
    events = normalize_stored_events(events.filter(is_retained), config.logs).unique()
    ids.require_consistent_id_format("user", events[columns.USER])
    ids.require_consistent_id_format("item", events[columns.ITEM])
    return events


def get_test_metrics(release: Release) -> pl.DataFrame:
    """Return one row of test-window metrics for each model, by descending NDCG.

    Raises:
        DataError: If the training data was too small for a test window.
    """
    rows = []
    for name, record in release.records.items():
        if "ndcg" in record.metrics:
            metrics = {metric: record.metrics.get(metric) for metric in _TEST_METRICS}
            metrics |= {
                key: record.metrics[key] for key in _OPTIONAL_METRICS if key in record.metrics
            }
            rows.append({"model": name, "published": name == release.name, **metrics})
    if not rows:
        raise DataError(
            "Too few users return for a test window.",
            hint="Pass `evaluate` a frame of later events.",
        )
    return pl.DataFrame(rows).sort("ndcg", descending=True)


def evaluate_frame(release: Release, frame: Any, k: int | None) -> pl.DataFrame:
    """Score the main list and the baselines on the events of `frame` at or after the cutoff.

    Args:
        release: The release to evaluate.
        frame: Events, with the columns of the training frame.
        k: The rank cutoff of the metrics. None means `evaluation.k`.

    Raises:
        DataError: If `frame` has an invalid row, or no event from the cutoff onward.
    """
    config = release.policy.setup
    fold = release.fold
    events = parse_events(frame, config)
    if fold.has_timestamps:
        events = events.filter(pl.col(columns.TIME) >= from_epoch_days(fold.users.cutoff_day))
    if events.is_empty():
        raise DataError(
            f"All events of the frame are before the model's cutoff, {release.as_of}.",
            hint="Pass events from that date onward.",
        )
    if k is None:
        k = config.evaluation.k
    settings = config.events
    if fold.feedback_counts:
        settings = settings.model_copy(update={"like_rating": fold.feedback_counts.like_rating})
    log = EventLog.from_frame(events, settings)
    future = FutureInteractions(fold, log, config.lists.repeats, k)
    return future.compare_lists(generate_lists_with_baselines(release, future))


def generate_lists_with_baselines(
    release: Release, future: FutureInteractions
) -> dict[str, np.ndarray]:
    """Generate lists for `future.users` with the published model and each simple baseline.

    All models use the rules of the main list of `release`.

    Returns:
        For each model, published model first, a matrix of catalogue indices with one row for
        each user of `future`.
    """
    builder = release.get_main_builder(future.users)
    generators = {release.name: builder.generator}
    for name, member in release.members.items():
        if member.simple and name not in generators:
            generators[name] = PublishedModel(name)

    def generate_block_lists(block: Request, _: slice) -> dict[str, np.ndarray]:
        return {name: model.generate_lists(block).items for name, model in generators.items()}

    length = max(future.truth.k, release.rules.length)
    rules = restrict_rules(release.fold, release.rules, length)
    request = builder.with_rules(rules).build_request(future.users)
    blocks = request.map_blocks(generate_block_lists, Compute())
    return {name: np.vstack([block[name] for block in blocks]) for name in generators}


def _validate_config(document: dict[str, Any]) -> RecommenderConfig:
    try:
        return RecommenderConfig.model_validate(document)
    except ValidationError as error:
        raise ConfigError(format_validation_error(error, RecommenderConfig)) from None


def _validate_static_names(value: Any) -> tuple[str, ...]:
    try:
        return TypeAdapter(Names).validate_python(value)
    except ValidationError:
        raise ConfigError(
            "`static` is not a list of column names.", hint='Pass a list such as ["brand"].'
        ) from None


def _resolve_cutoff(as_of: str | date | None, events: pl.DataFrame, timezone: str) -> datetime:
    """Return the start of the day `as_of`, which defaults to the day after the newest event."""
    if as_of is None:
        newest_time: Any = events[columns.TIME].max()
        as_of = dates.to_local_date(newest_time or datetime.now(UTC), timezone) + timedelta(days=1)
    elif isinstance(as_of, datetime):
        as_of = as_of.date()
    return dates.get_day_start(dates.parse_day(as_of), timezone)


def _parse_times(column: pl.Series, timezone: str) -> pl.Series:
    return times.parse_instants(column, timezone, None, partial(_infer_date_order, column))


def _infer_date_order(column: pl.Series) -> date_order.DateOrder:
    numeric_dates = date_order.extract_numeric_dates(values.to_text(column))
    parsing_order = date_order.choose_parsing_order(numeric_dates)
    if not parsing_order:
        raise DataError(
            "Dates like 03/04/2026 may have the day or the month first.",
            hint="Convert the time column to datetimes.",
        )
    return parsing_order
