"""Tests that a change to a plugin kernel's dependencies invalidates the kernel's disk cache."""

import importlib
import os
import subprocess
import sys

import pytest

from nightrec.recmodels.kernels import cache

HELPERS = """
from typing import NamedTuple
from numba.extending import overload
from nightrec.recmodels.kernels import kernel

FACTOR = 10
OFFSET = 100

class Pair(NamedTuple):
    first: int
    second: int

@kernel
def scale(value):
    return FACTOR * value

@kernel
def increment(value):
    return scale(value) + 1

@kernel
def unused(value):
    return value - 5

def stub():
    raise NotImplementedError

@overload(stub)
def overload_stub():
    return lambda: 7
"""
CALLER = """
import kernel_helpers
from kernel_helpers import OFFSET, Pair, increment
from nightrec.recmodels.kernels import kernel

@kernel
def compute(pair):
    return {expression}
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that reimports and runs a kernel, and returns the result and cache hits."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def import_and_run_kernel(expression, helpers=HELPERS):
        cache._hash_module_source.cache_clear()
        (tmp_path / "kernel_helpers.py").write_text(helpers)
        (tmp_path / "kernel_caller.py").write_text(CALLER.format(expression=expression))
        importlib.invalidate_caches()
        caller = importlib.import_module("kernel_caller")
        result = caller.compute(caller.Pair(first=2, second=3))
        del sys.modules["kernel_caller"], sys.modules["kernel_helpers"]
        return result, caller.compute.stats.cache_hits.total()

    return import_and_run_kernel


@pytest.mark.parametrize(
    ("expression", "old_text", "new_text", "expected"),
    [
        pytest.param("increment(2)", "+ 1", "+ 2", 22, id="callee"),
        pytest.param("increment(2)", "FACTOR * value", "FACTOR + value", 13, id="indirect callee"),
        pytest.param("increment(2)", "FACTOR = 10", "FACTOR = 20", 41, id="constant of a callee"),
        pytest.param("kernel_helpers.scale(2)", "FACTOR * v", "FACTOR - v", 8, id="attribute"),
        pytest.param("OFFSET", "OFFSET = 100", "OFFSET = 200", 200, id="imported constant"),
        pytest.param("kernel_helpers.stub()", "lambda: 7", "lambda: 8", 8, id="overload"),
        pytest.param(
            "pair.first", "first: int\n    second", "second: int\n    first", 2, id="field order"
        ),
    ],
)
def test_kernel_is_recompiled_when_a_dependency_in_another_file_changes(
    run_kernel, expression, old_text, new_text, expected
):
    run_kernel(expression)
    result, hit_count = run_kernel(expression, HELPERS.replace(old_text, new_text))
    assert result == expected
    assert hit_count == 0


def test_cached_kernel_is_reused_after_unrelated_edits(run_kernel):
    run_kernel("increment(OFFSET)")
    edited = "# A comment that moves every line.\n" + HELPERS.replace("value - 5", "value - 6")
    _, hit_count = run_kernel("increment(OFFSET)", edited)
    assert hit_count == 1


def test_built_in_kernel_is_reused_by_a_process_with_another_hash_seed():
    script = (
        "import numpy as np; from nightrec.recmodels.kernels import top_k as module; "
        "module.select_top_k(np.ones((1, 2)), 1); "
        "print(module._select_top_k.stats.cache_hits.total())"
    )
    namespace = {}
    exec(script, namespace)
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == "1"
