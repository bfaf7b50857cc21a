"""Markdown artifacts, which summarize a flow run on its page in the Prefect UI."""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import Any

import httpx
from prefect.artifacts import create_markdown_artifact

from nightrec.schemas import layout
from nightrec.schemas.manifest import DateResult, Outcome, TuningResult
from nightrec.tasks.report import summary
from nightrec.tasks.runtime import Run, pipeline_task
from nightrec.tasks.store import Store

# The environment variable in which `nightrec serve` passes the base URL of the HTML pages.
PAGES_URL_VARIABLE = "NIGHTREC_PAGES_URL"


@pipeline_task("Attach the summary")
def attach_summary(run: Run, outcome: Outcome) -> None:
    """Create artifacts for the checks, model metrics and shelf metrics of `outcome`."""
    manifest = outcome.manifest
    check_rows = [
        {"Check": check.name, "Result": check.result, "Detail": check.detail}
        for check in (*manifest.verdict.checks, *manifest.data_checks)
    ]
    message = outcome.message
    if outcome.status == "refused":
        message = f"The gate or a rollback refused {manifest.id}."
    headline = summary.format_headline(manifest)
    _attach_table(
        "nightrec-verdict", check_rows, headline, message, manifest.choice, *manifest.notes
    )
    if metric_rows := summary.build_metric_rows(manifest):
        caption = f"{summary.format_caption(manifest)}."
        session_results = summary.format_session_results(manifest)
        rule_costs = summary.format_rule_costs(manifest.rules)
        _attach_table("nightrec-metrics", metric_rows, caption, rule_costs, session_results)
    if shelf_rows := summary.build_shelf_rows(manifest):
        caption = "Each shelf beside its baseline, on the test window."
        _attach_table("nightrec-shelves", shelf_rows, caption)


def attach_backfill_results(results: list[DateResult]) -> None:
    """Create a table artifact with one row per date in the non-empty backfill `results`."""
    _attach_table("nightrec-backfill", summary.build_date_rows(results))


def attach_tuning_result(result: TuningResult) -> None:
    """Create an artifact with the summary and the selected settings of `result`."""
    _attach_table("nightrec-tuning", summary.build_setting_rows(result), result.format_summary())


def attach_links(store: Store, release: str | None) -> None:
    """Attach links to the front page and to the report of `release`, unless `release` is None.

    The links require `nightrec serve`. Otherwise the artifact lists the pages' store locations.
    """
    keys_by_title = {"The front page": layout.FRONT_PAGE}
    if release:
        keys_by_title["This run's report"] = layout.get_release_key(release, layout.REPORT)
    base_url = os.environ.get(PAGES_URL_VARIABLE, "").rstrip("/")
    paragraphs = []
    for title, key in keys_by_title.items():
        if base_url:
            paragraphs.append(f"[{title}]({base_url}/{key})")
        else:
            paragraphs.append(escape_markdown(f"{title}: {store.get_location(key)}"))
    _create_artifact("nightrec-pages", paragraphs)


def escape_markdown(value: object) -> str:
    """Return Markdown that renders `value` as plain text: no link, image, tag or line break."""
    text = "" if value is None else str(value)
    return re.sub(r"[^\w ,]|_", lambda match: f"&#{ord(match[0])};", text)


def _attach_table(key: str, rows: list[dict[str, Any]], *paragraphs: str) -> None:
    """Create the artifact `key` with the non-empty `paragraphs` above a table of `rows`."""
    lines = [_format_table_line(map(escape_markdown, rows[0]))]
    lines.append(_format_table_line(["---"] * len(rows[0])))
    for row in rows:
        cells = (escape_markdown(summary.format_cell(value)) for value in row.values())
        lines.append(_format_table_line(cells))
    escaped_paragraphs = [escape_markdown(paragraph) for paragraph in paragraphs if paragraph]
    _create_artifact(key, [*escaped_paragraphs, "\n".join(lines)])


def _format_table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _create_artifact(key: str, paragraphs: list[str]) -> None:
    # The release is already published, so an unreachable Prefect server must not fail the run.
    with contextlib.suppress(httpx.HTTPError, AssertionError):
        create_markdown_artifact("\n\n".join(paragraphs), key)
