"""The per-process, in-memory cache of task results."""

import threading
from collections import defaultdict
from typing import Any
from weakref import WeakValueDictionary

from cachetools import LRUCache

_LRU_CAPACITY_BYTES = 300e6
_LARGE_ENTRY_BYTES = 100e6  # A result that grows with the log leaves the LRU cache above this.


class MemoryCache:
    """A thread-safe LRU cache of small results, plus the most recently used large result.

    Other large results are weakly referenced, and remain available while a task uses them.
    """

    def __init__(self) -> None:
        self._small_entries: LRUCache[str, tuple[Any, int]] = LRUCache(
            _LRU_CAPACITY_BYTES, getsizeof=lambda entry: entry[1]
        )
        self._large_values: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._pinned_large_value: Any = None
        self._lock = threading.Lock()
        self._key_locks: dict[str, threading.RLock] = defaultdict(threading.RLock)

    def get_key_lock(self, key: str) -> threading.RLock:
        """Return the lock to hold while `key` is read or computed, so that tasks share a copy."""
        with self._lock:
            return self._key_locks[key]

    def get(self, key: str) -> Any:
        """Return the cached value for `key`, or None on a cache miss."""
        with self._lock:
            large_value = self._large_values.get(key)
            if large_value is not None:
                self._pinned_large_value = large_value
                return large_value
            entry = self._small_entries.get(key)
            return entry[0] if entry else None

    def put(self, key: str, value: Any, size_bytes: int, is_large: bool) -> None:
        """Cache `value` under `key`. `is_large` marks a type whose size grows with the log."""
        with self._lock:
            if is_large and size_bytes > _LARGE_ENTRY_BYTES:
                self._large_values[key] = value
                self._pinned_large_value = value
            elif size_bytes <= _LRU_CAPACITY_BYTES:
                self._small_entries[key] = (value, size_bytes)

    def evict_large_entry(self) -> None:
        """Unpin the large result, to free memory before the next large result is loaded."""
        self._pinned_large_value = None

    def clear(self) -> None:
        """Release all results."""
        with self._lock:
            self._pinned_large_value = None
            self._small_entries.clear()
