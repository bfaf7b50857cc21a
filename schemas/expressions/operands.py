"""Typed operands, and the conversions that give two operands one dtype without losing precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

import polars as pl

from nightrec.schemas.column_types import DTYPES, MAX_EXACT_FLOAT, PLACEHOLDERS, ColumnType
from nightrec.schemas.columns import TypeName

NUMERIC_TYPES: tuple[TypeName, ...] = ("integer", "number", "boolean")
# For an equality, it replaces a value that is no integer. It is beyond the range of any id.
UNEQUAL_INTEGER = 2**127 - 1
_MAX_INTEGER_AS_FLOAT = 1e38
_CONSTANT_TYPES: dict[type, TypeName] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    datetime: "date",
}
_TYPE_DESCRIPTIONS = {"integer": "integers", "number": "numbers", "date": "dates"}


class TypeMismatchError(ValueError):
    """An operator cannot be applied to the types of its operands.

    Attributes:
        column: The column whose type is the likely cause, if any.
        suggested_type: A type of `column` that the operator accepts.
    """

    def __init__(
        self, message: str, column: str | None = None, suggested_type: TypeName = "number"
    ) -> None:
        super().__init__(message)
        self.column = column
        self.suggested_type = suggested_type


@dataclass(frozen=True, eq=False)
class Operand:
    """A compiled subexpression.

    Attributes:
        expr: The polars expression, of the dtype `DTYPES[type.name]`.
        type: The type and format. A constant that is compared with the operand is parsed by it.
        column: The column that the value comes from, for error messages.
        is_constant: Whether the operand is a literal.
        value: The literal's value.
    """

    expr: pl.Expr
    type: ColumnType
    column: str | None = None
    is_constant: bool = False
    value: Any = None

    @classmethod
    def from_constant(cls, value: Any, null_type: TypeName = "boolean") -> Self:
        """Create the operand for the literal `value`. NULL gets the type `null_type`."""
        type_name = _CONSTANT_TYPES.get(type(value), null_type)
        expr = pl.lit(value, DTYPES[type_name])
        return cls(expr, ColumnType(type_name), is_constant=True, value=value)

    @property
    def is_null(self) -> bool:
        """Whether the operand is the literal NULL."""
        return self.is_constant and self.value is None

    @property
    def is_quoted(self) -> bool:
        """Whether the operand is a string literal."""
        return isinstance(self.value, str)

    def with_result(self, expr: pl.Expr, type_name: TypeName) -> Operand:
        """Return the operand for `expr`, which is computed from this operand."""
        return Operand(expr, replace(self.type, name=type_name), self.column)

    def create_error(self, requirement: str, suggested_type: TypeName) -> TypeMismatchError:
        """Create the error for an operand that is not of the type that `requirement` needs."""
        if self.is_constant:
            return TypeMismatchError(f"{self.value!r} {requirement}")
        description = _TYPE_DESCRIPTIONS.get(self.type.name, self.type.name)
        message = f"{self.column or 'an operand'} holds {description}, which {requirement}"
        return TypeMismatchError(message, self.column, suggested_type)


def to_numeric(operand: Operand) -> Operand:
    """Convert `operand` to an integer or a number. A Boolean is 0 or 1."""
    if operand.is_quoted:
        operand = parse_constant(operand, Operand.from_constant(0.0))
    if operand.type.name == "boolean":
        return operand.with_result(operand.expr.cast(pl.Int128), "integer")
    if operand.type.name not in NUMERIC_TYPES:
        raise operand.create_error("cannot be used as a number", "number")
    return operand


def to_condition(operand: Operand) -> pl.Expr:
    """Convert `operand` to a Boolean. A number is true unless it is 0."""
    if operand.type.name not in NUMERIC_TYPES:
        raise operand.create_error("is not true or false", "boolean")
    return operand.expr if operand.type.name == "boolean" else operand.expr != 0


def to_text(operand: Operand) -> Operand:
    """Convert `operand` to text in a canonical format, such as `17`, `true` or `2026-01-31`."""
    expr = operand.expr
    match operand.type.name:
        case "text":
            return operand
        case "tags":
            expr = expr.list.join(operand.type.list_separator)
        case "date":
            expr = expr.dt.strftime("%F %T" if operand.type.has_times else "%F")
        case "number":
            expr = expr.cast(pl.String).str.strip_suffix(".0")
        case _:
            expr = expr.cast(pl.String)
    return Operand(expr, replace(operand.type, name="text", is_orderable=False), operand.column)


def parse_constants(constants: Sequence[Operand], target: Operand) -> list[Any]:
    """Return the values of `constants` for a comparison with `target`.

    Returns:
        For each constant, its value in the type of `target`, or as a number if `target` is numeric.
        None is for NULL, and for quoted text that is not a number.

    Raises:
        TypeMismatchError: If a constant cannot be compared with `target`.
    """
    type_name = target.type.name
    if type_name == "tags":
        return [None if constant.is_null else str(constant.value) for constant in constants]
    texts = pl.Series([c.value if c.is_quoted else None for c in constants], dtype=pl.String)
    parsed_values = _parse_quoted_values(texts, target.type)
    results = []
    for constant, parsed_value in zip(constants, parsed_values, strict=True):
        if constant.is_quoted:
            is_valid = parsed_value is not None or type_name in ("integer", "number")
        else:
            is_valid = constant.is_null or type_name in NUMERIC_TYPES
        if not is_valid:
            raise create_comparison_error(target, constant)
        results.append(parsed_value if constant.is_quoted else constant.value)
    return results


def parse_constant(constant: Operand, target: Operand) -> Operand:
    """Convert `constant` as `parse_constants` does, but reject text that is not a number."""
    if constant.is_null:
        return Operand.from_constant(None, target.type.name)
    lenient_target = replace(target, type=replace(target.type, has_leading_zeros=True))
    (value,) = parse_constants([constant], lenient_target)
    if value is None:
        raise create_comparison_error(target, constant)
    return Operand.from_constant(value)


def is_placeholder(constant: Operand) -> bool:
    """Return whether `constant` is a word for a missing value, such as `'unknown'`."""
    return constant.is_quoted and constant.value.strip().lower() in PLACEHOLDERS


def create_comparison_error(left: Operand, right: Operand) -> TypeMismatchError:
    """Create the error for `left` and `right`, whose types cannot be compared."""
    if left.is_constant or (right.type.name in ("text", "tags") and not right.is_constant):
        left, right = right, left
    if right.is_constant:
        description = repr(right.value)
    else:
        description = right.column or f"the type {right.type.name}"
    suggested_type = "number" if right.type.name == "integer" else right.type.name
    if right.is_quoted and _parse_quoted_values(pl.Series([right.value]), ColumnType("date"))[0]:
        suggested_type = "date"
    return left.create_error(f"cannot be compared with {description}", suggested_type)


def build_numeric_key(operator: str, operand: Operand, other: Operand) -> pl.Expr:
    """Return the key of `operand` in `operand operator other`, for integers and numbers.

    A float cannot represent every 64-bit integer, so the number is rounded to an integer instead:
    for an integer `i`, `2.5 >= i` equals `2 >= i`, and `2.5 > i` equals `3 > i`.
    """
    if operand.type.name == other.type.name:
        return operand.expr
    integer = operand if operand.type.name == "integer" else other
    if integer.is_constant and abs(integer.value) <= MAX_EXACT_FLOAT:
        return operand.expr.cast(pl.Float64)
    if operand is integer:
        return operand.expr
    bounded = operand.expr.clip(-_MAX_INTEGER_AS_FLOAT, _MAX_INTEGER_AS_FLOAT)
    if operator == "=":
        unequal = pl.lit(UNEQUAL_INTEGER, pl.Int128)
        return pl.when(bounded != bounded.floor()).then(unequal).otherwise(bounded.cast(pl.Int128))
    return (bounded.floor() if operator in (">=", "<") else bounded.ceil()).cast(pl.Int128)


def build_text_ordering_key(operand: Operand, other: Operand) -> pl.Expr:
    """Return the key that orders the text `operand` against `other`.

    A placeholder is null, since `unknown` would otherwise be greater than a code such as `R5`.

    Raises:
        TypeMismatchError: If the text may be meant as numbers or dates.
    """
    is_against_word = other.is_quoted and not any(map(str.isdigit, other.value))
    if not operand.type.is_orderable and not is_against_word:
        raise operand.create_error(
            "is not ordered, since it has digits, but is not all numbers or all dates", "number"
        )
    if operand.is_constant:
        return operand.expr
    return pl.when(~operand.expr.str.to_lowercase().is_in(PLACEHOLDERS)).then(operand.expr)


def unify_operands(operands: Sequence[Operand]) -> list[Operand]:
    """Convert `operands`, the possible results of `CASE` or `COALESCE`, to one type."""
    typed = [operand for operand in operands if not (operand.is_null or operand.is_quoted)]
    target = min(typed or operands, key=lambda operand: (operand.is_null, operand.is_constant))
    if target.type.name not in ("text", "tags"):
        operands = [_parse_if_possible(operand, target) for operand in operands]
    type_names = {operand.type.name for operand in operands if not operand.is_null}
    if len(type_names) <= 1:
        type_name = type_names.pop() if type_names else "boolean"
    elif type_names.issubset(NUMERIC_TYPES):
        type_name = "number" if "number" in type_names else "integer"
    else:
        type_name = "tags" if "tags" in type_names else "text"
    is_orderable = len(type_names) <= 1 and all(operand.type.is_orderable for operand in operands)
    result_type = replace(target.type, name=type_name, is_orderable=is_orderable)
    return [
        Operand(_cast_operand(operand, result_type), result_type, target.column)
        for operand in operands
    ]


def _parse_if_possible(operand: Operand, target: Operand) -> Operand:
    if operand.is_quoted:
        (value,) = _parse_quoted_values(pl.Series([operand.value]), target.type)
        return operand if value is None else Operand.from_constant(value)
    return operand


def _cast_operand(operand: Operand, result_type: ColumnType) -> pl.Expr:
    if operand.is_null:
        return pl.lit(None, DTYPES[result_type.name])
    if result_type.name == "text":
        return to_text(operand).expr
    if result_type.name == "tags" and operand.type.name != "tags":
        return to_text(operand).expr.str.split(result_type.list_separator)
    return operand.expr.cast(DTYPES[result_type.name])


def _parse_quoted_values(texts: pl.Series, column_type: ColumnType) -> list[Any]:
    """Parse `texts` as `column_type`. For a numeric type, any numeric spelling is accepted."""
    if column_type.name == "text" or not texts.count():
        return texts.to_list()
    if column_type.name not in NUMERIC_TYPES:
        return column_type.parse_text(texts).to_list()
    # The column's digit grouping does not apply to the config, where '1.234' is a decimal.
    literal_type = replace(column_type, decimal_comma=None)
    attempts = [replace(literal_type, name=name).parse_text(texts) for name in NUMERIC_TYPES]
    return [
        next((value for value in candidates if value is not None), None)
        for candidates in zip(*attempts, strict=True)
    ]
