"""The part of a manifest that describes a refilter."""

from typing import Literal, Self

from pydantic import BaseModel


class TableChanges(BaseModel):
    """The differences between two versions of a published table.

    Attributes:
        added_rows: The rows whose id is new on their list.
        removed_rows: The rows whose id is no longer on their list.
        changed_lists: The lists with any difference other than a score, such as a rank or a reason.
    """

    added_rows: int = 0
    removed_rows: int = 0
    changed_lists: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: count + getattr(other, name) for name, count in self})


class RefilterRecord(BaseModel):
    """The origin of a refiltered release.

    The manifest's `created` is the time of the refilter, and its `inputs` have the snapshots and
    the rules that were applied. Its metrics are those of the trained release.

    Attributes:
        source: The id of the release that was revised.
        rules: Whether the rules came from the config, or were those of `source`.
        changes: The differences from `source`, by the path of each table that has any.
    """

    source: str
    rules: Literal["config", "release"]
    changes: dict[str, TableChanges]

    def format_summary(self) -> str:
        """Describe the changes of each table in one sentence."""
        descriptions = [
            f"{changes.changed_lists:,} in {path} ({changes.removed_rows:,} rows removed, "
            f"{changes.added_rows:,} added)"
            for path, changes in self.changes.items()
        ]
        if not descriptions:
            return "No published row changed, but queries from Python obey the new rules."
        return f"Lists changed: {'; '.join(descriptions)}."
