"""`before_save` over HTTP, and the `url`, `ref` and `metadata` that either form of the hook returns."""

import asyncio
import base64
import hashlib
import json
from dataclasses import replace

import jsonschema_rs
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from novo_adapters import FsspecAdapter, Ref
from novo_receiver import Placement, Receiver, SettingsError
from novo_receiver.concurrency import MAX_SLOTS
from novo_receiver.delivery.http_hook import MAX_RESPONSE_BYTES
from novo_receiver.errors import DeleteIncomplete
from tests.support.admin import delete_matching, rebuild_ledger, run_doctor
from tests.support.api import call_api
from tests.support.console import TOKENS
from tests.support.harness import get_error, list_files
from tests.support.origin import endless, hang_up, reply, serve
from tests.support.serve import to_environment

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes that sign hooks").decode()
OTHER_SECRET = "whsec_" + base64.b64encode(b"thirty-two other bytes, for list").decode()
URL = "https://app.example.com/files/7"
REF = {"kind": "document", "id": "7", "block": "[[block:drive:7]]"}
PLACEMENT = {"labels": {"tenant": "acme"}, "url": URL, "ref": REF, "metadata": {"row": [7]}}

pytestmark = pytest.mark.usefixtures("no_background")


@pytest.fixture
def backend(make_origin):
    return make_origin(reply(200, PLACEMENT))


def get_hook_settings(backend):
    return {"before_save_url": f"{backend.url}/hook?token=canary-token", "before_save_secret": SECRET}


def assert_has_placement(answer):
    assert answer["url"] == URL
    assert answer["ref"] == {**REF, "url": URL}
    assert answer["metadata"] == {"row": [7]}


def retry_delivery(harness):
    [record] = harness.records()
    return harness.run(lambda deliveries: deliveries.retry(record))


def test_http_hook_request_is_signed_with_each_secret(make_harness, backend):
    backend.steps = [reply(204)]
    harness = make_harness(before_save_url=backend.url, before_save_secret=f"{SECRET},{OTHER_SECRET}")
    verdict = harness.deliver(b"words", filename="a b.txt", threadId="t")
    assert harness.open(verdict).content == b"words"

    [request] = backend.requests
    Webhook(OTHER_SECRET).verify(request["body"], dict(request["headers"]))
    payload = Webhook(SECRET).verify(request["body"], dict(request["headers"]))
    assert payload["type"] == "delivery.before_save"
    data = payload["data"]
    assert data["artifact_id"] == verdict.answer["artifactId"]
    assert (data["name"], data["size"], data["thread_id"]) == ("a b.txt", 5, "t")
    assert data["sha256"] == hashlib.sha256(b"words").hexdigest()
    assert len(data) == 12


def test_http_hook_placement_sets_store_labels_and_response(make_harness, backend, tmp_path):
    backend.steps = [reply(200, {**PLACEMENT, "store": "eu", "refusal": None})]
    harness = make_harness(stores={"eu": tmp_path / "eu"}, **get_hook_settings(backend))
    assert_has_placement(harness.deliver(b"words").answer)
    [record] = harness.records()
    assert record.labels == {"tenant": "acme"}
    assert URL not in record.envelope
    assert [path.read_bytes() for path in list_files(tmp_path / "eu")] == [b"words"]


def test_http_hook_refusal_discards_file_and_keeps_labels(make_harness, backend):
    backend.steps = [reply(200, {"refusal": "over quota", "labels": {"tenant": "acme"}})]
    harness = make_harness(**get_hook_settings(backend))
    verdict = harness.deliver(b"words")
    assert get_error(verdict) == (422, "refused")
    assert verdict.answer["error"]["message"] == "over quota"
    [record] = harness.records()
    assert record.labels == {"tenant": "acme"}
    assert not record.held
    assert harness.files == []


