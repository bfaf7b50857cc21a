"""Selection of the user and item columns of a log that has a header."""

from nightrec.tasks.config_inference import column_names
from nightrec.tasks.config_inference.column_names import EXACT_SCORE
from nightrec.tasks.config_inference.column_profile import ColumnProfile
from nightrec.tasks.config_inference.role_assignment import RoleAssignment

# In a smaller sample, ids may be all distinct, or very few, by chance.
MIN_CONCLUSIVE_ROW_COUNT = 50
_MIN_DISTINCT_ID_COUNT = 5
_IMPLAUSIBLE_CARDINALITY_FACTOR = 0.5
# Below this score, a name such as `session` or `title` is only a proxy for an id.
_PROXY_SCORE = 0.5
# Names as explicit as `user_id` and `product_id` reach this score.
_EXPLICIT_SCORE = 0.98
_CLOSE_SCORE_RATIO = 0.9
_EQUAL_SCORE_RATIO = 0.997
_MIN_ITEM_FILL_RATE = 0.95
_MAX_ITEMS_PER_TITLE = 1.5
_MAX_LINE_COUNT = 2000
_MAX_COUNT_VALUE = 100
_EXCLUSIVE_ROLES = ("user", "item", "order", "quantity", "rating", "event_id")


def assign_named_id(assignment: RoleAssignment, role: str) -> None:
    """Assign `role` ("user" or "item") to the candidate column with the highest id score."""
    if role in assignment.roles:
        return
    candidates = [
        column
        for column in assignment.unassigned_columns
        if column.score_id(role) and _is_id_candidate(assignment, column)
    ]
    if not candidates:
        return
    best, *alternatives = sorted(candidates, key=lambda column: -_score_candidate(column, role))
    assignment.roles[role] = best.name
    if _has_implausible_cardinality(best, role):
        assignment.doubts[role] = (
            f"`{best.name}` has {best.distinct_count:,} distinct values in "
            f"{len(best.non_null):,} rows, which is unusual for the {role}."
        )
    if _is_count_column(best):
        assignment.doubts[role] = f"`{best.name}` could be a count, and not the {role}."
    for alternative in alternatives:
        if _is_ambiguous_alternative(alternative, best, role):
            assignment.doubts.setdefault(role, f"`{alternative.name}` could also be the {role}.")


def assign_unnamed_id(assignment: RoleAssignment, role: str) -> None:
    """Assign `role` ("user" or "item") to an unassigned column without a name match.

    An ambiguity is recorded unless the column is the only candidate, has an id suffix and has a
    plausible cardinality.
    """
    if role in assignment.roles:
        return
    candidates = [
        column
        for column in assignment.unassigned_columns
        if max(map(column.score_id, _EXCLUSIVE_ROLES)) < _PROXY_SCORE
        and not column_names.is_excluded(column.name, role)
        and assignment.varies_by_event(column)
        and _is_id_candidate(assignment, column)
    ]
    if not candidates:
        return
    preferred = [column for column in candidates if column_names.is_id_name(column.name)]
    preferred = preferred or candidates
    # Of two anonymous columns, the user conventionally comes first.
    is_pair = "user" not in assignment.roles and len(preferred) == 2
    best = preferred[1] if role == "item" and is_pair else preferred[0]
    assignment.roles[role] = best.name
    is_certain = len(candidates) == 1 and column_names.is_id_name(best.name)
    if not is_certain or _has_implausible_cardinality(best, role):
        assignment.doubts[role] = f"No column is named like the {role}."


def record_id_ambiguities(assignment: RoleAssignment, role: str) -> None:
    """Record the ambiguities of `role` that are detectable only after all roles are assigned."""
    column = assignment.get_column(role)
    if column is None or role in assignment.doubts:
        return
    if 0 < column.score_id(role) < _PROXY_SCORE:
        for other in assignment.unassigned_columns:
            is_id = column_names.is_id_name(other.name) and other.is_id_candidate
            if is_id and not _has_implausible_cardinality(other, role):
                assignment.doubts.setdefault(role, f"`{other.name}` could also be the {role}.")
    if role != "item":
        return
    title = assignment.get_column("title")
    if title and title.score_name("title") > EXACT_SCORE and title.fill_rate >= column.fill_rate:
        has_shared_titles = column.distinct_count > _MAX_ITEMS_PER_TITLE * title.distinct_count
        if has_shared_titles and not title.is_constant:
            assignment.doubts[role] = (
                f"Several values of `{column.name}` share each `{title.name}`, so they may "
                "identify copies or variants of an item."
            )
    user = assignment.get_column("user")
    if user and user.fill_rate and "event" not in assignment.roles:
        items = column.text.filter(user.text.is_not_null())
        if items.count() < _MIN_ITEM_FILL_RATE * len(items):
            missing_fraction = items.null_count() / len(items)
            assignment.doubts[role] = f"`{column.name}` is empty in {missing_fraction:.0%} of rows."


def _is_id_candidate(assignment: RoleAssignment, column: ColumnProfile) -> bool:
    if not column.is_id_candidate:
        return False
    if column.numbers is None or column.distinct_count > _MAX_LINE_COUNT:
        return True
    return not any(
        column.is_line_number_within(group)
        for group in assignment.columns.values()
        if group is not column
    )


def _has_implausible_cardinality(column: ColumnProfile, role: str) -> bool:
    """Return whether the cardinality of `column` is implausible for `role`.

    This is the case if all values are distinct, or if there are fewer than `_MIN_DISTINCT_ID_COUNT`
    distinct values and the name is not explicit.
    """
    if len(column.non_null) < MIN_CONCLUSIVE_ROW_COUNT:
        return False
    is_explicit = column.score_id(role) >= _EXPLICIT_SCORE or column.name.lower() == role
    has_few_values = column.distinct_count < _MIN_DISTINCT_ID_COUNT
    return column.distinct_ratio == 1 or (has_few_values and not is_explicit)


def _is_count_column(column: ColumnProfile) -> bool:
    """Return whether `column` has a plural name, such as `Items`, and only values from 0 to 100."""
    is_plural = column.name.lower().endswith("s") and not column_names.is_id_name(column.name)
    if not is_plural or column.numbers is None:
        return False
    return column.numbers.is_between(0, _MAX_COUNT_VALUE).all()


def _score_candidate(column: ColumnProfile, role: str) -> float:
    score = column.score_id(role) * column.fill_rate
    # Even in a small sample, a column that repeats is likelier than one that does not.
    if column.distinct_ratio == 1 and len(column.non_null) >= _MIN_DISTINCT_ID_COUNT:
        score *= _CLOSE_SCORE_RATIO
    if _has_implausible_cardinality(column, role):
        score *= _IMPLAUSIBLE_CARDINALITY_FACTOR
    return score


def _is_ambiguous_alternative(alternative: ColumnProfile, best: ColumnProfile, role: str) -> bool:
    """Return whether `alternative` and `best` are non-equivalent with similar `role` scores.

    If only one column determines the other, such as variant and product, the name scores are
    compared.
    """
    if _score_candidate(alternative, role) <= _CLOSE_SCORE_RATIO * _score_candidate(best, role):
        return False
    is_coarser = alternative.is_determined_by(best)
    is_finer = best.is_determined_by(alternative)
    if is_coarser != is_finer:
        return alternative.score_id(role) > _EQUAL_SCORE_RATIO * best.score_id(role)
    return not is_coarser
