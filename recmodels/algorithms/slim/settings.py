"""SLIM's hyperparameters, and the options tuple of the three compiled solvers."""

from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from nightrec.recmodels.kernels.simd import kernel, maximum
from nightrec.schemas import Section

# A solver's result: each target's number of weights, and then the predictor items and the values
# of all the weights, concatenated in the order of the targets.
type SparseColumns = tuple[np.ndarray, np.ndarray, np.ndarray]


class SlimSettings(Section):
    """The hyperparameters of `SLIM`."""

    l1: float = Field(2.0, ge=0)
    """The L1 penalty on the weights. A larger value gives a sparser model."""
    l2: float = Field(100.0, ge=0)
    """The L2 penalty on the weights."""
    positive: bool = True
    """Whether the weights are constrained to be non-negative."""
    past_only: bool = False
    """Whether to predict an item only from what each of its users had strictly before it."""
    neighbours: int = Field(0, ge=0, le=5000)
    """The number of nearest neighbours that each item is regressed on. 0 uses all items."""
    max_weights: int | None = Field(None, ge=1)
    """The number of largest weights that each item keeps after solving. If unset, it keeps all."""
    tolerance: float = Field(1e-4, gt=0)
    """The convergence threshold: the solver stops when no coordinate step exceeds it."""
    max_sweeps: int = Field(1000, ge=1)
    """The maximum number of coordinate descent passes."""


class SolverOptions(NamedTuple):
    """The settings that the solvers read, as a type that numba can compile.

    Attributes:
        l1: The L1 penalty on positive weights.
        l1_negative: The L1 penalty on negative weights. Infinity forbids negative weights.
        l2: The L2 penalty.
        tolerance: The convergence threshold on a coordinate step.
        max_sweeps: The maximum number of passes.
    """

    l1: np.float32
    l1_negative: np.float32
    l2: np.float32
    tolerance: float
    max_sweeps: int

    @classmethod
    def from_settings(cls, settings: SlimSettings) -> SolverOptions:
        """Convert `settings` to the numeric types that the solver kernels take."""
        return cls(
            l1=np.float32(settings.l1),
            l1_negative=np.float32(np.inf if settings.positive else settings.l1),
            l2=np.float32(settings.l2),
            tolerance=settings.tolerance,
            max_sweeps=settings.max_sweeps,
        )


@kernel
def soft_threshold(correlation: Any, options: SolverOptions) -> Any:
    """Shrink each lane of `correlation` toward zero by the L1 penalty in `options`.

    Given a predictor's correlation with the partial residual, the result is the predictor's optimal
    weight multiplied by the curvature.
    """
    positive_part = maximum(correlation - options.l1, 0.0)
    negative_part = maximum(0.0 - correlation - options.l1_negative, 0.0)
    return positive_part - negative_part
