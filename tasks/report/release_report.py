"""A release's self-contained HTML report, which contains only immutable information."""

from datetime import date, timedelta
from typing import Any

import numpy as np

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.recmodels.serving.recommender import Recommender
from nightrec.schemas import Manifest, columns
from nightrec.schemas.checks import CheckKind
from nightrec.schemas.config import ReportConfig
from nightrec.tasks.report import examples, heuristics, rendering, summary
from nightrec.tasks.report.charts import Bar, LineChart, build_line_chart
from nightrec.tasks.report.list_changes import ListChanges
from nightrec.tasks.report.summary import format_cell, format_setting

_VOLUME_CHART_DAYS = 120
_MAX_CHARTED_TASKS = 12
_MAX_CHARTED_CROSSINGS = 6
# Sample users are spread between these quantiles of the history length.
_LOWEST_SAMPLE_QUANTILE = 0.5
_HIGHEST_SAMPLE_QUANTILE = 0.95
_METRIC_HEADINGS = summary.METRIC_HEADINGS | {
    "ipw_recall": "Weighted recall",
    "tail_recall": "Tail recall",
}


def render_report(
    manifest: Manifest, recommender: Recommender, changes: ListChanges | None, options: ReportConfig
) -> str:
    """Render the report of the release of `manifest` as HTML.

    Args:
        manifest: The release's manifest. `manifest.checksums` may be empty.
        recommender: The release, which provides the example lists.
        changes: The differences from the live release's lists, or None if not compared.
        options: The config's `[report]` section.
    """
    failed_checks = [check for check in manifest.verdict.checks if not check.passed]
    sample_users = _select_sample_users(recommender, options.sample_users)
    return rendering.render_template(
        "report",
        manifest=manifest,
        headline=summary.format_headline(manifest),
        failed_checks=failed_checks,
        can_be_forced=not any(check.kind == CheckKind.VALIDITY for check in failed_checks),
        caption=summary.format_caption(manifest),
        metric_rows=summary.build_metric_rows(manifest, _METRIC_HEADINGS),
        model_descriptions={name: member.about for name, member in load_member_classes().items()},
        bar_charts={
            "models": _build_model_bars(manifest),
            "tasks": _build_task_bars(manifest),
            "ndcg": _build_segment_bars(manifest, "ndcg"),
            "recall": _build_segment_bars(manifest, "recall"),
            # They need torch, whose import would take a large part of a refilter's time.
            "crossings": [] if manifest.refilter else _build_feature_crossing_bars(recommender),
        },
        line_charts=_build_line_charts(recommender, manifest),
        track_record=rendering.build_track_record_view(manifest.track_record),
        rating_errors=summary.format_rating_errors(manifest),
        release_diff_rows=_build_release_diff_rows(changes.live, manifest) if changes else [],
        share_change_rows=_build_frequency_change_rows(recommender, changes) if changes else [],
        heuristic_rows=heuristics.build_heuristic_rows(manifest.heuristics),
        concentration_rows=heuristics.build_concentration_rows(manifest, recommender),
        session_results=summary.format_session_results(manifest),
        shelf_rows=summary.build_shelf_rows(manifest),
        format_rule_costs=summary.format_rule_costs,
        visitor_example=examples.build_anonymous_user_example(recommender),
        shelf_examples=examples.build_shelf_examples(recommender),
        user_examples=[examples.build_user_example(recommender, index) for index in sample_users],
    )


def _build_model_bars(manifest: Manifest) -> list[Bar]:
    bars = []
    for name, metrics in summary.sort_scored_models(manifest):
        ndcg = metrics["ndcg"]
        is_published = name == manifest.published_model
        bars.append(Bar(name, ndcg, format_cell(ndcg), is_published, metrics["ndcg_high"] - ndcg))
    return bars


def _build_task_bars(manifest: Manifest) -> list[Bar]:
    slowest_first = sorted(manifest.steps, key=lambda timing: -timing.seconds)
    return [
        Bar(timing.name, timing.seconds, f"{timing.seconds:.1f} s, {timing.peak_mb:,.0f} MB")
        for timing in slowest_first[:_MAX_CHARTED_TASKS]
    ]


def _build_segment_bars(manifest: Manifest, metric: str) -> list[Bar]:
    """Compare the published model with the baseline in each segment that has `metric`."""
    published_name = manifest.published_model
    bars = []
    for segment in manifest.models[published_name].segments:
        for name in dict.fromkeys([published_name, manifest.baseline]):
            metrics = manifest.models[name].segments.get(segment, {})
            if metric in metrics:
                value = metrics[metric]
                text = f"{format_cell(value)}, {metrics['users']:,.0f} users"
                bars.append(Bar(f"{segment}, {name}", value, text, name == published_name))
    return bars


