"""The tasks for window scoring, model selection and evaluation on the test window."""

from dataclasses import dataclass, field

from nightrec.recmodels.data import EventLog, Fold, Window
from nightrec.recmodels.evaluation.model_metrics import ModelMetrics, measure_models
from nightrec.recmodels.evaluation.rule_costs import measure_main_rule_costs
from nightrec.recmodels.evaluation.selection import (
    ModelSelection,
    WindowScores,
    score_models,
    select_model,
)
from nightrec.recmodels.evaluation.shelves import measure_shelf
from nightrec.recmodels.evaluation.unbiased import measure_unbiased
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.rules.policy import Policy
from nightrec.schemas import Metrics
from nightrec.schemas.manifest import ShelfRecord
from nightrec.tasks.dataset.folds import FitRefs, SplitFutures
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.runtime import (
    CachedFuture,
    CachedResult,
    Run,
    compute_cached,
    pipeline_task,
    progress,
    wait_for_result,
)


@dataclass(frozen=True)
class TestResults:
    """The test-window results. All fields are empty if the log has no test window.

    Attributes:
        metrics: Each model's metrics.
        rule_costs: The NDCG cost of each rule of the main list.
        shelves: Each shelf's metrics.
    """

    metrics: CachedResult[ModelMetrics] | None = None
    rule_costs: CachedResult[dict] | None = None
    shelves: dict[str, CachedResult[ShelfRecord]] = field(default_factory=dict)


@dataclass(frozen=True)
class EvaluationFutures:
    """The submitted tasks whose results make up `TestResults`."""

    metrics: CachedFuture[ModelMetrics]
    rule_costs: CachedFuture[dict]
    shelves: dict[str, CachedFuture[ShelfRecord]]

    def wait_for_results(self) -> TestResults:
        """Wait for the evaluation futures, and return their values as `TestResults`."""
        return TestResults(
            wait_for_result(self.metrics),
            wait_for_result(self.rule_costs),
            {name: wait_for_result(future) for name, future in self.shelves.items()},
        )


def submit_scoring(
    run: Run, split: SplitFutures, policy: CachedResult[Policy] | None = None
) -> CachedFuture[WindowScores]:
    """Submit the scoring of every model of `split`, under the business rules of any `policy`."""
    return score_window.submit(run, split.window, split.holdout, split.fits, policy)


def submit_evaluation(
    run: Run,
    dataset: Dataset,
    test: SplitFutures,
    scores: CachedFuture[WindowScores],
    selection: CachedFuture[ModelSelection],
) -> EvaluationFutures:
    """Submit the evaluation of the models, the rules and the shelves on the test window."""
    metrics = evaluate_models.submit(
        run, test.holdout, test.fits, scores, selection, dataset.policy
    )
    rule_costs = evaluate_rules.submit(run, test.holdout, test.fits, selection, dataset.policy)
    shelves = {
        name: evaluate_shelf.submit(
            run, name, dataset, test.window, test.fold, test.fits, selection
        )
        for name in run.config.shelves
    }
    return EvaluationFutures(metrics, rule_costs, shelves)


@pipeline_task("Score", run_name="Score, {window}")
def score_window(
    run: Run,
    window: Window,
    holdout: CachedResult[Holdout],
    fits: FitRefs,
    policy: CachedResult[Policy] | None,
) -> CachedResult[WindowScores]:
    """Generate each model's lists for the holdout's users, and compute their NDCG."""
    return compute_cached(run, score_models, holdout, fits, policy)


@pipeline_task("Choose the model")
def choose_model(
    run: Run, validation_scores: list[CachedResult[WindowScores]], final_fits: FitRefs
) -> CachedResult[ModelSelection]:
    """Select the model to publish from `final_fits`, based on `validation_scores`."""
    selection = compute_cached(
        run,
        select_model,
        validation_scores,
        final_fits,
        run.config.lists.preference,
        run.config.models.use,
        by_content=True,
    )
    progress.report_finding(selection.load(run).reason)
    return selection


@pipeline_task("Evaluate")
def evaluate_models(
    run: Run,
    holdout: CachedResult[Holdout],
    fits: FitRefs,
    scores: CachedResult[WindowScores],
    selection: CachedResult[ModelSelection],
    policy: CachedResult[Policy],
) -> CachedResult[ModelMetrics]:
    """Compute each model's metrics on the test window."""
    return compute_cached(run, measure_models, holdout, fits, scores, selection, policy)


@pipeline_task("Evaluate the rules")
def evaluate_rules(
    run: Run,
    holdout: CachedResult[Holdout],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
    policy: CachedResult[Policy],
) -> CachedResult[dict]:
    """Measure the NDCG cost of each rule of the main list on `holdout`."""
    return compute_cached(run, measure_main_rule_costs, holdout, fits, selection, policy)


@pipeline_task(
    "Evaluate a shelf",
    run_name="Evaluate the shelf {name}",
    timing_name="Evaluate the shelf {name}",
)
def evaluate_shelf(
    run: Run,
    name: str,
    dataset: Dataset,
    window: Window,
    fold: CachedResult[Fold],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
) -> CachedResult[ShelfRecord]:
    """Compare the shelf `name` with the shelf's baseline on the test `window`."""
    arguments = (fold, fits, dataset.policy, selection, window.end)
    key_parts = (name, dataset.prefix_digests[window.end], *arguments)
    return compute_cached(run, measure_shelf, name, dataset.events, *arguments, key_parts=key_parts)


@pipeline_task("Evaluate on the unbiased sample")
def evaluate_unbiased(
    run: Run,
    sample: CachedResult[EventLog],
    fold: CachedResult[Fold],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
) -> CachedResult[dict[str, Metrics]]:
    """Compute each final model's metrics on the events of evaluation.unbiased_sample."""
    return compute_cached(
        run, measure_unbiased, sample, fold, fits, selection, run.config.evaluation
    )
