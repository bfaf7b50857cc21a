"""The receipt of an erasure."""

from datetime import UTC, datetime

from pydantic import BaseModel, Field


class Receipt(BaseModel):
    """The counts of the data that an erasure removed. It contains no user id.

    Attributes:
        column: The column of `--file` that the ids were read from, if the file has a header.
        not_found: The number of ids that matched no row in the store.
        archived_events: Events in archives and corrections.
        reference_columns: The attribute and context columns that referenced an erased user.
        saved_work: Files of cached task results, all of which are deleted.
        unreadable_files: Corrupt files, deleted because they may contain an erased user's data.
        releases: The revision that replaces each release, or None if the release was deleted.
        exports: The exports that are free of the erased users.
        left: One message for each problem that prevents the erasure from completing.
    """

    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    dry_run: bool = False
    column: str | None = None
    users: int = 0
    not_found: int = 0
    events: int = 0
    archived_events: int = 0
    snapshot_rows: int = 0
    reference_columns: list[str] = []
    saved_work: int = 0
    unreadable_files: int = 0
    releases: dict[str, str | None] = {}
    exports: list[str] = []
    left: list[str] = []
