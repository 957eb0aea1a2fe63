"""A delete that succeeds leaves no data. If that cannot be verified, it raises `DeleteIncomplete`."""

import asyncio
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from datetime import UTC, datetime

import psycopg
import pytest
from msgspec.structs import replace

from novo_adapters import StorageAdapter, Stored
from novo_receiver import DeleteIncomplete, LedgerUnavailable, Placement
from novo_receiver.ledger import PAGE_SIZE, open_ledger
from tests.support.admin import THREAD_ID, delete_matching, rebuild_ledger, run_doctor
from tests.support.api import call_api
from tests.support.console import ADMIN
from tests.support.databases import execute
from tests.support.harness import list_files
from tests.support.ledgers import DownLedger, InMemoryLedger, WatchedLedger, replace_envelope
from tests.support.processes import wait_until


def label_by_agent(artifact):
    return Placement(labels={"tenant": artifact.origin.agent_id, "plan": "pro"})


class OpaqueKeyAdapter(StorageAdapter):
    """A custom adapter that generates its keys and has no `files` method."""

    def __init__(self):
        self.contents = {}
        self.failure_point = None

    async def save(self, artifact):
        if self.failure_point == "before saving":
            raise ConnectionError
        self.contents[str(hash(artifact.id))] = await artifact.read()
        if self.failure_point == "after saving":
            raise ConnectionError
        return Stored(key=str(hash(artifact.id)))

    def delete(self, key):
        self.contents.pop(key, None)


def create_ledger_failing_after_lease(url):
    def on_put(records):
        if any(record.status != "working" for record in records):
            raise LedgerUnavailable("down")

    return WatchedLedger(url, on_put=on_put)


@pytest.mark.parametrize("before_save", [None, label_by_agent])
def test_record_before_save_completes_has_storage_key(make_harness, faulty_adapter, before_save):
    harness = make_harness(storage=faulty_adapter, before_save=before_save)
    faulty_adapter.silent = "save"
    with ThreadPoolExecutor() as pool:
        verdict = pool.submit(harness.deliver, "x")
        wait_until(lambda: "save" in faulty_adapter.calls)
        [record] = harness.records()
        faulty_adapter.silent = False
    assert record.status == "working"
    assert record.storage_key in verdict.result().answer["url"]
    assert bool(record.labels) == bool(before_save)


@pytest.mark.parametrize("outage", ["from the start", "after the lease"])
def test_delete_journal_of_stopped_process_is_replayed(make_harness, tmp_path, outage, no_background):
    url = f"sqlite:///{tmp_path}/ledger.db"
    stopped = make_harness(
        ledger=DownLedger() if outage == "from the start" else create_ledger_failing_after_lease(url)
    )
    verdicts = [stopped.deliver("x", threadId=thread) for thread in (THREAD_ID, "another")]
    stopped.server.close()

    harness = make_harness()
    assert delete_matching(harness) == 1
    assert [harness.open(verdict).status_code for verdict in verdicts] == [404, 200]
    assert [record.answer.encode() for record in harness.records()] == [verdicts[1].body]
    assert list((tmp_path / "files").rglob("row-*")) == []


def test_journal_running_receiver_imports_entries(make_harness):
    verdict = make_harness(ledger=DownLedger()).deliver("x")
    harness = make_harness()
    assert wait_until(harness.records)[0].answer.encode() == verdict.body


def test_journal_ledger_down_entry_precedes_file(make_harness, faulty_adapter, tmp_path):
    harness = make_harness(storage=faulty_adapter, ledger=DownLedger())
    faulty_adapter.silent = "save"
    with ThreadPoolExecutor() as pool:
        pool.submit(harness.deliver, "x")
        wait_until(lambda: "save" in faulty_adapter.calls)
        journal_entries = list((tmp_path / "files").rglob("row-*"))
        faulty_adapter.silent = False
    assert len(journal_entries) == 1


def test_journal_custom_adapter_is_written_to_fallback(make_harness, tmp_path, no_background):
    adapter = OpaqueKeyAdapter()
    assert make_harness(storage=adapter, ledger=DownLedger(), fallback=tmp_path / "fallback").deliver("x").accepted
    assert delete_matching(make_harness(storage=adapter, fallback=tmp_path / "fallback")) == 1
    assert adapter.contents == {}


