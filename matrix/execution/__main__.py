"""python -P -m matrix.execution FD NODE_NAME CLUSTER_DIR OUTPUT_DIR

FD is an inherited stream socket to the daemon.
"""

import os
import sys

from matrix.execution import descriptors, processes
from matrix.execution.environment import Site
from matrix.execution.launcher import Launcher
from matrix.execution.slurm.variables import new_launcher_address


def main() -> None:
    fd, node, cluster_dir, output_dir = map(os.fsencode, sys.argv[1:])
    descriptors.hide_inherited()
    processes.adopt_orphans()
    directories = os.path.abspath(cluster_dir), os.path.abspath(output_dir)
    Launcher(int(fd), Site(node, *directories, new_launcher_address())).serve()


if __name__ == "__main__":
    main()
