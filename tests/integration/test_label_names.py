"""Labels whose names contain a colon, which is also the separator of the `name:value` filter."""

import html
import re

import pytest

from novo_receiver import Placement
from novo_receiver.admin.filter_definitions import format_label, parse_label
from tests.support.admin import delete_matching
from tests.support.api import call_api, deliver_and_get_id
from tests.support.console import TOKENS, ConsoleClient
from tests.support.serve import to_environment


@pytest.fixture
def harness(make_harness):
    return make_harness(before_save=lambda artifact: Placement(labels={"org:id": "7", "urn": "a:b"}), **TOKENS)


@pytest.mark.parametrize("name", ["tenant", "org:id", ":", "a\\", "a\\:b", "a\\\\b", "a\nb"])
@pytest.mark.parametrize("value", ["7", "a:b", "\\:"])
def test_parse_label_inverts_format_label(name, value):
    assert parse_label(format_label(name, value)) == (name, value)


def test_parse_label_other_backslash_is_literal():
    assert parse_label(r"a\b:c") == (r"a\b", "c")


@pytest.mark.parametrize("text", ["", "a", "a:", ":b", r"a\:b"])
def test_parse_label_without_name_or_value_raises(text):
    with pytest.raises(ValueError, match="needs a name and a value"):
        parse_label(text)


@pytest.mark.parametrize("label", [r"org\:id:7", "urn:a:b"])
def test_api_delete_label_with_colon_deletes_file(harness, label):
    harness.deliver("x")
    assert call_api(harness, "DELETE", "/deliveries", params={"label": label}).json() == {"deleted": 1}
    assert harness.files == []


def test_api_delete_unescaped_name_is_incomplete(harness):
    harness.deliver("x")
    error = call_api(harness, "DELETE", "/deliveries?label=org:id:7").json()["error"]
    assert error["code"] == "delete_incomplete"
    assert r"org\:id:7" in error["message"]
    assert len(harness.files) == 1


def test_python_delete_label_is_never_ambiguous(harness):
    harness.deliver("x")
    assert delete_matching(harness, labels={"org": "id:7"}) == 0


def test_list_command_escaped_name_matches(harness, cli):
    artifact_id = deliver_and_get_id(harness)
    settings = {name: value for name, value in harness.settings.items() if name != "before_save"}
    assert artifact_id in cli("deliveries", "list", "--label", r"org\:id:7", env=to_environment(**settings)).stdout


def test_console_label_links_find_delivery(harness):
    harness.deliver("x")
    delivery_page = f"delivery?key={harness.records()[0].key}"
    console_client = ConsoleClient(harness)
    links = re.findall(r'<a class="label" href="(.*?)"', console_client.get(delivery_page).text)
    assert len(links) == 2
    for link in links:
        assert delivery_page in console_client.get(html.unescape(link).removeprefix("./")).text
