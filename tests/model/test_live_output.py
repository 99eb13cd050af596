import pytest

from matrix.model.live_output import last_lines


@pytest.mark.parametrize(
    ("data", "count", "kept"),
    [
        (b"a\nb\nc\n", 2, b"b\nc\n"),
        (b"a\nb\nc", 2, b"b\nc"),
        (b"a\n\n\n", 2, b"\n\n"),
        (b"a\nb\n", 5, b"a\nb\n"),
        (b"a\nb\n", 0, b""),
        (b"", 3, b""),
        (b"a\n\r1%\r2%\r3%", 2, b"2%\r3%"),
        (b"a\r\nb\r\n", 1, b"b\r\n"),
    ],
)
def test_last_lines_are_those_that_tail_prints(data, count, kept):
    assert last_lines(data, count) == kept
