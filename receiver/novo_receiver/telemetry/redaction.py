"""Redacts link signatures from text that leaves the process."""

import re

from novo_receiver.protocol.links import SIGNATURE_PARAMETER

# The equals sign is percent-encoded once or more in a re-encoded link, and in a login page's `next=`.
_SIGNATURE_VALUE = re.compile(rf"({SIGNATURE_PARAMETER}(?:=|%(?:25)*3[dD]))[^&]*")


def redact_signature(text: str) -> str:
    return _SIGNATURE_VALUE.sub(_hide_value, text)  # A function, because Python 3.11 expands a template slowly.


def _hide_value(match: re.Match[str]) -> str:
    return f"{match[1]}hidden"
