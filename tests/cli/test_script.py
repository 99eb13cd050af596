"""`--script` without Slurm. tests/deploy/test_scripts.py compares it with the real sbatch."""

import shlex
import socket
import sys

import pytest

from matrix.cli.commands.submit import submit_command
from matrix.cli.options.job_spec import JobOptions
from matrix.client.submit.identity import Identifier
from matrix.model.errors import InputError
from matrix.model.script import MADE_UP_IDS
from tests import mpis
from tests.deploy.beds import write_program

MB = 1 << 20


def write(directory, directives, body="true", interpreter="/bin/bash"):
    (directory / "job.sh").write_text(f"#!{interpreter}\n#SBATCH {directives}\n{body}\n")


@pytest.fixture
def spec_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def spec_of(directives, typed="", body="true"):
        write(tmp_path, directives, body)
        words = ["--script", "job.sh", *shlex.split(typed)]
        with submit_command.make_context("submit", words) as context:
            given = {k: v for k, v in context.params.items() if k in JobOptions.__struct_fields__}
            return JobOptions.of(given).describe().spec

    return spec_of


@pytest.mark.parametrize(
    ("directives", "typed", "expected"),
    [
        # Ranks, ranks per node, whole nodes; cores and megabytes of a rank; GPUs of a node.
        ("", "", (1, None, None, 1, 0, 0)),
        ("-N1 -c4 --mem 1G --gres gpu:2", "", (1, None, None, 4, 1024, 2)),
        ("-n8 -c2 --mem-per-cpu 100", "", (8, None, None, 2, 200, 0)),
        ("-n8 -N1-4", "", (8, None, None, 1, 0, 0)),
        ("-n8 -N2 --mem 400 --gpus 4", "", (8, 4, None, 1, 100, 2)),
        ("-N3", "", (3, 1, None, 1, 0, 0)),
        ("-N3 -n2", "", (2, 1, None, 1, 0, 0)),
        ("-N3 -n4", "", (4, None, 3, 1, 0, 0)),
        ("-N2 -n3 --ntasks-per-node 4", "", (3, 2, None, 1, 0, 0)),
        ("-N2 --tasks-per-node 3 --gpus-per-task 1", "", (6, 3, None, 1, 0, 3)),
        ("-n2 --gpus-per-task 2", "", (2, 2, None, 1, 0, 4)),
        ("--exclusive --mem 0", "", (1, None, 1, 1, 0, 0)),
        ("-c8 --mem-per-cpu 100 -G1", "-c 1 --gpus 0", (1, None, None, 1, 100, 0)),
        ("-N1 -n8 --mem 1T", "--ranks 2 --mem 1G", (2, 2, None, 1, 1024, 0)),
        ("-N1 -n8", "--ranks-per-node 2", (8, 2, None, 1, 0, 0)),
        ("-N4 --ntasks-per-node 8", "--ranks 2", (2, 2, None, 1, 0, 0)),
        ("-n8 --ntasks-per-node 4", "--nodes 1", (8, 8, 1, 1, 0, 0)),
        ("-N1 --ntasks-per-node 2", "--ranks 4", (4, 2, None, 1, 0, 0)),
    ],
)
def test_an_element_gets_what_its_job_would(spec_of, directives, typed, expected):
    it = spec_of(directives, typed).demand
    shape = it.ranks, it.ranks_per_node, it.whole_nodes
    assert (*shape, it.cpus, it.memory_bytes / MB, it.per_node["gpus"]) == expected


