"""`AdapterContract` and backend-specific tests, against a real server or an emulator for each backend."""

import asyncio
import errno
import inspect
import os
import secrets
import sys
import threading
import time

import pytest
from adlfs import AzureBlobFileSystem
from azure.storage.blob import BlobServiceClient, CustomerProvidedEncryptionKey, StandardBlobTier

from novo_adapters import AdapterError, ContentMismatch, FsspecAdapter, StorageUnavailable, calls
from novo_adapters._support import MIB
from novo_adapters.backends.staging import get_staged_prefix
from novo_adapters.errors import StorageRejected
from novo_adapters.limits import AdapterLimits
from novo_adapters.testing import AdapterContract
from tests.support.adapters import (
    CUSTOMER_KEY,
    create_adapter_with_options,
    create_artifact,
    create_bucket_adapter,
    iter_chunks,
    list_keys,
    run_and_close,
    save_bytes,
)
from tests.support.harness import get_error, http, list_files
from tests.support.origin import reply
from tests.support.serve import to_environment
from tests.support.stores import MinioWithTls, SftpServer

SIZES = [0, 10, 17 * MIB]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="names the synced files through /proc")


def get_descriptor_path(descriptor):
    return os.readlink(f"/proc/self/fd/{descriptor}")


def read_prefix(adapter, data, limit):
    async def save_and_read():
        return await calls.read_prefix(adapter, await save_bytes(adapter, data), limit)

    return run_and_close(adapter, save_and_read())


def unmount(directory):
    directory.rename(directory.with_name("unmounted"))
    directory.mkdir()


