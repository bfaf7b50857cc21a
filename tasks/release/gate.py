"""The quality gate, which rejects a regression but does not require an improvement.

To add a check, define a `CheckKind`, and append its result in `evaluate_gate`.
"""

from typing import Any

import numpy as np
import polars as pl

from nightrec.recmodels.data import metrics
from nightrec.recmodels.serving.published_users import list_active_user_ids
from nightrec.recmodels.serving.release import Release
from nightrec.recmodels.shelves.registry import SHELF_CLASSES
from nightrec.schemas import columns
from nightrec.schemas.checks import Check, CheckKind, Metrics
from nightrec.schemas.manifest import Manifest, SessionRecord, Verdict
from nightrec.tasks.release import validity
from nightrec.tasks.release.candidate import ReleaseCandidate
from nightrec.tasks.release.incumbent import Incumbent
from nightrec.tasks.release.live import LiveRelease
from nightrec.tasks.report.list_changes import ListChanges
from nightrec.tasks.runtime import Run, pipeline_task, progress, resolve_references

# High churn is expected against an older live release. The limit also stops consecutive churn
# refusals from lasting indefinitely.
_MAX_CHURN_AGE_DAYS = 3
# Where the trending list itself changes daily, as in news, the lists may churn this many times
# as much as it does.
_FALLBACK_CHURN_FACTOR = 2
_NO_TEST_WINDOW = "Too few users return for a test window."
_SESSION_SUBJECT = "session lists"  # No shelf has a space in its name.
_NO_LIVE_RELEASE = "No earlier live release was there to compare with."
# The checks that an accepted change of ids relaxes, by the subject of that change. Both kinds of
# change split the histories that the test window is predicted from. Only new item ids also replace
# the items of existing lists.
_RELAXED_KINDS = {
    "users": {CheckKind.BASELINE},
    "items": {CheckKind.BASELINE, CheckKind.COVERAGE, CheckKind.CHURN},
}


def _get_failure_message(verdict: Verdict) -> str | None:
    return None if verdict.passed else verdict.reason


@pipeline_task("Gate", needs="store", get_failure_message=_get_failure_message)
def evaluate_gate(
    run: Run,
    candidate: ReleaseCandidate,
    live: LiveRelease,
    incumbent: Incumbent,
    changes: ListChanges | None,
    data_checks: list[Check],
) -> Verdict:
    """Compare `candidate` with the best baseline and `incumbent`, and validate its lists.

    Args:
        run: The current run.
        candidate: The release to check.
        live: The release that is live.
        incumbent: The live release's settings, refitted on this run's split.
        changes: The differences between the candidate and live lists, or None if not compared.
        data_checks: This run's data checks. An accepted change of ids relaxes some gate checks.

    Returns:
        A verdict that passes only if every check passes.
    """
    release = candidate.load_recommender(run)
    list_counts = candidate.count_lists(run)
    checks = _check_test_ndcg(run, candidate, live, incumbent)
    if failed_check := _find_live_model_failure(run, candidate, live, incumbent):
        checks.append(failed_check)
    checks.append(validity.check_main_list(list_counts, release))
    checks.append(_check_coverage(run, candidate, release))
    checks.append(_check_churn(run, release.name, live, changes))
    if session_record := candidate.load_session_record(run):
        checks.append(check_session_ndcg(session_record, run.config.gate.margin))
    for name in run.config.shelves:
        checks.append(validity.check_shelf(list_counts, release, name))
        checks.append(_check_shelf_ndcg(run, candidate, name))
    checks = [_apply_exemption(run, candidate, check, live, data_checks) for check in checks]

    passed = all(check.passed for check in checks)
    reason = _describe_checks(checks)
    progress.report_finding(f"The gate passes it. {reason}" if passed else "")
    live_id = live.pointer.release if live.pointer else None
    return Verdict(passed=passed, reason=reason, checks=checks, against=live_id)


