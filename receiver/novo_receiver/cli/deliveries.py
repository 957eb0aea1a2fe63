"""The `deliveries` commands. `deliveries delete` is in deleting.py."""

import secrets
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from novo_receiver.admin.filter_definitions import GROUP_BY_HELP, Filters, validate_group_by
from novo_receiver.admin.views import to_public_fields
from novo_receiver.cli.deleting import delete_deliveries
from novo_receiver.cli.events import print_events, send_due_events, serialize_event
from novo_receiver.cli.loading import require_record, run_with_ledger
from novo_receiver.cli.options import (
    AppOption,
    ArtifactId,
    JsonOption,
    OptionalArtifactId,
    RunOption,
    SinceOption,
    add_filter_options,
    omit_none,
)
from novo_receiver.cli.output import (
    create_command_group,
    print_json,
    print_line,
    print_record,
    print_records,
    print_table,
    print_warning,
    show_progress,
)
from novo_receiver.errors import ReceiverError
from novo_receiver.server.loading import get_app_reference

if TYPE_CHECKING:
    from novo_receiver import Receiver, Record
    from novo_receiver.ledger.outbox import PendingEvent


app = create_command_group("Look up, fetch, rescue, verify and delete what was delivered.")


@app.command("list")
@add_filter_options
def list_deliveries(
    *,
    filters: Filters,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="At most this many.")] = 50,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """List deliveries, newest first."""
    records = run_with_ledger(app, lambda receiver: receiver.deliveries.list(limit=limit + 1, **filters))
    if as_json:
        print_json([to_public_fields(record) for record in records[:limit]])
    else:
        print_records(records[:limit])
    if len(records) > limit:
        print_warning(f"These are the newest {limit}. Raise --limit for more.")


