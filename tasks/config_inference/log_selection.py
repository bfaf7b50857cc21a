"""Selection of the log among the files at a path."""

import math
import re
from collections import defaultdict
from dataclasses import replace

import polars as pl

from nightrec.schemas import ConfigError, DataError
from nightrec.schemas.columns import CONFIG_KEYS, normalize_column_name
from nightrec.schemas.config_file import suggest_name
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.config_inference import column_names
from nightrec.tasks.config_inference.file_sample import TableSample, sample_table
from nightrec.tasks.config_inference.role_assignment import ID_ROLES
from nightrec.tasks.readers.chunks import describe_columns
from nightrec.tasks.readers.sources import Source

# The roles that are keys of [logs], in the order in which they are written.
LOG_ROLES = tuple(dict.fromkeys(("user", "item", "time", "time_of_day", *CONFIG_KEYS.values())))
_TARGET_FILE_COUNT = 12
_MAX_FILE_COUNT = 36


def sample_sources(
    sources: list[Source], options: SourceConfig, fixed_roles: dict[str, str]
) -> list[TableSample]:
    """Sample the tables of `sources`, grouping file names that differ only in digits.

    Raises:
        DataError: If no file contains a table.
    """
    sources_by_series = defaultdict(list)
    for source in sources:
        sources_by_series[_mask_numbers(source.name)].append(source)
    files_per_series = max(1, _TARGET_FILE_COUNT // len(sources_by_series))
    selected_sources = []
    for series in sources_by_series.values():
        selected_sources += series[:: math.ceil(len(series) / files_per_series)]
    samples = []
    for source in selected_sources[:_MAX_FILE_COUNT]:
        samples += sample_table(source, options, fixed_roles)
    if not samples:
        raise _build_no_table_error(options.path)
    return _merge_series(samples)


def select_log(samples: list[TableSample], fixed_roles: dict[str, str]) -> TableSample:
    """Return the event log in `samples`, selected by the maximum `_compute_log_sort_key`.

    Raises:
        ConfigError: If no sample has a column of `fixed_roles`.
        DataError: If no sample has a user and an item.
    """
    all_names = [name for sample in samples for name in sample.rows.columns]
    for role, name in fixed_roles.items():
        if normalize_column_name(name) not in map(normalize_column_name, all_names):
            raise ConfigError(
                f"--{role} names `{name}`, which no file has.{suggest_name(name, all_names)} "
                f"{describe_columns(samples[0].rows.columns)}"
            )
    if candidates := list(filter(_has_user_and_item, samples)):
        return max(candidates, key=_compute_log_sort_key)
    sample = max(samples, key=_compute_log_sort_key)
    if sample.columns or sample.rows.width < len(ID_ROLES):
        raise _build_no_table_error(sample.source.name)
    constant_notes = "".join(
        f"`{column.name}` has only one value. "
        for column in sample.role_assignment.columns.values()
        if column.is_constant and any(map(column.score_id, ID_ROLES))
    )
    raise DataError(
        f"Cannot tell which columns of {sample.source.name} are the user and the item. "
        f"{describe_columns(sample.rows.columns)} {constant_notes}Name them with --user and --item."
    )


def is_same_log(sample: TableSample, log: TableSample) -> bool:
    """Return whether `sample` has the columns of `log`, or belongs to the same file series.

    The series is compared because JSON records can omit fields.
    """
    if _mask_numbers(sample.source.name + sample.part) == _mask_numbers(log.source.name + log.part):
        return True
    if log.columns or sample.columns:
        return sample.columns == log.columns and _has_user_and_item(sample)
    required_names = {
        normalize_column_name(log.roles[role]) for role in LOG_ROLES if role in log.roles
    }
    return required_names <= set(map(normalize_column_name, sample.rows.columns))


def locate_log(
    path: str, sources: list[Source], log: TableSample, samples: list[TableSample]
) -> tuple[dict[str, str], str | None]:
    """Return the `path` and `part` config keys that select only the files of `log`.

    Returns:
        The keys, and a warning if the keys omit a file that has the columns of `log`.
    """
    other_samples = [sample for sample in samples if not is_same_log(sample, log)]
    log_series = _mask_numbers(log.source.name)
    other_series = {_mask_numbers(sample.source.name) for sample in other_samples}
    location = {"path": path}
    if log_series in other_series:
        location["part"] = _replace_numbers_by_glob(log.part)
    other_series.discard(log_series)
    if not other_series:
        return location, None

    log_names = [
        source.name for source in sources if _mask_numbers(source.name) not in other_series
    ]
    series_names = [name for name in log_names if _mask_numbers(name) == log_series]
    location["path"] = _build_series_glob(path, series_names)
    omitted_names = [
        sample.source.name
        for sample in samples
        if is_same_log(sample, log) and _mask_numbers(sample.source.name) != log_series
    ]
    if not omitted_names:
        return location, None
    prefix = _find_common_prefix([*series_names, *omitted_names])
    matched_names = {source.name for source in sources if source.name.startswith(prefix)}
    if matched_names <= set(log_names):
        return location | {"path": f"{prefix}*"}, None
    return location, (
        f"This leaves out {omitted_names[0].rpartition('/')[2]}, which has the same columns. If "
        "it is part of the log, move the log's files to a directory of their own."
    )


def _find_common_prefix(names: list[str]) -> str:
    prefix = names[0]
    while not all(name.startswith(prefix) for name in names):
        prefix = prefix[:-1]
    return prefix


def _build_series_glob(path: str, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    directory, _, file_name = names[0].rpartition("/")
    if all(name.rpartition("/")[0] == directory for name in names):
        return f"{directory}/{_replace_numbers_by_glob(file_name)}"
    return path + _replace_numbers_by_glob(names[0].removeprefix(path))


def _merge_series(samples: list[TableSample]) -> list[TableSample]:
    """Concatenate the `samples` of each series, since a column may be constant within one file."""
    groups = defaultdict(list)
    for sample in samples:
        series = _mask_numbers(sample.source.name + sample.part)
        groups[series, str(sample.rows.schema)].append(sample)
    return [
        replace(
            max(group, key=lambda sample: sample.rows.height),
            rows=pl.concat(sample.rows for sample in group),
        )
        for group in groups.values()
    ]


def _has_user_and_item(sample: TableSample) -> bool:
    return all(role in sample.roles for role in ID_ROLES)


def _compute_log_sort_key(sample: TableSample) -> tuple[int, ...]:
    supported_id_count = sum(
        bool(column.score_id(role)) or role in sample.fixed_roles
        for role in ID_ROLES
        if (column := sample.role_assignment.get_column(role))
    )
    return (
        supported_id_count,
        "time" in sample.roles,
        "rating" in sample.roles,
        column_names.is_table_name(sample.file_name, "log"),
        sample.rows.height,
    )


def _mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _replace_numbers_by_glob(name: str) -> str:
    return re.sub(r"\d+", "[0-9]*", name)


def _build_no_table_error(path: str) -> DataError:
    return DataError(
        f"Cannot read a table with rows at {path}. Export the events as CSV, JSON, Parquet or a "
        "workbook; if the separator is an unusual one, give --separator."
    )