def compare_ndcg(
    baseline_name: str,
    candidate_ndcg: np.ndarray,
    baseline_ndcg: np.ndarray,
    margin: float,
    kind: CheckKind = CheckKind.BASELINE,
) -> Check:
    """Test whether `candidate_ndcg` is significantly below `baseline_ndcg` by over `margin`.

    Args:
        baseline_name: The baseline's name, for the check's name and detail.
        candidate_ndcg: The candidate's NDCG for each test user.
        baseline_ndcg: The baseline's NDCG for the same users.
        margin: The tolerated NDCG decrease, as a fraction of the baseline's mean NDCG.
        kind: The kind of the check.

    Returns:
        A check that fails only if the decrease's whole paired 95% interval exceeds `margin`.
    """
    paired_metrics = metrics.compare_paired(candidate_ndcg, baseline_ndcg)
    fields = _build_margin_check_fields(
        baseline_name, paired_metrics, len(candidate_ndcg), "users", margin
    )
    return Check.create(kind, name=f"against {baseline_name}", **fields)


def check_session_ndcg(record: SessionRecord, margin: float) -> Check:
    """Test whether the lists for a `history` are below their baseline by over `margin`."""
    if not record.metrics:
        reason = "The test window has no session with two items."
        return Check.create_skipped(CheckKind.BASELINE, reason, _SESSION_SUBJECT)
    fields = _build_margin_check_fields(
        record.baseline, record.metrics, record.cases, "sessions", margin
    )
    fields["detail"] = f"The lists for a history, by {record.model}: {fields['detail']}"
    return Check.create(CheckKind.BASELINE, _SESSION_SUBJECT, **fields)


def _build_margin_check_fields(
    baseline_name: str, paired_metrics: Metrics, case_count: int, unit: str, margin: float
) -> dict[str, Any]:
    """Return the fields of a check that fails if the NDCG decrease's 95% CI exceeds `margin`."""
    limit = -margin * paired_metrics["baseline"]
    numbers = paired_metrics | {"limit": limit, "users": case_count}
    detail = (
        f"Test NDCG is {numbers['ndcg']:.4f} against {numbers['baseline']:.4f} for "
        f"{baseline_name}, a difference of {numbers['difference']:+.4f} (95% interval "
        f"{numbers['low']:+.4f} to {numbers['high']:+.4f} over {case_count:,} {unit}; refused if "
        f"wholly below {limit:+.4f})."
    )
    return {"passed": numbers["high"] >= limit, "detail": detail, "numbers": numbers}


def _describe_checks(checks: list[Check]) -> str:
    """Describe each of `checks` that failed, or the first applied check if none failed."""
    if failed_checks := [check for check in checks if not check.passed]:
        return " ".join(
            f'The check "{check.name}" failed. {check.detail}' for check in failed_checks
        )
    applied_checks = [check for check in checks if not check.skipped]
    return f"{applied_checks[0].detail} No check failed, of {len(applied_checks)} that applied."


def _apply_exemption(
    run: Run, candidate: ReleaseCandidate, check: Check, live: LiveRelease, data_checks: list[Check]
) -> Check:
    """Return `check`, marked as passed and with the reason appended if an exemption applies."""
    if check.passed:
        return check
    reason = _find_exemption(check, live, data_checks) or _find_config_exemption(
        run, candidate, check
    )
    if reason:
        return check.model_copy(update={"passed": True, "detail": f"{check.detail} {reason}"})
    return check


def _find_exemption(check: Check, live: LiveRelease, data_checks: list[Check]) -> str | None:
    if check.kind == CheckKind.BASELINE:
        if not live.pointer:
            return "A first release goes live anyway."
        if live.manifest and _is_below_baseline(live.manifest, check.subject):
            return "The live release is below its baseline too."
        if live.manifest and check.subject == _SESSION_SUBJECT and not live.manifest.sessions:
            return "The live release has no session model."
    for data_check in data_checks:
        is_change = data_check.kind == CheckKind.ACCEPTED_CHANGE
        if is_change and check.kind in _RELAXED_KINDS.get(data_check.subject or "", ()):
            return (
                f"That is allowed, because a change of the {data_check.subject}' ids was accepted."
            )
    return None


def _find_config_exemption(run: Run, candidate: ReleaseCandidate, check: Check) -> str | None:
    """Return why the config keeps the model from matching the baseline of `check`, or None."""
    shelf = run.config.shelves.get(check.subject or "")
    if check.kind != CheckKind.BASELINE:
        return None
    if shelf and not SHELF_CLASSES[shelf.kind].is_predictive:
        return "That is allowed, because the log determines the shelf's order."
    if shelf and shelf.kind != "for_you":
        return None
    if candidate.selection.load(run).excluded_baselines:
        return "That is allowed, because models.use names only simple baselines."
    if shelf and shelf.repeats and not run.config.lists.repeats:
        return "That is allowed, because the model is trained without lists.repeats."
    return None


