"""Tests of the diffusion kernel against SciPy's matrix exponential."""

import numpy as np
from optuna.distributions import IntDistribution
from scipy import linalg

from nightrec.recmodels.algorithms.graph_bo.space import Axis


def test_path_kernel_is_the_normalised_diffusion_kernel():
    laplacian = np.diag([1, 2, 2, 1]) - np.eye(4, k=1) - np.eye(4, k=-1)
    diffusion = linalg.expm(-(0.7**2) * 9 / 4 * laplacian)
    expected = diffusion / np.sqrt(np.outer(diffusion.diagonal(), diffusion.diagonal()))
    nodes = np.arange(4.0)
    kernel, _ = Axis("path", IntDistribution(1, 4)).compute_kernel(nodes, nodes, length_scale=0.7)
    np.testing.assert_allclose(kernel, expected)
