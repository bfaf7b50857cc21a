"""An Optuna study whose journal is persisted in the store."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from nightrec.schemas import ConfigError, layout
from nightrec.tasks.runtime import Run
from nightrec.tasks.store.temp_directories import TempDirectory
lazy from nightrec.recmodels import GraphBOSampler


def create_conflict_error(study_name: str) -> ConfigError:
    """Return the error for a concurrent write to the study `study_name`."""
    return ConfigError(
        f"Another run is tuning {study_name}.", hint="Let it finish, or raise tuning.parallel."
    )


@contextlib.contextmanager
def open_study(run: Run, name: str, save: bool = False) -> Iterator[optuna.Study]:
    """Yield a local copy of the study `name`, creating the study if absent.

    Args:
        run: Provides the store and the sampler's seed.
        name: The study's name.
        save: Whether to write the whole journal back after the block, in one conditional write.

    Raises:
        ConfigError: If `save` is set and a concurrent run has changed the journal.
    """
    key = layout.get_journal_key(name)
    stored = run.store.fetch(key)
    sampler = GraphBOSampler(run.config.seed)
    with _silence_optuna(), TempDirectory() as directory:
        journal_path = Path(directory) / "journal"
        journal_path.write_bytes(stored.data if stored else b"")
        yield optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(journal_path))),
            sampler=sampler,
            study_name=name,
            direction="maximize",
            load_if_exists=True,
        )
        if not save:
            return
        journal = journal_path.read_bytes()
        is_written = run.store.compare_and_swap(key, journal, stored.version if stored else None)
        if not is_written and run.store.read(key) != journal:  # A retried write may have succeeded.
            raise create_conflict_error(name)


@contextlib.contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)
