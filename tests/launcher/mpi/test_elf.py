import os
from pathlib import Path

from matrix.launcher.mpi.elf import needed_libraries


def test_a_programs_libraries_are_read_from_its_file():
    assert any(name.startswith(b"libc.") for name in needed_libraries(b"/bin/bash"))


def test_what_is_not_a_valid_program_needs_nothing(tmp_path):
    program = Path("/bin/bash").read_bytes()
    contents = [b"", b"#!/bin/sh\n" * 20, program[:40], program[:100], program[:6] + b"\xff" * 5000]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    os.mkfifo(tmp_path / "fifo")
    for path in [*tmp_path.iterdir(), tmp_path, tmp_path / "absent"]:
        assert needed_libraries(bytes(path)) == []
