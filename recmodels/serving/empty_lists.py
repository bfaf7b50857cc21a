"""The explanation of an empty answer to a command-line query."""

from collections.abc import Mapping

import numpy as np

from nightrec.recmodels.data import UserBatch
from nightrec.recmodels.rules.eligibility import Rules
from nightrec.recmodels.serving import query, segmentation
from nightrec.recmodels.serving.release import MAIN_LIST, Release, get_user_keyed_lists


def describe_empty_list(
    release: Release, shelf_name: str | None, key: str | None, attributes: Mapping[str, str]
) -> str:
    """Explain why a query returned no rows.

    Args:
        release: The release that was queried.
        shelf_name: The shelf, or None for the main list and the similar items.
        key: The user id or the shelf's key, or None for an anonymous user.
        attributes: The user attributes that the query gave.
    """
    config = release.policy.setup
    rules = release.get_shelf_builder(shelf_name).rules if shelf_name else release.rules
    if not rules.allowed.any():
        return "The list is empty: every item is unavailable, or excluded by the rules."
    is_keyed_by_user = (shelf_name or MAIN_LIST) in get_user_keyed_lists(config)
    if is_keyed_by_user or shelf_name in segmentation.get_segmented_shelves(config):
        user_id = key if is_keyed_by_user else None
        user = query.build_user_query(release.fold, release.policy, user_id, attributes=attributes)
        if rules.where and not _allows_any_item(rules, user):
            settings = config.shelves[shelf_name] if shelf_name else config.lists
            ((_, given),) = release.policy.segments.partition_rows(user)
            given = release.policy.segments.apply_defaults(given)
            names = segmentation.get_attribute_names(settings, "where")
            for name in sorted(set(names) & set(given.columns) & release.policy.types.keys()):
                column_type = release.policy.types[name]
                if column_type.parse_text(given[name]).has_nulls():
                    return (
                        f"The list is empty: {name} is blank or not a valid {column_type.name}, "
                        f"so `{rules.where.sql}` allows no item."
                    )
            return _describe_condition(
                rules.where.sql, [name for name in names if name not in given]
            )
    return (
        "The list is empty: it has no candidates, or they are all seen, or excluded by the rules, "
        "--allow or --deny."
    )


def _allows_any_item(rules: Rules, user: UserBatch) -> bool:
    items = np.flatnonzero(rules.allowed)
    return bool(rules.build_mask(user).is_allowed(np.zeros_like(items), items).any())


def _describe_condition(sql: str, missing_names: list[str]) -> str:
    if not missing_names:
        return f"The list is empty: `{sql}` allows no item for this user's attributes."
    return (
        f"The list is empty: under `{sql}`, no item suits every value of "
        f"{', '.join(missing_names)}. Pass --attribute "
        f"{missing_names[0].removeprefix('user.')}=VALUE, or set users.defaults."
    )
