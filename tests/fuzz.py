"""A minute of coverage-guided fuzzing of this project's parsers: `python -m tests.fuzz`. Needs atheris."""

import asyncio
import base64
import json
import sys
import time
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import parse_qs

import atheris
from starlette.datastructures import Headers

with atheris.instrument_imports(include=["novo_receiver", "novo_adapters"]):
    from novo_adapters import names
    from novo_adapters.testing import create_artifact
    from novo_receiver import DeliveryError, Ledger, Refused, verify_signature
    from novo_receiver.admin import filters
    from novo_receiver.client.webhook import WebhookResponse
    from novo_receiver.content import parsing
    from novo_receiver.delivery.http_hook import parse_response
    from novo_receiver.protocol import jsontext
    from novo_receiver.protocol.delivery import parse_delivery
    from novo_receiver.protocol.links import LinkSigner
    from novo_receiver.protocol.placement import encode_response_fields
    from novo_receiver.web.console import pasted_text, previews, search_form
    from novo_receiver.web.headers import parse_range
    from novo_receiver.web.text_pattern import TextPattern

CHUNK_BYTES = 16
TOKENS = [
    rb"\ud83d",
    rb"\ude00",
    rb"\\",
    rb"\u0000",
    rb"\/",
    b'"kind":"url"',
    b'"kind":"base64"',
    b'"base64":',
    b'"name":',
    b"https://files.example/artifacts/run_1/",
    b"nra_" + b"a" * 24,
    b"?sig=",
    b"%25",
    b"2026-01-31T12:00",
    b'"labels":{"a":"b"}',
    b'"refusal":',
    b'"url":"https://app.example/',
    b'"ref":{"block":',
    b'"metadata":{"a":',
    "ß".encode(),
    "\u200b".encode(),
]
# A control character stands for a token. Tab, line feed and carriage return stay, since they separate cells and rows.
TOKENS_BY_BYTE = dict(zip([byte for byte in range(1, 32) if byte not in b"\t\n\r"], TOKENS, strict=False))
PREVIEW_TYPES = ["text/csv", "text/tab-separated-values", "application/json", "text/plain"]
CHARSETS = ["utf-8", "utf-16", "shift_jis", "iso-2022-jp", "iso-2022-kr", "x-user-defined", "unknown"]
ARTIFACT = create_artifact(b"x")
EVENT_LOOP = asyncio.new_event_loop()


class EmptyLedger(Ledger):
    """Raises for a query that a database could not encode."""

    async def find(self, query):
        for value in [*query.get_exact_fields().values(), query.name or ""]:
            value.encode()
        return []

    async def put(self, records):
        raise AssertionError("a search wrote to the ledger")

    async def delete(self, keys):
        raise AssertionError("a search deleted from the ledger")


def repair_surrogates(body):
    return b"".join(map(jsontext.replace_lone_surrogates, jsontext.split_chunks(memoryview(body), CHUNK_BYTES)))


def fuzz_text(data):
    try:
        expected = (
            json.loads(f'"{data.decode()}"').encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()
        )
    except ValueError:
        expected = None
    try:
        actual = b"".join(
            map(jsontext.unescape, jsontext.split_chunks(memoryview(repair_surrogates(data)), CHUNK_BYTES))
        )
    except ValueError:
        actual = None
    assert actual == expected


def fuzz_base64(data):
    with suppress(ValueError):
        actual = b"".join(parsing.decode_base64(memoryview(data), CHUNK_BYTES))
        digits = "".join(json.loads(f'"{data.decode()}"').split()).rstrip("=")
        assert actual == base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_")


def fuzz_envelope(data):
    for body in (data, b'{"runId":"r","bytes":1,"sha256":"%b","content":{%b}}' % (b"a" * 64, data)):
        with suppress(DeliveryError):
            parse_delivery(repair_surrogates(body), "handler", "request").filename.encode()


def fuzz_headers(data):
    value = data.decode("latin-1")
    for header in (value, f"t={int(time.time())},{value}"):
        with suppress(DeliveryError):
            verify_signature(b"", header, "secret")
            raise AssertionError("accepted")
    with suppress(DeliveryError):
        LinkSigner(None, ["key"]).verify(value, data)
        raise AssertionError("opened")
    start, end = parse_range(Headers(raw=[(b"range", b"bytes=" + data)]), "", 100) or (0, 0)
    assert start >= 0 and end <= 100
    assert "/" not in names.sanitize_filename(data.decode(errors="replace"), names.sanitize_media_type(value))


def fuzz_pasted_text(data):
    safe_text = EVENT_LOOP.run_until_complete(pasted_text.replace_links(EmptyLedger(), data.decode(errors="replace")))
    assert not pasted_text.contains_link(safe_text)
    assert EVENT_LOOP.run_until_complete(pasted_text.find_search_queries(EmptyLedger(), safe_text)) == []


def fuzz_search_pattern(data):
    query_bytes, _, content = data.partition(b" ")
    query = query_bytes.decode(errors="replace") or "a"
    try:
        pattern = TextPattern(query)
    except DeliveryError:
        return
    for encoded_query in (query, json.dumps(query), json.dumps(json.dumps(query))):
        stored = content + encoded_query.encode()
        start, end = pattern.find_match(stored, 0, len(stored))
        assert 0 <= start < end <= len(stored)


def fuzz_hook_response(data):
    for body in (data, b"{%b}" % data, b'{"url":"%b"}' % data, b'{"metadata":{"a":%b}}' % data):
        with suppress(DeliveryError, Refused):
            encode_response_fields(parse_response(WebhookResponse(200, 0, body)), ARTIFACT)


def fuzz_filters(data):
    text = data.decode(errors="replace")
    candidates = [parse_qs(text), *({name: [text]} for name in ("since", "label", "name", "media_type", "held"))]
    for values_by_name in candidates:
        parameters = {name: values if name == "label" else values[-1] for name, values in values_by_name.items()}
        with suppress(DeliveryError):
            search_form.build_filter_query(search_form.parse_search_form(parameters))
    search_form.split_time(text)
    with suppress(DeliveryError):
        filters._decode_cursor(text)
    with suppress(DeliveryError):
        filters._decode_cursor(base64.urlsafe_b64encode(data).decode())


def fuzz_preview(data):
    charset = CHARSETS[data[0] % len(CHARSETS)] if data else "utf-8"
    content = data[1:]
    media_types = [f"{essence}; charset={charset}" for essence in PREVIEW_TYPES]
    for media_type in [*media_types, f"text/plain; {content.decode(errors='replace')}"]:
        for size in (len(content), previews.MAX_TEXT_BYTES + 1):
            record = SimpleNamespace(media_type=media_type, filename="file", content_kind="base64", size=size)
            previews._build_text_preview(content, record).text.encode()


TARGETS = [
    *(fuzz_text, fuzz_base64, fuzz_envelope, fuzz_headers),
    *(fuzz_pasted_text, fuzz_search_pattern, fuzz_hook_response, fuzz_filters, fuzz_preview),
]


def run_input(data):
    spliced = b"".join(TOKENS_BY_BYTE.get(byte, bytes([byte])) for byte in data[1:])
    target_index = data[0] % len(TARGETS) if data else 0
    TARGETS[target_index](spliced)


if __name__ == "__main__":
    atheris.Setup([sys.argv[0], "-max_total_time=60", "-max_len=200", "-seed=1", *sys.argv[1:]], run_input)
    atheris.Fuzz()
