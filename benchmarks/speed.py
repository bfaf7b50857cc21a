"""Time and peak memory of each step and each interface, on real and simulated logs.

python -m benchmarks.speed [PART ...]     Parts: interfaces, event-ids, ingest, 1M, 10M, wide, 100M.

If `recotem` is on PATH, the first part also times `recotem` on the same events.
"""

import json
import os
import secrets
import shutil
import sys
import tempfile
from datetime import date
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.examples import create_example_project
from benchmarks.shops import SHOP_SIZES, create_shop, create_shop_project, write_log
from benchmarks.timing import NIGHTREC, measure_command, measure_process, time_call
from harness import services
from harness.projects import END, Project
from nightrec.deployments.terminal import print_table

BARE_COPY_PROGRAM = (
    "import polars as pl, sys; pl.scan_csv(sys.argv[1], "
    "infer_schema=False).with_columns(pl.col('time').str.to_datetime('%Y-%m-%d "
    "%H:%M:%S')).sink_parquet(sys.argv[2])"
)
FLOW_PROGRAM = "import sys; from nightrec.flows.nightly import nightly; nightly(*sys.argv[1:])"
MIN_REPORTED_SECONDS = 0.2


def benchmark_nightly_run(label, project, as_of):
    """Run the nightly flow for `as_of`, and print the time and peak memory of its tasks."""
    seconds, peak_gb, stdout = measure_process(
        NIGHTREC, "run", project.path, "--as-of", as_of, "--json"
    )
    manifest = json.loads(stdout)["manifest"]
    print(
        f"\n{label}: {manifest['inputs']['events']:,} events, {seconds:.1f} s, {peak_gb:.2f} GB, "
        f"{manifest['published_model']} published",
        *manifest["notes"],
        sep="\n",
    )
    print_table(
        {"Step": step["name"], "Seconds": step["seconds"], "Peak GB": step["peak_mb"] / 1000}
        for step in manifest["steps"]
        if step["seconds"] > MIN_REPORTED_SECONDS
    )


def measure_recotem(project, as_of):
    """Time Recotem's default 40 trials, split by time, over the algorithms that need no extra."""
    events_path = project.directory / "events.parquet"
    events = project.read_events().filter(pl.col("time").dt.date() < date.fromisoformat(as_of))
    events.write_parquet(events_path)
    algorithms = ["IALS", "CosineKNN", "TopPop", "RP3beta", "DenseSLIM", "TruncatedSVD"]
    recipe = {
        "name": "retail",
        "source": {"type": "parquet", "path": str(events_path)},
        "schema": {"user_column": "user_id", "item_column": "item_id", "time_column": "time"},
        "training": {"algorithms": algorithms, "cutoff": 10, "split": {"scheme": "time_global"}},
        "output": {"path": str(project.directory / "retail.recotem")},
    }
    recipe_path = project.directory / "recipe.yaml"
    recipe_path.write_text(json.dumps(recipe))
    os.environ["RECOTEM_SIGNING_KEYS"] = f"bench:{secrets.token_hex(32)}"
    return measure_command("recotem train", "recotem", "train", "--quiet", recipe_path)


def benchmark_interfaces(directory):
    """Time the command line, the Python API and the flow on Online Retail."""
    from nightrec.recmodels import Recommender

    as_of = "2011-11-26"
    project = create_example_project("online-retail", directory, shelves=None)
    benchmark_nightly_run("Online Retail", project, as_of)
    commands = [
        ("--help",),
        ("status", "--json"),
        ("releases",),
        ("ingest",),
        ("recommend", "17850.0"),
        ("explain", "17850.0", "22423"),
        ("run", "--as-of", as_of),
    ]
    project.configure(schedule={"max_age_days": 1e6})
    rows = [
        measure_command(f"nightrec {name}", NIGHTREC, name, project.path, *arguments)
        for name, *arguments in commands
    ]
    load_seconds, recommender = time_call(partial(Recommender.load, directory / "store"))
    rows.append({"What": "Recommender.load", "Seconds": load_seconds, "Peak GB": None})
    users = recommender.fold.users.ids[::10]
    latencies = [time_call(partial(recommender.recommend, user))[0] for user in users]
    for percentile in (50, 99):
        label = f"recommend, percentile {percentile}"
        rows.append(
            {"What": label, "Seconds": np.percentile(latencies, percentile), "Peak GB": None}
        )
    shutil.rmtree(directory / "store")
    flow_command = (sys.executable, "-c", FLOW_PROGRAM, project.path, as_of)
    rows.append(measure_command("the flow, from Python", *flow_command))
    if shutil.which("recotem"):
        rows.append(measure_recotem(project, as_of))
    print_table(rows)


def benchmark_event_ids(directory, shop):
    """Time a one-day ingest with event ids, after one month and after the full history."""
    project = Project(directory, logs={"event_id": "id"})
    day_count = shop.size.days
    rows = []
    for days in (range(30), [30], range(31, day_count), [day_count]):
        frames = (
            shop.simulate_day(day).with_columns(id=pl.format("{}-{}", day, pl.int_range(pl.len())))
            for day in days
        )
        project.write(f"{days[0]}.csv", pl.concat(frames))
        row = measure_command(f"day {days[0]}, with event ids", NIGHTREC, "ingest", project.path)
        if len(days) == 1:
            rows.append(row)
    print_table(rows)


def benchmark_ingest(directory, shop):
    """Time a full ingest against a polars copy, and a one-day ingest with and without history."""
    project = create_shop_project(directory, shop)
    log_path = directory / "logs/all.csv"
    copy_command = (sys.executable, "-c", BARE_COPY_PROGRAM, log_path, directory / "copy.parquet")
    ingest_command = (NIGHTREC, "ingest", project.path)
    rows = [
        measure_command("bare polars copy", *copy_command),
        measure_command("nightrec ingest", *ingest_command),
    ]
    write_log(directory / "logs/next.csv", shop, [shop.size.days])
    rows.append(measure_command("one more day", *ingest_command))
    shutil.rmtree(directory / "store")
    log_path.unlink()
    rows.append(measure_command("that day alone", *ingest_command))
    print(f"\nAbout {shop.size.clicks:,} rows")
    print_table(rows)


def main(*parts):
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        services.use_prefect_server(Path(temp_directory)),
    ):
        for part in parts or ["interfaces", "event-ids", *SHOP_SIZES]:
            directory = Path(temp_directory) / part
            if part == "interfaces":
                benchmark_interfaces(directory)
            elif part == "event-ids":
                benchmark_event_ids(directory, create_shop("ingest"))
            elif part in ("ingest", "100M"):
                benchmark_ingest(directory, create_shop(part))
            else:
                project = create_shop_project(directory, create_shop(part))
                benchmark_nightly_run(f"Simulated, {part}", project, END)
            shutil.rmtree(directory)
            sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
