"""File previews. The browser loads media itself; for text, only the first `MAX_TEXT_BYTES` are read."""

import csv
import io
import json
import re
from dataclasses import dataclass
from email.message import Message
from itertools import accumulate
from typing import Literal

import webencodings

from novo_adapters._support import KIB
from novo_adapters.names import DEFAULT_MEDIA_TYPE, choose_media_type, sanitize_media_type, split_extension
from novo_receiver.ledger import DeliveryState, Record, state
from novo_receiver.web.console.file_check import FileCheck
from novo_receiver.web.headers import get_essence, is_text, is_xml

MAX_TEXT_BYTES = 64 * KIB
MAX_TABLE_CELLS = 20_000
MAX_SNIFFED_ROWS = 100
MAX_INDENTED_DEPTH = 16

IMAGE_TYPES = re.compile(r"image/(?:x-)?(?:a?png|p?jpe?g|gif|webp|avif|(?:ms-)?bmp|(?:vnd\.microsoft\.)?icon|svg\+xml)")
CSV_TYPES = re.compile(r"(?:text|application)/(?:x-)?(?:csv|comma-separated-values)")
TSV_TYPE = "text/tab-separated-values"
JSON_EXTENSIONS = {".geojson", ".har", ".ipynb", ".ndjson"}
TEXT_EXTENSIONS = re.compile(
    r"\.(?:bash|bat|bib|c|cc|cfg|cjs|conf|cpp|cs|dart|diff|dot|env|err|go|gradle|graphql|h|hcl|hpp|ini|java|jsx|kt"
    r"|log|lua|markdown|mdx|mjs|mmd|patch|php|pl|properties|proto|ps1|py|r|rb|rs|rst|scala|scss|sh|sql|srt|svelte"
    r"|swift|tex|text|tf|toml|ts|tsx|vue|zsh)"
)
# In order of preference, if several are in every row. The comma is last because it is also a decimal separator.
DELIMITERS = "\t;|,"

_DELIMITER_DECLARATION = re.compile(rf"sep=([{DELIMITERS}])(?:\r\n?|\n)")  # Excel's convention.
_QUOTED_CELL_OR_QUOTE = re.compile(rf"""(?<![^{DELIMITERS}\r\n]) ?"(?:[^"]|"")*+"?|["']""")
_ROW = re.compile(r"[^\r\n]+")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.?)*+"?|\[\s*+\]|\{\s*+\}|[\[\]{},:]|[^\s"\[\]{},:]+')
_JSON_ESCAPES = re.compile(r"(?:\\\\|\\u[0-9a-fA-F]{4})++")
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)
_DEPTH_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}

PreviewKind = Literal["image", "audio", "video", "pdf", "text", "other"]


@dataclass(frozen=True)
class Preview:
    kind: PreviewKind | Literal["table", "unreadable", "unavailable", "none"]
    text: str = ""
    """For `unreadable` (temporary) and `unavailable` (permanent), the error message."""
    rows: list[list[str]] | None = None
    is_truncated: bool = False
    decoding_warning: str = ""


def has_file(record: Record) -> bool:
    """Judge by the record alone. `storage_key` is no evidence: it is set before the file exists."""
    is_deleting = state.from_record(record).state is DeliveryState.DELETING
    return not is_deleting and (record.status == "stored" or record.held)


def get_preview_kind(record: Record) -> PreviewKind:
    return _classify_essence(_choose_essence(record))


def _choose_essence(record: Record) -> str:
    """Prefer the extension's text type to a generic or unsupported one. Windows labels CSV as an Excel workbook."""
    declared = get_essence(record.media_type)
    if declared != "text/plain" and _classify_essence(declared) != "other":
        return declared
    extension = split_extension(record.filename)[1].lower()
    if extension in JSON_EXTENSIONS:
        return "application/json"
    if TEXT_EXTENSIONS.fullmatch(extension):
        return "text/plain"
    guessed = choose_media_type(DEFAULT_MEDIA_TYPE, record.filename)
    return guessed if _classify_essence(guessed) == "text" else declared


def _classify_essence(essence: str) -> PreviewKind:
    if IMAGE_TYPES.fullmatch(essence):
        return "image"
    if essence == "application/pdf":
        return "pdf"
    if is_text(essence) or is_xml(essence):
        return "text"
    if essence.startswith("audio/"):
        return "audio"
    return "video" if essence.startswith("video/") else "other"


def get_preview_size(record: Record) -> int:
    """Return how many of the file's first bytes `build_preview` needs."""
    return MAX_TEXT_BYTES if get_preview_kind(record) == "text" else 0


def build_preview(record: Record, file_check: FileCheck) -> Preview:
    if not has_file(record):
        return Preview("none")
    if problem := file_check.problem:
        return Preview("unreadable" if problem.kind == "unreachable" else "unavailable", problem.message)
    if file_check.unreadable_reason is not None:
        return Preview("unavailable", file_check.unreadable_reason)
    kind = get_preview_kind(record)
    if kind != "text":
        return Preview(kind)
    return _build_text_preview(file_check.prefix, record)


