"""Ordered emission of one Prefect event per pointer change, including changes made offline."""

import contextlib
import uuid

import httpx
from prefect.client.orchestration import get_client
from prefect.events import Event
from prefect.exceptions import PrefectHTTPStatusError

from nightrec.schemas.pointer import Pointer, PointerChange
from nightrec.tasks.store import Store, pointer
from nightrec.tasks.store.documents import EXPORT_STATE

EVENT = "nightrec.release.changed"


def emit_release_events(store: Store) -> None:
    """Emit a Prefect event for each unsent pointer change in `store`.

    If the request to the server fails, the next call retries these events.
    """
    last_sent_id = EXPORT_STATE.load(store).announced
    live = pointer.read_pointer(store)
    if not live or live.change.id == last_sent_id:
        return
    if last_sent_id:
        changes = [change for change in pointer.list_changes(store) if change.id > last_sent_id]
    else:
        changes = [live.change]
    events = [
        _build_event(store, change).model_dump(mode="json")
        for change in changes
        if change.release != change.previous
    ]
    with contextlib.suppress(httpx.HTTPError, PrefectHTTPStatusError, AssertionError):
        with get_client(sync_client=True) as client:
            client.request("POST", "/events", json=events)
        EXPORT_STATE.update(store, lambda state: setattr(state, "announced", live.change.id))


def _build_event(store: Store, change: PointerChange) -> Event:
    action = "erasure" if change.note == pointer.ERASURE_NOTE else change.action
    state = Pointer.from_change(change).model_dump(
        mode="json", include={"release", "as_of", "pinned"}
    )
    store_id = uuid.uuid5(uuid.NAMESPACE_URL, store.get_location())
    return Event(
        id=uuid.uuid5(store_id, change.id),
        event=EVENT,
        resource={
            "prefect.resource.id": f"nightrec.store.{store_id}",
            "prefect.resource.name": store.get_location(),
            "nightrec.action": action,
        },
        payload=state | {"previous": change.previous, "action": action, "time": str(change.time)},
    )
