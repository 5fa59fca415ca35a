"""Markdown for a terminal. Rich renders it, with changes wherever it would drop or move a part of the text."""

from typing import ClassVar

from markdown_it import MarkdownIt
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.syntax import Syntax
from rich.table import Table
from rich.theme import Theme

from forerun.cli.output import printable

# Rich's own have a black background, whatever the terminal's is.
THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})

# With these rules on, List<String>, an image's address and "[1]: a source" would not be shown.
_PARSER = MarkdownIt("js-default").disable(["image", "reference"])


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        self.text.justify = "left"
        yield self.text


class _Code(markdown.CodeBlock):
    """In the terminal's own colours, and with no margin that would be copied with it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()
        highlighted = Syntax(code, self.lexer_name, theme="ansi_dark").highlight(code)
        highlighted.rstrip()
        highlighted.no_wrap = False
        highlighted.justify = "default"
        yield highlighted


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"  # and not an ellipsis
            yield table


class Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)  # a link shows where it leads
        self.parsed = _PARSER.parse(text)
        for block in self.parsed:
            for token in block.children or ():
                token.content = printable(token.content)  # the parser decodes the %1B of <http://a/%1B>
                if token.type == "softbreak":  # models mean their line breaks, as in a poem
                    token.type = "hardbreak"


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no further text can change, and the rest."""
    whole_lines = text.split("\n")[:-1]  # "2" may yet become "2. ", and go on with a list
    blocks = _PARSER.parse("\n".join(whole_lines))
    starts = [block.map[0] for block in blocks if block.level == 0 and block.map]
    cut = sum(len(line) + 1 for line in whole_lines[: starts[-1]]) if len(starts) > 1 else 0
    return text[:cut], text[cut:]
