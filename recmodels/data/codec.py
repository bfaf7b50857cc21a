"""Serialization of dataclasses without pickle: a JSON tree and its arrays, in safetensors format.

A file stores no class names. The reader passes the expected type to `validate_tree`, and that
type's annotations determine the types of the nested values.
"""

import dataclasses
import json
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
import polars as pl
from pydantic import ConfigDict, TypeAdapter
from pydantic_core import to_jsonable_python
from safetensors import numpy as safetensors
from scipy import sparse

PerUser = Annotated[np.ndarray, "per user"]
"""The annotation of a member's field that is an array of shape (users, ...).

Row `i` belongs to `fold.users.ids[i]` of the fold that the member was fitted on. To read the rows
of a batch, index the array by `UserBatch.rows`; `gather_with_fill` does so and handles unknown
users. A release stores these arrays with the user ids, separately from the shared weights, so that
it can load a subset of the users and erase a user.
"""

Arrays = dict[str, np.ndarray]
_TREE_KEY = "tree"


@dataclasses.dataclass(frozen=True)
class _PerUserArray:
    """A wrapper for the value of a field that is annotated as `PerUser`."""

    rows: np.ndarray


class EncodedFile(NamedTuple):
    """The result of `encode`.

    Attributes:
        data: The content of the safetensors file.
        per_user: The `PerUser` arrays that were omitted from `data`, by key.
    """

    data: bytes
    per_user: Arrays


def get_fields(value: Any) -> dict[str, Any]:
    """Return the fields of the dataclass `value` by name, with `PerUser` arrays wrapped."""
    annotations = _get_annotations(value.__class__)
    fields = {}
    for field in dataclasses.fields(value):
        content = getattr(value, field.name)
        is_per_user = annotations[field.name] == PerUser
        fields[field.name] = _PerUserArray(content) if is_per_user else content
    return fields


def encode(root: Any, set_users_apart: bool = False) -> EncodedFile:
    """Serialize `root` to the bytes of a safetensors file. See `to_arrays` for the arguments."""
    arrays, per_user = to_arrays(root, set_users_apart)
    return EncodedFile(safetensors.save(arrays), per_user)


def decode(data: bytes, per_user: Mapping[str, np.ndarray] | None = None) -> Any:
    """Deserialize the result of `encode` to a tree, as `from_arrays` does."""
    return from_arrays(safetensors.load(data), per_user)


def to_arrays(root: Any, set_users_apart: bool = False) -> tuple[Arrays, Arrays]:
    """Flatten `root` to named arrays, including one array that contains the JSON tree.

    Args:
        root: Any nesting of dataclasses, JSON values, pydantic models, arrays, sparse matrices and
            polars series or frames. A value with a `save` method is replaced by the result of
            `save`.
        set_users_apart: Whether to return non-empty `PerUser` arrays separately.

    Returns:
        The shared arrays, and the per-user arrays.
    """
    arrays: Arrays = {}
    per_user: Arrays = {}

    def encode_value(value: Any) -> Any:
        if isinstance(value, _PerUserArray):
            if set_users_apart and len(value.rows):
                return {"$users": _add_array(per_user, value.rows)}
            return value.rows
        if isinstance(value, np.ndarray):
            return {"$array": _add_array(arrays, value)}
        return _decompose_value(value)

    tree = np.frombuffer(json.dumps(root, default=encode_value).encode(), np.uint8)
    return {**arrays, _TREE_KEY: tree}, per_user


def from_arrays(arrays: Arrays, per_user: Mapping[str, np.ndarray] | None = None) -> Any:
    """Restore the result of `to_arrays` as dicts and lists with array, matrix and frame leaves."""

    def decode_node(node: dict[str, Any]) -> Any:
        match node:
            case {"$array": key}:
                return arrays[key]
            case {"$users": key} if per_user:
                return per_user[key]
            case {"$csr": components, "shape": shape}:
                return sparse.csr_array(tuple(components), shape=tuple(shape))
            case {"$frame": ipc_bytes}:
                return pl.read_ipc(ipc_bytes.tobytes())
            case {"$series": ipc_bytes}:
                return pl.read_ipc(ipc_bytes.tobytes()).to_series()
        return node

    return json.loads(arrays[_TREE_KEY].tobytes(), object_hook=decode_node)


def validate_tree[Value](value_type: type[Value], tree: Any) -> Value:
    """Convert a decoded tree to an instance of `value_type`.

    Raises:
        pydantic.ValidationError: If the tree does not match the type's annotations.
    """
    return _get_list_adapter(value_type).validate_python([tree])[0]  # type: ignore[arg-type]


def _add_array(arrays: Arrays, array: np.ndarray) -> str:
    """Store `array` in `arrays` under the next sequential key, and return the key."""
    key = str(len(arrays))
    arrays[key] = np.asarray(array, order="C")
    return key


def _decompose_value(value: Any) -> Any:
    """Convert one level of `value` to JSON values and arrays. The JSON encoder recurses."""
    if isinstance(value, np.generic):
        return value.item()
    if sparse.issparse(value):
        matrix = value.tocsr()
        return {"$csr": [matrix.data, matrix.indices, matrix.indptr], "shape": matrix.shape}
    if isinstance(value, pl.Series | pl.DataFrame):
        frame = pl.DataFrame(value).rechunk()
        # The oldest Arrow layout has no shared buffers, so equal frames give equal bytes.
        ipc_file = frame.write_ipc(None, compression="lz4", compat_level=pl.CompatLevel.oldest())
        tag = "$series" if isinstance(value, pl.Series) else "$frame"
        return {tag: np.frombuffer(ipc_file.getbuffer(), np.uint8)}
    if hasattr(value, "save"):
        return value.save()
    if dataclasses.is_dataclass(value):
        return get_fields(value)
    return to_jsonable_python(value)


@cache
def _get_list_adapter(value_type: Any) -> TypeAdapter:
    # pydantic rejects a config for a plain dataclass, but propagates a container's config.
    return TypeAdapter(list[value_type], config=ConfigDict(arbitrary_types_allowed=True))


@cache
def _get_annotations(dataclass_type: type) -> dict[str, Any]:
    return get_type_hints(dataclass_type, include_extras=True)
