"""The optimizer and the learning rate schedule of the torch models."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch.optim.adam import adam

# The defaults of torch.optim.Adam.
_BETA1 = 0.9
_EPSILON = 1e-8


class _ParameterState(NamedTuple):
    parameter: torch.Tensor
    first_moment: torch.Tensor
    second_moment: torch.Tensor
    step_count: torch.Tensor


class Adam:
    """Fused Adam (Kingma and Ba 2015), through torch's functional interface.

    This class replaces `torch.optim.Adam` only to save start-up time. Constructing any
    `torch.optim.Optimizer` imports the `torch._dynamo` compiler, which takes over a second in each
    process. The functional interface runs the same update without that import.

    Args:
        parameters: The tensors to optimise.
        weight_decay: The L2 penalty, which is added to the gradient.
        beta2: The decay rate of the running mean of squared gradients.
    """

    def __init__(
        self, parameters: Iterable[torch.Tensor], weight_decay: float = 0, beta2: float = 0.999
    ) -> None:
        self._weight_decay = weight_decay
        self._beta2 = beta2
        self._states = [
            _ParameterState(
                parameter,
                first_moment=torch.zeros_like(parameter),
                second_moment=torch.zeros_like(parameter),
                step_count=parameter.new_zeros(()).float(),
            )
            for parameter in parameters
        ]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update each parameter with a gradient at `learning_rate`, and clear the gradient."""
        states = [state for state in self._states if state.parameter.grad is not None]
        if not states:
            return
        parameters, first_moments, second_moments, step_counts = map(
            list, zip(*states, strict=True)
        )
        adam(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=first_moments,
            exp_avg_sqs=second_moments,
            max_exp_avg_sqs=[],
            state_steps=step_counts,
            lr=learning_rate,
            weight_decay=self._weight_decay,
            beta1=_BETA1,
            beta2=self._beta2,
            eps=_EPSILON,
            fused=True,
            amsgrad=False,
            maximize=False,
        )
        for parameter in parameters:
            parameter.grad = None


def anneal_learning_rate(peak: float, progress: float) -> float:
    """Return `peak` while `progress` is below 0.5, and then decay linearly to 0 at 1."""
    return peak * min(1.0, 2 * (1 - progress))
