"""Detection of the item and user attribute tables of a log."""

import contextlib
from pathlib import Path
from typing import Any

from nightrec.recmodels.data.attribute_tables import MAX_ATTRIBUTES
from nightrec.schemas import DataError
from nightrec.schemas.columns import normalize_column_name
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.config_inference import column_names
from nightrec.tasks.config_inference.column_names import EXACT_SCORE, STRONG_SCORE
from nightrec.tasks.config_inference.column_profile import MIN_COMPLETE_COVERAGE, ColumnProfile
from nightrec.tasks.config_inference.file_sample import TableSample, sample_table
from nightrec.tasks.config_inference.role_assignment import ID_ROLES
from nightrec.tasks.readers.sources import NON_DATA_PATH, Source

_MAX_SIBLING_COUNT = 12
_MIN_KEY_DISTINCT_FRACTION = 0.95
_MIN_KEY_NAME_SCORE = 0.5
_MIN_TITLE_DISTINCT_FRACTION = 0.5
_MAX_ATTRIBUTE_DISTINCT_FRACTION = 0.5
_OPPOSITE_ROLES = {"user": "item", "item": "user"}
# Words in the names of columns that identify or locate a person.
_PERSONAL_WORDS = (
    r".*name|.*mail|.*phone|mobile|tel|fax|address\d?|street|zip|zipcode|postcode|postal|ip|ssn|"
    r"iban|card|passport|password|hash|token|secret|birth.*|dob|notes?|company|lat|latitude|lon|"
    r"lng|longitude|id|uuid|key"
)


def sample_sibling_tables(
    log: TableSample, sources: list[Source], options: SourceConfig
) -> list[TableSample]:
    """Sample the files in the directory of `log` whose names suggest an item or user table."""
    source_names = {source.name for source in sources}
    paths = [
        path
        for path in sorted(Path(log.source.name).parent.iterdir())
        if any(column_names.is_table_name(path.name, role) for role in ID_ROLES)
        and str(path) not in source_names
        and not NON_DATA_PATH.search(path.name)
    ]
    samples = []
    for path in paths[:_MAX_SIBLING_COUNT]:
        with contextlib.suppress(DataError):  # Only its name suggested that this is a table.
            samples += sample_table(Source(str(path), ""), options)
    return samples


def propose_table(
    role: str, log: TableSample, samples: list[TableSample], reader_options: dict[str, Any]
) -> dict[str, Any]:
    """Return the `[items]` or `[users]` section for `role`, or {} if none of `samples` matches.

    Args:
        role: "item" or "user".
        log: The log, whose `role` ids the table's key column must match.
        samples: The tables other than the log.
        reader_options: The `encoding` and `separator` settings, if specified by the user.
    """
    best_section: dict[str, Any] = {}
    best_rank = (False, 0.0)
    for sample in samples:
        key = _find_key_column(role, log, sample)
        if key is None or not _is_attribute_table(role, sample, key):
            continue
        section: dict[str, Any] = {"path": sample.source.name}
        if sample.part:
            section["part"] = sample.part
        section |= reader_options
        if sample.columns:
            section["columns"] = sample.columns
        section["id"] = key.name
        if role == "item":
            section |= _find_item_columns(sample, key, log.role_assignment.has_funnel)
        else:
            section["attributes"] = _find_user_attributes(sample, key)
        rank = ("title" in section, key.distinct_ratio)
        if rank > best_rank:
            best_section = section
            best_rank = rank
    return best_section


def propose_log_as_item_table(log: TableSample, location: dict[str, Any]) -> dict[str, Any]:
    """Return an `[items]` section that reads titles and categories from `log`, or {} if absent."""
    item_columns: dict[str, Any] = {
        role: log.roles[role] for role in ("title", "category") if role in log.roles
    }
    if log.columns or not item_columns:
        return {}
    return {**location, "id": log.roles["item"], **item_columns, "attributes": []}


