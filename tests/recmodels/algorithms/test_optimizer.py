"""Tests of the functional Adam implementation against torch's optimizer class."""

import torch

from nightrec.recmodels.algorithms.optimizer import Adam


def create_parameter():
    return torch.linspace(-1, 2, 7).requires_grad_()


def test_adam_updates_match_the_torch_optimizer():
    actual = create_parameter()
    expected = create_parameter()
    optimizer = Adam([actual], weight_decay=0.3, beta2=0.99)
    reference = torch.optim.Adam([expected], lr=0.05, betas=(0.9, 0.99), weight_decay=0.3)
    for _ in range(20):
        (actual.sin().sum() + expected.sin().sum()).backward()
        optimizer.step(0.05)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(actual, expected)


def test_parameter_without_a_gradient_is_not_updated():
    used = create_parameter()
    unused = create_parameter()
    optimizer = Adam([used, unused], weight_decay=0.3)
    used.sum().backward()
    optimizer.step(0.05)
    assert unused.equal(create_parameter())
