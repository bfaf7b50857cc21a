"""SHA-256 of data in memory or in a stream. `layout` documents each area's checksum."""

import hashlib
from collections.abc import Buffer, Iterable


def compute_sha256(blocks: Iterable[Buffer]) -> str:
    """Return the hexadecimal SHA-256 of the concatenated `blocks`, without copying data."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()
