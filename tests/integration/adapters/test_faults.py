"""Stores that return errors, hang, lose their credentials or lack a feature."""

import asyncio
import base64
import errno
import fcntl
import hashlib
import os
import socket
import stat
import threading
import time
from contextlib import suppress

import pytest
from azure.storage.blob import BlobServiceClient
from fsspec.implementations.memory import MemoryFileSystem
from google.auth.credentials import Credentials
from google.auth.exceptions import DefaultCredentialsError, RefreshError

from novo_adapters import FsspecAdapter, StorageUnavailable
from novo_adapters._support import KIB, MIB
from novo_adapters.errors import StorageRejected
from novo_adapters.limits import AdapterLimits
from tests.support.adapters import (
    create_adapter_with_options,
    create_bucket_adapter,
    list_keys,
    run_and_close,
    save_bytes,
)
from tests.support.harness import list_files
from tests.support.origin import hang_up, reply
from tests.support.processes import wait_until
from tests.support.s3_responses import (
    PART_ACCEPTED,
    UPLOAD_COMMITTED,
    UPLOAD_INITIATED,
    build_s3_error,
    filter_requests,
)
from tests.support.stores import Azurite, GcsEmulator, Minio, SftpServer

SHORT_TIMEOUTS = {"idle_timeout": 0.5, "cleanup_timeout": 0.1, "part_retry_timeout": 0.2}
GCS_OBJECT = reply(body={"name": "key", "size": "1"})

all_bucket_schemes = pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
single_and_multipart = pytest.mark.parametrize("size", [7 * MIB, 9 * MIB], ids=["single", "multipart"])


def build_all_calls(adapter):
    return [
        save_bytes(adapter, b"x"),
        save_bytes(adapter, bytes(9 * MIB)),
        adapter.size("key"),
        adapter.read("key", 0, 1),
        adapter.delete("key"),
        adapter.check(),
        list_keys(adapter),
    ]


def gather_results(adapter, calls):
    async def call_all():
        return await asyncio.gather(*calls, return_exceptions=True)

    return run_and_close(adapter, call_all())


def gather_result_types(adapter, calls):
    return {type(error) for error in gather_results(adapter, calls)}


class TestErrorClassification:
    @all_bucket_schemes
    @pytest.mark.parametrize(
        ("status", "expected"),
        [(400, StorageRejected), (403, StorageRejected), (429, StorageUnavailable), (503, StorageUnavailable)],
    )
    def test_bucket_error_is_classified_by_status(self, make_origin, scheme, status, expected):
        adapter = create_bucket_adapter(scheme, make_origin(reply(status)).url, part_retry_timeout=0)
        assert gather_result_types(adapter, build_all_calls(adapter)) == {expected}

    @pytest.mark.parametrize("code", ["RequestTimeout", "ExpiredToken"])
    def test_s3_transient_400_raises_unavailable(self, make_origin, code):
        adapter = create_bucket_adapter("s3", make_origin(build_s3_error(400, code)).url)
        assert gather_result_types(adapter, [save_bytes(adapter, b"x"), adapter.read("key", 0, 1)]) == {
            StorageUnavailable
        }

    def test_s3_missing_bucket_raises_rejected(self, s3):
        adapter = FsspecAdapter("s3://no-such-bucket", endpoint_url=s3.url)
        for error in gather_results(adapter, build_all_calls(adapter)):
            assert isinstance(error, StorageRejected)
            assert "NoSuchBucket" in str(error)

    def test_gcs_missing_bucket_raises_rejected(self, stack):
        gcs = stack.enter_context(GcsEmulator())
        adapter = FsspecAdapter("gs://no-such-bucket", endpoint_url=gcs.url, token="anon")
        calls = [adapter.size("key"), adapter.read("key", 0, 1), adapter.delete("key"), list_keys(adapter)]
        for error in gather_results(adapter, calls):
            assert isinstance(error, StorageRejected)
            assert "no-such-bucket does not exist" in str(error)

    def test_gcs_missing_file_with_listing_denied_raises_not_found(self, make_origin):
        adapter = create_bucket_adapter("gs", make_origin(reply(404), reply(403)).url)
        with pytest.raises(FileNotFoundError):
            run_and_close(adapter, adapter.size("key"))

    @pytest.mark.parametrize(("directory", "cause"), [("n" * 300, "too long"), ("file/below", "Not a directory")])
    def test_local_invalid_path_raises_rejected_with_cause(self, tmp_path, directory, cause):
        (tmp_path / "file").touch()
        adapter = FsspecAdapter(tmp_path / directory)
        for error in gather_results(adapter, build_all_calls(adapter)):
            assert isinstance(error, StorageRejected)
            assert cause in str(error)

    def test_sftp_invalid_settings_raise_rejected(self, stack, tmp_path):
        sftp = stack.enter_context(SftpServer())
        wrong_password = FsspecAdapter(sftp.location.replace("dummy", "wrong"), **sftp.options)
        missing_file = FsspecAdapter(sftp.location, **sftp.options | {"known_hosts": str(tmp_path / "none")})
        for adapter in (wrong_password, missing_file):
            assert gather_result_types(adapter, [adapter.size("key")]) == {StorageRejected}