class TestLocal(AdapterContract):
    @pytest.fixture
    def adapter(self, tmp_path):
        yield FsspecAdapter(tmp_path / "odd [root]")
        assert list_files(tmp_path / "odd [root]/.novo-tmp") == []

    @linux_only
    @pytest.mark.parametrize("size", [10, 3 * MIB])
    def test_save_syncs_file_and_parent_directories(self, make_harness, tmp_path, monkeypatch, size):
        synced = []
        fsync = os.fsync

        def record_call(descriptor):
            fsync(descriptor)
            synced.append((get_descriptor_path(descriptor), bool(list(root.glob("run/*")))))

        root = tmp_path / "new/root"
        monkeypatch.setattr(os, "fsync", record_call)
        harness = make_harness(storage=root)
        assert harness.deliver(bytes(size), runId="run").accepted
        staged_file = get_staged_prefix(harness.records()[0].storage_key)
        assert [visible for path, visible in synced if staged_file in path] == [False]
        assert {(str(root), True), (str(root / "run"), True)} <= set(synced)
        assert {str(tmp_path), str(root.parent)} <= {path for path, _ in synced}

    @linux_only
    def test_delete_syncs_directory(self, tmp_path, monkeypatch):
        adapter = FsspecAdapter(tmp_path)
        key = run_and_close(adapter, save_bytes(adapter, b"x"))
        synced = []
        monkeypatch.setattr(
            os, "fsync", lambda directory: synced.append((get_descriptor_path(directory), os.listdir(directory)))
        )
        run_and_close(adapter, adapter.delete(key))
        assert synced == [(str(tmp_path), [".novo-tmp"])]

    @linux_only
    @pytest.mark.parametrize("size", [10, 3 * MIB])
    def test_save_fsync_error_publishes_nothing(self, tmp_path, monkeypatch, size):
        # Linux reports a writeback error to only one fsync, so a later successful fsync proves nothing.
        errors = [OSError(errno.EIO, "Input/output error")]

        def fail_once(descriptor):
            if "/.novo-tmp/" in get_descriptor_path(descriptor) and errors:
                raise errors.pop()

        monkeypatch.setattr(os, "fsync", fail_once)
        adapter = FsspecAdapter(tmp_path)
        with pytest.raises(StorageUnavailable, match="Input/output error"):
            run_and_close(adapter, save_bytes(adapter, bytes(size)))
        assert list_files(tmp_path) == []

    @linux_only
    def test_save_late_incremental_fsync_error_publishes_nothing(self, tmp_path, monkeypatch):
        staged_syncs = []
        directory_synced = threading.Event()

        def fail_first_sync_late(descriptor):
            if get_descriptor_path(descriptor) == str(tmp_path / "run"):
                directory_synced.set()
            elif "/.novo-tmp/" in get_descriptor_path(descriptor):
                staged_syncs.append(descriptor)
                if len(staged_syncs) == 1:
                    directory_synced.wait(0.2)  # A premature publish would happen during this wait.
                    raise OSError(errno.EIO, "Input/output error")

        monkeypatch.setattr(os, "fsync", fail_first_sync_late)
        adapter = FsspecAdapter(tmp_path)
        with pytest.raises(StorageUnavailable, match="Input/output error"):
            run_and_close(adapter, save_bytes(adapter, bytes(6 * MIB)))
        assert list_files(tmp_path) == []

    def test_save_cancelled_waits_for_writing_thread(self, tmp_path, monkeypatch):
        # If the file were closed first, the thread could write into another that reuses its descriptor.
        writing = threading.Event()
        unblocked = threading.Event()

        def block_write(descriptor, data):
            writing.set()
            unblocked.wait(30)
            return len(data)

        async def cancel_while_writing():
            save_task = asyncio.create_task(save_bytes(adapter, bytes(3 * MIB)))
            assert await asyncio.to_thread(writing.wait, 30)
            save_task.cancel()
            done_tasks, _ = await asyncio.wait([save_task], timeout=0.2)
            unblocked.set()
            await asyncio.wait([save_task])
            return done_tasks

        adapter = FsspecAdapter(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", block_write)
            assert not run_and_close(adapter, cancel_while_writing())
        assert list_files(tmp_path) == []

    def test_save_short_write_is_continued(self, tmp_path, monkeypatch):
        write = os.write
        adapter = FsspecAdapter(tmp_path)
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data[:3]))
            key = run_and_close(adapter, save_bytes(adapter, b"0123456789"))
        assert (tmp_path / key).read_bytes() == b"0123456789"

    def test_save_batch_write_error_fails_only_that_file(self, tmp_path, monkeypatch):
        write = os.write

        def reject_call(descriptor, data):
            if data == b"bad":
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(descriptor, data)

        async def save_both():
            return await asyncio.gather(
                save_bytes(adapter, b"bad", "a"), save_bytes(adapter, b"good", "b"), return_exceptions=True
            )

        monkeypatch.setattr(os, "write", reject_call)
        adapter = FsspecAdapter(tmp_path)
        error, key = run_and_close(adapter, save_both())
        assert isinstance(error, StorageUnavailable)
        assert list_files(tmp_path) == [tmp_path / key]

    @pytest.mark.parametrize("size", [10, 3 * MIB])
    @pytest.mark.parametrize("closed", [True, False], ids=["after aclose", "in another loop"])
    def test_save_unmounted_volume_raises(self, tmp_path, size, closed):
        root = tmp_path / "files"
        adapter = FsspecAdapter(root)
        if closed:
            run_and_close(adapter, save_bytes(adapter, b"before"))
        else:
            asyncio.run(save_bytes(adapter, b"before"))
        unmount(root)
        with pytest.raises(StorageUnavailable, match="Mount it again"):
            run_and_close(adapter, save_bytes(adapter, bytes(size)))
        assert list(root.iterdir()) == []

    def test_save_unmounted_after_read_only_use_raises(self, tmp_path):
        root = tmp_path / "files"
        writer = FsspecAdapter(root)
        key = run_and_close(writer, save_bytes(writer, b"before"))
        reader = FsspecAdapter(root)
        assert run_and_close(reader, reader.size(key)) == 6
        unmount(root)
        with pytest.raises(StorageUnavailable, match="Mount it again"):
            run_and_close(reader, save_bytes(reader, b"after"))
        assert list(root.iterdir()) == []

    def test_delete_unmounted_volume_raises(self, tmp_path):
        adapter = FsspecAdapter(tmp_path / "files")
        key = run_and_close(adapter, save_bytes(adapter, b"x"))
        unmount(tmp_path / "files")
        with pytest.raises(StorageUnavailable, match="Mount it again"):
            run_and_close(adapter, adapter.delete(key))

    def test_files_unmounted_volume_raises(self, tmp_path):
        adapter = FsspecAdapter(tmp_path / "files")
        run_and_close(adapter, save_bytes(adapter, b"x"))
        unmount(tmp_path / "files")
        with pytest.raises(StorageUnavailable, match="Mount it again"):
            run_and_close(adapter, list_keys(adapter))

    def test_sweep_staged_file_older_than_one_day_is_deleted(self, harness):
        hidden = harness.directory / "files/.novo-tmp"
        hidden.mkdir(parents=True)
        for path, hours in [(hidden / "old", 25), (hidden / "recent", 23), (hidden.parent / "theirs", 99)]:
            path.touch()
            os.utime(path, (time.time() - hours * 3600,) * 2)
        assert harness.deliver("x").accepted
        assert [path.name for path in harness.files if "nra_" not in path.name] == ["recent", "theirs"]


