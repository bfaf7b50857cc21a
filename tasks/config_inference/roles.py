"""Inference of each column's role in a log, from names and values together."""

from datetime import timedelta
from functools import partial
from typing import Any

import polars as pl

from nightrec.tasks.config_inference import column_names, event_types, id_roles
from nightrec.tasks.config_inference.column_names import EXACT_SCORE, STRONG_SCORE
from nightrec.tasks.config_inference.column_profile import MIN_COMPLETE_COVERAGE, ColumnProfile
from nightrec.tasks.config_inference.id_roles import MIN_CONCLUSIVE_ROW_COUNT
from nightrec.tasks.config_inference.role_assignment import ID_ROLES, RoleAssignment
from nightrec.tasks.readers.chunks import explode_lists

_MAX_RATING_LEVELS = 21
_MIN_RELATIVE_TIME_FILL_RATE = 0.9
_MAX_EQUIVALENT_TIME_GAP = timedelta(days=1)
_EVENT_VALUES_SCORE = 0.6
_VAGUE_NAME_SCORE = 0.45
_MIN_UNVERIFIED_NAME_SCORE = 0.7
_MAX_USER_VARIATION_IN_GROUP = 0.05  # Within an order or a session.
_MIN_SESSION_FILL_RATE = 0.5
_MIN_EVENT_ID_DISTINCT_FRACTION = 0.9
_MAX_ITEM_ATTRIBUTE_VARIATION = 0.2
_MIN_SPACED_TITLE_FRACTION = 0.3
_MOVIELENS_COLUMN_COUNT = 4


def infer_roles(
    rows: pl.DataFrame, has_header: bool, fixed_roles: dict[str, str]
) -> RoleAssignment:
    """Infer the role of each column of the sample `rows`.

    Args:
        rows: The sample, with at least one row.
        has_header: False if the column names were generated.
        fixed_roles: Column names by role, which override inference and are never marked ambiguous.
    """
    rows = _explode_items(rows, fixed_roles.get("item"))
    columns = {column.name: ColumnProfile(column, has_header) for column in rows}
    assignment = RoleAssignment(columns, dict(fixed_roles))
    if not has_header:
        _assign_roles_by_position(assignment)
        return assignment
    id_roles.assign_named_id(assignment, "item")
    id_roles.assign_named_id(assignment, "user")
    _assign_time(assignment)
    _assign_time_of_day(assignment)
    _assign_event_type(assignment)
    _assign_numeric_roles(assignment)
    if assignment.has_funnel:
        assignment.assign_by_name("session", partial(_is_session_id_column, assignment))
    assignment.assign_by_name("order", partial(_is_order_id_column, assignment))
    if assignment.has_funnel:
        assignment.assign_by_name("value", partial(_is_value_column, assignment))
    assignment.assign_by_name("event_id", partial(_is_event_id, assignment))
    assignment.assign_by_name(
        "shown", lambda column: column.numbers is None or _is_list_column(column)
    )
    assignment.assign_by_name("title", partial(_is_item_attribute, assignment, "title"))
    _assign_category(assignment)
    id_roles.assign_unnamed_id(assignment, "item")
    id_roles.assign_unnamed_id(assignment, "user")
    for role in ID_ROLES:
        if role not in fixed_roles:
            id_roles.record_id_ambiguities(assignment, role)
    return assignment


def _is_list_column(column: ColumnProfile) -> bool:
    return column.raw.dtype.is_nested()


def _explode_items(rows: pl.DataFrame, item_column: str | None) -> pl.DataFrame:
    """Explode `rows` to one row per item if `item_column` contains lists.

    If `item_column` is None, the column with the highest item name score is used.
    """
    if item_column is None:
        item_column = max(rows.columns, key=lambda name: column_names.score_name(name, "item"))
        if not column_names.score_name(item_column, "item"):
            return rows
    exploded_rows = explode_lists(rows, item_column)[0]
    return exploded_rows if exploded_rows.height else rows


def _assign_time(assignment: RoleAssignment) -> None:
    """Assign "time" to the most precise time column, preferring primary, per-event times."""
    if "time" in assignment.roles:
        return

    def compute_relevance_key(column: ColumnProfile) -> tuple[bool, bool]:
        varies = column.distinct_count > 1 and assignment.varies_by_event(column)
        return not column_names.is_secondary_time(column.name), varies

    candidates = [
        column
        for column in assignment.unassigned_columns
        if column.instants is not None
        and (column.distinct_count == 1 or any(compute_relevance_key(column)))
    ]
    if not candidates:
        for column in assignment.unassigned_columns:
            if column.score_name("time") > STRONG_SCORE:
                assignment.doubts["time"] = (
                    f"`{column.name}` is named like a time, but its values cannot be parsed."
                )
        return
    min_fill_rate = _MIN_RELATIVE_TIME_FILL_RATE * max(column.fill_rate for column in candidates)
    candidates = [column for column in candidates if column.fill_rate > min_fill_rate]
    best = max(
        candidates,
        key=lambda column: (
            compute_relevance_key(column),
            column.time_precision,
            column.score_name("time"),
        ),
    )
    assignment.roles["time"] = best.name
    for other in candidates:
        is_as_relevant = compute_relevance_key(other) == compute_relevance_key(best)
        is_as_well_named = other.score_name("time") >= best.score_name("time")
        time_gap = abs(_get_median_time(other) - _get_median_time(best))
        if is_as_relevant and is_as_well_named and time_gap > _MAX_EQUIVALENT_TIME_GAP:
            assignment.doubts["time"] = f"`{other.name}` could also be the time."