class TestMultipartUpload:
    def test_part_transient_error_retries_only_that_part(self, make_origin):
        bucket = make_origin(
            UPLOAD_INITIATED, build_s3_error(500, "InternalError"), PART_ACCEPTED, PART_ACCEPTED, UPLOAD_COMMITTED
        )
        adapter = create_bucket_adapter("s3", bucket.url)
        run_and_close(adapter, save_bytes(adapter, bytes(9 * MIB)))
        assert len(filter_requests("partNumber", bucket)) == 3

    def test_part_denied_is_not_retried(self, make_origin):
        bucket = make_origin(UPLOAD_INITIATED, build_s3_error(403, "AccessDenied"))
        adapter = create_bucket_adapter("s3", bucket.url)
        with pytest.raises(StorageRejected, match="AccessDenied"):
            run_and_close(adapter, save_bytes(adapter, bytes(9 * MIB)))
        assert len(filter_requests("partNumber=1", bucket)) == 1

    @pytest.mark.parametrize("status", [500, 200])
    def test_commit_transient_error_retries_only_commit(self, make_origin, status):
        bucket = make_origin(
            UPLOAD_INITIATED, PART_ACCEPTED, PART_ACCEPTED, build_s3_error(status, "InternalError"), UPLOAD_COMMITTED
        )
        adapter = create_bucket_adapter("s3", bucket.url)
        run_and_close(adapter, save_bytes(adapter, bytes(9 * MIB)))
        assert [b"<CompleteMultipartUpload" in request["body"] for request in bucket.requests[3:]] == [True, True]

    @pytest.mark.parametrize(("stored_size", "outcome"), [(9 * MIB, str), (5, StorageUnavailable)])
    def test_commit_response_lost_succeeds_if_object_exists(self, make_origin, stored_size, outcome):
        def respond_upload_gone(request):
            if request.command == "HEAD":
                reply(headers={"Content-Length": stored_size})(request)
            else:
                build_s3_error(404, "NoSuchUpload")(request)

        adapter = create_bucket_adapter(
            "s3",
            make_origin(UPLOAD_INITIATED, PART_ACCEPTED, PART_ACCEPTED, hang_up, respond_upload_gone).url,
            part_retry_timeout=0.2,
        )
        assert gather_result_types(adapter, [save_bytes(adapter, bytes(9 * MIB))]) == {outcome}


class Token(Credentials):
    """Google credentials that need a refresh for every request."""

    valid = False

    def __init__(self, on_refresh=lambda: None):
        super().__init__()
        self._on_refresh = on_refresh

    def refresh(self, request):
        self._on_refresh()
        self.token = "fresh"


