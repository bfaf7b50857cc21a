"""The validity checks, which a trained release and a refiltered release must both pass."""

from collections import Counter, defaultdict

import polars as pl

from nightrec.recmodels.serving.empty_shelves import is_emptied_by_rules
from nightrec.recmodels.serving.published_users import (
    describe_users_without_list,
    list_active_user_ids,
)
from nightrec.recmodels.serving.release import MAIN_LIST, Release
from nightrec.recmodels.serving.shards import Shard
from nightrec.recmodels.serving.visitor_lists import VisitorLists
from nightrec.schemas import columns
from nightrec.schemas.checks import Check, CheckKind


class ListCounts:
    """The totals over a release's shards.

    Attributes:
        violations: For each shelf and `MAIN_LIST`, the number of violations of each type. Those of
            the visitors' lists count towards `MAIN_LIST`.
        lists: For each shelf and `MAIN_LIST`, the number of lists that have a row.
        users_without_list: The ids of the users who have no row in the main list.
        exhausted_user_count: How many of those users have seen every eligible item.
    """

    def __init__(self) -> None:
        self.violations = defaultdict[str, Counter[str]](Counter)
        self.lists = Counter[str]()
        self.users_without_list = pl.Series(columns.USER, dtype=pl.String)
        self.exhausted_user_count = 0

    def add_shard(self, shard: Shard) -> None:
        """Add the counts of every table of `shard`."""
        for name, table in shard.tables.items():
            self.violations[name] += Counter(table.violations)
            self.lists[name] += len(table.listed_keys)
        self.users_without_list.append(shard.users_without_list)
        self.exhausted_user_count += shard.exhausted_user_count

    def add_visitor_lists(self, visitor_lists: VisitorLists) -> None:
        """Add the violations of `visitor_lists`."""
        self.violations[MAIN_LIST] += Counter(visitor_lists.violations)


def check_main_list(counts: ListCounts, release: Release) -> Check:
    """Check that the main list and the visitors' lists violate no rule, and are not all empty.

    The check also fails if half of the published users with events have seen every eligible item,
    which indicates a wrong config. Users whose rules allow no item do not count towards that half.
    """
    violations = counts.violations[MAIN_LIST]
    list_count = counts.lists[MAIN_LIST]
    user_count = list_count + len(counts.users_without_list)
    active_count = len(list_active_user_ids(release.fold, release.policy))
    active_days = release.policy.setup.lists.active_days
    has_enough_lists = list_count > 0 and 2 * counts.exhausted_user_count < active_count
    if not active_count:
        detail = (
            f"No user has an event within lists.active_days = {active_days}. Check that the log "
            "is current, or raise that value."
        )
    elif not has_enough_lists:
        detail = (
            f"Only {list_count:,} of {user_count:,} users have anything left to "
            f"recommend, of {release.rules.allowed.sum():,} items. Check logs.item, "
            "items.available, lists.where and lists.deny, or set lists.repeats."
        )
    elif violations:
        detail = f"The lists hold {_format_violations(violations)}."
    else:
        detail = f"All {list_count:,} lists are valid."
    passed = has_enough_lists and not violations
    numbers = {"lists": list_count, **violations}
    if active_days:
        numbers["inactive_users"] = len(release.fold.users) - active_count
    return Check.create(CheckKind.VALIDITY, passed=passed, detail=detail, numbers=numbers)


def check_shelf(counts: ListCounts, release: Release, name: str) -> Check:
    """Check that no row of the shelf `name` violates a rule, and that only a rule empties it."""
    violations = counts.violations[name]
    list_count = counts.lists[name]
    passed = False
    if violations:
        detail = f"The shelf {name} holds {_format_violations(violations)}."
    elif list_count:
        passed = True
        detail = f"All {list_count:,} lists of the shelf {name} are valid."
    elif is_emptied_by_rules(release, name):
        passed = True
        detail = f"The shelf {name} is published empty, since its rules exclude all of its items."
    elif not release.shelves[name].is_predictive:
        passed = True
        detail = f"The shelf {name} is published empty, since no event qualifies for it."
    elif release.shelves[name].kind == "together":
        detail = (
            f"The shelf {name} is empty, even without its rules. Check that orders hold several "
            "items, by logs.order, or remove it."
        )
    else:
        detail = f"The shelf {name} is empty, even without its rules. Check the log, or remove it."
    numbers = {"lists": list_count, **violations}
    return Check.create(CheckKind.VALIDITY, name, passed=passed, detail=detail, numbers=numbers)


def describe_missing_lists(checks: list[Check], unlisted_user_count: int) -> list[str]:
    """Return the manifest's notes on inactive users, users without a list and empty shelves."""
    empty_shelf_notes = [
        check.detail
        for check in checks
        if check.kind == CheckKind.VALIDITY and check.passed and not check.numbers["lists"]
    ]
    inactive_user_notes = [
        f"lists.active_days leaves out {inactive_count:,.0f} of the users with events. Serve them "
        "as visitors, or query the release."
        for check in checks
        if (inactive_count := check.numbers.get("inactive_users"))
    ]
    return [
        *empty_shelf_notes,
        *inactive_user_notes,
        *describe_users_without_list(unlisted_user_count),
    ]


def _format_violations(violations: Counter[str]) -> str:
    return ", ".join(f"{count:,} {description}" for description, count in violations.items())
