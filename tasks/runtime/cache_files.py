"""The files of the result cache.

A result is one safetensors file. An array over SHARD_BYTES is written to separate shard files, so
that the array is never copied in full. Every file ends with a CRC-32.
"""

import hashlib
import zlib
from collections.abc import Collection

import numpy as np
from safetensors import numpy as safetensors

from nightrec.recmodels.data.codec import Arrays
from nightrec.recmodels.kernels import split_into_slices
from nightrec.schemas import layout
from nightrec.tasks.store import Store

SHARD_BYTES = 32 << 20
_CRC_BYTES = 4


def hash_arrays(arrays: Arrays) -> str:
    """Return a digest of the names, dtypes, shapes and contents of `arrays`."""
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(repr((name, array.dtype.str, array.shape)).encode())
        digest.update(_view_as_bytes(array).data)
    return digest.hexdigest()[:32]


def write_arrays(store: Store, key: str, arrays: Arrays) -> None:
    """Write `arrays` to `store` under `key`: the shards first, and then the main file.

    The main file contains the small arrays, and each sharded array's shape under "NAME DTYPE".
    """
    main_arrays = {}
    for name, array in arrays.items():
        if array.nbytes <= SHARD_BYTES:
            main_arrays[name] = array
            continue
        main_arrays[f"{name} {array.dtype.str}"] = np.array(array.shape)
        for index, byte_range in enumerate(split_into_slices(array.nbytes, SHARD_BYTES)):
            _write_file(store, f"{key}.{name}.{index}", _view_as_bytes(array)[byte_range].data)
    _write_file(store, key, safetensors.save(main_arrays))


def read_arrays(store: Store, key: str) -> Arrays | None:
    """Read the arrays under `key`, or return None if any file is missing or corrupt."""
    data = _read_file(store, key)
    if data is None:
        return None
    arrays = {}
    for entry_name, stored_array in safetensors.load(bytes(data)).items():
        name, _, dtype = entry_name.partition(" ")
        if not dtype:
            arrays[name] = stored_array
            continue
        array = np.empty(stored_array, dtype)
        for index, byte_range in enumerate(split_into_slices(array.nbytes, SHARD_BYTES)):
            shard = _read_file(store, f"{key}.{name}.{index}")
            if shard is None:
                return None
            _view_as_bytes(array)[byte_range] = np.frombuffer(shard, np.uint8)
        arrays[name] = array
    return arrays


def is_cached(store: Store, key: str) -> bool:
    """Return whether `store` has a main file or a tombstone for `key`."""
    store_key = layout.get_cache_key(key)
    return store_key in store.list_keys(store_key)


def delete_entries(
    store: Store, keys: Collection[str], tombstone_keys: Collection[str] = ()
) -> None:
    """Delete the results `keys`, and replace the results `tombstone_keys` by empty files."""
    tombstones = {layout.get_cache_key(key) for key in tombstone_keys}
    main_keys = {layout.get_cache_key(key) for key in keys} | tombstones
    keys_to_delete = []
    for entry in list(store.list_entries(layout.CACHE)):
        if entry.key in tombstones:
            if entry.size:
                store.write(entry.key, b"")
        elif entry.key.partition(".")[0] in main_keys:
            keys_to_delete.append(entry.key)
    store.delete(keys_to_delete)


def _view_as_bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)


def _write_file(store: Store, key: str, data: bytes | memoryview) -> None:
    store.write(layout.get_cache_key(key), b"".join([data, zlib.crc32(data).to_bytes(_CRC_BYTES)]))


def _read_file(store: Store, key: str) -> memoryview | None:
    content = memoryview(store.read(layout.get_cache_key(key)) or b"")
    data = content[:-_CRC_BYTES]
    expected_crc = int.from_bytes(content[-_CRC_BYTES:])
    return data if data and zlib.crc32(data) == expected_crc else None
