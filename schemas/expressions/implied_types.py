"""The column types that an expression's text implies, as `qty > 0` implies numbers.

They apply to a column with no declared or inferred type: a column of the log, which is never seen
whole, or an attribute column that has no values yet.
"""

import re
from collections.abc import Iterator, Mapping

from nightrec.schemas.column_types import MAX_EXACT_FLOAT
from nightrec.schemas.columns import TypeName
from nightrec.schemas.expressions import syntax
from nightrec.schemas.expressions.syntax import Call, Column, Constant, Node, Scalar

# If a column's uses imply several types, the first of these applies.
_PRIORITY: tuple[TypeName, ...] = ("integer", "date", "number", "boolean", "text")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:$|[ T]\d)")
_ANY_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/. ]\w+[-/. ]\d{4}")
_NUMBER = re.compile(r"[+-]?(?:0|[1-9]\d*)(?:\.\d+)?")


def find_implied_types(
    root: Node,
    root_type: TypeName,
    known_types: Mapping[str, TypeName],
    ordering_default: TypeName | None,
) -> dict[str, TypeName]:
    """Return the implied type of each column of `root` that is not in `known_types`.

    A column whose uses imply nothing, as in `a = b`, is omitted.

    Args:
        root: The expression.
        root_type: The type that the expression must have.
        known_types: The types of the other columns.
        ordering_default: The type of columns that are ordered only against each other.
    """
    implied_types: dict[str, TypeName] = {}
    # The first pass uses constants and known columns, and the second also the first's results.
    for default in (None, ordering_default):
        types = implied_types | dict(known_types)
        uses = set(_list_uses(root, root_type, types, default))
        for name in syntax.list_column_names(root):
            candidates = [type_name for type_name in _PRIORITY if (name, type_name) in uses]
            if candidates and name not in known_types:
                implied_types[name] = candidates[0]
    return implied_types


def get_result_type(node: Node, types: Mapping[str, TypeName]) -> TypeName | None:
    """Return the type of `node` under the column `types`, or None if they do not determine it."""
    match node:
        case Column(name):
            return types.get(name)
        case Constant(value):
            return _get_constant_type(value)
        case Call("CAST", (_, Constant(type_name))):
            return type_name  # type: ignore[return-value]
        case Call(operator, operands) if operator in syntax.SELECTORS:
            result_types = (get_result_type(result, types) for result in list_results(node))
            return next(filter(None, result_types), None)
        case Call(operator, operands) if operator in syntax.ARITHMETIC:
            has_date = any(get_result_type(operand, types) == "date" for operand in operands)
            return "date" if has_date else "number"
        case Call(operator) if operator in syntax.FUNCTIONS:
            return syntax.FUNCTIONS[operator][1]
    return {"||": "text", "DATE": "date", "INTERVAL": "date"}.get(node.operator, "boolean")  # type: ignore[return-value]


def list_results(selector: Call) -> tuple[Node, ...]:
    """Return the operands that the `selector`, one of `syntax.SELECTORS`, can evaluate to."""
    if selector.operator == "CASE":
        return (*selector.operands[1::2], selector.operands[-1])
    return selector.operands


def _get_constant_type(value: Scalar) -> TypeName | None:
    match value:
        case bool():
            return "boolean"
        case int() if abs(value) >= MAX_EXACT_FLOAT:
            return "integer"
        case int() | float():
            return "number"
        case str():
            return "date" if _ISO_DATE.match(value) else "text"
    return None


def _list_uses(
    node: Node,
    expected_type: TypeName | None,
    types: Mapping[str, TypeName],
    ordering_default: TypeName | None,
) -> Iterator[tuple[str, TypeName | None]]:
    """Yield (column, expected type) for each reference in `node`, which has `expected_type`."""
    if isinstance(node, Column):
        yield node.name, expected_type
    elif isinstance(node, Call):
        if node.operator in syntax.SELECTORS:
            operand_type = expected_type or get_result_type(node, types)
        else:
            operand_type = _get_operand_type(node, types, ordering_default)
        for index, operand in enumerate(node.operands):
            is_condition = (
                node.operator == "CASE" and index % 2 == 0 and index < len(node.operands) - 1
            )
            yield from _list_uses(
                operand, "boolean" if is_condition else operand_type, types, ordering_default
            )


def _get_operand_type(
    call: Call, types: Mapping[str, TypeName], ordering_default: TypeName | None
) -> TypeName | None:
    """Return the type that `call` expects of its operands."""
    if call.operator in syntax.CONNECTIVES:
        return "boolean"
    if call.operator in syntax.FUNCTIONS:
        return syntax.FUNCTIONS[call.operator][0]
    if call.operator in (*syntax.ARITHMETIC, "CAST", "DATE"):
        result_type = get_result_type(call, types)
        return "number" if result_type == "integer" else result_type
    if call.operator in syntax.ORDERINGS:
        operand_types = [_get_ordered_type(operand, types) for operand in call.operands]
        return next((name for name in _PRIORITY if name in operand_types), ordering_default)
    if call.operator in ("=", "IN"):
        operand_types = [get_result_type(operand, types) for operand in call.operands]
        if "text" in operand_types:  # A code, even if other constants look like dates.
            return "text"
        return next((name for name in _PRIORITY if name in operand_types), None)
    return None if call.operator == "IS NULL" else "text"


def _get_ordered_type(operand: Node, types: Mapping[str, TypeName]) -> TypeName | None:
    """Return the type of a value that is ordered against `operand`."""
    match operand:
        case Constant(str() as text) if _ANY_DATE.match(text):
            return "date"
        case Constant(str() as text) if _NUMBER.fullmatch(text):
            return _get_constant_type(float(text) if "." in text else int(text))
        case Column(name) if types.get(name) == "integer":
            return "number"
    return get_result_type(operand, types)