def _is_below_baseline(manifest: Manifest, shelf_name: str | None) -> bool:
    """Return whether a baseline check in `manifest` failed before exemptions were applied.

    `shelf_name` selects the check of a shelf, and None selects the main list's check.
    """
    for check in manifest.verdict.checks:
        is_match = check.kind == CheckKind.BASELINE and check.subject == shelf_name
        if is_match and check.numbers and check.numbers["high"] < check.numbers["limit"]:
            return True
    return False


def _check_test_ndcg(
    run: Run, candidate: ReleaseCandidate, live: LiveRelease, incumbent: Incumbent
) -> list[Check]:
    """Compare the test NDCG of `candidate` with the best baseline and with `incumbent`.

    All three are under this run's rules. `lists.preference` trades clicks for preference on
    purpose, so the candidate is compared without that blend.
    """
    if not candidate.test_results.metrics:
        return [
            Check.create_skipped(CheckKind.BASELINE, _NO_TEST_WINDOW, name="against the baseline"),
            Check.create_skipped(CheckKind.LIVE_SETTINGS, _NO_TEST_WINDOW),
        ]
    measures = candidate.test_results.metrics.load(run)
    margin = run.config.gate.margin
    candidate_ndcg = measures.ndcg[candidate.selection.load(run).model.member]
    baseline_ndcg = measures.ndcg[measures.baseline]
    baseline_check = compare_ndcg(measures.baseline, candidate_ndcg, baseline_ndcg, margin)

    incumbent_ndcg = incumbent.scores.load(run).ndcg if incumbent.scores else {}
    if live.member_name in incumbent_ndcg:
        live_ndcg = incumbent_ndcg[live.member_name]
        live_check = compare_ndcg(
            "the live settings", candidate_ndcg, live_ndcg, margin, CheckKind.LIVE_SETTINGS
        )
    elif live.manifest:
        reason = f"The live release's {live.member_name} cannot be refitted in this run."
        live_check = Check.create_skipped(CheckKind.LIVE_SETTINGS, reason)
    else:
        live_check = Check.create_skipped(CheckKind.LIVE_SETTINGS, _NO_LIVE_RELEASE)
    return [baseline_check, live_check]


def _find_live_model_failure(
    run: Run, candidate: ReleaseCandidate, live: LiveRelease, incumbent: Incumbent
) -> Check | None:
    """Return a failed check if a member that the live model depends on could not be refitted.

    The NDCG checks cannot detect the failure, which degrades both `incumbent` and `candidate`.
    """
    if not live.manifest or not live.incumbent:
        return None
    for name in live.incumbent.restrict_to_member(live.member_name).settings:
        if name not in live.manifest.models or live.manifest.models[name].failure:
            continue
        candidate_fit, incumbent_fit = resolve_references(
            run, [candidate.final.fits.get(name), incumbent.fits.get(name)]
        )
        # Settings that diverge may be replaced by settings that converge. A crash is no evidence
        # about the settings, so it always blocks the release.
        has_replacement = candidate_fit and candidate_fit.member
        blocking_kinds = ("crashed",) if has_replacement else ("crashed", "failed")
        for fit in (candidate_fit, incumbent_fit):
            if fit and fit.failure and fit.failure.kind in blocking_kinds:
                cause = fit.failure.reason.rstrip(".")
                detail = f"The live model relies on {name}, which failed in this run: {cause}."
                return Check.create(CheckKind.LIVE_MODEL, passed=False, detail=detail)
    return None


def _check_shelf_ndcg(run: Run, candidate: ReleaseCandidate, name: str) -> Check:
    """Compare the test NDCG of the shelf `name` with the test NDCG of the shelf's baseline."""
    record = resolve_references(run, candidate.test_results.shelves.get(name))
    if not record or not record.metrics:
        return Check.create_skipped(CheckKind.BASELINE, "The test window has no case for it.", name)
    margin = run.config.gate.margin
    fields = _build_margin_check_fields(
        record.baseline, record.metrics, record.cases, "cases", margin
    )
    fields["detail"] = f"The shelf {name}: {fields['detail']}"
    return Check.create(CheckKind.BASELINE, name, **fields)


