"""The documents that record the history of flow runs, and the state of the exports."""

from datetime import datetime

from pydantic import BaseModel

from nightrec.schemas import layout
from nightrec.schemas.documents import VersionedDocument
from nightrec.schemas.manifest import ReleaseId


class ExportState(VersionedDocument):
    """The progress of propagating pointer changes to Prefect events and to the exports.

    Attributes:
        announced: The id of the last change that was emitted as a Prefect event.
        exported: The id of the release in each export's database. None after a failed export.
    """

    format_version: int = layout.EXPORT_STATE_VERSION
    announced: str = ""
    exported: dict[str, ReleaseId | None] = {}


class RunRecord(BaseModel):
    """The final state of one flow run.

    Attributes:
        state: The name of the run's Prefect state.
        is_good: Whether the run succeeded.
    """

    flow: str
    as_of: str = ""
    ended: datetime
    state: str
    is_good: bool
    message: str
    release: ReleaseId | None = None


class RunHistory(VersionedDocument):
    """The most recent flow runs, oldest first."""

    format_version: int = layout.RUN_HISTORY_VERSION
    runs: list[RunRecord] = []
