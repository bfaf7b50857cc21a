"""Locating a release on disk, and verifying its files against the manifest's checksums.

This module imports no numerical library, so that the store and `nightrec status` can use it.
"""

import hashlib
from pathlib import Path

from nightrec.schemas import ConfigError, layout
from nightrec.schemas.errors import CorruptDataError
from nightrec.schemas.hints import Command
from nightrec.schemas.manifest import Manifest, SavedModelManifest
from nightrec.schemas.pointer import Pointer


class CorruptReleaseError(CorruptDataError):
    """A file of a release is missing, or differs from its checksum."""

    default_hint = "Fetch the release again, run again, or roll back to another."

    @classmethod
    def for_file(cls, name: str, release: str) -> CorruptReleaseError:
        """Create the error for the file `name`, given relative to the directory of `release`."""
        return cls(f"{name} of release {release} is missing or does not match its checksum")


def compute_checksum(file: Path) -> str:
    """Return the SHA-256 digest of `file`, in hexadecimal."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def compute_checksums(directory: Path) -> dict[str, str]:
    """Return the checksum of each file under `directory`, keyed by relative POSIX path."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    return {file.relative_to(directory).as_posix(): compute_checksum(file) for file in files}


def resolve_live_directory(directory: Path) -> Path:
    """Return the live release's directory if `directory` is a store, and otherwise `directory`."""
    pointer_path = directory / layout.POINTER
    pointer_bytes = pointer_path.read_bytes() if pointer_path.is_file() else None
    log_paths = sorted((directory / layout.POINTER_LOG).glob("*"), reverse=True)
    pointer = Pointer.load_or_recover(pointer_bytes, map(Path.read_bytes, log_paths))
    if pointer is None:
        return directory
    return directory / layout.get_release_key(pointer.release)


def verify_release(directory: Path) -> tuple[Path, Manifest]:
    """Verify the checksums of the release in `directory`, and return its path and manifest.

    Raises:
        ConfigError: If `directory` has no manifest, or its format is newer than this version's.
        CorruptDataError: If the manifest is corrupt, or a file is missing or modified.
    """
    manifest_path = directory / layout.MANIFEST
    if not manifest_path.is_file():
        raise ConfigError(
            f"{directory} holds no {layout.MANIFEST}.",
            hint=t"Pass a release's directory. To download one from S3, run {Command('pull')}.",
        )
    manifest = Manifest.from_bytes(str(manifest_path), manifest_path.read_bytes())
    _verify_checksums(directory, manifest.checksums, manifest.id)
    return directory, manifest


def verify_model_directory(directory: Path) -> Manifest | SavedModelManifest:
    """Verify a release or the output of `Recommender.save`, and return its manifest.

    Raises:
        ConfigError: If `directory` is neither, or its format is newer than this version's.
        CorruptDataError: If the manifest is corrupt, or a file is missing or modified.
    """
    manifest_path = directory / layout.SAVED_MODEL_MANIFEST
    if not manifest_path.is_file():
        return verify_release(directory)[1]
    manifest = SavedModelManifest.from_bytes(str(manifest_path), manifest_path.read_bytes())
    _verify_checksums(directory, manifest.checksums, str(directory))
    return manifest


def _verify_checksums(directory: Path, checksums: dict[str, str], release: str) -> None:
    for name, expected_checksum in checksums.items():
        path = directory / name
        if not path.is_file() or compute_checksum(path) != expected_checksum:
            raise CorruptReleaseError.for_file(name, release)
