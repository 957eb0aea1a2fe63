"""Reading, verifying, deleting and rebuilding, with the files in a bucket behind the latency proxy."""

import hashlib
import json

from benchmarks.features.context import BenchmarkContext, create_api_client, list_artifact_ids, run_command
from benchmarks.latency_proxy import LatencyProxy
from novo_adapters._support import KIB, MIB
from novo_receiver import Receiver
from tests.support.console import ConsoleClient, get_text
from tests.support.serve import Serve, ServeWithCode

RUN_COUNT = 60
FILES_PER_RUN = 25
FILES_PER_THREAD = 300
LARGE_FILE_COUNT = 4
TENANT_COUNT = 40

TENANTS_APP = """
import json, os
from novo_adapters import FsspecAdapter
from novo_receiver import Placement

def find_store(name):
    options = json.loads(os.environ["NOVO_RECEIVER_STORAGE_OPTIONS"])
    return FsspecAdapter(f"{os.environ['TENANTS_BUCKET']}/{name}", **options)

receiver = Receiver(stores=find_store, before_save=lambda artifact: Placement(store=artifact.origin.run_id))
"""


async def measure_small_files(context: BenchmarkContext) -> None:
    with LatencyProxy(context.minio.port) as latency_proxy:
        settings = context.build_settings(**context.create_unique_bucket(latency_proxy))
        with Serve(**settings) as server:
            for run in range(RUN_COUNT):
                await context.deliver(server, "text", 4 * KIB, FILES_PER_RUN, FILES_PER_RUN, f"run_{run}")
            count = RUN_COUNT * FILES_PER_RUN
            with context.report_duration(f"`doctor`, with its first comparison of {count:,} files", "Command"):
                assert "no file was found that the ledger does not know" in run_command(
                    server, "doctor", NOVO_API_URL=""
                )
            with context.report_duration(f"Verify {count:,} files of 4 KiB", "Command"):
                assert f"Files checked: {count}." in run_command(server, "deliveries verify")
            await _measure_one_small_file(context, server, settings)
            await _delete_threads(context, server, settings)
            with context.report_duration(f"Rebuild the ledger from {count:,} files", "Command"):
                output = run_command(server, "ledger rebuild --json", NOVO_RECEIVER_LEDGER="sqlite:///rebuilt.db")
            assert json.loads(output)["added"] == count


async def measure_large_files(context: BenchmarkContext) -> None:
    with LatencyProxy(context.minio.port) as latency_proxy:
        settings = context.build_settings(**context.create_unique_bucket(latency_proxy))
        with Serve(**settings) as server, create_api_client(server) as api:
            delivered = await context.deliver(server, "url", 64 * MIB, LARGE_FILE_COUNT, LARGE_FILE_COUNT)
            artifact_id = list_artifact_ids(delivered)[0]
            with context.report_duration(f"Verify {LARGE_FILE_COUNT} files of 64 MiB", "Command"):
                assert f"Files checked: {LARGE_FILE_COUNT}." in run_command(server, "deliveries verify")
            with context.report_duration("Get one", "Command"):
                run_command(server, f"deliveries get {artifact_id} --output copy")
            with context.report_duration("Get one", "API"):
                content = api.get(f"deliveries/{artifact_id}/content").content
            async with _create_receiver(server, settings) as receiver:
                record = await receiver.deliveries.get(artifact_id)
                await receiver._components.health.check_stores()  # Connect before timing.
                with context.report_duration("Verify one", "Python"):
                    assert await receiver.deliveries.verify(record) is None
            assert hashlib.sha256(content).hexdigest() == record.sha256
            with context.report_duration("Delete one", "API"):
                assert api.delete(f"deliveries/{artifact_id}").json() == {"deleted": 1}


async def measure_many_stores(context: BenchmarkContext) -> None:
    with LatencyProxy(context.minio.port) as latency_proxy:
        server = ServeWithCode(TENANTS_APP, **context.build_settings(**context.create_unique_bucket(latency_proxy)))
        server.env["TENANTS_BUCKET"] = context.create_unique_bucket(latency_proxy)["storage"]
        with server, create_api_client(server) as api:
            for tenant in range(TENANT_COUNT):
                await context.deliver(server, "text", 4 * KIB, 1, 1, f"run_{tenant}")
            for tenant, operation in enumerate(["Delete a run, with the first comparison", "Delete another run"]):
                with context.report_duration(operation, "API"):
                    assert api.delete(f"deliveries?run_id=run_{tenant}").json() == {"deleted": 1}


async def _measure_one_small_file(context: BenchmarkContext, server: Serve, settings: dict) -> None:
    for_api, for_console, for_python = list_artifact_ids(await context.deliver(server, "text", 4 * KIB, 3, 3))
    with create_api_client(server) as api:
        with context.report_duration("Get one", "API"):
            api.get(f"deliveries/{for_api}/content").raise_for_status()
        with context.report_duration("Delete one", "API"):
            assert api.delete(f"deliveries/{for_api}").json() == {"deleted": 1}
    console_client = ConsoleClient(server)
    query = f"artifact_id={for_console}"
    form = console_client.open_delete_form(query)
    with context.report_duration("Delete one", "Console"):
        page = console_client.delete(query, form)
    assert "Deleted 1 delivery" in get_text(page)
    async with _create_receiver(server, settings) as receiver:
        record = await receiver.deliveries.get(for_python)
        await receiver._components.health.check_stores()  # Connect before timing.
        with context.report_duration("Verify one", "Python"):
            assert await receiver.deliveries.verify(record) is None
        with context.report_duration("Delete one", "Python"):
            assert await receiver.deliveries.delete([record]) == 1


async def _delete_threads(context: BenchmarkContext, server: Serve, settings: dict) -> None:
    for interface in ("command", "python", "api"):
        await context.deliver(server, "text", 4 * KIB, FILES_PER_THREAD, 32, f"run_{interface}")
    operation = f"Delete a thread of {FILES_PER_THREAD}"
    with context.report_duration(operation, "Command"):
        assert f"Deleted: {FILES_PER_THREAD}." in run_command(
            server, "deliveries delete --thread thread_run_command --yes"
        )
    async with _create_receiver(server, settings) as receiver:
        await receiver._components.health.check_stores()  # Connect before timing.
        with context.report_duration(operation, "Python"):
            assert await receiver.deliveries.delete_matching(thread_id="thread_run_python") == FILES_PER_THREAD
    with create_api_client(server) as api, context.report_duration(operation, "API"):
        assert api.delete("deliveries?thread_id=thread_run_api").json() == {"deleted": FILES_PER_THREAD}


def _create_receiver(server: Serve, settings: dict) -> Receiver:
    return Receiver(**settings, ledger=f"sqlite:///{server.directory}/novo-receiver.db")
