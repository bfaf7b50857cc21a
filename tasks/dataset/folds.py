"""Construction of the training fold and the evaluation holdout at each cutoff."""

from nightrec.recmodels.data import Fold, Window
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.training import Fit
from nightrec.recmodels.training.walk_forward import WindowSplit
from nightrec.schemas.lists import BUSINESS_RULES
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.runtime import (
    CachedFuture,
    CachedResult,
    Run,
    compute_cached,
    get_tracker,
    pipeline_task,
    wait_for_result,
    wait_for_tasks,
)

_MAX_EVENTS_FOR_CONCURRENT_FOLDS = 3_000_000  # Above it, one fold is in memory at a time.

type FitRefs = dict[str, CachedResult[Fit]]
type FitFutures = dict[str, CachedFuture[Fit]]
type SplitRefs = WindowSplit[CachedResult[Fold], CachedResult[Holdout], CachedResult[Fit]]
type SplitFutures = WindowSplit[CachedFuture[Fold], CachedFuture[Holdout], CachedFuture[Fit]]


@pipeline_task("Build the fold", run_name="Build the fold, {window}")
def build_fold(run: Run, window: Window, dataset: Dataset) -> CachedResult[Fold]:
    """Build the histories, trends and attributes from the data before `window.start`."""
    arguments = (dataset.tables[window.start], window.start, window.time_scale)
    return compute_cached(
        run,
        Fold.from_log,
        dataset.events,
        *arguments,
        key_parts=(dataset.prefix_digests[window.start], *arguments),
        retention="tombstone",
        is_large=True,
    )


@pipeline_task("Hold out", run_name="Hold out, {window}")
def build_holdout(
    run: Run, window: Window, dataset: Dataset, fold: CachedResult[Fold]
) -> CachedResult[Holdout]:
    """Sample the users of `window`, with their positive interactions as ground truth."""
    config = run.config
    key_parts = (
        dataset.prefix_digests[window.end],
        fold,
        window.end,
        config.seed,
        config.lists.with_defaults_for(*BUSINESS_RULES, "active_days"),
        config.evaluation,
    )
    return compute_cached(
        run, Holdout.from_window, dataset.events, fold, window, config, key_parts=key_parts
    )


def submit_split(run: Run, dataset: Dataset, window: Window) -> SplitFutures:
    """Submit the fold and holdout tasks for `window`.

    If `dataset` has more than `_MAX_EVENTS_FOR_CONCURRENT_FOLDS` events and the backend is local,
    first wait for all earlier tasks, to bound memory use.
    """
    is_large = dataset.size.events > _MAX_EVENTS_FOR_CONCURRENT_FOLDS
    if is_large and not get_tracker().backend.is_cluster:
        wait_for_tasks()
    fold = build_fold.submit(run, window, dataset)
    return WindowSplit(window, fold, build_holdout.submit(run, window, dataset, fold))


def wait_for_fits(split: SplitFutures) -> FitRefs:
    """Wait for the fit futures of `split`, and return their results by member name."""
    return {name: wait_for_result(future) for name, future in split.fits.items()}


def wait_for_split(split: SplitFutures) -> SplitRefs:
    """Wait for the fold, holdout and fit futures of `split`, and return their results."""
    return WindowSplit(
        split.window,
        wait_for_result(split.fold),
        wait_for_result(split.holdout),
        wait_for_fits(split),
    )
