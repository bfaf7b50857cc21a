"""A store under an S3 prefix. The credentials and endpoint come from boto3's configuration."""

import contextlib
import logging
import os
import threading
import uuid
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, override

import boto3
from boto3.exceptions import Boto3Error, S3UploadFailedError
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from s3transfer.exceptions import S3DownloadFailedError

from nightrec.schemas import ConfigError, NightrecError, StoreError, layout
from nightrec.schemas.checksums import compute_sha256
from nightrec.schemas.sources import S3_SCHEME
from nightrec.tasks.store.base import AccessDeniedError, Store, StoreEntry, VersionedData

_MAX_RETRIES = 4
_MAX_DOWNLOAD_ATTEMPTS = 3  # A download fails if its object is replaced during the transfer.
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_POOL_CONNECTIONS = 32
_CHECKSUM_BLOCK_BYTES = 1 << 20

_MISSING_KEY_CODES = {"NoSuchKey", "404"}
_CONFLICT_CODES = {"PreconditionFailed", "ConditionalRequestConflict", *_MISSING_KEY_CODES}
# NoCredentialsError and ExpiredToken are in neither set: a credential service can fail temporarily.
_ACCESS_DENIED_CODES = {"AccessDenied", "403", "InvalidAccessKeyId", "SignatureDoesNotMatch"}
_CONFIG_ERROR_CODES = {
    "NoSuchBucket",
    "InvalidBucketName",
    "InvalidRegionError",
    "ParamValidationError",
    "PartialCredentialsError",
    "ProfileNotFound",
}
_SERVER_ERROR_CODES = {
    *("SlowDown", "InternalError", "ServiceUnavailable", "RequestTimeout"),
    *("500", "502", "503", "504"),
}
_HINTS_BY_CODE = {
    "InvalidObjectState": "It is archived: restore it, or move it out of the path.",
    "S3DownloadFailedError": "It keeps being replaced while it is read. Run again later.",
    "RetriesExceededError": "The connection failed repeatedly during a transfer. Run again later.",
    **dict.fromkeys(_SERVER_ERROR_CODES, "The server is failing or busy. Run again later."),
}
_DEFAULT_HINT = (
    "Check the bucket's name, the AWS credentials and their permissions, and AWS_ENDPOINT_URL."
)


