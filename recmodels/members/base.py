"""`Member`, the interfaces that it combines, and the arguments that its methods receive.

Each interface has one responsibility and default methods, so overriding a hook is optional.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import polars as pl
from scipy import sparse

from nightrec.recmodels.data import Fold, Stage, UserBatch
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import Compute, gather_entries
from nightrec.recmodels.kernels.top_k import Pairs, RankedLists, select_top_k, split_user_blocks
from nightrec.recmodels.members.persistence import Persistent, Versioned
from nightrec.recmodels.members.values import (
    Between,
    Feature,
    IndexMapping,
    MemberExplanation,
    Size,
)
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.rules.reasons import Reasons
from nightrec.schemas import Metrics, ModelConfig, Section

Role = Literal["baseline", "generator", "features", "ranker", "cold_start", "session"]
LIST_PRODUCING_ROLES: tuple[Role, ...] = ("baseline", "generator", "ranker")
FEATURE_PRODUCING_ROLES: tuple[Role, ...] = ("generator", "features")

type ScoreMatrix = np.ndarray | sparse.csr_array  # Users x items.

# A block of users is small enough for a member to return dense scores: 128 MiB of float32.
_MAX_BLOCK_USERS = 512
_MAX_BLOCK_CELLS = 1 << 25


@dataclass(frozen=True)
class Context:
    """The inputs of `Member.fit` other than `fold` and `settings`.

    Attributes:
        stage: The stage of the window after the cutoff. Only the fit of a ranker or of a session
            member may depend on it, since other fits are cached across stages.
        seed: The seed for all random draws.
        compute: The threads and the device that the fit may use.
        upstream: The fitted members that the member depends on, by name.
        start: An earlier fit to warm-start from, as `carried` returned it.
        evidence: The result of `observe` for each earlier window, oldest first.
        on_check: A callback for each validation loss, which raises an error to prune the fit.
    """

    stage: Stage = "final"
    seed: int = 0
    compute: Compute = field(default_factory=Compute)
    upstream: Mapping[str, Member] = field(default_factory=dict)
    start: Member | None = None
    evidence: Sequence[pl.DataFrame] = ()
    on_check: Callable[[float], None] | None = None


@dataclass(frozen=True, eq=False)
class Request:
    """A batch of users to recommend for, with the rules and members that generate their lists.

    A request caches intermediate results, which all members reuse for the same batch.

    Attributes:
        fold: The fold, restricted to the batch.
        rules: The rules that the lists must obey.
        members: The fitted members by name, in training order.
    """

    fold: Fold
    rules: Rules
    members: Mapping[str, Member]
    _cache: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def users(self) -> UserBatch:
        """The users of the request and their histories."""
        return self.fold.users

    def member[M: Member](self, member_class: type[M]) -> M:
        """Return the fitted instance of `member_class`, which the caller must list in `needs`."""
        member = self.members[member_class.name]
        assert isinstance(member, member_class)
        return member

    def get_scores(self, member: Scorer) -> ScoreMatrix:
        """Return `member.score(self)` from the cache. The caller must not modify the result."""
        return self.memoize(member, lambda: member.score(self))

    def top(
        self, scores: ScoreMatrix, k: int, among: np.ndarray | None = None, floor: float = 0
    ) -> RankedLists:
        """Select each user's highest-scoring items that the rules allow.

        Args:
            scores: Users x items, or users x `among`.
            k: The length of each list.
            among: The item index of each column of `scores`. By default, all items.
            floor: An item must score more than this to be listed.

        Returns:
            Users x `k` item indices and scores, best first, padded with `NO_ITEM`.
        """
        excluded = self.rules.get_excluded_items(self.users)
        mask = self.rules.build_mask(self.users)
        return select_top_k(scores, k, excluded, mask, floor, among)

    def select_from_shared_ranking(self, ranking: RankedLists, k: int) -> RankedLists:
        """Select each user's first `k` allowed items of a one-row `ranking`, with no cap."""
        rules = replace(self.rules, length=k, cap=None)
        return rules.select_from_shared_ranking(self.users, ranking)

    def memoize[Value](self, key: Hashable, compute_value: Callable[[], Value]) -> Value:
        """Return the value cached under `key`, calling `compute_value` the first time."""
        if key not in self._cache:
            self._cache[key] = compute_value()
        return self._cache[key]

    def take(self, rows: np.ndarray | slice) -> Request:
        """Return a request for the users at `rows`, with an empty cache."""
        return Request(self.fold.take(rows), self.rules, self.members)

    def with_rules(self, **changes: Any) -> Request:
        """Return a copy with `changes` applied to `rules`. The copy shares this request's cache."""
        return replace(self, rules=replace(self.rules, **changes))

    def map_blocks[Value](
        self, function: Callable[[Request, slice], Value], compute: Compute, width: int = 0
    ) -> list[Value]:
        """Apply `function` to blocks of at most `_MAX_BLOCK_USERS` users.

        A block is also limited to `_MAX_BLOCK_CELLS` scores, to bound dense matrices.

        Args:
            function: Takes a block's request, and the block's rows in this request.
            compute: The threads to run the blocks on.
            width: The number of scores for each user. By default, the number of items.

        Returns:
            The result for each block, in order.
        """
        width = width or self.users.n_items
        max_cells = min(_MAX_BLOCK_USERS * width, _MAX_BLOCK_CELLS)
        blocks = split_user_blocks(len(self.users), width, max_cells)
        return compute.map(lambda rows: function(self.take(rows), rows), blocks)