class TestS3(AdapterContract):
    @pytest.fixture
    def adapter(self, s3):
        bucket = s3.create_unique_bucket()

        def list_incomplete_uploads():
            return {item["UploadId"] for item in s3.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])}

        existing_uploads = list_incomplete_uploads()  # MinIO lists those of every bucket.
        yield FsspecAdapter(f"s3://{bucket}/novo", endpoint_url=s3.url)
        assert list_incomplete_uploads() <= existing_uploads

    @pytest.mark.parametrize("size", SIZES)
    def test_save_sets_content_type_and_options(self, s3, make_harness, monkeypatch, size):
        class Tagged(FsspecAdapter):
            def options(self, artifact):
                return {"Tagging": "kind=export", "CacheControl": "immutable"}

        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.url)
        bucket = s3.create_unique_bucket()
        harness = make_harness(storage=Tagged(f"s3://{bucket}"))
        assert len(harness.open(harness.deliver(bytes(size), kind="url", filename="a.png")).content) == size
        [key] = s3.keys(bucket)
        head = s3.client.head_object(Bucket=bucket, Key=key)
        assert (head["ContentType"], head["CacheControl"]) == ("image/png", "immutable")
        assert s3.client.get_object_tagging(Bucket=bucket, Key=key)["TagSet"] == [{"Key": "kind", "Value": "export"}]

    def test_save_misspelt_option_fails(self, s3, make_harness, events):
        class Encrypted(FsspecAdapter):
            def options(self, artifact):
                return {"SSEKmsKeyId": "key"}

        bucket = s3.create_unique_bucket()
        assert make_harness(storage=Encrypted(f"s3://{bucket}", endpoint_url=s3.url)).deliver("x").status == 500
        assert "SSEKmsKeyId" in events()[0]["traceback"]
        assert s3.keys(bucket) == []

    @pytest.mark.parametrize("options", [CUSTOMER_KEY, {"StorageClass": "GLACIER"}, {"StorageClass": "DEEP_ARCHIVE"}])
    def test_save_unreadable_options_are_rejected(self, make_harness, make_origin, events, options):
        bucket = make_origin(reply())
        harness = make_harness(storage=create_adapter_with_options(options, "s3://bucket", endpoint_url=bucket.url))
        assert harness.deliver("x").status == 500
        assert "cannot be read back" in events()[0]["traceback"]
        assert [request for request in bucket.requests if "list-type" not in request["path"]] == []

    def test_save_customer_key_in_storage_options_is_readable(self, stack, make_harness):
        server = stack.enter_context(MinioWithTls())
        connection = {"endpoint_url": server.url, "client_kwargs": {"verify": server.certificate}}
        server.create_client(verify=server.certificate).create_bucket(Bucket="bucket")
        harness = make_harness(
            storage="s3://bucket", storage_options={**connection, "s3_additional_kwargs": CUSTOMER_KEY}
        )
        for size in (10, 9 * MIB):
            verdict = harness.deliver(bytes(size), kind="url")
            assert len(harness.open(verdict).content) == size
        without_key = make_harness(storage="s3://bucket", storage_options=connection)
        assert without_key.open(verdict).status_code == 503

    def test_save_cancelled_during_initiation_aborts_upload(self, make_origin):
        request_received = threading.Event()
        cancelled = threading.Event()

        def initiate_after_cancel(request):
            request_received.set()
            cancelled.wait(30)
            body = b"<InitiateMultipartUploadResult><UploadId>7</UploadId></InitiateMultipartUploadResult>"
            reply(body=body)(request)

        async def cancel_during_initiation():
            save_task = asyncio.create_task(save_bytes(adapter, bytes(9 * MIB)))
            assert await asyncio.to_thread(request_received.wait, 30)
            save_task.cancel()
            cancelled.set()
            await asyncio.wait([save_task])

        bucket = make_origin(initiate_after_cancel, reply(204))
        adapter = FsspecAdapter("s3://bucket", endpoint_url=bucket.url, _limits=AdapterLimits(cleanup_timeout=30))
        run_and_close(adapter, cancel_during_initiation())
        assert [request["path"].partition("?")[2] for request in bucket.requests] == ["uploads", "uploadId=7"]

    def test_requester_pays_is_sent_with_every_request(self, make_origin):
        bucket = make_origin(reply())
        adapter = FsspecAdapter("s3://bucket", endpoint_url=bucket.url, requester_pays=True)
        key = run_and_close(adapter, save_bytes(adapter, b"x"))
        run_and_close(adapter, adapter.delete(key))
        assert [request["headers"]["x-amz-request-payer"] for request in bucket.requests] == ["requester"] * 2


