"""Tests of the expression engine: exact comparisons, tags, and agreement with SQLite."""

import itertools
import random
import sqlite3

import polars as pl
import pytest

from nightrec.schemas.column_types import ColumnType, infer_column_type
from nightrec.schemas.expressions import Expression, TypeMismatchError

BIG = 2**53


def bind_inferred_types(sql, rows, result_type="condition"):
    types = {column.name: infer_column_type(column, ColumnType("text")) for column in rows}
    return Expression(sql, result_type).bind_types(
        {name: types[name] for name in types if types[name]}
    )


def evaluate_rows(expression, rows):
    return expression.evaluate(pl.DataFrame(expression.parse_columns(rows))).to_list()


def evaluate_sql(sql, result_type="condition", **columns):
    rows = pl.DataFrame(columns, schema=dict.fromkeys(columns, pl.String))
    return evaluate_rows(bind_inferred_types(sql, rows, result_type), rows)


@pytest.mark.parametrize(
    ("sql", "a", "b", "expected"),
    [
        ("a = b", [f"{2**64 - 1}"] * 2, [f"{2**64 - 1}", f"{2**64 - 2}"], [True, False]),
        ("a > b", [f"{BIG + 1}", f"{BIG}", "1"], [f"{BIG}.0", f"{BIG}.0", "0.5"], [1, 0, 1]),
        ("a = b", [f"{BIG + 1}", "2", "2"], [f"{BIG}.0", "2.0", "2.5"], [False, True, False]),
        ("a != b", ["17", "17", "17", "17"], ["17", "017", "guest", None], [0, 1, 1, None]),
        ("a >= b", ["9", "unknown", "30"], ["18", "18", "18"], [False, None, True]),
        ("a = b", ["X|Y", "X|Y", "X|Y", None], ["Y", "Z", None, "Y"], [True, False, None, None]),
        ("a = b", ["X|Y", "X|Y", "X"], ["Z|Y", "Z|W", None], [True, False, None]),
        ("b IN (a)", ["1|2", "11|2"], ["1", "1"], [True, False]),
        ("a < b", ["21/01/2025", "02/03/2025"], ["2025-02-01", "2025-02-10"], [True, False]),
        ("a <= b", ["R1", "R3"], ["R2", "R2"], [True, False]),
        ("a <= b", ["R5", "R5"], ["R5", "unknown"], [True, None]),
        ("a < b", ["$19.99", "$1,200", "-$5"], ["20", "1 200", "0"], [True, False, True]),
        ("a != '5 €' AND b = 1", ["5 €", "1 200,50 €"], ["1", "1"], [False, True]),
        ("a >= b", ["12", "30"], [None, None], [None, None]),
        ("a LIKE b", ["a.c", "abc", "abc"], ["a.c", "a.c", "_b%"], [True, False, True]),
        ("a IS DISTINCT FROM b", ["1", None, None], ["1", "1", None], [False, True, False]),
    ],
)
def test_comparison_of_two_columns_is_exact(sql, a, b, expected):
    assert evaluate_sql(sql, a=a, b=b) == expected


@pytest.mark.parametrize(
    ("sql", "a", "expected"),
    [
        ("a <= 19.99", ["19.99", "19.991"], [True, False]),
        ("a <= '19.99'", ["19,99", "1.234,5", "1.234"], [True, False, False]),
        ("a > 1000", ["1,234", "12.5"], [True, False]),
        (f"a IN ({BIG + 1}, 2.5)", [f"{BIG}", f"{BIG + 1}", "2"], [False, True, False]),
        ("a = '01234'", ["01234", "1234"], [True, False]),
        ("a IN ('01234', 'A1', '7')", ["1234", "7", None], [False, True, None]),
        ("a != 'unknown'", ["3", "unknown"], [True, None]),
        ("a NOT IN ('x')", ["3", None], [True, None]),
        ("a LIKE '12%'", ["123", "312"], [True, False]),
        ("LENGTH(a) = 2 AND SUBSTR(a, 1, 1) = '1'", ["12", "21", "1"], [True, False, False]),
        ("a LIKE '5!%' ESCAPE '!'", ["5%", "50"], [True, False]),
        ("a >= '2025-10-01'", ["21/01/2025", "09/10/2025"], [False, True]),
        ("a < '1960-01-01'", ["3 March 1955", "9999-12-31"], [True, False]),
        ("a > '2025-01-21 10:00'", ["2025-01-21T10:30:00+01:00", "2025-01-21 10:30"], [0, 1]),
        ("a + INTERVAL '1 day' = DATE '2025-01-22'", ["2025-01-21", "2025-01-22"], [1, 0]),
        ("EXTRACT(year FROM a) = 2025 AND a LIKE '%-21'", ["21.01.2025", "22.01.2025"], [1, 0]),
        ("a = 'yes'", ["TRUE", "no"], [True, False]),
        ("a IS NOT TRUE", ["Y", "N", None], [False, True, True]),
        ("a != 'Horror'", ["Horror | Music", "Music", None], [False, True, None]),
        ("a NOT IN ('A', 'B')", ["C|B", "C|D"], [False, True]),
        ("a = 'A|B'", ["B|A|C", "A"], [True, False]),
        ("a LIKE 'Mus%'", ["Horror|Music", "Amused"], [True, False]),
        ("LOWER(TRIM(a)) != 'horror'", ["Horror|Music", "Music"], [False, True]),
        ("COALESCE(a, 'none') != 'A'", ["A|B", None], [False, True]),
        ("COALESCE(a, '') != '5'", ["5", None], [False, True]),
        ("CAST(a AS INTEGER) < 6", ["05", "06", "x"], [True, False, None]),
        ("a / 10 = 0.3", ["3", "4"], [True, False]),
        ("a ~* '^b' AND a || 'x' != 'Bcx'", ["Bb", "Bc", "a"], [True, False, False]),
    ],
)
def test_constant_is_compared_in_the_type_of_the_column(sql, a, expected):
    assert evaluate_sql(sql, a=a) == expected


