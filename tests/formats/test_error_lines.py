import os
import shlex
import subprocess
import sys

import pytest

from matrix.formats.error_lines import RECENT_LINES, Weight, find_telling
from tests.mpis import SETTINGS, installed

RULE = "-" * 74
PYTHON = f"{shlex.quote(sys.executable)} -S"
SNAKEMAKE = (
    "Building DAG of jobs...\nUsing shell: /bin/bash\nExecute 1 jobs...\n{}RuleException:\n"
    "CalledProcessError in file a, line 3:\n{}Command 'x' returned non-zero exit status 2.\n"
    "Shutting down, this might take some time.\nElapsed time: 0:00:00.08\nWorkflowError:\n"
    "At least one job did not complete successfully."
)

# In each, the telling line is marked with ">>".
OUTPUTS = {
    "one line": ">>bad sample",
    "the last of plain lines": "reading\n>>sample 7 is empty\n\n",
    "a launcher's box": f">>mesh has 0 cells\n{RULE}\nMPI_ABORT on rank 1\nwith code 3.\n"
    f"\nNOTE: you cannot see all output.\n{RULE}\n",
    "a box after a lone rule": f"{RULE}\n>>no cells\n{RULE}\nOne returned a non-zero code\n{RULE}",
    "a log between rules": f"{RULE}\n" + "step\n" * 9 + f">>cannot open a.h5\n{RULE}",
    "srun": ">>mesh has 0 cells\nsrun: error: gpu07: task 1: Exited with exit code 3",
    "R": '>>Error in library(ape) : no package "ape"\nCalls: main\nExecution halted',
    "Julia": ">>ERROR: LoadError: no reads\nStacktrace:\n [1] error(s::String)\n"
    "   @ Base ./error.jl:35\nin expression starting at /work/a.jl:3",
    "a logger": ">>12:00:01 [ERROR] no reference\n12:00:01 [INFO] closing files",
    "a warning": ">>cannot open a.fq\nWarning: the cache is missing",
    "figures": "test error: 0.03\n0 errors, no failure\n>>Killed",
    "usage": ">>align: -k needs a number\nUsage: align [-k N]\n-k N  skip missing\nSee man",
    "only usage": ">>usage: align FILE\n  -k N  seeds\nTry 'align --help'.",
    "a survived error": "error: retrying\n" + "step\n" * RECENT_LINES + ">>sample 7 is empty",
    "a rule of Snakemake": SNAKEMAKE.format(">>sample 7 is empty\n", ""),
    "a silent rule": SNAKEMAKE.format("", ">>"),
    "MATRIX itself": "ValueError: x\n>>matrix: killed for using 9 MiB; ask for more with --mem",
}


def told(output):
    [line] = find_telling(output, 1).lines
    return line


@pytest.mark.parametrize("marked", OUTPUTS.values(), ids=OUTPUTS)
def test_the_telling_line_is_chosen_and_is_in_any_longer_excerpt(marked):
    output, line = marked.replace(">>", ""), marked.split(">>")[1].splitlines()[0]
    assert told(output) == line
    for count in (2, 3, 10):
        assert line in (lines := find_telling(output, count).lines)
        assert len(lines) <= count
        assert RULE not in lines


def test_a_line_is_read_as_a_terminal_shows_it():
    assert (
        told(" 10%|#  |\r 90%|## |\r\x1b[K\x1b[1;31merror\x1b[0m: no reads\r\n")
        == "error: no reads"
    )


def test_a_line_that_ends_in_a_colon_goes_on():
    assert told("Error in f() : \n  no reads\nExecution halted\n") == "Error in f() : no reads"


def test_output_with_no_words_tells_nothing():
    assert find_telling(f"\n{RULE}\n  ^^^\n", 3) == ([], Weight.FILLER)


def stderr_of(script, directory):
    environment = os.environ | SETTINGS | {"LC_ALL": "C", "RUST_BACKTRACE": "1"}
    ran = subprocess.run(script, shell=True, cwd=directory, env=environment, capture_output=True)
    assert ran.returncode
    return ran.stderr.decode()


@pytest.mark.parametrize(
    ("script", "line"),
    [
        (f"{PYTHON} -c 'class Bad(Exception): 0\ntry: 1/0\nexcept: raise Bad(7)'", "Bad: 7"),
        (f"{PYTHON} -m json.tool --nope", "unrecognized arguments: --nope"),
        ("sort --nope", "--nope"),
        ("tar xf nope.tar", "nope.tar"),
    ],
    ids=["traceback", "argparse", "sort", "tar"],
)
def test_everyday_programs(tmp_path, script, line):
    assert line in told(stderr_of(script, tmp_path))


JAVA = 'class a { public static void main(String[] s) { throw new Error(new Exception("root")); } }'
FORTRAN = "open(10, file='mesh.dat', status='old')\nend"
CPP = '#include <stdexcept>\nint main() { throw std::runtime_error("bad mesh"); }'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "source", "line"),
    [
        ("javac a.java && java a", JAVA, "Caused by: java.lang.Exception: root"),
        ("gfortran a.f90 && ./a.out", FORTRAN, "Cannot open file 'mesh.dat'"),
        ("g++ a.cc && ./a.out", CPP, "bad mesh"),
        ("rustc a.rs && ./a", 'fn main() { panic!("no reads") }', "no reads"),
        ("node a.js", "require('fs').readFileSync('nope')", "Error: ENOENT"),
        ("gcc a.c -fdiagnostics-color=always", "int main() { return x; }", "error: 'x' undeclared"),
        ("mpiexec.openmpi a.sh", "", "unable to find the specified executable"),
        ("mpiexec.openmpi -n 9999 true", "", "There are not enough slots"),
        ("mpiexec.openmpi -n 1 sh a.sh", "echo no cells >&2; exit 3", "no cells"),
    ],
)
def test_compilers_runtimes_and_launchers(tmp_path, script, source, line):
    program, *words = script.split()
    installed(program)
    if source:
        (tmp_path / next(word for word in words if word.startswith("a."))).write_text(source)
    assert line in told(stderr_of(script, tmp_path))