@app.command("usage")
@add_filter_options
def show_usage(
    *,
    filters: Filters,
    group_by: Annotated[str | None, typer.Option(metavar="FIELD", help=GROUP_BY_HELP)] = None,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Total the number and size of stored and held deliveries."""
    if group_by is not None:
        try:
            validate_group_by(group_by)
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--group-by") from None
    groups = run_with_ledger(app, lambda receiver: receiver.deliveries.get_usage(group_by=group_by, **filters))
    if as_json:
        print_json({"data": [vars(usage) for usage in groups]})
        return
    rows = [(usage.group or "-", usage.count, usage.bytes) for usage in groups]
    print_table([("GROUP", "COUNT", "BYTES"), *rows])


@app.command("show")
def show_delivery(artifact_id: ArtifactId, app: AppOption = None, as_json: JsonOption = False) -> None:
    """Show one delivery: its response, errors, held status, next retry and undelivered events."""

    async def operation(receiver: "Receiver") -> tuple["Record", list["PendingEvent"]]:
        return await require_record(receiver, artifact_id), await receiver.events.pending(artifact_id)

    record, events = run_with_ledger(app, operation)
    if as_json:
        print_json(to_public_fields(record) | {"events": [serialize_event(event) for event in events]})
        return
    print_record(record)
    if events:
        print_line()
        print_events(events)


@app.command("get")
def get_file(
    artifact_id: ArtifactId,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="A new file, a directory, or - for standard output.")
    ] = ".",
    app: AppOption = None,
) -> None:
    """Copy a stored or held file, and verify its SHA-256."""

    async def operation(receiver: "Receiver") -> None:
        await _copy_file(receiver, await require_record(receiver, artifact_id), output)

    run_with_ledger(app, operation)


@app.command("retry")
def retry_deliveries(
    artifact_id: OptionalArtifactId = None,
    retry_all: Annotated[bool, typer.Option("--all", help="All unfinished deliveries that were not refused.")] = False,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Finish held deliveries and rescue failed url exports now.

    A running receiver does this automatically. With --all, this runs one pass of that work and sends due events,
    for platforms that suspend idle processes. Novo is not notified: the file is stored, but an export that failed
    stays failed for the agent.

    With --all, exits with 1 if a retryable delivery remains. With an id, exits with 1 unless the file is then in
    its store.
    """
    from novo_receiver.admin.retries import RetryPass, RetryResult

    if retry_all == bool(artifact_id):
        raise ReceiverError("give an artifact id or --all")

    async def operation(receiver: "Receiver") -> tuple[list[RetryResult], Exception | None]:
        components = receiver._components
        retry_pass = RetryPass(components.ledger, components.retrier, components.reconciler, components.health)
        records = [await require_record(receiver, artifact_id)] if artifact_id else await retry_pass.find_records()
        for record in records:
            _require_same_configuration(record, receiver, has_app=bool(get_app_reference(app)))
        results = []
        with show_progress("Retrying", len(records)) as advance:
            async for result in retry_pass.run(records):
                results.append(result)
                advance(1)
        if retry_all:
            await send_due_events(receiver)
        return results, retry_pass.fallback_error

    results, fallback_error = run_with_ledger(app, operation)
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        print_table(results)
    outcomes = {result.result for result in results}
    if "rescued" in outcomes:
        print_warning("Novo is not told of a rescue. If the agent saw the export fail, it does not learn of the file.")
    if "cannot be rescued" in outcomes:
        print_warning("`novo-receiver deliveries delete ID` clears one that cannot be rescued.")
    if fallback_error:
        raise ReceiverError(f"the fallback store could not be searched: {fallback_error}")
    if not results:
        print_warning("Nothing is held, and nothing has failed.")
    if "not rescued" in outcomes or (artifact_id and outcomes & {"cannot be rescued", "deleted"}):
        raise typer.Exit(1)


@app.command("verify")
def verify_deliveries(
    artifact_id: OptionalArtifactId = None,
    run: RunOption = None,
    since: SinceOption = None,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Rehash stored and held files against the ledger.

    Exits with 1 if a file is missing, changed or unreadable, or if the store holds files that the ledger does
    not know. A damaged file's row is marked, so that `retry` or a redelivery repairs it.
    """
    from novo_receiver.admin.verification import VerifyResult, expects_file
    from novo_receiver.reconciliation.consistency import ConsistencyIssue

    async def operation(receiver: "Receiver") -> tuple[int, list[VerifyResult], list[ConsistencyIssue]]:
        if artifact_id:
            record = await require_record(receiver, artifact_id)
            if not expects_file(record):
                raise ReceiverError(f"{artifact_id} has no file to verify: its status is {record.status}")
        issues = [] if artifact_id else await receiver._components.checker.find_issues(ignore_markers=True)
        filters = omit_none(artifact_id=artifact_id, run_id=run, since=since)
        records = (record async for record in receiver.deliveries.scan(**filters) if expects_file(record))
        checked_count = 0
        problems = []
        with show_progress("Verifying") as advance:
            async for result in receiver._components.verifier.verify_each(records):
                checked_count += 1
                advance(1)
                if result.problem:
                    problems.append(result)
        return checked_count, problems, issues

    checked_count, problems, issues = run_with_ledger(app, operation)
    if as_json:
        print_json({"checked": checked_count, "problems": [problem._asdict() for problem in problems]})
    else:
        print_table(problems)
        print_line(f"Files checked: {checked_count}. Problems: {len(problems)}.")
    if problems and len(problems) == checked_count:
        print_warning("No file passed. Check that NOVO_RECEIVER_STORAGE and --app are the receiver's own.")
    for issue in issues:
        print_warning(f"{'error' if issue.is_confirmed else 'note'}: {issue.text}")
    if problems or any(issue.is_confirmed for issue in issues):
        raise typer.Exit(1)


app.command("delete")(delete_deliveries)


async def _copy_file(receiver: "Receiver", record: "Record", output: str) -> None:
    from novo_adapters._support.threads import PipelinedExecutor

    async def write_content(file: BinaryIO) -> None:
        with show_progress("Copying", record.size) as advance:
            async with PipelinedExecutor() as executor:
                async for chunk in receiver.deliveries.stream(record):
                    await executor.submit(file.write, chunk)
                    advance(len(chunk))

    if output == "-":
        await write_content(sys.stdout.buffer)
        return
    output_path = _resolve_output_path(output, record.filename)
    temporary_path = output_path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with temporary_path.open("xb") as file:
            await write_content(file)
        temporary_path.rename(output_path)
    except FileNotFoundError:
        location = "the fallback store" if record.held else "the store"
        raise ReceiverError(f"{record.storage_key or record.artifact_id} is missing from {location}") from None
    finally:
        temporary_path.unlink(missing_ok=True)
    print_line(str(output_path))


def _resolve_output_path(output: str, filename: str) -> Path:
    output_path = Path(output, filename) if output.endswith("/") or Path(output).is_dir() else Path(output)
    if output_path.exists():
        raise ReceiverError(f"{output_path} exists. Name a new file with --output")
    if not output_path.parent.is_dir():
        raise ReceiverError(f"there is no directory {output_path.parent}")
    return output_path


def _require_same_configuration(record: "Record", receiver: "Receiver", *, has_app: bool) -> None:
    """Raise if a retry would lack code or a setting of the receiver that took the delivery."""
    from novo_receiver.ledger import state

    entry = state.from_record(record)
    components = receiver._components
    if entry.requires_app and not has_app:
        raise ReceiverError(
            "the delivery belongs to a receiver whose storage or hooks are set in your own code. "
            "Give --app module:attribute, so that the retry uses the same code"
        )
    if "before_save_url" in entry.required_settings and not components.hooks.has_before_save:
        raise ReceiverError(
            "the delivery belongs to a receiver that calls before_save over HTTP. Set "
            "NOVO_RECEIVER_BEFORE_SAVE_URL and NOVO_RECEIVER_BEFORE_SAVE_SECRET, so that the retry calls it too"
        )
    if "url_template" in entry.required_settings and entry.response is None and not components.settings.url_template:
        raise ReceiverError(
            "the delivery belongs to a receiver whose files are private. "
            "Set NOVO_RECEIVER_URL_TEMPLATE, so that the retry makes no permanent link"
        )
