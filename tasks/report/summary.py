"""Summary text and tables for the terminal, the Prefect artifacts and the report.

A table is a list of rows, each a dict from column heading to value.
"""

from datetime import time, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from nightrec.schemas import Manifest, Metrics
from nightrec.schemas.checks import CheckKind
from nightrec.schemas.manifest import DateResult, TuningResult

METRIC_HEADINGS = {
    "ndcg": "NDCG",
    "ndcg_new": "NDCG, new",
    "ndcg_seen": "NDCG, seen",
    "recall": "Recall",
    "value_recall": "Recall by value",
    "value_ndcg": "NDCG by value",
    "precision": "Precision",
    "map": "MAP",
    "hit_rate": "Hit rate",
    "coverage": "Coverage",
    "popularity_bias": "Popularity bias",
}
_SHELF_METRIC_HEADINGS = {
    "ndcg": "NDCG",
    "baseline": "Baseline's NDCG",
    "low": "Lead, at least",
    "high": "Lead, at most",
}
_METRIC_DECIMALS = 4
_BASELINE_DESCRIPTIONS = {
    "popularity": "the most popular items of all time",
    "trending": "the most popular recent items",
    "history": "each user's own recent items",
    "repeats": "each user's own most frequent items",
    "item_knn": "trending items that are similar to each user's history",
}
_NOVELTY_DESCRIPTIONS = {
    "ndcg_new": "items that were new to the user",
    "ndcg_seen": "items that the user had already seen",
}


def format_cell(value: Any) -> str:
    """Format `value` as a cell: a float with three decimals (four below 0.01), None as empty."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.4f}"
    if type(value) is int:  # Not `isinstance`, which would format a bool as a number.
        return f"{value:,}"
    return str(value)


def format_setting(value: Any) -> str:
    """Format the setting `value`: a float with 3 significant digits, or no decimals from 1,000."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


def format_headline(manifest: Manifest) -> str:
    """Compare the served lists with the best simple baseline on the test window, in sentences."""
    comparison = _get_baseline_comparison(manifest)
    if not comparison:
        return "Too few users return in this log to test these lists, so their quality is unknown."
    scope = f"In a test on {manifest.split.test_users:,} users, on {_format_test_window(manifest)}"
    if target_types := manifest.inputs.config.get("events", {}).get("target"):
        scope += f", counting only {' and '.join(target_types)} events as hits"
    sentences = (
        f"{scope}, these lists {_format_comparison(manifest, comparison)}.",
        _format_new_and_seen_items(manifest),
    )
    return " ".join(filter(None, sentences))


def format_caption(manifest: Manifest) -> str:
    """Format the rank cutoff, user count and test window of `manifest` as a caption."""
    k = manifest.inputs.config["evaluation"]["k"]
    users = f"{manifest.split.test_users:,} users"
    return f"Top {k} of the whole catalogue, for {users}, on {_format_test_window(manifest)}"


def format_rating_errors(manifest: Manifest) -> str:
    """Format the test RMSE of each rating predictor in `manifest`, or return "" if none."""
    errors = []
    for model_name, record in manifest.models.items():
        for metric, value in record.metrics.items():
            if metric.startswith("rmse"):
                component_name = metric.removeprefix("rmse").lstrip("_")
                errors.append(f"{component_name or model_name} {value:.3f}")
    return f"Rating RMSE: {', '.join(errors)}." if errors else ""


def format_session_results(manifest: Manifest) -> str:
    """Compare the lists for a `history` with their baselines, or return "" if untested."""
    record = manifest.sessions
    if not record or not record.metrics:
        return ""
    metrics = record.metrics
    return (
        f"On {record.cases:,} test sessions, the lists for a visitor's history, by {record.model}, "
        f"scored NDCG {format_cell(metrics['ndcg'])} against {format_cell(metrics['baseline'])} "
        f"for {record.baseline} (95% interval of the difference {metrics['low']:+.3f} to "
        f"{metrics['high']:+.3f}) and {format_cell(record.fallback_ndcg)} for the trending list."
    )


def format_rule_costs(costs: dict[str, Metrics]) -> str:
    """Format each rule's NDCG decrease and interval in `costs`, or return "" if empty."""
    if not costs:
        return ""
    descriptions = (
        f"{rule} {metrics['cost']:+.4f} ({metrics['low']:+.4f} to {metrics['high']:+.4f})"
        for rule, metrics in costs.items()
    )
    return f"Test NDCG that each rule costs: {', '.join(descriptions)}."


def sort_scored_models(manifest: Manifest) -> list[tuple[str, Metrics]]:
    """Return the name and test metrics of each model that ranks items, by descending NDCG."""
    scored_models = [
        (name, record.metrics)
        for name, record in manifest.models.items()
        if "ndcg" in record.metrics
    ]
    return sorted(scored_models, key=lambda model: -model[1]["ndcg"])


