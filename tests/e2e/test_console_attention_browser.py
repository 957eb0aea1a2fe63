"""The notice stays current in an open page, with two workers and the default settings."""

from playwright.sync_api import expect

from tests.support.console import ADMIN, TOKENS


def test_notice_two_workers_follows_rejections_and_outage(make_serve, novo, page):
    serve = make_serve("--workers", "2", **TOKENS)
    assert novo.send(novo.delivery(b"x", filename="stored.txt"), serve.endpoint).accepted
    page.goto(f"{serve.url}/console/")
    page.get_by_label("Token").fill(ADMIN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    notice = page.locator("#attention")
    expect(notice).to_be_hidden()

    for _ in range(6):
        novo.send(novo.delivery("x"), serve.endpoint, secret="wrong")
    expect(notice).to_have_text("6 requests rejected")

    serve.files.rename(serve.directory / "unmounted")
    serve.files.write_text("not a directory")
    novo.send(novo.delivery(b"y", filename="waiting.txt"), serve.endpoint)
    expect(notice).to_contain_text("Store “default”: unavailable")
    notice.get_by_role("link", name="1 delivery to retry").click()
    expect(page.locator("#live")).not_to_contain_text("stored.txt")
    expect(page.locator("#live")).to_contain_text("waiting.txt")
    notice.get_by_role("link", name="6 requests rejected").click()
    expect(page.locator("#cause-signature_mismatch")).to_contain_text("6 requests")
