"""The backend for Amazon S3 and S3-compatible stores, through s3fs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, urlsplit

from botocore import exceptions as boto

from novo_adapters._support import KIB, MIB
from novo_adapters._support.redact import describe_error
from novo_adapters._support.threads import run_in_thread
from novo_adapters.backends.base import Upload
from novo_adapters.backends.buckets import (
    BucketBackend,
    MultipartUpload,
    NoSuchObject,
    Page,
    RangeResponse,
    compute_content_md5,
    extract_description,
    require_new_page_token,
    with_description,
)
from novo_adapters.backends.s3_client import (
    EXPIRED_CREDENTIAL_CODES,
    Body,
    ClientProvider,
    get_error_code,
    is_directory_bucket,
)
from novo_adapters.backends.streaming import STREAMING_CHUNK_BYTES, StreamingBody
from novo_adapters.backends.timeouts import record_progress
from novo_adapters.base import StoredFile
from novo_adapters.errors import AdapterError, StorageRejected, StorageUnavailable
from novo_adapters.limits import AdapterLimits

SMALL_BODY_BYTES = MIB
METADATA_BYTES = 2 * KIB
# With SSE-C, every read must send the key that the upload sent.
CUSTOMER_KEY_OPTIONS = ("SSECustomerAlgorithm", "SSECustomerKey")
# These require request headers from the reader, which a redirect cannot supply.
READER_HEADER_OPTIONS = (*CUSTOMER_KEY_OPTIONS, "RequestPayer")
# A URL expires with its signing credentials. botocore refreshes a role's credentials with at least this much left.
TEMPORARY_CREDENTIAL_SECONDS = 10 * 60
SUPABASE_ENDPOINT_PATH = "/storage/v1/s3"
# Supabase returns `InvalidKey` for a key that it cannot store, so no such object exists.
MISSING_KEY_CODES = ("NoSuchKey", "InvalidKey")
ARCHIVE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
# These describe the whole file, so they are invalid for a part.
WHOLE_FILE_OPTIONS = (
    "ContentLength",
    "ContentMD5",
    "ChecksumCRC32",
    "ChecksumCRC32C",
    "ChecksumCRC64NVME",
    "ChecksumSHA1",
    "ChecksumSHA256",
)

# These have a 4xx status, but a retry may succeed.
TRANSIENT_CODES = (
    *EXPIRED_CREDENTIAL_CODES,
    "BadDigest",
    "IncompleteBody",
    "InvalidPart",
    "KMS.ThrottlingException",
    "NoSuchUpload",
    "QuotaExceeded",
    "RequestTimeout",
    "RequestTimeTooSkewed",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentSHA256Mismatch",
    "XMinioAdminBucketQuotaExceeded",
)
CONFIGURATION_ERRORS = (
    boto.ConfigParseError,
    boto.FlexibleChecksumError,
    boto.MissingDependencyException,
    boto.ParamValidationError,
    boto.PartialCredentialsError,
    boto.ProfileNotFound,
    ValueError,  # A malformed endpoint or region.
)


class S3Backend(BucketBackend):
    retention_options = ("ObjectLockMode", "ObjectLockRetainUntilDate", "ObjectLockLegalHoldStatus")
    version_permissions = "s3:ListBucketVersions and s3:DeleteObjectVersion"

    def __init__(self, location: str, options: dict[str, Any], limits: AdapterLimits) -> None:
        super().__init__(location, options, limits)
        self._clients = ClientProvider(self.bucket, self.options, limits)
        self._needs_md5 = False
        self._accepted_last_upload = False
        self._common_options = dict(options.get("s3_additional_kwargs") or {})
        if options.get("requester_pays"):
            self._common_options["RequestPayer"] = "requester"

    @classmethod
    def requires_ascii_keys(cls, options: Mapping[str, Any]) -> bool:
        client_options = options.get("client_kwargs") or {}
        endpoint_url = (
            options.get("endpoint_url")
            or client_options.get("endpoint_url")
            or os.environ.get("AWS_ENDPOINT_URL_S3")
            or os.environ.get("AWS_ENDPOINT_URL", "")
        )
        return str(endpoint_url).rstrip("/").endswith(SUPABASE_ENDPOINT_PATH)

    @staticmethod
    def get_status(error: Exception) -> int | None:
        if isinstance(error, boto.ClientError):
            return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500))
        return None

    @classmethod
    def is_permanent(cls, error: Exception) -> bool:
        if get_error_code(error) in TRANSIENT_CODES:
            return False
        return isinstance(error, CONFIGURATION_ERRORS) or super().is_permanent(error)

    async def request(self, method: str, key: str, options: Mapping[str, Any] | None = None, **arguments: Any) -> Any:
        return await self._bucket_request(method, options, Key=self.get_object_name(key), **arguments)

    async def _bucket_request(self, method: str, options: Mapping[str, Any] | None = None, **arguments: Any) -> Any:
        """Call the client's `method` with the `options` that it accepts. Read any response body completely."""
        async with self._clients.acquire() as client:
            parameters = _get_parameters(client, method)
            all_options = {**self._common_options, **(options or {})}
            accepted_options = {name: value for name, value in all_options.items() if name in parameters}
            accepted_options.update(arguments, Bucket=self.bucket)
            response = await getattr(client, method)(**accepted_options)
            if body := response.get("Body"):
                async with body:
                    response["Body"] = await body.read()
            return response

    async def send_body(
        self,
        method: str,
        key: str,
        options: Mapping[str, Any],
        data: bytes,
        sha256: str | None = None,
        **arguments: Any,
    ) -> Any:
        """Send `data`. Object Lock requires a checksum; MD5 is portable but slow, so it is sent only on demand."""
        if not self._needs_md5:
            try:
                return await self._send(method, key, options, Body(data, sha256), **arguments)
            except boto.ClientError as error:
                if not _demands_md5(error, options):
                    raise
                self._needs_md5 = True
        md5 = await run_in_thread(compute_content_md5, data)
        return await self._send(method, key, options, Body(data, sha256), ContentMD5=md5, **arguments)

    async def _send(
        self, method: str, key: str, options: Mapping[str, Any], body: Body | StreamingBody, **arguments: Any
    ) -> Any:
        # A bucket that rejects a large body may close the connection, which loses the error response. `Expect:
        # 100-continue` prevents that, but costs a round trip.
        body.expects_continue = body.size >= SMALL_BODY_BYTES and not self._accepted_last_upload
        try:
            response = await self.request(method, key, options, Body=body, **arguments)
        except Exception:
            self._accepted_last_upload = False
            raise
        self._accepted_last_upload = True
        return response

    def check_readable(self, options: Mapping[str, Any]) -> None:
        for name in CUSTOMER_KEY_OPTIONS:
            if name in options and options[name] != self._common_options.get(name):
                raise AdapterError(
                    f"{name} in options() would make a file that cannot be read back. "
                    "Put it in the storage option s3_additional_kwargs, which reads use too"
                )
        storage_class = options.get("StorageClass", self._common_options.get("StorageClass"))
        if storage_class in ARCHIVE_CLASSES:
            raise AdapterError(
                f"a file in the storage class {storage_class} cannot be read back. "
                "Use GLACIER_IR, or archive files later with a lifecycle rule"
            )

    async def write(self, upload: Upload) -> None:
        try:
            await super().write(upload)
        except boto.ClientError as error:
            if get_error_code(error) != "InvalidKey":
                raise
            raise StorageRejected(
                f"the bucket {self.bucket} does not allow a character in {self.get_object_name(upload.key)!r} "
                "(InvalidKey). Use only ASCII letters, digits, '_', '.' and '-' in the prefix and in the adapter's "
                f"`key`. For Supabase, set the storage option endpoint_url to a URL that ends in "
                f"{SUPABASE_ENDPOINT_PATH}, so that file names are escaped"
            ) from None

    async def put(self, upload: Upload, data: bytes) -> None:
        options = await self._build_object_options(upload)
        await self.send_body("put_object", upload.key, options, data, upload.sha256)

    def select_streaming_chunk_bytes(self, size: int) -> int | None:
        if self._needs_md5 or not 0 < size <= self.limits.max_single_request_bytes:
            return None
        return STREAMING_CHUNK_BYTES

    async def put_streaming(self, upload: Upload, body: StreamingBody) -> None:
        options = await self._build_object_options(upload)
        try:
            await self._send("put_object", upload.key, options, body)
        except (boto.ConnectionClosedError, boto.EndpointConnectionError):
            # The bucket may have closed a pooled connection. aiohttp repeats the request only for a buffered body.
            body.abandon("the connection was closed")
        except boto.ClientError as error:
            if not _demands_md5(error, options):
                raise
            self._needs_md5 = True
            body.abandon("the bucket requires Content-MD5")

    async def begin(self, upload: Upload) -> MultipartUpload:
        all_options = {**self._common_options, **await self._build_object_options(upload)}
        options = {name: value for name, value in all_options.items() if name not in WHOLE_FILE_OPTIONS}
        response = await self.request("create_multipart_upload", upload.key, options)
        return S3MultipartUpload(self, upload._replace(options=options), response["UploadId"])

    async def get_object_size(self, key: str) -> int:
        response = await self._head(key)
        return int(response["ContentLength"])

    async def fetch_description(self, key: str) -> str | None:
        async with self.guard_request():
            response = await self._head(key)
        return extract_description(response.get("Metadata"))

    async def _head(self, key: str) -> Any:
        try:
            return await self.request("head_object", key)
        except boto.ClientError as error:
            if not self.is_permanent(error):
                raise
            # A HEAD response has no body with an error code, so repeat the request as a GET.
            await self.read_object(key, 0, 1)
            return await self.request("head_object", key)  # The file was created concurrently.

    async def read_object(self, key: str, start: int, end: int) -> RangeResponse:
        try:
            response = await self.request("get_object", key, Range=f"bytes={start}-{end - 1}")
        except boto.ClientError as error:
            if get_error_code(error) in MISSING_KEY_CODES:
                raise NoSuchObject(key) from None
            raise
        return RangeResponse(response["Body"], response.get("ContentRange"))

    async def signed_url(self, key: str, seconds: int, media_type: str, disposition: str) -> str | None:
        if any(name in self._common_options for name in READER_HEADER_OPTIONS):
            return None
        parameters = {
            "Bucket": self.bucket,
            "Key": self.get_object_name(key),
            "ResponseContentType": media_type,
            "ResponseContentDisposition": disposition,
        }
        async with self._clients.acquire() as client:
            url: str = await client.generate_presigned_url("get_object", parameters, seconds)
        query = parse_qs(urlsplit(url).query)
        if "X-Amz-Signature" not in query:  # The client is anonymous, or uses an older signature version.
            return None
        if "X-Amz-S3session-Token" in query:  # An S3 Express session lasts 5 minutes, and may have only seconds left.
            return None
        if "X-Amz-Security-Token" in query and seconds > TEMPORARY_CREDENTIAL_SECONDS:
            return None
        return url

    async def delete_object(self, key: str) -> bool:
        response = await self._delete(key)
        return bool(response.get("DeleteMarker") or response.get("VersionId"))

    async def list_old_versions(self, key: str) -> list[str]:
        name = self.get_object_name(key)
        versions = []
        markers = []
        arguments = {"Prefix": name}
        while True:
            page = await self._bucket_request("list_object_versions", arguments)
            versions += [item["VersionId"] for item in page.get("Versions", []) if item["Key"] == name]
            markers += [item["VersionId"] for item in page.get("DeleteMarkers", []) if item["Key"] == name]
            # `name` is listed before all longer names that have it as a prefix.
            if not page.get("IsTruncated") or page["NextKeyMarker"] != name:
                return versions + markers  # Deleting a marker first would restore an old version.
            require_new_page_token(page["NextVersionIdMarker"], arguments.get("VersionIdMarker"))
            arguments.update(KeyMarker=name, VersionIdMarker=page["NextVersionIdMarker"])

    async def delete_version(self, key: str, version: str) -> None:
        await self._delete(key, VersionId=version)

    async def abort_multiparts(self, key: str) -> None:
        try:
            for upload_id in await self._list_incomplete_uploads(key):
                record_progress()
                await self._abort(key, upload_id)
        except boto.ClientError as error:
            if not self.is_permanent(error):
                raise
            raise StorageRejected(
                f"removing them from the bucket {self.bucket} needs "
                f"s3:ListBucketMultipartUploads and s3:AbortMultipartUpload ({describe_error(error)})"
            ) from None

    async def _list_incomplete_uploads(self, key: str) -> list[str]:
        name = self.get_object_name(key)
        if is_directory_bucket(self.bucket):
            return await self._list_directory_bucket_uploads(name)
        upload_ids = []
        arguments = {"Prefix": name}
        while True:
            page = await self._bucket_request("list_multipart_uploads", arguments)
            upload_ids += [item["UploadId"] for item in page.get("Uploads", []) if item["Key"] == name]
            if not page.get("IsTruncated") or page["NextKeyMarker"] != name:
                return upload_ids
            require_new_page_token(page["NextUploadIdMarker"], arguments.get("UploadIdMarker"))
            arguments.update(KeyMarker=name, UploadIdMarker=page["NextUploadIdMarker"])

    async def _list_directory_bucket_uploads(self, name: str) -> list[str]:
        """In S3 Express, `Prefix` must end in a slash, pages are unsorted, and `KeyMarker` is an opaque token."""
        directory, slash, _ = name.rpartition("/")
        upload_ids = []
        arguments = {"Prefix": directory + slash} if directory else {}
        while True:
            page = await self._bucket_request("list_multipart_uploads", arguments)
            record_progress()
            upload_ids += [item["UploadId"] for item in page.get("Uploads", []) if item["Key"] == name]
            if not page.get("IsTruncated"):
                return upload_ids
            if page["NextKeyMarker"] == arguments.get("KeyMarker"):
                raise StorageUnavailable(f"the bucket {self.bucket} returned the same NextKeyMarker twice")
            arguments["KeyMarker"] = page["NextKeyMarker"]

    async def _abort(self, key: str, upload_id: str) -> None:
        try:
            await self.request("abort_multipart_upload", key, UploadId=upload_id)
        except boto.ClientError as error:
            if get_error_code(error) != "NoSuchUpload":
                raise

    async def _delete(self, key: str, **arguments: str) -> Any:
        try:
            return await self.request("delete_object", key, None, **arguments)
        except boto.ClientError as error:
            if get_error_code(error) not in (*MISSING_KEY_CODES, "NoSuchVersion"):
                raise
            return {}

    async def list_objects(self, prefix: str, token: str | None) -> Page:
        arguments = {"Prefix": prefix, "MaxKeys": self.limits.listing_page_size}
        if token:
            arguments["ContinuationToken"] = token
        response = await self._bucket_request("list_objects_v2", arguments)
        files = [
            StoredFile(key=item["Key"], size=item["Size"], modified=item["LastModified"].timestamp())
            for item in response.get("Contents", [])
        ]
        return Page(files, response.get("NextContinuationToken"))

    async def aclose(self) -> None:
        await self._clients.aclose()

    async def _build_object_options(self, upload: Upload) -> dict[str, Any]:
        # `request` would silently drop a misspelt option, which could disable encryption.
        if upload.options:
            async with self._clients.acquire() as client:
                known = _get_parameters(client, "put_object")
            for name in upload.options:
                if name not in known:
                    raise AdapterError(f"S3's PutObject has no option {name!r}")
        options = {"ContentType": upload.media_type, **upload.options}
        if "Metadata" in self._common_options:
            options.setdefault("Metadata", self._common_options["Metadata"])
        return with_description(options, "Metadata", upload.description, METADATA_BYTES)


