"""The demo project: a simulated shop's logs, attribute tables and config."""

import threading
from datetime import date
from pathlib import Path

import polars as pl

from nightrec.recmodels import SLIM
from nightrec.recmodels.data import AttributeTables, EventLog, Fold
from nightrec.recmodels.data.funnel_simulator import VISITOR_ID_PREFIX, FunnelShop
from nightrec.recmodels.data.simulator import ShopSize
from nightrec.recmodels.kernels.compute import Compute
from nightrec.schemas import ConfigError, columns

_SHOP_SIZE = ShopSize(users=1000, items=600, clicks=40_000, days=120)
_SESSION_VIEW_COUNT = 3
_CONFIG_HEADER = "# A simulated shop: every user, item and event is made up.\n"
_CONFIG = f"""{_CONFIG_HEADER}store = "store"

[logs]
path = "logs"
user = "user"
item = "item"
time = "time"
event = "event"
session = "session"
order = "order"
value = "revenue"
rating = "rating"

[events]
weights = {{ view = 1, cart = 3, purchase = 5 }}
seen = ["purchase"]
target = ["cart", "purchase"]
impressions = ["impression"]

[items]
path = "items.csv"
id = "item"
title = "title"
category = "category"
static = ["look", "price"]

[users]
path = "users.csv"
id = "user"
static = ["region"]

[lists]
diversity = 0.1
active_days = 30

[shelves.viewed_next]
kind = "next"

[shelves.left_in_cart]
kind = "recent"
events = ["cart"]

[shelves.cross_sell]
kind = "together"
events = ["purchase"]
where = "item.category != with_item.category"

[shelves.cheap]
kind = "for_you"
where = "item.price < 12"

[shelves.local]
kind = "popular"
by = "region"

[models.gcfm]
max_steps = 150  # Enough for so small a shop.

[report]
sample_users = 4
"""


def create_shop(end: date) -> FunnelShop:
    """Return the demo's shop, whose log ends on the day before `end`."""
    return FunnelShop(_SHOP_SIZE, end=end)


def select_visitor_session(shop: FunnelShop) -> pl.DataFrame:
    """Return the `item` and `title` of a visitor's first views, on the day after the log's end."""
    views = shop.simulate_day(shop.size.days).filter(
        pl.col("user").str.starts_with(VISITOR_ID_PREFIX), event="view"
    )
    views = views.unique(["session", "item"], keep="first", maintain_order=True)
    views = views.filter(pl.len().over("session") >= _SESSION_VIEW_COUNT)
    views = views.filter(session=views["session"][0]).head(_SESSION_VIEW_COUNT)
    titles = shop.build_item_table().select("item", "title")
    return views.select("item").join(titles, on="item", maintain_order="left")


def write_demo(directory: Path, shop: FunnelShop, impressions: bool = True) -> Path:
    """Write a daily log file, the item and user tables, and a config to `directory`.

    A directory that an earlier demo wrote is reused unchanged.

    Args:
        directory: A new or empty directory.
        shop: The simulator that generates the data.
        impressions: Whether the logs include impression events.

    Returns:
        The path of the config.

    Raises:
        ConfigError: If `directory` contains other files.
    """
    config_path = directory / "nightrec.toml"
    if config_path.is_file() and config_path.read_bytes().startswith(_CONFIG_HEADER.encode()):
        return config_path
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ConfigError(
            f"{directory} holds other files.",
            hint="Give a new one: nightrec demo DIRECTORY.",
        )
    (directory / "logs").mkdir(parents=True)
    for day_index in range(shop.size.days):
        log_path = directory / "logs" / f"{shop.get_date(day_index)}.csv"
        events = shop.simulate_day(day_index, impressions)
        events.write_csv(log_path, datetime_format="%Y-%m-%dT%H:%M:%SZ")
    shop.build_item_table().write_csv(directory / "items.csv")
    shop.build_user_table().write_csv(directory / "users.csv")
    config_path.write_text(_CONFIG, "utf-8")
    return config_path


def precompile_kernels_in_background(shop: FunnelShop) -> None:
    """Compile the slowest numba kernels in a thread, while Prefect's server starts."""

    def fit_small_model() -> None:
        events = shop.simulate_day(0).select(
            **{columns.USER: "user", columns.ITEM: "item", columns.TIME: "time"}
        )
        log = EventLog.from_frame(events)
        fold = Fold.from_log(log, AttributeTables(), log.time.max() + 1)
        SLIM(neighbours=10, compute=Compute(1)).fit(fold.users.liked)

    threading.Thread(target=fit_small_model).start()
