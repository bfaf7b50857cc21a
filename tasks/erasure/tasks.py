"""The expiry and erasure steps of the nightly flow."""

from nightrec.schemas import Manifest, Outcome
from nightrec.tasks.erasure.forget import resume_erasure
from nightrec.tasks.event_store import expiry
from nightrec.tasks.runtime import Run, pipeline_task, progress
from nightrec.tasks.store import releases


@pipeline_task("Expire old events")
def expire_events(run: Run, outcome: Outcome) -> Outcome:
    """Delete events older than `retention.events_days`, unless the plan needs confirmation."""
    plan = expiry.plan_expiry(run.config, run.store, run.as_of)
    if plan.needs_confirmation:
        expiry.defer_expiry(run.store, plan)
        message = (
            f"{outcome.message} Nothing was expired: retention.events_days = "
            f"{run.config.retention.events_days} would delete {plan.format_summary()}, which "
            f"is far more than usual. {run.hints.render(expiry.CONFIRMATION_HINT)}"
        )
        return outcome.model_copy(update={"message": message})
    expiry.apply_expiry(run.store, plan)
    if plan.event_count:
        progress.report_finding(f"Expired {plan.format_summary()}.")
    return outcome


def get_revised_manifest(run: Run, manifest: Manifest) -> Manifest:
    """Resume any pending erasure, and return the manifest of `manifest`'s newest revision."""
    resume_erasure(run.config, run.store)
    newest = releases.get_newest_revision(run.store, manifest.id)
    return manifest if newest == manifest.id else releases.read_manifest(run.store, newest)
