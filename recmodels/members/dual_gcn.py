"""The dual GCN member, which scores by click probability and by proximity in the item graph.

A few dozen dimensions cannot tell the items of a long tail apart, while one propagation step over
the item graph can. An item's score is therefore: click probability x (1 + weight x similarity).
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Self, override

import numpy as np
from pydantic import Field
from scipy import sparse, special

from nightrec.recmodels.algorithms.dual_gcn.factors import Factors
from nightrec.recmodels.algorithms.dual_gcn.settings import DualGCNSettings
from nightrec.recmodels.data import UNKNOWN, Fold, PerUser, UserBatch, gather_with_fill
from nightrec.recmodels.data.user_batch import DISLIKED, SHOWN
from nightrec.recmodels.kernels import (
    NO_ITEM,
    RankedLists,
    gather_entries,
    product,
    select_top_candidates,
    union_rows,
)
from nightrec.recmodels.members import (
    Between,
    Context,
    Feature,
    GeneratorMember,
    IndexMapping,
    MemberExplanation,
    Pairs,
    Request,
    Size,
)
from nightrec.recmodels.members.item_graph import ItemGraphMember, divide_by_row_sums
from nightrec.recmodels.rules.reasons import SIMILAR_HISTORIES
lazy from nightrec.recmodels.algorithms.dual_gcn.model import DualGCN

_TRAINING_BUDGET = 1e7  # In steps x events. A larger log is trained for fewer steps.
_USER_COST_IN_EVENTS = 15  # The cost of one user in a step.
_MIN_STEPS = 30
_WARM_START_STEP_DIVISOR = 4
_RECENCY_HALF_LIFE_DAYS = 7
_HISTORY_HALF_LIFE_DAYS = 30
# A user's candidates come from this many popular items and this many neighbours of their history.
_POPULAR_POOL_SIZE = 2048
_NEIGHBOUR_POOL_SIZE = 100
_SIMILARITY_WEIGHT = 1000
_CLICK_RATE_COEFFICIENT_INDEX = 2  # Version 1 did not have this coefficient.
_TOWER_NAMES = ("preference", "exposure")


class NightlyDualGCNSettings(DualGCNSettings):
    """The section `[models.dual_gcn]`. Defaults limit fit time, as each cutoff needs a fit."""

    dim: int = Field(32, ge=1, le=1024)
    layers: int = Field(1, ge=0, le=8)
    exposure_dim: int = Field(8, ge=1, le=1024)
    l2: float = Field(3.0, ge=0)
    exposure_popularity: float | None = Field(None, ge=0, le=1)
    negative_weight: float = Field(0.3, gt=0, le=1)
    impression_weight: float = Field(1.0, gt=0)
    exposure_evidence: float = Field(0.0, ge=0)
    """The weight of the exposure logit in the ranking that `lists.preference` blends in."""
    impression_trust: float = Field(0.5, ge=0, le=1)
    exposure_l2: float = Field(2.0, ge=0)
    negatives: int = Field(32, ge=1)
    learning_rate: float = Field(0.15, gt=0)
    steps: int = Field(80, ge=1)
    max_events: int = Field(800_000, ge=1)
    """A larger log is fitted on a sample of its users. Each user counts as 15 more events."""
    patience: int | None = Field(None, ge=1)
    half_life_days: float = Field(120.0, gt=0)
    """The half-life of the time decay of the clicks' weights."""


@dataclass(frozen=True, eq=False)
class TowerParameters:
    """One tower's trainable parameters, for a warm start. Rows of NaN are initialized anew.

    Attributes:
        users: Users x dimensions of input embeddings.
        items: Items x dimensions of input embeddings.
        item_bias: The bias of each item.
        coefficients: The parameters that all users and items share.
    """

    users: PerUser
    items: np.ndarray
    item_bias: np.ndarray
    coefficients: np.ndarray

    @classmethod
    def from_weights(cls, weights: dict[str, np.ndarray]) -> Self:
        """Split a tower's exported weights, whose `nodes` are the users and then the items."""
        users, items = np.split(weights["nodes"], [-len(weights["item_bias"])])
        return cls(users, items, weights["item_bias"], weights["coefficients"])

    def to_weights(self) -> dict[str, np.ndarray]:
        """Return the parameters in the format of the `start` argument of `DualGCN.fit`."""
        nodes = np.vstack([self.users, self.items])
        return {"nodes": nodes, "item_bias": self.item_bias, "coefficients": self.coefficients}

    def reindex(self, mapping: IndexMapping) -> Self:
        """Return the parameters reindexed by `mapping`, with NaN for new users and items."""
        return replace(
            self,
            users=gather_with_fill(self.users, mapping.users, np.nan),
            items=gather_with_fill(self.items, mapping.items, np.nan),
            item_bias=gather_with_fill(self.item_bias, mapping.items, np.nan),
        )


