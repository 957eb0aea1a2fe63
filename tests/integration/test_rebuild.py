"""`ledger rebuild` recreates the rows from the stores."""

import json

import pytest
from azure.storage.blob import BlobServiceClient
from msgspec.structs import replace

from novo_adapters import FsspecAdapter, StorageAdapter, Stored, StoredFile
from novo_adapters.errors import StorageRejected
from novo_receiver import DeleteIncomplete, Placement, Refused
from novo_receiver.ledger import state
from tests.support.admin import delete_matching, rebuild_ledger
from tests.support.harness import list_files
from tests.support.ledgers import InMemoryLedger, replace_envelope
from tests.support.serve import write_env
from tests.support.stores import Azurite, GcsEmulator, build_bucket_options


@pytest.fixture
def new_ledger_url(tmp_path):
    """The URL of a ledger that does not exist yet."""
    return f"sqlite:///{tmp_path}/new.db"


def normalize_records(records):
    unmarked = [replace_envelope(record, is_rebuilt=False, duration_ms=None) for record in records]
    return {record.key: replace(record, owner="", received_at=0, updated_at=0) for record in unmarked}


class TenantUrlAdapter(FsspecAdapter):
    def key(self, artifact):
        return f"{artifact.sha256[:2]}/deep/{artifact.id}"

    def url(self, artifact, key):
        return f"https://cdn.example.com/{artifact.labels['tenant']}/{key}"


class OpaqueKeyAdapter(StorageAdapter):
    """A custom adapter whose keys are opaque."""

    def __init__(self):
        self.contents = {}
        self.after_listing = lambda: None

    async def save(self, artifact):
        key = str(hash(artifact.id))
        self.contents[key] = (await artifact.read(), artifact.description)
        return Stored(key=key)

    async def size(self, key):
        if key not in self.contents:
            raise FileNotFoundError(key)
        return len(self.contents[key][0])

    async def read(self, key, start, end):
        return self.contents[key][0][start:end]

    async def delete(self, key):
        self.contents.pop(key, None)

    async def files(self):
        for key, (data, description) in list(self.contents.items()):
            yield StoredFile(key=key, size=len(data), description=description, modified=1_700_000_000)
        self.after_listing()


async def label_from_content(artifact):
    return Placement(labels={"tenant": (await artifact.read()).decode()})


def assert_rebuild_restores_rows(make_harness, novo, new_ledger, **settings):
    original = make_harness(public_url="https://files.example.com", **settings)
    deliveries = [novo.delivery("acme"), novo.delivery(b"globex", filename="Q3 résumé.pdf")]
    verdicts = [original.send(delivery) for delivery in deliveries]
    harness = make_harness(public_url="https://files.example.com", ledger=new_ledger, **settings)

    result = rebuild_ledger(harness, with_labels=True)
    assert result.added == 2
    assert result.without_labels == 0
    assert result.problems == []
    rows = harness.records()
    assert normalize_records(rows) == normalize_records(original.records())
    assert [harness.send(delivery).body for delivery in deliveries] == [verdict.body for verdict in verdicts]
    assert rebuild_ledger(harness).added == 0
    assert harness.records() == rows
    assert delete_matching(harness) == 2
    return rows


def test_rebuild_directory_store_restores_rows(make_harness, novo, ledger_url, tmp_path):
    assert_rebuild_restores_rows(make_harness, novo, ledger_url)
    assert list_files(tmp_path / "files") == []


def test_rebuild_custom_ledger_restores_rows(make_harness, novo):
    assert_rebuild_restores_rows(make_harness, novo, InMemoryLedger())


def test_rebuild_with_labels_restores_labels_and_adapter_url(make_harness, novo, new_ledger_url, tmp_path):
    rows = assert_rebuild_restores_rows(
        make_harness, novo, new_ledger_url, storage=TenantUrlAdapter(tmp_path / "files"), before_save=label_from_content
    )
    assert {row.url.split("/")[3] for row in rows} == {"acme", "globex"}


def test_rebuild_custom_adapter_restores_rows(make_harness, novo, new_ledger_url):
    rows = assert_rebuild_restores_rows(make_harness, novo, new_ledger_url, storage=OpaqueKeyAdapter())
    assert {row.received_at for row in rows} == {1_700_000_000}


def test_rebuild_hook_refuses_leaves_labels_unknown(harness, make_harness, new_ledger_url):
    def refuse(artifact):
        raise Refused("no")

    harness.deliver("x")
    rebuilt = make_harness(ledger=new_ledger_url, before_save=refuse)
    assert rebuild_ledger(rebuilt, with_labels=True).without_labels == 1
    with pytest.raises(DeleteIncomplete, match="cannot be evaluated"):
        delete_matching(rebuilt, labels={"tenant": "acme"})


@pytest.mark.parametrize("second_location", ["another store", "another key"])
def test_rebuild_second_copy_gets_separate_row(harness, make_harness, novo, new_ledger_url, tmp_path, second_location):
    class FlatKeyAdapter(FsspecAdapter):
        def key(self, artifact):
            return artifact.id

    delivery = novo.delivery("x")
    harness.send(delivery)
    other = tmp_path / "other" if second_location == "another store" else FlatKeyAdapter(tmp_path / "files")
    make_harness(storage=other, ledger=InMemoryLedger()).send(delivery)
    (tmp_path / "other").mkdir(exist_ok=True)

    rebuilt = make_harness(ledger=new_ledger_url, stores={"other": tmp_path / "other"})
    assert [rebuild_ledger(rebuilt).added, rebuild_ledger(rebuilt).added] == [2, 0]
    assert delete_matching(rebuilt) == 2
    assert list_files(tmp_path / "files") + list_files(tmp_path / "other") == []


