"""Compilation of a syntax tree to polars expressions, with SQL's three-valued logic."""

import operator as python_operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import polars as pl

from nightrec.schemas.column_types import DTYPES, ColumnType
from nightrec.schemas.columns import TypeName
from nightrec.schemas.expressions import operands, syntax
from nightrec.schemas.expressions.implied_types import list_results
from nightrec.schemas.expressions.operands import (
    NUMERIC_TYPES,
    Operand,
    TypeMismatchError,
    to_condition,
    to_numeric,
    to_text,
)
from nightrec.schemas.expressions.syntax import Call, Column, Constant, Node

_OPERATORS: dict[str, Callable[[pl.Expr, pl.Expr], pl.Expr]] = {
    "=": python_operator.eq,
    "<": python_operator.lt,
    "<=": python_operator.le,
    ">": python_operator.gt,
    ">=": python_operator.ge,
    "+": python_operator.add,
    "-": python_operator.sub,
    "*": python_operator.mul,
}
_INTEGER_PRESERVING_FUNCTIONS = ("ABS", "CEIL", "CEILING", "FLOOR", "ROUND", "SIGN", "TRUNC")
# The indices of the arguments of a text function that are a position or a length.
_POSITION_ARGUMENTS = {
    "LEFT": (1,),
    "RIGHT": (1,),
    "LPAD": (1,),
    "RPAD": (1,),
    "SUBSTR": (1, 2),
    "SPLIT_PART": (2,),
}
_PER_TAG_FUNCTIONS = ("LOWER", "UPPER", "INITCAP", "LTRIM", "RTRIM")
_WILDCARDS = {"%": ".*", "_": "."}


