"""Tests of the bitset evaluation of conditions against their evaluation on a cross join."""

import numpy as np
import polars as pl
import pytest

from nightrec.recmodels.kernels.bitsets import unpack_bits
from nightrec.recmodels.rules.pair_conditions import compile_conjunction
from nightrec.schemas.column_types import ColumnType
from nightrec.schemas.expressions import parse_expression

VALUES = {
    "integer": [str(2**63 + offset) for offset in range(3)] + ["-1", "0", "2", "3"],
    "number": ["-0.0", "0", "2", "2.5", "1e30"],
    "text": ["a", "b", "é", "Z", "2"],
    "tags": ["a", "a|b", "b|b|c", "é|Z"],
    "date": ["2025-01-01", "2025-01-02", "2026-01-01"],
    "boolean": ["true", "false"],
}
TYPES = {f"{side}.{name}": ColumnType(name) for side in ("user", "item") for name in VALUES}
CONDITIONS = [
    "item.integer != user.integer",
    "item.integer = user.text",
    "item.number = user.number",
    "item.number <= user.integer",
    "NOT user.number < item.number",
    "user.text > item.text",
    "user.date >= item.date",
    "item.boolean = user.boolean",
    "item.tags != user.text",
    "item.text = user.tags",
    "NOT item.tags = user.tags",
    "item.number BETWEEN user.integer AND user.number * 2",
    "NOT (item.text = user.text AND (user.boolean OR item.number > user.number))",
    "item.boolean OR NOT (user.number > 1 OR item.date < user.date OR NULL)",
    "user.text IN (item.text, 'a') AND 1 = 1",
    "NOT abs(item.number - user.number) < 1",
]


def draw_table(side, row_count, rng):
    return pl.DataFrame(
        {
            f"{side}.{name}": pl.Series([*values, None]).gather(
                rng.integers(len(values) + 1, size=row_count)
            )
            for name, values in VALUES.items()
        }
    )


@pytest.mark.parametrize("sql", CONDITIONS)
@pytest.mark.parametrize(("row_side", "column_side"), [("user", "item"), ("item", "user")])
@pytest.mark.parametrize(("row_count", "column_count"), [(40, 150), (1, 1)])
def test_bitsets_equal_the_cross_join(sql, row_side, column_side, row_count, column_count):
    rng = np.random.default_rng(len(sql))
    condition = parse_expression(sql, "condition").bind_types(TYPES)
    rows = pl.DataFrame(condition.parse_columns(draw_table(row_side, row_count, rng)))
    columns = pl.DataFrame(condition.parse_columns(draw_table(column_side, column_count, rng)))
    pairs = rows.join(columns, how="cross", maintain_order="left_right")
    expected = condition.evaluate(pairs).fill_null(False).to_numpy().reshape(row_count, -1)

    bitsets = compile_conjunction([condition], columns)(rows)

    np.testing.assert_array_equal(unpack_bits(bitsets, column_count), expected)
    assert np.bitwise_count(bitsets).sum() == expected.sum()
