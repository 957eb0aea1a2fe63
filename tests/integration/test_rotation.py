"""The steps of docs/rotation.md, read from that page, on two replicas under traffic."""

import base64
import itertools
import re
import secrets
import threading
from pathlib import Path

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.console import ConsoleClient
from tests.support.harness import http
from tests.support.mcp import post_mcp
from tests.support.origin import reply
from tests.support.processes import wait_until
from tests.support.serve import to_environment

PAGE = Path(__file__).parents[2] / "docs/rotation.md"
SECRET_SETTINGS = ("secret", "link_key", "admin_token", "read_token", "mcp_token", "events_secret")
TOKEN_SETTINGS = ("admin_token", "read_token")


def generate_secrets():
    """The format of an events secret is valid for every secret."""
    return {name: "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode() for name in SECRET_SETTINGS}


def read_steps(heading):
    """Return the settings that each numbered step of a section deploys. They are empty for any other step."""
    section = PAGE.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    steps = re.findall(r"^\d\. .*", section, re.MULTILINE)
    return [re.findall(r"`NOVO_RECEIVER_(\w+)=([\w,]*)`", step) for step in steps]


class Cluster:
    """Two replicas, a round-robin load balancer, and an event backend."""

    def __init__(self, make_harness, make_origin, **settings):
        self._make_harness = make_harness
        self._locks = [threading.Lock(), threading.Lock()]
        self._indexes = itertools.cycle([0, 1])
        self.backend_secret = settings["events_secret"]
        self.event_artifact_ids = set()
        self.rejected_event_count = 0
        self.url = make_origin(self._forward_request).url
        self.settings = {**settings, "public_url": self.url, "events_url": make_origin(self._receive_event).url}
        self.replicas = [make_harness(**self.settings) for _ in self._locks]

    def restart_replica(self, index):
        previous = self.replicas[index]
        replacement = self._make_harness(**self.settings)
        with self._locks[index]:
            self.replicas[index] = replacement
        previous.server.close()

    def get_statuses(self, url, headers=None):
        """Return the status of a GET on each replica."""
        statuses = []
        for index, lock in enumerate(self._locks):
            with lock:
                replica_url = httpx.URL(url).copy_with(port=self.replicas[index].server.port)
                statuses.append(http.get(replica_url, headers=headers).status_code)
        return statuses

    def get_mcp_statuses(self, token):
        statuses = []
        for index, lock in enumerate(self._locks):
            with lock:
                statuses.append(post_mcp(self.replicas[index].url, "tools/list", token=token).status_code)
        return statuses

    def _forward_request(self, request):
        index = next(self._indexes)
        with self._locks[index]:
            url = self.replicas[index].url + request.path
            response = http.request(request.command, url, content=request.body, headers=dict(request.headers))
        headers = {name: response.headers[name] for name in ("content-type", "set-cookie") if name in response.headers}
        reply(response.status_code, response.content, headers)(request)

    def _receive_event(self, request):
        try:
            event = Webhook(self.backend_secret).verify(request.body, dict(request.headers))
        except WebhookVerificationError:
            self.rejected_event_count += 1
            reply(401)(request)
        else:
            self.event_artifact_ids.add(event["data"]["artifact_id"])
            reply(204)(request)


class Traffic:
    """Each round sends deliveries and duplicates, and uses the links, tokens and sessions on both replicas."""

    def __init__(self, cluster, novo, handler_id):
        self._cluster = cluster
        self._novo = novo
        self._handler_id = handler_id
        self._first_delivery = novo.delivery("first")
        self.answers = [novo.send(self._first_delivery, handler_id).answer]
        self.round_count = 0
        self.stopping = threading.Event()
        self.credentials = {}
        self.mcp_token = cluster.settings["mcp_token"]
        for setting in TOKEN_SETTINGS:
            self.use_token(setting, cluster.settings[setting])

    def use_token(self, setting, token):
        self.credentials[setting] = (token, ConsoleClient(self._cluster, token).cookie)

    def get_token_statuses(self, token, cookie):
        api_url = f"{self._cluster.url}/api/deliveries?limit=1"
        api_statuses = self._cluster.get_statuses(api_url, {"Authorization": f"Bearer {token}"})
        return api_statuses + self._cluster.get_statuses(f"{self._cluster.url}/console/", {"Cookie": cookie})

    def run(self):
        while not self.stopping.is_set():
            self._run_round()
            self.round_count += 1

    def _run_round(self):
        for _ in self._cluster.replicas:
            verdict = self._novo.send(self._novo.delivery("x"), self._handler_id)
            assert verdict.status == 200
            self.answers.append(verdict.answer)
            assert self._cluster.get_statuses(verdict.answer["url"]) == [200, 200]
        for _ in self._cluster.replicas:
            assert self._novo.send(self._first_delivery, self._handler_id).answer == self.answers[0]
        assert self._cluster.get_statuses(self.answers[0]["url"]) == [200, 200]
        for token, cookie in list(self.credentials.values()):
            assert self.get_token_statuses(token, cookie) == [200] * 4
        assert self._cluster.get_mcp_statuses(self.mcp_token) == [200, 200]
        wait_until(lambda: self.answers[-1]["artifactId"] in self._cluster.event_artifact_ids)


@pytest.mark.timeout(480)
@pytest.mark.limits(event_poll_interval=0.02, ledger_timeout=60)
def test_rotation_of_every_secret_under_traffic_fails_no_request(
    make_harness, make_origin, novo, postgres, cli, pool, stack, tmp_path
):
    old, new = generate_secrets(), generate_secrets()
    cluster = Cluster(make_harness, make_origin, ledger=postgres.new_database(), fallback=tmp_path / "fallback", **old)

    def run_command(*arguments, **settings):
        return cli(*arguments, env=to_environment(**cluster.replicas[0].settings | settings)).stdout

    handler_id = re.search(r"rh_\w+", run_command("handlers", "register"))[0]
    traffic = Traffic(cluster, novo, handler_id)
    old_credentials = dict(traffic.credentials)
    running = pool.submit(traffic.run)
    stack.callback(traffic.stopping.set)

    def wait_for_full_round():
        expected_count = traffic.round_count + 2
        # A round waits for its event, whose 10 s lease may belong to the replica that was stopped.
        wait_until(lambda: running.done() or traffic.round_count >= expected_count, 120)
        if running.done():
            running.result()

    def deploy(settings):
        cluster.settings |= settings
        for index in range(2):
            cluster.restart_replica(index)
            wait_for_full_round()

    def update_other_side(setting):
        if setting == "secret":
            run_command("handlers", "rotate-secret", handler_id)
        elif setting == "events_secret":
            cluster.backend_secret = new[setting]
        elif setting == "mcp_token":
            traffic.mcp_token = new[setting]
        else:
            traffic.use_token(setting, new[setting])
        wait_for_full_round()

    def rotate(setting, heading):
        values = {"old": old[setting], "new": new[setting], "": ""}
        for assignments in read_steps(heading):
            settings = {}
            for variable, labels in assignments:
                name = setting if setting.endswith("_token") else variable.lower()
                settings[name] = ",".join(values[label] for label in labels.split(",")) or None
            if settings:
                deploy(settings)
            else:
                update_other_side(setting)

    rotate("secret", "Signing secret")
    rotate("link_key", "Link key")
    rotate("admin_token", "Tokens")
    rotate("read_token", "Tokens")
    rotate("mcp_token", "Tokens")
    rotate("events_secret", "Events secret")
    traffic.stopping.set()
    running.result()

    wait_until(lambda: cluster.event_artifact_ids == {answer["artifactId"] for answer in traffic.answers})
    assert cluster.rejected_event_count == 0
    assert cluster.get_statuses(f"{cluster.url}/readyz") == [200, 200]
    assert novo.send(novo.delivery("x"), cluster.replicas[0].endpoint, secret=old["secret"]).status == 401
    assert cluster.get_mcp_statuses(old["mcp_token"]) == [401, 401]
    for token, cookie in old_credentials.values():
        assert traffic.get_token_statuses(token, cookie) == [401] * 4

    cluster.settings["link_key"] = new["link_key"]
    for index in range(2):
        cluster.restart_replica(index)
    assert cluster.get_statuses(traffic.answers[0]["url"]) == [403, 403]
    assert cluster.get_statuses(traffic.answers[-1]["url"]) == [200, 200]

    for replica in cluster.replicas:
        replica.server.close()
    new_ledger = f"sqlite:///{tmp_path}/rebuilt.db"
    run_command("ledger", "rebuild", ledger=new_ledger)
    rebuilt = make_harness(**cluster.settings | {"ledger": new_ledger})
    assert len(rebuilt.records(limit=100_000)) == len(traffic.answers)
