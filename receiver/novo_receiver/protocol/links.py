"""Signed links. This is a stored format: every permanent link ever issued must stay valid.

    /artifacts/KEY?sig=…                        when the key is a plain path that ends in the file's name
    /artifacts/NAME?key=KEY&sig=…               otherwise
    /artifacts/NAME?row=ROW&expires=TIME&sig=…  an expiring link

`store=` is added for a named store, and `type=` when the name's extension does not imply the media type.

The display name is looked up in the ledger by the artifact id in the key or, if the key has none, by `id=`.
`id=` is not signed, because a record is used only if it refers to the signed file.

An expiring link identifies a record. It omits the storage key, which would reveal a public bucket's permanent URL.
"""

import hmac
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlencode

import msgspec

from novo_adapters import Artifact
from novo_adapters.names import DEFAULT_MEDIA_TYPE, guess_media_type, sanitize_media_type
from novo_receiver.errors import DeliveryError, SettingsError
from novo_receiver.protocol import routes
from novo_receiver.protocol.delivery import ARTIFACT_ID, encode_short_id

DEFAULT_STORE = "default"
SIGNATURE_PARAMETER = "sig"

# Segments that no client or proxy would normalize: none is empty, starts with a dot or a space, or has a backslash.
_PLAIN_PATH = re.compile(r"(?:[^./\\\x00-\x20][^/\\\x00-\x1f]*(?:/(?!\Z)|\Z))+")
_ID_WITH_SEPARATOR = re.compile(r"\Anra_[a-z2-7]{24}[-_]|[-_.]nra_[a-z2-7]{24}")
_EXPIRING_QUERY = re.compile(r"row=[a-z2-7.]{33}&(?:amp;)?expires=")
_ESCAPED_AMPERSAND = re.compile(r"&(?:amp(?:;|%3[bB]))+")
_SIGNATURE = re.compile(r"[a-z2-7]{24}")
_SIGNATURE_QUERY = re.compile(f"{SIGNATURE_PARAMETER}=({_SIGNATURE.pattern})".encode())
_NON_ALPHANUMERIC = re.compile(r"[^A-Za-z0-9]")


@dataclass(slots=True)
class Link:
    store: str
    key: str
    filename: str
    media_type: str
    name: str = ""
    """The display name, as it was sent. It defaults to the sanitized `filename`."""
    download: bool = False
    expires_at: int | None = None
    """In Unix seconds. None for a permanent link."""
    artifact_id: str | None = None
    """The id for looking up `name`, if `key` does not contain it."""
    row: str | None = None
    """The record that an expiring link identifies. `store`, `key` and `media_type` must be read from it."""

    def __post_init__(self) -> None:
        self.name = self.name or self.filename

    @classmethod
    def from_artifact(cls, artifact: Artifact, store: str, key: str, artifact_id: str) -> Self:
        """Return the permanent link. `artifact_id` is the `artifactId` of the response."""
        link = cls(store, key, artifact.filename, artifact.media_type, name=artifact.name)
        return link.with_artifact_id(artifact_id)

    def with_artifact_id(self, artifact_id: str) -> Self:
        """Add `artifact_id` only if it is needed to look up `name`."""
        if self.name != self.filename and artifact_id != find_artifact_id(self.key):
            return replace(self, artifact_id=artifact_id)
        return self


class LinkSigner:
    def __init__(self, public_url: str | None, keys: Sequence[str]) -> None:
        self._public_url = public_url
        self._keys = [hmac.new(key.encode(), digestmod="sha256") for key in keys]

    def build_url(self, link: Link) -> str | None:
        """Return the permanent URL, or None if there is no public URL."""
        if self._public_url is None:
            return None
        path = link.key
        query = {}
        if parse_filename(link.key) != link.filename or not _PLAIN_PATH.fullmatch(link.key):
            path = link.filename
            query["key"] = link.key
        if link.store != DEFAULT_STORE:
            query["store"] = link.store
        if link.media_type != guess_media_type(link.filename):
            query["type"] = link.media_type
        if link.artifact_id:
            query["id"] = link.artifact_id
        return self._build_signed_url(path, query, download=link.download)

    def build_expiring_url(self, row: str, filename: str, expires_at: int, *, download: bool) -> str:
        self.require_public_url()
        return self._build_signed_url(filename, {"row": row, "expires": str(expires_at)}, download=download)

    def require_public_url(self) -> None:
        if self._public_url is None:
            raise SettingsError("a link needs NOVO_RECEIVER_PUBLIC_URL and NOVO_RECEIVER_LINK_KEY")

    def verify(self, path: str, raw_query: bytes) -> Link:
        """Return the link that a request refers to. Raise `link_invalid` or `link_expired`."""
        if match := _SIGNATURE_QUERY.fullmatch(raw_query):  # Most links. This skips the slower, general parser.
            query = {SIGNATURE_PARAMETER: match[1].decode()}
            if self._has_valid_signature(path, query):
                return _parse_permanent_link(path, query, download=False)
        for candidate_path, query in _iter_candidates(path, raw_query):
            if self._has_valid_signature(candidate_path, query):
                return _parse_link(candidate_path, query)
        raise DeliveryError("link_invalid", "the link is incomplete, altered or revoked")

    def _build_signed_url(self, path: str, query: Mapping[str, str], *, download: bool) -> str:
        base_url = f"{self._public_url}{routes.FILES_PATH}{quote(path)}"
        signature = f"{SIGNATURE_PARAMETER}={_compute_signature(self._keys[0], path, query)}"
        download_parameter = "&download=1" if download else ""
        if not query:
            return f"{base_url}?{signature}{download_parameter}"
        parameters = urlencode(query, quote_via=quote, safe="/")
        return f"{base_url}?{parameters}&{signature}{download_parameter}"

    def _has_valid_signature(self, path: str, query: Mapping[str, str]) -> bool:
        signature = _strip_trailing_text(query.get(SIGNATURE_PARAMETER, ""))
        return any(hmac.compare_digest(_compute_signature(key, path, query), signature) for key in self._keys)


