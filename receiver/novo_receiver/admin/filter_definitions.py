"""The filters. Python's checks, the commands' options and the API's parameters are all derived from these.

This imports only the standard library, so that `--help` stays fast.
"""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple, TypedDict, get_args, get_origin

MAX_NAME_LENGTH = 1024
GROUP_FIELDS = ("kind", "agent_id", "store")
GROUP_BY_HELP = f"One total for each value of label:NAME, {', '.join(GROUP_FIELDS)}."
_TOKEN = r"[A-Za-z0-9!#$%&'+.^_`|~-]+"
_MEDIA_TYPE = re.compile(rf"{_TOKEN}/({_TOKEN}|\*)")
_LABEL = re.compile(r"((?:\\[:\\]|[^:])++):(.+)", re.DOTALL)
_ESCAPE_SEQUENCE = re.compile(r"\\([:\\])")


class Filters(TypedDict, total=False):
    artifact_id: str
    request_id: str
    run_id: str
    thread_id: str
    agent_id: str
    status: Literal["working", "stored", "held", "failed"]
    kind: Literal["tool_result", "export"]
    media_type: str
    name: str
    held: bool
    export_failed: bool
    labels: Mapping[str, str]
    since: datetime
    before: datetime


class FilterText(NamedTuple):
    description: str
    options: tuple[str, ...]
    """On the command line."""
    metavar: str | None = None


FILTER_TYPES: dict[str, Any] = Filters.__annotations__
FILTER_TEXTS = {
    "artifact_id": FilterText("The artifactId in the response.", ()),
    "request_id": FilterText("The Novo-Request-Id header of the delivery.", ("--request",), "ID"),
    "run_id": FilterText("Only this run.", ("--run",), "ID"),
    "thread_id": FilterText("Only this thread.", ("--thread",), "ID"),
    "agent_id": FilterText("Only this agent.", ("--agent",), "ID"),
    "status": FilterText("Only this status.", ("--status",)),
    "kind": FilterText("Only tool results, or only exports.", ("--kind",)),
    "media_type": FilterText("Such as image/png or image/*, with no parameters.", ("--media-type",), "TYPE"),
    "name": FilterText("A substring of the name as it was sent, in any letter case.", ("--name",), "TEXT"),
    "held": FilterText("Whether the file is in the fallback store, acknowledged or not.", ("--held/--no-held",)),
    "export_failed": FilterText(
        "Whether Novo got an error, or had disconnected.", ("--export-failed/--no-export-failed",)
    ),
    "labels": FilterText(
        r"A label, as name:value. Repeat it to require several. In the name, write a colon as \:",
        ("--label",),
        "NAME:VALUE",
    ),
    "since": FilterText("Received at or after this time.", ("--since",), "TIME"),
    "before": FilterText("Received before this time.", ("--before", "--older-than"), "TIME"),
}


def validate_filter(name: str, value: Any) -> None:
    """A filter that cannot be applied is an error, because ignoring it would widen a delete."""
    if name not in FILTER_TYPES:
        raise TypeError(f"unknown filter {name!r}; the filters are {', '.join(FILTER_TYPES)}")
    if value is None:
        raise TypeError(f"the filter {name} is None. To match any {name}, leave the filter out")
    expected_type = FILTER_TYPES[name]
    if get_origin(expected_type) is Literal:
        if value not in get_args(expected_type):
            raise ValueError(f"there is no {name} {value!r}; it must be one of {', '.join(get_args(expected_type))}")
    elif name == "labels":
        _validate_labels(value)
    elif not isinstance(value, expected_type):
        raise TypeError(f"the filter {name} must be a {expected_type.__name__}, not a {type(value).__name__}")
    elif name == "media_type" and not _MEDIA_TYPE.fullmatch(value):
        raise ValueError(f"the filter media_type must be like image/png or image/*, with no parameters: {value!r:.80}")
    elif name == "name" and not 0 < len(value) <= MAX_NAME_LENGTH:
        raise ValueError(f"the filter name must have 1 to {MAX_NAME_LENGTH} characters, and has {len(value)}")


def validate_group_by(group_by: str) -> str:
    if group_by not in GROUP_FIELDS and not re.fullmatch(r"label:.+", group_by, re.DOTALL):
        raise ValueError(f"group_by must be label:NAME or one of {', '.join(GROUP_FIELDS)}: {group_by!r:.80}")
    return group_by


def parse_label(text: str) -> tuple[str, str]:
    """Split `name:value` at the first unescaped colon. In the name, a backslash escapes a colon or a backslash."""
    match = _LABEL.fullmatch(text)
    if match is None:
        raise ValueError("needs a name and a value, as in tenant:acme")
    escaped_name, value = match.groups()
    return _ESCAPE_SEQUENCE.sub(r"\1", escaped_name), value


def format_label(name: str, value: str) -> str:
    """The inverse of `parse_label`."""
    escaped_name = name.replace("\\", "\\\\").replace(":", "\\:")
    return f"{escaped_name}:{value}"


def _validate_labels(labels: object) -> None:
    if not isinstance(labels, Mapping) or not all(isinstance(text, str) for label in labels.items() for text in label):
        raise TypeError("the filter labels must map names to values, all of them strings")
    if not labels:
        raise ValueError("the filter labels is empty. To match any labels, leave the filter out")
