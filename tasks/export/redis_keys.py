"""The keys of a Redis export, and which keys under its prefix nightrec created.

Redis can evict any key, including an index of keys, so ownership is inferred from a key's content.
"""

import itertools
import re
from typing import Any

from nightrec.schemas import layout
from nightrec.tasks.export.redis_fields import EMPTY_LIST
from nightrec.tasks.export.tables import MAIN_TABLE_NAMES, SEGMENTS, TABLE_NAME_PATTERN

RELEASE = "release"  # A string: the release's id.
TABLES = "tables"  # A set: the names of the release's tables.
SIZES = "sizes"  # A hash: the number of fields of each table.
DRAFTS = "drafts"  # A set: the staging key prefix of the export that holds the lock.

_SAMPLE_FIELD_COUNT = 10
_SCAN_KEY_COUNT = 5000
_STAGING_PREFIX_PATTERN = "draft:[0-9a-f]{8}:"
_JSON_STRING_PATTERN = r'"(?:[^"\\]|\\.)*"'
# The prefix of a JSON list, exactly as polars encodes it.
_LIST_START = re.compile(
    rf'\[\{{"(?:item_id|user_id)":{_JSON_STRING_PATTERN},"score":[^,]+,"reason":'
    rf'|\[\{{"similar_item_id":{_JSON_STRING_PATTERN},"score":'
)
_SEGMENT_FIELD_START = re.compile(r"user\.[^=]+=")


class Keys:
    """The keys under one prefix. A name is a key without the prefix and its colon."""

    def __init__(self, client: Any, prefix: str) -> None:
        self.client = client
        self.prefix = prefix

    def format_key(self, name: str) -> str:
        """Return the full key of `name`."""
        return f"{self.prefix}:{name}"

    def is_managed(self, name: str) -> bool:
        """Return whether the key `name` exists and has the type and content of an export's key."""
        key = self.format_key(name)
        key_type = self.client.type(key)
        if name == RELEASE:
            return key_type == "string" and _matches_pattern(
                layout.RELEASE_ID, self.client.get(key) or ""
            )
        if name == TABLES:
            return key_type == "set" and _are_table_names(self.client.smembers(key))
        if name == SIZES:
            return key_type == "hash" and _are_table_names(set(self.client.hkeys(key)))
        if name == DRAFTS:
            stem = self.format_key(_STAGING_PREFIX_PATTERN)
            return key_type == "set" and all(re.match(stem, m) for m in self.client.smembers(key))
        return key_type == "hash" and self._has_exported_fields(name)

    def is_foreign(self, name: str) -> bool:
        """Return whether the key `name` exists and was written by another program."""
        # In this order, a key that is evicted in between does not count as foreign.
        return not self.is_managed(name) and bool(self.client.exists(self.format_key(name)))

    def list_staging_names(self) -> list[str]:
        """Return the names of the staging hashes of all exports."""
        return self._scan_names("draft:*", _STAGING_PREFIX_PATTERN + TABLE_NAME_PATTERN)

    def list_hash_names(self) -> list[str]:
        """Return the names of the exported hashes, using SCAN if the `TABLES` key was evicted."""
        if not self.is_managed(TABLES):
            return self._scan_names("*", TABLE_NAME_PATTERN)
        names = self.client.smembers(self.format_key(TABLES))
        return [name for name in names if self.is_managed(name)]

    def _has_exported_fields(self, name: str) -> bool:
        fields = self.client.hscan_iter(self.format_key(name))
        non_empty_fields = ((field, value) for field, value in fields if value != EMPTY_LIST)
        sample = itertools.islice(non_empty_fields, _SAMPLE_FIELD_COUNT)
        if name.rpartition(":")[2] == SEGMENTS:
            return any(_SEGMENT_FIELD_START.match(field) for field, _ in sample)
        return any(_LIST_START.match(value) for _, value in sample)

    def _scan_names(self, name_glob: str, name_pattern: str) -> list[str]:
        keys = self.client.scan_iter(self.format_key(name_glob), _SCAN_KEY_COUNT)
        names = {key.partition(":")[2] for key in keys}
        return [
            name for name in names if _matches_pattern(name_pattern, name) and self.is_managed(name)
        ]


def _matches_pattern(pattern: str, text: str) -> bool:
    return re.fullmatch(pattern, text) is not None


def _are_table_names(names: set[str]) -> bool:
    has_main_tables = names.issuperset(MAIN_TABLE_NAMES)
    return has_main_tables and all(_matches_pattern(TABLE_NAME_PATTERN, name) for name in names)
