"""Random kills in every command, restarts of `serve` and publisher races, locally and on S3.

python -m benchmarks.faults [COUNT]     COUNT kills and races for each store backend.

Each `run_*_trials` function returns one message per violated invariant.
"""

import contextlib
import logging
import math
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple

import polars as pl

from harness import services
from harness.projects import Project, get_small_shop
from harness.serving import ServedProject
from nightrec.recmodels import Recommender
from nightrec.schemas import layout
from nightrec.schemas.errors import NightrecError
from nightrec.tasks.maintenance.verify import verify_store
from nightrec.tasks.store import open_store, pointer, releases

FIRST_NIGHT = date(2025, 12, 8)
NIGHT_COUNT = 24
COMMANDS = (
    *("run", "replace", "run", "rebuild", "tune"),
    *("ingest", "run", "repair", "rollback", "backfill"),
)
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
COMMAND_TIMEOUT_SECONDS = 90
KILLS_PER_RESTART = 16
# Children fork from a process that has imported the flows, to reduce their startup time.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["nightrec.flows.backfill"])


class CommandResult(NamedTuple):
    exit_code: int | None  # None if the command timed out.
    kill_point_count: int
    seconds: float


def run_with_kill_points(environment, arguments, fatal_point, counter):
    """Run a command, with a kill point before and after each write to the store.

    The process kills itself at the point numbered `fatal_point`, counted from 1 in `counter`.
    """
    os.setsid()
    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    from nightrec.deployments.cli import main
    from nightrec.tasks.store.local import LocalStore
    from nightrec.tasks.store.s3 import S3Store

    def check_kill_point():
        with counter.get_lock():
            counter.value += 1
            is_fatal = counter.value == fatal_point
        if is_fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def add_kill_points(store_class, method_name):
        method = getattr(store_class, method_name)

        def call_method(*arguments):
            check_kill_point()
            result = method(*arguments)
            check_kill_point()
            return result

        setattr(store_class, method_name, call_method)

    for method_name in ("write", "upload", "compare_and_swap", "delete"):
        add_kill_points(LocalStore, method_name)
        add_kill_points(S3Store, method_name)
    add_kill_points(LocalStore, "_commit_file")  # Between writing a temporary file and renaming it.
    sys.argv = ["nightrec", *map(str, arguments)]
    main()


def run_command(arguments, fatal_point=0, stop_signal=None, delay_seconds=0):
    """Run a command in a child process, and return its `CommandResult`.

    The child kills itself at `fatal_point`, or receives `stop_signal` after `delay_seconds`.
    """
    counter = FORK_SERVER.Value("i", 0)
    child = FORK_SERVER.Process(
        target=run_with_kill_points, args=(dict(os.environ), arguments, fatal_point, counter)
    )
    child.start()
    start_time = time.monotonic()
    if stop_signal:
        child.join(delay_seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, stop_signal)
    child.join(COMMAND_TIMEOUT_SECONDS)
    exit_code = child.exitcode
    child.kill()
    return CommandResult(exit_code, counter.get_obj().value, time.monotonic() - start_time)


def find_unloadable_releases(store):
    for release in {*releases.list_release_ids(store), pointer.read_pointer(store).release}:
        try:
            with releases.open_release_directory(store, release) as directory:
                Recommender.load(directory)
        except NightrecError as error:
            yield f"a release cannot be loaded: {error}"


