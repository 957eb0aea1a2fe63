"""Every screen and every action of the console, in a real Chromium."""

import io
import re
import wave
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

from novo_receiver import Placement
from tests.support.browser import PDF, get_pdf_page_count, make_video
from tests.support.console import ADMIN, READ, TOKENS, ConsoleClient
from tests.support.harness import http
from tests.support.origin import reply
from tests.support.processes import wait_until
from tests.support.serve import Dev

SVG = b'<svg xmlns="http://www.w3.org/2000/svg" width="7" height="7"><rect width="7" height="7"/></svg>'
MARKUP = '"><img src=x id=injected onerror=alert(1)>{{7*7}}'


@pytest.fixture
def harness(make_harness):
    return make_harness(before_save=lambda artifact: Placement(labels={"tenant": artifact.origin.agent_id}), **TOKENS)


def sign_in(page, harness, token=ADMIN, path="/console"):
    page.goto(harness.url + path)
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def deliver_file(harness, filename, content=b"x", **fields):
    return harness.deliver(content, filename=filename, **fields)


def create_silent_wav():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000))
    return file.getvalue()


def click_by_name(page, name):
    page.get_by_role("link", name=name).or_(page.get_by_role("button", name=name)).first.click()


def expect_names(page, *names):
    expect(page.locator("#live bdi.name")).to_have_text(list(names))


