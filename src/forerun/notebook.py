"""HTML for results in a notebook. All text is escaped: a model's Markdown could load images from anywhere."""

from collections.abc import Mapping

_TEXT_STYLE = "white-space: pre-wrap; overflow-wrap: anywhere"


def _escaped(text: object) -> str:
    import html  # slow to import for a command, which never needs it

    return html.escape(str(text))


def _block(text: str) -> str:
    """MathJax leaves a <pre> alone, so that two prices do not become a formula."""
    return f'<pre style="{_TEXT_STYLE}">{_escaped(text)}</pre>'


def reply_html(answer: str, reasoning: str | None, footer: str) -> str:
    folded = f"<details><summary>Reasoning</summary>{_block(reasoning)}</details>" if reasoning else ""
    return f'{folded}{_block(answer)}<small style="opacity: 0.6">{_escaped(footer)}</small>'


def probabilities_html(caption: str, probabilities: Mapping[str, float], legend: Mapping[str, object] | None) -> str:
    rows = []
    for option, probability in probabilities.items():
        name = _escaped((legend or {}).get(option, option))
        bar = f'<meter value="{probability:.4f}"></meter>'
        rows.append(f"<tr><th>{name}</th><td>{probability:.1%}</td><td>{bar}</td></tr>")
    return f"<table><caption>{_escaped(caption)}</caption>{''.join(rows)}</table>"
