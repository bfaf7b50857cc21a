"""Each model's metrics on the test window, and its record in the manifest.

The lists are those that would have been served, under all rules. No model and no setting is
selected on the test window.
"""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import polars as pl

from nightrec.recmodels.data import Fold, metrics
from nightrec.recmodels.evaluation.ablation import ablate_members, ablate_parts
from nightrec.recmodels.evaluation.comparison import measure_new_and_seen_items
from nightrec.recmodels.evaluation.selection import ModelSelection, WindowScores, score_models
from nightrec.recmodels.kernels import NO_ITEM, Compute
from nightrec.recmodels.members import Ranker, Request
from nightrec.recmodels.ranking.list_generation import FALLBACK_MEMBER, PublishedModel
from nightrec.recmodels.rules.holdout import Holdout
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.training import Fit, Fits, TrainingPlan, get_fitted_members
from nightrec.schemas import columns
from nightrec.schemas.checks import Metrics
from nightrec.schemas.manifest import ModelRecord

_ACTIVITY_SEGMENTS = ("light users", "medium users", "heavy users")  # Terciles of history length.
_BLEND_VERSION = 1  # The preference blend has a record, but no member class.


@dataclass(frozen=True, eq=False)
class ModelMetrics:
    """The metrics of all models on the test window.

    Attributes:
        records: Each model's metrics, segments and ablations, by name.
        ndcg: Each model's NDCG for each evaluated user.
        selected_lists: The selected model's lists, as user id, item id and rank.
        baseline: The name of the simple baseline with the best NDCG on this same window.
        user_count: The number of evaluated users who have a history.
        cold_user_count: The number of evaluated users who have no history.
    """

    records: dict[str, ModelRecord]
    ndcg: dict[str, np.ndarray]
    selected_lists: pl.DataFrame
    baseline: str
    user_count: int
    cold_user_count: int


def measure_models(
    holdout: Holdout,
    fits: Fits,
    scores: WindowScores,
    selection: ModelSelection,
    policy: Policy,
    compute: Compute,
) -> ModelMetrics:
    """Compute every model's test metrics, and the rankers' ablations without business rules.

    Args:
        holdout: The test window.
        fits: The fits at its cutoff.
        scores: The result of `score_models` on that window, under `policy`.
        selection: The model to publish. A blend is scored by this function.
        policy: The rules that the lists are served under.
        compute: The thread budget.
    """
    members = get_fitted_members(fits)
    fold = holdout.fold
    request = Request(fold, holdout.rules, members)
    lists = scores.lists
    ndcg = scores.ndcg
    if selection.model.name not in lists:
        blend_scores = score_models(holdout, fits, policy, compute, [selection.model])
        lists = lists | blend_scores.lists
        ndcg = ndcg | blend_scores.ndcg

    records = {
        name: ModelRecord(metrics=member.compute_metrics(holdout))
        for name, member in members.items()
    }
    # Items that are new to the fold count as the least popular.
    new_item_count = holdout.truth.items.shape[1] - fold.users.n_items
    popularity = np.pad(fold.trends.users, (0, new_item_count))
    simple_names = [name for name, member in members.items() if member.simple]
    baseline = max(simple_names, key=lambda name: ndcg[name].mean())
    cold_segment = _measure_cold_users(holdout.with_served_rules(policy), fits, compute)
    for name, items in lists.items():
        record = records.setdefault(name, ModelRecord())
        record.metrics |= metrics.summarize_lists(items, holdout.truth.items, popularity)
        record.metrics |= _summarize_mean("ndcg", ndcg[name])
        record.metrics |= _summarize_mean(
            f"ndcg_over_{FALLBACK_MEMBER}", ndcg[name] - ndcg[FALLBACK_MEMBER]
        )
        record.metrics |= _summarize_mean("ndcg_over_baseline", ndcg[name] - ndcg[baseline])
        record.metrics |= measure_new_and_seen_items(items, holdout.truth, fold.users)
        record.metrics |= holdout.truth.summarize_values(items)
        record.segments = _measure_segments(holdout, items, ndcg[name], popularity) | cold_segment

    rankers = [member for member in members.values() if isinstance(member, Ranker)]
    for ranker in rankers:
        if ranker is rankers[-1]:
            records[ranker.name].details = ablate_members(ranker, request, holdout.truth, compute)
        if parts := ablate_parts(ranker, request, holdout.truth, compute):
            records[ranker.name].details["parts"] = parts

    selected_lists = lists[selection.model.name]
    return ModelMetrics(
        records,
        ndcg,
        _build_list_table(fold, selected_lists),
        baseline,
        len(selected_lists),
        holdout.cold.items.shape[0],
    )


