"""Discovery of the fields inside cells that contain JSON text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import polars as pl

from nightrec.schemas.parsing.ids import normalize_ids
from nightrec.tasks.readers.json_files import decode_container

_MAX_DECODED_CELLS = 2000
_MAX_PATHS_PER_COLUMN = 100
_MAX_DEPTH = 6
# Each row without valid JSON in a column that the config reads from is quarantined.
_MIN_VALID_FRACTION = 0.95


def find_json_paths(rows: pl.DataFrame) -> list[str]:
    """Return the most frequent dotted paths in each JSON column of `rows`, such as `props.sku`."""
    paths = []
    for column in rows.select(pl.col(pl.String)):
        cells = normalize_ids(column).drop_nulls()
        if not cells.str.contains(r"^[{\[]").any():
            continue
        cells = cells.gather_every(len(cells) // _MAX_DECODED_CELLS + 1)
        documents = [document for document in map(decode_container, cells) if document is not None]
        if len(documents) >= _MIN_VALID_FRACTION * len(cells):
            path_counts = Counter(_iterate_leaf_paths(documents, (column.name,)))
            paths += [path for path, _ in path_counts.most_common(_MAX_PATHS_PER_COLUMN)]
    return [path for path in paths if path not in rows]


def _iterate_leaf_paths(value: Any, fields: tuple[str, ...], depth: int = 0) -> Iterator[str]:
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, dict):
        for key, child in value.items():
            yield from _iterate_leaf_paths(child, (*fields, key), depth + 1)
    elif isinstance(value, list):
        for element in value:
            yield from _iterate_leaf_paths(element, fields, depth + 1)
    elif value is not None:
        yield ".".join(fields)
