"""Applying newer tables and rules to a trained release, and finding what they change."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from nightrec.recmodels.data import Catalogue, UserBatch
from nightrec.recmodels.data.catalogue import align_to_ids
from nightrec.recmodels.kernels.top_k import split_user_blocks
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.serving.list_builder import ListBuilder
from nightrec.recmodels.serving.list_revision import RuleChanges
from nightrec.recmodels.serving.published_users import (
    build_user_rows,
    list_known_user_ids,
    list_published_user_ids,
)
from nightrec.recmodels.serving.release import MAIN_LIST, PrecomputedLists, Release
from nightrec.schemas import ConfigError, columns
from nightrec.schemas.config import RecommenderConfig
from nightrec.schemas.hints import Command
from nightrec.schemas.lists import FITTED_SHELF_KEYS, ListRules, ListsConfig, ShelfConfig

# Rules that only make items eligible or not. A change of any other rule reorders the lists.
_ELIGIBILITY_KEYS = {"deny", "where", "keep_stopped"}
_COMPARED_KEYS = set(ListRules.model_fields) - _ELIGIBILITY_KEYS
_BLOCK_CELLS = 1 << 27  # The user-item pairs whose eligibility is compared at once, as bits.


def select_applicable_rules(
    trained: RecommenderConfig, config: RecommenderConfig
) -> tuple[ListsConfig, dict[str, ShelfConfig], list[str]]:
    """Return the `lists` and `shelves` of `config` that need no training, and notes on the rest.

    Args:
        trained: The config of the release.
        config: The config whose rules are applied.

    Raises:
        ConfigError: If one of a shelf's `FITTED_SHELF_KEYS` differs in `config` and `trained`.
    """
    notes = []
    if config.lists.preference != trained.lists.preference:
        notes.append("The change of lists.preference needs training, and waits for the next run.")
    lists = config.lists.model_copy(update={"preference": trained.lists.preference})
    shelves = {}
    for name, shelf in config.shelves.items():
        fitted = trained.shelves.get(name)
        if fitted is None:
            notes.append(f"The new shelf {name} needs training, and waits for the next run.")
        elif keys := [
            f"`{key}`" for key in FITTED_SHELF_KEYS if getattr(fitted, key) != getattr(shelf, key)
        ]:
            raise ConfigError(
                f"shelves.{name} has another {' and '.join(keys)} than in the release, so it "
                "needs training.",
                hint=t"Run {Command('run')}, or restore the shelf's settings.",
            )
        else:
            shelves[name] = shelf
    notes += [
        f"The shelf {name} is removed, since the config no longer has it."
        for name in trained.shelves
        if name not in shelves
    ]
    return lists, shelves, notes


@dataclass(frozen=True, eq=False)
class Refilter:
    """A release before and after newer tables and rules are applied to it.

    Attributes:
        previous: The release as it was published.
        release: The same models and histories, with the new catalogue and policy.
    """

    previous: Release
    release: Release

    @classmethod
    def from_tables(cls, previous: Release, catalogue: Catalogue, policy: Policy) -> Refilter:
        """Apply `catalogue` and `policy` to `previous`, which must have the shelves of `policy`."""
        members = dict(previous.members)
        precomputed = previous.precomputed_lists
        if precomputed and precomputed.generator:
            del members[precomputed.generator.member]  # The edited lists take over its role.
        release = replace(
            previous,
            members=members,
            fold=replace(previous.fold, catalogue=catalogue),
            policy=policy,
            shelves={name: previous.shelves[name] for name in policy.setup.shelves},
            precomputed_lists=precomputed and PrecomputedLists(precomputed.model_name, None),
            stored_lists={},
        )
        return cls(previous, release)

    @cached_property
    def user_ids(self) -> pl.Series:
        """The sorted ids of the users who are published."""
        return list_published_user_ids(self.release.fold, self.release.policy)

    @cached_property
    def known_user_ids(self) -> pl.Series:
        """The sorted ids of all users, since those who are not published can still be queried."""
        return list_known_user_ids(self.release.fold, self.release.policy)

    def has_new_inputs(self) -> bool:
        """Return whether anything that a list depends on differs."""
        previous = self.previous
        old_catalogue = previous.fold.catalogue
        catalogue = self.release.fold.catalogue
        column_names = list(self.release.policy.setup.get_rule_columns())
        return bool(
            self._has_new_rules
            or (old_catalogue.available != catalogue.available).any()
            or self._has_new_description.any()
            or self._has_other_users
            or self._find_changed_users(column_names).any()
            or self._find_changed_items(column_names).any()
        )

    def changes_query_results(self) -> bool:
        """Return whether the rules or the users differ, or any item's eligibility for any user.

        A query can return items that are on no published list, so it can be affected alone.
        """
        return (
            self._has_new_rules
            or self._has_other_users
            or any(self._changes_eligibility(name) for name in (MAIN_LIST, *self.release.shelves))
        )

    def find_rule_changes(self, name: str) -> RuleChanges | None:
        """Describe the changes to the user-keyed list `name`, or return None if it is reordered."""
        settings = self.release.get_list_settings(name)
        previous_settings = self.previous.get_list_settings(name)
        has_same_order = settings.model_dump(include=_COMPARED_KEYS) == (
            previous_settings.model_dump(include=_COMPARED_KEYS)
        )
        order_columns = _list_rule_columns(settings, "boost", "reserve")
        if not has_same_order or self._find_changed_items(order_columns).any():
            return None

        previous_rules = self.previous.get_list_builder(name).rules
        rules = self.release.get_list_builder(name).rules
        condition_columns = _list_rule_columns(settings, "where")
        has_new_condition = self._has_new_rules or self._find_changed_items(condition_columns).any()
        is_changed_user = self._find_changed_users(order_columns + condition_columns)
        return RuleChanges(
            previous_rules=previous_rules,
            may_add_items=bool(
                (rules.allowed & ~previous_rules.allowed).any()
                or (previous_rules.where and has_new_condition)
            ),
            changed_user_ids=self.known_user_ids.filter(is_changed_user),
            citable=rules.citable & ~self._is_retitled,  # A reason contains the cited item's title.
            has_new_description=self._has_new_description,
        )

    @cached_property
    def _has_new_rules(self) -> bool:
        old_policy = self.previous.policy
        policy = self.release.policy
        return (
            old_policy.setup.all_lists != policy.setup.all_lists
            or old_policy.setup.get_user_defaults() != policy.setup.get_user_defaults()
            or old_policy.types != policy.types
        )

    @cached_property
    def _has_other_users(self) -> bool:
        previous = self.previous
        return not self.known_user_ids.equals(list_known_user_ids(previous.fold, previous.policy))

    @cached_property
    def _is_retitled(self) -> np.ndarray:
        previous_titles = self.previous.fold.catalogue.titles
        return previous_titles.ne_missing(self.release.fold.catalogue.titles).to_numpy()

    @cached_property
    def _has_new_description(self) -> np.ndarray:
        """Booleans of shape (items,): whether the item's title or categories may differ."""
        previous_categories = self.previous.fold.catalogue.categories
        categories = self.release.fold.catalogue.categories
        if previous_categories.shape != categories.shape:  # The columns are renumbered.
            return np.ones(categories.shape[0], bool)
        return self._is_retitled | (np.diff((previous_categories != categories).indptr) > 0)

    def _find_changed_users(self, column_names: list[str]) -> np.ndarray:
        previous, policy = self.previous.policy, self.release.policy
        user_ids = self.known_user_ids
        is_changed = _compare_columns(
            previous.users, policy.users, columns.USER, user_ids, column_names
        )
        # A missing value and a null are both stored as null, but only a null fails every rule.
        for name in set(column_names).intersection(previous.segments.names, policy.segments.names):
            was_missing = previous.segments.find_missing_values(user_ids, name)
            is_changed |= was_missing != policy.segments.find_missing_values(user_ids, name)
        return is_changed

    def _find_changed_items(self, column_names: list[str]) -> np.ndarray:
        tables = (self.previous.policy.items, self.release.policy.items)
        return _compare_columns(
            *tables, columns.ITEM, self.release.fold.catalogue.ids, column_names
        )

    def _changes_eligibility(self, name: str) -> bool:
        """Return whether the list `name`, whose settings are unchanged, allows other pairs."""
        builders = (self.previous.get_list_builder(name), self.release.get_list_builder(name))
        old_rules, rules = (builder.rules for builder in builders)
        if ((old_rules.allowed != rules.allowed) | (old_rules.citable != rules.citable)).any():
            return True
        if not rules.where:
            return False
        column_names = _list_rule_columns(self.release.get_list_settings(name), "where")
        changed_user_ids = self.known_user_ids.filter(self._find_changed_users(column_names))
        changed_items = np.flatnonzero(self._find_changed_items(column_names) & rules.allowed)
        if rules.where.depends_on_basket:  # A user's mask does not cover the basket's conjuncts.
            return bool(len(changed_user_ids) or self._find_changed_items(column_names).any())
        fold = self.release.fold
        return _have_different_masks(
            *builders, build_user_rows(fold, changed_user_ids), np.flatnonzero(rules.allowed)
        ) or _have_different_masks(
            *builders, build_user_rows(fold, self.known_user_ids), changed_items
        )