class DualGCNMember(GeneratorMember):
    """Scores items with a preference tower and an exposure tower.

    Attributes:
        towers: The output factors for preference, and then for exposure if the variant has it.
        parameters: Each tower's parameters. Empty after a fit on a sample of the users.
        spectra: Each tower's singular values, for the manifest.
        exposure_evidence: The weight of the exposure logit in `compute_preference`.
        uses_item_graph: False for a fit of version 1, whose score is the click probability alone.
    """

    towers: list[Factors]
    parameters: list[TowerParameters]
    spectra: list[np.ndarray]
    exposure_evidence: float
    uses_item_graph: bool = True

    name = "dual_gcn"
    version = 2
    needs = (ItemGraphMember.name,)
    about = "A graph network that tells what users like from what they were shown."
    Settings = NightlyDualGCNSettings
    search_space = {
        "dim": [16, 32, 64, 128],
        "layers": range(4),
        "exposure_layers": range(3),
        "l2": Between(0.2, 30),
        "negative_weight": Between(0.01, 1),
        "learning_rate": Between(0.03, 0.3),
        "half_life_days": Between(20, 1000),
    }
    quota = 25
    optional = True
    always_tuned = False  # Its trials are the slowest, and change the published lists least.
    imports = ("torch",)
    reason = SIMILAR_HISTORIES
    explains = dict.fromkeys(_TOWER_NAMES)

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: NightlyDualGCNSettings, context: Context) -> Self:
        users = _select_training_users(fold.users, settings.max_events, context.seed)
        clicks = users.apply_decay(fold.scale_half_life(settings.half_life_days))
        if clicks.nnz:
            clicks = clicks / clicks.data.mean()
        start_weights = []
        if isinstance(context.start, cls):
            start_weights = [
                replace(tower, users=tower.users[users.rows]).to_weights()
                for tower in context.start.parameters
            ]
        options = settings.model_dump(exclude={"half_life_days", "max_events"})
        options["steps"] = _compute_step_count(settings.steps, users, bool(start_weights))
        model = DualGCN(seed=context.seed, compute=context.compute, **options)
        model.fit(
            clicks,
            impressions=users.build_flag_matrix(SHOWN | DISLIKED),
            recency=fold.trends.get_decayed_counts(_RECENCY_HALF_LIFE_DAYS * fold.time_scale),
            start=start_weights,
        )
        if users is fold.users:
            parameters = [TowerParameters.from_weights(weights) for weights in model.weights]
            return cls(model.factors, parameters, model.spectra(), settings.exposure_evidence)
        # After a fit on a sample, every user's vector is folded in from their history.
        towers = [replace(tower, users=tower.users[:0]) for tower in model.factors]
        return cls(towers, [], model.spectra(), settings.exposure_evidence)

    @classmethod
    @override
    def load(cls, fields: dict[str, Any], version: int) -> Self:
        if version != 1:
            return super().load(fields, version)
        parameters = [
            tower
            | {"coefficients": np.insert(tower["coefficients"], _CLICK_RATE_COEFFICIENT_INDEX, 0)}
            for tower in fields["parameters"]
        ]
        changes = {"parameters": parameters, "exposure_evidence": 0.0, "uses_item_graph": False}
        return super().load(fields | changes, cls.version)

    @classmethod
    @override
    def memory(cls, size: Size, settings: NightlyDualGCNSettings) -> dict[str, float]:
        sampling_rate = min(settings.max_events / max(size.events, 1), 1)
        node_count = sampling_rate * size.users + size.items
        embedding_bytes = 64.0 * node_count * (settings.dim + settings.exposure_dim)
        graph_bytes = 70 * sampling_rate * size.events
        return {"dim": embedding_bytes + graph_bytes}

    @override
    def carried(self, moves: IndexMapping) -> Self:
        return replace(self, parameters=[tower.reindex(moves) for tower in self.parameters])

    @override
    def candidates(self, request: Request, k: int) -> RankedLists:
        """Return each user's top `k` among popular items and the neighbours of their history."""
        popular_lists = self._rank_popular_items(request, k)
        if not self.uses_item_graph:
            return popular_lists
        neighbours = request.top(self._get_similarities(request), max(_NEIGHBOUR_POOL_SIZE, 2 * k))
        pool = union_rows([popular_lists.items, neighbours.items])
        is_item = pool != NO_ITEM
        scores = np.zeros(pool.shape, np.float32)
        scores[is_item] = self.pair_scores(request, Pairs(np.nonzero(is_item)[0], pool[is_item]))
        return select_top_candidates(pool, scores, k)

    def compute_preference(self, request: Request) -> np.ndarray:
        """Return the sigmoid of `DualGCN.score`, of shape (users, items)."""
        user_vectors = self._get_user_vectors(request)
        logits = self.towers[0].compute_logits(user_vectors[0])
        if len(self.towers) > 1 and self.exposure_evidence:
            logits += self.towers[1].compute_logits(self.exposure_evidence * user_vectors[1])
        return compute_click_probability([logits])

    @override
    def pair_scores(self, request: Request, pairs: Pairs) -> np.ndarray:
        probabilities = compute_click_probability(self._compute_pair_logits(request, pairs))
        if not self.uses_item_graph:
            return probabilities
        similarities = gather_entries(self._get_similarities(request), *pairs)
        return probabilities * (1 + _SIMILARITY_WEIGHT * similarities)

    @override
    def features(self, request: Request, pairs: Pairs) -> list[Feature]:
        features = super().features(request, pairs)
        tower_logits = self._compute_pair_logits(request, pairs)
        for name, logits in zip(_TOWER_NAMES, tower_logits, strict=False):
            features.append(Feature(name, logits))
        return features

    @override
    def explain(self, request: Request, item: int) -> MemberExplanation:
        tower_logits = self._compute_pair_logits(request, Pairs(np.array([0]), np.array([item])))
        values = {
            name: float(special.expit(logits[0]))
            for name, logits in zip(_TOWER_NAMES, tower_logits, strict=False)
        }
        sentence = f"Preference against exposure: chance of liking it {values['preference']:.3f}"
        if "exposure" in values:
            sentence += f"; chance of seeing it {values['exposure']:.3f}"
        return MemberExplanation(values, f"{sentence}.")

    @override
    def get_details(self) -> dict[str, Any]:
        spectra = [spectrum.tolist() for spectrum in self.spectra]
        return {"spectra": dict(zip(_TOWER_NAMES, spectra, strict=False))}

    def _rank_popular_items(self, request: Request, k: int) -> RankedLists:
        """Return the top `k` by click probability of the allowed items that are popular lately."""
        by_popularity = request.fold.trends.items_by_recent_popularity
        allowed_items = by_popularity[request.rules.allowed[by_popularity]]
        pool = np.sort(allowed_items[: max(_POPULAR_POOL_SIZE, 2 * k)])
        probabilities = compute_click_probability(
            [
                tower.select_items(pool).compute_logits(vectors)
                for tower, vectors in zip(self.towers, self._get_user_vectors(request), strict=True)
            ]
        )
        return request.top(probabilities, k, pool)

    def _get_similarities(self, request: Request) -> sparse.csr_array:
        """Return users x items mean similarities to the decayed histories, cached in `request`."""

        def compute_similarities() -> sparse.csr_array:
            half_life = request.fold.scale_half_life(_HISTORY_HALF_LIFE_DAYS)
            histories = divide_by_row_sums(request.users.apply_decay(half_life))
            return product(histories, request.member(ItemGraphMember).graph_with_self_loops)

        return request.memoize((self, "similarities"), compute_similarities)

    def _compute_pair_logits(self, request: Request, pairs: Pairs) -> list[np.ndarray]:
        return [
            tower.compute_pair_logits(vectors, *pairs)
            for tower, vectors in zip(self.towers, self._get_user_vectors(request), strict=True)
        ]

    def _get_user_vectors(self, request: Request) -> list[np.ndarray]:
        """Return each tower's user embeddings (users x dimensions), cached in `request`."""
        return request.memoize(
            (self, "vectors"),
            lambda: [_compute_user_vectors(tower, request.users) for tower in self.towers],
        )


