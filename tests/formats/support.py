"""Reading work as the command line does, and running it as a launcher does."""

import io
import os
import subprocess

import pytest

from matrix.formats.lines import say_nothing
from matrix.formats.sources import Sources, read_work
from matrix.model.errors import InputError

ENVIRONMENT = {b"PATH": os.environb[b"PATH"], b"LC_ALL": b"C.UTF-8"}


def read(
    *words,
    stdin=None,
    pipefail=True,
    environment=ENVIRONMENT,
    patterns=(),
    say=say_nothing,
    **sources,
):
    return read_work(
        [os.fsdecode(word) for word in words],
        Sources(**sources),
        pipefail=pipefail,
        environment=environment,
        stdin=io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin,
        patterns=patterns,
        say=say,
    )


def tasks(work):
    return [task for chunk in work.chunks for task in chunk.tasks()]


def rows(*words, **options):
    return [values for _, values in tasks(read(*words, **options))]


def lines(*words, **options):
    work = read(*words, **options)
    return [os.fsdecode(work.command.line(*task)) for task in tasks(work)]


def notes(*words, **options):
    said = []
    tasks(read(*words, say=said.append, **options))
    return said


def refusal(*words, **options):
    with pytest.raises(InputError) as raised:
        tasks(read(*words, **options))
    return str(raised.value)


def execute(argv, environment=ENVIRONMENT):
    done = subprocess.run(argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b""), argv
    return done.stdout


def output(*words, environment=ENVIRONMENT, **options):
    work = read(*words, environment=environment, **options)
    return b"".join(execute(work.command.argv(*task), environment) for task in tasks(work))
