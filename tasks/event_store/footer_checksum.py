"""A checksum in a Parquet file's footer, so that data and checksum change in one atomic write.

The footer's key-value metadata has the entry `sealed:GENERATION:WRITES:IDENTITY:CHECKSUM`. The
checksum is the SHA-256 of every byte of the file except the checksum's 64 hexadecimal digits.
"""

import re
from typing import NamedTuple

import polars as pl

from nightrec.schemas.checksums import compute_sha256
from nightrec.tasks.store.parquet import to_parquet

FOOTER_PREFIX = b"sealed:"
_CHECKSUM_LENGTH = 64
_CHECKSUM_PLACEHOLDER = b"0" * _CHECKSUM_LENGTH
_FOOTER_PATTERN = re.compile(
    FOOTER_PREFIX
    + rb"(?P<generation>\d+):(?P<writes>\d+):(?P<identity>[0-9a-f]+):(?P<checksum>[0-9a-f]{64})"
)


class FileVersion(NamedTuple):
    """The version of an event file. A later version compares greater.

    Attributes:
        generation: The ledger's generation when the file was written.
        writes: A counter that each rewrite increments, and that a revision resets.
    """

    generation: int
    writes: int


class Footer(NamedTuple):
    """The metadata that is stored with the checksum.

    Attributes:
        version: Detects a file that was replaced by an older copy.
        file_identity: A digest of the file's key and of the column mapping of its rows. It detects
            a file that was copied from another day or config.
    """

    version: FileVersion
    file_identity: str


def write_with_footer(frame: pl.DataFrame, footer: Footer) -> bytes:
    """Encode `frame` as Parquet, with `footer` and a checksum in its metadata."""
    fields = f"{footer.version.generation}:{footer.version.writes}:{footer.file_identity}:"
    entry = FOOTER_PREFIX + fields.encode() + _CHECKSUM_PLACEHOLDER
    data = to_parquet(frame, {"nightrec": entry.decode()})
    checksum_end = data.rindex(entry) + len(entry)
    checksum_offset = checksum_end - _CHECKSUM_LENGTH
    checksum = _compute_checksum(data, checksum_offset)
    view = memoryview(data)
    return b"".join([view[:checksum_offset], checksum, view[checksum_end:]])


def read_footer(data: bytes) -> Footer | None:
    """Return the footer of the Parquet `data`, or None if it is missing or fails its checksum."""
    match = _FOOTER_PATTERN.match(data, max(data.rfind(FOOTER_PREFIX), 0))
    if not match or match["checksum"] != _compute_checksum(data, match.start("checksum")):
        return None
    version = FileVersion(int(match["generation"]), int(match["writes"]))
    return Footer(version, match["identity"].decode())


def _compute_checksum(data: bytes, checksum_offset: int) -> bytes:
    """Return the hexadecimal SHA-256 of `data` without the checksum at `checksum_offset`."""
    view = memoryview(data)
    blocks = [view[:checksum_offset], view[checksum_offset + _CHECKSUM_LENGTH :]]
    return compute_sha256(blocks).encode()
