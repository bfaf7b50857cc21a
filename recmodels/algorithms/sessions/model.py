"""The session model, which retrieves candidates by co-visitation and orders them with trees."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field
from scipy.special import expit

from nightrec.recmodels.algorithms.boosted_trees import BoostedTrees, TreeSettings
from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.algorithms.sessions.features import compute_features
from nightrec.recmodels.algorithms.sessions.log import Prefixes, SessionLog
from nightrec.recmodels.algorithms.sessions.products import Query, gather_query
from nightrec.recmodels.algorithms.sessions.tables import (
    Selector,
    SessionTables,
    select_positive,
    to_logits,
)
from nightrec.recmodels.algorithms.sessions.training import (
    Examples,
    generate_examples,
    plan_windows,
)
from nightrec.recmodels.kernels import NO_ITEM
from nightrec.schemas import Section

_MIN_TRAINING_PREFIXES = 500  # With fewer, the fixed blend ranks the candidates.
_PREFIXES_PER_TREE = 40  # Few prefixes support only few trees.
_LEARNING_RATE = 0.2


class SessionSettings(Section):
    """The hyperparameters of `SessionModel`."""

    neighbours: int = Field(60, ge=1, le=1000)
    """The number of following items that are stored for each item and each attribute value."""
    candidates: int = Field(100, ge=1, le=2000)
    """The number of items that the ranker scores for a session."""
    trees: int = Field(100, ge=0, le=5000)
    """The maximum number of trees in the ranker. With 0, a fixed blend orders the candidates."""
    training_sessions: int = Field(16_000, ge=1)
    """The maximum number of recent sessions that the ranker is trained on."""


class SessionLists(NamedTuple):
    """The ranked continuations of a batch of prefixes. Each array has the shape (n_prefixes, k).

    Attributes:
        items: int32 item indices, best first, padded with `NO_ITEM`.
        scores: float32 scores between 0 and 1, and 0 for padding. They are not probabilities.
        cited: The item of the prefix whose co-visitation contributes most to each entry. It is
            `NO_ITEM` if only attributes, the second hop or the trend retrieved the entry.
    """

    items: np.ndarray
    scores: np.ndarray
    cited: np.ndarray


@dataclass(frozen=True, eq=False)
class SessionModel:
    """Predicts the items that a session continues with, from its items so far.

    A candidate's logit is the logarithm of its retrieval score plus the output of the trees, which
    are trained by LambdaMART (Burges 2010) on sessions that their tables had not seen.

    Attributes:
        tables: The aggregates of the whole log.
        attributes: The items' attributes.
        trees: The ranker, or None if the log has too few sessions.
        candidate_count: The number of candidates of a prefix.
    """

    tables: SessionTables
    attributes: ItemAttributes
    trees: BoostedTrees | None
    candidate_count: int

    @classmethod
    def fit(
        cls,
        log: SessionLog,
        settings: SessionSettings,
        attributes: ItemAttributes | None = None,
        seed: int = 0,
        threads: int = 1,
    ) -> Self:
        """Fit the model. The result does not depend on `threads`.

        Args:
            log: The sessions, as `SessionLog.deduplicate_items` returns them.
            settings: The hyperparameters.
            attributes: The attributes of the `log.item_count` items, if any.
            seed: The random seed.
            threads: The thread budget.
        """
        attributes = attributes or ItemAttributes.from_arrays(log.item_count)
        trees = _fit_trees(log, settings, attributes, seed, threads) if settings.trees else None
        tables = SessionTables.from_log(log, attributes, settings.neighbours)
        return cls(tables, attributes, trees, settings.candidates)

    def rank(self, prefixes: Prefixes, k: int, select: Selector = select_positive) -> SessionLists:
        """Return the `k` best continuations of each of `prefixes`, never one of its own items.

        Memory is about 50 kB for each prefix, so pass a few hundred at a time.

        Args:
            prefixes: The sessions so far. An empty prefix gets the trending items.
            k: The list length.
            select: The eligibility filter, such as `Request.top`. It receives prefixes x items
                scores with unsorted indices, and the number of candidates to select.
        """
        count = max(k, self.candidate_count)
        retrieval = self.tables.retrieve_candidates(prefixes, self.attributes, count, select)
        candidates, blend = retrieval.candidates
        logits = to_logits(blend)
        if self.trees is not None:
            features = compute_features(self.tables, self.attributes, retrieval)
            rows = features.reshape(len(features), -1).T
            logits += self.trees.predict_logits(rows).reshape(logits.shape)
        logits[candidates == NO_ITEM] = -np.inf
        order = np.argsort(-logits, axis=1, kind="stable")[:, :k]
        items = np.take_along_axis(candidates, order, axis=1)
        scores = expit(np.take_along_axis(logits, order, axis=1))
        return SessionLists(items, scores, self._find_cited_items(retrieval.history, items))

    def _find_cited_items(self, history: Query, items: np.ndarray) -> np.ndarray:
        prefix_count, length = history.rows.shape
        by_position = Query(history.rows.reshape(-1, 1), history.weights.reshape(-1, 1))
        terms = gather_query(by_position, self.tables.transitions, items.repeat(length, axis=0))
        terms = terms.reshape(prefix_count, length, items.shape[1])
        cited = np.take_along_axis(history.rows, terms.argmax(axis=1), axis=1)
        cited[terms.max(axis=1) == 0] = NO_ITEM
        return cited


def _fit_trees(
    log: SessionLog, settings: SessionSettings, attributes: ItemAttributes, seed: int, threads: int
) -> BoostedTrees | None:
    """Train the ranker on the sessions after several inner cutoffs, if there are enough."""
    rng = np.random.default_rng(seed)
    windows = plan_windows(log, settings.training_sessions, rng)
    if sum(len(window.sessions) for window in windows) < _MIN_TRAINING_PREFIXES:
        return None
    blocks: list[Examples] = []
    for cutoff_day, sessions in windows:
        tables = SessionTables.from_log(
            log.select_events_before(cutoff_day), attributes, settings.neighbours
        )
        blocks += generate_examples(log, sessions, tables, attributes, settings.candidates, rng)
    examples = Examples(*map(np.concatenate, zip(*blocks, strict=True)))
    prefix_count = len(examples.group_sizes)
    if prefix_count < _MIN_TRAINING_PREFIXES:
        return None
    tree_count = min(settings.trees, prefix_count // _PREFIXES_PER_TREE)
    return BoostedTrees.fit_ranker(
        examples.features,
        examples.labels,
        examples.group_sizes,
        examples.offsets,
        TreeSettings(trees=tree_count, learning_rate=_LEARNING_RATE),
        seed,
        threads,
    )