class RollingShop:
    """A shop whose log file contains only the last three days. Older events are in the store."""

    def __init__(self, directory, location):
        schedule = {"keep_days": 0, "keep_releases": 2, "nightly": "", "tuning": ""}
        self.project = Project(
            directory, store=location, models={"use": ["slim"]}, schedule=schedule
        )
        self.events = get_small_shop()[1].select("user", "item", "time").unique(maintain_order=True)
        self.night = FIRST_NIGHT
        self.removed_events = self.events.clear()
        self.project.write("export.csv", self.select_recent_events())
        self.project.run(self.night)

    def select_recent_events(self, day_count=1000):
        start = self.night - timedelta(day_count)
        return self.events.filter(pl.col("time").is_between(start, self.night, "left"))

    def advance_day(self):
        self.night += timedelta(1)
        self.project.write("export.csv", self.select_recent_events(3))

    def prepare_command(self, command):
        """Set up the preconditions of `command`, and return its command-line arguments."""
        project = self.project
        run_date = self.night
        yesterday = run_date - timedelta(1)
        corrected_path = project.directory / "corrected.csv"
        if command == "replace":
            delivered = self.select_recent_events(1)
            removed = delivered.gather_every(10)
            self.removed_events = pl.concat([self.removed_events, removed])
            delivered.join(removed, removed.columns, "anti").write_csv(corrected_path)
        elif command == "repair":
            project.store.delete([layout.get_events_key(yesterday - timedelta(1))])
        elif command == "rollback" and len(releases.list_release_ids(project.store)) < 2:
            project.run(run_date)
            self.advance_day()
        arguments = {
            "run": ["run", "--as-of", run_date],
            "tune": ["tune", "--as-of", run_date, "--trials", 2],
            "backfill": ["backfill", "--from", run_date, "--to", run_date, "--promote"],
            "ingest": ["ingest"],
            "replace": ["ingest", "--replace", yesterday, yesterday, "--source", corrected_path],
            "rebuild": ["ingest", "--rebuild"],
            "repair": ["verify", "--repair"],
            "rollback": ["rollback"],
        }
        return [*arguments[command], project.path]

    def check_next_run(self):
        """Run the nightly flow, and yield each difference from the expected store state."""
        project = self.project
        pointer.unpin_release(project.store)
        project.run(self.night)
        expected = self.select_recent_events().join(
            self.removed_events, self.events.columns, "anti"
        )
        stored = project.read_events().with_columns(pl.col("time").dt.replace_time_zone(None))
        if stored.rows() != expected.sort(pl.all()).rows():
            yield "events were lost or duplicated"
        if not project.live_release.startswith(str(self.night)):
            yield "the night was not published"
        if pointer.list_changes(project.store)[-1].release != project.live_release:
            yield "the pointer's log lacks a promotion"
        for error in verify_store(project.config, project.store).corruptions:
            yield error.fault


def sample_kill(rng, clean_result):
    """Return `run_command` options for a kill at a write, or a signal at a random time."""
    stop_signal = rng.choice(SIGNALS)
    delay_seconds = rng.uniform(0.1, 0.9) * clean_result.seconds
    at_write = {"fatal_point": rng.randint(1, clean_result.kill_point_count)}
    return rng.choice([at_write, {"stop_signal": stop_signal, "delay_seconds": delay_seconds}])


def run_kill_trials(directory, location, count, seed=0, commands=COMMANDS):
    """Kill one command per simulated day, until `count` commands have been interrupted."""
    rng = random.Random(seed)
    violations = []
    clean_results = {}  # Each command's first run is not killed.
    kill_counts = Counter()
    for trial in range(3 * count + len(commands)):
        if trial % (NIGHT_COUNT - 1) == 0:
            shop = RollingShop(directory / f"kills{trial}", f"{location}/{trial}")
        shop.advance_day()
        command = commands[trial % len(commands)]
        arguments = shop.prepare_command(command)
        kill = sample_kill(rng, clean_results[command]) if command in clean_results else {}
        result = run_command(arguments, **kill)
        clean_results.setdefault(command, result)
        messages = list(find_unloadable_releases(shop.project.store))
        if result.exit_code is None or (result.exit_code > 0 and "stop_signal" not in kill):
            messages.append(f"it exited with {result.exit_code}")
        if result.exit_code:
            kill_counts[command] += 1
            if command in ("replace", "repair"):  # Nightly runs do not retry these commands.
                run_command(arguments)
        messages += shop.check_next_run()
        violations += [f"{command} on {shop.night}, {kill}: {message}" for message in messages]
        if kill_counts.total() == count:
            print(dict(kill_counts), file=sys.stderr)
            return violations
    return [*violations, f"only {kill_counts.total()} kills interrupted a command"]