class TestCredentials:
    @pytest.mark.parametrize("at_first", ["", "[default]\naws_access_key_id=old\naws_secret_access_key=old"])
    def test_s3_credentials_added_later_are_used(self, make_origin, monkeypatch, tmp_path, at_first):
        def require_new_key(request):
            is_new = "Credential=new/" in request.headers["Authorization"]
            (reply() if is_new else build_s3_error(400, "ExpiredToken"))(request)

        async def save_before_and_after():
            with pytest.raises(StorageUnavailable, match=r"NoCredentials|ExpiredToken"):
                await save_bytes(adapter, b"x")
            credentials.write_text("[default]\naws_access_key_id=new\naws_secret_access_key=new")
            await save_bytes(adapter, b"x")

        credentials = tmp_path / "credentials"
        credentials.write_text(at_first)
        assert os.environ["AWS_EC2_METADATA_DISABLED"] == "true"
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(credentials))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
        adapter = create_bucket_adapter("s3", make_origin(require_new_key).url, client_renewal_interval=0)
        run_and_close(adapter, save_before_and_after())

    def test_s3_missing_credential_process_raises_unavailable(self, make_origin, monkeypatch, tmp_path):
        (tmp_path / "config").write_text(f"[default]\ncredential_process = {tmp_path}/missing\n")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        adapter = create_bucket_adapter("s3", make_origin(reply()).url)
        assert gather_result_types(adapter, build_all_calls(adapter)) == {StorageUnavailable}

    @pytest.mark.parametrize("status", [401, 403])
    def test_gcs_credentials_added_later_are_used(self, make_origin, monkeypatch, status):
        available = []

        def find(**options):
            if not available:
                raise DefaultCredentialsError("none yet")
            return available[0], "project"

        def require_token(request):
            (GCS_OBJECT if request.headers["Authorization"] == "Bearer fresh" else reply(status))(request)

        async def save_before_and_after():
            with pytest.raises(StorageUnavailable, match="credentials are missing"):
                await save_bytes(adapter, b"x")
            available.append(Token())
            await save_bytes(adapter, b"x")

        assert os.environ["NO_GCE_CHECK"] == "true"
        monkeypatch.setattr("google.auth.default", find)
        adapter = FsspecAdapter("gs://bucket", endpoint_url=make_origin(require_token).url)
        run_and_close(adapter, save_before_and_after())

    def test_gcs_token_refresh_runs_off_event_loop(self, make_origin):
        threads = []
        token = Token(lambda: threads.append(threading.current_thread()))
        adapter = FsspecAdapter("gs://bucket", endpoint_url=make_origin(GCS_OBJECT).url, token=token)
        run_and_close(adapter, save_bytes(adapter, b"x"))
        assert threads
        assert threading.current_thread() not in threads

    @pytest.mark.parametrize(("cause", "expected"), [("invalid_grant", StorageRejected), ("503", StorageUnavailable)])
    def test_gcs_refresh_error_is_classified_by_cause(self, make_origin, cause, expected):
        def fail():
            raise RefreshError(cause)

        adapter = FsspecAdapter("gs://bucket", endpoint_url=make_origin(GCS_OBJECT).url, token=Token(fail))
        assert gather_result_types(adapter, [adapter.size("key")]) == {expected}


class TestCheck:
    @pytest.fixture
    def strict_bucket(self, make_origin):
        """Return a mock bucket that denies an upload without the expected KMS key."""
        stored = {}

        def respond(request):
            kms_key = request.headers["x-amz-server-side-encryption-aws-kms-key-id"]
            if request.command == "HEAD":
                reply(404)(request)
            elif request.command == "DELETE":
                reply(204)(request)
            elif request.command == "GET":
                (reply(body=stored[request.path]) if request.path in stored else build_s3_error(404, "NoSuchKey"))(
                    request
                )
            elif kms_key is None:
                build_s3_error(403, "AccessDenied")(request)
            elif kms_key != "right":
                build_s3_error(400, "KMS.NotFoundException")(request)
            else:
                stored[request.path] = request.body
                reply()(request)

        return make_origin(respond)

    def check(self, url, options):
        class WithOptions(FsspecAdapter):
            def options(self, artifact):
                return options(artifact.labels)

        adapter = WithOptions("s3://no-such-bucket", endpoint_url=url)
        run_and_close(adapter, adapter.check())

    def test_check_sends_upload_options(self, strict_bucket):
        self.check(strict_bucket.url, lambda labels: {"SSEKMSKeyId": "right"})
        with pytest.raises(StorageRejected, match="AccessDenied"):
            self.check(strict_bucket.url, lambda labels: {})

    def test_check_invalid_key_with_label_dependent_option_raises(self, strict_bucket):
        with pytest.raises(StorageRejected, match=r"KMS\.NotFound"):
            self.check(strict_bucket.url, lambda labels: {"SSEKMSKeyId": "bad", "Tagging": f"t={labels['tenant']}"})

    @pytest.mark.parametrize(
        "key_for",
        [
            lambda labels: f"alias/{labels['tenant']}",
            lambda labels: f"alias/{labels.get('tenant')}",
            lambda labels: {"acme": "right"}[labels["tenant"]],
            lambda labels: {"acme": "right"}.get(labels["tenant"]),
        ],
    )
    def test_check_label_dependent_option_passes_valid_bucket(self, strict_bucket, s3, key_for):
        self.check(strict_bucket.url, lambda labels: {"SSEKMSKeyId": key_for(labels)})
        with pytest.raises(StorageRejected, match="NoSuchBucket"):
            self.check(s3.url, lambda labels: {"SSEKMSKeyId": key_for(labels)})

    def test_check_omits_retention_options(self, strict_bucket):
        self.check(strict_bucket.url, lambda labels: {"SSEKMSKeyId": "right", "ObjectLockLegalHoldStatus": "ON"})
        assert "x-amz-object-lock-legal-hold" not in strict_bucket.requests[0]["headers"]