class S3MultipartUpload(MultipartUpload):
    def __init__(self, backend: S3Backend, upload: Upload, upload_id: str) -> None:
        self._backend = backend
        self._upload = upload
        self._id = upload_id

    async def send(self, index: int, offset: int, data: bytes) -> dict[str, Any]:
        upload = self._upload
        number = index + 1
        response = await self._backend.send_body(
            "upload_part", upload.key, upload.options, data, UploadId=self._id, PartNumber=number
        )
        part_result = {"PartNumber": number, "ETag": response["ETag"]}
        if algorithm := upload.options.get("ChecksumAlgorithm"):
            checksum = f"Checksum{algorithm.upper()}"
            if checksum in response:  # Some compatible stores ignore checksums.
                part_result[checksum] = response[checksum]
        return part_result

    async def commit(self, part_results: list[Any]) -> None:
        try:
            await self._request("complete_multipart_upload", MultipartUpload={"Parts": part_results})
        except boto.ClientError as error:
            # If the response to an earlier commit was lost, the upload is gone and the object exists.
            if get_error_code(error) != "NoSuchUpload" or not await self._is_stored():
                raise

    async def abort(self) -> None:
        await self._request("abort_multipart_upload")

    async def _is_stored(self) -> bool:
        with suppress(NoSuchObject):
            return await self._backend.get_object_size(self._upload.key) == self._upload.size
        return False

    async def _request(self, method: str, **arguments: Any) -> Any:
        upload = self._upload
        return await self._backend.request(method, upload.key, upload.options, UploadId=self._id, **arguments)


def _demands_md5(error: Exception, options: Mapping[str, Any]) -> bool:
    return "content-md5" in str(error).lower() and "ContentMD5" not in options


def _get_parameters(client: Any, method: str) -> Any:
    operation = client.meta.method_to_api_mapping[method]
    return client.meta.service_model.operation_model(operation).input_shape.members


BACKEND = S3Backend
