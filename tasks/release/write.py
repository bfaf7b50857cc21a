"""Writing a release to the store. The manifest is written last, as the completion marker."""

import operator
import platform
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path

import polars as pl

from nightrec.recmodels.data import from_epoch_days
from nightrec.recmodels.evaluation import concentration
from nightrec.recmodels.evaluation.heuristics import count_heuristic_effects
from nightrec.recmodels.evaluation.model_metrics import build_model_records, collect_fit_notes
from nightrec.recmodels.ranking.list_generation import FALLBACK_MEMBER
from nightrec.recmodels.serving.model_writer import write_model, write_parquet_batches
from nightrec.recmodels.serving.published_users import list_active_user_ids
from nightrec.recmodels.serving.release import get_list_path
from nightrec.schemas import columns, layout
from nightrec.schemas.heuristics import Concentration
from nightrec.schemas.manifest import Manifest, ShelfRecord, SplitRecord, TaskTiming, Verdict
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.dataset.run_inputs import RunInputs
from nightrec.tasks.evaluate.track_record import TrackRecord
from nightrec.tasks.ingest.ingest_stats import summarize_since_previous_release
from nightrec.tasks.release.candidate import ReleaseCandidate
from nightrec.tasks.release.idempotency import register_idempotency_key
from nightrec.tasks.release.live import LiveRelease
from nightrec.tasks.release.upload import upload_release
from nightrec.tasks.release.validity import describe_missing_lists
from nightrec.tasks.report.list_changes import ListChanges
from nightrec.tasks.report.release_report import render_report
from nightrec.tasks.runtime import Run, code_version, get_tracker, pipeline_task, resolve_references
from nightrec.tasks.store.temp_directories import TempDirectory

_UNUSED_SAMPLE_NOTE = (
    "The unbiased sample is not used: it needs known users with both liked and unliked items. "
    "See events.like_rating and events.impressions."
)


@pipeline_task("Describe the release")
def build_manifest(
    run: Run,
    run_inputs: RunInputs,
    candidate: ReleaseCandidate,
    live: LiveRelease,
    verdict: Verdict,
    track_record: TrackRecord,
) -> Manifest:
    """Assign `candidate` a release id, and build its manifest with empty `checksums`."""
    data = run_inputs.dataset
    fits = candidate.load_fits(run)
    selection, test_metrics = resolve_references(
        run, [candidate.selection, candidate.test_results.metrics]
    )
    notes = [*run_inputs.notes, *live.notes, *collect_fit_notes(fits), *track_record.notes]
    unlisted_count = len(candidate.list_users_without_list(run))
    notes += describe_missing_lists(verdict.checks, unlisted_count)
    notes += candidate.visitor_lists.load(run).notes
    list_concentration = _measure_concentration(run, candidate)
    notes += concentration.describe_excessive_concentration(list_concentration)
    cutoff = run.cutoff if data.has_timestamps else None
    model_records = build_model_records(run_inputs.plan, fits, selection, test_metrics, cutoff)
    unbiased_metrics = resolve_references(run, candidate.unbiased_metrics)
    if unbiased_metrics:
        for name, metrics in unbiased_metrics.items():
            model_records[name].unbiased = metrics
    elif unbiased_metrics is not None:
        notes.append(_UNUSED_SAMPLE_NOTE)
    ingest_summary = summarize_since_previous_release(run.store, str(run.as_of), data.accounting)
    parent_id = verdict.against if live.parents else None
    return Manifest(
        id=f"{run.as_of}-{uuid.uuid4().hex[:8]}",
        as_of=run.as_of,
        created=datetime.now(UTC),
        verdict=verdict,
        inputs=run_inputs.release_inputs.model_copy(update={"parent": parent_id}),
        accounting=ingest_summary.accounting,
        intake=ingest_summary.intake,
        data_checks=run_inputs.data_checks,
        track_record=track_record.entries,
        published_model=selection.model.name,
        baseline=test_metrics.baseline if test_metrics else FALLBACK_MEMBER,
        choice=selection.reason,
        models=model_records,
        rules=resolve_references(run, candidate.test_results.rule_costs) or {},
        shelves={name: _build_shelf_record(run, candidate, name) for name in candidate.shelves},
        sessions=candidate.load_session_record(run),
        heuristics=count_heuristic_effects(candidate.final.fold.load(run), run.config.lists),
        concentration=list_concentration,
        split=_build_split_record(
            data,
            test_users=test_metrics.user_count if test_metrics else 0,
            cold_users=test_metrics.cold_user_count if test_metrics else 0,
        ),
        users_without_list=unlisted_count,
        notes=list(dict.fromkeys(notes)),
        steps=_merge_timings_by_name(get_tracker().timings),
        versions=_get_library_versions(),
        checksums={},
    )


