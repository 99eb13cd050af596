import subprocess
import sys

import msgspec
import pytest

from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.model.pattern import INDEX, Pattern, Placeholder

VALUE = Pattern((Placeholder(1),))
VALUE_AS_SCRIPT = Command(script=VALUE)


def bash(script):
    return subprocess.run([b"bash", b"-c", script], capture_output=True, check=True).stdout


def test_commands_and_patterns_survive_messagepack():
    pattern = Pattern((b"\xff", Placeholder(INDEX), Placeholder(2, "/.", "word")))
    for command in (Command((b"p", pattern)), Command((), pattern, VALUE, pipefail=False)):
        spec = JobSpec(command=command, directory=b"/", stdout=pattern, env={b"V": pattern})
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(spec), type=JobSpec) == spec


def test_a_direct_commands_line_is_one_line_that_runs_the_same():
    value = bytes(range(1, 256))
    line = Command((b"printf", b"<%s>", b"", VALUE)).line(1, [value])
    assert b"\n" not in line
    assert bash(line) == b"<><%b>" % value


@pytest.mark.parametrize("program", [b"time", b"a=b"])
def test_a_program_named_like_syntax_is_quoted_in_its_line(program):
    assert Command((program, program)).line(1, []) == b"'%b' %b" % (program, program)


def test_a_script_that_starts_with_a_dash_is_not_an_option_of_bash():
    argv = VALUE_AS_SCRIPT.argv(1, [b"--version 2>/dev/null || echo missing"])
    assert argv[-2] == b"-c"
    assert subprocess.run(argv, capture_output=True).stdout == b"missing\n"


def test_a_script_of_plain_words_skips_the_shell():
    words = VALUE_AS_SCRIPT.shortcut(1, [b" ./sim\t--rate=5%  a,b "])
    assert words == [b"./sim", b"--rate=5%", b"a,b"]


@pytest.mark.parametrize(
    "script",
    [b"", b"V=1 p", b"%1", b"p \xff", *(b"p a%cb" % byte for byte in b"|&;<>()$`\\\"'*?[#~{!\n\r")],
)
def test_a_script_with_any_syntax_needs_the_shell(script):
    assert VALUE_AS_SCRIPT.shortcut(1, [script]) is None


def test_every_builtin_and_keyword_of_this_bash_needs_the_shell():
    names = bash(b"compgen -b; compgen -k").split()
    assert b"cd" in names
    assert [name for name in names if VALUE_AS_SCRIPT.shortcut(1, [name + b" a"])] == []


def test_only_a_fixed_first_word_is_a_program():
    assert Command((b"gzip", VALUE)).program() == b"gzip"
    assert Command((VALUE, b"-9")).program() is None
    assert VALUE_AS_SCRIPT.program() is None


def test_a_launcher_loads_no_reader_with_its_command():
    probe = "import sys, matrix.model.command; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout
    assert b"matrix.model.command" in loaded
    assert b"matrix.formats" not in loaded
