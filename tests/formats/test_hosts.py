import json
from pathlib import Path

import pytest

from matrix.formats.host_files import read_hosts
from matrix.formats.hosts import expand, expand_counts
from matrix.model.errors import InputError

CASES = Path(__file__).parents[3] / "shared/data/hostlists/cases.json"


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("z[3,1],a", "z3 z1 a"),
        ("n[98-100],m[098-100]", "n98 n99 n100 m098 m099 m100"),
        ("r[0-1]b[08-09].lan", "r0b08.lan r0b09.lan r1b08.lan r1b09.lan"),
        ("me@a[1, 2] 192.0.2.[1-2],,", "me@a1 me@a2 192.0.2.1 192.0.2.2"),
    ],
)
def test_a_list_keeps_its_order_and_padding(text, hosts):
    assert expand(text) == hosts.split()


@pytest.mark.skipif(not CASES.exists(), reason="the public samples are not here")
def test_lists_and_counts_from_real_sites_are_read():
    cases = json.loads(CASES.read_text())
    for case in cases["slurm_hostlists"]:
        assert expand(case["text"]) == case["hosts"]
    for case in cases["slurm_counts"]:
        assert expand_counts(case["text"]) == case["counts"]


@pytest.mark.parametrize(
    "text",
    [
        *("", ",", "a[", "a]", "a[]", "a[3-1]", "a[x]", "a[[1]]", "a{}", "-oProxyCommand=x", "a;b"),
        *(
            "4",
            "a 1 2",
            "a:0",
            "a 4.0",
            "a 4 16G",
            "a:22",
            "a:2222",
            "a port=22",
            "./missing",
            "a[1-99999999999]",
            "a[1-999]b[1-999]",
            "[" * 200_000,
        ),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_host_list_is_refused(text):
    with pytest.raises(InputError):
        read_hosts(text)


def test_a_file_is_read_as_it_was_saved_and_names_each_host_once():
    Path("hosts").write_bytes(b"\xef\xbb\xbfb # first\r\n\r\n a[1-2]\r\nB\r\nb")
    said = []
    assert list(read_hosts("hosts", said.append).items()) == [
        ("b", None),
        ("a1", None),
        ("a2", None),
    ]
    assert "For 4 cores, write b:4" in said[0]
    Path("hosts").write_text("a\nb gpus=4\n")
    with pytest.raises(InputError, match="line 2: 'gpus=4'"):
        read_hosts("hosts")


@pytest.mark.parametrize(
    "text",
    [
        "alpha 4\nbeta\t2",
        "alpha,4\nbeta, 2",
        "alpha slots=4 max_slots=8\nbeta max-slots = 2",
        "alpha np=4\nbeta cpu=2",
        "alpha:4\nbeta:2",
        "alpha:3\nbeta:2\nALPHA:1",
        "4/alpha\n2/beta",
        "      4 alpha\n      2 beta",
        "alpha 4 beta 2",
        "alpha 4 all.q@alpha UNDEFINED\nbeta 2 all.q@beta UNDEFINED",
    ],
)
def test_a_file_may_give_each_hosts_cores(text):
    Path("hosts").write_text(text)
    assert read_hosts("hosts") == {"alpha": 4, "beta": 2}


@pytest.mark.parametrize("text", ["n[1-2]:4,me@b", "4/n[1,2],me@b", "n[1-2] 4 me@b"])
def test_a_list_may_give_cores_too(text):
    assert read_hosts(text) == {"n1": 4, "n2": 4, "me@b": None}


@pytest.mark.parametrize("text", ["host,cores\na,4\nb,2", "192.0.2.1 a\n192.0.2.2 b", "a 4 cores"])
def test_a_line_whose_words_may_not_all_be_hosts_gets_one_note(text):
    Path("hosts").write_text(text)
    read_hosts("hosts", (said := []).append)
    [note] = said
    assert "line 1: each word is taken as a host" in note


def test_a_file_in_utf_16_is_read():
    Path("hosts").write_text("alpha 4\r\n", encoding="utf-16")
    assert read_hosts("hosts") == {"alpha": 4}
