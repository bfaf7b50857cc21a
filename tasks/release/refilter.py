"""Applying the newest tables, and optionally new rules, to a stored release without training."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import polars as pl
from pyarrow import parquet
from pydantic import ValidationError

from nightrec.recmodels.data import AttributeTables, Catalogue
from nightrec.recmodels.evaluation import concentration
from nightrec.recmodels.evaluation.heuristics import count_heuristic_effects
from nightrec.recmodels.rules.notes import describe_unused_settings
from nightrec.recmodels.serving import release_files
from nightrec.recmodels.serving.loading import attach_stored_lists, read_models
from nightrec.recmodels.serving.model_writer import write_model
from nightrec.recmodels.serving.published_users import list_active_user_ids
from nightrec.recmodels.serving.recommender import Recommender
from nightrec.recmodels.serving.refilter import Refilter, select_applicable_rules
from nightrec.recmodels.serving.release import Release
from nightrec.schemas import Config, ConfigError, Manifest, StoreError, columns, layout
from nightrec.schemas.checks import Check, CheckKind
from nightrec.schemas.config import RecommenderConfig, UsersConfig
from nightrec.schemas.errors import RefusedError
from nightrec.schemas.heuristics import Concentration
from nightrec.schemas.hints import Command
from nightrec.schemas.refilter import RefilterRecord
from nightrec.tasks.dataset.release_config import dump_release_config
from nightrec.tasks.dataset.table_history import TableHistory
from nightrec.tasks.event_store.removals import Exclusions
from nightrec.tasks.release import validity
from nightrec.tasks.release.refilter_tables import RefilterTableWriter
from nightrec.tasks.release.upload import upload_release
from nightrec.tasks.report.release_report import render_report
from nightrec.tasks.runtime import Run
from nightrec.tasks.store import releases
from nightrec.tasks.store.temp_directories import TempDirectory

_RULE_SECTIONS = ("lists", "shelves", "items", "users")
_CONCENTRATION_BATCH_ROWS = 1_000_000
_TRAINING_NOTE_PREFIX = "At training: "


def refilter_release(
    run: Run, release_id: str, config: RecommenderConfig | None, snapshot_keys: Mapping[str, str]
) -> Manifest | None:
    """Write a release with the models of `release_id` that obeys newer tables and rules.

    The pointer is not moved. The caller must be registered as a writer of the store, so that an
    erasure that starts meanwhile is run again on the new release.

    Args:
        run: Provides the store, and the config that names the tables' columns.
        release_id: The release to revise, of any format. It stays in the store.
        config: The config whose rules apply. None applies the release's own rules.
        snapshot_keys: The snapshot to apply of each table in `run.config`.

    Returns:
        The new release's manifest, or None if it would give the same lists as `release_id`, both
        in its files and from Python.

    Raises:
        ConfigError: If a rule needs training, or reads a column that the config does not provide.
        DataError: If the release is corrupt, or a snapshot lacks a column that a rule reads.
        RefusedError: If the new lists fail a validity check. Nothing is written.
        StoreError: If an unfinished erasure has left its users in the release or a snapshot.
    """
    source_id = releases.get_newest_revision(run.store, release_id)
    with releases.open_release_directory(run.store, source_id) as source_directory:
        return _write_refilter(run, source_directory, config, snapshot_keys)


def _write_refilter(
    run: Run,
    source_directory: Path,
    config: RecommenderConfig | None,
    snapshot_keys: Mapping[str, str],
) -> Manifest | None:
    _, source = release_files.verify_release(source_directory)
    previous = read_models(source_directory, source)
    rules_config, notes = _merge_configs(run.config, previous.policy.setup, config)
    tables = TableHistory(replace(run, config=rules_config, as_of=source.as_of), snapshot_keys)
    item_ids = previous.fold.catalogue.ids
    item_table = tables.build_current_item_table(item_ids)
    if config:
        notes += describe_unused_settings(rules_config, item_ids, AttributeTables(item_table))
    for note in notes:
        logging.getLogger("nightrec.refilter").warning("%s", note)
    catalogue = _update_catalogue(
        previous.fold.catalogue, item_table, uses_own_rules=config is None
    )
    policy = tables.build_policy(previous.fold)
    refilter = Refilter.from_tables(previous, catalogue, policy)
    if not refilter.has_new_inputs():
        return None
    _require_no_erased_user(run, refilter)

    with TempDirectory() as temp_directory:
        directory = Path(temp_directory)
        writer = RefilterTableWriter(refilter, source_directory, directory, run.compute)
        writer.write_tables()
        if not writer.changes and not refilter.changes_query_results():
            return None
        checks = _require_valid_lists(source, refilter.release, writer.counts)
        record = RefilterRecord(
            source=source.id, rules="config" if config else "release", changes=writer.changes
        )
        manifest = _build_manifest(source, record, rules_config, tables.current_keys, checks)
        manifest.inputs.unfit_values = tables.count_unfit_values(policy)
        manifest.users_without_list = len(writer.counts.users_without_list)
        manifest.heuristics = count_heuristic_effects(refilter.release.fold, rules_config.lists)
        manifest.concentration = _measure_concentration(refilter.release, directory)
        notes += validity.describe_missing_lists(checks, manifest.users_without_list)
        manifest.notes = [
            _describe_refilter(record),
            *notes,
            *writer.notes,
            *_get_training_notes(source),
        ]
        manifest.id = releases.reserve_refilter_id(run.store, source.id)
        is_current_format = source.format_version == layout.RELEASE_VERSION
        users_path = source_directory / layout.MODEL_USERS if is_current_format else None
        write_model(refilter.release, directory, users_path)
        _write_report(run, manifest, refilter.release, directory)
        # The model files are copies, so the users of one row group suffice to verify them.
        user_ids = list_active_user_ids(previous.fold, policy).head()
        return upload_release(run, manifest, directory, user_ids)


def _merge_configs(
    current: Config, trained: RecommenderConfig, rules: RecommenderConfig | None
) -> tuple[Config, list[str]]:
    """Return the config of the new release, and notes on the rules that it cannot apply.

    The tables' columns are those of `current`, because the snapshots were taken under it. The list
    rules are those of `rules`, or else of `trained`, which also provides all other settings.

    Raises:
        ConfigError: If a rule needs training, or a table or column that `current` lacks.
    """
    lists, shelves, notes = select_applicable_rules(trained, rules or trained)
    rule_users = (rules or trained).users
    defaults = rule_users.defaults if rule_users else {}
    users = current.users.model_copy(update={"defaults": defaults}) if current.users else None
    if not current.user_table:
        users = UsersConfig(defaults=defaults) if defaults else None
    log_columns = dict(trained.logs) | {"context": (rules or trained).logs.context}
    sections = dict(trained) | {
        "lists": lists,
        "shelves": shelves,
        "logs": current.logs.model_copy(update=log_columns),
        "items": current.items,
        "users": users,
    }
    try:
        RecommenderConfig(**sections)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ConfigError(
            f"The release's rules cannot be applied: {cause}.",
            hint="Restore that part of the config.",
        ) from None
    return current.model_copy(update=sections), notes


def _update_catalogue(
    catalogue: Catalogue, item_table: pl.DataFrame | None, uses_own_rules: bool
) -> Catalogue:
    """Return `catalogue` with the titles, categories and availability in `item_table`.

    The rankers' features keep the values that the models were trained with. An item that is new in
    the table has no weights, and is not added.
    """
    newest = Catalogue.from_table(catalogue.ids, item_table)
    column_names = [] if item_table is None else item_table.columns
    changes: dict[str, Any] = {}
    if columns.TITLE in column_names:
        changes["titles"] = newest.titles
    if columns.CATEGORY in column_names:
        changes["categories"] = newest.categories
    # Removing items.available from the config does not restock the items of an earlier release.
    if columns.AVAILABLE in column_names or not uses_own_rules:
        changes["available"] = newest.available
        changes["has_availability"] = newest.has_availability
    return replace(catalogue, **changes)


def _require_no_erased_user(run: Run, refilter: Refilter) -> None:
    """Raise `StoreError` if the new release would have a user whose erasure is recorded."""
    if Exclusions.from_store(run.config, run.store).find_erased_ids(refilter.known_user_ids):
        raise StoreError(
            "An erasure has not yet removed its users from the release or the user table.",
            hint=t"Wait for it to finish, or run {Command('forget')} again.",
        )


def _require_valid_lists(
    source: Manifest, release: Release, counts: validity.ListCounts
) -> list[Check]:
    """Return the validity checks of `release`, or raise `RefusedError` if one fails."""
    checks = [validity.check_main_list(counts, release)]
    checks += [validity.check_shelf(counts, release, name) for name in release.shelves]
    if failures := " ".join(check.detail for check in checks if not check.passed):
        raise RefusedError(
            f"{source.id} is not refiltered, since the result fails the validity check. {failures}"
        )
    return checks


def _describe_refilter(record: RefilterRecord) -> str:
    rules = "the config's rules" if record.rules == "config" else "its own rules"
    return (
        f"This is {record.source}, refiltered with newer tables under {rules} and without "
        f"training. {record.format_summary()} The metrics, and all gate checks but validity, are "
        f"those of the original release, {layout.get_base_id(record.source)}."
    )


def _get_training_notes(source: Manifest) -> list[str]:
    """Return the notes of the trained release, marked as such, since they may be outdated."""
    if source.refilter:
        return [note for note in source.notes if note.startswith(_TRAINING_NOTE_PREFIX)]
    return [_TRAINING_NOTE_PREFIX + note for note in source.notes]


def _build_manifest(
    source: Manifest,
    record: RefilterRecord,
    config: Config,
    snapshot_keys: dict[str, str],
    validity_checks: list[Check],
) -> Manifest:
    """Return a copy of `source`, with its id, that describes the refilter in `record`."""
    new_checks = {check.subject: check for check in validity_checks}
    checks = [
        new_checks[check.subject] if check.kind == CheckKind.VALIDITY else check
        for check in source.verdict.checks
        if check.subject in new_checks
    ]
    sections = dump_release_config(config)
    inputs = {
        "snapshots": snapshot_keys,
        "late_snapshots": [],
        "context_columns": config.logs.context,
        "config": source.inputs.config | {name: sections[name] for name in _RULE_SECTIONS},
    }
    fields = {
        "format_version": layout.RELEASE_VERSION,
        "created": datetime.now(UTC),
        "refilter": record,
        "verdict": source.verdict.model_copy(update={"checks": checks}),
        "inputs": source.inputs.model_copy(update=inputs),
        "shelves": {name: source.shelves[name] for name in config.shelves},
        "checksums": {},
    }
    return source.model_copy(update=fields)


def _measure_concentration(release: Release, directory: Path) -> dict[str, Concentration]:
    """Measure the main list and the fallback of `release`, which are written in `directory`."""
    config = release.policy.setup
    fallback = pl.read_parquet(directory / layout.FALLBACK, n_rows=config.lists.length)
    has_categories = bool(config.items and config.items.category)
    path = directory / layout.RECOMMENDATIONS
    with parquet.ParquetFile(path, read_dictionary=[columns.ITEM]) as file:
        batches = file.iter_batches(_CONCENTRATION_BATCH_ROWS, columns=[columns.ITEM])
        listed_ids: dict[str, Iterable[pl.Series]] = {
            concentration.USER_LISTS: (pl.Series(columns.ITEM, batch[0]) for batch in batches),
            concentration.FALLBACK: [fallback[columns.ITEM]],
        }
        return concentration.measure_concentration(release.fold, listed_ids, has_categories)


def _write_report(run: Run, manifest: Manifest, release: Release, directory: Path) -> None:
    if run.config.report.sample_users:  # Only their examples show published rows.
        release = attach_stored_lists(release, directory)
    page = render_report(manifest, Recommender.from_release(release), None, run.config.report)
    (directory / layout.REPORT).write_text(page, "utf-8")
