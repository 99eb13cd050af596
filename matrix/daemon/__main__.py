"""`python -m matrix.daemon EPOCH_DIR NAME SETTINGS`, as a cluster's starter runs it.

The daemon prints itself as a member, and then reads the first view: one line of JSON each.
"""

import sys
from pathlib import Path

from msgspec import json

from matrix.daemon.epoch import Epoch
from matrix.daemon.process import serve
from matrix.model.errors import ClusterError
from matrix.model.settings import NodeSettings
from zht.view import Member, View


def _meet(member: Member) -> View:
    print(json.encode(member).decode(), flush=True)
    if not (line := sys.stdin.readline()):
        raise ClusterError("the command that was starting this cluster has gone")
    return json.decode(line, type=View)


if __name__ == "__main__":
    _, path, name, settings = sys.argv
    try:
        serve(Epoch(Path(path)), name, json.decode(settings, type=NodeSettings), _meet)
    except ClusterError as error:
        sys.exit(f"matrix: {error}")
