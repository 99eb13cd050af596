"""One-liners that print the same here as under `parallel -k`."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.formats.support import ENVIRONMENT, output


def is_installed():
    # moreutils has an unrelated program of the same name.
    path = shutil.which("parallel")
    return path is not None and b"GNU parallel" in Path(path).read_bytes()


pytestmark = pytest.mark.skipif(not is_installed(), reason="GNU parallel is not installed")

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


def assert_same(ours, sources, theirs):
    os.mkdir("in")
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    environment = {
        **ENVIRONMENT,
        b"HOME": os.getcwdb(),
        b"PARALLEL_SHELL": os.fsencode(shutil.which("bash")),
        b"BASH_FUNC_twice%%": b'() { echo "$@" "$@"; }',
    }
    expected = subprocess.run(
        ["parallel", "--will-cite", "-k", *shlex.split(theirs)],
        input=PIPED,
        env=environment,
        capture_output=True,
        check=True,
    ).stdout
    assert expected
    assert output(*shlex.split(ours), stdin=PIPED, environment=environment, **sources) == expected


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
        "",
    ],
)
def test_the_same_line_prints_the_same(line):
    assert_same(line, {}, line)


@pytest.mark.parametrize(
    ("command", "sources", "theirs"),
    [
        ("echo ::: x y", {"each": ("letters", "numbers")}, "-a letters -a numbers echo ::: x y"),
        ("echo {#} {}", {"each": ("-",)}, "echo {#} {}"),
        ("echo", {"each": ("nuls",), "null": True}, "-0 -a nuls echo"),
        ("", {"file": "commands"}, "-a commands"),
        ("echo {}", {"array": "1,5-9:2"}, "echo {} ::: 1 5 7 9"),
        (
            "echo {name} {path/.} {2//}",
            {"csv": "sheet"},
            "--colsep , --header : echo {name} {path/.} {2//} :::: sheet",
        ),
        ("wc -c", {"files": "in"}, "wc -c ::: in/x.txt 'in/y z.txt'"),
    ],
)
def test_each_source_prints_the_same_as_its_counterpart(command, sources, theirs):
    assert_same(command, sources, theirs)