def _check_coverage(run: Run, candidate: ReleaseCandidate, release: Release) -> Check:
    """Check that the final refit retains `gate.min_coverage` of the test lists' item count."""
    rules = run.config.lists
    if not candidate.test_results.metrics:
        return Check.create_skipped(CheckKind.COVERAGE, _NO_TEST_WINDOW)
    is_top_k = pl.col(columns.RANK) <= min(run.config.evaluation.k, rules.length)
    active_ids = list_active_user_ids(release.fold, release.policy)
    is_published = pl.col(columns.USER).is_in(active_ids.implode())
    tested_rows = candidate.test_results.metrics.load(run).selected_lists.filter(
        is_top_k & is_published
    )
    is_test_user = pl.col(columns.USER).is_in(tested_rows[columns.USER].unique().implode())
    final_count = candidate.select_rows(run, is_top_k & is_test_user)[columns.ITEM].n_unique()
    # Items that have been withdrawn since the test window do not count as lost coverage.
    tested_items = release.fold.catalogue.find_known_indices(tested_rows[columns.ITEM].unique())
    tested_count = int(release.rules.allowed[tested_items].sum())
    minimum = run.config.gate.min_coverage * tested_count
    detail = (
        f"The test users' lists cover {final_count:,} items, against {tested_count:,} before the "
        f"refit; the minimum is {minimum:,.0f}."
    )
    numbers = {"items": final_count, "tested": tested_count, "least": minimum}
    passed = final_count >= minimum
    return Check.create(CheckKind.COVERAGE, passed=passed, detail=detail, numbers=numbers)


def _check_churn(
    run: Run, model_name: str, live: LiveRelease, changes: ListChanges | None
) -> Check:
    """Check that `changes.churn` is at most the greater of `gate.max_churn` and an adaptive limit.

    The adaptive limit is `_FALLBACK_CHURN_FACTOR` times the fallback churn, plus `lists.rotate`.
    """
    if not live.manifest or not changes:
        return Check.create_skipped(CheckKind.CHURN, _NO_LIVE_RELEASE)
    finding = f"{changes.churn:.0%} of listed items are new since {live.manifest.id}"
    if cause := _find_expected_churn_cause(run, model_name, live.manifest):
        return Check.create_skipped(
            CheckKind.CHURN, f"{finding}. There is no limit, since {cause}."
        )
    rotation = run.config.lists.rotate
    adaptive_limit = min(1.0, _FALLBACK_CHURN_FACTOR * changes.fallback_churn + rotation)
    limit = max(run.config.gate.max_churn, adaptive_limit)
    detail = f"{finding}; the limit is {limit:.0%}."
    if limit > run.config.gate.max_churn:
        rotation_clause = ", and lists.rotate replaces items on purpose" if rotation else ""
        detail += (
            f" That is more than gate.max_churn, since {changes.fallback_churn:.0%} of the "
            f"trending list is new too{rotation_clause}."
        )
    numbers = {"churn": changes.churn, "limit": limit}
    passed = changes.churn <= limit
    return Check.create(CheckKind.CHURN, passed=passed, detail=detail, numbers=numbers)


def _find_expected_churn_cause(run: Run, model_name: str, live_manifest: Manifest) -> str | None:
    """Return a clause that states why high churn from `live_manifest` is expected, or None."""
    if (run.as_of - live_manifest.as_of).days > _MAX_CHURN_AGE_DAYS:
        return f"it is over {_MAX_CHURN_AGE_DAYS} days older"
    if live_manifest.published_model != model_name:
        return "it has another model"
    # A subset test, since a release of an earlier version lacks the keys that were added later.
    current_rules = run.config.lists.model_dump(mode="json")
    # `active_days` changes no list, since churn is measured for the users in both releases.
    live_rules = live_manifest.inputs.config["lists"] | {
        "active_days": run.config.lists.active_days
    }
    if not live_rules.items() <= current_rules.items():
        return "it has other rules"
    return None
