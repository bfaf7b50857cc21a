"""Measurement of the time and peak memory of calls and of processes."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

NIGHTREC = Path(sys.executable).with_name("nightrec")
# A process inherits its parent's peak memory, so a small launcher is the parent.
_LAUNCHER_SOURCE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\0", time.perf_counter() - start, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ProcessMeasurement(NamedTuple):
    seconds: float
    peak_gb: float
    stdout: str


def time_call(function, repeats=1):
    """Return the shortest time of `repeats` calls, in seconds, and the last call's result."""
    best_seconds = float("inf")
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        best_seconds = min(best_seconds, time.perf_counter() - start_time)
    return best_seconds, result


def measure_process(*command, **options):
    """Run `command` and return its `ProcessMeasurement`. Exit if it fails."""
    launcher = [sys.executable, "-c", _LAUNCHER_SOURCE, *map(str, command)]
    result = subprocess.run(launcher, capture_output=True, text=True, **options)
    if result.returncode:
        raise SystemExit(f"{command} exited with {result.returncode}:\n{result.stderr}")
    stdout, _, figures = result.stdout.rpartition("\0")
    seconds, peak_kb = map(float, figures.split())
    return ProcessMeasurement(seconds, peak_kb / 1e6, stdout)


def measure_command(label, *command):
    """Run `command`, and return a table row with its time and peak memory."""
    measurement = measure_process(*command)
    return {"What": label, "Seconds": measurement.seconds, "Peak GB": measurement.peak_gb}
