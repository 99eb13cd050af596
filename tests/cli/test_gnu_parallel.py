"""One-liners that print the same here as under `parallel -k`."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest


def is_installed():
    # moreutils has an unrelated program of the same name.
    path = shutil.which("parallel")
    return path is not None and b"GNU parallel" in Path(path).read_bytes()


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not is_installed(), reason="GNU parallel is not installed"),
]

PATHS = "d/a.tar.gz .rc d.x/b /c.txt a/b/ a//b.c a. / .. 'e f/g h.i' ''"
FILES = {
    "letters": b"a\nb c\n",
    "numbers": b"1\n2\n",
    "nuls": b"one\ntwo\0it's\0",
    "commands": b"echo a | tr a b\necho 'c  d'\n",
    "sheet": b"name,path\nA,d/a.fq\nB b,e/b.fq\n",
    "in/x.txt": b"x\n",
    "in/y z.txt": b"y\n",
}
PIPED = b"echo piped\necho twice\n"


def assert_same(here, ours, theirs):
    (here.cwd / "in").mkdir()
    for name, content in FILES.items():
        (here.cwd / name).write_bytes(content)
    environment = {
        **here.env,
        "HOME": str(here.cwd),
        "PARALLEL": "--will-cite",
        "PARALLEL_SHELL": shutil.which("bash"),
        "BASH_FUNC_twice%%": '() { echo "$@" "$@"; }',
    }
    options = {"input": PIPED, "env": environment, "cwd": here.cwd, "text": False}
    command = ["parallel", "-k", *shlex.split(theirs)]
    expected = subprocess.run(command, capture_output=True, check=True, **options).stdout
    assert expected
    assert here("run", "-k", *shlex.split(ours), **options).stdout == expected


@pytest.mark.parametrize(
    "line",
    [
        "echo ::: a 'b  c' '$HOME' '*' \"it's\"",
        "echo -n ::: a b",
        f"echo {{}} ::: {PATHS}",
        f"echo {{.}} ::: {PATHS}",
        f"echo {{/}} ::: {PATHS}",
        f"echo {{//}} ::: {PATHS}",
        f"echo {{/.}} ::: {PATHS}",
        "echo {#} ::: a b c",
        "'echo {#}:{.}.out | tr a-z A-Z' ::: a.x 'b c.y'",
        "echo ::: a b ::: 1 2 3",
        "echo {2} {1} {-1} ::: a b ::: 1 2",
        "echo {1.} {1/} {2//} {2/.} ::: d/a.b ::: e/f.g",
        "printf %s- {/} ::: d/a ::: e/b",
        "echo ::: a b :::+ 1 2 ::: x y",
        "echo ::: x y ::: a b :::+ 1 2",
        "echo {2}{1} :::: letters numbers",
        "echo :::: letters ::::+ numbers",
        "echo :::: - ::: x",
        "'echo $(( {} * {#} ))' ::: 3 -4",
        "'v=x; echo ${v} {a,b}{}' ::: 1",
        "'echo $(basename {} .c)' ::: d/a.c",
        "::: 'echo a' 'echo b | tr b c'",
        "::: echo ::: a b",
        "twice -x {} ::: a 'b  c'",
        "--tag 'seq {1}' ::: 2 3 ::: x",
        "-j2 'sleep {}; echo {}' ::: 0.2 0 0.1",
        "",
    ],
)
def test_the_same_line_prints_the_same(here, line):
    assert_same(here, line, line)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("--each letters --each numbers echo ::: x y", "-a letters -a numbers echo ::: x y"),
        ("--each - echo {#} {}", "echo {#} {}"),
        ("-0 --each nuls echo", "-0 -a nuls echo"),
        ("--file commands", "-a commands"),
        ("--array 1,5-9:2 echo {}", "echo {} ::: 1 5 7 9"),
        (
            "--csv sheet echo {name} {path/.} {2//}",
            "--colsep , --header : echo {name} {path/.} {2//} :::: sheet",
        ),
        ("--files in wc -c", "wc -c ::: in/x.txt 'in/y z.txt'"),
    ],
)
def test_each_source_prints_the_same_as_its_counterpart(here, ours, theirs):
    assert_same(here, ours, theirs)
