"""The machine on which the stored directories are made and continued.

Records keep host names, working directories, variables and the path of Python. So a scratch
directory becomes /srv in a test bed, with links there to this Python and to this checkout.
"""

import shlex
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("matrix", "novht", "zht")
PYTHON = f"python{sys.version_info.major}.{sys.version_info.minor}"


def install(srv):
    """Make `srv/venv`, which works once `srv` is /srv."""
    (srv / "python").symlink_to(sys.base_prefix)
    (packages := srv / f"venv/lib/{PYTHON}/site-packages").mkdir(parents=True)
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if path.suffix != ".pth" and path.name not in PACKAGES:
            (packages / path.name).symlink_to(path)
    for name in PACKAGES:
        (packages / name).symlink_to(ROOT / name)
    settings = "home = /srv/python/bin\ninclude-system-site-packages = false\n"
    (srv / "venv/pyvenv.cfg").write_text(settings)
    (srv / "venv/bin").mkdir()
    (srv / "venv/bin/python").symlink_to(f"/srv/python/bin/{PYTHON}")
    (program := srv / "venv/bin/matrix").write_text('#!/bin/sh\nexec python -Pm matrix "$@"\n')
    program.chmod(0o755)
    (srv / "cpuinfo").write_text("model name : Example\n")


class Example:
    """`example(script)` runs bash in a test bed whose directory has had `install`."""

    def __init__(self, bed, slurm_root=None):
        self._bed = bed
        self._variables = "PATH=/srv/venv/bin:/usr/bin:/bin PYTHONDONTWRITEBYTECODE=1"
        bed.run("mount --bind . /srv; mount --bind cpuinfo /proc/cpuinfo")
        if slurm_root:
            bed.run(f"mkdir -p /srv/slurm; mount --bind {slurm_root} /srv/slurm")
            self._variables += " SLURM_CONF=/srv/slurm/slurm.conf"

    def __call__(self, script):
        bash = f"env -i -C /srv {self._variables} bash -euo pipefail -c"
        return self._bed.run(f"{bash} {shlex.quote(script)} < /dev/null")
