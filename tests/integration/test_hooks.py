"""The hooks, and a `Receiver` embedded in another application."""

import asyncio
import subprocess
import sys
import threading

import httpx
import pytest
from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from starlette.middleware import Middleware

from novo_adapters import AdapterError, FsspecAdapter, Ref
from novo_receiver import Placement, Receiver, Refused, SettingsError
from novo_receiver.testing import LiveServer
from tests.support.harness import get_error, http, list_files
from tests.support.processes import wait_until


@pytest.fixture(params=["sync", "async"])
def wrap_hook(request):
    def as_async(function):
        async def wrapper(*arguments):
            return function(*arguments)

        return wrapper

    return as_async if request.param == "async" else lambda function: function


def test_before_save_refusal_downloads_and_stores_nothing(make_harness, novo, wrap_hook):
    def refuse(artifact):
        raise Refused("no videos")

    harness = make_harness(before_save=wrap_hook(refuse))
    downloads = novo.downloads
    verdict = harness.deliver(b"x", kind="url")
    assert verdict.status == 422
    assert verdict.answer == {"error": {"code": "refused", "message": "no videos"}}
    assert harness.files == []
    assert novo.downloads == downloads


@pytest.mark.parametrize("result", [False, "archive", Placement(store="unknown")])
def test_before_save_invalid_result_returns_500(make_harness, result):
    harness = make_harness(before_save=lambda artifact: result)
    assert harness.deliver("x").status == 500
    assert harness.files == []


def test_before_save_placement_sets_labels_and_store(make_harness, tmp_path, wrap_hook):
    class TenantKeyAdapter(FsspecAdapter):
        def key(self, artifact):
            return f"{artifact.labels['tenant']}/{artifact.id}"

    def choose_store(artifact):
        return Placement(store="cold", labels={"tenant": "north"}) if artifact.kind == "tool_result" else None

    def customize_response(artifact, stored, answer):
        answer.metadata = dict(artifact.labels)
        answer.ref = Ref(kind="archive", block=f"[[{stored.key}]]")

    harness = make_harness(
        stores={"cold": TenantKeyAdapter(tmp_path / "cold")},
        before_save=wrap_hook(choose_store),
        after_save=wrap_hook(customize_response),
    )
    text = harness.deliver("text")
    media = harness.deliver(b"media")
    artifact_id = text.answer["artifactId"]
    url = text.answer["url"]
    assert list_files(tmp_path / "cold") == [tmp_path / "cold/north" / artifact_id]
    assert text.answer["metadata"] == {"tenant": "north"}
    assert text.answer["ref"] == {"kind": "archive", "id": artifact_id, "url": url, "block": f"[[north/{artifact_id}]]"}
    assert harness.open(text).content == b"text"
    assert harness.open(media).content == b"media"
    assert len(harness.files) == 1


def test_after_save_repeats_until_success_and_skips_replay(make_harness, novo, wrap_hook):
    calls = []

    def record_call(artifact, stored, answer):
        calls.append(len(harness.files))
        if len(calls) == 1:
            raise ConnectionError

    harness = make_harness(after_save=wrap_hook(record_call))
    delivery = novo.delivery("x")
    assert harness.send(delivery).status == 500
    assert len(harness.files) == 1
    assert harness.records()[0].storage_key is not None
    assert [harness.send(delivery).status for _ in range(2)] == [200, 200]
    assert calls == [1, 1]


def test_on_failure_raises_original_error_is_returned(make_harness, wrap_hook, events):
    failures = []

    def on_failure(artifact, error):
        failures.append((artifact.filename, error.status, error.code))
        raise RuntimeError("the pager is down")

    harness = make_harness(on_failure=wrap_hook(on_failure))
    assert harness.deliver("fine").accepted
    assert get_error(harness.deliver(b"x", filename="a.txt", bytes=2)) == (422, "content_invalid")
    assert failures == [("a.txt", 422, "content_invalid")]
    assert "the pager is down" in events("on_failure_raised")[0]["traceback"]


def test_hook_inner_task_cancelled_fails_delivery(make_harness):
    async def wait_for_cancelled_work(artifact):
        work = asyncio.create_task(asyncio.sleep(1))
        work.cancel()
        await work

    harness = make_harness(before_save=wait_for_cancelled_work)
    assert get_error(harness.deliver("x")) == (500, "internal_error")
    assert [record.status for record in harness.records()] == ["failed"]


