"""The public logs with timestamps, each with the settings that its owner would write."""

from dataclasses import dataclass, field

import polars as pl

from benchmarks import data
from nightrec.recmodels import Recommender

NEGATIVE_EVENT_TYPES = ("impression", "sell")
KUAIRAND_USER_COUNT = 8000


@dataclass(frozen=True)
class PublicLog:
    """A data set and its protocol.

    Attributes:
        directory: The data set's directory in `NIGHTREC_DATA`.
        dates: The as-of dates of the reported figures.
        window_days: The length of the window that is scored after each date.
        repeats: Whether a user's earlier items may be listed, and count as hits.
        events: The config's `[events]` section, if the log has event types.
        item_columns: The columns of items.parquet to use. The first is the category.
        user_columns: The columns of users.parquet to use. The columns of both tables are static.
    """

    directory: str
    dates: tuple[str, ...]
    window_days: int = 14
    repeats: bool = False
    events: dict = field(default_factory=dict)
    item_columns: tuple[str, ...] = ()
    user_columns: tuple[str, ...] = ()

    def load_events(self):
        events = data.load_events(self.directory, ["event"] if self.events else [])
        if self.directory == "kuairand-pure":
            events = events.filter(pl.col("user_id").cast(int) < KUAIRAND_USER_COUNT)
        return events

    def load_positive_events(self):
        events = self.load_events()
        if self.events:
            events = events.filter(~pl.col("event").is_in(NEGATIVE_EVENT_TYPES))
        return events

    def fit_recommender(self, as_of, **options):
        """Fit on the events before `as_of` with no shelves. `options` override the log's own."""
        defaults = {"shelves": {}, "lists": {"repeats": self.repeats}}
        if self.events:
            defaults |= {"event": "event", "events": self.events}
        if self.item_columns:
            defaults["items"] = self._load_table("items", "item_id", *self.item_columns)
            defaults["category"] = self.item_columns[0]
        if self.user_columns:
            defaults["users"] = self._load_table("users", "user_id", *self.user_columns)
        defaults["static"] = [*self.item_columns, *self.user_columns]
        return Recommender.fit(
            self.load_events(),
            user="user_id",
            item="item_id",
            time="time",
            as_of=as_of,
            **defaults | options,
        )

    def _load_table(self, name, *columns):
        path = data.get_data_directory(self.directory) / f"{name}.parquet"
        return pl.read_parquet(path, columns=list(columns))


_RETAIL_DATES = ("2011-06-18", "2011-08-27", "2011-11-26")
_TA_FENG_DATES = ("2001-01-13", "2001-02-03", "2001-02-15")
# Ta-Feng's price is a median over the whole log, so it would leak later events.
_TA_FENG_TABLES = {"item_columns": ("category",), "user_columns": ("age_group", "area")}

LOGS = {
    "online-retail": PublicLog("online-retail", _RETAIL_DATES),
    "movietweetings": PublicLog("movietweetings", ("2013-06-24", "2013-08-05", "2013-08-19")),
    "globo": PublicLog("globo", ("2017-10-12", "2017-10-14", "2017-10-16"), window_days=1),
    "ta-feng": PublicLog("ta-feng", _TA_FENG_DATES, **_TA_FENG_TABLES),
    "rees46-electronics": PublicLog(
        "rees46-electronics",
        ("2020-12-20", "2021-01-17", "2021-02-14"),
        events={"weights": {"view": 1, "cart": 3, "purchase": 5}},
        item_columns=("category_id", "brand", "price"),
    ),
    "retailrocket": PublicLog(
        "retailrocket",
        ("2015-07-10", "2015-08-07", "2015-09-04"),
        events={"weights": {"view": 1, "addtocart": 3, "transaction": 5}},
    ),
    "kuairand-pure": PublicLog(
        "kuairand-pure",
        ("2022-04-22", "2022-04-27", "2022-05-02"),
        window_days=7,
        events={"weights": {"click": 1, "like": 3}, "impressions": ["impression"]},
        item_columns=("tag", "upload_type", "video_duration"),
        user_columns=("user_active_degree", "follow_user_num_range", "register_days_range"),
    ),
    "online-retail-repeats": PublicLog("online-retail", _RETAIL_DATES, repeats=True),
    "ta-feng-repeats": PublicLog("ta-feng", _TA_FENG_DATES, repeats=True, **_TA_FENG_TABLES),
    "far-trans-repeats": PublicLog(
        "far-trans",
        ("2021-10-01", "2021-11-01", "2021-12-01"),
        window_days=30,
        repeats=True,
        events={"weights": {"buy": 1}, "reversals": ["sell"]},
        item_columns=("assetCategory", "assetSubCategory", "sector", "marketID"),
        user_columns=("customerType", "riskLevel", "investmentCapacity"),
    ),
    "foursquare-nyc-repeats": PublicLog(
        "foursquare-nyc", ("2012-07-15", "2012-12-01", "2013-01-15"), repeats=True
    ),
}
