import subprocess

import pytest

from matrix.model.errors import InputError
from tests.formats.support import ENVIRONMENT, lines, output, read, refusal, tasks

AWKWARD = [b"a b", b"it's", b'"', b"one\ntwo", b"$(echo run)", b"-n", b"\xff\xfe", b"*", b""]


def argvs(*words, **options):
    work = read(*words, **options)
    return [work.command.argv(*task) for task in tasks(work)]


def test_several_words_are_executed_directly_with_values_unchanged():
    assert argvs("gzip", "-9", ":::", *AWKWARD) == [[b"gzip", b"-9", value] for value in AWKWARD]


def test_a_lone_placeholder_gives_a_word_per_list_and_an_embedded_one_stays_one_word():
    assert argvs("p", "{/}", "-x={}", ":::", "a/b", ":::", "c") == [[b"p", b"b", b"c", b"-x=a/b c"]]


def test_the_index_alone_stops_values_being_appended():
    assert lines("echo", "{#}", ":::", "a", "b") == ["echo 1", "echo 2"]


def test_arrays_and_sheets_append_nothing():
    assert lines("./sim", array="7") == ["./sim"]
    assert lines("./sim", csv="-", stdin=b"a\nb\n") == ["./sim"]


@pytest.mark.parametrize("word", ["|", ">", ">>", "<", "&&", "||", ";", "&", "2>", "2>&1", "&>"])
def test_a_bare_operator_among_several_words_is_refused(word):
    assert "quote the whole command" in refusal("sort", "{}", word, "out", ":::", "a")


def test_a_leading_assignment_among_several_words_is_refused():
    assert "'SEED=1'" in refusal("SEED=1", "./sim")


def test_find_keeps_its_semicolon_and_braces():
    assert argvs("find", "-exec", "ls", "{{}}", ";") == [[b"find", b"-exec", b"ls", b"{}", b";"]]


def test_an_empty_command_is_refused():
    assert "command is empty" in refusal("", ":::", "a")


@pytest.mark.parametrize(("pipefail", "status"), [(True, 3), (False, 0)])
def test_a_broken_pipeline_fails_unless_pipefail_is_off(pipefail, status):
    (argv,) = argvs("exit 3 | cat", pipefail=pipefail)
    assert subprocess.run(argv, env=ENVIRONMENT).returncode == status


@pytest.mark.parametrize("command", [["show"], ["show {}"], ["show", "{}"]])
def test_an_exported_function_gets_each_value_as_one_argument(command):
    environment = {**ENVIRONMENT, b"BASH_FUNC_show%%": b"() { printf '<%s>' \"$@\"; }"}
    printed = output(*command, ":::", *AWKWARD, environment=environment)
    assert printed == b"".join(b"<%b>" % value for value in AWKWARD)


def test_the_other_words_of_an_exported_function_are_data_too():
    environment = {**ENVIRONMENT, b"BASH_FUNC_show%%": b"() { printf '<%s>' \"$@\"; }"}
    words = ["show", "-x", "", "$HOME *", "\\{}'", ":::", "a b"]
    assert output(*words, environment=environment) == b"<-x><><$HOME *><\\a b'>"
    assert read(*words, environment=environment).command.program() is None


@pytest.mark.parametrize(
    "script", ["echo a;", "echo a |", "echo # note", "echo \\", "cat <<EOF\na\nEOF"]
)
def test_values_are_not_appended_where_they_would_be_run_or_lost(script):
    assert "cannot be appended" in refusal(script, ":::", "a")


def test_values_are_appended_before_a_final_newline():
    assert output("cd /\necho\n", ":::", "a") == b"a\n"


@pytest.mark.parametrize(
    "text",
    [
        "${HOME} ${1} ${#} ${1/.} ${v%.*} ${v:-x}",
        "{a,b} {1..3} { echo; } {print} {print $1}",
        '{"key": 1} {{.Id}} {{name}}',
    ],
)
def test_other_braces_are_left_alone(text):
    assert read("p", ":::", "a").pattern(text).fill(1, [b"a"]) == text.encode()


def test_doubled_braces_are_literal():
    pattern = read("p", ":::", "a").pattern("{{2}} {{}} {{%}} {{#}} {{= x =}} {{1}..{1}}")
    assert pattern.fill(1, [b"7"]) == b"{2} {} {%} {#} {= x =} {7..7}"


@pytest.mark.parametrize(
    ("placeholder", "cause"),
    [
        ("{%}", "slot numbers"),
        ("{= s/a{2}// =}", "Perl"),
        ("{1= $_++ =}", "Perl"),
        ("{2}", "only {1}"),
        ("{0}", "only {1}"),
        ("{-2/}", "only {1}"),
    ],
)
def test_a_placeholder_that_cannot_be_filled_is_refused(placeholder, cause):
    message = refusal("echo", placeholder, ":::", "a")
    assert message.startswith(placeholder)
    assert cause in message


def test_a_placeholder_with_no_source_points_at_each():
    assert "--each -" in refusal("gzip", "{}", stdin=b"a\n")


def test_an_options_pattern_is_filled_raw_and_checked_against_the_columns():
    work = read("p", csv="-", stdin=b"Sample ID,path\nit's,d/a b.fq\n")
    (task,) = tasks(work)
    assert work.pattern("{#}/{sample_id}/{path/.}.out").fill(*task) == b"1/it's/a b.out"
    with pytest.raises(InputError, match=r"\{smaple\} names no column"):
        work.pattern("{smaple}.out")


def test_an_argument_too_long_for_the_kernel_is_refused():
    longest = b"x" * (128 * 1024 - 1)
    assert output("printf", "%s", each=("-",), stdin=longest) == longest
    message = refusal("printf", "%s", "{}x", each=("-",), stdin=b"a\n" + longest)
    assert "task 2 has an argument of 131,072 bytes" in message
