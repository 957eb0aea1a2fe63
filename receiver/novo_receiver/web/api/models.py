"""The API's models, and strict parsing of requests into them.

The OpenAPI document is generated from the models, including their names and docstrings.
Unknown input is an error: ignoring a filter would widen a delete.
"""

import asyncio
import json
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, cast
from urllib.parse import parse_qsl

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model
from starlette.requests import ClientDisconnect, Request

from novo_receiver.admin.deliveries import MAX_LINK_SECONDS
from novo_receiver.admin.filter_definitions import (
    FILTER_TEXTS,
    FILTER_TYPES,
    GROUP_BY_HELP,
    Filters,
    parse_label,
    validate_filter,
    validate_group_by,
)
from novo_receiver.admin.views import Delivery
from novo_receiver.errors import DeliveryError
from novo_receiver.ledger.base import Usage
from novo_receiver.limits import Limits
from novo_receiver.web.search import MAX_QUERY_CHARACTERS

MAX_PAGE_SIZE = 500
MAX_LABELS = 32

MAX_BODY_BYTES = 4096
REPEATABLE_PARAMETER = "label"


def _parse_time(text: str) -> datetime:
    """Pydantic would parse `since=2026` as Unix seconds, which matches everything."""
    try:
        timestamp = datetime.fromisoformat(text.upper())
    except ValueError:
        timestamp = None
    if timestamp is None or timestamp.tzinfo is None:
        raise ValueError("must be a time with a zone, such as 2026-01-31T12:00:00Z. In a URL, write + as %2B")
    return timestamp


def _parse_labels(pairs: list[str]) -> dict[str, str]:
    labels = {}
    for pair in pairs:
        name, value = parse_label(pair)
        if name in labels:
            raise ValueError(f"names {name!r} more than once")
        labels[name] = value
    return labels


def _validate_labels(pairs: list[str]) -> list[str]:
    _parse_labels(pairs)
    return pairs


NonEmptyText = Annotated[str, Field(min_length=1)]
ZonedTime = Annotated[datetime, BeforeValidator(_parse_time)]
Labels = Annotated[list[NonEmptyText], Field(max_length=MAX_LABELS), AfterValidator(_validate_labels)]


class Model(BaseModel):
    # `defer_build` postpones schema construction until first use, which shortens startup.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)


ModelT = TypeVar("ModelT", bound=Model)


class EmptyModel(Model):
    pass


def _build_filter_fields() -> dict[str, Any]:
    parameter_types = {str: NonEmptyText, datetime: ZonedTime}
    fields: dict[str, Any] = {}
    for name, value_type in FILTER_TYPES.items():
        field = Field(None, description=FILTER_TEXTS[name].description)
        if name == "labels":
            fields[REPEATABLE_PARAMETER] = (Labels | None, field)
        else:
            parameter_type: Any = parameter_types.get(value_type, value_type)
            validator = AfterValidator(partial(_validate_filter_value, name))
            fields[name] = (Annotated[parameter_type, validator] | None, field)
    return fields


def _validate_filter_value(name: str, value: object) -> object:
    validate_filter(name, value)
    return value


if TYPE_CHECKING:
    _FilterFields = Model
else:
    _FilterFields = create_model("FilterFields", __base__=Model, **_build_filter_fields())


class FilterQuery(_FilterFields):
    def to_filters(self) -> Filters:
        field_names = self.model_fields_set & FilterQuery.model_fields.keys()
        filters: dict[str, Any] = {name: getattr(self, name) for name in field_names}
        if "label" in filters:
            filters["labels"] = _parse_labels(filters.pop("label"))
        return cast(Filters, filters)


class ListQuery(FilterQuery):
    limit: int = Field(100, ge=1, le=MAX_PAGE_SIZE)
    cursor: NonEmptyText | None = None
    """The `next_cursor` of the previous page. Send the same filters with it."""


class UsageQuery(FilterQuery):
    group_by: Annotated[str, AfterValidator(validate_group_by)] | None = Field(None, description=GROUP_BY_HELP)


class SearchQuery(Model):
    q: str = Field(min_length=1, max_length=MAX_QUERY_CHARACTERS)
    """The text to find."""
    offset: int = Field(0, ge=0)
    """The byte offset at which to start, such as the previous `next_offset`."""


class UsageReport(Model):
    data: list[Usage]


class Page(Model):
    data: list[Delivery]
    next_cursor: str | None
    """Null on the last page."""


class LinkRequest(Model):
    expires_in: int | None = Field(ge=1, le=MAX_LINK_SECONDS, strict=True)
    """Seconds from now. Null for a permanent link, unless the delivery was answered with another URL."""
    download: bool = Field(False, strict=True)
    """Whether a browser downloads the file instead of displaying it."""


class Link(Model):
    url: str
    expires_at: str | None
    """Null for a permanent link."""


class Deleted(Model):
    deleted: int


class Error(Model):
    code: str
    message: str
    deleted: int | None = None
    """With `delete_incomplete`: the number of deliveries that were deleted."""
    problems: list[str] | None = None
    """With `delete_incomplete`: what remains, or may remain."""


class Failure(Model):
    error: Error


def parse_query(request: Request) -> dict[str, Any]:
    try:
        pairs = parse_qsl(request.scope["query_string"].decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise DeliveryError("invalid_request", "the query is not UTF-8") from None
    parameters: dict[str, Any] = {}
    for name, value in pairs:
        if "\0" in value:
            raise DeliveryError("invalid_request", f"{name}: contains NUL")
        if name == REPEATABLE_PARAMETER:
            parameters.setdefault(name, []).append(value)
        elif name in parameters:
            raise DeliveryError("invalid_request", f"{name}: is given more than once")
        else:
            parameters[name] = value
    return parameters


async def read_json_object(request: Request, limits: Limits) -> dict[str, Any]:
    body = await read_body(request, limits)
    try:
        fields = json.loads(body or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise DeliveryError("invalid_request", "the body is not a JSON object")
    return fields


async def read_body(request: Request, limits: Limits, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    body = b""
    try:
        async with asyncio.timeout(limits.api_body_timeout):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    raise DeliveryError("body_too_large", f"this route takes at most {max_bytes} bytes")
    except (TimeoutError, ClientDisconnect):
        raise DeliveryError("body_incomplete", "the request body is incomplete") from None
    return body


def validate_fields(model: type[ModelT], values: dict[str, Any], field_kind: str) -> ModelT:
    for name in values:
        if name not in model.model_fields:
            known_names = ", ".join(model.model_fields) or "none"
            raise DeliveryError("invalid_request", f"{name!r} is not a {field_kind}. This route takes: {known_names}")
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = [f"{detail['loc'][0]}: {detail['msg'].removeprefix('Value error, ')}" for detail in error.errors()]
        raise DeliveryError("invalid_request", "; ".join(problems)) from None
