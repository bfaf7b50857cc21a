"""Synchronisation of each export target with the live release."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from nightrec.recmodels.serving import release_files
from nightrec.schemas import Config, NightrecError
from nightrec.schemas.errors import DatabaseError, UnfinishedError
from nightrec.schemas.hints import Command
from nightrec.schemas.sources import ExportConfig
from nightrec.tasks.export import postgres, redis_hashes
from nightrec.tasks.export.tables import ExportTable, get_table_files, list_tables
from nightrec.tasks.store import Store, pointer, releases
from nightrec.tasks.store.documents import EXPORT_STATE


class ExportTarget(Protocol):
    """A database that serves one release. Only objects that nightrec created are modified."""

    def has_release(self, release: str, table_names: list[str]) -> bool:
        """Return whether the target serves `release` with all of `table_names`."""

    def lock(self) -> AbstractContextManager[None]:
        """Return a context manager for mutual exclusion of exports to this target."""

    def write_release(self, release: str, tables: list[ExportTable]) -> None:
        """Write `tables`, and switch readers to `release` atomically by the end of `lock`."""

    def delete_stale_data(self) -> None:
        """Delete the data of earlier releases and interrupted exports, or raise on failure."""


_TARGET_OPENERS: dict[str, Callable[[ExportConfig], AbstractContextManager[ExportTarget]]] = {
    "postgres": postgres.open_target,
    "redis": redis_hashes.open_target,
}


class ExportResult(NamedTuple):
    """The result of one export: the exported release id, or the error."""

    name: str
    release: str | None
    error: NightrecError | None = None


def export_live(config: Config, store: Store, force: bool = False) -> list[ExportResult]:
    """Export the live release to each of `config.exports`, continuing after a failed export.

    Args:
        config: Specifies the exports.
        store: Contains the live release.
        force: Whether to rewrite an export that already has the live release.

    Returns:
        One result for each export. A result has no error only if its target contains the live
        release and no data of any other release, which an erasure requires.
    """
    if not pointer.read_pointer(store):
        return []
    results = []
    for name, export in config.exports.items():
        try:
            results.append(ExportResult(name, _update_target(store, export, force)))
        except NightrecError as error:
            results.append(ExportResult(name, None, error))
    if results:
        exported = {result.name: result.release for result in results}
        EXPORT_STATE.update(store, lambda state: setattr(state, "exported", exported))
    return results


def is_serving(store: Store, export: ExportConfig, release: str) -> bool:
    """Return whether the target of `export` serves all tables of `release`. This is read-only.

    Raises:
        NightrecError: If the target cannot be queried.
    """
    with _TARGET_OPENERS[export.kind](export) as target:
        return _has_release(target, store, release)


def describe_failures(results: list[ExportResult]) -> str:
    """Format an error message for the failed exports in `results`, or "" if none failed."""
    return " ".join(
        f"The export {result.name} failed. {result.error}" for result in results if result.error
    )


def require_success(results: list[ExportResult], summary: str = "", result: object = None) -> None:
    """Raise `UnfinishedError` if any of `results` has an error.

    Args:
        results: The return value of `export_live`.
        summary: A prefix for the error message that describes the caller's completed work.
        result: The caller's result, which is attached to the error.
    """
    if failures := describe_failures(results):
        raise UnfinishedError(
            f"{summary} {failures}".lstrip(),
            result,
            state_name="ExportFailed",
            hint=t"To repeat it, run {Command('export')}.",
        )


def _has_release(target: ExportTarget, store: Store, release: str) -> bool:
    table_names = list(get_table_files(releases.read_manifest(store, release)))
    return target.has_release(release, table_names)


def _update_target(store: Store, export: ExportConfig, force: bool) -> str:
    """Synchronize the target of `export` with the live release, and return the release id.

    The export is repeated if the pointer changes while it runs.
    """
    written_release = None
    with _TARGET_OPENERS[export.kind](export) as target:
        while True:
            release = pointer.require_pointer(store).release
            if not force and _has_release(target, store, release):
                target.delete_stale_data()
                return release
            if release == written_release:
                raise DatabaseError(
                    f"The database in {export.url_env} lost a part of {release} as soon as it was "
                    "written.",
                    hint="Check its memory, and that nothing else writes under the prefix "
                    f"{export.prefix!r}.",
                )
            with target.lock():
                # Read under the lock, so that a slow export cannot restore an older release.
                written_release = pointer.require_pointer(store).release
                with releases.open_release_directory(store, written_release) as directory:
                    tables = list_tables(*release_files.verify_release(directory))
                    target.write_release(written_release, tables)
            force = False
