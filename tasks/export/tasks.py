"""The task that updates the exports after a flow may have changed the live pointer."""

import time

from nightrec.schemas.errors import DatabaseError
from nightrec.tasks.export import exports
from nightrec.tasks.export.announcements import emit_release_events
from nightrec.tasks.runtime import Run, pipeline_task, task_execution


def propagate_live_release(run: Run, message: str, result: object) -> None:
    """Emit the release events of `run.store`, and update the exports.

    Args:
        run: The current run.
        message: A summary of the flow's completed work, for the error if an export fails.
        result: The flow's result, which is attached to that error.
    """
    emit_release_events(run.store)
    if run.config.exports:
        export_release(run, message, result)


@pipeline_task("Export")
def export_release(run: Run, message: str, result: object) -> None:
    """Export the live release to `run.config.exports`, retrying on `DatabaseError`."""
    results = exports.export_live(run.config, run.store)
    for seconds in task_execution.RETRY_DELAYS_SECONDS:
        if any(isinstance(export.error, DatabaseError) for export in results):
            time.sleep(seconds)
            results = exports.export_live(run.config, run.store)
    exports.require_success(results, message, result)
