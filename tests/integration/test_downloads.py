import asyncio
import gzip
import logging
import re

import httpx
import pytest

from novo_receiver.client import NovoClient, NovoError
from novo_receiver.content.egress import is_public_address
from tests.support.downloads import DATA, create_export, reply_with_artifact
from tests.support.harness import get_error, list_files
from tests.support.origin import create_tls_context, endless, hang_up, reply, serve
from tests.support.proxy import forward


@pytest.fixture
def harness_without_api(make_harness):
    """No API, so the delivery's own URL is used."""
    return make_harness(api_url=None, download_hosts="127.0.0.1")


@pytest.mark.parametrize(
    "fault", [reply(429, headers={"Retry-After": 1}), reply(500), reply(503), hang_up], ids=["429", "500", "503", "cut"]
)
def test_download_on_transient_fault_is_retried(harness_without_api, novo, make_origin, fault):
    origin = make_origin(fault, fault, serve(DATA))
    assert harness_without_api.open(harness_without_api.send(create_export(novo, origin.url))).content == DATA


def test_download_on_stale_connection_reconnects(harness_without_api, novo, make_origin):
    origin = make_origin(serve(DATA), hang_up, serve(DATA))
    assert [harness_without_api.send(create_export(novo, origin.url)).status for _ in range(2)] == [200, 200]


def test_download_truncated_repeatedly_resumes_while_progressing(harness_without_api, novo, make_origin):
    origin = make_origin(serve(DATA, cut_after=20_000))
    assert harness_without_api.open(harness_without_api.send(create_export(novo, origin.url))).content == DATA
    range_headers = [request["headers"]["range"] for request in origin.requests]
    assert range_headers[0] is None
    assert range_headers[-1] == "bytes=280000-"


def test_download_with_range_ignored_skips_received_bytes(harness_without_api, novo, make_origin):
    origin = make_origin(serve(DATA, cut_after=100_001), serve(DATA, ranges=False))
    assert harness_without_api.open(harness_without_api.send(create_export(novo, origin.url))).content == DATA


def test_download_on_persistent_failure_returns_502_and_records_cause(harness_without_api, novo, make_origin):
    verdict = harness_without_api.send(create_export(novo, make_origin(reply(503)).url))
    assert get_error(verdict) == (502, "download_failed")
    assert "the server returned HTTP 503" in harness_without_api.records(status="failed")[0].error_message


@pytest.mark.limits(download_retry_timeout=0.5)
def test_download_with_retry_after_waits(harness_without_api, novo, make_origin):
    assert harness_without_api.send(
        create_export(novo, make_origin(reply(429, headers={"Retry-After": 1}), serve(DATA)).url)
    ).accepted
    throttled_origin = make_origin(reply(429, headers={"Retry-After": 1}))
    assert (
        harness_without_api.send(create_export(novo, throttled_origin.url)).status,
        len(throttled_origin.requests),
    ) == (502, 2)


def test_download_with_excessive_retry_after_fails_immediately(harness_without_api, novo, make_origin):
    origin = make_origin(reply(429, headers={"Retry-After": 3600}))
    assert (harness_without_api.send(create_export(novo, origin.url)).status, len(origin.requests)) == (502, 1)


@pytest.mark.limits(download_idle_timeout=2)
def test_download_when_stalled_times_out_and_resumes(harness_without_api, novo, make_origin):
    origin = make_origin(serve(DATA, cut_after=10, stall=True), serve(DATA))
    assert harness_without_api.send(create_export(novo, origin.url)).accepted
    assert origin.requests[1]["headers"]["range"] == "bytes=10-"


@pytest.mark.limits(download_idle_timeout=2)
def test_download_when_slow_but_progressing_does_not_time_out(harness_without_api, novo, make_origin):
    origin = make_origin(serve(b"slowly", pause=0.5))
    assert harness_without_api.send(create_export(novo, origin.url, b"slowly")).accepted
    assert len(origin.requests) == 1


@pytest.mark.parametrize("step", [serve(DATA[::-1]), serve(DATA[:-1]), endless], ids=["wrong", "short", "endless"])
def test_download_with_wrong_bytes_is_not_stored(harness_without_api, novo, make_origin, step):
    assert get_error(harness_without_api.send(create_export(novo, make_origin(step).url))) == (502, "download_failed")
    assert harness_without_api.files == []


