"""A client that disconnects before the response, under `serve` and behind the example nginx."""

import json
import signal
import ssl

import pytest

from tests.support.connections import connect, raw_request
from tests.support.nginx import Nginx
from tests.support.processes import wait_until

# A delivery begins only once the receiver has detected the disconnect.
APP_WAITING_FOR_DISCONNECT = """
import asyncio, pathlib
from novo_receiver.web.results import ResultsEndpoint

deliver = ResultsEndpoint._deliver

async def deliver_after_disconnect(endpoint, delivery, request):
    pathlib.Path("started").touch()
    while not request.report.is_client_disconnected():
        await asyncio.sleep(0.01)
    return await deliver(endpoint, delivery, request)

ResultsEndpoint._deliver = deliver_after_disconnect
"""


def test_serve_client_gone_before_request_is_read_reports_disconnect(serve_with, novo):
    server = serve_with(APP_WAITING_FOR_DISCONNECT, limits={"disconnect_watch_delay": 600})
    server.popen.send_signal(signal.SIGSTOP)
    try:
        with connect(server) as connection:
            connection.sendall(raw_request(novo, novo.delivery("x")))
    finally:
        server.popen.send_signal(signal.SIGCONT)

    [line] = server.wait_for("delivery")
    assert (line["level"], line["outcome"], line["export_failed"]) == ("warning", "stored", True)


@pytest.mark.parametrize("size", [10, 500_000])
def test_nginx_client_disconnect_is_shown_by_commands(serve_with, novo, stack, cli, tmp_path, size):
    settings = {"ledger": f"sqlite:///{tmp_path}/ledger.db", "storage": tmp_path / "files"}
    server = serve_with(APP_WAITING_FOR_DISCONNECT, **settings)
    nginx = stack.enter_context(Nginx(server))
    context = ssl.create_default_context(cafile=nginx.certificate)
    request = raw_request(novo, novo.delivery(bytes(size))).replace(b"\r\n", b"\r\nHost: receiver\r\n", 1)
    with context.wrap_socket(connect(nginx), server_hostname="127.0.0.1") as connection:
        connection.sendall(request)
        wait_until((server.directory / "started").exists)

    [line] = server.wait_for("delivery")
    assert (line["level"], line["outcome"], line["disconnected"]) == ("warning", "stored", True)
    [fields] = json.loads(cli("deliveries", "list", "--json", env=server.env).stdout)
    assert (fields["status"], fields["export_failed"]) == ("stored", True)
    header, row = cli("deliveries", "list", env=server.env).stdout.splitlines()
    assert row[header.index("EXPORT FAILED") :].startswith("yes")
    output = cli("deliveries", "show", fields["artifact_id"], env=server.env).stdout
    shown_fields = dict(line.split(maxsplit=1) for line in output.splitlines())
    assert (shown_fields["export_failed"], shown_fields["duration_ms"]) == ("yes", str(fields["duration_ms"]))
