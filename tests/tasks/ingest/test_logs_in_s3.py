"""Tests of ingests from S3: request counts, restricted access policies and outages."""

import io
from collections import Counter
from functools import partialmethod

import boto3
import pytest
from botocore.paginate import Paginator

from harness.projects import Project
from harness.services import FaultProxy
from nightrec.schemas.errors import NightrecError, StoreError
from nightrec.schemas.sources import SourceConfig
from nightrec.tasks.readers.source_discovery import list_sources
from nightrec.tasks.store import open_store
from tests.tasks.logs import HEADER
from tests.tasks.s3_helpers import create_events, requires_minio, restrict_credentials


def write_hourly_files(url, hours):
    store = open_store(url)
    for hour in hours:
        events = create_events([hour])
        buffer = io.BytesIO()
        events.write_parquet(buffer)
        store.write(f"{events['time'][0]:%Y/%m/%d/%H}/events.parquet", buffer.getvalue())


def count_ingest_requests(project, proxy):
    """Ingest `project`, and count the requests to `proxy` by HTTP method, with listings as LIST."""
    proxy.requests.clear()
    project.ingest()
    return Counter("LIST" if "list-type" in path else method for method, path in proxy.requests)


@pytest.mark.parametrize("glob", ["", "/**/*.parquet"])
def test_ingest_issues_the_minimum_number_of_s3_requests(project, bucket, s3_proxy, glob):
    write_hourly_files(f"{bucket}/logs", range(6))
    project.configure(logs={"path": f"{bucket}/logs{glob}"})
    counts = count_ingest_requests(project, s3_proxy)
    assert counts["LIST"] == 1
    assert counts["GET"] == 6


def test_ingest_creates_one_client_for_the_logs(project, bucket, monkeypatch):
    write_hourly_files(bucket, range(3))
    create_client = boto3.session.Session.client
    clients = []

    def record_client(*args, **kwargs):
        clients.append(create_client(*args, **kwargs))
        return clients[-1]

    monkeypatch.setattr(boto3.session.Session, "client", record_client)
    project.configure(logs={"path": bucket}).ingest()
    assert len(clients) == 1


def test_request_count_is_independent_of_the_files_already_ingested(tmp_path, bucket, s3_proxy):
    counts = []
    for old_file_count in (7, 15):  # Both yield the same sample size for the id format check.
        url = f"{bucket}/{old_file_count}"
        project = Project(tmp_path / str(old_file_count), store=f"{url}/store")
        project.configure(logs={"path": f"{url}/logs"})
        write_hourly_files(f"{url}/logs", range(0, 24 * old_file_count, 24))
        project.ingest()
        counts_without_new_files = count_ingest_requests(project, s3_proxy)
        write_hourly_files(f"{url}/logs", [1000, 1001])
        counts.append((counts_without_new_files, count_ingest_requests(project, s3_proxy)))
    assert counts[0] == counts[1]


@requires_minio
@pytest.mark.parametrize("glob", ["", "/", "/2026/*", "/2026/01/01/00/events.parquet"])
def test_ingest_succeeds_when_listing_is_limited_to_log_and_store_prefixes(
    project, bucket, monkeypatch, glob
):
    urls = [f"{bucket}/data/logs", f"{bucket}/data/store"]
    write_hourly_files(urls[0], [0])
    restrict_credentials(monkeypatch, urls, urls)
    project.configure(store=urls[1], logs={"path": urls[0] + glob}).ingest()
    assert project.read_events()["item_id"].to_list() == ["i0"]


@requires_minio
def test_denied_listing_raises_an_error_instead_of_returning_no_files(project, bucket, monkeypatch):
    write_hourly_files(f"{bucket}/logs", [0])
    project.configure(logs={"path": f"{bucket}/logs"}).ingest()
    restrict_credentials(monkeypatch, [f"{bucket}/other"], [bucket])
    with pytest.raises(NightrecError, match="logs: AccessDenied") as raised:
        project.ingest()
    assert raised.value.exit_code == 2


@pytest.mark.parametrize(
    ("path_fragment", "fault"),
    [
        ("list-type", (503, "SlowDown")),
        ("list-type", FaultProxy.TRUNCATE),
        (".parquet", (502, "")),
        (".parquet", FaultProxy.TRUNCATE),
        (".parquet", (404, "NoSuchKey")),
    ],
    ids=["busy", "truncated listing", "bad gateway", "truncated file", "deleted file"],
)
def test_transient_s3_failure_is_retryable(project, bucket, s3_proxy, path_fragment, fault):
    write_hourly_files(bucket, range(2))
    project.configure(logs={"path": bucket})
    s3_proxy.get_fault = lambda request: fault if path_fragment in request.path else None
    with pytest.raises(StoreError) as raised:
        project.ingest()
    assert raised.value.exit_code == 1
    s3_proxy.get_fault = lambda request: None
    assert project.ingest().kept == 2


def test_listing_continues_past_the_first_page(project, bucket, monkeypatch):
    paginate = partialmethod(Paginator.paginate, PaginationConfig={"PageSize": 4})
    monkeypatch.setattr(Paginator, "paginate", paginate)
    store = open_store(bucket)
    for index in range(15):
        store.write(f"logs/{index:02}.csv", f"{HEADER}u,{index},2026-01-01\n".encode())
    store.write("logs-old/x.csv", f"{HEADER}u,a,2026-01-09\n".encode())

    assert len(list_sources(SourceConfig(path=f"{bucket}/logs"))) == 15
    assert project.configure(logs={"path": f"{bucket}/logs/1*.csv"}).ingest().kept == 5
