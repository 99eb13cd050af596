"""A value is always data, as judged by real bash."""

import os
import re

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from tests.formats.support import ENVIRONMENT, execute, lines, output, read, refusal, tasks

# Each prints the value at @, between < and >.
IN_ARRAY = "v=(x @); printf '<%s>' \"${v[1]}\""
QUOTINGS = [
    r"printf %s \<@\>",
    r"printf '<%s>' @",
    r"printf %s '<@>'",
    r'printf %s "<@>"',
    r'printf %s $"<@>"',
    r"printf %s $'\x3c@\x3e'",
    r"""printf %.0s%s "it's \"" "<"@'>'""",
    r"printf %.0s%s '\' '<@>'",
    r"printf %.0s%s $'\'' $'<@>'",
    r"printf %.0s%s a#b '<@>'",
    r"""printf %.0s%s "${u:-"}'"}" '<@>'""",
    r"printf %.0s%s $((1 << (2))) '<@>'",
    r'u=; printf %s "<$u@>"',
    r"u=; printf '<%s>' $u@",
    "v=@; printf '<%s>' \"$v\"",
    IN_ARRAY,
    "for v in @; do printf '<%s>' \"$v\"; done",
    r"printf '%.0s<%s>' {x,@}",
    r"[[ -n @x && a < b ]] && printf %s '<@>'",
    r"head -c -1 <<< '<@>'",
    "head -c -1 <<EOF\n<@>\nEOF",
    "head -c -1 <<-EOF\n\t<@>\n\tEOF",
    "head -c -1 <<EOF\n$(printf %s '<@>')\nEOF",
    "head -c -1 <<EOF | tail -c +3\n'\"<@>\nEOF",
    ": <<'A' <<\\B\nit's\nA\n\"\nB\nprintf %s '<@>'",
    "# it's a comment\nprintf %s \\\n'<@>'",
]


def backquoted(script):
    return re.sub(r"([\\`$])", r"\\\1", script)


# Each runs a script, and prints what it prints.
NESTINGS = [
    lambda script: f'printf %s "$( {script}\n)"',
    lambda script: f'out=`{backquoted(script)}\n`; printf %s "$out"',
    lambda script: f"cat <( {script}\n)",
    lambda script: f"( {script}\n)",
    lambda script: f"f() {{ {script}\n}}; set -- x y; f z",
    lambda script: f'printf %s "$(case a in b) ;; (c|case) ;; a) {script}\nesac)"',
    lambda script: f'printf %s "${{unset_:-$( {script}\n)}}"',
    lambda script: f"if ((1 < 2)); then {script}\nfi",
]

PLACEHOLDERS = ["{}", "{1}", "{-1}", "{.}", "{/}", "{//}", "{/.}", "{1/.}", "{#}"]

FRAGMENTS = [
    *(bytes([byte]) for byte in b"'\"\\`$ \t\n\r\x01\x7f\xff;&|()<>{}[]*?~#!=,-/.%a1"),
    *(b"$(echo run)", b"`echo run`", b"${PATH}", b"\nEOF\n", b"{}", b"\\\n", "é".encode()),
]
VALUES = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map(b"".join) | st.binary(max_size=8).map(
    lambda value: value.replace(b"\0", b"")
)
EVERYTHING = b"".join(FRAGMENTS)


def assert_prints(script, value, expected):
    work = read(script, ":::", value)
    (task,) = tasks(work)
    assert execute(work.command.argv(*task)) == expected
    assert execute([b"bash", b"-c", work.command.line(*task)]) == expected


@settings(
    max_examples=150,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    value=VALUES.filter(lambda value: not value.startswith(b":::")),
    placeholder=st.sampled_from(PLACEHOLDERS),
    quoting=st.sampled_from(QUOTINGS),
    nestings=st.lists(st.sampled_from(NESTINGS), max_size=3),
)
@example(value=b"", placeholder="{1}", quoting=QUOTINGS[1], nestings=[])
@example(value=b"'", placeholder="{}", quoting=IN_ARRAY, nestings=NESTINGS[:1])
@pytest.mark.slow
def test_any_value_at_any_placeholder_inside_any_quoting_arrives_exactly(
    value, placeholder, quoting, nestings
):
    script = quoting
    for nest in nestings:
        script = nest(script)
    raw = read("p", ":::", value).pattern(placeholder).fill(1, [value])
    assert_prints(script.replace("@", placeholder), value, b"<%b>" % raw)


@pytest.mark.parametrize("quoting", QUOTINGS)
def test_every_special_character_survives_each_quoting(quoting):
    assert_prints(quoting.replace("@", "{1}"), EVERYTHING, b"<%b>" % EVERYTHING)


