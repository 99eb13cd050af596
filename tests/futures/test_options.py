"""What an executor's options ask of the nodes."""

from matrix.futures.options import specify
from matrix.planning.timed import SLEEP


def test_a_resource_is_named_in_any_case_as_on_the_command_line():
    assert specify(SLEEP, {"resource": {"Licence": 2}}).demand.per_node["licence"] == 2
