"""Check results, and the alarm state that the data checks persist between runs."""

from datetime import date, datetime
from enum import StrEnum
from typing import Any, Self

from pydantic import BaseModel, field_validator, model_validator

from nightrec.schemas import layout
from nightrec.schemas.documents import VersionedDocument, rename_fields

Metrics = dict[str, float]


class CheckKind(StrEnum):
    """The property that a check tests. The values are stored in manifests and in alarms.json."""

    # Data checks.
    FEED = "the feed"  # Replaces the checks of events when they are skipped.
    FRESHNESS = "freshness"
    VOLUME = "volume"
    ACTIVE_USERS = "active users"
    KNOWN_USERS = "known users"
    KNOWN_ITEMS = "known items"
    POPULAR_ITEMS = "popular items"
    REPEATS = "repeats"
    SESSIONS = "sessions"
    ITEM_PAIRS = "item pairs"
    USER_IDS = "user ids"
    ITEM_IDS = "item ids"
    BAD_ROWS = "bad rows"
    DELIVERY = "delivery"
    TABLE = "table"
    ACCEPTED_CHANGE = "accepted change"
    # Gate checks.
    BASELINE = "against its baseline"
    LIVE_SETTINGS = "against the live settings"
    LIVE_MODEL = "the live model"
    VALIDITY = "validity"
    COVERAGE = "coverage"
    CHURN = "churn"
    # A check that only manifests of format 1 contain.
    OBSOLETE = "obsolete"


class Check(BaseModel):
    """The result of one data check or gate check.

    Attributes:
        name: The display name. Code reads `kind` and `subject` instead.
        subject: The shelf, table or event type that was checked. None means the main lists, or
            the whole log.
        skipped: Whether the check did not apply, in which case `passed` is true.
    """

    name: str
    kind: CheckKind
    subject: str | None = None
    passed: bool
    detail: str
    numbers: Metrics = {}
    skipped: bool = False

    @model_validator(mode="before")
    @classmethod
    def _migrate_name(cls, fields: Any) -> Any:
        """Derive `kind` and `subject` from `name` in the `fields` of a legacy manifest."""
        if not isinstance(fields, dict) or "kind" in fields:
            return fields
        kind, subject = _parse_legacy_name(str(fields.get("name")))
        return fields | {"kind": kind, "subject": subject}

    @classmethod
    def create(cls, kind: CheckKind, subject: str | None = None, **fields: Any) -> Self:
        """Create a check, by default with a `name` made from `subject` and `kind`."""
        fields.setdefault("name", kind.value if subject is None else f"{subject}: {kind}")
        return cls(kind=kind, subject=subject, **fields)

    @classmethod
    def create_skipped(
        cls, kind: CheckKind, reason: str, subject: str | None = None, **fields: Any
    ) -> Self:
        """Create a skipped check of `kind`, with `reason` as its detail."""
        return cls.create(kind, subject, passed=True, skipped=True, detail=reason, **fields)

    @property
    def result(self) -> str:
        """The check's status: `"passed"`, `"failed"` or `"skipped"`."""
        if self.skipped:
            return "skipped"
        return "passed" if self.passed else "failed"


def _parse_legacy_name(name: str) -> tuple[CheckKind, str | None]:
    """Parse the kind and subject from a check `name` written by version 0.2.0 or earlier."""
    shelf, _, suffix = name.rpartition(": ")
    if suffix in CheckKind:
        return CheckKind(suffix), shelf or None
    if name.startswith("against "):
        return CheckKind.BASELINE, None
    if name.endswith(" table"):
        return CheckKind.TABLE, name.removesuffix(" table")
    return CheckKind.OBSOLETE, None


class Acceptance(BaseModel):
    """An operator's override of a failed data check, for the days in [`since`, `until`)."""

    since: date
    until: date
    checks: list[CheckKind]  # One kind. Version 0.2.0 stored all that failed in a run.
    subject: str | None = None

    @field_validator("checks", mode="before")
    @classmethod
    def _migrate_names(cls, names: Any) -> Any:
        return [_parse_legacy_name(str(name))[0] for name in names]


class AlarmState(VersionedDocument):
    """The state that the data checks persist between runs.

    Attributes:
        open_since: The first day of the oldest unresolved alarm.
        accepted: The operators' overrides.
        last_valid_snapshots: The key of each table's newest snapshot that passed or was accepted.
        last_valid_delivery_time: The arrival time of the newest ingest that passed or was accepted.
    """

    format_version: int = layout.ALARMS_VERSION
    open_since: date | None = None
    accepted: list[Acceptance] = []
    last_valid_snapshots: dict[str, str] = {}
    last_valid_delivery_time: datetime | None = None

    @classmethod
    def upgrade_fields(cls, document: dict[str, Any], version: int) -> dict[str, Any]:
        """Return `document` with the field names of format 1 replaced by the current names."""
        new_names = {
            "sound_tables": "last_valid_snapshots",
            "sound_through": "last_valid_delivery_time",
        }
        return rename_fields(document, new_names) | {"format_version": layout.ALARMS_VERSION}
