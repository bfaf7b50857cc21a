"""Tests of references to cached results."""

import cloudpickle
import pytest

from nightrec.tasks.runtime import CachedResult, compute_cached


def double_number(number: int) -> int:
    return 2 * number


@pytest.mark.parametrize("is_reusable", [True, False])
def test_second_call_reuses_only_a_reusable_result(project, is_reusable):
    run = project.run_context
    compute_cached(run, double_number, 21, is_reusable=lambda _: is_reusable)
    reference = compute_cached(run, double_number, 21, is_reusable=lambda _: is_reusable)
    assert reference.timing.reused == is_reusable
    assert reference.load(run) == 42


def test_separately_pickled_references_share_their_inputs():
    references = []
    for _ in range(12):  # Without sharing, each level would double the size.
        references = [
            cloudpickle.loads(cloudpickle.dumps(CachedResult(len, (references,)))) for _ in range(2)
        ]
    assert len(cloudpickle.dumps(references)) < 5000
