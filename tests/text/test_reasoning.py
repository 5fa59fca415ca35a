import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.text.reasoning import ReasoningSplitter


@pytest.mark.parametrize(
    ("opened", "text", "expected"),
    [
        (False, "\n<think>\nWhy <tool_call>?\n</think>\n\nSo. ", ("Why <tool_call>?", "So. ")),
        (True, "Why?</think>So </think>", ("Why?", "So </think>")),
        (True, "Cut off </thi", ("Cut off </thi", "")),
        (False, " A <think>b</think>", ("", " A <think>b</think>")),
        (False, "<thi", ("", "<thi")),
    ],
)
def test_t5_reasoning_is_what_comes_before_the_first_close(opened, text, expected):
    assert ReasoningSplitter(opened).push(text, last=True) == expected


@given(
    st.booleans(), st.lists(st.sampled_from(["<think>", "</think>", "</", "think>", "<", "\n", " ", "a"]), max_size=12)
)
def test_pieces_give_what_the_whole_text_gives(opened, pieces):
    splitter = ReasoningSplitter(opened)
    parts = [*map(splitter.push, pieces), splitter.push("", last=True)]
    assert tuple(map("".join, zip(*parts, strict=True))) == ReasoningSplitter(opened).push("".join(pieces), last=True)
