"""The result cache: tasks' results, keyed by a digest of all their inputs.

Tasks exchange `CachedResult` references, not values. A reference records the producing call, so a
deleted or corrupt stored result can be recomputed at any time.
"""

import dataclasses
import hashlib
import inspect
import json
import uuid
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_type_hints
from weakref import WeakValueDictionary

from prefect.futures import PrefectFuture
from pydantic_core import to_jsonable_python

from nightrec.recmodels.data import codec
from nightrec.schemas import StoreError
from nightrec.schemas.manifest import TaskTiming
from nightrec.tasks.runtime import cache_files, code_version, limits, progress
from nightrec.tasks.runtime.memory_cache import MemoryCache
from nightrec.tasks.runtime.run import Run

# What happens to a stored result when its run ends. A tombstone is an empty file: later runs count
# the result as cached, and compute it again only if they load it.
type RetentionPolicy = Literal["keep", "tombstone", "delete"]

_memory_cache = MemoryCache()
_unpickled_references: WeakValueDictionary[str, CachedResult] = WeakValueDictionary()


class CachedResult[Value]:
    """A reference to the result of a pure function, created by `compute_cached`.

    Attributes:
        key: The result's key in the cache.
        timing: The computation's duration, and whether the result was reused.
        retention: What happens to the stored result when the run ends.
    """

    key: str
    timing: TaskTiming

    def __init__(
        self,
        function: Callable[..., Value],
        arguments: tuple[Any, ...],
        *,
        by_content: bool = False,
        retention: RetentionPolicy = "keep",
        is_large: bool = False,
        is_reusable: Callable[[Value], bool] | None = None,
    ) -> None:
        self.retention = retention
        self._function = function
        self._arguments = arguments
        self._by_content = by_content
        self._is_large = is_large
        self._is_reusable = is_reusable
        self._identity = uuid.uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_reference, (vars(self),)

    def __dask_tokenize__(self) -> str:
        return self._identity

    def load(self, run: Run) -> Value:
        """Return the value from memory or from the store, or recompute the value on a cache miss.

        Raises:
            StoreError: If a result that is keyed by content no longer has the same content.
        """
        with _memory_cache.get_key_lock(self.key):
            value = self._read_result(run)
            if value is None:
                value, key = self._compute_result(run)
                if self._by_content and key != self.key:
                    raise StoreError(
                        "The store changed while this run was reading it.", hint="Run again."
                    )
        return value

    def _read_result(self, run: Run) -> Value | None:
        value = _memory_cache.get(self.key)
        if value is not None:
            return value
        if self._is_large:
            _memory_cache.evict_large_entry()
        arrays = cache_files.read_arrays(run.store, self.key)
        if arrays is None:
            return None
        value = codec.validate_tree(self._get_value_type(), codec.from_arrays(arrays))
        self._cache_in_memory(self.key, value, arrays)
        return value

    def _get_value_type(self) -> Any:
        """Return the class of a classmethod, or else the function's return annotation."""
        owner_class = getattr(self._function, "__self__", None)
        return owner_class or get_type_hints(self._function)["return"]

    def _compute_result(self, run: Run) -> tuple[Value, str]:
        """Call the function, cache the result, and return the result and the cache key."""
        options = {}
        if "compute" in inspect.signature(self._function).parameters:
            options["compute"] = run.task_compute
        value = self._function(*resolve_references(run, self._arguments), **options)
        arrays = codec.to_arrays(value)[0]
        key = self.key
        if self._by_content:
            key = f"{type(value).__name__}-{cache_files.hash_arrays(arrays)}"
        elif self._is_reusable and not self._is_reusable(value):
            key += f"-{uuid.uuid4().hex}"  # No later run finds it, or anything derived from it.
        cache_files.write_arrays(run.store, key, arrays)
        self._cache_in_memory(key, value, arrays)
        return value, key

    def _cache_in_memory(self, key: str, value: Value, arrays: codec.Arrays) -> None:
        size_bytes = getattr(value, "nbytes", 0) or sum(array.nbytes for array in arrays.values())
        _memory_cache.put(key, value, size_bytes, self._is_large)