class TestUploadOptions:
    @single_and_multipart
    @pytest.mark.parametrize("algorithm", ["SHA256", "crc32"])
    def test_save_checksum_algorithm_option_succeeds(self, s3, size, algorithm):
        extra = {"ChecksumAlgorithm": algorithm}
        adapter = FsspecAdapter(f"s3://{s3.create_unique_bucket()}", endpoint_url=s3.url, s3_additional_kwargs=extra)
        assert run_and_close(adapter, adapter.size(run_and_close(adapter, save_bytes(adapter, bytes(size))))) == size

    @single_and_multipart
    def test_save_content_md5_option_succeeds(self, s3, size):
        md5 = base64.b64encode(hashlib.md5(bytes(size)).digest()).decode()
        adapter = create_adapter_with_options(
            {"ContentMD5": md5}, f"s3://{s3.create_unique_bucket()}", endpoint_url=s3.url
        )
        assert run_and_close(adapter, adapter.size(run_and_close(adapter, save_bytes(adapter, bytes(size))))) == size

    def test_save_azure_transfer_options_succeeds(self, stack):
        connection = stack.enter_context(Azurite()).connection_string
        BlobServiceClient.from_connection_string(connection).create_container("container")
        options = {"max_concurrency": 2, "validate_content": True}
        adapter = create_adapter_with_options(options, "az://container", connection_string=connection)
        for size in (10, 9 * MIB):
            assert (
                run_and_close(adapter, adapter.size(run_and_close(adapter, save_bytes(adapter, bytes(size))))) == size
            )

    @single_and_multipart
    def test_save_object_lock_option_sets_legal_hold(self, s3, size):
        bucket = f"locked-{size}"
        s3.client.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
        adapter = create_adapter_with_options(
            {"ObjectLockLegalHoldStatus": "ON"}, f"s3://{bucket}", endpoint_url=s3.url
        )
        key = run_and_close(adapter, save_bytes(adapter, bytes(size)))
        run_and_close(adapter, adapter.check())
        assert s3.client.head_object(Bucket=bucket, Key=key)["ObjectLockLegalHoldStatus"] == "ON"

    @single_and_multipart
    def test_save_md5_required_once_is_always_sent(self, make_origin, size):
        def require_md5(request):
            md5 = base64.b64encode(hashlib.md5(request.body).digest()).decode()
            if request.command == "POST":
                (UPLOAD_COMMITTED if request.body else UPLOAD_INITIATED)(request)
            elif request.headers["Content-MD5"] == md5:
                PART_ACCEPTED(request)
            else:
                build_s3_error(400, "InvalidRequest", "Content-MD5 is required with Object Lock")(request)

        async def save_twice():
            await save_bytes(adapter, bytes(size))
            bucket.requests.clear()
            await save_bytes(adapter, b"x")

        bucket = make_origin(require_md5)
        adapter = create_bucket_adapter("s3", bucket.url)
        run_and_close(adapter, save_twice())
        assert len(bucket.requests) == 1

    def test_save_endpoint_from_config_file_sends_no_checksum_headers(self, make_origin, monkeypatch, tmp_path):
        bucket = make_origin(reply())
        (tmp_path / "config").write_text(f"[default]\nendpoint_url = {bucket.url}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ENDPOINT_URL")
        adapter = FsspecAdapter("s3://bucket")
        run_and_close(adapter, save_bytes(adapter, b"x"))
        assert [name for name in bucket.requests[0]["headers"] if "checksum" in name.lower()] == []


