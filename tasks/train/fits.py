"""One task for each fit, and the graph of tasks that fits a whole plan."""

from functools import partial
from importlib import import_module

from nightrec.recmodels.algorithms.torch_environment import configure_torch_environment
from nightrec.recmodels.data import Fold, Stage, Window
from nightrec.recmodels.evaluation.sessions import SessionSelection
from nightrec.recmodels.members import Size
from nightrec.recmodels.members.base import WindowObserver
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.training import Fit, FitJob, TrainingPlan
from nightrec.recmodels.training.fits import (
    Evidence,
    FitFailure,
    describe_ranker_inputs,
    get_skip_reason,
    observe_window,
    run_fit,
)
from nightrec.recmodels.training.walk_forward import run_walk_forward
from nightrec.tasks.dataset.capacity import (
    estimate_fit_memory_fraction,
    estimate_fold_memory_fraction,
)
from nightrec.tasks.dataset.folds import FitRefs, SplitFutures, submit_split
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.runtime import (
    CachedResult,
    Run,
    compute_cached,
    get_tracker,
    pipeline_task,
    resolve_references,
)


def submit_training(
    run: Run,
    dataset: Dataset,
    plan: TrainingPlan,
    windows: list[Window],
    parents: FitRefs | None = None,
) -> dict[Stage, SplitFutures]:
    """Submit the fold and the fits of `plan` at the start of each of `windows`.

    Args:
        run: The current run.
        dataset: The run's dataset.
        plan: The members to fit.
        windows: The windows in time order.
        parents: The live release's fits by member name, to warm-start the final fits.

    Returns:
        The last split of each stage.
    """
    get_tracker().estimate_task_memory = partial(estimate_fold_memory_fraction, size=dataset.size)

    return run_walk_forward(
        plan,
        windows,
        partial(submit_split, run, dataset),
        partial(fit_member_task.submit, run, dataset.size, parents or {}),
        partial(gather_evidence.submit, run),
    )


@pipeline_task(
    "Fit a member",
    run_name="Fit {job.member_class.name}, {job.window}",
    timing_name="Fit {job.member_class.name}",
)
def fit_member_task(
    run: Run,
    size: Size,
    parents: FitRefs,
    job: FitJob,
    fold: CachedResult[Fold],
    upstream: FitRefs,
    previous: CachedResult[Fit] | None,
    evidence: list[CachedResult[Evidence]],
    screenings: list[CachedResult[Evidence]],
) -> CachedResult[Fit]:
    """Fit one member at one cutoff.

    Args:
        run: The current run.
        size: The log's size, for the memory estimate.
        parents: The live release's fits. They were trained on all past windows, so they may
            warm-start only the final fit.
        job: The member, its settings and the window.
        fold: The data at the cutoff.
        upstream: The fits at this cutoff that the member reads.
        previous: The member's fit at the previous cutoff.
        evidence: The member's observations of earlier windows.
        screenings: The earlier results that decide whether an optional member is skipped.
    """
    if failure := get_skip_reason(job, *resolve_references(run, [previous, screenings])):
        return compute_cached(run, _create_failed_fit, failure, is_reusable=has_not_crashed)
    is_final = job.window.stage == "final"
    warm_start = job.get_warm_start(previous)
    if is_final:
        warm_start = parents.get(job.member_class.name, warm_start)
    # A ranker's final fit learns from past windows only. Its key includes only what it reads from
    # its own cutoff, so most nightly runs get a cache hit.
    ranker_inputs = None
    if is_final and job.member_class.role == "ranker":
        ranker_inputs = describe_ranker_inputs(*resolve_references(run, [fold, upstream]))
    key_parts = (
        job.member_class,
        job.settings,
        job.seed,
        job.pruning_thresholds,
        job.window.stage if job.is_chained else None,
        ranker_inputs or (fold, upstream),
        evidence,
        warm_start,
    )
    return compute_cached(
        run,
        run_fit,
        job,
        fold,
        upstream,
        evidence,
        warm_start,
        key_parts=key_parts,
        memory_share=estimate_fit_memory_fraction(run, size, job),
        is_reusable=has_not_crashed,
    )


@pipeline_task(
    "Gather evidence",
    run_name="Gather evidence for {member_class.name}, {window}",
    timing_name="Gather evidence for {member_class.name}",
)
def gather_evidence(
    run: Run,
    window: Window,
    member_class: type[WindowObserver],
    holdout: CachedResult[Holdout],
    fits: FitRefs,
) -> CachedResult[Evidence]:
    """Collect training data for later fits from `holdout`, such as the rankers' examples."""
    return compute_cached(
        run, observe_window, member_class, holdout, fits, is_reusable=has_not_crashed
    )


@pipeline_task("Load the libraries")
def preload_modules(run: Run, plans: list[TrainingPlan | None]) -> None:
    """Import the libraries of the members in `plans` before any fit starts.

    scipy and polars raise an error if another thread has partially imported torch. A Dask worker
    imports torch separately.
    """
    if get_tracker().backend.is_cluster:
        return
    configure_torch_environment()
    for plan in filter(None, plans):
        for member_class in plan.member_classes:
            for module_name in member_class.imports:
                import_module(module_name)


def _create_failed_fit(failure: FitFailure) -> Fit:
    return Fit(failure=failure)


def has_not_crashed(result: Fit | Evidence | SessionSelection) -> bool:
    """Return False if `result` records a crash, such as a non-deterministic out-of-memory error."""
    return not result.failure or result.failure.kind != "crashed"
