"""The built-in session member, which predicts how a visit continues."""

import math
from dataclasses import replace
from typing import Self, override

import numpy as np
from scipy import sparse

from nightrec.recmodels.algorithms.boosted_trees import BoostedTrees
from nightrec.recmodels.algorithms.sessions.attributes import ItemAttributes
from nightrec.recmodels.algorithms.sessions.log import MAX_EVENT_COUNT, Prefixes, SessionLog
from nightrec.recmodels.algorithms.sessions.model import SessionLists, SessionModel, SessionSettings
from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import NO_ITEM, RankedLists, gather_entries, to_canonical_csr
from nightrec.recmodels.members import (
    Context,
    IndexMapping,
    Member,
    MemberExplanation,
    Pairs,
    Request,
    SessionMember,
    Size,
)
from nightrec.recmodels.rules.reasons import DESCRIBED_LIKE, OFTEN_FOLLOWS, Reasons
from nightrec.schemas import TooLittleDataError

_MIN_SESSIONS = 200  # With two or more distinct items.
# The size of the ranker that is evaluated, as fractions of the final ranker's settings.
_EVALUATION_SESSION_FRACTION = 0.25
_EVALUATION_TREE_FRACTION = 0.4
# Peak memory in bytes, for each unit.
_BYTES_PER_EVENT = 60  # Sorting the whole log into sessions.
_BYTES_PER_FITTED_EVENT = 100
_BYTES_PER_TABLE_ENTRY = 100
_BYTES_PER_TRAINING_SESSION = 15_000


class SessionModelMember(SessionMember):
    """Ranks the items that continue a `history`, by co-visitation and boosted trees.

    The trees take over 90% of a fit, so only the final fit trains them at full size. The validation
    fit trains a smaller ranker, which the test fit reuses with new tables.

    Attributes:
        model: The tables and the ranker. They contain no user id and no individual session.
    """

    model: SessionModel

    name = "session"
    about = "What visitors open next, after the items of the current visit."
    Settings = SessionSettings
    explains = {"session_score": None}

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: SessionSettings, context: Context) -> Self:
        if not fold.has_timestamps:
            raise TooLittleDataError  # A log with no times needs no note.
        if not fold.has_sessions:
            raise TooLittleDataError(
                f"{cls.name} is skipped, since the log's times do not order the events of a visit."
            )
        # The batch is copied, so that the fold does not retain its cached sessions.
        log = SessionLog.from_users(replace(fold.users), fold.time_scale).deduplicate_items()
        if np.count_nonzero(np.diff(log.indptr) > 1) < _MIN_SESSIONS:
            raise TooLittleDataError(
                f"{cls.name} is skipped, since under {_MIN_SESSIONS} early sessions have two items."
            )
        attributes = ItemAttributes.from_catalogue(fold.catalogue)
        if context.stage != "final":
            if trees := cls._get_reusable_trees(context.start, attributes):
                blend = SessionModel.fit(log, settings.model_copy(update={"trees": 0}), attributes)
                return cls(replace(blend, trees=trees))
            settings = _reduce_ranker_settings(settings)
        threads = context.compute.threads
        return cls(SessionModel.fit(log, settings, attributes, context.seed, threads))

    @override
    def carried(self, moves: IndexMapping) -> Self:
        """Return this fit unchanged. A later fit reads only the trees, which have no item index."""
        return self

    @classmethod
    @override
    def memory(cls, size: Size, settings: SessionSettings) -> dict[str, float]:
        fitted_event_count = min(size.events, MAX_EVENT_COUNT)
        log_bytes = _BYTES_PER_EVENT * size.events + _BYTES_PER_FITTED_EVENT * fitted_event_count
        entry_count = min(size.items, fitted_event_count) * settings.neighbours
        session_count = min(settings.training_sessions, size.events // 2)
        return {
            "neighbours": log_bytes + _BYTES_PER_TABLE_ENTRY * entry_count,
            "training_sessions": _BYTES_PER_TRAINING_SESSION * session_count,
        }

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        lists = self._get_lists(request, k)
        return RankedLists(lists.items[:, :k], lists.scores[:, :k])

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        """Cite the history item that most often led to each item, or else the newest one."""
        lists = self._get_lists(request)
        is_citable = np.append(request.rules.citable, False)  # The last element is for `NO_ITEM`.
        reasons = Reasons.from_text(DESCRIBED_LIKE, len(pairs.rows))
        indptr, items = self.get_prefixes(request.users)
        citable_prefixes = Prefixes(indptr, np.where(is_citable[items], items, NO_ITEM))
        reasons.because[:, :1] = citable_prefixes.get_newest_items(1)[pairs.rows]

        has_citation = is_citable[lists.cited] & (lists.items != NO_ITEM)
        cells = (np.nonzero(has_citation)[0], lists.items[has_citation])
        # Offset by one, since a missing entry reads as 0.
        citations = sparse.csr_array(
            (lists.cited[has_citation] + 1, cells), request.users.liked.shape
        )
        cited_items = gather_entries(to_canonical_csr(citations), *pairs).astype(np.int32) - 1
        is_cited = cited_items != NO_ITEM
        reasons.because[is_cited, 0] = cited_items[is_cited]
        reasons.text[is_cited] = OFTEN_FOLLOWS
        return reasons

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation | None:
        if not request.users.is_appended.any():
            return None
        lists = self._get_lists(request)
        ranks = np.flatnonzero(lists.items[0] == item)
        if not len(ranks):
            return MemberExplanation({"session_score": 0.0}, "Session: it is not a candidate.")
        score = float(lists.scores[0, ranks[0]])
        sentence = f"Session: number {ranks[0] + 1} after this history, with the score {score:.3g}."
        return MemberExplanation({"session_score": score}, sentence)

    @classmethod
    def _get_reusable_trees(
        cls, start: Member | None, attributes: ItemAttributes
    ) -> BoostedTrees | None:
        """Return the trees of the earlier fit `start`, if `attributes` yields their features."""
        if not isinstance(start, cls):
            return None
        has_same_features = start.model.attributes.feature_layout == attributes.feature_layout
        return start.model.trees if has_same_features else None

    def _get_lists(self, request: Request, min_length: int = 0) -> SessionLists:
        """Return all ranked candidates of `request`, from its cache if possible."""
        length = max(min_length, request.rules.depth, self.model.candidate_count)
        return request.memoize(
            (self, request.rules.eligibility_key, length),
            lambda: self.model.rank(
                Prefixes(*self.get_prefixes(request.users)), length, request.top
            ),
        )


def _reduce_ranker_settings(settings: SessionSettings) -> SessionSettings:
    """Return `settings` with the smaller `trees` and `training_sessions` of an evaluated fit."""
    tree_count = math.ceil(_EVALUATION_TREE_FRACTION * settings.trees)
    session_count = math.ceil(_EVALUATION_SESSION_FRACTION * settings.training_sessions)
    return settings.model_copy(update={"trees": tree_count, "training_sessions": session_count})
