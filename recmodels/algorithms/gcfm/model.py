"""The GCFM estimator."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from scipy import special

from nightrec.recmodels.algorithms import torch_setup
from nightrec.recmodels.algorithms.gcfm.attribution import build_background
from nightrec.recmodels.algorithms.gcfm.fields import (
    UNSEEN_ROW,
    EncodedSamples,
    InputField,
    fit_fields,
)
from nightrec.recmodels.algorithms.gcfm.network import GCFMNetwork
from nightrec.recmodels.algorithms.gcfm.settings import GCFMSettings
from nightrec.recmodels.algorithms.gcfm.trained import TrainedGCFM
from nightrec.recmodels.algorithms.gcfm.training import LabelledRows, fit_calibration, train_network
from nightrec.recmodels.kernels import Compute

# Without a validation set, one row in this many is held out, up to a maximum.
_HOLDOUT_DIVISOR = 10
_MAX_HOLDOUT_ROWS = 50_000
# The positive rate is clipped this far from 0 and 1 before its logit becomes the initial bias.
_POSITIVE_RATE_EPSILON = 1e-4
# The quantiles of the background are estimated from at most this many training rows.
_MAX_QUANTILE_ROWS = 4096


class GCFM:
    """A graph-convolved factorization machine: a calibrated binary classifier for tabular data.

    Each column of a polars frame is a field with an embedding. For each sample, every field is
    connected to the nearest fields in embedding space, and graph convolutions cross the
    fields along those edges. The pooled crossings and the first-order terms give the logit.

    Numeric and temporal columns lie on a learned piecewise-linear curve, so cast numeric ids to
    text. A list column is a set of tags, and any other column is categorical. Null has a separate
    embedding, and a value that was not seen in training contributes nothing.

    A frame may have up to 200 columns. Only the 100,000 most frequent values of a column and the
    first 16 tags of a cell are used. Device memory must fit all the encoded training rows, and the
    time per row is quadratic in the number of columns.

    Args:
        seed: The seed of the initial weights, the holdout split, the batch order and dropout.
        compute: The thread budget and the device. By default, all cores, and a GPU if usable.
        **settings: The fields of `GCFMSettings`, such as `dim`, `layers`, `density` and `epochs`.

    Attributes:
        trained: Set by `fit`. The fitted arrays, which a later fit can take as `start`.
        steps: Set by `fit`. The number of training steps taken.
        best_steps: Set by `fit`. The step whose weights were kept.
        rows_trained: Set by `fit`. The total number of rows in all steps.
        settings: The validated hyperparameters.
        seed: The random seed.
        compute: The thread budget and the device.

    Raises:
        pydantic.ValidationError: If a setting is unknown or out of range.

    References:
        Zheng, Wei, Chen, Cao and Lin, TKDE 2021. This code follows a summary of the paper.

    Examples:
        >>> model = GCFM(seed=0).fit(frame, y)
        >>> probabilities = model.predict_proba(frame)
    """

    trained: TrainedGCFM
    steps: int
    best_steps: int
    rows_trained: int

    def __init__(self, *, seed: int = 0, compute: Compute | None = None, **settings: Any) -> None:
        self.settings = GCFMSettings(**settings)
        self.seed = seed
        self.compute = compute or Compute()

    def fit(
        self,
        frame: pl.DataFrame,
        y: Any,
        *,
        weights: Any = None,
        groups: Any = None,
        validation: tuple[Any, ...] | None = None,
        on_check: Callable[[float], None] | None = None,
        start: TrainedGCFM | None = None,
    ) -> Self:
        """Train with early stopping, and calibrate the probabilities on the validation rows.

        Args:
            frame: The features, with one row per sample.
            y: Labels of shape (n_samples,), each 0 or 1.
            weights: Positive sample weights of shape (n_samples,). By default, all are equal.
            groups: Group ids of shape (n_samples,), such as the user of each candidate. The loss
                then also ranks each positive row against the other rows of its group.
            validation: A tuple `(frame, y[, weights[, groups]])`. By default, a random 10% of the
                rows is held out, or 50,000 rows if that is fewer.
            on_check: Called with each validation loss. An exception from `on_check` aborts the fit.
            start: The `trained` of an earlier fit with the same columns and layer sizes. The field
                encodings of `start` are reused, and the weights of `start` are the initial weights.

        Returns:
            The fitted model.

        Raises:
            ConfigError: If the device is unusable.
            DataError: If a frame has no rows, no columns or over 200, or lacks a fitted column, or
                the labels or the weights are invalid.
            TrainingError: If training diverges.
        """
        device = torch_setup.configure_device(self.compute)
        generator = torch.Generator().manual_seed(self.seed)
        fields = start.fields if start else fit_fields(frame, self.settings.bins)
        training_set = LabelledRows.from_frame(fields, device, frame, y, weights, groups)
        if validation is None:
            training_set, validation_set = _split_dataset(training_set, generator)
        else:
            validation_set = LabelledRows.from_frame(fields, device, *validation)

        network = GCFMNetwork(fields, self.settings, generator).to(device)
        if start:
            torch_setup.load_weights(network, start.weights)
        else:
            positive_rate = (training_set.labels * training_set.sample_weights).mean()
            network.direct.bias.data.fill_(positive_rate.logit(_POSITIVE_RATE_EPSILON))
        result = train_network(
            network,
            training_set,
            validation_set,
            generator=generator,
            dropout_seed=self.seed,
            on_check=on_check,
        )

        slope, intercept = fit_calibration(result.validation_logits, validation_set)
        table = _export_embedding_table(fields, self.settings, result.weights)
        background = build_background(fields, _draw_samples(training_set, generator), self.seed)
        self.trained = TrainedGCFM(
            self.settings, fields, result.weights, table, slope, intercept, background
        )
        self.steps = result.step_count
        self.best_steps = result.best_step
        self.rows_trained = result.trained_row_count
        return self

    def predict_proba(self, frame: pl.DataFrame) -> np.ndarray:
        """Predict the probability of the label 1 for each row of `frame`.

        Args:
            frame: A frame that has the training columns, in any order. Other columns are ignored.

        Returns:
            A float64 array of shape (n_samples,). A row's result does not depend on the other rows.

        Raises:
            DataError: If a training column is missing, or a numeric column is no longer numeric.
        """
        return special.expit(self.trained.predict_logits(frame).astype(np.float64))

    def explain(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the interaction effect of each pair of fields on each row's logit.

        The effect is what the two values add to the logit together, beyond what each adds alone,
        relative to the fields' distributions in the training data. It is 0 in an additive model,
        and for a constant field. Each pair of fields costs 32 predictions for each row, so limit
        the row count of `frame`.

        Args:
            frame: A frame that has the training columns.

        Returns:
            One row per pair of fields, with the columns `row` (the index in `frame`), `field`,
            `field_value`, `neighbour`, `neighbour_value` and `contribution`, sorted by `row` and
            then by descending magnitude. The values are text, or null if missing.

        Raises:
            DataError: If a training column is missing, or a numeric column is no longer numeric.
        """
        return self.trained.explain(frame)


