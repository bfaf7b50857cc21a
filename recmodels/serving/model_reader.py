"""Reading the model files of the current release format. `model_writer` describes the files."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from pyarrow import parquet

from nightrec.recmodels.data import Fold, codec
from nightrec.recmodels.data.catalogue import extract_attributes
from nightrec.recmodels.rules.policy import Policy
from nightrec.schemas import columns, layout
from nightrec.schemas.manifest import Manifest, SavedModelManifest

# An erasure reads only ids and raw weights, so it does not need to import the models.
lazy from nightrec.recmodels.members import Member
lazy from nightrec.recmodels.members.registry import restore_member
lazy from nightrec.recmodels.ranking.list_generation import PublishedModel
lazy from nightrec.recmodels.serving.release import Release
lazy from nightrec.recmodels.shelves.registry import restore_shelf


@dataclass(frozen=True)
class SharedState:
    """The content of `layout.MODEL_ITEMS`: the user-independent state of a release.

    Attributes:
        fold: The fold, with an empty batch of users.
        policy: The policy, with an empty user table.
        as_of: The release's date.
    """

    fold: Fold
    policy: Policy
    as_of: date


class ModelReader:
    """Reads the model files in a verified directory.

    Create a reader with `migrations.open_model`, which returns a subclass for an earlier format.

    Attributes:
        directory: The directory of a release or of a saved model.
        manifest: The manifest of `directory`.
    """

    def __init__(self, directory: Path, manifest: Manifest | SavedModelManifest) -> None:
        self.directory = directory
        self.manifest = manifest

    def read_release(self, user_ids: Collection[str] | None = None) -> Release:
        """Deserialize the release from the model files in `directory`.

        Args:
            user_ids: The users that will be queried. Row groups with none of them are skipped,
                which saves time and memory on a large release. None reads all users.

        Raises:
            ConfigError: If a member of the release is not installed.
        """
        index = json.loads((self.directory / layout.MODEL_INDEX).read_bytes())
        shared = codec.validate_tree(SharedState, self.read_shared_tree())
        users_file = parquet.ParquetFile(self.directory / layout.MODEL_USERS)
        row_groups = _find_row_groups(users_file, user_ids)
        event_fields = shared.fold.users.stored_event_fields
        column_names = [name for name in users_file.schema_arrow.names if name not in event_fields]
        user_table = pl.DataFrame(users_file.read_row_groups(row_groups, column_names))
        users = replace(
            shared.fold.users,
            ids=user_table[columns.USER],
            rows=np.arange(user_table.height, dtype=np.int32),
            attributes=extract_attributes(user_table),
            **_read_events(users_file, row_groups, event_fields),
        )
        members = {
            entry["kind"]: self._read_member(entry, user_table) for entry in index["members"]
        }
        # Read whole even for a few users, since a visitor's lists depend on every segment.
        rule_attributes = pl.read_parquet(self.directory / layout.MODEL_RULE_ATTRIBUTES, glob=False)
        policy = replace(shared.policy, users=rule_attributes)
        shelves = {
            name: restore_shelf(self.read_weights(layout.get_shelf_weights_path(name)))
            for name in policy.setup.shelves
        }
        return Release(
            model=PublishedModel(**index["model"]),
            members=members,
            fold=replace(shared.fold, users=users),
            policy=policy,
            as_of=shared.as_of,
            shelves=shelves,
            records=self.manifest.models,
            session_record=self.manifest.sessions,
        )

    def read_shared_tree(self) -> Any:
        """Decode the fields of `SharedState`, under their current names."""
        return self.read_weights(layout.MODEL_ITEMS)

    def read_member_fields(self, member_name: str, user_arrays: Mapping[str, np.ndarray]) -> Any:
        """Decode the fields of `member_name`, with the current names of the features."""
        return self.read_weights(layout.get_member_weights_path(member_name), user_arrays)

    def read_weights(self, name: str, user_arrays: Mapping[str, np.ndarray] | None = None) -> Any:
        """Decode the safetensors file `name`, without migration, to nested dicts and lists.

        Args:
            name: The file's path relative to `directory`.
            user_arrays: The per-user arrays that the file refers to, by name.
        """
        return codec.decode((self.directory / name).read_bytes(), user_arrays)

    def read_user_ids(self) -> pl.Series:
        """Return the ids of the users with a history or rule attributes, possibly repeated."""
        names = (layout.MODEL_USERS, layout.MODEL_RULE_ATTRIBUTES)
        return pl.concat(read_parquet_column(self.directory / name, columns.USER) for name in names)

    def read_item_ids(self) -> pl.Series:
        """Return the ids of the catalogue."""
        return self.read_shared_tree()["fold"]["catalogue"]["ids"]

    def has_user_weights(self, name: str) -> bool:
        """Return whether the file `name` is a safetensors file with a row for each user.

        The current format has no such file, because users are stored in Parquet.
        """
        return False

    def read_weights_without_users(self, name: str, user_ids: list[str]) -> Any:
        """Decode the safetensors file `name` without migration, omitting any rows of `user_ids`."""
        return self.read_weights(name)

    def _read_member(self, entry: dict[str, Any], user_table: pl.DataFrame) -> Member:
        """Restore a member from its index `entry`, its weights and its columns in `user_table`."""
        member_name = entry["kind"]
        user_arrays = {
            name: user_table[f"{member_name}.{name}"].to_numpy(writable=True)
            for name in entry["user_columns"]
        }
        return restore_member(entry | {"fields": self.read_member_fields(member_name, user_arrays)})


def read_parquet_column(path: Path, name: str) -> pl.Series:
    """Read one column, treating neither `path` as a glob nor `name` as a regular expression."""
    rows = pl.scan_parquet(path, glob=False)
    return rows.select(pl.selectors.by_name(name)).collect().to_series()


def _find_row_groups(file: parquet.ParquetFile, user_ids: Collection[str] | None) -> list[int]:
    """Return the indices of the row groups of `file` that contain any of `user_ids`, or [0]."""
    if user_ids is None:
        return list(range(file.num_row_groups))
    row_groups = []
    if user_ids:
        requested_ids = pl.Series(list(user_ids), dtype=pl.String).implode()
        for row_group in range(file.num_row_groups):
            stored_ids = pl.Series(file.read_row_group(row_group, [columns.USER])[0])
            if stored_ids.is_in(requested_ids).any():
                row_groups.append(row_group)
    return row_groups or [0]


def _read_events(
    file: parquet.ParquetFile, row_groups: list[int], field_names: tuple[str, ...]
) -> dict[str, Any]:
    """Flatten the list columns `field_names` to the CSR arrays of a `UserBatch`, by field name.

    The arrays are allocated once, and only one row group is decoded at a time.
    """
    capacity = _count_event_values(file, row_groups)
    arrays = {}
    for name in field_names:
        value_type = file.schema_arrow.field(name).type.value_type
        arrays[name] = np.empty(capacity, pa.array([], value_type).to_numpy().dtype)
    history_lengths = [np.zeros(1, np.int64)]
    event_count = 0
    for row_group in row_groups:
        table = file.read_row_group(row_group, list(field_names))
        lengths = pl.Series(table["item"]).list.len().to_numpy()
        history_lengths.append(lengths)
        start = event_count
        event_count += int(lengths.sum())
        for name, array in arrays.items():
            array[start:event_count] = np.asarray(table[name].combine_chunks().flatten())
    events = {name: array[:event_count] for name, array in arrays.items()}
    return events | {"indptr": np.concatenate(history_lengths).cumsum()}


def _count_event_values(file: parquet.ParquetFile, row_groups: list[int]) -> int:
    """Return an upper bound on the event count in `row_groups` of `file`.

    The count can be too high because Parquet counts an empty list as one value.
    """
    column_indices = {
        file.schema.column(index).path.partition(".")[0]: index
        for index in range(file.metadata.num_columns)
    }
    item_column = column_indices["item"]
    return sum(
        file.metadata.row_group(index).column(item_column).num_values for index in row_groups
    )
