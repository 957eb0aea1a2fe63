"""A delete names the rows for which its filter cannot be evaluated, and gives a remedy for the caller."""

import pytest

from novo_receiver import DeleteIncomplete
from tests.support.admin import delete_matching
from tests.support.api import call_api, deliver_and_get_id
from tests.support.console import TOKENS, ConsoleClient, get_text
from tests.support.databases import execute

REMEDIES = {
    "python": "delete_matching(",
    "command": "novo-receiver deliveries show",
    "api": "GET /api/deliveries/",
    "console": "Deliveries page",
}


@pytest.mark.parametrize("caller", REMEDIES)
def test_delete_indeterminate_rows_are_named_with_remedy(make_harness, cli, tmp_path, caller):
    harness = make_harness(**TOKENS)
    ledger_url = harness.settings["ledger"]
    artifact_ids = [deliver_and_get_id(harness) for _ in range(7)]
    execute(ledger_url, "UPDATE novo_deliveries SET content_kind = 'unknown', thread_id = NULL")

    if caller == "python":
        with pytest.raises(DeleteIncomplete) as caught:
            delete_matching(harness, thread_id="mine")
        message = str(caught.value)
    elif caller == "command":
        env = {"NOVO_RECEIVER_LEDGER": ledger_url, "NOVO_RECEIVER_STORAGE": str(tmp_path / "files")}
        env["NOVO_RECEIVER_SECRET"] = harness.settings["secret"]
        message = cli("deliveries", "delete", "--thread", "mine", "--yes", env=env, code=1).stderr
    elif caller == "api":
        message = call_api(harness, "DELETE", "/deliveries?thread_id=mine").text
    else:
        message = get_text(ConsoleClient(harness).delete("thread_id=mine", {"selection": "{}"}))

    newest_ids = ", ".join(reversed(artifact_ids[2:]))
    assert f"7 ({newest_ids} and 2 more)" in message
    assert [name for name, remedy in REMEDIES.items() if remedy in message] == [caller]
    assert "before_save" not in message
