"""Resolution of all inputs that determine a run's lists, and of their idempotency key."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from nightrec.recmodels.data import to_epoch_days
from nightrec.recmodels.serving.published_users import select_active_user_ids
from nightrec.recmodels.serving.release import get_user_keyed_lists
from nightrec.recmodels.shelves.popular import count_groups
from nightrec.recmodels.training import TrainingPlan
from nightrec.recmodels.training.plan import apply_tuned_settings, get_member_names
from nightrec.schemas import ModelConfig, layout
from nightrec.schemas.checks import Check
from nightrec.schemas.manifest import ReleaseInputs, TuningResult
from nightrec.tasks.dataset.capacity import check_capacity, compute_user_cost
from nightrec.tasks.dataset.loading import Dataset
from nightrec.tasks.dataset.release_config import dump_release_config
from nightrec.tasks.runtime import Run, compute_digest_with_code, pipeline_task


@dataclass(frozen=True)
class RunInputs:
    """The dataset, data checks and training plan from which a release is built.

    Attributes:
        dataset: The run's dataset.
        data_checks: The results of the dataset's checks.
        plan: The members and their settings, with tuning results applied.
        release_inputs: The manifest's record of the inputs, with their idempotency key.
        notes: Notes for the manifest.
    """

    dataset: Dataset
    data_checks: list[Check]
    plan: TrainingPlan
    release_inputs: ReleaseInputs
    notes: list[str]


@pipeline_task("Settle the plan")
def resolve_run_inputs(
    run: Run, dataset: Dataset, data_checks: list[Check], notes: list[str]
) -> RunInputs:
    """Combine the config with the latest tuning results, and compute the run's key.

    Raises:
        ConfigError: If the resulting plan exceeds the memory budget.
    """
    tuning_results = load_tuning_results(run)
    plan = TrainingPlan.from_config(apply_tuning_results(run.config, tuning_results))
    shelf_key_counts = count_shelf_keys(run, dataset)
    table_user_count = count_table_users(run, dataset)
    user_cost = estimate_published_user_cost(run, dataset)
    check_capacity(run, dataset.size, plan, shelf_key_counts, table_user_count, user_cost)
    config = dump_release_config(run.config)
    config["models"] = plan.to_config_section() | {"warm_start": run.config.models.warm_start}
    digest = compute_digest_with_code(
        dataset.references, dataset.windows, config, plan.member_classes
    )
    inputs = ReleaseInputs(
        key=f"{run.as_of}-{digest}",
        config=config,
        tuning=tuning_results[-1] if tuning_results else None,
        newest_event=dataset.last_event_time,
        events=dataset.size.events,
        users=dataset.size.users,
        items=dataset.size.items,
        events_digest=dataset.events.key.rpartition("-")[2],
        snapshots=dataset.snapshot_keys,
        late_snapshots=dataset.late_tables,
        unfit_values=dataset.unfit_values,
        context_columns=run.config.logs.context,
    )
    if failures := " ".join(check.detail for check in data_checks if not check.passed):
        notes = [f"Failed data checks were overridden. {failures}", *notes]
    return RunInputs(dataset, data_checks, plan, inputs, [*dataset.notes, *notes])


def load_tuning_results(run: Run) -> list[TuningResult]:
    """Return the stored tuning results up to the run's date, oldest first."""
    results = [
        TuningResult.from_bytes(run.store.get_location(key), run.store.read(key) or b"")
        for key in run.store.list_keys(layout.TUNING)
        if layout.is_tuning_result_key(key, run.as_of)
    ]
    return sorted(results, key=lambda result: (result.as_of, result.created))


def apply_tuning_results(
    config: ModelConfig, results: list[TuningResult], excluded_members: Collection[str] = ()
) -> ModelConfig:
    """Return `config` with each member's settings from that member's latest entry in `results`.

    Args:
        config: The config. Explicitly configured settings are retained.
        results: Tuning results, oldest first.
        excluded_members: The names of the members to which `results` are not applied.
    """
    resolved_members = set(excluded_members)
    for result in reversed(results):
        settings = {
            name: value
            for name, value in result.settings.items()
            if get_member_names([name]).isdisjoint(resolved_members)
        }
        config = apply_tuned_settings(config, settings)
        resolved_members |= get_member_names(settings)
    return config


def count_table_users(run: Run, dataset: Dataset) -> int:
    """Return an upper bound on the number of published users who have no events."""
    return dataset.policy.load(run).users.height


def estimate_published_user_cost(run: Run, dataset: Dataset) -> float:
    """Return an upper bound on the cost of the published lists, in users who have events."""
    if not run.config.lists.active_days:
        return compute_user_cost(dataset.size, count_table_users(run, dataset))
    users = dataset.events.load(run).users
    return len(select_active_user_ids(users, to_epoch_days(run.cutoff), run.config))


def count_shelf_keys(run: Run, dataset: Dataset) -> dict[str, int]:
    """Return an upper bound on the key count of each shelf that is keyed by item or group."""
    key_counts = {}
    for name, shelf in run.config.shelves.items():
        if shelf.by:
            load_log = partial(dataset.events.load, run)
            key_counts[name] = count_groups(shelf, dataset.policy.load(run), load_log)
        elif name not in get_user_keyed_lists(run.config):
            key_counts[name] = dataset.size.items
    return key_counts
