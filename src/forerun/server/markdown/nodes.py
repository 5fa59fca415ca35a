"""The tree that the page builds its elements from."""

from typing import TypeAlias, TypedDict

Node: TypeAlias = "str | Element"


class Element(TypedDict):
    tag: str
    attributes: dict[str, str]
    children: list[Node]


def element(tag: str, children: list[Node], attributes: dict[str, str] | None = None) -> Element:
    return {"tag": tag, "attributes": attributes or {}, "children": children}
