"""A delivery's page: its file's condition, the export's outcome, and the redirects of its actions."""

import html
import re

import pytest

from novo_adapters import FsspecAdapter
from novo_receiver.errors import DeleteIncomplete
from tests.support.console import TOKENS, ConsoleClient, get_text
from tests.support.harness import http, list_files

pytestmark = pytest.mark.limits(preview_timeout=60)


def read_delivery_page(harness):
    return ConsoleClient(harness).read(f"delivery?key={harness.records()[0].key}")


def test_delivery_page_opens_file_once(make_harness, tmp_path):
    opened_keys = []

    class RecordingAdapter(FsspecAdapter):
        async def size(self, key):
            opened_keys.append(key)
            return await super().size(key)

    harness = make_harness(storage=RecordingAdapter(tmp_path / "files"), **TOKENS)
    harness.deliver("previewed text")
    assert "previewed text" in read_delivery_page(harness)
    assert opened_keys.count(harness.records()[0].storage_key) == 1


def test_create_link_submitted_twice_redirects_and_shows_link_once(make_harness):
    harness = make_harness(**TOKENS)
    harness.deliver("content")
    console_client = ConsoleClient(harness)
    for _ in range(2):
        response = console_client.post(f"link?key={harness.records()[0].key}", lifetime="1 hour")
        link = html.unescape(re.search(r'id="new-link".*? value="(.*?)"', console_client.follow(response).text)[1])
        assert http.get(link).text == "content"
        assert "sig" not in response.headers["location"]
        shared_page = console_client.get(response.headers["location"].removeprefix("./"))
        assert (shared_page.status_code, "new-link" in shared_page.text) == (200, False)


def test_retry_submitted_twice_redirects_and_stores_once(make_harness, faulty_adapter, short_timeouts, no_background):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    faulty_adapter.refuse_everything()
    harness.deliver("x")
    console_client = ConsoleClient(harness)
    key = harness.records()[0].key
    assert "The retry failed: " in get_text(console_client.follow(console_client.post(f"retry?key={key}")))
    faulty_adapter.refusals.clear()
    faulty_adapter.calls.clear()
    for _ in range(2):
        assert "The retry worked" in get_text(console_client.follow(console_client.post(f"retry?key={key}")))
    assert faulty_adapter.calls.count("save") == 1
    assert "The retry worked" not in console_client.read(f"delivery?key={key}&done=retry")


def test_retry_during_delete_does_not_finish_delete(make_harness, faulty_adapter, short_timeouts, no_background):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    harness.deliver("x")
    faulty_adapter.refuse_everything()
    with pytest.raises(DeleteIncomplete):
        harness.run(lambda deliveries: deliveries.delete_matching(thread_id="thread_simulated"))
    faulty_adapter.refusals.clear()
    console_client = ConsoleClient(harness)
    response = console_client.post(f"retry?key={harness.records()[0].key}")
    assert "No retry was made" in get_text(console_client.follow(response))
    assert len(harness.files) == 1


@pytest.mark.parametrize("filename", ["notes.txt", "chart.png"])
@pytest.mark.parametrize("location", ["its store", "the fallback store"])
@pytest.mark.parametrize("fault", ["missing", "truncated", "unmounted"])
def test_delivery_page_unreadable_file_warns_and_hides_link(
    make_harness, faulty_adapter, short_timeouts, no_background, tmp_path, filename, location, fault
):
    harness = make_harness(storage=faulty_adapter, fallback=tmp_path / "fallback", **TOKENS)
    directory = tmp_path / "files"
    if location == "the fallback store":
        directory = tmp_path / "fallback"
        faulty_adapter.refuse_everything()
    assert harness.deliver(b"content", filename=filename).accepted
    assert "This link never expires" in read_delivery_page(harness)

    [path] = [path for path in list_files(directory) if path.read_bytes() == b"content"]
    if fault == "missing":
        path.unlink()
    elif fault == "truncated":
        path.write_bytes(b"con")
    else:
        directory.rename(tmp_path / "unmounted")
    page = read_delivery_page(harness)
    assert re.search(rf"The file (is missing from|has changed in|cannot be read from) {location}", page)
    assert not re.search(rf"{filename} (Stored|Held)|Its link opens|is safe|never expires|Make link|Download", page)


def test_delivery_page_empty_held_file_has_no_warning(
    make_harness, faulty_adapter, short_timeouts, no_background, tmp_path
):
    harness = make_harness(storage=faulty_adapter, fallback=tmp_path / "fallback", **TOKENS)
    faulty_adapter.refuse_everything()
    assert harness.deliver(b"", filename="empty.txt").accepted
    assert "Its link opens" in read_delivery_page(harness)


def test_delivery_page_connected_export_shows_duration(make_harness):
    harness = make_harness(**TOKENS)
    harness.deliver("x")
    assert re.search(r"HTTP 200 The export took [\d.]+ m?s\. Novo was still connected", read_delivery_page(harness))
