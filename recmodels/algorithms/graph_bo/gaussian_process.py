"""Gaussian process regression on a product of graphs, with MAP estimates of its parameters."""

import numpy as np
from scipy import linalg, optimize, special

from nightrec.recmodels.algorithms.graph_bo.space import Axis

# The medians of the log-normal priors. A length scale's is also multiplied by sqrt(n_axes).
_PRIOR_LENGTH_SCALE = 0.35
_PRIOR_PRODUCT_VARIANCE = 0.7
_PRIOR_ADDITIVE_VARIANCE = 1.5
_PRIOR_NOISE_VARIANCE = 3e-3
_UNORDERED_LOG_LENGTH_OFFSET = 0.3
# The priors' standard deviations, and the optimiser's bounds, in log space.
_LOG_LENGTH_STD = 0.8
_LOG_VARIANCE_STD = 1.3
_LOG_NOISE_STD = 2.5
_LOG_KERNEL_BOUNDS = (-3.0, 4.0)
_LOG_NOISE_BOUNDS = (-13.0, 0.5)
_OPTIMIZER_OPTIONS = {"maxiter": 25, "ftol": 1e-5}

# The variance of the kernel's constant term, which models the unknown mean.
_MEAN_VARIANCE = 1
# Numerical bounds that keep the log expected improvement finite.
_MIN_PREDICTIVE_VARIANCE = 1e-14
_Z_SCORE_BOUNDS = (-1e3, 25)
_MIN_TAIL_FACTOR = 1e-300


class GaussianProcess:
    """A surrogate model of the loss, which is fitted on construction.

    The kernel is the product of the axes' kernels plus their sum. The sum learns each
    hyperparameter's main effect from few trials, and the product learns their interactions.

    Args:
        axes: The hyperparameters.
        points: The trials' coordinates, of shape (n_trials, n_axes).
        losses: The trials' standardised losses, of shape (n_trials,).

    Attributes:
        parameters: The logarithms of each axis's length scale, the product term's variance, the
            additive term's variance and the noise variance.
        fitted_losses: The posterior mean at each of `points`.
        best_loss: The minimum of `fitted_losses`.
    """

    def __init__(self, axes: list[Axis], points: np.ndarray, losses: np.ndarray) -> None:
        self.axes = axes
        self.points = points
        self.losses = losses
        log_length = np.log(_PRIOR_LENGTH_SCALE * len(axes) ** 0.5)
        log_lengths = [
            log_length if axis.is_ordered else log_length + _UNORDERED_LOG_LENGTH_OFFSET
            for axis in axes
        ]
        variances = [_PRIOR_PRODUCT_VARIANCE, _PRIOR_ADDITIVE_VARIANCE, _PRIOR_NOISE_VARIANCE]
        self._prior_mean = np.array([*log_lengths, *map(np.log, variances)])
        self._prior_std = np.array(
            [_LOG_LENGTH_STD] * len(axes) + [_LOG_VARIANCE_STD, _LOG_VARIANCE_STD, _LOG_NOISE_STD]
        )
        self.parameters = optimize.minimize(
            self.compute_negative_log_posterior,
            self._prior_mean,
            jac=True,
            method="L-BFGS-B",
            bounds=[_LOG_KERNEL_BOUNDS] * (len(axes) + 2) + [_LOG_NOISE_BOUNDS],
            options=dict(_OPTIMIZER_OPTIONS),
        ).x
        self._update_posterior()

    def compute_negative_log_posterior(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the negative log posterior of `parameters` up to a constant, and its gradient."""
        product, axis_terms, log_derivatives = self._compute_kernel_terms(self.points, parameters)
        identity = np.eye(len(self.points))
        noise = np.exp(parameters[-1]) * identity
        factor = linalg.cho_factor(product + sum(axis_terms) + _MEAN_VARIANCE + noise)
        precision = linalg.cho_solve(factor, identity)
        weights = precision @ self.losses
        negative_log_likelihood = 0.5 * self.losses @ weights + np.log(factor[0].diagonal()).sum()

        # The chain rule, through the derivative of the covariance by each parameter.
        covariance_gradient = 0.5 * (precision - np.outer(weights, weights))
        derivatives = [
            log_derivative * (product + term)
            for term, log_derivative in zip(axis_terms, log_derivatives, strict=True)
        ]
        derivatives += [product, sum(axis_terms), noise]
        gradient = np.array([(covariance_gradient * matrix).sum() for matrix in derivatives])

        z_scores = (parameters - self._prior_mean) / self._prior_std
        return (
            negative_log_likelihood + 0.5 * z_scores @ z_scores,
            gradient + z_scores / self._prior_std,
        )

    def add_pending_points(self, pending: np.ndarray) -> None:
        """Add the `pending` points with pessimistic losses, so that parallel trials avoid them."""
        mean, _ = self.predict(pending)
        self.losses = np.append(self.losses, np.maximum(mean, self.best_loss))
        self.points = np.vstack([self.points, pending])
        self._update_posterior()

    def predict(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the posterior mean and standard deviation of the loss at each of `points`."""
        covariance = self._compute_covariance(points)
        whitened = linalg.solve_triangular(
            self._cholesky, covariance.T, lower=True, check_finite=False
        )
        prior_variance = np.exp(self.parameters[-3:-1]).sum() + _MEAN_VARIANCE
        variance = prior_variance - (whitened**2).sum(axis=0)
        return covariance @ self._weights, np.sqrt(np.maximum(variance, _MIN_PREDICTIVE_VARIANCE))

    def compute_log_expected_improvement(self, points: np.ndarray) -> np.ndarray:
        """Return the log expected improvement on `best_loss` at `points`, up to a constant."""
        mean, std = self.predict(points)
        z = np.clip((self.best_loss - mean) / std, *_Z_SCORE_BOUNDS)
        # The form with erfcx does not underflow where an improvement is very unlikely.
        tail_factor = 1 + z * (np.pi / 2) ** 0.5 * special.erfcx(-z / 2**0.5)
        return np.log(std) - z * z / 2 + np.log(np.maximum(tail_factor, _MIN_TAIL_FACTOR))

    def _update_posterior(self) -> None:
        covariance = self._compute_covariance(self.points)
        noise = np.exp(self.parameters[-1]) * np.eye(len(self.points))
        self._cholesky = linalg.cholesky(covariance + noise, lower=True)
        self._weights = linalg.cho_solve((self._cholesky, True), self.losses)
        self.fitted_losses = covariance @ self._weights
        self.best_loss = self.fitted_losses.min()

    def _compute_covariance(self, points: np.ndarray) -> np.ndarray:
        """Return the covariance of `points` with the training points, without noise."""
        product, axis_terms, _ = self._compute_kernel_terms(points, self.parameters)
        return product + sum(axis_terms) + _MEAN_VARIANCE

    def _compute_kernel_terms(
        self, points: np.ndarray, parameters: np.ndarray
    ) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
        """Return the product term at `points`, and per-axis additive terms and log derivatives."""
        *length_scales, product_variance, additive_variance, _ = np.exp(parameters)
        product = np.full((len(points), len(self.points)), product_variance)
        axis_terms = []
        log_derivatives = []
        for index, (axis, length_scale) in enumerate(zip(self.axes, length_scales, strict=True)):
            kernel, log_derivative = axis.compute_kernel(
                points[:, index], self.points[:, index], length_scale
            )
            product *= kernel
            axis_terms.append(kernel * (additive_variance / len(self.axes)))
            log_derivatives.append(log_derivative)
        return product, axis_terms, log_derivatives
