import pytest

from matrix.formats.places import first_of, places_of, spelled


@pytest.mark.parametrize(
    ("hosts", "text"),
    [
        (["a", "b", "a"], "n0,n2 (a), n1 (b)"),
        (["", "b"], "n0, n1 (b), n2"),
        ([], "n0, n1, n2"),
    ],
)
def test_each_known_host_is_named_once_after_its_nodes(hosts, text):
    assert spelled(places_of(["n0", "n1", "n2"], hosts)) == text


@pytest.mark.parametrize(
    ("host", "text"),
    [("c7.cluster.example.org", "n0 (c7) +1"), ("192.168.100.200", "n0 (192.168.100.200) +1")],
)
def test_a_table_drops_only_a_long_names_domain(host, text):
    assert first_of(places_of(["n0", "n1"], [host, "other"])) == text