def test_the_command_line_overrides_and_the_rest_is_listed(spec_of, capfd):
    directives = "-a 1-9%2 -J a -t 5 -c 4 -o out -e err%a -p long --gres gpu:a100:1"
    spec = spec_of(directives, "--array 3-7:2 -j 5 --name b --timeout 9s -c 2 --stdout 'o{}'")
    assert (spec.max_running, spec.name, spec.timeout_s, spec.append) == (5, "b", 9, False)
    assert [to.fill(3, [b"3"]) for to in (spec.stdout, spec.stderr)] == [b"o3", b"err3"]
    names = (b"ARRAY_TASK_COUNT", b"ARRAY_TASK_STEP", b"JOB_NAME", b"CPUS_PER_TASK")
    assert [spec.script.variables[b"SLURM_" + name] for name in names] == [b"3", b"2", b"b", b"2"]
    assert capfd.readouterr().err.endswith("job.sh: ignored: --partition, the GPU type a100.\n")
    spec = spec_of(directives)
    assert (spec.max_running, spec.name, spec.timeout_s, spec.append) == (2, "a", 300, True)
    assert "share an output file" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("directives", "typed", "problem"),
    [
        ("--time 1h", "", "job.sh, line 2: --time: '1h' is no time"),
        ("--mem 1 --mem-per-cpu 1", "", "not both"),
        ("-N1 -n4 --ntasks-per-node 2", "", "need 2 nodes"),
        ("-a 100000001", "", "at most 100,000,000"),
        ("-o ~/logs/%j.out", "", "no directory '~/logs'"),
        ("-e /scratch/$USER/err", "", "nothing expands"),
        ("-D $HOME", "", "nothing expands"),
        ("", "--each list", "no other source"),
        ("", "::: a b", "no other source"),
        ("", "--cpus 1-4", "alike"),
        ("", "--launch rank", "runs once"),
    ],
)
def test_what_cannot_be_done_is_refused(spec_of, directives, typed, problem):
    with pytest.raises(InputError, match=problem):
        spec_of(directives, typed)


def test_odd_values_are_read_as_sbatch_reads_them(spec_of):
    spec = spec_of("""-a 1-5:2,8%0 --mem 0 --export=ALL,A='"1,2"',B=3 -o '$X.%a'""")
    assert {name: one.fill(0, ()) for name, one in spec.env.items()} == {b"A": b'"1,2"', b"B": b"3"}
    assert (spec.max_running, spec.stdout.fill(1, ())) == (None, b"$X.1")
    assert spec.script.variables[b"SLURM_ARRAY_TASK_STEP"] == b"2"
    assert b"SLURM_MEM_PER_NODE" not in spec.script.variables
    assert not spec_of("-a 7 -o out").append


def test_what_is_overridden_is_not_read_and_a_late_option_is_noted(spec_of, capfd):
    spec = spec_of("-a 1-$N -o ~/x -e ~/y -D $HOME", "--array 1 --stdout o --stderr e --cwd d")
    assert (spec.stdout.fill(1, ()), spec.cwd.fill(1, ())) == (b"o", b"d")
    assert capfd.readouterr().err == ""
    spec_of("", "samples.txt --resume")
    assert "--resume goes to the script" in capfd.readouterr().err


def test_the_largest_array_has_only_made_up_ids(spec_of):
    script = spec_of("-a 0,100000000").script
    assert script.job_id < script.element_id(0) < script.element_id(100_000_000) < MADE_UP_IDS.stop
    assert script.job_id in MADE_UP_IDS


def test_a_task_is_the_same_until_what_it_does_changes(spec_of, monkeypatch):
    def identity(directives="-a 1-4", body="echo $RATE", typed=""):
        return (
            Identifier(spec_of(directives, typed, body)).key(1, [b"1"], frozenset(), None).identity
        )

    first, strided = identity(), "echo $SLURM_ARRAY_TASK_COUNT"
    assert identity("-a 1-9 --mem 2G -o %j") == first
    assert first not in (identity(body="echo $RATE."), identity(typed="argument"))
    assert identity("-a 1-4", strided) != identity("-a 1-9", strided)
    monkeypatch.setenv("RATE", "2")
    assert identity() != first


@pytest.mark.slow
def test_a_script_runs_as_it_was_submitted_with_its_own_interpreter(here):
    body = "import os, sys\nprint(sys.argv[1:], os.environ.get('SLURM_ARRAY_TASK_ID'))"
    write(here.cwd, "-J 7", body, sys.executable)
    first = here("submit", "until [ -e go ]; do sleep 0.02; done").stdout.strip()
    job = here("submit", "--after", first, "--script", "job.sh", "--", "-x", "{}").stdout.strip()
    (here.cwd / "job.sh").unlink()
    (here.cwd / "go").touch()
    here("wait", job)
    [output] = here.cwd.glob("slurm-*.out")
    assert output.read_text() == "['-x', '{}'] None\n"
    assert here.json("tasks", job)[0]["command"] == f"{sys.executable} 'job.sh' -x '{{}}'"