def _find_key_column(role: str, log: TableSample, sample: TableSample) -> ColumnProfile | None:
    """Return the column of `sample` that matches the most `role` ids of `log`, or None."""
    log_ids = log.get_values(role).drop_nulls().unique()
    match_counts = {}
    for index, column in enumerate(sample.role_assignment.columns.values()):
        is_named = column.score_id(role) >= _MIN_KEY_NAME_SCORE
        has_log_name = normalize_column_name(column.name) == normalize_column_name(log.roles[role])
        is_primary_key = index == 0 or normalize_column_name(column.name) == "id"
        # Integers match by chance, so a numeric column needs more evidence than its values.
        if is_named or has_log_name or is_primary_key or column.numbers is None:
            match_count = log_ids.is_in(column.non_null.implode()).sum()
            if match_count and not column.raw.dtype.is_nested():
                match_counts[column] = (match_count, has_log_name, is_named)
    return max(match_counts, key=match_counts.__getitem__, default=None)


def _is_attribute_table(role: str, sample: TableSample, key: ColumnProfile) -> bool:
    """Return whether `sample`, with the key column `key`, is an attribute table for `role`."""
    opposite_role = _OPPOSITE_ROLES[role]
    has_table_name = column_names.is_table_name(sample.file_name, role)
    if key.score_id(opposite_role) > key.score_id(role):
        return False
    if column_names.is_table_name(sample.file_name, opposite_role) and not has_table_name:
        return False
    if column_names.is_table_name(sample.file_name, "log"):
        return False
    if sample.columns:
        return has_table_name or (role == "item" and "title" in sample.roles)
    is_unique = key.distinct_ratio >= _MIN_KEY_DISTINCT_FRACTION
    opposite = sample.role_assignment.get_column(opposite_role)
    if opposite and opposite is not key and opposite.score_id(opposite_role) >= STRONG_SCORE:
        return is_unique and has_table_name
    if has_table_name:
        return True
    is_named = key.score_id(role) >= _MIN_KEY_NAME_SCORE
    if role == "user":
        return is_unique and is_named
    title_score = max(
        column.score_name("title") for column in sample.role_assignment.columns.values()
    )
    return title_score >= STRONG_SCORE or (is_unique and (is_named or key.numbers is None))


def _find_item_columns(sample: TableSample, key: ColumnProfile, has_funnel: bool) -> dict[str, str]:
    """Return the names of the non-empty title and category columns of `sample`, by role.

    If `has_funnel` is true, a complete category column is preferred to a better named one, because
    the cross-sell rule excludes items with a null category.
    """
    columns = [column for column in sample.role_assignment.columns.values() if column.fill_rate]
    if sample.columns:
        return {
            role: sample.roles[role]
            for role in ("title", "category")
            if sample.role_assignment.get_column(role) in columns
        }

    titles = [
        column
        for column in columns
        if column.score_name("title") and column.numbers is None and not column.is_constant
        if column.score_name("title") > EXACT_SCORE
        or column.distinct_ratio >= _MIN_TITLE_DISTINCT_FRACTION
    ]
    categories = [
        column
        for column in columns
        if column.score_name("category") and column is not key and not column.is_constant
    ]
    complete_categories = [
        column for column in categories if column.measure_coverage(key) >= MIN_COMPLETE_COVERAGE
    ]
    if has_funnel and complete_categories:
        categories = complete_categories
    item_columns = {}
    for role, candidates in (("title", titles), ("category", categories)):
        scores = {
            column.name: column.score_name(role) * column.measure_coverage(key)
            for column in candidates
        }
        if scores:
            item_columns[role] = max(scores, key=scores.__getitem__)
    return item_columns


def _find_user_attributes(sample: TableSample, key: ColumnProfile) -> list[str]:
    """Return the feature columns of `sample`, excluding `key` and personal data."""
    attributes = []
    for column in sample.role_assignment.columns.values():
        is_personal = column.has_emails or column_names.contains_word(column.name, _PERSONAL_WORDS)
        if column is key or is_personal:
            continue
        recurs = (
            column.distinct_count > 1 and column.distinct_ratio <= _MAX_ATTRIBUTE_DISTINCT_FRACTION
        )
        is_age = column_names.contains_word(column.name, "age") and column.fill_rate
        if (recurs or is_age) and column.instants is None:
            attributes.append(column.name)
    return attributes[:MAX_ATTRIBUTES]
