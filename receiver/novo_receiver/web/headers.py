"""HTTP header logic for stored files: content types, security policies, preconditions and ranges (RFC 9110)."""

import codecs
import re
from functools import lru_cache

from starlette.datastructures import Headers
from starlette.types import Scope

from novo_receiver.web.streaming import MIN_CHUNK_BYTES

SAMPLE_BYTES = MIN_CHUNK_BYTES  # A single read returns at least this much, under any load.

_APPLICATION_TEXT_TYPES = re.compile(
    r"application/(?:.+\+)?(?:x-)?"
    r"(?:json|json5|jsonl|jsonlines|json-seq|ndjson|javascript|ecmascript|typescript|yaml|toml|sql|graphql|sh|csv)"
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_HTML_COMMENT = re.compile(rb"<!--.*?(?:-->|\Z)", re.DOTALL)
_META_CHARSET = re.compile(rb"<meta\s(?:[^<>]*[\s;\"'])?charset\s*=", re.IGNORECASE)

# Without `allow-same-origin`, a page has an opaque origin. The other flags let its links open tabs and download files.
_SANDBOX = "sandbox allow-downloads allow-popups allow-popups-to-escape-sandbox"
_NO_REQUESTS = "default-src 'none'; form-action 'none'; style-src 'unsafe-inline'"

_STATIC_POLICY = f"{_SANDBOX}; {_NO_REQUESTS}; img-src data:; font-src data:; media-src data:"

# Reports load chart libraries from a CDN. Blocking that would not prevent exfiltration, since a script can navigate.
_SCRIPT_POLICY = (
    f"{_SANDBOX} allow-scripts allow-forms allow-modals; "
    "default-src 'unsafe-inline' 'unsafe-eval' data: blob: https:; "
    "connect-src data: blob:; frame-src 'none'; object-src 'none'; form-action 'none'"
)

# A browser's built-in player fetches the file itself, and that request may be redirected to a bucket.
_PLAYER_POLICY = f"sandbox allow-downloads allow-same-origin; {_NO_REQUESTS}; media-src *"

# WebKit's viewer is blank in a sandbox.
_PDF_POLICY = _NO_REQUESTS

_RANGE_AND_PRECONDITION_HEADERS = frozenset((b"range", b"if-match", b"if-none-match"))
_RANGE = re.compile(r"bytes=([0-9]{0,20})-([0-9]{0,20})", re.IGNORECASE)


def get_essence(media_type: str) -> str:
    """Return the lowercase media type without its parameters."""
    return media_type.partition(";")[0].strip().lower()


def is_xml(essence: str) -> bool:
    return essence.endswith(("/xml", "+xml"))


def is_text(essence: str) -> bool:
    return essence.startswith("text/") or _APPLICATION_TEXT_TYPES.fullmatch(essence) is not None


@lru_cache(256)
def needs_sample(media_type: str) -> bool:
    """Return whether `build_content_type` needs the file's first `SAMPLE_BYTES`."""
    return get_essence(media_type) == "text/html" and not _has_charset(media_type)


def build_content_type(media_type: str, sample: bytes = b"") -> str:
    """Add `charset=utf-8` to text that declares no encoding. Browsers would otherwise assume windows-1252."""
    if not _lacks_charset(media_type) or (sample and _html_declares_encoding(sample)):
        return media_type
    return f"{media_type}; charset=utf-8"


@lru_cache(256)
def _lacks_charset(media_type: str) -> bool:
    essence = get_essence(media_type)
    if is_xml(essence):  # XML declares its own encoding, and is UTF-8 by default.
        return False
    return is_text(essence) and not _has_charset(media_type)


def _has_charset(media_type: str) -> bool:
    return "charset=" in media_type.lower()


def _html_declares_encoding(sample: bytes) -> bool:
    if sample.startswith(_BYTE_ORDER_MARKS):
        return True
    # HTML that was delivered as text is stored as UTF-8, regardless of its <meta> charset.
    if _is_non_ascii_utf8(sample):
        return False
    markup = _HTML_COMMENT.sub(b"", sample)
    return _META_CHARSET.search(markup) is not None


def _is_non_ascii_utf8(sample: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()  # The sample may end inside a character.
    try:
        text = decoder.decode(sample)
    except UnicodeDecodeError:
        return False
    return not text.isascii()


@lru_cache(256)
def get_content_security_policy(media_type: str, allow_scripts: bool) -> str:
    """Restrict a stored file, which is untrusted: its author may have been subject to prompt injection."""
    essence = get_essence(media_type)
    if essence == "application/pdf":
        return _PDF_POLICY
    if essence.startswith(("audio/", "video/")) and not is_xml(essence):
        return _PLAYER_POLICY
    if allow_scripts and essence in ("text/html", "application/xhtml+xml"):
        return _SCRIPT_POLICY
    return _STATIC_POLICY


def evaluate_preconditions(headers: Headers, etag: str) -> int | None:
    """Return 412 or 304 if a precondition fails. Date conditions are ignored, since there is no `Last-Modified`."""
    required_etags = _parse_etags(headers, "if-match")
    if required_etags and required_etags.isdisjoint(("*", etag)):
        return 412
    cached_etags = _parse_etags(headers, "if-none-match")
    if not cached_etags.isdisjoint(("*", etag, f"W/{etag}")):
        return 304
    return None


def parse_range(headers: Headers, etag: str, size: int) -> tuple[int, int] | None:
    """Return `(start, end)`, with `end` exclusive, or None for multiple ranges, a malformed one or an empty file."""
    match = _RANGE.fullmatch(headers.get("range", ""))
    if not match or size == 0:
        return None
    if headers.get("if-range", etag) != etag:
        return None
    first, last = match.groups()
    if first and last:
        if int(last) < int(first):
            return None
        return int(first), min(int(last) + 1, size)
    if first:
        return int(first), size
    if last:  # `bytes=-7` requests the last seven bytes.
        return max(size - int(last), 0), size
    return None


def is_whole_file_request(scope: Scope) -> bool:
    """Return whether the response is the whole file, regardless of its size and ETag."""
    return _RANGE_AND_PRECONDITION_HEADERS.isdisjoint(dict(scope["headers"]))


def _parse_etags(headers: Headers, name: str) -> set[str]:
    return {etag.strip() for line in headers.getlist(name) for etag in line.split(",")}