def _unpickle_reference(state: dict[str, Any]) -> CachedResult:
    """Restore a reference from `state`, interned per process so that inputs are not duplicated."""
    reference = CachedResult.__new__(CachedResult)
    vars(reference).update(state)
    return _unpickled_references.setdefault(reference._identity, reference)


def compute_cached[Value](
    run: Run,
    function: Callable[..., Value],
    *args: Any,
    key_parts: Any = None,
    by_content: bool = False,
    retention: RetentionPolicy = "keep",
    memory_share: float = 0,
    is_large: bool = False,
    is_reusable: Callable[[Value], bool] | None = None,
) -> CachedResult[Value]:
    """Call the pure `function` unless the result is cached, and return a `CachedResult`.

    Args:
        run: Provides the store, and the thread budget for a function with a `compute` parameter.
        function: A classmethod that builds its class, or a function with a return annotation.
        *args: The arguments. Each `CachedResult` in `args` is resolved to a value.
        key_parts: The inputs of the cache key, if the result depends on only a part of `args`.
        by_content: Whether to always compute the result and key the result by content hash, so that
            downstream results are reused while the content is unchanged.
        retention: What happens to the stored result when the run ends.
        memory_share: The fraction of available memory, from 0 to 1, that the call reserves.
        is_large: Whether the result grows with the log. Only one such result stays in memory.
        is_reusable: Returns whether later runs may reuse a value. Default: always reusable.
    """
    reference = CachedResult(
        function,
        args,
        by_content=by_content,
        retention=retention,
        is_large=is_large,
        is_reusable=is_reusable,
    )
    compute = run.task_compute
    reference.key = ""
    if not by_content:
        digest = compute_digest_with_code(
            function.__qualname__, key_parts or args, vars(compute), length=32
        )
        reference.key = f"{function.__name__}-{digest}"
        if cache_files.is_cached(run.store, reference.key):
            reference.timing = TaskTiming(name="", seconds=0, peak_mb=0, reused=True)
            return reference
    with limits.reserve_resources(compute.threads, memory_share), limits.measure_task() as timing:
        progress.mark_started()
        reference.key = reference._compute_result(run)[1]
    reference.timing = timing
    return reference


def resolve_references(run: Run, value: Any) -> Any:
    """Replace each `CachedResult` in `value` by its result, recursing into dicts, lists, tuples."""
    if isinstance(value, dict):
        return {name: resolve_references(run, element) for name, element in value.items()}
    if type(value) in (list, tuple):
        return type(value)(resolve_references(run, element) for element in value)
    return value.load(run) if isinstance(value, CachedResult) else value


def compute_digest(*parts: Any, length: int = 12) -> str:
    """Hash settings, references, futures and member classes into `length` hexadecimal digits."""
    text = json.dumps(parts, default=_convert_to_json)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def compute_digest_with_code(*parts: Any, length: int = 12) -> str:
    """Hash `parts` with nightrec's code and libraries, to form the key of a reusable result."""
    return compute_digest(code_version.CORE_VERSIONS, *parts, length=length)


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, type):
        member_class: Any = value
        plugin_digest = code_version.get_plugin_digests().get(member_class.name)
        return member_class.name, member_class.version, plugin_digest
    if isinstance(value, CachedResult):
        return value.key
    if isinstance(value, PrefectFuture):
        return str(value.task_run_id)
    if dataclasses.is_dataclass(value):
        return codec.get_fields(value)
    return to_jsonable_python(value)


def free_memory() -> None:
    """Clear the in-memory result cache of this process."""
    _memory_cache.clear()


def delete_results(run: Run, references: Iterable[CachedResult]) -> None:
    """Delete the stored results of `references`, regardless of their retention policy."""
    cache_files.delete_entries(run.store, {reference.key for reference in references})


def apply_retention_policies(run: Run, references: list[CachedResult]) -> None:
    """Delete or tombstone the stored results of `references`, per their retention policy."""
    cache_files.delete_entries(
        run.store,
        {reference.key for reference in references if reference.retention == "delete"},
        {reference.key for reference in references if reference.retention == "tombstone"},
    )
