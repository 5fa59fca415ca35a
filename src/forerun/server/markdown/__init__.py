"""Renders Markdown for the page, as a tree and not as HTML, so that the page never parses markup."""
