import pytest

from matrix.formats.elastisim.application import MATRICES, Payload
from matrix.formats.elastisim.formulas import Formula
from matrix.model.errors import InputError
from matrix.simulation.platform.patterns import gpu_matrix, matrix, pairs, vector


def payload(pattern, size=120):
    return Payload("here", pattern, size if isinstance(size, tuple) else Formula("here", (size,)))


def entries(flows):
    listed = [(f"{source}{target}", size) for source, target, size in pairs(flows)]
    assert len(dict(listed)) == len(listed)
    return dict(listed)


def each(ends, size):
    return dict.fromkeys(ends.split(), size)


@pytest.mark.parametrize(
    ("pattern", "parts"),
    [
        ("all_ranks", [24] * 5),
        ("total", [60, 60]),
        ("uniform", [120] * 3),
        ("root_only", [120, 0, 0]),
        ("even_ranks", [120]),
        ("even_ranks", [60, 0, 60, 0]),
        ("even_ranks", [40, 0, 40, 0, 40]),
        ("odd_ranks", [120]),
        ("odd_ranks", [0, 60, 0, 60]),
        ("odd_ranks", [0, 60, 0, 60, 0]),
    ],
)
def test_a_vector_pattern_gives_each_rank_its_part(pattern, parts):
    assert vector(payload(pattern), {}, len(parts)) == parts


@pytest.mark.parametrize(
    ("pattern", "ranks", "expected"),
    [
        ("all_to_all", 3, each("01 02 10 12 20 21", 20)),
        ("gather", 4, each("10 20 30", 40)),
        ("scatter", 3, each("01 02", 60)),
        ("master_worker", 3, each("01 02 10 20", 30)),
        ("ring", 2, each("01 10", 60)),
        ("ring", 4, each("01 12 23 30 10 21 32 03", 15)),
        ("ring_clockwise", 3, each("01 12 20", 40)),
        ("ring_counter_clockwise", 3, each("02 10 21", 40)),
    ],
)
def test_a_matrix_pattern_gives_each_pair_its_part(pattern, ranks, expected):
    assert entries(matrix(payload(pattern), {}, ranks)) == expected


@pytest.mark.parametrize("pattern", MATRICES[:-1])
def test_a_matrix_pattern_conserves_its_payload_unless_a_rank_is_alone(pattern):
    totals = [sum(flow[2] for flow in pairs(matrix(payload(pattern), {}, n))) for n in range(1, 12)]
    assert totals == pytest.approx([0] + [120] * 10)


def test_listed_values_are_by_rank_and_by_row():
    assert vector(payload("vector", (1, 0, 3)), {}, 3) == (1, 0, 3)
    assert entries(matrix(payload("matrix", (9, 2, 3, 0)), {}, 2)) == {"01": 2, "10": 3}
    with pytest.raises(InputError, match="here: a matrix for 3 ranks has 9 numbers, not 4"):
        matrix(payload("matrix", (9, 2, 3, 0)), {}, 3)


@pytest.mark.parametrize(
    ("given", "nodes", "gpus", "busiest", "between"),
    [
        (payload("all_to_all"), 2, 2, [20, 20], each("01 10", 40)),
        (payload("ring"), 2, 2, [30, 30], each("01 10", 30)),
        (payload("ring_clockwise"), 2, 4, [11.25, 11.25], each("01 10", 15)),
        (payload("ring_clockwise"), 1, 4, [30], {}),
        (payload("ring_clockwise"), 2, 1, [0, 0], each("01 10", 60)),
        (payload("gather"), 2, 2, [40, 0], {"10": 80}),
        (payload("master_worker"), 2, 2, [40, 0], each("01 10", 40)),
        (payload("matrix", (0, 5, 7, 0)), 2, 2, [0, 0], {"01": 5, "10": 7}),
        (payload("matrix", (0, 5, 7, 0)), 1, 2, [12], {}),
    ],
)
def test_gpu_traffic_is_split_at_the_edges_of_nodes(given, nodes, gpus, busiest, between):
    inside, flows = gpu_matrix(given, {}, nodes, gpus)
    assert (inside, entries(flows)) == (busiest, between)
