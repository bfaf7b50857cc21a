"""Tests of detecting and reading Delta tables, on disk and in S3."""

import os
from pathlib import Path

import pytest
from deltalake import DeltaTable, write_deltalake

from harness import services
from nightrec.schemas.errors import ConfigError, DataError, NightrecError, StoreError
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.store import open_store
from tests.tasks.s3_helpers import create_events, requires_minio, restrict_credentials

CURRENT_ITEMS = ["i0", "i1", "i2"]
UNREACHABLE_ENDPOINT = "http://127.0.0.1:1"


@pytest.fixture(scope="module")
def table_template(tmp_path_factory):
    """Return the root of a user-partitioned Delta table whose files contain the deleted `i3`."""
    root = tmp_path_factory.mktemp("table")
    write_deltalake(root, create_events(range(4)).to_arrow(), partition_by="user")
    DeltaTable(root).delete("item = 'i3'")
    return root


@pytest.fixture
def create_table(table_template):
    def copy_template(root):
        store = open_store(root)
        for file in filter(Path.is_file, table_template.rglob("*")):
            store.upload(str(file.relative_to(table_template)), file)
        return store

    return copy_template


def ingest_items(project, path):
    project.configure(logs={"path": path}).ingest()
    return sorted(project.read_events()["item_id"])


def get_source_names(path):
    return [source.name for source in list_sources(SourceConfig(path=path))]


@pytest.mark.parametrize("path", ["lake/env=prod", "lake"])
def test_table_in_a_directory_named_like_a_partition_is_read_as_delta(
    project, location, create_table, path
):
    create_table(f"{location}-data/lake/env=prod")
    assert ingest_items(project, f"{location}-data/{path}") == CURRENT_ITEMS


def test_uniform_table_is_read_as_delta(project, location, create_table):
    table = create_table(f"{location}-data")
    table.write("metadata/v1.metadata.json", b"{}")
    table.write(".hoodie/hoodie.properties", b"")
    assert ingest_items(project, f"{location}-data") == CURRENT_ITEMS


def test_glob_that_covers_a_table_resolves_to_the_table(location, create_table):
    root = f"{location}/lake/env=prod"
    create_table(root)
    for glob in (
        "lake/env=prod/",
        "lake/env=prod/user=*/*.parquet",
        "lake/env=prod/*/part-*.parquet",
        "lake/env=p*",
        "**/env=prod/**/*.parquet",
        "**/*.parquet",
    ):
        assert get_source_names(f"{location}/{glob}") == [root], glob


def test_path_that_selects_a_part_of_a_table_is_rejected(location, create_table):
    table = create_table(f"{location}/events")
    for path in (
        f"{location}/events/user=u1",
        f"{location}/events/user=u1*/*.parquet",
        f"{location}/*/user=u1",
        f"{location}/**/user=u1/*.parquet",
        table.get_location(table.list_keys("user=u1/")[0]),
    ):
        with pytest.raises(ConfigError, match=f"part of the Delta table {location}/events"):
            get_source_names(path)


def test_tables_and_plain_files_under_one_path_are_separate_sources(location, create_table):
    create_table(f"{location}/lake/web")
    create_table(f"{location}/lake/web/nested")
    create_table(f"{location}/lake/app")
    open_store(location).write("lake/web-archive/a.parquet", b"")
    expected = ["app", "web", "web/nested", "web-archive/a.parquet"]
    assert get_source_names(f"{location}/lake") == [f"{location}/lake/{name}" for name in expected]


def test_table_whose_files_have_no_suffix_is_detected(location):
    store = open_store(location)
    store.write("events/_delta_log/00000000000000000000.json", b"{}")
    store.write("events/20260101_000000_00001_abcde", b"PAR1")
    assert get_source_names(f"{location}/events") == [f"{location}/events"]


def test_table_without_its_first_commit_is_detected_from_a_partition_path(bucket, create_table):
    table = create_table(bucket)
    table.write("_delta_log/_last_checkpoint", b"{}")
    table.delete(["_delta_log/00000000000000000000.json"])
    with pytest.raises(ConfigError, match="part of the Delta table"):
        get_source_names(f"{bucket}/user=u1")


