"""Record the releases of several configs on real logs, and compare two recordings.

    python -m benchmarks.reference record DIRECTORY [CASE ...]
    python -m benchmarks.reference compare EXPECTED_DIRECTORY ACTUAL_DIRECTORY

A change that should not affect results, such as a refactoring, must leave every published table
and every metric equal. Recording uses only the command line, so any commit can be recorded.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import polars as pl
import tomlkit

DATA_DIRECTORY = Path(os.environ.get("NIGHTREC_DATA", "examples/data")).absolute()
EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
MANIFEST_KEYS = ("published_model", "baseline", "rules", "split")
MODEL_KEYS = ("settings", "metrics", "validation_ndcg", "segments", "details")


def load_example(name):
    config = tomllib.loads((EXAMPLES_DIRECTORY / f"{name}.toml").read_text())
    for table in ("logs", "items"):
        config[table]["path"] = str(DATA_DIRECTORY / config[table]["path"].removeprefix("data/"))
    return config


def build_bank_config(**sections):
    directory = DATA_DIRECTORY / "far-trans"
    columns = {"user": "user_id", "item": "item_id", "time": "time", "event": "event"}
    item_columns = {"id": "item_id", "title": "assetName", "category": "assetCategory"}
    return {
        "logs": {"path": str(directory / "events.parquet"), "context": ["channel"], **columns},
        "events": {"weights": {"buy": 1}},
        "items": {"path": str(directory / "items.parquet"), **item_columns},
        "users": {"path": str(directory / "users.parquet"), "id": "user_id"},
        **sections,
    }


def build_cases():
    """Return each case's date and config."""
    suitability = "user.riskLevel != 'Conservative' OR item.assetCategory != 'Stock'"
    bank_rules = build_bank_config(
        lists={"repeats": True, "where": suitability, "max_per_category": 12, "diversity": 0.2},
        shelves={
            "new": {"kind": "for_you", "repeats": False, "boost": "1 + item.age_days / 1000"},
            "again": {"kind": "again"},
            "together": {"kind": "together"},
            "by_risk": {"kind": "popular", "by": "riskLevel"},
            "audience": {"kind": "audience"},
        },
    )
    return {
        "far-trans-rules": ("2021-12-01", bank_rules),
        "far-trans-preference": ("2021-12-01", build_bank_config(lists={"preference": 0.5})),
        "online-retail": ("2011-11-26", load_example("online-retail")),
        "movietweetings": ("2013-08-19", load_example("movietweetings")),
    }


def record_case(as_of, config, output_directory):
    """Run `config` for `as_of` on an empty store, and copy the results to `output_directory`."""
    with tempfile.TemporaryDirectory() as project_directory:
        config_path = Path(project_directory) / "nightrec.toml"
        config_path.write_text(
            tomlkit.dumps(config | {"store": "store", "compute": {"threads": 2}})
        )
        command = [Path(sys.executable).with_name("nightrec"), "run", config_path, "--as-of", as_of]
        result = subprocess.run(
            [*command, "--promote", "force", "--json"], capture_output=True, text=True
        )
        if result.returncode:
            raise SystemExit(result.stderr)
        outcome = json.loads(result.stdout)
        shutil.rmtree(output_directory, ignore_errors=True)
        ignored = shutil.ignore_patterns("model", "*.html", "*.json")
        shutil.copytree(outcome["location"], output_directory, ignore=ignored)

    manifest = outcome["manifest"]
    metrics = {key: manifest[key] for key in MANIFEST_KEYS}
    for name, record in manifest["models"].items():
        metrics |= {f"models.{name}.{key}": record[key] for key in MODEL_KEYS}
    for name, record in manifest["shelves"].items():
        metrics |= {f"shelves.{name}.{key}": record[key] for key in ("cases", "metrics", "rules")}
    (output_directory / "metrics.json").write_text(json.dumps(metrics, indent=1))


def load_metrics(case_directory):
    """Load the metrics in `case_directory`, excluding the nondeterministic timings."""

    def drop_timings(fields):
        return {name: value for name, value in fields.items() if name != "seconds"}

    return json.loads((case_directory / "metrics.json").read_text(), object_hook=drop_timings)


def find_differences(expected_directory, actual_directory):
    """Yield the name of each table and metric that differs between two recordings of a case."""
    for expected_path in sorted(expected_directory.rglob("*.parquet")):
        name = expected_path.relative_to(expected_directory)
        if not pl.read_parquet(expected_path).equals(pl.read_parquet(actual_directory / name)):
            yield str(name)
    expected = load_metrics(expected_directory)
    actual = load_metrics(actual_directory)
    yield from sorted(key for key in expected | actual if expected.get(key) != actual.get(key))


def record_cases(directory, *case_names):
    cases = build_cases()
    for name in case_names or cases:
        start_time = time.perf_counter()
        record_case(*cases[name], Path(directory) / name)
        print(f"{name}: recorded in {time.perf_counter() - start_time:.1f} s", flush=True)


def compare_recordings(expected_directory, actual_directory):
    is_equal = True
    for case_directory in sorted(Path(actual_directory).iterdir()):
        expected_case = Path(expected_directory) / case_directory.name
        differences = list(find_differences(expected_case, case_directory))
        print(f"{case_directory.name}: {', '.join(differences) or 'equal'}")
        is_equal = is_equal and not differences
    sys.exit(0 if is_equal else 1)


if __name__ == "__main__":
    {"record": record_cases, "compare": compare_recordings}[sys.argv[1]](*sys.argv[2:])
