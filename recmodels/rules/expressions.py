"""Evaluation of a rule's SQL expression for the users and items of one fold."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, reduce
from itertools import filterfalse
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from nightrec.recmodels.data import Fold, UserBatch
from nightrec.recmodels.data.catalogue import align_to_ids
from nightrec.recmodels.data.user_batch import IN_BASKET
from nightrec.recmodels.kernels import EligibilityMask, Pairs, get_entry_rows
from nightrec.recmodels.kernels.bitsets import pack_bits
from nightrec.recmodels.rules.policy import Policy
from nightrec.recmodels.rules.user_conditions import UserCondition
from nightrec.schemas import ConfigError, columns
from nightrec.schemas.config import ITEM_AGE, ITEM_ID, USER_ID
from nightrec.schemas.errors import describe_without_message
from nightrec.schemas.expressions import (
    WITH_ITEM_PREFIX,
    ResultType,
    TypedExpression,
    get_source_name,
    parse_expression,
)
from nightrec.schemas.lists import extends_condition

_MAX_BOOST_FACTOR = 1e6  # Factors are clipped to between this and its inverse.
# A constant column, so that a frame keeps its height if the expression reads none of its columns.
_PLACEHOLDER = "(placeholder)"


class RuleExpression:
    """A `where` or `boost` expression, bound to a fold's items and a policy's columns.

    The `with_item.` columns are those of the items in a query row's basket. A condition must hold
    for each of those items, and a boost is the geometric mean of their factors.

    Evaluation raises `ConfigError` if `sql` fails on a value, such as an invalid pattern.

    Attributes:
        sql: The expression's text.
        depends_on_basket: Whether `sql` references a `with_item.` column.
        depends_on_row: Whether `sql` references a `user.` or a `with_item.` column.
    """

    def __init__(self, sql: str, result_type: ResultType, fold: Fold, policy: Policy) -> None:
        self.sql = sql
        self._expression = parse_expression(sql, result_type).bind_types(policy.types)
        self._user_names = _list_user_names(self._expression)
        with_item_names = _list_with_item_names(self._expression)
        self.depends_on_basket = bool(with_item_names)
        self.depends_on_row = bool(self._user_names or with_item_names)
        self._policy = policy
        item_ids = fold.catalogue.ids
        built_in_columns = {ITEM_ID: item_ids, ITEM_AGE: pl.Series(np.nan_to_num(fold.trends.age))}
        items = align_to_ids(policy.items, columns.ITEM, item_ids).with_columns(**built_in_columns)
        placeholder = pl.zeros(items.height, pl.Int8, eager=True).alias(_PLACEHOLDER)
        self._item_values = pl.DataFrame([placeholder, *self._expression.parse_columns(items)])
        self._with_item_values = pl.DataFrame(
            {name: items[get_source_name(name)] for name in with_item_names}
        )
        self._mask_cache: WeakKeyDictionary[UserBatch, EligibilityMask] = WeakKeyDictionary()

    @cached_property
    def item_mask(self) -> np.ndarray:
        """The boolean value of an item-only condition, of shape (items,). Null counts as false."""
        with self._translate_errors():
            return self._expression.evaluate(self._item_values).fill_null(False).to_numpy()

    @property
    def basket_user_names(self) -> list[str]:
        """The sorted `user.` columns of the conjuncts that also read a `with_item.` column."""
        conjuncts = filter(_list_with_item_names, _list_conjuncts(self._expression))
        return sorted({name for conjunct in conjuncts for name in _list_user_names(conjunct)})

    def build_mask(self, users: UserBatch) -> EligibilityMask:
        """Return the mask of the items that satisfy the condition, for each row of `users`.

        The mask has one bit for each item and each distinct row, so pass a large batch in blocks.
        `UserCondition` describes the result for a row with missing attributes.
        """
        if not self.depends_on_row:
            return EligibilityMask.from_allowed(self.item_mask, len(users))
        if users not in self._mask_cache:
            partitions = self._policy.segments.partition_rows(users)
            with self._translate_errors():
                masks = [condition.build_mask(users, partitions) for condition in self._conditions]
            if self._basket_condition:
                masks.append(self._build_basket_mask(self._basket_condition, users))
            self._mask_cache[users] = reduce(EligibilityMask.intersect_mask, masks)
        return self._mask_cache[users]

    def build_candidate_mask(self, baskets: UserBatch) -> EligibilityMask:
        """Return a mask of `baskets` that includes every item that some user may be shown.

        It applies only the conjuncts that read no `user.` column.
        """
        if self._candidate_condition:
            return self._build_basket_mask(self._candidate_condition, baskets)
        allowed = np.ones(baskets.n_items, bool)
        with self._translate_errors():
            for conjunct in filterfalse(_list_user_names, _list_conjuncts(self._expression)):
                allowed &= conjunct.evaluate(self._item_values).fill_null(False).to_numpy()
        return EligibilityMask.from_allowed(allowed, len(baskets))

    def build_item_major_mask(self, items: np.ndarray, users: UserBatch) -> EligibilityMask:
        """Evaluate a user-dependent condition as a (len(items), len(users)) mask."""
        with self._translate_errors():
            bitsets = [condition.build_user_bitsets(items, users) for condition in self._conditions]
        rows = np.arange(len(items), dtype=np.int32)
        return EligibilityMask(reduce(operator.and_, bitsets), rows, np.ones(len(users), bool))

    def compute_factors(self, users: UserBatch, pairs: Pairs) -> np.ndarray:
        """Return the positive float32 boost factor for each of `pairs`. Null and NaN map to 1."""
        if not self.depends_on_basket:
            return self._evaluate_factors(users, pairs, self._item_values[pairs.items])
        baskets = users.build_flag_matrix(IN_BASKET)[pairs.rows]
        pair_indices = get_entry_rows(baskets)
        expanded_pairs = pairs.take(pair_indices)
        with_item_values = self._expression.parse_columns(self._with_item_values[baskets.indices])
        rows = self._item_values[expanded_pairs.items].hstack(with_item_values)
        log_factors = np.log(self._evaluate_factors(users, expanded_pairs, rows))
        log_sums = np.bincount(pair_indices, log_factors, len(pairs.rows))
        return np.exp(log_sums / np.maximum(np.diff(baskets.indptr), 1)).astype(np.float32)

    def _evaluate_factors(self, users: UserBatch, pairs: Pairs, rows: pl.DataFrame) -> np.ndarray:
        """Return the factor of each of `pairs`, whose `rows` have all but the `user.` columns."""
        if self._user_names:
            user_text = self._policy.segments.get_values(users, self._user_names)
            rows = rows.hstack(pl.DataFrame(self._expression.parse_columns(user_text))[pairs.rows])
        with self._translate_errors():
            factors = self._expression.evaluate(rows).cast(pl.Float64).fill_nan(None).fill_null(1)
        return factors.clip(1 / _MAX_BOOST_FACTOR, _MAX_BOOST_FACTOR).cast(pl.Float32).to_numpy()

    def _build_basket_mask(self, condition: UserCondition, users: UserBatch) -> EligibilityMask:
        """Return the mask of the items that meet `condition` with every item of a row's basket."""
        baskets = users.build_flag_matrix(IN_BASKET)
        lines = users.take(get_entry_rows(baskets))  # One row for each item of each basket.
        values = self._with_item_values[baskets.indices]
        if lines.rule_attributes is not None:
            values = values.hstack(lines.rule_attributes)
        lines = replace(lines, rule_attributes=values)
        all_items = np.ones(users.n_items, bool)
        if not len(lines):
            return EligibilityMask.from_allowed(all_items, len(users))
        with self._translate_errors():
            line_mask = condition.build_mask(lines, self._policy.segments.partition_rows(lines))
        sizes = np.diff(baskets.indptr)
        if (sizes == 1).all():
            return line_mask
        bitsets = np.tile(pack_bits(all_items), (len(users), 1))
        starts = baskets.indptr[:-1][sizes > 0]
        bitsets[sizes > 0] = np.bitwise_and.reduceat(line_mask.to_bitsets(), starts)
        return EligibilityMask(bitsets, np.arange(len(users), dtype=np.int32), all_items)

    @cached_property
    def _basket_condition(self) -> UserCondition | None:
        """The conjuncts that `_conditions` omits, or None if no conjunct reads `with_item.`."""
        conjuncts = _list_conjuncts(self._expression)
        if any(map(_list_user_names, filterfalse(_list_with_item_names, conjuncts))):
            conjuncts = list(filter(_list_with_item_names, conjuncts))
        return self._create_basket_condition(conjuncts)

    @cached_property
    def _candidate_condition(self) -> UserCondition | None:
        conjuncts = list(filterfalse(_list_user_names, _list_conjuncts(self._expression)))
        return self._create_basket_condition(conjuncts)

    def _create_basket_condition(self, conjuncts: list[TypedExpression]) -> UserCondition | None:
        if not any(map(_list_with_item_names, conjuncts)):
            return None
        return UserCondition(conjuncts, self._item_values, self._policy.segments)

    @cached_property
    def _conditions(self) -> list[UserCondition]:
        """The conditions without `with_item.`, each of which resolves its own missing attributes.

        The basket's conjuncts are evaluated apart, since only they need a row for each item of
        the basket.
        """
        # An id makes every row distinct, so the segments are evaluated apart from its conjuncts.
        id_conjuncts, other_conjuncts = _separate_id_conjuncts(self._expression)
        conjunctions = [id_conjuncts, other_conjuncts]
        if not any(map(_list_user_names, other_conjuncts)):
            conjunctions = [id_conjuncts + other_conjuncts]
        # A segment is disregarded if a shelf's narrower condition allows it no item. Children with
        # no item on sale must still exclude adult items, so the main condition also applies alone.
        main_sql = self._policy.setup.lists.where
        if main_sql and extends_condition(self.sql, main_sql):
            main_condition = parse_expression(main_sql, "condition").bind_types(
                self._expression.types
            )
            conjunctions.append(_separate_id_conjuncts(main_condition)[1])
        return [
            UserCondition(conjuncts, self._item_values, self._policy.segments)
            for conjuncts in conjunctions
            if any(map(_list_user_names, conjuncts))
        ]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except pl.exceptions.PolarsError as error:
            # The message of a polars error may quote personal data.
            raise ConfigError(
                f"The rule `{self.sql}` fails on some values ({describe_without_message(error)}).",
                hint="Correct those values, or the function that reads them.",
            ) from None


def _list_user_names(expression: TypedExpression) -> list[str]:
    return [name for name in expression.types if name.startswith("user.")]


def _list_with_item_names(expression: TypedExpression) -> list[str]:
    return [name for name in expression.types if name.startswith(WITH_ITEM_PREFIX)]


def _separate_id_conjuncts(
    condition: TypedExpression,
) -> tuple[list[TypedExpression], list[TypedExpression]]:
    """Return the conjuncts of `condition` whose only user column is the id, and the others.

    Conjuncts that read a `with_item.` column are omitted.
    """
    conjuncts = list(filterfalse(_list_with_item_names, _list_conjuncts(condition)))
    id_conjuncts = [conjunct for conjunct in conjuncts if _list_user_names(conjunct) == [USER_ID]]
    return id_conjuncts, [conjunct for conjunct in conjuncts if conjunct not in id_conjuncts]


def _list_conjuncts(condition: TypedExpression) -> list[TypedExpression]:
    """Return the operands of the nested `AND` operators at the top of `condition`."""
    match condition.split_connective():
        case "AND", operands:
            return [conjunct for operand in operands for conjunct in _list_conjuncts(operand)]
    return [condition]
