"""A fitted GCFM as NumPy arrays. Prediction needs no torch, which is imported lazily."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from nightrec.recmodels.algorithms.gcfm import attribution
from nightrec.recmodels.algorithms.gcfm.fields import EncodedSamples, InputField, encode_samples
from nightrec.recmodels.algorithms.gcfm.scoring import CompiledScorer
from nightrec.recmodels.algorithms.gcfm.settings import GCFMSettings
lazy from nightrec.recmodels.algorithms.gcfm.network import GCFMNetwork


@dataclass(frozen=True)
class TrainedGCFM:
    """The state of a fitted GCFM, as a release stores it.

    Attributes:
        settings: The hyperparameters.
        fields: The encoding of each input column.
        weights: The network's state dict.
        table: Shape (dim + 1, n_rows). The transposed embedding table, derived from `weights`.
        slope: The slope of the Platt calibration.
        intercept: The intercept of the Platt calibration.
        background: Each field's distribution in the training data, as the baseline of `explain`.
            None in a model that was stored in format 2.
    """

    settings: GCFMSettings
    fields: list[InputField]
    weights: dict[str, np.ndarray]
    table: np.ndarray
    slope: float = 1.0
    intercept: float = 0.0
    background: EncodedSamples | None = None

    @cached_property
    def network(self) -> GCFMNetwork:
        """The torch network, in float64."""
        return GCFMNetwork.from_weights(self.fields, self.settings, self.weights)

    @cached_property
    def _compiled_scorer(self) -> CompiledScorer:
        return CompiledScorer.from_weights(self.settings, self.fields, self.weights, self.table)

    def predict_logits(self, frame: pl.DataFrame) -> np.ndarray:
        """Return the calibrated float32 logit of each row of `frame`."""
        logits = self._compiled_scorer.predict_logits(encode_samples(self.fields, frame))
        return (self.slope * logits + self.intercept).astype(np.float32)

    def explain(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return the interaction effects for each row of `frame`, as in `GCFM.explain`.

        Without `background`, the contributions are those that format 2 reported: the integrated
        gradients of the directed edges, which include main effects.
        """
        names = pl.Series([field.name for field in self.fields])
        samples = encode_samples(self.fields, frame)
        if self.background is None:
            is_reported, contributions = self.network.integrate_edge_gradients(samples)
        else:
            contributions = attribution.compute_interaction_effects(
                self._compiled_scorer, self.fields, samples, self.background
            )
            is_reported = np.triu(np.ones_like(contributions), k=1)
        rows, fields, neighbours = is_reported.nonzero()
        cells = attribution.format_cells(frame[names.to_list()])
        result = pl.DataFrame(
            {
                "row": rows,
                "field": names.gather(fields),
                "field_value": cells.gather(rows * len(names) + fields),
                "neighbour": names.gather(neighbours),
                "neighbour_value": cells.gather(rows * len(names) + neighbours),
                "contribution": self.slope * contributions[rows, fields, neighbours],
            }
        )
        return result.sort("row", -pl.col("contribution").abs(), maintain_order=True)
