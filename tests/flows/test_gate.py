"""Tests of the gate's rejection criteria, and of the baselines for a release candidate."""

from datetime import date
from unittest.mock import Mock

import numpy as np
import pytest

from harness.projects import END, Project
from nightrec.flows.nightly import nightly
from nightrec.recmodels.kernels.top_k import RankedLists
from nightrec.recmodels.members.slim import SlimMember
from nightrec.recmodels.members.slim_trend import SlimTrendMember
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.rules.fill import FilledLists
from nightrec.schemas.checks import CheckKind
from nightrec.schemas.errors import RefusedError
from nightrec.tasks.release import write
from nightrec.tasks.store import pointer

pytestmark = [pytest.mark.usefixtures("server"), pytest.mark.xdist_group("gate")]

PREVIOUS_DATE = "2025-12-31"
END_EPOCH_DAY = (date.fromisoformat(END) - date(1970, 1, 1)).days


@pytest.fixture(scope="module")
def unpublished_project(server, tmp_path_factory):
    """Return a project with an unpromoted release for `PREVIOUS_DATE`, described by `manifest`."""
    project = Project.create_shop(tmp_path_factory.mktemp("unpublished"))
    project.manifest = project.run(PREVIOUS_DATE, promote="never").manifest
    return project


@pytest.fixture
def previous_manifest(unpublished_project):
    return unpublished_project.manifest


@pytest.fixture
def project(unpublished_project, tmp_path):
    return unpublished_project.copy(tmp_path)


@pytest.fixture
def live_project(project, previous_manifest):
    pointer.promote_release(project.store, previous_manifest)
    return project


@pytest.fixture(scope="module")
def refused_project(unpublished_project, tmp_path_factory):
    """Return a project whose last release candidate failed the gate.

    The attribute `state` contains the final state of that flow run.
    """
    project = unpublished_project.copy(tmp_path_factory.mktemp("refused"))
    pointer.promote_release(project.store, unpublished_project.manifest)
    project.configure(models={"use": ["trending"]})
    project.state = nightly(project.path, END, return_state=True)
    project.manifest = project.state.result(raise_on_failure=False).result.manifest
    return project


def list_failed_checks(manifest):
    return [check for check in manifest.verdict.checks if not check.passed]


def replace_with_first_items(items):
    return np.broadcast_to(np.arange(items.shape[1], dtype=items.dtype), items.shape)


def shift_item_indices(items):
    return (items + 77) % 150


def test_gate_rejects_a_candidate_that_underperforms_the_live_release(
    refused_project, previous_manifest
):
    assert refused_project.state.name == "Refused"
    assert refused_project.live_release == previous_manifest.id


def test_underperforming_candidate_fails_only_the_live_settings_check(refused_project):
    (check,) = list_failed_checks(refused_project.manifest)

    assert check.name == "against the live settings"
    assert check.numbers["high"] < check.numbers["limit"] < 0


def test_force_publishes_a_refused_release_as_an_override(refused_project, tmp_path):
    project = refused_project.copy(tmp_path)

    outcome = project.run(promote="force")

    assert outcome.manifest.id == refused_project.manifest.id
    assert project.live_release == refused_project.manifest.id
    actions = [change.action for change in pointer.list_changes(project.store)]
    assert actions == ["promote", "override"]


def test_gate_reevaluates_an_existing_release_when_the_live_release_changes(
    project, previous_manifest
):
    assert project.run(models="trending", promote="never").manifest.verdict.passed
    pointer.promote_release(project.store, previous_manifest)

    with pytest.raises(RefusedError, match="for the live settings") as error:
        project.run(models="trending")

    assert error.value.result.manifest.verdict.against == previous_manifest.id
    assert project.live_release == previous_manifest.id


def test_gate_reevaluates_the_candidate_after_a_concurrent_promotion(
    project, previous_manifest, monkeypatch
):
    register_idempotency_key = write.register_idempotency_key

    def promote_release_then_register_key(run, manifest):
        pointer.promote_release(run.store, previous_manifest)
        return register_idempotency_key(run, manifest)

    monkeypatch.setattr(write, "register_idempotency_key", promote_release_then_register_key)

    with pytest.raises(RefusedError, match="for the live settings"):
        project.run(models="trending")

    assert project.live_release == previous_manifest.id


