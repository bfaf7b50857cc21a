"""Digests of the code that computes results: nightrec's sources, its libraries and member plugins.

A version number is insufficient, since a patch or an editable install leaves the version unchanged.
Digests contain no absolute paths, so equal installs on two machines have equal digests.
"""

import ast
import contextlib
import hashlib
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from nightrec.recmodels.members.registry import ENTRY_POINT_GROUP

LIBRARIES = (
    "nightrec",
    "lightgbm",
    "numba",
    "numpy",
    "optuna",
    "polars",
    "scikit-learn",
    "scipy",
    "torch",
)
_NAMESPACE = "nightrec"
_CORE_PACKAGES = ("nightrec.flows", "nightrec.recmodels", "nightrec.schemas", "nightrec.tasks")
# The import names that a plugin's digest leaves to CORE_VERSIONS.
_COVERED_PACKAGES = sys.stdlib_module_names | {*LIBRARIES, "sklearn", *_CORE_PACKAGES}
_DIGEST_LENGTH = 16


def _list_package_files(package_name: str) -> dict[str, Path]:
    """Return the files of the top-level `package_name` by relative path, excluding caches."""
    spec = None
    with contextlib.suppress(ValueError):  # `__main__` has no spec.
        spec = find_spec(package_name)
    if spec is None:
        return {}
    if spec.submodule_search_locations is None:
        return {package_name: Path(spec.origin)} if spec.origin else {}
    files = {}
    for directory in map(Path, spec.submodule_search_locations):
        for path in directory.rglob("*"):
            parts = path.relative_to(directory).parts
            if not any(part.startswith((".", "__pycache__")) for part in parts):
                files["/".join([package_name, *parts])] = path
    return {name: path for name, path in files.items() if path.is_file()}


def _hash_files(files: dict[str, Path]) -> str:
    return _hash_entries(
        (name, hashlib.sha256(path.read_bytes()).hexdigest()) for name, path in files.items()
    )


def _hash_entries(entries: Iterable[tuple[str, str]]) -> str:
    return hashlib.sha256(repr(sorted(entries)).encode()).hexdigest()[:_DIGEST_LENGTH]


# Read at import, so that a long-lived process such as a Dask worker reports the code that it has
# loaded, and not what was installed since.
CORE_VERSIONS = {name: metadata.version(name) for name in LIBRARIES} | {
    name: _hash_files(_list_package_files(name)) for name in _CORE_PACKAGES
}


@cache
def get_plugin_digests() -> dict[str, str]:
    """Return a digest of the code of each installed plugin, by member name.

    The files are read once in a process, so call this function when the plugins are first loaded.
    """
    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if not entry_points:
        return {}
    owners = metadata.packages_distributions()
    return {point.load().name: _hash_plugin(point, dict(owners)) for point in entry_points}


def _hash_plugin(entry_point: metadata.EntryPoint, owners: dict[str, list[str]]) -> str:
    """Hash the packages of the plugin at `entry_point`, and the imported packages.

    Args:
        entry_point: The plugin's entry point.
        owners: The names of the distributions that provide each top-level package.
    """
    assert entry_point.dist
    plugin_name = entry_point.dist.name
    digests = {f"distribution {plugin_name}": entry_point.dist.version}
    pending = {_get_top_level_name(entry_point.module)}
    pending.update(name for name, names in owners.items() if names == [plugin_name])
    while pending:
        package_name = pending.pop()
        if package_name in _COVERED_PACKAGES or package_name in digests:
            continue
        distributions = [metadata.distribution(name) for name in owners.get(package_name, ())]
        if distributions and all(
            _is_library(distribution, plugin_name) for distribution in distributions
        ):
            digests[package_name] = _hash_records(distributions)
        else:
            files = _list_package_files(package_name)
            digests[package_name] = _hash_files(files)
            pending.update(_find_imported_packages(files.values()))
    return _hash_entries(digests.items())


def _is_library(distribution: metadata.Distribution, plugin_name: str) -> bool:
    """Return whether `distribution` is a dependency whose RECORD file describes its sources."""
    directory_info = getattr(distribution.origin, "dir_info", None)
    return distribution.name != plugin_name and not getattr(directory_info, "editable", False)


def _hash_records(distributions: list[metadata.Distribution]) -> str:
    """Hash the versions and RECORD checksums of `distributions`, without reading their files."""
    entries = []
    for distribution in distributions:
        entries.append((distribution.name, distribution.version))
        for file in distribution.files or ():
            # A script's first line holds the path of its interpreter.
            if file.suffix == ".py" and file.hash and ".." not in file.parts:
                entries.append((str(file), file.hash.value))
    return _hash_entries(entries)


def _find_imported_packages(paths: Iterable[Path]) -> Iterator[str]:
    """Yield the top-level name of every absolute import in `paths`, including local imports."""
    for path in paths:
        if path.suffix != ".py":
            continue
        with contextlib.suppress(SyntaxError):  # Such a file is data, since it cannot be imported.
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (_get_top_level_name(alias.name) for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    for alias in node.names:
                        yield _get_top_level_name(f"{node.module}.{alias.name}")


def _get_top_level_name(module_name: str) -> str:
    """Return the first part of `module_name`, or the first two inside nightrec's namespace."""
    parts = module_name.split(".")
    return ".".join(parts[:2]) if parts[0] == _NAMESPACE else parts[0]
