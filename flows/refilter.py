"""The refilter flow, for use from the Prefect UI."""

from prefect.client.schemas.objects import State

from nightrec.flows.connection import nightrec_flow
from nightrec.flows.lifecycle import (
    FormText,
    create_completed_state,
    create_run_namer,
    run_flow_body,
)
from nightrec.tasks.export.tasks import propagate_live_release
from nightrec.tasks.release.refilter_tasks import refilter_on_request
from nightrec.tasks.runtime import Run

_STATE_NAMES = {"refiltered": "Refiltered", "unchanged": "Unchanged"}


@nightrec_flow("refilter", create_run_namer("refilter"))
def refilter(config: FormText, note: FormText = "", force: bool = False) -> State:
    """Apply today's tables and the config's rules to the live release, without training.

    Args:
        config: The path of the config file.
        note: The reason, for the pointer's log.
        force: Accept a table that fails its data check.
    """

    def run_refilter(run: Run) -> State:
        outcome = refilter_on_request(run, note, force)
        propagate_live_release(run, outcome.message, outcome)
        return create_completed_state(_STATE_NAMES[outcome.status], outcome.message, outcome)

    return run_flow_body("refilter", config, run_refilter, trains=False)