class Compiler:
    """Compiles nodes for the given column types.

    The methods raise `TypeMismatchError` if an operator does not accept its operands' types.

    Attributes:
        types: The type of each column.
        steps: Functions that add intermediate columns to a frame. The compiled expressions refer
            to those columns, so the steps must be applied first, in order.
    """

    def __init__(self, types: Mapping[str, ColumnType]) -> None:
        self.types = types
        self.steps: list[Callable[[pl.DataFrame], pl.DataFrame]] = []

    def compile_node(self, node: Node, is_negated: bool = False) -> Operand:
        """Compile `node`. `is_negated` says whether it is the operand of `NOT`."""
        match node:
            case Column(name):
                return Operand(pl.col(name), self.types[name], name)
            case Constant(value):
                return Operand.from_constant(value)
            case Call(operator) if operator in syntax.PREDICATES:
                return Operand(self._compile_predicate(node, is_negated), ColumnType("boolean"))
            case Call(operator) if operator in syntax.SELECTORS:
                return self._compile_selector(node)
            case Call(operator) if operator in syntax.ARITHMETIC:
                return self._compile_arithmetic(node)
        return self._compile_function(node.operator, list(map(self.compile_node, node.operands)))

    def build_key(self, operator: str, operand: Operand, other: Operand) -> pl.Expr:
        """Return the key that replaces `operand` in the comparison `operand operator other`.

        Comparing the keys of both operands gives the exact result. The keys have one dtype, except
        that a list of tags is paired with text or with another list.
        """
        type_names = {operand.type.name, other.type.name}
        if type_names.issubset(NUMERIC_TYPES):
            return operands.build_numeric_key(operator, to_numeric(operand), to_numeric(other))
        if operator == "=" and type_names & {"text", "tags"}:
            return self._build_equality_key(operand, other)
        if len(type_names) > 1 or "tags" in type_names:
            raise operands.create_comparison_error(operand, other)
        if "text" in type_names:
            return operands.build_text_ordering_key(operand, other)
        return operand.expr

    def _build_equality_key(self, operand: Operand, other: Operand) -> pl.Expr:
        """Return the key of `operand` for an equality with `other`. One of them is text or tags."""
        if other.type.name == "tags" and operand.type.name != "tags":
            return to_text(operand).expr
        if operand.type.name != "text" or other.type.name == "text":
            return operand.expr
        if other.type.name not in ("integer", "number"):
            raise operands.create_comparison_error(operand, other)
        # An id such as `guest` differs from every number, so it must not become null.
        unequal = operands.UNEQUAL_INTEGER if other.type.name == "integer" else float("inf")
        parsed = self._parse_text(operand.expr, other.type)
        unequal_key = pl.lit(unequal, DTYPES[other.type.name])
        return pl.when(operand.expr.is_not_null()).then(parsed.fill_null(unequal_key))

    def _compile_predicate(self, call: Call, is_negated: bool) -> pl.Expr:
        operator = call.operator
        arguments = [self.compile_node(operand, operator == "NOT") for operand in call.operands]
        match operator:
            case "AND":
                return pl.all_horizontal(map(to_condition, arguments))
            case "OR":
                return pl.any_horizontal(map(to_condition, arguments))
            case "NOT":
                return ~to_condition(arguments[0])
            case "IS NULL":
                return arguments[0].expr.is_null()
            case "LIKE" | "ILIKE":
                return _compile_like(operator, *arguments)
            case "IN":
                return self._compile_membership(arguments[0], arguments[1:], is_negated)
        return self._compile_comparison(operator, arguments[0], arguments[1], is_negated)

    def _compile_comparison(
        self, operator: str, left: Operand, right: Operand, is_negated: bool = False
    ) -> pl.Expr:
        if left.is_null or right.is_null:
            return pl.lit(None, pl.Boolean)
        if operator == "=" and left.is_constant != right.is_constant:
            value, constant = (right, left) if left.is_constant else (left, right)
            return self._compile_membership(value, [constant], is_negated)
        if right.is_constant and (right.is_quoted or not left.is_quoted):
            right = operands.parse_constant(right, left)
        elif left.is_constant:
            left = operands.parse_constant(left, right)
        left_key = self.build_key(operator, left, right)
        right_key = self.build_key(syntax.MIRRORED_OPERATORS[operator], right, left)
        if left.type.name == right.type.name == "tags":
            return left_key.list.set_intersection(right_key).list.len() > 0
        if "tags" in (left.type.name, right.type.name):
            tags, tag = (left_key, right_key) if left.type.name == "tags" else (right_key, left_key)
            return pl.when(tag.is_not_null()).then(tags.list.contains(tag))
        return _OPERATORS[operator](left_key, right_key)

    def _compile_membership(
        self, value: Operand, constants: Sequence[Operand], is_negated: bool
    ) -> pl.Expr:
        """Compile `value IN (constants)`."""
        if value.is_constant:
            return pl.any_horizontal(self._compile_comparison("=", value, c) for c in constants)
        members = [item for item in operands.parse_constants(constants, value) if item is not None]
        if value.type.name == "tags":
            is_member = _compile_tag_membership(value, members)
        elif value.type.name in NUMERIC_TYPES:
            if not is_negated and any(map(operands.is_placeholder, constants)):
                raise value.create_error("are null where they are missing, so use IS NULL", "text")
            numeric = to_numeric(value)
            convert = int if numeric.type.name == "integer" else float
            exact_members = [convert(member) for member in members if _is_exact(member, convert)]
            is_member = _test_membership(numeric, exact_members)
        else:
            is_member = _test_membership(value, members)
        if any(constant.is_null for constant in constants):
            return is_member | pl.lit(None, pl.Boolean)
        return is_member

    def _compile_selector(self, call: Call) -> Operand:
        results = operands.unify_operands(list(map(self.compile_node, list_results(call))))
        exprs = [result.expr for result in results]
        if call.operator == "COALESCE":
            expr = pl.coalesce(exprs)
        elif call.operator == "CASE":
            expr = exprs[-1]
            branches = zip(call.operands[:-1:2], exprs[:-1], strict=True)
            for condition, result in reversed(list(branches)):
                expr = (
                    pl.when(to_condition(self.compile_node(condition))).then(result).otherwise(expr)
                )
        else:
            self.build_key("<", results[0], results[0])  # Rejects a type with no order.
            expr = (pl.max_horizontal if call.operator == "GREATEST" else pl.min_horizontal)(exprs)
        return replace(results[0], expr=expr)

    def _compile_arithmetic(self, call: Call) -> Operand:
        match call:
            case Call(
                "+" | "-" as operator, (date_node, Call("INTERVAL", (Constant(interval),)))
            ) | Call("+" as operator, (Call("INTERVAL", (Constant(interval),)), date_node)):
                date = self._convert_to_date(self.compile_node(date_node))
                column_name = self._add_column(date.expr)
                sql = f'"{column_name}" {operator} INTERVAL {_format_constant(interval)}'
                return date.with_result(pl.sql_expr(sql), "date")
        left, right = (to_numeric(self.compile_node(operand)) for operand in call.operands)
        is_integer = left.type.name == right.type.name == "integer" and call.operator != "/"
        type_name: TypeName = "integer" if is_integer else "number"
        left_expr = left.expr.cast(DTYPES[type_name])
        right_expr = right.expr.cast(DTYPES[type_name])
        if call.operator == "/":
            # polars multiplies by the reciprocal of a constant divisor, so that 3 / 10 != 0.3.
            # Adding a column of zeros prevents that.
            divisor = right_expr + left_expr.is_null().cast(pl.Float64)
            expr = left_expr / pl.when(divisor != 0).then(divisor)
        elif call.operator == "%":  # In SQL, the remainder has the sign of the dividend.
            expr = left_expr.abs() % right_expr.abs() * left_expr.sign()
        else:
            expr = _OPERATORS[call.operator](left_expr, right_expr)
        # `expr` and `fill_nan` repeat their operands. Without an intermediate column, the size of a
        # chain such as `a + b + c` would be exponential in its length.
        column_name = self._add_column(expr if is_integer else expr.fill_nan(None))
        return Operand(pl.col(column_name), ColumnType(type_name))

    def _compile_function(self, name: str, arguments: list[Operand]) -> Operand:
        match name:
            case "||":
                texts = (to_text(argument).expr for argument in arguments)
                return Operand(pl.concat_str(texts), ColumnType("text"))
            case "CAST":
                return self._compile_cast(arguments[0], arguments[1].value)
            case "DATE":
                date = self._compile_cast(arguments[0], "date")
                day_type = replace(date.type, has_times=False)
                return Operand(date.expr.dt.truncate("1d"), day_type, date.column)
            case "INTERVAL":
                raise TypeMismatchError(
                    "an INTERVAL can only be added to or subtracted from a date"
                )
        if name in _PER_TAG_FUNCTIONS and len(arguments) == 1 and arguments[0].type.name == "tags":
            tags = arguments[0]
            text = self._call_polars_function(name, arguments)
            return tags.with_result(text.expr.str.split(tags.type.list_separator), "tags")
        return self._call_polars_function(name, arguments)

    def _call_polars_function(self, name: str, arguments: list[Operand]) -> Operand:
        """Compile a call of one of `syntax.FUNCTIONS`, which polars' SQL implements."""
        argument_type, result_type = syntax.FUNCTIONS[name]
        if name in _INTEGER_PRESERVING_FUNCTIONS and arguments:
            result_type = to_numeric(arguments[0]).type.name
        sql_arguments = []
        for index, argument in enumerate(arguments):
            if argument.is_constant and (index or name == "DATE_PART"):
                sql_arguments.append(_format_constant(argument.value))
                continue
            if index in _POSITION_ARGUMENTS.get(name, ()):
                expr = to_numeric(argument).expr.cast(pl.Int64, strict=False)
            elif argument_type == "number":
                expr = to_numeric(argument).expr.cast(DTYPES[result_type])
            elif argument_type == "date":
                expr = self._convert_to_date(argument).expr
            else:
                expr = to_text(argument).expr
            sql_arguments.append(f'"{self._add_column(expr)}"')
        result = pl.sql_expr(f"{name}({', '.join(sql_arguments)})").cast(DTYPES[result_type])
        if name in _PER_TAG_FUNCTIONS:  # These do not make unordered text orderable.
            return to_text(arguments[0]).with_result(result, "text")
        is_number = result_type == "number"
        return Operand(result.fill_nan(None) if is_number else result, ColumnType(result_type))

    def _compile_cast(self, operand: Operand, type_name: TypeName) -> Operand:
        """Compile `CAST`, which gives null for a value that does not fit, as `TRY_CAST` does."""
        if type_name == "text":
            return Operand(to_text(operand).expr, ColumnType("text"), operand.column)
        if type_name == operand.type.name:
            return Operand(operand.expr, operand.type, operand.column)
        if type_name in NUMERIC_TYPES and operand.type.name in NUMERIC_TYPES:
            expr = operand.expr.cast(DTYPES[type_name], strict=False)
            return operand.with_result(expr, type_name)
        target_type = replace(operand.type, name=type_name, has_leading_zeros=True)
        expr = self._parse_text(to_text(operand).expr, target_type)
        return Operand(expr, target_type, operand.column)

    def _convert_to_date(self, operand: Operand) -> Operand:
        if operand.is_constant:
            return operands.parse_constant(operand, Operand.from_constant(None, "date"))
        if operand.type.name != "date":
            raise operand.create_error("cannot be used as a date", "date")
        return operand

    def _parse_text(self, text: pl.Expr, column_type: ColumnType) -> pl.Expr:
        name = self._add_column(text)
        self.steps.append(
            lambda rows: rows.with_columns(column_type.parse_text(rows[name]).alias(name))
        )
        return pl.col(name)

    def _add_column(self, expr: pl.Expr) -> str:
        """Add a step that stores `expr` as a column, and return the column's name."""
        name = f"(step {len(self.steps)})"
        self.steps.append(lambda rows: rows.with_columns(expr.alias(name)))
        return name


