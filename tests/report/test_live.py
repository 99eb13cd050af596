import re

import pytest
from msgspec.structs import replace

from matrix.report.live import ClusterSample, JobLoad, NodeLoad, RecentFailure, screen


def sample(count, *, silent=(), host="c{:03}"):
    nodes = [
        NodeLoad(f"n{n}", "silent", 8)
        if n in silent
        else NodeLoad(f"n{n}", "up", 8, 8, 8, 0, 15_625, 12, 1234.5, 2.0, 40.0, 0.0)
        for n in range(count)
    ]
    nodes = [replace(node, host=host.format(n)) for n, node in enumerate(nodes)]
    jobs = [JobLoad(job, "sweep", 10, 1_000_000, 512, 3) for job in range(5)]
    return ClusterSample(nodes, jobs, [RecentFailure("1.0s ago", 1, 7, "n1", "exit status 3")] * 5)


def text(sample, width, height):
    return "\n".join(line.text for line in screen(sample, width, height))


@pytest.mark.parametrize("count", [1, 4, 16, 64])
def test_every_node_a_job_and_a_failure_fit_in_80_by_24(count):
    shown = text(sample(count), 80, 24)
    assert len(shown.splitlines()) <= 24
    assert max(map(len, shown.splitlines())) <= 80
    assert len(re.findall(r"n\d+ +(?:c\d+ +)?(?:up +)?8/8", shown)) == count
    assert "sweep" in shown
    assert "exit status 3" in shown


@pytest.mark.parametrize("count", [2, 32])
@pytest.mark.parametrize("host", ["c{:03}", "nid{:06}.cluster.example.org"])
def test_nodes_come_with_their_hosts_in_80_by_24(count, host):
    shown = text(sample(count, host=host), 80, 24)
    assert max(map(len, shown.splitlines())) <= 80
    for n in range(count):
        assert re.search(rf"n{n} +{host.format(n).partition('.')[0]} ", shown)


def test_a_host_name_that_is_too_long_keeps_its_end_and_costs_no_figure():
    shown = text(sample(2, host="a-very-long-name-of-a-compute-node-{:03}"), 80, 24)
    assert max(map(len, shown.splitlines())) <= 80
    assert re.search(r"n1 +a-v.*node-001 up .* 40\n", shown)


def test_where_no_column_of_hosts_fits_a_node_in_trouble_still_has_its_host():
    shown = text(sample(64, silent={40}), 80, 24)
    assert "n40 (c040) silent" in shown
    assert shown.count("8/8") == 63


def test_when_nodes_do_not_fit_those_in_trouble_come_first_and_the_rest_are_counted():
    shown = text(sample(1000, silent={999}), 80, 24)
    assert re.search(r"n999 +SILENT", shown)
    [more] = re.findall(r"and (\d+) more", shown)
    assert len(re.findall(r"n\d+ +8/8", shown)) + 1 + int(more) == 1000
    assert "999 up, 1 silent" in shown


@pytest.mark.parametrize(("width", "height"), [(1, 1), (5, 40), (200, 3), (30, 10)])
def test_no_screen_is_too_small(width, height):
    assert 1 <= len(screen(sample(64), width, height)) <= height


def test_data_moved_is_shown_only_once_there_is_some():
    still = sample(2)
    assert "moved" not in text(still, 80, 24).lower()
    busy = replace(still.nodes[1], moved_bytes=3 << 30, moved_bytes_per_second=25.0 * 2**20)
    shown = text(still._replace(nodes=[still.nodes[0], busy]), 80, 24)
    assert "Data moved: 25M per second, 3.0G in all" in shown
    assert re.search(r"MOVED/S\nn0 .* -\nn1 .* 25M\n", shown)
    assert max(map(len, shown.splitlines())) <= 80
