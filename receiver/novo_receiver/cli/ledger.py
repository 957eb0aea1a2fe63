"""The `ledger` commands: rebuild and copy."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from novo_receiver.cli.loading import run_with_ledger, run_with_receiver
from novo_receiver.cli.options import AppOption, JsonOption
from novo_receiver.cli.output import create_command_group, print_json, print_line, print_warning, show_progress

if TYPE_CHECKING:
    from novo_receiver import Receiver
    from novo_receiver.reconciliation.ledger_copy import CopyResult
    from novo_receiver.reconciliation.rebuild import RebuildResult

app = create_command_group("Rebuild the ledger from the stores, or copy it to another database.")


@app.command("rebuild")
def rebuild_ledger(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count the files that have no row.")] = False,
    store: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A store that the `stores` function resolves. Repeat for each store."),
    ] = None,
    adopt: Annotated[bool, typer.Option("--adopt", help="Take over the files of another deployment.")] = False,
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Create a row for each stored file that has none. It is idempotent, and safe while a receiver is running.

    Labels come from calling before_save again: over HTTP if that is set, or in your code with --app.
    Exits with 1 if a store or a file could not be read, or if the HTTP hook failed.
    """
    with_labels = False

    async def operation(receiver: "Receiver") -> "RebuildResult":
        nonlocal with_labels
        # Without a hook, the labels must stay unknown. Empty ones would hide the row from a delete by label.
        with_labels = receiver._components.hooks.has_before_save
        with show_progress("Rebuilding") as advance:
            return await receiver._components.rebuilder.run(
                dry_run=dry_run, with_labels=with_labels, adopt=adopt, stores=store or (), on_file=lambda: advance(1)
            )

    result = run_with_receiver(app, operation)
    if as_json:
        print_json(asdict(result))
    else:
        _print_rebuild_result(result, with_labels)
    for problem in result.problems:
        print_warning(f"error: {problem}")
    if result.problems:
        raise typer.Exit(1)


@app.command("copy")
def copy_ledger(
    to: Annotated[str, typer.Option(metavar="URL", help="The target ledger: sqlite:///… or postgresql://….")],
    app: AppOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy every row, and the held files, to another ledger.

    Run it again after the receivers have switched, to copy the rows that were added or changed since.
    """

    async def operation(receiver: "Receiver") -> "CopyResult":
        total, _ = await receiver.deliveries.totals()
        with show_progress("Copying", total) as advance:
            return await receiver._components.ledger_copier.run(to, advance)

    result = run_with_ledger(app, operation)
    if as_json:
        print_json(asdict(result))
    else:
        row_summary = f"Rows added: {result.added}. Updated: {result.updated}. Removed: {result.removed}."
        print_line(f"{row_summary} Held files copied: {result.held_files}.")
    if result.kept:
        print_warning(
            "error: the source no longer has some rows whose files may still exist, so the target keeps them, "
            f"such as {', '.join(result.kept)}. If they should be deleted, delete them with the new ledger"
        )
        raise typer.Exit(1)


def _print_rebuild_result(result: "RebuildResult", with_labels: bool) -> None:
    if result.foreign:
        print_line(f"Files of another deployment, which were skipped: {result.foreign}.")
    if result.dry_run:
        print_line(f"Files listed: {result.listed}. Files with no row: {result.added}.")
        return
    print_line(f"Files listed: {result.listed}. Rows added: {result.added}.")
    if result.without_description:
        print_line(
            f"Files with no description, whose thread, agent and labels are not known: {result.without_description}."
        )
    if unlabelled_count := result.without_labels - result.without_description:
        cause = "neither --app nor NOVO_RECEIVER_BEFORE_SAVE_URL gave a before_save hook"
        if with_labels:
            cause = "before_save raised or refused"
        print_line(f"Rows whose labels are not known, because {cause}: {unlabelled_count}.")
    if result.unreadable:
        print_line(f"Files that got no row because of an error: {result.unreadable}.")
