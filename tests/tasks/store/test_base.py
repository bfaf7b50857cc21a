"""Contract tests of conditional writes and key listings, for every store implementation."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from nightrec.tasks.store import open_store


@pytest.fixture
def store(location):
    return open_store(location)


def test_read_of_a_missing_key_returns_none(store):
    assert store.read("a/b") is None


def test_checksum_is_the_sha256_of_the_content_or_none_for_a_missing_key(store):
    store.write("a/b", b"1")
    assert store.compute_checksum("a/b") == hashlib.sha256(b"1").hexdigest()
    assert store.compute_checksum("a/c") is None


def test_listing_matches_a_prefix_that_ends_inside_a_name(store):
    for key in ("a/bd/e", "a/bc", "a/c", "b"):
        store.write(key, b"")
    assert store.list_keys("a/b") == ["a/bc", "a/bd/e"]


def test_compare_and_swap_without_a_version_requires_an_absent_key(store):
    assert store.compare_and_swap("a/b", b"1", None)
    assert not store.compare_and_swap("a/b", b"2", None)
    assert store.read("a/b") == b"1"


def test_compare_and_swap_rejects_a_stale_version(store):
    store.write("a/b", b"1")
    version = store.fetch("a/b").version
    assert store.compare_and_swap("a/b", b"2", version)
    assert not store.compare_and_swap("a/b", b"3", version)
    assert store.read("a/b") == b"2"


def test_concurrent_updates_are_all_applied(location):
    def increment_counter(_):
        open_store(location).update("counter", lambda data: b"%d" % (int(data or 0) + 1))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(increment_counter, range(18)))
    assert open_store(location).read("counter") == b"18"
