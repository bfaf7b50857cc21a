"""Search of stored files for a value, after decoding and decompressing their content."""

import html
import json
import re

import polars as pl
from safetensors import numpy as safetensors

_PARQUET_MAGIC = b"PAR1"
_ARROW_MAGIC = b"ARROW1"
_SAFETENSORS_HEADER_OFFSET = 8
_SAFETENSORS_START = re.compile(rb'....\0\0\0\0\{"[^"]+":\{"dtype"', re.DOTALL)


def decode_file(data):
    """Decode the stored file `data` to text, detecting its file format from the content."""
    if data.startswith(_PARQUET_MAGIC):
        return pl.read_parquet(data).write_ndjson()
    if data.startswith(_ARROW_MAGIC):
        end = data.rindex(_ARROW_MAGIC) + len(_ARROW_MAGIC)
        return pl.read_ipc(data[:end]).write_ndjson()
    if _SAFETENSORS_START.match(data):
        arrays = safetensors.load(data[: _get_safetensors_size(data)])
        return "\n".join(decode_file(array.tobytes()) for array in arrays.values())
    return html.unescape(data.decode(errors="replace"))


def find_files_containing(store, text):
    """Return the keys of the store's files whose name or decoded content contains `text`."""
    return [
        key for key in store.list_keys("") if text in key or text in decode_file(store.read(key))
    ]


def _get_safetensors_size(data):
    """Return the byte size of the safetensors payload in `data`, excluding a checksum footer."""
    header_end = _SAFETENSORS_HEADER_OFFSET + int.from_bytes(
        data[:_SAFETENSORS_HEADER_OFFSET], "little"
    )
    header = json.loads(data[_SAFETENSORS_HEADER_OFFSET:header_end])
    return header_end + max(entry["data_offsets"][1] for entry in header.values())
