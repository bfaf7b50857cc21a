"""The release candidate: the selected model, its evaluation, its shelves and all its lists."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import NamedTuple

import polars as pl

from nightrec.recmodels.data import Fold, Stage
from nightrec.recmodels.data.log_statistics import LogStatistics
from nightrec.recmodels.evaluation.pipeline import PipelineOutput, run_post_training_steps
from nightrec.recmodels.evaluation.selection import ModelSelection
from nightrec.recmodels.evaluation.sessions import SessionSelection
from nightrec.recmodels.kernels import Compute
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving.published_users import PublishedUsers
from nightrec.recmodels.serving.recommender import Recommender
from nightrec.recmodels.serving.release import MAIN_LIST, Release, get_user_keyed_lists
from nightrec.recmodels.serving.shards import Shard, ShardTable, build_shard
from nightrec.recmodels.serving.visitor_lists import VisitorLists, build_visitor_lists
from nightrec.recmodels.training import Fits
from nightrec.recmodels.training.shelf_fits import ShelfFit, fit_shelf
from nightrec.schemas import Metrics, columns
from nightrec.schemas.manifest import SessionRecord
from nightrec.tasks.dataset.capacity import SHARD_ROWS, SHARD_USERS
from nightrec.tasks.dataset.folds import FitRefs, SplitFutures, SplitRefs, wait_for_split
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.dataset.run_inputs import count_shelf_keys, estimate_published_user_cost
from nightrec.tasks.evaluate.scores import (
    EvaluationFutures,
    TestResults,
    choose_model,
    evaluate_unbiased,
    submit_evaluation,
    submit_scoring,
)
from nightrec.tasks.evaluate.sessions import submit_session_evaluation, submit_session_selection
from nightrec.tasks.release.validity import ListCounts
from nightrec.tasks.runtime import (
    CachedFuture,
    CachedResult,
    Run,
    compute_cached,
    pipeline_task,
    resolve_references,
    wait_for_result,
)

_CONCURRENT_SHARDS = 2  # Each task has half of the threads, so the shard count is a multiple.

type ShelfRefs = dict[str, CachedResult[ShelfFit]]
type ModelFutures = PipelineOutput[
    SplitFutures,
    CachedFuture[ModelSelection],
    EvaluationFutures,
    CachedFuture[SessionSelection],
    CachedFuture[ShelfFit],
]


class ListFutures(NamedTuple):
    """The futures of the fields of `ReleaseCandidate` with the same names."""

    statistics: CachedFuture[LogStatistics]
    shards: dict[str, list[CachedFuture[Shard]]]
    visitor_lists: CachedFuture[VisitorLists]


@dataclass(frozen=True)
class ReleaseCandidate:
    """References to all parts of a release that has not been gated or written yet.

    Attributes:
        final: The fold and the fits at the run's cutoff.
        statistics: The statistics of the final fold, which reasons are verified against.
        selection: The model to publish.
        policy: The list rules.
        shelves: The fitted shelves by name.
        shards: Each list's shards. All user-keyed lists reference the same shards.
        visitor_lists: The fallback, the similar items and the segment files.
        test_results: The results on the test window.
        unbiased_metrics: Each model's metrics on the unbiased sample, if present.
        sessions: The model for a `history` and its test results, if there is a session member.
    """

    final: SplitRefs
    statistics: CachedResult[LogStatistics]
    selection: CachedResult[ModelSelection]
    policy: CachedResult[Policy]
    shelves: ShelfRefs
    shards: dict[str, list[CachedResult[Shard]]]
    visitor_lists: CachedResult[VisitorLists]
    test_results: TestResults
    unbiased_metrics: CachedResult[dict[str, Metrics]] | None
    sessions: CachedResult[SessionSelection] | None = None

    def load_fits(self, run: Run) -> Fits:
        """Load the final fits, in which a session member that does not serve has a failure."""
        fits = resolve_references(run, self.final.fits)
        return self.sessions.load(run).filter_fits(fits) if self.sessions else fits

    def load_session_record(self, run: Run) -> SessionRecord | None:
        """Return the test results of the release's lists for a `history`, if there are any."""
        if not self.sessions:
            return None
        return self.sessions.load(run).get_record(self.load_fits(run))

    def load_recommender(self, run: Run) -> Recommender:
        """Load the members, the fold and the shelves into a recommender."""
        fits = self.load_fits(run)
        fold = self.final.fold.load(run)
        policy = self.policy.load(run)
        model = self.selection.load(run).model
        shelves = resolve_references(run, self.shelves)
        statistics = self.statistics.load(run)
        return Recommender.from_fits(model, fits, fold, statistics, policy, run.as_of, shelves)

    def iterate_tables(self, run: Run, name: str = MAIN_LIST) -> Iterator[ShardTable]:
        """Yield the table of the list `name` from each shard, loading one shard at a time."""
        return (shard.load(run).tables[name] for shard in self.shards[name])

    def select_rows(self, run: Run, predicate: pl.Expr) -> pl.DataFrame:
        """Return the user and item of the main list's rows that match a selective `predicate`.

        Users without events are omitted.
        """
        return pl.concat(
            table.individual_rows.filter(predicate).select(columns.USER, columns.ITEM).rechunk()
            for table in self.iterate_tables(run)
        )

    def count_lists(self, run: Run) -> ListCounts:
        """Count the lists and the violations of all shards, and of the visitors' lists."""
        counts = ListCounts()
        unique_shards = {shard.key: shard for shards in self.shards.values() for shard in shards}
        for shard in unique_shards.values():
            counts.add_shard(shard.load(run))
        counts.add_visitor_lists(self.visitor_lists.load(run))
        return counts

    def list_users_without_list(self, run: Run) -> pl.Series:
        """Return the sorted ids of the published users who have no row in the main list."""
        id_ranges = [shard.load(run).users_without_list for shard in self.shards[MAIN_LIST]]
        return pl.concat(id_ranges).alias(columns.USER)


