"""The errors that nightrec raises. Each has a message, an exit code and usually a hint."""

import os
import traceback
from pathlib import Path

from nightrec.schemas.hints import Command, Hint, HintRenderer, Option


class NightrecError(Exception):
    """The base class of the errors that nightrec raises for expected failures.

    Args:
        message: The cause, in full sentences.
        hint: Remediation advice, which `str(error)` renders for the command line.

    Attributes:
        exit_code: The exit code of a command that ends with this error.
        state_name: The name of the Prefect state of a flow run that fails with this error.
        addendum: Further sentences, added while the error propagates.
    """

    exit_code = 1
    state_name = "Crashed"
    addendum = ""

    def __init__(self, message: str = "", *, hint: Hint = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return self.format_message(HintRenderer())

    def format_message(self, renderer: HintRenderer) -> str:
        """Return the message, the hint as rendered by `renderer`, and the addendum."""
        return " ".join(filter(None, [self.message, renderer.render(self.hint), self.addendum]))


class CrashError(NightrecError):
    """A substitute for an unexpected exception, whose original message could contain personal data.

    Attributes:
        frames: The traceback, which shows source lines and no values.
        private_message: The original message. For display on an interactive terminal only.
    """

    frames = ""
    private_message = ""

    @classmethod
    def from_exception(cls, error: BaseException) -> CrashError:
        """Create the error that reports the type and location of `error`, but not its message."""
        frames = traceback.extract_tb(error.__traceback__)
        location = ""
        if frames:
            frame = frames[-1]
            location = f" in {frame.name} ({Path(frame.filename).name}:{frame.lineno})"
        crash = cls(f"Unexpected {describe_without_message(error)}{location}.")
        crash.frames = "".join(frames.format()).rstrip()
        crash.private_message = str(error)
        return crash


class ConfigError(NightrecError, ValueError):
    """An invalid argument or config."""

    exit_code = 2
    state_name = "BadConfig"


class DataError(NightrecError, ValueError):
    """Input data or stored data is invalid."""

    exit_code = 3
    state_name = "BadData"


class MissingColumnError(DataError):
    """A file lacks a column that the config references.

    Attributes:
        is_misspelt: Whether the file has a column with a similar name.
        is_unrelated: Whether the file has none of the config's columns.
    """

    is_misspelt = False
    is_unrelated = False


class CorruptDataError(DataError):
    """A stored file is missing, or its content is corrupt.

    Args:
        description: The file and its defect, as a sentence without the final period.

    Attributes:
        default_hint: The hint of every error of this class.
    """

    default_hint: Hint = t"Restore it from a backup, or run {Command('verify', Option('repair'))}."

    def __init__(self, description: str) -> None:
        super().__init__(f"{description}.", hint=self.default_hint)
        self.description = description

    def __reduce__(self) -> tuple[type, tuple[str], dict[str, object]]:
        return type(self), (self.description,), vars(self)


class UnfinishedError(NightrecError):
    """A flow failed, but has a result that the caller should still display.

    Attributes:
        result: The partial result, such as the table of a backfill in which some dates failed.
    """

    def __init__(
        self,
        message: str,
        result: object = None,
        exit_code: int = 1,
        state_name: str = "Failed",
        *,
        hint: Hint = "",
    ) -> None:
        super().__init__(message, hint=hint)
        self.result = result
        self.exit_code = exit_code
        self.state_name = state_name


class RefusedError(UnfinishedError):
    """The quality gate blocked the promotion of a release."""

    exit_code = 4
    state_name = "Refused"

    def __init__(self, message: str, result: object = None) -> None:
        super().__init__(message, result, self.exit_code, self.state_name)


class StoreError(NightrecError):
    """The store is unreachable, or a store request failed. A retry may succeed."""


class DatabaseError(StoreError):
    """A source or export database is unreachable, or a database request failed."""


class TimedOutError(NightrecError):
    """The run exceeded its timeout."""

    state_name = "TimedOut"


class TrainingError(NightrecError):
    """The training of a model diverged."""


class TooLittleDataError(DataError):
    """A model has insufficient training data and is dropped. The manifest records any message."""


def describe_without_message(error: BaseException) -> str:
    """Describe `error` by its type, omitting its message, which could contain a user id."""
    if isinstance(error, ImportError) and error.name:
        return f"{type(error).__name__} for the module {error.name}"
    if isinstance(error, OSError) and error.errno:
        return f"{type(error).__name__} ({os.strerror(error.errno)})"
    return type(error).__name__