class TestMissingFeatures:
    @pytest.mark.parametrize("extension", ["fsync", "posix-rename"])
    def test_sftp_save_without_extension_succeeds(self, stack, extension):
        sftp = stack.enter_context(SftpServer(without=extension))
        adapter = FsspecAdapter(sftp.location, **sftp.options)
        path = sftp.directory / "root/files" / run_and_close(adapter, save_bytes(adapter, b"whole"))
        run_and_close(adapter, save_bytes(adapter, b"whole"))
        path.write_bytes(b"cut")
        run_and_close(adapter, save_bytes(adapter, b"whole"))
        assert path.read_bytes() == b"whole"
        assert list_files(sftp.directory / "root") == [path]

    @pytest.mark.parametrize(("code", "outcome"), [(errno.EINVAL, str), (errno.EIO, StorageUnavailable)])
    def test_local_directory_fsync_error_is_ignored_only_if_unsupported(self, tmp_path, monkeypatch, code, outcome):
        def sync_files_only(descriptor):
            if stat.S_ISDIR(os.fstat(descriptor).st_mode):
                raise OSError(code, os.strerror(code))

        monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
        monkeypatch.setattr(os, "fsync", sync_files_only)
        adapter = FsspecAdapter(tmp_path)
        assert gather_result_types(adapter, [save_bytes(adapter, b"x"), save_bytes(adapter, bytes(3 * MIB), "b")]) == {
            outcome
        }

    @pytest.mark.parametrize("supported", [True, False])
    def test_local_macos_uses_fullfsync_if_supported(self, tmp_path, monkeypatch, supported):
        synced = {"full": set(), "plain": set()}

        def full_sync(descriptor, command):
            assert command == 51
            if not supported:
                raise OSError(errno.ENOTSUP, "not supported")
            synced["full"].add(os.fstat(descriptor).st_ino)

        monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        monkeypatch.setattr(fcntl, "fcntl", full_sync)
        monkeypatch.setattr(os, "fsync", lambda descriptor: synced["plain"].add(os.fstat(descriptor).st_ino))
        adapter = FsspecAdapter(tmp_path)
        path = tmp_path / run_and_close(adapter, save_bytes(adapter, b"x"))
        assert {path.stat().st_ino, path.parent.stat().st_ino} <= synced["full" if supported else "plain"]


