import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.formats.elastisim.formulas import MAX_CHARACTERS, Formula
from matrix.model.errors import InputError

VARIABLES = {"n": 4.0, "nodes": 3.0, "num_nodes": 8.0, "two": "1+1", "loop": "loop"}


def value(text):
    return Formula.parse("here", text).value(VARIABLES)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2*3 - 8/4/2", 6),
        ("2^3^2", 512),
        ("-2^2", -4),
        ("2^-1 * -n", -2),
        ("-7 % 4", -3),
        ("8E11 / .5e1 + 1.", 1.6e11 + 1),
        ("n % 2 == 0 ? n + 1 : n - 1", 5),
        ("0 ? 1 : 0 ? 2 : 3", 3),
        ("1 < 2 AND 2 <= 1 or n = 4", 1),
        ("(n != 4) + (n <> 5) + not(0)", 2),
        ("n > 4 ? 1/(n-4) + log(0) : 7", 7),
        ("min(1/0, 9, 5) + MAX(1, 2) + avg(1, 3) + sum(1)", 10),
        ("round(2.5) - round(-2.5) + trunc(-1.7) + clamp(0, 9, 2)", 7),
        ("if(n, log(exp(2)), 0) + log2(8) + sqrt(n) + cos(0)", 8),
        ("2(3) + 2n + (1+1)(2)", 18),
        ("nodes * num_nodes", 24),
        ("3 * two", 6),
        ("1" + "+1" * 4000, 4001),
    ],
    ids=lambda case: str(case)[:40],
)
def test_a_formula_has_its_value(text, expected):
    assert value(text) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a number or a name at character 1, not its end"),
        ("(1 + 2", r"needs '\)' at character 7"),
        ("1,5", "needs an operator at character 2, not ','"),
        ("2 ** 3", r"at character 4, not '\*'"),
        ("n.real", "needs an operator"),
        ("open(1)", "'open' is not a function"),
        ("pow(1)", "pow takes 2 values, not 1"),
        ("pi", "no argument is named 'pi'"),
        ("loop", "no argument is named 'loop'"),
        ("1 / (n - 4)", "it is inf with n = 4"),
        ("9^9^9^9", "it is inf"),
        ("sqrt(-1)", "it is nan"),
        ("(" * 101 + "1" + ")" * 101, "deeper than the limit of 100"),
        ("-" * 5000 + "1", "deeper than the limit of 100"),
        ("1" * (MAX_CHARACTERS + 1), "longer than the limit of 10,000"),
    ],
    ids=lambda case: case[:20],
)
def test_a_bad_formula_is_explained(text, message):
    with pytest.raises(InputError, match=f"^here.*{message}"):
        value(text)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.sampled_from([*"()?:,+-*/%^<=0 9.né", "1e308", "round(", "min(", " or "])))
def test_any_text_gives_a_finite_number_or_an_input_error(tokens):
    with suppress(InputError):
        assert math.isfinite(value("".join(tokens)))
