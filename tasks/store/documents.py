"""Access to the JSON documents that have one fixed key in a store."""

from collections.abc import Callable
from dataclasses import dataclass

from nightrec.schemas import layout
from nightrec.schemas.checks import AlarmState
from nightrec.schemas.documents import VersionedDocument
from nightrec.schemas.removals import Removals
from nightrec.schemas.run_state import ExportState, RunHistory
from nightrec.tasks.store.base import Store


@dataclass(frozen=True)
class DocumentAccessor[Document: VersionedDocument]:
    """Loads and updates the document at `key`. A missing document loads with default values."""

    document_class: type[Document]
    key: str

    def load(self, store: Store) -> Document:
        """Read and parse the document at `self.key` in `store`.

        Raises:
            CorruptDataError: If the stored document is invalid.
        """
        return self._parse_document(store.read(self.key))

    def update(self, store: Store, edit: Callable[[Document], object]) -> Document:
        """Apply `edit` atomically, and return the edited document.

        Args:
            store: The store that contains the document.
            edit: Modifies the document in place. It is called again after a conflicting write.
        """
        document: Document | None = None

        def apply_edit(data: bytes | None) -> bytes | None:
            nonlocal document
            document = self._parse_document(data)
            edit(document)
            new_data = document.to_bytes()
            return None if new_data == data else new_data

        store.update(self.key, apply_edit)
        assert document is not None
        return document

    def _parse_document(self, data: bytes | None) -> Document:
        return self.document_class.from_bytes_or_default(self.key, data)


ALARMS = DocumentAccessor(AlarmState, layout.ALARMS)
EXPORT_STATE = DocumentAccessor(ExportState, layout.EXPORT_STATE)
REMOVALS = DocumentAccessor(Removals, layout.REMOVALS)
RUN_HISTORY = DocumentAccessor(RunHistory, layout.RUN_HISTORY)
