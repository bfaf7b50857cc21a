"""Tests of the S3 store's error handling and server compatibility."""

import itertools
import math
import socket

import pytest
from botocore.client import BaseClient
from botocore.exceptions import ClientError, ConnectionClosedError
from botocore.httpsession import URLLib3Session

from nightrec.schemas.errors import ConfigError, NightrecError, StoreError
from nightrec.tasks.store.base import open_store
from tests.tasks.s3_helpers import requires_minio, restrict_credentials

MULTIPART_SIZE = 9 << 20  # Bytes. boto3 downloads an object of this size in several parts.


def inject_error(monkeypatch, operation, code, max_failures=math.inf):
    """Make the first `max_failures` calls of an S3 `operation` fail with the error `code`."""
    make_api_call = BaseClient._make_api_call
    call_counter = itertools.count()

    def call_api_with_fault_injection(client, name, arguments):
        if name == operation and next(call_counter) < max_failures:
            raise ClientError({"Error": {"Code": code}}, name)
        return make_api_call(client, name, arguments)

    monkeypatch.setattr(BaseClient, "_make_api_call", call_api_with_fault_injection)


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_server_ignoring_conditional_writes_raises_config_error(bucket, header):
    def remove_header(request, **_):
        del request.headers[header]

    store = open_store(bucket)
    store.client.meta.events.register("before-sign.s3.PutObject", remove_header)
    with pytest.raises(ConfigError, match="ignores conditional writes"):
        store.compare_and_swap("current.json", b"{}", None)
    assert store.list_keys("") == []


def test_missing_bucket_raises_config_error(s3):
    with pytest.raises(ConfigError, match="NoSuchBucket"):
        open_store("s3://absent-bucket/x").read("a")


def test_connection_error_omits_the_endpoint_password(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    with socket.socket() as closed_socket:  # It is bound but not listening, so it refuses clients.
        closed_socket.bind(("127.0.0.1", 0))
        port = closed_socket.getsockname()[1]
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:hunter2@127.0.0.1:{port}")
        with pytest.raises(StoreError, match="AWS_ENDPOINT_URL") as raised:
            open_store("s3://test/x").read("a")
    assert "hunter2" not in str(raised.value)


def test_conditional_write_succeeds_if_its_first_response_is_lost(bucket, monkeypatch):
    store = open_store(bucket)
    store.compare_and_swap("probe-trigger", b"", None)
    send = URLLib3Session.send

    def send_request_with_lost_response(session, request):
        monkeypatch.setattr(URLLib3Session, "send", send)
        send(session, request)
        raise ConnectionClosedError(endpoint_url="")

    monkeypatch.setattr(URLLib3Session, "send", send_request_with_lost_response)
    assert store.compare_and_swap("a", b"1", None)
    assert not store.compare_and_swap("a", b"1", None)


@pytest.mark.parametrize(
    ("code", "expected_message"),
    [
        ("InvalidObjectState", "InvalidObjectState. It is archived"),
        ("PreconditionFailed", "keeps being replaced"),
    ],
)
def test_failed_download_raises_store_error_with_the_object_key(
    bucket, tmp_path, monkeypatch, code, expected_message
):
    store = open_store(bucket)
    store.write("logs/a.csv", b"x" * MULTIPART_SIZE)
    inject_error(monkeypatch, "GetObject", code)
    with pytest.raises(StoreError, match=rf"logs/a\.csv: .*{expected_message}"):
        store.download("logs/a.csv", tmp_path / "a")


def test_failed_upload_raises_store_error_with_the_object_key(bucket, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(b"x")
    inject_error(monkeypatch, "PutObject", "SlowDown")
    with pytest.raises(StoreError, match=r"logs/a\.csv: SlowDown\. The server is failing"):
        open_store(bucket).upload("logs/a.csv", tmp_path / "a")


def test_download_is_retried_if_the_object_is_replaced(bucket, tmp_path, monkeypatch):
    store = open_store(bucket)
    store.write("a", b"x" * MULTIPART_SIZE)
    inject_error(monkeypatch, "GetObject", "PreconditionFailed", max_failures=1)
    assert store.download("a", tmp_path / "a")
    assert (tmp_path / "a").stat().st_size == MULTIPART_SIZE


def test_server_that_rejects_a_quoted_etag_supports_compare_and_swap(bucket, s3_proxy):
    def reject_quoted_etag(request):
        if request.command == "PUT" and '"' in request.headers.get("If-Match", ""):
            return 412, "PreconditionFailed"
        return None

    s3_proxy.get_fault = reject_quoted_etag
    store = open_store(bucket)
    store.write("a", b"1")
    version = store.fetch("a").version
    assert store.compare_and_swap("a", b"2", version)
    assert not store.compare_and_swap("a", b"3", version)


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
@pytest.mark.parametrize("fault", [(412, "PreconditionFailed"), (501, "NotImplemented")])
def test_server_rejecting_valid_conditional_writes_raises_config_error(
    bucket, s3_proxy, header, fault
):
    s3_proxy.get_fault = lambda request: fault if header in request.headers else None
    store = open_store(bucket)
    with pytest.raises(ConfigError, match="conditional writes"):
        store.compare_and_swap("a", b"1", None)
    assert store.list_keys("") == []


def test_denied_read_returns_none_only_if_the_key_is_not_listed(bucket, monkeypatch):
    store = open_store(bucket)
    store.write("ab", b"1")
    inject_error(monkeypatch, "GetObject", "AccessDenied")
    assert store.read("a") is None
    with pytest.raises(StoreError, match="AccessDenied"):
        store.read("ab")


@requires_minio
def test_cleanup_succeeds_without_permission_to_list_uploads(bucket, monkeypatch, caplog):
    restrict_credentials(monkeypatch, [bucket], [bucket])
    open_store(bucket).delete_incomplete_writes(before=0)
    assert "s3:ListBucketMultipartUploads" in caplog.text


@requires_minio
@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE"])
def test_invalid_credentials_produce_exit_code_2(bucket, monkeypatch, variable):
    monkeypatch.setenv(variable, "incorrect")
    with pytest.raises(NightrecError) as raised:
        open_store(bucket).read("a")
    assert raised.value.exit_code == 2


def test_aws_region_takes_precedence_over_aws_default_region(bucket, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert open_store(bucket).client.meta.region_name == "eu-west-1"
