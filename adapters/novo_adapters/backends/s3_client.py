"""The S3 client: creation through s3fs, renewal after a credential error, and signing of upload bodies."""

import hashlib
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from aiobotocore.session import AioSession
from botocore.auth import AUTH_TYPE_MAPS, S3SigV4Auth
from botocore.exceptions import ClientError, NoCredentialsError
from botocore.loaders import create_loader
from botocore.utils import parse_timestamp
from s3fs import S3FileSystem

from novo_adapters._support.threads import run_in_thread
from novo_adapters.backends.buckets import compute_content_md5
from novo_adapters.backends.streaming import StreamingBody
from novo_adapters.backends.timeouts import ProgressBody
from novo_adapters.limits import AdapterLimits

# SDK retries are disabled: the receiver retries, because it knows the delivery's deadline.
CONFIG = {"max_pool_connections": 128, "retries": {"total_max_attempts": 1}, "connect_timeout": 4}
CHECKSUM_SETTINGS = ("request_checksum_calculation", "response_checksum_validation")
AWS_HOST = re.compile(r".*\.(?:amazonaws\.com(?:\.cn)?|api\.aws)")
DIRECTORY_BUCKET_SUFFIXES = ("--x-s3", "--xa-s3")  # An S3 Express bucket, and an access point for one.

EXPIRED_CREDENTIAL_CODES = ("ExpiredToken", "TokenRefreshRequired")
BAD_CREDENTIAL_CODES = (*EXPIRED_CREDENTIAL_CODES, "InvalidAccessKeyId", "InvalidToken", "SignatureDoesNotMatch")

_shared_loader = cache(create_loader)

SIGNER_NAME = "novo-receiver-s3v4"
CHECKSUM_HEADER_PREFIXES = ("content-md5", "x-amz-checksum-")


class ClientProvider:
    """Provides the client, and replaces it after a credential error, because botocore resolves them only once."""

    def __init__(self, bucket: str, options: dict[str, Any], limits: AdapterLimits) -> None:
        self._limits = limits
        self._bucket = bucket
        self._options = options
        self._current = Connection(options)

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[Any]:
        previous = self._current
        if (
            previous.has_bad_credentials
            and time.monotonic() - previous.created_at >= self._limits.client_renewal_interval
        ):
            self._current = Connection(self._options)
            await self._close_if_unused(previous)

        connection = self._current
        connection.reference_count += 1
        try:
            yield await connection.get_client(self._bucket)
        except Exception as error:
            if isinstance(error, NoCredentialsError) or get_error_code(error) in BAD_CREDENTIAL_CODES:
                connection.has_bad_credentials = True
            raise
        finally:
            connection.reference_count -= 1
            await self._close_if_unused(connection)

    async def aclose(self) -> None:
        await self._current.aclose()

    async def _close_if_unused(self, connection: "Connection") -> None:
        if connection is not self._current and connection.reference_count == 0:
            await connection.aclose()


class Connection:
    """One filesystem, and the clients that it has opened."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.created_at = time.monotonic()
        self.reference_count = 0
        self.has_bad_credentials = False
        self._user_config = options.get("config_kwargs") or {}
        config = CONFIG | self._user_config
        self._fs = S3FileSystem(**{**options, "asynchronous": True, "config_kwargs": config})
        if self._fs.session is None:
            self._fs.session = _create_session(self._fs.kwargs)
        self._open_clients: set[Any] = set()

    async def get_client(self, bucket: str) -> Any:
        self._configure_client(await self._fs.set_session(), bucket)
        client = await self._fs.get_s3(bucket)  # With `cache_regions`, this is a second client.
        self._configure_client(client, bucket)
        return client

    async def aclose(self) -> None:
        while self._open_clients:
            await self._open_clients.pop().close()

    def _configure_client(self, client: Any, bucket: str) -> None:
        if client in self._open_clients:
            return
        self._open_clients.add(client)
        client.meta.events.register_first("choose-signer.s3.GetObject", _keep_signature_version_4)
        client.meta.events.register("before-parameter-build.s3.GetObject", _disable_global_endpoint)
        client.meta.events.register_last("before-endpoint-resolution.s3", _presign_for_bucket_region)
        prepare_for_uploads(client)
        self._fs.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_parse_time)
        # Several S3-compatible stores reject the checksum headers that botocore sends to AWS. The endpoint may come
        # from an option, a variable or a file, so it is known only after the client is created.
        host = urlsplit(client.meta.endpoint_url).hostname or ""
        if not AWS_HOST.fullmatch(host):
            for setting in CHECKSUM_SETTINGS:
                setattr(client.meta.config, setting, self._user_config.get(setting, "when_required"))
        if is_directory_bucket(bucket):  # It does not support the `Content-MD5` that `_add_checksum` would send.
            client.meta.config.request_checksum_calculation = "when_supported"


def is_directory_bucket(bucket: str) -> bool:
    return bucket.endswith(DIRECTORY_BUCKET_SUFFIXES)


def _create_session(arguments: dict[str, Any]) -> AioSession:
    """Create a session with a shared loader. Reloading the S3 model for each bucket would block the event loop."""
    session = AioSession(**arguments)
    session.register_component("data_loader", _shared_loader(session.get_config_variable("data_path")))
    # Unlike the other AWS SDKs, botocore reads only AWS_DEFAULT_REGION.
    if not session.get_config_variable("region") and (region := os.environ.get("AWS_REGION")):
        session.set_config_variable("region", region)
    return session


def _disable_global_endpoint(context: dict[str, Any], **_: Any) -> None:
    """botocore would presign for s3.amazonaws.com, which does not route to regions launched after March 2019."""
    context["use_global_endpoint"] = False


def _presign_for_bucket_region(builtins: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """After a region redirect, botocore resolves the bucket's host, but would presign for the client's region."""
    region = builtins["AWS::Region"]
    if context.get("is_presign_request") and region not in (None, "aws-global"):
        context.setdefault("signing", {})["region"] = region


def _keep_signature_version_4(signature_version: object, **_: Any) -> str | None:
    """Force SigV4. In older regions botocore would presign with version 2, which newer buckets reject."""
    if signature_version in ("v4-query", "s3v4-query"):
        return "s3v4-query"
    return None


def _parse_time(value: Any) -> Any:
    """Parse the two common formats directly. botocore's generic parser dominates the cost of a listing or HEAD."""
    with suppress(AttributeError, ValueError):
        if value.endswith(" GMT"):
            return parsedate_to_datetime(value)
        if value.endswith("Z"):
            return datetime.fromisoformat(value)
    return parse_timestamp(value)


