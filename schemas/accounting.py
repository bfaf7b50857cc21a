"""Row counts of an ingest, by outcome."""

from datetime import datetime

from pydantic import BaseModel, computed_field

_COMMON_OUTCOMES = ("kept", "duplicate", "anonymous", "filtered", "quarantined")
_REMOVAL_OUTCOMES = ("erased", "expired")


class Accounting(BaseModel):
    """Counts of the lines of new files, by outcome. Each line has exactly one outcome.

    Attributes:
        files: The number of files that were read.
        unchanged_files: The number of files that were ingested before, and so not read.
        kept: Rows that became stored events.
        duplicate: Rows that repeat an event.
        anonymous: Rows without a user id.
        filtered: Rows that the config excludes, as by `logs.where`.
        quarantined: Invalid rows.
        erased: Rows of erased users.
        expired: Rows that are older than the retention period.
        skipped: Lines that are not data rows, such as a header or a total.
    """

    files: int = 0
    unchanged_files: int = 0
    kept: int = 0
    duplicate: int = 0
    anonymous: int = 0
    filtered: int = 0
    quarantined: int = 0
    erased: int = 0
    expired: int = 0
    skipped: int = 0

    def add_earlier_passes(self, earlier: list[Accounting]) -> Accounting:
        """Return the sum of `self` and `earlier`, the counts of previous passes over the source.

        This pass counted the files of the earlier passes as unchanged. The sum counts those files
        as read.
        """
        passes = [self, *earlier]
        totals = {name: sum(getattr(counts, name) for counts in passes) for name in vars(self)}
        totals["unchanged_files"] = max(self.files + self.unchanged_files - totals["files"], 0)
        return Accounting(**totals)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def read(self) -> int:
        """The number of data rows, which excludes `skipped`."""
        return sum(getattr(self, outcome) for outcome in (*_COMMON_OUTCOMES, *_REMOVAL_OUTCOMES))

    def get_outcome_counts(self) -> dict[str, int]:
        """Return the counts to display, omitting `erased` and `expired` where they are zero."""
        removals = [outcome for outcome in _REMOVAL_OUTCOMES if getattr(self, outcome)]
        names = ["read", *_COMMON_OUTCOMES, *removals, "skipped"]
        return {name: getattr(self, name) for name in names}


class IngestSummary(BaseModel):
    """Per-file, per-reason and per-table row counts of one or more ingests.

    Attributes:
        since: The start of the interval of arrival times that is summarized.
        through: The end of that interval.
        files: The counts of at most 12 files. Files with invalid rows have priority.
        reasons: The number of quarantined rows for each reason.
        tables: The counts of the item and user tables when they were last read.
    """

    since: datetime | None = None
    through: datetime | None = None
    files: dict[str, Accounting] = {}
    reasons: dict[str, int] = {}
    tables: dict[str, Accounting] = {}
