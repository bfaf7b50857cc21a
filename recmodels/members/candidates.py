"""Candidate generation: the union of the generators' proposals, with all members' features."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from nightrec.recmodels.kernels import NO_ITEM, Pairs, union_rows
from nightrec.recmodels.members.base import FEATURE_PRODUCING_ROLES, Request
from nightrec.recmodels.members.values import Feature
from nightrec.schemas import TrainingError


@dataclass(frozen=True, eq=False)
class Candidates:
    """The items that the rankers order for a batch of users.

    Attributes:
        items: Users x slots of item indices, with `NO_ITEM` in unused slots.
        sources: Each generator's proposals, as users x its quota, best first.
        features: Each member's features, with a value for each used slot in row-major order.
        logits: A cache of each ranker's logits, in the same order.
    """

    items: np.ndarray
    sources: dict[str, np.ndarray]
    features: dict[str, list[Feature]]
    logits: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def all_features(self) -> list[Feature]:
        """The features of all members, in training order."""
        return [feature for features in self.features.values() for feature in features]

    @cached_property
    def frame(self) -> pl.DataFrame:
        """A row for each candidate and a column for each feature. Numbers are float32."""
        columns = {}
        for feature in self.all_features:
            if feature.name in columns:
                raise TrainingError(
                    f"Two features have the name `{feature.name}`.", hint="Rename one of them."
                )
            columns[feature.name] = _convert_to_column(feature)
        return pl.DataFrame(list(columns.values()))

    def to_matrix(self, values: np.ndarray) -> np.ndarray:
        """Scatter `values`, one for each row of `frame`, into a matrix shaped like `items`."""
        matrix = np.zeros(self.items.shape, np.float32)
        matrix[self.items != NO_ITEM] = values
        return matrix

    def ablate_members(self, names: set[str]) -> Candidates:
        """Return the candidates with the members in `names` ablated.

        Candidates that no other member proposed are removed, and the features of the ablated
        members are randomly permuted.
        """
        other_sources = [items for name, items in self.sources.items() if name not in names]
        other_items = np.hstack(other_sources or [self.items])
        is_retained = (self.items[:, :, None] == other_items[:, None]).any(axis=2)
        retained_rows = np.flatnonzero(is_retained[self.items != NO_ITEM])
        permuted_rows = np.random.default_rng(0).permutation(retained_rows)
        features = {}
        for name, member_features in self.features.items():
            rows = permuted_rows if name in names else retained_rows
            features[name] = [
                feature._replace(values=feature.values[rows]) for feature in member_features
            ]
        return Candidates(np.where(is_retained, self.items, NO_ITEM), {}, features)


def generate_candidates(request: Request, extra_item: int = NO_ITEM) -> Candidates:
    """Return the request's candidates, which are cached so that all rankers share them.

    Args:
        request: The users, rules and members.
        extra_item: The index of an item to add for every user, even if no generator proposes it.
    """
    cache_key = (generate_candidates, request.rules.eligibility_key, extra_item)
    return request.memoize(cache_key, lambda: _build_candidates(request, extra_item))


def _build_candidates(request: Request, extra_item: int) -> Candidates:
    rules = request.rules
    sources = {}
    for member in request.members.values():
        if member.role != "generator":
            continue
        if not rules.is_exhaustive:
            quota = max(round(member.quota * rules.quota_factor), 1)
            sources[member.name] = member.candidates(request, quota).items
        elif member.essential:  # It ranks every item, so the other generators would add none.
            sources[member.name] = member.candidates(request, rules.length).items
    extra_column = np.full((len(request.users), 1), extra_item, np.int32)
    items = union_rows([*sources.values(), extra_column])
    pairs = Pairs.from_lists(items)
    features = {
        name: member.features(request, pairs)
        for name, member in request.members.items()
        if member.role in FEATURE_PRODUCING_ROLES
    }
    return Candidates(items, sources, features)


def _convert_to_column(feature: Feature) -> pl.Series:
    values = feature.values
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
        # numpy casts faster than polars.
        return pl.Series(feature.name, values.astype(np.float32, copy=False))
    column = pl.Series(feature.name, values)
    return column.cast(pl.Float32) if column.dtype.is_numeric() else column
