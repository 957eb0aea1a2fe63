"""`Novo-Signature: t=…,v1=…`. Novo documents that format. How `v1` is computed is an assumption."""

import base64
import hashlib
import hmac
import re
import time
from collections.abc import Sequence

from novo_receiver.errors import DeliveryError, SettingsError

DEFAULT_TOLERANCE = 300  # seconds
MILLISECOND_DIGITS = 13

_TIMESTAMP = re.compile("[0-9]{1,16}")
_DESCRIPTION = re.compile(r"(hex|base64):((?:\{t\}|\{request_id\}|[^{}])*)\{body\}")


class SignatureScheme:
    """HMAC-SHA256 over a prefix and the raw body, described as `ENCODING:MESSAGE`.

    The encoding is `hex` or `base64`. The message ends in `{body}`, and may contain `{t}` and
    `{request_id}`. For any other construction, override `start` or `encode`.
    """

    def __init__(self, description: str = "hex:{t}.{body}") -> None:
        match = _DESCRIPTION.fullmatch(description)
        if not match:
            raise SettingsError("NOVO_RECEIVER_SIGNATURE_SCHEME must be ENCODING:MESSAGE, such as 'hex:{t}.{body}'")
        self._encoding, self._prefix = match.groups()

    @classmethod
    def of(cls, setting: "SignatureScheme | str | None") -> "SignatureScheme":
        """Return `setting` as a scheme: parsed if it is a string, and the default if it is None."""
        if isinstance(setting, str):
            return cls(setting)
        return setting or cls()

    def start(self, secret: str, timestamp: str, request_id: str) -> hmac.HMAC:
        """Return a MAC that has been updated with the prefix of the message."""
        prefix = self._prefix.format(t=timestamp, request_id=request_id)
        return hmac.new(secret.encode(), prefix.encode(), hashlib.sha256)

    def encode(self, digest: bytes) -> str:
        """Encode `digest` as the value of `v1`."""
        if self._encoding == "hex":
            return digest.hex()
        return base64.b64encode(digest).decode()

    def sign(self, body: bytes, secret: str, *, timestamp: int | None = None, request_id: str = "") -> str:
        """Return the value of `Novo-Signature` for `body`."""
        if timestamp is None:
            timestamp = int(time.time())
        mac = self.start(secret, str(timestamp), request_id)
        mac.update(body)
        return f"t={timestamp},v1={self.encode(mac.digest())}"


class SignatureCheck:
    """Checks a signature while the body arrives: call `update` with each chunk, and then `finish`.

    A missing, malformed or stale header raises in the constructor, before the body is read.
    """

    def __init__(
        self, header: str | None, request_id: str, secrets: Sequence[str], scheme: SignatureScheme, tolerance: float
    ) -> None:
        timestamp, self._signatures = _parse_header(header)
        _check_age(timestamp, tolerance)
        self._scheme = scheme
        self._macs = [scheme.start(secret, timestamp, request_id) for secret in secrets]

    def update(self, chunk: bytes | bytearray | memoryview) -> None:
        for mac in self._macs:
            mac.update(chunk)

    def finish(self) -> None:
        for mac in self._macs:
            expected = self._scheme.encode(mac.digest()).encode()
            if any(hmac.compare_digest(expected, signature) for signature in self._signatures):
                return
        raise DeliveryError("signature_mismatch", "Novo-Signature does not match the body and the secret")


def verify_signature(
    body: bytes,
    header: str | None,
    secret: str | Sequence[str],
    *,
    request_id: str = "",
    scheme: SignatureScheme | str | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
) -> None:
    """Raise `DeliveryError` unless `header` is a fresh signature of the raw `body`, under one of the secrets."""
    if isinstance(secret, str):
        secret = [secret]
    secrets = [value.strip() for value in secret]
    if not secrets or not all(secrets):
        raise SettingsError("the signing secret is empty, so anyone could sign")
    check = SignatureCheck(header, request_id, secrets, SignatureScheme.of(scheme), tolerance)
    check.update(body)
    check.finish()


def _parse_header(header: str | None) -> tuple[str, list[bytes]]:
    """Return the timestamp and every `v1` signature in `header`."""
    if not header:
        raise DeliveryError("signature_missing", "the Novo-Signature header is missing or empty")
    timestamps = []
    signatures = []
    for field in header.split(","):
        name, _, value = field.strip().partition("=")
        if name == "t":
            timestamps.append(value)
        elif name == "v1" and value.isascii():
            signatures.append(value.encode())
    if len(timestamps) != 1 or not _TIMESTAMP.fullmatch(timestamps[0]) or not signatures:
        raise DeliveryError("signature_malformed", "Novo-Signature is not of the form t=<time>,v1=<signature>")
    return timestamps[0], signatures


def _check_age(timestamp: str, tolerance: float) -> None:
    signed_at = float(timestamp)
    if len(timestamp) == MILLISECOND_DIGITS:
        signed_at /= 1000
    age = time.time() - signed_at
    if abs(age) > tolerance:
        direction = "behind" if age > 0 else "ahead of"
        message = f"the signature's time is {abs(age):.0f} s {direction} this clock; {tolerance:g} s is allowed"
        raise DeliveryError("signature_stale", message)