def _list_rule_columns(settings: ListRules, *keys: str) -> list[str]:
    """Return the columns that the expressions under the config `keys` of `settings` read."""
    expressions = [expression for key, expression in settings.get_expressions() if key in keys]
    return [name for expression in expressions for name in expression.source_names]


def _compare_columns(
    previous: pl.DataFrame, table: pl.DataFrame, id_column: str, ids: pl.Series, names: list[str]
) -> np.ndarray:
    """Return whether each of `ids` differs in one of the columns `names` that both tables have."""
    is_changed = np.zeros(len(ids), bool)
    if common_names := {name for name in names if name in previous and name in table}:
        previous = align_to_ids(previous, id_column, ids)
        table = align_to_ids(table, id_column, ids)
        for name in common_names:
            is_changed |= previous[name].ne_missing(table[name]).to_numpy()
    return is_changed


def _have_different_masks(
    first: ListBuilder, second: ListBuilder, users: UserBatch, items: np.ndarray
) -> bool:
    """Return whether the rules of `first` and `second` differ on any of `users` x `items`."""
    if not len(users) or not len(items):
        return False
    is_compared = np.bincount(items, minlength=users.n_items) > 0
    for block in split_user_blocks(len(users), users.n_items, _BLOCK_CELLS):
        rows = users.take(block)
        first_mask = first.rules.build_mask(rows).restrict_to(is_compared)
        second_mask = second.rules.build_mask(rows).restrict_to(is_compared)
        if not np.array_equal(first_mask.to_bitsets(), second_mask.to_bitsets()):
            return True
    return False
