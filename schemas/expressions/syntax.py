"""Parsing SQL text to a syntax tree with a small set of operators.

Only this module uses sqlglot. It rejects any construct whose result could depend on other rows, on
the clock or on files, and rewrites redundant syntax: `!=` becomes `NOT` and `=`, for example.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlglot import exp
from sqlglot.dialects.postgres import Postgres
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.parsers.postgres import PostgresParser

from nightrec.schemas.columns import TypeName

type Scalar = str | int | float | bool | None
type Node = Column | Constant | Call

ORDERINGS = ("<", "<=", ">", ">=")
# For each comparison, the operator that gives the same result on swapped operands.
MIRRORED_OPERATORS = {"=": "=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
ARITHMETIC = ("+", "-", "*", "/", "%")
CONNECTIVES = ("AND", "OR", "NOT")
PREDICATES = (*CONNECTIVES, *ORDERINGS, "=", "IN", "LIKE", "ILIKE", "IS NULL")
# The operators whose result is one of their operands.
SELECTORS = ("CASE", "COALESCE", "GREATEST", "LEAST")
_MATH_FUNCTIONS = (
    "ABS CEIL CEILING FLOOR ROUND SIGN TRUNC CBRT DEGREES EXP LN LOG LOG10 LOG1P LOG2 PI POW POWER "
    "RADIANS SQRT SIN COS TAN COT ASIN ACOS ATAN ATAN2 SIND COSD TAND COTD ASIND ACOSD ATAND ATAN2D"
)
_TEXT_FUNCTIONS = (
    "CONCAT CONCAT_WS INITCAP LEFT LOWER LPAD LTRIM REPLACE REVERSE RIGHT RPAD RTRIM SPLIT_PART "
    "SUBSTR UPPER"
)
_TEXT_MEASURES = "BIT_LENGTH CHARACTER_LENGTH CHAR_LENGTH LENGTH OCTET_LENGTH STRPOS"
_DATE_FIELDS = "DATE_PART YEAR QUARTER MONTH WEEK DAY HOUR MINUTE SECOND"
# The functions that polars evaluates, with the type of their main argument and of their result.
FUNCTIONS: dict[str, tuple[TypeName, TypeName]] = {
    **dict.fromkeys(_MATH_FUNCTIONS.split(), ("number", "number")),
    **dict.fromkeys(_TEXT_FUNCTIONS.split(), ("text", "text")),
    **dict.fromkeys(_TEXT_MEASURES.split(), ("text", "number")),
    **dict.fromkeys(("STARTS_WITH", "ENDS_WITH", "REGEXP_LIKE"), ("text", "boolean")),
    **dict.fromkeys(_DATE_FIELDS.split(), ("date", "number")),
    "STRFTIME": ("date", "text"),
}

_QUOTED_IDENTIFIER = r'"(?:[^"]|"")*"'
# Matches a string literal, a quoted identifier, or a column reference as (side, column).
_TOKEN = re.compile(
    rf"'(?:[^']|'')*'|{_QUOTED_IDENTIFIER}|\b(user|item|with_item)\.(\w+|{_QUOTED_IDENTIFIER})",
    re.IGNORECASE,
)
_MAX_MESSAGE_LENGTH = 80  # Characters of SQL, or of sqlglot's message, in an error.
_BINARY_OPERATORS: dict[type, str] = {
    exp.EQ: "=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "%",
    exp.Pow: "POW",
    exp.DPipe: "||",
    exp.Like: "LIKE",
    exp.ILike: "ILIKE",
    exp.RegexpLike: "REGEXP_LIKE",
}


@dataclass(frozen=True)
class Column:
    """A reference to the column `name`."""

    name: str


@dataclass(frozen=True)
class Constant:
    """A SQL literal. `value` is None for NULL."""

    value: Scalar


@dataclass(frozen=True)
class Call:
    """An operator or a function, applied to `operands`.

    These operators have a special layout of `operands`:

    - `IN`: the tested value, then constants. Any other `IN` is rewritten with `OR` and `=`.
    - `CASE`: pairs of a condition and a result, then the default result.
    - `CAST`: the value, then the `TypeName` as a constant.
    - `LIKE` and `ILIKE`: the value, the pattern, and optionally the escape character.
    """

    operator: str
    operands: tuple[Node, ...]


class _Parser(PostgresParser):
    """Parses every call with a plain argument list to `exp.Anonymous`, under its written name."""

    FUNCTIONS = {}
    FUNCTION_PARSERS = {
        name: PostgresParser.FUNCTION_PARSERS[name]
        for name in ("CAST", "TRY_CAST", "EXTRACT", "POSITION", "SUBSTRING", "TRIM")
    }


def parse_sql(sql: str) -> Node:
    """Parse the expression `sql`.

    Raises:
        ValueError: If `sql` is invalid or unsupported. The message follows a config key.
    """
    quoted_sql = _TOKEN.sub(_quote_column_reference, sql)
    dialect = Postgres()
    try:
        match _Parser(dialect=dialect).parse(dialect.tokenize(quoted_sql), quoted_sql):
            case [root] if root and not isinstance(root, exp.Alias):
                return _convert_node(root)
        cause = "an operator is missing"
    except ParseError as error:
        cause = error.errors[0]["description"].partition(" for <")[0]
    except SqlglotError:
        cause = "a quote is not closed"
    except RecursionError:
        cause = "it is nested too deeply"
    raise ValueError(f"the value is not a SQL expression ({cause[:_MAX_MESSAGE_LENGTH]})")


def list_column_names(node: Node) -> list[str]:
    """Return the distinct columns that `node` references, in order of first use."""
    if isinstance(node, Call):
        names = (name for operand in node.operands for name in list_column_names(operand))
        return list(dict.fromkeys(names))
    return [node.name] if isinstance(node, Column) else []


def _quote_column_reference(token: re.Match[str]) -> str:
    """Quote a column reference `token` such as `item.order`, and return other tokens unchanged."""
    side, column = token.groups()
    if not side:
        return token[0]
    column_name = column.removeprefix('"').removesuffix('"')
    return f'"{side.lower()}.{column_name}"'


def _build_call(operator: str, *operands: Any) -> Call:
    """Build a `Call` from `operands`, each a `Node` or a sqlglot node. None is omitted."""
    nodes = (_convert_node(operand) for operand in operands if operand is not None)
    return Call(operator, tuple(nodes))


def _convert_node(node: Any) -> Node:
    if isinstance(node, Column | Constant | Call):
        return node
    if isinstance(node, exp.Query) or node.args.get("query"):
        raise ValueError("the expression holds a query, and may use only columns")
    if operator := _BINARY_OPERATORS.get(type(node)):
        converted: Node = _build_call(operator, node.this, node.expression)
    elif convert := _CONVERTERS.get(type(node)):
        converted = convert(node)
    else:
        raise _create_unsupported_error(node)
    return _build_call("NOT", converted) if node.args.get("negate") else converted


def _create_unsupported_error(node: Any) -> ValueError:
    return ValueError(
        f"`{node.sql()[:_MAX_MESSAGE_LENGTH]}` is not supported. The result must depend on one "
        "row, or on one user and one item, alone"
    )


def _convert_literal(node: exp.Literal) -> Constant:
    if node.is_string:
        return Constant(node.this)
    is_integer = node.this.isdigit() and int(node.this).bit_length() < 127
    return Constant(int(node.this) if is_integer else float(node.this))


def _convert_negation(node: exp.Neg) -> Node:
    match _convert_node(node.this):
        case Constant(int() | float() as value):
            return Constant(-value)
        case operand:
            return _build_call("-", Constant(0), operand)


def _convert_in(node: exp.In) -> Node:
    if not node.expressions:
        raise ValueError("IN needs a list of values in parentheses. To test a tag, use =")
    value = _convert_node(node.this)
    members = [_convert_node(member) for member in node.expressions]
    if all(isinstance(member, Constant) for member in members):
        return _build_call("IN", value, *members)
    return _build_call("OR", *(_build_call("=", value, member) for member in members))


def _convert_between(node: exp.Between) -> Node:
    if node.args.get("symmetric"):
        raise _create_unsupported_error(node)
    lower_bound = _build_call(">=", node.this, node.args["low"])
    return _build_call("AND", lower_bound, _build_call("<=", node.this, node.args["high"]))


def _convert_is(node: exp.Is) -> Node:
    if isinstance(node.expression, exp.Null):
        return _build_call("IS NULL", node.this)
    if not isinstance(node.expression, exp.Boolean):
        return _convert_null_safe_equality(node)
    is_false = _build_call("NOT", node.this)
    condition = _build_call("NOT", is_false) if node.expression.this else is_false
    return _build_call("COALESCE", condition, Constant(False))


def _convert_null_safe_equality(node: Any) -> Node:
    are_null = (_build_call("IS NULL", operand) for operand in (node.this, node.expression))
    is_equal = _build_call("=", node.this, node.expression)
    return _build_call("COALESCE", is_equal, _build_call("AND", *are_null))


def _convert_escape(node: exp.Escape) -> Node:
    like = node.this
    if not isinstance(like, exp.Like | exp.ILike):
        raise _create_unsupported_error(node)
    call = _build_call(_BINARY_OPERATORS[type(like)], like.this, like.expression, node.expression)
    return _build_call("NOT", call) if like.args.get("negate") else call


def _convert_case(node: exp.Case) -> Node:
    operands = []
    for branch in node.args["ifs"]:
        condition = _build_call("=", node.this, branch.this) if node.this else branch.this
        operands += [condition, branch.args["true"]]
    return _build_call("CASE", *operands, node.args.get("default") or Constant(None))


def _convert_cast(node: exp.Cast) -> Node:
    if node.to.is_type("date"):
        return _build_call("DATE", node.this)
    type_names = (
        (exp.DataType.INTEGER_TYPES, "integer"),
        (exp.DataType.REAL_TYPES, "number"),
        (exp.DataType.TEXT_TYPES, "text"),
        ({"timestamp", "datetime"}, "date"),
        ({"boolean"}, "boolean"),
    )
    for sql_types, type_name in type_names:
        if node.to.is_type(*sql_types):
            return _build_call("CAST", node.this, Constant(type_name))
    raise _create_unsupported_error(node)


def _convert_trim(node: exp.Trim) -> Node:
    position = node.args.get("position")
    trimmed = node.this
    if position != "TRAILING":
        trimmed = _build_call("LTRIM", trimmed, node.expression)
    if position != "LEADING":
        trimmed = _build_call("RTRIM", trimmed, node.expression)
    return trimmed


def _convert_function(node: exp.Anonymous) -> Node:
    name = node.name.upper()
    match name, node.expressions:
        case "NULLIF", [value, other]:
            return _build_call("CASE", _build_call("=", value, other), Constant(None), value)
        case (("IF" | "IIF"), [_, _, _]):
            name = "CASE"
        case "IFNULL", [_, _]:
            name = "COALESCE"
        case "MOD", [_, _]:
            name = "%"
        case ("DATE", [_]) | (("COALESCE" | "GREATEST" | "LEAST"), [_, *_]):
            pass
        case _ if name not in FUNCTIONS:
            raise _create_unsupported_error(node)
    return _build_call(name, *node.expressions)


_CONVERTERS: dict[type, Callable[[Any], Node]] = {
    exp.Column: lambda node: Column(".".join(part.name for part in node.parts)),
    exp.Literal: _convert_literal,
    exp.Boolean: lambda node: Constant(node.this),
    exp.Null: lambda _: Constant(None),
    exp.Paren: lambda node: _convert_node(node.this),
    exp.Pos: lambda node: _convert_node(node.this),
    exp.Neg: _convert_negation,
    exp.And: lambda node: _build_call("AND", *node.flatten(unnest=False)),
    exp.Or: lambda node: _build_call("OR", *node.flatten(unnest=False)),
    exp.Not: lambda node: _build_call("NOT", node.this),
    exp.NEQ: lambda node: _build_call("NOT", _build_call("=", node.this, node.expression)),
    exp.NullSafeEQ: _convert_null_safe_equality,
    exp.NullSafeNEQ: lambda node: _build_call("NOT", _convert_null_safe_equality(node)),
    exp.In: _convert_in,
    exp.Between: _convert_between,
    exp.Is: _convert_is,
    exp.Escape: _convert_escape,
    exp.RegexpILike: lambda node: _build_call(
        "REGEXP_LIKE", node.this, node.expression, Constant("i")
    ),
    exp.Case: _convert_case,
    exp.If: lambda node: _build_call(
        "CASE", node.this, node.args["true"], node.args.get("false") or Constant(None)
    ),
    exp.Cast: _convert_cast,
    exp.TryCast: _convert_cast,
    exp.Interval: lambda node: _build_call(
        "INTERVAL", Constant(f"{node.this.name} {node.text('unit')}".strip())
    ),
    exp.Extract: lambda node: _build_call("DATE_PART", Constant(node.name), node.expression),
    exp.StrPosition: lambda node: _build_call("STRPOS", node.this, node.args["substr"]),
    exp.Substring: lambda node: _build_call(
        "SUBSTR", node.this, node.args.get("start") or Constant(1), node.args.get("length")
    ),
    exp.Trim: _convert_trim,
    exp.Anonymous: _convert_function,
}
