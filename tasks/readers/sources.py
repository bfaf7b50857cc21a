"""Listing of the files that a config's `path` matches, on disk or in S3."""

import contextlib
import fnmatch
import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path, PurePosixPath
from typing import Self, override
from urllib.parse import unquote

from fsspec.utils import glob_translate

from nightrec.schemas import DataError, StoreError
from nightrec.schemas.sources import S3_SCHEME
from nightrec.tasks.event_store.ledger import Watermark
from nightrec.tasks.store import Store
from nightrec.tasks.store.base import AccessDeniedError, StoreEntry
from nightrec.tasks.store.local import get_file_entry
from nightrec.tasks.store.temp_directories import TempDirectory
lazy from nightrec.tasks.store.s3 import S3Store

_WILDCARD = re.compile(r"[*?\[]")
# Markers, unfinished downloads and notes that exporters leave beside the data.
NON_DATA_PATH = re.compile(
    r"(^|/)(\.(?!\./)|(_[^/=]*|lost\+found)/|[_~][^/]*$)|\.(tmp|part|crc|md|toml|md5|sha256)$"
    r"|(^|/)(readme[^./]*|licen[cs]es?(-[^./]*(\.\d)?)?)(\.(txt|rst|html?|pdf|rtf|docx?))?$",
    re.I,
)


@dataclass(frozen=True)
class Source:
    """A file to read, on disk or in S3.

    Attributes:
        name: The file's path or URL.
        etag: A version that changes with the content. If `etag` is "", the source is always read.
        bucket: The S3 bucket, or None for a local file.
        key: The object's key in `bucket`.
    """

    name: str
    etag: str
    bucket: Store | None = None
    key: str = ""

    def get_partition_values(self) -> dict[str, str]:
        """Return the column values in the Hive-style `name=value` directories of the path."""
        values = {}
        for directory_name in PurePosixPath(self.name).parts[:-1]:
            name, equals_sign, value = directory_name.partition("=")
            if equals_sign:
                values[name] = unquote(value).replace("__HIVE_DEFAULT_PARTITION__", "")
        return values

    def restrict(
        self,
        names: Sequence[str] | None,
        watermark: Watermark | None = None,
        limit: int | None = None,
    ) -> Self:
        """Return a source limited to `names`, `watermark` and `limit`. A no-op for files.

        Args:
            names: The required columns, or None for all.
            watermark: Where the previous read ended, or None to start at the first row.
            limit: The required number of rows, or None for all.
        """
        return self

    @contextlib.contextmanager
    def open_local_copy(self) -> Iterator[Path]:
        """Yield a local path to the content, downloading an S3 object to a temporary file.

        Raises:
            StoreError: If the download fails, or the object no longer exists.
        """
        if self.bucket is None:
            yield Path(self.name)
            return
        with TempDirectory() as directory:
            local_path = Path(directory) / "source"
            if not self.bucket.download(self.key, local_path):
                raise StoreError(
                    f"{self.name} was deleted while it was being read.", hint="Run again."
                )
            yield local_path


class PathListing(ABC):
    """A listing of the files that match a path, with queries on related directories.

    Attributes:
        sources: The matching data files, sorted by name.
        base: The deepest existing directory that the path names literally, with a final slash.
        glob: The rest of the path, relative to `base`.
    """

    sources: list[Source]
    base: str
    glob: str

    @abstractmethod
    def covers_directory(self, directory: str) -> bool:
        """Return whether `directory` can be inspected without a request to a server."""

    @abstractmethod
    def has_directory(self, directory: str, probe_names: Sequence[str]) -> bool:
        """Return whether `directory` exists.

        Args:
            directory: A path or URL without a final slash.
            probe_names: File names, at least one of which is in `directory` if `directory` exists.
        """

    @abstractmethod
    def list_directory(self, directory: str) -> list[Source]:
        """Return the files directly in `directory`, which need not exist."""


def list_path(path: str, ignore: Iterable[str] = ()) -> PathListing:
    """List the files at `path` (a file, directory, glob or S3 prefix), except under `ignore`.

    Raises:
        DataError: If a local directory that could contain a match cannot be read.
        StoreError: If S3 fails or denies the listing.
    """
    directories = (f"{other.rstrip('/')}/" for other in ignore)
    ignored = tuple(other for other in directories if not f"{path}/".startswith(other))
    listing = (
        _BucketListing(path) if path.startswith(S3_SCHEME) else _DiskListing(Path(path), ignored)
    )
    listing.sources = [
        source for source in listing.sources if not f"{source.name}/".startswith(ignored)
    ]
    return listing


def compile_glob(glob: str) -> Callable[[str], bool]:
    """Return a predicate for the relative names of data files at or under a match of `glob`."""
    pattern = re.compile(f"{glob_translate(glob)}|{glob_translate(glob + '/**')}")
    return lambda name: bool(pattern.match(name)) and not NON_DATA_PATH.search(name)


def _split_glob(path: str, is_directory: Callable[[str], bool]) -> tuple[str, str]:
    """Split `path` after its deepest existing directory, whose name may contain brackets."""
    directories = accumulate(f"{part}/" for part in path.rstrip("/").split("/") if path)
    base = max(filter(is_directory, directories), default="")
    # fsspec rejects a ** that is only part of a name.
    glob = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", path[len(base) :].rstrip("/"))
    return base, glob or "**"


