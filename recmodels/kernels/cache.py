"""A disk cache for kernels, keyed by the code and the constants that they depend on.

numba's built-in cache checks only the file that defines a kernel, although the machine code also
embeds the kernel's callees, global constants and named tuple layouts from other files. numba's
public hook, the cache locator, is process-wide and is read at decoration time, before later callees
exist. So this module extends the index key of `FunctionCache`, and pyproject.toml caps numba's
version.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.core.caching import FunctionCache
from numba.extending import is_jitted

# numba implements these itself, and its cache already depends on numba's version.
_LIBRARY_NAMES = sys.stdlib_module_names | {"llvmlite", "numba", "numpy", "scipy"}
_SCALAR_TYPES = (Number, str, bytes, Enum, np.generic, np.dtype, types.Type)


class KernelCache(FunctionCache):
    """numba's cache for one kernel, with a digest of the kernel's dependencies in each key."""

    def __init__(self, function: Callable, extension_module: str) -> None:
        """Locate the cache of `function`.

        Args:
            function: The kernel's Python function.
            extension_module: The name of a module whose operator overloads any kernel may use
                implicitly.

        Raises:
            RuntimeError: If no cache directory is writable.
        """
        super().__init__(function)
        self._function = function
        self._extension_digest = _hash_module_source(extension_module)

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        description = [
            self._extension_digest,
            *_describe_tuple_fields(getattr(signature, "args", signature)),
            *_describe_function(self._function, set()),
        ]
        digest = hashlib.sha256(repr(description).encode()).hexdigest()
        return *super()._index_key(signature, codegen), digest


def _describe_tuple_fields(argument_types: Any) -> Iterator[object]:
    """Yield the field order of named tuples in `argument_types`, which numba's cache key omits."""
    for argument_type in argument_types:
        if isinstance(argument_type, types.BaseTuple):
            yield getattr(argument_type, "fields", None)
            yield from _describe_tuple_fields(argument_type)


def _describe_function(function: Any, visited: set[object]) -> Iterator[object]:
    """Yield the bytecode of `function` and the referenced values, without line numbers."""
    names: list[str] = []
    for code in _walk_code(function.__code__):
        names.extend(code.co_names)
        yield code.co_code, code.co_names, code.co_varnames
        for constant in code.co_consts:
            is_docstring = isinstance(constant, str) and constant == function.__doc__
            if not is_docstring:
                yield from _describe_value(constant, [], visited)
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    values.extend(cell.cell_contents for cell in function.__closure__ or ())
    values.append(function.__defaults__)
    for value in values:
        yield from _describe_value(value, names, visited)


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _describe_value(value: Any, names: list[str], visited: set[object]) -> Iterator[object]:
    """Yield a description of `value` that is deterministic across processes.

    Args:
        value: A constant, module, class or callable that a kernel refers to.
        names: The attribute names in the referring function, which select from a module.
        visited: The definitions already described, so that the recursion terminates.
    """
    if isinstance(value, _SCALAR_TYPES):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, frozenset | set):
        yield sorted(map(repr, value))
    elif isinstance(value, tuple):
        yield len(value), getattr(value, "_fields", None)
        for element in value:
            yield from _describe_value(element, names, visited)
    elif isinstance(value, ModuleType):
        yield from _describe_module(value, names, visited)
    elif callable(value):
        yield from _describe_callable(value, visited)
    else:
        yield type(value).__name__


def _describe_module(
    module: ModuleType, names: list[str], visited: set[object]
) -> Iterator[object]:
    """Yield the name of `module` and, for a non-library module, the attributes in `names`."""
    yield module.__name__
    if _is_library_module(module.__name__):
        return
    for name in names:
        if name in vars(module) and (module, name) not in visited:
            # Modules may import each other. Another function may select other names.
            visited.add((module, name))
            yield from _describe_value(getattr(module, name), names, visited)
            visited.remove((module, name))


def _describe_callable(value: Any, visited: set[object]) -> Iterator[object]:
    definition = inspect.unwrap(value)
    module_name = getattr(definition, "__module__", None) or "builtins"
    yield module_name, getattr(definition, "__name__", None)
    if _is_library_module(module_name) or id(value) in visited:
        return
    visited.add(id(value))
    if is_jitted(value):
        yield from _describe_value(tuple(sorted(value.targetoptions.items())), [], visited)
    elif hasattr(definition, "_fields"):
        yield definition._fields, repr(definition._field_defaults)
    else:
        # The implementation of an overloaded function cannot be reached from its stub.
        yield _hash_module_source(module_name)
    if isinstance(definition, FunctionType):
        yield from _describe_function(definition, visited)


def _is_library_module(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARY_NAMES


@cache
def _hash_module_source(module_name: str) -> str:
    path = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