class WindowObserver(Versioned):
    """The interface for learning from the windows before a cutoff.

    Attributes:
        needs: The names of the members that must be fitted first. Each is the `name` of a
            registered member, such as "slim". `fit` reads them from `context.upstream`, and other
            methods through `request.member`.
    """

    needs: ClassVar[tuple[str, ...]] = ()

    @staticmethod
    def observe(request: Request, truth: GroundTruth) -> pl.DataFrame:
        """Compute evidence for later fits from a block of users in a completed window.

        Args:
            request: The users, with their histories at the start of the window.
            truth: The users' positive interactions during the window.

        Returns:
            A frame with any schema. The frames of a window's blocks are concatenated into one
            element of `context.evidence`.
        """
        return pl.DataFrame()

    @classmethod
    def get_evidence_key(cls) -> Hashable | None:
        """Return a key shared by classes with the same `observe`, or None if not overridden."""
        return cls.observe if _is_method_overridden(cls, WindowObserver, "observe") else None


class Trainable(ABC):
    """The interface for planning, fitting and tuning.

    Attributes:
        Settings: The schema of the config section `[models.NAME]`.
        search_space: The values to tune over, by setting.
        always_tuned: If False, the member is tuned only when listed in `tuning.models`.
        automatic: Whether training all of `needs` adds the member, regardless of `models.use`.
        essential: Whether a failure of the member fails the run.
        optional: Whether screening may skip the member if the lists do not improve. Set for an
            expensive fit.
        imports: Slow modules to import before fits run concurrently.
    """

    Settings: ClassVar[type[Section]] = Section
    search_space: ClassVar[Mapping[str, Between | Sequence[Any]]] = {}
    always_tuned: ClassVar[bool] = True
    automatic: ClassVar[bool] = False
    essential: ClassVar[bool] = False
    optional: ClassVar[bool] = False
    imports: ClassVar[tuple[str, ...]] = ()

    @classmethod
    @abstractmethod
    def fit(cls, fold: Fold, settings: Any, context: Context) -> Self:
        """Fit the model on the events before the fold's cutoff, without modifying the arguments.

        Args:
            fold: The training data.
            settings: An instance of `Settings`.
            context: The seed, the threads, upstream members and evidence.

        Raises:
            TooLittleDataError: If the data is insufficient. The member is then dropped.
            TrainingError: If training diverges.
        """

    @classmethod
    def is_applicable(cls, config: ModelConfig) -> bool:
        """Return whether the member belongs in the training plan under `config`."""
        return True

    @classmethod
    def memory(cls, size: Size, settings: Any) -> dict[str, float]:
        """Estimate a fit's peak memory in bytes, keyed by the setting that controls each term."""
        return {}

    def carried(self, moves: IndexMapping) -> Self | None:
        """Return this fit reindexed for a later fold, which receives it as `context.start`.

        Args:
            moves: The index mapping: the index in this fit's fold of each user and item of the
                later fold.

        Returns:
            The reindexed member, or None if it does not support a warm start.
        """
        return None

    @classmethod
    def supports_warm_start(cls) -> bool:
        """Return whether the class implements `carried`."""
        return _is_method_overridden(cls, Trainable, "carried")