@pytest.mark.parametrize("traffic_since", [False, True])
def test_delete_new_ledger_with_unknown_files_is_incomplete(harness, make_harness, tmp_path, traffic_since):
    harness.deliver("old")
    assert delete_matching(harness, thread_id="nobody") == 0
    restarted = make_harness(ledger=f"sqlite:///{tmp_path}/new.db")
    if traffic_since:
        restarted.deliver("new")
    with pytest.raises(DeleteIncomplete, match=r"holds files that this ledger does not know.*ledger rebuild") as caught:
        delete_matching(restarted)
    assert caught.value.deleted == int(traffic_since)
    assert len(harness.files) == 1


def test_delete_store_written_by_other_ledger_is_incomplete(harness, make_harness, tmp_path):
    harness.deliver("ours")
    assert delete_matching(harness) == 1
    make_harness(ledger=f"sqlite:///{tmp_path}/other.db").deliver("theirs")
    with pytest.raises(DeleteIncomplete, match="ledger rebuild"):
        delete_matching(harness)


@pytest.mark.limits(clock_skew_margin=0, comparison_batch_size=PAGE_SIZE + 1)
def test_consistency_check_multiple_pages_matches_every_row(make_harness, ledger_url, no_background):
    """More than `PAGE_SIZE` rows with one timestamp. One row lists its file only in `earlier_files`."""
    harness = make_harness(ledger=ledger_url)
    harness.deliver("x")
    [template] = harness.records()
    storage_keys = [f"{template.storage_key}.{number}" for number in range(PAGE_SIZE + 2)]
    rows = [replace(template, key=storage_key, storage_key=storage_key) for storage_key in storage_keys]
    rows[0] = replace_envelope(replace(rows[0], storage_key="elsewhere"), earlier_files=(("default", storage_keys[0]),))

    async def add_rows():
        async with aclosing(open_ledger(ledger_url)) as ledger:
            await ledger.add(rows)

    asyncio.run(add_rows())
    for storage_key in storage_keys:
        (harness.directory / "files" / storage_key).touch()
    assert harness.run(lambda deliveries: deliveries.doubts()) == []


def test_consistency_check_dynamic_stores_opens_each_once(make_harness, tmp_path, no_background):
    opened_names = []

    def find_store(name):
        opened_names.append(name)
        return tmp_path / "tenants" / name

    def choose_store(artifact):
        return Placement(store=artifact.id)

    harness = make_harness(stores=find_store, before_save=choose_store, limits={"max_open_stores": 1})
    store_names = [harness.deliver("x").answer["artifactId"] for _ in range(3)]
    opened_names.clear()
    assert harness.run(lambda deliveries: deliveries.doubts()) == []
    assert sorted(opened_names) == sorted(store_names)


def test_delete_unrelated_files_and_nested_store_succeeds(make_harness, tmp_path):
    def choose_store(artifact):
        return Placement(store="inner") if artifact.kind == "export" else None

    harness = make_harness(stores={"inner": tmp_path / "files/inner"}, before_save=choose_store)
    assert harness.deliver("x").accepted
    assert harness.deliver(b"x").accepted
    (tmp_path / "files/README").touch()
    assert delete_matching(harness) == 2


@pytest.mark.parametrize("location", ["files/inner", "./files/../files/inner/", "file://{}/files/inner", "files"])
def test_overlapping_store_with_different_path_syntax_has_no_unknown_files(
    make_harness, tmp_path, monkeypatch, location
):
    monkeypatch.chdir(tmp_path)
    stores = {"inner": location.format(tmp_path)}
    harness = make_harness(stores=stores, before_save=lambda artifact: Placement(store="inner"))
    assert harness.deliver("x").accepted
    assert harness.run(lambda deliveries: deliveries.doubts()) == []
    rebuild_ledger(harness)
    assert [record.store for record in harness.records()] == ["inner"]
    assert delete_matching(harness) == 1
    assert harness.files == []


