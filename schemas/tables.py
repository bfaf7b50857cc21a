"""The pandera schemas that validate events and lists before each write."""

import pandera.polars as pa
import polars as pl

from nightrec.schemas import columns

_IS_NOT_EMPTY = pa.Check(lambda data: data.lazyframe.select(pl.col(data.key) != ""))
# pandera's range checks accept infinity.
_IS_FINITE = pa.Check(lambda data: data.lazyframe.select(pl.col(data.key).is_finite()))
_ID_COLUMN = pa.Column(pl.String, _IS_NOT_EMPTY)

EVENTS = pa.DataFrameSchema(
    {
        columns.USER: _ID_COLUMN,
        columns.ITEM: _ID_COLUMN,
        columns.TIME: pa.Column(pl.Datetime("us", "UTC"), nullable=True),
        columns.RATING: pa.Column(pl.Float64, _IS_FINITE, nullable=True, required=False),
        columns.WEIGHT: pa.Column(
            pl.Float64, [_IS_FINITE, pa.Check.ge(0)], nullable=True, required=False
        ),
        columns.QUANTITY: pa.Column(pl.Float64, _IS_FINITE, nullable=True, required=False),
        columns.VALUE: pa.Column(pl.Float64, _IS_FINITE, nullable=True, required=False),
        columns.SESSION: pa.Column(pl.UInt32, nullable=True, required=False),
        columns.ORDER: pa.Column(pl.String, nullable=True, required=False),
        columns.EVENT: pa.Column(pl.String, nullable=True, required=False),
        columns.EVENT_ID: pa.Column(pl.String, nullable=True, required=False),
    },
    name="events",
)


def build_list_schema(*id_columns: str) -> pa.DataFrameSchema:
    """Build the schema of a table of lists.

    Args:
        *id_columns: The columns that identify a list, and then the column of the ranked ids, which
            are unique within a list.
    """
    return pa.DataFrameSchema(
        {
            **dict.fromkeys(id_columns, _ID_COLUMN),
            columns.RANK: pa.Column(pl.Int32, pa.Check.ge(1)),
            columns.SCORE: pa.Column(pl.Float32, _IS_FINITE),
            columns.SOURCE: pa.Column(pl.String),
            columns.REASON: pa.Column(
                pl.String, nullable=True, required=columns.SIMILAR_ITEM not in id_columns
            ),
        },
        unique=list(id_columns),
        name="lists",
    )
