"""The stored events, and the ledger that records their sources and their expected state."""

from nightrec.tasks.event_store.events import EventStore