def test_download_with_unrequested_gzip_is_decoded(harness_without_api, novo, make_origin):
    compressed = gzip.compress(DATA * 2 + bytes(5_000_000))
    origin = make_origin(reply(body=compressed, headers={"Content-Encoding": "gzip"}))
    for data in (gzip.decompress(compressed), compressed):
        assert harness_without_api.open(harness_without_api.send(create_export(novo, origin.url, data))).content == data
    assert harness_without_api.send(create_export(novo, origin.url, b"neither")).status == 502
    assert origin.requests[0]["headers"]["accept-encoding"] == "identity"


def test_download_with_expired_url_renews_it(make_harness, novo, make_origin):
    files = make_origin(serve(DATA, cut_after=5), reply(403), serve(DATA))
    api = make_origin(reply_with_artifact(f"{files.url}/first"), reply_with_artifact(f"{files.url}/second"))
    harness = make_harness(api_url=api.url, download_hosts="127.0.0.1")
    assert harness.send(create_export(novo, f"{files.url}/own")).accepted
    assert [request["path"] for request in files.requests] == ["/first", "/first", "/second"]


@pytest.mark.parametrize(
    ("fallback_step", "status"), [(serve(DATA), 200), (reply(404), 502)], ids=["works", "fails too"]
)
def test_download_when_api_url_fails_uses_delivery_url(make_harness, novo, make_origin, events, fallback_step, status):
    files = make_origin(fallback_step)
    harness = make_harness(
        api_url=make_origin(reply_with_artifact(make_origin(reply(404)).url)).url, download_hosts="127.0.0.1"
    )
    verdict = harness.send(create_export(novo, files.url))
    assert (verdict.status, len(files.requests)) == (status, 1)
    assert "404" in events("api_fallback")[0]["cause"]


def test_api_key_is_sent_only_to_api(make_harness, novo, make_origin):
    file_origin, api = make_origin(serve(DATA)), make_origin()
    api.steps = [reply(500), reply_with_artifact(f"{api.url}/file"), reply(302, headers={"Location": file_origin.url})]
    assert make_harness(api_url=api.url, download_hosts="127.0.0.1").send(create_export(novo, api.url)).accepted
    sent = [request["headers"]["authorization"] for request in api.requests + file_origin.requests]
    assert sent == [f"Bearer {novo.api_key}"] * 2 + [None] * 2


@pytest.mark.parametrize("failure", [reply(503), reply(401), reply(body=b"<html>")], ids=["503", "401", "html"])
def test_download_when_api_fails_uses_delivery_url(make_harness, novo, make_origin, events, failure):
    harness = make_harness(api_url=make_origin(failure).url, download_hosts="127.0.0.1")
    assert harness.deliver(DATA, kind="url").accepted
    assert "Novo's API" in events("api_fallback")[0]["cause"]


@pytest.mark.parametrize("client", [None, httpx.AsyncClient], ids=["default client", "custom client"])
def test_url_token_is_absent_from_logs_errors_and_records(make_harness, novo, make_origin, caplog, client):
    caplog.set_level(logging.DEBUG)
    harness = make_harness(api_url=None, download_hosts="127.0.0.1", http_client=client and client())
    redirect = reply(302, headers={"Location": "/next?token=CANARY"})
    invalid = reply(302, headers={"Location": "http://[/?token=CANARY"})
    for steps in ([serve(DATA)], [reply(403)], [redirect, serve(DATA)], [redirect], [invalid, reply(404)]):
        delivery = create_export(novo, f"{make_origin(*steps).url}/?token=CANARY")
        delivery.fields["content"]["preview"] = {"at": ["https://novo.example/p?token=CANARY"]}
        verdict = harness.send(delivery)
        assert verdict.status in (200, 502)
        assert b"CANARY" not in verdict.body
    assert "download_failed" in caplog.text
    assert "CANARY" not in caplog.text
    assert not any(b"CANARY" in path.read_bytes() for path in list_files(harness.directory))


def test_log_filter_keeps_application_requests(harness, caplog):
    async def request():
        async with httpx.AsyncClient() as client:
            await client.get(f"{harness.url}/healthz")

    caplog.set_level(logging.INFO, "httpx")
    asyncio.run(request())
    assert "/healthz" in caplog.text


