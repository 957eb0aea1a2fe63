"""The names and types that links carry, links modified by chat clients, and links that expire."""

import html
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import pytest
from markdown_it import MarkdownIt

from novo_adapters import FsspecAdapter, StorageAdapter, Stored
from novo_receiver import DeliveryError, SettingsError
from novo_receiver.ledger.sqlite import SqliteLedger
from novo_receiver.protocol import links
from tests.support.harness import get_error, http
from tests.support.links import get_download_name

NAME = "Q3 report (final).pdf"
OCTET_STREAM = "application/octet-stream"
WEEK = 7 * 24 * 60 * 60


def get_block_text(verdict):
    opening, *texts, closing = MarkdownIt("js-default").parseInline(verdict.answer["ref"]["block"])[0].children
    assert (opening.type, closing.type) == ("link_open", "link_close")
    return "".join(token.content for token in texts)


def create_expiring_link(harness, record=None, expires_in=60, **options):
    record = record or harness.records()[0]
    return harness.run(lambda deliveries: deliveries.link(record, expires_in=expires_in, **options))


def raise_hook_error(artifact):
    raise RuntimeError("a bug")


@pytest.mark.parametrize(
    ("sent", "declared", "name", "expected_type", "expected_suffix"),
    [
        ("chart.svg", OCTET_STREAM, "chart.svg", "image/svg+xml", ".svg"),
        ("photo.AVIF", OCTET_STREAM, "photo.AVIF", "image/avif", ".AVIF"),
        ("a.odd", OCTET_STREAM, "a.odd", OCTET_STREAM, ".odd"),
        ("a.svg", "image/png", "a.svg", "image/png", ".svg"),
        (None, "audio/aac", "tool.aac", "audio/aac", ".bin"),
        (None, "image/avif", "tool.avif", "image/avif", ".bin"),
        (None, "image/heic", "tool.heic", "image/heic", ".bin"),
        (None, 'video/mp4; codecs="avc1.42E01E, a.2"', "tool.mp4", 'video/mp4; codecs="avc1.42E01E, a.2"', ".mp4"),
        (None, 'video/mp4; codecs="avc1', "tool.mp4", "video/mp4", ".mp4"),
    ],
)
def test_link_missing_type_or_extension_is_inferred(harness, sent, declared, name, expected_type, expected_suffix):
    response = harness.open(harness.deliver(b"x", filename=sent, media_type=declared, toolName="tool"))
    assert (get_download_name(response), response.headers["content-type"]) == (name, expected_type)
    assert harness.files[0].suffix == expected_suffix


def test_display_name_special_characters_are_preserved_or_sanitized(harness):
    names = {name: name for name in (NAME, "Dockerfile", "C++ & C#.zip", "📊.zip", "~~a~~ [b](c) R&se=1.txt")}
    names["../a\r\nb\x1b\u202efdp\U000e0041.exe"] = "a bfdp.exe"
    names["a.pdf" + " " * 99 + ".exe"] = "a.pdf .exe"
    names[".."] = "unnamed.txt"
    for sent, expected_name in names.items():
        verdict = harness.deliver(b"x", filename=sent, media_type="text/plain")
        [record] = harness.records(artifact_id=verdict.answer["artifactId"])
        assert [get_download_name(harness.open(verdict)), get_block_text(verdict), record.name] == [expected_name] * 3
        assert list(httpx.URL(record.url).params) in (["sig"], ["type", "sig"])


def test_display_name_too_long_keeps_extension(harness):
    assert get_download_name(harness.open(harness.deliver(b"x", filename="报" * 999 + ".pdf"))) == "报" * 82 + "….pdf"


def test_display_name_with_custom_artifact_id_is_resolved(make_harness):
    def after_save(artifact, stored, answer):
        answer.artifact_id = f"doc {artifact.size}"

    harness = make_harness(after_save=after_save)
    url = httpx.URL(harness.deliver(b"x", filename=NAME).answer["url"])
    harness.deliver(b"xx", filename="another's secret.pdf")
    assert get_download_name(http.get(url.copy_set_param("id", "doc 2"))) == "Q3_report_final.pdf"
    assert get_download_name(http.get(url)) == NAME


def test_display_name_after_hold_retry_and_rebuild_is_preserved(make_harness, tmp_path, no_background):
    failed = make_harness(fallback=tmp_path / "held", before_save=raise_hook_error)
    assert failed.deliver(b"x", filename=NAME).status == 500
    expiring_link = create_expiring_link(failed).url
    assert get_download_name(http.get(expiring_link)) == NAME

    fixed_harness = make_harness(fallback=tmp_path / "held")
    [held] = fixed_harness.records()
    assert fixed_harness.run(lambda deliveries: deliveries.retry(held)).name == NAME
    assert http.get(expiring_link).content == b"x"

    rebuilt = make_harness(ledger=f"sqlite:///{tmp_path}/new.db")
    rebuilt.run(lambda deliveries: rebuilt.receiver._components.rebuilder.run())
    assert get_download_name(http.get(rebuilt.records()[0].url)) == NAME


def test_link_ledger_outage_fails_only_expiring_links(harness, monkeypatch):
    async def raise_outage(*arguments):
        raise OSError("down")

    verdict = harness.deliver(b"x", filename=NAME)
    expiring_link = create_expiring_link(harness).url
    monkeypatch.setattr(SqliteLedger, "fetch", raise_outage)
    assert get_download_name(harness.open(verdict)) == "Q3_report_final.pdf"
    assert get_error(http.get(expiring_link)) == (503, "storage_unavailable")