def test_allow_link_runs_only_after_signature_check(make_harness, wrap_hook):
    checked_keys = []

    def allow(request, key):
        checked_keys.append(key)
        return {"owner": True, "guest": False, "truthy": "no"}.get(request.headers.get("x-user"))

    harness = make_harness(allow_link=wrap_hook(allow))
    verdict = harness.deliver("x")
    unsigned = verdict.answer["url"].partition("?")[0]
    assert get_error(http.get(unsigned, headers={"x-user": "owner"})) == (403, "link_invalid")
    assert checked_keys == []
    users = ["owner", "guest", "truthy", "unknown"]
    assert [harness.open(verdict, headers={"x-user": user}).status_code for user in users] == [200, 403, 403, 403]
    assert set(checked_keys) == {harness.records()[0].storage_key}


def test_api_client_custom_auth_and_client_are_used(make_harness, novo):
    sent = []

    class BearerAuth(httpx.Auth):
        def auth_flow(self, request):
            request.headers["Authorization"] = f"Bearer {novo.api_key}"
            yield request

    async def record_request(request):
        sent.append((request.url.path.split("/")[1], "authorization" in request.headers))

    client = httpx.AsyncClient(event_hooks={"request": [record_request]}, auth=("their", "own"))
    assert make_harness(api_key=None, api_auth=BearerAuth(), http_client=client).deliver(b"x", kind="url").accepted
    assert sent == [("v1", True), ("downloads", False)]


def test_receiver_mounted_at_novo_takes_deliveries_only_below_its_prefix(make_harness, novo):
    def mount(receiver):
        app = FastAPI()
        app.mount("/novo", receiver)
        return app

    harness = make_harness(wrap=mount, prefix="/novo")
    assert novo.send(novo.delivery("x"), harness.endpoint).accepted
    assert novo.send(novo.delivery("y"), harness.endpoint.replace("/novo/novo/", "/novo/")).status == 404


@pytest.mark.parametrize("with_lifespan", [False, True])
def test_receiver_mounted_in_fastapi_stores_and_serves(make_harness, novo, with_lifespan):
    def mount(receiver):
        app = FastAPI(lifespan=receiver.lifespan if with_lifespan else None)
        app.mount("/hooks", receiver)
        return app

    harness = make_harness(wrap=mount, prefix="/hooks")
    assert harness.open(harness.deliver(b"data", kind="url")).content == b"data"
    assert novo.send(novo.delivery("x"), harness.endpoint + "/").accepted
    harness.server.close()
    assert (harness.directory / "ledger.db-wal").exists() != with_lifespan  # Closing the ledger removes it.


def test_receivers_same_process_share_no_state(novo, tmp_path):
    app = FastAPI()
    for name in "ab":
        app.mount(f"/{name}", Receiver(secret=name, storage=tmp_path / name, ledger=f"sqlite:///{tmp_path}/{name}.db"))
    with LiveServer() as server:
        server.start(app)
        delivery = novo.delivery("x")
        sends = [("a", "a"), ("b", "a"), ("b", "b")]
        statuses = [novo.send(delivery, f"{server.url}/{to}/novo/results", secret=key).status for to, key in sends]
    assert statuses == [200, 401, 200]
    assert [len(list_files(tmp_path / name)) for name in "ab"] == [1, 1]


def test_receiver_started_twice_stores_both_deliveries(novo, s3, tmp_path):
    bucket = s3.create_unique_bucket()
    receiver = Receiver(**novo.settings, **s3.settings(bucket), ledger=f"sqlite:///{tmp_path}/ledger.db")
    for _ in range(2):
        with LiveServer() as server:
            server.start(receiver)
            assert novo.send(novo.delivery(b"x", kind="url"), f"{server.url}/novo/results").accepted
    assert len(s3.keys(bucket)) == 2


def test_delivery_request_cancelled_completes(novo, tmp_path, events):
    async def main():
        async def cancel_the_request(artifact):
            request.cancel()

        ledger = f"sqlite:///{tmp_path}/ledger.db"
        receiver = Receiver(**novo.settings, storage=tmp_path / "files", ledger=ledger, before_save=cancel_the_request)
        delivery = novo.delivery("large " * 500_000)
        async with receiver, httpx.AsyncClient(transport=httpx.ASGITransport(receiver)) as client:
            headers = novo.headers(delivery, delivery.body)
            request = asyncio.create_task(client.post("http://x/novo/results", content=delivery.body, headers=headers))
            await asyncio.wait([request])
        return request.cancelled()

    assert asyncio.run(main())
    assert [path.stat().st_size for path in list_files(tmp_path / "files")] == [3_000_000]
    assert [(event["outcome"], event["status"]) for event in events()] == [("stored", 200)]