def get_error_code(error: Exception) -> str | None:
    """Return the S3 error code, such as `NoSuchKey`."""
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return None


class Body(ProgressBody):
    def __init__(self, data: bytes, sha256: str | None) -> None:
        super().__init__(data)
        self.size = len(data)
        self.sha256 = sha256
        self.expects_continue = False
        """Whether to send `Expect: 100-continue`."""


class Signer(S3SigV4Auth):  # type: ignore[misc]
    """Signs the precomputed `Body.sha256`, which botocore would compute on the event loop. S3 verifies it."""

    def payload(self, request: Any) -> Any:
        if isinstance(request.data, Body | StreamingBody):
            return request.data.sha256
        return super().payload(request)


AUTH_TYPE_MAPS[SIGNER_NAME] = Signer


def prepare_for_uploads(client: Any) -> None:
    events = client.meta.events
    events.register_last("before-call.s3", _remove_unneeded_expect_header)
    events.register_last("before-call.s3.PutObject", _reject_streaming_with_checksum_header)
    signs_payload = (client.meta.config.s3 or {}).get("payload_signing_enabled") is not False
    for operation in ("PutObject", "UploadPart"):
        if signs_payload:
            events.register_first(f"choose-signer.s3.{operation}", _choose_signer)
        events.register(f"before-sign.s3.{operation}", _add_checksum)


def _remove_unneeded_expect_header(params: dict[str, Any], **_: Any) -> None:
    body = params["body"]
    if isinstance(body, Body | StreamingBody) and not body.expects_continue:
        params["headers"].pop("Expect", None)


def _reject_streaming_with_checksum_header(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    body = params["body"]
    algorithm = context.get("checksum", {}).get("request_algorithm")
    is_trailer = isinstance(algorithm, dict) and algorithm["in"] == "trailer"
    if isinstance(body, StreamingBody) and algorithm and not is_trailer:
        body.abandon("a checksum header needs the whole content")


def _choose_signer(signature_version: object, **_: Any) -> str | None:
    return SIGNER_NAME if signature_version in ("v4", "s3v4") else None


async def _add_checksum(request: Any, signature_version: object, **_: Any) -> None:
    """Give the body a signed SHA-256 or, if the payload is unsigned and has no other checksum, a `Content-MD5`."""
    body = request.data
    if isinstance(body, StreamingBody) and signature_version != SIGNER_NAME:
        body.abandon("an unsigned payload needs the Content-MD5 of the whole content")
    if not isinstance(body, Body):
        return  # botocore has wrapped the body to send a trailing checksum, as it does to AWS.
    if signature_version == SIGNER_NAME:
        if body.sha256 is None:
            digest = await run_in_thread(hashlib.sha256, body.getvalue())
            body.sha256 = digest.hexdigest()
    elif not any(name.lower().startswith(CHECKSUM_HEADER_PREFIXES) for name in request.headers):
        request.headers["Content-MD5"] = await run_in_thread(compute_content_md5, body.getvalue())
