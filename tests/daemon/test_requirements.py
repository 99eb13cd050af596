import platform

import pytest

from matrix.daemon.requirements import check_host
from matrix.model.errors import ClusterError


def test_a_kernel_that_gives_orphans_to_any_thread_is_named(monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "4.18.0-553.el8_10.x86_64")
    check_host()
    monkeypatch.setattr(platform, "release", lambda: "3.10.0-1160.el7.x86_64")
    with pytest.raises(ClusterError, match=r"runs Linux 3\.10\.0.* needs Linux 3\.19"):
        check_host()