@pytest.mark.parametrize(
    ("step", "expected_text"),
    [
        (reply(422, {"refusal": "no"}), "HTTP 422"),
        (reply(201, {}), "HTTP 201"),
        (reply(307, headers={"Location": "/other"}), "HTTP 307"),
        (reply(200), "not JSON"),
        (reply(200, b'{"url": "\xff"}'), "not JSON"),
        (reply(200, b'{"metadata": {"a": ' + b"[" * 100_000), "not JSON"),
        (reply(200, []), "Expected `object`"),
        (reply(200, b"{}".ljust(MAX_RESPONSE_BYTES + 1)), "256 KiB"),
        (endless, "256 KiB"),
        (reply(200, {"lables": {}}), "`lables`"),
        (reply(200, {"labels": {"tenant": 7}}), "$.labels"),
        (reply(200, {"refusal": True}), "$.refusal"),
        (reply(200, {"refusal": ""}), "`refusal`"),
        (reply(200, {"refusal": "no", "store": "default"}), "`store`"),
        (reply(200, {"store": "missing"}), "`store`: there is no store named 'missing'"),
        (reply(200, {"store": ""}), "`store`"),
        (reply(200, {"url": "/files/7"}), "`url`"),
        (reply(200, {"url": URL + "?X-Amz-Signature=1"}), "`url`"),
        (reply(200, {"ref": {"url": "javascript:1"}}), "`ref.url`"),
        (reply(200, {"ref": {"block": f"[a]({URL}?token=1)"}}), "`ref.block`"),
        (reply(200, {"ref": {"title": "a"}}), "$.ref"),
        (reply(200, {"metadata": {"a": "x" * 70_000}}), "`metadata`"),
    ],
)
def test_http_hook_invalid_response_names_cause_and_holds_file(make_harness, backend, step, expected_text):
    backend.steps = [step, reply(200, PLACEMENT)]
    harness = make_harness(**get_hook_settings(backend))
    verdict = harness.deliver(b"words")
    assert verdict.status == 500
    assert expected_text in verdict.answer["error"]["message"]
    assert b"canary" not in verdict.body
    assert harness.files == []

    assert_has_placement(json.loads(retry_delivery(harness).answer))
    assert [path.read_bytes() for path in harness.files] == [b"words"]


@pytest.mark.limits(http_hook_timeout=60, webhook_body_timeout=0.001)
def test_http_hook_transient_failures_are_retried(make_harness, backend):
    body = json.dumps(PLACEMENT).encode().ljust(MAX_RESPONSE_BYTES)
    backend.steps = [reply(503), hang_up, serve(body, cut_after=10), serve(body)]
    harness = make_harness(**get_hook_settings(backend))
    assert_has_placement(harness.deliver(b"words").answer)
    assert len(backend.requests) == 4
    assert len({request["headers"]["webhook-id"] for request in backend.requests}) == 1


@pytest.mark.parametrize("step", [reply(503), serve(b"{}", cut_after=1, stall=True)], ids=["5xx", "stalled_body"])
@pytest.mark.limits(http_hook_timeout=0.2)
def test_http_hook_timeout_holds_file(make_harness, backend, step):
    backend.steps = [step]
    harness = make_harness(**get_hook_settings(backend))
    verdict = harness.deliver(b"words")
    assert get_error(verdict) == (500, "internal_error")
    assert "did not succeed in 0.2 s" in verdict.answer["error"]["message"]
    assert harness.records()[0].held


def test_retry_command_without_hook_url_stores_nothing(make_harness, backend, cli, tmp_path, monkeypatch):
    backend.steps = [reply(404), reply(200, PLACEMENT)]
    monkeypatch.setenv("NOVO_RECEIVER_STORAGE", str(tmp_path / "shared"))
    harness = make_harness(storage=None, **get_hook_settings(backend))
    assert harness.deliver(b"words").status == 500
    settings = {**harness.settings, "storage": tmp_path / "shared"}

    settings_without_hook = {name: value for name, value in settings.items() if name != "before_save_url"}
    result = cli("deliveries", "retry", "--all", env=to_environment(**settings_without_hook), code=1)
    assert "NOVO_RECEIVER_BEFORE_SAVE_URL" in result.stderr
    assert list_files(tmp_path / "shared") == []

    cli("deliveries", "retry", "--all", env=to_environment(**settings))
    [record] = harness.records()
    assert (record.status, record.url, record.labels) == ("stored", URL, {"tenant": "acme"})


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"before_save": lambda artifact: None}, "both set"),
        ({"before_save_secret": None}, "needs NOVO_RECEIVER_BEFORE_SAVE_SECRET"),
        ({"before_save_secret": "plain"}, "NOVO_RECEIVER_BEFORE_SAVE_SECRET: must be whsec_"),
        ({"before_save_url": "localhost/hook"}, "NOVO_RECEIVER_BEFORE_SAVE_URL: must be like"),
    ],
)
def test_http_hook_invalid_settings_raise(backend, tmp_path, settings, expected_text):
    with pytest.raises(SettingsError, match=expected_text):
        Receiver(secret="secret", storage=tmp_path, **(get_hook_settings(backend) | settings))


def test_http_hook_store_outage_acknowledges_with_placement(
    make_harness, backend, faulty_adapter, short_timeouts, tmp_path
):
    faulty_adapter.refusals = {"save": 10**9}
    harness = make_harness(storage=faulty_adapter, fallback=tmp_path / "fallback", **get_hook_settings(backend))
    assert_has_placement(harness.deliver(b"words").answer)
    assert harness.records()[0].status == "held"

    faulty_adapter.refusals = {}
    assert_has_placement(json.loads(retry_delivery(harness).answer))
    assert len(backend.requests) == 1


