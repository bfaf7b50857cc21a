import pytest

from harness.projects import Project
from harness.services import FaultProxy


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def s3_proxy(s3, monkeypatch):
    """Route new S3 clients through a `FaultProxy`, and skip boto3's backoff."""
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with FaultProxy(s3["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy
