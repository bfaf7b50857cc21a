"""The nightly flow: from raw files to a published release."""

from prefect.client.schemas.objects import State

from nightrec.flows.connection import nightrec_flow
from nightrec.flows.lifecycle import (
    FormText,
    create_completed_state,
    create_run_namer,
    ingest_for_date,
    run_flow_body,
    to_nightrec_error,
)
from nightrec.schemas import Accounting, ConfigError, Manifest, NightrecError, Outcome, Promotion
from nightrec.schemas.errors import RefusedError, TimedOutError
from nightrec.tasks.data_checks.tasks import check_data
from nightrec.tasks.dataset.loading import load_dataset
from nightrec.tasks.dataset.run_inputs import RunInputs, resolve_run_inputs
from nightrec.tasks.erasure.tasks import expire_events
from nightrec.tasks.evaluate.track_record import compute_track_record
from nightrec.tasks.export.tasks import propagate_live_release
from nightrec.tasks.release.candidate import (
    submit_list_generation,
    submit_post_training_steps,
    submit_unbiased_evaluation,
    wait_for_candidate,
)
from nightrec.tasks.release.gate import evaluate_gate
from nightrec.tasks.release.idempotency import find_release
from nightrec.tasks.release.incumbent import submit_incumbent, wait_for_incumbent
from nightrec.tasks.release.live import compare_lists, read_live_release
from nightrec.tasks.release.publish import add_missed_dates, delete_expired_files, publish_release
from nightrec.tasks.release.refilter_tasks import refilter_after_night
from nightrec.tasks.release.write import build_manifest, write_release
from nightrec.tasks.report.artifacts import attach_summary
from nightrec.tasks.runtime import Run, wait_for_tasks
from nightrec.tasks.store import pointer
from nightrec.tasks.train.fits import preload_modules, submit_training
lazy from nightrec.flows.tune import try_tune_settings

_STATE_NAMES = {"published": "Published", "nothing_new": "NothingNew", "held": "Held"}


@nightrec_flow("nightly", create_run_namer("nightly", "as_of"))
def nightly(
    config: FormText,
    as_of: FormText = "",
    models: FormText = "",
    promote: Promotion = "gate",
    trials: int = 0,
) -> State:
    """Ingest, train, evaluate and publish, using only events before the date.

    Args:
        config: The path of the config file.
        as_of: A date such as 2026-01-31, or "latest". Blank is the day this run is scheduled for.
        models: Comma-separated names, as in models.use. Blank uses the config's.
        promote: "gate" goes live if the gate passes, "never" only builds, "force" overrides it.
        trials: Tuning trials to run first. With 0, the latest tuning result is used.
    """

    def run_nightly(run: Run) -> State:
        try:
            run, accounting = ingest_for_date(run, as_of)
            outcome = build_and_publish_release(run, accounting, promote, trials)
        except Exception as exception:
            if promote == "never" or isinstance(exception, ConfigError | TimedOutError):
                raise
            raise _refilter_after_failure(run, to_nightrec_error(exception)) from None
        outcome = add_missed_dates(run, outcome)
        if promote != "never":
            if outcome.status != "published":
                outcome = outcome.with_refilter(refilter_after_night(run, outcome))
            propagate_live_release(run, outcome.message, outcome)
            if run.config.retention.events_days and outcome.status != "refused":
                outcome = expire_events(run, outcome)
        return get_final_state(outcome)

    return run_flow_body("nightly", config, run_nightly, models=models)


def build_and_publish_release(
    run: Run, accounting: Accounting, promote: Promotion, trials: int = 0
) -> Outcome:
    """Run the data checks, then build or reuse, and publish, the release for `run`."""
    dataset = load_dataset(run, accounting)
    data_checks = check_data(run, dataset, accept=promote == "force")
    notes = try_tune_settings(run, dataset, trials) if trials > 0 else []
    inputs = resolve_run_inputs(run, dataset, data_checks, notes)
    outcome = None
    while not outcome:  # If another release is promoted first, evaluate the gate again.
        manifest = find_release(run, inputs, promote) or build_release(run, inputs)
        outcome = publish_release(run, manifest, promote)
    attach_summary(run, outcome)
    delete_expired_files(run, [*dataset.references, *wait_for_tasks()])
    return outcome


def build_release(run: Run, inputs: RunInputs) -> Manifest:
    """Build the release for `inputs`: train, evaluate, generate lists, apply the gate and write."""
    dataset = inputs.dataset
    live = read_live_release(run, inputs.plan)
    track_record = compute_track_record(run, dataset)
    preload_modules(run, [inputs.plan, live.incumbent])

    # These tasks run concurrently, each as soon as its inputs and the run's budgets allow.
    plan = inputs.plan.with_required_members([live.member_name])
    splits = submit_training(run, dataset, plan, dataset.windows, live.parents)
    models = submit_post_training_steps(run, dataset, splits)
    unbiased_metrics = submit_unbiased_evaluation(run, dataset, models)
    shards = submit_list_generation(run, dataset, models)
    incumbent_futures = submit_incumbent(run, dataset, live)

    # The remaining tasks reserve no memory, so none of them may overlap a fit.
    wait_for_tasks()
    candidate = wait_for_candidate(dataset, models, shards, unbiased_metrics)
    incumbent = wait_for_incumbent(incumbent_futures)
    changes = compare_lists(run, candidate, live)
    verdict = evaluate_gate(run, candidate, live, incumbent, changes, inputs.data_checks)
    manifest = build_manifest(run, inputs, candidate, live, verdict, track_record)
    return write_release(run, manifest, candidate, changes)


def get_final_state(outcome: Outcome) -> State:
    """Return the flow run's final state for `outcome`.

    Raises:
        RefusedError: If the gate refused the release.
    """
    if outcome.status == "refused":
        raise RefusedError(outcome.message, outcome)
    return create_completed_state(_STATE_NAMES[outcome.status], outcome.message, outcome)


def _refilter_after_failure(run: Run, error: NightrecError) -> NightrecError:
    """Refilter and export any live release, and return the run's `error` with the result added."""
    sentences = [error.addendum]
    try:
        if pointer.read_pointer(run.store) and (refilter := refilter_after_night(run, None)):
            sentences.append(refilter.message)
            if refilter.status == "refiltered":
                propagate_live_release(run, "", refilter)
    except Exception as exception:  # It must not replace the cause of the run's failure.
        message = to_nightrec_error(exception).format_message(run.hints)
        if message != error.format_message(run.hints):
            sentences.append(f"What is served may not obey the newest tables. {message}")
    error.addendum = " ".join(filter(None, sentences))
    return error