@pytest.mark.parametrize(
    ("script", "value", "expected"),
    [
        ("echo {1}>&1", b"2", b"2\n"),
        ("u=a; ub=c; echo $u{1}", b"b", b"ab\n"),
        ("echo {x,{1}}", b"a,b", b"x a,b\n"),
        ("echo ~{1}", b"root", b"~root\n"),
        ("[[ abc =~ {1} ]] || echo literal", b"a.c", b"literal\n"),
        ("case abc in {1}) echo glob;; *) echo literal;; esac", b"a*", b"literal\n"),
        ("{1} 2>/dev/null || echo missing", b"v=1", b"missing\n"),
        ("{1} 2>/dev/null || echo missing", b"if", b"missing\n"),
        (r"echo \${} '${}'", b"PATH", b"$PATH $PATH\n"),
        ("v=$${1}; echo ${v#$$}", b"x", b"x\n"),
        ("((echo {1}); echo b)", b"a;", b"a;\nb\n"),
        ("echo $(( $(printf %s {1} | wc -c) + 1 ))", b"$(x)", b"5\n"),
        ("[[ $(printf %s {1} | wc -c) -eq 4 ]] && echo four", b"$(x)", b"four\n"),
    ],
)
def test_a_value_joins_nothing_around_it_to_form_syntax(script, value, expected):
    assert_prints(script, value, expected)


ARITHMETIC = {
    "echo $(( 5 - {1} ))": (b"3\n", b"7\n"),
    'echo "$[ {1} * 2 ]"': (b"4\n", b"-4\n"),
    "(( v = {1} + 1 )); echo $v": (b"3\n", b"-1\n"),
    "for ((i = {1}; i < 3; i += 4)); do echo $i; done": (b"2\n", b"-2\n2\n"),
    "v=(a b c d e); echo ${v[{1}]}": (b"c\n", b"d\n"),
    "v=(a b c); v[0 + {1}]=x; echo ${v[*]}": (b"a b x\n", b"a x c\n"),
    "v=abcde; echo ${v:{1}}": (b"cde\n", b"de\n"),
    "echo {0..{1}}": (b"0 1 2\n", b"0 -1 -2\n"),
    '[[ "{1}" -gt 0 ]]; echo $?': (b"0\n", b"1\n"),
    "[[ a && 0 -lt {1} ]]; echo $?": (b"0\n", b"1\n"),
    "if let 'v = {1}'; then echo $v; fi": (b"2\n", b"-2\n"),
    "declare -i v={1}; echo $v": (b"2\n", b"-2\n"),
    "cat <<EOF\n$(({1} + 1))\nEOF": (b"3\n", b"-1\n"),
}


@pytest.mark.parametrize("script", ARITHMETIC)
def test_integers_work_where_bash_evaluates(script):
    for value, expected in zip((b"2", b"-2"), ARITHMETIC[script], strict=True):
        assert_prints(script, value, expected)


@pytest.mark.parametrize("script", [*ARITHMETIC, "echo >&{}", "v=([{}]=x)", "echo ${u:-'{}'}"])
@pytest.mark.parametrize("value", ["v[$(echo run)]", "010", ""])
def test_anything_else_is_refused_where_bash_evaluates(script, value):
    assert f"task 2 has the value {value!r}" in refusal(script, ":::", "1", value)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (r"echo \{}", "after a backslash"),
        (r'echo "\{}"', "after a backslash"),
        (r"echo $'\{}'", "after a backslash"),
        (r"echo `echo \\{}`", "after a backslash"),
        ("echo ${}", "after a $"),
        ('echo "${.}"', "after a $"),
        ("echo # {}", "in a comment"),
        ("cat <<'EOF'\n{}\nEOF", "delimiter is quoted"),
        ("cat <<{}\nx", "in a here-document's delimiter"),
        ("echo '{}", "opens ' and never closes"),
        ('echo "{}', 'opens " and never closes'),
        ("echo $(echo {}", "opens $( and never closes"),
        ("echo `echo {}", "opens ` and never closes"),
        ("echo {} ${v", "opens ${ and never closes"),
    ],
)
def test_a_place_that_cannot_take_a_value_is_refused(script, cause):
    assert cause in refusal(script, ":::", "a")


def test_a_function_sent_to_another_shell_fails_rather_than_lose_its_value():
    script = 'f() { echo {}/*; }; bash -c "$(declare -f f); f" 2>/dev/null || echo failed'
    assert output(script, ":::", "a") == b"failed\n"


@pytest.mark.parametrize("locale", [b"C", b"C.UTF-8"])
def test_every_byte_arrives_in_any_locale(locale):
    value = bytes(range(1, 256))
    environment = {**ENVIRONMENT, b"LC_ALL": locale}
    assert output("printf %s {}", ":::", os.fsdecode(value), environment=environment) == value


def test_lines_read_as_a_person_would_write_them():
    script = 'gzip <{} >{.}.gz && echo "did {}"'
    assert lines(script, ":::", "a.txt", "b $c.txt") == [
        'gzip <a.txt >a.gz && echo "did a.txt"',
        "gzip <'b $c.txt' >'b $c'.gz && echo \"did b \\$c.txt\"",
    ]
