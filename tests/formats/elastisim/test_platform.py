import pytest

from matrix.formats.elastisim.platform import read_platform
from matrix.model.errors import InputError
from tests.simulation.platform.support import platform

CLUSTER = '<cluster id="c" prefix="n" radical="{}" suffix="" speed="1Gf" bw="1GBps" lat="0"/>'


def site(body):
    return f'<platform version="4.1"><zone id="z" routing="Full">{body}</zone></platform>'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "p.xml").write_text(text, encoding)
        return read_platform(path)

    return read


def test_only_compute_hosts_are_nodes_and_they_are_in_string_order(read):
    batch = '<host id="b" speed="0f"><prop id="batch_system" value="TRUE"/></host>'
    nodes = read(site(batch + CLUSTER.format("9-10, 2")), "utf-16").nodes
    assert [node.name for node in nodes] == ["n10", "n2", "n9"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("100Gbps", 12.5e9), ("80GBps", 80e9), ("2KiBps", 2048), ("1.5e3", 1500), ("8 kbps", 1000)],
)
def test_a_bandwidth_is_in_bytes_a_second(read, text, expected):
    (node,) = read(site(CLUSTER.format(0).replace("1GBps", text))).nodes
    assert node.up[0].per_second == node.down[0].per_second == expected
    assert node.up != node.down


def test_a_route_crosses_each_zone_on_its_way(read):
    links = "".join(f'<link id="l{n}" bandwidth="{n}Bps"/>' for n in (1, 2))
    inner = '<host id="h" speed="1f"/><router id="r"/><route src="h" dst="r">'
    found = read(
        site(
            CLUSTER.format(0).replace("/>", ' bb_bw="3Bps"/>')
            + f'<zone id="y" routing="Full">{links}{inner}<link_ctn id="l1"/></route></zone>'
            + '<zoneRoute src="y" dst="c" gw_src="r" gw_dst="nc_router"><link_ctn id="l2"/>'
            + "</zoneRoute>"
        )
    )
    assert [link.per_second for link in found.between("h", "nc_router")] == [1, 2, 3]
    assert [link.per_second for link in found.between("nc_router", "h")] == [3, 2, 1]


def test_a_missing_route_is_named(read):
    found = read(site('<host id="a" speed="1f"/><host id="b" speed="1f"/>'))
    with pytest.raises(InputError, match="has no route from 'a' to 'b'"):
        found.between("a", "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (site("\n<cabinet/>"), "line 2: the element <cabinet> is not supported"),
        (site('<host id="a" speed="1f"><disk/></host>'), "the element <disk> is not supported"),
        (site("").replace("Full", "Floyd"), "<zone>, routing: 'Floyd' is not supported"),
        (platform(attributes='topology="TORUS"'), "<cluster>, topology: 'TORUS' is not supported"),
        (platform(attributes='limiter_link="1Bps"'), "limiter_link: this attribute is not"),
        (platform(link="fast"), "bw: 'fastBps' is not a number with a unit such as Gbps or GBps"),
        (platform(link=0), "bw: it is zero"),
        (platform(num_gpus=2, flops_per_gpu="1Tf"), "gpu_to_gpu_bw: it is missing"),
        (platform(pfs_targets="pfs;n0"), "pfs_targets: 'n0' is not a pfs_host"),
        (platform().replace('ctn id="read"', 'ctn id="x"'), "there is no link named 'x'"),
        (platform().replace('gw_src="pfs"', 'gw_src="nc_router"'), "gw_src: 'nc_router' is nei"),
        (site(CLUSTER.format("0-3,2")), "the name 'n2' is used twice"),
        (site(CLUSTER.format("5-1")), "radical: '5-1' is not a number or a range"),
        (site(CLUSTER.format("0-99999999999")), "limit of 1,000,000 hosts"),
        (site(""), "has no compute node"),
        (site("<zone>" * 99), "deeper than the limit of 32"),
        ('<!DOCTYPE platform [<!ENTITY a "b">]><platform/>', "entities such as 'a'"),
        ('<!DOCTYPE platform SYSTEM "p.dtd"><platform>&a;</platform>', "entities such as 'a'"),
        ("{}", "cannot be read as XML"),
    ],
    ids=lambda case: case[-30:],
)
def test_what_is_wrong_or_unsupported_is_refused_by_name(read, text, message):
    with pytest.raises(InputError, match=f"p.xml.*{message}"):
        read(text)
