"""Tests of the Dockerfile and the CronJob, without building an image or applying a manifest."""

import os
import re
import subprocess
import sys
import tempfile
from datetime import UTC, date, datetime
from pathlib import Path

import polars as pl
import pytest
import yaml

from harness.databases import PASSWORD
from harness.projects import Project, get_small_shop
from harness.services import UNPRIVILEGED
from nightrec.tasks.store import open_store

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deployments/Dockerfile").read_text()
JOB = yaml.safe_load((ROOT / "deployments/cronjob.yaml").read_text())["spec"]["jobTemplate"]
POD = JOB["spec"]["template"]["spec"]


def test_image_copies_every_file_of_the_package():
    copied = {
        name for line in re.findall(r"^COPY (\w.*) \S+$", DOCKERFILE, re.M) for name in line.split()
    }
    packaged = re.findall(
        r'^"nightrec\.\w+" = "(\w+)"', (ROOT / "pyproject.toml").read_text(), re.M
    )
    assert copied == {*packaged, "pyproject.toml", "README.md", "constraints.txt"}


def test_image_and_cronjob_use_the_same_user():
    assert f"USER {POD['securityContext']['runAsUser']}:" in DOCKERFILE


@pytest.mark.drill
@pytest.mark.skipif(not UNPRIVILEGED, reason="only root can switch to an unprivileged user")
def test_cronjob_command_runs_unprivileged_with_only_s3_postgres_and_tmpdir(
    s3, bucket, postgres, tmp_path
):
    shift = datetime.now(UTC).date() - date(2026, 1, 1)
    postgres.load("events", get_small_shop()[1].with_columns(pl.col("time") + shift))
    logs = {"path": None, "url_env": "SHOP_DB", "table": "events", "cursor": "time"}
    exports = {"site": {"kind": "postgres", "url_env": "SHOP_DB"}}
    project = Project(
        tmp_path, store=bucket, logs=logs, exports=exports, models={"use": ["trending"]}
    )
    (container,) = POD["containers"]
    arguments = [argument.replace("/etc/nightrec", str(tmp_path)) for argument in container["args"]]
    with tempfile.TemporaryDirectory() as temp_directory:
        Path(temp_directory).chmod(0o777)
        environment = dict(re.findall(r"^ENV (HOME)=(\S+)", DOCKERFILE, re.M)) | s3
        environment |= {
            "PATH": os.environ["PATH"],
            "TMPDIR": temp_directory,
            "SHOP_DB": postgres.url,
        }
        command = [*UNPRIVILEGED, Path(sys.executable).with_name("nightrec"), *arguments]
        result = subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr
    assert postgres.query("SELECT release FROM nightrec.release").item() == project.live_release
    store = open_store(bucket)
    written = (
        b"".join(map(store.read, store.list_keys(""))) + (result.stdout + result.stderr).encode()
    )
    assert PASSWORD.encode() not in written
