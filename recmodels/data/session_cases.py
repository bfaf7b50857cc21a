"""Evaluation cases from a window's sessions: a prefix as the query, and the rest as targets."""

from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data.event_log import EventLog
from nightrec.recmodels.data.fold import Fold
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.data.vocabulary import UNKNOWN, lookup_indices
from nightrec.recmodels.kernels import to_canonical_csr
from nightrec.schemas import ModelConfig

_MAX_CASES = 2000
_MAX_SAMPLED_USERS = 100_000  # Most users have no session with two items.
_MAX_CASES_PER_USER = 5  # Otherwise a crawler could supply most of the cases.


class SessionCases(NamedTuple):
    """A sample of sessions, each split in time.

    Attributes:
        queries: An anonymous user for each session, whose history is the session's prefix.
        truth: The session's later items.
    """

    queries: UserBatch
    truth: GroundTruth


def sample_session_cases(
    log: EventLog, fold: Fold, end_day: float, config: ModelConfig
) -> SessionCases:
    """Sample the sessions with two or more distinct items, from the fold's cutoff to `end_day`.

    The first half of a session's distinct items, rounded up, is the prefix. An item that is not in
    `fold` is dropped from a prefix, as in a query, and counts as a miss among the targets.

    Args:
        log: All events, including those of the window.
        fold: The data before the window.
        end_day: The window's exclusive end, in epoch days.
        config: Specifies the seed, the rank cutoff and an upper bound of the sample size.
    """
    events = _sample_session_items(log, fold.users.cutoff_day, end_day, config)
    cases = events["case"].to_numpy()
    items = events["item"].to_numpy()
    is_prefix = events["is_prefix"].to_numpy()
    case_count = events["case"].n_unique()
    fold_indices = lookup_indices(fold.catalogue.ids, log.item_ids)

    is_query_event = is_prefix & (fold_indices[items] != UNKNOWN)
    queries = fold.users.create_unknown_users(fold.users.ids.clear(case_count))
    queries = queries.append_events(cases[is_query_event], fold_indices[items[is_query_event]])
    cells = (cases[~is_prefix], items[~is_prefix])
    targets = sparse.coo_array((np.ones(len(cells[0])), cells), (case_count, len(log.item_ids)))
    truth = GroundTruth.from_log_indices(
        to_canonical_csr(targets), fold_indices, fold.users.n_items, config.evaluation.k
    )
    return SessionCases(queries, truth)


def _sample_session_items(
    log: EventLog, start_day: float, end_day: float, config: ModelConfig
) -> pl.DataFrame:
    """Return the columns `case`, `item` (the log's index) and `is_prefix`, by case and time."""
    rng = np.random.default_rng(config.seed)
    active_users = np.flatnonzero(log.users.has_events_between(start_day, end_day))
    users = log.users.take(rng.permutation(active_users)[:_MAX_SAMPLED_USERS])
    sessions = users.filter_time_range(start_day, end_day).sessions
    lengths = np.diff(sessions.indptr)
    events = pl.DataFrame(
        {
            "case": rng.permutation(len(sessions)).repeat(lengths),
            "user": sessions.rows.repeat(lengths),
            "item": sessions.item,
            "time": sessions.time,
            # Simultaneous events are stored by item, which a model must not profit from.
            "tie_break": rng.permutation(len(sessions.item)),
        }
    )
    case_rank = pl.col("case").rank("dense").cast(pl.Int64)
    return (
        events.sort("case", "time", "tie_break")
        .unique(["case", "item"], keep="first", maintain_order=True)
        .filter(pl.len().over("case") > 1)
        .filter(case_rank.over("user") <= _MAX_CASES_PER_USER)
        .with_columns(case_rank - 1)
        .filter(pl.col("case") < min(config.evaluation.max_users, _MAX_CASES))
        .select("case", "item", is_prefix=(2 * pl.int_range(pl.len()) < pl.len()).over("case"))
    )