def test_sign_in_restores_url_and_sign_out_ends_session(harness, page):
    page.goto(f"{harness.url}/console/?status=failed")
    page.get_by_label("Token").fill("wrong")
    click_by_name(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("This is not one of the receiver's tokens.")
    page.get_by_label("Token").fill(f" {READ} ")
    click_by_name(page, "Sign in")
    expect(page).to_have_url(f"{harness.url}/console/?status=failed")
    assert page.evaluate("document.cookie") == ""

    click_by_name(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.goto(f"{harness.url}/console/").status == 401


def test_live_list_new_delivery_appears_and_keeps_focus(harness, page):
    sign_in(page, harness)
    expect(page.get_by_text("Nothing has arrived yet")).to_be_visible()
    deliver_file(harness, "first.txt")
    expect_names(page, "first.txt")
    page.get_by_role("link", name="first.txt").focus()
    deliver_file(harness, "second.svg", SVG)
    expect_names(page, "second.svg", "first.txt")
    expect(page.get_by_role("link", name="first.txt")).to_be_focused()
    expect(page.locator("td .thumbnail img")).to_have_js_property("naturalWidth", 7)

    page.context.clear_cookies()
    expect(page.locator("#live-state")).to_contain_text("Signed out")


@pytest.mark.limits(console_page_size=2)
def test_live_list_changed_and_deleted_rows_are_updated(make_harness, faulty_adapter, short_timeouts, page):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    deliver_file(harness, "a.txt")
    deliver_file(harness, "b.txt", threadId="thread_b")
    faulty_adapter.refuse_everything()
    deliver_file(harness, "c.txt")
    sign_in(page, harness)
    expect(page.locator("#rows tr").first).not_to_contain_text("Stored")
    faulty_adapter.refusals.clear()
    deliver_file(harness, "d.txt", threadId="thread_d")
    deliver_file(harness, "e.txt", threadId="thread_e")
    expect_names(page, "e.txt", "d.txt")
    assert ConsoleClient(harness).delete("thread_id=thread_e").status_code == 200
    expect_names(page, "d.txt", "c.txt")
    expect(page.locator("#rows .badge")).to_have_text(["Stored", "Stored"])
    click_by_name(page, "Older")
    expect_names(page, "b.txt", "a.txt")


def test_console_keyboard_only_deletes_delivery(harness, page):
    deliver_file(harness, "report.txt")
    sign_in(page, harness)
    for name in ("report.txt", "Delete this delivery", "Delete 1 delivery"):
        expect(page.locator("main")).to_contain_text(name)
        for _ in range(30):
            page.keyboard.press("Tab")
            if name in page.evaluate("document.activeElement.closest('a, button')?.textContent ?? ''"):
                break
        expect(page.locator(":focus")).to_have_css("outline-style", "solid")
        with page.expect_navigation():
            page.keyboard.press("Enter")
    assert harness.files == []


@pytest.mark.parametrize("filename", ["broken.png", "broken.mp4"])
def test_preview_undecodable_media_shows_message(harness, page, filename):
    deliver_file(harness, filename, b"not what its name says")
    sign_in(page, harness)
    click_by_name(page, filename)
    expect(page.get_by_text("This browser could not show the file")).to_be_visible()
    expect(page.locator("#preview :is(img, video)")).to_be_hidden()


def test_search_any_id_finds_delivery(harness, page):
    delivery = harness.novo.delivery(
        b"x", filename="expected.txt", runId="run_1", threadId="thread_1", agentId="agent_1"
    )
    artifact_id = harness.send(delivery).answer["artifactId"]
    deliver_file(harness, "other.txt")
    sign_in(page, harness)
    for search_text in (artifact_id, "run_1", "thread_1", "agent_1", delivery.request_id, "unknown"):
        page.get_by_role("searchbox").fill(search_text)
        page.keyboard.press("Enter")
        expect(page).to_have_url(re.compile(f"q={search_text}"))
        expect_names(page, *([] if search_text == "unknown" else ["expected.txt"]))
    expect(page.get_by_text("Nothing matches this search")).to_be_visible()


def test_filters_combined_persist_in_url(harness, page):
    deliver_file(harness, "stored.txt", agentId="acme")
    deliver_file(harness, "failed.txt", agentId="acme", sha256="0" * 64)
    deliver_file(harness, "other.txt", agentId="other")
    sign_in(page, harness)
    page.locator(".filters summary").click()
    page.get_by_label("Label", exact=True).fill("tenant:acme")
    click_by_name(page, "Apply")
    expect_names(page, "failed.txt", "stored.txt")
    click_by_name(page, "Stored")
    click_by_name(page, "Last hour")
    expect(page).to_have_url(re.compile(r"status=stored.*tenant%3Aacme.*since="))
    page.reload()
    expect_names(page, "stored.txt")

    earlier = datetime.now(UTC) - timedelta(minutes=5)
    page.get_by_label("Before (UTC)").fill(f"{earlier:%Y-%m-%d}")
    page.get_by_label("Before: time").fill(f"{earlier:%H:%M}")
    click_by_name(page, "Apply")
    expect(page.get_by_text("No deliveries match")).to_be_visible()
    click_by_name(page, "Clear these filters")
    expect_names(page, "other.txt", "stored.txt")


@pytest.mark.limits(console_page_size=2)
def test_list_page_over_page_size_paginates(harness, page):
    for name in "abc":
        deliver_file(harness, f"{name}.txt")
    sign_in(page, harness)
    click_by_name(page, "Older")
    expect_names(page, "a.txt")
    click_by_name(page, "Newest")
    expect_names(page, "c.txt", "b.txt")


def test_gallery_run_or_thread_shows_its_deliveries(harness, page):
    deliver_file(harness, "earlier.txt", runId="run_1", threadId="thread_1")
    deliver_file(harness, "chart.svg", SVG, runId="run_2", threadId="thread_1")
    deliver_file(harness, "other.txt")
    sign_in(page, harness)
    for group, names in {"run": ["chart.svg"], "thread": ["chart.svg", "earlier.txt"]}.items():
        click_by_name(page, "chart.svg")
        click_by_name(page, f"Gallery of this {group}")
        expect_names(page, *names)
        expect(page.locator(".gallery img")).to_have_js_property("naturalWidth", 7)


def test_preview_each_kind_renders(harness, page, tmp_path):
    files = {
        "chart.svg": SVG,
        "clip.webm": make_video(tmp_path),
        "sound.wav": create_silent_wav(),
        "report.pdf": PDF,
        "data.json": '{"a":["Café"]}'.encode(),
        "table.csv": b'name,note\r\nfirst,"a, b"\r\n',
        "page.html": b"<b>bold</b>",
    }
    for name, content in files.items():
        deliver_file(harness, name, content)
    sign_in(page, harness)

    def open_preview(name, selector):
        page.goto(f"{harness.url}/console/")
        click_by_name(page, name)
        return page.locator(f"#preview {selector}")

    expect(open_preview("chart.svg", "img")).to_have_js_property("naturalWidth", 7)
    expect(page.locator("#unplayable")).to_be_hidden()
    for name, selector in {"clip.webm": "video", "sound.wav": "audio"}.items():
        player = open_preview(name, selector)
        wait_until(lambda player=player: player.evaluate("player => player.duration > 0"))
    expect(open_preview("report.pdf", "iframe")).to_be_visible()
    wait_until(lambda: get_pdf_page_count(page) == 1)
    assert open_preview("data.json", "pre").text_content() == '{\n  "a": [\n    "Café"\n  ]\n}'
    expect(open_preview("table.csv", "td")).to_have_text(["first", "a, b"])
    expect(open_preview("page.html", "pre")).to_have_text("<b>bold</b>")


def test_delivery_page_read_role_allows_only_download_and_share(harness, page):
    url = deliver_file(harness, "Q3 report (final).txt", b"content").answer["url"]
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    sign_in(page, harness, READ)
    click_by_name(page, "Q3 report")
    expect(page.locator("#response")).to_contain_text(url)
    expect(page.get_by_text("Delete")).to_have_count(0)

    with page.expect_download() as download:
        click_by_name(page, "Download")
    assert download.value.suggested_filename == "Q3 report (final).txt"
    assert download.value.path().read_bytes() == b"content"
    with page.expect_popup() as popup:
        click_by_name(page, "Open")
    expect(popup.value.locator("body")).to_have_text("content")
    popup.value.close()

    click_by_name(page, "Copy")
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == url

    page.get_by_label("A link that expires in").select_option("1 day")
    click_by_name(page, "Make link")
    expiring_url = page.get_by_label("Expiring link").input_value()
    seconds_left = int(re.search(r"expires=(\d+)", expiring_url)[1]) - datetime.now(UTC).timestamp()
    assert 86_000 < seconds_left <= 86_400
    assert http.get(expiring_url).content == b"content"


def test_delivery_page_failed_delivery_shows_cause_and_retries(
    make_harness, faulty_adapter, short_timeouts, no_background, page
):
    harness = make_harness(storage=faulty_adapter, **TOKENS)
    faulty_adapter.refuse_everything()
    deliver_file(harness, "report.txt", b"content")
    sign_in(page, harness, path="/console/health")
    expect(page.locator("#components")).to_contain_text(re.compile(r"Unavailable.*SlowDown", re.DOTALL))
    expect(page.locator("#waiting")).to_contain_text("1 file")

    click_by_name(page, "Failed deliveries")
    click_by_name(page, "report.txt")
    expect(page.locator("#current-state")).to_contain_text("The file is safe in the fallback store")
    expect(page.locator("#preview")).to_have_text("content")
    expect(page.locator("#attempts")).to_contain_text(re.compile(r"could not be used.*SlowDown.*What to do", re.DOTALL))
    expect(page.locator("#response")).to_contain_text("HTTP 503")

    click_by_name(page, "Retry now")
    expect(page.get_by_role("alert")).to_contain_text("The retry failed")
    faulty_adapter.refusals.clear()
    click_by_name(page, "Retry now")
    expect(page.get_by_text("The retry worked")).to_be_visible()
    assert [file.read_bytes() for file in harness.files] == [b"content"]


def test_delivery_page_failed_event_can_be_resent(make_harness, page):
    handled_events = []

    def on_event(event):
        handled_events.append(event)
        if len(handled_events) == 1:
            raise ValueError

    harness = make_harness(on_event=on_event, limits={"event_retry_delays": (300,)}, **TOKENS)
    deliver_file(harness, "report.txt")
    sign_in(page, harness)
    click_by_name(page, "report.txt")
    expect(page.locator("#events")).to_contain_text("Failed 1 time")
    click_by_name(page, "Send again now")
    expect(page.get_by_text("Queued 1 event")).to_be_visible()
    expect(page.locator("#events")).to_contain_text("Nothing waiting")
    assert len(handled_events) == 2


def test_delete_delivery_then_thread_removes_files(harness, page):
    for name in ("a.txt", "b.txt", "c.txt"):
        deliver_file(harness, name, threadId="thread_1")
    deliver_file(harness, "other.txt")
    sign_in(page, harness)
    click_by_name(page, "a.txt")
    click_by_name(page, "Delete this delivery")
    click_by_name(page, "Cancel")
    assert len(harness.files) == 4
    click_by_name(page, "Delete this delivery")
    click_by_name(page, "Delete 1 delivery")
    expect(page.get_by_text("Deleted 1 delivery.")).to_be_visible()

    click_by_name(page, "b.txt")
    click_by_name(page, "Delete its thread")
    click_by_name(page, "Delete 2 deliveries")
    expect_names(page, "other.txt")
    assert len(harness.files) == 1


def test_console_behind_prefix_stripping_proxy_resolves_urls(make_harness, page):
    def mount_behind_proxy(receiver):
        app = Starlette(routes=[Mount("/novo", receiver)])

        async def proxy(scope, receive, send):
            if scope["type"] == "http":
                assert scope["path"].startswith("/outer/") or scope["path"] == "/favicon.ico"
                scope = {**scope, "path": scope["path"].removeprefix("/outer"), "raw_path": None}
            await app(scope, receive, send)

        return proxy

    harness = make_harness(wrap=mount_behind_proxy, prefix="/outer/novo", **TOKENS)
    deliver_file(harness, "chart.svg", SVG)
    sign_in(page, harness)
    assert [cookie["path"] for cookie in page.context.cookies()] == ["/outer/novo/console"]
    expect(page.locator("#live-state")).to_have_text("Live")
    expect(page.locator(".top .inner")).to_have_css("display", "flex")
    click_by_name(page, "chart.svg")
    expect(page.locator("#preview img")).to_have_js_property("naturalWidth", 7)
    click_by_name(page, "Delete this delivery")
    click_by_name(page, "Delete 1 delivery")
    expect(page).to_have_url(re.compile(rf"^{harness.url}/console/\?flash=\w+$"))
    expect(page.get_by_text("Deleted 1 delivery.")).to_be_visible()


def test_pages_with_markup_escape_it_and_fit_narrow_viewport(make_harness, page):
    text = MARKUP + "w" * 150

    def assign_label(artifact):
        return Placement(labels={MARKUP: text})

    harness = make_harness(before_save=assign_label, **TOKENS)
    deliver_file(harness, f"{text}.csv", text.encode(), runId=text, threadId=text, agentId=text, toolName=text)
    harness.post(b"not JSON", text)
    page.set_viewport_size({"width": 340, "height": 700})
    sign_in(page, harness)
    for step in ("Gallery", ".csv", "Make link", "Delete its thread", "Cancel", "Health"):
        click_by_name(page, step)
        page.wait_for_load_state()
        expect(page.locator("main")).to_contain_text("{{7*7}}")
        expect(page.locator("#injected")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") == 340, step


def test_content_security_policy_stored_script_or_frame_is_blocked(harness, page, make_origin):
    script = deliver_file(harness, "app.js", b"document.title = 'ran'").answer["url"]
    sign_in(page, harness)
    add_script = """url => new Promise(done => {
        const script = Object.assign(document.createElement("script"), {src: url});
        script.onload = script.onerror = event => done(event.type);
        document.head.append(script);
    })"""
    assert page.evaluate(add_script, script) == "error"

    iframe_html = f'<iframe src="{harness.url}/console/"></iframe>'.encode()
    page.goto(make_origin(reply(body=iframe_html, headers={"Content-Type": "text/html"})).url)
    assert page.frames[1].url.startswith("chrome-error:")


def test_console_from_stored_script_is_inaccessible(make_harness, page):
    harness = make_harness(link_scripts=True, **TOKENS)
    stored_page = b"""<form method=post action="/console/delete?thread_id=thread_simulated"></form><button>Run</button>
    <script>
    const attempts = {
        cookie: () => document.cookie,
        fetch: () => fetch("/console/", {credentials: "include"}).then(response => response.text()),
        popup: async () => {
            const popup = open("/console/");
            await new Promise(done => setTimeout(done, 500));
            return popup.document.body.innerText;
        },
        post: () => fetch(document.forms[0].action, {method: "POST", mode: "no-cors", credentials: "include"}),
    };
    document.querySelector("button").onclick = async () => {
        const results = await Promise.allSettled(Object.values(attempts).map(async attempt => attempt()));
        document.title = results.map(result => result.status).join();
    };
    </script>"""
    url = deliver_file(harness, "page.html", stored_page).answer["url"]
    sign_in(page, harness)
    click_by_name(page, "page.html")
    console_response = page.goto(page.get_by_role("link", name="Open").evaluate("link => link.href"))
    assert "allow-scripts" not in console_response.headers["content-security-policy"]

    page.goto(url)
    click_by_name(page, "Run")
    expect(page).to_have_title("rejected,rejected,rejected,rejected")
    with page.expect_console_message(lambda message: "form" in message.text):  # Chromium logs the blocked form.
        page.evaluate("document.forms[0].submit()")
    assert len(harness.files) == 1


def test_dev_printed_url_signs_in_and_shows_diagnosis(tmp_path, stack, page):
    dev = stack.enter_context(Dev(tmp_path))
    assert page.goto(f"{dev.url}/console/").status == 401
    url_match = re.search(r"^Console +(\S+)#(\S+)$", dev.log, re.MULTILINE)
    page.goto(f"{url_match[1]}#{url_match[2]}")
    expect(page.locator("#rows tr")).to_have_count(9)
    assert page.url == f"{dev.url}/console/"
    click_by_name(page, "Health")
    expect(page.locator("#rejections")).to_contain_text(re.compile(r"Diagnosis: .*Most likely the secret differs"))
    expect(page.locator("#rejections")).to_contain_text(f"process {dev.popen.pid}")