def compute_click_probability(tower_logits: list[np.ndarray]) -> np.ndarray:
    """Return the elementwise product of the sigmoids of the arrays in `tower_logits`.

    The product is computed in place with few passes, since scipy's `expit` is not vectorized.
    """
    denominator = None
    with np.errstate(over="ignore"):
        for logits in tower_logits:
            factor = np.negative(logits)
            np.exp(factor, out=factor)
            factor += 1
            if denominator is None:
                denominator = factor
            else:
                denominator *= factor
    assert denominator is not None
    return np.reciprocal(denominator, out=denominator)


def _select_training_users(users: UserBatch, max_events: int, seed: int) -> UserBatch:
    """Return `users` if they fit `max_events`, or else a sample of those with several items."""
    sample = users.sample(max_events, seed, _USER_COST_IN_EVENTS)
    # A user with one item links no two items, and most visitors of a shop have only one.
    linking_rows = np.flatnonzero(np.diff(users.liked.indptr) > 1)
    if sample is users or not len(linking_rows):
        return sample
    return users.take(linking_rows).sample(max_events, seed, _USER_COST_IN_EVENTS)


def _compute_step_count(max_steps: int, users: UserBatch, is_warm_start: bool) -> int:
    step_cost = len(users.item) + _USER_COST_IN_EVENTS * len(users)
    steps = min(max_steps, max(_MIN_STEPS, int(_TRAINING_BUDGET / step_cost)))
    return math.ceil(steps / _WARM_START_STEP_DIVISOR) if is_warm_start else steps


def _compute_user_vectors(tower: Factors, users: UserBatch) -> np.ndarray:
    """Return the embeddings of `users` in `tower`, using fold-in for untrained users."""
    if not len(tower.users):
        return tower.fold_in(users.liked)
    vectors = tower.users[users.rows]
    unknown_rows = np.flatnonzero(users.rows == UNKNOWN)
    if len(unknown_rows):
        vectors[unknown_rows] = tower.fold_in(users.liked[unknown_rows])
    return vectors
