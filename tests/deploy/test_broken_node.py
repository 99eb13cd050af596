import socket

import pytest


@pytest.mark.slow
def test_run_names_a_node_that_was_excluded(matrix):
    script = "[ $MATRIX_NODE != n1 ] && sleep 0.1; exit $? # on one node it fails at once"
    shape = ("--local-nodes", 4, "--cores", 1)
    said = matrix("run", *shape, "--quiet", "--array", "1-200", script, status=1).stderr
    assert f"1 node set aside for job 1: n1 ({socket.gethostname()})." in said