@pytest.mark.parametrize("is_ledger_lost", [False, True])
def test_pinned_retry_after_restart_uses_recorded_placement(
    make_harness, backend, faulty_adapter, short_timeouts, tmp_path, is_ledger_lost
):
    def raise_error(artifact, stored, answer):
        raise RuntimeError

    faulty_adapter.refusals = {"save": 10**9}
    settings = {"storage": faulty_adapter, "fallback": tmp_path / "fallback", **get_hook_settings(backend)}
    harness = make_harness(after_save=raise_error, **settings)
    assert harness.deliver(b"words").status == 500

    async def retry_held_file():
        async with Receiver(**harness.settings | restarted_settings) as receiver:
            await receiver._components.reconciler.import_held_files()
            [record] = await receiver.deliveries.list()
            return await receiver.deliveries.retry(record)

    faulty_adapter.refusals = {}
    restarted_settings = {"after_save": None}
    if is_ledger_lost:
        restarted_settings["ledger"] = f"sqlite:///{tmp_path}/new.db"
    assert_has_placement(json.loads(asyncio.run(retry_held_file()).answer))
    assert len(backend.requests) == 1


def test_placement_overrides_adapter_and_templates_but_not_after_save(make_harness, tmp_path):
    class ReferencingAdapter(FsspecAdapter):
        async def save(self, artifact):
            ref = Ref(kind="adapter", id="adapter", url="https://adapter.example.com/1", block="adapter")
            stored = await super().save(artifact)
            return replace(stored, url=ref.url, ref=ref, metadata={"a": "adapter", "b": "adapter", "c": "adapter"})

    harness = make_harness(
        storage=ReferencingAdapter(tmp_path / "files"),
        url_template="https://template.example.com/{artifact_id}",
        block_template="[[template:{artifact_id}]]",
        before_save=lambda artifact: Placement(url=URL, ref=Ref(id="7"), metadata={"b": "before", "c": "before"}),
        after_save=lambda artifact, stored, answer: answer.metadata.update(c="after"),
    )
    answer = harness.deliver(b"words").answer
    assert answer["url"] == URL
    assert answer["ref"] == {"kind": "adapter", "id": "7", "url": URL, "block": f"[[template:{answer['artifactId']}]]"}
    assert answer["metadata"] == {"a": "adapter", "b": "before", "c": "after"}


@pytest.mark.parametrize(
    ("name", "value"), [("url", 7), ("ref", {"id": "7"}), ("metadata", [7]), ("metadata", {"a": object()})]
)
def test_placement_invalid_field_is_named_and_file_is_held(make_harness, name, value):
    harness = make_harness(before_save=lambda artifact: Placement(labels={"tenant": "acme"}, **{name: value}))
    verdict = harness.deliver(b"words")
    assert get_error(verdict) == (500, "invalid_answer")
    assert f"`{name}`" in verdict.answer["error"]["message"]
    assert harness.files == []
    [record] = harness.records(labels={"tenant": "acme"})
    assert record.held


@pytest.mark.parametrize("response", [PLACEMENT, {"refusal": "over quota", "labels": {"tenant": "acme"}}])
def test_rebuild_command_takes_labels_from_http_hook(make_harness, backend, cli, tmp_path, response):
    backend.steps = [reply(200, PLACEMENT), reply(200, response)]
    harness = make_harness(**get_hook_settings(backend))
    harness.deliver(b"words")
    harness.settings["ledger"] = f"sqlite:///{tmp_path}/new.db"
    cli("ledger", "rebuild", env=to_environment(**harness.settings))
    [record] = harness.records()
    assert (record.status, record.labels) == ("stored", {"tenant": "acme"})
    assert (record.url == URL) is ("url" in response)


@pytest.mark.parametrize("options", [(), ("--app", "mine:receiver")], ids=["plain", "app"])
def test_rebuild_command_without_http_hook_makes_delete_by_label_incomplete(
    make_harness, backend, cli, tmp_path, options
):
    make_harness(**get_hook_settings(backend)).deliver(b"words")
    harness = make_harness(ledger=f"sqlite:///{tmp_path}/new.db")
    (tmp_path / "mine.py").write_text("from novo_receiver import Receiver\nreceiver = Receiver()\n")
    result = cli("ledger", "rebuild", *options, env=to_environment(**harness.settings))
    with pytest.raises(DeleteIncomplete, match="labels"):
        delete_matching(harness, labels={"tenant": "acme"})
    assert "NOVO_RECEIVER_BEFORE_SAVE_URL" in result.stdout


