"""Users' files, through the real command."""

import pytest

from tests.deploy.beds import install_matrix, write_program


def test_a_sheet_with_no_header_is_refused_until_header_says_so(matrix):
    (matrix.cwd / "s").write_text("A|7\nB|8\n")
    line = ("run", "--dry-run", "--csv", "s", "--sep", "|")
    assert "add --header none" in matrix(*line, "p {2}", status=2).stderr
    said = matrix(*line, "--header", "none", "p {2}")
    assert (said.stdout, said.stderr) == ("p 7\np 8\n", "")


def test_an_options_pattern_finds_the_header_and_the_reader_says_what_it_skipped(matrix):
    (matrix.cwd / "s").write_text("Run 7\nid,n\n#a,1\nb,2\n")
    said = matrix("run", "--dry-run", "--csv", "s", "--stdout", "{id}.log", "p {2}")
    assert said.stdout == "p 2\n"
    assert "skipped 1 line" in said.stderr
    assert "skipped 1 comment" in said.stderr


@pytest.mark.slow
def test_a_header_need_not_be_utf_8(here):
    (here.cwd / "s").write_bytes("id;Größe\nA;7\n".encode("cp1252"))
    here("run", "--csv", "s", "echo {id}")
    assert here.json("results", "last")[0][r"Gr\xf6\xdfe"] == "7"


@pytest.mark.slow
def test_a_workflow_and_its_sheet_are_read_alike_in_an_ascii_locale(here):
    (here.cwd / "s").write_bytes("id,année\nÅ1,é\n".encode())
    (here.cwd / "flow.toml").write_bytes(
        """[[task]]
        name = "é-{id}"
        foreach = "s"
        command = "echo {année} ü > out"
        [[task]]
        name = "ß"
        after = "é-Å1"
        command = "cat out"
        stdout = "ö-{name}"
        """.encode()
    )
    here.env |= {"LC_ALL": "C", "PYTHONUTF8": "0"}
    rows = here.json("run", "--workflow", "flow.toml")
    assert [row["name"] for row in rows] == ["é-Å1", "ß"]
    assert "2 already done" in here("run", "--resume", "--workflow", "flow.toml").stderr
    assert (here.cwd / "ö-ß").read_bytes() == "é ü\n".encode()


@pytest.mark.slow
def test_a_failure_points_at_the_space_after_its_value(matrix):
    (matrix.cwd / "a.txt").touch()
    (matrix.cwd / "list").write_text("a.txt\na.txt \n")
    said = matrix("run", "--each", "list", "cat", status=1).stderr
    assert said.count("The value 'a.txt ' ends in a space") == 1


@pytest.mark.slow
def test_a_hosts_file_gives_each_host_its_cores(matrix):
    install_matrix(matrix)
    write_program(matrix.cwd / "bin/ssh", 'sh -c "${@: -1}" <&0 & wait')
    (matrix.cwd / "hosts").write_text("alpha 4\nbeta slots=3\n")
    matrix("up", "--hosts", "hosts", "--listen", "lo")
    assert [node["cores"] for node in matrix.json("nodes")] == [4, 3]
