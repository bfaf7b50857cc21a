"""A ridge regression from a user's history to the user's next new items.

Like TALE (Park et al. 2025), the fit is one linear solve, here over earlier snapshots of the log.
The solver allocates dense items x items matrices, which `max_items` bounds.
"""

from functools import cached_property
from typing import Self, override

import numpy as np
from pydantic import Field
from scipy import linalg, sparse

from nightrec.recmodels.data import Fold, UserBatch
from nightrec.recmodels.kernels import multiply_to_dense, product, replace_values, to_canonical_csr
from nightrec.recmodels.members import Between, Context, GeneratorMember, Pairs, Request, Size
from nightrec.recmodels.rules.reasons import OFTEN_FOLLOWS, Reasons, find_largest_terms
from nightrec.schemas import Section, TooLittleDataError

_SNAPSHOT_COUNT = 8
_SNAPSHOT_INTERVAL_DAYS = 7.0
_TARGET_WINDOW_DAYS = 14.0
_MAX_EVENTS = 2_000_000  # A sufficient sample for `max_items` items.
_WEIGHTS_PER_INPUT_ITEM = 200
_MAX_DECAY_HALF_LIVES = 40  # Older events decay no further.
# Each row is divided by this power of its squared norm, so that heavy users do not dominate.
_INPUT_NORM_POWER = 0.5
_TARGET_NORM_POWER = 0.25


class SequenceSettings(Section):
    """The section `[models.sequence]`."""

    l2: float = Field(15.0, gt=0)
    """The L2 penalty, as a multiple of the mean diagonal entry of the Gram matrix."""
    memory_days: float = Field(60.0, gt=0)
    """The half-life of the time decay of a user's history."""
    half_life_days: float = Field(14.0, gt=0)
    """The half-life of the training weight of each earlier week."""
    max_items: int = Field(2000, ge=1)
    """The model covers this many items, those most popular recently."""


class SequenceMember(GeneratorMember):
    """Scores next items by a ridge regression on the user's time-decayed history.

    Attributes:
        weights: History items x next items, non-negative.
        memory_days: The half-life of a history in days, at the fold's time scale.
    """

    weights: sparse.csr_array
    memory_days: float

    name = "sequence"
    about = "Items that tend to follow those in the user's history."
    Settings = SequenceSettings
    search_space = {
        "l2": Between(2, 200),
        "memory_days": Between(3, 400),
        "half_life_days": Between(3, 100),
    }
    quota = 15
    optional = True

    @classmethod
    @override
    def fit(cls, fold: Fold, settings: SequenceSettings, context: Context) -> Self:
        if not fold.has_timestamps:
            raise TooLittleDataError
        head_items = np.sort(fold.trends.items_by_recent_popularity[: settings.max_items])
        users = fold.users.sample(_MAX_EVENTS, context.seed)
        memory_days = settings.memory_days * fold.time_scale
        target_days = _TARGET_WINDOW_DAYS * fold.time_scale
        input_blocks = []
        target_blocks = []
        for days_ago in _SNAPSHOT_INTERVAL_DAYS * np.arange(1, _SNAPSHOT_COUNT + 1):
            histories, next_items = _build_snapshot(
                users, days_ago * fold.time_scale, target_days, memory_days
            )
            # Scaling both sides by the square root of a weight gives weighted least squares.
            scale = np.float32(0.5 ** (days_ago / settings.half_life_days / 2))
            input_blocks.append(_scale_rows(histories, _INPUT_NORM_POWER)[:, head_items] * scale)
            target_blocks.append(_scale_rows(next_items, _TARGET_NORM_POWER)[:, head_items] * scale)
        inputs = to_canonical_csr(sparse.vstack(input_blocks))
        targets = to_canonical_csr(sparse.vstack(target_blocks))
        if not inputs.nnz:
            raise TooLittleDataError
        dense_weights = _solve_ridge(inputs, targets, settings.l2)
        return cls(_sparsify_weights(dense_weights, head_items, fold.users.n_items), memory_days)

    @classmethod
    @override
    def memory(cls, size: Size, settings: SequenceSettings) -> dict[str, float]:
        solve_bytes = 30.0 * min(size.items, settings.max_items) ** 2
        snapshot_bytes = 60 * min(size.events, _MAX_EVENTS)
        return {"max_items": solve_bytes + snapshot_bytes}

    @override
    def score(self, request: Request) -> sparse.csr_array:
        histories = request.users.apply_decay(self.memory_days)
        return product(_scale_rows(histories, _INPUT_NORM_POWER), self.weights)

    @override
    def reasons(self, request: Request, pairs: Pairs) -> Reasons:
        histories = request.users.apply_decay(self.memory_days)
        cited_items = find_largest_terms(
            histories, self._weights_by_target, pairs, request.rules.citable
        )
        return Reasons.from_cited_items(cited_items, OFTEN_FOLLOWS, request.fold)

    @cached_property
    def _weights_by_target(self) -> sparse.csr_array:
        return to_canonical_csr(self.weights.T)