def test_import_configures_no_logging_and_adapters_are_independent():
    script = """
import logging, sys, novo_adapters, novo_adapters.testing
assert "novo_receiver" not in sys.modules
import novo_receiver, novo_receiver.testing
for name in novo_receiver.__all__: getattr(novo_receiver, name)
for logger in map(logging.getLogger, (None, "novo_receiver", "httpx")):
    assert not logger.handlers and not logger.filters
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_hook_wrong_signature_raises_settings_error(make_harness):
    with pytest.raises(SettingsError, match=r"after_save must be a function of \(artifact, stored, answer\)"):
        make_harness(after_save=lambda artifact, answer: None)


def test_hooks_read_artifact_get_content(make_harness):
    async def inspect(artifact):
        await artifact.read()
        raise Refused("quarantined")

    async def record_size(artifact, error):
        sizes.append(len(await artifact.read()))

    sizes = []
    harness = make_harness(before_save=inspect, on_failure=record_size)
    assert get_error(harness.deliver("x" * 1_000_000)) == (422, "refused")
    assert sizes == [1_000_000]
    assert get_error(harness.deliver("x", bytes=2)) == (422, "content_invalid")


def test_metrics_shared_registry_are_summed(make_harness):
    registry = CollectorRegistry()
    for harness in (make_harness(), make_harness()):
        harness.receiver.export_metrics(registry)
        harness.deliver("x")
    assert registry.get_sample_value("novo_receiver_deliveries_total", {"kind": "text", "outcome": "stored"}) == 2


def test_after_save_refusal_deletes_file(make_harness, wrap_hook):
    def refuse(artifact, stored, answer):
        raise Refused("a virus")

    harness = make_harness(after_save=wrap_hook(refuse))
    assert get_error(harness.deliver("x")) == (422, "refused")
    assert harness.files == []
    records = harness.records()
    harness.run(lambda deliveries: deliveries.delete(records))
    assert harness.records() == []


@pytest.mark.limits(on_failure_timeout=0.01)
def test_on_failure_slow_does_not_delay_response(make_harness):
    responded = threading.Event()
    wait_results = []
    harness = make_harness(on_failure=lambda artifact, error: wait_results.append(responded.wait(10)))
    assert harness.deliver("x", bytes=2).status == 422
    responded.set()
    assert wait_until(lambda: wait_results) == [True]


@pytest.mark.parametrize("is_stream_open", [False, True], ids=["new stream", "open stream"])
@pytest.mark.parametrize(("kind", "size"), [("text", 1000), ("text", 5_000_000), ("url", 5_000_000)])
def test_artifact_read_after_response_raises_adapter_error(make_harness, kind, size, is_stream_open):
    responded = threading.Event()
    tasks = []

    async def read_late(artifact, stream):
        await asyncio.to_thread(responded.wait, 30)
        return await anext(stream) if is_stream_open else await artifact.read()

    async def start_reading(artifact, stored, answer):
        stream = artifact.stream()
        if size > 1000:
            await anext(stream)
        tasks.append(asyncio.create_task(read_late(artifact, stream)))

    assert make_harness(after_save=start_reading).deliver("x" * size, kind=kind).accepted
    responded.set()
    wait_until(tasks[0].done)
    with pytest.raises(AdapterError, match="its delivery has ended"):
        tasks[0].result()


@pytest.mark.parametrize("added_later", [False, True])
def test_middleware_every_route_is_intercepted(make_harness, novo, added_later):
    paths = []

    def create_middleware(app):
        async def record_path(scope, receive, send):
            if scope["type"] == "http":
                paths.append(scope["path"])
            await app(scope, receive, send)

        return record_path

    def add_middleware(receiver):
        receiver.add_middleware(create_middleware)
        return receiver

    if added_later:
        harness = make_harness(wrap=add_middleware)
    else:
        harness = make_harness(middleware=[Middleware(create_middleware)])
    assert all(novo.send(novo.delivery("x"), harness.endpoint + slash).accepted for slash in ("", "/"))
    http.get(f"{harness.url}/healthz")
    assert paths == ["/novo/results", "/novo/results/", "/healthz"]


def test_after_save_returns_value_fails_delivery(make_harness, events):
    assert make_harness(after_save=lambda artifact, stored, answer: {"url": "x"}).deliver("x").status == 500
    assert "changes `answer` in place" in events()[0]["traceback"]