def submit_post_training_steps(
    run: Run, dataset: Dataset, splits: dict[Stage, SplitFutures]
) -> ModelFutures:
    """Submit the selection of the model, its evaluation on the test window, and the shelves."""
    return run_post_training_steps(
        splits,
        run.config.shelves,
        score=partial(submit_scoring, run, policy=dataset.policy),
        select=lambda scores, final: choose_model.submit(run, scores, final.fits),
        evaluate=partial(submit_evaluation, run, dataset),
        select_for_sessions=partial(submit_session_selection, run, dataset),
        evaluate_sessions=partial(submit_session_evaluation, run, dataset),
        fit_shelf=lambda name, final: build_shelf.submit(
            run, name, dataset, final.fold, final.fits
        ),
    )


def submit_unbiased_evaluation(
    run: Run, dataset: Dataset, models: ModelFutures
) -> CachedFuture[dict[str, Metrics]] | None:
    """Submit the evaluation on the unbiased sample of `dataset`, if present."""
    if not dataset.unbiased_sample:
        return None
    return evaluate_unbiased.submit(
        run, dataset.unbiased_sample, models.final.fold, models.final.fits, models.selection
    )


def submit_list_generation(run: Run, dataset: Dataset, models: ModelFutures) -> ListFutures:
    """Submit the shard tasks of the main list and every shelf, and the visitors' lists."""
    statistics = compute_log_statistics.submit(run, models.final.fold)
    published_users = select_published_users.submit(run, dataset, models.final.fold)

    def submit_shards(label: str, list_names: list[str], count: int) -> list[CachedFuture[Shard]]:
        shelves = {name: models.shelves[name] for name in list_names if name != MAIN_LIST}
        return [
            generate_list_shard.submit(
                run,
                label,
                dataset,
                models.final.fold,
                statistics,
                models.final.fits,
                models.selection,
                shelves,
                published_users,
                list_names,
                shard_number=index + 1,
                shard_count=count,
            )
            for index in range(count)
        ]

    user_cost = max(estimate_published_user_cost(run, dataset), 1)
    round_count = math.ceil(user_cost / (_CONCURRENT_SHARDS * SHARD_USERS))
    user_keyed_lists = get_user_keyed_lists(run.config)
    user_shards = submit_shards(
        "lists", user_keyed_lists, min(_CONCURRENT_SHARDS * round_count, math.floor(user_cost))
    )
    shards = dict.fromkeys(user_keyed_lists, user_shards)
    for name, key_count in count_shelf_keys(run, dataset).items():
        shard_count = math.ceil(key_count * run.config.shelves[name].length / SHARD_ROWS)
        shards[name] = submit_shards(f"the shelf {name}", [name], max(shard_count, 1))
    visitor_lists = generate_visitor_lists.submit(
        run,
        dataset,
        models.final.fold,
        statistics,
        models.final.fits,
        models.selection,
        models.shelves,
    )
    return ListFutures(statistics, shards, visitor_lists)


