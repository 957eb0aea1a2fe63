"""A label's usage, which triggers maintain, and the manual's quota recipe."""

import asyncio
import re
from contextlib import aclosing
from pathlib import Path

import pytest
from msgspec.structs import replace

from novo_receiver import Refused
from novo_receiver.ledger import open_ledger
from novo_receiver.ledger.base import Usage
from tests.support.admin import delete_matching
from tests.support.api import call_api, label_by_agent
from tests.support.console import ADMIN
from tests.support.databases import execute
from tests.support.ledgers import assert_label_usage_matches_rows, create_record, replace_envelope

pytestmark = pytest.mark.usefixtures("short_timeouts", "no_background")

ACME = {"tenant": "acme"}


def refuse_with_label(artifact):
    raise Refused("over quota", labels=ACME)


def assert_usage(harness, row_count, total_size):
    asyncio.run(assert_label_usage_matches_rows(harness.settings["ledger"]))
    assert harness.run(lambda deliveries: deliveries.get_usage(labels=ACME)) == [Usage(None, row_count, total_size)]


def load_quota_recipe():
    """Return the recipe's global variables. The caller sets `receiver`."""
    manual = (Path(__file__).parents[2] / "docs/tenants.md").read_text()
    source = re.search(r"## Enforce a quota.*?```python\n(.*?)\nreceiver = ", manual, re.DOTALL)[1]
    recipe = {}
    exec(source, recipe)
    return recipe


def test_label_usage_each_transition_equals_row_total(make_harness, faulty_adapter, ledger_url, tmp_path):
    harness = make_harness(
        ledger=ledger_url, storage=faulty_adapter, fallback=tmp_path / "fallback", before_save=label_by_agent
    )
    harness.deliver("1", agentId="acme")
    harness.deliver("other tenant", agentId="zeta")
    assert_usage(harness, 1, 1)
    [stored] = harness.records(labels=ACME)

    faulty_adapter.refusals["save"] = 10**9
    harness.deliver("12", agentId="acme")
    [held] = harness.records(status="held")
    assert_usage(harness, 2, 3)

    make_harness(ledger=ledger_url, storage=faulty_adapter, before_save=refuse_with_label).deliver("1234")
    assert len(harness.records(status="failed", labels=ACME)) == 1
    assert_usage(harness, 2, 3)

    faulty_adapter.refusals.clear()
    assert harness.run(lambda deliveries: deliveries.retry(held)).status == "stored"
    assert_usage(harness, 2, 3)

    (tmp_path / "files" / stored.storage_key).write_text("x")
    assert harness.run(lambda deliveries: deliveries.verify(stored))
    assert_usage(harness, 1, 2)

    assert delete_matching(harness, artifact_id=held.artifact_id) == 1
    assert_usage(harness, 0, 0)


def test_label_usage_changed_column_equals_row_total(novo, ledger_url):
    stored = replace(create_record(novo, "req_1", "owner"), status="stored")
    stored = replace_envelope(stored, labels=ACME)

    async def main():
        async with aclosing(open_ledger(ledger_url)) as ledger:
            await ledger.put([stored])
            await assert_label_usage_matches_rows(ledger_url)
            # A worker of 0.2 writes only these columns, too.
            for assignment in ("size = 0", "size = 5000000000", "status = 'working'", "status = 'held'"):
                await ledger.execute(f"UPDATE novo_deliveries SET {assignment}")
                await assert_label_usage_matches_rows(ledger_url)

    asyncio.run(main())


def test_label_usage_only_sole_label_reads_label_index(make_harness, ledger_url):
    harness = make_harness(ledger=ledger_url, before_save=label_by_agent)
    harness.deliver("1", agentId="acme")
    harness.deliver(b"12", agentId="acme")
    execute(ledger_url, "UPDATE novo_labels SET counted_size = 100")

    def get_usage(**arguments):
        return harness.run(lambda deliveries: deliveries.get_usage(**arguments))

    assert get_usage(labels=ACME) == [Usage(None, 2, 200)]
    assert get_usage(labels=ACME, kind="export") == [Usage(None, 1, 2)]
    assert get_usage(labels=ACME | {"plan": "other"}) == [Usage(None, 0, 0)]
    assert get_usage(labels=ACME, group_by="kind") == [Usage("export", 1, 2), Usage("tool_result", 1, 1)]


def test_openapi_usage_fields_are_required(make_harness):
    document = call_api(make_harness(admin_token=ADMIN), "GET", "/openapi.json").json()
    assert document["components"]["schemas"]["Usage"]["required"] == ["group", "count", "bytes"]


def test_quota_recipe_ignores_refused_deliveries_and_own_row(make_harness):
    recipe = load_quota_recipe()
    artifacts = []

    async def before_save(artifact):
        artifacts.append(artifact)
        return await recipe["enforce_quota"](artifact)

    harness = make_harness(before_save=before_save)
    recipe.update(receiver=harness.receiver, QUOTA_BYTES=10)
    for content in ("123456", "12345", "1234", "1"):
        harness.deliver(content, agentId="acme")
    assert [record.status for record in harness.records()] == ["failed", "stored", "failed", "stored"]
    # The tenant is at its quota, and the hook runs again for a file that is already counted.
    assert asyncio.run(recipe["enforce_quota"](artifacts[0])).labels == ACME


@pytest.mark.parametrize("status", ["held", "failed"])
def test_quota_recipe_retry_over_quota_stores_held_file(make_harness, faulty_adapter, tmp_path, status):
    recipe = load_quota_recipe()
    fallback_settings = {"fallback": tmp_path / "fallback"} if status == "held" else {}
    harness = make_harness(storage=faulty_adapter, before_save=recipe["enforce_quota"], **fallback_settings)
    recipe.update(receiver=harness.receiver, QUOTA_BYTES=10)
    faulty_adapter.refusals["save"] = 10**9
    harness.deliver("123456", agentId="acme")
    [held] = harness.records(status=status, held=True)

    faulty_adapter.refusals.clear()
    recipe["QUOTA_BYTES"] = 0
    retried = harness.run(lambda deliveries: deliveries.retry(held))

    assert (retried.status, retried.labels) == ("stored", ACME)
    assert (tmp_path / "files" / retried.storage_key).read_text() == "123456"
    assert harness.deliver("1", agentId="acme").status == 422