def _build_snapshot(
    users: UserBatch, days_ago: float, target_days: float, half_life: float
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the decayed histories as of `days_ago`, and the new items in the next `target_days`.

    Both are users x items, for only the users who have entries in both.
    """
    liked = users.liked
    first_ages = users.cutoff_day - users.first_times.data
    ages_at_snapshot = np.maximum(users.ages.data, days_ago) - days_ago
    decay = np.exp2(-np.minimum(ages_at_snapshot / half_life, _MAX_DECAY_HALF_LIVES))
    is_past = first_ages >= days_ago
    is_target = (first_ages < days_ago) & (first_ages >= days_ago - target_days)
    histories = to_canonical_csr(replace_values(liked, np.where(is_past, liked.data * decay, 0)))
    targets = to_canonical_csr(replace_values(liked, np.where(is_target, liked.data, 0)))
    rows = np.flatnonzero((np.diff(histories.indptr) > 0) & (np.diff(targets.indptr) > 0))
    return histories[rows], targets[rows]


def _scale_rows(matrix: sparse.csr_array, power: float) -> sparse.csr_array:
    """Divide each row of `matrix` by (1 + its squared norm) ** `power`."""
    squared_norms = replace_values(matrix, matrix.data**2).sum(axis=1)
    divisors = np.repeat(squared_norms + 1, np.diff(matrix.indptr)) ** power
    return replace_values(matrix, matrix.data / divisors)


def _solve_ridge(inputs: sparse.csr_array, targets: sparse.csr_array, l2: float) -> np.ndarray:
    """Return dense ridge regression weights (input items x target items).

    `l2` is a multiple of the mean diagonal entry of the Gram matrix of `inputs`.
    """
    inputs_by_item = to_canonical_csr(inputs.T)
    gram = multiply_to_dense(inputs_by_item, inputs)
    gram[np.diag_indices_from(gram)] += l2 * gram.diagonal().mean()
    cholesky = linalg.cho_factor(gram, overwrite_a=True)
    return linalg.cho_solve(cholesky, multiply_to_dense(inputs_by_item, targets))


def _sparsify_weights(
    weights: np.ndarray, head_items: np.ndarray, item_count: int
) -> sparse.csr_array:
    """Return each row's `_WEIGHTS_PER_INPUT_ITEM` largest `weights`, clipped below at zero.

    The result is a sparse matrix of shape (`item_count`, `item_count`).
    """
    retained_count = min(_WEIGHTS_PER_INPUT_ITEM, len(head_items))
    columns = np.argpartition(-weights, retained_count - 1, axis=1)[:, :retained_count]
    values = np.maximum(np.take_along_axis(weights, columns, axis=1), 0)
    cells = (head_items.repeat(retained_count), head_items[columns].ravel())
    return to_canonical_csr(sparse.coo_array((values.ravel(), cells), (item_count, item_count)))
