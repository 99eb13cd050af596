"""python -P -m matrix.launcher FD NODE_NAME CLUSTER_DIR OUTPUT_DIR BOOT_TIME

FD is an inherited stream socket to the daemon. BOOT_TIME is as in `NodeSettings`.
"""

import os
import sys
import traceback

from matrix.launcher.launcher import Launcher
from matrix.launcher.process import descriptors, tree
from matrix.launcher.process.environment import NodeInfo
from matrix.launcher.slurm.variables import new_launcher_address


def main() -> None:
    fd, node, cluster_dir, output_dir = map(os.fsencode, sys.argv[1:5])
    descriptors.hide_inherited()
    tree.adopt_orphans()
    directories = os.path.abspath(cluster_dir), os.path.abspath(output_dir)
    info = NodeInfo(node, *directories, new_launcher_address())
    # Staying in the daemon's directory would keep its file system from being unmounted.
    os.chdir("/")
    Launcher(int(fd), info, float(sys.argv[5])).serve()


if __name__ == "__main__":
    # An orderly exit would free memory that a thread, stuck in the file system, may yet use.
    try:
        main()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
