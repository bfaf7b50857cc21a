"""The base class of the rankers, and their training examples."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple, Self, override

import numpy as np
import polars as pl
from scipy import special

from nightrec.recmodels.data import Fold
from nightrec.recmodels.data.ground_truth import GroundTruth
from nightrec.recmodels.kernels import (
    NO_ITEM,
    Pairs,
    RankedLists,
    gather_list_values,
    select_top_candidates,
)
from nightrec.recmodels.members.base import Context, Member, Request
from nightrec.recmodels.members.candidates import Candidates, generate_candidates
from nightrec.recmodels.members.values import Feature
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.reasons import Reasons, dispatch_reasons
from nightrec.schemas import TooLittleDataError
from nightrec.schemas.lists import ListsConfig

NEGATIVE_SAMPLING_RATE = 0.2
MISSING_FEATURE_VALUE = -1e9  # Replaces NaN for the trees. It is below every real value.
_VALIDATION_USER_FRACTION = 0.12  # For early stopping.
_MIN_TRAINING_ROWS_PER_LABEL = 100
_MIN_VALIDATION_ROWS_PER_LABEL = 10
_MINUTES_PER_DAY = 1440
_TOO_FEW_EXAMPLES_NOTE = "Too few users return to train the rankers, so they are dropped."

# The columns of the evidence that are not features. The parentheses prevent name collisions.
_LABEL = "(label)"
_WEIGHT = "(weight)"
_USER = "(user)"
_IS_VALIDATION = "(is_validation)"

type Split = Literal["training", "validation", "all"]


class LabelledRows(NamedTuple):
    """Training rows for a ranker.

    Attributes:
        frame: A column for each feature.
        labels: Whether the user interacted with the candidate in the window.
        weights: The reciprocal of the user's ideal DCG.
        groups: An integer id for each combination of user and window.
    """

    frame: pl.DataFrame
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    @classmethod
    def from_rows(cls, rows: pl.DataFrame, feature_names: list[str]) -> Self:
        """Select `feature_names` and the labels from rows that `Ranker.observe` returned."""
        return cls(
            frame=rows.select(feature_names),
            labels=rows[_LABEL].to_numpy(),
            weights=rows[_WEIGHT].to_numpy(),
            groups=rows[_USER].rle_id().to_numpy(),
        )


@dataclass(frozen=True, eq=False)
class TrainingExamples:
    """The candidates at earlier cutoffs, each labelled from the window after its cutoff.

    Attributes:
        rows: The evidence of all windows, oldest first.
        features: The features that every window and the current cutoff have, with one dtype.
    """

    rows: pl.DataFrame
    features: list[Feature]

    @classmethod
    def from_evidence(cls, fold: Fold, context: Context) -> Self:
        """Build the examples by concatenating the windows of `context.evidence`.

        Raises:
            TooLittleDataError: If there is no evidence, or a label has fewer than
                `_MIN_TRAINING_ROWS_PER_LABEL` training rows or `_MIN_VALIDATION_ROWS_PER_LABEL`
                validation rows.
        """
        if not context.evidence:
            raise TooLittleDataError(_TOO_FEW_EXAMPLES_NOTE)
        probe = probe_features(fold, context.upstream)
        dtypes = probe.frame.schema
        window_schemas = [window.schema for window in context.evidence]
        features = [
            feature
            for feature in probe.all_features
            if all(schema.get(feature.name) == dtypes[feature.name] for schema in window_schemas)
        ]
        columns = [*(feature.name for feature in features), _LABEL, _WEIGHT, _USER, _IS_VALIDATION]
        examples = cls(pl.concat(window.select(columns) for window in context.evidence), features)
        if (
            examples._count_minority_label("training") < _MIN_TRAINING_ROWS_PER_LABEL
            or examples._count_minority_label("validation") < _MIN_VALIDATION_ROWS_PER_LABEL
        ):
            raise TooLittleDataError(_TOO_FEW_EXAMPLES_NOTE)
        return examples

    @property
    def feature_names(self) -> list[str]:
        """The names of `features`."""
        return [feature.name for feature in self.features]

    def select_split(self, split: Split, feature_names: list[str] | None = None) -> LabelledRows:
        """Return the rows of `split`, with the columns `feature_names` or by default all features.

        `split` is "training", "validation" or "all". All rows of a group are in the same split.
        """
        flags = {"training": [False], "validation": [True], "all": [False, True]}[split]
        rows = self.rows.filter(pl.col(_IS_VALIDATION).is_in(flags))
        return LabelledRows.from_rows(rows, feature_names or self.feature_names)

    def _count_minority_label(self, split: Split) -> int:
        return int(np.bincount(self.select_split(split).labels, minlength=2).min())


class Ranker(Member):
    """A member that orders the generators' candidates by all members' features.

    Implement `fit` and `predict_logits`. A fit must learn only from `context.evidence`, through
    `TrainingExamples`. `fold` and `context.upstream` only determine which features exist.
    """

    role = "ranker"

    @staticmethod
    @override
    def observe(request: Request, truth: GroundTruth) -> pl.DataFrame:
        """Label the candidates by `truth`, and sample the negatives at `NEGATIVE_SAMPLING_RATE`.

        Users with no positive candidate carry no information about the order, and are omitted.
        Each ranker that was fitted before the window adds a column of out-of-time logits.
        """
        candidates = generate_candidates(request)
        users = request.users
        cutoff_minute = abs(int(users.cutoff_day * _MINUTES_PER_DAY))
        random = np.random.default_rng([cutoff_minute, int(users.rows[0])])
        is_candidate = candidates.items != NO_ITEM
        is_hit = gather_list_values(truth.items, candidates.items) > 0
        labels = is_hit[is_candidate]
        user_rows = np.nonzero(is_candidate)[0]
        is_sampled = labels | (random.random(len(labels)) < NEGATIVE_SAMPLING_RATE)
        is_sampled &= is_hit.any(axis=1)[user_rows]
        is_validation_user = random.random(len(users)) < _VALIDATION_USER_FRACTION

        frame = candidates.frame.filter(is_sampled)
        sampled_rows = user_rows[is_sampled]
        columns = {
            _WEIGHT: (1 / truth.compute_ideal_dcg())[sampled_rows],
            _USER: users.rows[sampled_rows],
            _IS_VALIDATION: is_validation_user[sampled_rows],
        }
        for member in request.members.values():
            if isinstance(member, Ranker):
                columns[get_logit_column(member.name)] = member.predict_logits(frame)
        columns[_LABEL] = labels[is_sampled]
        return frame.with_columns(**columns)

    @abstractmethod
    def predict_logits(self, frame: pl.DataFrame) -> np.ndarray:
        """Predict a logit for each row of features in `frame`, without using other rankers."""

    def compute_candidate_logits(
        self, candidates: Candidates, members: Mapping[str, Member]
    ) -> np.ndarray:
        """Compute the final logit of each row of `candidates.frame`.

        Override this method to combine `predict_logits` with other rankers among `members`.
        """
        return self.predict_logits(candidates.frame)

    def get_ablated_variants(self) -> dict[str, Ranker]:
        """Return ablated variants of the ranker, keyed by the name of the removed component.

        The variants are used to report the gain of each component.
        """
        return {}

    def get_candidate_logits(
        self, candidates: Candidates, members: Mapping[str, Member]
    ) -> np.ndarray:
        """Return `compute_candidate_logits`, cached in `candidates`."""
        if self.name not in candidates.logits:
            candidates.logits[self.name] = self.compute_candidate_logits(candidates, members)
        return candidates.logits[self.name]

    def rank_candidates(
        self, candidates: Candidates, members: Mapping[str, Member], k: int
    ) -> RankedLists:
        """Return each user's best `k` candidates. The scores are the sigmoids of the logits."""
        probabilities = special.expit(self.get_candidate_logits(candidates, members).astype(float))
        return select_top_candidates(candidates.items, candidates.to_matrix(probabilities), k)

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        return self.rank_candidates(generate_candidates(request), request.members, k)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        """Return each pair's reason from the generator with the lowest ratio of rank to quota."""
        sources = generate_candidates(request).sources
        relative_ranks = []
        for proposals in sources.values():
            is_match = proposals[pairs.rows] == pairs.items[:, None]
            relative_rank = (is_match.argmax(axis=1) + 1) / proposals.shape[1]
            relative_ranks.append(np.where(is_match.any(axis=1), relative_rank, np.inf))
        providers = [partial(request.members[name].reasons, request) for name in sources]
        return dispatch_reasons(pairs, np.argmin(relative_ranks, axis=0), providers)


def probe_features(fold: Fold, upstream: Mapping[str, Member]) -> Candidates:
    """Generate the first user's candidates, to find the features that `upstream` provides."""
    rules = Rules.from_settings(fold, ListsConfig(repeats=True, keep_stopped=True))
    return generate_candidates(Request(fold.take(slice(1)), rules, upstream), extra_item=0)


def get_logit_column(ranker_name: str) -> str:
    """Return the name of the evidence column with the out-of-time logits of `ranker_name`."""
    return f"(logit of {ranker_name})"


def to_feature_matrix(frame: pl.DataFrame, feature_names: list[str]) -> np.ndarray:
    """Return the columns `feature_names` of `frame` as a column-major float32 matrix.

    NaN is replaced by `MISSING_FEATURE_VALUE`.
    """
    columns = np.array([frame.get_column(name).to_numpy() for name in feature_names], np.float32)
    return np.fmax(columns, MISSING_FEATURE_VALUE, out=columns).T