def parse_filename(key: str) -> str:
    """Return the last segment of `key`, without the artifact id."""
    return _ID_WITH_SEPARATOR.sub("", key.rpartition("/")[2])


def find_artifact_id(key: str) -> str | None:
    """Return the last artifact id in `key`. The file name precedes it, and may contain another."""
    artifact_ids = ARTIFACT_ID.findall(key)
    return artifact_ids[-1] if artifact_ids else None


def is_permanent_link(url: str | None, storage_key: str | None) -> bool:
    """Return whether `url` is our link to `storage_key`, under any public URL and any link key, even a revoked one."""
    if url is None or storage_key is None:
        return False
    path, _, raw_query = url.partition("#")[0].partition("?")
    query = dict(parse_qsl(raw_query))
    if not _SIGNATURE.fullmatch(query.get(SIGNATURE_PARAMETER, "")):
        return False
    if "key" in query:
        return query["key"] == storage_key and routes.FILES_PATH in path
    return unquote(path).endswith(routes.FILES_PATH + storage_key)


def contains_expiring_link(text: str) -> bool:
    return _EXPIRING_QUERY.search(text) is not None


def _parse_link(path: str, query: Mapping[str, str]) -> Link:
    download = _strip_trailing_text(query.get("download", "")) == "1"
    if _is_expiring(query):
        expires_at = int(query["expires"])
        if time.time() >= expires_at:
            raise DeliveryError("link_expired", "the link has expired")
        return Link("", "", path, DEFAULT_MEDIA_TYPE, download=download, expires_at=expires_at, row=query["row"])
    return _parse_permanent_link(path, query, download)


def _parse_permanent_link(path: str, query: Mapping[str, str], download: bool) -> Link:
    filename = path if "key" in query else parse_filename(path)
    media_type = query.get("type", guess_media_type(filename))
    return Link(
        store=query.get("store", DEFAULT_STORE),
        key=query.get("key", path),
        filename=filename,
        media_type=sanitize_media_type(media_type),  # Release 0.1 could sign a type with an unclosed quote.
        download=download,
        artifact_id=query.get("id"),
    )


def _is_expiring(query: Mapping[str, str]) -> bool:
    return "row" in query and "expires" in query


def _compute_signature(key: hmac.HMAC, path: str, query: Mapping[str, str]) -> str:
    """The two kinds of link use different prefixes, so a signature for one is invalid for the other."""
    if _is_expiring(query):
        message: list[str | None] = ["novo-receiver expiring link 1", path, query["row"], query["expires"]]
    else:
        message = ["novo-receiver link 1", path, *map(query.get, ("key", "store", "type"))]
    mac = key.copy()
    mac.update(msgspec.json.encode(message))
    return encode_short_id(mac.digest())


def _iter_candidates(path: str, raw_query: bytes) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the path and parameters as received, and then with the changes of a chat client reverted.

    Either may have been encoded twice. The signature determines which candidate is the original.
    """
    query = raw_query.decode("latin-1")
    if not query:  # The question mark may have been encoded too.
        path, _, query = path.partition("?")
    for candidate_query in _iter_raw_and_unquoted(query):
        unescaped = _ESCAPED_AMPERSAND.sub("&", candidate_query)
        parameters = dict(parse_qsl(unescaped, keep_blank_values=True))
        for candidate_path in _iter_raw_and_unquoted(path):
            yield candidate_path, parameters


def _strip_trailing_text(value: str) -> str:
    """Return the alphanumeric prefix of `value`. The last parameter may include text that followed the link."""
    return _NON_ALPHANUMERIC.split(value, maxsplit=1)[0]


def _iter_raw_and_unquoted(text: str) -> Iterator[str]:
    yield text
    if "%" in text:
        yield unquote(text)
