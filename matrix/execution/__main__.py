"""python -P -m matrix.execution FD NODE_NAME CLUSTER_DIR OUTPUT_DIR

FD is an inherited stream socket to the daemon.
"""

import os
import sys

from matrix.execution import descriptors, processes
from matrix.execution.environment import Site
from matrix.execution.launcher import Launcher


def main() -> None:
    fd, node, cluster_dir, output_dir = map(os.fsencode, sys.argv[1:])
    descriptors.hide_inherited()
    processes.adopt_orphans()
    Launcher(int(fd), Site(node, os.path.abspath(cluster_dir), os.path.abspath(output_dir))).serve()


if __name__ == "__main__":
    main()
