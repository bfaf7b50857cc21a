"""The interface of a store: a flat mapping from keys to files.

Every write is atomic, and `compare_and_swap` is the only primitive by which processes coordinate.
"""

import contextlib
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nightrec.schemas import ConfigError, StoreError
from nightrec.schemas.sources import S3_SCHEME
from nightrec.tasks.store.temp_directories import TempDirectory
lazy from nightrec.tasks.store.local import LocalStore
lazy from nightrec.tasks.store.s3 import S3Store  # Importing boto3 takes a third of a second.

# After a conflicting write, `Store.update` retries with linear backoff and full jitter.
_MAX_UPDATE_ATTEMPTS = 200
_BACKOFF_STEP_SECONDS = 0.005
_MAX_BACKOFF_SECONDS = 0.5


class AccessDeniedError(StoreError):
    """The server rejected the credentials, or their policy denies the request.

    It is reported as a config error, but is not a `ConfigError`, which callers handle as a
    release that does not exist.
    """

    exit_code = ConfigError.exit_code
    state_name = ConfigError.state_name


class StoreEntry(NamedTuple):
    """The metadata of one stored file.

    Attributes:
        size: The size in bytes.
        modified: The modification time, in seconds since the epoch.
        etag: A value that changes whenever the content does.
    """

    key: str
    size: int
    modified: float
    etag: str


class VersionedData(NamedTuple):
    """A file's content, and the opaque version that `Store.compare_and_swap` expects."""

    data: bytes
    version: str


class Store(ABC):
    """An object store with atomic and conditional writes.

    Keys are relative paths with `/` separators, built by `schemas.layout`. Any method that accesses
    the storage can raise `StoreError`.
    """

    @abstractmethod
    def get_location(self, key: str = "") -> str:
        """Return the path or URL of `key`, or by default of the store."""

    @abstractmethod
    def fetch(self, key: str) -> VersionedData | None:
        """Return the content and version of `key`, or None if it does not exist."""

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Create or replace `key` unconditionally."""

    @abstractmethod
    def compare_and_swap(self, key: str, data: bytes, version: str | None) -> bool:
        """Write `data` to `key` only if the stored version equals `version`.

        A `version` of None requires that `key` does not exist.

        Returns:
            Whether `data` was written.
        """

    @abstractmethod
    def upload(self, key: str, path: Path) -> None:
        """Create or replace `key` with the content of the local file `path`."""

    @abstractmethod
    def download(self, key: str, path: Path) -> bool:
        """Copy `key` to the local file `path`, and return False if `key` does not exist."""

    @abstractmethod
    def compute_checksum(self, key: str) -> str | None:
        """Stream `key` and return its hexadecimal SHA-256, or None if it does not exist."""

    @abstractmethod
    def list_entries(self, prefix: str) -> list[StoreEntry]:
        """Return the entries whose key starts with `prefix`, sorted by key."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Delete `keys` in the given order, ignoring those that do not exist."""

    @abstractmethod
    def delete_incomplete_writes(self, before: float) -> None:
        """Delete the partial data of writes that started before the Unix time `before`."""

    def read(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""
        result = self.fetch(key)
        return result.data if result else None

    @contextlib.contextmanager
    def open_local_copy(self, key: str) -> Iterator[Path]:
        """Yield a local path to read `key` from. The path does not exist if `key` does not."""
        with TempDirectory() as temp_directory:
            path = Path(temp_directory) / "file"
            self.download(key, path)
            yield path

    def list_keys(self, prefix: str) -> list[str]:
        """Return the sorted keys that start with `prefix`."""
        return [entry.key for entry in self.list_entries(prefix)]

    def update(self, key: str, transform: Callable[[bytes | None], bytes | None]) -> bool:
        """Read, transform and write `key` atomically, by optimistic concurrency control.

        Args:
            key: The key to update.
            transform: Maps the current content, or None if there is none, to the new content, or
                to None to write nothing. Called again after each conflicting write.

        Returns:
            Whether new content was written.

        Raises:
            StoreError: If every attempt conflicts with another writer.
        """
        for attempt in range(_MAX_UPDATE_ATTEMPTS):
            current = self.fetch(key)
            new_data = transform(current.data if current else None)
            if new_data is None:
                return False
            if self.compare_and_swap(key, new_data, current.version if current else None):
                return True
            max_delay = min(_MAX_BACKOFF_SECONDS, _BACKOFF_STEP_SECONDS * attempt)
            time.sleep(random.uniform(0, max_delay))
        raise StoreError(
            f"Cannot update {self.get_location(key)}: {_MAX_UPDATE_ATTEMPTS} attempts conflicted "
            "with other writers.",
            hint="Run fewer commands concurrently.",
        )


def open_store(location: str) -> Store:
    """Return the store at `location`, which is a local directory or `s3://bucket/prefix`."""
    if location.startswith(S3_SCHEME):
        return S3Store(location)
    return LocalStore(Path(location))