@pytest.mark.parametrize("kind", ["text", "url"])
@pytest.mark.parametrize("failure_point", ["before saving", "after saving"])
def test_delete_custom_adapter_with_unknown_key_is_incomplete(make_harness, failure_point, kind, no_background):
    adapter = OpaqueKeyAdapter()
    adapter.failure_point = failure_point
    harness = make_harness(storage=adapter)
    assert harness.deliver(b"x", kind=kind).status == 500
    if failure_point == "after saving":
        with pytest.raises(DeleteIncomplete, match="may have saved a file for nra_"):
            delete_matching(harness)
    assert delete_matching(harness, thread_id=THREAD_ID, missing_ok=failure_point == "after saving") == 1


@pytest.fixture
def unknown_key_harness(make_harness, no_background):
    """Has one delivery, which only a delete with `missing_ok` can remove."""
    adapter = OpaqueKeyAdapter()
    adapter.failure_point = "after saving"
    harness = make_harness(storage=adapter, admin_token=ADMIN)
    assert harness.deliver("x").status == 500
    return harness


def test_delete_error_for_api_names_operator_command(unknown_key_harness):
    [record] = unknown_key_harness.records()
    for path in (f"/deliveries?thread_id={THREAD_ID}", f"/deliveries/{record.artifact_id}"):
        response = call_api(unknown_key_harness, "DELETE", path)
        assert response.status_code == 409
        [problem] = response.json()["error"]["problems"]
        assert "have an operator repeat this delete with `novo-receiver deliveries delete --missing-ok`" in problem


def test_delete_error_for_python_names_argument(unknown_key_harness):
    records = unknown_key_harness.records()
    with pytest.raises(DeleteIncomplete, match="delete again with `missing_ok=True`"):
        unknown_key_harness.run(lambda deliveries: deliveries.delete(records))
    with pytest.raises(DeleteIncomplete, match="delete again with `missing_ok=True`"):
        delete_matching(unknown_key_harness)


@pytest.mark.parametrize("kind", ["text", "url"])
def test_lease_with_planned_key_needs_no_second_write_before_save(make_harness, tmp_path, kind, no_background):
    written = []
    harness = make_harness(ledger=WatchedLedger(f"sqlite:///{tmp_path}/watched.db", on_put=written.extend))
    assert harness.deliver(b"x", kind=kind).accepted
    assert [record.status for record in written] == ["working", "stored"]
    assert written[0].storage_key == written[1].storage_key


def test_delete_empty_ledger_and_unlistable_store_is_incomplete(make_harness):
    with pytest.raises(DeleteIncomplete, match="no `files` method"):
        delete_matching(make_harness(storage=OpaqueKeyAdapter()))


def test_delete_copy_from_earlier_attempt_is_removed(make_harness, novo, tmp_path, no_background):
    stores = iter(["first", "default"])
    hook_results = iter([0, 1])
    harness = make_harness(
        stores={"first": tmp_path / "first"},
        before_save=lambda artifact: Placement(store=next(stores)),
        after_save=lambda *_: 1 / next(hook_results),
    )
    delivery = novo.delivery("x")
    assert [harness.send(delivery).status for _ in range(2)] == [500, 200]
    assert delete_matching(harness) == 1
    assert [path for path in list_files(tmp_path) if "nra_" in path.name] == []


@pytest.mark.parametrize("finishes", [True, False])
@pytest.mark.limits(delete_batch_size=2)
def test_delete_in_flight_delivery_blocks_no_other_row(make_harness, monkeypatch, stack, finishes):
    def after_save(artifact, stored, answer):
        if artifact.kind == "export":
            released.wait(60)

    async def delete(deliveries):
        deleting = asyncio.create_task(deliveries.delete_matching(thread_id=THREAD_ID))
        await asyncio.to_thread(wait_until, lambda: len(harness.files) == 1)
        if finishes:
            released.set()
        return await deleting

    released = threading.Event()
    harness = make_harness(after_save=after_save, limits={"delete_lease_timeout": 30 if finishes else 0})
    assert all(harness.deliver("x").accepted for _ in range(5))
    pool = stack.enter_context(ThreadPoolExecutor())
    stack.callback(released.set)
    pool.submit(harness.deliver, b"in flight")
    wait_until(lambda: len(harness.files) == 6)
    if finishes:
        assert harness.run(delete) == 6
        assert harness.files == []
    else:
        with pytest.raises(DeleteIncomplete, match=f"{harness.records()[0].artifact_id}.*being stored") as caught:
            harness.run(delete)
        assert caught.value.deleted == 5


