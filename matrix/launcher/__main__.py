"""python -P -m matrix.launcher FD NODE_NAME CLUSTER_DIR OUTPUT_DIR BOOT_TIME

FD is an inherited stream socket to the daemon. BOOT_TIME is as in `NodeSettings`.
"""

import os
import sys

from matrix.launcher.launcher import Launcher
from matrix.launcher.process import descriptors, tree
from matrix.launcher.process.environment import NodeInfo
from matrix.launcher.slurm.variables import new_launcher_address


def main() -> None:
    fd, node, cluster_dir, output_dir = map(os.fsencode, sys.argv[1:5])
    descriptors.hide_inherited()
    tree.adopt_orphans()
    directories = os.path.abspath(cluster_dir), os.path.abspath(output_dir)
    Launcher(int(fd), NodeInfo(node, *directories, new_launcher_address())).serve()


if __name__ == "__main__":
    main()