def wait_for_candidate(
    dataset: Dataset,
    models: ModelFutures,
    lists: ListFutures,
    unbiased: CachedFuture[dict[str, Metrics]] | None,
) -> ReleaseCandidate:
    """Wait for `models`, `lists` and `unbiased`, and return the release candidate."""
    return ReleaseCandidate(
        final=wait_for_split(models.final),
        statistics=wait_for_result(lists.statistics),
        selection=wait_for_result(models.selection),
        policy=dataset.policy,
        shelves={name: wait_for_result(future) for name, future in models.shelves.items()},
        shards={
            name: [wait_for_result(future) for future in futures]
            for name, futures in lists.shards.items()
        },
        visitor_lists=wait_for_result(lists.visitor_lists),
        test_results=models.evaluation.wait_for_results() if models.evaluation else TestResults(),
        unbiased_metrics=wait_for_result(unbiased) if unbiased else None,
        sessions=wait_for_result(models.sessions) if models.sessions else None,
    )


@pipeline_task("Fit a shelf", run_name="Fit the shelf {name}", timing_name="Fit the shelf {name}")
def build_shelf(
    run: Run, name: str, dataset: Dataset, fold: CachedResult[Fold], fits: FitRefs
) -> CachedResult[ShelfFit]:
    """Fit the shelf `name` on `fold`, reusing the members in `fits`."""
    return compute_cached(
        run, fit_shelf, name, dataset.events, fold, fits, dataset.policy, retention="delete"
    )


@pipeline_task(
    "Make lists",
    run_name="Make {label}, part {shard_number} of {shard_count}",
    timing_name="Make {label}",
)
def generate_list_shard(
    run: Run,
    label: str,
    dataset: Dataset,
    fold: CachedResult[Fold],
    statistics: CachedResult[LogStatistics],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
    shelves: ShelfRefs,
    published_users: CachedResult[PublishedUsers],
    list_names: list[str],
    shard_number: int,
    shard_count: int,
) -> CachedResult[Shard]:
    """Generate shard `shard_number` (1-based) of `shard_count` for the lists in `list_names`."""
    return compute_cached(
        run,
        build_shard,
        fold,
        statistics,
        fits,
        selection,
        dataset.policy,
        run.as_of,
        shelves,
        published_users,
        list_names,
        [shard_number - 1, shard_count],
        retention="delete",
    )


@pipeline_task("Compute the statistics for reasons")
def compute_log_statistics(run: Run, fold: CachedResult[Fold]) -> CachedResult[LogStatistics]:
    """Compute the statistics of `fold`, once for all lists."""
    return compute_cached(run, Fold.compute_statistics, fold, retention="delete")


@pipeline_task("Select the published users")
def select_published_users(
    run: Run, dataset: Dataset, fold: CachedResult[Fold]
) -> CachedResult[PublishedUsers]:
    """Select the users who get a published row, once for all shards."""
    return compute_cached(run, PublishedUsers.from_fold, fold, dataset.policy, retention="delete")


@pipeline_task("Make the visitors' lists")
def generate_visitor_lists(
    run: Run,
    dataset: Dataset,
    fold: CachedResult[Fold],
    statistics: CachedResult[LogStatistics],
    fits: FitRefs,
    selection: CachedResult[ModelSelection],
    shelves: ShelfRefs,
) -> CachedResult[VisitorLists]:
    """Generate the fallback, the similar items and the segment files."""
    arguments = (selection, fits, fold, statistics, dataset.policy, run.as_of, shelves)
    return compute_cached(run, _build_visitor_lists, *arguments, retention="delete")


def _build_visitor_lists(
    selection: ModelSelection,
    fits: Fits,
    fold: Fold,
    statistics: LogStatistics,
    policy: Policy,
    as_of: date,
    shelves: Mapping[str, ShelfFit],
    compute: Compute,
) -> VisitorLists:
    release = Release.from_fits(selection.model, fits, fold, statistics, policy, as_of, shelves)
    return build_visitor_lists(release, compute)
