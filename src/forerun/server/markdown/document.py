"""CommonMark with tables and mathematics. HTML stays text, and an image becomes a link."""

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from forerun.server.markdown.code import code_block
from forerun.server.markdown.mathematics import formula, math_plugin
from forerun.server.markdown.nodes import Node, element


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_PARSER = _Parser("js-default").use(math_plugin)


def _link(url: object, children: list[Node]) -> Node:
    return element("a", children or [str(url)], {"href": str(url), "target": "_blank", "rel": "noreferrer"})


def _children(node: SyntaxTreeNode) -> list[Node]:
    return [rendered for child in node.children for rendered in _rendered(child)]


def _rendered(node: SyntaxTreeNode) -> list[Node]:
    match node.type:
        case "text" | "text_special":
            return [node.content] if node.content else []
        case "softbreak" | "hardbreak":  # in a chat, a new line is meant
            return [element("br", [])]
        case "code_inline":
            return [element("code", [node.content])]
        case "fence" | "code_block":
            return [code_block(node.content, next(iter(node.info.split()), ""))]
        case "math_inline" | "math_inline_double" | "math_block":
            return [formula(node.content.strip(), is_display=node.type != "math_inline")]
        case "link" | "image":
            url = node.attrs.get("href") or node.attrs.get("src")
            return [_link(url, _children(node))] if url else _children(node)
        case "ordered_list":
            return [element("ol", _children(node), {"start": str(node.attrs.get("start", 1))})]
        case "th" | "td":
            alignment = str(node.attrs.get("style", "left")).removeprefix("text-align:")
            return [element(node.tag, _children(node), {"class": alignment})]
        case "inline":
            return _children(node)
        case _:
            return _children(node) if node.hidden else [element(node.tag, _children(node))]


def render(text: str) -> list[Node]:
    try:
        return _children(SyntaxTreeNode(_PARSER.parse(text)))
    except RecursionError:  # the parser limits the nesting of blocks, but not that of emphasis
        return [element("p", [text], {"class": "plain"})]
