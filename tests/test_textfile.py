import pytest

from forerun import ArgumentError
from forerun.textfile import decode_text


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_marks_and_line_ends_read_like_clean_text(encoding, newline):
    assert decode_text(f"\ufeffnaïve{newline}{newline}你好".encode(encoding), "file") == "naïve\n\n你好"


@pytest.mark.parametrize(
    ("data", "message"),
    [("a\nnaïve".encode("cp1252"), "line 2 has the byte 0xEF"), ("ab".encode("utf-16-le"), "UTF-16")],
)
def test_an_ambiguous_encoding_is_refused_with_the_fix(data, message):
    with pytest.raises(ArgumentError, match=f"{message}.*Save it as UTF-8"):
        decode_text(data, "file")
