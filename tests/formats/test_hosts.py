import json
from pathlib import Path

import pytest

from matrix.formats.hosts import expand, expand_counts, read_hosts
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
        *("a slots=4", "a:4", "./missing", "a[1-99999999999]", "a[1-999]b[1-999]", "[" * 200_000),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_host_list_is_refused(text):
    with pytest.raises(InputError):
        read_hosts(text)


def test_a_file_is_read_as_it_was_saved_and_names_each_host_once(tmp_path):
    file = tmp_path / "hosts"
    file.write_bytes(b"\xef\xbb\xbfb # first\r\n\r\n a[1-2]\r\nB\r\nb")
    assert read_hosts(str(file)) == ["b", "a1", "a2"]
    file.write_text("a\nb slots=4\n")
    with pytest.raises(InputError, match="line 2: 'slots=4'"):
        read_hosts(str(file))
