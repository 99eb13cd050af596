"""Writes format-N.tar.gz, to the file that is named: stopped cluster directories with work left.

The scripts in example/ say what they hold. `printed.json` has what this release prints of them.
"""

import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from matrix.daemon.topology import cpu_model
from matrix.model.compression import inflated
from novht import Store
from tests.conftest import Matrix
from tests.deploy.beds import SBIN, Box, Slurm
from tests.released.example_machine import PYTHON, ROOT, Example, install

SCRIPTS = Path(__file__).with_name("example")
DIRECTORIES = ("cluster", "project/.matrix", "site/.matrix")
# A new key is made on the next start. The others describe this machine, or are empty space.
LEFT_OUT = ("key", "reserve", "allocations/*", "epochs/*/*.log", "epochs/*/*.beat", "**/LOG*")


def store(matrix, slurm_root):
    srv = matrix.cwd
    install(srv)
    shutil.copytree(SCRIPTS / "project", srv / "project", ignore=shutil.ignore_patterns("__py*"))
    with closing(Box(matrix, "example")) as bed:
        example = Example(bed)
        example((SCRIPTS / "project.sh").read_text())
        # The project's stores are LevelDB, and the others SQLite.
        (srv / f"venv/lib/{PYTHON}/site-packages/plyvel").unlink()
        example((SCRIPTS / "cluster.sh").read_text())
    with closing(Slurm(matrix, slurm_root)) as bed:
        bed.start()
        Example(bed, slurm_root)((SCRIPTS / "site.sh").read_text())
    for directory in DIRECTORIES:
        for pattern in LEFT_OUT:
            for path in list((srv / directory).glob(pattern)):
                path.unlink()


def printed(matrix):
    """By the words of a command, which takes --json."""
    commands = []
    for directory in DIRECTORIES:
        commands.append(f"status --dir {directory}")
        for job in matrix.json(*commands[-1].split()):
            for command in ("tasks", "logs --all-attempts"):
                commands.append(f"{command} --dir {directory} {job['job']}")
    commands.append("results --dir project/.matrix pipeline")
    return {command: matrix.json(*command.split()) for command in commands}


def check_anonymous(srv, names):
    traces = [ROOT, sys.prefix, sys.base_prefix, srv.parent, cpu_model()]
    traces.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
    words = [re.escape(str(trace)) for trace in traces if str(trace) not in ("", "/usr")]
    # A short name would also be found by chance, in a hash.
    words.append(rf"[\"\xa1-\xbf]{re.escape(socket.gethostname())}[\"\x80-\xdf]")
    pattern = re.compile("|".join(words).encode())
    for path in (path for name in names for path in (srv / name, *(srv / name).rglob("*"))):
        contents = [path.read_bytes()] if path.is_file() else []
        if path.match("epochs/*/n?"):
            with Store.snapshot(path) as snapshot:
                contents += [inflated(value) for _, value in snapshot.scan(b"")]
        if found := next(filter(None, map(pattern.search, contents)), None):
            sys.exit(f"{path.relative_to(srv)} names this machine: {found[0]}")


def main(archive):
    with tempfile.TemporaryDirectory() as scratch:
        srv, slurm_root = Path(scratch, "srv"), Path(scratch, "slurm")
        srv.mkdir()
        slurm_root.mkdir()
        matrix = Matrix(srv)
        matrix.env["PATH"] = SBIN
        store(matrix, slurm_root)
        (srv / "printed.json").write_text(json.dumps(printed(matrix)))
        (srv / "python-version").write_text(PYTHON)
        names = ("cluster", "project", "site", "printed.json", "python-version")
        check_anonymous(srv, names)
        owners = ("--owner=0", "--group=0", "--numeric-owner")
        subprocess.run(["tar", "-C", srv, *owners, "-czf", archive, *names], check=True)


if __name__ == "__main__":
    main(sys.argv[1])
