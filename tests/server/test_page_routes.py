"""What the server does for its page, without a browser."""

import json
import logging

import pytest

from forerun.server.listen import announce
from forerun.server.markdown.document import render
from forerun.server.web import MAX_ATTACHMENT_BYTES, MAX_MARKDOWN_BYTES
from support.serving import serving


def elements(nodes):
    for node in nodes:
        if isinstance(node, dict):
            yield node
            yield from elements(node["children"])


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node["children"]) for node in nodes)


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> <b>bold</b>",
        "[a](javascript:alert(1)) [b](data:text/html,x) [c](/metrics)",
        "It costs $5 and $10.",
        "It costs 3$ to 4$.",
        "snake_case_name and 2 * 3 * 4",
    ],
)
def test_what_is_not_markdown_stays_text(text):
    nodes = render(text)
    assert ([each["tag"] for each in elements(nodes)], text_of(nodes)) == (["p"], text)


def test_an_image_becomes_a_link():
    [_, link] = elements(render("![a cat](http://127.0.0.1/cat.png)"))
    assert (link["tag"], link["attributes"]["href"], link["children"]) == ("a", "http://127.0.0.1/cat.png", ["a cat"])


@pytest.mark.parametrize("language", ["python", "console", "no-such-language", "raw", ""])
def test_code_keeps_every_character(language):
    code = "\n\tif a < b:  # é\n$ ls *.py\n\n"
    assert text_of(render(f"```{language}\n{code}```")) == code


@pytest.mark.parametrize(
    ("written", "display"),
    [("$a<b$", "inline"), (r"\( a<b \)", "inline"), ("$$\na<b\n$$", "block"), ("\\[\na<b\n\\]", "block")],
)
def test_mathematics_is_found_in_each_spelling(written, display):
    nodes = render(f"So\n{written} holds")
    [math] = (each for each in elements(nodes) if each["tag"] == "math")
    assert (math["attributes"]["display"], text_of(nodes)) == (display, "Soa<b holds")


def test_aligned_equations_get_a_row_each():
    nodes = render(r"$$\begin{aligned} a &= 1 \\ b &= 2 \end{aligned}$$")
    assert [text_of([each]) for each in elements(nodes) if each["tag"] == "mtr"] == ["a=1", "b=2"]


def test_tex_cannot_link_or_style():
    nodes = render(r"$\href{javascript:alert(1)}{a} \style{color:red}{b} \class{notice}{c} \text{<img>}$")
    assert text_of(nodes) == "abc<img>"
    assert {name for each in elements(nodes) for name in each["attributes"]} == {"display", "alttext"}


@pytest.mark.parametrize("tex", [r"\left( a", "a^b^c", r"\def\a{\a\a}\a", "{" * 1500 + "a" + "}" * 1500])
def test_tex_that_cannot_be_converted_is_shown_as_written(tex):
    assert text_of(render(f"${tex}$")) == tex


def test_emphasis_of_any_depth_keeps_its_text():
    assert "deep" in text_of(render("*" * 4000 + "deep" + "*" * 4000))


def test_the_pages_routes_are_guarded_and_limited(tiny):
    with serving(tiny(), "-t", 1, "--api-key", "secret") as server:
        for path, limit in (("/page/markdown", MAX_MARKDOWN_BYTES), ("/page/attachment", MAX_ATTACHMENT_BYTES)):
            assert server.ask(path, b"text").status == 401
            for stranger in ({"Origin": "http://other.test"}, {"Host": "other.test"}):
                assert server.ask(path, b"text", x_api_key="secret", **stranger).status == 403
            assert [server.ask(path, b"a" * size, x_api_key="secret").status for size in (limit, limit + 1)] == [
                200,
                413,
            ]
        refused = server.ask("/page/attachment?name=old.txt", "a\ncafé".encode("cp1252"), x_api_key="secret")
        assert json.loads(refused.text)["error"]["message"].startswith("old.txt is not UTF-8 text (line 2")


@pytest.mark.parametrize(("host", "page"), [("127.0.0.1", "127.0.0.1"), ("0.0.0.0", "127.0.0.1"), ("::", "[::1]")])
def test_the_address_of_the_page_is_printed(host, page, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("forerun"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "forerun"):
        announce(host, 8080)
    assert caplog.messages[-1].endswith(f"the page at http://{page}:8080/")