def run_restart_trials(directory, location, count, seed=0):
    """Signal the process group of `serve` during a run, restart it and rerun, `count` times."""
    rng = random.Random(seed)
    shop = RollingShop(directory / "served", f"{location}/served")
    served = ServedProject(shop.project)
    violations = []
    interrupted_run_id = None
    for trial in range(count + 1):
        with served.run_server() as process:
            if interrupted_run_id:
                state = served.wait_for_run(served.create_run(as_of=str(shop.night)))["state_name"]
                messages = [*find_unloadable_releases(shop.project.store), *shop.check_next_run()]
                if state not in ("Published", "NothingNew"):
                    messages.append(f"the next run ended as {state}")
                if served.get_run(interrupted_run_id)["state_type"] == "RUNNING":
                    messages.append("the interrupted run is still Running")
                violations += [f"restart {trial}: {message}" for message in messages]
            if trial < count:
                shop.advance_day()
                interrupted_run_id = served.create_run(as_of=str(shop.night))
                served.wait_for_run(interrupted_run_id, "RUNNING")
                time.sleep(rng.uniform(0, 2))
                children = services.list_descendants(process)
                os.killpg(process.pid, SIGNALS[trial % len(SIGNALS)])
                process.wait(COMMAND_TIMEOUT_SECONDS)
                services.wait_until(partial(services.have_exited, children))
    return violations


def promote_release_after_barrier(environment, location, release, barrier):
    os.environ.update(environment)
    store = open_store(location)
    manifest = releases.read_manifest(store, release)
    store.compare_and_swap("warm-up", b"", None)
    barrier.wait(60)
    pointer.promote_release(store, manifest)


def run_race_trials(directory, location, count):
    """Promote three releases concurrently from three processes, `count` times."""
    project = Project.create_shop(directory / "races", store=f"{location}/races")
    run_dates = [FIRST_NIGHT + timedelta(offset) for offset in range(3)]
    release_ids = [project.run(run_date, promote="never").manifest.id for run_date in run_dates]
    store = project.store
    violations = []
    for trial in range(count):
        store.delete(["current.json", *store.list_keys(layout.POINTER_LOG)])
        barrier = FORK_SERVER.Barrier(len(release_ids))
        children = [
            FORK_SERVER.Process(
                target=promote_release_after_barrier,
                args=(dict(os.environ), store.get_location(), release, barrier),
            )
            for release in random.sample(release_ids, len(release_ids))
        ]
        for child in children:
            child.start()
        for child in children:
            child.join()
        changes = pointer.list_changes(store)
        promoted = [change.release for change in changes]
        is_chained = [change.previous for change in changes] == [None, *promoted[:-1]]
        if (
            project.live_release != release_ids[-1]
            or promoted != sorted(set(promoted))
            or not is_chained
            or any(child.exitcode for child in children)
        ):
            violations.append(f"race {trial} ended with {promoted}")
    return [*violations, *find_unloadable_releases(store)]


def main(count):
    logging.disable(logging.INFO)
    restart_count = min(math.ceil(count / KILLS_PER_RESTART), NIGHT_COUNT)
    trials = (
        ("kills", run_kill_trials, count - restart_count),
        ("restarts", run_restart_trials, restart_count),
        ("races", run_race_trials, count),
    )
    violation_count = 0
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ |= stack.enter_context(services.run_s3_server(directory / "s3"))
        stack.enter_context(services.use_prefect_server(directory))
        locations = {"local": str(directory / "store"), "S3": "s3://test/faults"}
        for store_name, location in locations.items():
            for label, run_trials, trial_count in trials:
                violations = run_trials(directory / store_name, location, trial_count)
                summary = f"{store_name}: {trial_count} {label}, {len(violations)} faults"
                print(summary, *violations, sep="\n  ", flush=True)
                violation_count += len(violations)
    sys.exit(1 if violation_count else 0)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
