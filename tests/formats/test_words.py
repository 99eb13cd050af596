import pytest

from matrix.formats.words import arguments_of, programs_of, starts_mpi


@pytest.mark.parametrize(
    ("line", "programs"),
    [
        (b"bwa mem ref.fa a.fq 2>&1 | gzip -9 > a.gz", b"bwa mem; gzip"),
        (b"N=3 python -u sim.py 7", b"python sim.py"),
        (b"./job17.sh alice out && echo 'a; b'", b"./job#.sh; echo"),
        (b"gzip notes", b"gzip"),
        (b"A=1", b""),
    ],
)
def test_lines_that_differ_in_data_share_their_programs(line, programs):
    assert programs_of(line) == programs


def test_arguments_are_unquoted_and_output_files_are_none():
    line = rb"""cat 'a b' "c"d e\ f --in=g <h >out >> log"""
    assert arguments_of(line) == {b"a b", b"cd", b"e f", b"g", b"h"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b"srun prog", True),
        (b"/opt/mpi/bin/mpiexec.hydra prog", True),
        (b"module load mpi; cd 'a b' && A=1 time -p mpirun prog > log", True),
        (b"timeout 1.5h env B=2 srun prog", True),
        (b"srun -N1 -n1 true; ./prog", False),
        (b"srun -n $N ./prog", True),
        (b"cd x; mpirun --version; ./prog", False),
        (b"./prog # or; srun ./prog", False),
        (b"./prog --launcher srun", False),
        (b"echo 'a; mpirun'", False),
        (b"./mpirunner", False),
    ],
)
def test_mpirun_or_srun_is_found_in_any_command_of_a_line(line, expected):
    assert starts_mpi(line) == expected
