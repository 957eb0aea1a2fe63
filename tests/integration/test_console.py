"""The console over plain HTTP: sessions, authorisation, and the page content for each delivery state."""

import asyncio
import re
import time

import pytest
from msgspec.structs import replace

from novo_adapters import StorageAdapter, Stored
from novo_receiver import Placement, Refused
from novo_receiver.errors import LedgerUnavailable
from novo_receiver.ledger import open_ledger
from tests.support.console import ADMIN, READ, TOKENS, ConsoleClient, get_text
from tests.support.databases import execute
from tests.support.harness import http
from tests.support.ledgers import InMemoryLedger
from tests.support.processes import wait_until


@pytest.fixture
def harness(make_harness):
    return make_harness(**TOKENS)


def get_delivery_path(harness):
    return f"delivery?key={harness.records()[0].key}"


def test_console_without_token_returns_404(make_harness):
    harness = make_harness()
    for page in ("", "/", "/sign-in", "/console.css"):
        assert http.get(f"{harness.url}/console{page}").status_code == 404


def test_console_without_session_returns_401(harness):
    harness.deliver("private words", filename="private.txt", kind="base64")
    record = harness.records()[0]
    anonymous_client = ConsoleClient(harness, "a-wrong-token-that-is-long-enough-0123456789")
    assert (anonymous_client.sign_in_response.status_code, anonymous_client.cookie) == (401, "")
    for page in ("", "health", f"delivery?key={record.key}", f"file?key={record.key}", "delete?thread_id=x"):
        response = anonymous_client.get(page)
        assert (response.status_code, "private" in response.text) == (401, False)
    assert anonymous_client.post(f"delete?artifact_id={record.artifact_id}").status_code == 401
    assert len(harness.files) == 1


def test_session_cookie_excludes_token_and_is_secure_over_https(harness):
    http_cookie = ConsoleClient(harness).sign_in_response.headers["set-cookie"]
    assert re.fullmatch(r"novo_console_\w{8}=\d+\.\w{64}; HttpOnly; Max-Age=43200; SameSite=lax", http_cookie)
    https_headers = {"Origin": "https://files.example", "Sec-Fetch-Site": "same-origin"}
    assert ConsoleClient(harness).post("sign-in", https_headers, token=ADMIN).headers["set-cookie"].endswith("; Secure")


def test_session_on_other_replica_is_valid_until_token_removed(harness, make_harness):
    console_client = ConsoleClient(harness)
    other_token = "another-token-of-the-tests-0123456789"
    console_client.harness = make_harness(admin_token=[other_token, ADMIN])
    assert "Admin" in console_client.read()
    console_client.harness = make_harness(admin_token=other_token, read_token=ADMIN)
    assert "Read only" in console_client.read()
    console_client.harness = make_harness(admin_token=other_token, read_token=READ)
    assert console_client.get().status_code == 401


@pytest.mark.limits(console_session_ttl=-1)
def test_session_expired_or_forged_returns_401(harness):
    console_client = ConsoleClient(harness)
    assert console_client.get().status_code == 401
    signature = console_client.cookie.partition(".")[2]
    for forged in (f"{int(time.time()) + 999}.{signature}", signature, "x.y", ADMIN):
        console_client.cookie = f"novo_console={forged}"
        assert console_client.get().status_code == 401


def test_file_response_with_session_forbids_cross_origin_embedding(harness):
    harness.deliver("x")
    headers = ConsoleClient(harness).get(f"file?key={harness.records()[0].key}").headers
    assert headers["cross-origin-resource-policy"] == "same-origin"
    assert "frame-ancestors 'self'" in headers.get_list("content-security-policy")


def test_api_with_session_cookie_returns_401(harness):
    assert (
        http.get(f"{harness.url}/api/deliveries", headers={"Cookie": ConsoleClient(harness).cookie}).status_code == 401
    )


