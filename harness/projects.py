"""Project directories with a config, logs and a store, for tests and benchmarks."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import polars as pl

from nightrec.recmodels.data.simulator import ShopSize, SimulatedShop
from nightrec.schemas import layout
from nightrec.schemas.config_file import load_config
from nightrec.tasks.event_store import EventStore
from nightrec.tasks.runtime.run import Run
from nightrec.tasks.store import pointer
from nightrec.tasks.store.parquet import read_parquet

END = "2026-01-01"
HOSTILE = "<img src=x onerror=alert(1)>[bold]$x^{$ \x1b[31m"
LOGS = {"path": "logs", "user": "user", "item": "item", "time": "time"}
ITEMS = {"path": "items.csv", "id": "item", "title": "title", "category": "category"}
QUICK = {"dual_gcn": {"steps": 40}, "gcfm": {"max_steps": 60}, "rating_stack": {"steps": 30}}


@cache
def get_small_shop():
    """Return a simulated shop and its events, which end on the day before END."""
    shop = SimulatedShop(ShopSize(users=500, items=200, clicks=14_000, days=56), seed=1)
    return shop, shop.simulate_events().with_columns(pl.col("time").dt.replace_time_zone(None))


def format_toml(value):
    """Return `value` as an inline TOML value. Keys whose value is None are omitted."""
    if isinstance(value, dict):
        entries = (
            f"{json.dumps(key)} = {format_toml(entry)}"
            for key, entry in value.items()
            if entry is not None
        )
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    return json.dumps(value)


class Project:
    """A directory with a config, logs and a store. Keyword arguments are sections of the config."""

    def __init__(self, directory, **sections):
        self.directory = Path(directory)
        self.path = self.directory / "nightrec.toml"
        (self.directory / "logs").mkdir(parents=True, exist_ok=True)
        self.document = {"store": "store", "logs": LOGS}
        self.configure(**sections)

    @classmethod
    def create_shop(cls, directory, hostile=False, models=None, change=None, **sections):
        """Create a project with the small shop's events and items.

        Args:
            directory: The project's directory.
            hostile: Whether ids, titles and a column name contain markup and control codes.
            models: The `[models]` section, or "all" for every member with reduced training steps.
                The default is SLIM alone.
            change: A function that transforms the frame of events.
            **sections: Further sections of the config.
        """
        shop, events = get_small_shop()
        items = shop.build_item_table()
        if models == "all":
            models = QUICK
        project = cls(
            directory, items=ITEMS, models=models or {"use": ["slim"]}, logs={"rating": "rating"}
        )
        project.configure(**sections)
        if hostile:
            events = events.with_columns(pl.col("user") + HOSTILE)
            items = items.with_columns(pl.col("title") + HOSTILE).rename({"look": HOSTILE})
        items.write_csv(project.directory / "items.csv")
        project.write("all.csv", change(events) if change else events)
        return project

    def copy(self, directory):
        """Copy the project and its store to `directory`, and return the copy."""
        shutil.copytree(self.directory, directory, dirs_exist_ok=True)
        return Project(directory, **self.document)

    def configure(self, **sections):
        """Merge `sections` into the config file. A value of None removes a key."""
        for name, value in sections.items():
            if isinstance(value, dict):
                value = self.document.get(name, {}) | value
            self.document[name] = value
        lines = (
            f"{name} = {format_toml(value)}\n"
            for name, value in self.document.items()
            if value is not None
        )
        self.path.write_text("".join(lines))
        return self

    def write(self, name, content):
        """Write `content`, a frame, bytes or text, to the log file `name`, and return its path."""
        path = self.directory / "logs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_bytes(content.encode())
        elif isinstance(content, bytes):
            path.write_bytes(content)
        elif name.endswith("parquet"):
            content.write_parquet(path)
        else:
            content.write_csv(path)
        return path

    @property
    def config(self):
        return load_config(self.path)

    @property
    def run_context(self):
        """A new `Run` of the current config."""
        return Run(self.config)

    @property
    def store(self):
        return self.run_context.store

    def ingest(self):
        from nightrec.tasks.ingest.tasks import ingest_sources

        return ingest_sources.function(self.run_context)

    def load_dataset(self, as_of=END):
        """Ingest the logs, and return the `Run` for `as_of` and its dataset."""
        from nightrec.tasks.dataset.loading import load_dataset

        accounting = self.ingest()
        run = self.run_context.with_date(as_of)
        return run, load_dataset.function(run, accounting)

    def read_events(self):
        event_store = EventStore.open(self.store)
        partitions = list(map(event_store.read_file, event_store.list_keys()))
        return pl.concat(partitions).sort(pl.all()) if partitions else pl.DataFrame()

    def read_quarantine(self):
        store = self.store
        frames = [read_parquet(store, key) for key in store.list_keys("quarantine/")]
        return pl.concat(frames).sort("file", "row")

    def run(self, as_of=END, **options):
        from nightrec.flows.nightly import nightly

        return nightly(self.path, as_of, **options)

    @property
    def live_release(self):
        current = pointer.read_pointer(self.store)
        return current and current.release

    def read_table(self, name="recommendations", release=None):
        key = layout.get_release_key(release or self.live_release, f"{name}.parquet")
        return pl.read_parquet(self.store.read(key))

    def invoke(self, command, *arguments):
        """Run `command` on this project in the current process, to avoid interpreter startup."""
        return invoke_cli(command, self.path, *arguments)

    def run_cli(self, command, *arguments, **options):
        return run_cli(command, self.path, *arguments, **options)


def invoke_cli(*arguments):
    """Run a CLI command in the current process, and return the same result type as `run_cli`."""
    from nightrec.deployments.cli import main

    argv = ["nightrec", *map(str, arguments)]
    with (
        mock.patch.object(sys, "argv", argv),
        mock.patch.dict(os.environ),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        exit_code = 0
        try:
            main()
        except SystemExit as error:
            exit_code = error.code or 0
    return subprocess.CompletedProcess(argv, exit_code, stdout.getvalue(), stderr.getvalue())


def run_cli(*arguments, **options):
    """Run a command in a subprocess. `options` are passed to `subprocess.run`."""
    command = [Path(sys.executable).with_name("nightrec"), *arguments]
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