@pytest.mark.parametrize(
    ("metadata_key", "format_name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_path_inside_an_unsupported_table_is_rejected(location, metadata_key, format_name):
    store = open_store(f"{location}/env=prod")
    store.write(metadata_key, b"{}")
    store.write("data/day=1/a.parquet", b"PAR1")
    with pytest.raises(ConfigError, match=format_name):
        get_source_names(f"{location}/env=prod/data/day=1")


def test_unreadable_local_delta_log_raises_data_error(tmp_path, create_table, monkeypatch):
    create_table(str(tmp_path / "events"))
    scandir = os.scandir

    def deny_delta_log_listing(directory):  # File modes do not apply to root.
        if Path(directory).name == "_delta_log":
            raise PermissionError(13, "Permission denied", str(directory))
        return scandir(directory)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_delta_log_listing)
        with pytest.raises(DataError, match="_delta_log: Permission denied"):
            get_source_names(str(tmp_path / "events"))


def test_s3_outage_during_table_detection_raises_store_error(bucket, create_table, s3_proxy):
    create_table(bucket)
    s3_proxy.get_fault = lambda request: (503, "SlowDown") if "_delta_log" in request.path else None
    with pytest.raises(StoreError, match="server is failing"):
        get_source_names(f"{bucket}/user=*/*.parquet")


def test_ingest_of_an_unchanged_table_issues_a_single_request(
    project, bucket, create_table, s3_proxy
):
    create_table(bucket)
    ingest_items(project, bucket)
    s3_proxy.requests.clear()
    project.ingest()
    assert [method for method, _ in s3_proxy.requests] == ["GET"]


@requires_minio
def test_table_is_read_when_listing_is_limited_to_its_prefix(
    project, bucket, create_table, monkeypatch
):
    root = f"{bucket}/lake/events"
    create_table(root)
    restrict_credentials(monkeypatch, [root], [root])
    assert ingest_items(project, root) == CURRENT_ITEMS


@pytest.mark.parametrize("setting", ["profile", "AWS_ENDPOINT_URL_S3"])
def test_deltalake_endpoint_matches_the_boto3_endpoint(
    project, s3, bucket, create_table, monkeypatch, setting
):
    create_table(bucket)
    if setting == "profile":
        config_file = project.directory / "aws_config"
        config_file.write_text(f"[profile lake]\nendpoint_url = {s3['AWS_ENDPOINT_URL']}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config_file))
        monkeypatch.setenv("AWS_PROFILE", "lake")
        monkeypatch.delenv("AWS_ENDPOINT_URL")
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3["AWS_ENDPOINT_URL"])
        monkeypatch.setenv("AWS_ENDPOINT_URL", UNREACHABLE_ENDPOINT)
    # Checked first, so that a regression sends no request to the library's default endpoint.
    options = open_store(bucket).get_deltalake_options()
    assert options["AWS_ENDPOINT_URL"] == s3["AWS_ENDPOINT_URL"]
    assert ingest_items(project, bucket) == CURRENT_ITEMS


@pytest.fixture(scope="module")
def regional_endpoint(tmp_path_factory):
    """Yield the URL of an S3 server that accepts only requests signed for eu-west-1."""
    directory = tmp_path_factory.mktemp("regional")
    with services.run_s3_server(directory, MINIO_SITE_REGION="eu-west-1") as environment:
        yield environment["AWS_ENDPOINT_URL"]


@requires_minio
@pytest.mark.parametrize("configured_region", ["eu-west-1", "us-west-2"])
def test_table_is_read_in_the_region_of_its_bucket(
    project, regional_endpoint, create_table, monkeypatch, configured_region
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", regional_endpoint)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    create_table("s3://test/events")
    monkeypatch.setenv("AWS_REGION", configured_region)
    assert ingest_items(project, "s3://test/events") == CURRENT_ITEMS


@pytest.mark.parametrize("suffix", [".json", ".parquet"])
@pytest.mark.parametrize(
    ("fault", "expected_exit_code"),
    [
        ((503, "SlowDown"), 1),
        (services.FaultProxy.TRUNCATE, 1),
        ((403, "AccessDenied"), 2),
        ((404, "NoSuchKey"), 3),
    ],
    ids=["busy", "truncated", "denied", "missing"],
)
def test_exit_code_of_a_failed_download_matches_its_cause(
    project, bucket, create_table, s3_proxy, monkeypatch, suffix, fault, expected_exit_code
):
    create_table(bucket)
    monkeypatch.setattr("nightrec.tasks.store.s3._MAX_RETRIES", 0)
    s3_proxy.get_fault = lambda request: fault if request.path.endswith(suffix) else None
    with pytest.raises(NightrecError, match="Delta table") as raised:
        ingest_items(project, bucket)
    assert raised.value.exit_code == expected_exit_code


@pytest.mark.parametrize("directory", ["_delta_log/", "user=u0/"])
def test_corrupt_table_in_s3_raises_data_error(project, bucket, create_table, directory):
    table = create_table(bucket)
    table.write(table.list_keys(directory)[0], b"damaged")
    with pytest.raises(DataError, match="Delta table"):
        ingest_items(project, bucket)


@pytest.mark.parametrize(
    ("metadata_key", "format_name"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_root_of_an_unsupported_table_is_rejected(project, metadata_key, format_name):
    project.write("data/a.parquet", create_events(range(3)))
    project.write(metadata_key, "{}")
    with pytest.raises(ConfigError, match=format_name):
        project.ingest()
