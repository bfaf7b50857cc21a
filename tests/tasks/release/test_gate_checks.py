"""Unit tests of the gate's statistical test and exemptions.

See tests/flows/test_gate.py for the end-to-end tests.
"""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy import stats

from harness.projects import Project
from nightrec.schemas import layout
from nightrec.schemas.checks import Acceptance, AlarmState, Check, CheckKind
from nightrec.tasks.data_checks.tasks import check_data
from nightrec.tasks.release import gate
from nightrec.tasks.release.live import LiveRelease

BASELINE_NDCG = np.full(100, 0.5)
MARGIN = 0.1


def create_candidate_ndcg(ndcg_decrease, noise):
    return BASELINE_NDCG - ndcg_decrease + noise * np.resize([1, -1], len(BASELINE_NDCG))


@pytest.mark.parametrize(
    ("ndcg_decrease", "noise", "expected_pass"),
    [
        (-0.1, 0.01, True),
        (0.04, 0.01, True),
        (0.06, 0.01, False),
        (0.06, 0.5, True),
        (0.3, 0.5, False),
    ],
)
def test_comparison_fails_only_if_the_ndcg_decrease_significantly_exceeds_the_margin(
    ndcg_decrease, noise, expected_pass
):
    check = gate.compare_ndcg(
        "baseline", create_candidate_ndcg(ndcg_decrease, noise), BASELINE_NDCG, MARGIN
    )

    assert check.passed == expected_pass
    assert check.numbers["limit"] == pytest.approx(-0.05)


@pytest.mark.parametrize(("ndcg_decrease", "noise"), [(-0.1, 0.01), (0.06, 0.01), (0.3, 0.5)])
def test_comparison_interval_matches_the_paired_t_test(ndcg_decrease, noise):
    candidate_ndcg = create_candidate_ndcg(ndcg_decrease, noise)
    expected = stats.ttest_rel(candidate_ndcg, BASELINE_NDCG).confidence_interval()

    check = gate.compare_ndcg("baseline", candidate_ndcg, BASELINE_NDCG, MARGIN)

    assert check.numbers["low"] == pytest.approx(expected.low)
    assert check.numbers["high"] == pytest.approx(expected.high)


@pytest.mark.parametrize(
    ("accepted_check", "expected_kinds"),
    [
        ("freshness", []),
        ("volume", []),
        ("popular items", []),
        ("known users", [CheckKind.BASELINE]),
        ("known items", [CheckKind.BASELINE, CheckKind.COVERAGE, CheckKind.CHURN]),
    ],
)
def test_accepted_data_check_exempts_only_the_related_gate_checks(
    tmp_path, accepted_check, expected_kinds
):
    project = Project.create_shop(tmp_path)
    acceptance = Acceptance(since="2025-12-28", until="2025-12-29", checks=[accepted_check])
    project.store.write(layout.ALARMS, AlarmState(accepted=[acceptance]).to_bytes())
    data_checks = check_data.function(*project.load_dataset())
    live = LiveRelease(pointer=Mock())
    failed_checks = [Check.create(kind, passed=False, detail="") for kind in CheckKind]

    exempt_checks = [
        check for check in failed_checks if gate._find_exemption(check, live, data_checks)
    ]

    assert [check.kind for check in exempt_checks] == expected_kinds
