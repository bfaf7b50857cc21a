"""A trained tower as NumPy arrays, for scoring without torch."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from nightrec.recmodels.data import PerUser
from nightrec.recmodels.kernels.arrays import allocate_aligned_zeros, replace_values
from nightrec.recmodels.kernels.simd import LANES, broadcast, kernel, load, pad_to_lanes, store

# The fold-in regression's ridge penalty: a fraction of each feature's squared norm, plus a floor.
_RELATIVE_RIDGE = 1e-4
_MIN_RIDGE = 1e-9


@dataclass(frozen=True)
class Factors:
    """User and item vectors whose dot products, `users @ items.T`, are one tower's logits.

    Attributes:
        users: Shape (n_users, width). The width is the embedding size plus two bias columns.
        items: Shape (n_items, width).
        item_scale: Shape (n_items,). 1 / sqrt(degree), or 0 for an item without clicks.
        fold: Shape (width + 2, width). The linear map from a history's features to a user vector.
    """

    users: PerUser
    items: np.ndarray
    item_scale: np.ndarray
    fold: np.ndarray

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, clicks: sparse.csr_array) -> Factors:
        """Split `vectors` into user and item factors, and fit the fold-in map on `clicks`.

        Args:
            vectors: Shape (n_users + n_items, width), with the users first.
            clicks: The training matrix, of shape (n_users, n_items).
        """
        users = vectors[: clicks.shape[0]]
        items = vectors[clicks.shape[0] :]
        degrees = np.bincount(clicks.indices, minlength=len(items))
        item_scale = np.where(degrees > 0, 1 / np.sqrt(np.maximum(degrees, 1)), 0)
        item_scale = item_scale.astype(np.float32)
        features = _build_history_features(clicks, items, item_scale).astype(np.float64)
        gram = features.T @ features
        ridge = np.diag(_RELATIVE_RIDGE * gram.diagonal() + _MIN_RIDGE)
        fold = np.linalg.solve(gram + ridge, features.T @ users)
        return cls(users, items, item_scale, fold.astype(np.float32))

    def fold_in(self, histories: sparse.csr_array) -> np.ndarray:
        """Return a user vector for each row of `histories`, of shape (n_histories, n_items)."""
        features = _build_history_features(histories, self.items, self.item_scale)
        # Unlike BLAS, einsum computes a row's result independently of the batch size.
        return np.einsum("ij,jk", features, self.fold, dtype=np.float32)

    def compute_logits(self, vectors: np.ndarray) -> np.ndarray:
        """Return `vectors @ items.T`. Unlike with BLAS, the result is batch-size invariant."""
        vectors = np.ascontiguousarray(vectors, np.float32)
        return _multiply_tiles(vectors, self._item_tiles, len(self.items))

    def compute_pair_logits(
        self, vectors: np.ndarray, rows: np.ndarray, items: np.ndarray
    ) -> np.ndarray:
        """Return the logit of the user vector `vectors[rows[n]]` for the item `items[n]`."""
        return _compute_pair_dot_products(
            np.ascontiguousarray(vectors), np.ascontiguousarray(self.items), rows, items
        )

    def select_items(self, items: np.ndarray) -> Factors:
        """Return a copy that is restricted to the item indices in `items`."""
        return replace(self, items=self.items[items], item_scale=self.item_scale[items])

    @cached_property
    def _item_tiles(self) -> np.ndarray:
        """The item vectors as flattened tiles of shape (width, LANES), one item in each lane."""
        item_count, width = self.items.shape
        padded = np.pad(self.items, ((0, pad_to_lanes(item_count) - item_count), (0, 0)))
        tiles = allocate_aligned_zeros(padded.size)
        tiles[:] = padded.reshape(-1, LANES, width).transpose(0, 2, 1).ravel()
        return tiles


def _build_history_features(
    histories: sparse.csr_array, items: np.ndarray, item_scale: np.ndarray
) -> np.ndarray:
    """Return fold-in features for `histories`: one propagation step, log length and a constant."""
    lengths = np.diff(histories.indptr).astype(np.float32)[:, None]
    pooled = replace_values(histories, item_scale[histories.indices]) @ items
    return np.hstack(
        [pooled / np.sqrt(np.maximum(lengths, 1)), np.log1p(lengths), np.ones_like(lengths)]
    )


@kernel
def _compute_pair_dot_products(
    user_vectors: np.ndarray, item_vectors: np.ndarray, rows: np.ndarray, items: np.ndarray
) -> np.ndarray:
    dot_products = np.empty(len(rows), np.float32)
    for pair in range(len(rows)):
        user_vector = user_vectors[rows[pair]]
        item_vector = item_vectors[items[pair]]
        total = np.float32(0)
        for axis in range(len(user_vector)):
            total += user_vector[axis] * item_vector[axis]
        dot_products[pair] = total
    return dot_products


@kernel
def _multiply_tiles(users: np.ndarray, item_tiles: np.ndarray, item_count: int) -> np.ndarray:
    """Return the dot products of `users` and `item_tiles`, in blocks of 4 users x `LANES` items."""
    user_count, width = users.shape
    out = np.empty(user_count * item_count + LANES, np.float32)
    last_tile_start = (item_count - 1) // LANES * LANES
    # A row's last tile overflows into the next row, so the tiles are written in reverse order.
    for first_item in range(last_tile_start, -1, -LANES):
        for user_0 in range(0, user_count, 4):
            user_1 = min(user_0 + 1, user_count - 1)
            user_2 = min(user_0 + 2, user_count - 1)
            user_3 = min(user_0 + 3, user_count - 1)
            sum_0 = sum_1 = sum_2 = sum_3 = broadcast(0.0)
            for axis in range(np.uint64(width)):
                tile = load(item_tiles, first_item * width + np.int64(axis) * LANES)
                sum_0 += tile * users[user_0, axis]
                sum_1 += tile * users[user_1, axis]
                sum_2 += tile * users[user_2, axis]
                sum_3 += tile * users[user_3, axis]
            store(out, user_0 * item_count + first_item, sum_0)
            store(out, user_1 * item_count + first_item, sum_1)
            store(out, user_2 * item_count + first_item, sum_2)
            store(out, user_3 * item_count + first_item, sum_3)
    return out[: user_count * item_count].reshape(user_count, item_count)
