"""A store in a local directory.

A write goes to a temporary file inside the store, which is synced and then renamed over its key.
"""

import contextlib
import fcntl
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import override

from nightrec.recmodels.serving.release_files import compute_checksum
from nightrec.schemas import StoreError, layout
from nightrec.schemas.checksums import compute_sha256
from nightrec.tasks.store.base import Store, StoreEntry, VersionedData


def get_file_entry(key: str, path: Path) -> StoreEntry:
    """Return the metadata of the local file `path` as an entry with the given `key`."""
    status = path.stat()
    # The ctime reveals a rewrite that restores both the size and the mtime.
    etag = f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"
    return StoreEntry(key, status.st_size, status.st_mtime, etag)


class LocalStore(Store):
    """A store in the directory `root`, which the first write creates.

    A file's version is its SHA-256, and conditional writes are serialized by `flock`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root

    @override
    def get_location(self, key: str = "") -> str:
        return str(self.root / key)

    @override
    def fetch(self, key: str) -> VersionedData | None:
        data = self.read(key)
        return None if data is None else VersionedData(data, compute_sha256([data]))

    @override
    def read(self, key: str) -> bytes | None:
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        return None

    @override
    def write(self, key: str, data: bytes) -> None:
        with self._stage_file(data) as temp_path:
            self._commit_file(temp_path, key)

    @override
    def upload(self, key: str, path: Path) -> None:
        with self._stage_file(path) as temp_path:
            self._commit_file(temp_path, key)

    @override
    def compare_and_swap(self, key: str, data: bytes, version: str | None) -> bool:
        with self._stage_file(data) as temp_path, (self.root / layout.LOCK).open("a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)  # The kernel unlocks it if this process dies.
            current = self.fetch(key)
            current_version = current.version if current else None
            if current_version != version:
                return False
            self._commit_file(temp_path, key)
        return True

    @override
    def download(self, key: str, path: Path) -> bool:
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            shutil.copyfile(self.root / key, path)
            return True
        return False

    @override
    @contextlib.contextmanager
    def open_local_copy(self, key: str) -> Iterator[Path]:
        yield self.root / key

    @override
    def compute_checksum(self, key: str) -> str | None:
        with self._translate_errors(), contextlib.suppress(FileNotFoundError):
            return compute_checksum(self.root / key)
        return None

    @override
    def list_entries(self, prefix: str) -> list[StoreEntry]:
        entries = []
        # A prefix can end in the middle of a name, as `events/date=` does.
        for key in self._walk_keys(prefix.rpartition("/")[0]):
            if key.startswith(prefix):
                with contextlib.suppress(FileNotFoundError):  # It was deleted during the walk.
                    entries.append(get_file_entry(key, self.root / key))
        return sorted(entries)

    @override
    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._translate_errors():
                (self.root / key).unlink(missing_ok=True)
            self._remove_empty_parents(key)

    @override
    def delete_incomplete_writes(self, before: float) -> None:
        entries = self.list_entries(layout.INCOMPLETE_WRITES)
        self.delete(entry.key for entry in entries if entry.modified < before)

    def _walk_keys(self, directory: str) -> Iterator[str]:
        """Yield the key of every file below `directory`, which is relative to the root."""
        for parent, _, file_names in os.walk(self.root / directory):
            parent_prefix = "".join(
                f"{name}/" for name in Path(parent).relative_to(self.root).parts
            )
            for file_name in file_names:
                yield parent_prefix + file_name

    def _remove_empty_parents(self, key: str) -> None:
        """Remove the empty directories above `key`, except the root and its direct children."""
        with contextlib.suppress(OSError):  # Raised at the first directory that is not empty.
            for directory in Path(key).parents[:-2]:
                (self.root / directory).rmdir()

    @contextlib.contextmanager
    def _stage_file(self, content: bytes | Path) -> Iterator[Path]:
        """Yield a synced temporary file with `content`, deleted on exit unless renamed."""
        temp_path = self.root / layout.INCOMPLETE_WRITES / uuid.uuid4().hex
        with self._translate_errors():
            temp_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                if isinstance(content, os.PathLike):
                    shutil.copyfile(content, temp_path)
                else:
                    temp_path.write_bytes(content)
                _sync_to_disk(temp_path)
                yield temp_path
            finally:
                temp_path.unlink(missing_ok=True)

    def _commit_file(self, temp_path: Path, key: str) -> None:
        """Rename the staged file `temp_path` to `key`, atomically and durably."""
        target_path = self.root / key
        target_path.parent.mkdir(parents=True, exist_ok=True)
        temp_path.replace(target_path)
        _sync_to_disk(target_path.parent)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise `StoreError` for any `OSError` in the block."""
        try:
            yield
        except OSError as error:
            raise StoreError(
                f"Cannot use the store {self.root}: {error.strerror}.",
                hint="Check that it is a writable directory on a disk with free space.",
            ) from error


def _sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
