"""The response to Novo, and its validation against Novo's documented contract."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec

from novo_adapters import Artifact, Ref, Stored
from novo_adapters._support import KIB
from novo_receiver.errors import DeliveryError
from novo_receiver.protocol.links import contains_expiring_link

MAX_RESPONSE_BYTES = 256 * KIB
MAX_METADATA_BYTES = 64 * KIB
MAX_LINK_TEXT_CHARACTERS = 80  # Novo limits the fields of `ref`, but documents no length.

_WEB_URL = re.compile(r"https?://[^/?#@\x00-\x20]+(?:[/?#][^\x00-\x20]*)?")
# These parameters mark a URL that S3, GCS, CloudFront, Azure or Novo signed for a limited time.
# Firebase's `alt=media&token=` does not expire.
_EXPIRY_PARAMETER = re.compile(r"[?&](?i:x-(?:amz|goog)-signature|expires|se|(?<!alt=media&)token)=")
_LINK_DELIMITER = re.compile(r"[()<>\\`]")
# An underscore between two letters or digits means nothing in Markdown, so it needs no escape.
# With `=` escaped, no name looks like a parameter to `_EXPIRY_PARAMETER`.
_MARKDOWN_SYNTAX = re.compile(r"[\\\[\]<>`*!&~|$=]|(?<![^\W_])_|_(?![^\W_])")


@dataclass(slots=True, kw_only=True)
class Answer:
    """The response before it is encoded. `after_save` may change it."""

    artifact_id: str
    url: str | None
    ref: Ref
    metadata: dict[str, Any] = field(default_factory=dict)


def build_answer(artifact: Artifact, stored: Stored, url: str | None) -> Answer:
    artifact_id = artifact.id if stored.id is None else stored.id
    metadata = dict(stored.metadata or {})
    return Answer(artifact_id=artifact_id, url=url, ref=stored.ref or Ref(), metadata=metadata)


def encode_answer(answer: Answer, artifact: Artifact) -> str:
    """Return the JSON body, with defaults for `ref`. Raise `invalid_answer` if it is invalid or its links expire."""
    if not isinstance(answer.ref, Ref):
        raise DeliveryError("invalid_answer", f"ref must be a novo_adapters.Ref, not a {type(answer.ref).__name__}")
    try:
        fields = {
            "artifactId": answer.artifact_id,
            "url": answer.url,
            "ref": _build_ref(answer, artifact),
            "metadata": answer.metadata or None,
        }
        fields = _drop_none_values(fields)
        body = msgspec.json.encode(fields)
    except (TypeError, ValueError, RecursionError) as error:
        raise DeliveryError("invalid_answer", f"the answer is not JSON: {type(error).__name__}") from error
    violation = find_contract_violation(fields, len(body), requires_id=True) or _find_durability_violation(fields)
    if violation:
        raise DeliveryError("invalid_answer", violation)
    text = body.decode()
    if contains_expiring_link(text):
        raise DeliveryError("invalid_answer", "the answer contains a link that will expire, and Novo never asks again")
    return text


def find_contract_violation(answer: object, size: int, *, requires_id: bool) -> str | None:
    """Return the reason why, according to its documentation, Novo would reject `answer`, or None."""
    if size > MAX_RESPONSE_BYTES:
        return f"the answer has {size} bytes, and Novo's limit is 256 KiB"
    if not isinstance(answer, dict):
        return "the answer is not a JSON object"
    ref = answer.get("ref") or {}
    metadata = answer.get("metadata") or {}
    if not isinstance(ref, dict) or not isinstance(metadata, dict):
        return "ref and metadata must be objects"
    for text in (answer.get("artifactId"), answer.get("url"), *map(ref.get, ("kind", "id", "url", "block"))):
        if text is not None and not isinstance(text, str):
            return "artifactId, url and the fields of ref must be strings"
    if not answer.get("artifactId"):
        if requires_id:
            return "the answer has no artifactId"
        if not answer.get("url"):
            return "the answer has no artifactId and no url"
    if metadata and len(msgspec.json.encode(metadata)) > MAX_METADATA_BYTES:
        return "metadata is larger than Novo's limit of 64 KiB"
    return None


def build_markdown_block(artifact: Artifact, url: str) -> str:
    """Return a Markdown link to `url`, or an embedded image for an image type."""
    text = escape_markdown(truncate_name(artifact.name))
    target = _LINK_DELIMITER.sub(lambda match: quote(match[0]), url)
    link = f"[{text}]({target})"
    if artifact.media_type.startswith("image/"):
        return f"!{link}"
    return link


def truncate_name(name: str) -> str:
    if len(name) > MAX_LINK_TEXT_CHARACTERS:
        return name[: MAX_LINK_TEXT_CHARACTERS - 1] + "…"
    return name


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(lambda match: "\\" + match[0], text)


def is_web_url(url: str) -> bool:
    return _WEB_URL.fullmatch(url) is not None


def has_expiry_parameter(text: str) -> bool:
    return _EXPIRY_PARAMETER.search(text) is not None


def _build_ref(answer: Answer, artifact: Artifact) -> dict[str, Any]:
    ref = answer.ref
    url = ref.url or answer.url
    fields = {
        "kind": ref.kind or "file",
        "id": ref.id or answer.artifact_id,
        "url": url,
        "block": ref.block or (url and build_markdown_block(artifact, url)),
    }
    return _drop_none_values(fields)


def _find_durability_violation(fields: dict[str, Any]) -> str | None:
    """Return the reason why a URL in `fields` is not permanent, or None."""
    urls = {part["url"] for part in (fields, fields["ref"]) if "url" in part}
    if not all(map(is_web_url, urls)):
        return "a URL in the answer must be http(s), percent-encoded, and free of credentials"
    block = fields["ref"].get("block", "")
    if any(map(has_expiry_parameter, (*urls, block))):
        return "a URL in the answer is presigned or carries a token: it will expire, and Novo never asks again"
    return None


def _drop_none_values(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
