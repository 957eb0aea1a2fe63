"""The list's search form, and its parameters in the URL. The filters are those of the API, under the same names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, get_args

from novo_receiver.admin.filter_definitions import FILTER_TEXTS, FILTER_TYPES
from novo_receiver.admin.filters import build_query
from novo_receiver.errors import DeliveryError
from novo_receiver.ledger import Query
from novo_receiver.web.api.models import REPEATABLE_PARAMETER, FilterQuery, validate_fields

FILTER_PARAMETERS = (*(REPEATABLE_PARAMETER if name == "labels" else name for name in FILTER_TYPES), "waiting")
FORM_PARAMETERS = ("q", "view", *FILTER_PARAMETERS)
TIME_PARAMETERS = ("since", "before")
PERIODS = {"Last hour": timedelta(hours=1), "Last 24 hours": timedelta(days=1), "Last 7 days": timedelta(days=7)}
_BOOLEAN_OPTIONS = {"true": "Yes", "false": "No"}
_LABEL_FIELD = re.compile(r"label_\d+")

SearchForm = dict[str, Any]
"""The non-blank parameters. Each is a string, except `label`, which is a list."""


class FormField(NamedTuple):
    name: str
    label: str
    description: str
    value: str
    options: Mapping[str, str] | None
    """Labels by value, or None for a text input."""


def parse_search_form(parameters: Mapping[str, Any]) -> SearchForm:
    search_form: SearchForm = {}
    for name in FORM_PARAMETERS:
        if name == REPEATABLE_PARAMETER:
            value: str | list[str] = [label.strip() for label in parameters.get(name, []) if label.strip()]
        else:
            value = parameters.get(name, "").strip()
        if value:
            search_form[name] = value
    return search_form


def convert_submitted_fields(fields: Mapping[str, str]) -> dict[str, Any]:
    """Return URL parameters. The form has a numbered input for each label, and two inputs for each time."""
    parameters: dict[str, Any] = dict(fields)
    parameters[REPEATABLE_PARAMETER] = [value for name, value in fields.items() if _LABEL_FIELD.fullmatch(name)]
    for name in TIME_PARAMETERS:
        if time_of_day := fields.get(f"{name}_time"):
            date = fields.get(name) or datetime.now(UTC).date().isoformat()
            parameters[name] = f"{date}T{time_of_day}"
    return parameters


def build_filter_query(search_form: SearchForm) -> Query:
    """Raise `invalid_request` for a filter that cannot be applied."""
    values = {name: value for name, value in search_form.items() if name in FILTER_PARAMETERS}
    waiting = values.pop("waiting", None)
    if waiting not in (None, "true"):
        raise DeliveryError("invalid_request", "waiting: must be true, or be left out")
    for name in TIME_PARAMETERS:
        if name in values:
            timestamp = _parse_utc_time(values[name])
            if timestamp is None:
                message = f"{name}: must be a date or a time, such as 2026-01-31 or 2026-01-31T12:00"
                raise DeliveryError("invalid_request", message)
            values[name] = timestamp.isoformat()
    filters = validate_fields(FilterQuery, values, "filter").to_filters()
    return replace(build_query(filters, limit=1), waiting=waiting is not None)


def list_form_fields(search_form: SearchForm) -> list[FormField]:
    """Return the inputs, except those of status, times and labels. An id has one only if it is in the URL."""
    fields = []
    for name, value_type in FILTER_TYPES.items():
        is_unused_id = name.endswith("_id") and name not in search_form
        if name in ("status", "labels", *TIME_PARAMETERS) or is_unused_id:
            continue
        options = {choice: _format_label(choice) for choice in get_args(value_type)} or None
        if value_type is bool:
            options = _BOOLEAN_OPTIONS
        value = search_form.get(name, "")
        # The "Held" tab filters on the status, which matches fewer deliveries than the field `held`.
        label = "In fallback store" if name == "held" else _format_label(name)
        fields.append(FormField(name, label, FILTER_TEXTS[name].description, value, options))
    description = "Only deliveries whose retry is scheduled or running."
    fields.append(FormField("waiting", "Will be retried", description, search_form.get("waiting", ""), {"true": "Yes"}))
    return fields


def split_time(text: str) -> tuple[str, str]:
    """Return the values of a date input and a time input, in UTC. The second is empty for midnight."""
    timestamp = _parse_utc_time(text)
    if timestamp is None:
        return "", ""
    time_of_day = timestamp.time().isoformat("milliseconds").removesuffix(".000").removesuffix(":00")
    return timestamp.date().isoformat(), "" if time_of_day == "00:00" else time_of_day


def get_period_starts() -> dict[str, str]:
    """Return the value of `since` for each shortcut."""
    now = datetime.now(UTC)
    return {"Today": now.date().isoformat()} | {name: f"{now - age:%Y-%m-%dT%H:%M}" for name, age in PERIODS.items()}


def _parse_utc_time(text: str) -> datetime | None:
    """A time with no zone is in UTC, as the form's labels say."""
    try:
        timestamp = datetime.fromisoformat(text.upper())
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        return None


def _format_label(name: str) -> str:
    return name.replace("_", " ").capitalize()