def _is_exact(number: float, convert: Callable[[float], float]) -> bool:
    """Return whether `convert`, `int` or `float`, preserves `number` within the range of Int128."""
    return abs(number) < operands.UNEQUAL_INTEGER and convert(number) == number


def _test_membership(value: Operand, members: list) -> pl.Expr:
    dtype = DTYPES[value.type.name]
    if len(members) == 1:
        return value.expr == pl.lit(members[0], dtype)
    return value.expr.is_in(pl.Series(members, dtype=dtype).implode())


def _compile_tag_membership(tags: Operand, members: list[str]) -> pl.Expr:
    """Test whether `tags` has one of `members`. A member such as `A|B` requires all of its tags."""
    separator = tags.type.list_separator
    single_tags = pl.Series([tag for tag in members if separator not in tag], dtype=pl.String)
    tests = [tags.expr.list.eval(pl.element().is_in(single_tags.implode())).list.any()]
    for member in members:
        if separator in member:
            required_tags = map(str.strip, member.split(separator))
            tests.append(pl.all_horizontal(map(tags.expr.list.contains, required_tags)))
    return pl.any_horizontal(tests)


def _compile_like(
    operator: str, value: Operand, pattern: Operand, escape: Operand | None = None
) -> pl.Expr:
    """Compile `LIKE`. Tags match if one tag does, unless `pattern` contains their separator."""
    flags = "(?si)" if operator == "ILIKE" else "(?s)"
    if not pattern.is_quoted:
        if escape or value.type.name == "tags":
            raise TypeMismatchError("LIKE needs a quoted pattern for tags, and with ESCAPE")
        body = to_text(pattern).expr.str.escape_regex().str.replace_many(_WILDCARDS)
        return to_text(value).expr.str.contains(
            pl.concat_str(pl.lit(f"{flags}^"), body, pl.lit("$"))
        )
    escaped_character = f"{re.escape(str(escape.value))}.|" if escape else ""
    parts = (
        _WILDCARDS.get(token) or pl.escape_regex(token[-1])
        for token in re.findall(f"{escaped_character}.", pattern.value, re.DOTALL)
    )
    regex = f"{flags}^{''.join(parts)}$"
    if value.type.name == "tags" and value.type.list_separator not in pattern.value:
        return value.expr.list.eval(pl.element().str.contains(regex)).list.any()
    return to_text(value).expr.str.contains(regex)


def _format_constant(value: syntax.Scalar) -> str:
    """Return `value` as a SQL literal."""
    if isinstance(value, str):
        return "'{}'".format(value.replace("'", "''"))
    return "NULL" if value is None else str(value)
