"""The meta-learner: a mixture of boosted trees, the other rankers and the prior features.

EM fits the mixture weights on each component's out-of-time predictions. A mixture retains an item
to which any component assigns a high probability, which makes the lists robust to distribution
shift between windows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Self, override

import numpy as np
import polars as pl
from pydantic import Field

from nightrec.recmodels.algorithms.boosted_trees import BoostedTrees, TreeSettings
from nightrec.recmodels.data import Fold
from nightrec.recmodels.kernels import NO_ITEM
from nightrec.recmodels.members import Between, Context, Member, Ranker
from nightrec.recmodels.members.candidates import Candidates
from nightrec.recmodels.members.ranker import (
    NEGATIVE_SAMPLING_RATE,
    LabelledRows,
    TrainingExamples,
    get_logit_column,
    to_feature_matrix,
)

_INITIAL_PRIOR_FEATURE_WEIGHT = 0.2  # The prior features' total mixture weight without evidence.
_EM_STEP_COUNT = 20
_MAX_ABSOLUTE_LOGIT = 60  # Keeps the exponential finite and positive.


class StackSettings(TreeSettings):
    """The section `[models.stack]`. Strong regularization keeps the trees from memorizing items."""

    leaf_rows: int = Field(300, ge=1)
    l2: float = Field(50.0, ge=0)


class StackMember(Ranker):
    """Ranks the candidates by a mixture of its components' softmax distributions.

    Attributes:
        member_names: The upstream members that the stack was fitted with.
        feature_names: The numeric features, in the input column order of `trees`.
        trees: The boosted trees, which are the component that the stack itself fits.
        ranker_weights: The mixture weight of each ranker. The key for `trees` is the stack's name.
        prior_features: The mixture weight of each feature that has `is_prior` set.
    """

    member_names: list[str]
    feature_names: list[str]
    trees: BoostedTrees
    ranker_weights: dict[str, float]
    prior_features: dict[str, float]

    name = "stack"
    about = "A learned mixture of all the other models."
    version = 2
    renamed_fields = {
        2: {
            "members": "member_names",
            "inputs": "feature_names",
            "rankers": "ranker_weights",
            "anchors": "prior_features",
        }
    }
    Settings = StackSettings
    search_space = {
        "learning_rate": Between(0.03, 0.3),
        "leaf_rows": [30, 100, 300, 1000],
        "l2": Between(3, 500),
        "feature_share": Between(0.1, 1.0),
    }

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: StackSettings, context: Context) -> Self:
        examples = TrainingExamples.from_evidence(fold, context)
        frame, labels, weights, _ = examples.select_split("all")
        features = [
            feature for feature in examples.features if frame[feature.name].dtype.is_numeric()
        ]
        feature_names = [feature.name for feature in features]
        trees = BoostedTrees.fit(
            to_feature_matrix(frame, feature_names),
            labels,
            weights / weights.mean(),
            [feature.is_monotonic for feature in features],
            settings,
            context.seed,
            context.compute.threads,
            exact=True,
        )
        ranker_names = [
            name for name, member in context.upstream.items() if member.role == "ranker"
        ]
        ranker_names.append(cls.name)
        prior_names = [feature.name for feature in features if feature.is_prior]
        ranker_weights, prior_weights = _fit_component_weights(
            context.evidence, ranker_names, prior_names
        )
        return cls(list(context.upstream), feature_names, trees, ranker_weights, prior_weights)

    @override
    def predict_logits(self, frame: pl.DataFrame) -> np.ndarray:
        return self.trees.predict_logits(to_feature_matrix(frame, self.feature_names))

    @override
    def compute_candidate_logits(
        self, candidates: Candidates, members: Mapping[str, Member]
    ) -> np.ndarray:
        """Return the logits of the mixture of all components for `candidates`.

        Each user's odds are rescaled to sum to the trees' total odds for that user, which makes the
        scores comparable between users.
        """
        user_rows = np.nonzero(candidates.items != NO_ITEM)[0]
        tree_logits = self.predict_logits(candidates.frame)
        components = []
        for name, weight in self.ranker_weights.items():
            if name == self.name:
                components.append((weight, tree_logits))
            else:
                ranker = members[name]
                assert isinstance(ranker, Ranker)
                components.append((weight, ranker.get_candidate_logits(candidates, members)))
        for name, weight in self.prior_features.items():
            components.append((weight, candidates.frame[name].to_numpy()))
        mixture = sum(
            weight * _compute_group_softmax(user_rows, logits) for weight, logits in components
        )
        total_odds = np.bincount(user_rows, np.exp(tree_logits))
        return np.log(mixture * total_odds[user_rows] + 1e-30)

    @override
    def get_fitted_settings(self) -> dict[str, Any]:
        return {"members": self.member_names, "shares": self.ranker_weights | self.prior_features}


def fit_mixture_weights(windows: Sequence[LabelledRows], prior: np.ndarray) -> np.ndarray:
    """Fit by EM the mixture weights that maximize the likelihood of the positive rows.

    Args:
        windows: Rows whose frames have a column of logits for each component. Every window has
            the same total weight.
        prior: The initial mixture weights. The prior has the same total weight as one window.

    Returns:
        A weight for each component. The weights sum to 1.
    """
    likelihoods = []  # For each window, components x positive rows.
    hit_weights = []
    for frame, labels, row_weights, groups in windows:
        multiplicities = np.where(labels, 1, 1 / NEGATIVE_SAMPLING_RATE)
        by_component = [
            _compute_group_softmax(groups, logits.to_numpy(), multiplicities)[labels]
            for logits in frame
        ]
        likelihoods.append(np.stack(by_component))
        hit_weights.append(row_weights[labels] / row_weights[labels].sum())
    weights = prior
    for _ in range(_EM_STEP_COUNT):
        totals = np.zeros(len(prior))
        for likelihood, hit_weight in zip(likelihoods, hit_weights, strict=True):
            responsibilities = weights[:, None] * likelihood / (weights @ likelihood)
            totals += responsibilities @ hit_weight
        weights = prior + totals
        weights /= weights.sum()
    return weights


def _fit_component_weights(
    evidence: Sequence[pl.DataFrame], ranker_names: list[str], prior_names: list[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the mixture weights of the rankers and of the prior features, by name."""
    initial_weights = [(1 - _INITIAL_PRIOR_FEATURE_WEIGHT) / len(ranker_names)] * len(ranker_names)
    initial_weights += [_INITIAL_PRIOR_FEATURE_WEIGHT / len(prior_names) for _ in prior_names]
    columns = [*map(get_logit_column, ranker_names), *prior_names]
    # A window has the logits of only those rankers that were fitted before it.
    windows = [
        LabelledRows.from_rows(window, columns)
        for window in evidence
        if window.height and set(columns) <= set(window.columns)
    ]
    weights = fit_mixture_weights(windows, np.array(initial_weights)).tolist()
    ranker_count = len(ranker_names)
    return (
        dict(zip(ranker_names, weights[:ranker_count], strict=True)),
        dict(zip(prior_names, weights[ranker_count:], strict=True)),
    )


def _compute_group_softmax(
    groups: np.ndarray, logits: np.ndarray, multiplicities: np.ndarray | float = 1
) -> np.ndarray:
    """Return the softmax of `logits` within `groups`.

    Each row is counted `multiplicities` times in the denominator, to correct for sampling.
    """
    odds = np.exp(np.clip(logits, -_MAX_ABSOLUTE_LOGIT, _MAX_ABSOLUTE_LOGIT), dtype=float)
    return odds / np.bincount(groups, odds * multiplicities)[groups]
