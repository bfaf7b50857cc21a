"""Shared helpers of the torch models: device selection, seeding and weight conversion."""

import contextlib
from functools import cache

import numpy as np
import torch

from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import ConfigError, TrainingError

# A larger magnitude counts as divergence, because products of such values overflow in scoring.
_MAX_MAGNITUDE = 1e6


def configure_device(compute: Compute) -> torch.device:
    """Set torch's thread count to `compute.threads`, and return the training device.

    Raises:
        ConfigError: If `compute.device` specifies a GPU that torch cannot use.
    """
    _set_thread_count(compute.threads)
    if compute.device == "auto":
        return torch.device("cuda" if _is_gpu_usable("cuda") else "cpu")
    if compute.device != "cpu" and not _is_gpu_usable(compute.device):
        raise ConfigError(
            f'device is "{compute.device}", but torch finds no GPU there that it can run on.',
            hint='Set device to "auto" or "cpu", or install a build of torch for that GPU.',
        )
    return torch.device(compute.device)


@cache
def _is_gpu_usable(device: str) -> bool:
    """Return whether a test computation succeeds on `device`.

    `torch.cuda.is_available` is True even if torch has no kernels for the GPU.
    """
    with contextlib.suppress(RuntimeError, AssertionError):
        return torch.cuda.is_available() and bool(torch.ones(2, device=device).mul(2).sum().item())
    return False


def _set_thread_count(thread_count: int) -> None:
    # A thread's first torch call initialises its count to the last one that any thread set.
    # Trigger that initialisation now, so that it cannot overwrite `thread_count` later.
    torch.get_num_threads()
    torch.set_num_threads(thread_count)


def require_finite(model_name: str, *tensors: torch.Tensor) -> None:
    """Check that the `tensors` of the model `model_name` have not diverged.

    Raises:
        TrainingError: If a value is NaN, or its magnitude is at least `_MAX_MAGNITUDE`.
    """
    if not all(bool((tensor.abs() < _MAX_MAGNITUDE).all()) for tensor in tensors):
        raise TrainingError(f"{model_name} diverged.", hint="Lower its learning_rate.")


def create_seeded_linear(
    in_features: int, out_features: int, generator: torch.Generator
) -> torch.nn.Linear:
    """Create a linear layer with zero biases, and uniform weights drawn from `generator`.

    Fits run concurrently in threads, so drawing from torch's global generator, as the default
    initialisation does, would not be reproducible.
    """
    layer = torch.nn.Linear(in_features, out_features, device="meta")
    weight = torch.empty(out_features, in_features).uniform_(-1, 1, generator=generator)
    layer.weight = torch.nn.Parameter(weight / in_features**0.5)
    layer.bias = torch.nn.Parameter(torch.zeros(out_features))
    return layer


def export_weights(module: torch.nn.Module) -> dict[str, np.ndarray]:
    """Return a copy of the state dict of `module` as NumPy arrays."""
    return {name: value.cpu().numpy().copy() for name, value in module.state_dict().items()}


def load_weights(module: torch.nn.Module, weights: dict[str, np.ndarray]) -> None:
    """Load the result of `export_weights` into `module`."""
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})


def load_frozen_weights[Module: torch.nn.Module](
    module: Module, weights: dict[str, np.ndarray]
) -> Module:
    """Load `weights` into `module`, and return `module` in float64 with gradients disabled."""
    load_weights(module, weights)
    return module.double().requires_grad_(False)
