"""The pointer to the live release, and the entries of its log."""

import contextlib
from collections.abc import Iterable
from datetime import date, datetime
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from nightrec.schemas import layout
from nightrec.schemas.documents import VersionedDocument
from nightrec.schemas.errors import CorruptDataError
from nightrec.schemas.manifest import ReleaseId

PointerAction = Literal["promote", "override", "rollback", "unpin", "refilter"]


class PointerChange(VersionedDocument):
    """One entry of the pointer's append-only log.

    Attributes:
        id: A zero-padded sequence number and a random suffix, so that ids sort oldest first.
        action: `"override"` is a promotion that was forced despite a failed check.
        release: The live release after the change.
        previous: The live release before the change, or None.
        pinned: Whether the pointer is pinned after the change. A refilter preserves the pin.
    """

    format_version: int = layout.POINTER_VERSION
    id: str = Field(pattern=r"^[\w.-]+$")
    time: datetime
    action: PointerAction
    release: ReleaseId
    previous: ReleaseId | None
    note: str = ""
    pinned: bool = False

    @model_validator(mode="before")
    @classmethod
    def _infer_pin(cls, fields: Any) -> Any:
        """Derive `pinned` from `action` if `fields` lacks it, as in a log of version 0.2.0."""
        if not isinstance(fields, dict):
            return fields
        return {"pinned": fields.get("action") == "rollback"} | fields


class Pointer(VersionedDocument):
    """The document that references the live release.

    Attributes:
        pinned: Whether a rollback prevents later runs from publishing.
        change: A copy of the log entry that produced this pointer.
    """

    format_version: int = layout.POINTER_VERSION
    release: ReleaseId
    as_of: date
    pinned: bool = False
    change: PointerChange

    @classmethod
    def from_change(cls, change: PointerChange) -> Self:
        """Create the pointer that results from `change`."""
        return cls(
            release=change.release,
            as_of=date.fromisoformat(layout.parse_release_date(change.release)),
            pinned=change.pinned,
            change=change,
        )

    @classmethod
    def load_or_recover(cls, data: bytes | None, log_entries: Iterable[bytes]) -> Self | None:
        """Parse the pointer from `data`, or from `log_entries` if `data` is None or corrupt.

        Args:
            data: The content of the pointer's file, or None if the file is missing.
            log_entries: The pointer log, newest first. Iterated only during recovery.

        Returns:
            None if neither the pointer nor any log entry is readable.
        """
        with contextlib.suppress(CorruptDataError):
            return cls.from_bytes(layout.POINTER, data or b"")
        has_skipped_entry = False
        for entry in log_entries:
            try:
                pointer = cls.from_change(PointerChange.from_bytes(layout.POINTER_LOG, entry))
            except CorruptDataError:
                has_skipped_entry = True
                continue
            if has_skipped_entry:  # The unreadable entry may have been a rollback.
                pointer.pinned = True
            return pointer
        return None