def receive_slowly(listener, size):
    """Receive one upload in small steps, for longer than the idle timeout, and accept it."""
    connection, _ = listener.accept()
    with connection, connection.makefile("rb") as stream, suppress(ConnectionError):
        headers = dict(line.lower().partition(b":")[::2] for line in iter(stream.readline, b"\r\n"))
        if b"expect" in headers:
            connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        # Read the end without delay, because the sender cannot observe progress once it is in the socket buffer.
        slow_bytes = size - 6 * MIB
        for _ in range(slow_bytes // MIB):
            stream.read(MIB)
            time.sleep(0.1)
        stream.read(int(headers[b"content-length"]) - slow_bytes)
        body = b"" if b"x-amz-date" in headers else b'{"size": "%d"}' % size
        status = b"201 Created" if b"x-ms-version" in headers else b"200 OK"
        connection.sendall(b"HTTP/1.1 %s\r\nETag: e\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))


class TestIdleTimeout:
    @all_bucket_schemes
    def test_bucket_unresponsive_times_out(self, stack, scheme):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        adapter = create_bucket_adapter(scheme, f"http://127.0.0.1:{listener.getsockname()[1]}", **SHORT_TIMEOUTS)
        for error in gather_results(adapter, [*build_all_calls(adapter), save_bytes(adapter, bytes(7 * MIB))]):
            assert isinstance(error, StorageUnavailable)
            assert "stopped responding" in str(error)

    @all_bucket_schemes
    def test_bucket_slow_upload_does_not_time_out(self, stack, scheme):
        size = 32 * MIB
        limits = SHORT_TIMEOUTS | {"idle_timeout": 2, "max_single_request_bytes": size}
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 256 * KIB)
        threading.Thread(target=receive_slowly, args=[listener, size], daemon=True).start()
        adapter = create_bucket_adapter(scheme, f"http://127.0.0.1:{listener.getsockname()[1]}", **limits)
        assert run_and_close(adapter, save_bytes(adapter, bytes(size))) == "run/file.nra_a.bin"

    @pytest.mark.parametrize("kind", [Minio, SftpServer])
    def test_server_suspended_times_out_and_recovers(self, stack, kind):
        server = stack.enter_context(kind())
        limits = AdapterLimits(**SHORT_TIMEOUTS | {"idle_timeout": 3})  # The healthy calls must also fit in it.
        if kind is Minio:
            adapter = FsspecAdapter(f"s3://{server.create_unique_bucket()}", endpoint_url=server.url, _limits=limits)
        else:
            adapter = FsspecAdapter(server.location, _limits=limits, **server.options)

        async def suspend_and_resume():
            await adapter.check()
            server.family()[0].suspend()
            errors = await asyncio.gather(*build_all_calls(adapter), return_exceptions=True)
            server.family()[0].resume()
            await adapter.check()
            return errors

        assert all("stopped responding" in str(error) for error in run_and_close(adapter, suspend_and_resume()))

    def test_local_hung_mount_fails_whole_queue_and_leaves_no_files(self, tmp_path, monkeypatch):
        unblocked = threading.Event()
        blocked = []

        def block_write(descriptor, data):
            opened = os.fstat(descriptor)
            blocked.append(descriptor)
            unblocked.wait(30)
            if os.path.samestat(opened, os.fstat(descriptor)):  # The descriptor was not closed during the hang.
                blocked.remove(descriptor)
            raise OSError(errno.EIO, "Input/output error")

        adapter = FsspecAdapter(tmp_path, _limits=AdapterLimits(**SHORT_TIMEOUTS))
        run_and_close(adapter, adapter.check())
        saves = [save_bytes(adapter, bytes(size), str(number)) for number, size in enumerate([1] * 40 + [3 * MIB])]
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", block_write)
            assert gather_result_types(adapter, saves) == {StorageUnavailable}
            assert len(blocked) == 2  # the large file, and the first batch of small ones
            unblocked.set()
            wait_until(lambda: not blocked, 5)
        wait_until(lambda: not list_files(tmp_path / ".novo-tmp"))

    def test_local_slow_batch_does_not_time_out(self, tmp_path, monkeypatch):
        monkeypatch.setattr(os, "fsync", lambda descriptor: time.sleep(0.08))
        adapter = FsspecAdapter(tmp_path, _limits=AdapterLimits(idle_timeout=1))
        assert gather_result_types(adapter, [save_bytes(adapter, b"x", str(number)) for number in range(16)]) == {str}

    @pytest.mark.parametrize("scheme", ["file", "memory"])
    def test_thread_pool_hung_store_does_not_block_another(self, tmp_path, monkeypatch, stack, scheme):
        unblocked = threading.Event()
        stack.callback(unblocked.set)

        def size(*arguments):
            if arguments[-1].endswith("hung.bin"):
                unblocked.wait(30)
            return 1

        monkeypatch.setattr(os.path, "getsize", size)
        monkeypatch.setattr(MemoryFileSystem, "size", size)
        hung = FsspecAdapter(f"{scheme}://{tmp_path}", _limits=AdapterLimits(**SHORT_TIMEOUTS))
        healthy = FsspecAdapter(f"{scheme}://{tmp_path}", _limits=AdapterLimits(**SHORT_TIMEOUTS))
        assert gather_result_types(hung, [hung.size("hung.bin") for _ in range(70)]) == {StorageUnavailable}
        assert run_and_close(healthy, healthy.size("other")) == 1