def _build_text_preview(prefix: bytes, record: Record) -> Preview:
    is_truncated = record.size > MAX_TEXT_BYTES
    text, warning = _decode_text(prefix, _get_charset(record), is_truncated=is_truncated)
    essence = _choose_essence(record)
    if essence == TSV_TYPE or CSV_TYPES.fullmatch(essence):
        rows = _parse_table(text, essence, is_truncated=is_truncated)
        if rows:
            return Preview("table", rows=rows, is_truncated=is_truncated, decoding_warning=warning)
    elif "json" in essence:
        indented_text = _indent_json(text, is_truncated=is_truncated)
        text = _JSON_ESCAPES.sub(_unescape_json, indented_text)
    return Preview("text", text, is_truncated=is_truncated, decoding_warning=warning)


def _get_charset(record: Record) -> str:
    if record.content_kind == "text":  # Such content is stored as UTF-8, regardless of its media type.
        return "utf-8"
    headers = Message()
    headers["Content-Type"] = sanitize_media_type(record.media_type)
    return headers.get_content_charset() or "utf-8"


def _decode_text(prefix: bytes, charset: str, *, is_truncated: bool) -> tuple[str, str]:
    """Return the text, and a warning or "". A byte-order mark overrides `charset`."""
    declared_encoding = webencodings.lookup(charset)
    decoder = webencodings.IncrementalDecoder(declared_encoding or "utf-8", "strict")
    is_final = not is_truncated  # Truncation may split a character.
    try:
        return decoder.decode(prefix, is_final), ""
    except UnicodeError:
        warning = f"Some bytes are not valid {decoder.encoding.name.upper()}, and are shown as \ufffd."
    if declared_encoding is None:
        warning = f"The declared charset, {charset}, is not supported. {warning}"
    decoder = webencodings.IncrementalDecoder(decoder.encoding, "replace")
    return decoder.decode(prefix, is_final), warning


def _parse_table(text: str, essence: str, *, is_truncated: bool) -> list[list[str]] | None:
    """Return None if `text` should be shown unparsed."""
    if declaration := _DELIMITER_DECLARATION.match(text):
        delimiter: str | None = declaration[1]
        text = text[declaration.end() :]
    elif essence == TSV_TYPE:
        delimiter = "\t"
    else:
        delimiter = _sniff_delimiter(text, is_truncated=is_truncated)
    if delimiter is None:
        return None
    has_space_before_quote = f'{delimiter} "' in text
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=has_space_before_quote)
    try:
        rows = list(reader)
    except csv.Error:
        return None
    if is_truncated:
        rows = rows[:-1]  # The last row may be incomplete.
    rows = [row for row in rows if len(row) > 1 or "".join(row).strip()]  # Skips blank lines.
    cell_count = sum(len(row) + 1 for row in rows)
    return rows if cell_count <= MAX_TABLE_CELLS else None


def _sniff_delimiter(text: str, *, is_truncated: bool) -> str | None:
    """Return None if the delimiter is ambiguous."""
    # On quotes, Sniffer's regular expressions backtrack in polynomial time. Without any, it runs in linear time.
    masked_text = _QUOTED_CELL_OR_QUOTE.sub("_", text)
    rows = [row for row in _ROW.findall(masked_text) if row.strip()]
    if is_truncated:
        rows = rows[:-1]
    sample = "\n".join(rows[:MAX_SNIFFED_ROWS])
    candidates = [delimiter for delimiter in DELIMITERS if delimiter in sample]
    if not candidates:  # A single column.
        return ","
    sniffer = csv.Sniffer()
    sniffer.preferred = candidates
    try:
        return sniffer.sniff(sample, DELIMITERS).delimiter
    except csv.Error:  # The rows differ in length.
        is_unambiguous = len(candidates) == 1 and candidates[0] in rows[0]
        return candidates[0] if is_unambiguous else None


def _indent_json(text: str, *, is_truncated: bool) -> str:
    """Change only whitespace, so that numbers and duplicate keys are shown as they are stored.

    Leave malformed or deeply nested JSON unchanged. Indenting multiplies its size by its depth.
    """
    tokens = _JSON_TOKEN.findall(text)
    depths = list(accumulate(_DEPTH_STEPS.get(token, 0) for token in tokens))
    if not tokens or max(depths) > MAX_INDENTED_DEPTH:
        return text
    try:
        json.loads(text, parse_int=str)  # `int` rejects a number of over 4,300 digits.
    except json.JSONDecodeError as error:
        is_in_last_token = error.pos >= text.rindex(tokens[-1])
        if not (is_truncated and is_in_last_token):
            return text
    parts = []
    for token, depth in zip(tokens, depths, strict=True):
        if token in ("[", "{", ","):
            parts.append(token + "\n" + "  " * depth)
        elif token in ("]", "}"):
            parts.append("\n" + "  " * depth + token)
        elif token == ":":
            parts.append(": ")
        else:
            parts.append(token)
    return "".join(parts)


def _unescape_json(match: re.Match[str]) -> str:
    """Decode a run of escapes, except for the characters that a JSON string cannot contain literally."""
    characters = json.loads(f'"{match[0]}"')
    literal = _JSON_ENCODER.encode(characters)[1:-1]
    return literal.encode(errors="backslashreplace").decode()  # Escapes unpaired surrogates again.
