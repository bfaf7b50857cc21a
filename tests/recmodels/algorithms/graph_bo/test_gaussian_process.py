"""Tests of the analytic gradient of the log posterior against finite differences."""

import numpy as np
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from scipy import optimize

from nightrec.recmodels.algorithms.graph_bo.gaussian_process import GaussianProcess
from nightrec.recmodels.algorithms.graph_bo.space import Axis


def test_gradient_matches_finite_differences_with_inactive_coordinates():
    axes = [
        Axis("ordered", IntDistribution(1, 4)),
        Axis("unordered", CategoricalDistribution("abc")),
        Axis("continuous", FloatDistribution(0, 1)),
    ]
    rng = np.random.default_rng(0)
    points = np.column_stack([axis.convert_quantiles(rng.random(15)) for axis in axes])
    points[::4, 2] = np.nan
    process = GaussianProcess(axes, points, rng.normal(size=15))
    parameters = process.parameters + 0.3
    expected = optimize.approx_fprime(
        parameters, lambda values: process.compute_negative_log_posterior(values)[0], 1e-6
    )
    _, gradient = process.compute_negative_log_posterior(parameters)
    np.testing.assert_allclose(gradient, expected, atol=1e-3)