class _DiskListing(PathListing):
    def __init__(self, path: Path, ignored: tuple[str, ...]) -> None:
        self._path = path
        self._ignored = ignored
        self.base, self.glob = _split_glob(str(path), os.path.isdir)
        self._matches = compile_glob(self.glob)
        with self._translate_errors():
            files = [path] if path.is_file() else self._walk_directory("", *self.glob.split("/"))
            self.sources = self._create_sources(files)

    @override
    def covers_directory(self, directory: str) -> bool:
        return True

    @override
    def has_directory(self, directory: str, probe_names: Sequence[str]) -> bool:
        return Path(directory).is_dir()

    @override
    def list_directory(self, directory: str) -> list[Source]:
        if not Path(directory).is_dir():
            return []
        with self._translate_errors():
            return self._create_sources(filter(Path.is_file, Path(directory).iterdir()))

    def _walk_directory(
        self, name: str, pattern: str = "**", *deeper_patterns: str
    ) -> Iterator[Path]:
        """Yield the matching files under `name`, opening only directories that can match.

        Unlike `glob`, this raises OSError for an unreadable directory.
        """
        path = Path(self.base, name)
        if not path.is_dir():
            if self._matches(name.removesuffix("/")) and path.is_file():
                yield path
            return
        if NON_DATA_PATH.search(name) or f"{path}/".startswith(self._ignored):
            return
        # Without search permission, every child would appear not to exist.
        os.stat(f"{path}/.")  # noqa: PTH116
        children = os.listdir(path) if _WILDCARD.search(pattern) else [pattern]  # noqa: PTH208
        child_patterns = () if pattern == "**" else deeper_patterns
        for child in fnmatch.filter(children, pattern):
            yield from self._walk_directory(f"{name}{child}/", *child_patterns)

    @staticmethod
    def _create_sources(files: Iterable[Path]) -> list[Source]:
        return [Source(str(file), get_file_entry("", file).etag) for file in sorted(files, key=str)]

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(
                f"Cannot read {error.filename}: {error.strerror}.",
                hint=f"Let this user list and enter every directory at {self._path}, or give a "
                "path that excludes this one.",
            ) from None


class _BucketListing(PathListing):
    """A recursive S3 listing, which also serves directory queries under its prefix."""

    def __init__(self, url: str) -> None:
        bucket_name, _, path = url.removeprefix(S3_SCHEME).partition("/")
        self._bucket = S3Store(S3_SCHEME + bucket_name)
        self._bucket_url = f"{S3_SCHEME}{bucket_name}/"
        self._prefix, entries = self._list_objects(path)
        self._entries_by_directory: dict[str, list[StoreEntry]] = defaultdict(list)
        for entry in entries:
            self._entries_by_directory[entry.key.rpartition("/")[0]].append(entry)

        def is_directory(prefix: str) -> bool:
            return any(entry.key.startswith(prefix) for entry in entries)

        base_key, self.glob = _split_glob(path, is_directory)
        self.base = self._bucket_url + base_key
        matches = compile_glob(self.glob)
        self.sources = self._create_sources(
            entry
            for entry in entries
            if entry.key == path
            or (entry.key.startswith(base_key) and matches(entry.key.removeprefix(base_key)))
        )

    @override
    def covers_directory(self, directory: str) -> bool:
        return f"{directory}/".startswith(self._bucket_url + self._prefix)

    @override
    def has_directory(self, directory: str, probe_names: Sequence[str]) -> bool:
        key = directory.removeprefix(self._bucket_url)
        if self.covers_directory(directory):
            return key in self._entries_by_directory
        # A policy may limit ListBucket to the listed prefix, and HEAD does not need it.
        return any(self._bucket.is_readable(f"{key}/{name}") for name in probe_names)

    @override
    def list_directory(self, directory: str) -> list[Source]:
        key = directory.removeprefix(self._bucket_url)
        if self.covers_directory(directory):
            return self._create_sources(self._entries_by_directory.get(key, []))
        entries = self._bucket.list_entries(f"{key}/")
        return self._create_sources(
            entry for entry in entries if entry.key.rpartition("/")[0] == key
        )

    def _list_objects(self, path: str) -> tuple[str, list[StoreEntry]]:
        """Return the prefix that was listed for `path`, and the objects under it.

        A literal path is listed as a directory first: a policy for `logs/*` denies the prefix
        `logs`, and that prefix would also return all of `logs-archive/`.
        """
        prefixes = [_WILDCARD.split(path)[0]]
        if path and not path.endswith("/") and not _WILDCARD.search(path):
            prefixes = [f"{path}/", path]
        errors = []
        for prefix in prefixes:
            try:
                if entries := self._bucket.list_entries(prefix):
                    return prefix, entries
            except AccessDeniedError as error:
                errors.append(error)
        if len(errors) == len(prefixes):
            raise errors[0]
        return prefixes[0], []

    def _create_sources(self, entries: Iterable[StoreEntry]) -> list[Source]:
        return [
            Source(self._bucket.get_location(entry.key), entry.etag, self._bucket, entry.key)
            for entry in entries
            if not entry.key.endswith("/")  # Consoles create an object for each directory.
        ]
