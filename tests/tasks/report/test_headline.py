"""Tests of the sentences that compare a release's lists with the best simple baseline."""

from datetime import UTC, datetime

import pytest

from nightrec.schemas.manifest import Manifest, ModelRecord, ReleaseInputs, SplitRecord
from nightrec.tasks.report.summary import format_headline

BASELINE_NDCG = 0.5
INTERVAL_HALF_WIDTH = 0.05


def build_manifest(ndcg, timezone="UTC", start_hour=0, published_model="stack", **extra_metrics):
    difference = ndcg - BASELINE_NDCG
    metrics = {
        "ndcg": ndcg,
        "ndcg_over_baseline": difference,
        "ndcg_over_baseline_low": difference - INTERVAL_HALF_WIDTH,
        "ndcg_over_baseline_high": difference + INTERVAL_HALF_WIDTH,
    }
    baseline_metrics = {"ndcg": BASELINE_NDCG, "ndcg_new": 0.02, "ndcg_seen": 0.9}
    models = {"history": ModelRecord(metrics=baseline_metrics)}
    models[published_model] = ModelRecord(metrics=metrics | extra_metrics)
    cutoffs = [datetime(2026, 1, 1, start_hour, tzinfo=UTC)]
    return Manifest.model_construct(
        published_model=published_model,
        baseline="history",
        models=models,
        split=SplitRecord(kind="time", window_days=7, cutoffs=cutoffs, test_users=9, cold_users=0),
        inputs=ReleaseInputs.model_construct(config={"timezone": timezone}),
    )


@pytest.mark.parametrize(
    ("ndcg", "expected_result", "expected_interval"),
    [
        (0.6, "did 20% better than", "+10% to +30%"),
        (0.4, "did 20% worse than", "-30% to -10%"),
        (0.52, "did not clearly differ from", "-6% to +14%"),
    ],
)
def test_headline_claims_a_difference_only_if_its_interval_excludes_zero(
    ndcg, expected_result, expected_interval
):
    headline = format_headline(build_manifest(ndcg))

    assert expected_result in headline
    assert expected_interval in headline
    assert "each user's own recent items (history)" in headline


@pytest.mark.parametrize(
    ("timezone", "start_hour", "expected"),
    [
        ("UTC", 0, "from 2026-01-01 to 2026-01-07,"),
        ("Asia/Tokyo", 15, "from 2026-01-02 to 2026-01-08,"),
        ("UTC", 6, "from 2026-01-01 06:00 to 2026-01-08 06:00,"),
    ],
)
def test_headline_names_the_test_window_in_local_time(timezone, start_hour, expected):
    assert expected in format_headline(build_manifest(0.6, timezone, start_hour))


def test_headline_gives_new_and_seen_items_separately():
    headline = format_headline(build_manifest(0.6, ndcg_new=0.08, ndcg_seen=0.85))

    assert "0.080 against 0.020 on items that were new" in headline
    assert "0.850 against 0.900 on items that the user had already seen" in headline


def test_headline_says_when_the_lists_are_the_baseline():
    headline = format_headline(build_manifest(BASELINE_NDCG, published_model="history"))

    assert "the best simple baseline itself" in headline


def test_headline_names_the_target_event_types():
    manifest = build_manifest(0.6)
    manifest.inputs.config["events"] = {"target": ["cart", "purchase"]}

    assert "counting only cart and purchase events as hits, these" in format_headline(manifest)
