"""Alerts through the Prefect notification block that is configured in `schedule.notify`."""

import contextlib
import tomllib
from pathlib import Path
from typing import Any

from prefect.blocks.core import Block
from prefect.runtime import flow_run

from nightrec.schemas.config import ScheduleConfig

# Chat services parse <...> as a link or a mention, and an alert can quote a file's name.
_ANGLE_BRACKET_REPLACEMENTS = str.maketrans("<>", "\u2039\u203a")


class Alerts:
    """A sender of a project's alerts, which records failures in `error_message` and never raises.

    The block is loaded eagerly, because the server may be down when an alert is sent.

    Args:
        config_path: The path of the config file, which need not be valid.

    Attributes:
        error_message: Why the block could not be loaded or an alert could not be sent, or "".
    """

    def __init__(self, config_path: str) -> None:
        self.error_message = ""
        self._config_path = config_path
        self._block_name = _read_block_name(config_path)
        self._block: Any = None
        if not self._block_name:
            return
        try:
            # Without `_sync`, Prefect returns a coroutine under a notebook's event loop.
            self._block = Block.load(self._block_name, _sync=True)  # type: ignore[call-arg]
        except Exception:
            self.error_message = (
                f"No alert can be sent, as the block {self._block_name} cannot be loaded. Save it "
                "on this Prefect server, or correct schedule.notify."
            )

    def send(self, subject: str, body: str) -> None:
        """Send an alert with `subject` and `body`, if a notification block is configured."""
        if not self._block:
            return
        try:
            with self._block.raise_on_failure():
                self._block.notify(
                    body.translate(_ANGLE_BRACKET_REPLACEMENTS),
                    f"nightrec {flow_run.name or self._config_path}: {subject}",
                    _sync=True,
                )
        except Exception as error:  # Its message may contain a webhook's secret.
            status_code = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"HTTP {status_code}" if status_code else type(error).__name__
            self.error_message = (
                f"The alert to {self._block_name} failed ({cause}). Check that block's address."
            )


def _read_block_name(config_path: str) -> str:
    """Read `schedule.notify` from `config_path`, even if the rest of the config is invalid."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        document = tomllib.loads(Path(config_path).expanduser().read_text("utf-8-sig"))
        return ScheduleConfig(notify=document["schedule"]["notify"]).notify or ""
    return ""
