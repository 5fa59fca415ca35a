"""The chat page in Chromium."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.serving import serving
from support.tiny import edit_json

ATTACK = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> [a](javascript:window.ran=1)'
MARKDOWN = f"""# Title
Some **bold *and* more**, `a<b` and snake_case_name, 2 * 3 * 4. {ATTACK}

3. one
   - inner
4. [two](http://127.0.0.1/x_(y))

> quoted

| a | b |
|---|---|
| 1 | 2 |

```html
```py
{ATTACK}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[offline, "--no-proxy-server"])


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    model = shutil.copytree(tiny(max_position_embeddings=500_000), tmp_path_factory.mktemp("page") / "<b>model")
    edit_json(model / "generation_config.json", do_sample=False)
    with serving(model) as running:
        yield running


@pytest.fixture
def page(browser, server):
    with browser.new_context() as context:
        page, faults, origin = context.new_page(), [], f"http://127.0.0.1:{server.port}/"
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message))
        page.on("request", lambda request: request.url.startswith(origin) or faults.append(request))
        page.goto(origin)
        expect(page.locator("#model")).to_have_text("<b>model")
        yield page
        assert not faults


def add_to_requests(page, **fields):
    page.route(
        "**/completions*", lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields))
    )


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_chat_by_keyboard_gives_the_apis_replies(page, server):
    add_to_requests(page, logit_bias=dict.fromkeys(range(64, 90), 99))
    page.get_by_role("button", name="Settings").press("Enter")
    for label, value in (("System prompt", "Be brief."), ("Temperature", "1"), ("Seed", "5"), ("Most tokens", "12")):
        page.get_by_label(label).fill(value)
    messages = [{"role": "system", "content": "Be brief."}]
    options = {"temperature": 1, "seed": 5, "max_tokens": 12, "logit_bias": dict.fromkeys(range(64, 90), 99)}
    for turn, text in enumerate(["Hello", "And then?"]):
        say(page, text)
        messages.append({"role": "user", "content": text})
        reply = server.client().chat.completions.create(model="any", messages=messages, **options)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        expect(page.locator(".text").nth(turn)).to_have_text(messages[-1]["content"])
        expect(page.get_by_role("button", name="Send")).to_be_visible()


@pytest.mark.parametrize("key", [None, "Escape"])
def test_drafts_are_tinted_and_speed_is_live_until_the_reply_is_stopped(page, server, key):
    # The reply must outlast the test on any machine: a stated length keeps a loop going, and the line is slow.
    add_to_requests(page, logit_bias={"80": 99}, max_tokens=499_000, spec_type="ngram-simple")
    slow = {"offline": False, "latency": 0, "downloadThroughput": 5_000, "uploadThroughput": -1}
    page.context.new_cdp_session(page).send("Network.emulateNetworkConditions", slow)
    say(page, "q" * 40)
    expect(page.locator(".text .drafted").first).to_contain_text("q")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    page.keyboard.press(key) if key else page.get_by_role("button", name="Stop").click()
    expect(page.locator(".speed")).to_contain_text("stopped")
    tinted = len("".join(page.locator(".text .drafted").all_text_contents()))
    expect(page.locator(".speed")).to_contain_text(f", {tinted} from drafts")


def test_markdown_is_shown_and_nothing_runs_as_script(page):
    runs = [{"delta": {"content": letter}, "run": {"tokens": 1, "drafted": letter in "ol"}} for letter in MARKDOWN]
    body = "".join(f"data: {json.dumps({'choices': [run]})}\n\n" for run in runs) + "data: [DONE]\n\n"
    page.route("**/completions*", lambda route: route.fulfill(body=body))
    say(page, ATTACK)
    reply = page.locator(".text")
    shown = {"h2": "Title", "strong": "bold and more", "em": "and", "p code": "a<b", "ol[start='3'] ul": "inner"}
    for selector, text in (
        shown | {"a": "two", "blockquote": "quoted", "td + td": "2", "pre": f"```py {ATTACK}"}
    ).items():
        expect(reply.locator(selector)).to_have_text(text)
    assert reply.locator("strong .drafted").all_text_contents() == ["ol", "o"]
    expect(reply.locator("a")).to_have_attribute("href", "http://127.0.0.1/x_(y)")
    expect(page.locator(".user")).to_have_text(ATTACK)
    assert page.locator("main img, main script").count() == 0
    assert page.evaluate("window.ran") is None


def test_a_refusal_is_shown_and_the_message_is_kept(page):
    add_to_requests(page, top_p=7)
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("top_p")
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_it_fits_a_phone_in_light_and_dark(page):
    page.set_viewport_size({"width": 320, "height": 568})
    add_to_requests(page, logit_bias={"80": 99}, max_tokens=200)
    page.get_by_role("button", name="Settings").click()
    say(page, "w" * 200)
    expect(page.locator(".text")).to_have_text("q" * 200)
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    assert page.evaluate("[document.documentElement, chat].every((each) => each.scrollWidth <= 320)")
    for scheme, paper in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(21, 23, 27)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", paper)


def test_it_asks_for_the_key(browser, tiny):
    with serving(tiny(), "--api-key", "secret") as server, browser.new_context() as context:
        (page := context.new_page()).goto(f"http://127.0.0.1:{server.port}/")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("secret")
        page.keyboard.press("Tab")
        expect(page.locator("#model")).not_to_be_empty()


def test_the_decide_tab_shows_the_servers_answers_and_keeps_text_as_text(page, server):
    page.get_by_role("tab", name="Decide").click()
    expect(page.get_by_label("Message")).to_be_hidden()
    page.get_by_label("State").fill("A state")
    page.get_by_label("Question").fill(ATTACK)
    page.get_by_role("button", name="Add a question").click()
    page.get_by_label("Question").last.fill("Which?")
    page.get_by_label("Type").last.select_option("choice")
    page.get_by_label("Options").last.fill("b\nb=again")
    page.get_by_role("button", name="Decide").click()
    expect(page.get_by_role("alert")).to_contain_text("one id")
    page.get_by_label("Options").last.fill("<i>b</i>\n\na = x=y")
    page.get_by_role("button", name="Decide").click()
    expect(page.locator("#answers h2")).to_have_text([ATTACK, "Which?"])
    questions = {
        "q1": {"type": "noul", "instructions": ATTACK},
        "q2": {"type": "choice", "instructions": "Which?", "criteria": {"a": "x=y", "<i>b</i>": None}},
    }
    answers = json.loads(server.ask("/v1/systemone", {"state": "A state", "questions": questions}).text)["answers"]
    shown = {"yes": answers["q1"]["noul"], "no": 1 - answers["q1"]["noul"], **answers["q2"]["probabilities"]}
    expect(page.locator(".option")).to_have_text([f"{name}{p:.1%}" for name, p in shown.items()])
    page.get_by_role("tab", name="Chat").click()
    expect(page.get_by_label("Message")).to_be_visible()
