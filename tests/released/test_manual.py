"""The sessions and programs of the first release's manual still run, unchanged.

manual-1.txt has every fenced block of that manual, by page. Never edit it. The tests supply the
files and programs that a page only names, and run all its commands but the README's `make`.
"""

import calendar
import csv
import gzip
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import mpis
from tests.conftest import PATIENCE_S, until
from tests.deploy.beds import install_matrix, write_program
from tests.deploy.conftest import hosts, slurm, start_slurm  # noqa: F401 - fixtures

pytestmark = pytest.mark.slow

PAGES = dict(
    page.split("\n", 1)
    for page in re.split(r"(?m)^==> ", Path(__file__).with_name("manual-1.txt").read_text())[1:]
)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


class Reader:
    """Someone who follows the manual in a scratch directory."""

    def __init__(self, matrix):
        self.matrix = matrix
        install_matrix(matrix)

    def save(self, files):
        for name, text in files.items():
            (self.matrix.cwd / name).parent.mkdir(exist_ok=True)
            (self.matrix.cwd / name).write_text(text)

    def save_named(self, page, language):
        """The blocks whose first line is a comment with their file's name."""
        named = (re.match(r"# (\S+)\n.*", block, re.DOTALL) for block in blocks(page, language))
        self.save({found[1]: found[0] for found in named if found})

    def program(self, name, script):
        write_program(self.matrix.cwd / name, script)

    def read(self, name):
        return (self.matrix.cwd / name).read_text()

    def run(self, *words):
        """Standard output and error together, of a program that must succeed."""
        ran = subprocess.run(
            words,
            cwd=self.matrix.cwd,
            env=self.matrix.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE_S,
        )
        assert ran.returncode == 0, ran.stdout
        return ran.stdout

    def type(self, script):
        return self.run("bash", "-ec", script)

    def python(self, source):
        self.save({"program.py": source})
        return self.run(sys.executable, "program.py")

    def follow(self, session, left_out=r"^matrix: job .*\n"):
        """Each command prints what is shown, but for what the page leaves out."""
        examples = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session)
        assert examples
        for typed, shown in examples:
            said = self.run("bash", "-c", typed)
            assert re.sub(f"(?m){left_out}", "", said) == re.sub(f"(?m){left_out}", "", shown)


@pytest.fixture
def reader(matrix):
    return Reader(matrix)


def test_the_readmes_session(reader):
    reader.save({f"{month.lower()}.csv": month for month in calendar.month_abbr[1:]})
    [session] = blocks("README.md", "console")
    reader.follow(session, left_out=r" in \S+s$")
    assert gzip.decompress((reader.matrix.cwd / "dec.csv.gz").read_bytes()) == b"Dec"


def test_the_readmes_batch_script(reader, matrix):
    reader.save({"commands.txt": "echo first\n", "samples.csv": "id\ns1\ns2\n"})
    reader.program("align", "echo $1 on $MATRIX_CPUS")
    os.rename(mpis.build("mpich", matrix.cwd), matrix.cwd / "mpi_program")
    matrix("up", "--local-nodes", 2, "--cores", 8)
    said = reader.type(blocks("README.md", "sh")[1]).splitlines()
    assert {"first", "s1 on 4", "s2 on 4", "size=10 sum=55"} <= set(said)
    assert "mpi_program" in reader.read("report.html")


@pytest.mark.parametrize(
    ("page", "number", "needs", "printed"),
    [
        ("README.md", 0, (), "285\n"),
        ("python.md", 0, (), "285 ['0', '1', '2', '3']\n333332833333500000\n"),
        ("python.md", 1, ("dask.array", "joblib"), "(np.float64(10000.0),)\n[0, 1, 2, 3, 4]\n"),
        ("python.md", 2, (), "[b'one\\n', b'two\\n']\n"),
        ("libraries.md", 0, (), ""),  # These two have assertions of their own.
        ("libraries.md", 1, (), ""),
    ],
    ids=["readme", "graph", "dask-and-joblib", "testing", "novht", "zht"],
)
def test_a_python_program(reader, page, number, needs, printed):
    for library in needs:
        pytest.importorskip(library)
    said = reader.python(blocks(page, "python")[number])
    assert re.sub(r"(?m)^matrix: .*\n", "", said) == printed


def test_the_first_commands_of_the_command_line(reader, matrix):
    reader.save({"a.csv": "a\n", "commands.txt": "touch listed\n"})
    reader.program("sim", "echo $1")
    reader.type(*blocks("cli.md", "sh"))
    assert (matrix.cwd / "a.csv.gz").exists() and (matrix.cwd / "listed").exists()
    assert matrix("logs", "sweep").stdout.split() == [str(number) for number in range(1, 101)]
    assert {node["state"] for node in matrix.json("nodes")} == {"left"}


def test_the_sessions_of_the_command_line(reader):
    reader.follow("".join(blocks("cli.md", "console")))


def test_workflows(reader, matrix):
    reader.save_named("workflows.md", "toml")
    first, *later = blocks("workflows.md", "console")
    reader.follow(first)
    matrix("up")
    reader.follow("".join(later))


def test_an_order_and_its_report(reader, matrix):
    reader.save({f"raw/{size}.csv": "x" * size for size in (1, 300, 20)})
    reader.program("organise", "echo $1 >> started")
    matrix("up", "--cores", 1)
    said = reader.type(blocks("ordering.md", "sh")[0])
    assert reader.read("started").split() == ["raw/300.csv", "raw/20.csv", "raw/1.csv"]
    assert "job time" in said.lower()


