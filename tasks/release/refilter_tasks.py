"""The refilter as a task of the refilter, rollback and nightly flows."""

from datetime import date

from nightrec.schemas import Outcome, layout
from nightrec.schemas.manifest import RefilterOutcome
from nightrec.schemas.pointer import Pointer
from nightrec.tasks.release import live_refilter
from nightrec.tasks.runtime import Run, pipeline_task
from nightrec.tasks.store import pointer


@pipeline_task("Refilter")
def refilter_on_request(run: Run, note: str, force: bool) -> RefilterOutcome:
    """Read and check the tables, and apply them and the config's rules to the live release."""
    return live_refilter.refilter_on_request(run, note, force)


@pipeline_task("Refilter and roll back")
def refilter_and_roll_back(
    run: Run, release: str | None, note: str, force: bool
) -> tuple[Pointer, str]:
    """Apply the newest valid tables to `release`, then make the result live and pin it."""
    return live_refilter.refilter_and_roll_back(run, release, note, force)


def _get_failure_message(refilter: RefilterOutcome | None) -> str | None:
    return refilter.message if refilter and refilter.status == "failed" else None


@pipeline_task("Refilter the live release", get_failure_message=_get_failure_message)
def refilter_after_night(run: Run, outcome: Outcome | None) -> RefilterOutcome | None:
    """Apply the newest valid tables to the release that stays live after a nightly run.

    Args:
        run: The nightly run, which has no date if its ingest failed.
        outcome: The result of the run, which published nothing. None if the run failed, possibly
            before it read the tables.

    Returns:
        None if nothing is live, or the live release is for a later date than `run`.
    """
    live = pointer.read_pointer(run.store)
    if not live or date.min < run.as_of < live.as_of:
        return None
    # The config produced the live release's base, but a refilter may have applied other rules.
    restores_rules = (
        outcome is not None
        and outcome.status == "nothing_new"
        and not live.pinned
        and layout.parse_refilter_number(live.release) > 0
    )
    return live_refilter.try_refilter_live_release(
        run, run.config if restores_rules else None, reads_tables=outcome is None
    )