def build_model_records(
    plan: TrainingPlan,
    fits: Fits,
    selection: ModelSelection,
    test_metrics: ModelMetrics | None,
    cutoff: datetime | None,
) -> dict[str, ModelRecord]:
    """Build the manifest's `models`, omitting members dropped for insufficient data.

    Args:
        plan: The members and their settings.
        fits: The fits at the final cutoff.
        selection: The model to publish, and the validation results.
        test_metrics: The test results, or None if the log is too short for a test window.
        cutoff: The end of the training data, or None if the log has no timestamps.
    """
    test_records = test_metrics.records if test_metrics else {}

    def create_record(name: str, version: int) -> ModelRecord:
        record = test_records.get(name, ModelRecord()).model_copy(deep=True)
        record.kind = name
        record.version = version
        record.trained_through = cutoff
        record.validation_ndcg = selection.validation_ndcg.get(name)
        return record

    records = {}
    for member_class in plan.member_classes:
        name = member_class.name
        fit = fits.get(name)
        if not fit or (fit.failure and fit.failure.kind == "dropped"):
            continue
        record = create_record(name, member_class.version)
        record.settings = plan.settings[name].model_dump(mode="json")
        _record_fit(record, fit)
        for ablated_name, ablation in record.details.get("members", {}).items():
            ablation["seconds"] = round(fits[ablated_name].seconds, 2)
        records[name] = record
    model = selection.model
    if model.preference:
        records[model.name] = create_record(model.name, _BLEND_VERSION)
        records[model.name].settings = {"model": model.member, "preference": model.preference}
    return records


def collect_fit_notes(fits: Fits) -> list[str]:
    """Return a manifest note for each failure in `fits` that has a non-empty `reason`."""
    notes = []
    for name, fit in fits.items():
        if not (fit.failure and fit.failure.reason):
            continue
        if fit.failure.kind in ("dropped", "skipped"):
            notes.append(fit.failure.reason)
        else:
            notes.append(f"{name} failed and is left out: {fit.failure.reason}")
    return notes


def _record_fit(record: ModelRecord, fit: Fit) -> None:
    """Copy the duration of `fit`, and its fitted settings or failure, to `record` in place."""
    record.seconds = fit.seconds
    if fit.member:
        record.settings |= fit.member.get_fitted_settings()
        record.details |= fit.member.get_details()
    if fit.failure:
        record.trained_through = None
        if fit.failure.kind == "skipped":
            record.skipped = fit.failure.reason
        else:
            record.failure = fit.failure.reason
            record.crashed = fit.failure.kind == "crashed"


def _summarize_mean(name: str, values: np.ndarray) -> Metrics:
    interval = metrics.compute_mean_interval(values)
    return {name: interval.mean, f"{name}_low": interval.low, f"{name}_high": interval.high}


def _measure_cold_users(holdout: Holdout, fits: Fits, compute: Compute) -> dict[str, Metrics]:
    """Return the NDCG of the fallback list for the users of `holdout` with no history."""
    user_count = holdout.cold.items.shape[0]
    if not user_count:
        return {}
    users = holdout.fold.users
    unknown_users = users.create_unknown_users(users.ids.clear(user_count))
    cold = replace(holdout, fold=replace(holdout.fold, users=unknown_users), truth=holdout.cold)
    scores = score_models(cold, fits, None, compute, [PublishedModel(FALLBACK_MEMBER)])
    ndcg = float(scores.ndcg[FALLBACK_MEMBER].mean())
    return {"cold users": {"users": user_count, "ndcg": ndcg}}


def _measure_segments(
    holdout: Holdout, lists: np.ndarray, ndcg: np.ndarray, popularity: np.ndarray
) -> dict[str, Metrics]:
    """Return the NDCG by user activity, and the recall of head and long-tail items."""
    history_lengths = np.diff(holdout.fold.users.liked.indptr)
    terciles = np.searchsorted(np.quantile(history_lengths, [1 / 3, 2 / 3]), history_lengths)
    segments: dict[str, Metrics] = {}
    for tercile, name in enumerate(_ACTIVITY_SEGMENTS):
        segment_ndcg = ndcg[terciles == tercile]
        if len(segment_ndcg):
            segments[name] = {"users": len(segment_ndcg), "ndcg": float(segment_ndcg.mean())}
    is_tail = metrics.find_long_tail(popularity)
    for name, is_in_segment in (("head items", ~is_tail), ("tail items", is_tail)):
        recalls = metrics.compute_weighted_recall(lists, holdout.truth.items, is_in_segment)
        if len(recalls):
            segments[name] = {"users": len(recalls), "recall": float(recalls.mean())}
    return segments


def _build_list_table(fold: Fold, lists: np.ndarray) -> pl.DataFrame:
    rows, positions = np.nonzero(lists != NO_ITEM)
    return pl.DataFrame(
        {
            columns.USER: fold.users.ids[rows],
            columns.ITEM: fold.catalogue.ids[lists[rows, positions]],
            columns.RANK: positions + 1,
        }
    )
