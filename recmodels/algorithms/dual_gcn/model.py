"""The dual GCN estimator."""

from typing import Any, Self

import numpy as np
import torch
from scipy import sparse

from nightrec.recmodels.algorithms import torch_setup
from nightrec.recmodels.algorithms.dual_gcn.factors import Factors
from nightrec.recmodels.algorithms.dual_gcn.settings import DualGCNSettings
from nightrec.recmodels.algorithms.dual_gcn.tower import BIAS_COLUMN_COUNT, compute_singular_values
from nightrec.recmodels.algorithms.dual_gcn.training import (
    MAX_VALIDATION_USERS,
    VALIDATION_INTERVAL_STEPS,
    Checkpoint,
    TowerWeights,
    Trainer,
    predict_click_probabilities,
)
from nightrec.recmodels.kernels import Compute, get_entry_rows, replace_values, to_canonical_csr
from nightrec.schemas import ConfigError, DataError

_HOLDOUT_FRACTION = 0.1
# The minimum click count of a user who contributes to the holdout set.
_MIN_HOLDOUT_USER_CLICKS = 3
# After early stopping, training continues on all clicks for the best step count divided by this.
_REFIT_STEP_DIVISOR = 4


class DualGCN:
    """Two graph convolutional networks that separate preference from exposure in a click log.

    A click requires both preference for the item and exposure to the item:

        P(click) = sigmoid(preference logit) * sigmoid(exposure logit).

    Each logit is the dot product of a user's and an item's vector from a LightGCN tower. Training
    is expectation-maximisation on the cross-entropy of all user-item pairs. Only the exposure tower
    is given popularity and recency, so the preference tower is less biased by those covariates.

    A platform shows people what it expects them to like, so the exposure tower absorbs much of
    their taste, and the preference tower learns only what varies among the items shown. `score`
    therefore adds `exposure_evidence` times the exposure logit to the preference logit.

    `variant="single"` trains one tower, which is LightGCN, or matrix factorization with `layers=0`.
    `variant="ipw"` trains one tower under inverse-propensity weighting.

    Every step propagates over the whole graph, so device memory must fit the log and several arrays
    of shape (n_users + n_items, dim). Up to 262,144 user-item pairs the loss is exact. Beyond that,
    the unlogged pairs are sampled without bias. The scoring methods return dense arrays, so call
    these methods on blocks of users.

    Args:
        seed: The seed of the initial embeddings, the negative samples and the holdout split.
        compute: The thread budget and the device. By default, all cores, and a GPU if usable.
        **settings: The fields of `DualGCNSettings`, such as `variant`, `dim`, `layers`, `l2` and
            `steps`.

    Attributes:
        factors: Set by `fit`. The user and item vectors of the preference tower, and then of the
            exposure tower if `variant` is `"dual"`.
        weights: Set by `fit`. Each tower's parameters, which a later fit can take as `start`.
        best_steps: Set by `fit`. The step with the best validation NDCG, or `steps` if there was no
            validation.
        settings: The validated hyperparameters.
        seed: The random seed.
        compute: The thread budget and the device.

    Raises:
        pydantic.ValidationError: If a setting is unknown or out of range.

    References:
        Wang, "Autodebias GCN", 2024.

        He et al., "LightGCN: Simplifying and Powering Graph Convolution Network for
        Recommendation", SIGIR 2020.

    Examples:
        >>> model = DualGCN(seed=0).fit(clicks, impressions=impressions)
        >>> logits = model.score([0, 1, 2])
    """

    factors: list[Factors]
    weights: list[TowerWeights]
    best_steps: int

    def __init__(self, *, seed: int = 0, compute: Compute | None = None, **settings: Any) -> None:
        self.settings = DualGCNSettings(**settings)
        self.seed = seed
        self.compute = compute or Compute()

    def fit(
        self,
        x: Any,
        *,
        impressions: Any = None,
        recency: np.ndarray | None = None,
        propensities: np.ndarray | None = None,
        validation: Any = None,
        start: list[TowerWeights] | None = None,
    ) -> Self:
        """Fit the towers.

        Training stops early when NDCG@20 on `validation` no longer improves. Without `validation`,
        early stopping uses 10% of the clicks of up to 2,000 users, and training then continues on
        all clicks for about a quarter of `best_steps`. With `patience=None`, training runs every
        step and ignores `validation`.

        Args:
            x: A sparse or dense matrix of shape (n_users, n_items). A positive entry is a click,
                and the value is the click's weight in the loss.
            impressions: A matrix of the shape of `x`, which is positive where an item was shown.
            recency: Shape (n_items,). Each item's recent event count, for the exposure tower.
            propensities: For `variant="ipw"`, exposure probabilities of shape (n_items,) or
                (n_users, n_items). By default, `propensities` are estimated from item popularity.
            validation: Held-out clicks, as a matrix of the shape of `x`.
            start: The `weights` of an earlier fit with the same shapes. Rows of NaN, such as those
                of new users or items, are initialised at random.

        Returns:
            The fitted model.

        Raises:
            ConfigError: If a matrix is a data frame or has the wrong shape, or the device is
                unusable.
            DataError: If `x` has no clicks or a negative value, a matrix contains NaN or infinity,
                or `validation` is empty.
            TrainingError: If training diverges.
        """
        x = _validate_clicks(x)
        impressions = to_canonical_csr(x.shape if impressions is None else impressions)
        _require_shape("impressions", impressions, x.shape)
        if validation is not None:
            _require_shape("validation", validation, x.shape)
        device = torch_setup.configure_device(self.compute)
        generator = torch.Generator().manual_seed(self.seed)

        def train_towers(
            clicks: sparse.csr_array,
            held_out: sparse.csr_array | None,
            step_count: int,
            initial_weights: list[TowerWeights] | None,
        ) -> Checkpoint:
            training_impressions = impressions
            if held_out is not None:  # A held-out click must not become an unclicked impression.
                training_impressions = to_canonical_csr((impressions > 0) > (held_out > 0))
            trainer = Trainer(
                clicks,
                training_impressions,
                recency=recency,
                propensities=propensities,
                start=initial_weights,
                settings=self.settings,
                device=device,
                generator=generator,
            )
            return trainer.train(step_count, held_out)

        clicks, held_out = self._split_clicks(x, validation)
        self.factors, self.weights, self.best_steps = train_towers(
            clicks, held_out, self.settings.steps, start
        )
        if validation is None and held_out is not None:
            refit_steps = max(VALIDATION_INTERVAL_STEPS, self.best_steps // _REFIT_STEP_DIVISOR)
            self.factors, self.weights, _ = train_towers(x, None, refit_steps, self.weights)
        return self

    def score(self, user_rows: Any) -> np.ndarray:
        """Compute preference logits for the training users `user_rows`, including seen items.

        With two towers, a score is the preference tower's logit plus `exposure_evidence` times the
        exposure tower's.

        Args:
            user_rows: Row indices of the matrix that was given to `fit`.

        Returns:
            A float32 array of shape (len(user_rows), n_items).
        """
        return self._combine_logits([tower.users[user_rows] for tower in self.factors])

    def exposure(self, user_rows: Any) -> np.ndarray:
        """Compute exposure logits for the training users `user_rows`.

        Args:
            user_rows: Row indices of the matrix that was given to `fit`.

        Returns:
            A float32 array of shape (len(user_rows), n_items).

        Raises:
            ConfigError: If `variant` is not `"dual"`.
        """
        if len(self.factors) == 1:
            raise ConfigError(
                f'variant="{self.settings.variant}" has no exposure tower.',
                hint='Fit with variant="dual".',
            )
        exposure = self.factors[1]
        return exposure.users[user_rows] @ exposure.items.T

    def click_probability(self, user_rows: Any) -> np.ndarray:
        """Compute the product of the towers' probabilities for the training users `user_rows`.

        Args:
            user_rows: Row indices of the matrix that was given to `fit`.

        Returns:
            A float32 array of shape (len(user_rows), n_items).
        """
        return predict_click_probabilities(self.factors, user_rows)

    def score_histories(self, histories: Any) -> np.ndarray:
        """Compute preference logits for users who were not in the training matrix.

        A user's vector comes from one propagation step over their history, followed by a linear map
        that was fitted on the training users.

        Args:
            histories: A matrix of shape (n_histories, n_items). Each non-zero entry is a click.

        Returns:
            A float32 array of shape (n_histories, n_items).
        """
        matrix = to_canonical_csr(histories)
        return self._combine_logits([tower.fold_in(matrix) for tower in self.factors])

    def spectra(self) -> list[np.ndarray]:
        """Compute the singular values of each tower's logit matrix, without its biases.

        Returns:
            For each element of `factors`, one value per embedding dimension, in descending order.
        """
        spectra = []
        for tower in self.factors:
            users = torch.tensor(tower.users[:, :-BIAS_COLUMN_COUNT])
            items = torch.tensor(tower.items[:, :-BIAS_COLUMN_COUNT])
            spectra.append(compute_singular_values(users, items).numpy())
        return spectra

    def _combine_logits(self, user_vectors: list[np.ndarray]) -> np.ndarray:
        """Return the preference scores of users who have `user_vectors` in each tower."""
        scores = user_vectors[0] @ self.factors[0].items.T
        if len(self.factors) > 1:
            scores += (self.settings.exposure_evidence * user_vectors[1]) @ self.factors[1].items.T
        return scores

    def _split_clicks(
        self, x: sparse.csr_array, validation: Any
    ) -> tuple[sparse.csr_array, sparse.csr_array | None]:
        """Return the training clicks of `x`, and the early-stopping validation clicks or None."""
        if not self.settings.patience:
            return x, None
        if validation is None:
            clicks, held_out = _hold_out_clicks(x, self.seed)
            return (clicks, held_out) if held_out.nnz else (x, None)
        held_out = to_canonical_csr(validation)
        if not held_out.nnz:
            raise DataError("validation has no clicks.", hint="Omit it, or add clicks to it.")
        return x, held_out


def _validate_clicks(x: Any) -> sparse.csr_array:
    clicks = to_canonical_csr(x)
    if not clicks.nnz:
        raise DataError(
            f"DualGCN needs at least one click, but x of shape {clicks.shape} has none."
        )
    if (clicks.data < 0).any():
        raise DataError(f"x must be non-negative, but its minimum is {clicks.data.min():g}.")
    return clicks


def _require_shape(name: str, matrix: Any, shape: tuple[int, int]) -> None:
    if matrix.shape != shape:
        raise ConfigError(f"{name} must have the shape of x, {shape}: got {matrix.shape}.")


def _hold_out_clicks(x: sparse.csr_array, seed: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Split `x` into training and holdout clicks. The holdout is drawn from a sample of users."""
    rng = np.random.default_rng(seed)
    is_sampled_user = rng.permutation(x.shape[0]) < MAX_VALIDATION_USERS
    is_sampled_user &= np.diff(x.indptr) >= _MIN_HOLDOUT_USER_CLICKS
    is_held_out = is_sampled_user[get_entry_rows(x)] & (rng.random(x.nnz) < _HOLDOUT_FRACTION)
    training = to_canonical_csr(replace_values(x, np.where(is_held_out, 0, x.data)))
    held_out = to_canonical_csr(replace_values(x, np.where(is_held_out, x.data, 0)))
    return training, held_out
