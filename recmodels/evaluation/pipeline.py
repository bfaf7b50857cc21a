"""The steps that follow training: model selection, test evaluation, sessions and shelf fitting.

Only this module defines their order. Like `run_walk_forward`, it only composes callbacks,
so the nightly flow runs it on futures and `Recommender.fit` on values in memory.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from nightrec.recmodels.data import Stage
from nightrec.recmodels.data.windows import SELECTION_STAGES


@dataclass(frozen=True)
class PipelineOutput[SplitT, SelectionT, EvaluationT, SessionsT, ShelfT]:
    """The results of the post-training steps, from which a release is built.

    Attributes:
        final: The final split, whose members are fitted on all events.
        selection: The model to publish.
        evaluation: The results on the test window. None if the log has no test window.
        sessions: The model for a `history`, with its test results. None with no test window.
        shelves: The fitted shelves by name.
    """

    final: SplitT
    selection: SelectionT
    evaluation: EvaluationT | None
    sessions: SessionsT | None
    shelves: dict[str, ShelfT]


def run_post_training_steps[SplitT, ScoresT, SelectionT, EvaluationT, SessionsT, ShelfT](
    splits: Mapping[Stage, SplitT],
    shelf_names: Iterable[str],
    *,
    score: Callable[[SplitT], ScoresT],
    select: Callable[[list[ScoresT], SplitT], SelectionT],
    evaluate: Callable[[SplitT, ScoresT, SelectionT], EvaluationT],
    select_for_sessions: Callable[[SplitT, SelectionT], SessionsT | None],
    evaluate_sessions: Callable[[SplitT, SelectionT, SessionsT | None], SessionsT | None],
    fit_shelf: Callable[[str, SplitT], ShelfT],
) -> PipelineOutput[SplitT, SelectionT, EvaluationT, SessionsT, ShelfT]:
    """Run model selection, test-window evaluation and shelf fitting on `splits`.

    Args:
        splits: The result of `run_walk_forward`. Only the final split is always present.
        shelf_names: The shelves to fit.
        score: Scores every model of one split on that split's window.
        select: Selects the model, given the validation windows' scores and the final split.
        evaluate: Computes the metrics, given the test split, its scores and the selection.
        select_for_sessions: Selects the model for a `history`, on the validation split.
        evaluate_sessions: Tests that model, given the test split and both selections.
        fit_shelf: Fits the named shelf on the final split.
    """
    final = splits["final"]
    validation_scores = [score(splits[stage]) for stage in SELECTION_STAGES if stage in splits]
    selection = select(validation_scores, final)
    sessions = None
    if "validation" in splits:
        sessions = select_for_sessions(splits["validation"], selection)
    evaluation = None
    if "test" in splits:
        evaluation = evaluate(splits["test"], score(splits["test"]), selection)
        sessions = evaluate_sessions(splits["test"], selection, sessions)
    shelves = {name: fit_shelf(name, final) for name in shelf_names}
    return PipelineOutput(final, selection, evaluation, sessions, shelves)
