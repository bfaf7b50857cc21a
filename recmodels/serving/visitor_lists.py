"""The list files that a site reads for visitors, with their versions for each segment.

These are the fallback, the similar items, and the segment files of the shelves that are keyed by
item or by an item column. The plain files of those shelves are sharded.
"""

import io
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl
from pyarrow import parquet

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.kernels import Compute, split_into_slices
from nightrec.recmodels.members import Request
from nightrec.recmodels.serving import query, segmentation
from nightrec.recmodels.serving.list_builder import ListBuilder
from nightrec.recmodels.serving.release import Release
from nightrec.recmodels.serving.shards import count_schema_violations
from nightrec.schemas import columns, layout

_MIN_FALLBACK_LENGTH = 200
_BLOCK_QUERIES = 10_000  # The lists that are generated at once. Their scores are sparse.
_ROW_GROUP_ROWS = 250_000  # The rows that are buffered, and then validated and encoded.


@dataclass(frozen=True, eq=False)
class VisitorLists:
    """The unsharded list files of a release, encoded and validated.

    Attributes:
        files: Each file's Parquet bytes, as uint8, by its path in the release.
        violations: The number of violations of each type. Empty if all files are valid.
        notes: Notes for the manifest.
    """

    files: dict[str, np.ndarray]
    violations: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def write_files(self, directory: Path) -> None:
        """Write `files` under `directory`, which is the root of a release."""
        for name, data in self.files.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            data.tofile(path)


@dataclass(frozen=True, eq=False)
class _ListFile:
    """The builder and the queries of one list file.

    Attributes:
        path: The path of the plain file in the release.
        builder: Generates the rows.
        requests: The queries, in blocks. All segments share each block's cached scores.
        omitted_columns: The columns of the builder's tables that are not published.
    """

    path: str
    builder: ListBuilder
    requests: list[Request]
    omitted_columns: tuple[str, ...]

    @classmethod
    def from_queries(
        cls, path: str, builder: ListBuilder, queries: UserBatch, *omitted_columns: str
    ) -> _ListFile:
        blocks = split_into_slices(len(queries), _BLOCK_QUERIES) or [slice(0)]
        requests = [builder.build_request(queries.take(block)) for block in blocks]
        return cls(path, builder, requests, (columns.TITLE, *omitted_columns))

    def build_empty_rows(self) -> pl.DataFrame:
        """Return a frame with the file's columns and no rows."""
        return self.builder.build_block(self.requests[0].take(slice(0)))[1].drop(
            self.omitted_columns
        )

    def build_rows(
        self, compute: Compute, attributes: pl.DataFrame | None = None
    ) -> tuple[pl.DataFrame, Counter[str]]:
        """Return the rows and their rule violations, for a visitor with one row of `attributes`."""

        def build_block(request: Request) -> tuple[pl.DataFrame, Counter[str]]:
            if attributes is not None:
                queries = query.apply_rule_attributes(request.users, attributes)
                request = replace(request, fold=replace(request.fold, users=queries))
            lists, table = self.builder.build_block(request)
            return table.drop(self.omitted_columns), self.builder.count_violations(request, lists)

        tables, violations = zip(*compute.map(build_block, self.requests), strict=True)
        return pl.concat(tables), sum(violations, Counter[str]())


class _FileEncoder:
    """Validates the rows of one list file, and encodes them as Parquet in memory."""

    def __init__(self, empty_rows: pl.DataFrame) -> None:
        self.violations = Counter[str]()
        self._buffer: list[pl.DataFrame] = []
        self._stream = io.BytesIO()
        schema = empty_rows.to_arrow(compat_level=pl.CompatLevel.oldest()).schema
        self._writer = parquet.ParquetWriter(self._stream, schema, compression="zstd")

    def append_rows(self, rows: pl.DataFrame, violations: Counter[str]) -> None:
        """Append whole lists, and add their rule `violations` to the file's."""
        self.violations += violations
        self._buffer.append(rows)
        if sum(table.height for table in self._buffer) >= _ROW_GROUP_ROWS:
            self._flush_buffer()

    def finish_file(self) -> np.ndarray:
        """Return the file's bytes."""
        self._flush_buffer()
        self._writer.close()
        return np.frombuffer(self._stream.getbuffer(), np.uint8)

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        rows = pl.concat(self._buffer, rechunk=True)
        self._buffer.clear()
        self.violations += count_schema_violations(rows)
        self._writer.write_table(rows.to_arrow(compat_level=pl.CompatLevel.oldest()))