@pytest.mark.parametrize("target", ["https://other.example/", "//other.example", "./../api", ".//other.example", "/"])
def test_sign_in_external_next_url_redirects_to_root(harness, target):
    assert ConsoleClient(harness).post("sign-in", token=ADMIN, next=target).headers["location"] == "./"


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_post_cross_origin_returns_403(harness, headers):
    artifact_id = harness.deliver("x").answer["artifactId"]
    console_client = ConsoleClient(harness)
    assert console_client.post(f"delete?artifact_id={artifact_id}", headers).status_code == 403
    assert console_client.post("sign-in", headers, token=ADMIN).status_code == 403
    assert len(harness.files) == 1


def test_post_without_form_token_or_admin_role_returns_403(harness):
    page = f"delete?artifact_id={harness.deliver('x').answer['artifactId']}"
    assert ConsoleClient(harness).post(page, form_token="0" * 64).status_code == 403
    read_only_client = ConsoleClient(harness, READ)
    key = harness.records()[0].key
    for admin_page in (page, f"retry?key={key}", f"resend?key={key}"):
        assert read_only_client.post(admin_page).status_code == 403
    assert ConsoleClient(harness).get(page).status_code == 200
    assert len(harness.files) == 1


@pytest.mark.parametrize("query", ["", "thread_id=", "status=stored", "thread_id=thread_simulated&run_id=other"])
def test_delete_invalid_filter_deletes_nothing(harness, query):
    harness.deliver("x")
    assert ConsoleClient(harness).post(f"delete?{query}").status_code == 400
    assert len(harness.files) == 1


def test_delete_store_failure_shows_remaining(make_harness, faulty_adapter, short_timeouts):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    harness.deliver("x")
    faulty_adapter.refusals["delete"] = 10**9
    response = ConsoleClient(harness).delete("thread_id=thread_simulated")
    assert response.status_code == 409
    assert re.search(r"not complete Delete again.*This is left.*SlowDown", get_text(response))


def test_delivery_page_during_delete_hides_retry(make_harness, faulty_adapter, short_timeouts, no_background, tmp_path):
    harness = make_harness(storage=faulty_adapter, fallback=tmp_path / "fallback", **TOKENS)
    faulty_adapter.refuse_everything()
    harness.deliver("x")
    assert ConsoleClient(harness).delete("thread_id=thread_simulated").status_code == 409
    page = ConsoleClient(harness).read(get_delivery_path(harness))
    assert ("A delete has begun" in page, "Retry now" in page) == (True, False)
    assert "The delete has removed the response" in page


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("status=lost", "status: "),
        ("since=today", "since: "),
        ("label=tenant", "label: "),
        ("cursor=x", "cursor: "),
    ],
)
def test_list_page_invalid_filter_names_it_and_lists_nothing(harness, query, cause):
    harness.deliver("x", filename="listed.txt", kind="base64")
    response = ConsoleClient(harness).get(f"?{query}")
    assert (response.status_code, cause in response.text, "listed.txt" in response.text) == (400, True, False)


def test_search_shared_id_matches_every_id_field(harness):
    harness.deliver("x", filename="first.txt", kind="base64", runId="shared")
    harness.deliver("x", filename="second.txt", kind="base64", threadId="shared", runId="shared")
    harness.deliver("x", filename="third.txt", kind="base64", agentId="shared")
    harness.deliver("x", filename="other.txt", kind="base64")
    assert re.findall(r"\w+(?=\.txt)", ConsoleClient(harness).read("?q=+shared+")) == ["third", "second", "first"]


