"""What an executor's options ask of the nodes."""

import numpy as np
import pytest
from msgspec import msgpack

from matrix.futures.options import specify
from matrix.model.errors import InputError
from matrix.planning.timed import SLEEP


def test_a_resource_is_named_in_any_case_as_on_the_command_line():
    assert specify(SLEEP, {"resource": {"Licence": 2}}).demand.per_node["licence"] == 2


@pytest.mark.parametrize("name", ["gpus", "Cores", "memory"])
def test_a_resource_that_has_its_own_option_is_refused(name):
    with pytest.raises(InputError, match="an option of its own"):
        specify(SLEEP, {"resource": {name: 2}})


def test_numbers_from_numpy_count_as_plain_ones():
    def encoded(whole, real):
        counts = dict.fromkeys(("cpus", "ranks", "gpus", "mem", "retries", "priority"), whole)
        return msgpack.encode(specify(SLEEP, {**counts, "resource": {"x": whole}, "timeout": real}))

    assert encoded(np.int64(2), np.float32(1.5)) == encoded(2, 1.5)


def test_cpus_may_be_typed_as_on_the_command_line():
    assert specify(SLEEP, {"cpus": "4"}) == specify(SLEEP, {"cpus": 4})


@pytest.mark.parametrize("name", ["cpus", "timeout", "grace"])
def test_true_is_not_a_number(name):
    with pytest.raises(InputError, match=name):
        specify(SLEEP, {name: True})
