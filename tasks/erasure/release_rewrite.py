"""Rewriting the files of one release without the erased users."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import polars as pl
from pyarrow import parquet

from nightrec.recmodels.serving import migrations
from nightrec.schemas import Manifest, columns, layout
from nightrec.tasks.erasure import report_examples
from nightrec.tasks.erasure.erasure_pass import ErasurePass
from nightrec.tasks.event_store.user_references import remove_values
lazy from nightrec.recmodels.data import codec
lazy from nightrec.recmodels.serving.model_reader import SharedState, read_parquet_column

_ATTRIBUTE_PREFIXES = (columns.ATTRIBUTE_PREFIX, "user.")
# In a weights file, the series under these keys have one value for each item or user.
_ROW_ALIGNED_KEYS = ("attributes", "item_fields", "user_fields")


class ReleaseRewriter:
    """Finds and removes erased user ids in the files of a verified local release.

    Attributes:
        user_ids: The erased ids that have a row in the release.
        references: For each file, the erased ids that it contains as attribute values or groups.
        has_erased_item: Whether an erased user is one of the release's items. The weights are
            indexed by item, so such a release cannot be rewritten.
    """

    def __init__(self, erasure: ErasurePass, directory: Path, manifest: Manifest) -> None:
        self._exclusions = erasure.exclusions
        self._directory = directory
        self._model = migrations.open_model(directory, manifest)
        self._group_columns = _get_group_columns(manifest)
        self.user_ids = erasure.find_erased_ids(self._model.read_user_ids())
        self.references = {name: self._find_references(name) for name in manifest.checksums}
        item_ids = self._model.read_item_ids()
        self.has_erased_item = bool(self._exclusions.find_erased_items(item_ids))

    @property
    def is_clean(self) -> bool:
        """Whether the release contains no erased id."""
        return not (self.user_ids or any(self.references.values()) or self.has_erased_item)

    def rewrite_file(self, name: str, temp_path: Path) -> Path:
        """Write the file `name` without the erased users to `temp_path`, and return that path.

        If `name` requires no rewrite, the path of the original file is returned.
        """
        path = self._directory / name
        if name == layout.REPORT:
            groups = {group for file in self._group_columns for group in self.references[file]}
            page = report_examples.remove_examples(path.read_text("utf-8"), self.user_ids, groups)
            temp_path.write_text(page, "utf-8")
        elif name == layout.SEGMENTS:
            self._retained_combinations.write_parquet(temp_path)
        elif path.suffix == ".parquet" and self._needs_rewrite(name):
            self._rewrite_table(name, temp_path)
        elif self._model.has_user_weights(name) or self.references[name]:
            temp_path.write_bytes(self._rewrite_weights(name))
        else:
            return path
        return temp_path

    @cached_property
    def _retained_combinations(self) -> pl.DataFrame:
        """The rows of `layout.SEGMENTS` that a remaining user has, and that name no erased user."""
        combinations = pl.read_parquet(self._directory / layout.SEGMENTS, glob=False)
        names = combinations.columns[1:]
        users = pl.read_parquet(self._directory / layout.MODEL_RULE_ATTRIBUTES, glob=False)
        users = users.filter(~pl.col(columns.USER).is_in(self.user_ids))
        policy = codec.validate_tree(SharedState, self._model.read_shared_tree()).policy
        remaining = replace(policy, users=users).segments.count_users(names)
        for name in names:
            erased = self._exclusions.find_erased_references(combinations[name], name)
            combinations = combinations.filter(~pl.col(name).is_in(erased))
        return combinations.join(remaining, names, "semi", maintain_order="left")

    def _needs_rewrite(self, name: str) -> bool:
        """Return whether the Parquet file `name` can have a row to remove or a value to clear."""
        path = self._directory / name
        if self.references[name] or _has_user_column(path):
            return True
        if not _is_segment_file(name):
            return False
        retained_ids = self._retained_combinations[columns.SEGMENT].implode()
        return not read_parquet_column(path, columns.SEGMENT).is_in(retained_ids).all()

    def _find_references(self, name: str) -> set[str]:
        references: set[str] = set()
        for column_name, column in self._read_attribute_columns(name):
            references.update(self._exclusions.find_erased_references(column, column_name))
        return references

    def _read_attribute_columns(self, name: str) -> Iterator[tuple[str, pl.Series]]:
        path = self._directory / name
        if path.suffix == ".parquet":
            names = parquet.read_schema(path).names
            if name in self._group_columns:
                key_column = _get_key_column(name, names)
                yield self._group_columns[name], read_parquet_column(path, key_column)
            for column_name in names:
                if column_name.startswith(_ATTRIBUTE_PREFIXES):
                    yield column_name, read_parquet_column(path, column_name)
        elif path.suffix == ".safetensors":
            tree = self._model.read_weights(name)
            for parent, key, column_name, _ in self._walk_weights(name, tree):
                yield column_name, parent[key]

    def _walk_weights(self, name: str, tree: Any) -> Iterator[tuple[Any, Any, str, bool]]:
        return _walk_series(tree, self._group_columns.get(name, ""), is_row_aligned=False)

    def _rewrite_weights(self, name: str) -> bytes:
        tree = self._model.read_weights_without_users(name, self.user_ids)
        for parent, key, column_name, is_row_aligned in self._walk_weights(name, tree):
            series = parent[key]
            if erased := self._exclusions.find_erased_references(series, column_name):
                remove = remove_values if is_row_aligned else _remove_from_vocabulary
                cleared = remove(series, erased)
                if isinstance(parent, pl.DataFrame):
                    parent.replace_column(parent.get_column_index(key), cleared)
                else:
                    parent[key] = cleared
        return codec.encode(tree).data

    def _rewrite_table(self, name: str, temp_path: Path) -> None:
        path = self._directory / name
        rows = pl.scan_parquet(path, glob=False)
        schema = rows.collect_schema()
        key_column = _get_key_column(name, schema.names())
        if _is_segment_file(name):
            retained_ids = self._retained_combinations[columns.SEGMENT].implode()
            rows = rows.filter(pl.col(columns.SEGMENT).is_in(retained_ids))
        if name in self._group_columns:
            rows = rows.filter(~pl.col(key_column).is_in(self.references[name]))
        else:
            for column_name, column in self._read_attribute_columns(name):
                if erased := self._exclusions.find_erased_references(column, column_name):
                    clear = partial(remove_values, removed=erased)
                    rows = rows.with_columns(
                        pl.col(column_name).map_batches(clear, column.dtype, is_elementwise=True)
                    )
        if columns.USER in schema:
            is_erased = pl.col(columns.USER).is_in(self.user_ids)
            if key_column != columns.USER:  # An audience's ranks must stay consecutive.
                erased_above = is_erased.cum_sum().over(key_column).cast(pl.Int32)
                rows = rows.with_columns(pl.col(columns.RANK) - erased_above)
            rows = rows.filter(~is_erased)
        metadata = parquet.read_metadata(path)
        row_group_size = max(metadata.num_rows // max(metadata.num_row_groups, 1), 1)
        rows.sink_parquet(
            temp_path, compression_level=1, row_group_size=row_group_size, statistics=False
        )


def _walk_series(
    node: Any, column_name: str, is_row_aligned: bool
) -> Iterator[tuple[Any, Any, str, bool]]:
    """Yield `(parent, key, column_name, is_row_aligned)` for each series under `node`.

    A series takes its column name from its frame, its key among attributes, or a sibling `name`.
    Series of user and item ids are skipped, since they are not attribute values.
    """
    if isinstance(node, pl.DataFrame):
        for name in node.columns:
            if name not in (columns.USER, columns.ITEM):
                yield node, name, name, True
        return
    if isinstance(node, dict) and isinstance(node.get("name"), str):
        column_name = column_name or node["name"]
    for key, child in _list_children(node):
        child_name = str(key) if is_row_aligned else column_name
        if not isinstance(child, pl.Series):
            yield from _walk_series(child, child_name, key in _ROW_ALIGNED_KEYS)
        elif is_row_aligned or key not in ("ids", "user_ids", "item_ids"):
            yield node, key, child_name, is_row_aligned or key == "titles"


def _list_children(node: Any) -> list[tuple[Any, Any]]:
    """Return the `(key, child)` pairs of `node` if it is a dict or list, else an empty list."""
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, list):
        return list(enumerate(node))
    return []


def _remove_from_vocabulary(vocabulary: pl.Series, removed: list[str]) -> pl.Series:
    """Overwrite the `removed` entries of `vocabulary`, preserving indices and sort order.

    A string becomes the preceding entry, which a binary search finds first. A number becomes
    NaN, which compares unequal to every value.
    """
    cleared = remove_values(vocabulary, removed)
    if vocabulary.dtype.is_float():
        return cleared.fill_null(float("nan"))
    if vocabulary.dtype == pl.String and vocabulary.is_sorted():
        return cleared.forward_fill().fill_null("")
    return cleared


def _get_group_columns(manifest: Manifest) -> dict[str, str]:
    """Map the file paths of each grouped shelf in `manifest` to the shelf's `by` column."""
    group_columns = {}
    for name, shelf in manifest.inputs.config.get("shelves", {}).items():
        if shelf.get("by"):
            group_columns[layout.get_shelf_path(name)] = shelf["by"]
            group_columns[layout.get_shelf_weights_path(name)] = shelf["by"]
            segment_path = layout.get_segment_path(layout.get_shelf_path(name))
            if segment_path in manifest.checksums:
                group_columns[segment_path] = shelf["by"]
    return group_columns


def _is_segment_file(name: str) -> bool:
    return name.startswith(layout.get_segment_path(""))


def _get_key_column(name: str, column_names: list[str]) -> str:
    """Return the column that identifies a list of the file `name`, within any segment."""
    return column_names[1 if _is_segment_file(name) else 0]


def _has_user_column(path: Path) -> bool:
    return columns.USER in parquet.read_schema(path).names
