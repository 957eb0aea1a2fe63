"""A ledger row in its stored format. `state.py` gives it meaning, and is the only module that changes one."""

from functools import lru_cache
from typing import Literal

import msgspec

from novo_adapters import Origin

UNKNOWN_KIND = "unknown"
"""The `content_kind` of a row that was rebuilt from a file with no description. Its thread and agent are unknown."""

BACKGROUND_OWNER_PREFIX = "upkeep-"
"""Starts the owner token of an operation that has no request from Novo, such as a retry or a delete."""

NOT_RECORDED = "not_recorded"
"""The code of `novo_error` for a row that was recovered from a sidecar, so that Novo's response is unknown."""

Status = Literal["working", "stored", "held", "failed"]
"""`held`: Novo got a 200, and the file is in the fallback store. `failed`: Novo got an error."""

Kind = Literal["tool_result", "export"]
KINDS: dict[str, Kind] = {"text": "tool_result", "base64": "export", "url": "export"}
"""By `content_kind`."""


class PastError(msgspec.Struct, frozen=True):
    """Why an attempt failed. Consecutive attempts with the same error share one."""

    code: str
    message: str
    at: float
    """The first occurrence, in Unix seconds."""
    count: int = 1


class Envelope(msgspec.Struct, frozen=True, omit_defaults=True):
    """The JSON in `Record.envelope`, which a custom ledger stores without parsing. `LedgerEntry` documents it."""

    name: str | None = None
    novo_artifact_id: str | None = None
    origin: Origin | None = None
    requires_app: bool = msgspec.field(default=False, name="own_code")
    labels: dict[str, str] | None = None
    earlier_files: tuple[tuple[str, str], ...] = ()
    stores_with_unknown_key: tuple[str, ...] = msgspec.field(default=(), name="unsure_stores")
    is_held: bool = msgspec.field(default=False, name="held")
    is_location_pinned: bool = msgspec.field(default=False, name="promised")
    is_deleting: bool = msgspec.field(default=False, name="erasing")
    retry_at: float | None = None
    errors: tuple[PastError, ...] = ()
    failure_count: int = msgspec.field(default=0, name="failures")
    is_rebuilt: bool = msgspec.field(default=False, name="rebuilt")
    novo_error: PastError | None = None
    held_in: str | None = None
    is_response_undelivered: bool = msgspec.field(default=False, name="undelivered")
    duration_ms: int | None = None
    response_fields: str | None = None
    required_settings: tuple[str, ...] = ()


_EMPTY_ENVELOPE = Envelope()
_decode_json = msgspec.json.Decoder(Envelope).decode


@lru_cache(32)  # Each property of a record decodes the same text.
def decode_envelope(text: str | None) -> Envelope:
    return _decode_json(text) if text else _EMPTY_ENVELOPE


def encode_envelope(envelope: Envelope) -> str | None:
    if envelope == _EMPTY_ENVELOPE:
        return None
    return msgspec.json.encode(envelope).decode()


class Record(msgspec.Struct, frozen=True, gc=False):
    """What is known of one delivery. Times are Unix seconds."""

    key: str
    """A hash of the handler's id and the request's id. Duplicates have the same key."""
    fingerprint: str
    """`artifact.id`. It distinguishes a duplicate from another artifact with the same key."""
    artifact_id: str
    """The `artifactId` that Novo was given: the fingerprint, unless an adapter or a hook chose another."""
    status: Status
    owner: str
    handler_id: str
    request_id: str
    run_id: str
    thread_id: str | None
    agent_id: str | None
    tool_name: str | None
    content_kind: str
    filename: str
    media_type: str
    size: int
    sha256: str
    store: str | None = None
    storage_key: str | None = None
    answer: str | None = None
    error_code: str | None = None
    error_message: str | None = None
    envelope: str | None = None
    """JSON that a ledger stores unchanged. The properties below read it."""
    received_at: float = 0
    updated_at: float = 0

    def __repr__(self) -> str:
        # Omits `answer`, whose link opens the file.
        return f"<Record {self.artifact_id} {self.status} {self.filename!r}>"

    @property
    def name(self) -> str:
        """The file's name as it was sent, for display. Use `filename` in a path."""
        return decode_envelope(self.envelope).name or self.filename

    @property
    def novo_artifact_id(self) -> str | None:
        """Novo's own id, `art_…`. Only a `url` export has one."""
        return decode_envelope(self.envelope).novo_artifact_id

    @property
    def kind(self) -> Kind | None:
        """None if the row was rebuilt from a file with no description."""
        return KINDS.get(self.content_kind)

    @property
    def url(self) -> str | None:
        """The URL that Novo was given."""
        url: str | None = msgspec.json.decode(self.answer or "{}").get("url")
        return url

    @property
    def labels(self) -> dict[str, str]:
        """What `before_save` attached."""
        return dict(decode_envelope(self.envelope).labels or {})

    @property
    def held(self) -> bool:
        """Whether its bytes are in the fallback store, after either a 200 or an error."""
        return decode_envelope(self.envelope).is_held

    @property
    def retry_at(self) -> float | None:
        """When the receiver will retry it. None if the receiver will not, or is doing so now."""
        if self.status == "working":
            return None
        return decode_envelope(self.envelope).retry_at

    @property
    def errors(self) -> tuple[PastError, ...]:
        """Why attempts failed, oldest first. They remain after a later attempt succeeds."""
        return decode_envelope(self.envelope).errors

    @property
    def export_failed(self) -> bool:
        """Whether Novo got an error, or had disconnected before the response. It stays true after a rescue."""
        envelope = decode_envelope(self.envelope)
        if envelope.is_response_undelivered:  # `schema.EXPORT_FAILED` is the same rule in SQL.
            return True
        if self.owner.startswith(BACKGROUND_OWNER_PREFIX):
            return envelope.novo_error is not None and envelope.novo_error.code != NOT_RECORDED
        return self.status == "failed" and self.error_code is not None

    @property
    def duration_ms(self) -> int | None:
        """The time from the start of Novo's request to the response, or None if it is not known."""
        return decode_envelope(self.envelope).duration_ms
