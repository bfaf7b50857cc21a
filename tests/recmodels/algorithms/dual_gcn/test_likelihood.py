"""Tests of the analytic gradients against torch's autograd on the dense loss."""

import numpy as np
import pytest
import torch

from nightrec.recmodels.algorithms.dual_gcn import likelihood
from nightrec.recmodels.algorithms.dual_gcn.settings import DualGCNSettings
from nightrec.recmodels.kernels import to_canonical_csr

USER_COUNT = 23
ITEM_COUNT = 31


@pytest.fixture
def uniform_draws():
    return torch.rand(USER_COUNT, ITEM_COUNT, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def clicks(uniform_draws):
    return uniform_draws < 0.2


@pytest.fixture
def impressions(uniform_draws):
    return uniform_draws > 0.9


@pytest.fixture
def towers():
    generator = torch.Generator().manual_seed(1)
    shape = (USER_COUNT + ITEM_COUNT, 4)
    return [torch.randn(shape, generator=generator, requires_grad=True) for _ in range(2)]


def create_likelihood(clicks, impressions=None, propensities=None, **settings):
    return likelihood.Likelihood(
        to_canonical_csr(clicks.numpy()),
        to_canonical_csr(tuple(clicks.shape) if impressions is None else impressions.numpy()),
        propensities,
        DualGCNSettings(impression_weight=1, **settings),
        torch.device("cpu"),
    )


def compute_gradients(objective, towers, seed=0):
    vectors = [tower.detach() for tower in towers]
    return torch.cat(objective.compute_gradients(vectors, torch.Generator().manual_seed(seed)))


def compute_probabilities(tower):
    return (tower[:USER_COUNT] @ tower[USER_COUNT:].T).double().sigmoid()


def assert_gradients_match(objective, dense_loss, towers):
    expected = torch.cat(torch.autograd.grad(dense_loss, towers))
    torch.testing.assert_close(compute_gradients(objective, towers), expected, atol=2e-3, rtol=1e-3)


def test_em_gradient_equals_backpropagation_through_the_product(clicks, towers):
    preference, exposure = map(compute_probabilities, towers)
    click = preference * exposure
    loss = -torch.where(clicks, click.log(), 0.4 * (1 - click).log()).sum()
    assert_gradients_match(create_likelihood(clicks, negative_weight=0.4), loss, towers)


def test_impression_trust_of_1_reduces_each_tower_loss_to_binary_cross_entropy(
    clicks, impressions, towers
):
    # Trust applies only to users who have an unclicked impression.
    impressions[:, 0] = True
    clicks[:, 0] = False
    is_logged = clicks | impressions
    preference, exposure = map(compute_probabilities, towers)
    preference_loss = -torch.where(clicks, preference, 1 - preference).log()[is_logged].sum()
    exposure_loss = -torch.where(is_logged, exposure, 1 - exposure).log().sum()
    objective = create_likelihood(clicks, impressions, negative_weight=1, impression_trust=1)
    assert_gradients_match(objective, preference_loss + exposure_loss, towers)


def test_ipw_gradient_matches_the_inverse_propensity_loss(clicks, towers):
    propensities = np.linspace(0.1, 1, ITEM_COUNT)
    labels = clicks / torch.tensor(propensities)
    preference = compute_probabilities(towers[0])
    loss = -(labels * preference.log() + (1 - labels) * (1 - preference).log()).sum()
    objective = create_likelihood(clicks, None, propensities, variant="ipw", negative_weight=1)
    assert_gradients_match(objective, loss, towers[:1])


def test_sampled_gradient_is_unbiased(clicks, impressions, towers, monkeypatch):
    exact = compute_gradients(create_likelihood(clicks, impressions), towers)
    monkeypatch.setattr(likelihood, "MAX_EXACT_PAIRS", 0)
    monkeypatch.setattr(likelihood, "_CHUNK_PAIRS", 100)
    objective = create_likelihood(clicks, impressions, negatives=8)
    samples = torch.stack([compute_gradients(objective, towers, seed) for seed in range(400)])
    standard_errors = samples.std(0) / len(samples) ** 0.5
    assert standard_errors.min() > 0
    assert ((samples.mean(0) - exact).abs() / standard_errors).max() < 4.5