def test_the_worked_example_of_ordering(reader, matrix):
    reader.save_named("ordering.md", "sh")
    matrix("up")
    reader.follow(*blocks("ordering.md", "console"), left_out=r"^matrix: .*\n")


def test_reports(reader, matrix):
    matrix("up")
    matrix("run", "echo", ":::", "a", "b")
    said = reader.type(*blocks("reports.md", "sh"))
    assert "echo a" in reader.read("job.html")
    rows = csv.DictReader(reader.read("tasks.csv").splitlines())
    assert [(row["command"], row["state"]) for row in rows] == [
        ("echo a", "succeeded"),
        ("echo b", "succeeded"),
    ]
    assert "Nodes: 1 up" in said


def test_prediction(reader, matrix):
    rows = "".join(f"{number}.raw,{number * 100}\n" for number in range(1, 17))
    reader.save({"runs.csv": f"file,events\n{rows}"})
    reader.program("reconstruct", "sleep 0.2")
    matrix("up", "--cores", 16)
    said = reader.type(*blocks("prediction.md", "sh"))
    for words in ("task 13 succeeded", "estimate for task 13", "`./reconstruct {1} {2}`", "1,300"):
        assert words in said


def test_planning(reader):
    pytest.importorskip("ortools")
    reader.save({"night.json": blocks("planning.md", "json")[0]})
    reader.follow(*blocks("planning.md", "console"))
    assert "reco" in reader.read("night.html")


def test_elastisims_files_are_simulated_and_replayed(reader, matrix):
    names = ("model.json", "jobs.json", "configuration.json", "platform.xml")
    texts = blocks("elastisim.md", "json") + blocks("elastisim.md", "xml")
    reader.save(dict(zip(names, texts, strict=True)))
    # The page shows the last of the messages.
    reader.follow(*blocks("elastisim.md", "console"), left_out=r"^matrix: (?!wrote).*\n")
    assert len(reader.read("job_statistics.csv").splitlines()) == 3

    matrix("up", "--cores", 2)
    reader.type(*blocks("elastisim.md", "sh"))
    assert [(job["total"], job["succeeded"]) for job in matrix.json("status")] == [(1, 1)]


def test_a_recorded_workflow_is_simulated_and_replayed(reader, matrix):
    parents = {"left": [], "right": [], "join": ["left", "right"]}
    specified = [{"id": name, "name": name, "parents": some} for name, some in parents.items()]
    executed = [{"id": name, "runtimeInSeconds": 2} for name in parents]
    workflow = {"specification": {"tasks": specified}, "execution": {"tasks": executed}}
    reader.save({"montage.json": json.dumps({"workflow": workflow})})
    matrix("run", "echo", ":::", "a", "b")
    said = reader.type(*blocks("scaling.md", "sh"))
    assert re.findall(r"(?m)^tasks +(\d+)", said) == ["3", "2", "3"]
    assert "echo a" in reader.read("whatif.html")
    *sides, join = matrix.json("tasks", "last")
    assert join["started"] >= max(side["ended"] for side in sides)


def test_mpi(reader, matrix):
    os.rename(mpis.build("mpich", matrix.cwd), matrix.cwd / "mpich_program")
    os.rename(mpis.build("openmpi4", matrix.cwd), matrix.cwd / "open_mpi_program")
    (matrix.cwd / "bin/mpirun").symlink_to(mpis.mpiexec("openmpi4"))
    matrix.env |= mpis.SETTINGS
    matrix("up", "--local-nodes", 2, "--cores", 8)
    assert reader.type(*blocks("resources.md", "sh")).count("size=10 sum=55") == 2


def test_a_batch_script(matrix, slurm):  # noqa: F811
    (matrix.cwd / "commands.txt").write_text("echo ran in $SLURM_JOB_ID\n")
    script = blocks("deploy.md", "sh")[0].removeprefix("#!/bin/bash\n")
    # This Slurm has three nodes, and sbatch's options override the script's.
    assert "ran in 1" in slurm.output(script, "--nodes=3")
    assert "1 already done, 0 to run" in slurm.output(script, "--nodes=3")
    assert len(matrix.json("nodes")) == 3


def test_hosts_over_ssh(matrix, hosts):  # noqa: F811
    names = [f"node{number:02}" for number in range(1, 17)] + ["gpu1", "gpu2"]
    config = hosts.ssh_log.with_name("ssh_config")
    aliases = (f"Host {name}\n  HostName 192.0.2.1{n % 3 + 1}\n" for n, name in enumerate(names))
    config.write_text("".join(aliases) + config.read_text().replace("Host host?", "Host *"))
    (matrix.cwd / "commands.txt").write_text("echo ran on $(hostname)\n")
    assert "ran on host" in hosts.head.run(blocks("deploy.md", "sh")[1])
    assert [node["state"] for node in hosts.json("nodes")] == ["left"] * 18


def test_adding_and_retiring_nodes(matrix, hosts):  # noqa: F811
    up, node, drain = blocks("deploy.md", "sh")[2].splitlines()
    other = hosts.hosts[0]
    other.run("ip address add 192.0.2.2/24 dev eth0")
    hosts.head.run(up)
    other.run(f"{node.partition('#')[0]} &> node.log &")
    until(lambda: len(hosts.json("nodes")) == 2, "the second node")
    hosts.head.run(drain)
    assert hosts("run", "hostname").stdout == "host1\n"


def test_triples_mode(reader, matrix):
    # As the page tells those to do whose machine has fewer cores.
    reader.type(blocks("deploy.md", "sh")[3].replace("#", "--no-pin #"))
    assert [node["cores"] for node in matrix.json("nodes")] == [32] * 4
    assert matrix("run", "echo $MATRIX_CPUS").stdout == "2\n"
