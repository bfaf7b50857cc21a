"""The task runtime: result cache, time, thread and memory limits, and progress reports.

The imports are lazy, since the command line uses `progress` without loading Prefect.
"""

lazy from nightrec.tasks.runtime.cache import (
    CachedResult,
    compute_cached,
    compute_digest,
    compute_digest_with_code,
    resolve_references,
)
lazy from nightrec.tasks.runtime.run import Run
lazy from nightrec.tasks.runtime.task_execution import (
    CachedFuture,
    get_tracker,
    pipeline_task,
    wait_for_result,
    wait_for_tasks,
)
