"""Reading the live release, for the gate's comparisons and for warm starts."""

import math
from dataclasses import dataclass, field

import polars as pl

from nightrec.recmodels.ranking.preference import BLEND_NAME
from nightrec.recmodels.serving import release_files
from nightrec.recmodels.serving.published_users import list_active_user_ids
from nightrec.recmodels.serving.visitor_lists import build_fallback_list
from nightrec.recmodels.training import Fit, TrainingPlan
from nightrec.schemas import ConfigError, DataError, ModelConfig, columns, layout
from nightrec.schemas.manifest import Manifest
from nightrec.schemas.pointer import Pointer
from nightrec.tasks.release.candidate import ReleaseCandidate
from nightrec.tasks.report.list_changes import ListChanges
from nightrec.tasks.runtime import CachedResult, Run, compute_cached, pipeline_task
from nightrec.tasks.store import pointer, releases
lazy from nightrec.recmodels.serving.loading import load_release

_MAX_COMPARED_ROWS = 400_000  # A larger release is compared on a sample of its users.
_REPORTED_ITEM_COUNT = 4  # How many of the largest gains, and of the largest losses, to report.


@dataclass(frozen=True)
class LiveRelease:
    """The live release's metadata and fits, as inputs to the gate and to warm starts.

    Attributes:
        pointer: The live pointer, or None if no release is live.
        manifest: The release's manifest. It is None, and the remaining fields are empty, if the
            release cannot be read or is for a later date than the run.
        member_name: The name of the member that ranks the release's main list.
        incumbent: The plan that refits `member_name` in this run, or None if no plan can.
        parents: The members to warm-start from, by name.
        notes: Notes for the new release's manifest.
    """

    pointer: Pointer | None
    manifest: Manifest | None = None
    member_name: str = ""
    incumbent: TrainingPlan | None = None
    parents: dict[str, CachedResult[Fit]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@pipeline_task("Read the live release", needs="store")
def read_live_release(run: Run, plan: TrainingPlan) -> LiveRelease:
    """Verify and read the live release. A read failure is recorded in `notes`, not raised.

    Args:
        run: The current run.
        plan: This run's training plan.
    """
    live_pointer = pointer.read_pointer(run.store)
    if live_pointer is None or live_pointer.as_of > run.as_of:
        return LiveRelease(live_pointer)
    try:
        with releases.open_release_directory(run.store, live_pointer.release) as directory:
            _, manifest = release_files.verify_release(directory)
        parents = {
            name: compute_cached(run, _load_parent_fit, run, manifest, name, by_content=True)
            for name in _list_warm_start_members(run, manifest, plan)
        }
    except (ConfigError, DataError) as error:
        note = f"The live release cannot be read, so the gate does not compare with it. {error}"
        return LiveRelease(live_pointer, notes=[note])
    member_name = manifest.published_model
    if member_name == BLEND_NAME:
        member_name = manifest.models[BLEND_NAME].settings["model"]
    incumbent = _plan_incumbent(run, manifest, member_name, plan)
    return LiveRelease(live_pointer, manifest, member_name, incumbent, parents)


@pipeline_task("Compare with the live lists", needs="store")
def compare_lists(run: Run, candidate: ReleaseCandidate, live: LiveRelease) -> ListChanges | None:
    """Measure the churn between the lists of `candidate` and `live`, for their common users.

    Returns:
        None if there is no live release to compare with.
    """
    if not live.manifest:
        return None
    live_id = live.manifest.id
    recommender = candidate.load_recommender(run)
    user_ids = list_active_user_ids(recommender.fold, recommender.policy)
    stride = max(math.ceil(len(user_ids) * recommender.rules.length / _MAX_COMPARED_ROWS), 1)
    pair_columns = [columns.USER, columns.ITEM]
    live_rows = releases.read_table(
        run.store, live_id, layout.RECOMMENDATIONS, pair_columns, user_ids.gather_every(stride)
    )
    has_live_list = pl.col(columns.USER).is_in(live_rows[columns.USER].unique().implode())
    new_rows = candidate.select_rows(run, has_live_list)
    live_rows = live_rows.join(new_rows, on=columns.USER, how="semi")
    live_fallback = releases.read_table(run.store, live_id, layout.FALLBACK, [columns.ITEM])
    return ListChanges(
        live=live.manifest,
        churn=_compute_churn(new_rows, live_rows),
        fallback_churn=_compute_churn(build_fallback_list(recommender), live_fallback),
        share_changes=_find_largest_frequency_changes(new_rows, live_rows),
    )


def _compute_churn(new_rows: pl.DataFrame, live_rows: pl.DataFrame) -> float:
    """Return the fraction of `new_rows` with no match on the columns of `live_rows`."""
    added_rows = new_rows.join(live_rows, on=live_rows.columns, how="anti")
    return added_rows.height / max(new_rows.height, 1)


def _find_largest_frequency_changes(
    new_rows: pl.DataFrame, live_rows: pl.DataFrame
) -> list[tuple[str, float]]:
    """Return the items with the largest increases, then decreases, in list frequency.

    An item's list frequency is the fraction of lists that contain it.
    """
    signed_rows = pl.concat(
        [new_rows.select(columns.ITEM, change=1), live_rows.select(columns.ITEM, change=-1)]
    )
    change = pl.col("change")
    changes = signed_rows.group_by(columns.ITEM).sum().sort("change", columns.ITEM)
    changes = changes.with_columns(change / new_rows[columns.USER].n_unique())
    gains = changes.filter(change > 0).reverse().head(_REPORTED_ITEM_COUNT)
    losses = changes.filter(change < 0).head(_REPORTED_ITEM_COUNT)
    return [*gains.rows(), *losses.rows()]


def _plan_incumbent(
    run: Run, manifest: Manifest, member_name: str, plan: TrainingPlan
) -> TrainingPlan | None:
    """Return the plan that fits `member_name` with the settings in the live `manifest`."""
    try:
        models = manifest.inputs.config["models"]
        config = ModelConfig(seed=run.config.seed, lists=run.config.lists, models=models)
        incumbent = TrainingPlan.from_config(config).restrict_to_member(member_name)
    except ValueError:  # A member may have been uninstalled.
        incumbent = None
    # With unchanged settings, the run's own plan makes identical calls, so nothing is refitted.
    if member_name in plan.settings and plan.restrict_to_member(member_name) == incumbent:
        return plan
    return incumbent


def _list_warm_start_members(run: Run, manifest: Manifest, plan: TrainingPlan) -> list[str]:
    """List the generators that support a warm start and have the same settings in `manifest`."""
    if not run.config.models.warm_start:
        return []
    live_settings = {name: record.settings for name, record in manifest.models.items()}
    planned_settings = plan.to_config_section()
    names = []
    for member_class in plan.member_classes:
        name = member_class.name
        is_generator = member_class.role == "generator"
        supports_warm_start = is_generator and member_class.supports_warm_start()
        if supports_warm_start and live_settings.get(name) == planned_settings.get(name):
            names.append(name)
    return names


def _load_parent_fit(run: Run, manifest: Manifest, name: str) -> Fit:
    with releases.open_release_directory(run.store, manifest.id) as directory:
        parent = load_release(directory)
    return Fit(parent.members.get(name), ids=(parent.fold.users.ids, parent.fold.catalogue.ids))