def test_numeric_functions_accept_integers():
    sql = "POW(a, -1) + ROUND(a / 3, 1) + ABS(a) + LEAST(a, 1.5) + LN(1)"
    assert evaluate_sql(sql, "number", a=["2", None]) == [pytest.approx(4.7), None]


@pytest.mark.parametrize(
    ("sql", "a"),
    [
        ("a >= b", ["9", "18+", "30"]),
        ("a >= '18'", ["9", "18+", "30"]),
        ("a >= a", ["9", "18+", "30"]),
        ("LOWER(a) >= '18'", ["9", "18+", "30"]),
        ("a >= '2025-10-01'", ["21/01/2025", "32/13/2025", "01/01/2026"]),
        ("a >= '2025-10-01'", ["20250121", "20251121", "20260101"]),
        ("a + 1 > 2", ["x", "y", "z"]),
        ("a = 1234", ["01234", "1234", "2"]),
        ("a > 'A'", ["A|B", "C", "D"]),
        ("a = 'unknown'", ["1", "2", "unknown"]),
    ],
)
def test_operator_that_would_fall_back_to_text_is_rejected(sql, a):
    with pytest.raises(TypeMismatchError) as error:
        evaluate_sql(sql, a=a, b=["18"] * 3)

    assert error.value.column == "a"


def draw_number(rng, depth):
    if not depth or rng.random() < 0.4:
        return rng.choice(["i", "j", "x", "i", "x", "0", "2", "-3", "1.5", "NULL"])
    a, b = draw_number(rng, depth - 1), draw_number(rng, depth - 1)
    case = f"CASE WHEN {draw_condition(rng, depth - 1)} THEN {a} ELSE {b} END"
    forms = [f"({a} + {b})", f"({a} * {b})", f"({a} * 1.0 / {b})", "(i % j)", f"ABS({a})", case]
    return rng.choice([*forms, f"COALESCE({a}, {b})", f"NULLIF({a}, {b})"])


def draw_condition(rng, depth):
    if depth and rng.random() < 0.5:
        a, b = draw_condition(rng, depth - 1), draw_condition(rng, depth - 1)
        return rng.choice([f"({a} AND {b})", f"({a} OR {b})", f"(NOT {a})"])
    a, b, c = (draw_number(rng, max(depth - 1, 0)) for _ in range(3))
    negation = rng.choice(["", "NOT"])
    comparison = f"{a} {rng.choice(['=', '!=', '<', '<=', '>', '>='])} {b}"
    forms = [f"{a} {negation} IN ({b}, {c})", f"{a} {negation} BETWEEN {b} AND {c}"]
    forms += [f"{a} IS {negation} NULL", f"s {negation} IN ('a', NULL)", f"s {negation} LIKE 'a%'"]
    return f"({rng.choice([comparison, comparison, *forms])})"


def test_random_conditions_agree_with_sqlite():
    records = list(
        itertools.product([-7, 0, 2, None], [-2, 0, 2, None], [-2.5, 2.0, None], ["a", "b", None])
    )
    rows = pl.DataFrame(records, schema=list("ijxs"), orient="row").cast(pl.String)
    types = {column.name: infer_column_type(column, ColumnType("text")) for column in rows}
    database = sqlite3.connect(":memory:")
    database.execute("CREATE TABLE t (i INTEGER, j INTEGER, x REAL, s TEXT)")
    database.executemany("INSERT INTO t VALUES (?, ?, ?, ?)", records)
    rng = random.Random(0)

    for _ in range(120):
        sql = f"{draw_condition(rng, 3)} OR s = 'c' AND s = 'd' AND s IS NOT NULL"
        expected = [value for (value,) in database.execute(f"SELECT {sql} FROM t")]
        assert evaluate_rows(Expression(sql, "condition").bind_types(types), rows) == expected, sql
    database.close()


@pytest.mark.parametrize("sql", ["item.x <= user.i", "user.i < item.x", "user.s = item.i"])
def test_comparison_keys_give_the_result_of_the_comparison(sql):
    rows = pl.DataFrame(
        {
            "user.i": ["2", "3", "2", None],
            "user.s": ["5", "guest", "05", None],
            "item.x": ["2.5", "2.5", "2.0", "1.0"],
            "item.i": ["5", "5", "5", "5"],
        }
    )
    _, (condition,) = bind_inferred_types(f"NOT {sql}", rows).split_connective()

    operator, user_key, item_key = condition.split_comparison()

    keys = pl.DataFrame(
        {"u": evaluate_rows(user_key, rows), "i": evaluate_rows(item_key, rows)},
        schema={"u": pl.Int128, "i": pl.Int128},
    )
    results = keys.select(pl.sql_expr(f"u {operator} i")).to_series().to_list()
    assert results == evaluate_rows(condition, rows)


@pytest.mark.parametrize(("operator", "expected"), [("+", 20.0), ("/", 2.0**38)])
def test_arithmetic_on_forty_columns_is_evaluated(operator, expected):
    columns = {f"c{index}": ["0.5"] for index in range(40)}

    assert evaluate_sql(operator.join(columns), "number", **columns) == [expected]
