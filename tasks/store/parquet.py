"""Encoding and decoding of the Parquet files in a store."""

import contextlib
import io
from collections.abc import Iterator

import polars as pl

from nightrec.schemas.errors import CorruptDataError
from nightrec.tasks.store.base import Store


def to_parquet(frame: pl.DataFrame, metadata: dict[str, str] | None = None) -> bytes:
    """Encode `frame` with LZ4 and no statistics, and with `metadata` in the file's footer."""
    buffer = io.BytesIO()
    frame.write_parquet(buffer, compression="lz4", statistics=False, metadata=metadata)
    return buffer.getvalue()


def from_parquet(key: str, data: bytes, column_names: list[str] | None = None) -> pl.DataFrame:
    """Decode `column_names`, or by default all columns, from the content `data` of `key`.

    Raises:
        CorruptDataError: If `data` cannot be decoded.
    """
    with _translate_decoding_errors(key):
        return pl.read_parquet(data, columns=column_names)


def read_parquet(store: Store, key: str, column_names: list[str] | None = None) -> pl.DataFrame:
    """Read `column_names`, or by default all columns, from the file at `key`.

    Raises:
        CorruptDataError: If `key` does not exist or cannot be decoded.
    """
    data = store.read(key)
    if data is None:
        raise CorruptDataError(f"{key} is missing from the store")
    return from_parquet(key, data, column_names)


@contextlib.contextmanager
def scan_parquet(store: Store, key: str) -> Iterator[pl.LazyFrame]:
    """Yield a lazy scan of the file at `key`, which must be collected inside the block.

    Raises:
        CorruptDataError: If `key` does not exist or cannot be decoded.
    """
    with store.open_local_copy(key) as path, _translate_decoding_errors(key):
        yield pl.scan_parquet(path, glob=False)


@contextlib.contextmanager
def _translate_decoding_errors(key: str) -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError:
        raise CorruptDataError(f"{key} in the store is damaged") from None