def write_visitor_lists(release: Release, directory: Path, compute: Compute) -> VisitorLists:
    """Write every unsharded list file of `release` under `directory`, and return the files."""
    visitor_lists = build_visitor_lists(release, compute)
    visitor_lists.write_files(directory)
    return visitor_lists


def build_visitor_lists(release: Release, compute: Compute) -> VisitorLists:
    """Generate and validate every unsharded list file of `release`."""
    config = release.policy.setup
    main_files = [_plan_fallback_file(release), _plan_similar_items_file(release)]
    encoders = {}
    notes = []
    for file in main_files:
        rows, violations = file.build_rows(compute)
        encoders[file.path] = _FileEncoder(rows.clear())
        encoders[file.path].append_rows(rows, violations)
        if file.path == layout.FALLBACK and rows.is_empty():
            notes += segmentation.describe_empty_fallback(config)

    files = {}
    segmented_files = main_files if segmentation.get_attribute_names(config.lists) else []
    segmented_files += [
        _plan_shelf_file(release, name) for name in segmentation.get_segmented_shelves(config)
    ]
    if segmented_files:
        segments = segmentation.Segmentation.from_release(release)
        segment_encoders, segment_count = _encode_segments(segmented_files, segments, compute)
        encoders |= segment_encoders
        stream = io.BytesIO()
        segments.build_lookup_table(segment_count).write_parquet(stream)
        files[layout.SEGMENTS] = np.frombuffer(stream.getbuffer(), np.uint8)
        notes += segments.describe_omissions(segment_count)

    files |= {path: encoder.finish_file() for path, encoder in encoders.items()}
    violation_counts = {
        f"{description} in {path}": count
        for path, encoder in encoders.items()
        for description, count in encoder.violations.items()
    }
    return VisitorLists(files, violation_counts, notes)


def build_fallback_list(release: Release) -> pl.DataFrame:
    """Return the rows that are published for a visitor with no given attributes."""
    return _plan_fallback_file(release).build_rows(Compute(1))[0]


def _encode_segments(
    files: list[_ListFile], segments: segmentation.Segmentation, compute: Compute
) -> tuple[dict[str, _FileEncoder], int]:
    """Encode `files` for as many leading segments as `MAX_SEGMENT_ROWS` permits.

    Returns:
        The encoders by path, and the number of segments that they contain.
    """
    encoders = {
        file.path: _FileEncoder(_prepend_segment(file.build_empty_rows(), "")) for file in files
    }
    row_count = 0
    segment_count = 0
    for segment_id, attributes in segments.iterate_segments():
        results = {file.path: file.build_rows(compute, attributes) for file in files}
        row_count += sum(rows.height for rows, _ in results.values())
        if row_count > segmentation.MAX_SEGMENT_ROWS:
            break
        for path, (rows, violations) in results.items():
            encoders[path].append_rows(_prepend_segment(rows, segment_id), violations)
        segment_count += 1
    return {layout.get_segment_path(path): value for path, value in encoders.items()}, segment_count


def _prepend_segment(rows: pl.DataFrame, segment_id: str) -> pl.DataFrame:
    # A shelf can be grouped by an item column that is also named `segment`.
    rows = rows.rename({columns.SEGMENT: f"item.{columns.SEGMENT}"}, strict=False)
    return rows.select(pl.lit(segment_id).alias(columns.SEGMENT), pl.all())


def _plan_fallback_file(release: Release) -> _ListFile:
    visitor = query.build_user_query(release.fold, release.policy, None)
    builder = release.get_main_builder(visitor)
    rules = replace(builder.rules, length=max(builder.rules.length, _MIN_FALLBACK_LENGTH))
    return _ListFile.from_queries(
        layout.FALLBACK, builder.with_rules(rules), visitor, columns.USER, columns.BECAUSE
    )


def _plan_similar_items_file(release: Release) -> _ListFile:
    queries = query.build_item_queries(release.fold, np.arange(release.fold.users.n_items))
    return _ListFile.from_queries(layout.SIMILAR_ITEMS, release.similar_items_builder, queries)


def _plan_shelf_file(release: Release, name: str) -> _ListFile:
    builder = release.get_shelf_builder(name)
    shelf = release.shelves[name]
    queries = shelf.build_query_rows(release.fold, shelf.get_keys(builder.full_request))
    return _ListFile.from_queries(layout.get_shelf_path(name), builder, queries)
