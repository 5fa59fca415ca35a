"""Drives the web page in Chromium."""

import contextlib
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# The page's stream of a reply comes from `feed`, a piece at a time. Its other requests reach the server.
_FED_STREAM = """() => {
  const real = fetch;
  window.fetch = async (path, request) => {
    if (!path.endsWith("completions")) return real(path, request);
    const start = (controller) => (window.feed = (text) => controller.enqueue(new TextEncoder().encode(text)));
    return new Response(new ReadableStream({ start }));
  };
}"""


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    expect.set_options(timeout=30_000)  # only a failure waits so long
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[offline, "--no-proxy-server"])


@contextlib.contextmanager
def visiting(browser, server):
    """A first visit. No script may fail, break the security policy or ask another host."""
    origin, faults = f"http://127.0.0.1:{server.port}/", []
    with browser.new_context(permissions=["clipboard-read"], reduced_motion="reduce") as context:
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda message: "Content Security" in message.text and faults.append(message))
        context.on("request", lambda request: request.url.startswith(origin) or faults.append(request))
        page = context.new_page()
        page.goto(origin)
        yield page
    assert not faults


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page, label):
    return page.get_by_label(label, exact=True)


def say(page, text):
    field(page, "Message").fill(text)
    page.keyboard.press("Enter")


def expect_replies(page, *texts):
    expect(page.locator(".prose")).to_have_text(list(texts))
    expect(button(page, "Send")).to_be_visible()


def change_settings(page, values):
    button(page, "Settings").press("Enter")
    for label, value in values.items():
        page.get_by_label(label).fill(value)
    button(page, "Done").press("Enter")


def watch_requests(page, pattern="**/completions", **more_fields):
    """Gives the list to which the bodies are added as the page sent them. The server gets `more_fields` too."""
    bodies = []

    def forward(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | more_fields))

    page.route(pattern, forward)
    return bodies


def start_fed_reply(page, question):
    page.evaluate(_FED_STREAM)
    say(page, question)
    expect(button(page, "Stop")).to_be_visible()


def feed(page, *pieces, is_drafted=lambda piece: False):
    runs = ({"delta": {"content": piece}, "run": {"tokens": 1, "drafted": is_drafted(piece)}} for piece in pieces)
    page.evaluate("(text) => feed(text)", "".join(f"data: {json.dumps({'choices': [run]})}\n\n" for run in runs))


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def download_by(page, pressed):
    with page.expect_download() as started:
        pressed.press("Enter")
    return started.value.path().read_text(encoding="utf-8")


def attach(page, name, data):
    with page.expect_file_chooser() as opened:
        button(page, "Attach a text file").click()
    opened.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": data})