def test_display_names_concurrent_first_reads_are_not_mixed_up(harness):
    names = [f"Q{index} report.pdf" for index in range(12)]
    verdicts = [harness.deliver(name.encode(), filename=name) for name in names]
    with ThreadPoolExecutor(len(names)) as executor:
        responses = list(executor.map(harness.open, verdicts))
    assert [get_download_name(response) for response in responses] == names
    assert [response.content.decode() for response in responses] == names


def test_link_modified_by_chat_client_still_opens(harness):
    permanent = harness.deliver(b"x", filename="Résumé.dat", media_type="a/b; c=d").answer["url"]
    for url in (permanent, create_expiring_link(harness, download=True).url):
        disposition = http.get(url).headers["content-disposition"]
        for modified_url in [
            html.escape(url),
            html.escape(html.escape(url)),
            *(url + suffix for suffix in ("。", "。请看", ".", ")", ").", "%22")),
            url.replace("%", "%25"),
            url.replace("%C3%A9", "%25C3%25A9"),
            harness.url + quote(url.removeprefix(harness.url)),
            html.escape(url.replace("%", "%25")) + ")",
        ]:
            response = http.get(modified_url)
            assert (response.content, response.headers["content-disposition"]) == (b"x", disposition), modified_url
            assert get_error(http.get(modified_url.replace("sum", "sun"))) == (403, "link_invalid")
    assert disposition.startswith("attachment")


def test_expiring_link_skips_hook_then_expires(make_harness, monkeypatch):
    harness = make_harness(allow_link=lambda request, key: False)
    assert harness.open(harness.deliver(b"x", filename=NAME)).status_code == 403
    expiring_link = create_expiring_link(harness, expires_in=WEEK)
    assert expiring_link.expires_at == pytest.approx(time.time() + WEEK, abs=30)
    response = http.get(expiring_link.url)
    assert (get_download_name(response), response.headers["content-type"]) == (NAME, "application/pdf")
    monkeypatch.setattr(links, "time", SimpleNamespace(time=lambda: expiring_link.expires_at))
    assert get_error(http.get(expiring_link.url)) == (410, "link_expired")


def test_expiring_link_modified_expiry_returns_403(harness):
    permanent = httpx.URL(harness.deliver(b"x").answer["url"])
    expiring_link = create_expiring_link(harness)
    url = httpx.URL(expiring_link.url)
    for altered in [
        url.copy_remove_param("expires"),
        url.copy_remove_param("expires").copy_remove_param("row"),
        url.copy_set_param("expires", expiring_link.expires_at + 1),
        url.copy_add_param("expires", expiring_link.expires_at + 1),
        permanent.copy_set_param("sig", url.params["sig"]),
        permanent.copy_add_param("expires", expiring_link.expires_at).copy_add_param("row", url.params["row"]),
    ]:
        assert get_error(http.get(altered)) == (403, "link_invalid")


def test_expiring_link_with_public_store_hides_permanent_url(make_harness, tmp_path):
    class PublicUrlAdapter(FsspecAdapter):
        def url(self, artifact, key):
            return f"https://cdn.example/{key}"

        async def signed_url(self, key, *arguments, **options):
            return f"https://cdn.example/{key}?signed"

    harness = make_harness(storage=PublicUrlAdapter(tmp_path / "files"), redirect_over=1)
    artifact_id = harness.deliver(b"xx", filename="a.png").answer["artifactId"]
    url = create_expiring_link(harness).url
    assert http.get(url).content == b"xx"
    assert artifact_id.removeprefix("nra_") not in url


def test_expiring_link_after_delete_returns_404(harness):
    harness.post(harness.novo.delivery(b"first").body, "req_1")
    [record] = harness.records()
    url = create_expiring_link(harness).url
    harness.run(lambda deliveries: deliveries.delete([record]))
    assert harness.post(harness.novo.delivery(b"second").body, "req_1").status_code == 200
    assert get_error(http.get(url)) == (404, "file_not_found")
    with pytest.raises(DeliveryError, match="has been deleted"):
        create_expiring_link(harness, record)


def test_create_link_invalid_arguments_or_state_raises(harness, make_harness):
    class WriteOnlyAdapter(StorageAdapter):
        async def save(self, artifact):
            await artifact.read()
            return Stored(key=artifact.id)

    harness.deliver(b"x")
    for seconds in (0, -1, WEEK + 1, float("nan")):
        with pytest.raises(ValueError, match="7 days"):
            create_expiring_link(harness, expires_in=seconds)
    with pytest.raises(SettingsError, match="NOVO_RECEIVER_PUBLIC_URL"):
        create_expiring_link(make_harness(public_url=None))
    with pytest.raises(SettingsError, match="`read`"):
        create_expiring_link(make_harness(storage=WriteOnlyAdapter()))
    assert harness.deliver(b"x", bytes=2).status == 422
    with pytest.raises(DeliveryError, match="has no file"):
        create_expiring_link(harness)


@pytest.mark.parametrize("field_name", ["url", "metadata"])
def test_after_save_expiring_link_in_answer_is_rejected(harness, make_harness, field_name):
    harness.deliver(b"x")
    url = create_expiring_link(harness).url

    def after_save(artifact, stored, answer):
        setattr(answer, field_name, url if field_name == "url" else {"share": url})

    assert get_error(make_harness(after_save=after_save).deliver(b"y")) == (500, "invalid_answer")
