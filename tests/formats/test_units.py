from fractions import Fraction

import pytest

from matrix.formats.units import parse_cpus, parse_duration, parse_gpu_amount, parse_size
from matrix.model.errors import InputError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("250ms", 0.25),
        (".5 min", 30),
        ("1h30m", 5400),
        ("2D", 172800),
        ("0s", 0),
        ("01:30:00", 5400),
        ("1-00:00:01", 86401),
    ],
)
def test_durations_are_read_in_seconds(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "90", "s", "-1s", "1h30", "10:00", "1,5s", "1e3s", "3w"])
def test_a_duration_without_a_clear_unit_is_refused(text):
    with pytest.raises(InputError, match="is not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512B", 512), ("4k", 4096), ("100MB", 100 << 20), ("1.5 GiB", 3 << 29), ("2T", 2 << 40)],
)
def test_sizes_are_powers_of_1024(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "4000", "G", "-4G", "4X", "4,5G", "4iB"])
def test_a_size_without_a_clear_unit_is_refused(text):
    with pytest.raises(InputError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "cpus"), [("4", (4, None)), ("1-16", (1, 16)), ("2-2", (2, None))]
)
def test_cores_are_a_number_or_a_range(text, cpus):
    assert parse_cpus(text) == cpus


@pytest.mark.parametrize("text", ["", "0", "0-4", "8-2", "-4", "1-", "1.5", "1-2-3"])
def test_other_cores_are_refused(text):
    with pytest.raises(InputError):
        parse_cpus(text)


@pytest.mark.parametrize(
    ("given", "gpus"),
    [
        *((text, Fraction(1, 4)) for text in ("0.25", " .25 ", "1/4", "2.5E-1")),
        *((1 / 3, Fraction(1, 3)), ("0.333", Fraction(333, 1000)), (0.1 + 0.2, Fraction(3, 10))),
        *((0.001, Fraction(1, 1000)), (1.0, 1), (2.0, 2), (0.0, 0), ("+3", 3), ("4/2", 2)),
    ],
)
def test_gpus_are_whole_or_an_exact_share(given, gpus):
    parsed = parse_gpu_amount(str(given))
    assert (parsed, type(parsed)) == (gpus, type(gpus))


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (("1.5", "3/2"), "neither whole GPUs nor a share of one. Ask for 2"),
        (("nan", "inf", "-1", "-0.5", "True", "", ".", "1/0", "25%", "1e9999"), "not a number of"),
        (("0.0009", "1e-300"), "at least 0.001"),
        (("0,25", "0,1"), "with a point, as in 0.25"),
        (("1e300",), "at most"),
    ],
)
def test_other_amounts_of_gpus_are_refused(texts, words):
    for text in texts:
        with pytest.raises(InputError, match=words):
            parse_gpu_amount(text)