def _get_median_time(column: ColumnProfile) -> Any:
    assert column.instants is not None
    return column.instants.median()


def _assign_time_of_day(assignment: RoleAssignment) -> None:
    time = assignment.get_column("time")
    if time is None or time.instants is None or time.time_precision:
        return
    for column in assignment.unassigned_columns:
        if column.is_time_of_day and not column_names.contains_word(column.name, "duration|length"):
            assignment.roles.setdefault("time_of_day", column.name)


def _assign_event_type(assignment: RoleAssignment) -> None:
    """Assign "event" to the column that scores highest by name and by values such as `buy`."""

    def score_column(column: ColumnProfile) -> float:
        score = column.score_name("event")
        if column.distinct_count > event_types.MAX_EVENT_TYPE_COUNT:
            return 0.0
        # A status is the later state of a row, and not the action that created it.
        is_status = column_names.contains_word(column.name, "status|state")
        if not is_status and event_types.has_event_type_values(column):
            score += _EVENT_VALUES_SCORE
        if not score or (score <= EXACT_SCORE and not assignment.varies_by_event(column)):
            return 0.0
        return score / 2 if column.is_constant else score

    best = max(assignment.unassigned_columns, key=score_column, default=None)
    if best is None or not score_column(best):
        return
    assignment.roles["event"] = best.name
    if event_types.is_sale_ambiguous(best):
        assignment.doubts["event"] = (
            f"`{best.name}` has purchases and sales, and events.weights counts only the "
            "purchases. If a sale is what your users buy, swap the two types under [events]."
        )


def _assign_numeric_roles(assignment: RoleAssignment) -> None:
    """Assign "rating", "quantity" and "weight" to numeric columns that vary per event."""

    def is_per_event_number(column: ColumnProfile) -> bool:
        return column.numbers is not None and assignment.varies_by_event(column)

    def is_rating(column: ColumnProfile) -> bool:
        is_named_exactly = column.score_name("rating") > EXACT_SCORE
        is_scale = not column.is_constant and column.distinct_count <= _MAX_RATING_LEVELS
        return is_per_event_number(column) and (is_named_exactly or is_scale)

    def is_weight(column: ColumnProfile) -> bool:
        # If a quantity column exists, `weight` is the shipping weight.
        if "quantity" in assignment.roles and column_names.contains_word(column.name, "weight"):
            return False
        return (
            is_per_event_number(column)
            and column.numbers is not None
            and (column.numbers >= 0).all()
        )

    assignment.assign_by_name("rating", is_rating)
    assignment.assign_by_name("quantity", is_per_event_number)
    assignment.assign_by_name("weight", is_weight)
    weight = assignment.get_column("weight")
    event = assignment.get_column("event")
    if weight and event and "rating" not in assignment.roles:
        # Amazon Personalize stores a rating in EVENT_VALUE.
        weighted_types = event.text.filter(weight.text.is_not_null())
        if weighted_types.str.contains("(?i)rat(e|ing)|review").all():
            assignment.roles["rating"] = assignment.roles.pop("weight")


def _is_order_id_column(assignment: RoleAssignment, column: ColumnProfile) -> bool:
    """Return whether `column` contains order ids: values that repeat, each for a single user."""
    if column.score_name("order") < _VAGUE_NAME_SCORE and not column.has_majority_match(r"^#\S+$"):
        return False
    if _is_shared_by_users(assignment, column):
        return False
    if assignment.has_funnel and column.score_name("session"):
        return False
    may_repeat = column.distinct_ratio < 1 or len(column.non_null) < MIN_CONCLUSIVE_ROW_COUNT
    return column.is_id_candidate and may_repeat


def _is_session_id_column(assignment: RoleAssignment, column: ColumnProfile) -> bool:
    """Return whether `column` contains session ids: values that repeat, each for a single user."""
    return (
        column.is_id_candidate
        and column.fill_rate > _MIN_SESSION_FILL_RATE
        and column.distinct_ratio < 1
        and not _is_shared_by_users(assignment, column)
    )


