"""Tests of `Recommender` with common pandas and polars dtypes."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from nightrec.recmodels import Compute, Recommender
from nightrec.recmodels.serving.frames import parse_events
from nightrec.schemas import ConfigError, DataError
from nightrec.schemas.config import RecommenderConfig

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.xdist_group("frames")

UUIDS = [UUID(int=0xABC0 + index) for index in range(8)]
UUID_TEXTS = ["00000000-0000-0000-0000-00000000abc0", "00000000-0000-0000-0000-00000000abc1"]
INSTANTS = [datetime(2026, 3, 4, tzinfo=UTC), datetime(2026, 3, 5, tzinfo=UTC)]
INDIA = timezone(timedelta(hours=5, minutes=30))
LOCAL_TIMES = pd.Series([instant.astimezone(INDIA) for instant in INSTANTS])
PERIODS = pd.Series(pd.period_range("2026-03-04", periods=2, freq="D"))
COLUMN_NAMES = {"user": "user", "item": "item", "time": "time"}
FIT_OPTIONS = COLUMN_NAMES | {"models": {"use": ["slim"]}, "shelves": {}, "compute": Compute(1)}


def build_frame(**columns):
    defaults = {"user": ["a", "b"], "item": ["x", "y"], "time": INSTANTS, "weight": [1, 2]}
    return pd.DataFrame(defaults | columns)


def read_column(frame, name):
    config = RecommenderConfig.model_validate({"logs": COLUMN_NAMES | {"weight": "weight"}})
    return parse_events(frame, config).sort("item_id")[name].to_list()


@pytest.fixture(scope="module")
def uuid_events():
    return pd.DataFrame(
        {
            "user": [UUIDS[index % 8] for index in range(32)],
            "item": [UUIDS[(index + index // 8) % 8] for index in range(32)],
            "time": pd.date_range("2026-03-01", periods=32, freq="6h", tz=INDIA),
        }
    )


@pytest.fixture(scope="module")
def uuid_recommender(uuid_events):
    items = pd.DataFrame(
        {
            "name": [f"Mug {index}" for index in range(8)],
            "tags": [{"red", "blue"}, ["red"], None, "blue"] * 2,
            "price_band": pd.cut(range(8), 2),
            "lead_time": pd.to_timedelta(range(8), "D"),
            "season": pd.period_range("2025Q1", periods=8, freq="Q"),
            "details": [{"size": 1}, 3] * 4,
        },
        index=pd.Index(UUIDS, name="item"),
    )
    items = pd.concat([items, items.iloc[[2]].assign(name=None)])
    users = pd.DataFrame({"user": UUIDS, "tenant": UUIDS[:2] * 4})
    tables = {"items": items, "users": users, "title": "name", "category": "tags"}
    rules = {"where": f"user.tenant != '{UUIDS[1]}' OR item.name = 'Mug 7'"}
    return Recommender.fit(uuid_events, as_of="2026-03-07", lists=rules, **tables, **FIT_OPTIONS)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (UUIDS[:2], UUID_TEXTS),
        (pd.Categorical(UUIDS[:2]), UUID_TEXTS),
        (pd.array([uuid.bytes for uuid in UUIDS[:2]], pd.ArrowDtype(pa.uuid())), UUID_TEXTS),
        (pd.Categorical([7, None]), ["7"]),
        (pd.array([2**60 + 1, None], "Int64"), [str(2**60 + 1)]),
        (pd.array([7, None], "int64[pyarrow]"), ["7"]),
        (pd.array(["007", None], "string[python]"), ["007"]),
        (pd.array(["007", "b"], pd.ArrowDtype(pa.dictionary(pa.int8(), pa.utf8()))), ["007", "b"]),
        (pd.arrays.SparseArray([7, 0]), ["7", "0"]),
        ([Decimal("7.00"), Decimal("NaN")], ["7"]),
        ([7.0, "007"], ["7", "007"]),
        (pd.Series([2**70, pd.NA], dtype=object), [str(2**70)]),
        ([b"a", b"b"], ["a", "b"]),
    ],
)
def test_pandas_ids_are_read_as_text(column, expected):
    assert read_column(build_frame(user=column), "user_id") == expected


@pytest.mark.parametrize(
    "column",
    [
        LOCAL_TIMES,
        LOCAL_TIMES.astype("category"),
        LOCAL_TIMES.astype(pd.ArrowDtype(pa.timestamp("us", "+05:30"))),
        pd.Series([LOCAL_TIMES[0], INSTANTS[1].replace(tzinfo=None)], dtype=object),
        PERIODS,
        PERIODS.astype("category"),
        [instant.date() for instant in INSTANTS],
        pd.array([instant.date() for instant in INSTANTS], "date32[pyarrow]"),
        [int(INSTANTS[0].timestamp()), "2026-03-05"],
    ],
)
def test_pandas_times_are_read_as_instants(column):
    assert read_column(build_frame(time=column), "time") == INSTANTS


@pytest.mark.parametrize(
    "column",
    [
        pd.to_timedelta([1.5, 630], "s"),
        pd.Series([timedelta(seconds=1.5), np.timedelta64(630, "s")], dtype=object),
        pd.array([1500, 630_000], "duration[ms][pyarrow]"),
        [Decimal("1.5"), Decimal(630)],
        pd.Categorical([1.5, 630]),
        np.array([1.5, 630], np.float16),
        ["1.5", 630],
    ],
)
def test_pandas_weights_are_read_as_numbers(column):
    assert read_column(build_frame(weight=column), "weight") == [1.5, 630]


def test_named_index_levels_are_read_as_columns():
    assert read_column(build_frame().set_index(["time", "user"]), "user_id") == ["a", "b"]


def test_polars_object_ids_are_read_as_text():
    frame = pl.DataFrame(build_frame()).with_columns(user=pl.Series(UUIDS[:2], dtype=pl.Object))
    assert read_column(frame, "user_id") == UUID_TEXTS


@pytest.mark.parametrize(
    ("frame", "error_type", "message"),
    [
        (build_frame(item=[["x", "y"], "z"]), DataError, "item_id is a list"),
        (build_frame(user=[2.0**53, "b"]), DataError, "user_id was rounded"),
        (build_frame(weight=[{"a": 1}, 2]), DataError, "the weight is not a finite"),
        (build_frame(time=pd.to_timedelta([1, 2], "s")), DataError, "no readable time"),
        (pd.concat([build_frame()] * 2, axis=1), ConfigError, "2 columns named `user`"),
        (pa.table(build_frame()), ConfigError, "not a Table"),
    ],
)
def test_invalid_frame_raises_an_error_that_states_the_cause(frame, error_type, message):
    with pytest.raises(error_type, match=message):
        read_column(frame, "user_id")


def test_recommend_treats_uuid_and_string_ids_as_equal(uuid_recommender):
    rows = uuid_recommender.recommend(UUIDS[0], deny=[UUIDS[7]])
    assert rows.equals(uuid_recommender.recommend(str(UUIDS[0]), deny=[str(UUIDS[7])]))
    assert set(rows["item_id"]) == {str(uuid) for uuid in UUIDS[4:7]}


def test_item_table_is_joined_by_its_named_index(uuid_recommender):
    assert uuid_recommender.labels(UUIDS[:2]) == ["Mug 0", "Mug 1"]


def test_duplicate_item_row_with_null_title_does_not_overwrite_the_title(uuid_recommender):
    assert uuid_recommender.labels([UUIDS[2]]) == ["Mug 2"]


def test_where_rule_evaluates_a_uuid_attribute(uuid_recommender):
    rows = uuid_recommender.recommend(UUIDS[0], attributes={"tenant": UUIDS[1]})
    assert rows["title"].to_list() == ["Mug 7"]


def test_evaluate_reads_the_same_dtypes_as_fit(uuid_recommender, uuid_events):
    expected = uuid_recommender.evaluate(uuid_events.astype(str))
    assert uuid_recommender.evaluate(uuid_events).equals(expected)


def test_uuid_is_rejected_if_the_stored_id_has_a_different_format(uuid_events):
    events = uuid_events.assign(user=[uuid.hex.upper() for uuid in uuid_events["user"]])
    with pytest.raises(ConfigError, match=f"only as '{UUIDS[0].hex.upper()}'"):
        Recommender.fit(events, **FIT_OPTIONS).recommend(UUIDS[0])