def test_preview_large_text_reads_only_prefix(make_harness, faulty_adapter):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    harness.deliver("€" * (7 * 2**20 // 3))
    ranges = []
    read = faulty_adapter.read
    faulty_adapter.read = lambda key, start, end: ranges.append((start, end)) or read(key, start, end)
    page = ConsoleClient(harness).read(get_delivery_path(harness))
    assert ranges == [(0, 65536)]
    assert (page.count("€"), "\ufffd" in page) == (65536 // 3, False)
    assert "This is the first 64 KiB of 7.0 MiB" in page


@pytest.mark.parametrize(
    ("content", "filename", "expected_text"),
    [
        (b"", "empty.txt", "This file is empty"),
        (b"\xef\xbb\xbfa\xffb", "odd.txt", "a\ufffdb"),
        (b"[" * 60_000, "unclosed.json", "[[[["),
        (b'["]",' * 40 + b"1" + b"]" * 40, "deep.json", '["]",["]",'),
        (b"," * 60_000, "wide.csv", ",,,,"),
        (b"n\n" + b"1234567\n" * 9000, "cut.csv", "1234567 This is the first 64 KiB"),
        (b"PK", "bundle.zip", "A browser cannot show this kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_preview_edge_case_content_renders(harness, content, filename, expected_text):
    harness.deliver(content, filename=filename)
    assert expected_text in ConsoleClient(harness).read(get_delivery_path(harness))


@pytest.mark.limits(preview_timeout=0.1)
def test_preview_store_timeout_still_renders_page(make_harness, faulty_adapter):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    harness.deliver("x")
    page = get_delivery_path(harness)
    faulty_adapter.silent = True
    assert "The file cannot be read just now: its store did not respond" in ConsoleClient(harness).read(page)
    faulty_adapter.silent = False


@pytest.mark.parametrize(("has_fallback", "expected_status"), [(True, "HTTP 200"), (False, "HTTP 503")])
def test_response_summary_after_retry_keeps_original_status(
    make_harness, faulty_adapter, short_timeouts, tmp_path, has_fallback, expected_status
):
    harness = make_harness(storage=faulty_adapter, fallback=tmp_path / "fallback" if has_fallback else None, **TOKENS)
    faulty_adapter.refuse_everything()
    harness.deliver("x")
    console_client = ConsoleClient(harness)
    wait_until(lambda: sum(error.count for error in harness.records()[0].errors) > 1)
    assert expected_status in console_client.read(get_delivery_path(harness))

    faulty_adapter.refusals.clear()
    wait_until(lambda: harness.records()[0].status == "stored")
    page = console_client.read(get_delivery_path(harness))
    assert expected_status in page
    assert ("The export failed, but the file was stored later" in page) is not has_fallback


def test_response_summary_after_successful_redelivery_shows_200(
    make_harness, faulty_adapter, short_timeouts, no_background
):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    delivery = harness.novo.delivery("x")
    faulty_adapter.refuse_everything()
    harness.send(delivery)
    console_client = ConsoleClient(harness)
    response = console_client.post(f"retry?key={harness.records()[0].key}")
    assert "The retry failed" in get_text(console_client.follow(response))
    faulty_adapter.refusals.clear()
    assert harness.send(delivery).accepted
    page = ConsoleClient(harness).read(get_delivery_path(harness))
    assert ("HTTP 200" in page, "The store could not be used" in page, "export failed" in page) == (True, True, False)


def test_response_summary_expired_lease_shows_no_response(make_harness, no_background, monkeypatch):
    harness = make_harness(**TOKENS)
    harness.deliver("x")

    async def mark_record_working():
        ledger = open_ledger(harness.settings["ledger"])
        await ledger.delete([record.key])
        await ledger.put([replace(record, status="working", answer=None)])
        await ledger.aclose()

    [record] = harness.records()
    asyncio.run(mark_record_working())
    assert "Novo is still waiting" in ConsoleClient(harness).read(get_delivery_path(harness))
    execute(harness.settings["ledger"], "UPDATE novo_deliveries SET updated_at = updated_at - 11")
    page = ConsoleClient(harness).read(get_delivery_path(harness))
    assert "The receiver stopped in the middle of this delivery" in page
    assert "Nothing: the connection ended without a response" in page


def test_response_summary_rebuilt_record_is_unknown(harness, make_harness, tmp_path):
    harness.deliver("x")
    placement = Placement(labels={"tenant": "acme"})
    rebuilt = make_harness(ledger=f"sqlite:///{tmp_path}/rebuilt.db", before_save=lambda artifact: placement, **TOKENS)
    rebuilt.run(lambda deliveries: rebuilt.receiver._components.rebuilder.run(with_labels=True))
    assert rebuilt.records()[0].labels == {"tenant": "acme"}
    page = ConsoleClient(rebuilt).read(get_delivery_path(rebuilt))
    assert "This is not known, because the record was rebuilt" in page
    assert ("HTTP 200" in page, "no failed attempt" in page) == (False, False)


def test_response_summary_held_delivery_missing_from_ledger_shows_no_failure(
    make_harness, faulty_adapter, short_timeouts, tmp_path
):
    settings = {"storage": faulty_adapter, "fallback": tmp_path / "fallback", **TOKENS}
    first = make_harness(**settings)
    faulty_adapter.refuse_everything()
    assert first.deliver("x").accepted
    first.server.close()

    harness = make_harness(ledger=f"sqlite:///{tmp_path}/new.db", **settings)
    console_client = ConsoleClient(harness)
    wait_until(harness.records)
    held_page = console_client.read(get_delivery_path(harness))
    faulty_adapter.refusals.clear()
    wait_until(lambda: harness.records()[0].status == "stored")
    for page in (held_page, console_client.read(get_delivery_path(harness)), console_client.read()):
        assert not re.search(r"HTTP 5|export (had )?failed", page)
    assert "the ledger missed the end of this delivery" in held_page


def test_delivery_page_missing_file_hides_download(harness):
    harness.deliver("x")
    harness.files[0].unlink()
    page = ConsoleClient(harness).read(get_delivery_path(harness))
    assert "cannot be opened from here: the delivery's file is not in its store" in page
    assert "Download" not in page


def test_delivery_page_write_only_store_shows_only_adapter_url(make_harness):
    class Drive(StorageAdapter):
        async def save(self, artifact):
            await artifact.read()
            return Stored(key=artifact.id, url="https://drive.example/file")

    harness = make_harness(storage=Drive(), ledger=InMemoryLedger(), **TOKENS)
    harness.deliver("x")
    response = ConsoleClient(harness).get(get_delivery_path(harness))
    assert "cannot be opened from here: Drive cannot read files back" in get_text(response)
    assert 'value="https://drive.example/file"' in response.text
    assert not re.search(r"Download|Make link", response.text)


def test_delivery_page_refused_delivery_hides_retry(make_harness):
    def raise_error(artifact):
        raise Refused("no videos")

    harness = make_harness(before_save=raise_error, **TOKENS)
    harness.deliver("x")
    page = ConsoleClient(harness).read(get_delivery_path(harness))
    assert re.search(r"will not try again.*A hook refused the file.*no videos.*HTTP 422", page)
    assert "Retry now" not in page


def test_health_page_ledger_outage_still_renders(make_harness, tmp_path):
    ledger = open_ledger(f"sqlite:///{tmp_path}/ledger.db")
    harness = make_harness(ledger=ledger, **TOKENS)
    console_client = ConsoleClient(harness)

    async def raise_error(*arguments):
        raise LedgerUnavailable("the disk is gone")

    ledger.fetch = ledger.execute = raise_error
    assert re.search(r"Ledger Unavailable.*the disk is gone.*This is not known", console_client.read("health"))
    assert console_client.get().status_code == 503


def test_health_page_many_rejections_keeps_every_cause(harness):
    harness.novo.send(harness.novo.delivery("x"), harness.endpoint, secret="wrong")
    harness.novo.send(harness.novo.delivery("x"), f"{harness.url}/results")
    first = harness.novo.delivery("x")
    harness.send(first)
    harness.post(harness.novo.delivery("y").body, first.request_id)
    for number in range(30):
        http.post(harness.endpoint, headers={"Novo-Request-Id": f"flood_{number}_" + "x" * 5000})
    http.get(f"{harness.url}/favicon.ico")

    page = ConsoleClient(harness).read("health")
    assert "The request had no signature 30 requests" in page
    assert re.findall(r"flood_(\d+)", page) == ["29", "28", "27", "26", "25"]
    assert "x" * 400 not in page
    for cause in ("The signature is wrong", "A delivery came to the wrong address", "came again with another file"):
        assert f"{cause} 1 request" in page
    assert len(harness.records()) == 1


def test_health_page_custom_adapter_omits_repr(make_harness):
    class Drive(StorageAdapter):
        def __repr__(self):
            return "Drive(password='hunter2')"

        async def save(self, artifact):
            return Stored(key=artifact.id)

    page = ConsoleClient(make_harness(storage=Drive(), **TOKENS)).read("health")
    assert "Store “default” Available Drive" in page
    assert "hunter2" not in page
