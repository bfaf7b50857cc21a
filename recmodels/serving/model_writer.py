"""Writing the model files of a release.

| File in `layout` | Content |
|---|---|
| `MODEL_INDEX` | The format version, the published model, and each member's name and version |
| `MODEL_ITEMS` | The catalogue, trends, statistics and config (`SharedState`) |
| `MODEL_USERS` | One row for each user: the id, attributes, events and members' per-user arrays |
| `MODEL_RULE_ATTRIBUTES` | The user attributes that the rules read |
| `get_member_weights_path`, `get_shelf_weights_path` | The weights that all users share |

Users are stored as Parquet rows, so that a subset can be loaded or erased without a full decode.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from nightrec.recmodels.data import codec
from nightrec.recmodels.data.user_batch import UserBatch
from nightrec.recmodels.kernels import split_into_slices
from nightrec.recmodels.serving.model_reader import SharedState
from nightrec.recmodels.serving.release import Release, get_list_path
from nightrec.recmodels.serving.release_files import compute_checksums
from nightrec.schemas import ConfigError, columns, layout
from nightrec.schemas.manifest import SavedModelManifest

# The average size of a row group of the users' file, which is the unit of a partial load.
_EVENTS_PER_ROW_GROUP = 1_000_000


def write_model(release: Release, directory: Path, users_path: Path | None = None) -> None:
    """Write the model files of `release` under `directory`, without a manifest.

    Args:
        release: The release to write.
        directory: The root of the release.
        users_path: An existing `MODEL_USERS` of the same users and members, which is copied.
    """
    users = release.fold.users
    user_columns: dict[str, Any] = {columns.USER: users.ids}
    for name, values in users.attributes.items():
        user_columns[columns.ATTRIBUTE_PREFIX + name] = values
    _write_file(directory / layout.MODEL_ITEMS, codec.encode(_extract_shared_state(release)).data)

    member_entries = []
    for member in release.members.values():
        entry = member.save()
        weights, user_arrays = codec.encode(entry.pop("fields"), True)
        _write_file(directory / layout.get_member_weights_path(member.name), weights)
        for name, array in user_arrays.items():
            user_columns[f"{member.name}.{name}"] = array
        member_entries.append(entry | {"user_columns": list(user_arrays)})
    for name, shelf in release.shelves.items():
        _write_file(directory / layout.get_shelf_weights_path(name), codec.encode(shelf).data)

    index = {
        "format_version": layout.RELEASE_VERSION,
        "model": vars(release.model),
        "members": member_entries,
    }
    _write_file(directory / layout.MODEL_INDEX, json.dumps(index, indent=1).encode())
    release.policy.users.write_parquet(directory / layout.MODEL_RULE_ATTRIBUTES)
    if users_path:
        shutil.copyfile(users_path, directory / layout.MODEL_USERS)
    else:
        _write_users(users, user_columns, directory / layout.MODEL_USERS)


def save_model(release: Release, directory: Path) -> None:
    """Write the model files and their checksums, replacing any model saved in `directory`.

    The files are first written to a temporary sibling directory, so that a failure to write leaves
    the earlier model intact. Unrelated files in `directory` are preserved.

    Raises:
        ConfigError: If `directory` is neither new, empty nor a saved model, or if `release` has
            precomputed lists, which the current format cannot store.
    """
    if release.precomputed_lists:
        raise ConfigError(
            "This release was migrated from an earlier format, and cannot be saved.",
            hint="Copy its directory instead.",
        )
    _require_replaceable_directory(directory)
    directory.mkdir(parents=True, exist_ok=True)
    parent = directory.absolute().parent
    with tempfile.TemporaryDirectory(prefix=".nightrec-", dir=parent) as temp_directory:
        staging_directory = Path(temp_directory) / "new"
        write_model(release, staging_directory)
        for name, stored in release.stored_lists.items():
            stored.rows.write_parquet(staging_directory / get_list_path(name), mkdir=True)
        manifest = SavedModelManifest(
            models=dict(release.records),
            sessions=release.session_record,
            checksums=compute_checksums(staging_directory),
        )
        (staging_directory / layout.SAVED_MODEL_MANIFEST).write_bytes(manifest.to_bytes())
        for staged_path in sorted(staging_directory.iterdir()):
            target_path = directory / staged_path.name
            if target_path.is_dir():  # A rename cannot replace a directory that has entries.
                target_path.rename(Path(temp_directory) / staged_path.name)
            staged_path.replace(target_path)


def write_parquet_batches(
    batches: Iterable[pl.DataFrame], path: Path, use_dictionary: bool = True
) -> None:
    """Write frames with equal schemas to one Parquet file, consuming one frame at a time.

    Args:
        batches: At least one frame.
        path: The file to write.
        use_dictionary: Whether to use dictionary encoding, which suits repeated values.
    """
    tables = (batch.to_arrow(compat_level=pl.CompatLevel.oldest()) for batch in batches)
    table = next(tables)
    with parquet.ParquetWriter(
        path, table.schema, compression="zstd", use_dictionary=use_dictionary
    ) as writer:
        writer.write_table(table)
        for table in tables:
            writer.write_table(table)


def _require_replaceable_directory(directory: Path) -> None:
    if not directory.exists() or (directory / layout.SAVED_MODEL_MANIFEST).is_file():
        return
    if directory.is_file() or any(directory.iterdir()):
        raise ConfigError(f"{directory} holds other files.", hint="Name a new or empty directory.")


def _extract_shared_state(release: Release) -> SharedState:
    no_users = replace(release.fold.users.take(slice(0)), rating=None, attributes={})
    return SharedState(
        fold=replace(release.fold, users=no_users),
        policy=replace(release.policy, users=release.policy.users.clear()),
        as_of=release.as_of,
    )


def _write_file(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _write_users(users: UserBatch, user_columns: dict[str, Any], path: Path) -> None:
    event_count = max(len(users.item), 1)
    users_per_row_group = max(_EVENTS_PER_ROW_GROUP * len(users) // event_count, 1)
    batches = (
        _build_user_rows(users, user_columns, rows)
        for rows in split_into_slices(len(users), users_per_row_group)
    )
    write_parquet_batches(batches, path, use_dictionary=False)


def _build_user_rows(users: UserBatch, user_columns: dict[str, Any], rows: slice) -> pl.DataFrame:
    """Return the slice `rows` of `user_columns`, plus one list column per event field."""
    indptr = users.indptr[rows.start : rows.stop + 1]
    offsets = indptr - indptr[0]
    event_columns = {}
    for name in users.stored_event_fields:
        values = getattr(users, name)[indptr[0] : indptr[-1]]
        event_columns[name] = pl.Series(pa.LargeListArray.from_arrays(offsets, values))
    table = pl.DataFrame({name: values[rows] for name, values in user_columns.items()})
    return table.with_columns(**event_columns)