class TestGcs(AdapterContract):
    @pytest.fixture
    def adapter(self, gcs):
        return FsspecAdapter(f"gs://bucket/{secrets.token_hex(4)}", endpoint_url=gcs.url, token="anon")

    @pytest.mark.parametrize("size", SIZES)
    def test_save_sets_content_type(self, gcs, make_harness, size):
        harness = make_harness(
            storage=f"gs://bucket/{size}", storage_options={"endpoint_url": gcs.url, "token": "anon"}
        )
        assert harness.deliver(bytes(size), kind="url", filename="a.png").accepted
        [item] = http.get(f"{gcs.url}/storage/v1/b/bucket/o", params={"prefix": f"{size}/run"}).json()["items"]
        assert item["contentType"] == "image/png"

    @pytest.mark.parametrize("size", [0, 10, 200])
    def test_read_start_returns_size_and_leading_bytes(self, adapter, size):
        assert read_prefix(adapter, b"x" * size, 100) == (size, b"x" * min(size, 100))

    @pytest.mark.parametrize("kept", ["bytes=0-99", f"bytes=0-{8 * MIB - 1}"], ids=["first part", "last part"])
    def test_save_partially_persisted_part_raises(self, make_origin, kept):

        def begin(request):
            reply(headers={"Location": f"{request.origin.url}/session"})(request)

        bucket = make_origin(begin, reply(308, headers={"Range": kept}))
        adapter = create_bucket_adapter("gs", bucket.url, part_retry_timeout=0)
        with pytest.raises(StorageUnavailable, match="incomplete part"):
            run_and_close(adapter, save_bytes(adapter, bytes(9 * MIB)))


class TestAzure(AdapterContract):
    @pytest.fixture
    def container(self, azurite, monkeypatch):
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string)
        service = BlobServiceClient.from_connection_string(azurite.connection_string)
        return service.create_container(f"container-{secrets.token_hex(4)}")

    @pytest.fixture
    def adapter(self, container):
        return FsspecAdapter(f"az://{container.container_name}/novo")

    @pytest.mark.parametrize("size", SIZES)
    def test_save_sets_content_type(self, container, make_harness, size):
        harness = make_harness(storage=f"az://{container.container_name}")
        assert harness.deliver(bytes(size), kind="url", filename="a.png").accepted
        assert [blob.content_settings.content_type for blob in container.list_blobs("run")] == ["image/png"]

    @pytest.mark.parametrize("size", [0, 10, 200])
    def test_read_start_returns_size_and_leading_bytes(self, adapter, size):
        assert read_prefix(adapter, b"x" * size, 100) == (size, b"x" * min(size, 100))

    @pytest.mark.parametrize(
        "options",
        [
            {"cpk": CustomerProvidedEncryptionKey("key", "hash")},
            {"standard_blob_tier": StandardBlobTier.ARCHIVE},
        ],
    )
    def test_save_unreadable_options_are_rejected(self, container, options):
        adapter = create_adapter_with_options(options, f"az://{container.container_name}")
        with pytest.raises(AdapterError, match="cannot be read back"):
            run_and_close(adapter, save_bytes(adapter, b"x"))
        assert list(container.list_blobs()) == []

    def test_save_concurrent_corrupt_upload_preserves_staged_block(self, container):
        limits = AdapterLimits(max_single_request_bytes=2 * MIB, part_bytes=2 * MIB, max_concurrent_parts=1)
        adapter = FsspecAdapter(f"az://{container.container_name}/novo", _limits=limits)
        block = b"r" * (2 * MIB)

        async def iter_with_concurrent_upload():
            yield block
            yield block  # With one concurrent part, the first is staged when this returns.
            with pytest.raises(ContentMismatch):
                await save_bytes(adapter, block * 3, chunks=iter_chunks(bytes(6 * MIB)))
            yield block

        key = run_and_close(adapter, save_bytes(adapter, block * 3, chunks=iter_with_concurrent_upload()))
        assert run_and_close(adapter, adapter.read(key, 0, 4)) == b"rrrr"

    def test_size_missing_container_raises_rejected(self, container):
        adapter = FsspecAdapter("az://no-such-container")
        with pytest.raises(StorageRejected, match="container does not exist"):
            run_and_close(adapter, adapter.size("key"))

    def test_location_long_form_sets_container_and_account(self, container, monkeypatch):
        accounts = []

        def record_call(**options):
            accounts.append(options["account_name"])
            return AzureBlobFileSystem(**options)

        monkeypatch.setattr("novo_adapters.backends.azure.AzureBlobFileSystem", record_call)
        adapter = FsspecAdapter(f"abfss://{container.container_name}@novo.dfs.core.windows.net/prefix")
        key = run_and_close(adapter, save_bytes(adapter, b"x"))
        assert accounts == ["novo"]
        assert list(container.list_blob_names()) == [f"prefix/{key}"]

    def test_doctor_exit_writes_no_stderr(self, container, cli):
        result = cli("doctor", env=to_environment(secret="s", storage=f"az://{container.container_name}"))
        assert result.stderr == ""


