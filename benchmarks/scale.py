"""Time and memory of the first and subsequent nightly runs, optionally against another commit.

python -m benchmarks.scale [--baseline COMMIT] [--later-nights N] [LOG ...]

Logs: globo, ta-feng, 1M, 10M, 100M. Each later run has one new day to ingest, and 100M has only
a first run. Lists are scored on the events that follow the first run. The last release is
then refiltered twice: without its most listed items, and then with those back and the next removed.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from benchmarks import data
from benchmarks.holdout import HoldoutWindow
from benchmarks.shops import create_shop, create_shop_project, write_log
from benchmarks.timing import measure_process
from harness import services
from harness.projects import END, Project
from nightrec.deployments.terminal import print_table
from nightrec.schemas import layout

# For each public log: the first run date, the later run count, and the test window in days.
PUBLIC_LOGS = {"globo": (date(2017, 10, 10), 7, 1), "ta-feng": (date(2001, 2, 10), 14, 14)}
SIMULATED_WINDOW_DAYS = 14
REFILTER_LABELS = ("Refilter, withdraw", "Refilter, restock")
WITHDRAWN_ITEM_COUNT = 5
CLI_PROGRAM = "from nightrec.deployments.cli import main; main()"


class Case(NamedTuple):
    """A benchmark case. `write_day` writes the log for a day offset from `first_run_date`."""

    project: Project
    first_run_date: date
    later_night_count: int
    write_day: Callable[[int], object]
    window: HoldoutWindow | None


def extract_commit(commit, directory):
    """Return an environment in which `nightrec` is imported from `commit`."""
    archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(directory / "nightrec", filter="data")
    (directory / "nightrec/__init__.py").touch()
    return os.environ | {"PYTHONPATH": str(directory)}


def measure_nightly_run(project, as_of, environment):
    """Run the nightly flow for `as_of`, print its slowest tasks, and return its measurement."""
    command = (sys.executable, "-c", CLI_PROGRAM, "run", project.path, "--as-of", as_of, "--json")
    # Forced, so that a holiday's alarm does not end the series.
    run_measurement = measure_process(*command, "--promote", "force", env=environment)
    steps = "; ".join(
        f"{step['name']} {step['seconds']:.1f} s ({step['peak_mb']:.0f} MB)"
        for step in json.loads(run_measurement.stdout)["manifest"]["steps"]
        if step["seconds"] > run_measurement.seconds / 100
    )
    summary = f"{run_measurement.seconds:.1f} s, {run_measurement.peak_gb:.2f} GB:"
    print(project.document["store"], as_of, summary, steps, flush=True)
    return run_measurement


def measure_refilters(project):
    """Refilter the live release twice, print the results, and return the seconds of each."""
    key = layout.get_release_key(project.live_release, layout.RECOMMENDATIONS)
    listings = pl.read_parquet(project.store.get_location(key), columns=["item_id"])["item_id"]
    best_sellers = listings.value_counts(sort=True)["item_id"]
    row = {}
    for index, label in enumerate(REFILTER_LABELS):
        withdrawn = best_sellers.slice(index * WITHDRAWN_ITEM_COUNT, WITHDRAWN_ITEM_COUNT)
        project.configure(lists={"deny": withdrawn.to_list()})
        measurement = measure_process(sys.executable, "-c", CLI_PROGRAM, "refilter", project.path)
        summary = f"{measurement.seconds:.1f} s, {measurement.peak_gb:.2f} GB:"
        print(label, summary, measurement.stdout.strip(), flush=True)
        row[label] = measurement.seconds
    project.configure(lists={"deny": None})
    return row


def create_public_case(directory, name):
    first_run_date, later_night_count, window_days = PUBLIC_LOGS[name]
    events = data.load_events(name)
    rows = events.rename({"user_id": "user", "item_id": "item"})
    event_date = pl.col("time").dt.date()
    project = Project(directory)
    project.write("all.csv", rows.filter(event_date < first_run_date))

    def write_day(offset):
        project.write(
            f"{offset}.csv", rows.filter(event_date == first_run_date + timedelta(offset))
        )

    window = HoldoutWindow(events, str(first_run_date), window_days)
    return Case(project, first_run_date, later_night_count, write_day, window)


def create_simulated_case(directory, name):
    shop = create_shop(name)
    project = create_shop_project(directory, shop)
    first_run_date = shop.get_date(shop.size.days)

    def write_day(offset):
        write_log(directory / f"logs/{offset}.csv", shop, [shop.size.days + offset])

    if name == "100M":
        return Case(project, first_run_date, 0, write_day, None)
    is_evaluated = pl.col("user").str.ends_with("0")  # A tenth of the users.
    day_indices = range(shop.size.days + SIMULATED_WINDOW_DAYS)
    events = pl.concat(shop.simulate_day(index).filter(is_evaluated) for index in day_indices)
    events = events.with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    events = events.rename({"user": "user_id", "item": "item_id"})
    window = HoldoutWindow(events, str(first_run_date), SIMULATED_WINDOW_DAYS)
    return Case(project, first_run_date, SIMULATED_WINDOW_DAYS, write_day, window)


def measure_series(case, version, environment):
    """Run every date of `case` into a new store, and return the result row for `version`."""
    project = case.project
    for path in (project.directory / "logs").glob("[0-9]*.csv"):
        path.unlink()
    project.configure(store=version)
    measurements = [measure_nightly_run(project, case.first_run_date, environment)]
    ndcg = case.window.score_table(project.read_table()).mean() if case.window else None
    for offset in range(case.later_night_count):
        case.write_day(offset)
        measurements.append(
            measure_nightly_run(project, case.first_run_date + timedelta(offset + 1), environment)
        )
    later_seconds = [run_measurement.seconds for run_measurement in measurements[1:]]
    return {
        "Version": version,
        "First": measurements[0].seconds,
        "Later, median": np.median(later_seconds) if later_seconds else None,
        "Later, mean": np.mean(later_seconds) if later_seconds else None,
        "Peak GB": max(run_measurement.peak_gb for run_measurement in measurements),
        "NDCG": ndcg,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", default=[*PUBLIC_LOGS, "10M", "100M"])
    parser.add_argument("--baseline", metavar="COMMIT")
    parser.add_argument("--later-nights", type=int)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        services.use_prefect_server(Path(temp_directory)),
    ):
        directory = Path(temp_directory)
        environments = {"current": None}
        if arguments.baseline:
            environments["baseline"] = extract_commit(arguments.baseline, directory / "source")
        for version, environment in environments.items():  # This compiles the kernels.
            measure_nightly_run(
                Project.create_shop(directory / version, models="all"), END, environment
            )
        rows = []
        for name in arguments.logs:
            create_case = create_public_case if name in PUBLIC_LOGS else create_simulated_case
            case = create_case(directory / name, name)
            if arguments.later_nights is not None:
                case = case._replace(later_night_count=arguments.later_nights)
            for version, environment in environments.items():
                row = {"Log": name} | measure_series(case, version, environment)
                row |= dict.fromkeys(REFILTER_LABELS)
                if version == "current":  # The baseline may have no refilter.
                    row |= measure_refilters(case.project)
                rows.append(row)
        print_table(rows)


if __name__ == "__main__":
    main()
