"""GCFM's training loop with early stopping, and the calibration of its logits."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from scipy import optimize
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from nightrec.recmodels.algorithms import torch_setup
from nightrec.recmodels.algorithms.gcfm.fields import InputField, encode_samples
from nightrec.recmodels.algorithms.gcfm.network import GCFMNetwork
from nightrec.recmodels.algorithms.optimizer import Adam
from nightrec.recmodels.kernels import split_into_slices
from nightrec.schemas import DataError

# The batch size is reduced for a small dataset, so that an epoch has at least this many steps.
_MIN_STEPS_PER_EPOCH = 24
_MIN_BATCH_ROWS = 16
# Validation follows each epoch, or this many steps if that is sooner.
_MAX_VALIDATION_INTERVAL_STEPS = 200
_VALIDATION_BATCH_ROWS = 1024
_MIN_LOSS_IMPROVEMENT = 1e-5

# The default l2 grows with the row count, because the maximum would suppress every crossing in a
# small table.
_MAX_DEFAULT_L2 = 50
_ROWS_PER_DEFAULT_L2 = 400

# Logits are clipped to this magnitude in the softmax, so that exp does not overflow.
_MAX_SOFTMAX_LOGIT = 30

# The L2 penalty that shrinks the calibration toward the identity on small validation sets.
_CALIBRATION_PENALTY = 10
_CALIBRATION_SLOPE_BOUNDS = (0.1, 10)


class LabelledRows(NamedTuple):
    """Encoded, labelled samples on a device.

    Attributes:
        rows: Shape (n_samples, n_slots). Each slot's row of the embedding table.
        slot_weights: Shape (n_samples, n_slots). Each slot's weight.
        labels: Each sample's label, 0 or 1.
        sample_weights: Each sample's weight in the loss.
        groups: Each sample's group index.
    """

    rows: Tensor
    slot_weights: Tensor
    labels: Tensor
    sample_weights: Tensor
    groups: Tensor

    @classmethod
    def from_frame(
        cls,
        fields: list[InputField],
        device: torch.device,
        frame: pl.DataFrame,
        y: Any,
        weights: Any = None,
        groups: Any = None,
    ) -> LabelledRows:
        """Validate and encode the arguments of `GCFM.fit`, and scale `weights` to a mean of 1.

        Raises:
            DataError: If `frame` is empty or does not match `fields`, or `y` or `weights` is
                invalid.
        """
        labels = np.asarray(y)
        weights = np.ones(frame.height) if weights is None else np.asarray(weights)
        _validate_targets(frame.height, labels, weights)
        if groups is None:
            groups = np.arange(frame.height)
        rows, slot_weights = map(np.ascontiguousarray, encode_samples(fields, frame))
        arrays = (
            rows,
            slot_weights,
            labels.astype(np.float32),
            (weights / weights.mean()).astype(np.float32),
            np.unique(groups, return_inverse=True)[1],
        )
        return cls(*(torch.tensor(array, device=device) for array in arrays))

    @property
    def sample_count(self) -> int:
        """The number of samples."""
        return len(self.labels)

    def take(self, selection: Any) -> LabelledRows:
        """Return the samples at `selection`, which is an index tensor or a slice."""
        return LabelledRows(*(tensor[selection] for tensor in self))


class TrainingResult(NamedTuple):
    """The outcome of `train_network`.

    Attributes:
        weights: The averaged weights at the best validation.
        validation_logits: The logits of `weights` on the validation set.
        best_step: The step with the lowest validation loss.
        step_count: The number of steps taken.
        trained_row_count: The total number of rows in all `step_count` steps.
    """

    weights: dict[str, np.ndarray]
    validation_logits: np.ndarray
    best_step: int
    step_count: int
    trained_row_count: int


def train_network(
    network: GCFMNetwork,
    training: LabelledRows,
    validation: LabelledRows,
    *,
    generator: torch.Generator,
    dropout_seed: int,
    on_check: Callable[[float], None] | None,
) -> TrainingResult:
    """Train `network` with Adam, until the validation loss stops improving.

    A moving average of the weights is validated and returned. The average has lower variance than
    the raw weights, whose graph edges change from step to step.

    Args:
        network: The initialised network, which is modified.
        training: The training samples.
        validation: The samples for early stopping.
        generator: The source of the batch order.
        dropout_seed: The seed of the dropout masks.
        on_check: Called with each validation loss.

    Raises:
        TrainingError: If training diverges.
    """
    settings = network.settings
    row_count = training.sample_count
    batch_size = min(settings.batch_size, max(_MIN_BATCH_ROWS, row_count // _MIN_STEPS_PER_EPOCH))
    steps_per_epoch = max(-(-row_count // batch_size), _MIN_STEPS_PER_EPOCH)
    validation_interval = min(steps_per_epoch, _MAX_VALIDATION_INTERVAL_STEPS)
    max_steps = min(settings.max_steps, settings.epochs * steps_per_epoch)
    batches = islice(_generate_batches(training.groups.cpu(), batch_size, generator), max_steps)

    table_decay = _build_table_decay(network, row_count)
    optimizer = Adam(network.parameters())
    dropout_generator = torch.Generator(network.table.device).manual_seed(dropout_seed)
    averaged_network = copy.deepcopy(network).requires_grad_(False)
    best_loss = np.inf
    checks_without_improvement = 0
    trained_row_count = 0
    for step, indices in enumerate(batches, 1):
        batch = training.take(indices)
        logits = network(batch.rows, batch.slot_weights, dropout_generator)
        _compute_loss(logits, batch).backward()
        assert network.table.grad is not None
        network.table.grad.addcmul_(network.table.detach(), table_decay)
        optimizer.step(settings.learning_rate)
        trained_row_count += len(indices)
        _update_moving_average(
            averaged_network, network, max(2 / (step + 1), 1 / validation_interval)
        )
        if step % validation_interval != 0 and step < max_steps:
            continue

        logits = _predict_logits(averaged_network, validation)
        torch_setup.require_finite("GCFM", logits)
        loss = float(_compute_loss(logits, validation))
        if on_check:
            on_check(loss)
        if loss < best_loss - _MIN_LOSS_IMPROVEMENT or not settings.patience:
            best_loss = loss
            best_step = step
            best_weights = torch_setup.export_weights(averaged_network)
            best_logits = logits.cpu().numpy()
            checks_without_improvement = 0
        else:
            checks_without_improvement += 1
            if checks_without_improvement == settings.patience:
                break
    return TrainingResult(best_weights, best_logits, best_step, step, trained_row_count)


def fit_calibration(logits: np.ndarray, validation: LabelledRows) -> tuple[float, float]:
    """Fit regularised Platt scaling of `logits` on `validation`, and return (slope, intercept)."""
    labels = validation.labels.cpu().numpy()
    weights = validation.sample_weights.cpu().numpy()
    logits = logits.astype(np.float64)

    def compute_objective(parameters: np.ndarray) -> float:
        slope, intercept = parameters
        calibrated = slope * logits + intercept
        penalty = _CALIBRATION_PENALTY * ((slope - 1) ** 2 + intercept**2)
        return float(weights @ (np.logaddexp(0, calibrated) - labels * calibrated) + penalty)

    bounds = [_CALIBRATION_SLOPE_BOUNDS, (None, None)]
    slope, intercept = optimize.minimize(compute_objective, [1.0, 0.0], bounds=bounds).x
    return float(slope), float(intercept)


def _validate_targets(row_count: int, labels: np.ndarray, weights: np.ndarray) -> None:
    if not row_count:
        raise DataError("frame has no rows. GCFM needs at least one.")
    for name, values in (("y", labels), ("weights", weights)):
        if values.shape != (row_count,):
            raise DataError(
                f"{name} must have one value per row, shape ({row_count},): got {values.shape}."
            )
    if not np.isin(labels, (0, 1)).all():
        raise DataError("Each label in y must be 0 or 1.")
    if not (np.isfinite(weights) & (weights > 0)).all():
        raise DataError("Each value in weights must be positive and finite.")


def _generate_batches(
    groups: Tensor, batch_size: int, generator: torch.Generator
) -> Iterator[Tensor]:
    """Yield batches of sample indices indefinitely, shuffling `groups` as units in each epoch."""
    batch_count = -(-len(groups) // batch_size)
    while True:
        group_ranks = torch.randperm(int(groups.max()) + 1, generator=generator)
        yield from group_ranks[groups].argsort(stable=True).tensor_split(batch_count)


def _build_table_decay(network: GCFMNetwork, row_count: int) -> Tensor:
    """Return the weight decay of each column of the embedding table, relative to the mean loss."""
    settings = network.settings
    l2 = settings.l2
    if l2 is None:
        l2 = min(_MAX_DEFAULT_L2, row_count / _ROWS_PER_DEFAULT_L2)
    decay = torch.full_like(network.table[0], settings.vector_l2 * l2 / row_count)
    decay[-1] = l2 / row_count  # The first-order terms.
    return decay


def _update_moving_average(
    averaged_network: GCFMNetwork, network: GCFMNetwork, rate: float
) -> None:
    for average, parameter in zip(averaged_network.parameters(), network.parameters(), strict=True):
        average.lerp_(parameter.detach(), rate)


def _predict_logits(network: GCFMNetwork, dataset: LabelledRows) -> Tensor:
    batches = map(dataset.take, split_into_slices(dataset.sample_count, _VALIDATION_BATCH_ROWS))
    return torch.cat([network(batch.rows, batch.slot_weights) for batch in batches])


def _compute_loss(logits: Tensor, batch: LabelledRows) -> Tensor:
    """Return the binary cross-entropy of `logits` on `batch`, plus the per-group softmax loss."""
    pointwise_loss = binary_cross_entropy_with_logits(logits, batch.labels, batch.sample_weights)
    groups, group_indices = batch.groups.unique(return_inverse=True)
    if len(groups) == len(logits):
        return pointwise_loss
    exponentials = logits.clamp(-_MAX_SOFTMAX_LOGIT, _MAX_SOFTMAX_LOGIT).exp()
    group_sums = logits.new_zeros(len(groups)).index_add(0, group_indices, exponentials)
    softmax_losses = group_sums.log()[group_indices] - logits
    return pointwise_loss + (batch.labels * batch.sample_weights * softmax_losses).mean()
