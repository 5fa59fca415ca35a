import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.text.detokenizer import Detokenizer


def pieces_of(tokens, stops=()):
    detokenizer, pieces = Detokenizer(stops), []
    for index, token in enumerate(tokens):
        if not detokenizer.stopped:
            pieces.append(detokenizer.push(token, last=index == len(tokens) - 1))
    return pieces


@pytest.mark.parametrize(
    ("tokens", "stops", "expected"),
    [
        ([b"a\xf0\x9f", b"\x99\x82"], [], ["a", "🙂"]),
        ([b"\xf0\x9f\x99", b"\x82\xe4", b"\xbd\xa0"], [], ["", "🙂", "你"]),
        ([b"a", b"\xf0\x9f"], [], ["a", "\ufffd"]),
        ([b"The quick", b" brown", b" fox", b" jumps"], ["own fox"], ["The quick", " br", ""]),
        ([b"Why", b"?\n", b"more"], ["\n"], ["Why", "?"]),
        ([b"br", b"own f"], ["own fox"], ["br", "own f"]),
        ([b"own", b" dog", b"."], ["own fox"], ["", "own dog", "."]),
    ],
)
def test_u1_u2_text_is_released_as_soon_as_it_is_safe(tokens, stops, expected):
    assert pieces_of(tokens, stops) == expected


@given(st.lists(st.binary(max_size=4), min_size=1))
def test_u1_pieces_join_to_the_decoding_of_all_the_bytes(tokens):
    assert "".join(pieces_of(tokens)) == b"".join(tokens).decode(errors="replace")


@given(st.text("ab你", min_size=1), st.lists(st.text("ab你", min_size=1, max_size=4), max_size=3), st.data())
def test_u2_the_text_does_not_depend_on_where_tokens_end(text, stops, data):
    encoded = text.encode()
    cuts = [0, *sorted(data.draw(st.sets(st.integers(0, len(encoded))))), len(encoded)]
    tokens = [encoded[start:end] for start, end in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
    heads = (text[:end] for end in range(len(text) + 1))
    stopped = (head[: -len(stop)] for head in heads for stop in sorted(stops, key=len)[::-1] if head.endswith(stop))
    assert "".join(pieces_of(tokens, stops)) == next(stopped, text)


def test_only_the_first_space_is_dropped():
    detokenizer = Detokenizer(drop_first_space=True)
    assert [detokenizer.push(token) for token in (b"", b"  a", b" b")] == ["", " a", " b"]
