"""Tests of sharding, checksums and tombstones of the result cache's files."""

import numpy as np
import pytest

from nightrec.schemas import layout
from nightrec.tasks.runtime import cache_files
from nightrec.tasks.store.local import LocalStore

ARRAYS = {"0": np.arange(90.0).reshape(30, 3), "1": np.ones(2)}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Return a store that contains ARRAYS under "key", in shards of 100 bytes."""
    monkeypatch.setattr(cache_files, "SHARD_BYTES", 100)
    store = LocalStore(tmp_path)
    cache_files.write_arrays(store, "key", ARRAYS)
    return store


def test_large_array_is_written_in_shards(store):
    assert len(store.list_keys(layout.CACHE)) == 9  # The main file, and 720 bytes in 8 shards.


def test_sharded_arrays_round_trip(store):
    np.testing.assert_equal(cache_files.read_arrays(store, "key"), ARRAYS)


def test_flipped_bit_in_a_shard_is_a_cache_miss(store):
    shard_key = store.list_keys(layout.CACHE)[-1]
    data = bytearray(store.read(shard_key))
    data[0] ^= 1
    store.write(shard_key, bytes(data))
    assert cache_files.read_arrays(store, "key") is None


def test_tombstone_replaces_the_shards_with_a_single_file(store):
    cache_files.delete_entries(store, [], tombstone_keys=["key"])
    assert store.list_keys(layout.CACHE) == [layout.get_cache_key("key")]


def test_tombstone_counts_as_cached(store):
    cache_files.delete_entries(store, [], tombstone_keys=["key"])
    assert cache_files.is_cached(store, "key")


def test_reading_a_tombstone_returns_none(store):
    cache_files.delete_entries(store, [], tombstone_keys=["key"])
    assert cache_files.read_arrays(store, "key") is None
