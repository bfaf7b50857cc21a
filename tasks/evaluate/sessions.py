"""The tasks that select and test the model for a `history`."""

from collections.abc import Callable, Iterable

from nightrec.recmodels.data import Fold, Window
from nightrec.recmodels.evaluation.selection import ModelSelection
from nightrec.recmodels.evaluation.sessions import (
    SessionSelection,
    measure_sessions,
    select_session_model,
)
from nightrec.recmodels.members.registry import load_member_classes
from nightrec.tasks.dataset.folds import FitRefs, SplitFutures
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.runtime import CachedFuture, CachedResult, Run, compute_cached, pipeline_task
from nightrec.tasks.train.fits import has_not_crashed


def submit_session_selection(
    run: Run, dataset: Dataset, split: SplitFutures, selection: CachedFuture[ModelSelection]
) -> CachedFuture[SessionSelection] | None:
    """Submit the selection on the validation `split`, if the plan has a session member."""
    if not _list_session_members(split.fits):
        return None
    return choose_session_model.submit(
        run, dataset, split.window, split.fold, split.fits, selection
    )


def submit_session_evaluation(
    run: Run,
    dataset: Dataset,
    split: SplitFutures,
    selection: CachedFuture[ModelSelection],
    session_selection: CachedFuture[SessionSelection] | None,
) -> CachedFuture[SessionSelection] | None:
    """Submit the evaluation on the test `split`, if the plan has a session member."""
    if not _list_session_members(split.fits):
        return None
    return evaluate_sessions.submit(
        run, dataset, split.window, split.fold, split.fits, selection, session_selection
    )


@pipeline_task("Choose the model for sessions")
def choose_session_model(
    run: Run,
    dataset: Dataset,
    window: Window,
    fold: CachedResult[Fold],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
) -> CachedResult[SessionSelection]:
    """Compare the session members with the published model on the sessions of `window`."""
    if not _has_session_fit(run, fits):
        return compute_cached(run, _create_empty_selection)
    return _compute_on_window(run, select_session_model, dataset, window, fold, fits, selection)


@pipeline_task("Evaluate sessions")
def evaluate_sessions(
    run: Run,
    dataset: Dataset,
    window: Window,
    fold: CachedResult[Fold],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
    session_selection: CachedResult[SessionSelection] | None,
) -> CachedResult[SessionSelection]:
    """Compare the model of `session_selection` with co-visitation on the sessions of `window`."""
    if not _has_session_fit(run, fits):
        return session_selection or compute_cached(run, _create_empty_selection)
    return _compute_on_window(
        run, measure_sessions, dataset, window, fold, fits, selection, session_selection
    )


def _compute_on_window(
    run: Run,
    function: Callable[..., SessionSelection],
    dataset: Dataset,
    window: Window,
    fold: CachedResult[Fold],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
    *further_arguments: object,
) -> CachedResult[SessionSelection]:
    """Call `function` through the cache, with a key that ignores the events after `window`."""
    arguments = (fold, fits, dataset.policy, selection, window.end, *further_arguments)
    return compute_cached(
        run,
        function,
        dataset.events,
        *arguments,
        key_parts=(dataset.prefix_digests[window.end], *arguments),
        is_reusable=has_not_crashed,
    )


def _list_session_members(names: Iterable[str]) -> list[str]:
    classes = load_member_classes()
    return [name for name in names if classes[name].role == "session"]


def _has_session_fit(run: Run, fits: FitRefs) -> bool:
    """Return whether a session member was fitted, without loading the fold or any other fit."""
    return any(fits[name].load(run).member for name in _list_session_members(fits))


def _create_empty_selection() -> SessionSelection:
    return SessionSelection()
