"""Tests of device selection when torch has no kernels for the available GPU."""

from unittest.mock import Mock

import pytest
import torch

from nightrec.recmodels import Compute
from nightrec.recmodels.algorithms import torch_setup
from nightrec.schemas.errors import ConfigError


@pytest.fixture(autouse=True)
def unsupported_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("no kernel image")))
    uncached = torch_setup._is_gpu_usable.__wrapped__
    monkeypatch.setattr(torch_setup, "_is_gpu_usable", uncached)


def test_auto_device_falls_back_to_the_cpu():
    assert torch_setup.configure_device(Compute(1)).type == "cpu"


def test_explicit_cuda_device_raises_config_error():
    with pytest.raises(ConfigError, match="no GPU there that it can run on"):
        torch_setup.configure_device(Compute(1, "cuda"))