@pipeline_task("Write the release", needs="store")
def write_release(
    run: Run, manifest: Manifest, candidate: ReleaseCandidate, changes: ListChanges | None
) -> Manifest:
    """Upload the model, the lists, the report and the manifest, and verify the upload.

    Args:
        run: The current run.
        manifest: The result of `build_manifest`.
        candidate: The release to write.
        changes: The differences between the candidate and live lists, for the report.

    Returns:
        `manifest` with checksums, or the manifest of a run with equal inputs that finished first.

    Raises:
        StoreError: If the upload fails to load or produces different lists. The upload is deleted.
    """
    with TempDirectory() as temp_directory:
        directory = Path(temp_directory)
        _write_files(run, manifest, candidate, changes, directory)
        user_ids = list_active_user_ids(candidate.final.fold.load(run), candidate.policy.load(run))
        manifest = upload_release(run, manifest, directory, user_ids)
    return register_idempotency_key(run, manifest)


def _write_files(
    run: Run,
    manifest: Manifest,
    candidate: ReleaseCandidate,
    changes: ListChanges | None,
    directory: Path,
) -> None:
    """Write every release file except the manifest to `directory`, in parallel."""
    recommender = candidate.load_recommender(run)

    def write_sharded_table(name: str) -> None:
        path = directory / get_list_path(name)
        path.parent.mkdir(exist_ok=True)
        write_parquet_batches((table.rows for table in candidate.iterate_tables(run, name)), path)

    def write_unsharded_files() -> None:
        write_model(recommender, directory)
        candidate.visitor_lists.load(run).write_files(directory)
        unlisted_users = candidate.list_users_without_list(run).to_frame()
        unlisted_users.write_parquet(directory / layout.USERS_WITHOUT_LIST)
        page = render_report(manifest, recommender, changes, run.config.report)
        (directory / layout.REPORT).write_text(page, "utf-8")

    table_jobs = [partial(write_sharded_table, name) for name in candidate.shards]
    run.compute.map(operator.call, [write_unsharded_files, *table_jobs])


def _measure_concentration(run: Run, candidate: ReleaseCandidate) -> dict[str, Concentration]:
    """Measure the users' lists of `candidate`, and the first `lists.length` fallback rows."""
    fallback_file = candidate.visitor_lists.load(run).files[layout.FALLBACK]
    fallback = pl.read_parquet(fallback_file.tobytes(), n_rows=run.config.lists.length)
    listed_ids: dict[str, Iterable[pl.Series]] = {
        concentration.USER_LISTS: (
            table.rows[columns.ITEM] for table in candidate.iterate_tables(run)
        ),
        concentration.FALLBACK: [fallback[columns.ITEM]],
    }
    has_categories = bool(run.config.items and run.config.items.category)
    return concentration.measure_concentration(
        candidate.final.fold.load(run), listed_ids, has_categories
    )


def _build_shelf_record(run: Run, candidate: ReleaseCandidate, name: str) -> ShelfRecord:
    """Return the test results of the shelf `name`, or a record without metrics if untested."""
    if record := resolve_references(run, candidate.test_results.shelves.get(name)):
        return record
    shelf = candidate.shelves[name].load(run).shelf
    return ShelfRecord(kind=shelf.kind, baseline=shelf.baseline)


def _build_split_record(data: Dataset, test_users: int, cold_users: int) -> SplitRecord:
    # The last window is the final refit, which holds nothing out.
    holdout_windows = data.windows[:-1] if data.has_timestamps else []
    return SplitRecord(
        kind="time" if data.has_timestamps else "random",
        window_days=holdout_windows[-1].end - holdout_windows[-1].start if holdout_windows else 0,
        cutoffs=[from_epoch_days(window.start) for window in holdout_windows],
        test_users=test_users,
        cold_users=cold_users,
    )


def _merge_timings_by_name(timings: Sequence[TaskTiming]) -> list[TaskTiming]:
    """Aggregate `timings` by task name, summing durations and taking the peak memory."""
    groups = defaultdict(list)
    for timing in timings:
        groups[timing.name].append(timing)
    return [
        TaskTiming(
            name=name,
            seconds=round(sum(timing.seconds for timing in group), 3),
            peak_mb=max(timing.peak_mb for timing in group),
            reused=all(timing.reused for timing in group),
        )
        for name, group in groups.items()
    ]


def _get_library_versions() -> dict[str, str]:
    versions = {name: version(name) for name in (*code_version.LIBRARIES, "prefect")}
    return {"python": platform.python_version(), **versions}