@pytest.mark.slow
def test_resume_runs_what_has_failed_and_all_of_another_version(here):
    body = "echo $SLURM_ARRAY_TASK_ID | tee -a ran; test -e ok$SLURM_ARRAY_TASK_ID"
    write(here.cwd, "-a 1-2", body)
    (here.cwd / "ok1").touch()
    here("run", "--script", "job.sh", status=1)
    write(here.cwd, "-a 1-2 --mem 1G", body)
    (here.cwd / "ok2").touch()
    said = here("run", "--resume", "--script", "job.sh").stderr
    assert "1 already done, 1 to run" in said and "counted as done" not in said
    assert sorted((here.cwd / "ran").read_text().split()) == ["1", "2", "2"]
    assert [row["output"] for row in here.json("results", "last")] == ["1", "2"]
    write(here.cwd, "-a 1", "true")
    here("run", "--resume", "--script", "job.sh")
    write(here.cwd, "-a 1-2", body)
    why, command = here("run", "--resume", "--dry-run", "--why", "--script", "job.sh").stdout.split(
        "\n", 1
    )
    assert "another text of the script" in why
    assert command == "SLURM_ARRAY_TASK_ID=1 /bin/bash 'job.sh'\n"


@pytest.mark.slow
def test_srun_without_slurm_fails_as_its_ranks_do_or_says_what_it_lacks(here):
    body = """
        srun sh -c 'exit $((SLURM_PROCID * 2))'; echo $?
        echo in | srun -n1 cat
        srun -l -n1 ./missing; srun --pty bash; srun -n9 true
        scancel $SLURM_ARRAY_JOB_ID; echo survived"""
    write(here.cwd, "-a 1 -n3 -o out%a", body)
    assert "1 cancelled" in here("run", "--script", "job.sh", status=1).stderr
    status, read, missing, pty, large, *rest = (here.cwd / "out1").read_text().splitlines()
    assert (status, read) == ("4", "in") and "survived" not in rest
    assert "./missing: No such file" in missing and "--pty needs Slurm" in pty
    assert "more than this script's 3 cores" in large


@pytest.mark.slow
@pytest.mark.parametrize("mpi", ["mpich", "openmpi4"])
def test_srun_and_mpirun_start_one_mpi_job_without_slurm(here, mpi):
    program = mpis.build(mpi, here.cwd)
    write(here.cwd, "-n3 -o out", f"srun {program}; {mpis.mpiexec(mpi)} {program}")
    here.env |= mpis.SETTINGS
    here("run", "--timeout", "60s", "--script", "job.sh")
    assert (here.cwd / "out").read_text().count("size=3 sum=6") == 2


def test_a_files_name_may_have_the_elements_id_its_padded_index_and_its_node(here):
    write(here.cwd, "-a 7,12 -o %3a.%j.%N", "echo $SLURM_JOB_ID.$SLURMD_NODENAME")
    here("run", "--script", "job.sh")
    for index in ("007", "012"):
        [output] = here.cwd.glob(f"{index}.*")
        assert output.name == f"{index}.{output.read_text().strip()}"
        assert output.name.endswith(socket.gethostname().partition(".")[0])


def test_an_element_has_a_tmpdir_and_an_empty_index_cancels_nothing(matrix):
    write_program(matrix.cwd / "bin/scancel", "echo passed on")
    matrix.env["PATH"] = f"{matrix.cwd / 'bin'}:{matrix.env['PATH']}"
    matrix.env.pop("TMPDIR", None)
    write(matrix.cwd, "-a 1 -o out", "scancel ${SLURM_ARRAY_JOB_ID}_$UNSET; echo $TMPDIR")
    matrix("run", "--script", "job.sh")
    assert (matrix.cwd / "out").read_text() == "passed on\n/tmp\n"
