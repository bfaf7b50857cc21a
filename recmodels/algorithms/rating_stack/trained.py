"""A fitted rating stack as NumPy arrays, for prediction without torch."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import UNKNOWN, PerUser, gather_with_fill
from nightrec.recmodels.kernels import replace_values, split_into_slices
from nightrec.recmodels.kernels.simd import LANES, kernel, load, maximum, store

# A dense network's hidden layer is exactly one SIMD vector.
HIDDEN_UNITS = LANES

# The fold-in regression's ridge penalty: a fraction of each feature's squared norm, plus a floor.
_RELATIVE_RIDGE = 1e-3
_MIN_RIDGE = 1e-9
# Added to a user's rating count, so that the features of a short history shrink toward zero.
_PRIOR_RATING_COUNT = 8
_FOLD_IN_BLOCK_USERS = 100_000


@dataclass(frozen=True)
class TrainedRatings:
    """The fitted parameters of a rating stack's base learners and meta-learner.

    The methods take user and item indices of shape (n_pairs,). The index `UNKNOWN` is treated as
    the average user or item.

    Attributes:
        names: The name of each base learner.
        users: Shape (n_users, sum(widths) + 1). Each base learner's vector, and then the user's
            rating count.
        items: Shape (n_items, sum(widths) + 1), in the same layout as `users`.
        widths: The length of each base learner's vector, whose last element is a bias.
        heads: The weights of each base learner's head. A dot-product head has no weights.
        mean: The mean training rating.
        spread: The standard deviation of the training ratings.
        bounds: The lowest and the highest training rating.
        coefficients: The meta-learner's coefficients with the intercept last, set after the
            meta-learner is fitted.
    """

    names: list[str]
    users: PerUser
    items: np.ndarray
    widths: list[int]
    heads: list[dict[str, np.ndarray]]
    mean: float
    spread: float
    bounds: list[float]
    coefficients: np.ndarray | None = None

    def predict_rows(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Predict the rating of each pair in `users` and `items` with the meta-learner."""
        assert self.coefficients is not None
        # Unlike BLAS, einsum computes a pair's result independently of the batch size.
        scores = np.einsum("ij,j", self.build_meta_features(users, items), self.coefficients[:-1])
        return self._to_rating_scale(scores + self.coefficients[-1])

    def predict_bases(self, users: np.ndarray, items: np.ndarray) -> dict[str, np.ndarray]:
        """Return each base learner's predicted ratings for `users` and `items`, keyed by name."""
        features = self.build_meta_features(users, items)
        return {
            name: self._to_rating_scale(features[:, index]) for index, name in enumerate(self.names)
        }

    def build_meta_features(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Build the meta-learner's input, of shape (n_pairs, 3 * n_bases + 2).

        The columns are the base learners' standardised predictions, those predictions multiplied by
        the user's uncertainty and by the item's uncertainty, and the two uncertainties. An
        uncertainty is 1 / sqrt(1 + rating count).
        """
        users = users.astype(np.int64)
        items = items.astype(np.int64)
        offsets = np.cumsum([0, *self.widths])
        scores = np.column_stack(
            [
                _predict_base_scores(self.users, self.items, users, items, start, stop, *layers)
                for start, stop, layers in zip(
                    offsets, offsets[1:], self._head_layers, strict=False
                )
            ]
        )
        user_uncertainty = 1 / np.sqrt(1 + gather_with_fill(self.users[:, -1:], users, 0))
        item_uncertainty = 1 / np.sqrt(1 + gather_with_fill(self.items[:, -1:], items, 0))
        interactions = [scores * user_uncertainty, scores * item_uncertainty]
        return np.hstack([scores, *interactions, user_uncertainty, item_uncertainty])

    @cached_property
    def _head_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The hidden and the output layer of each head, in the layout of `_predict_base_scores`."""
        return [
            (_pack_layer(head, "layers.0"), _pack_layer(head, "layers.2").ravel())
            for head in self.heads
        ]

    def _to_rating_scale(self, scores: np.ndarray) -> np.ndarray:
        low, high = self.bounds
        return np.clip(self.mean + self.spread * scores, low, high).astype(np.float32)


def extend_to_all_users(
    trained: TrainedRatings,
    sample: sparse.csr_array,
    all_ratings: sparse.csr_array,
    rows: np.ndarray,
) -> TrainedRatings:
    """Return `trained` with fold-in vectors for the users of `all_ratings` outside `sample`.

    A ridge regression on the sample maps features of a user's ratings to their vector.

    Args:
        trained: The model that was fitted on `sample`.
        sample: The ratings of the sampled users, of shape (n_sampled_users, n_items).
        all_ratings: The ratings of all users, of shape (n_users, n_items).
        rows: The row of `all_ratings` of each sampled user, who keeps their trained vector.
    """
    features = _build_history_features(sample, trained).astype(float)
    gram = features.T @ features
    ridge = np.diag(_RELATIVE_RIDGE * gram.diagonal() + _MIN_RIDGE)
    projection = np.linalg.solve(gram + ridge, features.T @ trained.users[:, :-1])
    projection = projection.astype(np.float32)
    users = np.empty((all_ratings.shape[0], trained.users.shape[1]), np.float32)
    for block in split_into_slices(len(users), _FOLD_IN_BLOCK_USERS):
        users[block, :-1] = _build_history_features(all_ratings[block], trained) @ projection
    users[:, -1] = np.diff(all_ratings.indptr)
    users[rows] = trained.users
    return replace(trained, users=users)


def _build_history_features(ratings: sparse.csr_array, trained: TrainedRatings) -> np.ndarray:
    """Return the shrunk mean item vector per row of `ratings`, rating-weighted and unweighted."""
    items = np.column_stack([trained.items[:, :-1], np.ones(len(trained.items), np.float32)])
    standardised = (ratings.data - trained.mean) / trained.spread
    sums = np.hstack(
        [
            replace_values(ratings, weights.astype(np.float32)) @ items
            for weights in (standardised, np.ones(ratings.nnz))
        ]
    )
    return sums / (np.diff(ratings.indptr)[:, None] + _PRIOR_RATING_COUNT).astype(np.float32)


def _pack_layer(head: dict[str, np.ndarray], name: str) -> np.ndarray:
    """Pack the layer `name` of `head` into an (inputs + 1) x outputs array, with the bias last.

    The array is empty if `head` has no weights.
    """
    if not head:
        return np.empty((0, 1), np.float32)
    layer = np.vstack([head[f"{name}.weight"].T, head[f"{name}.bias"]])
    return np.ascontiguousarray(layer, np.float32)


@kernel
def _predict_base_scores(
    user_table: np.ndarray,
    item_table: np.ndarray,
    users: np.ndarray,
    items: np.ndarray,
    start_column: int,
    stop_column: int,
    hidden_layer: np.ndarray,
    output_layer: np.ndarray,
) -> np.ndarray:
    """Compute `PredictionHead` on the columns `start_column:stop_column` of the two tables."""
    scores = np.empty(len(users))
    width = stop_column - start_column
    inputs = np.empty(2 * width, np.float32)  # The user's vector, and then the item's.
    output_terms = np.empty(HIDDEN_UNITS, np.float32)
    for pair in range(len(scores)):
        user = users[pair]
        item = items[pair]
        for axis in range(width):  # Maps UNKNOWN to the zero vector without a branch.
            inputs[axis] = user_table[user, start_column + axis] * (user != UNKNOWN)
            inputs[width + axis] = item_table[item, start_column + axis] * (item != UNKNOWN)
        score = inputs[width - 1] + inputs[-1]  # The two biases.
        if len(hidden_layer):
            activations = load(hidden_layer, len(inputs) * HIDDEN_UNITS)
            for axis, value in enumerate(inputs):
                activations += load(hidden_layer, axis * HIDDEN_UNITS) * value
            store(output_terms, 0, maximum(activations, 0.0) * load(output_layer, 0))
            score += output_terms.sum() + output_layer[-1]
        else:
            for axis in range(width - 1):
                score += inputs[axis] * inputs[width + axis]
        scores[pair] = score
    return scores
