"""The base class of shelves, which is the interface for fitting, evaluating and serving them.

To add a kind of shelf:

1. Write a subclass of `Shelf` in a new file of this package.
2. Add the class to `_BUILT_IN_CLASSES` in `registry.py`.
3. Add its `kind` to `ShelfKind` in `schemas/lists.py`, which validates the config, and to the
   docstring of `ShelfConfig.kind` there.

A shelf keyed by user is then fitted, evaluated against its baseline, gated, published, exported and
served. Most shelves also subclass `ListGenerator`, and so rank their own rows:

    import numpy as np

    from nightrec.recmodels.ranking.list_generation import ListGenerator
    from nightrec.recmodels.rules.reasons import Reasons
    from nightrec.recmodels.shelves.base import Shelf


    class NewArrivalsShelf(Shelf, ListGenerator):
        scores: np.ndarray  # Fitted state, of shape (items,).

        kind = "new_arrivals"
        baseline = "the global list"

        @classmethod
        def fit(cls, context):
            return cls(np.nan_to_num(1 / (1 + context.fold.trends.age)).astype(np.float32))

        def rank(self, request, k):
            return request.top(np.tile(self.scores, (len(request.users), 1)), k)

        def reasons(self, request, pairs):
            return Reasons.from_text("a new arrival", len(pairs.rows))

`request.top` applies the eligibility rules and omits items whose score is not positive.
`ListGenerator` applies the other list rules.

A shelf keyed by item also sets `key` to `columns.WITH_ITEM`, overrides `get_keys` and
`build_evaluation_cases`, and is named in `_WITH_ITEM_KINDS` in `schemas/lists.py`. See `next.py`.

The context's frames of events and its `selected_fold` follow the shelf's `events`. A shelf that
reads histories when it ranks stores `settings.event_types`, for `select_event_types`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self, dataclass_transform, override

import polars as pl
from scipy import sparse

from nightrec.recmodels.data import Fold, UserBatch, codec, lookup_indices
from nightrec.recmodels.kernels import Pairs, RankedLists
from nightrec.recmodels.members import Request
from nightrec.recmodels.ranking.list_generation import (
    FALLBACK_MEMBER,
    ListGenerator,
    PublishedModel,
)
from nightrec.recmodels.rules.reasons import Reasons
from nightrec.recmodels.shelves.context import EvaluationCases, ShelfContext
from nightrec.schemas import columns


@dataclass_transform(eq_default=False)
class Shelf:
    """A kind of shelf, as fitted at one cutoff.

    A subclass becomes a frozen dataclass. Its annotated fields are its fitted state, which the
    release stores and which must identify no user. Every method has a default, for a shelf that has
    no state, is keyed by user, is its own `ListGenerator`, and is compared with the global list.

    Attributes:
        kind: The value of `kind` in the config. Required.
        baseline: A noun phrase that describes the baselines in the report. Required.
        version: The version of the stored fields. A release with another version is rejected.
        key: The column that identifies a list, unless the shelf's config has a `by`.
        takes_basket: Whether a query of a shelf keyed by `with_item_id` may have several items.
        needs_sessions: Whether a log without sessions is a config error.
        is_predictive: Whether the shelf estimates its rows. If not, the log determines them, and
            the gate accepts a shelf that is empty or below its baseline.
        scores_per_key: The minimum number of scores stored for each key, for the memory estimate.
            A greater rule depth increases the count. Zero if no scores are stored.
    """

    kind: ClassVar[str]
    baseline: ClassVar[str]
    version: ClassVar[int] = 1
    key: ClassVar[str] = columns.USER
    takes_basket: ClassVar[bool] = False
    needs_sessions: ClassVar[bool] = False
    is_predictive: ClassVar[bool] = True
    scores_per_key: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)

    @classmethod
    def fit(cls, context: ShelfContext) -> Self:
        """Fit the shelf's state, without reading any event at or after the cutoff."""
        return cls()

    def get_list_generator(self, model: PublishedModel, fold: Fold) -> ListGenerator:
        """Return the object that ranks the shelf's rows, which by default is the shelf itself.

        Args:
            model: The model that generates the main list.
            fold: The complete fold, with all its users.
        """
        assert isinstance(self, ListGenerator)
        return self

    def get_keys(self, request: Request) -> pl.Series:
        """Return the keys for which a list is published. `request` contains all users."""
        return request.users.ids

    def build_query_rows(self, fold: Fold, keys: pl.Series) -> UserBatch:
        """Return a pseudo-user for each of `keys`. Not called for a shelf keyed by user.

        By default the keys are item ids, and each row is a basket of one item.
        """
        return fold.users.create_single_item_rows(keys, lookup_indices(fold.catalogue.ids, keys))

    def build_evaluation_cases(self, context: ShelfContext, end: float) -> EvaluationCases:
        """Return rows and their ground truth, from the events between the cutoff and `end`.

        The default is known users and their positive interactions. `end` is in epoch days.
        """
        return context.build_user_cases(end)

    def build_baselines(self, context: ShelfContext) -> list[ListGenerator]:
        """Return the baseline variants. The shelf is compared with the highest-scoring variant."""
        return [PublishedModel(FALLBACK_MEMBER)]

    def save(self) -> dict[str, Any]:
        """Return the tree that the codec stores, and that `restore_shelf` reads."""
        return {"kind": self.kind, "version": self.version, "fields": codec.get_fields(self)}


@dataclass(frozen=True)
class ScoreListGenerator(ListGenerator):
    """A baseline that is defined by a scoring function.

    Attributes:
        compute_scores: Returns a request's scores, of shape (rows, items).
    """

    compute_scores: Callable[[Request], sparse.csr_array]

    @override
    def rank(self, request: Request, k: int) -> RankedLists:
        return request.top(self.compute_scores(request), k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        return Reasons.from_text("a baseline", len(pairs.rows))
