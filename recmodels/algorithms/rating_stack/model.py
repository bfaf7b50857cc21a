"""The rating stack estimator."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.linear_model import RidgeCV

from nightrec.recmodels.algorithms import torch_setup
from nightrec.recmodels.algorithms.rating_stack.networks import (
    Architecture,
    DeviceRatings,
    train_network,
)
from nightrec.recmodels.algorithms.rating_stack.settings import RatingStackSettings
from nightrec.recmodels.algorithms.rating_stack.trained import TrainedRatings
from nightrec.recmodels.data.vocabulary import build_vocabulary, lookup_indices, to_id_series
from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import ConfigError, DataError

# One rating in this many is held out to fit the meta-learner, up to a maximum.
_HOLDOUT_DIVISOR = 10
_MAX_HOLDOUT_RATINGS = 100_000
# With fewer held-out ratings, the meta-learner is the mean of the base learners.
_MIN_META_RATINGS = 50
_RIDGE_ALPHAS = tuple(np.logspace(0, 4, 9))


class RatingStack:
    """A rating predictor that stacks embedding networks under a ridge meta-learner.

    Each base learner embeds users and items, and combines the two embeddings by a dot product or by
    a dense layer. A first round of base learners is trained on 90% of the ratings, and the
    meta-learner is fitted to the predictions for the remaining ratings, or for 100,000 ratings if
    that is fewer. The base learners are then trained again on all ratings. The result does not
    depend on the order of the rows.

    The base learners train sequentially. Device memory must fit all the ratings and several
    arrays of shape (n_users + n_items, embedding size).

    Args:
        seed: The seed of the holdout split, the initial weights and the training noise.
        compute: The thread budget and the device. By default, all cores, and a GPU if usable.
        **settings: The fields of `RatingStackSettings`: `dot_sizes`, `dense_sizes`,
            `learning_rate`, `l2`, `steps` and `batch_size`.

    Attributes:
        trained: Set by `fit`. The fitted arrays, which predict for user and item indices.
        user_ids: Set by `fit`. The training users' ids as text, in index order.
        item_ids: Set by `fit`. The training items' ids as text, in index order.
        settings: The validated hyperparameters.
        seed: The random seed.
        compute: The thread budget and the device.

    Raises:
        ConfigError: If both `dot_sizes` and `dense_sizes` are empty.
        pydantic.ValidationError: If a setting is unknown or out of range.

    References:
        Kyriakides and Margaritis, 2019.

    Examples:
        >>> model = RatingStack(seed=0).fit(users, items, ratings)
        >>> model.predict(["ann", "bob"], ["film 1", "film 2"])
    """

    trained: TrainedRatings

    def __init__(self, *, seed: int = 0, compute: Compute | None = None, **settings: Any) -> None:
        self.settings = RatingStackSettings(**settings)
        self.seed = seed
        self.compute = compute or Compute()
        if not self.settings.dot_sizes and not self.settings.dense_sizes:
            raise ConfigError(
                "dot_sizes and dense_sizes are both empty.",
                hint="Give the rating stack at least one embedding size.",
            )

    def fit(self, users: Any, items: Any, ratings: Any) -> Self:
        """Fit the stack on (user, item, rating) triples.

        Args:
            users: Raw user ids of shape (n_ratings,). Ids are compared as text, so 3 equals "3".
            items: Raw item ids of shape (n_ratings,).
            ratings: Finite numbers of shape (n_ratings,), on any scale.

        Returns:
            The fitted model.

        Raises:
            ConfigError: If the device is unusable.
            DataError: If the lengths differ, an id is null, there are no ratings, or a rating is
                not finite.
            TrainingError: If a base learner diverges.
        """
        users = to_id_series(users)
        items = to_id_series(items)
        ratings = np.asarray(ratings, np.float64)
        if not len(users) == len(items) == len(ratings):
            raise DataError(
                "users, items and ratings must have the same length: "
                f"got {len(users)}, {len(items)} and {len(ratings)}."
            )
        if users.has_nulls() or items.has_nulls():
            raise DataError(
                f"users has {users.null_count()} null ids, and items has {items.null_count()}.",
                hint="Remove the ratings that lack a user or an item.",
            )
        self.user_ids = build_vocabulary(users)
        self.item_ids = build_vocabulary(items)
        shape = (len(self.user_ids), len(self.item_ids))
        self.trained = self.fit_rows(*self._lookup_pairs(users, items), ratings, shape)
        return self

    def predict(self, users: Any, items: Any) -> np.ndarray:
        """Predict the rating of each (user, item) pair.

        Args:
            users: Raw user ids of shape (n_pairs,). An unknown id is treated as the average user.
            items: Raw item ids of shape (n_pairs,). An unknown id is treated as the average item.

        Returns:
            A float32 array of shape (n_pairs,), clipped to the range of the training ratings.

        Raises:
            DataError: If the lengths of `users` and `items` differ.
        """
        return self.trained.predict_rows(*self._lookup_pairs(users, items))

    def predict_bases(self, users: Any, items: Any) -> dict[str, np.ndarray]:
        """Predict the rating of each pair of `users` and `items` with each base learner.

        Returns:
            The predictions by the base learner's name, such as `"dot_8"` or `"dense_4"`.
        """
        return self.trained.predict_bases(*self._lookup_pairs(users, items))

    def fit_rows(
        self,
        users: np.ndarray,
        items: np.ndarray,
        ratings: np.ndarray,
        shape: tuple[int, int],
        coefficients: np.ndarray | None = None,
    ) -> TrainedRatings:
        """Fit on the indices `users` and `items`, and return the result without setting `trained`.

        Args:
            users: User indices of shape (n_ratings,).
            items: Item indices of shape (n_ratings,).
            ratings: Finite numbers of shape (n_ratings,).
            shape: (n_users, n_items).
            coefficients: An earlier fit's meta-learner. If set, the holdout fit is skipped.

        Raises:
            DataError: If there are no ratings, or a rating is not finite.
            TrainingError: If a base learner diverges.
        """
        if not len(ratings):
            raise DataError("ratings is empty. RatingStack needs at least one rating.")
        if not np.isfinite(ratings).all():
            raise DataError("ratings must be finite, but it contains NaN or infinity.")
        # Sorting before the shuffle makes the result independent of the input order.
        order = np.lexsort((ratings, items, users))
        order = order[np.random.default_rng(self.seed).permutation(len(order))]
        users = users[order]
        items = items[order]
        ratings = ratings[order]
        if coefficients is None:
            split = min(len(order) // _HOLDOUT_DIVISOR, _MAX_HOLDOUT_RATINGS)
            bases = self._train_base_learners(users[split:], items[split:], ratings[split:], shape)
            features = bases.build_meta_features(users[:split], items[:split])
            targets = (ratings[:split] - bases.mean) / bases.spread
            coefficients = _fit_meta_learner(features, targets, len(bases.names))
        return replace(
            self._train_base_learners(users, items, ratings, shape), coefficients=coefficients
        )

    def _lookup_pairs(self, users: Any, items: Any) -> tuple[np.ndarray, np.ndarray]:
        user_indices = lookup_indices(self.user_ids, users)
        item_indices = lookup_indices(self.item_ids, items)
        if len(user_indices) != len(item_indices):
            raise DataError(
                "users and items must have the same length: "
                f"got {len(user_indices)} and {len(item_indices)}."
            )
        return user_indices, item_indices

    def _train_base_learners(
        self, users: np.ndarray, items: np.ndarray, ratings: np.ndarray, shape: tuple[int, int]
    ) -> TrainedRatings:
        """Train every base learner on `ratings`, and return a model without a meta-learner."""
        mean = float(ratings.mean())
        std = float(ratings.std()) or 1.0
        device = torch_setup.configure_device(self.compute)
        data = DeviceRatings(users, items, (ratings - mean) / std, shape, device)
        architectures = [Architecture(False, size) for size in self.settings.dot_sizes]
        architectures += [Architecture(True, size) for size in self.settings.dense_sizes]
        node_vectors = []
        heads = []
        for index, architecture in enumerate(architectures):
            vectors, head = train_network(data, architecture, self.settings, self.seed + index)
            node_vectors.append(vectors)
            heads.append(head)
        table = np.hstack([*node_vectors, data.counts.cpu().numpy()])
        return TrainedRatings(
            names=[architecture.name for architecture in architectures],
            users=table[: shape[0]],
            items=table[shape[0] :],
            widths=[architecture.width for architecture in architectures],
            heads=heads,
            mean=mean,
            spread=std,
            bounds=[float(ratings.min()), float(ratings.max())],
        )


def _fit_meta_learner(features: np.ndarray, targets: np.ndarray, base_count: int) -> np.ndarray:
    """Fit a ridge regression that shrinks toward the mean of the first `base_count` features.

    Returns:
        The coefficients, with the intercept last.
    """
    coefficients = np.zeros(features.shape[1] + 1)
    coefficients[:base_count] = 1 / base_count
    if len(targets) >= _MIN_META_RATINGS:
        residuals = targets - features @ coefficients[:-1]
        ridge = RidgeCV(_RIDGE_ALPHAS).fit(features, residuals)
        coefficients += np.append(ridge.coef_, ridge.intercept_)
    return coefficients