def build_metric_rows(
    manifest: Manifest, headings: dict[str, str] = METRIC_HEADINGS
) -> list[dict[str, Any]]:
    """Tabulate each model's test metrics in `manifest`, by descending NDCG.

    Args:
        manifest: The release's manifest.
        headings: The column heading of each metric to include, by metric name. A metric that the
            published model lacks is omitted.
    """
    published_metrics = manifest.models[manifest.published_model].metrics
    headings = {name: heading for name, heading in headings.items() if name in published_metrics}
    return [
        {"Model": name, **_build_metric_cells(metrics, headings)}
        for name, metrics in sort_scored_models(manifest)
    ]


def build_shelf_rows(manifest: Manifest) -> list[dict[str, Any]]:
    """Tabulate shelf and baseline NDCG in `manifest`, with the difference's 95% interval."""
    return [
        {
            "Shelf": name,
            "Kind": shelf.kind,
            "Baseline": shelf.baseline,
            "Cases": shelf.cases,
            **_build_metric_cells(shelf.metrics, _SHELF_METRIC_HEADINGS),
        }
        for name, shelf in manifest.shelves.items()
    ]


def build_date_rows(results: list[DateResult]) -> list[dict[str, Any]]:
    """Return one table row for each date in the backfill `results`."""
    return [
        {
            "Date": str(result.as_of),
            "Result": result.status,
            "Release": result.release,
            "Model": result.model,
            "Test NDCG": result.ndcg,
            "Why": result.message,
        }
        for result in results
    ]


def build_setting_rows(result: TuningResult) -> list[dict[str, Any]]:
    """Return one table row for each selected setting in the tuning `result`."""
    return [
        {"Setting": name, "Value in use": format_setting(value)}
        for name, value in result.settings.items()
    ]


def _format_test_window(manifest: Manifest) -> str:
    """Format the test window of `manifest` as a noun phrase, in the config's time zone."""
    split = manifest.split
    if split.kind != "time":
        return "a random split, as the log has no times"
    if not split.cutoffs:
        return "no window"
    timezone = ZoneInfo(manifest.inputs.config.get("timezone", "UTC"))
    duration = timedelta(days=split.window_days)
    start = split.cutoffs[-1].astimezone(timezone)
    end = (split.cutoffs[-1] + duration).astimezone(timezone)
    if start.time() != time.min or end.time() != time.min:
        return f"the events from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}"
    last_date = end.date() - timedelta(days=1)
    if last_date == start.date():
        return f"the events of {last_date}"
    return f"the events from {start.date()} to {last_date}"


def _format_comparison(manifest: Manifest, comparison: Metrics) -> str:
    """Format the result of `_get_baseline_comparison` as a predicate of "these lists"."""
    baseline = manifest.baseline
    if description := _BASELINE_DESCRIPTIONS.get(baseline):
        baseline = f"{description} ({baseline})"
    ndcg = format_cell(comparison["ndcg"])
    baseline_ndcg = comparison["baseline"]
    if manifest.published_model == manifest.baseline:
        return f"scored NDCG {ndcg}. They are the best simple baseline itself, {baseline}"
    if not baseline_ndcg:
        return f"scored NDCG {ndcg}, and every simple baseline scored 0"
    gain, low, high = (comparison[key] / baseline_ndcg for key in ("difference", "low", "high"))
    if low > 0 or high < 0:
        result = f"{abs(gain):.0%} {'better' if gain > 0 else 'worse'} than"
    else:
        result = "not clearly differ from"
    return (
        f"did {result} the best simple baseline under the same rules, {baseline}: NDCG {ndcg} "
        f"against {format_cell(baseline_ndcg)}, with a 95% interval of {low:+.0%} to {high:+.0%} "
        "for the difference"
    )


def _format_new_and_seen_items(manifest: Manifest) -> str:
    """Format the NDCG on new and on seen items, or return "" if no seen item may be listed."""
    published_metrics = manifest.models[manifest.published_model].metrics
    clauses = []
    for metric, items in _NOVELTY_DESCRIPTIONS.items():
        if metric not in published_metrics:
            continue
        scores = format_cell(published_metrics[metric])
        if manifest.published_model != manifest.baseline:
            scores += f" against {format_cell(manifest.models[manifest.baseline].metrics[metric])}"
        clauses.append(f"{scores} on {items}")
    return f"They scored {', and '.join(clauses)}." if clauses else ""


def _get_baseline_comparison(manifest: Manifest) -> Metrics:
    """Return the served lists' paired comparison with the baseline, or {} with no test window.

    The keys are those of `metrics.compare_paired`.
    """
    metrics = manifest.models[manifest.published_model].metrics
    if "ndcg_over_baseline" in metrics:
        return {
            "ndcg": metrics["ndcg"],
            "baseline": manifest.models[manifest.baseline].metrics["ndcg"],
            "difference": metrics["ndcg_over_baseline"],
            "low": metrics["ndcg_over_baseline_low"],
            "high": metrics["ndcg_over_baseline_high"],
        }
    # An older manifest has the comparison only in the gate's check.
    for check in manifest.verdict.checks:
        if check.kind == CheckKind.BASELINE and check.subject is None:
            return check.numbers
    return {}


def _build_metric_cells(metrics: Metrics, headings: dict[str, str]) -> dict[str, float | None]:
    if not metrics:
        return dict.fromkeys(headings.values())
    return {heading: round(metrics[name], _METRIC_DECIMALS) for name, heading in headings.items()}