class Scorer(Versioned):
    """The interface for scoring items, generating candidates and computing ranker features.

    Implement `score`, or avoid a score for every item with `candidates` and `pair_scores`.

    Attributes:
        quota: The number of candidates that a generator proposes for a list of 20 items. The
            larger quota also wins a tie in model selection.
        personal: Whether users with no positive interaction receive the fallback list instead.
    """

    quota: ClassVar[int] = 20
    personal: ClassVar[bool] = True

    def score(self, request: Request) -> ScoreMatrix:
        """Score all items for the request's users.

        Returns:
            Users x items, dense or sparse. An item that scores zero or less is not proposed.
        """
        raise NotImplementedError(
            f"{self.name} must implement `score`, or `candidates` and `pair_scores`."
        )

    def candidates(self, request: Request, k: int) -> RankedLists:
        """Return each user's best `k` items that the rules allow, as `request.top` does."""
        return request.top(request.get_scores(self), k)

    def pair_scores(self, request: Request, pairs: Pairs) -> np.ndarray:
        """Return the score of each user-item pair in `pairs`, of shape (pairs,)."""
        return gather_entries(request.get_scores(self), *pairs)

    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        """Compute the ranker features of each user-item pair in `pairs`.

        The defaults are the log score, and its difference from the user's maximum among `pairs`.
        """
        log_score = Feature.from_scores(self.name, self.pair_scores(request, pairs))
        user_maxima = np.full(len(request.users), -np.inf, np.float32)
        np.maximum.at(user_maxima, pairs.rows, log_score.values)
        relative_scores = log_score.values - user_maxima[pairs.rows]
        return [log_score, Feature(f"{self.name}_gap_to_best", relative_scores, is_monotonic=True)]

    def similar(self, items: np.ndarray) -> sparse.csr_array | None:
        """Return the similarities of `items` to their neighbours, or None if unsupported.

        The shape is `len(items)` x all items. For each item, the last member in training order
        with a non-empty row supplies the similar items.
        """
        return None


class Explainer(Versioned):
    """The interface for reasons in published rows, and for `nightrec explain`.

    Attributes:
        reason: The reason of every row, unless `reasons` is overridden. One of
            `rules.reasons.CLAIMS` is verified against the log. Any other text is published as is.
        explains: The keys of `explain`'s values, each with its value when the member is absent.
    """

    reason: ClassVar[str] = ""
    explains: ClassVar[Mapping[str, Any]] = {}

    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        """Return a reason for each of `pairs`, citing only items in `request.rules.citable`."""
        return Reasons.from_text(self.reason or f"proposed by {self.name}", len(pairs.rows))

    def explain(self, request: Request, item: int) -> MemberExplanation | None:
        """Explain the score of the item at index `item`, for a request with one user."""
        return None


class Reportable:
    """The interface for a member's record in the manifest and the report.

    Attributes:
        about: A one-sentence, non-technical description of the member, for the report.
        simple: Whether the member is a simple baseline, which other members must outperform.
    """

    about: ClassVar[str] = ""
    simple: ClassVar[bool] = False

    def compute_metrics(self, holdout: Holdout) -> Metrics:
        """Compute additional test metrics on `holdout`, besides the member's ranking metrics."""
        return {}

    def get_fitted_settings(self) -> dict[str, Any]:
        """Return the settings that the fit selected, for the manifest's `settings`."""
        return {}

    def get_details(self) -> dict[str, Any]:
        """Return additional JSON-serializable values, for the manifest's `details`."""
        return {}


class Member(Persistent, Trainable, WindowObserver, Scorer, Explainer, Reportable):
    """A model as fitted at one cutoff. Its annotated fields are its immutable state.

    Most members define only `name`, `about`, `Settings`, `fit` and `score`. The base classes
    document the optional hooks. A member's output for a user must not depend on the other users
    in the request.

    Attributes:
        role: The member's use in the pipeline: "baseline", "generator", "features", "ranker",
            "cold_start" or "session". Each role has a base class that sets this attribute.
    """

    role: ClassVar[Role] = "generator"

    @classmethod
    def parse_settings(cls, config: ModelConfig) -> Section:
        """Validate the member's section of `config` as its `Settings`.

        Raises:
            pydantic.ValidationError: If a key is unknown or a value is invalid.
        """
        return cls.Settings.model_validate(getattr(config.models, cls.name, {}))


def _is_method_overridden(subclass: type, interface: type, method_name: str) -> bool:
    """Return whether `subclass` resolves `method_name` to a class other than `interface`."""
    return next(base for base in subclass.__mro__ if method_name in vars(base)) is not interface
