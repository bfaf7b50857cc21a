"""The rollback flow, for use from the Prefect UI."""

from prefect.client.schemas.objects import State

from nightrec.flows.connection import nightrec_flow
from nightrec.flows.lifecycle import (
    FormText,
    create_completed_state,
    create_run_namer,
    run_flow_body,
)
from nightrec.tasks.export.tasks import propagate_live_release
from nightrec.tasks.release.refilter_tasks import refilter_and_roll_back
from nightrec.tasks.runtime import Run
from nightrec.tasks.store import pointer


@nightrec_flow("rollback", create_run_namer("rollback"))
def rollback(
    config: FormText,
    release: FormText = "",
    unpin: bool = False,
    note: FormText = "",
    force: bool = False,
) -> State:
    """Make an earlier release live and pin it, so that no run publishes until you unpin.

    The newest tables are applied to the release before it goes live.

    Args:
        config: The path of the config file.
        release: A release's id. Blank is the one that was live before the current one.
        unpin: Remove the pin instead, so that the next run publishes. Leave release blank.
        note: The reason, for the pointer's log.
        force: Allow a release that the gate refused, or that cannot be refiltered.
    """

    def run_rollback(run: Run) -> State:
        pointer.validate_rollback_request(release, unpin)
        if unpin:
            new_pointer = pointer.unpin_release(run.store, note)
            message = pointer.describe_pointer(new_pointer, run.hints)
        else:
            new_pointer, message = refilter_and_roll_back(run, release or None, note, force)
        propagate_live_release(run, message, new_pointer)
        return create_completed_state("Unpinned" if unpin else "RolledBack", message, new_pointer)

    return run_flow_body("rollback", config, run_rollback, trains=False, ingests=False)
