"""Inputs and credentials shared by the tests of S3 and of table formats."""

import shutil
from datetime import datetime, timedelta

import polars as pl
import pytest

from harness.services import assume_s3_role

requires_minio = pytest.mark.skipif(not shutil.which("minio"), reason="put minio on PATH")


def create_events(indices):
    """Return one event for each of `indices`, an hour apart, each with a distinct item."""
    return pl.DataFrame(
        {
            "user": [f"u{index % 2}" for index in indices],
            "item": [f"i{index}" for index in indices],
            "time": [datetime(2026, 1, 1) + timedelta(hours=index) for index in indices],
        }
    )


def restrict_credentials(monkeypatch, list_urls, object_urls):
    """Use credentials that allow listing only `list_urls` and accessing only `object_urls`."""
    prefixes = [f"{url.removeprefix('s3://test/')}/*" for url in list_urls]
    list_statement = {
        "Effect": "Allow",
        "Action": ["s3:ListBucket"],
        "Resource": ["arn:aws:s3:::test"],
        "Condition": {"StringLike": {"s3:prefix": prefixes}},
    }
    object_statement = {
        "Effect": "Allow",
        "Action": ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"],
        "Resource": [f"arn:aws:s3:::{url.removeprefix('s3://')}/*" for url in object_urls],
    }
    for name, value in assume_s3_role([list_statement, object_statement]).items():
        monkeypatch.setenv(name, value)