@pytest.mark.parametrize("members", [["slim"], ["slim", "stack"]], ids="+".join)
def test_crash_of_a_live_member_fails_the_gate_only_in_that_run(
    project, monkeypatch, alerts, members
):
    project.configure(models={"use": members}, schedule={"notify": "custom-webhook/on-call"})
    live_release = project.run(PREVIOUS_DATE).manifest.id

    with monkeypatch.context() as patch:
        patch.setattr(SlimMember, "fit", Mock(side_effect=MemoryError))
        state = nightly(project.path, END, return_state=True)

    assert state.name == "Refused"
    assert project.live_release == live_release
    assert "relies on slim, which failed in this run: Unexpected MemoryError" in alerts[0]
    assert project.run().status == "published"


def test_gate_rejects_lists_that_violate_the_rules_even_with_force(project, monkeypatch):
    filter_and_fill = Rules.filter_and_fill

    def fill_lists_ignoring_history(rules, users, _, fallback_ranking):
        unknown_users = users.create_unknown_users(users.ids)
        empty_lists = FilledLists.from_ranked(RankedLists.create_empty(len(users)))
        return filter_and_fill(rules, unknown_users, empty_lists, fallback_ranking)

    monkeypatch.setattr(Rules, "filter_and_fill", fill_lists_ignoring_history)

    with pytest.raises(RefusedError, match=r"The lists hold [\d,]+ seen items"):
        project.run(promote="force")

    assert project.live_release is None


def test_live_settings_are_refitted_without_the_test_window(refused_project, live_project):
    """The gate refits the live settings to avoid leakage.

    The live model was trained on most of the new test window.
    """
    live_member = live_project.run().manifest.models["slim_trend"]
    (check,) = list_failed_checks(refused_project.manifest)

    # The refused run has no `slim_trend` member, so its gate fitted the live settings. That fit
    # must have the same NDCG as in a run that fits those settings as its candidate.
    assert "slim_trend" not in refused_project.manifest.models
    assert check.kind == CheckKind.LIVE_SETTINGS
    assert check.numbers["baseline"] == pytest.approx(live_member.metrics["ndcg"], rel=1e-6)


@pytest.mark.parametrize(
    ("corrupt_items", "expected_kind"),
    [(replace_with_first_items, CheckKind.COVERAGE), (shift_item_indices, CheckKind.CHURN)],
)
def test_gate_rejects_a_corrupt_final_refit(
    live_project, previous_manifest, monkeypatch, corrupt_items, expected_kind
):
    live_project.configure(gate={"max_churn": 0.8, "min_coverage": 0.4})
    generate_candidates = SlimTrendMember.candidates

    def generate_corrupt_candidates(member, request, k):
        candidates = generate_candidates(member, request, k)
        if request.users.cutoff_day != END_EPOCH_DAY:
            return candidates
        scores = np.zeros(request.users.seen.shape, np.float32)
        np.put_along_axis(scores, corrupt_items(candidates.items), np.linspace(2, 1, k), axis=1)
        return request.top(scores, k)

    monkeypatch.setattr(SlimTrendMember, "candidates", generate_corrupt_candidates)

    with pytest.raises(RefusedError) as error:
        live_project.run()

    failed_checks = list_failed_checks(error.value.result.manifest)
    assert expected_kind in [check.kind for check in failed_checks]
    assert live_project.live_release == previous_manifest.id


def test_gate_scores_the_candidate_and_the_live_settings_under_a_new_rule(
    live_project, previous_manifest
):
    live_project.configure(lists={"where": "item.id < 'i060'"})

    manifest = live_project.run(PREVIOUS_DATE).manifest

    model_name = manifest.published_model
    ndcg = manifest.models[model_name].metrics["ndcg"]
    numbers = {check.kind: check.numbers for check in manifest.verdict.checks}
    assert live_project.live_release == manifest.id
    assert 0 < ndcg < 0.8 * previous_manifest.models[model_name].metrics["ndcg"]
    assert numbers[CheckKind.BASELINE]["ndcg"] == pytest.approx(ndcg)
    assert numbers[CheckKind.LIVE_SETTINGS]["baseline"] == pytest.approx(ndcg, rel=0.1)
    assert all(step.reused for step in manifest.steps if step.name.startswith("Fit "))
