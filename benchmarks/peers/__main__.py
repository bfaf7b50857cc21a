"""NDCG@10 and CPU time of nightrec and of tuned peers, as one JSON line for each result.

python -m benchmarks.peers LOG ... [--nightrec] [--peer NAME PYTHON BUDGET_SECONDS] ...

Each system runs in a child process, on one thread. A peer never receives the scored events.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import polars as pl
from scipy import stats

from benchmarks.holdout import HoldoutWindow
from benchmarks.logs import LOGS

PEERS = ("recotem", "rectools", "cornac")
REPOSITORY_ROOT = Path(__file__).parents[2]
THREAD_COUNT_VARIABLES = (
    "IRSPACK_NUM_THREADS_DEFAULT",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
CHILD_ENVIRONMENT = dict.fromkeys(THREAD_COUNT_VARIABLES, "1") | {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "PYTHONHASHSEED": "0",
}


class System(NamedTuple):
    name: str
    python: str
    budget_seconds: float | None


def write_inputs(directory, log_name, as_of):
    """Write the files that `protocol.load_task` reads, and return the test window."""
    log = LOGS[log_name]
    events = log.load_positive_events().select("user_id", "item_id", "time")
    cutoff = datetime.fromisoformat(as_of).replace(tzinfo=UTC)
    past = events.filter(pl.col("time") < cutoff).sort("time", maintain_order=True)
    validation_date = (cutoff - timedelta(log.window_days)).date().isoformat()
    validation = HoldoutWindow(past, validation_date, log.window_days, log.repeats)
    test = HoldoutWindow(events, as_of, log.window_days, log.repeats)
    request = {
        "log": log_name,
        "as_of": as_of,
        "window_days": log.window_days,
        "repeats": log.repeats,
        "users": list(test.truth),
        "validation_hits": {user: sorted(items) for user, items in validation.truth.items()},
    }
    past.write_parquet(directory / "events.parquet")
    (directory / "request.json").write_text(json.dumps(request))
    return test


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_system(system, directory, window):
    """Run `system` on the inputs in `directory`, and return its figures on `window`.

    The child's output goes to stderr. If the child fails, the result has only its `exit_code`.
    """
    command = [system.python, "-m", f"benchmarks.peers.run_{system.name}", str(directory)]
    if system.budget_seconds is not None:
        command.append(str(system.budget_seconds))
    start_seconds = get_child_cpu_seconds()
    child = subprocess.run(
        command, cwd=REPOSITORY_ROOT, env=os.environ | CHILD_ENVIRONMENT, stdout=sys.stderr
    )
    if child.returncode:
        return {"exit_code": child.returncode}
    result = json.loads((directory / "result.json").read_text())
    ndcg = window.score_lists(result["lists"])
    return {
        "version": result["version"],
        "ndcg": round(ndcg.mean(), 4),
        "standard_error": round(stats.sem(ndcg), 4),
        "user_count": len(ndcg),
        "cpu_seconds": round(get_child_cpu_seconds() - start_seconds, 1),
        "budget_seconds": system.budget_seconds,
        "details": result["details"],
    }


def parse_arguments():
    """Return the log names, the systems, and the `--as-of` date or None."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("logs", nargs="+", choices=LOGS, metavar="LOG")
    parser.add_argument("--nightrec", action="store_true", help="run nightrec at its defaults")
    parser.add_argument(
        "--peer",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "PYTHON", "BUDGET_SECONDS"),
        help=f"one of {', '.join(PEERS)}, its interpreter, and its CPU seconds for each log",
    )
    parser.add_argument("--as-of", help="the cutoff date (default: each log's last date)")
    arguments = parser.parse_args()
    systems = [System("nightrec", sys.executable, None)] if arguments.nightrec else []
    for name, python, budget_seconds in arguments.peer:
        if name not in PEERS:
            parser.error(f"--peer NAME must be one of {', '.join(PEERS)}, got {name!r}")
        if not Path(python).is_file():
            parser.error(f"--peer PYTHON must be the path of an interpreter, got {python!r}")
        # Resolving the symbolic link would bypass the virtual environment.
        systems.append(System(name, str(Path(python).absolute()), float(budget_seconds)))
    if not systems:
        parser.error("--nightrec or at least one --peer is required")
    return arguments.logs, systems, arguments.as_of


def main():
    log_names, systems, requested_date = parse_arguments()
    failure_count = 0
    for log_name in log_names:
        as_of = requested_date or LOGS[log_name].dates[-1]
        with tempfile.TemporaryDirectory() as temp_directory:
            window = write_inputs(Path(temp_directory), log_name, as_of)
            for system in systems:
                figures = measure_system(system, Path(temp_directory), window)
                failure_count += "exit_code" in figures
                row = {"log": log_name, "as_of": as_of, "system": system.name} | figures
                print(json.dumps(row), flush=True)
    if failure_count:
        raise SystemExit(f"{failure_count} runs failed: see their output on stderr")


if __name__ == "__main__":
    main()
