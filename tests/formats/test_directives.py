"""What is expected here is what sbatch 22.05 does, except where it refuses a saved file."""

import pytest

from matrix.formats.directives import read_script, without_directives
from matrix.formats.lines import TextFile
from matrix.formats.slurm_values import (
    file_pattern,
    job_fields,
    parse_gpus,
    parse_gres,
    parse_megabytes,
    parse_time,
)
from matrix.model.errors import InputError

BASH = b"#!/bin/bash\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **environment):
        (tmp_path / "job.sh").write_bytes(text)
        return read_script(TextFile(str(tmp_path / "job.sh")), environment)

    return read


@pytest.mark.parametrize(
    ("head", "name"),
    [
        (b"#SBATCH --job-name=a", "a"),
        (b"#SBATCH\t--job-name a  # it's a comment", "a"),
        (b"#SBATCH -Ja#b", "a"),
        (b"#SBATCH-J 'a # b'", "a # b"),
        (b'#SBATCH --job="$USER x"', "$USER x"),
        (b"#SBATCH --requeue -t 5 -HJ a --site-option 3", "a"),
        (b"#SBATCH -J a\n\n  # between\n#SBATCH -J b", "b"),
        (b"# SBATCH -J a\n##SBATCH -J a\n#sbatch -J a\n #SBATCH -J a", None),
        (b"#SLURM settings\n#SLURM -J a", "a"),
        (b"set -e\n#SBATCH -J a", None),
    ],
)
def test_directives_are_read_as_sbatch_reads_them(read, head, name):
    assert read(BASH + head + b"\ntrue\n").directives.peek("job-name") == name


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (BASH + b"#SBATCH -J a stray", "line 2: 'stray' is no option"),
        (BASH + b"#SBATCH --cpus=2", "line 2: --cpus is ambiguous"),
        (BASH + b"\n#SBATCH -J 'a", "line 3: a quote is not closed"),
        (BASH + b"#SBATCH --time", "line 2: sbatch's --time needs a value"),
        (BASH + b"#SBATCH hetjob", "heterogeneous"),
        (BASH + b"#PBS -J 1-9\necho $PBS_ARRAY_INDEX", "has #PBS lines"),
        ("#!/bin/bash\n".encode("utf-16"), "UTF-16"),
        (b"\n", "is empty"),
    ],
)
def test_a_wrong_script_is_refused_with_the_cause(read, text, problem):
    with pytest.raises(InputError, match=problem):
        read(text)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_a_script_from_another_system_is_the_same_script(read, ending):
    clean = b"#!/usr/bin/env python3\n#SBATCH -J a\nprint()\n"
    script = read(b"\xef\xbb\xbf" + clean.replace(b"\n", ending))
    assert (script.text, script.interpreter) == (clean, [b"/usr/bin/env", b"python3"])
    assert script.directives.peek("job-name") == "a"
    assert "CR" in script.notes[0]


def test_what_is_not_read_is_known(read):
    script = read(BASH + b"#SBATCH -p long -t5\n#PBS -N a\n #SBATCH -c2\nls\n#SBATCH -n2\n")
    assert script.directives.take("time", parse_time) == 300
    assert script.directives.unused() == ["--partition", "the #PBS lines"]
    assert script.notes[0].endswith("line 4, 6")


def test_sbatchs_variables_override_the_script(read):
    directives = read(BASH + b"#SBATCH --mem 1G\n", SBATCH_MEM_PER_CPU="5").directives
    assert (directives.peek("mem"), directives.peek("mem-per-cpu")) == (None, "5")


def test_only_the_heads_directives_are_left_out_of_the_text():
    body = b"cat <<END\n#SBATCH -n2\nEND"
    assert without_directives(BASH + b"#SBATCH -t5\n" + body) == BASH + body


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1:30", 2), ("1:90:00", 150), ("1-2", 1560), ("1-2:03", 1563), ("0-0:1:1", 2)],
)
def test_a_time_is_in_slurms_units(text, minutes):
    assert parse_time(text) == minutes * 60


def test_slurms_other_values():
    assert (parse_time("0"), parse_time("UNLIMITED")) == (None, None)
    assert list(map(parse_megabytes, ["100", "1gb", "1500K", "0"])) == [100, 1024, 2, 0]
    assert [parse_gres(text).number for text in ("gpu", "gpu:2", "gpu:a100", "none")] == [
        1,
        2,
        1,
        0,
    ]
    assert parse_gres("gpu:2080ti:3,tmp:9G") == (3, ["the GPU type 2080ti", "--gres=tmp:9G"])
    assert parse_gpus("v100:1,2").number == 3
    for parse, text in ((parse_time, "1h"), (parse_megabytes, "1.5G"), (parse_gpus, "")):
        with pytest.raises(InputError):
            parse(text)


@pytest.mark.parametrize(
    ("pattern", "index", "name"),
    [
        (b"%A_%a_%j_%J_%4a", 7, b"8_7_9_9_0007"),
        (b"%x_%3x_%u_%12A_%%j_%z_%", 7, b"n_n_me_0000000008_%j_%z_%"),
        (b"%a", None, b"4294967294"),
        (rb"\%j_%j", 7, b"%j_%j"),
    ],
)
def test_a_files_pattern_is_filled_as_slurm_fills_it(pattern, index, name):
    assert file_pattern(pattern, job_fields(8, 9, index, b"n", b"me")).fill(0, ()) == name
