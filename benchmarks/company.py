"""Ten million events from PostgreSQL, 200,000 lists to PostgreSQL and Redis, and an erasure.

python -m benchmarks.company [SIZE]     The PostgreSQL and Redis executables must be on PATH.

Each command is timed end to end, against a baseline program that only transfers the data.
"""

import itertools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl

from benchmarks.shops import create_shop
from benchmarks.timing import NIGHTREC, measure_command, measure_process
from harness import databases, services
from harness.projects import ITEMS, Project
from nightrec.deployments.terminal import print_table

CONNECT = """
import os, sys
from adbc_driver_postgresql import dbapi
cursor = dbapi.connect(os.environ["SHOP_DB"], autocommit=True).cursor()
"""
BARE_READ = f"""{CONNECT}
for batch in cursor.execute("SELECT * FROM events").fetch_record_batch(): pass
"""
BARE_COPY = f"""{CONNECT}
import polars as pl
rows = pl.read_parquet(sys.argv[1]).to_arrow(compat_level=pl.CompatLevel.oldest())
cursor.adbc_ingest("bare", rows, "replace")
"""
BARE_PIPELINE = """
import os, sys, polars as pl, redis
entry = pl.struct("item_id", "score", "reason").struct.json_encode()
lists = pl.read_parquet(sys.argv[1]).group_by("user_id").agg(entry.str.join(","))
commands = redis.Redis.from_url(os.environ["SITE_REDIS"]).pipeline(transaction=False)
for batch in lists.iter_slices(5000):
    for user, text in batch.iter_rows():
        commands.set(user, text)
    commands.execute()
"""
EXPORTS = {
    "PostgreSQL": ({"kind": "postgres", "url_env": "SHOP_DB"}, BARE_COPY),
    "Redis": ({"kind": "redis", "url_env": "SITE_REDIS"}, BARE_PIPELINE),
}
DAYS_PER_LOAD = 30


def load_days(database, shop, day_indices):
    for batch in itertools.batched(day_indices, DAYS_PER_LOAD, strict=False):
        database.load("events", pl.concat(map(shop.simulate_day, batch)))


def measure_commands(directory, shop):
    """Yield a result row with the time and peak memory of each command on `shop`."""
    day_count = shop.size.days
    database = databases.Database(os.environ["SHOP_DB"])
    logs = {"path": None, "url_env": "SHOP_DB", "table": "events", "cursor": "time"}
    project = Project(directory, items=ITEMS, logs=logs | {"rating": "rating", "event": "event"})
    shop.build_item_table().write_csv(directory / "items.csv")
    load_days(database, shop, range(day_count))
    database.execute("CREATE INDEX ON events (time)", "VACUUM ANALYZE", "CHECKPOINT")

    def measure_nightrec_command(label, command, *arguments):
        return measure_command(label, NIGHTREC, command, project.path, *arguments)

    for _ in range(3):  # Alternating, since the server shares the machine's cores.
        shutil.rmtree(directory / "store", ignore_errors=True)
        yield measure_command("The driver's bare read", sys.executable, "-c", BARE_READ)
        yield measure_nightrec_command("ingest", "ingest")
    yield measure_nightrec_command("A first night", "run", "--as-of", shop.get_date(day_count))
    load_days(database, shop, [day_count])
    seconds, peak_gb, stdout = measure_process(NIGHTREC, "ingest", project.path, "--json")
    label = "ingest of one more day: {read:,} rows for {kept:,}".format(**json.loads(stdout))
    yield {"What": label, "Seconds": seconds, "Peak GB": peak_gb}
    yield measure_nightrec_command("A later night", "run", "--as-of", shop.get_date(day_count + 1))

    lists_path = directory / "store/releases" / project.live_release / "recommendations.parquet"
    for name, (export, bare_program) in EXPORTS.items():
        yield measure_command(f"{name}, bare", sys.executable, "-c", bare_program, lists_path)
        database.execute("CHECKPOINT")
        project.configure(exports={"site": export})
        yield measure_nightrec_command(f"{name}, export", "export")

    project.configure(exports={"site": None})
    yield measure_nightrec_command("forget, one user", "forget", shop.user_ids[7])
    (directory / "ids").write_text("\n".join(shop.user_ids[100:5100]))
    yield measure_nightrec_command("forget, 5,000 users", "forget", "--file", directory / "ids")


def main(size_name="10M"):
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        services.use_prefect_server(Path(temp_directory)),
        databases.run_postgres_server() as postgres_url,
        databases.run_redis_server() as redis_url,
    ):
        os.environ.update(SHOP_DB=f"{postgres_url}/postgres", SITE_REDIS=redis_url)
        print_table(measure_commands(Path(temp_directory) / "shop", create_shop(size_name)))


if __name__ == "__main__":
    main(*sys.argv[1:])
