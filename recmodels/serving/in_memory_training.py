"""Training on a frame of events, by the nightly flow's sequence of steps but without a store."""

import logging
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

import polars as pl
from threadpoolctl import threadpool_limits

from nightrec.recmodels.data import AttributeTables, EventLog, Fold, to_epoch_days
from nightrec.recmodels.data.attribute_tables import (
    build_item_table,
    build_static_item_table,
    build_static_user_table,
    build_user_table,
)
from nightrec.recmodels.data.event_log import require_positive_events
from nightrec.recmodels.data.windows import Window, plan_windows
from nightrec.recmodels.evaluation.model_metrics import (
    build_model_records,
    collect_fit_notes,
    measure_models,
)
from nightrec.recmodels.evaluation.pipeline import run_post_training_steps
from nightrec.recmodels.evaluation.selection import score_models, select_model
from nightrec.recmodels.evaluation.sessions import measure_sessions, select_session_model
from nightrec.recmodels.kernels.compute import Compute
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.rules.notes import describe_absent_targets, describe_unused_settings
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving.release import Release
from nightrec.recmodels.shelves.validation import check_shelf_inputs
from nightrec.recmodels.training.fits import Fit, fit_member, observe_window
from nightrec.recmodels.training.plan import TrainingPlan
from nightrec.recmodels.training.shelf_fits import fit_shelf
from nightrec.recmodels.training.walk_forward import WindowSplit, run_walk_forward
from nightrec.schemas import DataError, columns, dates
from nightrec.schemas.config import RecommenderConfig

_logger = logging.getLogger("nightrec.train")


class AttributeFrames(NamedTuple):
    """The user and item tables, with every column as text, each sorted by its id."""

    users: pl.DataFrame | None = None
    items: pl.DataFrame | None = None


def train_in_memory(
    events: pl.DataFrame,
    as_of: datetime,
    config: RecommenderConfig,
    compute: Compute,
    frames: AttributeFrames | None = None,
) -> Release:
    """Train, select and evaluate the members, and fit the shelves.

    Args:
        events: A frame with the columns of stored events.
        as_of: The cutoff. Events at or after it are ignored.
        config: The models, list rules and shelves.
        compute: The threads and device to use.
        frames: The current attribute tables, if any.

    Raises:
        DataError: If no positive event is before `as_of`.
    """
    frames = frames or AttributeFrames()
    past_events = events.filter((pl.col(columns.TIME) < as_of).fill_null(True))
    if past_events.is_empty():
        raise DataError("No event is before `as_of`.", hint="Give a later date, or leave it out.")
    log = require_positive_events(EventLog.from_frame(past_events, config.events, config.seed))
    check_shelf_inputs(config, log)
    plan = TrainingPlan.from_config(config)
    policy = Policy.from_tables(config, log, frames.users, frames.items)

    def build_split(window: Window) -> WindowSplit[Fold, Holdout, Fit]:
        tables = _build_tables(frames, config, log, window)
        fold = Fold.from_log(log, tables, window.start, window.time_scale)
        return WindowSplit(window, fold, Holdout.from_window(log, fold, window, config))

    with threadpool_limits(compute.threads):  # BLAS rounds differently with more threads.
        splits = run_walk_forward(
            plan,
            plan_windows(log, to_epoch_days(as_of), config),
            build_split,
            partial(fit_member, compute=compute),
            lambda _, member_class, holdout, fits: observe_window(
                member_class, holdout, fits, compute
            ),
        )
    output = run_post_training_steps(
        splits,
        config.shelves,
        score=lambda split: score_models(split.holdout, split.fits, policy, compute),
        select=lambda scores, final: select_model(
            scores, final.fits, config.lists.preference, config.models.use
        ),
        evaluate=lambda test, scores, selection: measure_models(
            test.holdout, test.fits, scores, selection, policy, compute
        ),
        select_for_sessions=lambda split, selection: select_session_model(
            log, split.fold, split.fits, policy, selection, split.window.end, compute
        ),
        evaluate_sessions=lambda test, selection, sessions: measure_sessions(
            log, test.fold, test.fits, policy, selection, test.window.end, sessions, compute
        ),
        fit_shelf=lambda name, final: fit_shelf(name, log, final.fold, final.fits, policy, compute),
    )
    sessions = output.sessions
    fits = sessions.filter_fits(output.final.fits) if sessions else output.final.fits
    current_tables = _build_tables(frames, config, log, output.final.window)
    for note in [
        *describe_unused_settings(config, log.item_ids, current_tables),
        *describe_absent_targets(log),
        *collect_fit_notes(fits),
    ]:
        _logger.info(note)
    day = dates.to_local_date(as_of, config.timezone)
    fold = output.final.fold
    statistics = fold.compute_statistics(compute)
    release = Release.from_fits(
        output.selection.model, fits, fold, statistics, policy, day, output.shelves
    )
    trained_through = as_of if log.has_timestamps else None
    records = build_model_records(plan, fits, output.selection, output.evaluation, trained_through)
    session_record = sessions.get_record(fits) if sessions else None
    return replace(release, records=records, session_record=session_record)


def _build_tables(
    frames: AttributeFrames, config: RecommenderConfig, log: EventLog, window: Window
) -> AttributeTables:
    """Build the attribute tables at the start of `window`.

    `frames` contains current values, so only static columns are used at earlier cutoffs.
    """
    is_final = window.stage == "final"
    item_table = None
    if frames.items is not None and config.items:
        if is_final:
            item_table = build_item_table(frames.items, config.items, listed=True)
        else:
            known_item_ids = log.item_ids.filter(log.item_first_seen_times < window.start)
            item_table = build_static_item_table(frames.items, config.items, known_item_ids)
    user_table = None
    if frames.users is not None and config.users:
        if is_final:
            user_table = build_user_table(frames.users, config.users)
        else:
            known_user_ids = log.user_ids.filter(log.user_first_seen_times < window.start)
            user_table = build_static_user_table(frames.users, config.users, known_user_ids)
    return AttributeTables(item_table, user_table)
