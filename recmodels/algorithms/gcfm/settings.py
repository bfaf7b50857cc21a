"""GCFM's hyperparameters, which can be imported without torch."""

import math
from typing import Literal

from pydantic import Field

from nightrec.schemas import Section

# Prevents a rounding error from incrementing an integral neighbour count.
_CEILING_EPSILON = 1e-9
# The lower bound of an embedding's norm in the cosine distance, which prevents division by zero.
MIN_EMBEDDING_NORM = 1e-12


class GCFMSettings(Section):
    """The hyperparameters of `GCFM`."""

    dim: int = Field(8, ge=1, le=256)
    """The embedding size of each field."""
    layers: int = Field(1, ge=1, le=4)
    """The number of feature crossing layers."""
    filters: int = Field(2, ge=1, le=32)
    """The number of filters in each layer."""
    density: float = Field(0.8, ge=0, le=1)
    """The density of the field graph: 1 is the complete graph, and 0 is an additive model."""
    graph: Literal["nearest", "threshold"] = "nearest"
    """What `density` is a fraction of: the fields (`"nearest"`) or distances (`"threshold"`)."""
    distance: Literal["cosine", "euclidean"] = "cosine"
    """The distance between fields. With `"euclidean"`, a field with a large effect loses edges."""
    pooling: Literal["sum", "mean", "max"] = "sum"
    """How the crossings are pooled over fields: `"sum"`, `"mean"` or `"max"`."""
    hidden: int = Field(64, ge=0, le=4096)
    """The number of hidden units in the prediction head. 0 makes the head linear."""
    bins: int = Field(64, ge=2, le=1024)
    """The maximum number of knots in a numeric field's piecewise-linear embedding."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout rate of the pooled crossings."""
    learning_rate: float = Field(0.01, gt=0)
    """Adam's learning rate."""
    l2: float | None = Field(None, ge=0)
    """The L2 penalty on the first-order weights. If unset it is 50, or less below 20,000 rows."""
    vector_l2: float = Field(1.0, ge=0)
    """The L2 penalty on the embeddings, as a multiple of `l2`."""
    batch_size: int = Field(1024, ge=1)
    """The maximum number of rows in a training step."""
    epochs: int = Field(30, ge=1)
    """The maximum number of passes over the training rows."""
    max_steps: int = Field(20_000, ge=1)
    """The maximum number of steps. The warm start at a later cutoff takes a third of them."""
    patience: int | None = Field(3, ge=1)
    """Stop after this many validations with no gain. If unset, all steps run."""


def count_neighbours(field_count: int, density: float) -> int:
    """Return the out-degree in the `"nearest"` graph of `field_count` fields at `density`."""
    return math.ceil(density * (field_count - 1) - _CEILING_EPSILON)
