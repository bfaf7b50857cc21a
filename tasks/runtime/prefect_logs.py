"""A log filter that drops Prefect's routine per-task messages and duplicate error reports.

The filter depends on the wording of two of Prefect's messages. No setting disables those messages,
and a log level cannot separate them from retry messages or plugin output. If the wording changes,
the messages are logged again, and tests/flows/test_run_page.py fails.
"""

import logging

from nightrec.schemas import NightrecError

_TASK_LOGGER = "prefect.task_runs"
_FILTERED_LOGGERS = (_TASK_LOGGER, "prefect.flow_runs", "prefect.engine")
_ROUTINE_PREFIXES = ("Finished in state", "Task run failed with")
_RETRY_MARKER = " - Retry "


def install_log_filter() -> None:
    """Add the filter to Prefect's loggers. A second call has no effect."""
    for name in _FILTERED_LOGGERS:
        logging.getLogger(name).addFilter(_should_log)


def _should_log(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], NightrecError):
        return False  # The flow's final state reports it, once and without a traceback.
    message = str(record.msg)
    if record.name == _TASK_LOGGER and message.startswith(_ROUTINE_PREFIXES):
        return _RETRY_MARKER in message
    return True
