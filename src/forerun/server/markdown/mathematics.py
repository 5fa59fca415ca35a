"""Finds TeX in Markdown, and turns it into MathML, which browsers typeset themselves."""

import html
import re
from xml.etree import ElementTree

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from mdit_py_plugins.dollarmath import dollarmath_plugin

from forerun.server.markdown.nodes import Element, Node, element

_LONGEST_FORMULA = 4_000  # characters
_BRACKETS = {r"\(": (r"\)", "math_inline"), r"\[": (r"\]", "math_inline_double")}
_DEFINITION = re.compile(r"\\(def|(re)?new(command|environment))\b")  # macros can expand without bound
_REFERENCE = re.compile(r"&#x[0-9A-Fa-f]+;")
# They only affect layout. TeX can also ask for links, classes and styles.
_ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "columnalign", "notation"),
    *("accent", "accentunder", "fence", "form", "largeop", "movablelimits", "stretchy"),
    *("width", "lspace", "rspace", "minsize", "maxsize"),
}


def _bracketed(state: StateInline, silent: bool) -> bool:
    """The texmath plug-in has these brackets too, but misses them in a paragraph, and drops the rest of their line."""
    start = state.pos + 2
    opening = state.src[state.pos : start]
    if opening not in _BRACKETS:
        return False
    closing, kind = _BRACKETS[opening]
    end = state.src.find(closing, start, min(state.posMax, start + _LONGEST_FORMULA))
    if end < 0:
        return False
    if not silent:
        state.push(kind, "math", 0).content = state.src[start:end]
    state.pos = end + len(closing)
    return True


def math_plugin(parser: MarkdownIt) -> None:
    # Without spaces and digits at the dollars, "$5 and $10" stays money.
    parser.use(dollarmath_plugin, allow_labels=False, allow_space=False, allow_digits=False, double_inline=True)
    parser.inline.ruler.before("escape", "math_brackets", _bracketed)


def _converted(source: ElementTree.Element) -> Element:
    text = _REFERENCE.sub(lambda found: html.unescape(found[0]), source.text or "")
    children: list[Node] = [text] if text else []
    children += map(_converted, source)
    return element(source.tag, children, {name: value for name, value in source.items() if name in _ATTRIBUTES})


def formula(tex: str, *, is_display: bool) -> Element:
    """TeX that cannot be converted is shown as it was written."""
    written = element("code", [tex])
    if len(tex) > _LONGEST_FORMULA or _DEFINITION.search(tex):
        return written
    try:
        known = tex.replace("{aligned}", "{align*}")  # the converter has only this name for it
        math = _converted(convert_to_element(known, display="block" if is_display else "inline"))
    except Exception:  # the converter's errors have no common base
        return written
    math["attributes"]["alttext"] = tex
    return math