@pytest.mark.parametrize("status", [404, 503])
def test_rebuild_http_hook_failure_leaves_file_for_next_rebuild(make_harness, backend, tmp_path, status):
    make_harness(**get_hook_settings(backend)).deliver(b"words")
    settings = {"ledger": f"sqlite:///{tmp_path}/new.db", **get_hook_settings(backend)}
    backend.steps = [reply(status)]
    harness = make_harness(limits={"http_hook_timeout": 0.2}, **settings)
    [problem] = rebuild_ledger(harness, with_labels=True).problems
    assert "got no row" in problem
    assert "NOVO_RECEIVER_BEFORE_SAVE_URL" in problem
    assert harness.records() == []

    backend.steps = [reply(200, PLACEMENT)]
    harness = make_harness(**settings)
    assert rebuild_ledger(harness, with_labels=True).problems == []
    assert delete_matching(harness, labels={"tenant": "acme"}) == 1


def test_rebuild_consecutive_http_hook_failures_stop_store(make_harness, backend, tmp_path):
    original = make_harness()
    for index in range(MAX_SLOTS):
        original.deliver(f"file {index}")
    backend.steps = [reply(401)]
    harness = make_harness(ledger=f"sqlite:///{tmp_path}/new.db", **get_hook_settings(backend))
    assert "stopped: NOVO_RECEIVER_BEFORE_SAVE_URL" in rebuild_ledger(harness, with_labels=True).problems[-1]
    assert harness.records() == []


def test_rebuild_http_hook_refusal_without_labels_adds_row(make_harness, backend, tmp_path):
    make_harness().deliver(b"words")
    backend.steps = [reply(200, {"refusal": "unknown agent"})]
    harness = make_harness(ledger=f"sqlite:///{tmp_path}/new.db", **get_hook_settings(backend))
    result = rebuild_ledger(harness, with_labels=True)
    assert (result.added, result.without_labels, result.problems) == (1, 1, [])


def verify_signature(secret, status):
    def step(request):
        try:
            Webhook(secret).verify(request.body, dict(request.headers))
        except WebhookVerificationError:
            reply(401)(request)
        else:
            reply(status)(request)

    return step


@pytest.mark.parametrize(
    ("step", "expected_result", "expected_text"),
    [
        (verify_signature(SECRET, 204), "ok", "rejects a wrong one"),
        (verify_signature(SECRET, 400), "note", "accepts our signature"),
        (verify_signature(OTHER_SECRET, 204), "FAIL", "NOVO_RECEIVER_BEFORE_SAVE_SECRET"),
        (reply(204), "note", "accepts a wrong signature"),
        (reply(404), "FAIL", "HTTP 404"),
        (hang_up, "FAIL", "did not respond"),
    ],
)
def test_doctor_checks_http_hook_with_pings(backend, tmp_path, step, expected_result, expected_text):
    backend.steps = [step]
    ledger = f"sqlite:///{tmp_path}/ledger.db"
    findings = run_doctor(secret="secret", storage=tmp_path / "files", ledger=ledger, **get_hook_settings(backend))
    [finding] = [finding for finding in findings if finding.check == "before_save"]
    assert finding.result == expected_result
    assert expected_text in finding.detail
    assert "canary" not in finding.detail
    assert {json.loads(request["body"])["type"] for request in backend.requests} == {"doctor.ping"}


def test_openapi_webhooks_match_sent_requests(make_harness, make_origin, backend):
    async def send_events():
        async with Receiver(**harness.settings) as receiver:
            await receiver._components.events.send_due()

    def is_valid(body, description):
        schema = description["content"]["application/json"]["schema"]
        return jsonschema_rs.is_valid({**schema, "components": document["components"]}, body)

    backend.steps = [reply(200, PLACEMENT), reply(200, {"refusal": "no"}), reply(204)]
    event_backend = make_origin(reply(204))
    harness = make_harness(events_url=event_backend.url, events_secret=SECRET, **TOKENS, **get_hook_settings(backend))
    harness.deliver(b"stored")
    harness.deliver(b"refused")
    asyncio.run(send_events())
    delete_matching(harness)
    asyncio.run(send_events())
    run_doctor(**harness.settings)

    document = call_api(harness, "GET", "/openapi.json").json()
    webhooks = document["webhooks"]
    payloads = [json.loads(request["body"]) for request in backend.requests + event_backend.requests]
    assert {payload["type"] for payload in payloads} == webhooks.keys()
    for payload in payloads:
        request_body = webhooks[payload["type"]]["post"]["requestBody"]
        assert is_valid(payload, request_body)
        assert not is_valid(payload | {"data": {}}, request_body)
    hook_response = webhooks["delivery.before_save"]["post"]["responses"]["200"]
    assert is_valid(PLACEMENT, hook_response)
    assert not is_valid({"lables": {}}, hook_response)
