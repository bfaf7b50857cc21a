"""Simulated shops of several sizes, as projects on disk."""

from harness.projects import ITEMS, Project
from nightrec.recmodels.data.simulator import ShopSize, SimulatedShop

SHOP_SIZES = {
    "1M": ShopSize(20_000, 10_000, 10**6, 180),
    "10M": ShopSize(200_000, 30_000, 10**7, 180),
    "wide": ShopSize(50_000, 200_000, 500_000, 90),
    "ingest": ShopSize(400_000, 30_000, 2 * 10**7, 365),
    "100M": ShopSize(2_000_000, 100_000, 10**8, 365),
}


def create_shop(size_name):
    return SimulatedShop(SHOP_SIZES[size_name], seed=11)


def write_log(path, shop, day_indices):
    """Write the events of `shop` for `day_indices` to the CSV file `path`."""
    with path.open("wb") as file:
        for day_index in day_indices:
            shop.simulate_day(day_index).write_csv(
                file, include_header=not file.tell(), datetime_format="%Y-%m-%d %H:%M:%S"
            )


def create_shop_project(directory, shop):
    """Return a project with the shop's item table, and its complete log in logs/all.csv."""
    project = Project(directory, items=ITEMS, logs={"rating": "rating", "event": "event"})
    shop.build_item_table().write_csv(directory / "items.csv")
    write_log(directory / "logs/all.csv", shop, range(shop.size.days))
    return project
