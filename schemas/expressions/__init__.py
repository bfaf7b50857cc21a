"""The SQL expressions of the list rules and of `logs.where`.

Only the config's text is parsed as SQL. Table values enter an expression as columns, so they
cannot inject SQL. An expression goes through three stages:

1. `parse_expression` checks the text, and returns an `Expression`.
2. `Expression.bind_types` checks it against the column types, and returns a `TypedExpression`.
3. `TypedExpression.parse_columns` converts text columns, and `evaluate` computes the result.

`TypedExpression.split_connective` and `split_comparison` expose the structure of a condition, so
that a caller can evaluate it without a cross join of users and items.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

import polars as pl

from nightrec.schemas.column_types import DTYPES, ColumnType
from nightrec.schemas.columns import TypeName
from nightrec.schemas.expressions import syntax
from nightrec.schemas.expressions.compiler import Compiler
from nightrec.schemas.expressions.implied_types import find_implied_types, get_result_type
from nightrec.schemas.expressions.operands import TypeMismatchError, to_condition, to_numeric
from nightrec.schemas.expressions.syntax import Call, Node

MAX_LENGTH = 20_000  # Characters.
WITH_ITEM_PREFIX = "with_item."  # Names a column of the item that a shelf's list is keyed by.

ResultType = Literal["condition", "number"]

_RESULT_TYPE_ERRORS = {
    "condition": (
        "the result is not true or false. Write it like item.price < 20 AND user.Country = 'France'"
    ),
    "number": "the result is not a number. Write it like 1 + item.margin",
}
_MAX_POLARS_MESSAGE_LENGTH = 120  # Characters.
_CACHE_SIZE = 256  # Expressions.
_RESULT = "(result)"


class Expression:
    """A SQL expression whose syntax is valid. It is independent of the column types.

    Args:
        sql: The expression text from the config.
        result_type: Whether `sql` must evaluate to a Boolean or a number.

    Attributes:
        root: The syntax tree.
        names: The columns that `sql` references, such as `item.price`, in order of first use.
        source_names: The distinct results of `get_source_name` for `names`.

    Raises:
        ValueError: If the expression is invalid. The message is worded to follow the config key.
    """

    def __init__(self, sql: str, result_type: ResultType) -> None:
        self.sql = sql
        self.result_type = result_type
        if len(sql) > MAX_LENGTH:
            raise ValueError(
                f"the expression is over {MAX_LENGTH:,} characters. Put the values in a column"
            )
        self.root = syntax.parse_sql(sql)
        self.names = syntax.list_column_names(self.root)
        self.source_names = list(dict.fromkeys(map(get_source_name, self.names)))
        if not self.names:
            raise ValueError("the expression must use at least one column")
        if isinstance(self.root, Call) and self.root.operator not in syntax.SELECTORS:
            is_condition = get_result_type(self.root, {}) == "boolean"
            if is_condition != (result_type == "condition"):
                raise ValueError(_RESULT_TYPE_ERRORS[result_type])

    def find_implied_types(
        self, types: Mapping[str, ColumnType], ordering_default: TypeName | None = "number"
    ) -> dict[str, TypeName]:
        """Return the types that the text implies for columns not in `types`, as `qty > 0` does.

        Columns that are ordered only against each other get the type `ordering_default`.
        """
        root_type: TypeName = "boolean" if self.result_type == "condition" else "number"
        known_types = {name: column_type.name for name, column_type in types.items()}
        return find_implied_types(self.root, root_type, known_types, ordering_default)

    def bind_types(self, types: Mapping[str, ColumnType]) -> TypedExpression:
        """Compile the expression for the column `types`. The result is memoized.

        A `with_item.` column has the type of its `item.` column. A column that is not in `types`
        has its implied type, or else the type `text`.

        Raises:
            TypeMismatchError: If an operator does not accept the type of an operand.
        """
        known_types = {
            name: column_type
            for name in self.names
            if (column_type := types.get(name) or types.get(get_source_name(name)))
        }
        return _bind_expression(self, frozendict(known_types))


class Comparison(NamedTuple):
    """A condition that is equivalent to `user_key operator item_key`, and null if a key is null.

    The keys have the same dtype: Int128, Float64, Datetime or String. As an exception, with the
    operator `=` either key may be a List(String) of tags, and the condition is then whether the
    keys have a tag in common.

    Attributes:
        operator: One of `=`, `<`, `<=`, `>` and `>=`.
        user_key: An expression over `user.` and `with_item.` columns only.
        item_key: An expression over `item.` columns only.
    """

    operator: str
    user_key: TypedExpression
    item_key: TypedExpression


class TypedExpression:
    """An expression that is compiled for the types of its columns. Create it with `bind_types`.

    Attributes:
        types: The type of each column that the expression references, in order of first use.
    """

    def __init__(self, node: Node, compiler: Compiler, result: pl.Expr) -> None:
        self._node = node
        self._steps = compiler.steps
        self._result = result.alias(_RESULT)
        self.types = {name: compiler.types[name] for name in syntax.list_column_names(node)}

    def parse_columns(self, rows: pl.DataFrame) -> list[pl.Series]:
        """Convert the columns of `rows` that are in `types` from text to their types.

        A value that does not fit becomes null. A column that is not text is only cast.
        """
        return [
            column_type.parse_text(rows[name])
            if rows[name].dtype == pl.String
            else rows[name].cast(DTYPES[column_type.name])
            for name, column_type in self.types.items()
            if name in rows
        ]

    def evaluate(self, rows: pl.DataFrame) -> pl.Series:
        """Return the value for each of `rows`, which has the result of `parse_columns`.

        A condition gives Booleans and a number gives Float64, with null for an unknown result.
        """
        for add_column in self._steps:
            rows = add_column(rows)
        return rows.with_columns(self._result)[_RESULT]

    def split_connective(self) -> tuple[str, list[TypedExpression]] | None:
        """Return the top operator, `AND`, `OR` or `NOT`, and its operands, or None for a leaf.

        `a != b` is `NOT a = b`, `BETWEEN` is an `AND`, and `IN` with a column in its list is an
        `OR`. An operand may reference no column.
        """
        node = self._node
        if not isinstance(node, Call) or node.operator not in syntax.CONNECTIVES:
            return None
        parts = []
        for operand in node.operands:
            compiler = Compiler(self.types)
            condition = to_condition(compiler.compile_node(operand, node.operator == "NOT"))
            parts.append(TypedExpression(operand, compiler, condition))
        return node.operator, parts

    def split_comparison(self) -> Comparison | None:
        """Return the keys of a comparison of user columns with item columns, or else None."""
        node = self._node
        if not isinstance(node, Call) or node.operator not in syntax.MIRRORED_OPERATORS:
            return None
        operator = node.operator
        user_node, item_node = node.operands
        if _get_sides(user_node) == {"item"}:
            operator = syntax.MIRRORED_OPERATORS[operator]
            user_node, item_node = item_node, user_node
        if _get_sides(user_node) != {"user"} or _get_sides(item_node) != {"item"}:
            return None
        user_compiler = Compiler(self.types)
        item_compiler = Compiler(self.types)
        user_operand = user_compiler.compile_node(user_node)
        item_operand = item_compiler.compile_node(item_node)
        user_key = user_compiler.build_key(operator, user_operand, item_operand)
        item_key = item_compiler.build_key(
            syntax.MIRRORED_OPERATORS[operator], item_operand, user_operand
        )
        return Comparison(
            operator,
            TypedExpression(user_node, user_compiler, user_key),
            TypedExpression(item_node, item_compiler, item_key),
        )


def get_source_name(name: str) -> str:
    """Return the `item.` column that the `with_item.` column `name` reads, or else `name`."""
    if name.startswith(WITH_ITEM_PREFIX):
        return f"item.{name.removeprefix(WITH_ITEM_PREFIX)}"
    return name


@lru_cache(_CACHE_SIZE)
def parse_expression(sql: str, result_type: ResultType) -> Expression:
    """Return the memoized `Expression` for the list rule `sql`, whose columns are qualified.

    Raises:
        ValueError: If the expression is invalid. The message is worded to follow the config key.
    """
    expression = Expression(sql, result_type)
    for name in expression.names:
        if not name.startswith(("user.", "item.", WITH_ITEM_PREFIX)):
            raise ValueError(f"write `{name}` as item.{name} or user.{name}, or quote it as 'text'")
    return expression


@lru_cache(_CACHE_SIZE)
def _bind_expression(expression: Expression, types: Mapping[str, ColumnType]) -> TypedExpression:
    implied_types = expression.find_implied_types(types)
    all_types = {
        name: types.get(name) or ColumnType(implied_types.get(name, "text"), has_leading_zeros=True)
        for name in expression.names
    }
    compiler = Compiler(all_types)
    schema = {name: DTYPES[column_type.name] for name, column_type in all_types.items()}
    try:
        operand = compiler.compile_node(expression.root)
        if expression.result_type == "condition":
            result = to_condition(operand)
        else:
            result = to_numeric(operand).expr.cast(pl.Float64)
        typed_expression = TypedExpression(expression.root, compiler, result)
        typed_expression.evaluate(pl.DataFrame(schema=schema).clear(1))
    except pl.exceptions.PolarsError as error:  # Such as a wrong number of arguments.
        cause = str(error).partition("\n")[0][:_MAX_POLARS_MESSAGE_LENGTH]
        raise TypeMismatchError(f"a function has invalid arguments ({cause})") from None
    return typed_expression


def _get_sides(node: Node) -> set[str]:
    """Return the sides that `node` reads. A query row supplies `with_item`, as it does `user`."""
    return {
        "item" if name.startswith("item.") else "user" for name in syntax.list_column_names(node)
    }