def _build_feature_crossing_bars(recommender: Recommender) -> list[Bar]:
    """Build bars for GCFM's top `_MAX_CHARTED_CROSSINGS` feature crossings for one user.

    The user is the first of `_select_sample_users`, and the item is that user's top-ranked item.
    """
    (user_index,) = _select_sample_users(recommender, 1)
    user_id = recommender.fold.users.ids[user_index]
    top_items = recommender.recommend(user_id, 1)[columns.ITEM]
    if top_items.is_empty():
        return []
    bars = []
    for crossing in recommender.explain(user_id, top_items[0]).crossings[:_MAX_CHARTED_CROSSINGS]:
        label = f"{crossing['field']} with {crossing['neighbour']}"
        contribution = crossing["contribution"]
        bars.append(Bar(label, abs(contribution), f"{contribution:+.3f}", contribution > 0))
    return bars


def _build_line_charts(recommender: Recommender, manifest: Manifest) -> dict[str, LineChart]:
    charts = {}
    if recommender.fold.has_timestamps:
        charts["volume"] = _build_volume_chart(recommender.fold.users, manifest.as_of)
    if tuning := manifest.inputs.tuning:
        running_best = np.fmax.accumulate([ndcg or 0 for ndcg in tuning.trials]).tolist()
        series = {"The best so far": running_best, "Each trial": tuning.trials}
        charts["tuning"] = build_line_chart(series, "Trial 1", len(running_best))
    for record in manifest.models.values():
        if spectra := record.details.get("spectra"):
            charts["spectra"] = build_line_chart(spectra, "The largest", "the smallest")
    return charts


def _build_volume_chart(users: UserBatch, as_of: date) -> LineChart:
    """Build a chart of the daily event counts of `users`, up to the last day that has events."""
    trailing_empty_days = max(int(np.ceil(users.cutoff_day - users.time.max())) - 1, 0)
    end_day = users.cutoff_day - trailing_empty_days
    counts, _ = np.histogram(
        users.time, _VOLUME_CHART_DAYS, (end_day - _VOLUME_CHART_DAYS, end_day)
    )
    daily_counts = np.trim_zeros(counts, "f").tolist()
    last_date = as_of - timedelta(days=trailing_empty_days + 1)
    first_date = last_date - timedelta(days=len(daily_counts) - 1)
    return build_line_chart({"Events a day": daily_counts}, first_date, last_date)


def _select_sample_users(recommender: Recommender, count: int) -> list[int]:
    """Return the indices of up to `count` users at evenly spaced quantiles of history length.

    The quantiles ascend from `_LOWEST_SAMPLE_QUANTILE` to `_HIGHEST_SAMPLE_QUANTILE`.
    """
    history_lengths = np.diff(recommender.fold.users.indptr)
    sorted_users = np.argsort(history_lengths, kind="stable")
    quantiles = np.linspace(_LOWEST_SAMPLE_QUANTILE, _HIGHEST_SAMPLE_QUANTILE, count)
    positions = (quantiles * len(sorted_users)).astype(int)
    return list(dict.fromkeys(sorted_users[positions].tolist()))


def _build_release_diff_rows(live: Manifest, candidate: Manifest) -> list[dict[str, Any]]:
    """Tabulate the models, input sizes and differing settings of `live` and `candidate`."""
    rows = [("Model", live.published_model, candidate.published_model)]
    for name in ("events", "users", "items"):
        live_count = getattr(live.inputs, name)
        candidate_count = getattr(candidate.inputs, name)
        rows.append((name.capitalize(), f"{live_count:,}", f"{candidate_count:,}"))
    for name in sorted(live.models.keys() & candidate.models.keys()):
        for key, value in candidate.models[name].settings.items():
            live_value = live.models[name].settings.get(key)
            if live_value != value:
                rows.append((f"{name}.{key}", format_setting(live_value), format_setting(value)))
    return [dict(zip(("Property", live.id, "This release"), row, strict=True)) for row in rows]


def _build_frequency_change_rows(
    recommender: Recommender, changes: ListChanges
) -> list[dict[str, Any]]:
    titles = recommender.labels([item_id for item_id, _ in changes.share_changes])
    return [
        {"Item": item_id, "Title": title, "Change in its share of the lists": f"{change:+.0%}"}
        for (item_id, change), title in zip(changes.share_changes, titles, strict=True)
    ]