def _is_shared_by_users(assignment: RoleAssignment, column: ColumnProfile) -> bool:
    """Return whether the rows that share a value of `column` often have different users."""
    user = assignment.get_column("user")
    variation = user.measure_variation_within(column) if user else None
    return (variation or 0) > _MAX_USER_VARIATION_IN_GROUP


def _is_value_column(assignment: RoleAssignment, column: ColumnProfile) -> bool:
    """Return whether `column` contains the monetary value of each row.

    A unit price beside a quantity is not that value, nor is a total that an order's rows repeat.
    """
    if column.numbers is None or len(column.numbers) < len(column.non_null) or column.is_constant:
        return False
    if "quantity" in assignment.roles and column_names.contains_word(column.name, "price"):
        return False
    order = assignment.get_column("order")
    return not (order and column.is_attribute_of(order))


def _is_event_id(assignment: RoleAssignment, column: ColumnProfile) -> bool:
    is_shared = any(ids.measure_variation_within(column) for ids in assignment.id_columns)
    return (
        column.distinct_count > _MIN_EVENT_ID_DISTINCT_FRACTION * len(column.raw) and not is_shared
    )


def _assign_category(assignment: RoleAssignment) -> None:
    """Assign "category". A funnel's cross-sell rule excludes null, so it prefers a full column."""
    item = assignment.get_column("item")

    def is_complete_category(column: ColumnProfile) -> bool:
        if item is None or column.is_constant or not column.is_determined_by(item):
            return False
        return column.measure_coverage(item) >= MIN_COMPLETE_COVERAGE

    if assignment.has_funnel:
        assignment.assign_by_name("category", is_complete_category)
    assignment.assign_by_name("category", partial(_is_item_attribute, assignment, "category"))


def _is_item_attribute(assignment: RoleAssignment, role: str, column: ColumnProfile) -> bool:
    """Return whether `column` is text that depends on the item, and so can have `role`.

    The values are checked because a column called `name` could also be the customer's name.
    """
    if column.numbers is not None or column.is_constant or column.has_emails:
        return False
    item = assignment.get_column("item")
    variation = column.measure_variation_within(item) if item else None
    if item is None or variation is None:
        return column.score_name(role) > _MIN_UNVERIFIED_NAME_SCORE
    # A column with few values varies little within any group, so it needs a stricter test.
    if role == "category" or column.score_name(role) < _VAGUE_NAME_SCORE:
        return column.is_determined_by(item)
    return variation < _MAX_ITEM_ATTRIBUTE_VARIATION


def _assign_roles_by_position(assignment: RoleAssignment) -> None:
    """Assign roles by column position, for a file without a header.

    The layouts are those of MovieLens: (user, item, rating, time) or (item, title, genres).
    """
    columns = list(assignment.columns.values())
    if not assignment.roles and _has_titles(columns[min(1, len(columns) - 1)]):
        assignment.roles = dict(
            zip(("item", "title", "category"), assignment.columns, strict=False)
        )
        return
    # A number in the first two columns is an id, even if it could be an epoch.
    time_columns = [
        column
        for column in assignment.unassigned_columns
        if column.instants is not None and (column.numbers is None or column in columns[2:])
    ]
    if time_columns:
        time = max(
            reversed(time_columns),
            key=lambda column: (column.distinct_count > 1, column.time_precision),
        )
        assignment.roles.setdefault("time", time.name)
    candidates = [
        column
        for column in assignment.unassigned_columns
        if column.is_id_candidate and column not in time_columns
    ]
    has_extra_columns = len(columns) > _MOVIELENS_COLUMN_COUNT
    if has_extra_columns and len(candidates) > len(ID_ROLES) and candidates[0].is_row_counter:
        candidates = candidates[1:]
    open_roles = [role for role in ID_ROLES if role not in assignment.roles]
    for role, column in zip(open_roles, candidates, strict=False):
        assignment.roles[role] = column.name
    for column in candidates[len(open_roles) :]:
        if column.distinct_count <= _MAX_RATING_LEVELS and assignment.varies_by_event(column):
            role = "event" if column.numbers is None else "rating"
            assignment.roles.setdefault(role, column.name)
    tolerated_count = 0 if has_extra_columns else 1
    # With a leading column skipped, the remaining ones need not be the user and the item.
    has_leading_constant = any(column.is_constant for column in columns[: len(ID_ROLES)])
    if len(assignment.unassigned_columns) > tolerated_count or has_leading_constant:
        for role in open_roles:
            assignment.doubts[role] = "The file has no header, so this follows the column order."


def _has_titles(column: ColumnProfile) -> bool:
    spaced_count = column.non_null.str.contains(" ").sum()
    return column.instants is None and spaced_count > _MIN_SPACED_TITLE_FRACTION * len(column.raw)