def test_delete_sqlite_ledger_leaves_no_filename_on_disk(make_harness):
    harness = make_harness(before_save=label_by_agent)

    def deliver(number):
        fields = (
            {"threadId": THREAD_ID, "agentId": "CANARY", "filename": "CANARY.txt"} if number % 2 else {"threadId": "b"}
        )
        return harness.deliver(bytes(number), **fields).accepted

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(deliver, range(400)))
    assert delete_matching(harness) == 200
    assert [path.name for path in list_files(harness.directory) if b"CANARY" in path.read_bytes()] == []


def test_delete_orphaned_postgres_parts_are_removed(make_harness, postgres):
    url = postgres.new_database()
    harness = make_harness(ledger=url)
    stored = harness.deliver("x").answer["artifactId"]
    without_row, arriving = (f"nra_{letter * 24}" for letter in "ab")
    for artifact_id, started in [(stored, time.time()), (without_row, 0), (arriving, time.time())]:
        execute(url, f"INSERT INTO novo_held_parts VALUES ('{artifact_id}_held', '{started:012.0f}-x', 0, 'x')")
    assert delete_matching(harness) == 1
    with psycopg.connect(url) as database:
        assert database.execute("SELECT name FROM novo_held_parts").fetchall() == [(f"{arriving}_held",)]


def test_delete_file_already_removed_succeeds(harness):
    harness.deliver("x")
    harness.files[0].unlink()
    assert delete_matching(harness) == 1


@pytest.mark.parametrize("filters", [{}, {"thread_id": ""}, {"labels": {}}, {"labels": {"tenant": None}}])
def test_delete_empty_filter_deletes_nothing(harness, filters):
    harness.deliver("x")
    with pytest.raises((TypeError, ValueError)):
        harness.run(lambda deliveries: deliveries.delete_matching(**filters))
    assert len(harness.files) == 1


