"""What readers of output files rely on."""

from matrix.launcher.output.files import JobFile, OutputDirectory


def test_no_stretch_takes_the_place_of_one_that_was_dropped(tmp_path):
    file = JobFile(OutputDirectory(bytes(tmp_path / "output"), b"n0"), 1)
    file.append(b"kept", is_last=True)
    dropped = file.append(b"dropped", is_last=False)
    file.drop_stretch()
    assert file.append(b"next", is_last=True).name != dropped.name
    assert (tmp_path / "output/1" / dropped.name).read_bytes() == b"kept"
