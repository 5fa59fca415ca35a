"""The web page in Chromium."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.page import (
    attach,
    button,
    change_settings,
    chromium,
    clipboard,
    download_by,
    expect_replies,
    feed,
    field,
    say,
    start_fed_reply,
    visiting,
    watch_requests,
)
from support.serving import serving

FIRST, SECOND = "<b>first", "second"
LETTERS = dict.fromkeys(map(str, range(64, 90)), 9999)  # outweighs the script
# A stated length keeps a loop going, so this reply outlasts a test on any machine.
ENDLESS = {"logit_bias": {"80": 99}, "max_tokens": 499_000}
ATTACK = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> [a](javascript:window.ran=1)'
MARKDOWN = f"""# Title
Some **bold *and* more**, `a<b` and $x^2$. {ATTACK}

3. one
   - inner
4. [two](http://127.0.0.1/x_(y))

> quoted

| a | b |
|---|---|
| 1 | 2 |

    indented *code*

```python
def f():
    return "{ATTACK}"
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """Two models with a context of 1,024 tokens, which say what they are told to."""
    folder = tmp_path_factory.mktemp("page")
    models = [shutil.copytree(tiny(), folder / name) for name in (FIRST, SECOND)]
    program = [sys.executable, "-P", Path(__file__).parents[1] / "support/scripted.py"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCRIPT", str(folder / "script"))
        with serving(*models, "-t", 1, program=program) as running:
            running.say = lambda text: (folder / "script").write_bytes(text.encode())
            yield running


@pytest.fixture(scope="module")
def roomy(tiny):
    return tiny(max_position_embeddings=500_000)


@pytest.fixture
def page(browser, server):
    server.say("Yes.")
    with visiting(browser, server) as opened:
        expect(field(opened, "Model").locator("option")).to_have_text([FIRST, SECOND])
        yield opened


@pytest.fixture(scope="module")
def roomy_server(roomy):
    with serving(roomy, "-t", 1) as running:
        yield running


@pytest.fixture
def roomy_page(browser, roomy_server):
    with visiting(browser, roomy_server) as opened:
        yield opened


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_a_chat_by_keyboard_gives_the_apis_replies(page, server):
    watch_requests(page, logit_bias=LETTERS)
    change_settings(page, {"System prompt": "Be brief.", "Temperature": "1000", "Seed": "5", "Most tokens": "12"})
    messages, replies = [{"role": "system", "content": "Be brief."}], []
    options = {"temperature": 1000, "seed": 5, "max_tokens": 12, "logit_bias": LETTERS}
    for text in ("Hello", "And then?"):
        say(page, text)
        messages.append({"role": "user", "content": text})
        reply = server.client().chat.completions.create(model=FIRST, messages=messages, **options)
        replies.append(reply.choices[0].message.content)
        messages.append({"role": "assistant", "content": replies[-1]})
        expect_replies(page, *replies)
    expect(page.locator("#context")).to_have_text(f"{reply.usage.total_tokens} of 1,024 tokens")
    expect(page.locator(".reply").last).to_contain_text("reached its limit")


def test_chats_settings_and_unsent_text_survive_a_reload(page, server):
    server.say("<think>Hm.</think>Yes.")
    change_settings(page, {"Top-k": "7"})
    field(page, "Model").select_option(SECOND)
    say(page, "Apples?")
    expect_replies(page, "Yes.")
    field(page, "Message").fill("half a thought")
    button(page, "New chat").click()
    field(page, "Message").fill("Pears")
    page.reload()
    expect(field(page, "Message")).to_have_value("Pears")
    expect(field(page, "Model")).to_have_value(SECOND)
    expect(page.get_by_label("Top-k")).to_have_value("7")
    page.get_by_role("link", name="Apples?").click()
    expect_replies(page, "Yes.")
    expect(field(page, "Message")).to_have_value("half a thought")
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Hm.")).to_be_visible()


def test_chats_are_searched_exported_deleted_and_restored(page, server):
    for question, answer in (("Apples?", "Crisp."), ("Pears?", "Mellow.")):
        server.say(answer)
        button(page, "New chat").click()
        say(page, question)
        expect_replies(page, answer)
    listed = page.locator("#chats a")
    field(page, "Search chats").fill("CRISP")
    expect(listed).to_have_text(["Apples?"])
    markdown = download_by(page, button(page, "Export as Markdown"))
    assert markdown == f"# Apples?\n\n## You\n\nApples?\n\n## {FIRST}\n\nCrisp.\n"
    field(page, "Search chats").fill("")
    exported = json.loads(download_by(page, button(page, "Export all chats")))
    assert (exported["format"], exported["version"]) == ("forerun-chats", 1)
    assert [chat["messages"][1]["text"] for chat in exported["conversations"]] == ["Mellow.", "Crisp."]
    listed.first.hover()
    button(page, "Delete").first.dblclick()
    expect(listed).to_have_text(["Apples?"])
    button(page, "Undo").press("Enter")
    expect(listed).to_have_text(["Pears?", "Apples?"])
    button(page, "Delete").last.press("Enter")
    page.reload()
    expect(listed).to_have_text(["Pears?"])


def test_two_tabs_share_their_chats_and_leave_other_records_alone(page):
    records = {"forerun.v2.chat.a": '{"messages": []}', "forerun.v1.chat.b": "{damaged"}
    page.evaluate("(records) => Object.assign(localStorage, records)", records)
    other = page.context.new_page()
    other.goto(page.url.partition("#")[0])
    for tab, question in ((page, "Apples?"), (other, "Pears?")):
        say(tab, question)
        expect_replies(tab, "Yes.")
    for tab in (page, other):
        expect(tab.locator("#chats a")).to_have_text(["Pears?", "Apples?"])
    assert records.items() <= page.evaluate("({...localStorage})").items()


def test_two_tabs_that_go_on_with_one_chat_lose_nothing(page):
    start_fed_reply(page, "Hello")
    other = page.context.new_page()
    other.goto(page.url)
    feed(page, "One")
    expect(other.locator(".prose")).to_have_text("One")
    field(other, "Message").fill("And here?")
    feed(page, " two")
    expect(field(page, "Message")).to_have_value("And here?")
    feed(page, " three")
    expect(other.locator(".prose")).to_have_text("One two three")
    field(other, "Message").press("Enter")
    expect_replies(other, "One two three", "Yes.")
    expect(page).not_to_have_url(other.url)
    feed(page, " four")
    expect(page.locator(".prose")).to_have_text("One two three four")
    for tab in (page, other):
        tab.reload()
    expect_replies(page, "One two three four")
    expect_replies(other, "One two three", "Yes.")


def test_full_storage_is_reported_and_the_chat_can_still_be_exported(page):
    page.evaluate("""() => {
      for (let size = 2 ** 23; size >= 1; size /= 2) try { localStorage[size] = "x".repeat(size) } catch {}
    }""")
    say(page, "Apples?")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")
    assert "Apples?" in download_by(page, button(page, "Export all chats"))


def test_an_edit_and_a_new_reply_are_versions_beside_the_old(page, server):
    sent = watch_requests(page)
    change_settings(page, {"Seed": "5"})
    say(page, "Apples?")
    expect_replies(page, "Yes.")
    button(page, "Regenerate").dblclick()
    expect(page.locator(".reply")).to_contain_text("gave the same reply")
    assert [contents(body) for body in sent] == [["Apples?"]] * 2
    assert sent[0]["seed"] == 5 != sent[1]["seed"]
    expect(page.locator(".statistics")).to_contain_text(f"seed {sent[1]['seed']}")
    server.say("No.")
    button(page, "Edit").press("Enter")
    field(page, "Edited text").fill("Pears?")
    page.reload()
    field(page, "Edited text").press("Enter")
    expect_replies(page, "No.")
    assert contents(sent[-1]) == ["Pears?"]
    button(page, "Previous version").press("Enter")
    expect(page.locator(".bubble")).to_have_text("Apples?")
    expect_replies(page, "Yes.")
    expect(page.locator(".versions")).to_have_text(["1 / 2", "2 / 2"])


def test_each_reply_names_the_model_that_wrote_it(page):
    say(page, "Apples?")
    expect_replies(page, "Yes.")
    field(page, "Model").select_option(SECOND)
    say(page, "Pears?")
    expect_replies(page, "Yes.", "Yes.")
    watch_requests(page, model=FIRST)  # another than the page asked for
    say(page, "Plums?")
    expect(page.locator(".statistics")).to_contain_text([FIRST, SECOND, FIRST])


def test_a_text_file_goes_with_the_message_and_others_are_refused(page):
    sent = watch_requests(page)
    attach(page, "photo.png", b"\x89PNG\r\n\x1a\n\0")
    expect(page.get_by_role("alert")).to_contain_text("photo.png is not UTF-8 text")
    attach(page, "log.txt", b"x" * (2 << 20))
    expect(page.get_by_role("alert")).to_contain_text("log.txt is larger than 1 MiB")
    attach(page, "other.txt", b"other")
    attach(page, "<i>menu.txt", "café\r\nthé".encode("utf-16"))
    expect(page.locator(".file .name")).to_have_text(["other.txt", "<i>menu.txt"])
    page.reload()
    button(page, "Remove other.txt").click()
    say(page, "Which?")
    expect_replies(page, "Yes.")
    assert contents(sent[0]) == ['<file name="<i>menu.txt">\ncafé\nthé\n</file>\n\nWhich?']


def test_a_file_may_be_dropped_on_the_chat(page):
    dropped = page.evaluate_handle("new DataTransfer()")
    dropped.evaluate("(transfer) => transfer.items.add(new File(['one\\ntwo'], 'notes.txt'))")
    field(page, "Message").dispatch_event("drop", {"dataTransfer": dropped})
    expect(page.locator(".file > span")).to_have_text(["notes.txt", "2 lines"])


def test_markdown_is_shown_and_copied_and_nothing_runs_as_script(page):
    start_fed_reply(page, ATTACK)
    feed(page, *MARKDOWN, is_drafted=lambda letter: letter in "ol")
    page.evaluate("feed('data: [DONE]\\n\\n')")
    reply = page.locator(".prose")
    shown = {"h1": "Title", "strong": "bold and more", "em": "and", "p code": "a<b", "ol[start='3'] ul": "inner"}
    shown |= {"a": "two", "blockquote": "quoted", "td + td": "2", "pre[data-language='']": "indented *code*"}
    for selector, text in shown.items():
        expect(reply.locator(selector)).to_have_text(text)
    expect(reply.locator(".keyword").first).to_have_text("def")
    base, exponent = (part.bounding_box() for part in reply.locator("msup > *").all())
    assert exponent["y"] < base["y"]
    assert reply.locator("strong .drafted").all_text_contents() == ["ol", "o"]
    expect(reply.locator("a")).to_have_attribute("href", "http://127.0.0.1/x_(y)")
    expect(page.locator(".bubble")).to_have_text(ATTACK)
    assert page.locator("#turns, #chats").locator("img, script").count() == 0
    assert page.evaluate("window.ran") is None
    button(page, "Copy code").last.click()
    assert clipboard(page) == f'def f():\n    return "{ATTACK}"'
    button(page, "Copy reply").press("Enter")
    assert clipboard(page) == MARKDOWN


def test_a_selection_lasts_while_the_reply_streams(page):
    start_fed_reply(page, "Hello")
    reply = page.locator(".prose")
    feed(page, "Some **bold")
    expect(reply).to_have_text("Some **bold")
    reply.evaluate("({firstChild: {firstChild: text}}) => getSelection().setBaseAndExtent(text, 7, text, 11)")
    feed(page, " words")
    expect(reply).to_have_text("Some **bold words")
    with page.expect_response("**/markdown") as parsed:
        feed(page, "** end")  # this would replace the selected text
    parsed.value.finished()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate("String(getSelection())") == "bold"
    page.evaluate("getSelection().empty()")
    expect(reply).to_have_text("Some bold words end")


@pytest.mark.parametrize("key", [None, "Escape"])
def test_drafts_are_tinted_and_only_a_deliberate_stop_ends_a_reply(roomy_page, key):
    page = roomy_page
    watch_requests(page, **ENDLESS, spec_type="ngram-simple")
    field(page, "Message").fill("q" * 40)
    button(page, "Send").dblclick()
    expect(page.locator(".prose .drafted").first).to_contain_text("q")
    expect(page.locator(".statistics")).to_contain_text("tokens/s")
    expect(button(page, "Stop")).to_be_visible()
    page.keyboard.press(key) if key else button(page, "Stop").click()
    expect(page.locator(".reply")).to_contain_text("You stopped this reply")
    counts = re.search(r"(\d+) tokens, (\d+) from drafts", page.locator(".statistics").inner_text())
    expect(page.locator(".prose")).to_have_text("q" * int(counts[1]))
    assert len("".join(page.locator(".prose .drafted").all_text_contents())) == int(counts[2])


def test_a_reload_in_mid_reply_keeps_what_came_and_can_go_on(roomy_page):
    page = roomy_page
    watch_requests(page, **ENDLESS, spec_type="none")
    say(page, "Hello")
    expect(page.locator(".prose")).to_contain_text("q")
    seen = page.locator(".prose").inner_text()
    page.reload()
    expect(page.locator(".reply")).to_contain_text("interrupted")
    expect(page.locator(".prose")).to_contain_text(seen)
    kept = page.locator(".prose").inner_text()
    sent = watch_requests(page, logit_bias={"81": 99}, max_tokens=3)
    button(page, "Continue").click()
    expect_replies(page, kept + "rrr")
    assert (contents(sent[0]), sent[0]["continue_final_message"]) == (["Hello", kept], True)


def test_a_missing_key_a_wrong_key_and_a_killed_server_are_each_named(browser, roomy):
    with serving(roomy, "-t", 1, "--api-key", "secret") as server, visiting(browser, server) as page:
        watch_requests(page, **ENDLESS, spec_type="none")
        expect(page.get_by_role("alert")).to_have_text("This server needs an API key.")
        field(page, "API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("refused this API key")
        say(page, "Hello")
        expect(page.locator(".reply")).to_contain_text("refused this API key")
        page.keyboard.type("next")
        expect(field(page, "Message")).to_have_value("next")
        field(page, "API key").fill("secret")
        page.keyboard.press("Enter")
        expect(field(page, "API key")).to_be_hidden()
        page.reload()
        button(page, "Try again").click()
        expect(page.locator(".prose")).to_contain_text("q")
        assert "secret" not in page.evaluate("JSON.stringify(localStorage)")

        server.process.kill()
        expect(page.locator(".reply .fault")).to_contain_text("lost, so this reply is incomplete")
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        tokens = re.search(r"(\d+) tokens?,", page.locator(".statistics").inner_text())[1]
        expect(page.locator(".prose")).to_have_text("q" * int(tokens))


def test_a_refused_setting_is_named_as_the_page_names_it(page):
    change_settings(page, {"Temperature": "1e9"})
    say(page, "Hello")
    expect(page.locator(".reply .fault")).to_contain_text("Temperature must be")
    change_settings(page, {"Temperature": ""})
    button(page, "Try again").click()
    expect_replies(page, "Yes.")


def test_thinking_and_drafting_can_be_switched_off(page):
    sent = watch_requests(page)
    button(page, "Settings").click()
    for name in ("Thinking", "Drafting"):
        page.get_by_role("combobox", name=name).select_option("off")
    page.keyboard.press("Escape")
    say(page, "Hello")
    expect_replies(page, "Yes.")
    assert (sent[0]["enable_thinking"], sent[0]["spec_type"]) == (False, "none")


def test_a_full_context_offers_ways_on(page):
    sent = watch_requests(page)
    first, second, third = "a" * 450, "b" * 450, "c" * 200
    for count, text in enumerate((first, second), 1):
        say(page, text)
        expect_replies(page, *["Yes."] * count)
    assert field(page, "Context used").evaluate("(meter) => meter.value > meter.high")
    say(page, third)
    expect(page.locator(".reply").last).to_contain_text("conversation has filled the model's context of 1,024 tokens")
    button(page, "Ask in a new chat").click()
    expect(field(page, "Message")).to_have_value(third)
    page.go_back()
    button(page, "Leave out the oldest messages").click()
    expect_replies(page, "Yes.", "Yes.", "Yes.")
    assert contents(sent[-1]) == [second, "Yes.", third]
    expect(page.locator(".boundary + .user .bubble")).to_have_text(second)

    say(page, "a" * 1100)
    button(page, "Leave out the oldest messages").click()
    expect(page.locator(".reply").last).to_contain_text("This message does not fit")
    expect(page.locator(".boundary + .user .bubble")).to_have_text(second)
    button(page, "Edit the message").click()
    expect(field(page, "Edited text").last).to_be_focused()
    button(page, "Include them").click()
    expect(page.locator(".boundary")).to_have_count(0)


def test_a_reply_that_fills_the_context_goes_on_without_the_oldest_messages(page, server):
    say(page, "a" * 900)
    expect_replies(page, "Yes.")
    server.say("b" * 150)
    say(page, "More")
    expect(page.locator(".reply").last).to_contain_text("has filled")
    server.say("The end.")
    button(page, "Leave out the oldest messages").click()
    expect(page.locator(".prose").last).to_have_text(re.compile(r"^b+The end\.$"))


def fill_question(page, text, kind, options):
    question = page.locator(".question").last
    question.get_by_role("textbox").first.fill(text)
    question.get_by_label("Type").select_option(kind)
    for place, option in enumerate(options):
        if place >= 2:
            question.get_by_role("button", name="Add a").click()
        question.locator(".row > :first-child").nth(place).fill(option)


def test_decide_shows_the_servers_answers_on_the_users_scale_until_they_are_stale(page, server):
    page.get_by_role("link", name="Decide").click()
    expect(button(page, "Settings")).to_be_hidden()
    field(page, "Text").fill("A state")
    fill_question(page, ATTACK, "noul", [])
    scales = {"Stars?": ["1", "2", "3"], "Weight?": ["10 light", "50 heavy"], "When?": ["later", "now"]}
    for text, options in {"Which?": ["E=mc2", "<i>b</i>"], **scales}.items():
        button(page, "Add a question").click()
        fill_question(page, text, "score" if text in scales else "choice", options)
    field(page, "Description 2").fill("x=y")
    button(page, "Decide").dblclick()
    expect(page.locator(".answer h3")).to_have_text([ATTACK, "Which?", *scales])

    questions = {
        "q1": {"type": "noul", "instructions": ATTACK},
        "q2": {"type": "choice", "instructions": "Which?", "criteria": {"E=mc2": None, "<i>b</i>": "x=y"}},
        **{text: {"type": "score", "instructions": text, "criteria": levels} for text, levels in scales.items()},
    }
    body = {"model": FIRST, "state": "A state", "questions": questions}
    noul, choice, stars, weight, when = json.loads(server.ask("/v1/systemone", body).text)["answers"].values()
    shown = {"Yes": noul["noul"], "No": 1 - noul["noul"]}
    shown |= {name: choice["probabilities"][name] for name in ("E=mc2", "<i>b</i>")}
    expect(page.locator(".option")).to_contain_text([f"{name}{p:.1%}" for name, p in shown.items()])
    scores = [
        f"{1 + stars['score']:.2f} on a scale from 1 to 3",
        f"{10 + 40 * weight['score']:.2f} on a scale from 10 to 50",
        f"{1 + when['score']:.2f} on a scale from 1 (later) to 2 (now)",
    ]
    page.reload()
    expect(page.locator(".verdict")).to_contain_text(scores)
    expect(page.locator("#stale")).to_be_hidden()
    field(page, "Text").fill("Another state")
    expect(page.locator("#stale")).to_be_visible()
    field(page, "Text").fill("A state")
    expect(page.locator("#stale")).to_be_hidden()


def test_decide_words_its_errors_in_the_pages_terms(page):
    page.get_by_role("link", name="Decide").click()
    field(page, "Text").fill("long " * 1000)
    for text, options, complaint in [
        ("", [], "Question 1 is empty"),
        ("Which?", ["b"], "Question 1 needs at least two options"),
        ("Which?", ["b", " b"], "Question 1 has “b” twice"),
        ("Which?", ["a", "b"], "The text is too long for the model's context"),
    ]:
        fill_question(page, text, "choice", options)
        button(page, "Decide").click()
        expect(page.get_by_role("alert")).to_contain_text(complaint)


@pytest.mark.parametrize("width", [320, 390])
def test_it_fits_a_phone_in_light_and_dark(page, width):
    def nothing_overflows():
        frames = page.locator("html, header, footer, #scroller, #decide, #sidebar, dialog")
        return frames.evaluate_all("(all) => all.every((each) => each.scrollWidth <= each.clientWidth)")

    page.set_viewport_size({"width": width, "height": 568})
    start_fed_reply(page, "w" * 200)
    feed(page, f"{'q' * 200}\n\n$${'x+' * 80}y$$\n\n{MARKDOWN}")
    expect(page.locator("pre").last).to_be_in_viewport()
    expect(button(page, "Stop")).to_be_in_viewport(ratio=1)
    for opener in ("Chats", "Settings"):
        button(page, opener).click()
        assert nothing_overflows()
        page.keyboard.press("Escape")
    expect(button(page, "Stop")).to_be_visible()
    page.get_by_role("link", name="Decide").click()
    fill_question(page, "Which?", "choice", ["a", "b"])
    assert nothing_overflows()
    for scheme, paper in (("light", "rgb(253, 253, 251)"), ("dark", "rgb(23, 25, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", paper)
