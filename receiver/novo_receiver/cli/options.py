"""The arguments and options that commands share, and their parsers."""

import functools
import inspect
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from novo_receiver.admin.filter_definitions import FILTER_TEXTS, FILTER_TYPES, parse_label, validate_filter
from novo_receiver.server.loading import APP_VARIABLE

TIME_HELP = "an age (90min, 12h, 30d, 8w) or an ISO date or time, in UTC unless it has an offset."
_AGE_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_time(text: str) -> datetime:
    # No bare `m`: `--older-than 6m` could mean months, and would delete all but six minutes.
    if age := re.fullmatch(r"([0-9]{1,4})(s|min|h|d|w)", text):
        return datetime.now(UTC) - timedelta(**{_AGE_UNITS[age[2]]: int(age[1])})
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not {TIME_HELP}") from None
    return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)


JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AppOption = Annotated[
    str | None,
    typer.Option("--app", metavar="MODULE:ATTRIBUTE", help=f"Your own Receiver. Also read from {APP_VARIABLE}."),
]
ArtifactId = Annotated[str, typer.Argument(metavar="ARTIFACT_ID", help="The artifactId in the response.")]
OptionalArtifactId = Annotated[str | None, typer.Argument(metavar="[ARTIFACT_ID]", help="Only this artifact.")]
RunOption = Annotated[str | None, typer.Option(metavar="ID", help="Only this run.")]
SinceOption = Annotated[datetime | None, typer.Option(parser=parse_time, metavar="TIME", help=f"From {TIME_HELP}")]


def add_filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's parameter `filters` by one option for each filter."""
    filter_names = [name for name, text in FILTER_TEXTS.items() if text.options]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {name: arguments.pop(name) for name in filter_names}
        values["labels"] = parse_labels(values["labels"])
        filters = omit_none(**values)
        for name, value in filters.items():
            try:
                validate_filter(name, value)
            except ValueError as error:
                raise typer.BadParameter(str(error), param_hint=FILTER_TEXTS[name].options[0]) from None
        command(filters=filters, **arguments)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "filters":
            parameters += [_build_filter_parameter(name) for name in filter_names]
        else:
            parameters.append(parameter)
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _build_filter_parameter(name: str) -> inspect.Parameter:
    text = FILTER_TEXTS[name]
    value_type = list[str] if name == "labels" else FILTER_TYPES[name]
    option = typer.Option(*text.options, metavar=text.metavar, help=text.description)
    if value_type is datetime:
        option.parser = parse_time
        option.help = f"{text.description} It is {TIME_HELP}"
    annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def omit_none(**options: Any) -> Any:
    """Return the filters whose options were passed."""
    return {name: value for name, value in options.items() if value is not None}


def parse_labels(options: list[str] | None) -> dict[str, str] | None:
    labels: dict[str, str] = {}
    for option in options or []:
        try:
            name, value = parse_label(option)
        except ValueError as error:
            raise typer.BadParameter(f"{option!r} {error}", param_hint="--label") from None
        if labels.setdefault(name, value) != value:
            raise typer.BadParameter(f"no delivery has two values for {name!r}", param_hint="--label")
    return labels or None
