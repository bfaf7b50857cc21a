"""The record of erasures and expiry."""

from datetime import date

from nightrec.schemas import layout
from nightrec.schemas.documents import VersionedDocument


class Removals(VersionedDocument):
    """The erased users and expired days, which no later ingest or rebuild may store again.

    Attributes:
        retained_as_of: The latest reference date from which an expiry cutoff was computed.
        expired_before: Events before this day may have been deleted or dropped at ingest. None if
            nothing has expired, and in documents of 0.2.0.
        expired_corrections: Expired days that had a correction. Their source files have rows that
            the correction removed, so a longer retention does not read those days again.
        unconfirmed_as_of: The date of the run whose expiry waits for `nightrec expire --confirm`.
        erasures: The number of erasures so far, which is also the revision number of releases.
        is_finished: Whether both the store and the exports are free of erased users.
        is_store_clean: Whether the store is free of erased users, so only exports can be pending.
        pass_version: The version of the last complete erasure pass. A newer version triggers one
            more pass.
        overlapping_writers: Commands that were running during an erasure, and may since have
            written data that they had read before the erasure.
        clean_releases: Releases that have been searched since the last erasure.
        key_check: The hash of the empty string, which identifies the hash key.
        users: Keyed hashes of the erased ids, in their canonical format.
        has_verbatim_hashes: Whether `users` may contain hashes of unnormalized ids, as in 0.2.0.
    """

    format_version: int = layout.REMOVALS_VERSION
    retained_as_of: date | None = None
    expired_before: date | None = None
    expired_corrections: list[date] = []
    unconfirmed_as_of: date | None = None
    erasures: int = 0
    is_finished: bool = True
    is_store_clean: bool = False
    pass_version: int = 1
    overlapping_writers: list[str] = []
    clean_releases: list[str] = []
    key_check: str = ""
    users: list[str] = []
    has_verbatim_hashes: bool = True
