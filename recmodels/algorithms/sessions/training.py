"""Out-of-time training examples for the session ranker."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.algorithms.sessions.features import compute_features
from nightrec.recmodels.algorithms.sessions.log import Prefixes, SessionLog
from nightrec.recmodels.algorithms.sessions.tables import SessionTables, select_positive, to_logits
from nightrec.recmodels.kernels import NO_ITEM, RankedLists, split_into_slices

_WINDOW_COUNT = 4
_MAX_TARGET_COUNT = 10  # The number of items after a prefix that count as hits.
_UNSAMPLED_RANKS = 5  # A negative at a later rank r is a training row with probability 5 / r.
_BLOCK_PREFIXES = 512


class Window(NamedTuple):
    """A cutoff for the tables, and the sampled sessions that start soon after it."""

    cutoff_day: float
    sessions: np.ndarray


class Examples(NamedTuple):
    """Training rows, grouped by prefix.

    Attributes:
        features: Shape (n_rows, n_features).
        labels: Whether the session continued with the row's candidate.
        offsets: The logit of the candidate's retrieval score, minus the logarithm of the rate at
            which its negatives were sampled. Without that term, the trees would favour low ranks.
        group_sizes: The number of rows of each prefix.
    """

    features: np.ndarray
    labels: np.ndarray
    offsets: np.ndarray
    group_sizes: np.ndarray


def plan_windows(log: SessionLog, session_count: int, rng: np.random.Generator) -> list[Window]:
    """Sample up to `session_count` sessions of two or more items, in consecutive recent windows.

    The windows hold at most the newer half of those sessions. Where the log is long enough, they
    last whole days, so that each cutoff is at the time of day of the log's own cutoff.
    """
    sessions = np.flatnonzero(np.diff(log.indptr) > 1)
    if len(sessions) < 2:
        return []
    ages = log.cutoff_day - log.time[log.indptr[sessions]]
    sorted_ages = np.sort(ages)
    idle_days = np.floor(sorted_ages[0])
    max_days = (sorted_ages[len(ages) // 2] - idle_days) / _WINDOW_COUNT
    required_days = (sorted_ages[min(session_count, len(ages) - 1)] - idle_days) / _WINDOW_COUNT
    window_days = min(np.ceil(required_days), np.floor(max_days) or max_days)
    windows = []
    for min_age, max_age in pairwise(idle_days + window_days * np.arange(_WINDOW_COUNT + 1)):
        members = sessions[(ages > min_age) & (ages <= max_age)]
        if len(members):
            sample = rng.permutation(members)[: -(-session_count // _WINDOW_COUNT)]
            windows.append(Window(log.cutoff_day - max_age, sample))
    return windows


def generate_examples(
    log: SessionLog,
    sessions: np.ndarray,
    tables: SessionTables,
    attributes: ItemAttributes,
    candidate_count: int,
    rng: np.random.Generator,
) -> Iterator[Examples]:
    """Cut each of `sessions` at a random position, and label the candidates of its prefix.

    `tables` must predate the sessions. A prefix with no hit among its candidates is omitted.
    """
    sampling_rates = np.minimum(_UNSAMPLED_RANKS / np.arange(1, candidate_count + 1), 1)
    for block in split_into_slices(len(sessions), _BLOCK_PREFIXES):
        starts = log.indptr[sessions[block]]
        stops = log.indptr[sessions[block] + 1]
        cuts = rng.integers(starts + 1, stops)
        histories = [log.item[start:cut] for start, cut in zip(starts, cuts, strict=True)]
        prefixes = Prefixes.from_lists(histories)
        retrieval = tables.retrieve_candidates(
            prefixes, attributes, candidate_count, select_positive
        )
        # Clipping repeats the session's last item, which is a target already.
        target_events = np.minimum(cuts[:, None] + np.arange(_MAX_TARGET_COUNT), stops[:, None] - 1)
        items, blend = retrieval.candidates
        labels = (items[:, :, None] == log.item[target_events][:, None]).any(axis=2)
        is_sampled = labels | (rng.random(labels.shape) < sampling_rates)
        is_sampled &= labels.any(axis=1, keepdims=True) & (items != NO_ITEM)
        offsets = (to_logits(blend) - np.log(sampling_rates))[is_sampled]
        labels = labels[is_sampled]
        group_sizes = is_sampled.sum(axis=1)
        # Moving the sampled candidates to the left lets the features skip most others.
        order = np.argsort(~is_sampled, axis=1, kind="stable")[:, : max(group_sizes.max(), 1)]
        items, blend, is_sampled = (
            np.take_along_axis(array, order, axis=1) for array in (items, blend, is_sampled)
        )
        retrieval = retrieval._replace(candidates=RankedLists(items, blend))
        features = compute_features(tables, attributes, retrieval)[:, is_sampled].T
        yield Examples(features, labels, offsets, group_sizes[group_sizes > 0])
