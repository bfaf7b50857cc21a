"""A check that a Redis server has enough `maxmemory` for the served and the new release."""

import time
from collections.abc import Iterable
from typing import Any

import polars as pl
lazy from redis import ResponseError

from nightrec.schemas.errors import ConfigError

_FIELD_OVERHEAD_BYTES = 64
_ALLOCATOR_FACTOR = 1.25  # The largest step between jemalloc's size classes.
_BATCH_COPY_COUNT = 2  # A batch is also in the query buffer and in the transaction's queue.
_LAZY_FREE_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.05
_MEGABYTE = 1e6


def require_memory(client: Any, batches: Iterable[pl.DataFrame]) -> None:
    """Raise `ConfigError` if writing `batches` would exceed the server's `maxmemory`.

    A server that already evicts keys is treated as a cache, which is always at capacity. It only
    requires `maxmemory` to be at least the size of two releases.

    Args:
        client: A connection to the server.
        batches: The fields and values to be written. Read only if `maxmemory` is set.

    Raises:
        ConfigError: If the estimated memory requirement exceeds `maxmemory`.
    """
    info = _read_info(client)
    if not info.get("maxmemory"):
        return
    sizes = [_estimate_bytes(batch) for batch in batches]
    release_bytes = sum(sizes)
    buffer_bytes = _BATCH_COPY_COUNT * max(sizes, default=0)
    occupied_bytes = info["used_memory"]
    policy = info["maxmemory_policy"]
    if policy != "noeviction" and info.get("evicted_keys"):
        occupied_bytes = min(occupied_bytes, info.get("used_memory_overhead", 0) + release_bytes)
    required_bytes = occupied_bytes + release_bytes + buffer_bytes
    if required_bytes > info["maxmemory"]:
        raise ConfigError(
            "Redis has no memory for two releases: maxmemory is "
            f"{info['maxmemory'] / _MEGABYTE:.1f} MB under {policy}, and one release takes about "
            f"{release_bytes / _MEGABYTE:.1f} MB. Raise maxmemory to at least "
            f"{required_bytes / _MEGABYTE:.1f} MB, or shorten the lists."
        )


def _read_info(client: Any) -> dict[str, Any]:
    """Return the output of INFO after pending lazy frees complete, or {} if INFO is denied.

    INFO is used because it is available on servers that disable CONFIG.
    """
    deadline = time.monotonic() + _LAZY_FREE_TIMEOUT_SECONDS
    try:
        while (info := client.info()).get("lazyfree_pending_objects"):
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
    except ResponseError:  # Denied by an ACL. Eviction is still detected before the switch.
        return {}
    return info


def _estimate_bytes(batch: pl.DataFrame) -> float:
    text_bytes = sum(int(column.str.len_bytes().sum()) for column in batch)
    return _ALLOCATOR_FACTOR * text_bytes + _FIELD_OVERHEAD_BYTES * batch.height