class TestSftp(AdapterContract):
    large_bytes = 5 * MIB

    @pytest.fixture
    def adapter(self, sftp):
        yield FsspecAdapter(sftp.location, **sftp.options)
        assert list_files(sftp.directory / "root/files/.novo-tmp") == []

    def test_check_unknown_host_key_is_rejected(self, sftp, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        with pytest.raises(StorageRejected, match="Host key is not trusted") as exc_info:
            asyncio.run(FsspecAdapter(sftp.location, client_keys=None, agent_path=None).check())
        assert "dummy" not in str(exc_info.value)

    def test_check_percent_encoded_password_succeeds(self, sftp):
        encoded = sftp.location.replace(":dummy@", ":d%75mmy@")
        assert encoded != sftp.location
        asyncio.run(FsspecAdapter(encoded, **sftp.options).check())

    def test_save_syncs_before_rename(self, sftp, monkeypatch):
        from sshfs.file import SSHFile

        directory = sftp.directory / "root/files/run"
        visible = []
        monkeypatch.setattr(SSHFile, "fsync", lambda file: visible.append((directory / "file.nra_synced.bin").exists()))
        adapter = FsspecAdapter(sftp.location, **sftp.options)
        assert run_and_close(adapter, save_bytes(adapter, b"x", "synced")) == "run/file.nra_synced.bin"
        assert visible == [False]

    def test_save_after_server_restart_reconnects(self, make_harness):
        with SftpServer() as server:
            harness = make_harness(storage=server.location, storage_options=server.options)
            verdict = harness.deliver("before")
            server.stop()
            assert get_error(harness.open(verdict)) == (503, "storage_unavailable")
            server.start()
            assert (harness.deliver("after").status, harness.open(verdict).content) == (200, b"before")


class TestGeneral(AdapterContract):
    @pytest.fixture
    def adapter(self):
        return FsspecAdapter(f"memory://{secrets.token_hex(4)}")

    def test_save_compression_option_is_rejected(self):
        adapter = create_adapter_with_options({"compression": "gzip"}, "memory://compressed")
        with pytest.raises(AdapterError, match="cannot be read back"):
            run_and_close(adapter, save_bytes(adapter, b"x"))

    def test_check_non_durable_filesystem_raises(self, adapter):
        with pytest.raises(AdapterError, match="cannot keep files"):
            run_and_close(adapter, adapter.check())


def test_stream_digest_mismatch_withholds_full_last_chunk():
    # GCS commits with the last part, so that part must not be sent before verification.
    received = []

    async def read():
        artifact = create_artifact(b"r" * (4 * MIB), chunks=iter_chunks(bytes(4 * MIB)))
        async for chunk in artifact.stream():
            received.append(len(chunk))

    with pytest.raises(ContentMismatch):
        asyncio.run(read())
    assert sum(received) < 4 * MIB


def test_check_read_back_mismatch_raises(make_origin):
    bucket = make_origin(reply(), reply(body=b"other bytes"), reply(204))
    adapter = FsspecAdapter("s3://bucket", endpoint_url=bucket.url)
    with pytest.raises(StorageUnavailable, match="different content"):
        run_and_close(adapter, adapter.check())


def test_dependencies_private_names_exist():
    from gcsfs.core import GCSFileSystem
    from sshfs import SSHFileSystem

    without_retries = GCSFileSystem._request.__wrapped__
    assert not hasattr(without_retries, "__wrapped__")
    assert {"method", "path", "headers", "data"} <= inspect.signature(without_retries).parameters.keys()
    assert inspect.iscoroutinefunction(GCSFileSystem._get_object)
    assert SSHFileSystem._strip_protocol("sftp://me@host:22/srv/files") == "/srv/files"


@pytest.mark.parametrize(("url", "module", "extra"), [("gs://b", "gcsfs", "gcs"), ("az://c", "adlfs", "azure")])
def test_constructor_missing_extra_names_install_command(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(AdapterError, match=rf"pip install 'novo-receiver\[{extra}\]'"):
        FsspecAdapter(url)
