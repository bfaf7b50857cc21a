"""Benchmark of a nightly run on two Dask workers and S3, against the same run on threads.

python -m benchmarks.cluster [1M or 10M]

In the last run a worker is killed, and replaced, at each of three points.
"""

import contextlib
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from distributed import Client

from benchmarks.shops import create_shop, create_shop_project, write_log
from benchmarks.timing import NIGHTREC, measure_process
from harness import services
from harness.projects import END
from nightrec.deployments.terminal import print_table

# The task that the killed worker is running. None selects a worker that is idle in mid-run.
KILL_POINTS = {"early": "build_fold", "between tasks": None, "late": "make_lists"}
KILL_POINT_TIMEOUT_SECONDS = 900
DAYS_PER_FILE = 30


def find_worker_pid(client, task_name):
    """Return the process id of a worker that is running `task_name`, or None."""
    tasks_by_worker = client.processing()
    for worker, tasks in tasks_by_worker.items():
        if task_name:
            is_match = any(task_name in str(key) for key in tasks)
        else:
            is_match = not tasks and any(tasks_by_worker.values())
        if is_match:
            return client.run(os.getpid, workers=[worker])[worker]
    return None


def is_worker_disconnected(client, pid):
    return pid not in client.run(os.getpid, on_error="ignore").values()


def kill_workers(address, workers, directory, stack):
    with Client(address, set_as_default=False) as client:
        for label, task_name in KILL_POINTS.items():
            find_pid = partial(find_worker_pid, client, task_name)
            pid = services.wait_until(find_pid, KILL_POINT_TIMEOUT_SECONDS)
            next(worker for worker in workers if worker.pid == pid).kill()
            print("Killed a worker", label, flush=True)
            replacement = services.run_dask_worker(address, directory / label)
            workers.append(stack.enter_context(replacement))
            services.wait_until(partial(is_worker_disconnected, client, pid))
            client.wait_for_workers(2)


def measure_nightly_run(label, project, address=None):
    """Run the nightly flow into a new store, and return its result row and published lists."""
    project.configure(store=f"s3://test/{label.replace(' ', '-')}", compute={"dask": address})
    seconds, peak_gb, _ = measure_process(NIGHTREC, "run", project.path, "--as-of", END)
    return {"Run": label, "Seconds": seconds, "The flow's GB": peak_gb}, project.read_table()


def main(size_name="10M"):
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(services.use_prefect_server(directory))
        os.environ |= stack.enter_context(services.run_s3_server(directory / "s3"))
        shop = create_shop(size_name)
        project = create_shop_project(directory / "shop", shop)
        (project.directory / "logs/all.csv").unlink()
        for first_day in range(0, shop.size.days, DAYS_PER_FILE):
            days = range(first_day, first_day + DAYS_PER_FILE)
            write_log(project.directory / f"logs/{first_day}.csv", shop, days)
        runs = [measure_nightly_run("threads", project)]
        address, workers = stack.enter_context(services.run_dask_cluster(directory))
        runs.append(measure_nightly_run("two workers", project, address))
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(measure_nightly_run, "with three kills", project, address)
            kill_workers(address, workers, directory, stack)
            runs.append(future.result())
        expected_lists = runs[0][1]
        print_table(row | {"Equal lists": lists.equals(expected_lists)} for row, lists in runs)


if __name__ == "__main__":
    main(*sys.argv[1:])