def test_is_public_address_rejects_private_ranges():
    private = "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 0.0.0.0 224.0.0.1 ::1 :: fd00::1"
    private += " fe80::1 fec0::1 ff0e::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:7f00:1:: ::10.0.0.1"
    assert [address for address in private.split() if is_public_address(address)] == []
    assert all(
        map(is_public_address, ["93.184.216.34", "2606:2800:220:1::", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"])
    )


@pytest.mark.parametrize("route", ["direct", "proxy", "own client"])
def test_download_from_private_address_is_blocked(make_harness, novo, make_origin, monkeypatch, route):
    private_origin, proxy, api = make_origin(serve(DATA)), make_origin(reply(502)), make_origin()
    if route == "proxy":
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    harness = make_harness(api_url=api.url, http_client=httpx.AsyncClient() if route == "own client" else None)
    for target in ("http://127.0.0.1", "https://127.0.0.1", "https://localhost", "https://[::ffff:127.0.0.1]"):
        url = f"{target}:{private_origin.port}/"
        for steps in (
            [reply_with_artifact(url)],
            [reply_with_artifact(f"{api.url}/hop"), reply(307, headers={"Location": url})],
        ):
            api.steps = steps
            verdict = harness.send(create_export(novo, url))
            assert "NOVO_RECEIVER_DOWNLOAD_HOSTS" in verdict.answer["error"]["message"]
    assert (private_origin.connections, proxy.connections) == (0, 0)


def test_download_from_allowed_host_uses_proxy(make_harness, novo, make_origin, monkeypatch):
    private_origin, proxy = make_origin(serve(DATA)), make_origin(reply(403))
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    harness = make_harness(api_url=None, download_hosts="localhost")
    assert harness.send(create_export(novo, f"https://localhost:{private_origin.port}/")).status == 502
    assert (proxy.requests[0]["path"], private_origin.connections) == (f"localhost:{private_origin.port}", 0)


@pytest.mark.parametrize(
    "url",
    ["file:///etc/hostname", "not a url", "https://", "http://127.0.0.1:x/", "http://127.0.0.1:99999/", "https://\0"],
)
def test_download_with_invalid_url_returns_502(harness_without_api, novo, url):
    assert get_error(harness_without_api.send(create_export(novo, url))) == (502, "download_failed")


@pytest.fixture
def https_origin(make_origin, tmp_path):
    """Serves DATA under a self-signed certificate for 127.0.0.1, and counts its handshakes."""
    context = create_tls_context(tmp_path)
    origin = make_origin(serve(DATA), tls=context)
    origin.handshakes = []
    context.sni_callback = lambda *arguments: origin.handshakes.append(arguments)
    return origin


def test_download_with_ssl_cert_file_trusts_private_ca(harness_without_api, novo, https_origin, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    assert harness_without_api.open(harness_without_api.send(create_export(novo, https_origin.url))).content == DATA


def test_https_download_through_proxy_sends_password_only_to_proxy(
    make_harness, novo, make_origin, https_origin, tmp_path, monkeypatch
):
    proxy = make_origin(forward)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("https_proxy", f"user:p%40ss@127.0.0.1:{proxy.port}")
    harness = make_harness(api_url=None, download_hosts="127.0.0.1")
    assert harness.open(harness.send(create_export(novo, https_origin.url))).content == DATA
    assert proxy.requests[0]["headers"]["proxy-authorization"] == "Basic dXNlcjpwQHNz"  # user:p@ss
    assert not {"authorization", "proxy-authorization"} & set(map(str.lower, https_origin.requests[0]["headers"]))


@pytest.mark.parametrize("use_custom_client", [False, True], ids=["our client", "the user's client"])
@pytest.mark.parametrize(
    ("host", "cause"), [("127.0.0.1", "self.signed certificate"), ("localhost", "Hostname mismatch")]
)
def test_download_with_rejected_certificate_reports_cause_without_retry(
    make_harness, novo, https_origin, tmp_path, monkeypatch, host, cause, use_custom_client
):
    if host == "localhost":
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    harness = make_harness(
        api_url=None, download_hosts=host, http_client=httpx.AsyncClient() if use_custom_client else None
    )
    verdict = harness.send(create_export(novo, f"https://{host}:{https_origin.port}/file?token=CANARY"))
    assert get_error(verdict) == (502, "download_failed")
    message = verdict.answer["error"]["message"]
    assert re.search(f"certificate was refused: {cause}.*SSL_CERT_FILE", message)
    assert "CANARY" not in message
    assert len(https_origin.handshakes) == 1


def test_api_call_with_rejected_certificate_reports_cause_without_retry(https_origin):
    async def call():
        async with NovoClient(https_origin.url, "key") as client:
            await client.artifacts.get("art_1")

    with pytest.raises(NovoError, match=r"certificate was refused: self.signed certificate"):
        asyncio.run(call())
    assert len(https_origin.handshakes) == 1
