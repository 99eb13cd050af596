from itertools import count

from matrix.formats.tables import ROWS_PER_BLOCK, aligned, aligned_blocks


def test_columns_are_as_wide_as_their_widest_cell_and_lines_end_without_spaces():
    rows = [("NODE", "CORES", "NOTE"), ("n0", "8", ""), ("n1000", "128", "slow")]
    assert aligned(rows, right=[1]) == ["NODE   CORES  NOTE", "n0         8", "n1000    128  slow"]


def test_a_row_may_lack_its_last_cells():
    assert aligned([("a", "b", "c"), ("long",)], gap=1) == ["a    b c", "long"]


def test_an_endless_table_is_streamed_with_the_widths_of_its_first_block():
    numbers = count()
    blocks = aligned_blocks(("N", "X"), ((str(number), "x") for number in numbers))
    first, second = next(blocks), next(blocks)
    assert (first[:2], first[-1], second[0]) == (["N    X", "0    x"], "999  x", "1000  x")
    assert next(numbers) == 2 * ROWS_PER_BLOCK


def test_a_streamed_table_without_rows_has_no_headings():
    assert list(aligned_blocks(("N",), [])) == []