class S3Store(Store):
    """A store under `url`, which has the form `s3://bucket/prefix`.

    A file's version is its ETag. The server must support `If-Match` and `If-None-Match` on writes,
    which is probed before the first conditional write.

    Attributes:
        bucket: The bucket's name.
        prefix: The prefix of every object's key. It is empty or ends with a slash.
        client: The boto3 client.
    """

    def __init__(self, url: str) -> None:
        self.bucket, _, path = url.removeprefix(S3_SCHEME).partition("/")
        path = path.strip("/")
        self.prefix = f"{path}/" if path else ""
        client_config = Config(
            retries={"mode": "standard", "max_attempts": _MAX_RETRIES},
            connect_timeout=_CONNECT_TIMEOUT_SECONDS,
            max_pool_connections=_MAX_POOL_CONNECTIONS,
        )
        with self._translate_errors():
            # botocore reads only AWS_DEFAULT_REGION. The other AWS SDKs prefer AWS_REGION.
            self._session = boto3.session.Session(region_name=os.environ.get("AWS_REGION") or None)
            self.client = self._session.client("s3", config=client_config)
        self._probe_lock = threading.Lock()
        self._has_passed_probe = False
        self._strips_etag_quotes = False

    @override
    def get_location(self, key: str = "") -> str:
        return f"{S3_SCHEME}{self.bucket}/{self.prefix}{key}".rstrip("/")

    @override
    def fetch(self, key: str) -> VersionedData | None:
        with self._suppress_missing_key(key):
            response = self.client.get_object(**self._get_object_arguments(key))
            return VersionedData(response["Body"].read(), response["ETag"])
        return None

    @override
    def write(self, key: str, data: bytes) -> None:
        with self._translate_errors(key):
            self.client.put_object(**self._get_object_arguments(key), Body=data)

    @override
    def compare_and_swap(self, key: str, data: bytes, version: str | None) -> bool:
        self._require_conditional_writes()
        return self._put_object_conditionally(key, data, version)

    @override
    def upload(self, key: str, path: Path) -> None:
        with self._translate_errors(key):
            self.client.upload_file(str(path), self.bucket, self.prefix + key)

    @override
    def download(self, key: str, path: Path) -> bool:
        with self._suppress_missing_key(key):
            for _ in range(_MAX_DOWNLOAD_ATTEMPTS - 1):
                with contextlib.suppress(S3DownloadFailedError):
                    self.client.download_file(self.bucket, self.prefix + key, str(path))
                    return True
            self.client.download_file(self.bucket, self.prefix + key, str(path))
            return True
        return False

    @override
    def compute_checksum(self, key: str) -> str | None:
        with self._suppress_missing_key(key):
            response = self.client.get_object(**self._get_object_arguments(key))
            return compute_sha256(response["Body"].iter_chunks(_CHECKSUM_BLOCK_BYTES))
        return None

    @override
    def list_entries(self, prefix: str) -> list[StoreEntry]:
        entries = []
        with self._translate_errors(prefix):
            for metadata in self._paginate_listing("list_objects_v2", prefix, "Contents"):
                entry = StoreEntry(
                    key=metadata["Key"].removeprefix(self.prefix),
                    size=metadata["Size"],
                    modified=metadata["LastModified"].timestamp(),
                    etag=metadata["ETag"],
                )
                entries.append(entry)
        return sorted(entries)

    @override
    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            with self._translate_errors(key):
                self.client.delete_object(**self._get_object_arguments(key))

    @override
    def delete_incomplete_writes(self, before: float) -> None:
        probes = self.list_entries(layout.PROBES)
        self.delete(entry.key for entry in probes if entry.modified < before)
        try:
            self._abort_multipart_uploads(before)
        except AccessDeniedError:  # A policy cannot limit this listing to a prefix.
            logging.getLogger("nightrec.store").warning(
                "Cannot abort incomplete uploads in %s. Allow s3:ListBucketMultipartUploads and "
                "s3:AbortMultipartUpload, or give the bucket a lifecycle rule that aborts them.",
                self.get_location(),
            )

    def is_readable(self, key: str) -> bool:
        """Return whether `key` exists and the credentials may read it."""
        with (
            contextlib.suppress(AccessDeniedError),
            self._translate_errors(key, _MISSING_KEY_CODES),
        ):
            self.client.head_object(**self._get_object_arguments(key))
            return True
        return False

    def get_deltalake_options(self) -> dict[str, str]:
        """Return deltalake `storage_options` with boto3's region, endpoint and credentials."""
        with self._translate_errors():
            # botocore follows a redirect to the bucket's region, and deltalake does not.
            region = self._get_bucket_region() or self.client.meta.region_name
            endpoint_url = self._session.client("s3", region_name=region).meta.endpoint_url
            credentials = self._session.get_credentials().get_frozen_credentials()
        options = {
            "AWS_REGION": region,
            "AWS_ENDPOINT_URL": endpoint_url,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": credentials.access_key,
            "AWS_SECRET_ACCESS_KEY": credentials.secret_key,
            "max_retries": str(_MAX_RETRIES),
        }
        if credentials.token:
            options["AWS_SESSION_TOKEN"] = credentials.token
        return options

    def _get_bucket_region(self) -> str | None:
        try:
            response = self.client.head_bucket(Bucket=self.bucket)
        except ClientError as error:
            if _get_error_code(error) not in _ACCESS_DENIED_CODES:
                raise
            response = error.response  # An access-denied response also contains the region.
        return response["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")

    def _abort_multipart_uploads(self, before: float) -> None:
        with self._translate_errors():
            for upload in self._paginate_listing(
                "list_multipart_uploads", layout.RELEASES, "Uploads"
            ):
                if upload["Initiated"].timestamp() < before:
                    self.client.abort_multipart_upload(
                        Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def _get_object_arguments(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def _paginate_listing(
        self, operation: str, prefix: str, field: str
    ) -> Iterator[dict[str, Any]]:
        """Yield the elements of `field` from every page of the listing `operation`."""
        paginator = self.client.get_paginator(operation)
        for page in paginator.paginate(Bucket=self.bucket, Prefix=self.prefix + prefix):
            yield from page.get(field, [])

    def _put_object_conditionally(self, key: str, data: bytes, version: str | None) -> bool:
        if version and self._strips_etag_quotes:
            version = version.strip('"')
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._translate_errors(key):
            try:
                self.client.put_object(**self._get_object_arguments(key), Body=data, **condition)
            except ClientError as error:
                if _get_error_code(error) == "NotImplemented":
                    raise self._create_unsupported_server_error("does not implement") from None
                if _get_error_code(error) not in _CONFLICT_CODES:
                    raise
                # A retry fails its condition if an earlier attempt succeeded without a response.
                was_retried = error.response["ResponseMetadata"].get("RetryAttempts")
                return bool(was_retried) and self.read(key) == data
        return True

    def _require_conditional_writes(self) -> None:
        """Verify once per instance that the server supports conditional writes.

        Raises:
            ConfigError: If the server ignores a false condition or rejects a true one.
        """
        with self._probe_lock:
            if self._has_passed_probe:
                return
            probe_key = layout.PROBES + uuid.uuid4().hex
            try:
                self._probe_conditional_writes(probe_key)
            except ConfigError:
                self.delete([probe_key])
                raise
            self.delete([probe_key])
            self._has_passed_probe = True

    def _probe_conditional_writes(self, key: str) -> None:
        first = self.fetch(key) if self._put_object_conditionally(key, b"first", None) else None
        if first is None:
            raise self._create_unsupported_server_error("rejects valid")
        self._strips_etag_quotes = False
        if not self._put_object_conditionally(key, b"second", first.version):
            self._strips_etag_quotes = True  # Ceph compares If-Match with the unquoted ETag.
            if not self._put_object_conditionally(key, b"second", first.version):
                raise self._create_unsupported_server_error("rejects valid")
        if self._put_object_conditionally(key, b"third", None) or self._put_object_conditionally(
            key, b"third", first.version
        ):
            raise self._create_unsupported_server_error("ignores")

    def _create_unsupported_server_error(self, behavior: str) -> ConfigError:
        return ConfigError(
            f"The server behind {self.get_location()} {behavior} conditional writes, without which "
            "two runs could overwrite each other.",
            hint="Use a server that supports If-Match and If-None-Match, such as Amazon S3 or "
            "MinIO, or a local directory.",
        )

    @contextlib.contextmanager
    def _suppress_missing_key(self, key: str) -> Iterator[None]:
        """Suppress the error for a missing `key`, and translate other boto3 errors."""
        try:
            with self._translate_errors(key, _MISSING_KEY_CODES):
                yield
        except AccessDeniedError:
            # Without ListBucket on the whole bucket, S3 can answer 403 for a missing key.
            if key in self.list_keys(key):
                raise

    @contextlib.contextmanager
    def _translate_errors(
        self, key: str = "", ignored_codes: Container[str] = ()
    ) -> Iterator[None]:
        """Translate boto3 errors for `key` to `NightrecError`, and suppress `ignored_codes`."""
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError, S3DownloadFailedError) as error:
            code = _get_error_code(error)
            if code in ignored_codes:
                return
            # The error's own message is omitted: it can contain an endpoint URL with a password.
            raise _get_error_class(code)(
                f"Cannot use {self.get_location(key)}: {code}.",
                hint=_HINTS_BY_CODE.get(code, _DEFAULT_HINT),
            ) from None


def _get_error_class(code: str) -> type[NightrecError]:
    if code in _ACCESS_DENIED_CODES:
        return AccessDeniedError
    if code in _CONFIG_ERROR_CODES:
        return ConfigError
    return StoreError


def _get_error_code(error: BaseException) -> str:
    """Return the S3 error code of `error`, or its class name if it has no code."""
    # A failed upload has the server's response only in its context.
    cause = error.__context__ if isinstance(error, S3UploadFailedError) else error
    code = cause.response["Error"].get("Code") if isinstance(cause, ClientError) else None
    return code or type(error).__name__