@pytest.fixture(params=["sqlite", "postgres", "custom"])
def any_ledger(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return InMemoryLedger() if request.param == "custom" else f"sqlite:///{tmp_path}/ledger.db"


def test_labels_any_ledger_are_stored_and_filterable(make_harness, any_ledger):
    special_label = "a%'\"\\ 报"
    harness = make_harness(ledger=any_ledger, before_save=label_by_agent)
    for agent in ("north", special_label, "north"):
        harness.deliver("x", agentId=agent, runId=f"run_{len(agent)}")

    def list_tenants(**filters):
        return [record.labels["tenant"] for record in harness.records(**filters)]

    assert list_tenants(labels={"plan": "pro"}) == ["north", special_label, "north"]
    assert (
        list_tenants(labels={"plan": "pro", "tenant": special_label})
        == list_tenants(labels={"tenant": special_label}, thread_id=THREAD_ID)
        == [special_label]
    )
    assert list_tenants(labels={"tenant": "nort"}) == list_tenants(labels={"north": "tenant"}) == []
    assert delete_matching(harness, labels={"tenant": "north"}) == 2
    assert list_tenants(labels={"plan": "pro"}) == [special_label]
    assert len(harness.files) == 1


def test_delete_by_label_in_flight_unlabelled_row_succeeds(make_harness, stack):
    def before_save(artifact):
        released.wait(60)

    released = threading.Event()
    harness = make_harness(before_save=before_save)
    pool = stack.enter_context(ThreadPoolExecutor())
    stack.callback(released.set)
    pool.submit(harness.deliver, "x")
    wait_until(harness.records)
    assert delete_matching(harness, labels={"tenant": "north"}) == 0


@pytest.mark.limits(doctor_comparison_timeout=0)
def test_doctor_comparison_timeout_is_reported(harness):
    [finding] = [each for each in run_doctor(**harness.settings) if each.check == "known files"]
    assert finding.result == "note"
    assert finding.detail.startswith("not known") is True


def test_labels_non_string_values_are_converted(make_harness, ledger_url):
    harness = make_harness(
        ledger=ledger_url, before_save=lambda artifact: Placement(labels={"id": 7, "odd": "\0\ud83d"})
    )
    assert harness.deliver("x").accepted
    assert [record.labels for record in harness.records(labels={"id": "7"})] == [{"id": "7", "odd": "\0?"}]


def test_delete_indeterminate_rows_are_counted(make_harness, ledger_url):
    harness = make_harness(ledger=ledger_url, before_save=label_by_agent)
    for agent in ("old", "unknown"):
        harness.deliver("x", agentId=agent)
    execute(ledger_url, "UPDATE novo_deliveries SET envelope = NULL, labels = NULL")  # As release 0.1 writes them.
    execute(
        ledger_url, "UPDATE novo_deliveries SET content_kind = 'unknown', thread_id = NULL WHERE agent_id = 'unknown'"
    )
    upgraded = datetime.now(UTC)
    harness.deliver("x", agentId="north")

    for filters, count in [({"labels": {"tenant": "south"}}, 2), ({"thread_id": "nobody"}, 1)]:
        with pytest.raises(DeleteIncomplete) as caught:
            delete_matching(harness, **filters)
        assert re.search(f"cannot be evaluated.*: {count}", str(caught.value))
    assert delete_matching(harness, labels={"tenant": "north"}, since=upgraded) == 1


@pytest.mark.parametrize("repair", ["redelivery", "retry", "manual"])
def test_verify_damaged_file_is_marked_then_repaired(make_harness, any_ledger, novo, repair):
    harness = make_harness(ledger=any_ledger)
    delivery = novo.delivery(b"whole", kind="url")
    verdict = harness.send(delivery)
    harness.files[0].write_bytes(b"who")

    def verify():
        [record] = harness.records()
        return harness.run(lambda deliveries: deliveries.verify(record))

    assert verify().startswith("changed")
    [damaged] = harness.records(status="failed")
    if repair == "redelivery":
        assert harness.send(delivery).body == verdict.body
    elif repair == "retry":
        harness.run(lambda deliveries: deliveries.retry(damaged))
    else:
        harness.files[0].write_bytes(b"whole")
    assert verify() is None
    assert harness.open(verdict).content == b"whole"
    assert [(record.status, record.answer.encode()) for record in harness.records()] == [("stored", verdict.body)]


def test_verify_wrong_store_marks_nothing(harness, make_harness, tmp_path):
    harness.deliver("x")
    (tmp_path / "other/.novo-tmp").mkdir(parents=True)
    [record] = harness.records()
    assert make_harness(storage=tmp_path / "other").run(lambda deliveries: deliveries.verify(record)) == "missing"
    assert harness.records()[0].status == "stored"


def test_delete_before_store_directory_exists_allows_later_save(make_harness):
    harness = make_harness(max_artifact_bytes=1)
    assert harness.deliver("too large").status == 413
    records = harness.records()
    assert harness.run(lambda deliveries: deliveries.delete(records)) == 1
    assert harness.deliver("x").accepted


def test_consistency_check_same_key_in_other_store_reports_issue(make_harness, tmp_path):
    harness = make_harness(stores={"other": tmp_path / "other"})
    harness.deliver("x")
    shutil.copytree(tmp_path / "files", tmp_path / "other")
    assert ["stores['other']" in issue for issue in harness.run(lambda deliveries: deliveries.doubts())] == [True]


def test_delete_by_run_unknown_run_id_is_incomplete(harness):
    harness.deliver("x")
    execute(
        harness.settings["ledger"], "UPDATE novo_deliveries SET content_kind = 'unknown', thread_id = NULL, run_id = ''"
    )
    with pytest.raises(DeleteIncomplete, match="cannot be evaluated"):
        delete_matching(harness, run_id="run_1")