def test_rebuild_nested_stores_assigns_inner_store(make_harness, novo, new_ledger_url, tmp_path):
    stores = {"eu": tmp_path / "files/eu"}
    assert_rebuild_restores_rows(
        make_harness, novo, new_ledger_url, stores=stores, before_save=lambda artifact: Placement(store="eu")
    )


def test_rebuild_concurrently_deleted_file_adds_no_row(make_harness, new_ledger_url):
    adapter = OpaqueKeyAdapter()
    make_harness(storage=adapter).deliver("x")
    adapter.after_listing = adapter.contents.clear
    harness = make_harness(storage=adapter, ledger=new_ledger_url)
    assert rebuild_ledger(harness).added == 0
    assert harness.records() == []


def test_rebuild_file_without_description_derives_fields(harness, make_harness, new_ledger_url, tmp_path):
    verdict = harness.deliver(b"%PDF", filename="report.pdf")
    [before] = harness.records()
    copied_file = tmp_path / "plain" / before.storage_key
    copied_file.parent.mkdir(parents=True)
    copied_file.write_bytes(b"%PDF")
    (tmp_path / "plain/holiday.jpg").write_bytes(b"not ours")

    rebuilt = make_harness(storage=tmp_path / "plain", ledger=new_ledger_url, before_save=label_from_content)
    assert rebuild_ledger(rebuilt, with_labels=True).without_description == 1
    [row] = rebuilt.records()
    for name in ("artifact_id", "run_id", "filename", "media_type", "size", "sha256"):
        assert getattr(row, name) == getattr(before, name)
    assert row.thread_id is None
    assert state.from_record(row).labels is None
    assert row.received_at == pytest.approx(copied_file.stat().st_mtime)
    assert row.url.removeprefix(rebuilt.url) == verdict.answer["url"].removeprefix(harness.url)
    with pytest.raises(DeleteIncomplete, match="cannot be evaluated"):
        delete_matching(rebuilt)


@pytest.mark.parametrize("description", ["none", "shortened"])
def test_delete_by_request_id_rebuilt_row_without_id_is_incomplete(
    make_harness, novo, new_ledger_url, monkeypatch, description
):
    monkeypatch.setattr("novo_receiver.protocol.description.MAX_CHARACTERS", 0 if description == "none" else 450)
    delivery = novo.delivery("x", threadId="mine")
    delivery.request_id = "req_" + "x" * 150
    make_harness().send(delivery)
    rebuilt = make_harness(ledger=new_ledger_url)
    assert rebuild_ledger(rebuilt).without_description == (description == "none")
    for filters in ({}, {"thread_id": "mine"}):
        with pytest.raises(DeleteIncomplete, match=r"cannot be evaluated.*: 1"):
            delete_matching(rebuilt, request_id=delivery.request_id, **filters)
    assert delete_matching(rebuilt, request_id=delivery.request_id, run_id="another") == 0


def test_rebuild_unreadable_file_is_reported_and_store_stays_unverified(make_harness, new_ledger_url, tmp_path):
    class UnreadableAdapter(FsspecAdapter):
        async def read(self, key, start, end):
            raise StorageRejected("denied")

    (tmp_path / "files").mkdir()
    (tmp_path / "files" / f"nra_{'a' * 24}.txt").write_text("x")
    harness = make_harness(storage=UnreadableAdapter(tmp_path / "files"), ledger=new_ledger_url)
    [problem] = rebuild_ledger(harness).problems
    assert "a.txt got no row" in problem
    with pytest.raises(DeleteIncomplete, match="ledger rebuild"):
        delete_matching(harness)


def test_rebuild_command_new_ledger_prints_counts(harness, cli, new_ledger_url, tmp_path):
    harness.deliver("x")
    write_env(tmp_path, **{**harness.settings, "ledger": new_ledger_url})
    assert cli("ledger", "rebuild", "--dry-run").stdout == "Files listed: 1. Files with no row: 1.\n"
    assert cli("ledger", "rebuild").stdout == (
        "Files listed: 1. Rows added: 1.\nRows whose labels are not known, "
        "because neither --app nor NOVO_RECEIVER_BEFORE_SAVE_URL gave a before_save hook: 1.\n"
    )


def test_rebuild_command_unlistable_store_is_reported(harness, cli, new_ledger_url, tmp_path):
    harness.deliver("x")
    write_env(tmp_path, **{**harness.settings, "ledger": new_ledger_url})
    (tmp_path / "mine.py").write_text(
        "from novo_adapters import StorageAdapter\n"
        "from novo_receiver import Receiver\n"
        "class Unlistable(StorageAdapter):\n"
        "    def save(self, artifact): ...\n"
        "receiver = Receiver(stores={'unlistable': Unlistable()})\n"
    )
    result = cli("ledger", "rebuild", "--app", "mine:receiver", "--json", code=1)
    assert "stores['unlistable'] could not be listed" in result.stderr
    assert json.loads(result.stdout).items() >= {"added": 1, "without_labels": 1}.items()


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_rebuild_bucket_store_restores_rows(make_harness, novo, new_ledger_url, request, stack, scheme):
    bucket = "bucket"
    if scheme == "s3":
        server = request.getfixturevalue("s3")
        bucket = server.create_unique_bucket()
    elif scheme == "gs":
        server = stack.enter_context(GcsEmulator())
    else:
        server = stack.enter_context(Azurite())
        BlobServiceClient.from_connection_string(server.connection_string).create_container(bucket)
    storage = f"{scheme}://{bucket}/artifacts"
    assert_rebuild_restores_rows(
        make_harness, novo, new_ledger_url, storage=storage, storage_options=build_bucket_options(scheme, server.url)
    )
