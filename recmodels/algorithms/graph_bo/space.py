"""A search space as a product of graphs, one for each hyperparameter (COMBO, Oh et al. 2019).

Ordered values form a path graph, and unordered values a complete graph. A point has one coordinate
per hyperparameter: a node index for a discrete hyperparameter, a value in [0, 1] for a continuous
hyperparameter, and NaN for an inactive hyperparameter.
"""

from functools import cached_property
from typing import Any

import numpy as np
from optuna.distributions import CategoricalDistribution, IntDistribution

# A numeric range with more steps than this is treated as continuous.
_MAX_PATH_NODES = 32
# The lower bound on the diffusion kernel, which its log derivative is divided by.
_MIN_DIFFUSION = 1e-12


class Axis:
    """A search space dimension: a hyperparameter's encoding, neighbour sampling and kernel.

    Attributes:
        name: The hyperparameter's name.
        distribution: The hyperparameter's Optuna distribution.
        values: The value of each node, or None if the hyperparameter is continuous.
        is_ordered: Whether the values have an order. A categorical distribution is ordered if the
            choices are more than two numbers in ascending order. A final None, for no limit, may
            follow them.
    """

    def __init__(self, name: str, distribution: Any) -> None:
        self.name = name
        self.distribution = distribution
        self.values: list[Any] | None = None
        self.is_ordered = True
        if isinstance(distribution, CategoricalDistribution):
            choices: list[Any] = list(distribution.choices)
            numbers = choices[:-1] if choices[-1] is None else choices
            is_numeric = all(type(number) in (int, float) for number in numbers)
            self.values = choices
            self.is_ordered = is_numeric and len(numbers) > 2 and numbers == sorted(numbers)
        elif distribution.step:
            node_count = round((distribution.high - distribution.low) / distribution.step) + 1
            if node_count <= _MAX_PATH_NODES:
                self.values = [
                    min(distribution.low + node * distribution.step, distribution.high)
                    for node in range(node_count)
                ]

    def encode_value(self, value: Any) -> float:
        """Convert the hyperparameter value `value` to its coordinate on this axis."""
        distribution = self.distribution
        if isinstance(distribution, CategoricalDistribution):
            return distribution.to_internal_repr(value)
        if self.values:
            return round((value - distribution.low) / distribution.step)
        low, high, value = self._apply_log_transform([distribution.low, distribution.high, value])
        return (value - low) / (high - low)

    def decode_coordinate(self, coordinate: float) -> Any:
        """Convert `coordinate` to the nearest valid hyperparameter value."""
        if self.values:
            return self.values[int(coordinate)]
        distribution = self.distribution
        low, high = self._apply_log_transform([distribution.low, distribution.high])
        value = low + coordinate * (high - low)
        if distribution.log:
            value = np.exp(value)
        if distribution.step:
            step_count = round((value - distribution.low) / distribution.step)
            value = distribution.low + step_count * distribution.step
        value = np.clip(value, distribution.low, distribution.high)
        return int(value) if isinstance(distribution, IntDistribution) else float(value)

    def convert_quantiles(self, quantiles: np.ndarray) -> np.ndarray:
        """Map `quantiles`, which are uniform in [0, 1), to uniformly distributed coordinates."""
        return np.floor(quantiles * len(self.values)) if self.values else quantiles

    def sample_neighbours(
        self, coordinates: np.ndarray, scale: float, rng: np.random.Generator
    ) -> np.ndarray:
        """Sample a neighbour of each of `coordinates`: an adjacent node, or a Gaussian step.

        `scale` is the standard deviation of the step on a continuous axis.
        """
        if not self.values:
            return np.clip(coordinates + rng.normal(0, scale, len(coordinates)), 0, 1)
        node_count = len(self.values)
        if self.is_ordered:
            return np.clip(coordinates + rng.choice([-1, 1], len(coordinates)), 0, node_count - 1)
        return (coordinates + rng.integers(1, node_count, len(coordinates))) % node_count

    def compute_kernel(
        self, left: np.ndarray, right: np.ndarray, length_scale: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Compute the kernel of `left` and `right`: diffusion, or Matérn 5/2 if continuous.

        Returns:
            The kernel, of shape (len(left), len(right)), and the derivative of its logarithm with
            respect to log(length_scale).
        """
        if self.values:
            node_kernel, node_log_derivative = self._compute_diffusion_kernel(length_scale)
            cells = np.ix_(np.nan_to_num(left).astype(int), np.nan_to_num(right).astype(int))
            kernel = node_kernel[cells]
            log_derivative = node_log_derivative[cells]
        else:
            distance = np.abs(left[:, None] - right) * (5**0.5 / length_scale)
            polynomial = 1 + distance + distance * distance / 3
            kernel = polynomial * np.exp(-distance)
            log_derivative = distance * distance * (1 + distance) / (3 * polynomial)
        is_left_inactive = np.isnan(left)[:, None]
        is_right_inactive = np.isnan(right)
        if is_left_inactive.any() or is_right_inactive.any():
            # Two inactive coordinates are identical, and an inactive and an active one are
            # uncorrelated. This keeps the kernel positive semi-definite.
            is_either_inactive = is_left_inactive | is_right_inactive
            kernel = np.where(is_either_inactive, is_left_inactive & is_right_inactive, kernel)
            log_derivative = np.where(is_either_inactive, 0, log_derivative)
        return kernel, log_derivative

    def _compute_diffusion_kernel(self, length_scale: float) -> tuple[np.ndarray, np.ndarray]:
        """Return exp(-beta * Laplacian), normalised to a unit diagonal, and its log derivative.

        beta is scaled so that `length_scale` is comparable to that of a continuous [0, 1] axis.
        """
        eigenvalues, eigenvectors = self._laplacian_spectrum
        node_count = len(eigenvalues)
        beta = length_scale**2 * ((node_count - 1) ** 2 / 4 if self.is_ordered else 1 / node_count)
        decay = np.exp(-beta * eigenvalues)
        kernel = np.maximum((eigenvectors * decay) @ eigenvectors.T, _MIN_DIFFUSION)
        derivative = (eigenvectors * (-2 * beta * eigenvalues * decay)) @ eigenvectors.T
        log_derivative = derivative / kernel
        norms = np.sqrt(kernel.diagonal())
        norm_log_derivative = log_derivative.diagonal() / 2
        return (
            kernel / np.outer(norms, norms),
            log_derivative - norm_log_derivative - norm_log_derivative[:, None],
        )

    @cached_property
    def _laplacian_spectrum(self) -> tuple[np.ndarray, np.ndarray]:
        node_count = len(self.values or ())
        if self.is_ordered:
            adjacency = np.eye(node_count, k=1) + np.eye(node_count, k=-1)
        else:
            adjacency = 1 - np.eye(node_count)
        return np.linalg.eigh(np.diag(adjacency.sum(axis=1)) - adjacency)

    def _apply_log_transform(self, values: list[float]) -> np.ndarray:
        return np.log(values) if self.distribution.log else np.array(values, float)
