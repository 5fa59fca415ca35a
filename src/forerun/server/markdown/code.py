"""Highlights code with Pygments."""

import functools
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, _TokenType, is_token_subtype
from pygments.util import ClassNotFound

from forerun.server.markdown.nodes import Element, Node, element

_LONGEST_HIGHLIGHTED = 20_000  # characters; a block that is being written is lexed again as it grows
_TOKENS_OF_CLASS = {
    "comment": (Comment, Generic.Prompt),
    "keyword": (Keyword, Operator.Word, Name.Tag),
    "string": (String, Generic.Inserted),
    "number": (Number, Name.Constant, Name.Attribute, Name.Variable),
    "name": (Name.Function, Name.Class, Name.Builtin, Name.Decorator),
    "deleted": (Generic.Deleted,),
}


@functools.lru_cache(64)  # an unknown name starts a search of the installed plug-ins
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False)
    except ClassNotFound:
        return None


def _class_of(token: tuple[_TokenType, str]) -> str | None:
    token_type, _ = token
    for name, families in _TOKENS_OF_CLASS.items():
        if any(is_token_subtype(token_type, family) for family in families):
            return name
    return None


def _highlighted(code: str, lexer: Lexer) -> list[Node]:
    runs = [(name, "".join(text for _, text in run)) for name, run in groupby(lexer.get_tokens(code), _class_of)]
    if "".join(text for _, text in runs) != code:  # some lexers drop what they cannot read
        return [code]
    return [element("span", [text], {"class": name}) if name else text for name, text in runs]


def code_block(code: str, language: str) -> Element:
    code = code.removesuffix("\n") + "\n"  # a fence that is still open may end in mid-line
    lexer = _lexer(language) if len(code) <= _LONGEST_HIGHLIGHTED else None
    children: list[Node] = _highlighted(code, lexer) if lexer else [code]
    return element("pre", [element("code", children)], {"data-language": language})