def _split_dataset(
    dataset: LabelledRows, generator: torch.Generator
) -> tuple[LabelledRows, LabelledRows]:
    """Split `dataset` randomly into a training set and a validation set.

    If `dataset` has only one sample, both sets contain that sample.
    """
    order = torch.randperm(dataset.sample_count, generator=generator)
    split = min(max(dataset.sample_count // _HOLDOUT_DIVISOR, 1), _MAX_HOLDOUT_ROWS)
    training_indices = order[split:] if len(order) > 1 else order
    return dataset.take(training_indices), dataset.take(order[:split])


def _draw_samples(dataset: LabelledRows, generator: torch.Generator) -> EncodedSamples:
    """Return up to `_MAX_QUANTILE_ROWS` random samples of `dataset`, as NumPy arrays."""
    order = torch.randperm(dataset.sample_count, generator=generator)
    subset = dataset.take(order[:_MAX_QUANTILE_ROWS])
    return EncodedSamples(subset.rows.cpu().numpy(), subset.slot_weights.cpu().numpy())


def _export_embedding_table(
    fields: list[InputField], settings: GCFMSettings, weights: dict[str, np.ndarray]
) -> np.ndarray:
    """Return the transposed embedding table, computed in float64 and stored in float32."""
    network = GCFMNetwork.from_weights(fields, settings, weights)
    table = network.build_embedding_table().T.float().numpy().copy()
    table[:, UNSEEN_ROW] = 0
    return table
